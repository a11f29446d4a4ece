//! The host's way to state. Where Metrics and Control are mapped, they take no submit and no wait.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::memory::allocate;
use crate::error::{Error, Result};
use crate::hal::{Command, Driver, Memory, Recorded, Span, View, words};

/// Reads a slot of metrics, from any thread and while a run is under way.
#[derive(Clone)]
pub struct Probe(Span);

impl Probe {
    pub(crate) fn new(slot: &Span) -> Option<Self> {
        slot.block.mapping().map(|_| Self(slot.clone()))
    }

    /// Copies the slot's first words. A run may change some of them meanwhile.
    pub fn read(&self, copies: &mut [u32]) {
        words(&self.0, |live| {
            copies.iter_mut().zip(live).for_each(|(copy, live)| *copy = live.load(Ordering::Relaxed))
        });
    }
}

/// What a span holds after all that has been submitted.
pub(crate) fn read(driver: &Arc<dyn Driver>, span: &Span) -> Result<Vec<u8>> {
    let staging = allocate(driver, span.bytes, Memory::Host)?;
    Recorded::run(driver, Command::copy(span.clone(), &Span::whole(&staging)))?;
    Ok(View::new(&staging).as_ref()[..span.bytes as usize].to_vec())
}

/// Overwrites a slot, which no run under way may use.
pub(crate) fn write(driver: &Arc<dyn Driver>, slot: &Span, bytes: &[u8]) -> Result<()> {
    if bytes.len() as u64 != slot.bytes {
        return Err(Error::Input(format!("the state slot holds {} bytes, not {}", slot.bytes, bytes.len())));
    }
    if let (given, []) = bytes.as_chunks()
        && slot.block.mapping().is_some()
    {
        let given = given.iter().map(|word| u32::from_le_bytes(*word));
        words(slot, |live| live.iter().zip(given).for_each(|(live, word)| live.store(word, Ordering::Relaxed)));
        return Ok(());
    }
    let staging = allocate(driver, slot.bytes, Memory::Host)?;
    View::write(&staging, |room| room[..bytes.len()].copy_from_slice(bytes));
    Recorded::run(driver, Command::copy(Span::new(&staging, 0, slot.bytes), slot))
}
