//! Functions: SSA graphs of typed values.

use std::convert::Infallible;
use std::sync::Arc;

use crate::op::keywords;
use crate::{ConstId, Dim, Op, Scalar, Type};

/// An input or a node's result in one [`FunctionGraph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) u32);

impl Value {
    /// A number below [`FunctionGraph::value_count`], for side tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

keywords! {
    /// What a node may do with an operand's storage.
    Wire {
        /// Reads it.
        Read = "read",
        /// Takes it: nothing uses the value afterwards.
        Move = "move",
        /// Updates a state version in place. The result is the next version, and this one is stale.
        BorrowMut = "mut",
    }
}

/// One use of an operation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub(crate) op: Op,
    pub(crate) operands: Vec<Value>,
    pub(crate) wires: Vec<Wire>,
    pub(crate) results: Vec<Value>,
    pub(crate) origin: Arc<str>,
}

impl Node {
    /// The operation.
    pub fn op(&self) -> &Op {
        &self.op
    }

    /// The values that it takes.
    pub fn operands(&self) -> &[Value] {
        &self.operands
    }

    /// One wire for each operand.
    pub fn wires(&self) -> &[Wire] {
        &self.wires
    }

    /// The values that it defines.
    pub fn results(&self) -> &[Value] {
        &self.results
    }

    /// Where it came from, such as `blk.3.attn_q`; possibly empty.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// Whether it updates a state slot in place.
    pub fn updates_state(&self) -> bool {
        self.wires.first() == Some(&Wire::BorrowMut)
    }

    /// Whether its result is a version of a state slot.
    pub fn names_state(&self) -> bool {
        matches!(self.op, Op::State(_)) || self.updates_state()
    }

    pub(crate) fn must_run(&self) -> bool {
        self.updates_state() || self.op.has_effect()
    }
}

/// What a function, or an operation with its bodies, does besides computing its results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Effects {
    pub(crate) publishes: bool,
    pub(crate) asserts: bool,
    pub(crate) draws: bool,
}

impl Effects {
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            publishes: self.publishes || other.publishes,
            asserts: self.asserts || other.asserts,
            draws: self.draws || other.draws,
        }
    }
}

/// Names a node for an error message.
pub(crate) fn place(function: &str, origin: &str, op: &Op) -> String {
    let name = match op {
        Op::Custom(custom) => custom.name(),
        // It speaks of the node that it guards, whose origin it has.
        Op::Assert(_) if !origin.is_empty() => return format!("node {origin:?}"),
        _ => op.name(),
    };
    match origin {
        "" => format!("function {function:?}: {name}"),
        _ => format!("function {function:?}: node {origin:?} ({name})"),
    }
}

/// A function whose nodes are in program order, made by a [`crate::Builder`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct FunctionGraph {
    pub(crate) name: String,
    pub(crate) inputs: Vec<(String, Value)>,
    pub(crate) outputs: Vec<(String, Value)>,
    pub(crate) nodes: Vec<Node>,
    /// Each value's type, and the index of its node unless it is an input.
    pub(crate) values: Vec<(Type, Option<usize>)>,
}

impl FunctionGraph {
    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The named parameters.
    pub fn inputs(&self) -> &[(String, Value)] {
        &self.inputs
    }

    /// The named results.
    pub fn outputs(&self) -> &[(String, Value)] {
        &self.outputs
    }

    /// The nodes. Each comes after those that it uses, and state changes in this order.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The type of one of this function's values.
    pub fn ty(&self, value: Value) -> &Type {
        &self.values[value.index()].0
    }

    /// The node that defines a value, unless it is an input.
    pub fn producer(&self, value: Value) -> Option<&Node> {
        self.producer_index(value).map(|index| &self.nodes[index])
    }

    /// The position of that node in [`FunctionGraph::nodes`].
    pub fn producer_index(&self, value: Value) -> Option<usize> {
        self.values[value.index()].1
    }

    /// The number of values.
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// The symbols that it and its bodies give values to, each with its bound, in program order.
    pub fn measured(&self) -> Vec<(&str, &Dim)> {
        let mut symbols = Vec::new();
        for node in &self.nodes {
            if let Op::Measure { symbol, bound } = &node.op {
                symbols.push((&**symbol, bound));
            }
            symbols.extend(node.op.bodies().iter().flat_map(|body| body.measured()));
        }
        symbols
    }

    /// The number that all elements of a value are, if it is a literal or a broadcast of one.
    pub fn uniform(&self, value: Value) -> Option<Scalar> {
        let node = self.producer(value)?;
        let source = if let Op::Broadcast(_) = node.op { self.producer(node.operands[0])? } else { node };
        if let Op::Literal(number, _) = source.op { Some(number) } else { None }
    }

    /// For each node, whether an output, an update of state or an effect depends on it.
    pub fn live_nodes(&self) -> Vec<bool> {
        let (mut needed, mut live) = (vec![false; self.values.len()], vec![false; self.nodes.len()]);
        self.outputs.iter().for_each(|(_, output)| needed[output.index()] = true);
        for (node, live) in self.nodes.iter().zip(&mut live).rev() {
            *live = node.must_run() || node.results.iter().any(|result| needed[result.index()]);
            node.operands.iter().for_each(|operand| needed[operand.index()] |= *live);
        }
        live
    }

    /// Calls `visit` with each node and its function, those in bodies and in custom operations too.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a FunctionGraph, &'a Node)) {
        for node in &self.nodes {
            visit(self, node);
            match &node.op {
                Op::Custom(custom) => custom.body().into_iter().for_each(|body| body.walk(visit)),
                op => op.bodies().iter().for_each(|body| body.walk(visit)),
            }
        }
    }

    pub(crate) fn effects(&self) -> Effects {
        self.nodes.iter().map(|node| node.op.effects()).fold(Effects::default(), Effects::and)
    }

    /// The same function where constant `i` has become `ids[i]`.
    pub(crate) fn with_constants(&self, ids: &[ConstId]) -> Self {
        let mut function = self.clone();
        for Node { op, .. } in &mut function.nodes {
            *op = match &*op {
                Op::Constant(id) => Op::Constant(ids[id.index()]),
                Op::Custom(custom) => Op::Custom(Arc::new(custom.with_constants(ids))),
                op => {
                    op.map_bodies(|body| Ok::<_, Infallible>(body.with_constants(ids))).unwrap_or_else(|e| match e {})
                }
            };
        }
        function
    }

    pub(crate) fn types_of(&self, ports: &[(String, Value)]) -> Vec<Type> {
        ports.iter().map(|(_, value)| self.ty(*value).clone()).collect()
    }
}
