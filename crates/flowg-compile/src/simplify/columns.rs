//! Folds a few long columns in two steps, so that neighbouring threads read neighbouring elements.

use flowg_ir::{Dim, FunctionGraph, Module, Node, Op, Result};

use super::{copy, rebuild};
use crate::Target;
use crate::templates::fold_identity;

/// The threads of the first step for each compute unit, and the fewest elements that repay the second for each of those.
const THREADS: u32 = 2048;
const LEAST_EACH: u32 = 8;

/// How many rows the first step leaves, if `node` is such a fold.
fn rows_left(graph: &FunctionGraph, node: &Node, target: &Target) -> Option<u32> {
    let Op::Reduce { axis, .. } = *node.op() else { return None };
    let (ty, wanted) = (graph.ty(node.operands()[0]), THREADS * target.compute_units);
    let (width, columns) =
        (target.guess(&ty.shape()[axis + 1..].iter().product()), graph.ty(node.results()[0]).elements());
    let rows = 1 << (wanted / target.guess(&columns).max(1)).checked_ilog2()?;
    let is_exact = ty.dtype().bytes() >= 4 || !ty.dtype().is_float();
    (width > 1 && rows >= 16 && is_exact && target.guess(&ty.shape()[axis]) / rows >= LEAST_EACH).then_some(rows)
}

pub(super) fn in_two_steps(module: &mut Module, graph: FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    if !target.has_passes || graph.nodes().iter().all(|node| rows_left(&graph, node, target).is_none()) {
        return Ok(graph);
    }
    rebuild(module, &graph, |b, node, operands| {
        let (&Op::Reduce { op, axis }, Some(rows)) = (node.op(), rows_left(&graph, node, target)) else {
            return copy(b, node, operands);
        };
        let (mut shape, dtype, rows) = (b.ty(operands[0]).shape().to_vec(), b.ty(operands[0]).dtype(), Dim::from(rows));
        let (rounds, fill) = (shape[axis].ceil_div(&rows), b.literal(fold_identity(op, dtype), dtype)?);
        let padded = b.pad(operands[0], fill, axis, 0, &rounds * &rows - &shape[axis])?;
        shape.splice(axis..=axis, [rounds, rows]);
        let parts = b.reshape(padded, shape).and_then(|stacked| b.reduce(op, stacked, axis))?;
        Ok(vec![b.reduce(op, parts, axis)?])
    })
}
