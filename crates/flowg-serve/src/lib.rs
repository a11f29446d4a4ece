//! Serves models over HTTP. `docs/serve.md` is its manual.
//!
//! One thread speaks HTTP, and hands jobs to the models, each of which has a thread of its own. A [`Server`] has one
//! language model, and a [`Service`] any number of models of any kind.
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
mod admission;
mod body;
mod connections;
mod encoders;
mod fields;
mod graphs;
mod jobs;
mod log;
mod meter;
mod metrics;
mod models;
mod page;
mod refusal;
mod routes;
mod service;
mod speech;
mod text;
mod window;

use std::sync::Arc;
use std::time::UNIX_EPOCH;

pub use graphs::Graph;
pub use service::{Server, Service, Stopper};
pub use text::Generator;
#[doc(hidden)]
pub use window::open_window;

/// Why a server could not start, or had to end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A model cannot do what it is served for, or its device has failed for good.
    #[error(transparent)]
    Model(#[from] flowg_llm::Error),
    /// The system refused a thread or the socket.
    #[error("the server cannot start: {0}")]
    System(#[from] std::io::Error),
    /// A graph cannot be served, or its file has changed.
    #[error(transparent)]
    Graph(#[from] flowg_runtime::Error),
    /// Two models of one kind have this name.
    #[error("two models have the name {0:?}; give each a name of its own")]
    Name(String),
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
    /// The hosts, each as `HOST[:PORT]` or `*`, from which the URLs in a request may be fetched: none by default.
    pub fetch_hosts: Vec<String>,
    /// How many requests may wait for each model: 64 by default.
    pub queue: u16,
    /// The bytes of the largest body: 32 MiB by default.
    pub max_body: usize,
    /// Whether a line is reported for each request: not by default.
    pub logs_requests: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            api_keys: vec![],
            origins: vec![],
            public_hosts: vec![],
            fetch_hosts: vec![],
            queue: 64,
            max_body: 32 << 20,
            logs_requests: false,
        }
    }
}

/// What the handlers of requests share.
struct Shared {
    models: models::Models,
    settings: Settings,
    is_on_loopback: bool,
    stopper: Stopper,
    bodies: body::Allowance,
    metrics: Arc<metrics::Metrics>,
    log: log::Log,
}

/// The state of a handler.
type Context = axum::extract::State<Arc<Shared>>;

/// The seconds since 1970.
fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
