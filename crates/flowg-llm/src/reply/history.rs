//! Tells a template of tools and of earlier calls in the way that it wants.

use std::collections::HashMap;

use super::{Syntax, Tool};
use crate::{Json, LanguageModel, Message};

/// The length of the ids that the strictest templates take.
const SHORT_ID: usize = 9;

fn shortened(id: &str) -> String {
    let letters = Vec::from_iter(id.chars().filter(char::is_ascii_alphanumeric));
    format!("{:0>SHORT_ID$}", String::from_iter(&letters[letters.len().saturating_sub(SHORT_ID)..]))
}

/// Gives each call a message of its own, which its result follows.
fn serialized(messages: Vec<Message>) -> Vec<Message> {
    let (mut serial, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let later = message.calls.split_off(message.calls.len().min(1));
        let mut results =
            Vec::from_iter(std::iter::from_fn(|| messages.next_if(|next| !later.is_empty() && next.role == "tool")));
        let further = later.into_iter().map(|call| Message::new("assistant", "").with_calls(vec![call]));
        for message in std::iter::once(message).chain(further) {
            let id = message.calls.first().map(|call| &call.id);
            let result = results.iter().position(|result| result.call_id.is_none() || result.call_id.as_ref() == id);
            serial.extend([message].into_iter().chain(result.map(|place| results.remove(place))));
        }
        serial.extend(results);
    }
    serial
}

impl Syntax {
    /// A chat whose [calls](Message::with_calls) are as the template takes them.
    pub fn arranged(&self, mut messages: Vec<Message>) -> Vec<Message> {
        if self.calls.as_ref().is_some_and(|calls| calls.between.is_none()) {
            messages = serialized(messages);
        }
        let (mut arranged, mut names) = (Vec::new(), HashMap::new());
        for mut message in messages {
            // Some templates name the tool before its result, and most APIs give only the call's id.
            names.extend(message.calls.iter().map(|call| (call.id.clone(), call.name.clone())));
            if let Some(name) = message.call_id.as_ref().and_then(|id| names.get(id)) {
                message = message.with_field("name", name.as_str().into());
            }
            if self.history.has_short_ids {
                let ids = message.calls.iter_mut().map(|call| &mut call.id).chain(&mut message.call_id);
                ids.for_each(|id| *id = shortened(id));
            }
            let stands_apart = self.history.parts_content || self.history.has_null_content;
            if stands_apart && !message.calls.is_empty() && !message.content.is_empty() {
                arranged.push(Message::new("assistant", std::mem::take(&mut message.content)));
            }
            arranged.push(message.with_history(self.history));
        }
        arranged
    }

    /// The model with `tools` as its template's variable. If the template would not show them, they go in the system message.
    pub fn offer(&self, tools: &[Tool], model: LanguageModel, messages: &mut Vec<Message>) -> LanguageModel {
        if !self.lists_tools {
            let lines = Vec::from_iter(tools.iter().map(|tool| tool.definition().to_string()));
            let list = format!("You can call these tools:\n{}", lines.join("\n"));
            match messages.first_mut().filter(|first| first.role == "system") {
                Some(system) => system.content += &format!("\n\n{list}"),
                None => messages.insert(0, Message::new("system", list)),
            }
        }
        model.with_template_variable("tools", Json::from_iter(tools.iter().map(Tool::to_json)))
    }
}
