//! The fields that ask for structured output.

use flowg_llm::{Constraint, Grammar};
use serde_json::Value;

use super::Served;
use crate::fields::Fields;
use crate::refusal::{Checked, Refusal};

const ANY_OBJECT: &str = r#"{"type": "object"}"#;

/// What an answer must match, and the field that says so.
pub(super) struct Format {
    pub(super) field: String,
    pub(super) grammar: Grammar,
}

/// Makes a grammar of a field's value, or gives `None` if that is of the wrong kind.
type Reader = fn(Value) -> Option<Grammar>;

fn schema(value: Value) -> Option<Grammar> {
    match value {
        Value::String(source) => Some(Grammar::JsonSchema(source)),
        Value::Object(_) | Value::Bool(true) => Some(Grammar::JsonSchema(value.to_string())),
        _ => None,
    }
}

fn choice(value: Value) -> Option<Grammar> {
    let texts = value.as_array().filter(|texts| texts.iter().all(Value::is_string))?;
    Some(Grammar::Lark(format!("start: {}\n", Vec::from_iter(texts.iter().map(Value::to_string)).join(" | "))))
}

/// llama-server and vLLM both take either notation.
fn grammar(value: Value) -> Option<Grammar> {
    let source = value.as_str()?.to_string();
    let is_gbnf = source.contains("::=") && !source.starts_with("%llguidance");
    Some(if is_gbnf { Grammar::Gbnf(source) } else { Grammar::Lark(source) })
}

const SCHEMA: (&str, Reader) = ("a JSON schema", schema);
const REGEX: (&str, Reader) = ("text", |value| Some(Grammar::Regex(value.as_str()?.into())));
const CHOICE: (&str, Reader) = ("a list of texts", choice);
const GRAMMAR: (&str, Reader) = ("text", grammar);

/// An empty text or list asks for nothing.
fn field(fields: &mut Fields<'_>, name: &str, (kind, read): (&str, Reader)) -> Checked<Option<Format>> {
    let is_empty = |value: &Value| value == "" || value.as_array().is_some_and(Vec::is_empty);
    let grammar =
        fields.checked(name, kind, |value| if is_empty(&value) { Some(None) } else { read(value).map(Some) })?;
    Ok(grammar.flatten().map(|grammar| Format { field: fields.place_of(name), grammar }))
}

fn any_object(field: String) -> Format {
    Format { field, grammar: Grammar::JsonSchema(ANY_OBJECT.into()) }
}

impl Format {
    /// An object with a `type`, as OpenAI and Anthropic have it. Its schema may lie in an object of its own.
    pub(super) fn of_object(mut fields: Fields<'_>) -> Checked<Option<Self>> {
        let kind = fields.text("type")?;
        let mut inner = fields.object("json_schema")?;
        let given = field(&mut inner, "schema", SCHEMA)?.or(field(&mut fields, "schema", SCHEMA)?);
        let format = match (kind.as_deref(), given) {
            (None | Some("text"), None) => None,
            (Some("json_object"), None) => Some(any_object(fields.place_of("type"))),
            (Some("json_object" | "json_schema"), Some(format)) => Some(format),
            (Some("json_schema"), None) => return Err(fields.refusal("type", "is json_schema, and there is no schema")),
            _ => return Err(fields.refusal("type", "must be text, or for JSON json_object or json_schema")),
        };
        for mut fields in [inner, fields] {
            // A schema is enforced whether it is strict or not.
            fields.pass(&["description", "name", "strict"]);
            fields.finish(&[])?;
        }
        Ok(format)
    }

    /// Any of the fields that OpenAI, llama-server and vLLM have for it in a chat or a completion.
    pub(super) fn read(body: &mut Fields<'_>) -> Checked<Option<Self>> {
        let mut all = Vec::from_iter(Self::of_object(body.object("response_format")?)?);
        let mut options = body.object("structured_outputs")?;
        for (name, reader) in [("json", SCHEMA), ("regex", REGEX), ("choice", CHOICE), ("grammar", GRAMMAR)] {
            all.extend(field(&mut options, name, reader)?);
            all.extend(field(body, &format!("guided_{name}"), reader)?);
        }
        all.extend((options.flag("json_object")? == Some(true)).then(|| any_object(options.place_of("json_object"))));
        options.pass(&["disable_fallback"]);
        options.finish(&[("disable_any_whitespace", &["false"]), ("disable_additional_properties", &["false"])])?;
        body.pass(&["guided_decoding_backend"]);
        all.extend(field(body, "json_schema", SCHEMA)?);
        all.extend(field(body, "grammar", GRAMMAR)?);
        match &all[..] {
            [first, second, ..] => Err(Refusal::of_field(&second.field, format!("cannot go with {:?}", first.field))),
            _ => Ok(all.pop()),
        }
    }

    pub(super) fn compile(&self, served: &Served) -> Checked<Constraint> {
        served
            .grammars
            .compile(&self.grammar)
            .map_err(|cause| Refusal::of_field(&self.field, format!("is refused: {cause}")))
    }
}
