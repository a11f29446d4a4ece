//! SentencePiece BPE: characters merge by score, and what has no token falls back to bytes.

use std::collections::HashMap;

use flowg_ir::Metadata;

use super::merge::{Part, merge};
use super::vocabulary::{Kind, Vocabulary};
use super::{Result, TokenizerError, setting};

/// How the vocabulary spells a space.
pub(super) const SPACE: &str = "\u{2581}";

pub(super) struct SentencePiece {
    /// Each piece's rank, lowest for the best score, and its id.
    pieces: HashMap<Box<str>, (u32, u32)>,
    bytes: Vec<Option<u32>>,
    unknown: Option<u32>,
    prefixes_space: bool,
    /// In a checkpoint, `first` or `always`: which texts get the space, and then only if they have none.
    scheme: Option<String>,
}

/// An integer that falls as the score rises.
fn rank(score: f64) -> u32 {
    // Adding zero turns -0 into 0.
    let bits = (score as f32 + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { bits ^ (u32::MAX >> 1) }
}

impl SentencePiece {
    pub(super) fn new(metadata: &Metadata, vocabulary: &Vocabulary<'_>) -> Result<Self> {
        let scores = setting(metadata, "scores", Metadata::floats)?;
        if let Some(scores) = scores.filter(|scores| scores.len() != vocabulary.len()) {
            return Err(TokenizerError::new(
                "scores",
                format!("{} scores for {} tokens", scores.len(), vocabulary.len()),
            ));
        }
        let mut model = Self {
            pieces: HashMap::with_capacity(vocabulary.len()),
            bytes: vec![None; 256],
            unknown: vocabulary.declared(metadata, "unknown_token_id")?,
            prefixes_space: setting(metadata, "add_space_prefix", Metadata::bool)?.unwrap_or(true),
            scheme: setting(metadata, "prepend_scheme", Metadata::text)?.map(String::from),
        };
        for (id, text, kind) in vocabulary.iter() {
            let score = scores.map_or(0.0, |scores| scores[id as usize]);
            match kind {
                Kind::Normal | Kind::Added => _ = model.pieces.insert(text.into(), (rank(score), id)),
                Kind::Byte(byte) => model.bytes[usize::from(byte)] = Some(id),
                Kind::Unknown => model.unknown = model.unknown.or(Some(id)),
                Kind::Control | Kind::Unused => {}
            }
        }
        Ok(model)
    }

    pub(super) fn prefixes_space(&self) -> bool {
        self.prefixes_space
    }

    pub(super) fn encode(&self, text: &str, is_first: bool, ids: &mut Vec<u32>) {
        let wants_space = self
            .scheme
            .as_ref()
            .is_none_or(|scheme| (is_first || scheme != "first") && !text.starts_with([' ', '\u{2581}']));
        let text = [if self.prefixes_space && wants_space { SPACE } else { "" }, &text.replace(' ', SPACE)].concat();
        let characters = text.char_indices().map(|(at, c)| at..at + c.len_utf8());
        let parts = characters.map(|span| Part { id: self.pieces.get(&text[span.clone()]).map(|piece| piece.1), span });
        for part in
            merge(parts.collect(), |left, right| self.pieces.get(&text[left.span.start..right.span.end]).copied())
        {
            if let Some(id) = part.id {
                ids.push(id);
            } else if let Some(bytes) =
                text[part.span].bytes().map(|byte| self.bytes[usize::from(byte)]).collect::<Option<Vec<_>>>()
            {
                ids.extend(bytes);
            } else if ids.last() != self.unknown.as_ref() {
                // A run of unknown characters is one token.
                ids.extend(self.unknown);
            }
        }
    }
}
