//! Turns tokens into the pieces of a reply as they are generated. Where the tokens are cut makes no difference.

mod calls;
mod tags;

use std::mem::take;

use super::marker::{self, Marker, Match, Unit};
use super::notation::Notation;
use super::syntax::{Headers, Syntax};
use super::{Piece, Position, Reply, envelope};
use crate::{Decoder, Tokenizer};
use calls::name_length;
use tags::Bare;

/// The most units of a header, of a key, or between a tool's name and its arguments. What is longer is none.
const LONGEST_HEAD: usize = 256;

enum State {
    Header,
    Reasoning,
    Content,
    /// In a call that is one JSON object, which has been announced once its name is known.
    Envelope {
        reader: Box<envelope::Reader>,
        is_announced: bool,
    },
    Name,
    /// Behind the name, with the number of units that have been passed over.
    Middle(usize),
    Bracketed(Notation),
    /// Where the tag of the next argument may come.
    Pairs,
    Key,
    Value(Bare),
}

/// How many units a step has taken, or `None` if it must see more.
type Step = Option<usize>;

/// Reads one reply. See the [module's example](super).
pub struct Parser<'t> {
    tokenizer: &'t Tokenizer,
    decoder: Decoder<'t>,
    pending: Vec<Unit>,
    machine: Machine,
}

struct Machine {
    reply: Reply,
    state: State,
    pieces: Vec<Piece>,
    /// Whether no more units will come.
    is_last: bool,
    /// White space that counts only if text follows.
    gap: String,
    /// The text of what looks like a call or a header so far, which is content if it proves to be none.
    doubtful: Vec<Unit>,
    /// Whether a marker has been read, so that the white space before the content belongs to it.
    has_marker: bool,
    has_reasoning: bool,
    has_content: bool,
    has_calls: bool,
    /// Whether the markers that follow a call are still to come.
    follows_call: bool,
    /// Of the call that is being read.
    tool: Option<usize>,
    pairs: usize,
}

impl<'t> Parser<'t> {
    pub(super) fn new(reply: Reply, tokenizer: &'t Tokenizer) -> Self {
        let state = match reply.position {
            Position::Start if reply.syntax.headers.is_some() => State::Header,
            Position::Reasoning | Position::InsideReasoning => State::Reasoning,
            Position::Start | Position::Content | Position::InsideContent => State::Content,
        };
        let machine = Machine {
            state,
            pieces: Vec::new(),
            is_last: false,
            gap: String::new(),
            doubtful: Vec::new(),
            has_marker: reply.position == Position::Content,
            has_reasoning: reply.position == Position::InsideReasoning,
            has_content: reply.position == Position::InsideContent,
            has_calls: false,
            follows_call: false,
            tool: None,
            pairs: 0,
            reply,
        };
        Self { tokenizer, decoder: tokenizer.decoder(), pending: Vec::new(), machine }
    }

    /// The pieces that this token completes, possibly none. Leave out the token that ends the reply.
    pub fn push(&mut self, token: u32) -> Vec<Piece> {
        self.pending.extend(self.decoder.push(token).chars().map(Unit::Char));
        self.pending.extend(self.tokenizer.is_control(token).then_some(Unit::Control(token)));
        self.machine.advance(&mut self.pending);
        take(&mut self.machine.pieces)
    }

    /// Whether the last token was part of the reasoning.
    pub fn is_reasoning(&self) -> bool {
        matches!(self.machine.state, State::Reasoning)
    }

    /// What was held back. If the reply `is_cut` by a limit, the arguments of a call are left unfinished, and a
    /// call without a whole name is left out.
    pub fn finish(mut self, is_cut: bool) -> Vec<Piece> {
        self.pending.extend(self.decoder.finish().chars().map(Unit::Char));
        self.machine.is_last = true;
        self.machine.advance(&mut self.pending);
        self.machine.finish(is_cut)
    }

    pub(super) fn read_all(mut self, units: Vec<Unit>) -> Vec<Piece> {
        self.pending = units;
        self.finish(false)
    }
}

impl Machine {
    fn advance(&mut self, pending: &mut Vec<Unit>) {
        let (syntax, mut done) = (self.reply.syntax.clone(), 0);
        while done < pending.len()
            && let Some(taken) = self.step(&syntax, &pending[done..])
        {
            done += taken;
        }
        pending.drain(..done);
    }

    fn step(&mut self, syntax: &Syntax, units: &[Unit]) -> Step {
        let calls = syntax.calls.as_ref();
        let pairs = calls.and_then(|calls| calls.pairs.as_ref());
        match self.state {
            State::Header => self.header(syntax, syntax.headers?, units[0]),
            State::Reasoning => self.reasoning(syntax, units),
            State::Content => self.content(syntax, units),
            State::Envelope { .. } => self.envelope(calls?, calls?.envelope.as_ref()?, units[0]),
            State::Name => self.name(units),
            State::Middle(passed) => self.middle(calls?, passed, units),
            State::Bracketed(_) => self.bracketed(units[0]),
            State::Pairs => self.pairs(pairs?, units),
            State::Key => self.key(pairs?, units),
            State::Value(_) => self.value(pairs?, units),
        }
    }

    fn emit(&mut self, piece: Piece) {
        match (self.pieces.last_mut(), piece) {
            (_, Piece::Content(text) | Piece::Reasoning(text) | Piece::Arguments(text)) if text.is_empty() => {}
            (Some(Piece::Content(text)), Piece::Content(more))
            | (Some(Piece::Reasoning(text)), Piece::Reasoning(more))
            | (Some(Piece::Arguments(text)), Piece::Arguments(more)) => *text += &more,
            (_, piece) => self.pieces.push(piece),
        }
    }

