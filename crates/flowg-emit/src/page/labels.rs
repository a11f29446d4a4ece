//! The names of a classifier's classes, in the forms that people keep them in.

use std::path::Path;

use flowg_io::{Error as FileError, Source};
use flowg_ir::Module;
use serde_json::Value;

pub(super) fn from_file(path: &Path) -> Result<Vec<String>, FileError> {
    from_text(&Source::map(path)?.text()?).map_err(|cause| FileError::new(path, cause))
}

/// Reads JSON, a list or dictionary as Python prints it, a label on each line, or one line with commas.
pub(super) fn from_text(text: &str) -> Result<Vec<String>, String> {
    let text = text.trim();
    // A line such as `[noise]` is a label.
    let opens_list = |rest: &str| rest.trim_start().starts_with(|c: char| "\"'[".contains(c) || c.is_ascii_digit());
    if text.starts_with('{') || text.strip_prefix('[').is_some_and(opens_list) {
        let parsed = serde_json::from_str(text).or_else(|cause| serde_json::from_str(&as_json(text)).or(Err(cause)));
        let value: Value =
            parsed.map_err(|cause| format!("the labels are neither JSON nor a Python literal: {cause}"))?;
        return from_json(in_config(&value).unwrap_or(&value));
    }
    let separators: &[char] = if text.contains(['\n', '\r']) { &['\n', '\r'] } else { &[','] };
    Ok(text.split(separators).map(str::trim).filter(|label| !label.is_empty()).map(String::from).collect())
}

/// Where Transformers and timm keep them.
pub(super) fn in_config(config: &Value) -> Option<&Value> {
    ["id2label", "label_names"].into_iter().map(|key| &config[key]).find(|listed| !listed.is_null())
}

/// Reads a list, or an object whose keys count from 0.
pub(super) fn from_json(listed: &Value) -> Result<Vec<String>, String> {
    let label = |class: usize| {
        let entry = listed.get(class).or_else(|| listed.get(class.to_string()));
        // Keras pairs an id with each name.
        match entry.and_then(|entry| entry.as_array().map_or(Some(entry), |pair| pair.last())) {
            Some(Value::String(name)) => Ok(name.clone()),
            Some(Value::Number(number)) => Ok(number.to_string()),
            _ => Err(format!("class {class} has no label")),
        }
    };
    match listed {
        Value::Array(list) => (0..list.len()).map(label).collect(),
        Value::Object(by_class) => (0..by_class.len()).map(label).collect(),
        _ => Err("the labels are neither a list nor an object".into()),
    }
}

/// A Python literal of texts and whole numbers, spelled as JSON. Its numbers become texts, as keys must be.
fn as_json(literal: &str) -> String {
    let (mut json, mut rest, mut quote) = (String::new(), literal.chars().peekable(), None);
    while let Some(character) = rest.next() {
        match (quote, character) {
            (None, '\'' | '"') => {
                quote = Some(character);
                json.push('"');
            }
            (None, '0'..='9') => {
                let digits = std::iter::from_fn(|| rest.next_if(char::is_ascii_digit));
                json.extend(['"', character].into_iter().chain(digits).chain(['"']));
            }
            (Some(opening), _) if opening == character => {
                quote = None;
                json.push('"');
            }
            (Some(_), '"') => json.push_str("\\\""),
            (Some(_), '\\') => match rest.next() {
                Some('\'') => json.push('\''),
                Some('x') => json.push_str("\\u00"),
                escaped => json.extend(['\\'].into_iter().chain(escaped)),
            },
            _ => json.push(character),
        }
    }
    json
}

/// Refuses labels unless some output has a score for each: a list that is off by one would name every class wrongly.
pub(super) fn fitting(labels: Vec<String>, module: &Module, path: &Path) -> Result<Vec<String>, FileError> {
    let mut types = Vec::new();
    for function in module.functions() {
        types.extend(function.outputs().iter().map(|(_, value)| function.ty(*value)));
    }
    let has_scores = |ty: &&flowg_ir::Type| {
        let classes = ty.shape().iter().rfind(|dim| dim.as_const() != Some(1));
        classes.is_some_and(|dim| dim.as_const().is_none_or(|length| length == labels.len() as i64))
    };
    if !labels.is_empty() && types.iter().any(has_scores) {
        return Ok(labels);
    }
    let outputs = types.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    Err(FileError::new(path, format!("it has {} labels, but the model gives {outputs}", labels.len())))
}
