//! The steps that read a call: its markers, its name, and arguments in brackets.

use std::mem::take;

use super::{LONGEST_HEAD, Machine, State, Step};
use crate::reply::marker::{self, Match, Unit};
use crate::reply::notation::Notation;
use crate::reply::syntax::{Calls, Envelope, Pairs};
use crate::reply::{Piece, Tool};

/// How many of the first units could be part of a tool's name.
pub(super) fn name_length(units: &[Unit]) -> usize {
    units.iter().take(LONGEST_HEAD).take_while(|unit| unit.char().is_some_and(Tool::is_name_char)).count()
}

impl Machine {
    /// Reads a marker that opens a call, or that follows one.
    pub(super) fn call_marker(&mut self, calls: &Calls, units: &[Unit]) -> Option<Option<usize>> {
        let mut found = None;
        if self.follows_call {
            if let Some(between) = &calls.between {
                found = self.find(between, units)?;
            }
            if found.is_none()
                && let Some(length) = self.closing(calls, units)?
            {
                return Some(Some(length));
            }
        }
        // Where a grammar shapes the content, a marker inside it is part of that.
        if found.is_none() && !(self.has_content && self.reply.shapes_content()) {
            found = self.find(&calls.open, units)?;
        }
        let may_be_bare = self.follows_call || calls.open.is_blank() && !self.has_content;
        if found.is_none() && may_be_bare && calls.envelope.is_some() && units[0] == Unit::Char('{') {
            found = Some(0);
        }
        if let Some(length) = found {
            self.doubtful = units[..length].to_vec();
            let reader = Box::default();
            self.state =
                if calls.envelope.is_some() { State::Envelope { reader, is_announced: false } } else { State::Name };
        }
        Some(found)
    }

    /// Reads what ends the calls, or as much of that as there is when the reply ends.
    fn closing(&mut self, calls: &Calls, units: &[Unit]) -> Option<Option<usize>> {
        let mut markers = calls.between.iter().chain([&calls.close]);
        if self.is_last && markers.any(|marker| matches!(marker.at_start(units), Match::Partial)) {
            return Some(Some(units.len()));
        }
        if let Some(length) = self.find(&calls.close, units)? {
            self.follows_call = false;
            return Some(Some(length));
        }
        // Without markers, models part their calls with a semicolon.
        let is_stray = matches!(units[0], Unit::Char(';' | '}')) && calls.envelope.is_some();
        Some(is_stray.then_some(1))
    }

    pub(super) fn announce(&mut self, name: String) {
        self.tool = self.reply.tools.iter().position(|tool| tool.name == name);
        (self.has_calls, self.has_marker, self.pairs) = (true, true, 0);
        self.doubtful.clear();
        self.emit(Piece::Call(name));
    }

    pub(super) fn end_call(&mut self, rest: String) {
        self.emit(Piece::Arguments(rest));
        (self.state, self.follows_call) = (State::Content, true);
    }

    pub(super) fn envelope(&mut self, calls: &Calls, syntax: &Envelope, unit: Unit) -> Step {
        let State::Envelope { mut reader, mut is_announced } = std::mem::replace(&mut self.state, State::Content)
        else {
            return None;
        };
        if !reader.has_begun() && unit.is_space() {
            self.doubtful.push(unit);
            self.state = State::Envelope { reader, is_announced };
            return Some(1);
        }
        let is_left = reader.is_left_by(unit) || !reader.has_begun() && unit != Unit::Char('{');
        let mut has_ended = is_left || reader.push(unit, syntax);
        if !is_announced {
            self.doubtful.extend((!is_left).then_some(unit));
            // Without a marker, only the name of a tool tells a call from an answer in JSON.
            let is_tool = |name: &String| self.reply.tools.iter().any(|tool| tool.name == *name);
            match reader.name.clone() {
                Some(name) if is_tool(&name) || !calls.open.is_blank() && Tool::is_name(&name) => {
                    self.announce(name);
                    is_announced = true;
                }
                name => has_ended |= name.is_some() || reader.is_foreign && calls.open.is_blank(),
            }
        }
        match (is_announced, has_ended) {
            (true, true) => self.end_call(reader.rest()),
            (false, true) => self.give_up(),
            (_, false) => {
                if is_announced {
                    self.emit(Piece::Arguments(take(&mut reader.arguments)));
                }
                self.state = State::Envelope { reader, is_announced };
            }
        }
        Some(usize::from(!is_left))
    }

    pub(super) fn name(&mut self, units: &[Unit]) -> Step {
        if units[0].is_space() {
            self.doubtful.push(units[0]);
            return Some(1);
        }
        let length = name_length(units);
        let name = marker::text(&units[..length]);
        if !Tool::is_name(&name) {
            self.give_up();
            return Some(0);
        } else if length == units.len() {
            // The name may go on, or else the reply has ended in it.
            self.doubtful.extend(units.iter().filter(|_| self.is_last));
            return self.is_last.then_some(length);
        }
        self.announce(name);
        self.state = State::Middle(0);
        Some(length)
    }

    pub(super) fn middle(&mut self, calls: &Calls, passed: usize, units: &[Unit]) -> Step {
        if calls.pairs.as_ref().is_some_and(Pairs::is_tagged) {
            let length = match calls.middle.at_start(units) {
                Match::Whole(length) => length,
                Match::Partial => return None,
                Match::None => 0,
            };
            self.state = State::Pairs;
            return Some(length);
        }
        // What stands here varies: an id, a number, or the word json.
        let mut has_ended = passed > LONGEST_HEAD;
        for marker in calls.between.iter().chain([&calls.close]) {
            has_ended |= self.find(marker, units)?.is_some();
        }
        if matches!(units[0], Unit::Char('{' | '(')) {
            self.state = State::Bracketed(Notation::new(calls.pairs.as_ref().and_then(Pairs::quote)));
        } else if has_ended {
            self.end_call("{}".into());
        } else {
            self.state = State::Middle(passed + 1);
            return Some(1);
        }
        Some(0)
    }

    pub(super) fn bracketed(&mut self, unit: Unit) -> Step {
        let (State::Bracketed(notation), mut text) = (&mut self.state, String::new()) else { return None };
        if notation.is_left_by(unit) {
            self.end_call(text);
            return Some(0);
        }
        notation.push(unit, &mut text);
        if notation.depth() == Some(0) {
            self.end_call(text)
        } else {
            self.emit(Piece::Arguments(text))
        }
        Some(1)
    }
}
