//! Values as Python prints them.

use std::borrow::Cow;
use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

use super::{MARKS, invalid, pairs};

/// The deepest data that is printed, and the longest text that one value becomes.
const MAX_DEPTH: usize = 256;
const MAX_BYTES: usize = 256 << 20;
/// What MiniJinja charges one instruction for.
const BYTES_PER_FUEL: usize = 64;

/// Python counts four more control characters than Unicode does.
pub(crate) fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

/// Pays for a text before it is made, so that fuel bounds memory too.
pub(super) fn charge(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel((bytes / BYTES_PER_FUEL) as u64)
}

/// Refuses data that holds itself, or that is far larger printed than in memory.
pub(super) fn check_size(depth: usize, out: &str) -> Result<(), Error> {
    if depth > MAX_DEPTH || out.len() > MAX_BYTES { Err(invalid("a value is too large to print")) } else { Ok(()) }
}

pub(super) fn as_float(value: &Value) -> Option<f64> {
    (value.is_number() && !value.is_integer()).then(|| f64::try_from(value.clone()).ok()).flatten()
}

/// The shortest digits that read back, with an exponent outside 0.0001 to 1e16.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

fn is_printable(c: char) -> bool {
    // Rust escapes what Python does, and combining marks only at the start of a text.
    c.is_ascii_graphic() || MARKS.contains(&c) || String::from_iter(['a', c]).escape_debug().count() == 2
}

fn quote(text: &str, out: &mut String) -> Result<(), Error> {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for c in text.chars() {
        match (c, u32::from(c)) {
            ('\n' | '\r' | '\t', _) => out.extend(c.escape_default()),
            _ if c == quote || c == '\\' => out.extend(['\\', c]),
            _ if is_printable(c) => out.push(c),
            (_, code @ ..=0xff) => write!(out, "\\x{code:02x}")?,
            (_, code @ ..=0xffff) => write!(out, "\\u{code:04x}")?,
            (_, code) => write!(out, "\\U{code:08x}")?,
        }
    }
    out.push(quote);
    Ok(())
}

fn repr(value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
    check_size(depth, out)?;
    match value.kind() {
        _ if let Some(number) = as_float(value) => out.push_str(&float(number)),
        _ if let Some(text) = value.as_str() => quote(text, out)?,
        ValueKind::Undefined => out.push_str("Undefined"),
        ValueKind::Map => {
            out.push('{');
            for (index, (key, item)) in pairs(value).enumerate() {
                out.push_str(if index > 0 { ", " } else { "" });
                repr(&key, depth + 1, out)?;
                out.push_str(": ");
                repr(&item, depth + 1, out)?;
            }
            out.push('}');
        }
        ValueKind::Seq | ValueKind::Iterable => {
            out.push(if value.is_tuple() { '(' } else { '[' });
            for (index, item) in value.try_iter()?.enumerate() {
                out.push_str(if index > 0 { ", " } else { "" });
                repr(&item, depth + 1, out)?;
            }
            out.push_str(match value.len() {
                Some(1) if value.is_tuple() => ",)",
                _ if value.is_tuple() => ")",
                _ => "]",
            });
        }
        _ => write!(out, "{value}")?,
    }
    Ok(())
}

/// Python's `str`. An undefined value is empty.
pub(super) fn str(value: &Value) -> Result<Cow<'_, str>, Error> {
    let mut out = String::new();
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None if value.is_undefined() => Ok("".into()),
        None => repr(value, 0, &mut out).map(|()| out.into()),
    }
}

/// MarkupSafe's escaping, which leaves a text that is marked as safe alone.
pub(super) fn escaped(value: &Value) -> Result<String, Error> {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("'", "&#39;"), ("\"", "&#34;")];
    let wanted = entities.into_iter().filter(|_| !value.is_safe());
    Ok(wanted.fold(str(value)?.into_owned(), |text, (plain, entity)| text.replace(plain, entity)))
}

/// The arguments of a call by Python's rules: those in order, and then those by name. None is the same as absent.
pub(super) fn arguments<const N: usize>(given: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    Ok(arguments_or_none(given, names)?.map(|value| value.filter(|value| !value.is_none())))
}

/// The same where none is a value like any other.
pub(super) fn arguments_or_none<const N: usize>(
    given: &[Value],
    names: [&str; N],
) -> Result<[Option<Value>; N], Error> {
    let (ordered, named) = match given.split_last() {
        Some((last, ordered)) if last.is_kwargs() => (ordered, last.clone()),
        _ => (given, Value::UNDEFINED),
    };
    if ordered.len() > N {
        return Err(invalid("too many arguments"));
    }
    let mut all: [_; N] = std::array::from_fn(|index| ordered.get(index).cloned());
    for (key, value) in pairs(&named) {
        let place = names.iter().position(|&name| key.as_str() == Some(name));
        all[place.ok_or_else(|| invalid(format!("unknown argument {key}")))?] = Some(value);
    }
    Ok(all)
}

pub(super) fn text(argument: &Option<Value>) -> Result<Option<&str>, Error> {
    argument.as_ref().map(|value| value.as_str().ok_or_else(|| invalid(format!("{value} is not text")))).transpose()
}

pub(super) fn integer(argument: &Option<Value>) -> Result<Option<i64>, Error> {
    argument.clone().map(i64::try_from).transpose()
}

pub(super) fn is_set(argument: &Option<Value>) -> bool {
    argument.as_ref().is_some_and(Value::is_true)
}
