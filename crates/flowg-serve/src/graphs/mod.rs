//! Any graph, served by the Open Inference Protocol (KServe v2) over HTTP.

mod batches;
mod inference;
mod interface;
mod routes;
mod rows;
mod sessions;
mod tensors;
mod worker;

use std::sync::{Arc, mpsc};

use flowg_ir::{Bindings, Dim};
use flowg_runtime::{Device, Model, Runner};

use crate::models::Endpoint;
use crate::{Error, Service};
use batches::Stacking;
use interface::Interface;
pub(crate) use routes::{error_body, probes, routes};
use sessions::Sessions;
use worker::Worker;

/// The one version that each model has.
const VERSION: &str = "1";
/// The requests that can share a run.
const SLOTS: usize = 64;
/// The rows that kernels are shaped for, if nothing else about the inputs is free.
const USUAL_ROWS: i64 = 8;

/// An ONNX, PyTorch, Lux or `.fg` model that is ready to be added to a [`Service`]. Its function `main` is served, or else
/// its first.
///
/// ```
/// use flowg_runtime::{LuxSource, Model, select};
/// use flowg_serve::Graph;
///
/// let graph = |code| Graph::new(Model::from_lux(LuxSource::new("f.lux", code))?, select("cpu")?);
/// assert!(graph("fn main(x: f32[N, 3]) { x - mean(x, -1, keepdims = true) }")?.is_batched());
/// assert!(!graph("fn main(x: f32[N, 3]) { x - mean(x, 0) }")?.is_batched());
/// # Ok::<(), flowg_serve::Error>(())
/// ```
pub struct Graph {
    interface: Arc<Interface>,
    stacking: Option<Stacking>,
    sessions: Sessions,
}

impl Graph {
    /// Checks the model's rights, and loads it on `device`. If more of its sizes are free than the number of rows, the first
    /// request loads it.
    pub fn new(model: Model, device: Box<dyn Device>) -> Result<Self, Error> {
        let runner = Runner::new(model.clone(), None, device)?;
        let interface = Arc::new(Interface::new(model, &runner)?);
        let (Interface { model, function, signature, .. }, mut sessions) =
            (&*interface, Sessions { runner, max_joules: f64::INFINITY });
        let Some(signature) = signature else { return Ok(Self { interface, stacking: None, sessions }) };
        let rows = model.module().and_then(|module| module.symbol(rows::batch_symbol(module.function(function)?)?));
        let usual = rows.map(|rows| (rows.name(), USUAL_ROWS.max(rows.min()).min(rows.max().unwrap_or(i64::MAX))));
        let usual = Bindings::from_iter(usual);
        let mut free = signature.inputs.iter().flat_map(|(_, ty)| ty.shape()).flat_map(Dim::symbols);
        if free.all(|symbol| usual.get(symbol).is_some()) {
            sessions.runner.load_dynamic(&usual)?;
        }
        let stacking = rows.map(|rows| Stacking::new(signature, rows.name(), rows.max()));
        Ok(Self { interface: interface.clone(), stacking, sessions })
    }

    /// Refuses further requests once the runs have taken so much energy.
    #[must_use]
    pub fn with_max_joules(mut self, joules: f64) -> Self {
        self.sessions.max_joules = joules;
        self
    }

    /// Whether concurrent requests share runs. They do if the rows along a free first axis are proved independent.
    pub fn is_batched(&self) -> bool {
        self.stacking.is_some()
    }
}

/// What the routes have of a graph.
struct Graphing {
    interface: Arc<Interface>,
    is_batched: bool,
    jobs: mpsc::Sender<worker::Job>,
}

impl Endpoint for Graphing {
    const PURPOSE: &str = "runs on tensors";
}

impl Service<'_> {
    /// Adds a graph.
    pub fn add_graph(&mut self, name: &str, graph: Graph) -> Result<(), Error> {
        let (Graph { interface, stacking, sessions }, (jobs, queue)) = (graph, mpsc::channel());
        let endpoint = Graphing { interface: interface.clone(), is_batched: stacking.is_some(), jobs };
        let slots = if endpoint.is_batched { SLOTS } else { 1 };
        self.add(name, slots, endpoint, move |log| {
            Ok(Worker { interface: &interface, stacking, sessions, log }.work(queue)?)
        })
    }
}
