//! A chain as a list of commands: inputs in, dispatches, outputs out.

use flowg_compile::{BUFFER_ALIGNMENT, Plan};

use super::chain::{BoundEntry, Route, Transfer};
use super::pipelines::Pipelines;
use crate::hal::{Block, Command, Dispatch, Span};

/// The memory through which one run's inputs and outputs pass.
pub(crate) struct Staging {
    pub(crate) mapped: Block,
    /// Takes small inputs, if the driver has memory for them.
    pub(crate) near: Option<Block>,
}

impl Staging {
    /// Where kernels find what travels by a route, if that is here.
    pub(crate) fn block_of(&self, route: Route) -> Option<&Block> {
        match route {
            Route::Direct => Some(&self.mapped),
            Route::Near => self.near.as_ref(),
            Route::Staged | Route::Resident => None,
        }
    }
}

/// What a chain is recorded against.
pub(crate) struct Recorder<'a> {
    plan: &'a Plan,
    pipelines: &'a Pipelines,
    chain: &'a BoundEntry,
    mapped: &'a Block,
    /// Where each buffer lies, by index.
    spans: Vec<Option<Span>>,
    /// Whether to run the dispatches one at a time, between timestamps.
    pub(crate) timed: bool,
}

impl<'a> Recorder<'a> {
    pub(crate) fn new(
        plan: &'a Plan,
        pipelines: &'a Pipelines,
        chain: &'a BoundEntry,
        mut spans: Vec<Option<Span>>,
        staging: &'a Staging,
    ) -> Self {
        for Transfer { buffer, offset, route, .. } in chain.inputs.iter().chain(&chain.outputs) {
            if let Some((block, span)) = staging.block_of(*route).zip(spans[*buffer].as_mut()) {
                *span = Span::new(block, *offset, span.bytes);
            }
        }
        Self { plan, pipelines, chain, mapped: &staging.mapped, spans, timed: false }
    }

    fn span(&self, buffer: usize) -> &Span {
        self.spans[buffer].as_ref().expect("every buffer of a chain has a place")
    }

    /// Each staged transfer's span in the mapped block, and on the device.
    fn staged(&self, transfers: &'a [Transfer]) -> impl Iterator<Item = (Span, Span)> {
        let staged = transfers.iter().chain(&self.chain.status).filter(|transfer| transfer.route == Route::Staged);
        staged.map(|it| (Span::new(self.mapped, it.offset, it.bytes), self.span(it.buffer).at(0, it.bytes)))
    }

    /// The commands of one of the chain's submits.
    pub(crate) fn commands(&self, submit: usize) -> Vec<Command> {
        let (chain, mut commands) = (self.chain, Vec::new());
        if submit == 0 {
            commands.extend(self.staged(&chain.inputs).filter_map(|(host, device)| Command::copy(host, &device)));
        }
        commands.extend(self.timed.then_some(Command::Timestamp));
        let mut after_direct = true;
        for launch in chain.launches_of(submit) {
            let step = &self.plan.entries[chain.entry].steps[launch.step];
            let counts = step.indirect.zip(chain.status.as_ref());
            let indirect = counts.map(|(word, status)| self.span(status.buffer).at(4 * word as u64, 12));
            let reads_new_counts = std::mem::replace(&mut after_direct, indirect.is_none()) && indirect.is_some();
            commands.extend((launch.barrier || reads_new_counts || self.timed).then_some(Command::Barrier));
            let bound = |(argument, &buffer): (usize, &usize)| {
                let span = self.span(buffer);
                let readable = span.bytes.max(1).next_multiple_of(BUFFER_ALIGNMENT);
                span.at(0, launch.lengths.get(argument).copied().unwrap_or(readable))
            };
            commands.push(Command::Dispatch(Dispatch {
                pipeline: self.pipelines.get(step.kernel).clone(),
                buffers: step.buffers.iter().enumerate().map(bound).collect(),
                scalars: launch.scalars.clone(),
                groups: launch.groups,
                first_group: [0; 3],
                indirect,
            }));
            commands.extend(self.timed.then_some(Command::Timestamp));
        }
        // Also when no kernel ran, since an output may be an input.
        commands.push(Command::Barrier);
        let may_end = chain.submits[submit].launches.end == chain.launches.len();
        let outputs = if may_end { &chain.outputs[..] } else { &[] };
        commands.extend(self.staged(outputs).filter_map(|(host, device)| Command::copy(device, &host)));
        commands
    }
}
