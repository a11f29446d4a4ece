//! `tokenizer.json` and its companions, as GGUF metadata.

use std::collections::HashMap;
use std::path::Path;

use flowg_ir::{Bytes, Metadata};
use serde_json::Value;

use super::{optional_json, read_json};
use crate::error::{Error, Fault, Result, refuse};

/// The most ids that may lie unused among the tokens.
const MAX_GAPS: usize = 1 << 16;
// GGUF's types of tokens.
const NORMAL: i64 = 1;
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const ADDED: i64 = 4;
const UNUSED: i64 = 5;
const BYTE: i64 = 6;

/// The steps of a stage of the pipeline, which is nothing, one step or a sequence.
fn steps(stage: &Value) -> Vec<&Value> {
    match ["normalizers", "pretokenizers", "processors"].iter().find_map(|key| stage[key].as_array()) {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None if stage.is_null() => vec![],
        None => vec![stage],
    }
}

fn unsupported(stage: &str, step: &Value) -> Fault {
    Fault::Unsupported(format!("its {stage} {:.200} is not supported", step.to_string()))
}

fn merges(model: &Value) -> Result<Vec<(&str, &str)>, Fault> {
    let rules = model["merges"].as_array().into_iter().flatten().map(|rule| match rule {
        Value::String(both) => both.split_once(' '),
        _ => rule[0].as_str().zip(rule[1].as_str()),
    });
    rules.collect::<Option<_>>().ok_or_else(|| Fault::Malformed("a merge is not a pair of tokens".into()))
}

/// The spelling and the type of each id.
fn vocabulary(file: &Value) -> Result<(Vec<String>, Vec<i64>), Fault> {
    let model = &file["model"];
    let Some(own) = model["vocab"].as_object() else { refuse!(Malformed, "\"vocab\" is missing") };
    let kind = |text: &str, otherwise| match text {
        _ if model["unk_token"] == text && model["byte_fallback"] == true => UNKNOWN,
        _ if model["byte_fallback"] == true && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>') => {
            BYTE
        }
        _ => otherwise,
    };
    let mut all: Vec<_> = own.iter().map(|(text, id)| (id, text.as_str(), kind(text, NORMAL))).collect();
    for token in file["added_tokens"].as_array().into_iter().flatten() {
        if ["lstrip", "rstrip", "single_word"].iter().any(|flag| token[flag] == true) {
            return Err(unsupported("added token", token));
        }
        let text = token["content"].as_str().unwrap_or_default();
        all.push((&token["id"], text, kind(text, if token["special"] == true { CONTROL } else { ADDED })));
    }
    let (mut texts, mut kinds, most) = (Vec::new(), Vec::new(), all.len() + MAX_GAPS);
    for (id, text, kind) in all {
        let Some(id) = id.as_u64().filter(|&id| id < most as u64).map(|id| id as usize) else {
            refuse!(Malformed, "token {text:?} has no id, or one far past all others");
        };
        texts.resize(texts.len().max(id + 1), String::new());
        kinds.resize(texts.len(), UNUSED);
        (texts[id], kinds[id]) = (text.into(), kind);
    }
    Ok((texts, kinds))
}

/// The pipeline of a byte-level tokenizer is given as its patterns, which select a family as `pre` does in GGUF.
fn byte_level(file: &Value, metadata: &mut Metadata) -> Result<(), Fault> {
    let normalizers = steps(&file["normalizer"]);
    if let Some(step) = normalizers.iter().find(|step| step["type"] != "NFC") {
        return Err(unsupported("normalizer", step));
    }
    let mut patterns = Vec::new();
    for step in steps(&file["pre_tokenizer"]) {
        match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
            (Some("Digits"), _) if step["individual_digits"] == true => patterns.push(r"\p{N}"),
            (Some("ByteLevel"), _) if step["add_prefix_space"] != true && step["use_regex"] == false => {}
            (Some("ByteLevel"), _) if step["add_prefix_space"] != true => {
                patterns.push(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")
            }
            (Some("Split"), Some(pattern)) if step["behavior"] == "Isolated" && step["invert"] != true => {
                patterns.push(pattern)
            }
            _ => return Err(unsupported("pre-tokenizer", step)),
        }
    }
    let rules = merges(&file["model"])?.into_iter().map(|(left, right)| format!("{left} {right}"));
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.merges", rules.collect::<Vec<_>>());
    metadata.set("tokenizer.ggml.patterns", patterns.into_iter().map(String::from).collect::<Vec<_>>());
    metadata.set("tokenizer.ggml.nfc", !normalizers.is_empty());
    metadata.set("tokenizer.ggml.whole_words", file["model"]["ignore_merges"] == true);
    Ok(())
}

