//! The routes that generate text.
//!
//! Each API is a *dialect*: it reads a request into a [`Task`], and words the [`Transcript`] that the model's thread makes of
//! that. Chats of all dialects become a [`Conversation`](conversation::Conversation) first.

mod answer;
mod anthropic;
mod chat;
mod completions;
mod conversation;
mod decoding;
mod fetch;
mod format;
mod idle;
mod images;
mod job;
mod messages;
mod openai;
mod responses;
mod sequence;
mod tokens;
mod tools;
mod transcript;
mod worker;

use std::ops::DerefMut;
use std::sync::{Arc, mpsc};

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, Method};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use flowg_llm::reply::Syntax;
use flowg_llm::{DraftModel, Engine, Grammars, LanguageModel, Sampling, Tokenizer, VisionTower};
use flowg_runtime::{Session, Workload};
use serde_json::Value;

use crate::admission::{Admitted, admit};
use crate::fields::Fields;
use crate::models::Endpoint;
use crate::refusal::{self, Checked, Refusal};
use crate::{Context, Error, Service, Settings, Shared, access};
use answer::{Answer, Dialect};
use images::Vision;
use job::{Job, Task};
use transcript::Transcript;

/// A model, with what turns requests into jobs for it.
struct Served {
    model: LanguageModel,
    tokenizer: Arc<Tokenizer>,
    /// It never runs, and only checks requests.
    engine: Engine,
    /// What a request leaves out.
    sampling: Sampling,
    syntax: Arc<Syntax>,
    grammars: Grammars,
    vision: Option<Vision>,
}

/// A language model that is ready to be added to a [`Service`].
pub struct Generator {
    served: Served,
    draft: Option<DraftModel>,
}

impl Generator {
    /// Checks that the model takes text.
    pub fn new(model: &LanguageModel, engine: Engine) -> Result<Self, Error> {
        let mut usual = Sampling::default();
        usual.temperature = 1.0;
        let (tokenizer, sampling) = (Arc::new(model.tokenizer()?), model.sampling(usual)?);
        let syntax = model.chat_template().map(|template| Syntax::of_template(template, &tokenizer));
        let (syntax, grammars) = (syntax.unwrap_or_default().into(), Grammars::new(&tokenizer, model.vocabulary()));
        let served = Served { model: model.clone(), tokenizer, engine, sampling, syntax, grammars, vision: None };
        Ok(Self { served, draft: None })
    }

    /// Lets messages have images. `session` is one of the tower's workload.
    #[must_use]
    pub fn with_vision_tower(mut self, tower: VisionTower, session: Box<dyn Session>) -> Self {
        self.served.vision = Some(Vision { tower, session: session.into() });
        self
    }

    /// Takes guesses from a draft model that was made for its engine.
    #[must_use]
    pub fn with_draft(self, draft: Option<DraftModel>) -> Self {
        Self { draft, ..self }
    }

    /// What to load for it.
    pub fn workload(&self) -> &Workload {
        self.served.engine.workload()
    }
}

/// What the routes have of a language model. Its thread ends when this is dropped.
struct Text {
    served: Served,
    jobs: mpsc::Sender<Job>,
}

impl Endpoint for Text {
    const PURPOSE: &str = "generates text";
}

impl<'s> Service<'s> {
    /// Adds a language model, with a session of its [workload](Generator::workload).
    pub fn add_generator<'d, S>(&mut self, name: &str, generator: Generator, mut session: S) -> Result<(), Error>
    where
        S: DerefMut<Target = dyn Session + 'd> + Send + 's,
    {
        let (Generator { served, draft }, (jobs, queue)) = (generator, mpsc::channel());
        let (engine, tokenizer) = (served.engine.clone(), served.tokenizer.clone());
        self.add(name, engine.slots(), Text { served, jobs }, move |log| {
            Ok(worker::work(engine, draft, &mut *session, &tokenizer, queue, log)?)
        })
    }
}

