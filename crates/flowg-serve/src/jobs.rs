//! What the threads of the models that generate no text have in common.

use std::sync::mpsc::Sender;

use flowg_ir::ErrorKind;
use tokio::sync::oneshot;

use crate::admission::Place;
use crate::log::Log;
use crate::refusal::{Checked, Refusal};

/// Runs in a row that may fail before the device is given up.
pub(crate) const MOST_FAILURES: usize = 3;

/// A task with one result.
pub(crate) struct Job<T, R> {
    pub(crate) task: T,
    pub(crate) place: Place,
    reply: oneshot::Sender<Checked<R>>,
}

impl<T, R> Job<T, R> {
    pub(crate) fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }

    /// The place is free by the time that the client hears of the end, and may ask again.
    pub(crate) fn end(self, result: Checked<R>) {
        drop(self.place);
        _ = self.reply.send(result);
    }
}

pub(crate) fn stopped() -> Refusal {
    Refusal::failed("the model has stopped")
}

/// Hands a task to a model's thread, and waits for its result.
pub(crate) async fn ask<T, R>(model: &Sender<Job<T, R>>, task: T, place: Place) -> Checked<R> {
    let (reply, result) = oneshot::channel();
    _ = model.send(Job { task, place, reply });
    result.await.map_err(|_| stopped())?
}

/// Writes a response that may be large, away from the thread that speaks HTTP.
pub(crate) async fn render<T: Send + 'static>(write: impl FnOnce() -> Checked<T> + Send + 'static) -> Checked<T> {
    tokio::task::spawn_blocking(write).await.map_err(Refusal::failed)?
}

/// Whether the model's file has changed, which no further run can mend.
pub(crate) fn is_final(cause: &flowg_runtime::Error) -> bool {
    matches!(cause, flowg_runtime::Error::Graph(cause) if cause.kind() == ErrorKind::Io)
}

/// The runs in a row that a device has failed.
#[derive(Default)]
pub(crate) struct Failures(usize);

impl Failures {
    /// Logs a failure of the device, or gives it back if the device must be given up.
    pub(crate) fn outlive(&mut self, outcome: Result<(), flowg_llm::Error>, log: &Log) -> Result<(), flowg_llm::Error> {
        match outcome {
            Ok(()) => self.0 = 0,
            Err(flowg_llm::Error::Runtime(cause)) if is_final(&cause) || self.0 + 1 == MOST_FAILURES => {
                return Err(cause.into());
            }
            Err(flowg_llm::Error::Runtime(cause)) => {
                self.0 += 1;
                log.write(format!("the running requests have failed: {cause}"));
            }
            Err(_) => {}
        }
        Ok(())
    }
}
