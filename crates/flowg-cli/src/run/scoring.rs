//! `flowg run --tokens --logits`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use flowg_io::PendingFile;
use flowg_ir::{DType, Tensor};
use flowg_llm::{ForwardPass, LanguageModel, Logits, Rows};

use super::images::{Images, Seen};
use crate::job::Job;

#[derive(clap::Args)]
pub(super) struct Scoring {
    /// Token ids, separated by commas: one sequence, from position 0
    #[arg(long, value_name = "1,2,3", requires = "logits", allow_hyphen_values = true)]
    tokens: Option<String>,
    /// Write the logits after each of --tokens, as float32 of shape (tokens, vocabulary)
    #[arg(long, value_name = "OUT.npy", requires = "tokens", conflicts_with_all = ["input", "random_inputs", "dim", "function"])]
    pub(super) logits: Option<PathBuf>,
    /// Feed this many tokens at a time; 1 is the decode path [default: 512]
    #[arg(long, value_name = "N", requires = "logits")]
    batch: Option<NonZeroUsize>,
}

pub(super) fn score(job: &Job, scoring: &Scoring, images: &Images, model: &LanguageModel, path: &Path) -> Result<()> {
    let Scoring { tokens, batch, .. } = scoring;
    let words =
        tokens.as_deref().unwrap_or_default().trim_start_matches('\u{feff}').split([',', ' ', '\t', '\r', '\n']);
    let parse = |word: &str| {
        word.parse()
            .map_err(|_| anyhow!("token id {word:?} is out of range: ids run from 0 to {}", model.vocabulary() - 1))
    };
    let tokens = words.filter(|word| !word.is_empty()).map(parse).collect::<Result<Vec<u32>>>()?;
    // The images and their tower are read first, so that the output cannot replace one of them.
    let (seen, file) = (images.see(job, model)?, job.create(path)?);
    if let Some(Seen { tower, images }) = seen {
        let pass = ForwardPass::new(model, &tower.segments(&model.tokenizer()?, &tokens, &images)?, Rows::Logits)?;
        let shape = [tokens.len() + images.iter().map(|image| image.tokens()).sum::<usize>(), model.vocabulary()];
        return job.execute(pass.workload(), |session| write(file, shape, pass.run(session)));
    }
    let scored = Logits::new(model, &tokens, batch.map_or(usize::MAX, NonZeroUsize::get))?;
    job.execute(scored.workload(), |session| write(file, [tokens.len(), model.vocabulary()], scored.run(session)))
}

fn write(
    mut file: PendingFile,
    shape: [usize; 2],
    runs: impl Iterator<Item = Result<Tensor, flowg_llm::Error>>,
) -> Result<()> {
    file.append(|out| flowg_io::npy::write_header(out, DType::F32, &shape))?;
    for logits in runs {
        let logits = logits?;
        file.append(|out| out.write_all(logits.bytes()))?;
    }
    Ok(file.commit()?)
}
