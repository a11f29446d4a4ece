//! What every back end starts from: fused groups in running order, and the buffers that they work in.
//!
//! These types are the interface between this crate and flowg's back ends, and change with them.

mod conditions;
mod flatten;
mod levels;
mod memory;
mod reuse;
mod text;
mod work;

use std::collections::BTreeMap;
use std::ops::Range;

use flowg_ir::{ConstId, Dim, FunctionGraph, Module, Value};

pub(crate) use conditions::{conditions, of_a_gpu};
pub(crate) use levels::{Lifetime, share_buffers};
pub(crate) use memory::bytes;
pub use work::{Work, operations};

pub use crate::claims::{PlainAttention, Template, result_of};
use crate::fuse::Storage;
pub use crate::fuse::{Branch, Group, Sink};
use crate::{Buffer, Condition, Effects, Error, Port, Target};

/// A module cut into fused groups.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// The module that the blocks' graphs belong to.
    pub module: Module,
    /// Constants in the Heap at their stored size, state in Globals, and each routine's own working memory in Registers.
    /// Sizes name no measured symbol.
    pub buffers: Vec<Buffer>,
    /// The constant in each Heap buffer.
    pub constants: BTreeMap<usize, ConstId>,
    /// One for each function.
    pub routines: Vec<Routine>,
}

/// One function. A run starts at its first block, and only its last block ends it.
#[derive(Clone, Debug, Default)]
pub struct Routine {
    /// The function's name.
    pub name: String,
    /// What the host writes first.
    pub inputs: Vec<Port>,
    /// What the host reads last. Their shapes may name measured symbols.
    pub outputs: Vec<Port>,
    /// Which of those ports the host serves itself.
    pub effects: Effects,
    /// What must hold of the sizes before a run starts.
    pub conditions: Vec<Condition>,
    /// The symbols that a run measures, each with the most that it can be, which names none of them.
    pub measured: Vec<(String, Dim)>,
    /// The straight stretches.
    pub blocks: Vec<Block>,
    /// The outermost loops.
    pub loops: Vec<Loop>,
}

/// Blocks that run again and again.
#[derive(Clone, Debug)]
pub struct Loop {
    /// Their positions.
    pub blocks: Range<usize>,
    /// The iterations that it is expected to take, each time that it starts.
    pub times: Dim,
    /// The outermost loops inside it.
    pub inner: Vec<Loop>,
}

impl Loop {
    /// How often a block of one of these loops is expected to run.
    pub fn iterations(loops: &[Self], block: usize) -> Option<Dim> {
        let own = loops.iter().find(|own| own.blocks.contains(&block))?;
        Some(Self::iterations(&own.inner, block).map_or(own.times.clone(), |inner| inner * &own.times))
    }

    /// The same with counts that name no measured symbol.
    fn bounded(&self, routine: &Routine) -> Self {
        let inner = self.inner.iter().map(|inner| inner.bounded(routine)).collect();
        Self { blocks: self.blocks.clone(), times: routine.most(&self.times), inner }
    }
}

/// A stretch with no branch in it. Values pass between blocks through state slots that lie in working memory.
#[derive(Clone, Debug)]
pub struct Block {
    /// Its simplified nodes.
    pub graph: FunctionGraph,
    /// By [`Value::index`], the buffer of each stored value. Any other is computed inside the groups that use it.
    pub buffers: Vec<Option<usize>>,
    /// By [`Value::index`], how each value lies if it is stored.
    pub(crate) storage: Vec<Storage>,
    /// In running order.
    pub tasks: Vec<Task>,
    /// What must hold of the sizes before it starts. Until then, its sizes may be negative.
    pub conditions: Vec<Condition>,
    /// What follows it.
    pub exit: Exit,
}

/// A group in its place.
#[derive(Clone, Debug)]
pub struct Task {
    /// Its origin and its operations, as `blk.0.ffn_gate: rms_norm matmul silu mul`.
    pub name: String,
    /// What it computes.
    pub group: Group,
    /// The positions of the nodes that it computes.
    pub nodes: Vec<usize>,
    /// The stored values that it reads.
    pub reads: Vec<Value>,
    /// Tasks of one level touch no buffer that another of them writes. Levels rise through the whole routine.
    pub level: usize,
}

