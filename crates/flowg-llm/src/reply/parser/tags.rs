//! The steps that read arguments which each have a tag, and write them as JSON.

use std::mem::take;

use serde_json::Value;

use super::{LONGEST_HEAD, Machine, State, Step};
use crate::reply::Piece;
use crate::reply::marker::{self, Match, Unit};
use crate::reply::notation::{self, Notation};
use crate::reply::schema::Argument;
use crate::reply::syntax::Pairs;

/// A value between tags.
pub(super) struct Bare {
    key: String,
    /// Whether the syntax or the grammar says that it is JSON.
    is_json: bool,
    /// Whether it is known to be a string, and so goes out as it comes.
    is_text: bool,
    /// What is left of the white space that belongs to the tag before it.
    lead: String,
    held: String,
}

impl Machine {
    pub(super) fn end_pairs(&mut self) {
        self.end_call(if self.pairs == 0 { "{}" } else { "}" }.into());
    }

    pub(super) fn pairs(&mut self, pairs: &Pairs, units: &[Unit]) -> Step {
        if units[0].is_space() {
            return Some(1);
        }
        match pairs.key.at_start(units) {
            Match::Whole(length) => {
                self.state = State::Key;
                Some(length)
            }
            Match::Partial => None,
            Match::None => {
                self.end_pairs();
                Some(0)
            }
        }
    }

    fn schema(&self) -> &Value {
        self.tool.map_or(&Value::Null, |tool| &self.reply.tools[tool].parameters)
    }

    pub(super) fn key(&mut self, pairs: &Pairs, units: &[Unit]) -> Step {
        for (around, is_said_text) in [(&pairs.text, true), (&pairs.other, false)] {
            let Some(length) = self.find(&around.open, units)? else { continue };
            let key = marker::text(&take(&mut self.doubtful)).trim().to_string();
            let argument = Argument::new(self.schema(), &key);
            let is_json = match pairs.text.open == pairs.other.open {
                true => self.reply.shapes_calls() && !argument.schema.is_null() && !argument.is_plain_text(),
                false => !is_said_text,
            };
            let is_text = !is_json && (pairs.text.open != pairs.other.open || argument.is_text());
            let (before, quote) = (if self.pairs == 0 { "{" } else { ", " }, if is_text { "\"" } else { "" });
            self.emit(Piece::Arguments(format!("{before}{}: {quote}", notation::quoted(&key))));
            self.pairs += 1;
            self.state =
                State::Value(Bare { key, is_json, is_text, lead: around.open.trailing_space(), held: String::new() });
            return Some(length);
        }
        self.doubtful.push(units[0]);
        if self.doubtful.len() > LONGEST_HEAD {
            self.end_pairs();
            self.give_up();
        }
        Some(1)
    }

    pub(super) fn value(&mut self, pairs: &Pairs, units: &[Unit]) -> Step {
        let closing = if units[0].is_space() { None } else { self.find(&pairs.text.close, units)? };
        let State::Value(mut value) = std::mem::replace(&mut self.state, State::Pairs) else { return None };
        if closing.is_some() {
            let text = value.held.strip_suffix(&pairs.text.close.leading_space()).unwrap_or(&value.held);
            let json = Notation::translate(text.trim());
            self.emit(Piece::Arguments(match value {
                Bare { is_text: true, .. } => notation::quoted(text)[1..].into(),
                Bare { is_json: true, .. } if serde_json::from_str::<Value>(&json).is_ok() => json,
                _ => Argument::new(self.schema(), &value.key).typed(text),
            }));
            return closing;
        }
        match units[0].char() {
            Some(c) if value.lead.starts_with(c) => _ = value.lead.remove(0),
            Some(c) => {
                value.lead.clear();
                value.held.push(c);
                if value.is_text && !c.is_whitespace() {
                    let mut text = String::new();
                    value.held.drain(..).for_each(|c| notation::escape(c, &mut text));
                    self.emit(Piece::Arguments(text));
                }
            }
            None => {}
        }
        self.state = State::Value(value);
        Some(1)
    }
}
