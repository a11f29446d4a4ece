//! Functions: SSA graphs of typed values.

use std::sync::Arc;

use crate::op::keywords;
use crate::{Dim, Op, Type};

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
}

/// Names a node for an error message.
pub(crate) fn place(function: &str, origin: &str, op: &Op) -> String {
    let name = match op {
        Op::Custom(custom) => custom.name(),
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

    pub(crate) fn publishes(&self) -> bool {
        self.nodes.iter().any(|node| node.op.has_effect() && !matches!(node.op, Op::Measure { .. }))
    }

    pub(crate) fn types_of(&self, ports: &[(String, Value)]) -> Vec<Type> {
        ports.iter().map(|(_, value)| self.ty(*value).clone()).collect()
    }
}
