//! The stages of `tokenizer.json` around its model. They stay JSON, which `flowg-llm` hands to the `tokenizers` crate.

use serde_json::{Value, json};

use super::settings::ClassStages;
use crate::checkpoint::json::Object;
use crate::error::{Fault, refuse};

/// How SentencePiece spells a space.
const SPACE: &str = "\u{2581}";

/// The types of step that a stage may have, each with its settings. The crate would pass over any other setting.
type Steps = &'static [(&'static str, &'static [&'static str])];

const BYTE_LEVEL: &[&str] = &["add_prefix_space", "trim_offsets", "use_regex"];
const METASPACE: &[&str] = &["add_prefix_space", "prepend_scheme", "replacement", "split", "str_rep"];
const NORMALIZERS: Steps = &[
    ("BertNormalizer", &["clean_text", "handle_chinese_chars", "lowercase", "strip_accents"]),
    ("Lowercase", &[]),
    ("NFC", &[]),
    ("NFD", &[]),
    ("NFKC", &[]),
    ("NFKD", &[]),
    ("Nmt", &[]),
    ("Precompiled", &["precompiled_charsmap"]),
    ("Prepend", &["prepend"]),
    ("Replace", &["content", "pattern"]),
    ("Strip", &["strip_left", "strip_right"]),
    ("StripAccents", &[]),
];
const PIECE_NORMALIZERS: Steps =
    &[("Metaspace", &["prepend", "replacement", "whitespace_match"]), ("PrefixSpace", &[])];
const PRE_TOKENIZERS: Steps = &[
    ("BertPreTokenizer", &[]),
    ("ByteLevel", BYTE_LEVEL),
    ("CharDelimiterSplit", &["delimiter"]),
    ("Digits", &["individual_digits"]),
    ("Metaspace", METASPACE),
    ("Punctuation", &["behavior"]),
    ("Split", &["behavior", "invert", "pattern"]),
    ("Whitespace", &[]),
    ("WhitespaceSplit", &[]),
];
const POST_PROCESSORS: Steps = &[
    ("BertProcessing", &["cls", "sep"]),
    ("ByteLevel", BYTE_LEVEL),
    ("RobertaProcessing", &["add_prefix_space", "cls", "sep", "trim_offsets"]),
    ("TemplateProcessing", &["pair", "single", "special_tokens"]),
];
/// Those that only undo what the other stages did, which is all that flowg's decoder does.
const DECODERS: Steps = &[
    ("ByteFallback", &[]),
    ("ByteLevel", BYTE_LEVEL),
    ("Fuse", &[]),
    ("Metaspace", METASPACE),
    ("Replace", &["content", "pattern"]),
    ("Strip", &["content", "start", "stop"]),
    ("WordPiece", &["cleanup", "prefix"]),
];

fn flatten(mut stage: Value) -> Vec<Value> {
    let keys = ["normalizers", "pretokenizers", "processors", "decoders"];
    match keys.into_iter().find(|key| stage[key].is_array()).map(|key| stage[key].take()) {
        Some(Value::Array(sequence)) => sequence.into_iter().flat_map(flatten).collect(),
        _ if stage.is_null() => vec![],
        _ => vec![stage],
    }
}

fn unsupported(stage: &str, step: &Value) -> Fault {
    let shown = step.to_string();
    Fault::Unsupported(format!("its {stage} {shown:.200} is not supported; --ignore-key {stage} leaves that stage out"))
}

/// The steps of a stage, which is nothing, one step or a sequence.
fn steps(file: &mut Object<'_>, stage: &str, known: Steps) -> Result<Vec<Value>, Fault> {
    let checked = |step: Value| {
        let settings = known.iter().find(|(kind, _)| step["type"] == *kind).ok_or_else(|| unsupported(stage, &step))?.1;
        let mut object = file.child(stage, step)?;
        let keys = object.keys().into_iter().filter(|key| key == "type" || settings.contains(&key.as_str()));
        let step: Value = keys.map(|key| (key.clone(), object.take(&key))).collect();
        object.finish().map(|()| step)
    };
    flatten(file.peek(stage).clone())
        .into_iter()
        .map(checked)
        .collect::<Result<_, _>>()
        .inspect(|_| _ = file.take(stage))
}

