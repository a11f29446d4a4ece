//! Tokenizers built from a model's `tokenizer.ggml.*` metadata.

mod byte_level;
mod decoder;
mod merge;
mod sentencepiece;
mod split;
mod vocabulary;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};
use flowg_ir::Metadata;

use byte_level::ByteLevel;
pub use decoder::Decoder;
use sentencepiece::SentencePiece;
use vocabulary::{Kind, Vocabulary};

/// Why a model's metadata does not describe a usable tokenizer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("metadata \"tokenizer.ggml.{key}\": {cause}")]
pub struct TokenizerError {
    key: &'static str,
    cause: String,
}

impl TokenizerError {
    fn new(key: &'static str, cause: impl ToString) -> Self {
        Self { key, cause: cause.to_string() }
    }
}

type Result<T> = std::result::Result<T, TokenizerError>;

/// Reads `tokenizer.ggml.KEY` with one of [`Metadata`]'s getters. An entry of another type is an error.
fn setting<'m, T>(
    metadata: &'m Metadata,
    key: &'static str,
    get: fn(&'m Metadata, &str) -> Option<T>,
) -> Result<Option<T>> {
    let full = format!("tokenizer.ggml.{key}");
    match (get(metadata, &full), metadata.get(&full)) {
        (None, Some(_)) => Err(TokenizerError::new(key, "it has the wrong type")),
        (value, _) => Ok(value),
    }
}

/// Tokens that end a turn in widespread chat formats, which files often fail to declare.
const END_SPELLINGS: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
];

enum Model {
    ByteLevel(Box<ByteLevel>),
    SentencePiece(SentencePiece),
}

/// Finds tokens that are matched whole before the rest of the text is split.
struct WholeTokens {
    finder: AhoCorasick,
    ids: Vec<u32>,
}

impl WholeTokens {
    fn new(vocabulary: &Vocabulary<'_>, wanted: impl Fn(Kind) -> bool) -> Result<Self> {
        let tokens = vocabulary.iter().filter(|&(_, text, kind)| wanted(kind) && !text.is_empty());
        let (ids, texts): (Vec<_>, Vec<_>) = tokens.map(|(id, text, _)| (id, text)).unzip();
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::ContiguousNFA));
        Ok(Self { finder: builder.build(texts).map_err(|cause| TokenizerError::new("tokens", cause))?, ids })
    }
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
    with_control: WholeTokens,
    without_control: WholeTokens,
    bos: Option<u32>,
    eos: Option<u32>,
    add_bos: bool,
    ends: Vec<u32>,
    /// Tokens that swallow the white space after them.
    strips: Vec<u32>,
    longest_spelling: usize,
}