/// The end of a block. Blocks are named by their positions, and `B` names a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variants name their fields")]
pub enum Exit<B = usize> {
    /// The run is over.
    End,
    /// On to this block.
    Jump(usize),
    /// On to `then` if the first byte of `flag` is not zero, and else to `otherwise`.
    Branch { flag: B, then: usize, otherwise: usize },
    /// On to `next`, once `symbol` has the value of the i32 in `count`, which is within its bounds.
    Measure { count: B, symbol: String, next: usize },
}

impl Routine {
    /// The most that a size can be, whatever is measured.
    pub fn most(&self, dim: &Dim) -> Dim {
        let [_, most] = range(&self.measured, dim);
        if self.blocks.len() > 1 { natural(most) } else { most }
    }

    /// Whether a size is known only during a run.
    pub fn is_measured(&self, dim: &Dim) -> bool {
        !self.measured.is_empty() && self.measured.iter().any(|(name, _)| dim.symbols().contains(&**name))
    }

    /// Adds conditions of one block. Those that `always` apply, even if it does not run, are checked first if they can be.
    pub(crate) fn require(&mut self, block: usize, conditions: Vec<Condition>, always: bool) {
        for condition in conditions {
            if always && !self.is_measured(&condition.value) {
                self.conditions.push(condition);
            } else if range(&self.measured, &condition.value)[0].lower_bound() < Some(0) {
                self.blocks[block].conditions.push(condition);
            }
        }
    }
}

/// A size in a block whose conditions may not hold, since it may not run.
pub(crate) fn natural(dim: Dim) -> Dim {
    if dim.lower_bound() >= Some(0) { dim } else { dim.maximum(&0.into()) }
}

fn range(measured: &[(String, Dim)], dim: &Dim) -> [Dim; 2] {
    dim.range(&|symbol| measured.iter().find(|(name, _)| name == symbol).map(|(_, most)| most.clone()))
}

/// Hears the name of a pass, and sees the function or the block that it has left.
pub type Observer<'a> = dyn Fn(&str, &Module, &FunctionGraph) + 'a;

/// The names that an [`Observer`] hears, in order.
pub fn pass_names() -> Vec<String> {
    let target = Target::portable();
    let (early, late) = (crate::passes::on_functions(&target), crate::passes::on_blocks(&target));
    let mut seen = std::collections::HashSet::new();
    let all = early.names().chain([memory::EXPOSE_EFFECTS, memory::FLATTEN]).chain(late.names());
    all.filter(|&name| seen.insert(name)).map(Into::into).collect()
}

/// Runs the passes on every function, then fuses and orders it.
pub fn schedule(module: &Module, target: &Target) -> Result<Schedule, Error> {
    schedule_observed(module, target, &|_, _, _| ())
}

/// As [`schedule`], showing `observer` what each pass leaves.
pub fn schedule_observed(module: &Module, target: &Target, observer: &Observer<'_>) -> Result<Schedule, Error> {
    let mut planner = memory::Planner::new(module, target, observer);
    module.functions().iter().try_for_each(|function| planner.routine(function))?;
    planner.declare_lasting_slots();
    Ok(planner.schedule)
}

/// The text of each function, or block of one, as each of `passes` leaves it. Large constants are left out.
pub fn print_after(module: &Module, target: &Target, passes: &[String]) -> Result<String, Error> {
    let listing = std::cell::RefCell::new(String::new());
    let observer = |pass: &str, module: &Module, function: &FunctionGraph| {
        if passes.iter().any(|wanted| wanted == pass) {
            let mut alone = module.clone();
            alone.retain_functions(|_| false);
            let text = alone.add_function(function.clone()).map_or_else(|e| e.to_string(), |_| alone.to_brief_text());
            *listing.borrow_mut() += &format!("# after {pass}\n{text}\n");
        }
    };
    schedule_observed(module, target, &observer).map(|_| listing.take())
}
