//! The grammar of a reply, in llguidance's dialect of Lark: reasoning is free, and calls and content keep their schemas.

use std::fmt::Write;

use serde_json::{Value, json};

use super::marker::{self, Marker, Unit};
use super::notation::quoted;
use super::schema::{ANNOTATIONS, Argument};
use super::syntax::{Around, Calls, Pairs};
use super::{Choice, Position, Reply, Tool};
use crate::{Error, Grammar, Result};

const ANY: &str = "/(?s:.*)/";
/// What may part two markers. It is bounded, so that a model cannot go on with it for ever.
const GAP: &str = r"/[ \n]{1,4}/?";

fn literal(units: &[Unit]) -> String {
    let run = |run: &[Unit]| match run[0] {
        Unit::Control(id) => format!("<[{id}]>"),
        Unit::Char(_) => quoted(&marker::text(run)),
    };
    Vec::from_iter(units.chunk_by(|a, b| a.char().and(b.char()).is_some()).map(run)).join(" ")
}

/// Each word is a lexeme. The lexer takes the longest that goes on and never goes back, so long ones would cut off others.
fn words(marker: &Marker) -> String {
    Vec::from_iter(marker.words().iter().map(|word| literal(word))).join(" ")
}

/// Makes the references of a schema hold once it lies under `$defs/root`. True if it has any.
fn rebase(schema: &mut Value) -> bool {
    let mut refers = false;
    if let Some(Value::String(place)) =
        schema.get_mut("$ref").filter(|place| place.as_str().is_some_and(|text| text.starts_with('#')))
    {
        place.replace_range(..1, "#/$defs/root");
        refers = true;
    }
    match schema {
        Value::Object(members) => members.values_mut().for_each(|member| refers |= rebase(member)),
        Value::Array(items) => items.iter_mut().for_each(|item| refers |= rebase(item)),
        _ => {}
    }
    refers
}

fn standalone(argument: Argument<'_>) -> Value {
    let mut schema = argument.schema.clone();
    if !rebase(&mut schema) {
        return schema;
    }
    let mut root = argument.root.clone();
    rebase(&mut root);
    json!({"allOf": [schema], "$defs": {"root": root}})
}

fn too_large() -> Error {
    Error::Input(format!("the grammar of the tools would have more than {} bytes", Grammar::MAX_BYTES))
}

#[derive(Default)]
struct Rules {
    text: String,
    count: usize,
}

impl Rules {
    /// Adds a rule, or a terminal if `stem` is in upper case, and gives its name.
    fn add(&mut self, stem: &str, options: &str, body: &str) -> String {
        self.count += 1;
        let body = if body.trim().is_empty() { "\"\"" } else { body };
        _ = writeln!(self.text, "{stem}_{}{options}: {body}", self.count);
        format!("{stem}_{}", self.count)
    }

    fn json(&mut self, schema: &Value) -> Result<String> {
        if self.text.len() > Grammar::MAX_BYTES {
            return Err(too_large());
        }
        Ok(self.add("json", "", &Grammar::json_rule(&schema.to_string())?))
    }

    /// Any text, and then `marker`.
    fn until(&mut self, marker: &Marker) -> String {
        let marker = marker.trim_start();
        let units = marker.units();
        if let Some(control) = units.iter().position(|unit| unit.char().is_none()) {
            let text = self.add("TEXT", "", &format!("{ANY} {}", literal(&units[..control])));
            return format!("{text} {}", words(&Marker::new(&units[control..])));
        }
        let is_tag = units.first() == Some(&Unit::Char('<'));
        let (trigger, rest) = marker.split_at(if is_tag { 1 } else { marker.trim_end().words().len() });
        format!("{} {}", self.add("text", "[lazy]", &format!("{ANY} {}", literal(&trigger.units()))), words(&rest))
    }

    fn value(&mut self, pairs: &Pairs, argument: Argument<'_>) -> Result<String> {
        let is_bare = argument.is_plain_text() && (pairs.is_tagged() || pairs.quote().is_some());
        let Around { open, close } = if is_bare { &pairs.text } else { &pairs.other };
        let value = match argument.schema["enum"].as_array() {
            _ if !is_bare => self.json(&standalone(argument))?,
            Some(texts) => format!("({})", Vec::from_iter(texts.iter().map(Value::to_string)).join(" | ")),
            None => return Ok(format!("{} {}", words(open), self.until(close))),
        };
        Ok(format!("{} {value} {}", words(open), words(close)))
    }

    /// The arguments come in the order of the schema.
    fn pairs(&mut self, pairs: &Pairs, tool: &Tool) -> Result<String> {
        const KEYWORDS: [&str; 4] = ["type", "properties", "required", "additionalProperties"];
        let root = &tool.parameters;
        let mut keywords = root.as_object().into_iter().flat_map(|root| root.keys());
        if let Some(keyword) =
            keywords.find(|keyword| !KEYWORDS.iter().chain(ANNOTATIONS).any(|known| known == keyword))
        {
            let cause = "cannot be enforced at the top of its schema, since the model writes arguments one by one";
            return Err(Error::Input(format!("tool {}: {keyword:.40} {cause}", tool.name)));
        }
        // The arguments from one on: if none has come before them, and if one has.
        let (mut first, mut later) = (String::new(), String::new());
        for key in root["properties"].as_object().into_iter().flat_map(|properties| properties.keys().rev()) {
            let pair =
                format!("{} {} {}", words(&pairs.key), quoted(key), self.value(pairs, Argument::new(root, key))?);
            let (pair, separator) = (self.add("pair", "", &pair), words(&pairs.separator));
            let is_required = root["required"].as_array().is_some_and(|keys| keys.iter().any(|one| one == key));
            let (with, mark) = (format!("{pair} {later}"), if is_required { "" } else { "?" });
            first = match (is_required, first.is_empty()) {
                (false, false) => self.add("first", "", &format!("{with} | {first}")),
                _ => self.add("first", "", &format!("({with}){mark}")),
            };
            later = self.add("later", "", &format!("({separator} {pair}){mark} {later}"));
        }
        Ok(format!("{} {first} {}", words(&pairs.brackets.open), words(&pairs.brackets.close)))
    }