    /// The length of `marker` if `units` start with it. The outer `None` is for a text that has not shown that yet.
    fn find(&self, marker: &Marker, units: &[Unit]) -> Option<Option<usize>> {
        match marker.at_start(units) {
            Match::Whole(length) => Some(Some(length)),
            Match::Partial if !self.is_last => None,
            Match::Partial | Match::None => Some(None),
        }
    }

    fn say(&mut self, unit: Unit) {
        let Some(c) = unit.char() else { return };
        let syntax = &self.reply.syntax;
        let has_openings = syntax.reasoning.is_some() || !syntax.content.open.is_blank();
        let may_touch_marker = !self.reply.tools.is_empty() || !self.has_content && has_openings;
        if c.is_whitespace() && may_touch_marker {
            return self.gap.push(c);
        }
        let mut text = take(&mut self.gap);
        if self.has_marker && !self.has_content {
            text.clear();
        }
        text.push(c);
        self.has_content = true;
        self.emit(Piece::Content(text));
    }

    /// What looked like a call or a header is content.
    fn give_up(&mut self) {
        take(&mut self.doubtful).into_iter().for_each(|unit| self.say(unit));
        (self.state, self.follows_call) = (State::Content, false);
    }

    fn header(&mut self, syntax: &Syntax, headers: Headers, unit: Unit) -> Step {
        if unit != headers.body {
            self.doubtful.push(unit);
            if self.doubtful.len() > LONGEST_HEAD {
                self.give_up();
            }
            return Some(1);
        }
        let mut header = take(&mut self.doubtful);
        header.push(unit);
        self.state = State::Content;
        let recipient = syntax.calls.as_ref().filter(|_| !self.reply.tools.is_empty());
        if let Some(start) = recipient.and_then(|calls| calls.open.last_end(&header)) {
            self.announce(marker::text(&header[start..][..name_length(&header[start..])]));
            self.state = State::Middle(0);
        } else if syntax.reasoning.as_ref()?.open.last_end(&header).is_some() {
            self.state = State::Reasoning;
        }
        Some(1)
    }

    fn reasoning(&mut self, syntax: &Syntax, units: &[Unit]) -> Step {
        let around = syntax.reasoning.as_ref()?;
        if syntax.headers.is_some_and(|headers| headers.end == units[0]) {
            (self.state, self.gap) = (State::Header, String::new());
            return Some(1);
        }
        if units[0].is_space() {
            self.gap.extend(units[0].char().filter(|_| self.has_reasoning));
            return Some(1);
        }
        if let Some(length) = self.find(&around.close, units)? {
            (self.state, self.gap, self.has_marker) = (State::Content, String::new(), true);
            return Some(length);
        }
        if !self.has_reasoning
            && let Some(length) = self.find(&around.open, units)?
        {
            return Some(length);
        }
        if let Some(c) = units[0].char() {
            let text = format!("{}{c}", take(&mut self.gap));
            self.has_reasoning = true;
            self.emit(Piece::Reasoning(text));
        }
        Some(1)
    }

    fn content(&mut self, syntax: &Syntax, units: &[Unit]) -> Step {
        if syntax.headers.is_some_and(|headers| headers.end == units[0]) {
            (self.state, self.follows_call) = (State::Header, false);
            return Some(1);
        }
        if units[0].is_space() {
            if !self.follows_call {
                self.say(units[0]);
            }
            return Some(1);
        }
        if syntax.headers.is_none() {
            if let Some(length) = self.opening(syntax, units)? {
                return Some(length);
            }
            let calls = syntax.calls.as_ref().filter(|_| !self.reply.tools.is_empty());
            if let Some(calls) = calls
                && let Some(length) = self.call_marker(calls, units)?
            {
                return Some(length);
            }
            if let Some(length) = self.find(&syntax.content.close, units)? {
                return Some(length);
            }
        }
        self.say(units[0]);
        self.follows_call &= units[0].char().is_none();
        Some(1)
    }

    /// Reads a marker that can only come before the content.
    fn opening(&mut self, syntax: &Syntax, units: &[Unit]) -> Option<Option<usize>> {
        if self.has_content || self.has_calls {
            return Some(None);
        }
        let mut found = None;
        if let Some(around) = &syntax.reasoning {
            found = self.find(&around.open, units)?;
            if found.is_some() {
                (self.state, self.gap) = (State::Reasoning, String::new());
            } else {
                found = self.find(&around.close, units)?;
            }
        }
        if found.is_none() {
            found = self.find(&syntax.content.open, units)?;
        }
        self.has_marker |= found.is_some();
        Some(found)
    }

    fn finish(mut self, is_cut: bool) -> Vec<Piece> {
        let has_opening = self.reply.syntax.calls.as_ref().is_some_and(|calls| !calls.open.is_blank());
        match std::mem::replace(&mut self.state, State::Content) {
            State::Header | State::Name | State::Envelope { .. } if is_cut && has_opening => self.gap.clear(),
            State::Header if is_cut => {}
            State::Header | State::Name | State::Envelope { is_announced: false, .. } => self.give_up(),
            State::Envelope { reader, .. } if !is_cut => self.end_call(reader.rest()),
            State::Middle(_) | State::Pairs if !is_cut => self.end_pairs(),
            State::Reasoning => self.gap.clear(),
            _ => {}
        }
        if !self.has_calls && (self.has_content || !self.has_marker) {
            let gap = take(&mut self.gap);
            self.emit(Piece::Content(gap));
        }
        self.pieces
    }
}
