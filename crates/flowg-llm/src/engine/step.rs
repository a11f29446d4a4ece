//! One step of an [`Engine`]: some of the waiting prompts, and one token of every other sequence with its guesses.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use flowg_ir::Tensor;
use flowg_runtime::Session;

use super::choose::Prediction;
use super::store::Runs;
use super::{DraftModel, Engine, Job, Output};
use crate::Result;
use crate::entries::Entry;
use crate::images::Token;
use crate::model::{CHUNK, ints};

/// Lists of writes are padded to a multiple of this, so that few sizes are ever recorded.
pub(super) const WRITE_STEP: usize = 64;
/// A step waits for masks during the first half of the device's work, but for no less than this.
const LEAST_PATIENCE: Duration = Duration::from_micros(200);

/// What the parts of a step pass on.
#[derive(Default)]
pub(super) struct Step {
    /// Those that have yet to be submitted.
    pub(super) runs: Runs,
    /// The rows of logits that are still spare.
    pub(super) spare: Range<i32>,
    /// The predictions at the places of guesses, and at those of a prompt's tokens that are scored.
    pub(super) checks: Vec<Prediction>,
    pub(super) scored: Vec<Prediction>,
    pub(super) outputs: Vec<Output>,
}

/// One tensor for each column of `rows`.
pub(super) fn columns<const N: usize>(rows: &[[i32; N]]) -> Result<Vec<Tensor>> {
    (0..N).map(|column| ints(&[rows.len()], &rows.iter().map(|row| row[column]).collect::<Vec<_>>())).collect()
}

impl Job {
    fn pending(&self) -> usize {
        self.sequence.text.tokens.len() - self.sequence.fed
    }

    pub(super) fn row(&self) -> i32 {
        self.sequence.row.map_or(-1, |row| row as i32)
    }

    /// The positions whose logits are yet to score the next token of the prompt.
    fn unscored(&self) -> Range<usize> {
        self.prompt_logprobs.as_ref().map_or(0..0, |scored| scored.len()..self.prompt - 1)
    }
}

/// The positions that a run takes from the sequence in a slot.
type Taken = (usize, Range<usize>);

impl Engine {
    pub(super) fn job(&self, slot: usize) -> &Job {
        self.slots[slot].as_ref().expect("the slot is running")
    }

    pub(super) fn job_mut(&mut self, slot: usize) -> &mut Job {
        self.slots[slot].as_mut().expect("the slot is running")
    }

    /// Gives each running sequence the memory for its pending tokens, and lists those that have it, the oldest first.
    /// Where memory runs out, the youngest give theirs up and wait. One that does not fit by itself fails.
    fn admit(&mut self, session: &mut dyn Session, step: &mut Step) -> Result<Vec<usize>> {
        let runs = &mut step.runs;
        let mut waiting: VecDeque<_> = (0..self.slots.len()).filter(|&slot| self.slots[slot].is_some()).collect();
        waiting.make_contiguous().sort_by_key(|&slot| self.job(slot).arrival);
        let (mut admitted, mut table) = (Vec::new(), Vec::new());
        while let Some(&slot) = waiting.front() {
            let job = self.slots[slot].as_mut().expect("the slot is running");
            // One that waits with its logits must stay in their row.
            if job.pending() == 0 {
                admitted.extend(waiting.pop_front());
                continue;
            }
            let Err(cause) = self.store.make_room(session, &job.sequence) else {
                self.store.claim(&mut job.sequence, runs, &mut table)?;
                admitted.extend(waiting.pop_front());
                continue;
            };
            match waiting.iter().skip(1).rfind(|&&other| self.job(other).sequence.holds_memory()) {
                Some(&youngest) => {
                    self.slots[youngest].iter_mut().for_each(|job| self.store.release(&mut job.sequence))
                }
                None if admitted.is_empty() => {
                    self.slots[slot].take().iter_mut().for_each(|job| self.store.release(&mut job.sequence));
                    step.outputs.push(Output::failure(slot, cause));
                    waiting.pop_front();
                }
                None => break,
            }
        }
        table.resize(table.len().next_multiple_of(WRITE_STEP), [-1, 0, 0]);
        table.chunks(CHUNK).try_for_each(|rows| columns(rows).map(|inputs| runs.push((Entry::MapPages, inputs))))?;
        Ok(admitted)
    }

