//! Serves a language model over OpenAI's HTTP API. `docs/serve.md` is its manual.
//!
//! One thread speaks HTTP, and hands jobs to the caller's thread, which runs the model.
//!
//! ```no_run
//! use flowg_llm::{Engine, LanguageModel};
//! use flowg_serve::{Server, Settings};
//!
//! let model = LanguageModel::new(flowg_runtime::Model::load("model.gguf")?)?;
//! let engine = Engine::new(&model, None)?;
//! let mut session = flowg_runtime::select("auto")?.load(engine.workload(), &mut |_, _| ())?;
//! let server = Server::new("model", &model, engine, Settings::default())?;
//! server.run(std::net::TcpListener::bind("127.0.0.1:8080")?, &mut *session, &mut |line| eprintln!("{line}"))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod access;
mod answer;
mod connections;
mod dialects;
mod fields;
mod messages;
mod refusal;
mod request;
mod routes;
mod stops;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};

use flowg_llm::{Engine, LanguageModel, Sampling, Tokenizer};
use flowg_runtime::Session;
use tokio::sync::{Semaphore, watch};

/// Threads that tokenize.
const PARSERS: usize = 2;

/// Why a server could not start, or had to end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model takes no text, or its device has failed for good.
    #[error(transparent)]
    Model(#[from] flowg_llm::Error),
    /// The system refused a thread or the socket.
    #[error("the server cannot start: {0}")]
    System(#[from] std::io::Error),
}

/// Who may use a server, and how much.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// If there are any, a request must bear one. Requests with different keys share no cached prefix.
    pub api_keys: Vec<String>,
    /// The origins of the web pages that may use it, or `*`.
    pub origins: Vec<String>,
    /// The names in `Host` that a server on loopback without a key answers to, beside its own.
    pub public_hosts: Vec<String>,
    /// How many requests may wait for a slot: 64 by default.
    pub queue: u16,
    /// The bytes of the largest body: 2 MiB by default.
    pub max_body: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { api_keys: vec![], origins: vec![], public_hosts: vec![], queue: 64, max_body: 2 << 20 }
    }
}

/// A model, with what turns requests into jobs for it.
struct Served {
    name: String,
    model: LanguageModel,
    tokenizer: Tokenizer,
    /// What a request leaves out.
    sampling: Sampling,
    context: usize,
}

/// What the handlers of requests share.
struct Shared {
    served: Arc<Served>,
    settings: Settings,
    is_on_loopback: bool,
    /// One for each slot and each place in the queue.
    places: Arc<Semaphore>,
    capacity: usize,
    jobs: mpsc::Sender<worker::Job>,
    stopper: Stopper,
}

/// Ends a [`Server`] from any thread.
#[derive(Clone)]
pub struct Stopper(watch::Sender<bool>);

impl Stopper {
    /// Makes the server take no more requests, and return once it has answered those that it has taken.
    pub fn stop(&self) {
        self.0.send_replace(true);
    }

    fn is_stopping(&self) -> bool {
        *self.0.borrow()
    }

    async fn wait(&self) {
        _ = self.0.subscribe().wait_for(|&is_stopping| is_stopping).await;
    }
}

/// Stops the server when the model's thread leaves, even by a panic.
struct StopOnDrop(Stopper);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// A server of one model. See the [crate's example](crate).
pub struct Server {
    served: Arc<Served>,
    engine: Engine,
    settings: Settings,
    stopper: Stopper,
}

impl Server {
    /// Checks that the model takes text. Clients know it by `name`.
    pub fn new(
        name: impl Into<String>,
        model: &LanguageModel,
        engine: Engine,
        settings: Settings,
    ) -> Result<Self, Error> {
        let mut usual = Sampling::default();
        usual.temperature = 1.0;
        let (tokenizer, sampling) = (model.tokenizer()?, model.sampling(usual)?);
        let served = Served { name: name.into(), model: model.clone(), tokenizer, sampling, context: engine.context() };
        Ok(Self { served: served.into(), engine, settings, stopper: Stopper(watch::Sender::new(false)) })
    }

    /// What ends it.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Serves until it is stopped, on a session of its engine's workload. `report` hears of failures that it outlives.
    pub fn run(
        self,
        listener: TcpListener,
        session: &mut dyn Session,
        report: &mut dyn FnMut(&str),
    ) -> Result<(), Error> {
        let Self { served, engine, settings, stopper } = self;
        let ((jobs, queue), capacity) = (mpsc::channel(), engine.slots() + usize::from(settings.queue));
        let is_on_loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
        let places = Arc::new(Semaphore::new(capacity));
        let shared = Shared {
            served: served.clone(),
            settings,
            is_on_loopback,
            places,
            capacity,
            jobs,
            stopper: stopper.clone(),
        };

        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(PARSERS).build()?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        std::thread::scope(|scope| {
            let _stop = StopOnDrop(stopper);
            let speak = move || runtime.block_on(connections::serve(listener, shared.into()));
            std::thread::Builder::new().name("http".into()).spawn_scoped(scope, speak)?;
            Ok(worker::work(engine, session, &served.tokenizer, queue, report)?)
        })
    }
}
