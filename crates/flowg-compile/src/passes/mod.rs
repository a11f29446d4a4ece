//! The graph passes, in their order. Each has tests in `tests/passes/`, in a folder of its name.

mod canonicalize;
mod concat;
mod decompose;
mod depth;
mod images;
mod ownership;
mod reductions;

use flowg_ir::passes::{FoldConstants, Pass, PassManager, cse, dce, from_fn, sink_dequantization};
use flowg_ir::{FunctionGraph, Module, Result};

use crate::Target;

/// The most elements of a constant that folding reads. Importers have folded what is larger, or left it on purpose.
const MOST_FOLDED: usize = 1 << 20;

type ForTarget = fn(&mut Module, &FunctionGraph, &Target) -> Result<FunctionGraph>;

fn for_target<'a>(name: &str, run: ForTarget, target: &'a Target) -> impl Pass + 'a {
    from_fn(name.to_owned(), move |module, function| run(module, function, target))
}

/// The passes that see a function whole, before it is cut into blocks. They may add branches and loops.
pub fn on_functions(target: &Target) -> PassManager<'_> {
    PassManager::new().with(for_target("inline", decompose::inline, target))
}

/// The passes over each straight block. They leave only what templates take, with nothing dead or computed twice.
pub fn on_blocks(target: &Target) -> PassManager<'_> {
    PassManager::new()
        .with(from_fn("canonicalize", canonicalize::canonicalize))
        .with(for_target("channels-last", images::channels_last, target))
        .with(for_target("decompose", decompose::unclaimed, target))
        .with(from_fn("sink-dequantization", sink_dequantization))
        .with(from_fn("split-concat", concat::split))
        .with(FoldConstants::up_to(MOST_FOLDED))
        .with(from_fn("canonicalize", canonicalize::canonicalize))
        .with(from_fn("cse", cse))
        .with(for_target("lower-sorts", decompose::sorts, target))
        .with(for_target("split-depth", depth::split, target))
        .with(for_target("split-reductions", reductions::split, target))
        .with(from_fn("dce", dce))
        .with(for_target("decompose-unfused", decompose::unfused, target))
        .with(for_target("copy-kernel-operands", ownership::copy_kernel_operands, target))
        .with(from_fn("isolate-outputs", ownership::isolate_outputs))
        .with(from_fn("own-targets", ownership::own_targets))
}
