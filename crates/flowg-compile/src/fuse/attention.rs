//! Finds attention in a graph that spells it out: a product, elementwise steps, a softmax and another product.

use flowg_ir::{DType, FunctionGraph, Node, Op, Value};

use super::{Uses, is_elementwise};
use crate::simplify::names_state;
use crate::templates::claims_width;

/// The most steps between the scores and the softmax.
const MAX_STEPS: usize = 8;

/// The nodes before the last product. Scales, masks, biases and caps are all among the steps.
#[derive(Clone, Debug)]
pub struct PlainAttention {
    /// The first product.
    pub scores: usize,
    /// The elementwise nodes after it, last first.
    pub steps: Vec<usize>,
    /// The softmax of the last step.
    pub softmax: usize,
}

/// The attention that ends in the node `last`, if one does.
pub(crate) fn plain_attention(graph: &FunctionGraph, uses: &Uses, last: usize) -> Option<PlainAttention> {
    let (nodes, node) = (graph.nodes(), &graph.nodes()[last]);
    let (Op::MatMul { transpose_b: false, .. }, &[weights, values]) = (node.op(), node.operands()) else { return None };
    // The node that computes a value for one user alone, and that can wait for the last.
    let private = |value: Value| {
        let reads_state =
            |&node: &usize| nodes[node].operands().iter().any(|&x| graph.producer(x).is_some_and(names_state));
        graph
            .producer_index(value)
            .filter(|node| uses.users(value).len() == 1 && !uses.is_output(value) && !reads_state(node))
    };
    let softmax = private(weights).filter(|&node| *nodes[node].op() == Op::Softmax && weights != values)?;

    let suits = |scores: &Node| {
        let [query, keys] = [0, 1].map(|operand| scores.operands()[operand]);
        let shape = graph.ty(query).shape();
        graph.ty(weights).dtype() == DType::F32
            && graph.ty(weights).elements().as_const() != Some(0)
            && graph.ty(scores.results()[0]).dtype() == DType::F32
            && [keys, values].iter().all(|&x| graph.ty(x).rank() == shape.len())
            && shape.last() == graph.ty(values).shape().last()
            && shape.last().is_some_and(claims_width)
            // A product that may end one attention does not begin another.
            && graph.producer(query).is_none_or(|source| *source.op() != Op::Softmax)
    };
    let mut paths = vec![(private(nodes[softmax].operands()[0])?, vec![])];
    loop {
        let (node, mut steps) = paths.pop()?;
        match nodes[node].op() {
            Op::MatMul { .. } if suits(&nodes[node]) => return Some(PlainAttention { scores: node, steps, softmax }),
            op if is_elementwise(op) && steps.len() < MAX_STEPS => {
                steps.push(node);
                paths.extend(
                    nodes[node].operands().iter().filter_map(|&operand| Some((private(operand)?, steps.clone()))),
                );
            }
            _ => {}
        }
    }
}
