//! Gives each array that a map updates memory of its own, which then becomes the map's result.

use flowg_ir::{FunctionGraph, Module, Op, Result};

use super::{copy, names_state, rebuild};
use crate::fuse::Uses;

pub(super) fn own_targets(module: &mut Module, graph: FunctionGraph) -> Result<FunctionGraph> {
    if !graph.nodes().iter().any(|node| matches!(node.op(), Op::Map { targets: 1.., .. })) {
        return Ok(graph);
    }
    let uses = Uses::of(&graph);
    rebuild(module, &graph, |b, node, operands| {
        let (mut operands, given) = (operands.to_vec(), node.operands());
        let targets = if let Op::Map { targets, .. } = node.op() { *targets } else { 0 };
        for (operand, &target) in operands.iter_mut().zip(&given[..targets]) {
            let is_own = graph.producer(target).is_some_and(|x| !names_state(x) && !matches!(x.op(), Op::Constant(_)))
                && !uses.is_output(target)
                && uses.users(target).len() == 1
                && given.iter().filter(|&&other| other == target).count() == 1;
            if !is_own {
                *operand = b.push(Op::Reshape(b.ty(*operand).shape().into()), &[*operand])?[0];
            }
        }
        copy(b, node, &operands)
    })
}
