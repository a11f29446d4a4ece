//! The models of the `tokenizers` crate, from a vocabulary. None holds a control token, so no text can become one.

use std::borrow::Cow;
use std::cmp::Reverse;

use flowg_ir::Metadata;
use flowg_ir::keys::Reader;
use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};
use serde_json::Value;
use tokenizers::models::bpe::{BPE, BpeConfig};
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::{WordPiece, WordPieceConfig};
use tokenizers::pipeline::Model;

use super::decoder::byte_of;
use super::recipe::Algorithm;
use super::vocabulary::{Kind, Vocabulary};
use super::{Result, SPACE, TokenizerError, setting};

/// A name for the unknown token that no word has: as bytes it is not UTF-8, and as characters it holds a space.
const UNKNOWN: &str = "ÿ ÿ";
/// The crate keeps the merges among its first tokens in a table, and panics if they are too many for it.
const DENSE_TOKENS: usize = 512;
const MAX_DENSE_MERGES: usize = u16::MAX as usize - 1;

/// The ids of two neighbours, and of the token that they become.
type Merge = [u32; 3];

pub(super) struct Builder<'a> {
    pub reader: &'a Reader,
    pub vocabulary: &'a Vocabulary<'a>,
    /// As in `tokenizer.json`.
    pub options: &'a Value,
    pub is_byte_level: bool,
    pub unknown: Option<u32>,
}

