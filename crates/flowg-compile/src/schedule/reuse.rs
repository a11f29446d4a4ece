//! Which memory a branch, a loop or a scatter may take over for its results, so that nothing is copied.

use std::collections::HashSet;

use flowg_ir::{FunctionGraph, Node, Op, StateId, Value};

/// By [`Value::index`], the last node that reads each value. An output is read after them all.
pub(super) fn last_reads(graph: &FunctionGraph) -> Vec<usize> {
    let mut last = vec![0; graph.value_count()];
    for (number, node) in graph.nodes().iter().enumerate() {
        let read = &node.operands()[usize::from(*node.op() == Op::Assign)..];
        read.iter().for_each(|operand| last[operand.index()] = number);
    }
    graph.outputs().iter().for_each(|(_, output)| last[output.index()] = usize::MAX);
    last
}

/// The input that an output is, or that it is a scatter into.
pub(super) fn ancestor(graph: &FunctionGraph, output: usize) -> Option<usize> {
    let mut value = graph.outputs()[output].1;
    while let Some(node) = graph.producer(value) {
        value = *node.operands().first().filter(|_| matches!(node.op(), Op::Scatter(_)))?;
    }
    graph.inputs().iter().position(|&(_, input)| input == value)
}

/// The slots that are overwritten once and whole, and so are free once they have been read, with their old and new values.
pub(super) fn overwritten(graph: &FunctionGraph) -> impl Iterator<Item = (StateId, Value, Value)> {
    let updated: HashSet<_> =
        graph.nodes().iter().filter(|node| node.updates_state()).map(|node| node.operands()[0]).collect();
    let is_last = move |node: &&Node| *node.op() == Op::Assign && !updated.contains(&node.results()[0]);
    graph.nodes().iter().filter(is_last).filter_map(|node| match graph.producer(node.operands()[0])?.op() {
        Op::State(slot) => Some((*slot, node.operands()[0], node.operands()[1])),
        _ => None,
    })
}
