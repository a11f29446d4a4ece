//! The stages of `tokenizer.json` around its model: normalizer, pre-tokenizer, post-processor and decoder.

use flowg_ir::Metadata;
use serde_json::{Value, json};

use super::set;
use super::vocabulary::Vocabulary;
use crate::checkpoint::json::Object;
use crate::error::{Fault, refuse};

/// How SentencePiece spells a space.
const SPACE: &str = "\u{2581}";
/// What the step `ByteLevel` cuts words by.
const GPT2_PATTERN: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

fn flatten(mut stage: Value) -> Vec<Value> {
    let keys = ["normalizers", "pretokenizers", "processors", "decoders"];
    match keys.into_iter().find(|key| stage[key].is_array()).map(|key| stage[key].take()) {
        Some(Value::Array(sequence)) => sequence.into_iter().flat_map(flatten).collect(),
        _ if stage.is_null() => vec![],
        _ => vec![stage],
    }
}

/// Lets `read` take each step of a stage, which is nothing, one step or a sequence. A type that it does not know, for
/// which it gives false, is refused, and so is a setting that it leaves.
fn each_step(
    file: &mut Object<'_>,
    stage: &str,
    mut read: impl FnMut(&str, &mut Object<'_>) -> Result<bool, Fault>,
) -> Result<(), Fault> {
    for step in flatten(file.take(stage)) {
        let (shown, mut step) = (step.to_string(), file.child(stage, step)?);
        if !read(&step.text("type")?.unwrap_or_default(), &mut step)? {
            refuse!(
                Unsupported,
                "its {stage} {shown:.200} is not supported; --ignore-key {stage} leaves that stage out"
            );
        }
        // Nothing here has offsets.
        step.pass(&["trim_offsets"]);
        step.finish()?;
    }
    Ok(())
}

/// The pipeline of a byte-level tokenizer is given as its patterns, which select a family as `pre` does in GGUF.
pub(super) fn byte_level(file: &mut Object<'_>, metadata: &mut Metadata) -> Result<(), Fault> {
    let (mut composes, mut patterns, mut is_mapped) = (false, Vec::new(), false);
    each_step(file, "normalizer", |kind, _| {
        composes = true;
        Ok(kind == "NFC")
    })?;
    each_step(file, "pre_tokenizer", |kind, step| {
        match kind {
            _ if is_mapped => return Ok(false),
            "Digits" if step.flag("individual_digits")? == Some(true) => patterns.push(r"\p{N}".into()),
            "ByteLevel" => {
                is_mapped = true;
                patterns.extend((step.flag("use_regex")? != Some(false)).then(|| GPT2_PATTERN.into()));
                step.allow("add_prefix_space", false);
            }
            "Split" if let Value::String(pattern) = &step.take("pattern")["Regex"] => {
                patterns.push(pattern.clone());
                // The known patterns match everything, so to keep only the matches is to isolate them.
                let keeps_matches = step.peek("invert") == true && pattern.ends_with(r"|\s+");
                step.allow("behavior", if keeps_matches { "Removed" } else { "Isolated" });
                step.allow("invert", keeps_matches);
            }
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    if !is_mapped {
        refuse!(Unsupported, "only byte-level and SentencePiece BPE are supported");
    }
    each_step(file, "decoder", |kind, step| {
        step.pass(&["add_prefix_space", "use_regex"]);
        Ok(kind == "ByteLevel")
    })?;
    set(metadata, "model", "gpt2");
    set(metadata, "patterns", patterns);
    set(metadata, "nfc", composes);
    Ok(())
}

fn replaces(step: &mut Object<'_>, from: &str, to: &str) -> bool {
    step.take("pattern") == json!({"String": from}) && step.take("content") == to
}

/// Spaces are escaped, and one is put in front, by the normalizer or else by the pre-tokenizer. `forced` is the scheme of a
/// pre-tokenizer that takes the place of both.
pub(super) fn sentencepiece(
    file: &mut Object<'_>,
    forced: Option<&str>,
    vocabulary: &Vocabulary,
    metadata: &mut Metadata,
) -> Result<(), Fault> {
    let (mut prepends, mut escapes, mut scheme) = (false, false, forced.map(String::from));
    if forced.is_some() {
        file.pass(&["normalizer", "pre_tokenizer", "decoder"]);
    }
    each_step(file, "normalizer", |kind, step| {
        match kind {
            "Prepend" if !prepends && step.take("prepend") == SPACE => prepends = true,
            "Replace" if replaces(step, " ", SPACE) => escapes = true,
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    each_step(file, "pre_tokenizer", |kind, step| {
        let usual = if step.flag("add_prefix_space")? == Some(false) { "never" } else { "always" };
        scheme = Some(step.text("prepend_scheme")?.unwrap_or(usual.into()));
        step.pass(&["str_rep"]);
        Ok(kind == "Metaspace" && step.take("replacement") == SPACE && step.take("split") == false)
    })?;
    let has_both = scheme.is_some() && (prepends || escapes);
    if !escapes && scheme.is_none() || has_both && !vocabulary.with_rule("normalized").is_empty() {
        refuse!(Unsupported, "either its normalizer or its pre_tokenizer must spell spaces as {SPACE}");
    }
    each_step(file, "decoder", |kind, step| {
        step.pass(&["add_prefix_space", "prepend_scheme", "split", "start", "str_rep"]);
        step.allow("stop", 0);
        Ok(match kind {
            "Replace" => replaces(step, SPACE, " "),
            "Metaspace" => step.take("replacement") == SPACE,
            "Strip" => step.take("content") == " ",
            _ => matches!(kind, "ByteFallback" | "Fuse"),
        })
    })?;
    set(metadata, "model", "llama");
    set(metadata, "add_space_prefix", prepends || scheme.as_ref().is_some_and(|scheme| scheme != "never"));
    scheme.filter(|_| !prepends).into_iter().for_each(|scheme| set(metadata, "prepend_scheme", scheme));
    Ok(())
}

/// The tokens that go before and behind a text.
pub(super) fn post_processor(
    file: &mut Object<'_>,
    vocabulary: &Vocabulary,
    metadata: &mut Metadata,
) -> Result<(), Fault> {
    // The text itself is `None`.
    let mut frame = vec![None];
    each_step(file, "post_processor", |kind, step| {
        let id = |id: &Value| id.as_i64().filter(|id| (0..vocabulary.len() as i64).contains(id));
        let around = match kind {
            "ByteLevel" => Some(frame.clone()),
            "BertProcessing" | "RobertaProcessing" => id(&step.take("cls")[1])
                .zip(id(&step.take("sep")[1]))
                .map(|(first, last)| [&[Some(first)], &frame[..], &[Some(last)]].concat()),
            "TemplateProcessing" => {
                let (single, special) = (step.list("single")?.unwrap_or_default(), step.take("special_tokens"));
                let part = |piece: &Value| match piece["SpecialToken"]["id"].as_str() {
                    Some(name) => special[name]["ids"].as_array()?.iter().map(|one| id(one).map(Some)).collect(),
                    None => Some(frame.clone()),
                };
                single.iter().map(part).collect::<Option<Vec<_>>>().map(|parts| parts.concat())
            }
            _ => None,
        };
        step.pass(&["add_prefix_space", "pair", "use_regex"]);
        let around = around.filter(|around| around.iter().filter(|id| id.is_none()).count() == 1);
        Ok(around.map(|around| frame = around).is_some())
    })?;
    for (key, ids) in ["leading_token_ids", "trailing_token_ids"].into_iter().zip(frame.split(Option::is_none)) {
        set(metadata, key, ids.iter().flatten().copied().collect::<Vec<_>>());
    }
    Ok(())
}
