//! `flowg run`: the choice among its forms.

mod chat;
mod decoding;
mod images;
mod scoring;
mod structure;
mod text;
#[cfg(feature = "server")]
mod window;

use std::path::PathBuf;

use anyhow::{Result, bail};
use flowg_llm::{Encoder, LanguageModel, SpeechModel};
use flowg_runtime::LoadOptions;

use crate::job::Job;
use crate::tensors;
use crate::usage::Usage;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    job: Job,
    #[command(flatten, next_help_heading = "Text")]
    text: text::Text,
    #[command(flatten, next_help_heading = "Images")]
    images: images::Images,
    #[command(flatten, next_help_heading = "Logits")]
    scoring: scoring::Scoring,
    #[command(flatten, next_help_heading = "Tensors")]
    inputs: tensors::Inputs,
    /// Write the outputs as DIR/output_N.FORMAT, in place of a summary
    #[arg(long, value_name = "DIR", conflicts_with_all = ["Text", "Decoding", "Structure", "Scoring"])]
    output_dir: Option<PathBuf>,
    /// The format of the outputs [default: npy]
    #[arg(long, value_name = "FORMAT", value_parser = ["npy", "pb", "json", "csv"], requires = "output_dir")]
    output_format: Option<String>,
    /// Run a Lux program in its window: a page on this port of loopback, or on any free one
    #[cfg(feature = "server")]
    #[arg(long, value_name = "PORT", num_args = 0..=1, require_equals = true, default_missing_value = "0")]
    #[arg(conflicts_with_all = ["watch", "output_dir", "Text", "Decoding", "Structure", "Scoring", "Images"])]
    ui: Option<u16>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { job, text, images, scoring, inputs, output_dir, output_format, .. } = arguments;
    let model = job.execution.open_with(if images.given() { LoadOptions::take_images } else { |options| options })?;
    #[cfg(feature = "server")]
    if let Some(port) = arguments.ui {
        return window::open(job, inputs, port, &model);
    }
    if SpeechModel::recognizes(&model) && !inputs.given() {
        bail!(Usage(format!("{}: it is a model of speech; use `flowg transcribe MODEL SOUND`", model.name())));
    } else if Encoder::recognizes(&model) && !LanguageModel::recognizes(&model) && !inputs.given() {
        bail!(Usage(format!("{}: it is an encoder; use `flowg embed` or `flowg rerank`", model.name())));
    }
    if let Some(path) = &scoring.logits {
        scoring::score(job, scoring, images, &job.execution.language_model(model)?, path)
    } else if inputs.given() || output_dir.is_some() || !LanguageModel::recognizes(&model) {
        if text.given() || images.given() || job.execution.ctx.is_some() {
            bail!(Usage(format!(
                "{}: the flags for text need a language model, and no flags for tensors",
                model.name()
            )));
        }
        tensors::run(job, inputs, output_dir.as_deref(), output_format.as_deref().unwrap_or("npy"), model)
    } else {
        text::generate(job, text, images, job.execution.language_model(model)?)
    }
}
