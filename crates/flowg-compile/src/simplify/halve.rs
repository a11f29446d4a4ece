//! Stores a value in f16 if all that read it would round it to f16 anyway.
//!
//! The cast joins the group that computes the value, which then writes half as much for matrix tiles to read. A value
//! that others need whole gets a copy in f16 if the tiles read it often enough to repay a dispatch.

use flowg_ir::{DType, FunctionGraph, Module, Op, Result};
use foldhash::HashMap;

use super::{copy, names_state, rebuild};
use crate::Target;
use crate::fuse::{Uses, plain_attention, result_of};
use crate::templates::Template;

/// The columns of a large tile, each of which reads the whole left operand.
const TILE_COLUMNS: u32 = 128;
/// The bytes that each compute unit could have read during a dispatch's barrier.
const BARRIER_BYTES: u64 = 64 << 10;

pub(super) fn halve(module: &mut Module, graph: FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    if target.matrix.is_none() {
        return Ok(graph);
    }
    let graph = &graph;
    let (uses, nodes) = (Uses::of(graph), graph.nodes());
    // For each node, the positions of the operands that it rounds.
    let mut rounds = vec![0..0; nodes.len()];
    let (mut halved, mut copied) = (vec![false; graph.value_count()], vec![false; graph.value_count()]);
    // For each node, how often tiles read its first operand.
    let mut passes = vec![0; nodes.len()];
    for (number, node) in nodes.iter().enumerate().rev() {
        let result = result_of(node);
        let is_rounded = |&user: &usize| {
            nodes[user]
                .operands()
                .iter()
                .enumerate()
                .all(|(i, &operand)| operand != result || rounds[user].contains(&i))
        };
        let can_halve = graph.ty(result).dtype() == DType::F32
            && !uses.is_formula(result)
            && !node.operands().is_empty()
            && !names_state(node);
        halved[result.index()] = can_halve && !uses.is_output(result) && uses.users(result).iter().all(is_rounded);
        let reads: u64 = uses.users(result).iter().filter(|user| is_rounded(user)).map(|&user| passes[user]).sum();
        // Each read saves two bytes an element, and the copy moves six.
        let saved = || 2 * reads.saturating_sub(3) * u64::from(target.guess(&graph.ty(result).elements()));
        copied[result.index()] = can_halve
            && !halved[result.index()]
            && !uses.is_view(node)
            && reads > 3
            && target.tuned("tile_matmul.copy", 1) == 1
            && saved() > BARRIER_BYTES * u64::from(target.compute_units);
        if halved[result.index()] && uses.is_view(node) {
            (rounds[number], passes[number]) = (0..1, reads);
        } else if let Some(attention) = plain_attention(graph, &uses, number) {
            if Template::for_plain_attention(graph, node, target) == Template::TileAttention {
                (rounds[attention.scores], rounds[number]) = (0..2, 1..2);
            }
        } else if Template::anchored_by(graph, node, target) == Some(Template::TileMatmul) {
            let columns = target.guess(&graph.ty(node.operands()[1]).shape()[0]);
            (rounds[number], passes[number]) = (0..1, columns.div_ceil(TILE_COLUMNS).into());
        }
    }
    let mut copies = HashMap::default();
    rebuild(module, graph, |b, node, operands| {
        let mut operands = operands.to_vec();
        for operand in rounds[graph.producer_index(result_of(node)).expect("it is a node's")].clone() {
            operands[operand] = *copies.get(&operands[operand]).unwrap_or(&operands[operand]);
        }
        if let Op::Pad { .. } = node.op() {
            operands[1] = b.cast(operands[1], b.ty(operands[0]).dtype())?;
        }
        let mut results = copy(b, node, &operands)?;
        if halved[result_of(node).index()] && !uses.is_view(node) {
            results[0] = b.cast(results[0], DType::F16)?;
        }
        if copied[result_of(node).index()] {
            copies.insert(results[0], b.cast(results[0], DType::F16)?);
        }
        Ok(results)
    })
}
