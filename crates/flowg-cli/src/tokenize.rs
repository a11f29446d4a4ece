//! `flowg tokenize`.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use flowg_llm::Tokenizer;
use flowg_runtime::Model;

use crate::options::{Keys, locate};
use crate::terminal::{print, read_input};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The model whose tokenizer to use
    model: PathBuf,
    #[command(flatten)]
    keys: Keys,
}

pub(crate) fn tokenize(Arguments { model, keys }: &Arguments) -> Result<()> {
    let options = keys.options();
    let metadata = Model::load_metadata_with(locate(model, &options)?, &options)?;
    let tokenizer = Tokenizer::from_metadata(&metadata).map_err(|cause| anyhow!("{}: {cause}", model.display()))?;
    let tokenizer = tokenizer.ok_or_else(|| anyhow!("{}: it has no tokenizer", model.display()))?;
    let ids = tokenizer.try_encode(&read_input()?, true).map_err(|cause| anyhow!("{}: {cause}", model.display()))?;
    print(serde_json::to_string(&ids)?)
}
