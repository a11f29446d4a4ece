//! SentencePiece BPE: characters merge by score or by a list of merges, and what has no token falls back to bytes.

use std::borrow::Cow;
use std::collections::HashMap;

use flowg_ir::Metadata;
use flowg_ir::keys::Reader;

use super::merge::{self, Merges, Part, merge};
use super::vocabulary::{Kind, Vocabulary};
use super::{Result, TokenizerError, setting};

/// How the vocabulary spells a space.
pub(super) const SPACE: &str = "\u{2581}";

pub(super) struct SentencePiece {
    /// Each piece's rank, lowest for the best score, and its id.
    pieces: HashMap<Box<str>, (u32, u32)>,
    /// If there are any, they decide in place of the scores.
    pub merges: Option<Merges>,
    bytes: Vec<Option<u32>>,
    unknown: Option<u32>,
    prefixes_space: bool,
    /// If the pre-tokenizer adds the space, and not the normalizer, `first` or `always`: which texts get it, and then only
    /// if they have none.
    scheme: Option<String>,
}

/// An integer that falls as the score rises.
fn rank(score: f64) -> u32 {
    // Adding zero turns -0 into 0.
    let bits = (score as f32 + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { bits ^ (u32::MAX >> 1) }
}

impl SentencePiece {
    pub(super) fn new(reader: &Reader, vocabulary: &Vocabulary<'_>, by_rank: bool) -> Result<Self> {
        let scores = setting(reader, "scores", |metadata, key| match metadata.ints(key) {
            Some(whole) => Some(whole.iter().map(|&score| score as f64).collect()),
            None => metadata.floats(key).map(Cow::Borrowed),
        })?;
        if let Some(scores) = scores.as_ref().filter(|scores| scores.len() != vocabulary.len()) {
            return Err(TokenizerError::new(
                "scores",
                format!("{} scores for {} tokens", scores.len(), vocabulary.len()),
            ));
        }
        let mut model = Self {
            pieces: HashMap::with_capacity(vocabulary.len()),
            merges: None,
            bytes: vec![None; 256],
            unknown: vocabulary.declared(reader, "unknown_token_id")?,
            prefixes_space: setting(reader, "add_space_prefix", Metadata::bool)?.unwrap_or(!by_rank),
            scheme: setting(reader, "prepend_scheme", Metadata::text)?.map(String::from),
        };
        for (id, text, kind) in vocabulary.ordinary() {
            let score = scores.as_ref().map_or(0.0, |scores| scores[id as usize]);
            match kind {
                Kind::Normal | Kind::Added | Kind::Control => _ = model.pieces.insert(text.into(), (rank(score), id)),
                Kind::Byte(byte) => model.bytes[usize::from(byte)] = Some(id),
                Kind::Unknown => model.unknown = model.unknown.or(Some(id)),
                Kind::Unused => {}
            }
        }
        model.merges = by_rank.then(|| merge::read(reader, |text| Some(model.pieces.get(text)?.1))).transpose()?;
        Ok(model)
    }

    pub(super) fn prefixes_space(&self) -> bool {
        self.prefixes_space
    }

    fn escaped(&self, text: &str, wants_space: bool) -> String {
        [if self.prefixes_space && wants_space { SPACE } else { "" }, &text.replace(' ', SPACE)].concat()
    }

    pub(super) fn normalize<'t>(&self, text: &'t str) -> Cow<'t, str> {
        if self.scheme.is_none() { self.escaped(text, true).into() } else { text.into() }
    }

    /// `text` has been normalized.
    pub(super) fn encode(&self, text: &str, is_first: bool, ids: &mut Vec<u32>) {
        let is_due = self.scheme.as_ref().is_some_and(|scheme| is_first || scheme != "first");
        let text = self.escaped(text, is_due && !text.starts_with([' ', '\u{2581}']));
        let characters = text.char_indices().map(|(at, c)| at..at + c.len_utf8());
        let parts = characters.map(|span| Part { id: self.pieces.get(&text[span.clone()]).map(|piece| piece.1), span });
        let rule = |left: &Part, right: &Part| match &self.merges {
            Some(merges) => merges.get(&(left.id?, right.id?)).copied(),
            None => self.pieces.get(&text[left.span.start..right.span.end]).copied(),
        };
        for part in merge(parts.collect(), rule) {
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
