//! Cuts a deep matmul with few results along its depth, so that every compute unit has a part of it.

use flowg_ir::{Builder, DType, Dim, FunctionGraph, Module, Node, Op, ReduceOp, Result, Value, rewrite};
use foldhash::HashSet;

use crate::Target;
use crate::claims::{Views, is_linear, plain_attention};
use crate::weights::UNIT;

/// The rows and the columns of a workgroup's results, and the least depth that repays one.
const TILE: u32 = 64;
const SHALLOWEST: u32 = 2 * UNIT;
const MOST_PARTS: u32 = 64;

/// The depth of each part, if `node` is such a matmul. Packed weights are cut by their own template.
fn part_depth(graph: &FunctionGraph, node: &Node, target: &Target) -> Option<u32> {
    let (Op::MatMul { .. }, &[left, right]) = (node.op(), node.operands()) else { return None };
    let result = graph.ty(node.results()[0]);
    let depth = u32::try_from(graph.ty(left).shape().last()?.as_const()?).ok()?;
    let (batch, rest) = result.shape().split_at(graph.ty(right).rank() - 2);
    let (columns, rows) = rest.split_last()?;
    let [batch, rows, columns] =
        [batch.iter().product(), rows.iter().product(), columns.clone()].map(|dim: Dim| dim.as_const());
    let tiles = batch? as u64 * (rows? as u64).div_ceil(TILE.into()) * (columns? as u64).div_ceil(TILE.into());
    let parts =
        ((u64::from(target.compute_units) * 2).checked_div(tiles)? as u32).min(depth / SHALLOWEST).min(MOST_PARTS);
    let is_wide = matches!(result.dtype(), DType::F32 | DType::F64);
    if parts < 2 || !is_wide || is_linear(graph, node) {
        return None;
    }
    // Padding costs each load a comparison, so somewhat fewer parts are better if they come out even.
    let least = depth.div_ceil(parts).next_multiple_of(UNIT);
    let even = (least..2 * least).step_by(UNIT as usize).find(|&own| own < depth && depth.is_multiple_of(own));
    Some(even.unwrap_or(least))
}

/// `x` with an axis cut into parts of some depth, and the parts along a new first axis.
fn in_parts(b: &mut Builder<'_>, x: Value, axis: usize, depth: u32) -> Result<Value> {
    let (mut shape, dtype, depth) = (b.ty(x).shape().to_vec(), b.ty(x).dtype(), Dim::from(depth));
    let (parts, zero) = (shape[axis].ceil_div(&depth), b.literal(0, dtype)?);
    let missing = &parts * &depth - &shape[axis];
    let padded = if missing.as_const() == Some(0) { x } else { b.pad(x, zero, axis, 0, missing)? };
    shape.splice(axis..=axis, [parts, depth]);
    let order: Vec<_> = [axis].into_iter().chain((0..shape.len()).filter(|&other| other != axis)).collect();
    b.reshape(padded, shape).and_then(|cut| b.transpose(cut, &order))
}

pub(super) fn split(module: &mut Module, graph: &FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    if !target.multi_dispatch || graph.nodes().iter().all(|node| part_depth(graph, node, target).is_none()) {
        return Ok(graph.clone());
    }
    let views = Views::of(graph);
    let attention = |end| plain_attention(graph, &views, end).map(|plain| [plain.scores, end]);
    let in_attention: HashSet<_> = (0..graph.nodes().len()).filter_map(attention).flatten().collect();
    rewrite(module, graph, |r| {
        let depth = part_depth(graph, r.node(), target).filter(|_| !in_attention.contains(&r.position()));
        let (&Op::MatMul { transpose_b, .. }, &[left, right], Some(depth)) = (r.op(), r.operands(), depth) else {
            return Ok(None);
        };
        let (shape, rank) = (graph.ty(r.node().results()[0]).shape(), r.ty(right).rank());
        // All of the left operand's rows on one axis, since the parts make both operands batches.
        let (outer, own_depth) = r.ty(left).shape().split_at(r.ty(left).rank() - 1);
        let flat = [&outer[..rank - 2], &[outer[rank - 2..].iter().product()], own_depth].concat();
        let left = r.reshape(left, flat).and_then(|left| in_parts(r, left, rank - 1, depth))?;
        let right = in_parts(r, right, rank - 2 + usize::from(transpose_b), depth)?;
        let (op, shape) = (r.op().clone(), shape.to_vec());
        let parts = r.push(op, &[left, right])?[0];
        Ok(Some(vec![r.reduce(ReduceOp::Sum, parts, 0).and_then(|sum| r.reshape(sum, shape))?]))
    })
}
