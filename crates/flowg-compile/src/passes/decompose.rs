//! Replaces what no template takes by what one does.

use flowg_ir::passes::decompose;
use flowg_ir::{Builder, DType, Dim, FunctionGraph, Module, Node, Op, ReduceOp, Result, Type, Uses, Value, rewrite};
use foldhash::HashSet;

use crate::Target;
use crate::claims::{is_claimed, is_long_sort, plain_attention, result_of, runs_kernel};

/// Writes out the composites that may hold branches or loops: FFTs, and the custom operations and delta rules that do not
/// run as kernels.
pub(super) fn inline(module: &mut Module, graph: &FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    let is_straight = graph.nodes().iter().all(|node| node.op().bodies().is_empty() && !may_loop(node, target));
    let claimed: HashSet<_> = match graph.nodes().iter().any(|node| *node.op() == Op::DeltaRule) && is_straight {
        true => {
            let uses = Uses::of(graph);
            graph.nodes().iter().filter(|node| is_claimed(graph, &uses, node, target)).map(result_of).collect()
        }
        false => HashSet::default(),
    };
    decompose(module, graph, |_, node| {
        may_loop(node, target) || *node.op() == Op::DeltaRule && !claimed.contains(&result_of(node))
    })
}

fn may_loop(node: &Node, target: &Target) -> bool {
    matches!(node.op(), Op::Custom(_) | Op::Fft(_)) && !runs_kernel(node, target)
}

/// Decomposes each node that no template claims. A softmax stays, since its fate depends on its neighbours.
pub(super) fn unclaimed(module: &mut Module, graph: &FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    until_claimed(module, graph, |graph| {
        let uses = Uses::of(graph);
        graph.nodes().iter().map(|node| is_claimed(graph, &uses, node, target)).collect()
    })
}

/// Decomposes each softmax that is not the middle of an attention, and each scan that no longer works in place.
pub(super) fn unfused(module: &mut Module, graph: &FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    until_claimed(module, graph, |graph| {
        let uses = Uses::of(graph);
        // One thread is faster with two matmuls in vectors than with an attention key by key.
        let ends = (0..graph.nodes().len()).filter(|_| target.workgroup_barriers);
        let fused: HashSet<_> = ends.filter_map(|end| Some(plain_attention(graph, &uses, end)?.softmax)).collect();
        let stays = |(number, node): (usize, &Node)| match node.op() {
            Op::Softmax => fused.contains(&number),
            Op::RmsNorm(_) | Op::Sorted { .. } => true,
            _ => is_claimed(graph, &uses, node, target),
        };
        graph.nodes().iter().enumerate().map(stays).collect()
    })
}

/// Decomposes nodes until `claims` says of each that it stays.
fn until_claimed(
    module: &mut Module,
    graph: &FunctionGraph,
    claims: impl Fn(&FunctionGraph) -> Vec<bool>,
) -> Result<FunctionGraph> {
    let mut graph = graph.clone();
    while let stays = claims(&graph)
        && stays.contains(&false)
    {
        graph = rewrite(module, &graph, |r| match (r.op(), &r.operands().to_vec()[..]) {
            _ if stays[r.position()] => Ok(None),
            (&Op::MatMul { transpose_b, .. }, &[left, right]) => {
                let dtype = graph.ty(r.node().results()[0]).dtype();
                Ok(Some(vec![summed_products(r, left, right, transpose_b, dtype)?]))
            }
            (op, operands) => r.decompose(op, operands).map(Some),
        })?;
    }
    Ok(graph)
}

/// Kernels give a sort's order, so its values become a gather, or a sort of values alone where that is cheaper.
pub(super) fn sorts(module: &mut Module, graph: &FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    if !graph.nodes().iter().any(|node| matches!(node.op(), Op::Sort { .. })) {
        return Ok(graph.clone());
    }
    let graph = flowg_ir::passes::dce(module, graph)?;
    let uses = Uses::of(&graph);
    rewrite(module, &graph, |r| {
        let (&Op::Sort { axis, descending }, &[x]) = (r.op(), r.operands()) else { return Ok(None) };
        let (order, needs_order) = (r.keep(&[x])?[1], uses.is_used(r.node().results()[1]));
        let values = if target.value_sorts && !needs_order && is_long_sort(r.ty(x).shape(), axis, target) {
            r.push(Op::Sorted { axis, descending }, &[x])?[0]
        } else {
            in_order(r, x, axis, order)?
        };
        Ok(Some(vec![values, order]))
    })
}

/// A matmul as one fused reduction, for what the tiles do not take.
fn summed_products(
    b: &mut Builder<'_>,
    left: Value,
    mut right: Value,
    transposed: bool,
    dtype: DType,
) -> Result<Value> {
    let rank = b.ty(right).rank();
    if !transposed {
        right = b.transpose(right, &(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>())?;
    }
    let mut spread = |x: Value, from_end: usize| {
        let x = b.cast(x, dtype)?;
        let mut shape = b.ty(x).shape().to_vec();
        shape.insert(shape.len() - from_end, Dim::from(1));
        b.reshape(x, shape)
    };
    let (left, right) = (spread(left, 1)?, spread(right, 2)?);
    let products = b.mul(left, right)?;
    b.reduce(ReduceOp::Sum, products, b.ty(products).rank() - 1)
}

/// The elements of `x` at the positions along `axis` that `order` gives.
fn in_order(b: &mut Builder<'_>, x: Value, axis: usize, order: Value) -> Result<Value> {
    let ty = Type::new(DType::I32, b.ty(x).shape());
    let indices = (0..ty.rank()).map(|i| if i == axis { Ok(order) } else { b.iota(ty.clone(), i) });
    let indices = indices.collect::<Result<Vec<_>>>()?;
    b.gather(x, &indices)
}
