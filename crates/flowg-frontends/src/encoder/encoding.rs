//! What a host must know of an encoder, in its metadata.

use flowg_ir::Metadata;

const VOCABULARY: &str = "encoder.vocabulary";
const MOST_TOKENS: &str = "encoder.most_tokens";
const SCORES: &str = "encoder.scores_pairs";
const LOWERCASES: &str = "encoder.lowercases";
const SKIPS_PROMPT: &str = "encoder.skips_prompt";
const PROMPT_NAMES: &str = "encoder.prompt_names";
const PROMPTS: &str = "encoder.prompts";
const DEFAULT_PROMPT: &str = "encoder.default_prompt";

/// How texts reach `encode(tokens i32[B, L], types i32[B, L], starts i32[B], lengths i32[B]) -> rows f32[B, _]`.
///
/// A text has the first `lengths` of its tokens, and those from `starts` on are pooled.
#[derive(Clone, Debug, Default)]
pub struct Encoding {
    /// The rows of its embedding.
    pub vocabulary: usize,
    /// The length to which a text is cut.
    pub most_tokens: usize,
    /// Whether it takes pairs of texts and gives scores.
    pub scores_pairs: bool,
    /// Whether a text is put in lower case before the tokenizer sees it.
    pub lowercases: bool,
    /// Whether a prompt's tokens are left out of the pooling.
    pub skips_prompt: bool,
    /// Texts to put in front, by their names.
    pub prompts: Vec<(String, String)>,
    /// The one that is used unless another is asked for.
    pub default_prompt: String,
}

impl Encoding {
    /// The name of the function.
    pub const FUNCTION: &str = "encode";
    /// The symbol for the texts of a run.
    pub const TEXTS: &str = "B";
    /// The symbol for the length that they are padded to.
    pub const LENGTH: &str = "L";
    /// The key that says why a language model gives no embeddings, although its files describe some.
    pub const REFUSAL: &str = "encoder.refusal";

    /// Whether a model says that it is an encoder.
    pub fn is_claimed(metadata: &Metadata) -> bool {
        metadata.get(VOCABULARY).is_some()
    }

    /// Reads it from a model's metadata.
    pub fn read(metadata: &Metadata) -> Result<Self, String> {
        let size = |key| match metadata.int(key) {
            Some(size @ 1..=0x7fff_ffff) => Ok(size as usize),
            _ => Err(format!("its metadata has no positive {key}")),
        };
        let flag = |key| metadata.bool(key) == Some(true);
        let texts = |key| metadata.texts(key).unwrap_or_default().iter().cloned();
        Ok(Self {
            vocabulary: size(VOCABULARY)?,
            most_tokens: size(MOST_TOKENS)?,
            scores_pairs: flag(SCORES),
            lowercases: flag(LOWERCASES),
            skips_prompt: flag(SKIPS_PROMPT),
            prompts: texts(PROMPT_NAMES).zip(texts(PROMPTS)).collect(),
            default_prompt: metadata.text(DEFAULT_PROMPT).unwrap_or_default().into(),
        })
    }

    pub(super) fn write(self, metadata: &mut Metadata) {
        let (names, prompts): (Vec<_>, Vec<_>) = self.prompts.into_iter().unzip();
        metadata.set(VOCABULARY, self.vocabulary as i64);
        metadata.set(MOST_TOKENS, self.most_tokens as i64);
        metadata.set(SCORES, self.scores_pairs);
        metadata.set(LOWERCASES, self.lowercases);
        metadata.set(SKIPS_PROMPT, self.skips_prompt);
        metadata.set(PROMPT_NAMES, names);
        metadata.set(PROMPTS, prompts);
        metadata.set(DEFAULT_PROMPT, self.default_prompt);
    }
}
