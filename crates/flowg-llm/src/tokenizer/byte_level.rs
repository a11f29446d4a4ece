//! Byte-level BPE, whose vocabulary spells each byte as one printable character.

use std::borrow::Cow;
use std::collections::HashMap;

use flowg_ir::Metadata;
use flowg_ir::keys::Reader;
use regex_automata::meta::Regex;
use unicode_normalization::UnicodeNormalization;

use super::merge::{self, Merges, Part, merge};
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
    merges: Merges,
    /// Empty unless the family takes whole words.
    words: HashMap<Box<str>, u32>,
}

impl ByteLevel {
    pub(super) fn new(reader: &Reader, vocabulary: &Vocabulary<'_>, is_checkpoint: bool) -> Result<Self> {
        let family = match (setting(reader, "patterns", Metadata::texts)?, setting(reader, "pre", Metadata::text)?) {
            (Some(patterns), _) => Family::of_patterns(patterns)?,
            // Early files of Llama 3, which Ollama still serves, name none.
            (None, None | Some("default")) if vocabulary.find("<|start_header_id|>").is_some() => {
                Family::named("llama-bpe")?
            }
            (None, name) => Family::named(name.unwrap_or("default"))?,
        };
        let flag = |key| setting(reader, key, Metadata::bool);
        let whole_words = flag("whole_words")?.unwrap_or(family.whole_words);
        let composes = flag("nfc")?.or(flag("normalizer.nfc")?).unwrap_or(family.composes);
        let mut ids = HashMap::with_capacity(vocabulary.len());
        ids.extend(vocabulary.ordinary().map(|(id, text, _)| (text, id)));
        let merges = merge::read(reader, |text| ids.get(text).copied())?;
        let unknown = vocabulary.iter().find(|token| token.2 == Kind::Unknown).map(|token| token.0);
        let bytes: [_; 256] =
            std::array::from_fn(|byte| ids.get(character(byte as u8).to_string().as_str()).copied().or(unknown));
        let lacks_a_byte = (0..=0xbf).chain(0xc2..=0xf4).any(|byte| bytes[byte].is_none());
        if is_checkpoint && lacks_a_byte && vocabulary.declared(reader, "unknown_token_id")?.is_some() {
            return Err(TokenizerError(
                "tokenizer.json: \"model.unk_token\" for bytes that have no token is not supported; \
                 --ignore-key model.unk_token drops such bytes"
                    .into(),
            ));
        }
        let words =
            if whole_words { ids.into_iter().map(|(text, id)| (text.into(), id)).collect() } else { HashMap::new() };
        Ok(Self { family, whole_words, composes, passes: family.compile(), bytes, merges, words })
    }

    pub(super) fn normalize<'t>(&self, text: &'t str) -> Cow<'t, str> {
        if self.composes { text.nfc().collect() } else { text.into() }
    }

    /// A byte that the vocabulary lacks is dropped, as it was when the model was trained.
    pub(super) fn encode(&self, text: &str, ids: &mut Vec<u32>) {
        split(&self.passes, text, &mut |word| {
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
