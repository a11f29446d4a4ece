//! Speculative decoding: guesses at a sequence's next tokens, all of which one run then checks.
//!
//! The token after each guess is chosen as it would have been anyway, with the noise of its own position, and a guess
//! holds if it is that token. So speculation changes no token, and a draft model that shares the noise is right more often.

use flowg_runtime::{Session, Workload};

use super::{Engine, Job, Request};
use crate::cache::PAGE;
use crate::{Error, LanguageModel, Result};

/// The most tokens in a run that checks guesses. A run of more would cost more than most guesses gain.
pub(super) const CHECKED: usize = 16;
/// The fewest tokens that must repeat before what followed them is a guess.
const LEAST_MATCH: usize = 4;

/// What followed the longest earlier occurrence of the text's end. The longer that is, the more is guessed.
fn looked_up(tokens: &[u32], most: usize) -> Vec<u32> {
    let matched = |end: usize| {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        pairs.take(CHECKED).take_while(|(a, b)| a == b).count()
    };
    let best = (LEAST_MATCH..tokens.len()).map(|end| (matched(end), end)).max();
    let Some((length, end)) = best.filter(|&(length, _)| length >= LEAST_MATCH) else { return Vec::new() };
    tokens[end..].iter().copied().cycle().take(most.min((1 << length.ilog2()) - 1)).collect()
}

/// A small model that guesses for a large one with the same tokens, for [`Engine::step_with`].
pub struct DraftModel {
    engine: Engine,
    session: Box<dyn Session>,
}

impl DraftModel {
    /// Checks that `model` suits `target`, and has `load` put it on a device.
    pub fn new<E: From<Error>>(
        model: &LanguageModel,
        target: &Engine,
        load: impl FnOnce(&Workload) -> Result<Box<dyn Session>, E>,
    ) -> Result<Self, E> {
        if !target.can_speculate() {
            return Err(target
                .model
                .refusal("it checks no drafts: it is recurrent or compiled, or they are off")
                .into());
        } else if model.is_recurrent() {
            return Err(model.refusal("it is recurrent, so it cannot take back a wrong draft").into());
        }
        let [own, other] = [model, &target.model].map(|model| model.model().metadata().texts("tokenizer.ggml.tokens"));
        // Models of one family differ in the special tokens at the end of their vocabularies.
        let pairs = own.unwrap_or_default().iter().zip(other.unwrap_or_default());
        if pairs.clone().filter(|(a, b)| a != b).count() > pairs.len() / 20 {
            let cause = format!("it has other tokens than {}, so it cannot draft for it", target.model.model().name());
            return Err(model.refusal(cause).into());
        }
        let engine = Engine::new(&model.clone().with_speculation(0), Some(target.slots().min(CHECKED / 2)))?;
        Ok(Self { session: load(engine.workload())?, engine })
    }

    /// Its KV cache keeps each text from step to step, as it keeps any prefix. A text that it cannot take gets no guess.
    fn guesses(&mut self, wanted: &[(&Job, usize)]) -> Result<Vec<Vec<u32>>> {
        let mut start = |&(job, most): &(&Job, usize)| {
            let text = &job.sequence.text;
            let mut request = Request::new(text.clone(), most.min(job.last_run + 3), job.sampling);
            (request.salt, request.generated) = (job.sequence.salt.clone(), text.tokens.len() - job.prompt);
            self.engine.submit(request).ok().map(|started| started.slot)
        };
        let slots: Vec<_> = wanted.iter().map(&mut start).collect();
        let mut guesses = vec![Vec::new(); self.engine.slots()];
        while self.engine.running() > 0 {
            for output in self.engine.step(&mut *self.session)? {
                guesses[output.slot].extend(output.token.ok());
            }
        }
        Ok(slots
            .into_iter()
            .map(|slot| slot.map_or_else(Vec::new, |slot| std::mem::take(&mut guesses[slot])))
            .collect())
    }

    /// As [`Engine::release`].
    pub fn release(&mut self) -> Result<()> {
        self.engine.release(&mut *self.session)
    }
}

impl Job {
    /// How many guesses it could use. They stay within the page that it holds already.
    fn room_for_guesses(&self) -> usize {
        let length = self.sequence.text.tokens.len();
        let needs_host = self.mask.is_some() || self.logprobs.is_some() && self.adjusts_logits();
        if needs_host || length == self.prompt {
            return 0;
        }
        (self.prompt + self.limit - length - 1).min(length.next_multiple_of(PAGE) - length)
    }
}

impl Engine {
    fn can_speculate(&self) -> bool {
        self.speculation > 0
    }

    /// Puts guesses behind the texts of the sequences that are `decoding`.
    pub(super) fn draft(&mut self, decoding: &[usize], model: Option<&mut DraftModel>) -> Result<()> {
        let share = (CHECKED / decoding.len().max(1)).saturating_sub(1).min(self.speculation);
        let rooms = decoding.iter().map(|&slot| (slot, self.job(slot).room_for_guesses().min(share)));
        let (slots, wanted): (Vec<_>, Vec<_>) =
            rooms.filter(|&(_, most)| most > 0).map(|(slot, most)| (slot, (self.job(slot), most))).unzip();
        let guesses = match model {
            Some(model) => model.guesses(&wanted)?,
            None => wanted.iter().map(|(job, most)| looked_up(&job.sequence.text.tokens, *most)).collect(),
        };
        let vocabulary = self.model.vocabulary();
        for (slot, guesses) in slots.into_iter().zip(guesses) {
            let known = guesses.into_iter().take_while(|&token| (token as usize) < vocabulary);
            let job = self.job_mut(slot);
            job.guesses = known.collect();
            job.sequence.text.tokens.extend(&job.guesses);
        }
        Ok(())
    }
}
