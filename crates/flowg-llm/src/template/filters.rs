//! Jinja2's filters, tests and functions, where MiniJinja lacks them or departs from them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use minijinja::value::{Enumerator, Object, ObjectRepr, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};

use super::operators::Method;
use super::python::{self, arguments, arguments_or_none, integer, is_set, is_space};
use super::{invalid, methods};

pub(super) type Given = Rest<ValueOrKwargs>;

pub(super) fn plain(given: Given) -> Vec<Value> {
    given.0.into_iter().map(Value::from).collect()
}

/// What `select`, `map` and their kin give: it is true even if it is empty, and can be run through once.
#[derive(Debug)]
struct Generator(Mutex<std::vec::IntoIter<Value>>);

impl Generator {
    fn rest(&self) -> std::sync::MutexGuard<'_, std::vec::IntoIter<Value>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Running(Arc<Generator>);

impl Iterator for Running {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        self.0.rest().next()
    }

    /// A loop takes its length from this.
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.rest().size_hint()
    }
}

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Iter(Box::new(Running(self.clone())))
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

/// MiniJinja's own filter as a generator, which gives nothing for a value that is false.
fn generator(builtin: Value) -> impl Fn(&mut State, Value, Given) -> Result<Value, Error> {
    move |state, value, given| {
        let items = match value.is_true() {
            true => builtin.call(state, &[vec![value], plain(given)].concat())?.try_iter()?.collect(),
            false => Vec::new(),
        };
        Ok(Value::from_object(Generator(Mutex::new(items.into_iter()))))
    }
}

/// Namespaces, loops and macros are maps to MiniJinja too.
pub(super) fn is_dictionary(value: &Value) -> bool {
    let is_other = |name: &str| ["Namespace", "Loop", "Macro"].iter().any(|other| name.ends_with(other));
    value.kind() == ValueKind::Map && !value.as_object().is_some_and(|object| is_other(object.type_name()))
}

fn is_callable(value: &Value) -> bool {
    let is_function = |name: &str| name.ends_with("Macro") || name.contains("Function");
    value.is_undefined()
        || value.downcast_object_ref::<Method>().is_some()
        || value.as_object().is_some_and(|object| is_function(object.type_name()))
}

/// `text` in place of `value`, as safe as that was.
fn like(value: &Value, text: impl Into<String>) -> Value {
    if value.is_safe() { Value::from_safe_string(text.into()) } else { text.into().into() }
}

fn indent(state: &State, value: &Value, given: Given) -> Result<Value, Error> {
    let [width, first, blank] = arguments(&plain(given), ["width", "first", "blank"])?;
    let margin = match width.as_ref().and_then(Value::as_str) {
        Some(margin) => margin.into(),
        None => methods::pad(state, "", "ljust", &[integer(&width)?.unwrap_or(4).into()])?,
    };
    let text = python::str(value)?.into_owned() + "\n";
    let lines = methods::lines(&text, false);
    python::charge(state, lines.len().saturating_mul(margin.len()).saturating_add(text.len()))?;
    let line = |(number, line): (usize, &str)| {
        let is_indented = if number == 0 { is_set(&first) } else { is_set(&blank) || !line.is_empty() };
        [if is_indented { &margin } else { "" }, line].concat()
    };
    Ok(like(value, lines.into_iter().enumerate().map(line).collect::<Vec<_>>().join("\n")))
}

fn truncate(value: &Value, given: Given) -> Result<Value, Error> {
    let [length, kills_words, end, leeway] = arguments(&plain(given), ["length", "killwords", "end", "leeway"])?;
    let (text, end) = (python::str(value)?, python::text(&end)?.unwrap_or("..."));
    let length = integer(&length)?.unwrap_or(255);
    let kept = usize::try_from(length.saturating_sub(end.chars().count() as i64))
        .map_err(|_| invalid("the length is too short"))?;
    if value.len().unwrap_or(0) as i64 <= length.saturating_add(integer(&leeway)?.unwrap_or(5)) {
        return Ok(value.clone());
    } else if value.as_str().is_none() {
        return Err(invalid("only text can be truncated"));
    }
    let start: String = text.chars().take(kept).collect();
    Ok([start.rsplit_once(' ').filter(|_| !is_set(&kills_words)).map_or(&*start, |(words, _)| words), end]
        .concat()
        .into())
}

