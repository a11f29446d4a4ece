//! Continuing a prompt, token by token.

use flowg_runtime::{Session, Workload};

use crate::entries::{GREEDY, LAST_LOGITS, PROMPT, STEP};
use crate::model::{chosen, feed, only};
use crate::{LanguageModel, Result, Sampling};

/// The job of continuing a prompt. See the [crate's example](crate).
pub struct Generation {
    workload: Workload,
    prompt: Vec<u32>,
    limit: usize,
    sampling: Sampling,
}

impl Generation {
    /// Checks the prompt. At most `limit` tokens will follow it.
    pub fn new(model: &LanguageModel, prompt: &[u32], limit: usize, sampling: Sampling) -> Result<Self> {
        let context = model.context(prompt.len().saturating_add(limit));
        model.check(prompt, context)?;
        sampling.check()?;
        // The last token is never fed back, so it needs no position.
        let limit = limit.min(context - prompt.len() + 1);
        let [first, later] = if sampling.is_greedy() { [PROMPT, GREEDY] } else { [LAST_LOGITS, STEP] };
        let workload = model.workload(context, &[(first, prompt.len()), (later, 1)][..limit.min(2)])?;
        Ok(Self { workload, prompt: prompt.into(), limit, sampling })
    }

    /// What to load for it.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    /// The most tokens that it gives: fewer than were asked for if the context is too short for them.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Runs it on a session of its workload. The caller stops at a token that ends the text, or at an error.
    pub fn run<'a>(&'a self, session: &'a mut dyn Session) -> impl Iterator<Item = Result<u32>> + 'a {
        let (mut token, mut decoding) = (0, Decoding::new(self.limit.saturating_sub(1)));
        (0..self.limit).map(move |index| {
            token = match (self.sampling.is_greedy(), index) {
                (true, 0) => {
                    feed(session, PROMPT, &self.prompt, 0)?;
                    chosen(session.drain()?)?
                }
                (true, _) => decoding.next(session)?,
                (false, _) => {
                    match index {
                        0 => feed(session, LAST_LOGITS, &self.prompt, 0)?,
                        _ => feed(session, STEP, &[token], self.prompt.len() + index - 1)?,
                    }
                    self.sampling.draw(&only(session.drain()?)?.to_f32(), index)?
                }
            };
            Ok(token)
        })
    }
}

/// Greedy decoding that keeps the device's queue full, without ever running past a given number of tokens.
pub(crate) struct Decoding {
    unsubmitted: usize,
    queued: usize,
}

impl Decoding {
    pub(crate) fn new(tokens: usize) -> Self {
        Self { unsubmitted: tokens, queued: 0 }
    }

    pub(crate) fn next(&mut self, session: &mut dyn Session) -> Result<u32> {
        while self.unsubmitted > 0 && self.queued < session.queue_depth() {
            session.submit(GREEDY, &[])?;
            (self.unsubmitted, self.queued) = (self.unsubmitted - 1, self.queued + 1);
        }
        self.queued = self.queued.saturating_sub(1);
        chosen(session.receive()?)
    }
}
