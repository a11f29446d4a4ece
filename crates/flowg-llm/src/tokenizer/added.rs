//! Added tokens, which are found whole in a text before its model sees the rest.

use std::borrow::Cow;
use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};
use flowg_ir::Metadata;
use flowg_ir::keys::Reader;
use regex_syntax::is_word_character;

use super::vocabulary::{Kind, Vocabulary};
use super::{Result, TokenizerError, setting};

/// The tokens that follow each rule.
pub(super) struct Rules {
    /// These swallow the white space before them, and behind them.
    pub lstrip: Vec<u32>,
    pub rstrip: Vec<u32>,
    /// These are text where they touch a word.
    pub single_word: Vec<u32>,
    /// These are looked for last, and in the normalized text.
    pub normalized: Vec<u32>,
}

impl Rules {
    pub(super) fn read(reader: &Reader, vocabulary: &Vocabulary<'_>) -> Result<Self> {
        let ids = |key| {
            let mut ids = vocabulary.declared_list(reader, key)?.unwrap_or_default();
            ids.sort_unstable();
            Ok(ids)
        };
        let mut rules = Self {
            lstrip: ids("lstrip_token_ids")?,
            rstrip: ids("rstrip_token_ids")?,
            single_word: ids("single_word_token_ids")?,
            normalized: ids("normalized_token_ids")?,
        };
        // GGUF files do not record this habit of Phi-3's tokenizer.
        let is_phi3 = reader.metadata().text("general.architecture") == Some("phi3");
        if is_phi3 && setting(reader, "model", Metadata::text)? == Some("llama") {
            let strips = vocabulary.iter().filter(|&(_, text, kind)| {
                matches!(kind, Kind::Control | Kind::Added) && !["<s>", "<|endoftext|>"].contains(&text)
            });
            rules.rstrip = strips.map(|(id, ..)| id).collect();
        }
        // Nor this one of the mask in some encoders.
        if let Some("jina-v2-code" | "jina-v2-de" | "jina-v2-es" | "mmbert" | "modern-bert" | "roberta-bpe") =
            setting(reader, "pre", Metadata::text)?
        {
            rules.lstrip = Vec::from_iter(vocabulary.declared(reader, "mask_token_id")?);
        }
        Ok(rules)
    }
}

pub(super) fn has(sorted: &[u32], id: u32) -> bool {
    sorted.binary_search(&id).is_ok()
}

pub(super) enum Piece {
    Text(Range<usize>),
    Token(u32),
}

/// Finds the leftmost, and then the longest, of some tokens.
#[derive(Clone)]
pub(super) struct Finder {
    automaton: AhoCorasick,
    ids: Vec<u32>,
}

impl Finder {
    pub(super) fn new<'t>(tokens: impl Iterator<Item = (u32, Cow<'t, str>)>) -> Result<Self> {
        let (ids, texts): (Vec<_>, Vec<_>) = tokens.filter(|(_, text)| !text.is_empty()).unzip();
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::ContiguousNFA));
        let automaton = builder.build(texts.iter().map(|text| text.as_bytes()));
        Ok(Self { automaton: automaton.map_err(|cause| TokenizerError::new("tokens", cause))?, ids })
    }

    pub(super) fn find(&self, text: &str, from: usize) -> Option<(u32, Range<usize>)> {
        let found = self.automaton.find(Input::new(text).range(from..))?;
        Some((self.ids[found.pattern()], found.range()))
    }

    /// Cuts `text` into tokens and the text between them. A spelling that follows `mark` is text.
    pub(super) fn split(&self, text: &str, rules: &Rules, mark: Option<char>) -> Vec<Piece> {
        let (mut pieces, mut done, mut from) = (Vec::new(), 0, 0);
        while let Some((id, found)) = self.find(text, from) {
            let (before, behind) = (&text[..found.start], &text[found.end..]);
            if before.ends_with(mark.as_slice()) {
                from = found.start + 1;
                continue;
            }
            from = found.end;
            if has(&rules.single_word, id)
                && (before.ends_with(is_word_character) || behind.starts_with(is_word_character))
            {
                continue;
            }
            let between = &text[done.min(found.start)..found.start];
            let kept = if has(&rules.lstrip, id) { between.trim_end() } else { between };
            pieces.extend((!kept.is_empty()).then_some(Piece::Text(done..done + kept.len())));
            pieces.push(Piece::Token(id));
            done = if has(&rules.rstrip, id) {
                text.len() - text[done.max(found.end)..].trim_start().len()
            } else {
                found.end
            };
        }
        pieces.extend((done < text.len()).then_some(Piece::Text(done..text.len())));
        pieces
    }
}
