//! `tokenizer.json` and its companions, as GGUF metadata.

mod pipeline;
mod settings;
mod vocabulary;

use std::path::Path;

use flowg_ir::{Metadata, MetadataValue};
use serde_json::{Value, json};

use super::json::Object;
use crate::error::{Fault, InFile, Result, refuse};
use settings::Settings;
use vocabulary::Vocabulary;

fn set(metadata: &mut Metadata, key: &str, value: impl Into<MetadataValue>) {
    metadata.set(format!("tokenizer.ggml.{key}"), value);
}

/// The rules in GGUF's spelling. One for a token with a space in it never applies, since spaces are spelled otherwise.
fn merges(model: &mut Object<'_>) -> Result<Vec<String>, Fault> {
    let mut rules = Vec::new();
    for rule in model.list("merges")?.unwrap_or_default() {
        match (rule[0].as_str(), rule[1].as_str(), rule.as_str()) {
            (Some(left), Some(right), _) if left.contains(' ') || right.contains(' ') => {}
            (Some(left), Some(right), _) => rules.push([left, " ", right].concat()),
            (.., Some(both)) if both.contains(' ') => rules.push(both.into()),
            _ => refuse!(Malformed, "a merge is not a pair of tokens"),
        }
    }
    Ok(rules)
}

/// The type of a model, which early files leave to its fields.
fn model_type(model: &Value) -> &str {
    match model["type"].as_str() {
        Some(stated) => stated,
        None if model["merges"].is_array() => "BPE",
        None if model["vocab"].is_array() => "Unigram",
        None if model["continuing_subword_prefix"].is_string() => "WordPiece",
        None => "WordLevel",
    }
}

/// Takes all of the model but its tokens, and gives its options.
fn model_options(model: &mut Object<'_>, kind: &str, metadata: &mut Metadata) -> Result<Value, Fault> {
    let mut options = json!({"type": kind});
    let flags: &[&str] = match kind {
        "BPE" => {
            set(metadata, "merges", merges(model)?);
            model.allow("dropout", 0);
            ["continuing_subword_prefix", "end_of_word_suffix"].into_iter().for_each(|key| model.allow(key, ""));
            &["byte_fallback", "byte_level", "fuse_unk", "ignore_merges"]
        }
        "WordPiece" => {
            model.allow("continuing_subword_prefix", "##");
            options["max_input_chars_per_word"] = model.integer("max_input_chars_per_word")?.into();
            &[]
        }
        "Unigram" => &["byte_fallback"],
        _ => refuse!(Unsupported, "its model {kind:?} is not supported, only BPE, WordPiece and Unigram"),
    };
    for &flag in flags {
        options[flag] = (model.flag(flag)? == Some(true)).into();
    }
    model.take("type");
    Ok(options)
}

fn translate(mut file: Object<'_>, settings: &Settings, metadata: &mut Metadata) -> Result<Vocabulary, Fault> {
    let kind = model_type(file.peek("model")).to_owned();
    let mut model = file.object("model")?;
    let options = model_options(&mut model, &kind, metadata)?;
    let mut vocabulary = Vocabulary::read(&mut model, options["byte_fallback"] == true)?;
    vocabulary.add_listed(&mut file)?;
    settings.added.iter().for_each(|token| vocabulary.add(token, None));
    settings.special_tokens().for_each(|token| vocabulary.make_special(token));
    let unknown = model.text("unk_token")?.and_then(|text| vocabulary.find(&text)).or(model.integer("unk_id")?);
    unknown.inspect(|&id| set(metadata, "unknown_token_id", id));
    model.finish()?;

    let pipeline = pipeline::read(&mut file, options, &settings.stages)?;
    let name = match &*kind {
        "WordPiece" => "bert",
        "Unigram" => "t5",
        _ if pipeline::is_byte_level(&pipeline) => "gpt2",
        _ => "llama",
    };
    set(metadata, "model", name);
    set(metadata, "pipeline", pipeline.to_string());
    // `transformers` pads and truncates only when a call asks for it, and has the roles in its own settings.
    file.pass(&["padding", "role_to_token", "truncation"]);
    file.finish().map(|()| vocabulary)
}

/// Reads the tokenizer of the checkpoint in `folder`, if it has one. `ends` are the ids that its other files end a text at.
pub(super) fn read(
    folder: &Path,
    config: &Object<'_>,
    mut ends: Vec<i64>,
    ignored: &[String],
    metadata: &mut Metadata,
) -> Result<()> {
    let path = folder.join("tokenizer.json");
    if path.symlink_metadata().is_err() {
        return Ok(());
    }
    let file = Object::read(&path, ignored)?;
    let settings = Settings::read(folder, config, &file, ignored)?;
    let vocabulary = translate(file, &settings, metadata).map_err(|fault| fault.in_file(&path))?;

    let exists = |id: &i64| (0..vocabulary.len() as i64).contains(id);
    let named = settings.named(&vocabulary);
    for key in ["bos_token", "eos_token"] {
        let id = named.get(key).and_then(|text| vocabulary.find(text));
        let id = id.or(config.peek(&format!("{key}_id")).as_i64().filter(exists));
        id.inspect(|&id| set(metadata, &format!("{key}_id"), id));
    }
    ends.retain(exists);
    set(metadata, "end_token_ids", ends);
    set(metadata, "special_names", named.keys().cloned().collect::<Vec<_>>());
    set(metadata, "special_texts", named.into_values().collect::<Vec<_>>());
    set(metadata, "from_checkpoint", true);
    settings.template.into_iter().for_each(|text| metadata.set("tokenizer.chat_template", text));
    vocabulary.write(metadata);
    Ok(())
}
