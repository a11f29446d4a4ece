//! Python's methods of strings, lists and dictionaries, where `minijinja-contrib` lacks or approximates them.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::invalid;
use super::python::{self, arguments, integer, is_set, is_space};

/// Where `splitlines` cuts.
const LINE_ENDS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];

fn required(argument: &Option<Value>) -> Result<&str, Error> {
    python::text(argument)?.ok_or_else(|| invalid("an argument is missing"))
}

pub(super) fn strip<'t>(text: &'t str, method: &str, given: &[Value]) -> Result<&'t str, Error> {
    let [characters] = arguments(given, ["chars"])?;
    let characters = python::text(&characters)?;
    let is_stripped = |c| characters.map_or(is_space(c), |characters| characters.contains(c));
    let text = if method == "rstrip" { text } else { text.trim_start_matches(is_stripped) };
    Ok(if method == "lstrip" { text } else { text.trim_end_matches(is_stripped) })
}

fn split<'t>(mut text: &'t str, from_right: bool, given: &[Value]) -> Result<Vec<&'t str>, Error> {
    let [separator, cuts] = arguments(given, ["sep", "maxsplit"])?;
    let most =
        integer(&cuts)?.and_then(|cuts| usize::try_from(cuts).ok()).map_or(usize::MAX, |cuts| cuts.saturating_add(1));
    let mut parts = Vec::new();
    match python::text(&separator)? {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if from_right => parts.extend(text.rsplitn(most, separator)),
        Some(separator) => parts.extend(text.splitn(most, separator)),
        None => loop {
            text = if from_right { text.trim_end_matches(is_space) } else { text.trim_start_matches(is_space) };
            let cut = if from_right {
                text.rsplit_once(is_space).map(|(rest, word)| (word, rest))
            } else {
                text.split_once(is_space)
            };
            let Some((word, rest)) = cut.filter(|_| parts.len() + 1 < most) else {
                parts.extend(Some(text).filter(|text| !text.is_empty()));
                break;
            };
            parts.push(word);
            text = rest;
        },
    }
    if from_right {
        parts.reverse();
    }
    Ok(parts)
}

pub(super) fn lines(mut text: &str, keeps_ends: bool) -> Vec<&str> {
    let mut lines = Vec::new();
    while !text.is_empty() {
        let (line, rest) = text.split_at(text.find(LINE_ENDS).unwrap_or(text.len()));
        let end = if rest.starts_with("\r\n") { 2 } else { rest.chars().next().map_or(0, char::len_utf8) };
        lines.push(&text[..line.len() + if keeps_ends { end } else { 0 }]);
        text = &rest[end..];
    }
    lines
}

/// The methods that look for something in `text[start:end]`, where positions count characters.
fn search(text: &str, method: &str, given: &[Value]) -> Result<Value, Error> {
    let [wanted, start, end] = arguments(given, ["sub", "start", "end"])?;
    let length = text.chars().count() as i64;
    let place = |index: i64| if index < 0 { (index + length).max(0) } else { index };
    let (start, end) = (integer(&start)?.map_or(0, place), integer(&end)?.map_or(length, place).min(length));
    let offset = |index: i64| text.char_indices().nth(index as usize).map_or(text.len(), |(offset, _)| offset);
    let part = (start <= end).then(|| &text[offset(start)..offset(end)]);
    if let "startswith" | "endswith" = method {
        let affixes = match wanted {
            Some(several) if several.as_str().is_none() => several.try_iter()?.map(Some).collect(),
            one => vec![one],
        };
        let has = |affix| {
            part.is_some_and(|part| if method == "endswith" { part.ends_with(affix) } else { part.starts_with(affix) })
        };
        return Ok(affixes.iter().map(required).collect::<Result<Vec<_>, _>>()?.into_iter().any(has).into());
    }
    let wanted = required(&wanted)?;
    if method == "count" {
        return Ok(part.map_or(0, |part| part.matches(wanted).count()).into());
    }
    let before = part
        .and_then(|part| Some(&part[..if method.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) }?]));
    match before {
        Some(before) => Ok((start + before.chars().count() as i64).into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("substring not found")),
    }
}

