//! Finds a syntax by rendering chats of known words with the template, and reading what stands between them.

use std::sync::Arc;

use serde_json::{Value, json};

use super::marker::{self, Marker, Unit};
use super::syntax::{Around, Calls, Envelope, Headers, History, Pairs, Syntax};
use super::{Call, Piece, Reply, Tool};
use crate::chat::{Chat, Variables};
use crate::{Ending, Json, Message, Tokenizer};

const QUESTION: &str = "QzQuestion";
const CONTENT: &str = "QzContent";
const THOUGHT: &str = "QzThought";
const DESCRIPTION: &str = "QzDescription";
const NAMES: [&str; 2] = ["qz_first", "qz_second"];
const IDS: [&str; 2] = ["a1b2c3d4e", "f5g6h7i8j"];
/// Keys and values by turns: two strings and two numbers. The keys are in order, since some templates sort them.
const ARGUMENTS: [&str; 8] = ["qz_a", "QzOne", "qz_b", "QzTwo", "qz_c", "7319", "qz_d", "8421"];

fn tools() -> Vec<Tool> {
    let property = |kind| json!({"type": kind, "description": "A value."});
    let properties = json!({
        "qz_a": property("string"), "qz_b": property("string"), "qz_c": property("integer"), "qz_d": property("integer"),
    });
    let schema = json!({"type": "object", "properties": properties, "required": []});
    NAMES.map(|name| Tool::new(name, schema.clone()).with_description(DESCRIPTION)).into()
}

fn calls(count: usize) -> Vec<Call> {
    let [a, one, b, two, c, three, d, four] = ARGUMENTS;
    let arguments = format!(r#"{{"{a}": "{one}", "{b}": "{two}", "{c}": {three}, "{d}": {four}}}"#);
    IDS.into_iter().zip(NAMES).take(count).map(|(id, name)| Call::new(id, name, &arguments)).collect()
}

fn thinking(message: Message) -> Message {
    message.with_field("reasoning_content", THOUGHT.into())
}

/// What stands before the first `word`, and behind it.
fn split<'u>(units: &'u [Unit], word: &str) -> Option<(&'u [Unit], &'u [Unit])> {
    let word = Vec::from_iter(word.chars().map(Unit::Char));
    let start = units.windows(word.len()).position(|window| window == word)?;
    Some((&units[..start], &units[start + word.len()..]))
}

/// What stands before each of `words`, which come in this order, and behind the last.
fn gaps(mut units: &[Unit], words: &[&str]) -> Option<Vec<Marker>> {
    let mut gaps = Vec::new();
    for word in words {
        let (before, behind) = split(units, word)?;
        gaps.push(Marker::new(before));
        units = behind;
    }
    gaps.push(Marker::new(units));
    Some(gaps)
}

/// The last text in quotation marks that a colon follows.
fn last_key(marker: &Marker) -> Option<String> {
    let text = marker::text(&marker.units());
    let (before, _) = text.rsplit_once(':')?;
    Some(before.trim_end().strip_suffix('"')?.rsplit_once('"')?.1.into())
}

/// The syntax of arguments from the gaps around [`ARGUMENTS`], what is left of the first gap, and how many words of the
/// last gap belong to it.
fn arguments(gaps: &[Marker]) -> Option<(Option<Pairs>, Marker, usize)> {
    let [head, text_open, after_text, _, _, other_open, after_other, _, tail] = gaps else { return None };
    if other_open.spells("\":") {
        return Some((None, head.split_at(head.places('{').next_back()?).0, tail.places('}').next()? + 1));
    }
    let other_close = after_other.split_at(after_other.common_prefix(tail)).0.trim_end();
    let closing = other_close.words().len();
    let next = after_other.split_at(closing).1;
    let (middle, key) = head.split_common_suffix(&next);
    let mut pairs = Pairs {
        brackets: Around::default(),
        separator: next.split_common_suffix(&key).0,
        text: Around { open: text_open.clone(), close: after_text.split_common_suffix(&next).0 },
        other: Around { open: other_open.clone(), close: other_close },
        key,
    };
    if closing > 0 {
        return Some((Some(pairs), middle, closing));
    }
    let (middle, open) = middle.split_at(middle.words().len().checked_sub(1)?);
    pairs.brackets = Around { open, close: tail.split_at(1).0 };
    Some((Some(pairs), middle, 1))
}

/// Moves the JSON object that holds the tool's name, if there is one, out of the markers around it.
fn find_envelope(calls: &mut Calls) -> Option<()> {
    let (open, lead) = calls.open.split_at(calls.open.places('{').next_back()?);
    let (name_key, arguments_key) = (last_key(&lead)?, last_key(&calls.middle)?);
    let (trail, close) = calls.close.split_at(calls.close.places('}').next()? + 1);
    calls.between = calls.between.take().and_then(|between| {
        let rest = between.split_at(between.places('}').next()? + 1).1;
        Some(rest.split_at(rest.places('{').next_back()?).0)
    });
    (calls.open, calls.close) = (open, close);
    calls.envelope = Some(Envelope { around: Around { open: lead, close: trail }, name_key, arguments_key });
    Some(())
}

