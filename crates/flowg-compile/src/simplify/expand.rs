//! Replaces what no template takes by what one does.

use std::collections::HashSet;

use flowg_ir::{BinaryOp, Builder, DType, Dim, FunctionGraph, Module, Node, Op, ReduceOp, Result, Type, Value};

use super::{copy, rebuild, runs_kernel};
use crate::Target;
use crate::fuse::{Uses, is_in_place, plain_attention};
use crate::templates::{claims_attention, is_routed, radix};

/// The tiled product takes a workgroup axis for its batch, and this is what every device allows on one.
const MOST_BATCHES: i64 = 65_535;

/// Decomposes composites, all but softmax, whose fate depends on its neighbours.
pub(super) fn composites(module: &mut Module, graph: &FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    let mut graph = graph.clone();
    while let uses = Uses::of(&graph)
        && graph.nodes().iter().any(|node| !is_claimed(&graph, &uses, node, target))
    {
        graph = rebuild(module, &graph, |b, node, operands| match node.op() {
            _ if is_claimed(&graph, &uses, node, target) => copy(b, node, operands),
            Op::MatMul { transpose_b, .. } => {
                let dtype = graph.ty(node.results()[0]).dtype();
                Ok(vec![summed_products(b, operands[0], operands[1], *transpose_b, dtype)?])
            }
            op => b.decompose(op, operands),
        })?;
    }
    if !graph.nodes().iter().any(|node| matches!(node.op(), Op::Sort { .. })) {
        return Ok(graph);
    }
    let graph = rebuild(module, &graph, copy)?;
    let uses = Uses::of(&graph);
    rebuild(module, &graph, |b, node, operands| {
        let mut results = copy(b, node, operands)?;
        if let Op::Sort { axis, descending } = *node.op() {
            let needs_order = uses.is_output(node.results()[1]) || !uses.users(node.results()[1]).is_empty();
            results[0] =
                match target.sorts_values && !needs_order && radix::applies(b.ty(operands[0]).shape(), axis, target) {
                    true => b.push(Op::Sorted { axis, descending }, operands)?[0],
                    false => in_order(b, operands[0], axis, results[1])?,
                };
        }
        Ok(results)
    })
}

/// Gives a custom operation's kernel a plain copy of each constant that may lie packed in memory.
pub(super) fn packable_operands(module: &mut Module, graph: &FunctionGraph) -> Result<FunctionGraph> {
    rebuild(module, graph, |b, node, operands| {
        let mut operands = operands.to_vec();
        for operand in operands.iter_mut().filter(|_| matches!(node.op(), Op::Custom(_))) {
            if let Some(&Op::Constant(id)) = b.graph().producer(*operand).map(Node::op)
                && (b.module().constant(id).codec().is_some()
                    || b.ty(*operand).rank() > 1 && b.ty(*operand).dtype().is_float())
            {
                *operand = b.push(Op::Reshape(b.ty(*operand).shape().to_vec()), &[*operand])?[0];
            }
        }
        copy(b, node, &operands)
    })
}

/// Decomposes each softmax that is not the middle of an attention.
pub(super) fn softmaxes(module: &mut Module, graph: &FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    let uses = Uses::of(graph);
    // One thread is faster with two products in vectors than with an attention key by key.
    let attentions =
        (0..graph.nodes().len()).filter(|_| !target.serial).filter_map(|node| plain_attention(graph, &uses, node));
    let claimed: HashSet<_> = attentions.map(|attention| graph.nodes()[attention.softmax].results()[0]).collect();
    rebuild(module, graph, |b, node, operands| match node.op() {
        Op::Softmax if !claimed.contains(&node.results()[0]) => b.decompose(node.op(), operands),
        _ => copy(b, node, operands),
    })
}

fn is_claimed(graph: &FunctionGraph, uses: &Uses, node: &Node, target: &Target) -> bool {
    let ty = |operand: usize| graph.ty(node.operands()[operand]);
    match node.op() {
        // The last step of a layer norm joins the first, which takes off the mean, only as a reduction.
        Op::RmsNorm { .. } => {
            graph.producer(node.operands()[0]).is_none_or(|source| *source.op() != Op::Binary(BinaryOp::Sub))
        }
        Op::Silu | Op::Rope { .. } | Op::Softmax => true,
        Op::Clock => target.clock,
        Op::ArgMax => ty(0).dtype().bytes() <= 4,
        Op::MatMul { .. } => {
            let batch: Dim = ty(1).shape()[..ty(1).rank() - 2].iter().product();
            graph.ty(node.results()[0]).dtype().bytes() <= 4 && batch.as_const() <= Some(MOST_BATCHES)
        }
        Op::CachedAttention { .. } => claims_attention(ty(0).shape(), ty(1).shape()),
        Op::ExpertMatMul { .. } => is_routed(graph, node) && !target.serial,
        Op::SelectiveScan => {
            graph.producer_index(node.results()[0]).is_some_and(|number| is_in_place(graph, uses, number))
        }
        op => op.is_primitive() || runs_kernel(node, target),
    }
}

/// A matrix product as one fused reduction, for what the tiles do not take.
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
