//! The loop that runs the model: it gives slots to choices as they come free, and hands each its tokens.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use flowg_llm::{DraftModel, Engine, Error, Output, Tokenizer};
use flowg_runtime::Session;

use super::job::Job;
use super::sequence::{Sequence, conclude};
use crate::jobs::{MOST_FAILURES, is_final};
use crate::log::Log;
use crate::meter::Consumption;
use crate::refusal::Refusal;

/// After so long without a request, the KV cache is given back to the device.
const IDLE: Duration = Duration::from_secs(600);

struct Scheduler<'t> {
    engine: Engine,
    tokenizer: &'t Tokenizer,
    /// Choices by their numbers in their jobs.
    waiting: VecDeque<(Rc<Job>, usize)>,
    /// By slot.
    running: HashMap<usize, Sequence<'t>>,
}

impl Scheduler<'_> {
    /// Queues the first copy of each prompt. The others follow once that is prefilled, so that they find it in the KV cache.
    fn enqueue(&mut self, job: Job) {
        let job = Rc::new(job);
        self.waiting.extend((0..job.task.choices()).step_by(job.task.copies).map(|choice| (job.clone(), choice)));
    }

    fn drop_abandoned(&mut self) {
        self.waiting.retain(|(job, _)| !job.updates.is_closed());
        for (slot, _) in self.running.extract_if(|_, sequence| sequence.job.updates.is_closed()) {
            self.engine.stop(slot);
        }
    }

    fn fill_slots(&mut self) {
        while self.running.len() < self.engine.slots()
            && let Some((job, choice)) = self.waiting.pop_front()
        {
            let mut request = job.task.requests[choice / job.task.copies].clone();
            request.sampling.seed = request.sampling.seed.wrapping_add((choice % job.task.copies) as u64);
            match self.engine.submit(request) {
                Ok(started) => {
                    _ = self.running.insert(started.slot, Sequence::new(job, choice, started, self.tokenizer))
                }
                Err(cause) => conclude(job, Err(Refusal::failed(&cause))),
            }
        }
    }

    fn deliver(&mut self, output: Output) {
        let Some(mut sequence) = self.running.remove(&output.slot) else { return };
        let token = match output.token {
            Ok(token) => token,
            // Its grammar has proved too costly, or to have no way on.
            Err(cause @ Error::Input(_)) => return conclude(sequence.job, Err(cause.into())),
            Err(cause) => return conclude(sequence.job, Err(Refusal::failed(&cause))),
        };
        if sequence.is_prefilling() {
            sequence.score_prompt(output.prompt_logprobs);
            let (job, first) = (&sequence.job, sequence.choice);
            if first.is_multiple_of(job.task.copies) {
                (first + 1..first + job.task.copies)
                    .rev()
                    .for_each(|copy| self.waiting.push_front((job.clone(), copy)));
            }
        }
        match sequence.take(token, output.logprobs, output.is_last) {
            Some(sequence) => _ = self.running.insert(output.slot, sequence),
            None => self.engine.stop(output.slot),
        }
    }
}

/// Runs until nobody can send a job any more, or the device is lost.
pub(super) fn work(
    engine: Engine,
    mut draft: Option<DraftModel>,
    session: &mut dyn Session,
    tokenizer: &Tokenizer,
    queue: Receiver<Job>,
    log: &Log,
) -> Result<(), Error> {
    let mut scheduler = Scheduler { engine, tokenizer, waiting: VecDeque::new(), running: HashMap::new() };
    let (mut failures, mut consumption) = (0, Consumption::of(session));
    loop {
        if scheduler.running.is_empty() && scheduler.waiting.is_empty() {
            let next = queue.recv_timeout(IDLE).or_else(|_| {
                let released = scheduler.engine.release(session);
                if let Err(cause) = released.and(draft.as_mut().map_or(Ok(()), DraftModel::release)) {
                    log.write(format!("the KV cache could not be given back: {cause}"));
                }
                queue.recv()
            });
            let Ok(job) = next else { return Ok(()) };
            scheduler.enqueue(job);
        }
        queue.try_iter().for_each(|job| scheduler.enqueue(job));
        scheduler.drop_abandoned();
        scheduler.fill_slots();
        let stepped = scheduler.engine.step_with(session, draft.as_mut());
        consumption.share(session, scheduler.running.values().map(|sequence| (&sequence.job.place.meter, 1)));
        match stepped {
            Ok(outputs) => {
                failures = if outputs.is_empty() { failures } else { 0 };
                outputs.into_iter().for_each(|output| scheduler.deliver(output));
            }
            Err(cause) => {
                let fail = |job| conclude(job, Err(Refusal::failed(&cause)));
                scheduler.running.drain().for_each(|(_, sequence)| fail(sequence.job));
                failures += 1;
                if failures == MOST_FAILURES || matches!(&cause, Error::Runtime(cause) if is_final(cause)) {
                    scheduler
                        .waiting
                        .into_iter()
                        .map(|(job, _)| job)
                        .chain(queue.try_iter().map(Rc::new))
                        .for_each(fail);
                    return Err(cause);
                }
                log.write(format!("the running requests have failed: {cause}"));
            }
        }
    }
}
