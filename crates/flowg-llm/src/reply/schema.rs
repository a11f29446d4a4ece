//! What a tool's JSON Schema says of one argument.

use serde_json::Value;

use super::notation::{self, Notation};

/// How many schemas are looked at to find an argument's types. References may form cycles.
const MOST_VISITS: usize = 64;
/// Keywords that restrict nothing.
pub(super) const ANNOTATIONS: &[&str] = &[
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "default",
    "definitions",
    "deprecated",
    "description",
    "examples",
    "title",
];

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The schema of one argument.
#[derive(Clone, Copy)]
pub(super) struct Argument<'s> {
    pub(super) root: &'s Value,
    pub(super) schema: &'s Value,
}

impl<'s> Argument<'s> {
    pub(super) fn new(root: &'s Value, key: &str) -> Self {
        Self { root, schema: &root["properties"][key] }
    }

    /// The types that it names, of which there may be none.
    fn types(self) -> Vec<&'s str> {
        let (mut types, mut waiting) = (Vec::new(), vec![self.schema]);
        for _ in 0..MOST_VISITS {
            let Some(schema) = waiting.pop() else { break };
            types.extend(items(&schema["type"]).iter().chain([&schema["type"]]).filter_map(Value::as_str));
            types.extend(items(&schema["enum"]).iter().chain(schema.get("const")).map(|value| type_of(value)));
            types.extend((schema["nullable"] == true).then_some("null"));
            waiting.extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|keyword| items(&schema[keyword])));
            waiting.extend(schema["$ref"].as_str().and_then(|place| self.root.pointer(place.strip_prefix('#')?)));
        }
        types
    }

    /// Whether it can only be a string.
    pub(super) fn is_text(self) -> bool {
        let types = self.types();
        !types.is_empty() && types.iter().all(|&kind| kind == "string")
    }

    /// Whether it is any string, or one of a list. A grammar can write only those bare, and writes all else as JSON.
    pub(super) fn is_plain_text(self) -> bool {
        let is_plain = |keyword: &String| ["type", "enum"].contains(&&**keyword) || ANNOTATIONS.contains(&&**keyword);
        self.is_text() && self.schema.as_object().is_some_and(|schema| schema.keys().all(is_plain))
    }

    /// The JSON of a bare value: what it spells if the schema has that type, and otherwise a string.
    pub(super) fn typed(self, text: &str) -> String {
        let (types, json) = (self.types(), Notation::translate(text.trim()));
        let is_allowed = |kind: &str| {
            let is_named = types.contains(&kind) || kind == "number" && types.contains(&"integer");
            kind != "string" && (is_named || !types.contains(&"string"))
        };
        match serde_json::from_str::<Value>(&json) {
            Ok(value) if is_allowed(type_of(&value)) => json,
            _ => notation::quoted(text),
        }
    }
}
