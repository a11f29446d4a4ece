//! What `llguidance`'s own limits let through although it takes quadratic or exponential time.

use std::collections::HashMap;

use serde_json::Value;

const MAX_PROPERTIES: usize = 1000;
const MAX_PATTERN_PROPERTIES: usize = 32;
/// The most regular expressions that one text must match at once.
const MAX_INTERSECTED: usize = 8;

type Checked<T = ()> = Result<T, String>;

/// The members of a list, or the values of an object.
fn members(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|object| object.values()))
}

struct Patterns<'a> {
    root: &'a Value,
    of_reference: HashMap<&'a str, usize>,
}

impl<'a> Patterns<'a> {
    fn most(&mut self, mut schemas: impl Iterator<Item = &'a Value>) -> Checked<usize> {
        schemas.try_fold(0, |most, schema| Ok(self.meeting(schema)?.max(most)))
    }

    fn referred(&mut self, reference: &'a str) -> Checked<usize> {
        if let Some(&known) = self.of_reference.get(reference) {
            return Ok(known);
        }
        self.of_reference.insert(reference, 0);
        let count = match reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer)) {
            Some(target) => self.meeting(target)?,
            // An anchor, or a pointer with escapes, may stand for any definition.
            None => self.most(members(&self.root["$defs"]).chain(members(&self.root["definitions"])))?,
        };
        self.of_reference.insert(reference, count);
        Ok(count)
    }

    /// A bound on the patterns that apply to any one value in a schema.
    fn meeting(&mut self, schema: &'a Value) -> Checked<usize> {
        if !schema.is_object() {
            // Older drafts write `prefixItems` as a list under `items`.
            return self.most(members(schema));
        }
        for (keyword, most) in [("properties", MAX_PROPERTIES), ("patternProperties", MAX_PATTERN_PROPERTIES)] {
            if members(&schema[keyword]).count() > most {
                return Err(format!("an object has more than {most} {keyword}"));
            }
        }
        let listed =
            ["properties", "patternProperties", "prefixItems"].into_iter().flat_map(|name| members(&schema[name]));
        let single = ["items", "additionalItems", "additionalProperties"].map(|keyword| &schema[keyword]);
        let inner = self.most(listed.chain(single))?;
        let mut count = inner.max(usize::from(schema["pattern"].is_string() || schema["format"].is_string()));
        count += self.most(members(&schema["anyOf"]))? + self.most(members(&schema["oneOf"]))?;
        count += schema["$ref"].as_str().map_or(Ok(0), |reference| self.referred(reference))?;
        for part in members(&schema["allOf"]) {
            count += self.meeting(part)?;
        }
        if count > MAX_INTERSECTED {
            Err(format!("more than {MAX_INTERSECTED} patterns apply to one value"))
        } else {
            Ok(count)
        }
    }
}

pub(super) fn check_schema(schema: &Value) -> Checked {
    Patterns { root: schema, of_reference: HashMap::new() }.meeting(schema).map(drop)
}

/// What follows the first `end` that no backslash escapes.
fn behind(text: &str, end: char) -> &str {
    let mut characters = text.chars();
    while let Some(character) = characters.next().filter(|&character| character != end) {
        if character == '\\' {
            characters.next();
        }
    }
    characters.as_str()
}

/// Counts the intersections of a grammar in Lark, and checks its schemas.
pub(super) fn check_lark(mut source: &str) -> Checked {
    let mut intersections = 0;
    while let Some(start) = source.find(['"', '/', '#', '&', '%']) {
        let (sign, rest) = source[start..].split_at(1);
        source = match (sign, rest.strip_prefix("json")) {
            ("%", Some(json)) => {
                let mut values = serde_json::Deserializer::from_str(json).into_iter();
                values.next().and_then(Result::ok).as_ref().map_or(Ok(()), check_schema)?;
                &json[values.byte_offset()..]
            }
            ("\"", _) => behind(rest, '"'),
            ("/", _) if !rest.starts_with('/') => behind(rest, '/'),
            ("#" | "/", _) => rest.split_once('\n').map_or("", |(_, next)| next),
            _ => rest,
        };
        intersections += usize::from(sign == "&");
    }
    if intersections < MAX_INTERSECTED {
        Ok(())
    } else {
        Err(format!("it has {MAX_INTERSECTED} or more intersections"))
    }
}
