//! A job's events in the forms of OpenAI's API: one object, or a stream of them.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::UNIX_EPOCH;

use hyper::body::{Body, Bytes, Frame};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedReceiver;

use super::worker::{Event, Usage};

const LOST: &str = "the model has stopped";

pub(super) fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub(super) fn error(kind: &str, message: &str) -> Value {
    let code = match kind {
        "authentication_error" => Some("invalid_api_key"),
        "rate_limit_error" => Some("rate_limit_exceeded"),
        _ => message.contains("more than the context of").then_some("context_length_exceeded"),
    };
    json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
}

fn counts(Usage { prompt, reused, generated }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": reused},
    })
}

/// Dropping it, as a client's leaving does, ends the job and frees its place.
pub(super) struct Answer {
    /// What all of its objects have in common.
    head: Value,
    is_chat: bool,
    streams_usage: bool,
    has_begun: bool,
    events: UnboundedReceiver<Event>,
    /// Until it is over.
    place: Option<OwnedSemaphorePermit>,
}

impl Answer {
    pub(super) fn new(
        model: &str,
        is_chat: bool,
        streams_usage: bool,
        events: UnboundedReceiver<Event>,
        place: OwnedSemaphorePermit,
    ) -> Self {
        let id = format!("{}cmpl-{:016x}", if is_chat { "chat" } else { "" }, RandomState::new().hash_one(0));
        let head = json!({"id": id, "object": if is_chat { "chat.completion" } else { "text_completion" }, "created": now(), "model": model});
        Self { head, is_chat, streams_usage, has_begun: false, events, place: Some(place) }
    }

    /// An object with one choice. In a chat, `field` holds the text.
    fn object(&mut self, field: &str, text: &str, reason: Option<&str>) -> Value {
        let (mut object, mut choice) =
            (self.head.clone(), json!({"index": 0, "logprobs": null, "finish_reason": reason}));
        match (self.is_chat, std::mem::replace(&mut self.has_begun, true)) {
            (false, _) => choice["text"] = text.into(),
            (true, false) => choice[field] = json!({"role": "assistant", "content": text}),
            (true, true) => choice[field] = json!({"content": text}),
        }
        object["choices"] = json!([choice]);
        object
    }

    pub(super) async fn whole(mut self) -> Result<Value, String> {
        let mut text = String::new();
        loop {
            match self.events.recv().await.ok_or(LOST)? {
                Event::Text(piece) => text += &piece,
                Event::Failed(cause) => return Err(cause),
                Event::Done { reason, usage } => {
                    let mut object = self.object("message", &text, Some(reason));
                    object["usage"] = counts(usage);
                    return Ok(object);
                }
            }
        }
    }
}

/// Server-sent events. JSON has no line ends in it, so no text can end an event.
impl Body for Answer {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if self.place.is_none() {
            return Poll::Ready(None);
        } else if self.is_chat {
            self.head["object"] = "chat.completion.chunk".into();
        }
        let event = ready!(self.events.poll_recv(cx)).unwrap_or(Event::Failed(LOST.into()));
        self.place.take_if(|_| !matches!(event, Event::Text(_)));
        let text = match event {
            Event::Text(text) => format!("data: {}\n\n", self.object("delta", &text, None)),
            Event::Failed(cause) => format!("data: {}\n\n", error("server_error", &cause)),
            Event::Done { reason, usage } => {
                let (last, mut total) = (self.object("delta", "", Some(reason)), self.head.clone());
                (total["choices"], total["usage"]) = (json!([]), counts(usage));
                let total = if self.streams_usage { format!("data: {total}\n\n") } else { String::new() };
                format!("data: {last}\n\n{total}data: [DONE]\n\n")
            }
        };
        Poll::Ready(Some(Ok(Frame::data(text.into()))))
    }
}
