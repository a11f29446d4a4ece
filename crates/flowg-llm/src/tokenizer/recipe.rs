//! What a model's keys say of its tokenizer, with the stages spelled as in `tokenizer.json`.

use base64::prelude::{BASE64_STANDARD, Engine};
use flowg_ir::keys::Reader;
use flowg_ir::{Metadata, MetadataValue};
use serde_json::{Value, json};

use super::families::{Alphabet, Family};
use super::vocabulary::Vocabulary;
use super::{Result, SPACE, TokenizerError, setting};

/// How a word becomes tokens.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Algorithm {
    /// BPE by a list of merges.
    ByRank,
    /// SentencePiece's BPE, in which the token with the best score is made first.
    ByScore,
    /// `##` starts a token that continues a word. In GGUF it is `▁` that starts each of the others.
    WordPiece {
        has_hashes: bool,
    },
    Unigram,
}

pub(super) struct Recipe {
    pub algorithm: Algorithm,
    /// A `tokenizer.json` whose model has its options and no tokens.
    pub stages: Value,
    /// What a missing `add_bos_token` and a missing `add_eos_token` mean.
    pub adds_ends: [bool; 2],
    /// The spellings of those two tokens, unless they are declared.
    pub usual_ends: Option<[&'static str; 2]>,
}

fn flag(reader: &Reader, key: &str) -> Result<Option<bool>> {
    setting(reader, key, Metadata::bool)
}

fn stages(normalizers: Vec<Value>, pre_tokenizers: Vec<Value>, model: Value) -> Value {
    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "model": model,
    })
}

fn replace(kind: &str, pattern: &str, content: &str) -> Value {
    json!({"type": "Replace", "pattern": {kind: pattern}, "content": content})
}

fn escape_spaces(prepends: bool) -> Vec<Value> {
    let prepend = prepends.then(|| json!({"type": "Prepend", "prepend": SPACE}));
    prepend.into_iter().chain([replace("String", " ", SPACE)]).collect()
}

fn metaspace(scheme: &str, splits: bool) -> Value {
    json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": splits})
}

fn isolate(pattern: impl AsRef<str>) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern.as_ref()}, "behavior": "Isolated"})
}

fn falling_back_to_bytes() -> Value {
    json!({"byte_fallback": true, "fuse_unk": true})
}

impl Recipe {
    /// `name` is the value of `tokenizer.ggml.model`.
    pub(super) fn read(reader: &Reader, name: &str, vocabulary: &Vocabulary<'_>, is_checkpoint: bool) -> Result<Self> {
        let pipeline = setting(reader, "pipeline", Metadata::text)?;
        match (name, pipeline) {
            (_, Some(pipeline)) => Self::of_checkpoint(pipeline),
            ("gpt2", _) => Self::bpe(reader, family(reader, vocabulary)?),
            ("gemma4", _) => Self::bpe(reader, Family::named(name)?),
            ("llama", _) => Self::sentencepiece(reader, is_checkpoint),
            ("bert", _) => Self::wordpiece(reader),
            ("t5", _) => Self::unigram(reader),
            _ => Err(TokenizerError::new(
                "model",
                format!("{name:?} is not supported, only \"gpt2\", \"gemma4\", \"llama\", \"bert\" and \"t5\""),
            )),
        }
    }

    fn of_checkpoint(pipeline: &str) -> Result<Self> {
        let stages: Value = serde_json::from_str(pipeline).map_err(|cause| TokenizerError::new("pipeline", cause))?;
        let algorithm = match stages["model"]["type"].as_str() {
            Some("BPE") => Algorithm::ByRank,
            Some("WordPiece") => Algorithm::WordPiece { has_hashes: true },
            Some("Unigram") => Algorithm::Unigram,
            _ => return Err(TokenizerError::new("pipeline", "its model is not BPE, WordPiece or Unigram")),
        };
        Ok(Self { algorithm, stages, adds_ends: [false; 2], usual_ends: None })
    }