    /// The stretches of prompts that fill one run, which has so many `spare` rows to score tokens with.
    fn prefills(&self, prefilling: &[usize], mut spare: usize) -> Vec<Taken> {
        let (mut taken, mut room) = (Vec::new(), CHUNK);
        for &slot in prefilling {
            let job @ Job { sequence, checkpoints, .. } = self.job(slot);
            let mut end = checkpoints.last().copied().unwrap_or(sequence.text.tokens.len()).min(sequence.fed + room);
            let unscored = job.unscored();
            if unscored.len() > spare {
                end = end.min(unscored.start + spare);
            }
            spare -= (unscored.start..unscored.end.min(end)).len();
            let positions = sequence.fed..sequence.text.end_of_run(sequence.fed, end, room == CHUNK);
            room = room.saturating_sub(positions.len());
            taken.extend((!positions.is_empty()).then_some((slot, positions)));
        }
        taken
    }

    /// The tokens of a run, padded to `count`, and its first inputs: their ids, positions and sequences.
    fn tokens(&self, taken: &[Taken], count: usize) -> Result<(Vec<Token<'_>>, Vec<Tensor>)> {
        let (mut tokens, mut rows) = (Vec::new(), Vec::new());
        for (job, positions) in taken.iter().map(|(slot, positions)| (self.job(*slot), positions)) {
            tokens.extend(positions.clone().map(|position| job.sequence.text.token(position)));
            rows.resize(tokens.len(), job.row());
        }
        tokens.resize(count.max(tokens.len()), Token::default());
        rows.resize(tokens.len(), -1);
        let [ids, positions] = [Token::column(&tokens, |it| it.id)?, Token::column(&tokens, |it| it.position)?];
        Ok((tokens, vec![ids, positions, ints(&[rows.len()], &rows)?]))
    }

    /// Adds a run's last input, if its entry has that: where each wanted token's logits go.
    fn push_run(&self, step: &mut Step, entry: Entry, mut inputs: Vec<Tensor>, rows: &[i32]) -> Result<()> {
        inputs.extend((self.spare_rows > 0).then(|| ints(&[rows.len()], rows)).transpose()?);
        step.runs.push((entry, inputs));
        Ok(())
    }

    fn decode(&self, all: &[Taken], step: &mut Step) -> Result<()> {
        let batches =
            Vec::from_iter(Entry::BATCHES.into_iter().filter(|&it| self.entries.contains(&Entry::Decode(it))));
        for taken in all.chunks(batches[batches.len() - 1]) {
            let mut rows = Vec::new();
            for &(slot, ref positions) in taken {
                for (position, row) in (positions.start + 1..positions.end).zip(&mut step.spare) {
                    step.checks.push(Prediction { slot, position, row });
                    rows.push(row);
                }
                rows.push(self.job(slot).row());
            }
            let batch = batches[batches.partition_point(|&batch| batch < rows.len())];
            rows.resize(batch, -1);
            let (tokens, mut inputs) = self.tokens(taken, batch)?;
            inputs.extend(self.model.contract().takes_images.then(|| Token::coordinates(&tokens)).transpose()?);
            self.push_run(step, Entry::Decode(batch), inputs, &rows)?;
        }
        Ok(())
    }

    fn prefill(&self, taken: &[Taken], step: &mut Step) -> Result<()> {
        let (mut wanted, mut rows) = (Vec::new(), Vec::new());
        let each = taken.iter().flat_map(|(slot, all)| all.clone().map(|position| (*slot, position, all.end)));
        for (index, (slot, position, end)) in each.enumerate() {
            if self.job(slot).unscored().contains(&position) {
                let row = step.spare.next().expect("the stretches were cut to fit");
                step.scored.push(Prediction { slot, position: position + 1, row });
                rows.push(row);
            } else if position + 1 == end {
                rows.push(self.job(slot).row());
            }
            wanted.resize(rows.len(), index as i32);
        }
        let (contract, (tokens, mut inputs)) = (self.model.contract(), self.tokens(taken, 0)?);
        inputs.push(ints(&[wanted.len()], &wanted)?);
        if contract.takes_images {
            inputs.extend(Token::further_inputs(&tokens, contract)?);
        }
        self.push_run(step, Entry::Prefill, inputs, &rows)
    }

