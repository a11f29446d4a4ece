//! The loop that runs the model: it admits jobs as slots come free, and turns their tokens into text.

use std::collections::{HashMap, VecDeque};
use std::sync::mpsc::Receiver;

use anyhow::Result;
use flowg_llm::{Decoder, Engine, Sampling, Tokenizer};
use flowg_runtime::Session;
use tokio::sync::mpsc::UnboundedSender;

use super::stops::Stops;

pub(super) struct Job {
    pub(super) prompt: Vec<u32>,
    pub(super) limit: usize,
    pub(super) sampling: Sampling,
    pub(super) stops: Stops,
    /// It holds at most one event for each token of the context, and closes when the client leaves.
    pub(super) events: UnboundedSender<Event>,
}

pub(super) enum Event {
    Text(String),
    Done { reason: &'static str, usage: Usage },
    Failed(String),
}

/// Counts of tokens.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    pub(super) prompt: usize,
    pub(super) reused: usize,
    pub(super) generated: usize,
}

struct Running<'t> {
    job: Job,
    decoder: Decoder<'t>,
    usage: Usage,
}

impl Running<'_> {
    fn send(events: &UnboundedSender<Event>, text: String) {
        if !text.is_empty() {
            _ = events.send(Event::Text(text));
        }
    }

    /// Takes a token, and gives itself back unless the text has ended.
    fn take(mut self, token: u32, is_end: bool, is_last: bool) -> Option<Self> {
        self.usage.generated += 1;
        let (text, mut is_stopped) =
            self.job.stops.push(&if is_end { String::new() } else { self.decoder.push(token) });
        Self::send(&self.job.events, text);
        if !(is_stopped || is_end || is_last) {
            return Some(self);
        }
        let Job { mut stops, events, .. } = self.job;
        if !is_stopped {
            let (text, found) = stops.push(&self.decoder.finish());
            Self::send(&events, text + &stops.finish());
            is_stopped = found;
        }
        _ = events
            .send(Event::Done { reason: if is_stopped || is_end { "stop" } else { "length" }, usage: self.usage });
        None
    }
}

/// Steps in a row that may fail before the device is given up.
const MOST_FAILURES: usize = 3;

/// Runs until the device is lost.
pub(super) fn work(
    mut engine: Engine,
    session: &mut dyn Session,
    tokenizer: &Tokenizer,
    queue: &Receiver<Job>,
) -> Result<()> {
    let (mut waiting, mut running) = (VecDeque::new(), HashMap::<usize, Running<'_>>::new());
    let mut failures = 0;
    loop {
        if running.is_empty() && waiting.is_empty() {
            waiting.push_back(queue.recv()?);
        }
        waiting.extend(queue.try_iter());
        waiting.retain(|job| !job.events.is_closed());
        running.extract_if(|_, running| running.job.events.is_closed()).for_each(|(slot, _)| engine.stop(slot));
        while running.len() < engine.slots()
            && let Some(job) = waiting.pop_front()
        {
            match engine.start(&job.prompt, job.limit, job.sampling) {
                Ok(started) => {
                    let usage = Usage { prompt: job.prompt.len(), reused: started.reused, generated: 0 };
                    running.insert(started.slot, Running { job, decoder: tokenizer.decoder(), usage });
                }
                Err(cause) => _ = job.events.send(Event::Failed(cause.to_string())),
            }
        }
        let outputs = match engine.step(session) {
            Ok(outputs) => outputs,
            Err(cause) => {
                running.drain().for_each(|(_, one)| _ = one.job.events.send(Event::Failed(cause.to_string())));
                failures += 1;
                anyhow::ensure!(failures < MOST_FAILURES, cause);
                crate::terminal::note(format!("the running requests have failed: {cause}"));
                continue;
            }
        };
        failures = if outputs.is_empty() { failures } else { 0 };
        for output in outputs {
            let Some(one) = running.remove(&output.slot) else { continue };
            match output.token {
                Ok(token) => match one.take(token, tokenizer.is_end(token), output.is_last) {
                    Some(one) => _ = running.insert(output.slot, one),
                    None => engine.stop(output.slot),
                },
                Err(cause) => _ = one.job.events.send(Event::Failed(cause.to_string())),
            }
        }
    }
}
