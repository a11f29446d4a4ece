//! Tokenizers built from a model's `tokenizer.ggml.*` metadata.

mod added;
mod byte_level;
mod decoder;
mod ends;
mod merge;
mod sentencepiece;
mod split;
mod unread;
mod vocabulary;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use flowg_ir::Metadata;
use flowg_ir::keys::Reader;

use added::{Finder, Piece, Rules};
use byte_level::ByteLevel;
pub use decoder::Decoder;
use sentencepiece::SentencePiece;
use vocabulary::{Kind, Vocabulary};

/// Why a model's metadata does not describe a usable tokenizer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TokenizerError(String);

impl TokenizerError {
    fn new(key: &str, cause: impl std::fmt::Display) -> Self {
        Self(format!("metadata \"tokenizer.ggml.{key}\": {cause}"))
    }
}

type Result<T> = std::result::Result<T, TokenizerError>;

/// Reads `tokenizer.ggml.KEY` with one of [`Metadata`]'s getters. An entry of another type is an error.
fn setting<'m, T>(reader: &'m Reader, key: &str, get: fn(&'m Metadata, &str) -> Option<T>) -> Result<Option<T>> {
    let full = format!("tokenizer.ggml.{key}");
    match (get(reader.metadata(), &full), reader.get(&full)) {
        (None, Some(_)) => Err(TokenizerError::new(key, "it has the wrong type")),
        (value, _) => Ok(value),
    }
}

enum Model {
    ByteLevel(Box<ByteLevel>),
    SentencePiece(SentencePiece),
}

impl Model {
    fn normalize<'t>(&self, text: &'t str) -> Cow<'t, str> {
        match self {
            Self::ByteLevel(model) => model.normalize(text),
            Self::SentencePiece(model) => model.normalize(text),
        }
    }
}

/// The names by which a chat template knows the special tokens of a GGUF file, beside the first and the last.
const SPECIAL_NAMES: &[(&str, &str)] = &[
    ("cls_token", "cls_token_id"),
    ("mask_token", "mask_token_id"),
    ("pad_token", "padding_token_id"),
    ("sep_token", "seperator_token_id"),
    ("unk_token", "unknown_token_id"),
];

fn special_tokens(
    reader: &Reader,
    vocabulary: &Vocabulary<'_>,
    ends: [Option<u32>; 2],
) -> Result<BTreeMap<String, String>> {
    let texts = setting(reader, "special_texts", Metadata::texts)?.unwrap_or_default();
    if let Some(names) = setting(reader, "special_names", Metadata::texts)? {
        return Ok(names.iter().cloned().zip(texts.iter().cloned()).collect());
    }
    // llama.cpp defines these two for every model, and passes over an id that is out of range.
    let mut tokens = BTreeMap::new();
    for (name, id) in ["bos_token", "eos_token"].into_iter().zip(ends) {
        tokens.insert(name.into(), id.map_or("", |id| vocabulary.text(id)).into());
    }
    for (name, key) in SPECIAL_NAMES {
        tokens.extend(
            vocabulary.declared(reader, key).ok().flatten().map(|id| (name.to_string(), vocabulary.text(id).into())),
        );
    }
    Ok(tokens)
}

/// Turns text into token ids and back: byte-level BPE or SentencePiece BPE.
///
/// ```
/// let mut metadata = flowg_ir::Metadata::new();
/// metadata.set("tokenizer.ggml.model", "gpt2");
/// metadata.set("tokenizer.ggml.pre", "gpt-2");
/// metadata.set("tokenizer.ggml.tokens", ["h", "i", "Ġ", "hi"].map(String::from).to_vec());
/// metadata.set("tokenizer.ggml.merges", vec![String::from("h i")]);
///
/// let tokenizer = flowg_llm::Tokenizer::from_metadata(&metadata)?.unwrap();
/// assert_eq!(tokenizer.encode("hi hi", false), [3, 2, 3]);
/// assert_eq!(tokenizer.decode(&[3, 2, 3]), "hi hi");
/// # Ok::<(), flowg_llm::TokenizerError>(())
/// ```
pub struct Tokenizer {
    model: Model,
    /// For its spellings of the tokens; cheap to hold, since clones share their entries.
    metadata: Metadata,
    kinds: Vec<Kind>,
    rules: Rules,
    /// Every token that is matched whole, as the vocabulary spells it.
    spellings: Finder,
    /// Without control tokens and with them: those that are found in the text as it is, and then in the normalized text.
    finders: [[Finder; 2]; 2],
    bos: Option<u32>,
    eos: Option<u32>,
    /// The tokens that go before a text, and behind it.
    pub(crate) leading: Vec<u32>,
    pub(crate) trailing: Vec<u32>,
    /// Whether a chat gets no token that its template did not write, as in `transformers`.
    pub(crate) is_checkpoint: bool,
    /// By the names that a chat template knows.
    pub(crate) special_tokens: BTreeMap<String, String>,
    ends: Vec<u32>,
    longest_spelling: usize,
}

