//! The reply of a chat model: its reasoning, its answer and its tool calls.
//!
//! A model's [`Syntax`] is found from its chat template. A [`Reply`] says what one request allows. It gives the grammar
//! that holds the model to that, and the [`Parser`] that reads what the model writes.
//!
//! ```
//! use flowg_llm::reply::{Piece, Reply, Syntax, Tool};
//!
//! # let mut metadata = flowg_ir::Metadata::new();
//! # metadata.set("tokenizer.ggml.model", "gpt2");
//! # metadata.set("tokenizer.ggml.pre", "gpt-2");
//! # metadata.set("tokenizer.ggml.tokens", Vec::from_iter(('!'..='~').chain(['Ġ']).map(String::from)));
//! # metadata.set("tokenizer.ggml.merges", Vec::<String>::new());
//! # let tokenizer = flowg_llm::Tokenizer::from_metadata(&metadata)?.unwrap();
//! let template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}\
//!     <call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %};{% endfor %}\
//!     {% if add_generation_prompt %}assistant:{% endif %}";
//! let syntax = Syntax::of_template(template, &tokenizer);
//! let reply = Reply::new(syntax.into()).with_tools(vec![Tool::new("now", serde_json::json!({}))]);
//!
//! let mut parser = reply.parser(&tokenizer);
//! let pieces = Vec::from_iter(tokenizer.encode("<call>now{}</call>", true).into_iter().flat_map(|token| parser.push(token)));
//! assert_eq!(pieces, [Piece::Call("now".into()), Piece::Arguments("{".into()), Piece::Arguments("}".into())]);
//! # Ok::<(), flowg_llm::TokenizerError>(())
//! ```

mod envelope;
mod history;
mod lark;
mod marker;
mod notation;
mod parser;
mod probe;
mod schema;
mod syntax;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::{Value, json};

use crate::{Ending, Grammar, Json, Message, Tokenizer};
use marker::Unit;
pub use parser::Parser;
pub(crate) use syntax::History;
pub use syntax::Syntax;

/// How many tokens at the end of a prompt may hold a marker.
const PROMPT_TAIL: usize = 64;

/// A function that a model may call.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tool {
    /// One that [`Tool::is_name`] accepts.
    pub name: String,
    /// What it is for.
    pub description: String,
    /// The JSON Schema of its arguments.
    pub parameters: Value,
    /// Whether its arguments must keep the schema even if the model calls it of its own accord.
    pub is_strict: bool,
}

impl Tool {
    /// The most bytes of a name.
    pub const LONGEST_NAME: usize = 128;

    /// A tool that is not strict.
    pub fn new(name: impl Into<String>, parameters: Value) -> Self {
        Self { name: name.into(), description: String::new(), parameters, is_strict: false }
    }

    /// Says what it is for.
    #[must_use]
    pub fn with_description(self, description: impl Into<String>) -> Self {
        Self { description: description.into(), ..self }
    }

    /// Whether every syntax can carry this name: it has letters, digits, `_`, `-` and `.`.
    pub fn is_name(name: &str) -> bool {
        (1..=Self::LONGEST_NAME).contains(&name.len()) && name.chars().all(Self::is_name_char)
    }

    fn is_name_char(c: char) -> bool {
        c.is_alphanumeric() || matches!(c, '_' | '-' | '.')
    }

    /// Its schema, which need not say that arguments are an object, or that a tool without any takes none.
    fn object_schema(&self) -> Value {
        let mut schema = self.parameters.as_object().cloned().unwrap_or_default();
        schema.entry("type").or_insert("object".into());
        if schema.get("properties") == Some(&json!({})) {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        schema.into()
    }

    fn definition(&self) -> Value {
        json!({"name": self.name, "description": self.description, "parameters": self.parameters})
    }

    /// As templates take it.
    fn to_json(&self) -> Json {
        Json::from(&json!({"type": "function", "function": self.definition()}))
    }
}

/// A call of a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// What its result refers to.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}

impl Call {
    /// A call with these parts.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }
}

/// Whether a model must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    /// It decides.
    #[default]
    Auto,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

/// A part of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    /// More of the reasoning.
    Reasoning(String),
    /// More of the answer.
    Content(String),
    /// The start of a call of the tool with this name.
    Call(String),
    /// More of the last call's arguments, as JSON. Nothing else comes between a call and its arguments.
    Arguments(String),
}

/// Where in a reply its prompt ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Position {
    #[default]
    Start,
    /// At the start of the reasoning, and behind some of it.
    Reasoning,
    InsideReasoning,
    /// Behind the reasoning, and behind some of the content.
    Content,
    InsideContent,
}

/// What a reply may be. The default is plain text.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    syntax: Arc<Syntax>,
    position: Position,
    tools: Arc<[Tool]>,
    choice: Choice,
    is_parallel: bool,
    /// What its answer must match.
    content: Option<Grammar>,
}

impl Reply {
    /// Any reply without calls, from its start.
    pub fn new(syntax: Arc<Syntax>) -> Self {
        Self { syntax, is_parallel: true, ..Self::default() }
    }

    /// Goes on from the `prompt` of a chat, which may have opened the reasoning, closed it, or begun the `last` message.
    #[must_use]
    pub fn after(self, tokenizer: &Tokenizer, prompt: &[u32], ending: Ending, last: &Message) -> Self {
        let is_inside = ending == Ending::InsideMessage && !last.content.is_empty();
        let units = match is_inside {
            true => marker::units(tokenizer, &last.content),
            false => {
                let mut decoder = tokenizer.decoder();
                let unit = |&token: &u32| match tokenizer.is_control(token) {
                    true => vec![Unit::Control(token)],
                    false => decoder.push(token).chars().map(Unit::Char).collect(),
                };
                prompt[prompt.len().saturating_sub(PROMPT_TAIL)..].iter().flat_map(unit).collect()
            }
        };
        let around = self.syntax.reasoning.clone().unwrap_or_default();
        let [opened, closed] = [&around.open, &around.close].map(|marker| marker.last_end(&units));
        let is_at_end = |end: Option<usize>| end.is_some_and(|end| units[end..].iter().all(|unit| unit.is_space()));
        let position = match ending {
            _ if is_at_end(opened) => Position::Reasoning,
            _ if is_inside && opened > closed => Position::InsideReasoning,
            _ if is_at_end(closed) && self.syntax.headers.is_none() => Position::Content,
            Ending::InsideMessage => Position::InsideContent,
            _ => Position::Start,
        };
        Self { position, ..self }
    }

    /// Lets it call these tools, if its syntax [has calls](Syntax::has_calls).
    #[must_use]
    pub fn with_tools(self, tools: Vec<Tool>) -> Self {
        Self { tools: tools.into(), ..self }
    }

    /// Says whether it must call a tool, and whether its grammar allows several calls.
    #[must_use]
    pub fn with_choice(self, choice: Choice, is_parallel: bool) -> Self {
        Self { choice, is_parallel, ..self }
    }

    /// Says what its answer must match. Its reasoning stays free.
    #[must_use]
    pub fn with_content(self, content: Option<Grammar>) -> Self {
        Self { content, ..self }
    }

    /// A reader of its tokens.
    pub fn parser<'t>(&self, tokenizer: &'t Tokenizer) -> Parser<'t> {
        Parser::new(self.clone(), tokenizer)
    }

    fn shapes_content(&self) -> bool {
        self.content.is_some()
    }

    fn shapes_calls(&self) -> bool {
        let is_asked = self.choice != Choice::Auto || self.tools.iter().any(|tool| tool.is_strict);
        !self.tools.is_empty() && (is_asked || self.shapes_content())
    }
}
