//! What a request asks of the model's thread, and what comes back.

use std::time::Duration;

use flowg_llm::reply::{Piece, Reply};
use flowg_llm::{Logprobs, Request, Stops};
use tokio::sync::mpsc::UnboundedSender;

use crate::admission::Place;
use crate::refusal::Checked;

/// What ends a text, beside its limit.
pub(super) struct Ends {
    pub(super) stops: Stops,
    /// In order. They end the text as the model's own ends do, even if those are ignored.
    pub(super) tokens: Vec<u32>,
    pub(super) ignores_own: bool,
}

/// Each copy of each request is a *choice*. They are numbered by request, and then by copy.
pub(super) struct Task {
    /// With a limit of 0, the prompt is only scored.
    pub(super) requests: Vec<Request>,
    pub(super) copies: usize,
    pub(super) ends: Ends,
    pub(super) reply: Reply,
    /// If not, a choice ends where its second call would begin.
    pub(super) allows_parallel_calls: bool,
}

impl Task {
    pub(super) fn choices(&self) -> usize {
        self.requests.len() * self.copies
    }
}

pub(super) struct Job {
    pub(super) task: Task,
    /// It holds at most one update for each token, and closes when the client leaves.
    pub(super) updates: UnboundedSender<Checked<Update>>,
    pub(super) place: Place,
}

#[derive(Clone, PartialEq)]
pub(super) enum Finish {
    /// A token has ended it.
    End,
    /// This stop string has.
    Stop(String),
    Length,
    Context,
}

/// What a choice has taken so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    /// Counts of tokens.
    pub(super) prompt: usize,
    pub(super) cached: usize,
    pub(super) generated: usize,
    pub(super) reasoning: usize,
    /// From its start in a slot to its first token, and from there to its last.
    pub(super) prefill: Duration,
    pub(super) decode: Duration,
}

/// What has become of a choice since its last update.
#[derive(Default)]
pub(super) struct Update {
    pub(super) choice: usize,
    pub(super) pieces: Vec<Piece>,
    /// Its tokens, if log probabilities were asked for.
    pub(super) tokens: Vec<(u32, Logprobs)>,
    /// In its first update, if they were asked for.
    pub(super) prompt_logprobs: Vec<Logprobs>,
    pub(super) usage: Usage,
    pub(super) finish: Option<Finish>,
}
