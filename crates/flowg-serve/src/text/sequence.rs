//! One choice while it is generated: its tokens become updates, until something ends it.

use std::rc::Rc;
use std::time::Instant;

use flowg_llm::reply::{Parser, Piece};
use flowg_llm::{Logprobs, Started, Stops, Tokenizer};

use super::job::{Finish, Job, Update, Usage};
use crate::meter::Pace;
use crate::refusal::Checked;

/// Sends the last that is heard of a choice. If it is the job's last, the place is free by then, so the client may ask again.
pub(super) fn conclude(job: Rc<Job>, last: Checked<Update>) {
    if last.as_ref().is_err_and(|refusal| refusal.status.is_server_error()) {
        job.place.meter.fail();
    }
    let updates = job.updates.clone();
    drop(job);
    _ = updates.send(last);
}

/// Gathers pieces for the next update, up to a stop string in the content or a call too many.
struct Outbox {
    update: Update,
    stops: Stops,
    calls_left: usize,
}

impl Outbox {
    fn add_content(&mut self, text: String) {
        self.update.pieces.extend((!text.is_empty()).then_some(Piece::Content(text)));
    }

    fn release_held(&mut self) {
        let held = self.stops.finish();
        self.add_content(held);
    }

    fn add(&mut self, pieces: Vec<Piece>) -> Option<Finish> {
        for piece in pieces {
            if let Piece::Content(text) = piece {
                let (certain, stop) = self.stops.push(&text);
                self.add_content(certain);
                match stop {
                    Some(stop) => return Some(Finish::Stop(stop)),
                    None => continue,
                }
            }
            self.release_held();
            if matches!(piece, Piece::Call(_)) {
                let Some(left) = self.calls_left.checked_sub(1) else { return Some(Finish::End) };
                self.calls_left = left;
            }
            self.update.pieces.push(piece);
        }
        None
    }
}

pub(super) struct Sequence<'t> {
    pub(super) job: Rc<Job>,
    pub(super) choice: usize,
    tokenizer: &'t Tokenizer,
    parser: Parser<'t>,
    outbox: Outbox,
    usage: Usage,
    /// The limit that was asked for. The context may end it sooner.
    limit: usize,
    pace: Pace,
    start: Instant,
}

impl<'t> Sequence<'t> {
    pub(super) fn new(job: Rc<Job>, choice: usize, started: Started, tokenizer: &'t Tokenizer) -> Self {
        let (task, meter) = (&job.task, &job.place.meter);
        let request = &task.requests[choice / task.copies];
        let usage = Usage { prompt: request.prompt.tokens().len(), cached: started.reused, ..Usage::default() };
        if choice.is_multiple_of(task.copies) {
            meter.prompt(usage.prompt, usage.cached);
        }
        let calls_left = if task.allows_parallel_calls { usize::MAX } else { 1 };
        let outbox = Outbox { update: Update::default(), stops: task.ends.stops.clone(), calls_left };
        let (parser, limit, pace) = (task.reply.parser(tokenizer), request.limit, meter.pace());
        Self { job, choice, tokenizer, parser, outbox, usage, limit, pace, start: Instant::now() }
    }

    pub(super) fn is_prefilling(&self) -> bool {
        self.usage.generated == 0
    }

    pub(super) fn score_prompt(&mut self, logprobs: Vec<Logprobs>) {
        self.outbox.update.prompt_logprobs = logprobs;
    }

    fn count(&mut self) {
        let elapsed = self.start.elapsed();
        match self.is_prefilling() {
            true => self.usage.prefill = elapsed,
            false => self.usage.decode = elapsed - self.usage.prefill,
        }
        self.usage.generated += usize::from(self.limit > 0);
        self.pace.tokens(usize::from(self.limit > 0));
    }

    /// Takes a token, and gives itself back unless the text has ended.
    pub(super) fn take(mut self, token: u32, logprobs: Option<Logprobs>, is_last: bool) -> Option<Self> {
        self.count();
        if self.limit == 0 {
            return self.end(Finish::Length);
        }
        self.outbox.update.tokens.extend(logprobs.map(|logprobs| (token, logprobs)));
        let ends = &self.job.task.ends;
        if self.tokenizer.is_end(token) && !ends.ignores_own || ends.tokens.binary_search(&token).is_ok() {
            return self.end(Finish::End);
        }
        let was_reasoning = self.parser.is_reasoning();
        if let Some(finish) = self.outbox.add(self.parser.push(token)) {
            let update = Update { choice: self.choice, usage: self.usage, finish: Some(finish), ..self.outbox.update };
            conclude(self.job, Ok(update));
            return None;
        }
        self.usage.reasoning += usize::from(was_reasoning || self.parser.is_reasoning());
        if is_last {
            let finish = if self.usage.generated < self.limit { Finish::Context } else { Finish::Length };
            return self.end(finish);
        }
        if !self.outbox.update.pieces.is_empty() || self.usage.generated == 1 {
            let update = Update { choice: self.choice, usage: self.usage, ..std::mem::take(&mut self.outbox.update) };
            _ = self.job.updates.send(Ok(update));
        }
        Some(self)
    }

    /// Ends it with all that was held back.
    fn end(self, finish: Finish) -> Option<Self> {
        let Self { job, choice, parser, mut outbox, usage, .. } = self;
        let finish = outbox.add(parser.finish(finish != Finish::End)).unwrap_or(finish);
        outbox.release_held();
        conclude(job, Ok(Update { choice, usage, finish: Some(finish), ..outbox.update }));
        None
    }
}
