//! Runs that can be awaited, under any async runtime.

use std::collections::VecDeque;
use std::sync::mpsc;

use flowg_ir::Tensor;
use futures_channel::oneshot;

use crate::{AnyTensor, Error, Result, Session};

type Reply<T> = oneshot::Sender<Result<T>>;
type Task = Box<dyn FnOnce(&mut dyn Session) + Send>;

enum Job {
    Run(String, Vec<Tensor>, Reply<Vec<Tensor>>),
    /// It has the session to itself, with no run queued.
    Other(Task),
}

/// A [`Session`] on a thread of its own. Work is queued by the call, not by the first poll, and is done in that order.
///
/// Clones share the session, which ends once the last is dropped and its work is done. Dropping a future drops only
/// the result.
///
/// ```
/// use flowg_ir::{Bindings, Tensor};
/// use flowg_runtime::{AsyncSession, LuxSource, Model, Workload, select};
///
/// let model = Model::from_lux(LuxSource::new("sum.lux", "fn main(x: f32[2]) { sum(x) }"))?;
/// let workload = Workload::new(model).expect("main", Bindings::new());
/// let session = AsyncSession::new(select("cpu")?.load(&workload, &mut |_, _| ())?);
/// let sum = session.run("main", vec![Tensor::from_f32([2], &[1.0, 2.0])?]);
/// assert_eq!(pollster::block_on(sum)?[0].to_f32(), [3.0]);
/// # Ok::<(), flowg_runtime::Error>(())
/// ```
#[derive(Clone)]
pub struct AsyncSession(mpsc::Sender<Job>);

impl AsyncSession {
    /// Starts the thread.
    pub fn new(mut session: Box<dyn Session>) -> Self {
        let (jobs, queue) = mpsc::channel();
        std::thread::spawn(move || work(&mut *session, &queue));
        Self(jobs)
    }

    fn ask<T, F: FnOnce(Reply<T>) -> Job>(&self, job: F) -> impl Future<Output = Result<T>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        // If the thread has gone, the reply is dropped, which the future reports.
        let _ = self.0.send(job(reply));
        async { answer.await.unwrap_or_else(|_| Err(Error::Device("the session's thread has panicked".into()))) }
    }

    /// As [`Session::run`]. Several runs are kept queued on a device that gains by it.
    pub fn run(&self, function: &str, inputs: Vec<Tensor>) -> impl Future<Output = Result<Vec<Tensor>>> + use<> {
        let function = function.to_owned();
        self.ask(|reply| Job::Run(function, inputs, reply))
    }

    /// As [`Session::run_resident`].
    pub fn run_resident(
        &self,
        function: &str,
        inputs: Vec<AnyTensor>,
    ) -> impl Future<Output = Result<Vec<AnyTensor>>> + use<> {
        let function = function.to_owned();
        self.with(move |session| session.run_resident(&function, &inputs))
    }

    /// Lends the session to `task`, after the runs asked for so far.
    pub fn with<T, F>(&self, task: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut dyn Session) -> Result<T> + Send + 'static,
    {
        self.ask(|reply| Job::Other(Box::new(|session| drop(reply.send(task(session))))))
    }
}

fn work(session: &mut dyn Session, queue: &mpsc::Receiver<Job>) {
    let mut in_flight = VecDeque::new();
    loop {
        let job = match in_flight.len() {
            0 => queue.recv().ok(),
            queued if queued < session.queue_depth() => queue.try_recv().ok(),
            _ => None,
        };
        match job {
            Some(Job::Run(function, inputs, reply)) => match session.submit(&function, &inputs) {
                Ok(()) => in_flight.push_back(reply),
                Err(error) => drop(reply.send(Err(error))),
            },
            Some(Job::Other(task)) => {
                in_flight.drain(..).for_each(|reply| answer(session, reply));
                task(session);
                let _ = session.drain();
            }
            None => match in_flight.pop_front() {
                Some(reply) => answer(session, reply),
                None => return,
            },
        }
    }
}

fn answer(session: &mut dyn Session, reply: Reply<Vec<Tensor>>) {
    let outputs = session.receive().and_then(|it| it.ok_or_else(|| Error::Device("the device lost a run".into())));
    let _ = reply.send(outputs);
}
