//! The filter `tojson`, which in `transformers` is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, State, Value};

use super::python::{self, is_set};
use super::{MARKS, filters, invalid, pairs};

/// The widest indent.
const MAX_INDENT: i64 = 1 << 10;

struct Style {
    only_ascii: bool,
    indent: Option<String>,
    /// Between items, and between a key and its value.
    separators: [String; 2],
    sorts_keys: bool,
}

impl Style {
    fn text(&self, text: &str, out: &mut String) -> Result<(), Error> {
        out.push('"');
        for c in text.chars() {
            match c {
                '"' | '\\' | '\n' | '\r' | '\t' => out.extend(c.escape_default()),
                '\x08' => out.push_str("\\b"),
                '\x0c' => out.push_str("\\f"),
                _ if c < ' ' || self.only_ascii && c > '~' && !MARKS.contains(&c) => {
                    c.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}"))?
                }
                _ => out.push(c),
            }
        }
        out.push('"');
        Ok(())
    }

    fn line(&self, depth: usize, out: &mut String) {
        self.indent.iter().for_each(|indent| out.extend(["\n", &indent.repeat(depth)]));
    }

    /// A list, whose items have no keys, or an object.
    fn items(
        &self,
        items: Vec<(Option<Value>, Value)>,
        [open, close]: [char; 2],
        depth: usize,
        out: &mut String,
    ) -> Result<(), Error> {
        out.push(open);
        for (index, (key, item)) in items.iter().enumerate() {
            out.push_str(if index > 0 { &self.separators[0] } else { "" });
            self.line(depth + 1, out);
            if let Some(key) = key {
                self.text(&key.as_str().map_or_else(|| scalar(key), |text| Ok(text.into()))?, out)?;
                out.push_str(&self.separators[1]);
            }
            self.value(item, depth + 1, out)?;
        }
        if !items.is_empty() {
            self.line(depth, out);
        }
        out.push(close);
        Ok(())
    }

    fn value(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        python::check_size(depth, out)?;
        match value.kind() {
            _ if let Some(text) = value.as_str() => self.text(text, out),
            ValueKind::Map => {
                let mut entries: Vec<_> = pairs(value).map(|(key, item)| (Some(key), item)).collect();
                if self.sorts_keys {
                    entries.sort_by(|a, b| a.0.cmp(&b.0));
                }
                self.items(entries, ['{', '}'], depth, out)
            }
            ValueKind::Seq | ValueKind::Iterable => {
                self.items(value.try_iter()?.map(|item| (None, item)).collect(), ['[', ']'], depth, out)
            }
            _ => scalar(value).map(|text| out.push_str(&text)),
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    Ok(match value.kind() {
        _ if let Some(number) = python::as_float(value) => {
            python::float(number).replace("nan", "NaN").replace("inf", "Infinity")
        }
        ValueKind::None => "null".into(),
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::Number => value.to_string(),
        kind => return Err(invalid(format!("a value that is {kind} has no JSON"))),
    })
}

pub(super) fn dumps(state: &State, value: &Value, given: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let names = ["ensure_ascii", "indent", "separators", "sort_keys"];
    let [only_ascii, indent, separators, sorts_keys] = python::arguments(&filters::plain(given), names)?;
    let indent = match indent.as_ref().and_then(Value::as_str) {
        Some(text) => Some(text.into()),
        None => python::integer(&indent)?.map(|width| " ".repeat(width.clamp(0, MAX_INDENT) as usize)),
    };
    let separators = match separators {
        Some(both) => [both.get_item_by_index(0)?.to_string(), both.get_item_by_index(1)?.to_string()],
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let style = Style { only_ascii: is_set(&only_ascii), indent, separators, sorts_keys: is_set(&sorts_keys) };
    let mut out = String::new();
    style.value(value, 0, &mut out)?;
    python::charge(state, out.len()).map(|()| out)
}
