//! What a workload would ask of a device, found without compiling kernels or reading weights.

use std::collections::HashMap;

use flowg_compile::schedule::{Schedule, schedule};
use flowg_compile::{Region, packed_bytes};
use flowg_ir::Bindings;

use crate::energy::{Cost, Costs, Dispatches};
use crate::{DeviceInfo, Error, Result, Workload};

pub(crate) struct Sketch {
    pub(crate) dispatches: Vec<Dispatches>,
    pub(crate) costs: Costs,
    /// Of weights, state and working memory.
    pub(crate) bytes: u64,
}

/// The sizes of an announced run. A symbol that has none is taken at its least.
pub(super) fn sizes(workload: &Workload, function: &str) -> Bindings {
    let least = workload.model.symbols().iter().map(|symbol| (symbol.name(), symbol.min().max(1)));
    let announced = workload.expected.iter().filter(|(name, _)| name == function).flat_map(|(_, sizes)| sizes.iter());
    least.chain(announced).chain(workload.fixed.iter()).collect()
}

/// What the encoded weights take on a GPU beyond their stored size.
fn padding(schedule: &Schedule) -> u64 {
    let mut known = HashMap::new();
    let constants = schedule.constants.values().map(|&id| schedule.module.constant(id));
    let each = constants.filter_map(|constant| {
        let packed = known.entry((constant.codec()?, constant.shape())).or_insert_with(|| packed_bytes(constant));
        (*packed)?.checked_sub(constant.data().len() as u64)
    });
    each.sum()
}

fn memory(schedule: &Schedule, workload: &Workload) -> u64 {
    let total = |buffers: &mut dyn Iterator<Item = usize>, sizes: &Bindings| {
        let bytes =
            buffers.map(|buffer| schedule.buffers[buffer].bytes.eval(sizes).map_or(u64::MAX, |n| n.max(0) as u64));
        bytes.fold(0, u64::saturating_add)
    };
    let is_working = |&buffer: &usize| schedule.buffers[buffer].region == Region::Registers;
    let working = schedule.routines.iter().map(|routine| {
        let used = routine.blocks.iter().flat_map(|block| block.buffers.iter().flatten().copied()).filter(is_working);
        total(&mut std::collections::BTreeSet::from_iter(used).into_iter(), &sizes(workload, &routine.name))
    });
    let grown = sizes(workload, "").iter().chain(workload.reserved.iter()).collect();
    let lasting = total(&mut (0..schedule.buffers.len()).filter(|buffer| !is_working(buffer)), &grown);
    // Whole tiles and aligned buffers take up to 3% more.
    lasting.saturating_add(lasting / 32).saturating_add(padding(schedule)).saturating_add(working.max().unwrap_or(0))
}

impl Sketch {
    /// Fails if the device cannot compute the graph.
    pub(crate) fn of(workload: &Workload, device: &DeviceInfo) -> Result<Self> {
        let costs = Costs::of(device);
        if let (Some(executable), Some(_)) = (workload.model.executable(), &device.target) {
            let (plan, sizes) = (executable.plan(), sizes(workload, ""));
            let bytes = plan.buffers.iter().map(|buffer| buffer.bytes.eval(&sizes).map_or(0, |n| n.max(0) as u64));
            return Ok(Self {
                dispatches: Dispatches::of_plan(plan),
                costs,
                bytes: bytes.fold(0, u64::saturating_add),
            });
        }
        let module = workload.graph()?;
        let schedule = match device.target.clone() {
            Some(mut target) => {
                target.usual = workload.usual();
                flowg_compile::checked_schedule(&module, &target)
            }
            None => schedule(&module, &flowg_cpu::Processor::target()),
        };
        let schedule = schedule.map_err(|cause| Error::Compile(cause.into()))?;
        Ok(Self { dispatches: Dispatches::of_schedule(&schedule), costs, bytes: memory(&schedule, workload) })
    }

    /// One run of a function, and its dispatches.
    pub(super) fn run(&self, function: &str, sizes: &Bindings) -> (Cost, usize) {
        let chain = self.dispatches.iter().find(|chain| chain.function == function);
        chain.map_or_else(Default::default, |chain| (chain.foresee(&self.costs, sizes), chain.steps.len()))
    }
}
