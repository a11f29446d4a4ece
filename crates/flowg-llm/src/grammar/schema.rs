//! A JSON schema as `llguidance` takes it. What Pydantic and Zod often write, and it would refuse, is said in other words.

use serde_json::{Map, Value, json};

/// What may stand between two tokens of JSON. Without a bound, a model that is at a loss writes spaces for ever.
const WHITESPACE: &str = r" |\n[ \t]{0,32}";
/// Those that are enforced. Any other is only an annotation, as the standard has it.
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];
/// The keywords that hold a schema or a list of them, and those that hold them by name.
const NESTING: [&str; 7] =
    ["additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems"];
const NAMING: [&str; 4] = ["$defs", "definitions", "patternProperties", "properties"];

/// Replaces `propertyNames` where that allows any name, or lists the names of a dictionary.
fn spell_names(schema: &mut Map<String, Value>, root: &Value, room: &mut usize) {
    let Some(given) = schema.get("propertyNames").and_then(Value::as_object) else { return };
    let referred =
        given.get("$ref").filter(|_| given.len() == 1).and_then(|it| root.pointer(it.as_str()?.strip_prefix('#')?));
    let mut names = referred.and_then(Value::as_object).unwrap_or(given).clone();
    names.retain(|keyword, value| {
        !matches!((&**keyword, value.as_str()), ("type", Some("string")) | ("title" | "description", _))
    });
    let is_dictionary = !["properties", "patternProperties"].iter().any(|keyword| schema.contains_key(*keyword));
    match names.get("enum").and_then(Value::as_array) {
        _ if names.is_empty() => {}
        Some(listed) if names.len() == 1 && is_dictionary => {
            let value = schema.get("additionalProperties").cloned().unwrap_or(true.into());
            let Some(left) = room.checked_sub(listed.len().saturating_mul(value.to_string().len())) else { return };
            *room = left;
            schema.insert("additionalProperties".into(), false.into());
            let properties = listed.iter().filter_map(Value::as_str).map(|name| (name, value.clone()));
            schema.insert("properties".into(), properties.collect());
        }
        _ => return,
    }
    schema.shift_remove("propertyNames");
}

/// `room` is the bytes that copies of schemas may still add. Without it, nested dictionaries would multiply.
fn simplify(schema: &mut Value, root: &Value, room: &mut usize) {
    let schema = match schema {
        Value::Array(all) => return all.iter_mut().for_each(|one| simplify(one, root, room)),
        Value::Object(schema) => schema,
        _ => return,
    };
    for (keyword, value) in schema.iter_mut() {
        match value {
            Value::Object(named) if NAMING.contains(&&**keyword) => {
                named.values_mut().for_each(|one| simplify(one, root, room))
            }
            _ if NESTING.contains(&&**keyword) => simplify(value, root, room),
            _ => {}
        }
    }
    if schema.get("format").and_then(Value::as_str).is_some_and(|format| !FORMATS.contains(&format)) {
        schema.shift_remove("format");
    }
    spell_names(schema, root, room);
}

pub(super) fn prepared(source: &str) -> Result<Value, String> {
    let root: Value = serde_json::from_str(source.trim_start_matches('\u{feff}')).map_err(|cause| cause.to_string())?;
    let mut schema = match &root {
        Value::Object(_) => root.clone(),
        Value::Bool(true) => json!({}),
        _ => return Err("it must be an object".into()),
    };
    simplify(&mut schema, &root, &mut { super::Grammar::MAX_BYTES });
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
    Ok(schema)
}
