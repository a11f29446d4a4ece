//! Finds the f32 values that all their readers round to f16, and that can therefore be stored in less room.

use flowg_ir::{DType, FunctionGraph, Op};

use crate::Target;
use crate::claims::{Template, Views, plain_attention, result_of};

/// How the elements of a value lie in its buffer, row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Storage {
    /// In its own type.
    Plain,
    /// In two planes of 16-bit elements. The first holds each element as an f16, and is all that matrix tiles read. Where
    /// an element is too large for that, the second holds its exponent and leading bits.
    Compact,
    /// In the first of those planes alone, since no element is too large.
    Halves,
}

/// By [`Value::index`](flowg_ir::Value::index), how each value lies if it is stored, given which of them fit halves.
pub(crate) fn storage_of_values(graph: &FunctionGraph, fit_halves: &[bool], target: &Target) -> Vec<Storage> {
    let storage = |(is_rounded, &fits): (bool, &bool)| match (is_rounded, fits) {
        (false, _) => Storage::Plain,
        (true, false) => Storage::Compact,
        (true, true) => Storage::Halves,
    };
    rounded_values(graph, target).into_iter().zip(fit_halves).map(storage).collect()
}

fn rounded_values(graph: &FunctionGraph, target: &Target) -> Vec<bool> {
    let mut compact = vec![false; graph.value_count()];
    if target.matrix.is_none() {
        return compact;
    }
    let (views, nodes) = (Views::of(graph), graph.nodes());
    // For each node, the positions of the operands that it rounds.
    let mut rounds = vec![0..0; nodes.len()];
    for (number, node) in nodes.iter().enumerate().rev() {
        let result = result_of(node);
        let is_rounded_by = |&user: &usize| {
            let mut places = nodes[user].operands().iter().enumerate().filter(|(_, operand)| **operand == result);
            places.all(|(place, _)| rounds[user].contains(&place))
        };
        compact[result.index()] = graph.ty(result).dtype() == DType::F32
            && !node.operands().is_empty()
            && !matches!(
                node.op(),
                Op::SelectiveScan | Op::DeltaRule | Op::Custom(_) | Op::Map { .. } | Op::Scatter(_)
            )
            && !node.names_state()
            && !views.is_output(result)
            && views.users(result).iter().all(is_rounded_by);
        if compact[result.index()] && views.is_view(node) {
            rounds[number] = 0..1;
        } else if let Some(attention) = plain_attention(graph, &views, number) {
            if Template::for_plain_attention(graph, node, target) == Template::TileAttention {
                (rounds[attention.scores], rounds[number]) = (0..2, 1..2);
            }
        } else if Template::anchored_by(graph, node, target) == Some(Template::TileMatmul) {
            rounds[number] = 0..1;
        }
    }
    compact
}
