//! One step of an [`Engine`]: some of the waiting prompts, one token of every other sequence, and the choices that follow.

use std::collections::VecDeque;
use std::ops::Range;

use flowg_ir::Tensor;
use flowg_runtime::Session;

use super::store::Runs;
use super::{Engine, Job};
use crate::entries::Entry;
use crate::entries::sampler::{self, Sampler};
use crate::images::Token;
use crate::model::{CHUNK, floats, ints, only};
use crate::{Error, Result};

/// Lists of writes are padded to a multiple of this, so that few sizes are ever recorded.
const WRITE_STEP: usize = 64;

/// What a step gave one sequence.
#[derive(Debug)]
#[non_exhaustive]
pub struct Output {
    /// The sequence's slot.
    pub slot: usize,
    /// Its next token, or why it alone has failed.
    pub token: Result<u32>,
    /// Whether it has failed or reached its limit, so that the slot is free again.
    pub is_last: bool,
}

/// One tensor for each column of `rows`.
fn columns<const N: usize>(rows: &[[i32; N]]) -> Result<Vec<Tensor>> {
    (0..N).map(|column| ints(&[rows.len()], &rows.iter().map(|row| row[column]).collect::<Vec<_>>())).collect()
}

impl Job {
    fn pending(&self) -> usize {
        self.sequence.text.tokens.len() - self.sequence.fed
    }

    fn row(&self) -> i32 {
        self.sequence.row.map_or(-1, |row| row as i32)
    }
}

/// The positions that a run takes from the sequence in a slot.
type Taken = (usize, Range<usize>);

impl Engine {
    fn job(&self, slot: usize) -> &Job {
        self.slots[slot].as_ref().expect("the slot is running")
    }

