//! What `flowg-emit/web/tokenizer.js` needs to give the same ids. It has BPE alone, with the usual stages.

use flowg_ir::Metadata;
use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::normalizers::ReplacePattern;
use tokenizers::piece_normalizers::{PrependScheme, WhitespaceMatch};
use tokenizers::pipeline::{Normalizer, PieceNormalizer, PreTokenizer};
use tokenizers::pre_tokenizers::SplitPattern;

use super::pipeline::Pipeline;
use super::recipe::Algorithm;
use super::{SPACE, Tokenizer, families};

/// A pipeline in the page's terms.
#[derive(Default)]
struct Stages {
    composes: bool,
    prepends: bool,
    escapes: bool,
    /// Which pieces get a space in front: `first`, `always` or `never`.
    scheme: Option<&'static str>,
    splits: Vec<String>,
}

impl Stages {
    /// The error names the stage that a page lacks.
    fn of(pipeline: &Pipeline) -> Result<Self, &'static str> {
        if !matches!(pipeline.algorithm, Algorithm::ByRank | Algorithm::ByScore) || !pipeline.falls_back_as_usual {
            return Err("model");
        }
        let mut stages = Self::default();
        for step in pipeline.normalizers() {
            match step {
                Normalizer::NFC(_) if !stages.prepends => stages.composes = true,
                Normalizer::Prepend(step) if step.prepend == SPACE && !stages.prepends => stages.prepends = true,
                Normalizer::Replace(step) if *step.pattern() == ReplacePattern::from(" ") && step.content == SPACE => {
                    stages.escapes = true;
                }
                _ => return Err("normalizer"),
            }
        }
        stages.scheme = match pipeline.piece_normalizer() {
            Some(PieceNormalizer::Metaspace(step))
                if SPACE.starts_with(step.delimiter()) && step.whitespace_match() == WhitespaceMatch::OnlySpace =>
            {
                Some(match step.prepend() {
                    PrependScheme::Always => "always",
                    PrependScheme::First => "first",
                    _ => "never",
                })
            }
            Some(_) => return Err("pre-tokenizer"),
            None => None,
        };
        stages.add_splits(pipeline.pre_tokenizer()).map(|()| stages)
    }

    fn add_splits(&mut self, step: &PreTokenizer) -> Result<(), &'static str> {
        match step {
            PreTokenizer::None => {}
            PreTokenizer::Sequence(steps) => {
                steps.pre_tokenizers().iter().try_for_each(|step| self.add_splits(step))?
            }
            PreTokenizer::Digits(step) => {
                self.splits.push(if step.individual_digits { r"\p{N}" } else { r"\p{N}+" }.into())
            }
            PreTokenizer::Split(step) if !step.invert => match &step.pattern {
                // `$` ends a line in Oniguruma, and the text in JavaScript: alike only once lines are cut apart.
                SplitPattern::Regex(own) if own.pattern.ends_with('$') && !self.splits.contains(&r"[\r\n]".into()) => {
                    return Err("pre-tokenizer");
                }
                SplitPattern::Regex(own) if step.behavior == Isolated && families::is_portable(&own.pattern) => {
                    self.splits.push(own.pattern.clone());
                }
                // Gemma cuts at spaces once there are none left.
                SplitPattern::String(text) if text == " " && self.escapes => {}
                _ => return Err("pre-tokenizer"),
            },
            _ => return Err("pre-tokenizer"),
        }
        Ok(())
    }
}

impl Tokenizer {
    /// Whether an emitted page can tokenize as this does. If not, it takes token ids alone.
    pub fn check_page(&self) -> Result<(), String> {
        Stages::of(&self.pipeline).map(drop).map_err(|stage| format!("a page lacks this tokenizer's {stage}"))
    }

    /// Adds what was settled from defaults and from tables of names, so that another host needs neither.
    pub(crate) fn describe(&self, metadata: &mut Metadata) {
        let ids = |ids: &[u32]| ids.iter().copied().map(i64::from).collect::<Vec<_>>();
        metadata.set("llm.tokens.start", ids(&self.leading));
        metadata.set("llm.tokens.finish", ids(&self.trailing));
        metadata.set("llm.tokens.ends", ids(&self.ends));
        let Ok(stages) = Stages::of(&self.pipeline) else { return };
        metadata.set("llm.tokens.kinds", self.kinds.iter().map(|kind| kind.letter()).collect::<String>());
        metadata.set("llm.tokens.unknown", ids(self.pipeline.unknown.as_slice()));
        metadata.set("llm.tokens.lstrip", ids(&self.rules.lstrip));
        metadata.set("llm.tokens.strips", ids(&self.rules.rstrip));
        metadata.set("llm.tokens.single_word", ids(&self.rules.single_word));
        metadata.set("llm.tokens.normalized", ids(&self.rules.normalized));
        metadata.set("llm.tokens.byte_level", self.pipeline.is_byte_level);
        metadata.set("llm.tokens.by_rank", self.pipeline.algorithm == Algorithm::ByRank);
        metadata.set("llm.tokens.whole_words", self.pipeline.whole_words);
        metadata.set("llm.tokens.composes", stages.composes);
        metadata.set("llm.tokens.prepends", stages.prepends);
        metadata.set("llm.tokens.escapes", stages.escapes);
        stages.scheme.inspect(|&scheme| metadata.set("llm.tokens.prepend_scheme", scheme));
        metadata.set("llm.tokens.splits", stages.splits);
    }
}
