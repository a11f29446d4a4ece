//! Tokenizers built from a model's `tokenizer.ggml.*` metadata.
//!
//! The `tokenizers` crate does the work. flowg finds the added tokens itself, since it decides for each spelling of a
//! control token whether it is that token or text, and it decodes itself, to stream bytes.

mod added;
mod charsmap;
mod decoder;
mod ends;
mod families;
mod frame;
mod model;
mod page;
mod pipeline;
mod recipe;
mod unread;
mod vocabulary;

use std::collections::BTreeMap;
use std::ops::Range;

use flowg_ir::Metadata;
use flowg_ir::keys::Reader;
use tokenizers::pipeline::Template;

use added::{Finder, Piece, Rules};
pub use decoder::Decoder;
use frame::Frame;
use pipeline::Pipeline;
use recipe::Recipe;
use vocabulary::{Kind, Vocabulary};

/// How SentencePiece spells a space.
const SPACE: &str = "\u{2581}";

/// Why a model's metadata does not describe a usable tokenizer, or why that gave up on a text.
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

/// Turns text into token ids and back: BPE, WordPiece or Unigram.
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
    pipeline: Pipeline,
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
    /// The same for two texts that a model is to compare.
    pair: Template,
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
            Some(name) => {
                let tokenizer = Self::read(reader, name)?;
                unread::refuse_the_rest(reader).map(|()| Some(tokenizer)).map_err(TokenizerError)
            }
        }
    }

    fn read(reader: &Reader, name: &str) -> Result<Self> {
        let is_checkpoint = setting(reader, "from_checkpoint", Metadata::bool)? == Some(true);
        let mut vocabulary = Vocabulary::read(reader)?;
        let ends = ends::settle(reader, &mut vocabulary, is_checkpoint)?;
        let recipe = Recipe::read(reader, name, &vocabulary, is_checkpoint)?;
        let pipeline = Pipeline::new(reader, &recipe, &vocabulary)?;
        let [bos, eos] = frame::first_and_last(reader, &recipe, &vocabulary)?;
        let Frame { leading, trailing, pair } = Frame::read(reader, &recipe, &pipeline, &vocabulary)?;

        let rules = Rules::read(reader, &vocabulary)?;
        let whole: Vec<_> = vocabulary.iter().filter(|token| token.2.is_matched_whole()).collect();
        let finder = |with_control: bool, normalized: bool| {
            let wanted = whole.iter().filter(|&&(id, _, kind)| {
                (with_control || kind == Kind::Added) && added::has(&rules.normalized, id) == normalized
            });
            let spelled = |&(id, text, _)| Ok((id, if normalized { pipeline.normalize(text)? } else { text.into() }));
            Finder::new(wanted.map(spelled).collect::<Result<Vec<_>>>()?.into_iter())
        };
        let finders = [[finder(false, false)?, finder(false, true)?], [finder(true, false)?, finder(true, true)?]];
        Ok(Self {
            spellings: match rules.normalized[..] {
                [] => finders[1][0].clone(),
                _ => Finder::new(whole.iter().map(|&(id, text, _)| (id, text.into())))?,
            },
            special_tokens: special_tokens(reader, &vocabulary, [bos, eos])?,
            longest_spelling: vocabulary.iter().map(|(_, text, _)| text.len()).fold(1, usize::max),
            metadata: reader.metadata().clone(),
            kinds: vocabulary.into_kinds(),
            pipeline,
            leading,
            trailing,
            pair,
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
    ///
    /// Where [`Self::try_encode`] fails, this encodes each half of the text by itself.
    pub fn encode(&self, text: &str, parse_special: bool) -> Vec<u32> {
        self.try_encode(text, parse_special).unwrap_or_else(|_| {
            match text.split_at(text.floor_char_boundary(text.len() / 2)) {
                ("", _) => Vec::new(),
                (first, second) => [self.encode(first, parse_special), self.encode(second, parse_special)].concat(),
            }
        })
    }

    /// The same, but a text on which the tokenizer gives up is an error. A few patterns do so on a million spaces in a row.
    pub fn try_encode(&self, text: &str, parse_special: bool) -> Result<Vec<u32>> {
        self.encode_marked(text, parse_special, None)
    }

    /// `text` with `mark` before each spelling of a control token.
    pub(crate) fn marked(&self, text: &str, mark: char) -> String {
        let (mut marked, mut done) = (String::new(), 0);
        for Range { start, .. } in self.controls(text) {
            marked.extend([&text[done..start], mark.encode_utf8(&mut [0; 4])]);
            done = start;
        }
        marked + &text[done..]
    }

    /// `text` in lower case, but for the spellings of control tokens.
    pub(crate) fn lowercased(&self, text: &str) -> String {
        let (mut lowered, mut done) = (String::new(), 0);
        for Range { start, end } in self.controls(text).chain(std::iter::once(text.len()..text.len())) {
            if start >= done {
                lowered.extend(text[done..start].chars().flat_map(char::to_lowercase));
                lowered += &text[start..end];
                done = end;
            }
        }
        lowered
    }

    /// Whether `text` would hold a control token once it is normalized, though a mark stands before each spelling of one.
    pub(crate) fn hides_control(&self, text: &str, mark: char) -> bool {
        let is_control = |id: u32| self.kinds[id as usize] == Kind::Control;
        if !self.rules.normalized.iter().any(|&id| is_control(id)) {
            return false;
        }
        self.pipeline.normalize(&self.marked(text, mark)).is_ok_and(|text| {
            let pieces = self.finders[1][1].split(&text, &self.rules, Some(mark));
            pieces.iter().any(|piece| matches!(*piece, Piece::Token(id) if is_control(id)))
        })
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

    /// [`Self::try_encode`], where a token's spelling is text if it follows `mark`, which is dropped.
    pub(crate) fn encode_marked(&self, text: &str, parse_special: bool, mark: Option<char>) -> Result<Vec<u32>> {
        let ([raw, normalized], mut ids) = (&self.finders[usize::from(parse_special)], Vec::new());
        for piece in raw.split(text, &self.rules, mark) {
            let outer = match piece {
                Piece::Token(id) => {
                    ids.push(id);
                    continue;
                }
                Piece::Text(range) => range,
            };
            let part = self.pipeline.normalize(&text[outer.clone()])?;
            for piece in normalized.split(&part, &self.rules, mark) {
                match piece {
                    Piece::Token(id) => ids.push(id),
                    Piece::Text(inner) => {
                        let is_first = outer.start + inner.start == 0;
                        self.pipeline.encode(part[inner].replace(mark.as_slice(), ""), is_first, &mut ids)?;
                    }
                }
            }
        }
        Ok(ids)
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

    /// The text of a whole sequence, without control tokens or the space that the tokenizer puts first.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut decoder = self.decoder();
        let mut text: String = ids.iter().map(|&id| decoder.push(id)).collect();
        text += &decoder.finish();
        if self.pipeline.prefixes_space() && text.starts_with(' ') {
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

    /// The tokens that [end](Self::is_end) a text.
    pub fn ends(&self) -> &[u32] {
        &self.ends
    }

    /// Whether this token ends the text, a turn or a message.
    pub fn is_end(&self, id: u32) -> bool {
        self.ends.contains(&id)
    }

    /// The bytes that a token stands for. A control token has none.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write_bytes(id, &mut bytes);
        bytes
    }

    /// Whether a token stands for some text.
    pub(crate) fn is_text(&self, id: u32) -> bool {
        matches!(self.kinds.get(id as usize), Some(Kind::Normal | Kind::Added | Kind::Byte(_)))
    }

    /// The number of tokens.
    pub fn vocabulary_size(&self) -> usize {
        self.kinds.len()
    }

    /// A token as the vocabulary spells it, such as `<s>` or `Ġthe`.
    pub fn spelling(&self, id: u32) -> Option<&str> {
        self.metadata.texts("tokenizer.ggml.tokens")?.get(id as usize).map(String::as_str)
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("tokens", &self.kinds.len()).finish_non_exhaustive()
    }
}
