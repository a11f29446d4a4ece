//! How each family of byte-level tokenizers cuts text into words before merging.

use regex_automata::Input;
use regex_automata::meta::Regex;

use super::{Result, TokenizerError};

/// One pass, which cuts each piece of the pass before it at the edges of its matches.
#[derive(Clone, Copy)]
enum Pass {
    Isolate(&'static str),
    /// A pattern followed by `|\s+(?!\S)|\s+`. The look-ahead is done by hand, so nothing backtracks.
    Words(&'static str),
}
use Pass::{Isolate, Words};

const GPT2: Pass = Words(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+");
const LLAMA3: Pass =
    Words(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+");
const QWEN2: Pass =
    Words(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+");
const TEKKEN: Pass = Words(concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
));

const GPT4O: Pass = Words(concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
));

pub(super) struct Family {
    /// The values of `tokenizer.ggml.pre` that select it.
    names: &'static [&'static str],
    passes: &'static [Pass],
    /// Whether a word that is itself a token is taken without merging.
    pub whole_words: bool,
    /// What a missing `add_bos_token` means.
    pub adds_bos: bool,
    /// Whether text is first brought into Unicode's normal form C.
    pub composes: bool,
}

const fn plain(names: &'static [&'static str], passes: &'static [Pass]) -> Family {
    Family { names, passes, whole_words: false, adds_bos: false, composes: false }
}

const FAMILIES: &[Family] = &[
    plain(&["default"], &[Isolate(r"[\p{P}$+<=>^~|]+"), GPT2, Isolate(r"\p{N}+"), Isolate("[0-9]{3}")]),
    plain(&["gpt-2", "phi-2"], &[GPT2]),
    Family { composes: true, ..plain(&["mpt", "olmo"], &[GPT2]) },
    plain(&["gpt-4o"], &[GPT4O]),
    plain(&["smollm", "starcoder", "refact", "command-r"], &[Isolate(r"\p{N}"), GPT2]),
    Family { composes: true, ..plain(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]) },
    plain(&["stablelm2"], &[QWEN2]),
    plain(&["smaug-bpe", "dbrx"], &[LLAMA3]),
    Family {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3"],
        passes: &[LLAMA3],
        whole_words: true,
        adds_bos: true,
        composes: false,
    },
    Family { names: &["tekken"], passes: &[TEKKEN], whole_words: true, adds_bos: true, composes: false },
];

impl Family {
    pub(super) fn named(name: &str) -> Result<&'static Self> {
        FAMILIES.iter().find(|family| family.names.contains(&name)).ok_or_else(|| {
            let known: Vec<_> = FAMILIES.iter().flat_map(|family| family.names).copied().collect();
            TokenizerError::new("pre", format!("unknown pre-tokenizer {name:?}; supported: {}", known.join(", ")))
        })
    }

    /// The family whose [`Self::patterns`] these are.
    pub(super) fn of_patterns(patterns: &[String]) -> Result<&'static Self> {
        let unknown = || TokenizerError::new("pre", format!("unknown pre-tokenizer {:.400}", format!("{patterns:?}")));
        FAMILIES.iter().find(|family| family.patterns() == patterns).ok_or_else(unknown)
    }

    /// The passes as expressions for an engine that can look ahead.
    pub(super) fn patterns(&self) -> Vec<String> {
        let spell = |pass: &Pass| match *pass {
            Isolate(pattern) => pattern.into(),
            Words(pattern) => format!(r"{pattern}|\s+(?!\S)|\s+"),
        };
        self.passes.iter().map(spell).collect()
    }

    pub(super) fn compile(&self) -> Vec<Regex> {
        let compile = |pass: &Pass| {
            match *pass {
                Isolate(pattern) => Regex::new(pattern),
                Words(pattern) => Regex::new_many(&[pattern, r"\s+"]),
            }
            .expect("the table's patterns are valid")
        };
        self.passes.iter().map(compile).collect()
    }
}

/// Calls `word` with each piece of `text`, in order. The pieces cover the text.
pub(super) fn split(passes: &[Regex], text: &str, word: &mut impl FnMut(&str)) {
    if text.is_empty() {
        return;
    }
    let Some((pass, later)) = passes.split_first() else { return word(text) };
    let mut done = 0;
    while let Some(found) = pass.search(&Input::new(text).range(done..)) {
        let mut end = found.end();
        if found.pattern().as_usize() == 1 && end < text.len() {
            // A run of spaces leaves its last one to the word that follows, unless that is all it has.
            end = Some(text.floor_char_boundary(end - 1)).filter(|&last| last > found.start()).unwrap_or(end);
        }
        split(later, &text[done..found.start()], word);
        split(later, &text[found.start()..end], word);
        done = end;
    }
    split(later, &text[done..], word);
}
