//! `tokenizer.json` and its companions, as GGUF metadata.

mod pipeline;
mod settings;
mod vocabulary;

use std::path::Path;

use flowg_ir::{Metadata, MetadataValue};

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

fn translate(mut file: Object<'_>, settings: &Settings, metadata: &mut Metadata) -> Result<Vocabulary, Fault> {
    let mut model = file.object("model")?;
    if !model.peek("merges").is_array() {
        refuse!(Unsupported, "only byte-level and SentencePiece BPE are supported");
    }
    let has_byte_tokens = model.flag("byte_fallback")? == Some(true);
    let mut vocabulary = Vocabulary::read(&mut model, has_byte_tokens)?;
    vocabulary.add_listed(&mut file)?;
    settings.added.iter().for_each(|token| vocabulary.add(token, None));
    settings.special_tokens().for_each(|token| vocabulary.make_special(token));
    set(metadata, "merges", merges(&mut model)?);

    let unknown = model.text("unk_token")?.and_then(|text| vocabulary.find(&text));
    unknown.inspect(|&id| set(metadata, "unknown_token_id", id));
    // Unless a byte lacks its token, nothing is unknown.
    if !has_byte_tokens || vocabulary.has_every_byte() {
        model.take("fuse_unk");
    }
    if has_byte_tokens {
        pipeline::sentencepiece(&mut file, settings.prepend_scheme, &vocabulary, metadata)?;
    } else {
        pipeline::byte_level(&mut file, metadata)?;
        set(metadata, "whole_words", model.flag("ignore_merges")? == Some(true));
    }
    pipeline::post_processor(&mut file, &vocabulary, metadata)?;

    model.allow("type", "BPE");
    model.allow("dropout", 0);
    model.allow("fuse_unk", true);
    model.allow("ignore_merges", false);
    ["continuing_subword_prefix", "end_of_word_suffix"].into_iter().for_each(|key| model.allow(key, ""));
    model.finish()?;
    // `transformers` pads and truncates only when a call asks for it.
    file.pass(&["padding", "truncation"]);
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