    fn bpe(reader: &Reader, family: &Family) -> Result<Self> {
        let composes = flag(reader, "nfc")?.or(flag(reader, "normalizer.nfc")?).unwrap_or(family.composes);
        let mut normalizers = Vec::from_iter(composes.then(|| json!({"type": "NFC"})));
        let mut splits: Vec<_> = match setting(reader, "patterns", Metadata::texts)? {
            Some(patterns) => patterns.iter().map(isolate).collect(),
            None => family.patterns.iter().map(isolate).collect(),
        };
        let mut model = falling_back_to_bytes();
        match family.alphabet {
            Alphabet::Bytes => {
                model = json!({});
                splits.push(json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}));
            }
            Alphabet::Characters => match setting(reader, "metaspace.prepend_scheme", Metadata::text)? {
                Some(scheme) => splits.insert(0, metaspace(scheme, false)),
                None => normalizers.extend(escape_spaces(flag(reader, "add_space_prefix")? == Some(true))),
            },
            Alphabet::Words => splits.insert(0, metaspace("always", true)),
        }
        model["ignore_merges"] = flag(reader, "whole_words")?.unwrap_or(family.whole_words).into();
        let stages = stages(normalizers, splits, model);
        Ok(Self { algorithm: Algorithm::ByRank, stages, adds_ends: [family.adds_bos, false], usual_ends: None })
    }

    fn sentencepiece(reader: &Reader, has_merges: bool) -> Result<Self> {
        let prepends = flag(reader, "add_space_prefix")?.unwrap_or(!has_merges);
        let (normalizers, splits) = match setting(reader, "prepend_scheme", Metadata::text)? {
            Some(scheme) => (vec![], vec![metaspace(if prepends { scheme } else { "never" }, false)]),
            None => (escape_spaces(prepends), vec![]),
        };
        Ok(Self {
            algorithm: if has_merges { Algorithm::ByRank } else { Algorithm::ByScore },
            stages: stages(normalizers, splits, falling_back_to_bytes()),
            adds_ends: [true, false],
            usual_ends: Some(["<s>", "</s>"]),
        })
    }

    fn wordpiece(reader: &Reader) -> Result<Self> {
        let normalizer = json!({
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": true,
            "lowercase": flag(reader, "normalizer.lowercase")?.unwrap_or(true),
            "strip_accents": flag(reader, "normalizer.strip_accents")?,
        });
        let model = json!({"max_input_chars_per_word": 100});
        Ok(Self {
            algorithm: Algorithm::WordPiece { has_hashes: false },
            stages: stages(vec![normalizer], vec![json!({"type": "BertPreTokenizer"})], model),
            adds_ends: [true, true],
            usual_ends: Some(["[CLS]", "[SEP]"]),
        })
    }

    fn unigram(reader: &Reader) -> Result<Self> {
        let charsmap = setting(reader, "precompiled_charsmap", |metadata, key| match metadata.get(key)? {
            MetadataValue::Ints(signed) => Some(signed.iter().map(|&byte| byte as u8).collect()),
            _ => metadata.bytes(key).map(Vec::from),
        })?;
        let mut normalizers = Vec::new();
        if flag(reader, "normalizer.nfc")? == Some(true) {
            normalizers.push(json!({"type": "NFC"}));
        }
        if let Some(charsmap) = charsmap.filter(|charsmap| !charsmap.is_empty()) {
            normalizers.push(json!({"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(charsmap)}));
        }
        if flag(reader, "remove_extra_whitespaces")? == Some(true) {
            normalizers.extend([replace("Regex", " {2,}", " "), replace("Regex", r"\A | \z", "")]);
        }
        normalizers.extend(escape_spaces(flag(reader, "add_space_prefix")? == Some(true)));
        Ok(Self {
            algorithm: Algorithm::Unigram,
            stages: stages(normalizers, vec![], json!({})),
            adds_ends: [false, true],
            usual_ends: Some(["<s>", "</s>"]),
        })
    }
}

fn family(reader: &Reader, vocabulary: &Vocabulary<'_>) -> Result<&'static Family> {
    Family::named(match setting(reader, "pre", Metadata::text)? {
        // Early files of Llama 3, which Ollama still serves, name none.
        None | Some("default") if vocabulary.find("<|start_header_id|>").is_some() => "llama-bpe",
        name => name.unwrap_or("default"),
    })
}
