//! Graph passes: each rebuilds a function, node by node, through a rule.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use flowg_ir::{Builder, DType, FunctionGraph, Module, Node, Op, Result, Value, Wire};

use crate::Target;
use crate::templates::{Template, claims_attention};

/// A function that computes the same from only what the templates take, with nothing dead or computed twice, and with
/// each output the result of a node of its own.
pub(crate) fn simplify(module: &mut Module, graph: &FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    let mut graph = graph.clone();
    while graph.nodes().iter().any(|node| !is_claimed(&graph, node)) {
        graph = rebuild(module, &graph, |b, node, operands| match is_claimed(&graph, node) {
            true => copy(b, node, operands),
            false => b.decompose(node.op(), operands),
        })?;
    }
    let mut seen = HashMap::new();
    let mut versions = HashSet::new();
    let folded = rebuild(module, &graph, |b, node, operands| {
        if names_state(node) {
            return copy(b, node, operands).inspect(|results| versions.extend(results.iter().copied()));
        }
        let mut operands = operands.to_vec();
        let mut push = |b: &mut Builder<'_>, op: Op, operands: &[Value]| match seen.entry((op, operands.to_vec())) {
            Entry::Occupied(known) => Ok(Vec::clone(known.get())),
            Entry::Vacant(new) => b.push(new.key().0.clone(), operands).map(|results| new.insert(results).clone()),
        };
        // The cast joins whatever computes the operand, which then writes half as much for the product to read.
        if Template::anchored_by(&graph, node, target) == Some(Template::TileMatmul)
            && b.ty(operands[0]).dtype() == DType::F32
        {
            operands[0] = push(b, Op::Cast(DType::F16), &operands[..1])?[0];
        }
        let result = graph.ty(node.results()[0]);
        match only_reshapes(&graph, node) {
            // A copy of a state version outlives the version, so it cannot be replaced by it.
            true if b.ty(operands[0]) == result && !versions.contains(&operands[0]) => Ok(vec![operands[0]]),
            true => push(b, Op::Reshape(result.shape().to_vec()), &operands[..1]),
            false => push(b, node.op().clone(), &operands),
        }
    })?;
    rebuild(module, &folded, copy)
}

/// Whether a node's result is a version of a state slot.
pub(crate) fn names_state(node: &Node) -> bool {
    matches!(node.op(), Op::State(_)) || updates_state(node)
}

pub(crate) fn updates_state(node: &Node) -> bool {
    node.wires().first() == Some(&Wire::BorrowMut)
}

fn is_claimed(graph: &FunctionGraph, node: &Node) -> bool {
    let shape = |operand: usize| graph.ty(node.operands()[operand]).shape();
    match node.op() {
        Op::RmsNorm { .. } | Op::Silu | Op::ArgMax | Op::Rope { .. } => true,
        Op::CachedAttention { .. } => claims_attention(shape(0), shape(1)),
        op => op.is_primitive(),
    }
}

/// Whether a node's result has its first operand's elements, in their order.
fn only_reshapes(graph: &FunctionGraph, node: &Node) -> bool {
    let Some(&first) = node.operands().first() else { return false };
    let (from, to) = (graph.ty(first), graph.ty(node.results()[0]));
    let keeps_all = || from.dtype() == to.dtype() && from.elements() == to.elements();
    match node.op() {
        Op::Reshape(_) | Op::Broadcast(_) | Op::Cast(_) | Op::Bitcast(_) | Op::Slice { step: 1, .. } => keeps_all(),
        // Every index into an axis of one is clamped to zero.
        Op::Gather => {
            keeps_all() && from.shape()[..node.operands().len() - 1].iter().all(|dim| dim.as_const() == Some(1))
        }
        _ => false,
    }
}

/// Moves become reads: buffers are reused by their lifetimes, whatever the wires allow.
fn copy(b: &mut Builder<'_>, node: &Node, operands: &[Value]) -> Result<Vec<Value>> {
    let wires: Vec<_> = node.wires().iter().map(|&wire| if wire == Wire::Move { Wire::Read } else { wire }).collect();
    b.push_wired(node.op().clone(), operands, &wires)
}

/// Which nodes an output or an update of state depends on.
fn live_nodes(graph: &FunctionGraph) -> Vec<bool> {
    let mut needed: HashSet<_> = graph.outputs().iter().map(|(_, value)| *value).collect();
    let mut live = vec![false; graph.nodes().len()];
    for (node, live) in graph.nodes().iter().zip(&mut live).rev() {
        *live = updates_state(node) || node.results().iter().any(|result| needed.contains(result));
        if *live {
            needed.extend(node.operands());
        }
    }
    live
}

/// Hands each live node, with its operands' copies, to `rule`, which gives its results' copies.
fn rebuild(
    module: &mut Module,
    graph: &FunctionGraph,
    mut rule: impl FnMut(&mut Builder<'_>, &Node, &[Value]) -> Result<Vec<Value>>,
) -> Result<FunctionGraph> {
    let mut b = Builder::new(module, graph.name());
    let mut copies: HashMap<_, _> =
        graph.inputs().iter().map(|(name, value)| (*value, b.input(name, graph.ty(*value).clone()))).collect();
    for (node, _) in graph.nodes().iter().zip(live_nodes(graph)).filter(|(_, live)| *live) {
        b.set_origin(node.origin());
        let operands: Vec<_> = node.operands().iter().map(|operand| copies[operand]).collect();
        let results = rule(&mut b, node, &operands)?;
        copies.extend(node.results().iter().copied().zip(results));
    }
    let mut taken = HashSet::new();
    for (name, value) in graph.outputs() {
        let mut value = copies[value];
        let computed =
            b.graph().producer(value).is_some_and(|node| !names_state(node) && !matches!(node.op(), Op::Constant(_)));
        if !computed || !taken.insert(value) {
            b.set_origin(name);
            value = b.push(Op::Reshape(b.ty(value).shape().to_vec()), &[value])?[0];
        }
        b.output(name, value);
    }
    b.finish()
}