struct Prober<'a> {
    tokenizer: &'a Tokenizer,
    template: &'a str,
    variables: Variables,
}

impl Prober<'_> {
    fn text(&self, messages: &[Message], ending: Ending) -> Option<String> {
        let Self { tokenizer, template, variables } = self;
        let messages = &[&[Message::new("user", QUESTION)], messages].concat();
        Chat { tokenizer, template, messages, variables, ending }.text().ok()
    }

    /// What follows the question in a chat that goes on with `messages`.
    fn render(&self, messages: &[Message], ending: Ending) -> Option<Vec<Unit>> {
        Some(marker::units(self.tokenizer, self.text(messages, ending)?.rsplit_once(QUESTION)?.1))
    }

    fn reply(&self, message: Message) -> Option<Vec<Unit>> {
        self.render(&[message], Ending::AfterMessage)
    }

    fn calling(&self, content: &str, calls: Vec<Call>, history: History) -> Message {
        Message::new("assistant", content).with_calls(calls).with_history(history)
    }

    /// What a model would write of `tail`, if a token in it ends the turn.
    fn until_end(&self, tail: &Marker) -> Option<Marker> {
        let is_end = |word: &Vec<Unit>| matches!(word[0], Unit::Control(id) if self.tokenizer.is_end(id));
        Some(tail.split_at(tail.words().iter().position(is_end)?).0)
    }

    /// The first way of telling the template of a call that makes it write the arguments as they are.
    fn history(&self) -> Option<History> {
        let ways = [(false, false), (true, false), (false, true), (true, true)];
        let way = |(has_text_arguments, has_null_content)| History {
            has_text_arguments,
            has_null_content,
            ..History::default()
        };
        let history = ways.into_iter().map(way).find(|&history| {
            let text = self.reply(self.calling("", calls(1), history)).map(|units| marker::text(&units));
            // Python's own notation of the arguments is a sign that the template takes them for text.
            text.is_some_and(|text| {
                text.contains(ARGUMENTS[1]) && !text.contains("\\\"qz_a") && !text.contains("{'qz_a")
            })
        })?;
        let long_id = Call { id: "call_with_a_long_id".into(), ..calls(1).remove(0) };
        Some(History {
            parts_content: self.reply(thinking(self.calling(CONTENT, calls(1), history))).is_none(),
            has_short_ids: self.reply(self.calling("", vec![long_id], history)).is_none(),
            ..history
        })
    }

    /// The calls' `open` has all that follows the question, and their `close` all that ends the chat.
    fn calls(&self, history: History) -> Option<Calls> {
        let words = [&NAMES[..1], &ARGUMENTS].concat();
        let one = gaps(&self.reply(self.calling("", calls(1), history))?, &words)?;
        let (pairs, middle, closing) = arguments(&one[1..])?;
        let two = self.reply(self.calling("", calls(2), history));
        let two = two.and_then(|units| gaps(&units, &[&words[..], &NAMES[1..]].concat()));
        let between = two.map(|gaps| gaps[words.len()].split_at(closing).1);
        let close = one[words.len()].split_at(closing).1;
        Some(Calls { open: one[0].clone(), envelope: None, middle, pairs, between, close })
    }

    /// Reasoning as the template writes it before an answer, or else before a call. `heads` are the gaps before those.
    fn written_reasoning(&self, heads: [Option<&Marker>; 2], history: History) -> Option<Around> {
        let messages = [(Message::new("assistant", CONTENT), CONTENT), (self.calling("", calls(1), history), NAMES[0])];
        let (gaps, head) = messages.into_iter().zip(heads).find_map(|((message, word), head)| {
            Some((gaps(&self.reply(thinking(message))?, &[THOUGHT, word])?, head?))
        })?;
        // The marker starts where the text first differs from a chat without reasoning.
        let earlier = [Message::new("assistant", CONTENT), Message::new("user", "More.")];
        let earlier =
            self.render(&earlier, Ending::NewAnswer).and_then(|units| Some(Marker::new(split(&units, CONTENT)?.0)));
        let prompt = self.render(&[], Ending::NewAnswer).map(|units| Marker::new(&units));
        let start = earlier.iter().chain(&prompt).chain([head]).map(|other| other.common_prefix(&gaps[0])).min()?;
        let open = gaps[0].split_at(start.min(gaps[0].trim_end().words().len().checked_sub(1)?)).1;
        // What opens an answer or a call without reasoning too is no part of the marker that closes it.
        let bare = head.split_at(start).1.without_prefix(&open);
        let close = match gaps[1].split_common_suffix(&bare) {
            (close, _) if close.is_blank() => Marker::new(gaps[1].solid().next()?),
            (close, _) => close,
        };
        Some(Around { open, close })
    }

    /// Many templates never write reasoning, and only cut it out of earlier answers at a tag.
    fn named_reasoning(&self) -> Option<Around> {
        let tag = |(start, _): (usize, &str)| {
            let rest = self.template.get(start.checked_sub(1)?..)?;
            let end = rest.char_indices().take(32).find(|(_, c)| matches!(c, '>' | ']'))?.0;
            let is_tag = rest.starts_with(['<', '[']) && rest[2..end].to_lowercase().ends_with("think");
            is_tag.then(|| &rest[..=end])
        };
        let close = self.template.match_indices('/').find_map(tag)?;
        let marker = |text: &str| Marker::new(&marker::units(self.tokenizer, text));
        Some(Around { open: marker(&close.replacen('/', "", 1)), close: marker(close) })
    }

    fn syntax(&self) -> Option<Syntax> {
        let [head, tail] = gaps(&self.reply(Message::new("assistant", CONTENT))?, &[CONTENT])?.try_into().ok()?;
        let history = self.history().unwrap_or_default();
        let mut calls = self.calls(history);
        let reasoning = self.written_reasoning([Some(&head), calls.as_ref().map(|calls| &calls.open)], history);
        let reasoning = reasoning.or_else(|| self.named_reasoning());

        let prompt = Marker::new(&self.render(&[], Ending::NewAnswer)?);
        let own = |head: &Marker| {
            let own = head.split_at(head.common_prefix(&prompt)).1;
            let Some(Around { open, close }) = &reasoning else { return own };
            own.without_prefix(open).without_prefix(close)
        };
        let content = Around { open: own(&head), close: self.until_end(&tail).unwrap_or_default() };
        if let Some(calls) = &mut calls {
            calls.open = own(&calls.open);
            calls.close = self.until_end(&calls.close).unwrap_or_else(|| calls.close.split_common_suffix(&tail).0);
            find_envelope(calls);
        }
        let lists_tools = self.text(&[], Ending::NewAnswer)?.contains(DESCRIPTION);
        let headers = reasoning.as_ref().and_then(|reasoning| headers(reasoning, &content));
        Some(Syntax { reasoning, content, calls, headers, history, lists_tools })
    }

    /// What the parser makes of a message as the template has written it.
    fn read_back(&self, syntax: &Syntax, message: Message) -> Option<Vec<Piece>> {
        let written = Marker::new(&self.reply(message)?);
        let start = written.common_prefix(&Marker::new(&self.render(&[], Ending::NewAnswer)?));
        let written = written.split_at(start).1;
        let reply = Reply::new(Arc::new(syntax.clone())).with_tools(tools());
        Some(reply.parser(self.tokenizer).read_all(self.until_end(&written).unwrap_or(written).units()))
    }

    /// Whether that gives back calls. A marker with an id in it would fit no call but these.
    fn reads_calls(&self, syntax: &Syntax) -> Option<bool> {
        let found = syntax.calls.as_ref().filter(|found| split(&found.open.units(), IDS[0]).is_none())?;
        let mut wanted = calls(if found.between.is_some() { 2 } else { 1 });
        // Some templates escape these in ways that the parser does not know.
        wanted[0].arguments = wanted[0].arguments.replace(ARGUMENTS[3], "1 < 2 &\\n3");
        let mut read = Vec::<(String, String)>::new();
        for piece in self.read_back(syntax, self.calling("", wanted.clone(), syntax.history))? {
            match piece {
                Piece::Call(name) => read.push((name, String::new())),
                Piece::Arguments(text) => read.last_mut()?.1 += &text,
                Piece::Content(_) | Piece::Reasoning(_) => {}
            }
        }
        let parsed = |name: &str, text: &str| (name.to_string(), serde_json::from_str::<Value>(text).ok());
        let wanted = wanted.iter().map(|call| parsed(&call.name, &call.arguments));
        Some(read.iter().map(|(name, text)| parsed(name, text)).eq(wanted))
    }
}

/// Headers are what reasoning and answers have if one control token opens both.
fn headers(reasoning: &Around, content: &Around) -> Option<Headers> {
    let (body, end) = (reasoning.open.solid().next_back()?, reasoning.close.solid().next()?);
    let is_shared = content.open.solid().next_back() == Some(body) && content.open != reasoning.open;
    (is_shared && body[0].char().is_none() && end[0].char().is_none()).then(|| Headers { body: body[0], end: end[0] })
}

impl Syntax {
    /// Finds the syntax that a chat template shows. It has calls only if they can be read back as they were written.
    pub fn of_template(template: &str, tokenizer: &Tokenizer) -> Self {
        let tools = Json::from_iter(tools().iter().map(Tool::to_json));
        let variables = [("tools".into(), tools), ("enable_thinking".into(), true.into())].into();
        let prober = Prober { tokenizer, template, variables };
        let mut syntax = prober.syntax().unwrap_or_default();
        let answer = || prober.read_back(&syntax, Message::new("assistant", CONTENT));
        if syntax.headers.is_some() && answer() != Some(vec![Piece::Content(CONTENT.into())]) {
            return Self::default();
        }
        if prober.reads_calls(&syntax) != Some(true) {
            syntax.calls = None;
        }
        syntax
    }
}