fn sequence(key: &str, mut steps: Vec<Value>) -> Value {
    if steps.len() > 1 { json!({"type": "Sequence", key: steps}) } else { steps.pop().unwrap_or_default() }
}

fn check_decoder(file: &mut Object<'_>) -> Result<(), Fault> {
    for step in steps(file, "decoder", DECODERS)? {
        let is_usual = match step["type"].as_str() {
            Some("Replace") => step["pattern"] == json!({"String": SPACE}) && step["content"] == " ",
            Some("Metaspace") => step["replacement"] == SPACE,
            Some("Strip") => step["content"] == " " && step["stop"] == 0,
            Some("WordPiece") => step["prefix"] == "##",
            _ => true,
        };
        if !is_usual {
            return Err(unsupported("decoder", &step));
        }
    }
    Ok(())
}

/// The file without its tokens. `model` has the options of its model, and `class` what `transformers` puts in place of
/// the file's stages.
pub(super) fn read(file: &mut Object<'_>, model: Value, class: &ClassStages) -> Result<Value, Fault> {
    let mut normalizers = steps(file, "normalizer", NORMALIZERS)?;
    let mut pre_tokenizers = steps(file, "pre_tokenizer", PRE_TOKENIZERS)?;
    let mut piece_normalizer = steps(file, "piece_normalizer", PIECE_NORMALIZERS)?.pop();
    let metaspace =
        |scheme, splits| json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": splits});
    match *class {
        ClassStages::OfTheFile => {}
        ClassStages::Llama { prepend_scheme } => {
            (normalizers, pre_tokenizers, piece_normalizer) = (vec![], vec![metaspace(prepend_scheme, false)], None);
        }
        ClassStages::Bert { lowercase, strip_accents, handle_chinese_chars } => {
            normalizers = vec![json!({
                "type": "BertNormalizer",
                "clean_text": true,
                "handle_chinese_chars": handle_chinese_chars,
                "lowercase": lowercase,
                "strip_accents": strip_accents,
            })];
            pre_tokenizers = vec![json!({"type": "BertPreTokenizer"})];
        }
        ClassStages::Unigram => {
            normalizers.retain(|step| step["type"] == "Precompiled");
            pre_tokenizers = vec![json!({"type": "WhitespaceSplit"}), metaspace("always", true)];
            piece_normalizer = None;
        }
    }
    for step in pre_tokenizers.iter_mut().filter(|step| step["type"] == "Metaspace") {
        if step["replacement"] != SPACE {
            return Err(unsupported("pre_tokenizer", step));
        }
        if step["add_prefix_space"] == false && step["prepend_scheme"].is_null() {
            step["prepend_scheme"] = "never".into();
        }
    }
    check_decoder(file)?;
    let version = file.text("version")?.unwrap_or("1.0".into());
    if !["1.0", "2.0"].contains(&version.as_str()) {
        refuse!(Unsupported, "its version {version:?} is not supported");
    }
    let mut pipeline = json!({
        "version": version,
        "normalizer": sequence("normalizers", normalizers),
        "pre_tokenizer": sequence("pretokenizers", pre_tokenizers),
        "post_processor": sequence("processors", steps(file, "post_processor", POST_PROCESSORS)?),
        "model": model,
    });
    piece_normalizer.into_iter().for_each(|step| pipeline["piece_normalizer"] = step);
    Ok(pipeline)
}

/// Whether a pipeline spells each byte as a character.
pub(super) fn is_byte_level(pipeline: &Value) -> bool {
    pipeline["model"]["byte_level"] == true
        || flatten(pipeline["pre_tokenizer"].clone()).iter().any(|step| step["type"] == "ByteLevel")
}
