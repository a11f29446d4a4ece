//! Who takes each value of a function, and which values cost nothing to compute where they are read.

use flowg_ir::{BinaryOp, FunctionGraph, Node, Op, Value};

/// The most nodes in a formula.
const MAX_FORMULA: usize = 24;

pub(crate) struct Uses {
    users: Vec<Vec<usize>>,
    outputs: Vec<bool>,
    /// For each formula, the nodes in its expression.
    formulas: Vec<Option<usize>>,
}

impl Uses {
    pub(crate) fn of(graph: &FunctionGraph) -> Self {
        let (mut users, mut outputs) = (vec![vec![]; graph.value_count()], vec![false; graph.value_count()]);
        for (number, node) in graph.nodes().iter().enumerate() {
            node.operands().iter().for_each(|operand| users[operand.index()].push(number));
        }
        users.iter_mut().for_each(Vec::dedup);
        graph.outputs().iter().for_each(|(_, value)| outputs[value.index()] = true);
        let mut uses = Self { users, outputs, formulas: vec![None; graph.value_count()] };
        for node in graph.nodes() {
            let is_arithmetic = matches!(
                node.op(),
                Op::Iota { .. }
                    | Op::Literal(..)
                    | Op::DimValue(..)
                    | Op::Cast(_)
                    | Op::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul)
            );
            if is_arithmetic || uses.is_view(node) {
                let size: Option<usize> = node.operands().iter().map(|operand| uses.formulas[operand.index()]).sum();
                uses.formulas[node.results()[0].index()] =
                    size.map(|size| size + 1).filter(|&size| size <= MAX_FORMULA);
            }
        }
        uses
    }

    /// Whether a value is a little arithmetic on its own coordinates, as the indices of a sliding window are.
    pub(crate) fn is_formula(&self, value: Value) -> bool {
        self.formulas[value.index()].is_some()
    }

    /// Whether a node only says where its first operand's elements are.
    pub(crate) fn is_view(&self, node: &Node) -> bool {
        match node.op() {
            Op::Reshape(_) | Op::Broadcast(_) | Op::Transpose(_) | Op::Slice { .. } | Op::Pad { .. } => true,
            Op::Gather => node.operands()[1..].iter().all(|&indices| self.is_formula(indices)),
            _ => false,
        }
    }

    /// The nodes that take `value`, in order.
    pub(crate) fn users(&self, value: Value) -> &[usize] {
        &self.users[value.index()]
    }

    pub(crate) fn is_output(&self, value: Value) -> bool {
        self.outputs[value.index()]
    }
}