impl Builder<'_> {
    pub(super) fn build(&self, algorithm: Algorithm) -> Result<Model> {
        let model = match algorithm {
            Algorithm::ByRank | Algorithm::ByScore => BPE::from_config(self.bpe(algorithm)?).map(Model::BPE),
            Algorithm::WordPiece { has_hashes } => {
                WordPiece::from_config(self.wordpiece(has_hashes)?).map(Model::WordPiece)
            }
            Algorithm::Unigram => {
                Unigram::from(self.scored_pieces()?, self.unknown, self.is_set("byte_fallback")).map(Model::Unigram)
            }
        };
        model.map_err(|cause| TokenizerError::new("tokens", cause))
    }

    pub(super) fn is_set(&self, option: &str) -> bool {
        self.options[option] == true
    }

    /// The bytes that a model of characters would fall back to, and that have no token although others do.
    pub(super) fn missing_bytes(&self) -> Vec<u8> {
        let mut has_token = [false; 256];
        for (.., kind) in self.vocabulary.iter() {
            if let Kind::Byte(byte) = kind {
                has_token[usize::from(byte)] = true;
            }
        }
        if !self.is_set("byte_fallback") || !has_token.contains(&true) {
            return Vec::new();
        }
        let is_spelled = |byte: u8| byte.is_ascii() && self.vocabulary.find(&char::from(byte).to_string()).is_some();
        (0..=u8::MAX).filter(|&byte| !has_token[usize::from(byte)] && !is_spelled(byte)).collect()
    }

    fn scores(&self) -> Result<Cow<'_, [f64]>> {
        let scores = setting(self.reader, "scores", |metadata, key| match metadata.ints(key) {
            Some(whole) => Some(whole.iter().map(|&score| score as f64).collect()),
            None => metadata.floats(key).map(Cow::Borrowed),
        })?;
        let tokens = self.vocabulary.len();
        match scores.unwrap_or_else(|| vec![0.0; tokens].into()) {
            scores if scores.len() == tokens => Ok(scores),
            scores => Err(TokenizerError::new("scores", format!("{} scores for {tokens} tokens", scores.len()))),
        }
    }

    fn bpe(&self, algorithm: Algorithm) -> Result<BpeConfig> {
        let mut ids = HashMap::with_capacity(self.vocabulary.len());
        let is_piece = |&(_, text, kind): &(u32, &str, Kind)| match self.is_byte_level {
            // An added token of plain spaces would have the same bytes as one of `Ġ`.
            true => !text.is_empty() && text.chars().all(|c| byte_of(c).is_some()),
            false => !text.is_empty() && matches!(kind, Kind::Normal | Kind::Added | Kind::Control),
        };
        ids.extend(self.vocabulary.ordinary().filter(is_piece).map(|(id, text, _)| (text, id)));
        let merges =
            if algorithm == Algorithm::ByScore { self.merges_by_score(&ids)? } else { self.listed_merges(&ids)? };

        let mut config = BpeConfig::default();
        config.vocab = ids.into_iter().map(|(text, id)| (text.into(), id)).collect();
        if !self.is_byte_level {
            let bytes = self.vocabulary.iter().filter_map(|(id, _, kind)| Some((kind.byte()?, id)));
            // The crate wants a token for each byte. An id past the vocabulary stands for the unknown one.
            let missing = self.missing_bytes().into_iter().zip(self.vocabulary.len() as u32..);
            config.vocab.extend(bytes.chain(missing).map(|(byte, id)| (format!("<0x{byte:02X}>"), id)));
        }
        if let Some(id) = self.unknown {
            let own = self.vocabulary.text(id);
            let name = if config.vocab.get(own) == Some(&id) { own } else { UNKNOWN };
            config.vocab.insert(name.into(), id);
            config.unk_token = Some(name.into());
        }
        check_dense_merges(config.vocab.values().copied(), &merges)?;
        let spelling = |id| String::from(self.vocabulary.text(id));
        config.merges = merges.into_iter().map(|[left, right, _]| (spelling(left), spelling(right))).collect();
        config.byte_level = self.is_byte_level;
        config.byte_fallback = self.is_set("byte_fallback");
        config.fuse_unk = self.is_set("fuse_unk");
        config.ignore_merges = self.is_set("ignore_merges");
        Ok(config)
    }

    /// The model's list of merges, as far as `ids` has their tokens. Of two that are alike, the first counts.
    fn listed_merges(&self, ids: &HashMap<&str, u32>) -> Result<Vec<Merge>> {
        let rules = setting(self.reader, "merges", Metadata::texts)?;
        let rules = rules.ok_or_else(|| TokenizerError::new("merges", "it is missing"))?;
        let (mut merges, mut seen, mut joined) = (Vec::new(), HashSet::with_capacity(rules.len()), String::new());
        for (rank, rule) in rules.iter().enumerate() {
            let malformed = || TokenizerError::new("merges", format!("merge {rank} is not two tokens and a space"));
            let (left, right) = rule.split_once(' ').ok_or_else(malformed)?;
            joined.clear();
            joined.extend([left, right]);
            if let (Some(&left), Some(&right), Some(&id)) = (ids.get(left), ids.get(right), ids.get(&*joined))
                && seen.insert((left, right))
            {
                merges.push([left, right, id]);
            }
        }
        Ok(merges)
    }

    /// Every way to join two tokens into a third, the best score first. Among equal scores, as runs of spaces have, the
    /// longer left part goes first, so that a run grows from its left as in SentencePiece.
    fn merges_by_score(&self, ids: &HashMap<&str, u32>) -> Result<Vec<Merge>> {
        let (scores, mut merges) = (self.scores()?, Vec::new());
        for (&text, &id) in ids {
            for (length, (cut, _)) in text.char_indices().enumerate().skip(1) {
                if let Some(&left) = ids.get(&text[..cut])
                    && let Some(&right) = ids.get(&text[cut..])
                {
                    // Adding zero turns -0 into 0.
                    merges.push((scores[id as usize] + 0.0, (Reverse(length), id), [left, right, id]));
                }
            }
        }
        merges.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        Ok(merges.into_iter().map(|(.., merge)| merge).collect())
    }

    fn wordpiece(&self, has_hashes: bool) -> Result<WordPieceConfig> {
        let spelling = |text: &str| match text.strip_prefix(SPACE) {
            _ if has_hashes => text.into(),
            Some(start) => start.into(),
            None => format!("##{text}"),
        };
        let unknown = self.unknown.ok_or_else(|| TokenizerError::new("unknown_token_id", "WordPiece needs it"))?;
        let mut config = WordPieceConfig::default();
        config.vocab = self.vocabulary.ordinary().map(|(id, text, _)| (spelling(text), id)).collect();
        config.vocab.insert(UNKNOWN.into(), unknown);
        config.unk_token = UNKNOWN.into();
        config.max_input_chars_per_word = self.options["max_input_chars_per_word"].as_u64().map(|most| most as usize);
        Ok(config)
    }

    /// A piece's place is its id, so those that text must not become are left empty.
    fn scored_pieces(&self) -> Result<Vec<(String, f64)>> {
        let mut pieces: Vec<_> = self.scores()?.iter().map(|&score| (String::new(), score)).collect();
        for (id, text, _) in self.vocabulary.ordinary().filter(|token| token.2 != Kind::Unknown) {
            pieces[id as usize].0 = text.into();
        }
        Ok(pieces)
    }
}

/// The crate's first tokens are those that no merge makes, and then the others in the order of their merges.
fn check_dense_merges(ids: impl Iterator<Item = u32>, merges: &[Merge]) -> Result<()> {
    let products: HashSet<_> = merges.iter().map(|merge| merge[2]).collect();
    let mut alphabet: Vec<_> = ids.filter(|id| !products.contains(id)).collect();
    alphabet.sort_unstable();
    let mut dense = HashSet::new();
    for id in alphabet.into_iter().chain(merges.iter().map(|merge| merge[2])) {
        if dense.insert(id) && dense.len() == DENSE_TOKENS {
            break;
        }
    }
    match merges.iter().filter(|[left, right, _]| dense.contains(left) && dense.contains(right)).count() {
        ..=MAX_DENSE_MERGES => Ok(()),
        count => Err(TokenizerError::new(
            "merges",
            format!("{count} join two of the first {DENSE_TOKENS} tokens, past the limit of {MAX_DENSE_MERGES}"),
        )),
    }
}
