//! Removes nodes that repeat another or change nothing, and moves transposes down to where they may cancel.

use flowg_ir::{BinaryOp, Builder, DType, FunctionGraph, Module, Node, Op, Result, UnaryOp, Value};
use foldhash::{HashMap, HashSet};

use super::{copy, names_state, rebuild};
use crate::fuse::is_elementwise;

pub(super) fn fold(module: &mut Module, graph: &FunctionGraph) -> Result<FunctionGraph> {
    let mut folder = Folder::default();
    rebuild(module, graph, |b, node, operands| {
        // Two scans stay apart, since each may update its state in place.
        if *node.op() == Op::SelectiveScan {
            copy(b, node, operands)
        } else if names_state(node) {
            copy(b, node, operands).inspect(|results| folder.versions.extend(results))
        } else if only_reshapes(graph, node) {
            folder.push(b, Op::Reshape(graph.ty(node.results()[0]).shape().to_vec()), &operands[..1])
        } else {
            folder.push(b, node.op().clone(), operands)
        }
    })
}

#[derive(Default)]
struct Folder {
    seen: HashMap<(Op, Vec<Value>), Vec<Value>>,
    /// Versions of state. A view of one outlives it, so it can never stand in for the view.
    versions: HashSet<Value>,
}

impl Folder {
    /// What `value` is a transpose of, and how.
    fn transposed(&self, b: &Builder<'_>, value: Value) -> Option<(Value, Vec<usize>)> {
        let node = b.graph().producer(value)?;
        let Op::Transpose(order) = node.op() else { return None };
        (!self.versions.contains(&node.operands()[0])).then(|| (node.operands()[0], order.clone()))
    }

    /// The dividend and the divisor of an f32 quotient by a number of ordinary size.
    fn divided_by_number(&self, b: &Builder<'_>, value: Value) -> Option<(Value, f64)> {
        let node = b.graph().producer(value).filter(|node| *node.op() == Op::Binary(BinaryOp::Div))?;
        let spread = b.graph().producer(node.operands()[1]).filter(|node| matches!(node.op(), Op::Broadcast(_)))?;
        let &Op::Literal(divisor, DType::F32) = b.graph().producer(spread.operands()[0])?.op() else { return None };
        let (x, divisor) = (node.operands()[0], divisor.as_f64());
        ((1e-9..1e9).contains(&divisor.abs()) && !self.versions.contains(&x)).then_some((x, divisor))
    }

    fn push(&mut self, b: &mut Builder<'_>, op: Op, operands: &[Value]) -> Result<Vec<Value>> {
        let is_idle = match &op {
            Op::Reshape(shape) => b.ty(operands[0]).shape() == shape,
            Op::Transpose(order) => order.is_sorted(),
            _ => false,
        };
        if is_idle && !self.versions.contains(&operands[0]) {
            return Ok(operands.to_vec());
        }
        if let Op::Transpose(outer) = &op
            && let Some((source, inner)) = self.transposed(b, operands[0])
        {
            return self.push(b, Op::Transpose(outer.iter().map(|&axis| inner[axis]).collect()), &[source]);
        }
        // A last-place error is lost in these, so the quotient in a GELU or a soft cap need not be exact.
        if let Op::Unary(UnaryOp::Erf | UnaryOp::Tanh) = op
            && let Some((x, divisor)) = self.divided_by_number(b, operands[0])
        {
            let factor = b.literal(1.0 / divisor, DType::F32)?;
            let factor = self.push(b, Op::Broadcast(b.ty(x).shape().into()), &[factor])?[0];
            let product = self.push(b, Op::Binary(BinaryOp::Mul), &[x, factor])?;
            return self.push(b, op, &product);
        }
        // Below the transpose, this node can join the group that computes the transposed value.
        let computed =
            |(source, _): &(Value, _)| b.graph().producer(*source).is_some_and(|node| !node.operands().is_empty());
        if is_elementwise(&op)
            && let Some((_, order)) = operands.iter().filter_map(|&operand| self.transposed(b, operand)).find(computed)
        {
            let mut back = order.clone();
            order.iter().enumerate().for_each(|(to, &from)| back[from] = to);
            let turned = operands.iter().map(|&operand| Ok(self.push(b, Op::Transpose(back.clone()), &[operand])?[0]));
            let turned = turned.collect::<Result<Vec<_>>>()?;
            let result = self.once(b, op, &turned)?;
            return self.once(b, Op::Transpose(order), &result);
        }
        self.once(b, op, operands)
    }

    fn once(&mut self, b: &mut Builder<'_>, op: Op, operands: &[Value]) -> Result<Vec<Value>> {
        let key = (op, operands.to_vec());
        if let Some(known) = self.seen.get(&key) {
            return Ok(known.clone());
        }
        b.push(key.0.clone(), operands).inspect(|results| _ = self.seen.insert(key, results.clone()))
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
