//! Anthropic's `/v1/messages`, and its count of tokens.

mod request;

use serde_json::{Value, json};

use super::answer::{Dialect, Events};
use super::decoding::Decoding;
use super::idle::IDLE;
use super::job::{Finish, Usage};
use super::transcript::{Block, Change, Choice, Kind, Progress, Transcript};
use super::{Asked, Parsed};
use crate::fields::Fields;
use crate::refusal::{Checked, Refusal};
use request::Thinking;

struct Messages {
    thinking: Thinking,
    /// How many blocks a stream has closed.
    closed: usize,
}

pub(super) fn parse(asked: &Asked<'_>, mut body: Fields<'_>) -> Checked<Parsed> {
    let (conversation, thinking) = request::read(&mut body, asked.served)?;
    let decoding = Decoding::of_chat(&mut body, asked, "stop_sequences")?;
    body.finish(IDLE)?;
    let dialect = Box::new(Messages { thinking, closed: 0 });
    Ok(Parsed { streams: decoding.streams, task: conversation.task(asked, decoding)?, dialect })
}

pub(super) fn count_tokens(asked: &Asked<'_>, mut body: Fields<'_>) -> Checked<Value> {
    let (conversation, _) = request::read(&mut body, asked.served)?;
    Decoding::of_chat(&mut body, asked, "stop_sequences")?;
    body.finish(IDLE)?;
    Ok(json!({"input_tokens": conversation.tokens(asked)?.len()}))
}

pub(super) fn error(refusal: &Refusal) -> Value {
    let kind = match refusal.status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": refusal.message}})
}

/// Its `input_tokens` are only those that the KV cache did not hold.
fn counts(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.generated,
    })
}

/// Why a choice has ended, as the fields of a message.
fn stop(choice: &Choice) -> Value {
    let (reason, sequence) = match &choice.finish {
        Some(Finish::Length) => ("max_tokens", None),
        Some(Finish::Context) => ("model_context_window_exceeded", None),
        Some(Finish::Stop(text)) => ("stop_sequence", Some(text)),
        _ if choice.has_calls() => ("tool_use", None),
        _ => ("end_turn", None),
    };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

fn message(transcript: &Transcript, content: Vec<Value>, stop: &Value) -> Value {
    json!({
        "id": format!("msg_{}", transcript.id),
        "type": "message",
        "role": "assistant",
        "model": transcript.model,
        "content": content,
        "stop_reason": stop["stop_reason"],
        "stop_sequence": stop["stop_sequence"],
        "usage": counts(transcript.usage()),
    })
}

impl Messages {
    /// A block with this text, unless it is hidden. Arguments that are unfinished or no JSON give an empty input.
    fn block(&self, block: &Block, text: &str) -> Option<Value> {
        Some(match (&block.kind, self.thinking) {
            (Kind::Content, _) => json!({"type": "text", "text": text}),
            (Kind::Reasoning, Thinking::Hidden) => return None,
            (Kind::Reasoning, Thinking::Omitted) => json!({"type": "thinking", "thinking": "", "signature": ""}),
            (Kind::Reasoning, Thinking::Shown) => json!({"type": "thinking", "thinking": text, "signature": ""}),
            (Kind::Call(name), _) => {
                let input: serde_json::Map<_, _> = serde_json::from_str(text).unwrap_or_default();
                json!({"type": "tool_use", "id": format!("toolu_{}", block.id), "name": name, "input": input})
            }
        })
    }

    fn event(&mut self, blocks: &[Block], change: Change) -> Option<Value> {
        let index = self.closed;
        match change {
            Change::Open(place) => Some(
                json!({"type": "content_block_start", "index": index, "content_block": self.block(&blocks[place], "")?}),
            ),
            Change::Grow(place, text) => {
                let delta = match blocks[place].kind {
                    Kind::Content => json!({"type": "text_delta", "text": text}),
                    Kind::Reasoning if self.thinking != Thinking::Shown => return None,
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
                };
                Some(json!({"type": "content_block_delta", "index": index, "delta": delta}))
            }
            Change::Close(place) => {
                self.block(&blocks[place], "")?;
                self.closed += 1;
                Some(json!({"type": "content_block_stop", "index": index}))
            }
        }
    }
}

impl Dialect for Messages {
    fn whole(&mut self, transcript: &Transcript) -> Value {
        let choice = &transcript.choices[0];
        let content = choice.blocks.iter().filter_map(|block| self.block(block, &block.text));
        message(transcript, content.collect(), &stop(choice))
    }

    fn progress(&mut self, transcript: &Transcript, progress: Progress<'_>, events: &mut Events) {
        if progress.is_first {
            events.typed(&json!({"type": "message_start", "message": message(transcript, Vec::new(), &Value::Null)}));
        }
        for change in progress.changes {
            self.event(&progress.choice.blocks, change).inspect(|event| events.typed(event));
        }
    }

    fn close(&mut self, transcript: &Transcript, events: &mut Events) {
        let (delta, usage) = (stop(&transcript.choices[0]), counts(transcript.usage()));
        events.typed(&json!({"type": "message_delta", "delta": delta, "usage": usage}));
        events.typed(&json!({"type": "message_stop"}));
    }

    fn fail(&mut self, _: &Transcript, refusal: &Refusal, events: &mut Events) {
        events.typed(&error(refusal));
    }
}
