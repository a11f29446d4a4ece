//! The flags that make an answer match a schema or a grammar.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use flowg_llm::{Constraint, Grammar, Grammars, LanguageModel, Tokenizer};

#[derive(clap::Args)]
#[group(multiple = false, conflicts_with = "Scoring")]
pub(super) struct Structure {
    /// Answer with JSON that is valid under the schema in this file
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Answer with a text of the grammar in this file: GBNF, or Lark if its name ends in .lark
    #[arg(long, value_name = "FILE")]
    grammar: Option<PathBuf>,
    /// Answer with a text that this regular expression matches
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    regex: Option<String>,
}

fn read(path: &Path) -> Result<String> {
    Ok(flowg_io::Source::map(path)?.text()?.into())
}

impl Structure {
    pub(super) fn given(&self) -> bool {
        self.json_schema.is_some() || self.grammar.is_some() || self.regex.is_some()
    }

    pub(super) fn constraint(&self, model: &LanguageModel, tokenizer: &Arc<Tokenizer>) -> Result<Option<Constraint>> {
        let is_lark = |path: &Path| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("lark"));
        let (source, grammar) = match (&self.json_schema, &self.grammar, &self.regex) {
            (Some(path), ..) => (path.as_path(), Grammar::JsonSchema(read(path)?)),
            (_, Some(path), _) if is_lark(path) => (path.as_path(), Grammar::Lark(read(path)?)),
            (_, Some(path), _) => (path.as_path(), Grammar::Gbnf(read(path)?)),
            (.., Some(pattern)) => (Path::new("--regex"), Grammar::Regex(pattern.clone())),
            _ => return Ok(None),
        };
        let compiled = Grammars::new(tokenizer, model.vocabulary()).compile(&grammar);
        compiled.map(Some).map_err(|cause| anyhow!("{}: {cause}", source.display()))
    }
}
