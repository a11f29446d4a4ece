//! The host's way to state. Metrics and Control are mapped, so they take no submit and no fence.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::commands::Commands;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::{Access, Block};

/// A state slot in its block.
#[derive(Clone)]
pub(crate) struct Home {
    pub(crate) block: Arc<Block>,
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
}

/// Reads a slot of metrics, from any thread and while a run is under way.
#[derive(Clone)]
pub struct Probe(Home);

impl Probe {
    /// Copies the slot's first words. A run may change some of them meanwhile.
    pub fn read(&self, words: &mut [u32]) {
        let Home { block, offset, bytes } = &self.0;
        words
            .iter_mut()
            .zip(block.words(*offset, *bytes))
            .for_each(|(word, live)| *word = live.load(Ordering::Relaxed));
    }
}

impl Home {
    fn is_mapped(&self) -> bool {
        !self.block.words(self.offset, self.bytes).is_empty()
    }

    pub(crate) fn probe(&self) -> Option<Probe> {
        self.is_mapped().then(|| Probe(self.clone()))
    }

    pub(crate) fn read(&self, device: &Arc<Device>) -> Result<Vec<u8>> {
        let (staging, mut commands) = (Block::new(device, self.bytes, Access::Host)?, Commands::begin(device, 0)?);
        commands.copy(self.block.at(self.offset), staging.at(0), self.bytes);
        commands.run().map(|()| staging.as_ref()[..self.bytes as usize].to_vec())
    }

    /// No run may be under way.
    pub(crate) fn write(&self, device: &Arc<Device>, bytes: &[u8]) -> Result<()> {
        if bytes.len() as u64 != self.bytes {
            return Err(Error::Input(format!("the state slot holds {} bytes, not {}", self.bytes, bytes.len())));
        } else if let (words, []) = bytes.as_chunks()
            && self.is_mapped()
        {
            let live = self.block.words(self.offset, self.bytes);
            live.iter().zip(words).for_each(|(live, word)| live.store(u32::from_le_bytes(*word), Ordering::Relaxed));
            return Ok(());
        }
        let (mut staging, mut commands) = (Block::new(device, self.bytes, Access::Host)?, Commands::begin(device, 0)?);
        staging.mapped()[..bytes.len()].copy_from_slice(bytes);
        commands.copy(staging.at(0), self.block.at(self.offset), self.bytes);
        commands.run()
    }
}
