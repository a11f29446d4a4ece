//! A driver's recording, together with all that keeps its submits sound.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::mapping::{Borrow, Use};
use super::{Block, Command, Driver, Recording};
use crate::error::Result;

/// Commands that can be submitted any number of times. Dropping them waits for a pending submit.
pub(crate) struct Recorded {
    // Before the commands, so that it goes before the blocks and pipelines that it names.
    recording: Box<dyn Recording>,
    commands: Vec<Command>,
    mapped: Vec<Block>,
    /// Of `mapped`, from a submit to its wait.
    pending: Option<Vec<Borrow>>,
}

impl Recorded {
    pub(crate) fn new(driver: &Arc<dyn Driver>, commands: impl IntoIterator<Item = Command>) -> Result<Self> {
        let commands: Vec<_> = commands.into_iter().collect();
        let mut mapped = Vec::<Block>::new();
        for span in commands.iter().flat_map(Command::spans).filter(|span| span.block.mapping().is_some()) {
            if !mapped.iter().any(|known| Arc::ptr_eq(known, &span.block)) {
                mapped.push(span.block.clone());
            }
        }
        Ok(Self { recording: driver.clone().record(&commands)?, commands, mapped, pending: None })
    }

    /// Records commands, runs them once and waits.
    pub(crate) fn run(driver: &Arc<dyn Driver>, commands: impl IntoIterator<Item = Command>) -> Result<()> {
        let mut recorded = Self::new(driver, commands)?;
        recorded.submit()?;
        recorded.wait()
    }

    pub(crate) fn submit(&mut self) -> Result<()> {
        self.wait()?;
        let borrows = self.mapped.iter().map(|block| Borrow::new(block, Use::Device)).collect();
        // SAFETY: nothing is pending after the wait. `self` owns the recording and its commands, and waits before it
        // drops them or the borrows, which keep the host's slices away.
        unsafe { self.recording.submit(&self.commands) }?;
        self.pending = Some(borrows);
        Ok(())
    }

    pub(crate) fn commands(&self) -> &[Command] {
        &self.commands
    }

    /// Whether a submit has yet to be waited for.
    pub(crate) fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Returns once the pending submit has ended or `patience` has, without sleeping.
    pub(crate) fn poll(&self, patience: Duration) {
        let start = Instant::now();
        while self.pending.is_some() && start.elapsed() < patience && !self.recording.has_ended() {
            std::thread::yield_now();
        }
    }

    pub(crate) fn wait(&mut self) -> Result<()> {
        let Some(_borrows) = self.pending.take() else { return Ok(()) };
        self.recording.wait()
    }

    /// See [`Recording::intervals`].
    pub(crate) fn intervals(&self) -> Result<Vec<f64>> {
        self.recording.intervals()
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
