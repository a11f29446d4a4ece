//! A JSON object whose keys are taken as they are read, so that those which are left can be refused.

use std::path::Path;

use flowg_ir::{Bytes, keys};
use serde_json::{Map, Value};

use crate::error::{Error, Fault, InFile, Result, refuse};
use crate::provenance::is_provenance;

/// The largest JSON file; the tokenizers of real models have up to 35 MiB.
const MAX_JSON_BYTES: usize = 256 << 20;

pub(super) struct Object<'a> {
    /// The keys that lead to it, each with a dot behind.
    place: String,
    entries: Map<String, Value>,
    ignored: &'a [String],
}

/// Puts quotes around the numbers that Python writes and JSON lacks.
fn quote_non_finite(text: &[u8]) -> Vec<u8> {
    let (mut quoted, mut rest, mut is_in_string) = (Vec::with_capacity(text.len()), text, false);
    while let Some(&byte) = rest.first() {
        let word = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| rest.starts_with(word.as_bytes()));
        let length = match word.filter(|_| !is_in_string) {
            Some(word) => {
                quoted.extend(format!("\"{word}\"").bytes());
                word.len()
            }
            None => {
                let length = if byte == b'\\' { rest.len().min(2) } else { 1 };
                quoted.extend(&rest[..length]);
                length
            }
        };
        (is_in_string, rest) = (is_in_string ^ (byte == b'"'), &rest[length..]);
    }
    quoted
}

fn parse(file: &[u8]) -> Result<Map<String, Value>, Fault> {
    let text = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    if text.len() > MAX_JSON_BYTES {
        refuse!(Malformed, "it is larger than the limit of {} MiB", MAX_JSON_BYTES >> 20);
    }
    match serde_json::from_slice(text).or_else(|_| serde_json::from_slice(&quote_non_finite(text))) {
        Ok(Value::Object(entries)) => Ok(entries),
        Ok(_) => refuse!(Malformed, "it is not a JSON object"),
        Err(cause) => refuse!(Malformed, "it is not JSON: {cause}"),
    }
}

impl<'a> Object<'a> {
    fn new(place: String, mut entries: Map<String, Value>, ignored: &'a [String]) -> Self {
        if !ignored.is_empty() {
            entries.retain(|key, _| !keys::is_named(&format!("{place}{key}"), ignored));
        }
        Self { place, entries, ignored }
    }

    /// A file's object, without the keys that `ignored` names.
    pub(super) fn read(path: &Path, ignored: &'a [String]) -> Result<Self> {
        let entries = parse(&Bytes::map(path).map_err(Error::Unreadable)?).map_err(|fault| fault.in_file(path))?;
        Ok(Self::new(String::new(), entries, ignored))
    }

    /// The same, but empty if the file is not there. A link that leads nowhere is an error.
    pub(super) fn read_optional(path: &Path, ignored: &'a [String]) -> Result<Self> {
        match path.symlink_metadata() {
            Ok(_) => Self::read(path, ignored),
            Err(_) => Ok(Self::new(String::new(), Map::new(), ignored)),
        }
    }

    /// `value`, which was found under `key`, as an object. Null is an empty one.
    pub(super) fn child(&self, key: &str, value: Value) -> Result<Self, Fault> {
        let place = format!("{}{key}.", self.place);
        match value {
            Value::Object(entries) => Ok(Self::new(place, entries, self.ignored)),
            Value::Null => Ok(Self::new(place, Map::new(), self.ignored)),
            _ => Err(self.wrong(key, "an object")),
        }
    }

    /// Moves the keys that `names` [name](keys::is_named) to an object of their own.
    pub(super) fn split_off(&mut self, names: &[&str]) -> Self {
        let (named, rest) =
            std::mem::take(&mut self.entries).into_iter().partition(|(key, _)| keys::is_named(key, names));
        self.entries = rest;
        Self { place: self.place.clone(), entries: named, ignored: self.ignored }
    }

    pub(super) fn place(&self) -> &str {
        &self.place
    }

    pub(super) fn wrong(&self, key: &str, kind: &str) -> Fault {
        Fault::Malformed(format!("{:?} is not {kind}", format!("{}{key}", self.place)))
    }

    pub(super) fn missing(&self, key: &str) -> Fault {
        Fault::Malformed(format!("{:?} is missing", format!("{}{key}", self.place)))
    }

    /// The keys that are left.
    pub(super) fn keys(&self) -> Vec<String> {
        self.entries.keys().cloned().collect()
    }

    /// A value, to look at without answering for it. Null if there is none.
    pub(super) fn peek(&self, key: &str) -> &Value {
        self.entries.get(key).unwrap_or(&Value::Null)
    }

