//! Graph passes: each rebuilds a function, node by node, through a rule.

mod columns;
mod expand;
mod fold;
mod halve;
mod targets;

use std::borrow::Cow;

use flowg_ir::{Builder, FunctionGraph, Module, Node, Op, Result, Value, Wire};
use foldhash::{HashMap, HashSet};

use crate::Target;

/// A function that computes the same from only what the templates take, with nothing dead or computed twice, and with
/// each output the result of a node of its own.
pub(crate) fn simplify(module: &mut Module, graph: &FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    let graph = expand::composites(module, graph, target)?;
    let graph = fold::fold(module, &graph)?;
    let graph = columns::in_two_steps(module, graph, target)?;
    let mut graph = rebuild(module, &graph, copy)?;
    if graph.nodes().iter().any(|node| *node.op() == Op::Softmax) {
        graph = expand::softmaxes(module, &graph, target)?;
    }
    if graph.nodes().iter().any(|node| runs_kernel(node, target)) {
        graph = expand::packable_operands(module, &graph)?;
    }
    halve::halve(module, graph, target).and_then(|graph| targets::own_targets(module, graph))
}

/// Whether a node is a custom operation that the target runs as its kernel.
fn runs_kernel(node: &Node, target: &Target) -> bool {
    matches!(node.op(), Op::Custom(custom) if custom.kernel().is_some() && target.has_passes)
}

/// `graph` with the bodies of its other custom operations written out.
pub(crate) fn without_customs<'a>(
    module: &mut Module,
    graph: &'a FunctionGraph,
    target: &Target,
) -> Result<Cow<'a, FunctionGraph>> {
    let is_custom = |node: &Node| matches!(node.op(), Op::Custom(_)) && !runs_kernel(node, target);
    let mut graph = Cow::Borrowed(graph);
    while graph.nodes().iter().any(is_custom) {
        graph = Cow::Owned(rebuild(module, &graph, |b, node, operands| match is_custom(node) {
            true => b.decompose(node.op(), operands),
            false => copy(b, node, operands),
        })?);
    }
    Ok(graph)
}

/// Whether a node's result is a version of a state slot.
pub(crate) fn names_state(node: &Node) -> bool {
    matches!(node.op(), Op::State(_)) || updates_state(node)
}

pub(crate) fn updates_state(node: &Node) -> bool {
    node.wires().first() == Some(&Wire::BorrowMut)
}

/// Moves become reads: buffers are reused by their lifetimes, whatever the wires allow.
fn copy(b: &mut Builder<'_>, node: &Node, operands: &[Value]) -> Result<Vec<Value>> {
    let wires: Vec<_> = node.wires().iter().map(|&wire| if wire == Wire::Move { Wire::Read } else { wire }).collect();
    b.push_wired(node.op().clone(), operands, &wires)
}

/// Which nodes an output, an update of state or an effect depends on.
pub(crate) fn live_nodes(graph: &FunctionGraph) -> Vec<bool> {
    let mut needed: HashSet<_> = graph.outputs().iter().map(|(_, value)| *value).collect();
    let mut live = vec![false; graph.nodes().len()];
    for (node, live) in graph.nodes().iter().zip(&mut live).rev() {
        *live = updates_state(node)
            || node.op().has_effect()
            || node.results().iter().any(|result| needed.contains(result));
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
    let mut taken = HashSet::default();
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
