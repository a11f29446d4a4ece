//! The order in which nodes can be lowered. Files should list them so, but not all do.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use onnx_protobuf::{GraphProto, NodeProto};

use super::Result;
use super::walk::place;
use crate::error::{refuse, require};

pub(super) fn subgraphs(node: &NodeProto) -> impl Iterator<Item = &GraphProto> {
    node.attribute.iter().flat_map(|attribute| attribute.g.as_ref().into_iter().chain(&attribute.graphs))
}

/// The names that a node reads, itself or from within its subgraphs.
fn reads(node: &NodeProto) -> Vec<&String> {
    let mut names: Vec<_> = node.input.iter().collect();
    for graph in subgraphs(node) {
        let own: HashSet<_> = (graph.input.iter().map(|input| &input.name))
            .chain(graph.initializer.iter().map(|tensor| &tensor.name))
            .chain(graph.node.iter().flat_map(|node| &node.output))
            .collect();
        let read = graph.node.iter().flat_map(reads).chain(graph.output.iter().map(|output| &output.name));
        names.extend(read.filter(|name| !own.contains(name)));
    }
    names
}

/// The nodes, each after those that it reads, and otherwise as they are listed.
pub(super) fn sorted(nodes: &[NodeProto]) -> Result<Vec<&NodeProto>> {
    let mut producers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            require!(producers.insert(name, index).is_none(), "{}: another node also gives {name:?}", place(node));
        }
    }
    let sources: Vec<Vec<usize>> =
        nodes.iter().map(|node| reads(node).iter().filter_map(|name| producers.get(name).copied()).collect()).collect();
    let mut readers = vec![Vec::new(); nodes.len()];
    for (index, sources) in sources.iter().enumerate() {
        sources.iter().for_each(|&source| readers[source].push(index));
    }
    let mut waiting: Vec<_> = sources.iter().map(Vec::len).collect();
    let mut ready: BinaryHeap<_> = (0..nodes.len()).filter(|&index| waiting[index] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(nodes.len());
    while let Some(Reverse(index)) = ready.pop() {
        order.push(&nodes[index]);
        for &reader in &readers[index] {
            waiting[reader] -= 1;
            ready.extend((waiting[reader] == 0).then_some(Reverse(reader)));
        }
    }
    let Some(mut stuck) = waiting.iter().position(|&count| count > 0) else { return Ok(order) };
    // A node that waits has a source that waits, so following sources ends in the cycle itself.
    let mut seen = HashSet::new();
    while seen.insert(stuck) {
        stuck = sources[stuck].iter().copied().find(|&source| waiting[source] > 0).unwrap_or(stuck);
    }
    refuse!(Malformed, "{}: it is part of a cycle", place(&nodes[stuck]))
}