    /// One call of any of `tools`, from its name on.
    fn call(&mut self, calls: &Calls, middle: &Marker, tools: &[&Tool]) -> Result<String> {
        let mut choices = Vec::new();
        for tool in tools {
            let arguments = match &calls.pairs {
                Some(pairs) => self.pairs(pairs, tool)?,
                None => self.json(&tool.object_schema())?,
            };
            choices.push(format!("{} {} {arguments}", quoted(&tool.name), words(middle)));
        }
        let Around { open, close } =
            calls.envelope.as_ref().map(|envelope| envelope.around.clone()).unwrap_or_default();
        Ok(self.add("call", "", &format!("{} ({}) {}", words(&open), choices.join(" | "), words(&close))))
    }

    /// All calls, behind the marker that opens them.
    fn calls(&mut self, reply: &Reply, calls: &Calls, middle: &Marker) -> Result<String> {
        let is_allowed = |tool: &&Tool| !matches!(&reply.choice, Choice::Named(name) if *name != tool.name);
        let call = self.call(calls, middle, &Vec::from_iter(reply.tools.iter().filter(is_allowed)))?;
        let between = calls.between.as_ref().filter(|_| reply.is_parallel && !matches!(reply.choice, Choice::Named(_)));
        let further = between.map(|between| format!("({} {call})*", words(between))).unwrap_or_default();
        Ok(self.add("calls", "", &format!("{call} {further} {}", words(&calls.close.trim_end()))))
    }

    /// The ways in which a reply may have calls.
    fn with_calls(&mut self, reply: &Reply, calls: &Calls) -> Result<Vec<String>> {
        let all = self.calls(reply, calls, &calls.middle)?;
        if reply.syntax.headers.is_some() {
            let open = words(&calls.open);
            // Models name the channel before the recipient, though their templates do it the other way round.
            let (channel, rest) = calls.middle.split_at(2.min(calls.middle.words().len().saturating_sub(1)));
            return Ok(vec![
                format!("{open} {all}"),
                format!("{} {open} {}", words(&channel), self.calls(reply, calls, &rest)?),
            ]);
        }
        let may_follow_text = reply.choice == Choice::Auto && !reply.shapes_content() && !calls.open.is_blank();
        let open = if may_follow_text {
            self.until(&calls.open)
        } else {
            format!("{GAP} {}", words(&calls.open.trim_start()))
        };
        Ok(vec![format!("{open} {all}")])
    }

    fn content(&mut self, reply: &Reply) -> Result<String> {
        let syntax = &reply.syntax;
        let has_bare_calls = syntax.calls.as_ref().is_some_and(|calls| calls.open.is_blank());
        let body = match &reply.content {
            None if has_bare_calls => r"/\s*[^{\s](?s:.*)/".into(),
            None => ANY.into(),
            Some(grammar) => self.add("content", "", &format!("%lark {{\n{}\n}}", grammar.to_lark()?)),
        };
        let open = if reply.position == Position::InsideContent {
            String::new()
        } else {
            words(&syntax.content.open.trim_end())
        };
        Ok(format!("{open} {body} {}", words(&syntax.content.close.trim_end())))
    }

    fn reasoning(&mut self, reply: &Reply) -> String {
        let Some(Around { open, close }) = &reply.syntax.reasoning else { return String::new() };
        let gap = if reply.syntax.headers.is_some() { "" } else { GAP };
        match reply.position {
            Position::Start => format!("({} {} {gap})?", words(&open.trim_end()), self.until(&close.trim_end())),
            Position::Reasoning | Position::InsideReasoning => format!("{} {gap}", self.until(&close.trim_end())),
            Position::Content | Position::InsideContent => String::new(),
        }
    }
}

impl Reply {
    /// What holds a model to this reply, or `None` if it is free to write anything.
    pub fn grammar(&self) -> Result<Option<Grammar>> {
        let is_plain = self.tools.is_empty() && self.syntax.reasoning.is_none() && self.syntax.content.open.is_blank();
        if is_plain || !self.shapes_calls() && !self.shapes_content() {
            return Ok(self.content.clone());
        }
        if self.tools.iter().map(|tool| tool.parameters.to_string().len()).sum::<usize>() > Grammar::MAX_BYTES {
            return Err(too_large());
        }
        let (mut rules, mut choices) = (Rules::default(), Vec::new());
        if self.tools.is_empty() || self.choice == Choice::Auto {
            choices.push(rules.content(self)?);
        }
        if !self.tools.is_empty() {
            let unknown = || Error::Input("the model's chat template shows no syntax of tool calls".into());
            choices.extend(rules.with_calls(self, self.syntax.calls.as_ref().ok_or_else(unknown)?)?);
        }
        let reasoning = rules.reasoning(self);
        Ok(Some(Grammar::Lark(format!("start: {reasoning} ({})\n{}", choices.join(" | "), rules.text))))
    }
}
