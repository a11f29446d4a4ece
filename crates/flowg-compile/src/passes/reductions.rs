//! Folds a few long columns in two steps, so that neighbouring threads read neighbouring elements.

use flowg_ir::{Dim, FunctionGraph, Module, Node, Op, Result, rewrite};

use crate::Target;

/// The most threads of the first step for each compute unit, and the fewest elements for each thread. Fewer elements than
/// such threads do not repay the second step.
const THREADS: u32 = 2048;
const LEAST_EACH: u32 = 8;

/// How many rows the first step leaves, if `node` is such a fold.
fn rows_left(graph: &FunctionGraph, node: &Node, target: &Target) -> Option<u32> {
    let Op::Reduce { axis, .. } = *node.op() else { return None };
    let (ty, wanted) = (graph.ty(node.operands()[0]), THREADS * target.compute_units);
    let (width, columns) =
        (target.guess(&ty.shape()[axis + 1..].iter().product()), graph.ty(node.results()[0]).elements());
    let (len, columns) = (target.guess(&ty.shape()[axis]), target.guess(&columns).max(1));
    let rows: u32 = 1 << (wanted / columns).min(len / LEAST_EACH).checked_ilog2()?;
    let is_exact = ty.dtype().bytes() >= 4 || !ty.dtype().is_float();
    (width > 1 && rows >= 16 && is_exact && len.saturating_mul(columns) >= wanted).then_some(rows)
}

pub(super) fn split(module: &mut Module, graph: &FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    if !target.multi_dispatch || graph.nodes().iter().all(|node| rows_left(graph, node, target).is_none()) {
        return Ok(graph.clone());
    }
    rewrite(module, graph, |r| {
        let (&Op::Reduce { op, axis }, Some(rows)) = (r.op(), rows_left(graph, r.node(), target)) else {
            return Ok(None);
        };
        let (x, rows) = (r.operands()[0], Dim::from(rows));
        let (mut shape, dtype) = (r.ty(x).shape().to_vec(), r.ty(x).dtype());
        let (rounds, fill) = (shape[axis].ceil_div(&rows), r.literal(op.identity(dtype), dtype)?);
        let padded = r.pad(x, fill, axis, 0, &rounds * &rows - &shape[axis])?;
        shape.splice(axis..=axis, [rounds, rows]);
        let parts = r.reshape(padded, shape).and_then(|stacked| r.reduce(op, stacked, axis))?;
        Ok(Some(vec![r.reduce(op, parts, axis)?]))
    })
}