fn default(value: &Value, given: Given) -> Result<Value, Error> {
    let [fallback, any_false] = arguments_or_none(&plain(given), ["default_value", "boolean"])?;
    let fallback = fallback.unwrap_or("".into());
    Ok(if value.is_undefined() || is_set(&any_false) && !value.is_true() { fallback } else { value.clone() })
}

fn replace(state: &mut State, value: &Value, given: Given) -> Result<Value, Error> {
    let [old, new, count] = arguments(&plain(given), ["old", "new", "count"])?;
    let text = |value: &Option<Value>| python::str(value.as_ref().unwrap_or(&().into())).map(Value::from);
    methods::call(
        state,
        &python::str(value)?.into(),
        "replace",
        &[text(&old)?, text(&new)?, count.unwrap_or((-1).into())],
    )
}

/// The number that `value` is or spells.
fn number(value: &Value) -> Option<f64> {
    match value.as_str() {
        Some(text) => text.trim_matches(is_space).replace('_', "").parse().ok(),
        None if value.kind() == ValueKind::Bool => Some(value.is_true().into()),
        None => f64::try_from(value.clone()).ok(),
    }
}

fn int(value: &Value, given: Given) -> Result<Value, Error> {
    let [fallback, base] = arguments_or_none(&plain(given), ["default", "base"])?;
    // With a base that Python refuses, Jinja2 reads the text as a float.
    let base = integer(&base).ok().flatten().filter(|base| (2..=36).contains(base)).unwrap_or(10) as u32;
    let prefix =
        [(2, "0b"), (8, "0o"), (16, "0x")].into_iter().find(|&(known, _)| known == base).map_or("", |known| known.1);
    let spelled = value.as_str().map(|text| text.trim_matches(is_space).replace('_', "").replacen(prefix, "", 1));
    let whole = spelled.and_then(|digits| i128::from_str_radix(&digits, base).ok());
    let cut = || number(value).filter(|number| number.is_finite()).map(|number| number as i128);
    let exact = || i128::try_from(value.clone()).ok().filter(|_| value.is_integer());
    Ok(whole.or_else(exact).or_else(cut).map(Value::from).or(fallback).unwrap_or(0.into()))
}

fn float(value: &Value, given: Given) -> Result<Value, Error> {
    let [fallback] = arguments_or_none(&plain(given), ["default"])?;
    Ok(number(value).map(Value::from).or(fallback).unwrap_or(0.0.into()))
}

/// Python's booleans are integers.
fn numeric(value: &Value) -> Value {
    if value.kind() == ValueKind::Bool { i64::from(value.is_true()).into() } else { value.clone() }
}

/// Halves go to the even neighbour, and an integer stays one.
fn round(value: &Value, given: Given) -> Result<Value, Error> {
    let [precision, method] = arguments_or_none(&plain(given), ["precision", "method"])?;
    let (value, is_whole) = (numeric(value), precision.as_ref().is_some_and(Value::is_none));
    let digits = integer(&precision.filter(|_| !is_whole))?.unwrap_or(0).clamp(-300, 300) as i32;
    let number = number(&value).filter(|_| value.is_number()).ok_or_else(|| invalid("only a number can be rounded"))?;
    let scale = 10f64.powi(digits.abs());
    let scaled = |round: fn(f64) -> f64| match digits {
        0.. => round(number * scale) / scale,
        _ => round(number / scale) * scale,
    };
    let nearest = match python::text(&method)? {
        Some("ceil") => return Ok(scaled(f64::ceil).into()),
        Some("floor") => return Ok(scaled(f64::floor).into()),
        None | Some("common") if value.is_integer() && digits >= 0 => return Ok(value),
        // Printing rounds the exact value, which a product would not.
        None | Some("common") if digits >= 0 => format!("{number:.0$}", digits as usize).parse().unwrap_or(number),
        None | Some("common") => scaled(f64::round_ties_even),
        Some(_) => return Err(invalid("the method must be common, ceil or floor")),
    };
    Ok(if is_whole || value.is_integer() { (nearest as i128).into() } else { nearest.into() })
}