    /// Gives each running sequence the memory for its pending tokens, and lists those that have it, the oldest first.
    /// Where memory runs out, the youngest give theirs up and wait. One that does not fit by itself fails.
    fn admit(&mut self, session: &mut dyn Session, runs: &mut Runs, failed: &mut Vec<Output>) -> Result<Vec<usize>> {
        let mut waiting: VecDeque<_> = (0..self.slots.len()).filter(|&slot| self.slots[slot].is_some()).collect();
        waiting.make_contiguous().sort_by_key(|&slot| self.job(slot).arrival);
        let (mut admitted, mut table) = (Vec::new(), Vec::new());
        while let Some(&slot) = waiting.front() {
            let job = self.slots[slot].as_mut().expect("the slot is running");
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
                    failed.push(Output { slot, token: Err(cause), is_last: true });
                    waiting.pop_front();
                }
                None => break,
            }
        }
        table.resize(table.len().next_multiple_of(WRITE_STEP), [-1, 0, 0]);
        table.chunks(CHUNK).try_for_each(|rows| columns(rows).map(|inputs| runs.push((Entry::MapPages, inputs))))?;
        Ok(admitted)
    }

    /// The stretches of prompts that fill one run.
    fn prefills(&self, admitted: &[usize]) -> Vec<Taken> {
        let (mut taken, mut room) = (Vec::new(), CHUNK);
        for &slot in admitted.iter().filter(|&&slot| self.job(slot).pending() > 1) {
            let Job { sequence, checkpoints, .. } = self.job(slot);
            let end = checkpoints.last().copied().unwrap_or(sequence.text.tokens.len()).min(sequence.fed + room);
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

    /// The runs that decode and prefill.
    fn feed(&mut self, admitted: &[usize], runs: &mut Runs) -> Result<()> {
        let (contract, mut prefills) = (self.model.contract(), self.prefills(admitted));
        let last = |&slot: &usize| (slot, self.job(slot).sequence.fed..self.job(slot).sequence.fed + 1);
        let singles = admitted.iter().filter(|&&slot| self.job(slot).pending() == 1).map(last);
        // Only a prefill takes embeddings.
        let is_text =
            |(slot, positions): &Taken| self.job(*slot).sequence.text.token(positions.start).embedding.is_empty();
        let (decodes, cells): (Vec<_>, Vec<_>) = singles.partition(is_text);
        prefills.extend(cells);

        let batches =
            Vec::from_iter(Entry::BATCHES.into_iter().filter(|&it| self.entries.contains(&Entry::Decode(it))));
        for taken in decodes.chunks(batches[batches.len() - 1]) {
            let batch = batches[batches.partition_point(|&batch| batch < taken.len())];
            let (tokens, mut inputs) = self.tokens(taken, batch)?;
            inputs.extend(contract.takes_images.then(|| Token::coordinates(&tokens)).transpose()?);
            runs.push((Entry::Decode(batch), inputs));
        }
        if !prefills.is_empty() {
            let (tokens, mut inputs) = self.tokens(&prefills, 0)?;
            let ends = prefills.iter().scan(-1, |last, (_, positions)| {
                *last += positions.len() as i32;
                Some(*last)
            });
            inputs.push(ints(&[prefills.len()], &ends.collect::<Vec<_>>())?);
            if contract.takes_images {
                inputs.extend(Token::further_inputs(&tokens, contract)?);
            }
            runs.push((Entry::Prefill, inputs));
        }

        for (slot, positions) in decodes.into_iter().chain(prefills) {
            let Job { sequence, checkpoints, .. } = self.slots[slot].as_mut().expect("the slot is running");
            (sequence.fed, sequence.furthest) = (positions.end, sequence.furthest.max(positions.end));
            if checkpoints.pop_if(|position| *position <= positions.end).is_some() {
                self.store.checkpoint(sequence);
            }
        }
        Ok(())
    }

    fn penalize(&self, ready: &[usize], runs: &mut Runs) -> Result<()> {
        let mut all = Vec::new();
        for job in ready.iter().map(|&slot| self.job(slot)).filter(|job| job.sampling.penalizes()) {
            let penalties = job.sampling.penalties(&job.sequence.text.tokens, job.prompt);
            all.extend(penalties.into_iter().map(|(token, amounts)| ([job.row(), token as i32], amounts)));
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

    fn sampler_inputs(&self, sampler: Sampler, slots: &[usize]) -> Result<Vec<Tensor>> {
        let jobs = || slots.iter().map(|&slot| self.job(slot));
        let mut inputs = vec![ints(&[slots.len()], &jobs().map(Job::row).collect::<Vec<_>>())?];
        if sampler != Sampler::Best {
            let keys = jobs().flat_map(|job| job.sampling.key(job.sequence.text.tokens.len() - job.prompt));
            inputs.push(ints(&[slots.len(), 2], &keys.collect::<Vec<_>>())?);
            let settings = jobs().flat_map(|job| sampler::settings(&job.sampling));
            inputs.push(floats(&[slots.len(), 4], &settings.collect::<Vec<_>>())?);
        }
        Ok(inputs)
    }

    /// Prefills up to 512 tokens of prompts, and gives a token to every sequence whose prefill is done. After an error, all
    /// sequences have stopped.
    pub fn step(&mut self, session: &mut dyn Session) -> Result<Vec<Output>> {
        self.advance(session).inspect_err(|_| {
            self.clear();
            _ = session.drain();
        })
    }

    fn advance(&mut self, session: &mut dyn Session) -> Result<Vec<Output>> {
        let (mut runs, mut outputs) = (Vec::new(), Vec::new());
        let mut ready = self.admit(session, &mut runs, &mut outputs)?;
        self.feed(&ready, &mut runs)?;
        ready.retain(|&slot| self.job(slot).pending() == 0);
        self.penalize(&ready, &mut runs)?;
        let (silent, sampler) = (runs.len(), |slot: usize| Sampler::of(&self.job(slot).sampling));
        ready.sort_by_key(|&slot| sampler(slot) as usize);
        for slots in ready.chunk_by(|&a, &b| sampler(a) == sampler(b)) {
            runs.push((Entry::Sample(sampler(slots[0])), self.sampler_inputs(sampler(slots[0]), slots)?));
        }

        runs.iter().try_for_each(|(entry, inputs)| session.submit(entry.name(), inputs))?;
        let mut tokens = Vec::new();
        for run in 0..runs.len() {
            let outputs = session.receive()?;
            if run >= silent {
                tokens.extend(only(outputs)?.to_i32());
            }
        }
        outputs.extend(ready.into_iter().zip(tokens).map(|(slot, token)| self.accept(slot, token)));
        Ok(outputs)
    }

    /// Gives a sequence the token that was chosen for it, which is negative if its logits were not finite.
    fn accept(&mut self, slot: usize, token: i32) -> Output {
        let job = self.slots[slot].as_mut().expect("the slot is running");
        let token = u32::try_from(token).map_err(|_| Error::NotFinite);
        match token {
            Ok(token) => job.sequence.text.tokens.push(token),
            Err(_) => self.store.release(&mut job.sequence),
        }
        let is_last = token.is_err() || job.sequence.text.tokens.len() == job.prompt + job.limit;
        if is_last {
            self.stop(slot);
        }
        Output { slot, token, is_last }
    }
}
