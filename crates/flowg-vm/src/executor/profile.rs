//! What a machine has done, and how long it took.

use std::collections::BTreeMap;

use flowg_compile::Plan;

use super::chain::BoundEntry;

/// The work of all runs so far. Loading and resetting are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Command buffers handed to the device.
    pub submits: u64,
    /// Kernel launches in them.
    pub dispatches: u64,
    /// The bytes of inputs that came from the host.
    pub bytes_to_device: u64,
    /// The bytes of tensors that went to the host.
    pub bytes_to_host: u64,
}

/// The totals of one step of one entry, over all its runs.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// The entry's name.
    pub entry: String,
    /// The step's position in the entry.
    pub index: usize,
    /// The step's name.
    pub step: String,
    /// Its kernel's name.
    pub kernel: String,
    /// How often it ran.
    pub count: u64,
    /// Time on the device, with the barrier before it.
    pub nanoseconds: f64,
    /// Bytes read and written.
    pub bytes: u64,
    /// Arithmetic operations; a multiplication and an addition are two. Those of an attention over a cache are left out.
    pub operations: u64,
}

#[derive(Default)]
pub(crate) struct Profile(BTreeMap<(usize, usize), Timing>);

impl Profile {
    /// Adds one of a chain's submits, whose dispatches took `intervals`.
    pub(crate) fn add(&mut self, plan: &Plan, chain: &BoundEntry, submit: usize, intervals: &[f64]) {
        let entry = &plan.entries[chain.entry];
        for (launch, nanoseconds) in chain.launches_of(submit).iter().zip(intervals) {
            let step = &entry.steps[launch.step];
            let timing = self.0.entry((chain.entry, launch.step)).or_insert_with(|| Timing {
                entry: entry.name.clone(),
                index: launch.step,
                step: step.name.clone(),
                kernel: plan.kernels[step.kernel].name.clone(),
                ..Timing::default()
            });
            timing.count += 1;
            timing.nanoseconds += nanoseconds;
            timing.bytes = timing.bytes.saturating_add(launch.bytes);
            timing.operations = timing.operations.saturating_add(launch.operations);
        }
    }

    pub(crate) fn into_timings(self) -> Vec<Timing> {
        self.0.into_values().collect()
    }
}
