//! A job's updates as a response: one object, or a stream of server-sent events.

use std::convert::Infallible;

use axum::response::{IntoResponse, Response, Sse, sse};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::spawn_blocking;

use super::job::Update;
use super::transcript::{Progress, Transcript};
use crate::refusal::{self, Checked, Refusal};

#[derive(Default)]
pub(super) struct Events(Vec<sse::Event>);

impl Events {
    pub(super) fn data(&mut self, data: impl ToString) {
        self.0.push(sse::Event::default().data(data.to_string()));
    }

    /// An event that has the `type` of its data as its name.
    pub(super) fn typed(&mut self, data: &Value) {
        self.0.push(sse::Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string()));
    }
}

/// How one API words an answer.
pub(super) trait Dialect: Send + 'static {
    /// The answer that is not streamed.
    fn whole(&mut self, transcript: &Transcript) -> Value;

    fn progress(&mut self, transcript: &Transcript, progress: Progress<'_>, events: &mut Events);

    /// What follows the last choice's end in a stream.
    fn close(&mut self, transcript: &Transcript, events: &mut Events);

    /// What ends a stream that has failed.
    fn fail(&mut self, _: &Transcript, refusal: &Refusal, events: &mut Events) {
        events.data(refusal.body());
    }
}

/// Dropping it, as a client's leaving does, ends the job.
pub(super) struct Answer {
    pub(super) dialect: Box<dyn Dialect>,
    pub(super) transcript: Transcript,
    pub(super) updates: UnboundedReceiver<Checked<Update>>,
}

impl Answer {
    async fn next(&mut self) -> Checked<Update> {
        self.updates.recv().await.unwrap_or_else(|| Err(Refusal::failed("the model has stopped")))
    }

    pub(super) async fn whole(mut self) -> Checked<Response> {
        while !self.transcript.is_finished() {
            let update = self.next().await?;
            self.transcript.apply(update, |_, _| ());
        }
        // With log probabilities it can be large, and other streams must not wait for it.
        spawn_blocking(move || refusal::json(&self.dialect.whole(&self.transcript))).await.map_err(Refusal::failed)
    }

    /// The events of the next update, and itself unless they are the last.
    async fn advance(mut self) -> (Events, Option<Self>) {
        let (next, mut events) = (self.next().await, Events::default());
        let Self { dialect, transcript, .. } = &mut self;
        match next {
            Ok(update) => transcript.apply(update, |all, progress| dialect.progress(all, progress, &mut events)),
            Err(refusal) => {
                dialect.fail(transcript, &refusal, &mut events);
                return (events, None);
            }
        }
        if !transcript.is_finished() {
            return (events, Some(self));
        }
        dialect.close(transcript, &mut events);
        (events, None)
    }

    pub(super) fn stream(self) -> Response {
        let batches = stream::unfold(Some(self), |answer| async { Some(answer?.advance().await) });
        Sse::new(batches.flat_map(|events| stream::iter(events.0)).map(Ok::<_, Infallible>)).into_response()
    }
}
