//! Chat templates, rendered as Jinja2 renders them under `transformers`.
//!
//! MiniJinja parses and runs them. The modules here replace what it does otherwise than Python.

mod collections;
mod filters;
mod json;
mod methods;
mod operators;
mod python;

use std::borrow::Cow;
use std::fmt::Write;
use std::ops::RangeInclusive;
use std::sync::{Arc, LazyLock};

use chrono::NaiveDateTime;
use minijinja::machinery::{self, CompiledTemplate, TemplateConfig};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

pub(crate) use python::is_space;

/// The most instructions that a template may run, and those that each text and each byte of its data add.
const FUEL: u64 = 4_000_000;
const TEXT_FUEL: u64 = 2000;
const BYTE_FUEL: u64 = 16;
/// Noncharacters, which Unicode keeps for a program's own use. They pass through every escaping, so that they can mark text.
pub(crate) const MARKS: RangeInclusive<char> = '\u{fdd0}'..='\u{fdef}';

/// A JSON value for a chat template, whose objects keep the order of their keys.
///
/// ```
/// let tools: flowg_llm::Json = serde_json::from_str(r#"[{"type": "function", "function": {"name": "now"}}]"#)?;
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(transparent)]
pub struct Json(pub(crate) Value);

impl From<bool> for Json {
    fn from(flag: bool) -> Self {
        Self(flag.into())
    }
}

impl From<&str> for Json {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<&serde_json::Value> for Json {
    fn from(value: &serde_json::Value) -> Self {
        serde::Deserialize::deserialize(value).unwrap_or(Self(Value::from(())))
    }
}

impl FromIterator<Json> for Json {
    fn from_iter<I: IntoIterator<Item = Json>>(items: I) -> Self {
        Self(items.into_iter().map(|item| item.0).collect())
    }
}

/// What `strftime_now` gives.
#[derive(Clone)]
pub(crate) enum Clock {
    At(NaiveDateTime),
    /// The format itself between two of this character, for a host that fills it in later.
    Deferred(char),
}

impl Clock {
    pub(crate) fn now() -> Self {
        Self::At(chrono::Local::now().naive_local())
    }

    pub(crate) fn format(&self, format: &str) -> Result<String, Error> {
        let mut text = String::new();
        match self {
            // Python's time has no zone here, and prints nothing for one.
            Self::At(time) => write!(text, "{}", time.format(&format.replace("%Z", "").replace("%z", "")))?,
            Self::Deferred(mark) => write!(text, "{mark}{format}{mark}")?,
        }
        Ok(text)
    }
}

fn invalid(cause: impl Into<Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause)
}

/// The entries of a map, and none of any other value.
pub(crate) fn pairs(map: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    let map = map.as_object().filter(|_| map.kind() == ValueKind::Map);
    map.and_then(|map| map.try_iter_pairs()).into_iter().flatten()
}

/// JSON data with each of its texts, keys too, replaced.
pub(crate) fn map_texts(data: &Value, replace: &mut dyn FnMut(&str) -> String) -> Value {
    match (data.kind(), data.as_str()) {
        (_, Some(text)) => replace(text).into(),
        (ValueKind::Map, _) => {
            Value::from_pairs(pairs(data).map(|(key, value)| (map_texts(&key, replace), map_texts(&value, replace))))
        }
        (ValueKind::Seq, _) => data.try_iter().into_iter().flatten().map(|item| map_texts(&item, replace)).collect(),
        _ => data.clone(),
    }
}

/// Jinja2 reads every line end as LF. The tag `generation` only marks what a model is trained on, and opens a scope.
fn prepared(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tag = |rest: &str| {
        let inside = rest.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+']).trim());
        let is_generation = matches!(inside, Some("generation" | "endgeneration"));
        if is_generation { rest.replacen("generation", "with", 1) } else { rest.into() }
    };
    source.split("{%").map(tag).collect::<Vec<String>>().join("{%")
}

fn syntax() -> Result<SyntaxConfig, Error> {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()
}

/// The string literals of a template.
pub(crate) fn literals(source: &str) -> Vec<String> {
    let source = prepared(source);
    let tokens =
        syntax().into_iter().flat_map(|syntax| machinery::tokenize(&source, false, syntax).map_while(Result::ok));
    let literal = |(token, _)| match token {
        machinery::Token::Str(text) => Some(text.into()),
        machinery::Token::String(text) => Some(text.into()),
        _ => None,
    };
    tokens.filter_map(literal).collect()
}

static JINJA: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut jinja = Environment::new();
    jinja.set_formatter(|out, _, value| Ok(out.write_str(&python::str(value)?)?));
    jinja.set_unknown_method_callback(methods::call);
    jinja.add_function("raise_exception", |cause: Value| Err::<(), _>(invalid(cause.to_string())));
    jinja.add_filter("tojson", json::dumps);
    jinja.remove_global("debug");
    collections::add_to(&mut jinja);
    filters::add_to(&mut jinja);
    operators::add_to(&mut jinja);
    jinja
});

fn run(source: &str, context: &Value, now: Clock) -> Result<String, Error> {
    let (mut jinja, mut fuel) = (JINJA.clone(), FUEL);
    map_texts(context, &mut |text| {
        fuel += TEXT_FUEL + BYTE_FUEL * text.len() as u64;
        String::new()
    });
    jinja.set_fuel(Some(fuel));
    jinja.add_function("strftime_now", move |format: &str| now.format(format));

    let config = TemplateConfig { syntax_config: syntax()?, default_auto_escape: Arc::new(|_| AutoEscape::None) };
    let (mut template, mut text) = (CompiledTemplate::new("template", source, &config)?, String::new());
    operators::redirect(&mut template.instructions);
    let mut out = machinery::make_string_output(&mut text);
    machinery::eval(&jinja, &template.instructions, context.clone(), &template.blocks, &mut out, AutoEscape::None)?;
    Ok(text)
}

pub(crate) fn render(source: &str, context: &Value, now: Clock) -> Result<String, String> {
    run(&prepared(source), context, now).map_err(|cause| cause.to_string())
}
