//! Gives memory of their own to the values that need it, by copying them.

use flowg_ir::{Builder, FunctionGraph, Module, Node, Op, Result, Uses, Value, rewrite};
use foldhash::HashSet;

use crate::Target;
use crate::claims::runs_kernel;

/// Whether a node of the function writes the value, into working memory.
fn is_computed(graph: &FunctionGraph, value: Value) -> bool {
    graph.producer(value).is_some_and(|node| !node.names_state() && !matches!(node.op(), Op::Constant(_)))
}

fn may_be_packed(b: &Builder<'_>, value: Value) -> bool {
    let Some(&Op::Constant(id)) = b.graph().producer(value).map(Node::op) else { return false };
    b.module().constant(id).codec().is_some() || b.ty(value).rank() > 1 && b.ty(value).dtype().is_float()
}

/// Gives a custom operation's kernel a plain copy of each constant that may lie packed in memory.
pub(super) fn copy_kernel_operands(
    module: &mut Module,
    graph: &FunctionGraph,
    target: &Target,
) -> Result<FunctionGraph> {
    if !graph.nodes().iter().any(|node| runs_kernel(node, target)) {
        return Ok(graph.clone());
    }
    rewrite(module, graph, |r| {
        let mut operands = r.operands().to_vec();
        for operand in operands.iter_mut().filter(|_| runs_kernel(r.node(), target)).collect::<Vec<_>>() {
            if may_be_packed(r, *operand) {
                *operand = r.copy(*operand)?;
            }
        }
        r.keep(&operands).map(Some)
    })
}

/// Makes each output the result of a node of its own.
pub(super) fn isolate_outputs(module: &mut Module, graph: &FunctionGraph) -> Result<FunctionGraph> {
    let mut taken = HashSet::default();
    flowg_ir::rewrite_outputs(module, graph, |b, value| {
        if is_computed(b.graph(), value) && taken.insert(value) { Ok(value) } else { b.copy(value) }
    })
}

/// Gives each array that a map updates memory of its own, which then becomes the map's result.
pub(super) fn own_targets(module: &mut Module, graph: &FunctionGraph) -> Result<FunctionGraph> {
    if !graph.nodes().iter().any(|node| matches!(node.op(), Op::Map { targets: 1.., .. })) {
        return Ok(graph.clone());
    }
    let uses = Uses::of(graph);
    rewrite(module, graph, |r| {
        let &Op::Map { targets, .. } = r.op() else { return Ok(None) };
        let (mut operands, given) = (r.operands().to_vec(), r.node().operands());
        for (operand, &target) in operands.iter_mut().zip(&given[..targets]) {
            let is_taken_once =
                uses.has_one_user(target) && given.iter().filter(|&&other| other == target).count() == 1;
            if !(is_computed(graph, target) && is_taken_once) {
                *operand = r.copy(*operand)?;
            }
        }
        r.keep(&operands).map(Some)
    })
}
