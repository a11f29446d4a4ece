//! A function's boundary: state becomes inputs and outputs, and what a dialect cannot take is named.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use flowg_ir::trace::ASSUMPTIONS_KEY;
use flowg_ir::{Builder, Dim, FunctionGraph, Module, Node, Op, Result};

use super::Dialect;
use crate::Error;

/// Each slot that `graph` names becomes an input after the others, and its last version the output `NAME.next`.
pub(super) fn without_state(module: &mut Module, graph: &FunctionGraph) -> Result<FunctionGraph> {
    let mut b = Builder::new(module, graph.name());
    let inputs = graph.inputs().iter().map(|(name, value)| (*value, b.input(name, graph.ty(*value).clone())));
    let mut copies: HashMap<_, _> = inputs.collect();
    let named = graph.nodes().iter().filter_map(|node| if let Op::State(id) = node.op() { Some(*id) } else { None });
    let mut taken: HashSet<_> = graph.inputs().iter().chain(graph.outputs()).map(|(name, _)| name.clone()).collect();
    let (mut slots, mut slot_of) = (BTreeMap::new(), HashMap::new());
    for id in named.collect::<BTreeSet<_>>() {
        let state = b.module().state(id).clone();
        let name = free_name(&mut taken, state.name());
        slots.insert(id, (free_name(&mut taken, &format!("{name}.next")), b.input(name, state.ty().clone())));
    }
    for node in graph.nodes() {
        b.set_origin(node.origin());
        let operands: Vec<_> = node.operands().iter().map(|operand| copies[operand]).collect();
        let (results, slot) = match node.op() {
            Op::State(id) => (vec![slots[id].1], Some(*id)),
            op => {
                let updated = node.updates_state().then(|| slot_of[&node.operands()[0]]);
                (if *op == Op::Assign { vec![operands[1]] } else { b.push(op.clone(), &operands)? }, updated)
            }
        };
        if let Some(id) = slot {
            slot_of.insert(node.results()[0], id);
            slots.entry(id).and_modify(|(_, version)| *version = results[0]);
        }
        copies.extend(node.results().iter().copied().zip(results));
    }
    graph.outputs().iter().for_each(|(name, value)| b.output(name, copies[value]));
    slots.into_values().for_each(|(name, version)| b.output(name, version));
    b.finish()
}

fn free_name(taken: &mut HashSet<String>, wanted: &str) -> String {
    let mut name = wanted.to_owned();
    while name.is_empty() || !taken.insert(name.clone()) {
        name.push('_');
    }
    name
}

/// The names of the inputs and of the outputs, with `_` added to any that is empty or names another value too.
pub(crate) fn unique_names(graph: &FunctionGraph) -> [Vec<String>; 2] {
    let mut taken = HashSet::new();
    [graph.inputs(), graph.outputs()].map(|ports| ports.iter().map(|(name, _)| free_name(&mut taken, name)).collect())
}

/// The dimensions that must not be negative in a run: those that the importer assumed. One that cannot be read is -1.
pub(crate) fn assumptions(module: &Module) -> Vec<Dim> {
    let pinned = |name: &str| {
        let symbol = module.symbol(name)?;
        symbol.max().filter(|&max| max == symbol.min()).map(Dim::from)
    };
    let texts = module.metadata().texts(ASSUMPTIONS_KEY).unwrap_or_default();
    let dims = texts.iter().map(|text| text.parse().unwrap_or(Dim::from(-1)).substitute(pinned));
    dims.filter(|dim| dim.as_const().is_none_or(|value| value < 0)).collect()
}

pub(crate) fn place(graph: &FunctionGraph, node: &Node) -> String {
    let op = if let Op::Custom(custom) = node.op() { custom.name() } else { node.op().name() };
    match node.origin() {
        "" => format!("function {:?}: {}", graph.name(), op.escape_debug()),
        origin => format!("function {:?}: node {origin:?} ({})", graph.name(), op.escape_debug()),
    }
}

/// Names all the nodes that no pass can rewrite.
pub(super) fn check_nodes(module: &Module, graph: &FunctionGraph, dialect: &Dialect) -> Result<(), Error> {
    let (format, mut refused) = (dialect.name, Vec::new());
    graph.walk(&mut |graph, node| {
        let cause = match node.op() {
            Op::Custom(_) => format!("it has no body, and {format} cannot hold its kernel"),
            map @ Op::Map { .. } => {
                let operands: Vec<_> = node.operands().iter().map(|&operand| graph.ty(operand)).collect();
                super::maps::code(module, map, &operands).err().unwrap_or_default()
            }
            Op::Measure { .. } if !dialect.symbolic => {
                format!("the data decides a size, and {format} has static shapes")
            }
            _ => return,
        };
        refused.push(format!("{}: {cause}", place(graph, node)));
    });
    if refused.is_empty() { Ok(()) } else { Err(Error::unsupported(refused)) }
}

/// Refuses symbols that the format has no source for, and sizes at which the graph does not hold.
pub(super) fn check_sizes(module: &Module, graph: &FunctionGraph, dialect: &Dialect) -> Result<(), Error> {
    let axes = graph.inputs().iter().flat_map(|(_, input)| graph.ty(*input).shape());
    let mut known: BTreeSet<String> = axes.clone().filter_map(Dim::as_symbol).map(Into::into).collect();
    known.retain(|_| dialect.symbolic);
    let mut used: BTreeSet<String> = axes.flat_map(Dim::symbols).map(Into::into).collect();
    graph.walk(&mut |_, node| {
        known.extend(if let Op::Measure { symbol, .. } = node.op() { Some(symbol.to_string()) } else { None });
        node.op().map_dims(|dim| {
            used.extend(dim.symbols().into_iter().map(Into::into));
            dim.clone()
        });
    });
    let open: Vec<_> = used.difference(&known).map(|symbol| format!("--dim {symbol}=N")).collect();
    let cause = if !open.is_empty() {
        let why = if dialect.symbolic { "takes sizes only from the axes of inputs" } else { "has static shapes" };
        format!("{} {why}; give {}", dialect.name, open.join(" "))
    } else if assumptions(module).iter().any(|dim| dim.as_const().is_some()) {
        let assumed = module.metadata().texts(ASSUMPTIONS_KEY).unwrap_or_default().join(", ");
        format!("it does not hold for these sizes: none of {assumed} may be negative")
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(vec![format!("function {:?}: {cause}", graph.name())]))
}
