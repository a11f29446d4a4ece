//! What one run in flight has to itself.

use std::sync::Arc;

use flowg_ir::Tensor;
use rayon::prelude::*;

use super::chain::{BoundEntry, NEAR_BYTES};
use super::evaluator::Recent;
use super::memory::allocate;
use super::record::Staging;
use crate::error::Result;
use crate::hal::{Driver, Mapping, Memory, Recorded, View};

/// Room for the inputs and outputs of most runs, so that a slot seldom has to grow and record again.
const MAPPED_BYTES: u64 = 64 << 10;

/// A chain, recorded against one slot's staging memory.
pub(crate) struct Recordings {
    pub(crate) chain: Arc<BoundEntry>,
    /// For each of its submits, once a run has needed that.
    pub(crate) submits: Vec<Option<Recorded>>,
}

impl Recordings {
    pub(crate) fn get(&mut self, submit: usize) -> &mut Recorded {
        self.submits[submit].as_mut().expect("a submit is recorded when it first starts")
    }
}

pub(crate) struct Slot {
    /// While a run is in flight, its recordings are the first.
    pub(crate) recordings: Recent<Recordings>,
    pub(crate) staging: Staging,
    pub(crate) ticket: Option<u64>,
}

/// One core copies several times more slowly than the bus, but waking others is worth it only for megabytes.
fn copy(from: &[u8], to: &mut [u8]) {
    const PIECE: usize = 1 << 19;
    if from.len() < 4 * PIECE {
        return to.copy_from_slice(from);
    }
    to.par_chunks_mut(PIECE).zip(from.par_chunks(PIECE)).for_each(|(to, from)| to.copy_from_slice(from));
}

impl Slot {
    pub(crate) fn new(driver: &Arc<dyn Driver>, bytes: u64) -> Result<Self> {
        let near = driver.limits().upload_memory.then(|| allocate(driver, NEAR_BYTES, Memory::Upload)).transpose()?;
        let staging = Staging { mapped: allocate(driver, bytes.max(MAPPED_BYTES), Memory::Host)?, near };
        Ok(Self { recordings: Recent::new(), staging, ticket: None })
    }

    /// Whether the outputs of a run are still views of its memory.
    pub(crate) fn is_lent(&self) -> bool {
        self.staging.mapped.mapping().is_some_and(Mapping::is_viewed)
    }

    /// Makes an idle slot hold `bytes` of mapped memory.
    pub(crate) fn reserve(&mut self, driver: &Arc<dyn Driver>, bytes: u64) -> Result<()> {
        if self.staging.mapped.bytes() < bytes {
            self.recordings.0.clear();
            self.staging.mapped = allocate(driver, bytes, Memory::Host)?;
        }
        Ok(())
    }

    /// Puts the inputs that come from the host where the chain's recording takes them, and zeroes its status.
    pub(crate) fn stage(&self, chain: &BoundEntry, inputs: &[Option<&Tensor>]) {
        for (transfer, input) in chain.inputs.iter().zip(inputs) {
            let Some(input) = input else { continue };
            View::write(self.staging.block_of(transfer.route).unwrap_or(&self.staging.mapped), |room| {
                copy(input.bytes(), &mut room[transfer.offset as usize..][..transfer.bytes as usize])
            });
        }
        if let Some(status) = &chain.status {
            View::write(&self.staging.mapped, |room| room[status.offset as usize..][..status.bytes as usize].fill(0));
        }
    }
}
