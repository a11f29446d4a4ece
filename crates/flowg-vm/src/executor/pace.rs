//! Keeps submits short enough for a watchdog.
//!
//! A run that should end in time is one submit. Any other goes in pieces, each of which is timed and sizes the next.
//! From then on its entry's speed is known, and no longer a guess.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::chain::Launch;
use crate::adapter::Kind;
use crate::error::Result;
use crate::hal::{Command, Dispatch, Driver, Limits, Recorded};

/// Work is counted in operations. These are what a byte of traffic and a dispatch count for.
const BYTE: f64 = 8.0;
const DISPATCH: f64 = 1e6;
/// How much faster than the last piece the next is taken to be, at most. Its kernels may be slower ones.
const GROWTH: f64 = 4.0;

/// The work of a launch whose attention, if it is one, sees so many keys.
fn work(launch: &Launch, keys: u64) -> f64 {
    let of = |operations: u64, bytes: u64| operations as f64 + BYTE * bytes as f64;
    let attention =
        launch.per_key.map_or(0.0, |each| of(each.operations, each.bytes) * keys.min(each.most_keys) as f64);
    DISPATCH + of(launch.operations, launch.bytes) + attention
}

/// The work of a list of launches.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    fixed: f64,
    /// For each key that its attentions see, if none has a window.
    per_key: f64,
}

impl Load {
    pub(crate) fn of(launches: &[Launch]) -> Self {
        let [fixed, with_a_key] = [0, 1].map(|keys| launches.iter().map(|launch| work(launch, keys)).sum::<f64>());
        Self { fixed, per_key: with_a_key - fixed }
    }
}

/// A recording's dispatches, and what they will cost this time.
pub(crate) struct Job<'a> {
    pub(crate) entry: usize,
    pub(crate) launches: &'a [Launch],
    /// At least that of `launches`.
    pub(crate) load: Load,
    pub(crate) keys: u64,
}

/// What became of a job that went in pieces. It has ended.
#[derive(Default)]
pub(crate) struct Paced {
    pub(crate) submits: u64,
    /// The nanoseconds of each launch, if the recording has timestamps.
    pub(crate) intervals: Vec<f64>,
}

pub(crate) struct Pace {
    longest: Option<Duration>,
    cuts_dispatches: bool,
    /// Work in a second: what the slowest device of its kind should manage, and what each entry has.
    guess: f64,
    speeds: HashMap<usize, f64>,
}

impl Pace {
    pub(crate) fn new(limits: &Limits, kind: Kind) -> Self {
        let guess = match kind {
            Kind::Discrete => 400e9,
            Kind::Integrated => 50e9,
            Kind::Software => 1e9,
        };
        Self {
            longest: limits.longest_submit,
            cuts_dispatches: limits.partial_dispatches,
            guess,
            speeds: HashMap::new(),
        }
    }

    /// Submits `whole` if it should end in time. If not, runs its commands in pieces.
    pub(crate) fn submit(
        &mut self,
        driver: &Arc<dyn Driver>,
        whole: &mut Recorded,
        job: Job<'_>,
    ) -> Result<Option<Paced>> {
        let Some(longest) = self.longest.map(|longest| longest.as_secs_f64()) else {
            return whole.submit().map(|()| None);
        };
        let mut allowance = longest * self.speeds.get(&job.entry).unwrap_or(&self.guess);
        let total = || job.launches.iter().map(|launch| work(launch, job.keys)).sum::<f64>();
        if job.load.fixed + job.load.per_key * job.keys as f64 <= allowance || total() <= allowance {
            return whole.submit().map(|()| None);
        }

        // What is queued already must not count as this run's time.
        Recorded::run(driver, [])?;
        let is_timed = whole.commands().iter().any(|command| matches!(command, Command::Timestamp));
        let mut paced = Paced { submits: 0, intervals: vec![0.0; if is_timed { job.launches.len() } else { 0 }] };
        let (mut rest, mut seconds) = (Rest { commands: whole.commands(), launch: 0, groups_done: 0 }, 0.0);
        while !rest.commands.is_empty() {
            let first = rest.launch;
            let (piece, taken) = rest.take(&job, allowance, self.cuts_dispatches, is_timed);
            let (mut piece, start) = (Recorded::new(driver, piece)?, Instant::now());
            piece.submit().and_then(|()| piece.wait())?;
            let elapsed = start.elapsed().as_secs_f64();
            allowance = next_allowance(allowance, taken, elapsed, longest);
            let spent = paced.intervals.iter_mut().skip(first).zip(piece.intervals()?);
            spent.for_each(|(total, nanoseconds)| *total += nanoseconds);
            (paced.submits, seconds) = (paced.submits + 1, seconds + elapsed);
        }
        self.speeds.insert(job.entry, total() / seconds);
        Ok(Some(paced))
    }
}

