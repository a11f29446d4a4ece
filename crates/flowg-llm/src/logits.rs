//! The logits after every token of a given sequence.

use flowg_ir::Tensor;
use flowg_runtime::{Session, Workload};

use crate::entries::Entry;
use crate::model::{CHUNK, feed, finite, only};
use crate::{LanguageModel, Result};

/// The job of scoring a sequence. See the [crate's example](crate).
pub struct Logits {
    workload: Workload,
    entry: Entry,
    tokens: Vec<u32>,
    batch: usize,
}

impl Logits {
    /// Checks the tokens. They will be fed `batch` at a time, or 512 if that is less; 1 takes the decode path.
    pub fn new(model: &LanguageModel, tokens: &[u32], batch: usize) -> Result<Self> {
        let context = model.context(tokens.len());
        model.check(tokens, context)?;
        let entry = if batch <= 1 { Entry::Step } else { Entry::Logits };
        let batch = batch.clamp(1, CHUNK.min(tokens.len()));
        Ok(Self { workload: model.workload(context, &[(entry, batch)])?, entry, tokens: tokens.into(), batch })
    }

    /// What to load for it.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    /// Runs it on a session of its workload, giving one f32 `[tokens, vocabulary]` tensor for each batch.
    pub fn run<'a>(&'a self, session: &'a mut dyn Session) -> impl Iterator<Item = Result<Tensor>> + 'a {
        self.tokens.chunks(self.batch).enumerate().map(|(index, tokens)| {
            feed(session, self.entry, tokens, index * self.batch)?;
            finite(only(session.drain()?)?)
        })
    }
}
