//! How a model writes its reasoning, its answer and its tool calls.

use super::marker::{Marker, Unit};

/// What goes before something, and behind it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Around {
    pub(super) open: Marker,
    pub(super) close: Marker,
}

/// Arguments that are no JSON: `open`, and for each of them `key NAME text.open VALUE text.close`, and `close`.
#[derive(Clone, Debug)]
pub(super) struct Pairs {
    /// Blank if each value has a tag that closes it.
    pub(super) brackets: Around,
    pub(super) key: Marker,
    /// Around a string, and around any other value. Where they are the same, only the tool's schema tells them apart.
    pub(super) text: Around,
    pub(super) other: Around,
    pub(super) separator: Marker,
}

impl Pairs {
    pub(super) fn is_tagged(&self) -> bool {
        self.brackets.open.is_blank()
    }

    /// The control token that stands for a quotation mark between brackets.
    pub(super) fn quote(&self) -> Option<Unit> {
        self.text.close.units().pop().filter(|unit| unit.char().is_none() && !self.is_tagged())
    }
}

/// A call that is one JSON object, with the tool's name in it.
#[derive(Clone, Debug)]
pub(super) struct Envelope {
    /// From its brace to the name, and from the arguments to its end.
    pub(super) around: Around,
    pub(super) name_key: String,
    pub(super) arguments_key: String,
}

/// `open NAME middle ARGUMENTS`, then for each further call `between NAME middle ARGUMENTS`, and `close`.
#[derive(Clone, Debug)]
pub(super) struct Calls {
    pub(super) open: Marker,
    pub(super) envelope: Option<Envelope>,
    pub(super) middle: Marker,
    /// `None` for JSON.
    pub(super) pairs: Option<Pairs>,
    /// `None` if a message has one call at most.
    pub(super) between: Option<Marker>,
    pub(super) close: Marker,
}

/// A reply that is a row of messages, each with a header that says what it is, as in OpenAI's Harmony.
#[derive(Clone, Copy, Debug)]
pub(super) struct Headers {
    /// Ends a header.
    pub(super) body: Unit,
    /// Ends a message that another follows.
    pub(super) end: Unit,
}

/// How a template wants to be told of earlier calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct History {
    pub(crate) has_text_arguments: bool,
    /// Whether a message with calls must have null as its content.
    pub(crate) has_null_content: bool,
    /// Whether it refuses a message with calls, content and reasoning.
    pub(super) parts_content: bool,
    /// Whether it refuses ids that are not nine letters or digits.
    pub(super) has_short_ids: bool,
}

/// The syntax of a model's replies, as its chat template shows it. The default is plain text.
#[derive(Clone, Debug, Default)]
pub struct Syntax {
    pub(super) reasoning: Option<Around>,
    pub(super) content: Around,
    pub(super) calls: Option<Calls>,
    pub(super) headers: Option<Headers>,
    pub(super) history: History,
    /// Whether the template tells the model of the variable `tools`.
    pub(super) lists_tools: bool,
}

impl Syntax {
    /// Whether the model's reasoning can be told from its answer.
    pub fn has_reasoning(&self) -> bool {
        self.reasoning.is_some()
    }

    /// Whether the model's tool calls can be read.
    pub fn has_calls(&self) -> bool {
        self.calls.is_some()
    }
}