/// A SentencePiece model that was converted: the earlier a merge makes a token, the better its score was.
fn sentencepiece(file: &Value, texts: &[String], metadata: &mut Metadata) -> Result<(), Fault> {
    let (mut prefixes, mut scheme) = (false, None);
    for step in steps(&file["normalizer"]).into_iter().chain(steps(&file["pre_tokenizer"])) {
        match step["type"].as_str() {
            Some("Prepend") if step["prepend"] == "\u{2581}" => prefixes = true,
            Some("Replace") if step["pattern"]["String"] == " " && step["content"] == "\u{2581}" => {}
            Some("Metaspace") if step["replacement"] == "\u{2581}" && step["split"] == false => {
                scheme = step["prepend_scheme"].as_str()
            }
            _ => return Err(unsupported("normalizer or pre-tokenizer", step)),
        }
    }
    let mut ranks = HashMap::new();
    for ((left, right), rank) in merges(&file["model"])?.into_iter().zip(0..) {
        ranks.entry([left, right].concat()).or_insert(f64::from(rank));
    }
    metadata.set("tokenizer.ggml.model", "llama");
    metadata
        .set("tokenizer.ggml.scores", texts.iter().map(|text| -ranks.get(text).unwrap_or(&1e9)).collect::<Vec<_>>());
    metadata.set("tokenizer.ggml.add_space_prefix", prefixes || scheme.is_some_and(|scheme| scheme != "never"));
    scheme.filter(|_| !prefixes).inspect(|&scheme| metadata.set("tokenizer.ggml.prepend_scheme", scheme));
    Ok(())
}

fn translate(file: &Value, [settings, generation, config]: [&Value; 3], metadata: &mut Metadata) -> Result<(), Fault> {
    let model = &file["model"];
    let has_affix = ["continuing_subword_prefix", "end_of_word_suffix"]
        .iter()
        .any(|key| model[key].as_str().is_some_and(|affix| !affix.is_empty()));
    if !model["merges"].is_array() || has_affix {
        refuse!(Unsupported, "only byte-level and SentencePiece BPE are supported");
    }
    let (texts, kinds) = vocabulary(file)?;
    if model["byte_fallback"] == true {
        sentencepiece(file, &texts, metadata)?
    } else {
        byte_level(file, metadata)?
    }

    let find = |spelling: &Value| {
        texts.iter().position(|text| spelling == text || spelling["content"] == *text).map(|id| id as i64)
    };
    let exists = |id: &i64| (0..texts.len() as i64).contains(id);
    let first =
        steps(&file["post_processor"]).into_iter().find_map(|step| find(&step["single"][0]["SpecialToken"]["id"]));
    for (key, given) in [("bos_token", first), ("eos_token", None)] {
        let id = given.or(find(&settings[key])).or(config[format!("{key}_id")].as_i64().filter(exists));
        id.inspect(|&id| metadata.set(format!("tokenizer.ggml.{key}_id"), id));
    }
    metadata.set("tokenizer.ggml.add_bos_token", first.is_some() || settings["add_bos_token"] == true);
    let ends = [generation, config].map(|file| &file["eos_token_id"]);
    let ends = ends.into_iter().flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    metadata.set("tokenizer.ggml.end_token_ids", ends.filter_map(Value::as_i64).filter(exists).collect::<Vec<_>>());
    metadata.set("tokenizer.ggml.tokens", texts);
    metadata.set("tokenizer.ggml.token_type", kinds);
    Ok(())
}

pub(super) fn read(folder: &Path, config: &Value, metadata: &mut Metadata) -> Result<()> {
    let (path, template) = (folder.join("tokenizer.json"), folder.join("chat_template.jinja"));
    if !path.exists() {
        return Ok(());
    }
    let (settings, generation) =
        (optional_json(&folder.join("tokenizer_config.json"))?, optional_json(&folder.join("generation_config.json"))?);
    translate(&read_json(&path)?, [&settings, &generation, config], metadata).map_err(|fault| fault.in_file(&path))?;
    let named = settings["chat_template"].as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
    if template.exists() {
        metadata.set(
            "tokenizer.chat_template",
            &*String::from_utf8_lossy(&Bytes::map(template).map_err(Error::Unreadable)?),
        );
    } else if let Some(text) = named.map_or(&settings["chat_template"], |one| &one["template"]).as_str() {
        metadata.set("tokenizer.chat_template", text);
    }
    Ok(())
}
