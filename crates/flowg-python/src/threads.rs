//! Work without the GIL: how Ctrl-C ends it, and how it goes on in a forked process.

use std::mem::ManuallyDrop;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use flowg_ir::interrupt;
use pyo3::prelude::*;

use crate::errors::{Failure, Result};

/// How often a waiting thread lets Python handle signals.
const POLL: Duration = Duration::from_millis(20);
/// How long work has to notice an interruption. After that it is left to end by itself.
const GRACE: Duration = Duration::from_millis(300);
/// That of a process's main thread, for which the limits on nesting are chosen.
const STACK_BYTES: usize = 8 << 20;

/// How many forks lie between the first process and this one.
static FORKS: AtomicUsize = AtomicUsize::new(0);

#[pyfunction]
pub(crate) fn note_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What threads take turns at. A forked process never drops its parent's, whose threads it would wait for.
pub(crate) struct Shared<T> {
    value: ManuallyDrop<Option<Arc<Mutex<T>>>>,
    forks: usize,
}

impl<T> Shared<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(Some(Arc::new(value.into()))), forks: FORKS.load(Ordering::Relaxed) }
    }

    pub(crate) fn get(&self) -> &Arc<Mutex<T>> {
        self.value.as_ref().expect("only dropping takes it")
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        self.value.take_if(|_| self.forks == FORKS.load(Ordering::Relaxed));
    }
}

/// A fork copies rayon's global pool without its threads, so there `work` gets a pool of its own.
fn with_threads<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    if FORKS.load(Ordering::Relaxed) == 0 {
        return work();
    }
    let pool = rayon::ThreadPoolBuilder::new().stack_size(STACK_BYTES).build();
    pool.map_err(|cause| Failure::Other(cause.to_string()))?.install(work)
}

/// Does `work` on another thread, and waits for that or for an exception from a signal handler.
pub(crate) fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().name("flowg".into()).stack_size(STACK_BYTES);
    let thread = thread.spawn(move || _ = sender.send(with_threads(work))).map_err(PyErr::from)?;
    let receiver = Mutex::new(receiver);
    let wait = |patience| py.detach(|| lock(&receiver).recv_timeout(patience));
    loop {
        match wait(POLL) {
            Ok(result) => return result,
            Err(RecvTimeoutError::Disconnected) => resume_unwind(thread.join().expect_err("it sent nothing")),
            Err(RecvTimeoutError::Timeout) => py.check_signals().inspect_err(|_| {
                interrupt::request(true);
                _ = wait(GRACE);
                interrupt::request(false);
            })?,
        }
    }
}
