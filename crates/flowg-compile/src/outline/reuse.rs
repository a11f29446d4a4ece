//! Which memory a branch, a loop or a scatter may take over for its results, so that nothing is copied.

use flowg_ir::{FunctionGraph, Op, Value};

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

/// The versions of state that are overwritten whole, and whose slots are therefore free once they have been read.
pub(super) fn overwritten(graph: &FunctionGraph) -> impl Iterator<Item = Value> {
    let targets = graph.nodes().iter().filter(|node| *node.op() == Op::Assign).map(|node| node.operands()[0]);
    targets.filter(|&target| graph.producer(target).is_some_and(|node| matches!(node.op(), Op::State(_))))
}
