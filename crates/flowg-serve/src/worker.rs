//! The loop that runs the model: it admits jobs as slots come free, and turns their tokens into text.

use std::collections::{HashMap, VecDeque};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use flowg_ir::ErrorKind;
use flowg_llm::{Decoder, Engine, Error, Sampling, Tokenizer};
use flowg_runtime::Session;
use tokio::sync::mpsc::UnboundedSender;

use crate::connections::Place;
use crate::stops::Stops;

/// What a request asks of the model.
pub(crate) struct Task {
    pub(crate) prompt: Vec<u32>,
    pub(crate) limit: usize,
    pub(crate) sampling: Sampling,
    pub(crate) stops: Stops,
    /// In order. They end the text as the model's own ends do, even if those are ignored.
    pub(crate) stop_tokens: Vec<u32>,
    pub(crate) ignores_ends: bool,
    /// It shares cached prefixes only with tasks that have the same.
    pub(crate) salt: [u8; blake3::OUT_LEN],
}

pub(crate) struct Job {
    pub(crate) task: Task,
    /// It holds at most one event for each token of the context, and closes when the client leaves.
    pub(crate) events: UnboundedSender<Event>,
    pub(crate) place: Place,
}

impl Job {
    /// The place is free by the time that the client hears of the end, and may ask again.
    fn end(self, last: Event) {
        drop(self.place);
        _ = self.events.send(last);
    }

    fn send(&self, text: String) {
        if !text.is_empty() {
            _ = self.events.send(Event::Text(text));
        }
    }
}

pub(crate) enum Event {
    Text(String),
    Done { reason: &'static str, usage: Usage },
    Failed(String),
}

/// Counts of tokens.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub(crate) prompt: usize,
    pub(crate) reused: usize,
    pub(crate) generated: usize,
}

struct Running<'t> {
    job: Job,
    decoder: Decoder<'t>,
    usage: Usage,
}

impl Running<'_> {
    /// Takes a token, and gives itself back unless the text has ended.
    fn take(mut self, token: u32, tokenizer: &Tokenizer, is_last: bool) -> Option<Self> {
        let task = &mut self.job.task;
        let is_end = tokenizer.is_end(token) && !task.ignores_ends || task.stop_tokens.binary_search(&token).is_ok();
        self.usage.generated += 1;
        let (mut text, mut is_stopped) =
            task.stops.push(&if is_end { String::new() } else { self.decoder.push(token) });
        if !(is_stopped || is_end || is_last) {
            self.job.send(text);
            return Some(self);
        }
        if !is_stopped {
            let (rest, found) = task.stops.push(&self.decoder.finish());
            (text, is_stopped) = (text + &rest + &task.stops.finish(), found);
        }
        self.job.send(text);
        self.job.end(Event::Done { reason: if is_stopped || is_end { "stop" } else { "length" }, usage: self.usage });
        None
    }
}

/// Steps in a row that may fail before the device is given up.
const MOST_FAILURES: usize = 3;

/// After so long without a request, the KV cache is given back to the device.
const IDLE: Duration = Duration::from_secs(600);

/// Whether the model's file has changed, which no further step can mend.
fn is_final(cause: &Error) -> bool {
    matches!(cause, Error::Runtime(flowg_runtime::Error::Graph(cause)) if cause.kind() == ErrorKind::Io)
}

/// Runs until nobody can send a job any more, or the device is lost.
pub(crate) fn work(
    mut engine: Engine,
    session: &mut dyn Session,
    tokenizer: &Tokenizer,
    queue: Receiver<Job>,
    report: &mut dyn FnMut(&str),
) -> Result<(), Error> {
    let (mut waiting, mut running) = (VecDeque::new(), HashMap::<usize, Running<'_>>::new());
    let mut failures = 0;
    loop {
        if running.is_empty() && waiting.is_empty() {
            let next = queue.recv_timeout(IDLE).or_else(|_| {
                if let Err(cause) = engine.release(session) {
                    report(&format!("the KV cache could not be given back: {cause}"));
                }
                queue.recv()
            });
            let Ok(job) = next else { return Ok(()) };
            waiting.push_back(job);
        }
        waiting.extend(queue.try_iter());
        waiting.retain(|job| !job.events.is_closed());
        running.extract_if(|_, running| running.job.events.is_closed()).for_each(|(slot, _)| engine.stop(slot));
        while running.len() < engine.slots()
            && let Some(job) = waiting.pop_front()
        {
            let Task { prompt, limit, sampling, salt, .. } = &job.task;
            match engine.start_salted(prompt, *limit, *sampling, salt) {
                Ok(started) => {
                    let usage = Usage { prompt: prompt.len(), reused: started.reused, generated: 0 };
                    running.insert(started.slot, Running { job, decoder: tokenizer.decoder(), usage });
                }
                Err(cause) => job.end(Event::Failed(cause.to_string())),
            }
        }
        let outputs = match engine.step(session) {
            Ok(outputs) => outputs,
            Err(cause) => {
                let fail = |job: Job| job.end(Event::Failed(cause.to_string()));
                running.drain().for_each(|(_, one)| fail(one.job));
                failures += 1;
                if failures == MOST_FAILURES || is_final(&cause) {
                    waiting.into_iter().chain(queue.try_iter()).for_each(fail);
                    return Err(cause);
                }
                report(&format!("the running requests have failed: {cause}"));
                continue;
            }
        };
        failures = if outputs.is_empty() { failures } else { 0 };
        for output in outputs {
            let Some(one) = running.remove(&output.slot) else { continue };
            match output.token {
                Ok(token) => match one.take(token, tokenizer, output.is_last) {
                    Some(one) => _ = running.insert(output.slot, one),
                    None => engine.stop(output.slot),
                },
                Err(cause) => one.job.end(Event::Failed(cause.to_string())),
            }
        }
    }
}
