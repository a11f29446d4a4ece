//! Recording a chain as one command buffer: inputs in, dispatches, outputs out.

use std::sync::Arc;

use flowg_compile::{PUSH_CONSTANT_BYTES, Plan};

use crate::chain::Chain;
use crate::commands::{Commands, Groups, Recorded};
use crate::descriptors::Sets;
use crate::device::Device;
use crate::error::Result;
use crate::memory::{Access, Block, Location};
use crate::pipelines::Pipelines;

const ARGUMENT_ALIGNMENT: usize = 16;

pub(crate) struct Recording {
    pub(crate) commands: Arc<Recorded>,
    /// What goes on with a run whose loops have not ended.
    pub(crate) resume: Option<Arc<Recorded>>,
    pub(crate) chain: Arc<Chain>,
    /// The arguments that are too long for push constants.
    _arguments: Option<Block>,
    _sets: Sets,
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
    /// `locations` says where each buffer is, and the two blocks carry the inputs and outputs.
    pub(crate) fn record(
        &self,
        chain: Arc<Chain>,
        mut locations: Vec<Location>,
        [mapped, near]: [&Block; 2],
    ) -> Result<Recording> {
        let steps = &self.plan.entries[chain.entry].steps;
        for input in chain.inputs.iter().filter(|input| input.direct) {
            locations[input.buffer] = near.at(input.offset);
        }
        for output in chain.outputs.iter().filter(|output| output.direct) {
            locations[output.buffer] = mapped.at(output.offset);
        }
        let mut pushed: Vec<Vec<u8>> = (chain.dispatches.iter())
            .map(|dispatch| {
                if !dispatch.lengths.is_empty() {
                    return Vec::new();
                }
                let addresses =
                    steps[dispatch.step].buffers.iter().flat_map(|&buffer| locations[buffer].address.to_le_bytes());
                addresses.chain(dispatch.scalars.iter().flat_map(|scalar| scalar.to_le_bytes())).collect()
            })
            .collect();
        let arguments = self.spill(&mut pushed)?;
        let sets = Sets::new(self.device, self.pipelines, steps, &chain.dispatches, &locations)?;

        let commands = self.commands(&chain, None, (&pushed, &sets), &locations, mapped)?;
        let resume = |first| self.commands(&chain, Some(first), (&pushed, &sets), &locations, mapped);
        let resume = chain.resume.map(resume).transpose()?;
        Ok(Recording { commands, resume, chain, _arguments: arguments, _sets: sets })
    }

    /// A run's first submit, or one that resumes it at a dispatch.
    fn commands(
        &self,
        chain: &Chain,
        resume: Option<usize>,
        (pushed, sets): (&[Vec<u8>], &Sets),
        locations: &[Location],
        mapped: &Block,
    ) -> Result<Arc<Recorded>> {
        let (steps, first) = (&self.plan.entries[chain.entry].steps, resume.unwrap_or(0));
        let mut commands =
            Commands::begin(self.device, if self.timed { (pushed.len() - first) as u32 + 1 } else { 0 })?;
        for input in chain.inputs.iter().chain(&chain.status).filter(|input| resume.is_none() && !input.direct) {
            commands.copy(mapped.at(input.offset), locations[input.buffer], input.bytes);
        }
        if self.timed {
            commands.stamp();
        }
        let mut after_direct = true;
        for (dispatch, pushed) in chain.dispatches.iter().zip(pushed).skip(first) {
            let step = &steps[dispatch.step];
            let counts = step.indirect.zip(chain.status.as_ref()).map(|(word, status)| {
                let words = locations[status.buffer];
                Location { offset: words.offset + 4 * word as u64, ..words }
            });
            // Only direct steps write group counts.
            if std::mem::replace(&mut after_direct, counts.is_none()) && counts.is_some() {
                commands.indirect_barrier();
            } else if dispatch.barrier || self.timed {
                commands.barrier();
            }
            let groups = counts.map_or(Groups::Given(dispatch.groups), Groups::At);
            let layout = self.pipelines.layout(step.kernel);
            sets.of(dispatch.step).into_iter().for_each(|set| commands.bind(layout, set));
            commands.dispatch(self.pipelines.get(step.kernel), layout, pushed, groups);
            if self.timed {
                commands.stamp();
            }
        }
        // Also when no kernel ran, since an output may be an input.
        commands.full_barrier();
        for output in chain.outputs.iter().chain(&chain.status).filter(|output| !output.direct) {
            commands.copy(locations[output.buffer], mapped.at(output.offset), output.bytes);
        }
        Ok(Arc::new(commands.end()?))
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
