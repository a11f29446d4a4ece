//! How much a task computes and moves, for profiles and for estimates of time and energy.

use flowg_ir::{CachedAttention, Conv, Dim, FunctionGraph, Node, Op, Type, Value};

use super::{Task, Template, bytes, result_of};
use crate::PerKey;
use crate::claims::BATCH_TOKENS;

/// The iterations that a loop inside a kernel is taken to make.
const INNER_ITERATIONS: i64 = 16;

/// The work of a task.
#[derive(Clone, Debug)]
pub struct Work {
    /// Arithmetic operations; a multiplication and an addition are two.
    pub operations: Dim,
    /// The bytes that it reads and writes, each counted once.
    pub bytes: Dim,
    /// What an attention over a cache adds to both.
    pub per_key: Option<PerKey>,
}

fn size(graph: &FunctionGraph) -> i64 {
    let of_node = |node: &Node| {
        let inner = node.op().bodies().iter().fold(0, |sum: i64, body| sum.saturating_add(size(body)));
        let turns = match node.op() {
            Op::While { turns, .. } => turns.as_const().filter(|&turns| turns > 0).unwrap_or(INNER_ITERATIONS),
            _ => 1,
        };
        inner.saturating_mul(turns).clamp(1, 1 << 26)
    };
    graph.nodes().iter().map(of_node).sum::<i64>().min(1 << 26)
}

/// The operations of one node, but for those that depend on a cache.
pub fn operations(graph: &FunctionGraph, node: &Node) -> Dim {
    let (operand, results) = (|index: usize| graph.ty(node.operands()[index]), graph.ty(result_of(node)).elements());
    match node.op() {
        Op::Constant(_) | Op::Literal(..) | Op::DimValue(..) | Op::State(_) | Op::Assign => 0.into(),
        Op::Broadcast(_)
        | Op::Reshape(_)
        | Op::Transpose(_)
        | Op::Slice { .. }
        | Op::Concat { .. }
        | Op::Pad { .. } => 0.into(),
        Op::MatMul { .. } | Op::ExpertMatMul(_) => &results * &operand(0).shape()[operand(0).rank() - 1] * 2,
        Op::Conv(conv) => results * filter_length(operand(1), conv) * 2,
        Op::ConvTranspose(transposed) => operand(0).elements() * filter_length(operand(1), &transposed.conv) * 2,
        Op::Pool(pool) => results * pool.window.kernel.iter().map(|&length| Dim::from(length)).product::<Dim>(),
        Op::LayerNorm(_) | Op::GroupNorm(_) => results * 7,
        Op::SelectiveScan => &results * &operand(0).shape()[3] * 5,
        Op::DeltaRule => &results * &operand(0).shape()[3] * 7,
        Op::Reduce { .. } | Op::ArgMax => operand(0).elements(),
        Op::Scatter(_) => operand(1).elements(),
        Op::RmsNorm(_) | Op::Softmax | Op::Silu | Op::Rope(_) => results * 4,
        Op::Sort { .. } | Op::Sorted { .. } => results * 16,
        Op::Map { shape, body, .. } => shape.iter().product::<Dim>() * size(body),
        _ => results,
    }
}

/// The weights in one filter of a convolution.
fn filter_length(weights: &Type, conv: &Conv) -> Dim {
    conv.layout.inverse_order(weights.rank())[1..].iter().map(|&axis| &weights.shape()[axis]).product()
}

impl Task {
    /// Its work, given the bytes of each constant that is encoded or repacked.
    pub fn work(&self, graph: &FunctionGraph, packed: impl Fn(Value) -> Option<u64>) -> Work {
        let nodes = || self.nodes.iter().map(|&node| &graph.nodes()[node]);
        let read = |&value: &Value| {
            let (ty, packed) = (graph.ty(value), packed(value));
            let whole = packed.map_or_else(|| bytes(ty), |bytes| (bytes as i64).into());
            // Of a table that is indexed, only so many rows are read.
            let rows = |count: Dim| match ty.shape().first() {
                Some(all) if all.lower_bound() > Some(0) => &whole.floor_div(all) * &count.minimum(all),
                _ => whole.clone(),
            };
            let part = nodes().find_map(|node| {
                let operand = |index: usize| graph.ty(node.operands()[index]);
                match (node.op(), node.operands().iter().position(|&operand| operand == value)?) {
                    (Op::Gather, 0) => Some(whole.minimum(&bytes(graph.ty(result_of(node))))),
                    (Op::ExpertMatMul(_), 1) => Some(rows(operand(2).elements())),
                    (Op::SelectiveScan | Op::DeltaRule, 0) => Some(rows(operand(5).elements()) * 2),
                    (Op::Map { .. }, _) => Some(whole.minimum(&operations(graph, node))),
                    (Op::CachedAttention(_), 1..) if ty.rank() > 1 => Some(0.into()),
                    _ => None,
                }
            });
            part.unwrap_or(whole)
        };
        // A scan's writing of its state is counted with the reading.
        let sinks = if self.group.template == Template::Recurrence { 1 } else { usize::MAX };
        let written = self.group.branches.iter().take(sinks).map(|branch| bytes(graph.ty(branch.sink.source(graph))));
        let per_key = nodes().find_map(|node| {
            let (&Op::CachedAttention(CachedAttention { window, .. }), &[query, keys, values, _, positions, ..]) =
                (node.op(), node.operands())
            else {
                return None;
            };
            let values = if values == keys { 0.into() } else { graph.ty(values).shape()[3].clone() };
            let (query, keys) = (graph.ty(query), graph.ty(keys));
            // The tokens of a batch are those of as many sequences. Any others share one.
            let sequences = query.shape()[0].as_const().filter(|&tokens| tokens <= BATCH_TOKENS).unwrap_or(1);
            Some(PerKey {
                operations: (query.elements() + graph.ty(result_of(node)).elements()) * 2,
                bytes: &keys.shape()[2] * (&keys.shape()[3] + values) * sequences * keys.dtype().bytes() as i64,
                window,
                positions: graph.inputs().iter().position(|&(_, input)| input == positions),
            })
        });
        let operations = nodes().map(|node| operations(graph, node)).sum();
        Work { operations, bytes: self.reads.iter().map(read).chain(written).sum(), per_key }
    }
}
