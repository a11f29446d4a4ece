//! `flowg run`: what its forms share.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use flowg_io::PendingFile;
use flowg_llm::LanguageModel;
use flowg_runtime::{Session, Workload};

use crate::options::Execution;
use crate::outputs::protect;
use crate::terminal::{is_closed_pipe, note};
use crate::{Usage, energy, profile, scoring, tensors, text};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    pub(crate) execution: Execution,
    /// Refuse a run, or stop a generation, that would take more energy than this
    #[arg(long, value_name = "J", value_parser = parse_joules)]
    max_joules: Option<f64>,
    /// Write the devices, submits and dispatches, and the energy of each, as JSON
    #[arg(long, value_name = "FILE.json")]
    receipt: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Text")]
    pub(crate) text: text::Text,
    #[command(flatten, next_help_heading = "Logits")]
    pub(crate) scoring: scoring::Scoring,
    #[command(flatten, next_help_heading = "Tensors")]
    pub(crate) inputs: tensors::Inputs,
    /// Write the outputs as DIR/output_N.FORMAT, in place of a summary
    #[arg(long, value_name = "DIR", conflicts_with_all = ["Text", "Scoring"])]
    pub(crate) output_dir: Option<PathBuf>,
    /// The format of the outputs [default: npy]
    #[arg(long, value_name = "FORMAT", value_parser = ["npy", "pb", "json", "csv"], requires = "output_dir")]
    pub(crate) output_format: Option<String>,
}

pub(crate) fn parse_joules(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|joules| (0.0..=1e7).contains(joules)).ok_or("expected a number of joules, up to 1e7")
}

impl Arguments {
    /// Starts an output file, so that a bad path is refused before any work.
    pub(crate) fn create(&self, path: &Path) -> Result<PendingFile> {
        protect(&self.execution.model, path)?;
        Ok(PendingFile::create(path)?)
    }

    /// Loads the workload and lets `job` run it, then gives the profile and the receipt if they were asked for.
    pub(crate) fn execute(&self, workload: &Workload, job: impl FnOnce(&mut dyn Session) -> Result<()>) -> Result<()> {
        let receipt = self.receipt.as_deref().map(|path| self.create(path)).transpose()?;
        let (_, mut session) = self.execution.load(workload, self.max_joules)?;
        if self.execution.profile {
            session.start_profile()?;
        }
        let outcome = job(&mut *session).and_then(|()| Ok(session.drain().map(drop)?));
        if outcome.is_err() && session.receipt().submits == 0 {
            return outcome;
        } else if session.energy().picojoules > 0 && !outcome.as_ref().is_err_and(is_closed_pipe) {
            note(format!("took {}", energy::described(session.energy())));
        }
        if self.execution.profile {
            profile::show(&session.end_profile()?);
        }
        if let Some(mut file) = receipt {
            file.append(|out| energy::write_receipt(&session.receipt(), out))?;
            file.commit()?;
        }
        if outcome.is_ok() && self.max_joules.is_some_and(|budget| session.energy().joules() > budget) {
            note("the last run took more than was foreseen, and passed the budget");
        }
        outcome
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let model = arguments.execution.open()?;
    if let Some(path) = &arguments.scoring.logits {
        scoring::score(arguments, &arguments.execution.language_model(model)?, path)
    } else if arguments.inputs.given() || arguments.output_dir.is_some() || !LanguageModel::recognizes(&model) {
        if arguments.text.given() || arguments.execution.ctx.is_some() {
            bail!(Usage(format!(
                "{}: the flags for text need a language model, and no flags for tensors",
                model.name()
            )));
        }
        tensors::run(arguments, model)
    } else {
        text::generate(arguments, &arguments.execution.language_model(model)?)
    }
}
