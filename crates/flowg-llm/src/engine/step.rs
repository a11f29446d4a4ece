//! One step of an [`Engine`]: some of the waiting prompts, one token of every other sequence, and the choices that follow.

use flowg_ir::Tensor;
use flowg_runtime::Session;

use super::{Engine, Job};
use crate::entries::Entry;
use crate::entries::sampler::{self, Sampler};
use crate::model::{CHUNK, floats, ints, only};
use crate::{Error, Result};

/// Lists of penalties are padded to a multiple of this, so that few sizes are ever recorded.
const PENALTY_STEP: usize = 64;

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

impl Engine {
    /// The running sequences whose number of pending tokens `wanted` accepts, the oldest first.
    fn waiting(&self, wanted: impl Fn(usize) -> bool) -> Vec<(usize, Job)> {
        let slots = self.slots.iter().enumerate().filter(|(_, slot)| wanted(slot.tokens.len() - slot.fed));
        let mut jobs: Vec<_> = slots.filter_map(|(number, slot)| Some((number, slot.job?))).collect();
        jobs.sort_by_key(|&(number, _)| self.slots[number].arrival);
        jobs
    }

    /// Takes up to `most` pending tokens of a slot, each with its position and sequence.
    fn take(&mut self, number: usize, most: usize, rows: &mut Vec<[i32; 3]>) {
        let slot = &mut self.slots[number];
        let end = slot.tokens.len().min(slot.fed + most);
        rows.extend((slot.fed..end).map(|position| [slot.tokens[position] as i32, position as i32, number as i32]));
        slot.fed = end;
    }

    /// The runs that copy prefixes, decode and prefill.
    fn feed(&mut self, runs: &mut Vec<(Entry, Vec<Tensor>)>) -> Result<()> {
        for (from, to, positions) in std::mem::take(&mut self.copies) {
            let rows: Vec<_> = positions.map(|position| [from, to, position].map(|number| number as i32)).collect();
            rows.chunks(CHUNK).try_for_each(|rows| columns(rows).map(|inputs| runs.push((Entry::Share, inputs))))?;
        }

        let is_loaded = |&batch: &usize| self.entries.contains(&Entry::Decode(batch));
        let (mut rows, batches) = (Vec::new(), Vec::from_iter(Entry::BATCHES.into_iter().filter(is_loaded)));
        self.waiting(|pending| pending == 1).into_iter().for_each(|(number, _)| self.take(number, 1, &mut rows));
        for rows in rows.chunks(batches[batches.len() - 1]) {
            let batch = batches[batches.partition_point(|&batch| batch < rows.len())];
            runs.push((Entry::Decode(batch), columns(&[rows, &vec![[0, 0, -1]; batch - rows.len()]].concat())?));
        }

        let (mut rows, mut wanted) = (Vec::new(), Vec::new());
        for (number, _) in self.waiting(|pending| pending > 1) {
            if rows.len() < CHUNK {
                self.take(number, CHUNK - rows.len(), &mut rows);
                wanted.push(rows.len() as i32 - 1);
            }
        }
        if !rows.is_empty() {
            runs.push((Entry::Prefill, [columns(&rows)?, vec![ints(&[wanted.len()], &wanted)?]].concat()));
        }
        Ok(())
    }

    fn penalize(&self, ready: &[(usize, Job)], runs: &mut Vec<(Entry, Vec<Tensor>)>) -> Result<()> {
        let mut all = Vec::new();
        for &(number, job) in ready.iter().filter(|(_, job)| job.sampling.penalizes()) {
            let penalties = job.sampling.penalties(&self.slots[number].tokens, job.prompt);
            all.extend(penalties.into_iter().map(|(token, amounts)| ([number as i32, token as i32], amounts)));
        }
        all.resize(all.len().next_multiple_of(PENALTY_STEP), ([-1, 0], [1.0, 0.0]));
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

    fn sampler_inputs(&self, sampler: Sampler, jobs: &[(usize, Job)]) -> Result<Vec<Tensor>> {
        let mut inputs = vec![ints(&[jobs.len()], &jobs.iter().map(|&(number, _)| number as i32).collect::<Vec<_>>())?];
        if sampler != Sampler::Best {
            let keys =
                jobs.iter().flat_map(|(number, job)| job.sampling.key(self.slots[*number].tokens.len() - job.prompt));
            inputs.push(ints(&[jobs.len(), 2], &keys.collect::<Vec<_>>())?);
            let settings = jobs.iter().flat_map(|(_, job)| sampler::settings(&job.sampling));
            inputs.push(floats(&[jobs.len(), 4], &settings.collect::<Vec<_>>())?);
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
        let mut runs = Vec::new();
        self.feed(&mut runs)?;
        let mut ready = self.waiting(|pending| pending == 0);
        self.penalize(&ready, &mut runs)?;
        let silent = runs.len();
        ready.sort_by_key(|(_, job)| Sampler::of(&job.sampling) as usize);
        for jobs in ready.chunk_by(|(_, a), (_, b)| Sampler::of(&a.sampling) == Sampler::of(&b.sampling)) {
            let sampler = Sampler::of(&jobs[0].1.sampling);
            runs.push((Entry::Sample(sampler), self.sampler_inputs(sampler, jobs)?));
        }

        runs.iter().try_for_each(|(entry, inputs)| session.submit(entry.name(), inputs))?;
        let mut tokens = Vec::new();
        for run in 0..runs.len() {
            let outputs = session.receive()?;
            if run >= silent {
                tokens.extend(only(outputs)?.to_i32());
            }
        }
        let output = |((number, job), token): ((usize, Job), i32)| {
            let (slot, token) = (&mut self.slots[number], u32::try_from(token).map_err(|_| Error::NotFinite));
            match token {
                Ok(token) => slot.tokens.push(token),
                Err(_) => *slot = Default::default(),
            }
            slot.job.take_if(|_| slot.tokens.len() == job.prompt + job.limit);
            Output { slot: number, token, is_last: slot.job.is_none() }
        };
        Ok(ready.into_iter().zip(tokens).map(output).collect())
    }
}
