//! The flags of speculative decoding, for `run` and `serve`.

use std::path::PathBuf;

use anyhow::Result;
use flowg_llm::{DraftModel, Engine, LanguageModel};

use crate::options::Execution;

/// The most tokens that an engine ever guesses ahead.
const MOST: u8 = 15;

#[derive(clap::Args)]
pub(crate) struct Speculation {
    /// A small model with the same tokens, which guesses what the large one will say. The answer stays the same
    #[arg(long, value_name = "MODEL")]
    draft: Option<PathBuf>,
    /// Guess up to so many tokens ahead, from the draft model or else from the text so far [default: 15 for a server or with --draft, else 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=i64::from(MOST)))]
    speculate: Option<u8>,
}

impl Speculation {
    pub(crate) fn given(&self) -> bool {
        self.draft.is_some() || self.speculate.is_some()
    }

    pub(crate) fn apply(&self, model: LanguageModel, is_usual: bool) -> LanguageModel {
        let usual = if is_usual || self.draft.is_some() { MOST } else { 0 };
        model.with_speculation(self.speculate.unwrap_or(usual).into())
    }

    /// Loads the draft model, if there is one.
    pub(crate) fn draft_for(&self, execution: &Execution, engine: &Engine) -> Result<Option<DraftModel>> {
        let Some(path) = &self.draft else { return Ok(None) };
        let model = execution.language_model(execution.open_draft(path)?)?;
        DraftModel::new(&model, engine, |workload| Ok(execution.load(workload, None)?.1)).map(Some)
    }
}
