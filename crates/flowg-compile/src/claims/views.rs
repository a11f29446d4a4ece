//! Which values cost nothing to compute where they are read.

use std::ops::Deref;

use flowg_ir::{BinaryOp, FunctionGraph, Node, Op, Uses, Value};

/// The most nodes in a formula.
const MAX_FORMULA: usize = 24;

/// A function's use lists, and its views and formulas.
pub(crate) struct Views {
    uses: Uses,
    /// For each formula, the nodes in its expression.
    formulas: Vec<Option<usize>>,
}

impl Views {
    pub(crate) fn of(graph: &FunctionGraph) -> Self {
        let mut views = Self { uses: Uses::of(graph), formulas: vec![None; graph.value_count()] };
        for node in graph.nodes() {
            let is_arithmetic = matches!(
                node.op(),
                Op::Iota { .. }
                    | Op::Literal(..)
                    | Op::DimValue(..)
                    | Op::Cast(_)
                    | Op::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul)
            );
            if is_arithmetic || views.is_view(node) {
                let size: Option<usize> = node.operands().iter().map(|operand| views.formulas[operand.index()]).sum();
                views.formulas[node.results()[0].index()] =
                    size.map(|size| size + 1).filter(|&size| size <= MAX_FORMULA);
            }
        }
        views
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
}

impl Deref for Views {
    type Target = Uses;

    fn deref(&self) -> &Uses {
        &self.uses
    }
}
