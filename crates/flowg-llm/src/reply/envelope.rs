//! Reads a call that is one JSON object, whatever the order of its members.

use super::marker::Unit;
use super::notation::Notation;
use super::syntax::Envelope;

/// Models mix up the first two as the key of their arguments, and add the last.
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];
const TYPE_KEY: &str = "type";

#[derive(Default)]
pub(super) struct Reader {
    notation: Notation,
    /// The key of the member whose value is being read.
    key: Option<String>,
    /// That value, or else the next key, as far as it has come.
    member: String,
    /// Whether the value is the object of the arguments, which goes to `arguments` as it comes.
    is_streaming: bool,
    has_arguments: bool,
    pub(super) name: Option<String>,
    /// What the caller has not taken yet.
    pub(super) arguments: String,
    /// Whether it has a key that no call has.
    pub(super) is_foreign: bool,
}

impl Reader {
    fn is_at_arguments(&self, syntax: &Envelope) -> bool {
        let is_key = |key: &str| key == syntax.arguments_key || ARGUMENT_KEYS.contains(&key);
        !self.has_arguments && self.key.as_deref().is_some_and(is_key)
    }

    fn end_member(&mut self, syntax: &Envelope) {
        let text = serde_json::from_str::<String>(&std::mem::take(&mut self.member)).ok();
        if self.key.as_ref() == Some(&syntax.name_key) && self.name.is_none() {
            self.name = text;
        } else if let Some(text) = text.filter(|text| self.is_at_arguments(syntax) && !text.is_empty()) {
            (self.arguments, self.has_arguments) = (text, true);
        }
        self.key = None;
    }

    pub(super) fn has_begun(&self) -> bool {
        self.notation.depth() != Some(0)
    }

    pub(super) fn is_left_by(&self, unit: Unit) -> bool {
        self.notation.is_left_by(unit)
    }

    /// Takes the next unit, from the opening brace on. True once the object has ended.
    pub(super) fn push(&mut self, unit: Unit, syntax: &Envelope) -> bool {
        let depth = self.notation.depth();
        if depth == Some(1) && unit == Unit::Char('{') && self.is_at_arguments(syntax) {
            (self.is_streaming, self.has_arguments) = (true, true);
        }
        if self.is_streaming {
            self.notation.push(unit, &mut self.arguments);
            self.is_streaming = self.notation.depth() != Some(1);
            return false;
        }
        self.notation.push(unit, &mut self.member);
        match (depth, unit) {
            (Some(0), _) => self.member.clear(),
            (Some(1), Unit::Char(':')) => {
                self.member.pop();
                self.key = serde_json::from_str(&std::mem::take(&mut self.member)).ok();
                let is_known = |key: &String| *key == syntax.name_key || key == TYPE_KEY;
                self.is_foreign |= !self.key.as_ref().is_some_and(is_known) && !self.is_at_arguments(syntax);
            }
            (Some(1), Unit::Char(',' | '}')) => {
                self.member.pop();
                self.end_member(syntax);
            }
            _ => {}
        }
        self.notation.depth() == Some(0)
    }

    /// What is left of the arguments at the object's end.
    pub(super) fn rest(self) -> String {
        if self.has_arguments { self.arguments } else { "{}".into() }
    }
}
