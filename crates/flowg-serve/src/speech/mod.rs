//! OpenAI's `/v1/audio/transcriptions` and `/v1/audio/translations`.

mod form;
mod transcript;
mod worker;

use std::convert::Infallible;
use std::ops::DerefMut;
use std::sync::{Arc, mpsc};

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response, Sse, sse};
use axum::routing::post;
use flowg_llm::SpeechModel;
use flowg_runtime::Session;
use futures_util::stream;
use serde_json::json;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::admission::{Admitted, admit_to};
use crate::models::Endpoint;
use crate::refusal::Checked;
use crate::{Context, Error, Service, Shared, body, jobs};
use form::{Asked, Form};
use transcript::Transcript;
use worker::{Event, Job};

/// What the routes have of a model of speech.
struct Speech {
    model: Arc<SpeechModel>,
    jobs: mpsc::Sender<Job>,
}

impl Endpoint for Speech {
    const PURPOSE: &str = "transcribes speech";
}

impl<'s> Service<'s> {
    /// Adds a model of speech, with a session of its workload.
    pub fn add_speech_model<'d, S>(&mut self, name: &str, model: SpeechModel, mut session: S) -> Result<(), Error>
    where
        S: DerefMut<Target = dyn Session + 'd> + Send + 's,
    {
        let (model, (jobs, queue)) = (Arc::new(model), mpsc::channel());
        let endpoint = Speech { model: model.clone(), jobs };
        self.add(name, 1, endpoint, move |log| Ok(worker::work(&model, &mut *session, queue, log)?))
    }
}

async fn next(events: &mut UnboundedReceiver<Checked<Event>>) -> Checked<Event> {
    events.recv().await.unwrap_or_else(|| Err(jobs::stopped()))
}

/// A delta for each phrase, and then the whole text.
fn streamed(first: Event, events: UnboundedReceiver<Checked<Event>>) -> Response {
    let chunks = stream::unfold(Some((Some(first), events, String::new())), |state| async move {
        let (first, mut events, text) = state?;
        let event = match first {
            Some(first) => Ok(first),
            None => next(&mut events).await,
        };
        let (data, state) = match event {
            Ok(Event::Phrase(phrase)) => {
                let delta = if text.is_empty() { phrase.text.trim_start() } else { &phrase.text };
                (json!({"type": "transcript.text.delta", "delta": delta}), Some((None, events, text + delta)))
            }
            Ok(Event::Done { .. }) => (json!({"type": "transcript.text.done", "text": text}), None),
            Err(refusal) => (refusal.body(), None),
        };
        Some((Ok::<_, Infallible>(sse::Event::default().data(data.to_string())), state))
    });
    Sse::new(chunks).into_response()
}

async fn transcribe(shared: &Shared, request: Request, translates: bool) -> Checked<Response> {
    let (head, body) = request.into_parts();
    let form = Form::read(&head.headers, body::read(shared, &head, body).await?).await?;
    let name = form.model();
    let parse = move |speech: &Speech, _: &_| form.asked(&speech.model, translates);
    let Admitted { endpoint, parsed, place, .. } = admit_to(shared, &head, name.as_deref(), parse).await?;
    let (Asked { file, options, format, streams }, (sender, mut events)) = (parsed, unbounded_channel());
    _ = endpoint.jobs.send(Job { file, options, events: sender, place });
    let mut phrases = Vec::new();
    loop {
        // A stream begins only once the recording has been read, so that a bad one gets its status.
        match next(&mut events).await? {
            first if streams => return Ok(streamed(first, events)),
            Event::Phrase(phrase) => phrases.push(phrase),
            Event::Done { seconds, language } => {
                let transcript = Transcript { phrases, seconds, language, translates };
                return jobs::render(move || transcript.written(format)).await;
            }
        }
    }
}

pub(crate) fn routes() -> Router<Arc<Shared>> {
    let route = |translates| {
        post(move |State(shared): Context, request| async move { transcribe(&shared, request, translates).await })
    };
    Router::new().route("/v1/audio/transcriptions", route(false)).route("/v1/audio/translations", route(true))
}
