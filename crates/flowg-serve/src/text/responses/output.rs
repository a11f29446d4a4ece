//! A transcript as a response, and as the events that build one.

use std::sync::Arc;

use flowg_llm::Tokenizer;
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use super::store::{Item, Store, Stored};
use crate::refusal::Refusal;
use crate::text::answer::{Dialect, Events};
use crate::text::openai;
use crate::text::transcript::{Block, Change, Choice, Kind, Progress, Transcript};

/// What it takes to store a response.
pub(super) struct Keeper {
    pub(super) store: Arc<Store>,
    pub(super) party: blake3::Hash,
    pub(super) input: Vec<Item>,
}

pub(super) struct Responses {
    repeated: Value,
    /// It is there if log probabilities were asked for.
    tokenizer: Option<Arc<Tokenizer>>,
    keeper: Option<Keeper>,
    /// How many events have been sent.
    sent: usize,
}

/// How the API names what belongs to a kind of block.
struct Names {
    prefix: &'static str,
    /// Of the events that carry its text.
    stem: &'static str,
    /// The field that has all of it.
    text: &'static str,
}

fn names(block: &Block) -> Names {
    match block.kind {
        Kind::Content => Names { prefix: "msg", stem: "output_text", text: "text" },
        Kind::Reasoning => Names { prefix: "rs", stem: "reasoning_text", text: "text" },
        Kind::Call(_) => Names { prefix: "fc", stem: "function_call_arguments", text: "arguments" },
    }
}

fn item_id(block: &Block) -> String {
    format!("{}_{}", names(block).prefix, block.id)
}

/// An item that holds `text`. A call has no parts, and the others have `parts`.
fn item(block: &Block, status: &str, text: &str, parts: Option<Value>) -> Value {
    let (id, content) = (item_id(block), Vec::from_iter(parts));
    match &block.kind {
        Kind::Content => {
            json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": content})
        }
        Kind::Reasoning => json!({"type": "reasoning", "id": id, "status": status, "summary": [], "content": content}),
        Kind::Call(name) => {
            let call_id = format!("call_{}", block.id);
            json!({"type": "function_call", "id": id, "status": status, "call_id": call_id, "name": name, "arguments": text})
        }
    }
}

fn part(block: &Block, text: &str, logprobs: Vec<Value>) -> Option<Value> {
    match block.kind {
        Kind::Content => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs})),
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Call(_) => None,
    }
}

impl Responses {
    pub(super) fn new(repeated: Value, tokenizer: Option<Arc<Tokenizer>>, keeper: Option<Keeper>) -> Self {
        Self { repeated, tokenizer, keeper, sent: 0 }
    }

    fn logprobs(&self, tokens: &[(u32, flowg_llm::Logprobs)]) -> Vec<Value> {
        self.tokenizer.as_ref().map(|tokenizer| openai::scored(tokenizer, tokens)).unwrap_or_default()
    }

    fn finished_item(&self, choice: &Choice, place: usize) -> Value {
        let block = &choice.blocks[place];
        let status = if choice.is_cut() && place + 1 == choice.blocks.len() { "incomplete" } else { "completed" };
        item(block, status, &block.text, part(block, &block.text, self.logprobs(&choice.tokens[block.tokens.clone()])))
    }

    /// The response before any output.
    fn begun(&self, transcript: &Transcript) -> Value {
        let mut response = json!({
            "id": format!("resp_{}", transcript.id), "object": "response", "created_at": transcript.created,
            "model": transcript.model, "status": "in_progress", "error": null, "incomplete_details": null,
            "output": [], "usage": null,
        });
        for (name, value) in self.repeated.as_object().into_iter().flatten() {
            response[name] = value.clone();
        }
        response
    }

    fn send(&mut self, events: &mut Events, kind: &str, mut event: Value) {
        (event["type"], event["sequence_number"]) = (format!("response.{kind}").into(), self.sent.into());
        self.sent += 1;
        events.typed(&event);
    }

