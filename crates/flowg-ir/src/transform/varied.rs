//! Which values have a derivative that matters.

use crate::{Body, FunctionGraph, Op, UnaryOp};

/// By [`crate::Value::index`], whether a value varies with the inputs that are marked.
pub(super) fn values(graph: &FunctionGraph, inputs: &[bool]) -> Vec<bool> {
    let mut varies = vec![false; graph.value_count()];
    for ((_, input), &is_marked) in graph.inputs().iter().zip(inputs) {
        varies[input.index()] = is_marked && graph.ty(*input).dtype().is_float();
    }
    for node in graph.nodes() {
        let given: Vec<_> = node.operands().iter().map(|operand| varies[operand.index()]).collect();
        if given.contains(&true) {
            for (&result, is_varied) in node.results().iter().zip(results(node.op(), &given, node.results().len())) {
                varies[result.index()] = is_varied && graph.ty(result).dtype().is_float();
            }
        }
    }
    varies
}

fn outputs(body: &Body, inputs: &[bool]) -> Vec<bool> {
    let varies = values(body, inputs);
    body.outputs().iter().map(|(_, output)| varies[output.index()]).collect()
}

/// Which of an operation's `count` results may vary, given which operands do.
pub(super) fn results(op: &Op, given: &[bool], count: usize) -> Vec<bool> {
    match op {
        Op::Unary(UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round) => vec![false],
        Op::If([then, otherwise]) => {
            outputs(then, &given[1..]).into_iter().zip(outputs(otherwise, &given[1..])).map(|(a, b)| a || b).collect()
        }
        Op::While { body, .. } => {
            let mut inputs = given[1..].to_vec();
            loop {
                let before = inputs.clone();
                inputs.iter_mut().zip(&outputs(body, &before)[1..]).for_each(|(input, next)| *input |= next);
                if inputs == before {
                    return inputs[..count].into();
                }
            }
        }
        _ => vec![true; count],
    }
}

/// Of the values that vary, those whose derivative reaches an output that is marked.
pub(super) fn reaching(graph: &FunctionGraph, varies: &[bool], outputs: impl Iterator<Item = bool>) -> Vec<bool> {
    let mut reaches = vec![false; graph.value_count()];
    for ((_, output), _) in graph.outputs().iter().zip(outputs).filter(|(_, is_marked)| *is_marked) {
        reaches[output.index()] = varies[output.index()];
    }
    for node in graph.nodes().iter().rev() {
        if node.results().iter().any(|result| reaches[result.index()]) {
            node.operands().iter().for_each(|operand| reaches[operand.index()] = varies[operand.index()]);
        }
    }
    reaches
}
