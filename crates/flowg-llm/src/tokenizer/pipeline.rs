//! The `tokenizers` crate's stages, which turn the text between added tokens into ids.

use std::borrow::Cow;

use flowg_ir::keys::Reader;
use serde_json::{Value, json};
use tokenizers::EncodeOptions;
use tokenizers::piece_normalizers::{Metaspace, PrefixSpace, PrependScheme};
use tokenizers::pipeline::{Model, Normalize, Normalizer, PieceNormalizer, PostProcessor, PreTokenizer};

use super::model::Builder;
use super::recipe::{Algorithm, Recipe};
use super::vocabulary::{Kind, Vocabulary};
use super::{Result, SPACE, TokenizerError, charsmap};

pub(super) struct Pipeline {
    /// Has every stage but the model. Its normalizers run apart, since added tokens are looked for before and after them.
    stages: tokenizers::Tokenizer,
    /// Has the stages that follow the normalizers.
    words: tokenizers::Tokenizer,
    pub algorithm: Algorithm,
    pub is_byte_level: bool,
    pub whole_words: bool,
    pub unknown: Option<u32>,
    /// Whether a character without a token has the usual fate: as bytes each is dropped or unknown; as a character it
    /// falls back to bytes if all have tokens, and otherwise a run is one unknown token.
    pub falls_back_as_usual: bool,
    /// Ids from here on stand for bytes that have no token.
    size: u32,
}

fn failure(cause: tokenizers::Error) -> TokenizerError {
    TokenizerError(format!("the tokenizer gave up on the text: {cause}"))
}

/// The crate's reading of `stages`, around an empty model.
fn parse(stages: &Value, vocabulary: &Vocabulary<'_>) -> Result<tokenizers::Tokenizer> {
    charsmap::check(&stages["normalizer"])?;
    let mut file = stages.clone();
    file["model"] =
        json!({"type": "BPE", "vocab": {}, "merges": [], "byte_level": stages["model"]["byte_level"] == true});
    if stages["pre_tokenizer"].to_string().contains("Digits") {
        // The crate looks at these to tell if it can cut digits behind `ByteLevel`.
        let numeric = vocabulary.iter().filter(|(_, text, _)| text.contains(|c: char| c.is_numeric() && !c.is_ascii()));
        file["model"]["vocab"] = numeric.map(|(id, text, _)| (text, id)).collect();
    }
    tokenizers::from_str(&file.to_string()).map_err(|cause| TokenizerError::new("pipeline", cause))
}

impl Pipeline {
    pub(super) fn new(reader: &Reader, recipe: &Recipe, vocabulary: &Vocabulary<'_>) -> Result<Self> {
        let stages = parse(&recipe.stages, vocabulary)?;
        let is_byte_level = matches!(stages.get_model(), Model::BPE(model) if model.is_byte_level());
        if is_byte_level && recipe.algorithm != Algorithm::ByRank {
            return Err(TokenizerError::new("pipeline", "only BPE can be byte-level"));
        }
        let typed = vocabulary.iter().find(|token| token.2 == Kind::Unknown).map(|token| token.0);
        let declared = vocabulary.declared(reader, "unknown_token_id")?;
        let options = &recipe.stages["model"];
        // A byte-level GGUF file declares whatever its settings call unknown, which its model never gives.
        let is_own = !is_byte_level || options["type"].is_string();
        let unknown = declared.filter(|_| is_own).or(typed);
        let builder = Builder { reader, vocabulary, options, is_byte_level, unknown };

        // It is `encode` that knows which piece is the first.
        let piece_normalizer = match stages.get_piece_normalizer() {
            Some(PieceNormalizer::Metaspace(own)) => {
                let scheme = if own.prepend() == PrependScheme::First { PrependScheme::Never } else { own.prepend() };
                Some(PieceNormalizer::Metaspace(Metaspace::new(own.delimiter(), scheme, own.whitespace_match())))
            }
            Some(PieceNormalizer::PrefixSpace(_)) => Some(PieceNormalizer::PrefixSpace(PrefixSpace::default())),
            Some(other) => return Err(TokenizerError::new("pipeline", format!("{other:?} is not supported"))),
            None => None,
        };
        let words = tokenizers::Tokenizer::from_parts(
            Default::default(),
            Vec::new(),
            piece_normalizer,
            stages.get_pre_tokenizer().clone(),
            builder.build(recipe.algorithm)?,
            PostProcessor::default(),
            None,
            Default::default(),
            None,
            None,
        );
        let has_bytes = vocabulary.iter().any(|token| token.2.byte().is_some());
        let falls_back_as_usual = match is_byte_level {
            true => !builder.is_set("fuse_unk"),
            false if has_bytes => builder.is_set("byte_fallback") && builder.missing_bytes().is_empty(),
            false => builder.is_set("fuse_unk"),
        };
        Ok(Self {
            stages,
            words,
            algorithm: recipe.algorithm,
            is_byte_level,
            whole_words: builder.is_set("ignore_merges"),
            unknown,
            falls_back_as_usual,
            size: vocabulary.len() as u32,
        })
    }

    pub(super) fn normalizers(&self) -> &[Normalizer] {
        self.stages.get_normalizers()
    }

    pub(super) fn piece_normalizer(&self) -> Option<&PieceNormalizer> {
        self.stages.get_piece_normalizer()
    }

    pub(super) fn pre_tokenizer(&self) -> &PreTokenizer {
        self.stages.get_pre_tokenizer()
    }

    pub(super) fn post_processor(&self) -> &PostProcessor {
        self.stages.get_post_processor()
    }

    fn metaspace(&self) -> Option<&Metaspace> {
        if let PieceNormalizer::Metaspace(metaspace) = self.piece_normalizer()? { Some(metaspace) } else { None }
    }

    /// Whether the tokens of a text start with a space that the text lacks.
    pub(super) fn prefixes_space(&self) -> bool {
        matches!(self.algorithm, Algorithm::WordPiece { .. })
            || self.metaspace().is_some_and(|metaspace| metaspace.prepend() != PrependScheme::Never)
            || self.normalizers().iter().any(|step| matches!(step, Normalizer::Prepend(step) if step.prepend == SPACE))
    }

    pub(super) fn normalize<'t>(&self, text: &'t str) -> Result<Cow<'t, str>> {
        let mut steps = self.normalizers().iter();
        steps
            .try_fold(Cow::Borrowed(text), |text, step| Ok(step.normalize(&text).map_err(failure)?.into_owned().into()))
    }

    /// Appends the ids of a piece of normalized text.
    pub(super) fn encode(&self, mut text: String, is_first: bool, ids: &mut Vec<u32>) -> Result<()> {
        if let Some(metaspace) = self.metaspace().filter(|own| is_first && own.prepend() == PrependScheme::First)
            && text.starts_with(|c| c != ' ' && c != metaspace.delimiter())
        {
            text.insert(0, metaspace.delimiter());
        }
        let mut tokens = Vec::new();
        self.words.encode_into(&text, &EncodeOptions::no_specials(), &mut tokens).map_err(failure)?;
        for id in tokens.into_iter().map(u32::from) {
            if id < self.size {
                ids.push(id);
            } else if ids.last() != self.unknown.as_ref() {
                ids.extend(self.unknown);
            }
        }
        Ok(())
    }
}
