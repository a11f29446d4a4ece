//! The second half of a step: from rows of logits on the device to tokens, and to their log probabilities.

use std::time::Instant;

use flowg_ir::Tensor;
use flowg_runtime::Session;

use super::step::{Step, WRITE_STEP, columns};
use super::store::Runs;
use super::{Engine, Job, Logprobs, Output};
use crate::entries::Entry;
use crate::entries::sampler::{self, Sampler};
use crate::model::{CHUNK, floats, ints, only};
use crate::{Error, Result};

/// A row of logits, and the sequence whose token at `position` it predicts.
#[derive(Clone, Copy)]
pub(super) struct Prediction {
    pub(super) slot: usize,
    pub(super) position: usize,
    pub(super) row: i32,
}

/// A token to be chosen.
struct Choice {
    prediction: Prediction,
    /// A row with the logits as the model gave them, if log probabilities are wanted.
    unadjusted: Option<i32>,
    /// Negative if the logits are not finite.
    token: i32,
}

impl Job {
    pub(super) fn adjusts_logits(&self) -> bool {
        self.sampling.penalizes() || !self.bias.is_empty() || self.withheld.1 > 0 || self.mask.is_some()
    }
}

fn rows(predictions: impl Iterator<Item = Prediction>) -> Result<Tensor> {
    let rows: Vec<_> = predictions.map(|prediction| prediction.row).collect();
    ints(&[rows.len()], &rows)
}

/// Submits runs, waits for all that are queued, and gives the outputs of those that have any.
fn complete(session: &mut dyn Session, runs: &Runs) -> Result<Vec<Vec<Tensor>>> {
    runs.iter().try_for_each(|(entry, inputs)| session.submit(entry.name(), inputs))?;
    let outputs = std::iter::from_fn(|| session.receive().transpose()).collect::<Result<Vec<_>, _>>()?;
    Ok(outputs.into_iter().filter(|outputs| !outputs.is_empty()).collect())
}

impl Engine {
    /// The choices that can be made now, with the runs that mask their logits. A sequence whose mask is not ready by the
    /// deadline, or that finds no spare row, keeps its logits for a later step.
    fn choices(&mut self, ready: &[usize], deadline: Instant, step: &mut Step) -> Result<Vec<Choice>> {
        let (mut predictions, words) = (std::mem::take(&mut step.checks), self.model.vocabulary().div_ceil(32));
        let own = |&slot: &usize| {
            let job = self.job(slot);
            Prediction { slot, position: job.sequence.text.tokens.len(), row: job.row() }
        };
        predictions.extend(ready.iter().map(own));
        let (mut choices, mut masked, mut masks) = (Vec::new(), Vec::new(), Vec::new());
        for prediction @ Prediction { slot, row, .. } in predictions {
            let job = self.job(slot);
            let mask = match job.mask.as_ref().map(|mask| mask.bits(deadline)) {
                None => None,
                Some(None) => continue,
                Some(Some(Ok(bits))) => Some(bits),
                Some(Some(Err(cause))) => {
                    step.outputs.push(Output::failure(slot, cause));
                    self.stop(slot);
                    continue;
                }
            };
            let mut unadjusted = job.logprobs.map(|_| row);
            if unadjusted.is_some() && job.adjusts_logits() {
                let Some(spare) = step.spare.next() else { continue };
                step.runs.push((Entry::CopyLogits, columns(&[[row, spare]])?));
                unadjusted = Some(spare);
            }
            if let Some(bits) = mask {
                masked.push(prediction);
                masks.extend(bits[..words].iter().map(|&word| word as i32));
            }
            choices.push(Choice { prediction, unadjusted, token: -1 });
        }
        if !masked.is_empty() {
            let masks = ints(&[masked.len(), words], &masks)?;
            step.runs.push((Entry::Mask, vec![rows(masked.into_iter())?, masks]));
        }
        Ok(choices)
    }

    fn penalize(&self, choices: &[Choice], runs: &mut Runs) -> Result<()> {
        let mut all = Vec::new();
        for Prediction { slot, position, row } in choices.iter().map(|choice| choice.prediction) {
            let job = self.job(slot);
            let mut penalties = job.sampling.penalties(&job.sequence.text.tokens[..position], job.prompt);
            let banned = job.withheld.0.iter().filter(|_| position - job.prompt < job.withheld.1);
            let biases = job.bias.iter().copied().chain(banned.map(|&token| (token, f32::NEG_INFINITY)));
            biases.for_each(|(token, bias)| penalties.entry(token).or_insert([1.0, 0.0])[1] -= bias);
            all.extend(penalties.into_iter().map(|(token, amounts)| ([row, token as i32], amounts)));
        }
        all.resize(all.len().next_multiple_of(WRITE_STEP), ([-1, 0], [1.0, 0.0]));
        for part in all.chunks(CHUNK) {
            let mut inputs = columns(&part.iter().map(|(place, _)| *place).collect::<Vec<_>>())?;
            for column in 0..2 {
                inputs
                    .push(floats(&[part.len()], &part.iter().map(|(_, amounts)| amounts[column]).collect::<Vec<_>>())?);
            }
            runs.push((Entry::Penalize, inputs));
        }
        Ok(())
    }