fn joiner(separator: Option<String>) -> Value {
    let (separator, is_used) = (separator.unwrap_or(", ".into()), AtomicBool::new(false));
    Value::from_function(move || if is_used.swap(true, Ordering::Relaxed) { separator.clone() } else { String::new() })
}

pub(super) fn add_to(jinja: &mut Environment<'static>) {
    for (name, builtin) in [
        ("select", Value::from_function(filters::select)),
        ("reject", Value::from_function(filters::reject)),
        ("selectattr", Value::from_function(filters::selectattr)),
        ("rejectattr", Value::from_function(filters::rejectattr)),
        ("map", Value::from_function(filters::map)),
        ("unique", Value::from_function(filters::unique)),
        ("items", Value::from_function(filters::items)),
    ] {
        jinja.add_filter(name, generator(builtin));
    }
    for name in ["length", "count"] {
        jinja.add_filter(name, |value: &Value| if value.is_undefined() { Ok(0) } else { filters::length(value) });
    }
    for name in ["default", "d"] {
        jinja.add_filter(name, default);
    }
    for name in ["escape", "e"] {
        jinja.add_filter(name, |value: &Value| python::escaped(value).map(Value::from_safe_string));
    }
    jinja.add_filter("forceescape", |value: &Value| {
        python::escaped(&python::str(value)?.into()).map(Value::from_safe_string)
    });
    jinja.add_filter("safe", |value: &Value| python::str(value).map(|text| Value::from_safe_string(text.into())));
    jinja.add_filter("string", |state: &State, value: &Value| {
        let text = python::str(value)?;
        python::charge(state, text.len()).map(|()| like(value, text))
    });
    jinja.add_filter("trim", |value: &Value, given: Given| {
        Ok::<_, Error>(like(value, methods::strip(&python::str(value)?, "strip", &plain(given))?))
    });
    jinja.add_filter("title", |value: &Value| {
        python::str(value).map(|text| methods::title(&text, usize::MAX, |c| is_space(c) || "-({[<".contains(c)))
    });
    jinja.add_filter("center", |state: &State, value: &Value, given: Given| {
        methods::pad(state, &python::str(value)?, "center", &plain(given))
    });
    jinja.add_filter("wordcount", |value: &Value| {
        let is_apart = |c: char| !c.is_alphanumeric() && c != '_';
        python::str(value).map(|text| text.split(is_apart).filter(|word| !word.is_empty()).count())
    });
    jinja.add_filter("int", int);
    jinja.add_filter("float", float);
    jinja.add_filter("round", round);
    jinja.add_filter("abs", |value: &Value| filters::abs(numeric(value)));
    for name in ["capitalize", "lower", "upper"] {
        jinja.add_filter(name, move |state: &mut State, value: &Value| {
            methods::call(state, &python::str(value)?.into(), name, &[]).map(|text| like(value, text.to_string()))
        });
    }
    jinja.add_filter("indent", indent);
    jinja.add_filter("truncate", truncate);
    jinja.add_filter("replace", replace);

    let is_sequence = |value: &Value| {
        let is_list = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
            && value.downcast_object_ref::<Generator>().is_none();
        is_list || is_dictionary(value) || matches!(value.kind(), ValueKind::Undefined | ValueKind::String)
    };
    jinja.add_test("sequence", is_sequence);
    jinja.add_test("iterable", move |value: &Value| is_sequence(value) || value.kind() == ValueKind::Iterable);
    jinja.add_test("mapping", is_dictionary);
    jinja.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    jinja.add_test("callable", is_callable);
    jinja.add_function("joiner", joiner);
}
