//! `flowg run --tokens --logits`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use flowg_ir::DType;
use flowg_llm::{LanguageModel, Logits};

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

pub(super) fn score(job: &Job, scoring: &Scoring, model: &LanguageModel, path: &Path) -> Result<()> {
    let Scoring { tokens, batch, .. } = scoring;
    let words =
        tokens.as_deref().unwrap_or_default().trim_start_matches('\u{feff}').split([',', ' ', '\t', '\r', '\n']);
    let parse = |word: &str| {
        word.parse()
            .map_err(|_| anyhow!("token id {word:?} is out of range: ids run from 0 to {}", model.vocabulary() - 1))
    };
    let tokens = words.filter(|word| !word.is_empty()).map(parse).collect::<Result<Vec<u32>>>()?;
    let scored = Logits::new(model, &tokens, batch.map_or(usize::MAX, NonZeroUsize::get))?;
    let mut file = job.create(path)?;
    job.execute(scored.workload(), |session| {
        file.append(|out| flowg_io::npy::write_header(out, DType::F32, &[tokens.len(), model.vocabulary()]))?;
        for logits in scored.run(session) {
            let logits = logits?;
            file.append(|out| out.write_all(logits.bytes()))?;
        }
        Ok(file.commit()?)
    })
}
