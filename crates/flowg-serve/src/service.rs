//! Starting a server's threads, and ending them.

use std::net::TcpListener;
use std::panic::resume_unwind;
use std::thread;

use flowg_llm::{Engine, LanguageModel};
use flowg_runtime::Session;
use tokio::sync::watch;

use crate::body::Allowance;
use crate::log::Log;
use crate::models::{Endpoint, Models, PARSERS};
use crate::{Error, Generator, Settings, Shared, connections};

/// Threads that write large responses, beside those that parse for the models.
const WRITERS: usize = 4;
/// As large as a main thread's, since a model's thread compiles.
const STACK_BYTES: usize = 8 << 20;

/// Ends a [`Server`] or a [`Service`] from any thread.
#[derive(Clone)]
pub struct Stopper(pub(crate) watch::Sender<bool>);

impl Stopper {
    /// Makes the server take no more requests, and return once it has answered those that it has taken.
    pub fn stop(&self) {
        self.0.send_replace(true);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn wait(&self) {
        _ = self.0.subscribe().wait_for(|&is_stopping| is_stopping).await;
    }
}

/// Stops the server when a model's thread leaves, even by a panic.
pub(crate) struct StopOnDrop(pub(crate) Stopper);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// What a model's thread does. It ends when nobody can send it a job any more, or its device is lost.
type Worker<'s> = Box<dyn FnOnce(&Log) -> Result<(), Error> + Send + 's>;

/// A server of several models, among which a request's `model` chooses. It owns their sessions, or borrows them for `'s`.
///
/// ```no_run
/// use flowg_llm::{Engine, LanguageModel};
/// use flowg_runtime::Model;
/// use flowg_serve::{Generator, Service, Settings};
///
/// let (device, mut service) = (flowg_runtime::select("auto")?, Service::new(Settings::default()));
/// for name in ["small", "large"] {
///     let model = LanguageModel::new(Model::load(format!("{name}.gguf"))?)?;
///     let generator = Generator::new(&model, Engine::new(&model, None)?)?;
///     let session = device.load(generator.workload(), &mut |_, _| ())?;
///     service.add_generator(name, generator, session)?;
/// }
/// service.run(std::net::TcpListener::bind("127.0.0.1:8080")?, &mut |line| eprintln!("{line}"))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Service<'s> {
    settings: Settings,
    stopper: Stopper,
    models: Models,
    workers: Vec<Worker<'s>>,
}

impl<'s> Service<'s> {
    /// A service with no model yet.
    pub fn new(settings: Settings) -> Self {
        Self { settings, stopper: Stopper(watch::Sender::new(false)), models: Models::default(), workers: Vec::new() }
    }

    /// Adds a model that takes `slots` jobs at once from its `endpoint`.
    pub(crate) fn add(
        &mut self,
        name: &str,
        slots: usize,
        endpoint: impl Endpoint,
        worker: impl FnOnce(&Log) -> Result<(), Error> + Send + 's,
    ) -> Result<(), Error> {
        self.models.add(name, slots + usize::from(self.settings.queue), endpoint)?;
        self.workers.push(Box::new(worker));
        Ok(())
    }

    /// What ends it.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Serves until it is stopped, or a model fails for good. `report` hears the lines of its log, on the caller's thread.
    pub fn run(self, listener: TcpListener, report: &mut dyn FnMut(&str)) -> Result<(), Error> {
        let Self { settings, stopper, models, workers } = self;
        let is_on_loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
        let helpers = WRITERS + PARSERS * models.iter().count();
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(helpers).build()?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;

        thread::scope(|scope| {
            // These are dropped here if a thread cannot start, which ends those that have.
            let (log, lines) = Log::new();
            let (bodies, metrics) = (Allowance::new(settings.max_body), Default::default());
            let shared = Shared { models, settings, is_on_loopback, stopper, bodies, metrics, log };
            let start = |worker: Worker<'s>| {
                let (stop, log) = (StopOnDrop(shared.stopper.clone()), shared.log.clone());
                thread::Builder::new().name("model".into()).stack_size(STACK_BYTES).spawn_scoped(scope, move || {
                    let _stop = stop;
                    worker(&log)
                })
            };
            let threads = workers.into_iter().map(start).collect::<Result<Vec<_>, _>>()?;
            let speak = move || runtime.block_on(connections::serve(listener, shared.into()));
            thread::Builder::new().name("http".into()).spawn_scoped(scope, speak)?;
            lines.into_iter().for_each(|line| report(&line));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }
}

/// A server of one language model. See the [crate's example](crate).
pub struct Server {
    name: String,
    generator: Generator,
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
        let (generator, stopper) = (Generator::new(model, engine)?, Stopper(watch::Sender::new(false)));
        Ok(Self { name: name.into(), generator, settings, stopper })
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
        let mut service = Service { stopper: self.stopper, ..Service::new(self.settings) };
        service.add_generator(&self.name, self.generator, session)?;
        service.run(listener, report)
    }
}
