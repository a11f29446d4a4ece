//! Byte-level BPE, whose vocabulary spells each byte as one printable character.

use std::collections::HashMap;

use flowg_ir::Metadata;
use regex_automata::meta::Regex;
use unicode_normalization::UnicodeNormalization;

use super::merge::{Part, merge};
use super::split::{Family, split};
use super::vocabulary::{Kind, Vocabulary};
use super::{Result, TokenizerError, setting};

/// A printable Latin-1 byte stands for itself; the others count up from U+0100.
fn character(byte: u8) -> char {
    let code = match u32::from(byte) {
        byte @ 0..=32 => 256 + byte,
        byte @ 127..=160 => 256 + 33 + (byte - 127),
        173 => 256 + 67,
        byte => byte,
    };
    char::from_u32(code).expect("the code is below the surrogates")
}

/// Appends the bytes that a token's spelling stands for. Any other character stands for itself.
pub(super) fn write_bytes(spelling: &str, out: &mut Vec<u8>) {
    for c in spelling.chars() {
        match (0..=u8::MAX).find(|&byte| character(byte) == c) {
            Some(byte) => out.push(byte),
            None => out.extend(c.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
}

pub(super) struct ByteLevel {
    pub family: &'static Family,
    pub whole_words: bool,
    pub composes: bool,
    passes: Vec<Regex>,
    bytes: [Option<u32>; 256],
    /// The rank and the outcome of joining two tokens.
    merges: HashMap<(u32, u32), (u32, u32)>,
    /// Empty unless the family takes whole words.
    words: HashMap<Box<str>, u32>,
}

impl ByteLevel {
    pub(super) fn new(metadata: &Metadata, vocabulary: &Vocabulary<'_>) -> Result<Self> {
        let family = match setting(metadata, "patterns", Metadata::texts)? {
            Some(patterns) => Family::of_patterns(patterns)?,
            None => Family::named(setting(metadata, "pre", Metadata::text)?.unwrap_or("default"))?,
        };
        let whole_words = setting(metadata, "whole_words", Metadata::bool)?.unwrap_or(family.whole_words);
        let composes = setting(metadata, "nfc", Metadata::bool)?.unwrap_or(family.composes);
        let rules = setting(metadata, "merges", Metadata::texts)?;
        let rules = rules.ok_or_else(|| TokenizerError::new("merges", "it is missing"))?;
        // Control tokens are left out, so that no text can merge its way into one.
        let mut ids = HashMap::with_capacity(vocabulary.len());
        ids.extend(vocabulary.iter().filter(|token| token.2 != Kind::Control).map(|(id, text, _)| (text, id)));

        let mut merges = HashMap::with_capacity(rules.len());
        let mut joined = String::new();
        for (rank, rule) in (0..).zip(rules) {
            let malformed = || TokenizerError::new("merges", format!("merge {rank} is not two tokens and a space"));
            let (left, right) = rule.split_once(' ').ok_or_else(malformed)?;
            joined.clear();
            joined.extend([left, right]);
            if let (Some(&left), Some(&right), Some(&id)) = (ids.get(left), ids.get(right), ids.get(joined.as_str())) {
                merges.entry((left, right)).or_insert((rank, id));
            }
        }
        let unknown = vocabulary.iter().find(|token| token.2 == Kind::Unknown).map(|token| token.0);
        let bytes =
            std::array::from_fn(|byte| ids.get(character(byte as u8).to_string().as_str()).copied().or(unknown));
        let words =
            if whole_words { ids.into_iter().map(|(text, id)| (text.into(), id)).collect() } else { HashMap::new() };
        Ok(Self { family, whole_words, composes, passes: family.compile(), bytes, merges, words })
    }

    pub(super) fn usually_adds_bos(&self) -> bool {
        self.family.adds_bos
    }

    /// A byte that the vocabulary lacks is dropped, as it was when the model was trained.
    pub(super) fn encode(&self, text: &str, ids: &mut Vec<u32>) {
        let composed = self.composes.then(|| text.nfc().collect::<String>());
        split(&self.passes, composed.as_deref().unwrap_or(text), &mut |word| {
            if self.whole_words
                && let Some(&id) = self.words.get(word.bytes().map(character).collect::<String>().as_str())
            {
                return ids.push(id);
            }
            let known = word.bytes().filter_map(|byte| self.bytes[usize::from(byte)]);
            let parts = known.enumerate().map(|(at, id)| Part { span: at..at + 1, id: Some(id) }).collect();
            ids.extend(
                merge(parts, |left, right| self.merges.get(&(left.id?, right.id?)).copied()).filter_map(|part| part.id),
            );
        });
    }
}