impl Tokenizer {
    /// Builds the tokenizer of a model, or gives `None` if the model has none. A key of `tokenizer.*` that is not
    /// implemented, and could change the tokens, is refused.
    pub fn from_metadata(metadata: &Metadata) -> Result<Option<Self>> {
        let reader = &Reader::new(metadata.clone());
        if let Some(cause) = setting(reader, "refusal", Metadata::text)? {
            return Err(TokenizerError(cause.into()));
        }
        match setting(reader, "model", Metadata::text)? {
            None | Some("no_vocab" | "none") => Ok(None),
            Some(name @ ("gpt2" | "llama" | "gemma4")) => {
                let tokenizer = Self::read(reader, name)?;
                unread::refuse_the_rest(reader).map(|()| Some(tokenizer)).map_err(TokenizerError)
            }
            Some(name) => Err(TokenizerError::new(
                "model",
                format!(
                    "{name:?} is not supported, only \"gpt2\" (byte-level BPE), \"llama\" and \"gemma4\" (SentencePiece)"
                ),
            )),
        }
    }

    fn read(reader: &Reader, name: &str) -> Result<Self> {
        let is_checkpoint = setting(reader, "from_checkpoint", Metadata::bool)? == Some(true);
        let mut vocabulary = Vocabulary::read(reader)?;
        let ends = ends::settle(reader, &mut vocabulary, is_checkpoint)?;
        let (model, usually_adds_bos, [usual_bos, usual_eos]) = if name == "gpt2" {
            let model = ByteLevel::new(reader, &vocabulary, is_checkpoint)?;
            let adds_bos = model.family.adds_bos;
            (Model::ByteLevel(Box::new(model)), adds_bos, [None, None])
        } else {
            let model = SentencePiece::new(reader, &vocabulary, is_checkpoint || name == "gemma4")?;
            (Model::SentencePiece(model), true, ["<s>", "</s>"].map(|text| vocabulary.find(text)))
        };
        let id = |key| vocabulary.declared(reader, key);
        let (bos, eos) = (id("bos_token_id")?.or(usual_bos), id("eos_token_id")?.or(usual_eos));
        let around = |list, flag, usual, id: Option<u32>| {
            let is_added = setting(reader, flag, Metadata::bool)?.unwrap_or(usual);
            Ok(vocabulary.declared_list(reader, list)?.unwrap_or(Vec::from_iter(id.filter(|_| is_added))))
        };

        let rules = Rules::read(reader, &vocabulary)?;
        let whole: Vec<_> = vocabulary.iter().filter(|token| token.2.is_matched_whole()).collect();
        let finder = |with_control: bool, normalized: bool| {
            let wanted = whole.iter().filter(|&&(id, _, kind)| {
                (with_control || kind == Kind::Added) && added::has(&rules.normalized, id) == normalized
            });
            Finder::new(wanted.map(|&(id, text, _)| (id, if normalized { model.normalize(text) } else { text.into() })))
        };
        let finders = [[finder(false, false)?, finder(false, true)?], [finder(true, false)?, finder(true, true)?]];
        Ok(Self {
            spellings: match rules.normalized[..] {
                [] => finders[1][0].clone(),
                _ => Finder::new(whole.iter().map(|&(id, text, _)| (id, text.into())))?,
            },
            leading: around("leading_token_ids", "add_bos_token", usually_adds_bos, bos)?,
            trailing: around("trailing_token_ids", "add_eos_token", false, eos)?,
            special_tokens: special_tokens(reader, &vocabulary, [bos, eos])?,
            longest_spelling: vocabulary.iter().map(|(_, text, _)| text.len()).fold(1, usize::max),
            metadata: reader.metadata().clone(),
            kinds: vocabulary.into_kinds(),
            model,
            rules,
            finders,
            bos,
            eos,
            is_checkpoint,
            ends,
        })
    }

    /// The ids of a text, with no BOS added. Only with `parse_special` does the spelling of a control
    /// token, such as `<|im_end|>`, become that token; otherwise it is ordinary text.
    pub fn encode(&self, text: &str, parse_special: bool) -> Vec<u32> {
        self.encode_marked(text, parse_special, None)
    }

    /// Where `text` spells control tokens, in order. One that starts inside another is listed too.
    pub(crate) fn controls<'t>(&'t self, text: &'t str) -> impl Iterator<Item = Range<usize>> + 't {
        let mut from = 0;
        std::iter::from_fn(move || {
            loop {
                let (id, found) = self.spellings.find(text, from)?;
                if self.kinds[id as usize] != Kind::Added {
                    from = found.start + 1;
                    return Some(found);
                }
                // Unless it has a rule, an added token always wins over what it holds.
                let has_rule = added::has(&self.rules.normalized, id) || added::has(&self.rules.single_word, id);
                from = if has_rule { found.start + 1 } else { found.end };
            }
        })
    }

