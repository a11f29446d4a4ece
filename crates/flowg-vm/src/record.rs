//! Recording a chain as one command buffer: inputs in, dispatches, outputs out.

use std::sync::Arc;

use flowg_compile::{PUSH_CONSTANT_BYTES, Plan};

use crate::chain::Chain;
use crate::commands::{Commands, Recorded};
use crate::device::Device;
use crate::error::Result;
use crate::memory::{Access, Block, Location};
use crate::pipelines::Pipelines;

const ARGUMENT_ALIGNMENT: usize = 16;

pub(crate) struct Recording {
    pub(crate) commands: Arc<Recorded>,
    pub(crate) chain: Arc<Chain>,
    /// The arguments that are too long for push constants.
    _arguments: Option<Block>,
}

/// What a chain is recorded against.
pub(crate) struct Recorder<'a> {
    pub(crate) device: &'a Arc<Device>,
    pub(crate) plan: &'a Plan,
    pub(crate) pipelines: &'a Pipelines,
    /// Whether to run the dispatches one at a time, between timestamps.
    pub(crate) timed: bool,
}

impl Recorder<'_> {
    /// `locations` says where each buffer is, and `mapped` carries the inputs and outputs.
    pub(crate) fn record(&self, chain: Arc<Chain>, mut locations: Vec<Location>, mapped: &Block) -> Result<Recording> {
        let steps = &self.plan.entries[chain.entry].steps;
        for output in chain.outputs.iter().filter(|output| output.direct) {
            locations[output.buffer] = mapped.at(output.offset);
        }
        let mut pushed: Vec<Vec<u8>> = (chain.dispatches.iter())
            .map(|dispatch| {
                let addresses =
                    steps[dispatch.step].buffers.iter().flat_map(|&buffer| locations[buffer].address.to_le_bytes());
                addresses.chain(dispatch.scalars.iter().flat_map(|scalar| scalar.to_le_bytes())).collect()
            })
            .collect();
        let arguments = self.spill(&mut pushed)?;

        let mut commands = Commands::begin(self.device, if self.timed { pushed.len() as u32 + 1 } else { 0 })?;
        for input in &chain.inputs {
            commands.copy(mapped.at(input.offset), locations[input.buffer], input.bytes);
        }
        if self.timed {
            commands.stamp();
        }
        for (dispatch, pushed) in chain.dispatches.iter().zip(&pushed) {
            if dispatch.barrier || self.timed {
                commands.barrier();
            }
            commands.dispatch(
                self.pipelines.get(steps[dispatch.step].kernel),
                self.pipelines.layout,
                pushed,
                dispatch.groups,
            );
            if self.timed {
                commands.stamp();
            }
        }
        // Also when no kernel ran, since an output may be an input.
        commands.full_barrier();
        for output in chain.outputs.iter().filter(|output| !output.direct) {
            commands.copy(locations[output.buffer], mapped.at(output.offset), output.bytes);
        }
        Ok(Recording { commands: Arc::new(commands.end()?), chain, _arguments: arguments })
    }

    /// Moves each list of arguments that is too long into memory, and leaves its address in its place.
    fn spill(&self, pushed: &mut [Vec<u8>]) -> Result<Option<Block>> {
        let long: Vec<_> = pushed.iter_mut().filter(|arguments| arguments.len() > PUSH_CONSTANT_BYTES).collect();
        let bytes: usize = long.iter().map(|arguments| arguments.len().next_multiple_of(ARGUMENT_ALIGNMENT)).sum();
        if bytes == 0 {
            return Ok(None);
        }
        let mut block = Block::new(self.device, bytes as u64, Access::Arguments)?;
        let mut offset = 0;
        for arguments in long {
            let arguments = std::mem::replace(arguments, block.at(offset as u64).address.to_le_bytes().into());
            block.mapped()[offset..][..arguments.len()].copy_from_slice(&arguments);
            offset += arguments.len().next_multiple_of(ARGUMENT_ALIGNMENT);
        }
        Ok(Some(block))
    }
}