/// The work for the next piece, after one with the work `taken` took `elapsed` seconds.
fn next_allowance(allowance: f64, taken: f64, elapsed: f64, longest: f64) -> f64 {
    // A short piece says little of the speed, unless it was slow.
    let tells = elapsed > longest / GROWTH || taken > allowance / GROWTH;
    if tells { (taken / elapsed * longest).min(allowance * GROWTH).max(DISPATCH) } else { allowance }
}

/// The commands that no piece has taken yet.
struct Rest<'a> {
    commands: &'a [Command],
    /// The number of the next dispatch, and how far along its longest axis earlier pieces have come.
    launch: usize,
    groups_done: u32,
}

impl Rest<'_> {
    /// The next piece and its work, which passes `allowance` only if that is too little for a part of one dispatch.
    fn take(&mut self, job: &Job<'_>, allowance: f64, cuts_dispatches: bool, is_timed: bool) -> (Vec<Command>, f64) {
        let (mut piece, mut taken) = (Vec::from_iter(is_timed.then_some(Command::Timestamp)), 0.0);
        while let [command, later @ ..] = self.commands {
            if let Command::Dispatch(dispatch) = command {
                let launch = &job.launches[self.launch];
                let axis = (0..3).max_by_key(|&axis| dispatch.groups[axis]).unwrap_or(0);
                let (left, each) = (
                    dispatch.groups[axis] - self.groups_done,
                    work(launch, job.keys) / f64::from(dispatch.groups[axis]),
                );
                if taken > 0.0 && taken + each * f64::from(left) > allowance {
                    break;
                }
                // A user's kernel may ask how many workgroups it has.
                let may_cut = cuts_dispatches && dispatch.indirect.is_none() && launch.lengths.is_empty();
                let count = if may_cut { ((allowance / each) as u32).clamp(1, left) } else { left };
                let mut part = Dispatch::clone(dispatch);
                (part.first_group[axis], part.groups[axis]) = (self.groups_done, count);
                piece.extend([Command::Dispatch(part)].into_iter().chain(is_timed.then_some(Command::Timestamp)));
                taken += each * f64::from(count);
                if count < left {
                    self.groups_done += count;
                    break;
                }
                (self.launch, self.groups_done) = (self.launch + 1, 0);
            } else if !matches!(command, Command::Timestamp) {
                piece.push(command.clone());
            }
            self.commands = later;
        }
        (piece, taken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_grows_with_the_speed_but_never_at_once() {
        // The work and the seconds of a piece that was allowed 100 million, with a second for a submit.
        let next = |taken: f64, elapsed| next_allowance(1e8, taken, elapsed, 1.0);
        assert_eq!([next(1e8, 0.001), next(1e8, 0.5), next(1e8, 4.0)], [4e8, 2e8, 2.5e7]);
        assert_eq!([next(1e6, 0.1), next(1e7, 2.0)], [1e8, 5e6]);
    }
}
