//! Whether requests may be stacked along a graph's first axis.
//!
//! A free first axis is not enough: a graph may sum over it, number its rows, or divide by their count. So this proves, node
//! by node, that each value for stacked requests is the values for the single ones, stacked. What it has no rule for is
//! not batched.

use std::collections::HashSet;

use flowg_ir::{BinaryOp, DType, Dim, FunctionGraph, Node, Op, ReduceOp, Type, Value};

/// Which axis of a value runs over the rows, with the rows outermost in it. A value without one is the same for all rows.
type Axis = Option<usize>;

struct Proof<'g> {
    graph: &'g FunctionGraph,
    /// The symbol that counts the rows.
    rows: &'g str,
    /// Truth values that hold if they hold for every row. They may be asserted, and go nowhere else.
    verdicts: HashSet<Value>,
}

impl Proof<'_> {
    fn counts_rows(&self, dim: &Dim) -> bool {
        dim.symbols().contains(self.rows)
    }

    /// `None` if the rows are in several axes, or in one whose length is no multiple of their count.
    fn axis(&self, ty: &Type) -> Option<Axis> {
        let mut found = ty.shape().iter().enumerate().filter(|(_, dim)| self.counts_rows(dim));
        let Some((axis, dim)) = found.next() else { return Some(None) };
        let for_one = dim.substitute(|symbol| (symbol == self.rows).then(|| 1.into()));
        let for_all: Dim = [for_one, Dim::symbol(self.rows)].into_iter().product();
        (found.next().is_none() && for_all == *dim).then_some(Some(axis))
    }

    fn axes(&self, values: &[Value]) -> Option<Vec<Axis>> {
        values.iter().map(|&value| self.axis(self.graph.ty(value))).collect()
    }

    fn has_rows_in_attributes(&self, op: &Op) -> bool {
        let mut found = false;
        op.map_dims(|dim| {
            found |= self.counts_rows(dim);
            dim.clone()
        });
        found
    }

    /// Whether the node folds the truth values of rows into a verdict, or hands verdicts on.
    fn judges(&self, node: &Node, operands: &[Axis]) -> bool {
        let has_verdict = node.operands().iter().any(|operand| self.verdicts.contains(operand));
        match node.op() {
            Op::Reduce { op: ReduceOp::Min, axis } => {
                let is_truth = self.graph.ty(node.operands()[0]).dtype() == DType::Bool;
                has_verdict || is_truth && operands[0] == Some(*axis)
            }
            Op::Assert(_) | Op::Reshape(_) | Op::Binary(BinaryOp::And) => has_verdict,
            _ => false,
        }
    }

    /// Whether no row of the node's results depends on another row, on its own index, or on the count of rows.
    fn keeps_rows_apart(&self, node: &Node, operands: &[Axis], result: Axis) -> bool {
        let shape = |value: Value| self.graph.ty(value).shape();
        let first = operands.first().copied().flatten();
        let is_last = || first.is_some_and(|axis| axis + 1 == shape(node.operands()[0]).len());
        let are_others_shared = || operands[1..].iter().all(Option::is_none);
        match node.op() {
            Op::Broadcast(_) => true,
            Op::Iota { axis, .. } => result != Some(*axis),
            Op::Reshape(_) => {
                let outer = |value, axis: Axis| axis.map(|axis| shape(value)[..axis].iter().product::<Dim>());
                outer(node.operands()[0], first) == outer(node.results()[0], result)
            }
            op if self.has_rows_in_attributes(op) => false,
            Op::Constant(_) | Op::Literal(..) | Op::DimValue(..) | Op::Assert(_) | Op::Transpose(_) => true,
            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) | Op::Bitcast(_) | Op::Silu => {
                true
            }
            Op::Slice { axis, .. }
            | Op::Pad { axis, .. }
            | Op::Concat { axis }
            | Op::Reduce { axis, .. }
            | Op::Scan { axis, .. }
            | Op::Sort { axis, .. }
            | Op::Sorted { axis, .. } => !operands.contains(&Some(*axis)),
            Op::Softmax | Op::ArgMax | Op::Fft(_) => !is_last(),
            Op::LayerNorm(_) | Op::RmsNorm(_) => !is_last() && are_others_shared(),
            // The axis that is summed over is the first operand's last.
            Op::MatMul { .. } => !is_last(),
            Op::Gather => first.is_none_or(|axis| axis + 1 >= operands.len()),
            Op::Conv(_) | Op::ConvTranspose(_) | Op::Pool(_) | Op::GroupNorm(_) => {
                first.is_none_or(|axis| axis == 0) && are_others_shared()
            }
            Op::Resize(resize) => first.is_none_or(|axis| !resize.axes.contains(&(axis as u32))),
            _ => false,
        }
    }

    fn admit(&mut self, node: &Node) -> Option<()> {
        let (operands, results) = (self.axes(node.operands())?, self.axes(node.results())?);
        if self.judges(node, &operands) {
            self.verdicts.extend(node.results());
            return Some(());
        }
        let has_verdict = node.operands().iter().any(|operand| self.verdicts.contains(operand));
        (!has_verdict && self.keeps_rows_apart(node, &operands, results.first().copied().flatten())).then_some(())
    }

    fn holds(mut self) -> bool {
        let graph = self.graph;
        let is_stackable = |value| match graph.ty(value).shape().first().and_then(Dim::as_symbol) {
            Some(symbol) if symbol == self.rows => self.axis(graph.ty(value)) == Some(Some(0)),
            _ => self.axis(graph.ty(value)) == Some(None),
        };
        let mut live = graph.nodes().iter().zip(graph.live_nodes()).filter(|(_, is_live)| *is_live);
        graph.inputs().iter().chain(graph.outputs()).all(|&(_, value)| is_stackable(value))
            && live.all(|(node, _)| self.admit(node).is_some())
            && graph.outputs().iter().all(|(_, value)| !self.verdicts.contains(value))
    }
}

/// The symbol that counts independent rows, if there is one. It is the first axis of each input and output that has it.
pub(super) fn batch_symbol(graph: &FunctionGraph) -> Option<&str> {
    let mut firsts = graph.inputs().iter().filter_map(|&(_, value)| graph.ty(value).shape().first()?.as_symbol());
    firsts.find(|rows| Proof { graph, rows, verdicts: HashSet::new() }.holds())
}