    /// Adds the runs that decode and prefill, and tells whether there are only the former.
    fn feed(&mut self, admitted: &[usize], draft: Option<&mut DraftModel>, step: &mut Step) -> Result<bool> {
        // A prompt's last token is prefilled even if it is the only one, so that it is rounded as it would be without a cache.
        let decodes = |job: &Job| job.pending() == 1 && job.sequence.fed >= job.prompt;
        let hungry = admitted.iter().copied().filter(|&slot| self.job(slot).pending() > 0);
        let (decoding, prefilling): (Vec<_>, Vec<_>) = hungry.partition(|&slot| decodes(self.job(slot)));
        self.draft(&decoding, draft)?;
        let rest = |&slot: &usize| (slot, self.job(slot).sequence.fed..self.job(slot).sequence.text.tokens.len());
        let decodes: Vec<_> = decoding.iter().map(rest).collect();
        self.decode(&decodes, step)?;
        let prefills = self.prefills(&prefilling, step.spare.len());
        if !prefills.is_empty() {
            self.prefill(&prefills, step)?;
        }

        for (slot, positions) in decodes.into_iter().chain(prefills) {
            let Job { sequence, checkpoints, .. } = self.slots[slot].as_mut().expect("the slot is running");
            (sequence.fed, sequence.furthest) = (positions.end, sequence.furthest.max(positions.end));
            if checkpoints.pop_if(|position| *position <= positions.end).is_some() {
                self.store.checkpoint(sequence);
            }
        }
        Ok(prefilling.is_empty() && !decoding.is_empty())
    }

    /// Prefills up to 512 tokens of prompts, and gives a token to every sequence whose prefill is done, or with
    /// [speculation](crate::LanguageModel::with_speculation) several. After an error, all sequences have stopped.
    pub fn step(&mut self, session: &mut dyn Session) -> Result<Vec<Output>> {
        self.step_with(session, None)
    }

    /// The same, with guesses from a draft model if there is one, and otherwise from earlier in each text.
    pub fn step_with(&mut self, session: &mut dyn Session, draft: Option<&mut DraftModel>) -> Result<Vec<Output>> {
        self.advance(session, draft).inspect_err(|_| {
            self.clear();
            _ = session.drain();
        })
    }

    fn advance(&mut self, session: &mut dyn Session, draft: Option<&mut DraftModel>) -> Result<Vec<Output>> {
        let mut step = Step::default();
        let mut ready = self.admit(session, &mut step)?;
        step.spare = self.store.rows.len() as i32..(self.store.rows.len() + self.spare_rows) as i32;
        let only_decodes = self.feed(&ready, draft, &mut step)?;
        let start = Instant::now();
        step.runs.drain(..).try_for_each(|(entry, inputs)| session.submit(entry.name(), &inputs))?;
        ready.retain(|&slot| self.job(slot).pending() == 0);
        self.choose(session, &ready, start + LEAST_PATIENCE.max(self.pace / 2), &mut step)?;
        if only_decodes {
            self.pace = start.elapsed();
        }
        Ok(step.outputs)
    }

    /// The tokens of the one sequence that is running. The caller stops at a token that ends the text.
    pub fn tokens_of_one<'a>(
        &'a mut self,
        session: &'a mut dyn Session,
        mut draft: Option<&'a mut DraftModel>,
    ) -> impl Iterator<Item = Result<u32>> + 'a {
        let step = move || (self.running() > 0).then(|| self.step_with(session, draft.as_deref_mut()));
        std::iter::from_fn(step).flat_map(|outputs| match outputs {
            Ok(outputs) => outputs.into_iter().map(|output| output.token).collect(),
            Err(cause) => vec![Err(cause)],
        })
    }
}
