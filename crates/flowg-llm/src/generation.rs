//! Continuing a prompt, token by token.

use flowg_runtime::{Session, Workload};

use crate::entries::Entry;
use crate::model::{chosen, feed};
use crate::{Engine, Error, LanguageModel, Prompt, Request, Result, Sampling};

/// The job of continuing a prompt. See the [crate's example](crate).
pub struct Generation {
    workload: Workload,
    prompt: Prompt,
    limit: usize,
    sampling: Sampling,
    /// For all but plain greedy decoding, which needs no host between its tokens.
    engine: Option<Engine>,
}

impl Generation {
    /// Checks the prompt. At most `limit` tokens will follow it.
    pub fn new(model: &LanguageModel, prompt: &[u32], limit: usize, sampling: Sampling) -> Result<Self> {
        Self::from_prompt(model, prompt.into(), limit, sampling)
    }

    /// The same for a prompt that may hold images.
    pub fn from_prompt(model: &LanguageModel, prompt: Prompt, limit: usize, sampling: Sampling) -> Result<Self> {
        let length = prompt.tokens().len();
        let context = model.context(length.saturating_add(limit));
        prompt.check(model, context)?;
        sampling.check()?;
        // The last token is never fed back, so it needs no position.
        let limit = limit.min(context - length + 1);
        let is_plain = sampling.is_greedy() && !sampling.penalizes() && !model.contract().takes_images || limit == 0;
        let engine = (!is_plain).then(|| Engine::only_for(model, [1, context, length], &sampling)).transpose()?;
        let workload = match &engine {
            Some(engine) => engine.workload().clone(),
            None => model.workload(context, &[(Entry::Prompt, length), (Entry::Greedy, 1)][..limit.min(2)])?,
        };
        Ok(Self { workload, prompt, limit, sampling, engine })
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
        let (mut engine, mut decoding) = (self.engine.clone(), Decoding::new(self.limit.saturating_sub(1)));
        (0..self.limit).map(move |index| match (&mut engine, index) {
            (None, 0) => {
                feed(session, Entry::Prompt, self.prompt.tokens(), 0)?;
                chosen(session.drain()?)
            }
            (None, _) => decoding.next(session),
            (Some(engine), _) => {
                if index == 0 {
                    engine.submit(Request::new(self.prompt.clone(), self.limit, self.sampling))?;
                }
                let failed = || Err(Error::Input("the generation has already failed".into()));
                engine.tokens_of_one(session, None).next().unwrap_or_else(failed)
            }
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
            session.submit(Entry::Greedy.name(), &[])?;
            (self.unsubmitted, self.queued) = (self.unsubmitted - 1, self.queued + 1);
        }
        self.queued = self.queued.saturating_sub(1);
        chosen(session.receive()?)
    }
}