    /// [`Self::encode`], where a token's spelling is text if it follows `mark`, which is dropped.
    pub(crate) fn encode_marked(&self, text: &str, parse_special: bool, mark: Option<char>) -> Vec<u32> {
        let ([raw, normalized], mut ids) = (&self.finders[usize::from(parse_special)], Vec::new());
        for piece in raw.split(text, &self.rules, mark) {
            let outer = match piece {
                Piece::Token(id) => {
                    ids.push(id);
                    continue;
                }
                Piece::Text(range) => range,
            };
            let part = self.model.normalize(&text[outer.clone()]);
            for piece in normalized.split(&part, &self.rules, mark) {
                match piece {
                    Piece::Token(id) => ids.push(id),
                    Piece::Text(inner) => {
                        let (is_first, plain) =
                            (outer.start + inner.start == 0, part[inner].replace(mark.as_slice(), ""));
                        match &self.model {
                            Model::ByteLevel(model) => model.encode(&plain, &mut ids),
                            Model::SentencePiece(model) => model.encode(&plain, is_first, &mut ids),
                        }
                    }
                }
            }
        }
        ids
    }

    /// The control token that `text` spells, if it spells one and nothing else.
    pub fn control_token(&self, text: &str) -> Option<u32> {
        let (id, found) = self.spellings.find(text, 0)?;
        (found.len() == text.len() && self.kinds[id as usize] == Kind::Control).then_some(id)
    }

    /// The bytes of the longest token.
    pub(crate) fn longest_spelling(&self) -> usize {
        self.longest_spelling
    }

    /// The text of a whole sequence, without control tokens or the space that SentencePiece puts first.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut decoder = self.decoder();
        let mut text: String = ids.iter().map(|&id| decoder.push(id)).collect();
        text += &decoder.finish();
        if matches!(&self.model, Model::SentencePiece(model) if model.prefixes_space()) && text.starts_with(' ') {
            text.remove(0);
        }
        text
    }

    /// A decoder for tokens that continue a text and arrive one at a time.
    pub fn decoder(&self) -> Decoder<'_> {
        Decoder::new(self)
    }

    /// The token that begins a text.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The token that ends a text.
    pub fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// Whether the model expects [`Tokenizer::bos`] in front of a prompt.
    pub fn add_bos(&self) -> bool {
        self.bos.is_some_and(|bos| self.leading.contains(&bos))
    }

    /// Whether this token ends the text, a turn or a message.
    pub fn is_end(&self, id: u32) -> bool {
        self.ends.contains(&id)
    }

    /// The number of tokens.
    pub fn vocabulary_size(&self) -> usize {
        self.kinds.len()
    }

    /// A token as the vocabulary spells it, such as `<s>` or `Ġthe`.
    pub fn spelling(&self, id: u32) -> Option<&str> {
        self.metadata.texts("tokenizer.ggml.tokens")?.get(id as usize).map(String::as_str)
    }

    /// Adds what was settled from defaults and from tables of names, so that another host needs neither.
    pub(crate) fn describe(&self, metadata: &mut Metadata) {
        let ids = |ids: &[u32]| ids.iter().copied().map(i64::from).collect::<Vec<_>>();
        metadata.set("llm.tokens.kinds", self.kinds.iter().map(|kind| kind.letter()).collect::<String>());
        metadata.set("llm.tokens.start", ids(&self.leading));
        metadata.set("llm.tokens.finish", ids(&self.trailing));
        metadata.set("llm.tokens.ends", ids(&self.ends));
        metadata.set("llm.tokens.lstrip", ids(&self.rules.lstrip));
        metadata.set("llm.tokens.strips", ids(&self.rules.rstrip));
        metadata.set("llm.tokens.single_word", ids(&self.rules.single_word));
        metadata.set("llm.tokens.normalized", ids(&self.rules.normalized));
        if let Model::SentencePiece(model) = &self.model {
            metadata.set("llm.tokens.by_rank", model.merges.is_some());
        } else if let Model::ByteLevel(model) = &self.model {
            metadata.set("llm.tokens.splits", model.family.patterns());
            metadata.set("llm.tokens.whole_words", model.whole_words);
            metadata.set("llm.tokens.composes", model.composes);
        }
    }

    /// Appends the bytes that a token stands for. A control token, or an id past the vocabulary, has none.
    fn write_bytes(&self, id: u32, out: &mut Vec<u8>) {
        let Some(text) = self.spelling(id) else { return };
        match (self.kinds[id as usize], &self.model) {
            (Kind::Control | Kind::Unused, _) => {}
            (Kind::Unknown, _) => out.extend("\u{fffd}".bytes()),
            (Kind::Added, _) => out.extend(text.bytes()),
            (Kind::Byte(byte), _) => out.push(byte),
            (Kind::Normal, Model::ByteLevel(_)) => byte_level::write_bytes(text, out),
            (Kind::Normal, Model::SentencePiece(_)) => out.extend(text.replace(sentencepiece::SPACE, " ").bytes()),
        }
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("tokens", &self.kinds.len()).finish_non_exhaustive()
    }
}