pub(super) fn pad(state: &State, text: &str, method: &str, given: &[Value]) -> Result<String, Error> {
    let [width, fill] = arguments(given, ["width", "fillchar"])?;
    let (width, fill) = (integer(&width)?.unwrap_or(80).max(0) as usize, python::text(&fill)?.unwrap_or(" "));
    let missing = width.saturating_sub(text.chars().count());
    python::charge(state, missing.saturating_mul(fill.len().max(1)))?;
    let before = match method {
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            return Ok([sign, &"0".repeat(missing), digits].concat());
        }
        "ljust" => 0,
        "rjust" => missing,
        _ => missing / 2 + (missing & width & 1),
    };
    Ok([&fill.repeat(before), text, &fill.repeat(missing - before)].concat())
}

/// `text` with a capital after each character that `is_break` accepts, and small letters elsewhere.
/// Where a capital is several letters, as that of ß is, `most` says how many of them stay capitals.
pub(super) fn title(text: &str, most: usize, is_break: impl Fn(char) -> bool) -> String {
    let (mut titled, mut is_start) = (String::new(), true);
    for c in text.chars() {
        if is_start {
            titled.extend(c.to_uppercase().take(most).chain(c.to_uppercase().skip(most).flat_map(char::to_lowercase)))
        } else {
            titled.extend(c.to_lowercase())
        }
        is_start = is_break(c);
    }
    titled
}

fn of_string(state: &State, text: &str, method: &str, given: &[Value]) -> Result<Option<Value>, Error> {
    let only = || arguments(given, ["text"]).map(|[only]| only);
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => strip(text, method, given)?.into(),
        "split" | "rsplit" => split(text, method == "rsplit", given)?.into_iter().collect(),
        "splitlines" => lines(text, is_set(&arguments(given, ["keepends"])?[0])).into_iter().collect(),
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => search(text, method, given)?,
        "center" | "ljust" | "rjust" | "zfill" => pad(state, text, method, given)?.into(),
        "removeprefix" => text.strip_prefix(required(&only()?)?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(required(&only()?)?).unwrap_or(text).into(),
        "partition" | "rpartition" => {
            let separator = only()?;
            let separator = required(&separator)?;
            let parts = match method {
                "partition" => text.split_once(separator).map_or([text, "", ""], |(a, b)| [a, separator, b]),
                _ => text.rsplit_once(separator).map_or(["", "", text], |(a, b)| [a, separator, b]),
            };
            Tuple::from(parts.map(Value::from)).into()
        }
        "title" => title(text, 1, |c| !c.is_lowercase() && !c.is_uppercase()).into(),
        "swapcase" => {
            let swap =
                |c: char| if c.is_uppercase() { c.to_lowercase().to_string() } else { c.to_uppercase().to_string() };
            text.chars().map(swap).collect::<String>().into()
        }
        "casefold" => text.to_uppercase().chars().flat_map(char::to_lowercase).collect::<String>().into(),
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        // Of all numerals, these are the digits.
        "isdecimal" | "isdigit" => {
            let is_decimal = |c: char| c.is_numeric() && !c.is_alphabetic() && regex_syntax::is_word_character(c);
            let is_digit = |c| {
                is_decimal(c)
                    || method == "isdigit" && matches!(c, '²' | '³' | '¹' | '⁰' | '⁴'..='⁹' | '₀'..='₉' | '①'..='⑨')
            };
            (!text.is_empty() && text.chars().all(is_digit)).into()
        }
        _ => return Ok(None),
    }))
}

pub(super) fn call(state: &mut State, value: &Value, method: &str, given: &[Value]) -> Result<Value, Error> {
    if let Some(text) = value.as_str() {
        python::charge(state, text.len())?;
        if let Some(result) = of_string(state, text, method, given)? {
            return Ok(result);
        }
    }
    match (value.kind(), method, given) {
        (ValueKind::Map | ValueKind::Seq, "copy", []) => Ok(value.clone()),
        (ValueKind::Seq | ValueKind::Iterable, "index", [wanted]) => {
            let place = value.try_iter()?.position(|item| item == *wanted);
            place.map(Value::from).ok_or_else(|| invalid(format!("{wanted} is not in the list")))
        }
        _ => unknown_method_callback(state, value, method, given),
    }
}
