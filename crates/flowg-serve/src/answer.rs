//! A job's events in the forms of OpenAI's API: one object, or a stream of them.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::time::UNIX_EPOCH;

use axum::response::{IntoResponse, Response, Sse, sse};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::refusal::{self, Checked, Refusal};
use crate::request::Kind;
use crate::worker::{Event, Usage};

pub(crate) fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn counts(Usage { prompt, reused, generated }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": reused},
    })
}

/// Dropping it, as a client's leaving does, ends the job.
pub(crate) struct Answer {
    /// What all of its objects have in common.
    head: Value,
    kind: Kind,
    has_begun: bool,
    events: UnboundedReceiver<Event>,
}

impl Answer {
    pub(crate) fn new(model: &str, kind: Kind, events: UnboundedReceiver<Event>) -> Self {
        let (prefix, object) =
            if kind == Kind::Chat { ("chatcmpl", "chat.completion") } else { ("cmpl", "text_completion") };
        let id = format!("{prefix}-{:016x}", RandomState::new().hash_one(0));
        Self {
            head: json!({"id": id, "object": object, "created": now(), "model": model}),
            kind,
            has_begun: false,
            events,
        }
    }

    async fn next(&mut self) -> Event {
        self.events.recv().await.unwrap_or_else(|| Event::Failed("the model has stopped".into()))
    }

    /// An object with one choice. In a chat, `field` holds the text.
    fn object(&mut self, field: &str, text: &str, reason: Option<&str>) -> Value {
        let (mut object, mut choice) =
            (self.head.clone(), json!({"index": 0, "logprobs": null, "finish_reason": reason}));
        match (self.kind, std::mem::replace(&mut self.has_begun, true)) {
            (Kind::Text, _) => choice["text"] = text.into(),
            (Kind::Chat, false) => choice[field] = json!({"role": "assistant", "content": text}),
            (Kind::Chat, true) => choice[field] = json!({"content": text}),
        }
        object["choices"] = json!([choice]);
        object
    }

    pub(crate) async fn whole(mut self) -> Checked<Response> {
        let mut text = String::new();
        loop {
            match self.next().await {
                Event::Text(piece) => text += &piece,
                Event::Failed(cause) => return Err(Refusal::failed(cause)),
                Event::Done { reason, usage } => {
                    let mut object = self.object("message", &text, Some(reason));
                    object["usage"] = counts(usage);
                    return Ok(refusal::json(&object));
                }
            }
        }
    }

    /// The data of the server-sent events that tell of `event`.
    fn chunks(&mut self, event: Event, with_usage: bool) -> Vec<String> {
        match event {
            Event::Text(text) => vec![self.object("delta", &text, None).to_string()],
            Event::Failed(cause) => vec![Refusal::failed(cause).body().to_string()],
            Event::Done { reason, usage } => {
                let (last, mut total) = (self.object("delta", "", Some(reason)), self.head.clone());
                (total["choices"], total["usage"]) = (json!([]), counts(usage));
                [last.to_string()]
                    .into_iter()
                    .chain(with_usage.then(|| total.to_string()))
                    .chain(["[DONE]".into()])
                    .collect()
            }
        }
    }

    pub(crate) fn stream(mut self, with_usage: bool) -> Response {
        if self.kind == Kind::Chat {
            self.head["object"] = "chat.completion.chunk".into();
        }
        let chunks = stream::unfold(Some(self), move |answer| async move {
            let mut answer = answer?;
            let event = answer.next().await;
            let goes_on = matches!(event, Event::Text(_));
            Some((stream::iter(answer.chunks(event, with_usage)), goes_on.then_some(answer)))
        });
        Sse::new(chunks.flatten().map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)))).into_response()
    }
}