    /// An event about what is inside an item.
    fn send_inner(&mut self, events: &mut Events, kind: &str, (place, block): (usize, &Block), fields: Value) {
        let mut event = fields;
        (event["item_id"], event["output_index"]) = (item_id(block).into(), place.into());
        match &block.kind {
            Kind::Call(name) => event["name"] = name.as_str().into(),
            _ => event["content_index"] = 0.into(),
        }
        self.send(events, kind, event);
    }

    fn open(&mut self, events: &mut Events, (place, block): (usize, &Block)) {
        self.send(
            events,
            "output_item.added",
            json!({"output_index": place, "item": item(block, "in_progress", "", None)}),
        );
        if let Some(part) = part(block, "", Vec::new()) {
            self.send_inner(events, "content_part.added", (place, block), json!({"part": part}));
        }
    }

    fn close_item(&mut self, events: &mut Events, choice: &Choice, place: usize) {
        let (block, item) = (&choice.blocks[place], self.finished_item(choice, place));
        let (Names { stem, text, .. }, part) = (names(block), &item["content"][0]);
        let mut done = json!({text: block.text});
        if block.kind == Kind::Content {
            done["logprobs"] = part["logprobs"].clone();
        }
        self.send_inner(events, &format!("{stem}.done"), (place, block), done);
        if !part.is_null() {
            self.send_inner(events, "content_part.done", (place, block), json!({"part": part}));
        }
        self.send(events, "output_item.done", json!({"output_index": place, "item": item}));
    }
}

impl Dialect for Responses {
    /// This also stores it, before the client can have heard of its end.
    fn whole(&mut self, transcript: &Transcript) -> Value {
        let (choice, usage, mut response) = (&transcript.choices[0], transcript.usage(), self.begun(transcript));
        let output = Vec::from_iter((0..choice.blocks.len()).map(|place| self.finished_item(choice, place)));
        response["status"] = if choice.is_cut() { "incomplete" } else { "completed" }.into();
        response["incomplete_details"] = choice.is_cut().then(|| json!({"reason": "max_output_tokens"})).into();
        response["completed_at"] = (!choice.is_cut()).then(crate::now).into();
        response["usage"] = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        });
        response["output"] = output.clone().into();
        if let Some(Keeper { store, party, input }) = self.keeper.take() {
            let items = output.iter().filter_map(|item| Some(to_raw_value(item).ok()?.into()));
            let output = choice.blocks.iter().map(item_id).zip(items).collect();
            store.keep(Stored {
                party,
                id: format!("resp_{}", transcript.id),
                response: response.to_string(),
                input,
                output,
            });
        }
        response
    }

    fn progress(&mut self, transcript: &Transcript, progress: Progress<'_>, events: &mut Events) {
        let Progress { choice, is_first, changes, mut tokens, .. } = progress;
        for kind in ["created", "in_progress"].into_iter().filter(|_| is_first) {
            self.send(events, kind, json!({"response": self.begun(transcript)}));
        }
        for change in changes {
            match change {
                Change::Open(place) => self.open(events, (place, &choice.blocks[place])),
                Change::Close(place) => self.close_item(events, choice, place),
                Change::Grow(place, text) => {
                    let (block, mut delta) = (&choice.blocks[place], json!({"delta": text}));
                    if block.kind == Kind::Content {
                        delta["logprobs"] = self.logprobs(std::mem::take(&mut tokens)).into();
                    }
                    self.send_inner(events, &format!("{}.delta", names(block).stem), (place, block), delta);
                }
            }
        }
    }

    fn close(&mut self, transcript: &Transcript, events: &mut Events) {
        let response = self.whole(transcript);
        let kind = if transcript.choices[0].is_cut() { "incomplete" } else { "completed" };
        self.send(events, kind, json!({"response": response}));
    }

    fn fail(&mut self, transcript: &Transcript, refusal: &Refusal, events: &mut Events) {
        let mut response = self.begun(transcript);
        if self.sent == 0 {
            self.send(events, "created", json!({"response": response}));
        }
        response["status"] = "failed".into();
        response["error"] = json!({"code": "server_error", "message": refusal.message});
        self.send(events, "failed", json!({"response": response}));
    }
}