/// What a request's body is read against.
struct Asked<'a> {
    served: &'a Served,
    settings: &'a Settings,
    /// Tells apart those who bear different keys.
    party: blake3::Hash,
}

/// What a dialect makes of a request.
struct Parsed {
    task: Task,
    dialect: Box<dyn Dialect>,
    streams: bool,
}

fn party(headers: &HeaderMap) -> blake3::Hash {
    blake3::hash(&access::keys(headers).map(|key| *blake3::hash(key).as_bytes()).concat())
}

/// What reads a body on a thread of its own.
trait Reader<T>: FnOnce(&Asked<'_>, Fields<'_>) -> Checked<T> + Clone + Send + Sync + 'static {}
impl<T, F: FnOnce(&Asked<'_>, Fields<'_>) -> Checked<T> + Clone + Send + Sync + 'static> Reader<T> for F {}

async fn read<T: Send + 'static>(
    shared: &Shared,
    request: Request,
    reader: impl Reader<T>,
) -> Checked<Admitted<Text, T>> {
    let (party, settings) = (party(request.headers()), shared.settings.clone());
    let parse = move |text: &Text, body: &[u8], _: &_| {
        reader(&Asked { served: &text.served, settings: &settings, party }, Fields::of_body(body)?)
    };
    admit(shared, request, parse).await
}

async fn generate(shared: &Shared, request: Request, parse: impl Reader<Parsed>) -> Checked<Response> {
    let Admitted { name, endpoint, parsed, place } = read(shared, request, parse).await?;
    let (Parsed { task, dialect, streams }, (updates, received)) = (parsed, tokio::sync::mpsc::unbounded_channel());
    let answer = Answer { dialect, transcript: Transcript::new(&name, task.choices(), task.copies), updates: received };
    _ = endpoint.jobs.send(Job { task, updates, place });
    if streams { Ok(answer.stream()) } else { answer.whole().await }
}

/// A route that runs the model.
fn generating(parse: impl Reader<Parsed>) -> MethodRouter<Arc<Shared>> {
    post(|State(shared): Context, request| async move { generate(&shared, request, parse).await })
}

/// A route that needs only its tokenizer and its template.
fn computing(compute: impl Reader<Value>) -> MethodRouter<Arc<Shared>> {
    let respond = |asked: &Asked<'_>, body: Fields<'_>| compute(asked, body).map(|answer| refusal::json(&answer));
    post(|State(shared): Context, request| async move { read(&shared, request, respond).await.map(|done| done.parsed) })
}

/// The body of any refusal on `path`, if that belongs to an API whose errors have another form than OpenAI's.
pub(crate) fn error_body(path: &str, refusal: &Refusal) -> Option<Value> {
    path.starts_with("/v1/messages").then(|| anthropic::error(refusal))
}

fn response_routes() -> Router<Arc<Shared>> {
    let store = Arc::<responses::Store>::default();
    let [creating, counting] = [store.clone(), store.clone()];
    let stored = |method: Method, headers: HeaderMap, Path(id): Path<String>| async move {
        responses::stored(&store, &party(&headers), &method, &id)
    };
    Router::new()
        .route(
            "/v1/responses",
            generating(|asked: &Asked<'_>, body: Fields<'_>| responses::parse(asked, body, creating)),
        )
        .route(
            "/v1/responses/input_tokens",
            computing(move |asked: &Asked<'_>, body: Fields<'_>| responses::count_tokens(asked, body, &counting)),
        )
        .route("/v1/responses/{id}", get(stored.clone()).delete(stored))
}

pub(crate) fn routes() -> Router<Arc<Shared>> {
    response_routes()
        .route("/v1/chat/completions", generating(chat::parse))
        .route("/v1/completions", generating(completions::parse))
        .route("/v1/messages", generating(anthropic::parse))
        .route("/v1/messages/count_tokens", computing(anthropic::count_tokens))
        .route("/apply-template", computing(chat::apply_template))
        .route("/tokenize", computing(tokens::tokenize))
        .route("/detokenize", computing(tokens::detokenize))
}