impl Tokenizer {
    /// Builds the tokenizer of a model, or gives `None` if the model has none.
    pub fn from_metadata(metadata: &Metadata) -> Result<Option<Self>> {
        if let Some(cause) = setting(metadata, "refusal", Metadata::text)? {
            return Err(TokenizerError::new("model", cause));
        }
        let Some(name) =
            setting(metadata, "model", Metadata::text)?.filter(|name| !matches!(*name, "no_vocab" | "none"))
        else {
            return Ok(None);
        };
        if !matches!(name, "gpt2" | "llama") {
            let cause =
                format!("{name:?} is not supported, only \"gpt2\" (byte-level BPE) and \"llama\" (SentencePiece)");
            return Err(TokenizerError::new("model", cause));
        }
        let vocabulary = Vocabulary::read(metadata)?;
        let (model, usually_adds_bos, [usual_bos, usual_eos]) = if name == "gpt2" {
            let model = ByteLevel::new(metadata, &vocabulary)?;
            let adds_bos = model.usually_adds_bos();
            (Model::ByteLevel(Box::new(model)), adds_bos, [None, None])
        } else {
            let usual = ["<s>", "</s>"].map(|text| vocabulary.find(text));
            (Model::SentencePiece(SentencePiece::new(metadata, &vocabulary)?), true, usual)
        };
        let id = |key| vocabulary.declared(metadata, key);
        let (bos, eos) = (id("bos_token_id")?.or(usual_bos), id("eos_token_id")?.or(usual_eos));
        let mut ends: Vec<_> = [eos, id("eot_token_id")?, id("eom_token_id")?].into_iter().flatten().collect();
        ends.extend(END_SPELLINGS.iter().filter_map(|text| vocabulary.find(text)));
        ends.extend(setting(metadata, "end_token_ids", Metadata::ints)?.into_iter().flatten().map(|&id| id as u32));
        // Files do not record this habit of Phi-3's tokenizer.
        let is_phi3 = name == "llama" && metadata.text("general.architecture") == Some("phi3");
        let strips = vocabulary.iter().filter(|&(_, text, kind)| {
            is_phi3 && matches!(kind, Kind::Control | Kind::Added) && !["<s>", "<|endoftext|>"].contains(&text)
        });
        Ok(Some(Self {
            model,
            strips: strips.map(|(id, ..)| id).collect(),
            longest_spelling: vocabulary.iter().map(|(_, text, _)| text.len()).fold(1, usize::max),
            metadata: metadata.clone(),
            with_control: WholeTokens::new(&vocabulary, |kind| {
                matches!(kind, Kind::Added | Kind::Control | Kind::Unknown)
            })?,
            without_control: WholeTokens::new(&vocabulary, |kind| kind == Kind::Added)?,
            kinds: vocabulary.into_kinds(),
            add_bos: bos.is_some() && setting(metadata, "add_bos_token", Metadata::bool)?.unwrap_or(usually_adds_bos),
            bos,
            eos,
            ends,
        }))
    }

    /// The ids of a text, with no BOS added. Only with `parse_special` does the spelling of a control
    /// token, such as `<|im_end|>`, become that token; otherwise it is ordinary text.
    pub fn encode(&self, text: &str, parse_special: bool) -> Vec<u32> {
        self.encode_marked(text, parse_special, None)
    }

    /// `text` with `mark` in front of each spelling of a control token.
    pub(crate) fn mark_controls(&self, text: &str, mark: char) -> String {
        let (mut marked, mut done, mut from) = (String::new(), 0, 0);
        while let Some(found) = self.with_control.finder.find(Input::new(text).range(from..)) {
            from = found.end();
            if self.kinds[self.with_control.ids[found.pattern()] as usize] != Kind::Added {
                marked.extend([&text[done..found.start()], mark.encode_utf8(&mut [0; 4])]);
                (done, from) = (found.start(), found.start() + 1);
            }
        }
        marked + &text[done..]
    }

    /// [`Self::encode`], where a token's spelling is text if it follows `mark`, which is dropped.
    pub(crate) fn encode_marked(&self, text: &str, parse_special: bool, mark: Option<char>) -> Vec<u32> {
        let whole = if parse_special { &self.with_control } else { &self.without_control };
        let encode_plain = |part: std::ops::Range<usize>, ids: &mut Vec<u32>| {
            let (is_first, text) = (part.start == 0, text[part].replace(mark.as_slice(), ""));
            let text = if ids.last().is_some_and(|id| self.strips.contains(id)) { text.trim_start() } else { &text };
            match &self.model {
                _ if text.is_empty() => {}
                Model::ByteLevel(model) => model.encode(text, ids),
                Model::SentencePiece(model) => model.encode(text, is_first, ids),
            }
        };
        let (mut ids, mut done, mut from) = (Vec::new(), 0, 0);
        while let Some(found) = whole.finder.find(Input::new(text).range(from..)) {
            from = found.start() + 1;
            if !text[..found.start()].ends_with(mark.as_slice()) {
                encode_plain(done..found.start(), &mut ids);
                ids.push(whole.ids[found.pattern()]);
                (done, from) = (found.end(), found.end());
            }
        }
        encode_plain(done..text.len(), &mut ids);
        ids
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
        self.add_bos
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
        metadata.set("llm.tokens.start", ids(self.bos.filter(|_| self.add_bos).as_slice()));
        metadata.set("llm.tokens.ends", ids(&self.ends));
        metadata.set("llm.tokens.strips", ids(&self.strips));
        if let Model::ByteLevel(model) = &self.model {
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
