//! `flowg serve`. One thread speaks HTTP, and hands jobs to the main one, which runs the model. docs/serve.md is its manual.

mod answer;
mod http;
mod request;
mod stops;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};

use anyhow::{Result, anyhow, bail};
use flowg_llm::{Engine, LanguageModel, Tokenizer};
use tokio::sync::Semaphore;

use crate::Usage;
use crate::options::{Execution, short_name};
use crate::terminal::note;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    execution: Execution,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Refuse requests that do not bear this key [default: FLOWG_API_KEY, if it is set]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Let web pages of this origin, such as http://localhost:3000, use the server; * lets all
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Requests that are decoded together [default: up to 16, as far as their caches fit in 4 GiB]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    slots: Option<u16>,
    /// Requests that may wait for a slot; any more get 429
    #[arg(long, value_name = "N", default_value_t = 64)]
    queue: u16,
    /// The largest body of a request; a larger one gets 413
    #[arg(long, value_name = "BYTES", default_value_t = 2 << 20)]
    max_body: usize,
}

/// What the handlers of requests share.
struct Server {
    name: String,
    model: LanguageModel,
    tokenizer: Tokenizer,
    api_key: Option<String>,
    origins: Vec<String>,
    max_body: usize,
    context: usize,
    /// One for each slot and each place in the queue.
    places: Arc<Semaphore>,
    capacity: usize,
    jobs: mpsc::Sender<worker::Job>,
}

pub(crate) fn serve(arguments: &Arguments) -> Result<()> {
    let Arguments { execution, host, port, .. } = arguments;
    let api_key = arguments.api_key.clone().or_else(|| std::env::var("FLOWG_API_KEY").ok());
    if api_key.as_ref().is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
        bail!(Usage("the API key must be one or more visible ASCII characters".into()));
    } else if execution.profile {
        bail!(Usage("a server has no profile; try `flowg bench --sequences N --profile`".into()));
    }
    let listener = TcpListener::bind((host.as_str(), *port))
        .map_err(|cause| anyhow!("cannot listen on {host}:{port}: {cause}"))?;
    let (address, model) = (listener.local_addr()?, execution.language_model(execution.open()?)?);
    let (tokenizer, engine) = (model.tokenizer()?, Engine::new(&model, arguments.slots.map(usize::from))?);
    let (device, mut session) = execution.load(engine.workload(), None)?;

    let ((jobs, queue), capacity) = (mpsc::channel(), engine.slots() + usize::from(arguments.queue));
    if api_key.is_none() && !address.ip().is_loopback() {
        note("anyone who can reach this address can use the model; --api-key prevents that");
    }
    let (name, places) = (short_name(&execution.model).to_string_lossy().into(), Arc::new(Semaphore::new(capacity)));
    let server = Arc::new(Server {
        name,
        model,
        tokenizer,
        api_key,
        origins: arguments.allow_origin.clone(),
        max_body: arguments.max_body,
        context: engine.context(),
        places,
        capacity,
        jobs,
    });
    http::spawn(listener, server.clone())?;
    note(format!("{} slots of {} tokens on {}", engine.slots(), engine.context(), device.id));
    note(format!("listening on http://{address}"));
    worker::work(engine, &mut *session, &server.tokenizer, &queue)
}