    /// Gives an absent key a value. One that is null stays so.
    pub(super) fn default_to(&mut self, key: &str, value: impl Into<Value>) {
        self.entries.entry(key).or_insert(value.into());
    }

    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.entries.insert(key.into(), value.into());
    }

    pub(super) fn take(&mut self, key: &str) -> Value {
        self.entries.remove(key).unwrap_or_default()
    }

    fn typed<T>(&mut self, key: &str, kind: &str, read: impl FnOnce(Value) -> Option<T>) -> Result<Option<T>, Fault> {
        match self.take(key) {
            Value::Null => Ok(None),
            value => read(value).map(Some).ok_or_else(|| self.wrong(key, kind)),
        }
    }

    pub(super) fn number(&mut self, key: &str) -> Result<Option<f64>, Fault> {
        self.typed(key, "a number", |value| value.as_f64())
    }

    pub(super) fn integer(&mut self, key: &str) -> Result<Option<i64>, Fault> {
        self.typed(key, "a whole number", |value| value.as_f64().filter(|n| n.fract() == 0.0).map(|n| n as i64))
    }

    pub(super) fn required_integer(&mut self, key: &str) -> Result<i64, Fault> {
        self.integer(key)?.ok_or_else(|| self.missing(key))
    }

    pub(super) fn integers(&mut self, key: &str) -> Result<Option<Vec<i64>>, Fault> {
        self.typed(key, "a list of whole numbers", |value| value.as_array()?.iter().map(Value::as_i64).collect())
    }

    pub(super) fn numbers(&mut self, key: &str) -> Result<Option<Vec<f64>>, Fault> {
        self.typed(key, "a list of numbers", |value| value.as_array()?.iter().map(Value::as_f64).collect())
    }

    pub(super) fn flag(&mut self, key: &str) -> Result<Option<bool>, Fault> {
        self.typed(key, "true or false", |value| value.as_bool())
    }

    pub(super) fn text(&mut self, key: &str) -> Result<Option<String>, Fault> {
        self.typed(key, "text", |value| if let Value::String(text) = value { Some(text) } else { None })
    }

    pub(super) fn list(&mut self, key: &str) -> Result<Option<Vec<Value>>, Fault> {
        self.typed(key, "a list", |value| if let Value::Array(items) = value { Some(items) } else { None })
    }

    pub(super) fn object(&mut self, key: &str) -> Result<Self, Fault> {
        let value = self.take(key);
        self.child(key, value)
    }

    /// Takes a setting if it has a value that is implemented, or that does nothing. Otherwise it is left, to be refused.
    pub(super) fn allow(&mut self, key: &str, value: impl Into<Value>) {
        let (given, value) = (self.peek(key), value.into());
        if *given == value || value.as_f64().is_some_and(|number| given.as_f64() == Some(number)) {
            self.take(key);
        }
    }

    /// Takes the keys that `names` [name](keys::is_named), which do not bear on the result.
    pub(super) fn pass(&mut self, names: &[&str]) {
        self.entries.retain(|key, _| !keys::is_named(key, names));
    }

    /// Refuses the keys that are left, but for notes and those that are null or empty.
    pub(super) fn finish(self) -> Result<(), Fault> {
        let is_empty = |value: &Value| match value {
            Value::Array(items) => items.is_empty(),
            Value::Object(entries) => entries.is_empty(),
            other => other.is_null(),
        };
        let left =
            self.entries.iter().filter(|(key, value)| !is_empty(value) && !key.starts_with('_') && !is_provenance(key));
        keys::refuse(left.map(|(key, value)| (format!("{}{key}", self.place), value))).map_err(Fault::Unsupported)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pythons_numbers_are_read_and_strings_stay_as_they_are() {
        let entries = parse(br#"{"a": -Infinity, "b\\": [NaN], "c": "\" NaN"}"#).unwrap();
        assert_eq!(Value::from(entries), serde_json::json!({"a": "-Infinity", "b\\": ["NaN"], "c": "\" NaN"}));
    }

    #[test]
    fn any_json_passes_the_quoting_unchanged() {
        let mut rng = fastrand::Rng::with_seed(1);
        let pieces = ["NaN", "-Infinity", "\\", "\"", "é", " "];
        for _ in 0..2000 {
            let text: String = (0..rng.usize(..6)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            let file = serde_json::json!({ &text: text }).to_string();
            assert_eq!(quote_non_finite(file.as_bytes()), file.as_bytes());
            assert!(parse(&file.as_bytes()[..rng.usize(..file.len())]).is_err());
        }
    }
}
