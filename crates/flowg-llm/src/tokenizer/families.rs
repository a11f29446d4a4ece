//! What each value of `tokenizer.ggml.pre` stands for: how a BPE tokenizer cuts text into words before merging.
//!
//! The `tokenizers` crate knows the widespread patterns by their exact spelling, and runs them without backtracking.

use super::{Result, TokenizerError};

/// Joins alternatives, each a pattern or the name of one that several families share.
macro_rules! any_of {
    (@ contractions) => { "(?i:'s|'t|'re|'ve|'m|'ll|'d)" };
    (@ spaces) => { r"\s+(?!\S)|\s+" };
    (@ cased) => { any_of!(@ (cased "")) };
    (@ cased_with_contractions) => { any_of!(@ (cased "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")) };
    (@ (cased $ending:literal)) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+", $ending, "|",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*", $ending,
        )
    };
    (@ word) => { r"[^\r\n\p{L}\p{N}]?\p{L}+" };
    (@ signs) => { r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+" };
    (@ signs_and_slashes) => { r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+" };
    (@ deepseek_word) => {
        concat!(r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"##, "[^\r\n", r"\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+")
    };
    (@ $pattern:literal) => { $pattern };
    ($first:tt $(, $rest:tt)*) => { concat!(any_of!(@ $first) $(, "|", any_of!(@ $rest))*) };
}

const GPT2: &str = any_of!(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+", spaces);
const LLAMA3: &str = any_of!(contractions, word, r"\p{N}{1,3}", signs, spaces);
const QWEN2: &str = any_of!(contractions, word, r"\p{N}", signs, spaces);
const QWEN35: &str =
    any_of!(contractions, r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+", spaces);
const TEKKEN: &str = any_of!(cased, r"\p{N}", signs_and_slashes, spaces);
const GPT4O: &str = any_of!(cased_with_contractions, r"\p{N}{1,3}", signs_and_slashes, spaces);
const DEEPSEEK3: &str = any_of!(deepseek_word, " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+", spaces);
const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";
const KIMI: &str = any_of!(
    r"[\p{Han}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"\p{N}{1,3}",
    signs,
    spaces
);

const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
/// Groups of three digits that are counted from the right. Only a number's first group is looked for, and a later pass
/// cuts the rest from the left: to look ahead from each group would take quadratic time.
const LEADING_DIGITS: &str = r"(?<!\p{N})\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))";
/// The same for a number that ends a word.
const LEADING_DIGITS_OF_A_WORD: &str = r"(?<!\p{Nd})\p{Nd}{1,3}(?=(?:\p{Nd}{3})*(?![\p{L}\p{M}\p{Nd}\p{Pc}]))";

const HAN_AND_KANA: &str = "[\u{4E00}-\u{9FA5}\u{3040}-\u{309F}\u{30A0}-\u{30FF}]+";
/// Despite the intent, this takes in all scripts from U+0800 on.
const HAN_AND_HANGUL: &str = "[\u{4E00}-\u{9FA5}\u{800}-\u{4E00}\u{AC00}-\u{D7FF}]+";
const ASIAN_SCRIPTS: &str = "[\u{4E00}-\u{9FFF}\u{3400}-\u{4DBF}\u{F900}-\u{FAFF}\u{3040}-\u{30FF}\u{FF65}-\u{FF9F}\
    \u{2F00}-\u{2FDF}\u{E40}-\u{EFF}\u{1780}-\u{17FF}\u{1000}-\u{109F}\u{AA60}-\u{AA7F}\u{A9E0}-\u{A9FF}\
    \u{AC00}-\u{D7AF}\u{1100}-\u{11FF}]+";
const YOUTU_SCRIPTS: &str = "[\u{AC00}-\u{D7A3}\u{3131}-\u{318E}]+|[！…“”‘’—：；，\u{3001}-\u{303F}\u{FE30}-\u{FE4F}]+|\
    [\u{3105}-\u{312F}]+|[\u{4E00}-\u{9FA5}\u{3040}-\u{30FF}]+";
/// Most of the letters that have a case.
const CASED_LETTERS: &str = "\\s?[\
    A-Za-z\u{B5}\u{C0}-\u{D6}\u{D8}-\u{F6}\u{F8}-\u{1BA}\u{1BC}-\u{1BF}\u{1C4}-\u{293}\u{295}-\u{2AF}\
    \u{370}-\u{373}\u{376}-\u{377}\u{37B}-\u{37D}\u{37F}\u{386}\u{388}-\u{38A}\u{38C}\u{38E}-\u{3A1}\
    \u{3A3}-\u{3F5}\u{3F7}-\u{481}\u{48A}-\u{52F}\u{531}-\u{556}\u{10A0}-\u{10C5}\u{13A0}-\u{13F5}\u{13F8}-\u{13FD}\
    \u{1C90}-\u{1CBA}\u{1CBD}-\u{1CBF}\u{1D00}-\u{1D2B}\u{1D6B}-\u{1D77}\u{1D79}-\u{1D9A}\u{1E00}-\u{1F15}\
    \u{1F18}-\u{1F1D}\u{1F20}-\u{1F45}\u{1F48}-\u{1F4D}\u{1F50}-\u{1F57}\u{1F59}\u{1F5B}\u{1F5D}\u{1F5F}-\u{1F7D}\
    \u{1F80}-\u{1FB4}\u{1FB6}-\u{1FBC}\u{1FBE}\u{1FC2}-\u{1FC4}\u{1FC6}-\u{1FCC}\u{1FD0}-\u{1FD3}\u{1FD6}-\u{1FDB}\
    \u{1FE0}-\u{1FEC}\u{1FF2}-\u{1FF4}\u{1FF6}-\u{1FFC}\u{2102}\u{2107}\u{210A}-\u{2113}\u{2115}\u{2119}-\u{211D}\
    \u{2124}\u{2126}\u{2128}\u{212A}-\u{212D}\u{212F}-\u{2134}\u{2139}\u{213C}-\u{213F}\u{2145}-\u{2149}\u{214E}\
    \u{2183}-\u{2184}\u{2C00}-\u{2C7B}\u{2C7E}-\u{2CE4}\u{2CEB}-\u{2CEE}\u{2CF2}-\u{2CF3}\u{A640}-\u{A66D}\
    \u{A680}-\u{A69B}\u{A722}-\u{A76F}\u{A771}-\u{A787}\u{A78B}-\u{A78E}\u{AB70}-\u{ABBF}\u{FB00}-\u{FB06}\
    \u{FB13}-\u{FB17}\u{FF21}-\u{FF3A}\u{FF41}-\u{FF5A}\u{10400}-\u{1044F}\u{104B0}-\u{104D3}\u{104D8}-\u{104FB}\
    \u{10C80}-\u{10CB2}\u{10CC0}-\u{10CF2}\u{118A0}-\u{118DF}\u{1E900}-\u{1E943}]+";

/// What the tokens of a vocabulary are spelled with.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Alphabet {
    Bytes,
    /// Characters, with `▁` for a space.
    Characters,
    /// The same, where each `▁` starts a word, and the text starts with one.
    Words,
}

pub(super) struct Family {
    /// The values of `tokenizer.ggml.pre` that select it, with spaces between.
    names: &'static str,
    /// Each cuts the pieces of the one before it at the edges of its matches.
    pub patterns: &'static [&'static str],
    pub alphabet: Alphabet,
    /// Whether a word that is itself a token is taken without merging.
    pub whole_words: bool,
    /// What a missing `add_bos_token` means.
    pub adds_bos: bool,
    /// Whether text is first brought into Unicode's normal form C.
    pub composes: bool,
}

const fn row(names: &'static str, patterns: &'static [&'static str]) -> Family {
    Family { names, patterns, alphabet: Alphabet::Bytes, whole_words: false, adds_bos: false, composes: false }
}

#[rustfmt::skip]
const FAMILIES: &[Family] = &[
    row("default", &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
    row("falcon", &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"]),
    row("gpt-2 a.x-4.0 exaone4 gigachat granite-docling jais mellum modern-bert phi-2 roberta-bpe trillion", &[GPT2]),
    row("jina-de jina-es jina-v1-en jina-v2-code jina-v2-de jina-v2-es", &[GPT2]),
    row("mpt olmo", &[GPT2]).composing(),
    row("codeshell command-r exaone mellum2 minerva-7b refact smollm starcoder", &[DIGIT, GPT2]),
    row("superbpe", &[r"\p{N}+", LEADING_DIGITS, THREE_DIGITS]),
    row("chameleon", &["<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", DIGIT, r"[\p{P}!-/:-@\[-`{-~]", GPT2])
        .with_bos(),
    row("bloom gpt3-finnish poro-chat", &[BLOOM]),
    row("viking", &[BLOOM, DIGIT]),

    row("llama-bpe falcon-h1 falcon3 jina-v5-nano lfm2 llama-v3 llama3 midm-2.0", &[LLAMA3]).whole().with_bos(),
    row("chatglm-bpe dbrx smaug-bpe", &[LLAMA3]),
    row("glm4 glm5", &[LLAMA3]).whole(),
    row("minicpm5", &[THREE_DIGITS, LLAMA3]).whole(),
    row("jais-2", &[any_of!(
        contractions, word, r"\p{N}{1,3}", signs,
        r"(?:\s{512}|\s{256}|\s{128}|\s{64}|\s{32}|\s{16}|\s{8}|\s{4}|\s{1,2})(?!\S)|\s"
    )]),
    row("k2-horizon", &[any_of!(
        contractions, "[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}\u{200C}\u{200D}]+", r"\p{N}{1,3}", signs, spaces
    )]),

    row("qwen2 deepseek-r1-qwen", &[QWEN2]).composing(),
    row("domyn-edge f2llmv2 grok-2 hunyuan kormo megrez solar-open stablelm2", &[QWEN2]),
    row("bailingmoe bailingmoe2 llada-moe", &[QWEN2]),
    row("qwen35", &[QWEN35]),
    row("laguna", &[r"\n+", QWEN2]),
    row("ufakzeka", &[any_of!(word, r"\p{N}", signs, spaces)]),
    row("seed-coder", &[any_of!(contractions, word, r"\p{N}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+", spaces)]),
    row("exaone-moe", &[any_of!(
        contractions, r"[^\r\n\p{L}\p{N}]?\p{L}(?:[\p{L}\p{M}]| \p{L})*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]", spaces
    )]),

    row("gpt-4o kanana2 llama4 minimax-m2 talkie", &[GPT4O]),
    row("granite-embed-multi-97m inkling2", &[GPT4O]).whole(),
    row("cohere2moe tiny_aya", &[LEADING_DIGITS_OF_A_WORD, GPT4O]),
    row("tekken pixtral", &[TEKKEN]).whole().with_bos(),
    row("tekken-num3", &[any_of!(
        cased, r"(?<!\p{N})\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{3}", signs_and_slashes, spaces
    )]).whole().with_bos(),
    row("youtu", &[YOUTU_SCRIPTS, any_of!(cased_with_contractions, r"\p{N}", signs_and_slashes, spaces)]).whole(),
    row("flint", &[THREE_DIGITS, HAN_AND_KANA, any_of!(cased_with_contractions, r" ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+", spaces)]),
    row("kimi-k2", &[KIMI]),
    row("zonos3", &[r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"]),

    row("deepseek-coder", &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", HAN_AND_HANGUL, DIGIT]),
    row("deepseek-llm", &[
        r"[\r\n]", CASED_LETTERS, "\\s?[!-/:-~！-／：-～‘-‟\u{3000}-\u{3002}]+", r"\s+$", HAN_AND_HANGUL, r"\p{N}+",
    ]),
    row("deepseek-v3 hunyuan-dense hy_v4 joyai-llm", &[THREE_DIGITS, HAN_AND_KANA, DEEPSEEK3]),
    row("spark2_5", &[THREE_DIGITS, HAN_AND_KANA, any_of!(deepseek_word, r" ?[\p{P}\p{S}]+|[\r\n]", spaces), DIGIT]),
    row("afmoe", &[LEADING_DIGITS, THREE_DIGITS, ASIAN_SCRIPTS, DEEPSEEK3]),

    row("gemma4 granite-embed-multi-311m", &[]).of(Alphabet::Characters).with_bos(),
    row("domyn-small sarvam-moe", &[r"\n+"]).of(Alphabet::Characters),
    row("mmbert", &[]).of(Alphabet::Words),
];

impl Family {
    const fn whole(self) -> Self {
        Self { whole_words: true, ..self }
    }

    const fn with_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }

    const fn composing(self) -> Self {
        Self { composes: true, ..self }
    }

    const fn of(self, alphabet: Alphabet) -> Self {
        Self { alphabet, ..self }
    }

    pub(super) fn named(name: &str) -> Result<&'static Self> {
        let family = FAMILIES.iter().find(|family| family.names.split(' ').any(|known| known == name));
        family.ok_or_else(|| TokenizerError::new("pre", format!("unknown pre-tokenizer {name:?}")))
    }
}

/// Whether a pattern is known to mean the same in JavaScript, which has no `&&` in a class.
pub(super) fn is_portable(pattern: &str) -> bool {
    pattern != KIMI && FAMILIES.iter().any(|family| family.patterns.contains(&pattern))
}
