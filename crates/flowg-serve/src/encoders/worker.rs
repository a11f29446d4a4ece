//! The loop that runs an encoder, on the texts of all waiting requests together.

use std::sync::mpsc::Receiver;

use flowg_llm::{EncoderInput, EncoderJob, Error};
use flowg_runtime::Session;

use crate::jobs::{self, Failures};
use crate::log::Log;
use crate::meter::Consumption;
use crate::refusal::{Checked, Refusal};

/// About the tokens of one round. Each request has an equal part of it, so a query does not wait for a whole corpus.
const ROUND_TOKENS: usize = 8192;

pub(super) type Job = jobs::Job<Vec<EncoderInput>, Vec<Vec<f32>>>;

struct Running {
    job: Job,
    /// The texts that have not run, with their indices. The longest are last, so that like lengths run together.
    left: Vec<(usize, EncoderInput)>,
    rows: Checked<Vec<Vec<f32>>>,
}

impl Running {
    fn new(mut job: Job) -> Self {
        let mut left = Vec::from_iter(std::mem::take(&mut job.task).into_iter().enumerate());
        left.sort_by_key(|(_, input)| input.tokens());
        Self { job, rows: Ok(vec![Vec::new(); left.len()]), left }
    }

    /// Takes texts for about so many tokens: their indices, and themselves.
    fn take(&mut self, tokens: usize) -> (Vec<usize>, Vec<EncoderInput>) {
        let (mut part, mut taken) = (Vec::new(), 0);
        while taken < tokens
            && let Some((index, input)) = self.left.pop()
        {
            taken += input.tokens();
            part.push((index, input));
        }
        self.job.place.meter.prompt(taken, 0);
        part.into_iter().unzip()
    }

    fn keep(&mut self, indices: &[usize], rows: Checked<Vec<Vec<f32>>>) {
        match (&mut self.rows, rows) {
            (Ok(all), Ok(rows)) => indices.iter().zip(rows).for_each(|(&index, row)| all[index] = row),
            (_, failure) => (self.rows, self.left) = (failure, Vec::new()),
        }
    }
}

/// The rows of each part. One text may overflow the model, and then only its own request fails.
fn encode(
    encoder: &EncoderJob,
    session: &mut dyn Session,
    parts: &[Vec<EncoderInput>],
) -> Result<Vec<Checked<Vec<Vec<f32>>>>, Error> {
    match encoder.run(session, &parts.concat()).map(Vec::into_iter) {
        Ok(mut rows) => Ok(parts.iter().map(|part| Ok(rows.by_ref().take(part.len()).collect())).collect()),
        Err(cause @ Error::Runtime(_)) => Err(cause),
        Err(_) => Ok(parts.iter().map(|part| encoder.run(session, part).map_err(Refusal::failed)).collect()),
    }
}

/// Runs a part of each request's texts.
fn round(
    encoder: &EncoderJob,
    session: &mut dyn Session,
    running: &mut [Running],
    consumption: &mut Consumption,
) -> Result<(), Error> {
    let share = ROUND_TOKENS.div_ceil(running.len().max(1));
    let (indices, parts): (Vec<_>, Vec<_>) = running.iter_mut().map(|one| one.take(share)).unzip();
    let rows = encode(encoder, session, &parts);
    let tokens = parts.iter().map(|part| part.iter().map(EncoderInput::tokens).sum());
    consumption.share(session, running.iter().map(|one| &one.job.place.meter).zip(tokens));
    running.iter_mut().zip(indices).zip(rows?).for_each(|((one, indices), rows)| one.keep(&indices, rows));
    Ok(())
}

/// Runs until nobody can send a job any more, or the device is lost.
pub(super) fn work(
    encoder: &EncoderJob,
    session: &mut dyn Session,
    queue: Receiver<Job>,
    log: &Log,
) -> Result<(), Error> {
    let (mut running, mut failures, mut consumption) = (Vec::new(), Failures::default(), Consumption::of(session));
    loop {
        if running.is_empty() {
            let Ok(job) = queue.recv() else { return Ok(()) };
            running.push(Running::new(job));
        }
        running.extend(queue.try_iter().map(Running::new));
        running.retain(|one| !one.job.is_abandoned());
        let outcome = round(encoder, session, &mut running, &mut consumption);
        if let Err(cause) = &outcome {
            running.drain(..).for_each(|one| one.job.end(Err(Refusal::failed(cause))));
        }
        running.extract_if(.., |one| one.left.is_empty()).for_each(|one| one.job.end(one.rows));
        failures.outlive(outcome, log)?;
    }
}
