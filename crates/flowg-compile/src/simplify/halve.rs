//! Stores a value in f16 if all that read it would round it to f16 anyway.
//!
//! The cast joins the group that computes the value, which then writes half as much for matrix tiles to read.

use flowg_ir::{DType, FunctionGraph, Module, Op, Result};

use super::{copy, names_state, rebuild};
use crate::Target;
use crate::fuse::{Uses, plain_attention, result_of};
use crate::templates::Template;

pub(super) fn halve(module: &mut Module, graph: FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    if target.matrix.is_none() {
        return Ok(graph);
    }
    let graph = &graph;
    let (uses, nodes) = (Uses::of(graph), graph.nodes());
    // For each node, the positions of the operands that it rounds.
    let mut rounds = vec![0..0; nodes.len()];
    let mut halved = vec![false; graph.value_count()];
    for (number, node) in nodes.iter().enumerate().rev() {
        let result = result_of(node);
        let is_rounded = |&user: &usize| {
            nodes[user]
                .operands()
                .iter()
                .enumerate()
                .all(|(i, &operand)| operand != result || rounds[user].contains(&i))
        };
        halved[result.index()] = graph.ty(result).dtype() == DType::F32
            && !uses.is_formula(result)
            && !node.operands().is_empty()
            && !matches!(node.op(), Op::SelectiveScan | Op::Custom(_) | Op::Map { .. })
            && !names_state(node)
            && !uses.is_output(result)
            && uses.users(result).iter().all(is_rounded);
        if halved[result.index()] && uses.is_view(node) {
            rounds[number] = 0..1;
        } else if let Some(attention) = plain_attention(graph, &uses, number) {
            if Template::for_plain_attention(graph, node, target) == Template::TileAttention {
                (rounds[attention.scores], rounds[number]) = (0..2, 1..2);
            }
        } else if Template::anchored_by(graph, node, target) == Some(Template::TileMatmul) {
            rounds[number] = 0..1;
        }
    }
    rebuild(module, graph, |b, node, operands| {
        let mut operands = operands.to_vec();
        if let Op::Pad { .. } = node.op() {
            operands[1] = b.cast(operands[1], b.ty(operands[0]).dtype())?;
        }
        let mut results = copy(b, node, &operands)?;
        if halved[result_of(node).index()] && !uses.is_view(node) {
            results[0] = b.cast(results[0], DType::F16)?;
        }
        Ok(results)
    })
}