    fn sampler_inputs(&self, sampler: Sampler, choices: &[Choice]) -> Result<Vec<Tensor>> {
        let predictions = || choices.iter().map(|choice| choice.prediction);
        let mut inputs = vec![rows(predictions())?];
        if sampler != Sampler::Best {
            let jobs = || predictions().map(|Prediction { slot, position, .. }| (self.job(slot), position));
            let keys = jobs().flat_map(|(job, position)| job.sampling.key(position - job.prompt));
            inputs.push(ints(&[choices.len(), 2], &keys.collect::<Vec<_>>())?);
            let settings = jobs().flat_map(|(job, _)| sampler::settings(&job.sampling));
            inputs.push(floats(&[choices.len(), 4], &settings.collect::<Vec<_>>())?);
        }
        Ok(inputs)
    }

    fn sample(&self, session: &mut dyn Session, choices: &mut [Choice], runs: &mut Runs) -> Result<()> {
        let sampler = |choice: &Choice| Sampler::of(&self.job(choice.prediction.slot).sampling);
        choices.sort_by_key(|choice| (sampler(choice) as usize, choice.prediction.slot, choice.prediction.position));
        for same in choices.chunk_by(|a, b| sampler(a) == sampler(b)) {
            runs.push((Entry::Sample(sampler(&same[0])), self.sampler_inputs(sampler(&same[0]), same)?));
        }
        let mut choices = choices.iter_mut();
        for outputs in complete(session, runs)? {
            only(Some(outputs))?
                .to_i32()
                .into_iter()
                .zip(&mut choices)
                .for_each(|(token, choice)| choice.token = token);
        }
        Ok(())
    }

    /// The log probabilities of some tokens, each under a prediction.
    fn score(&self, session: &mut dyn Session, scored: &[(Prediction, i32)]) -> Result<Vec<Logprobs>> {
        if scored.is_empty() {
            return Ok(Vec::new());
        }
        let inputs: Vec<_> = scored.iter().map(|&(prediction, token)| [prediction.row, token]).collect();
        let outputs = session.run(Entry::Score.name(), &columns(&inputs)?)?;
        let (chosen, tokens, values) = (outputs[0].to_f32(), outputs[1].to_i32(), outputs[2].to_f32());
        let top: Vec<_> = tokens.into_iter().map(|token| token as u32).zip(values).collect();
        let rows = chosen.into_iter().zip(top.chunks(top.len() / scored.len())).zip(scored);
        let logprobs = rows.map(|((chosen, top), (prediction, _))| {
            let wanted = self.job(prediction.slot).logprobs.unwrap_or(0);
            Logprobs { chosen, top: top.iter().copied().take(wanted).collect() }
        });
        Ok(logprobs.collect())
    }

    /// Gives a token to each sequence that is `ready` and can have one, and one more for each of its guesses that holds.
    pub(super) fn choose(
        &mut self,
        session: &mut dyn Session,
        ready: &[usize],
        deadline: Instant,
        step: &mut Step,
    ) -> Result<()> {
        let mut choices = self.choices(ready, deadline, step)?;
        self.penalize(&choices, &mut step.runs)?;
        self.sample(session, &mut choices, &mut step.runs)?;

        step.scored.retain(|prediction| self.slots[prediction.slot].is_some());
        let given = |&known: &Prediction| (known, self.job(known.slot).sequence.text.tokens[known.position] as i32);
        let chosen = |it: &Choice| Some((Prediction { row: it.unadjusted?, ..it.prediction }, it.token));
        let scored: Vec<_> = step.scored.iter().map(given).chain(choices.iter().filter_map(chosen)).collect();
        let mut scores = self.score(session, &scored)?.into_iter();
        for (prediction, logprobs) in step.scored.iter().zip(&mut scores) {
            self.job_mut(prediction.slot).prompt_logprobs.get_or_insert_default().push(logprobs);
        }
        for own in choices.chunk_by(|a, b| a.prediction.slot == b.prediction.slot) {
            let tokens = own.iter().map(|choice| (choice.token, choice.unadjusted.and_then(|_| scores.next())));
            self.accept(own[0].prediction.slot, tokens.collect(), &mut step.outputs);
        }
        Ok(())
    }

    /// Gives a sequence the tokens that were chosen for it, up to the first that is not what was guessed.
    fn accept(&mut self, slot: usize, chosen: Vec<(i32, Option<Logprobs>)>, outputs: &mut Vec<Output>) {
        let job = self.slots[slot].as_mut().expect("the slot is running");
        let (guesses, text) = (std::mem::take(&mut job.guesses), &mut job.sequence.text.tokens);
        text.truncate(text.len() - guesses.len());
        for (number, (token, logprobs)) in chosen.into_iter().enumerate() {
            let Ok(token) = u32::try_from(token) else {
                self.store.release(&mut job.sequence);
                self.slots[slot] = None;
                return outputs.push(Output::failure(slot, Error::NotFinite));
            };
            job.sequence.fed = job.sequence.text.tokens.len();
            job.sequence.text.tokens.push(token);
            (job.mask, job.last_run) = (job.mask.take().map(|mask| mask.after(token)), number);
            let (is_last, was_drafted) = (job.is_complete(), guesses.get(number) == Some(&token));
            let prompt_logprobs = job.prompt_logprobs.take().unwrap_or_default();
            outputs.push(Output { slot, token: Ok(token), is_last, logprobs, prompt_logprobs, was_drafted });
            if !was_drafted {
                break;
            }
        }
        if job.is_complete() {
            self.stop(slot);
        }
    }
}
