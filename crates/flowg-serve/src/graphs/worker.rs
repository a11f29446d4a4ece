//! The loop that runs a graph. Requests that have gathered during one run share the next, where their rows are independent.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;

use axum::http::StatusCode;
use flowg_ir::{Bindings, ErrorKind, Tensor};
use flowg_runtime::Error;

use super::batches::Stacking;
use super::interface::{Interface, MOST_OUTPUT_BYTES, Named, Task};
use super::sessions::Sessions;
use crate::jobs;
use crate::log::Log;
use crate::meter::charge;
use crate::refusal::Refusal;

pub(super) type Job = jobs::Job<Task, Named>;

fn dynamic_inputs(job: &Job) -> Option<(&[Tensor], &Bindings)> {
    if let Task::Dynamic(inputs, sizes) = &job.task { Some((inputs, sizes)) } else { None }
}

fn status(cause: &Error) -> StatusCode {
    use flowg_cpu::Error::{Assertion, Input, Memory, Size};
    match cause {
        Error::Input(_) | Error::Lux(_) | Error::Frontend(_) => StatusCode::BAD_REQUEST,
        Error::Cpu(Assertion(_) | Input(_) | Memory { .. } | Size(_)) => StatusCode::BAD_REQUEST,
        Error::Graph(cause) if cause.kind() != ErrorKind::Io => StatusCode::BAD_REQUEST,
        Error::Denied(_) | Error::Budget { .. } => StatusCode::FORBIDDEN,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

pub(super) struct Worker<'a> {
    pub(super) interface: &'a Interface,
    pub(super) stacking: Option<Stacking>,
    pub(super) sessions: Sessions,
    pub(super) log: &'a Log,
}

impl Worker<'_> {
    fn named(&self, results: Vec<Tensor>) -> Named {
        self.interface.outputs.iter().map(|(name, _)| name.clone()).zip(results).collect()
    }

    /// `first`, and the waiting jobs that can run with it.
    fn gather(&self, first: Job, waiting: &mut VecDeque<Job>) -> Vec<Job> {
        let mut batch = vec![first];
        let Some(stacking) = self.stacking.as_ref().filter(|_| dynamic_inputs(&batch[0]).is_some()) else {
            return batch;
        };
        for job in std::mem::take(waiting) {
            let (requests, sizes): (Vec<_>, Vec<_>) = batch.iter().filter_map(dynamic_inputs).unzip();
            let fits = dynamic_inputs(&job).is_some_and(|(inputs, own)| {
                let bytes: usize = sizes.into_iter().chain([own]).map(|sizes| self.interface.output_bytes(sizes)).sum();
                bytes <= MOST_OUTPUT_BYTES && stacking.fits(&requests, inputs)
            });
            if fits { batch.push(job) } else { waiting.push_back(job) }
        }
        batch
    }

    /// The outputs of each job, unless the run has failed. Then each runs alone, so that only those at fault are refused.
    fn run_together(&mut self, batch: &[Job]) -> Option<Vec<Vec<Tensor>>> {
        let (stacking, signature) =
            self.stacking.as_ref().zip(self.interface.signature.as_ref()).filter(|_| batch.len() > 1)?;
        let requests = Vec::from_iter(batch.iter().filter_map(dynamic_inputs).map(|(inputs, _)| inputs));
        let (inputs, before) = (stacking.stack(&requests).ok()?, self.sessions.runner.joules());
        let outputs = self.sessions.run_dynamic(&inputs, &signature.bind(&inputs, &Bindings::new()).ok()?);
        let shares = batch.iter().zip(&requests).map(|(job, request)| (&job.place.meter, stacking.rows(request)));
        charge(self.sessions.runner.joules() - before, shares);
        stacking.part(&outputs.ok()?, &requests).ok()
    }

    fn run_alone(&mut self, job: Job) -> Result<(), Error> {
        let before = self.sessions.runner.joules();
        let outputs = match &job.task {
            Task::Dynamic(inputs, sizes) => self.sessions.run_dynamic(inputs, sizes).map(|results| self.named(results)),
            Task::Specialized(given) => self.sessions.run(given),
        };
        charge(self.sessions.runner.joules() - before, [(&job.place.meter, 1)]);
        let cause = match outputs {
            Ok(outputs) => {
                job.end(Ok(outputs));
                return Ok(());
            }
            Err(cause) => cause,
        };
        job.end(Err(Refusal::new(status(&cause), &cause)));
        if jobs::is_final(&cause) {
            return Err(cause);
        } else if status(&cause).is_server_error() {
            self.log.write(format!("a request has failed: {cause}"));
        }
        Ok(())
    }

    /// Runs until nobody can send a job any more, or the model's file has changed.
    pub(super) fn work(mut self, queue: Receiver<Job>) -> Result<(), Error> {
        let mut waiting = VecDeque::new();
        while let Some(first) = waiting.pop_front().or_else(|| queue.recv().ok()) {
            waiting.extend(queue.try_iter());
            let mut batch = self.gather(first, &mut waiting);
            batch.retain(|job| !job.is_abandoned());
            match self.run_together(&batch) {
                Some(parts) => batch.into_iter().zip(parts).for_each(|(job, part)| job.end(Ok(self.named(part)))),
                None => batch.into_iter().try_for_each(|job| self.run_alone(job))?,
            }
        }
        Ok(())
    }
}
