//! Removes nodes that change nothing, and moves transposes down to where they may cancel.

use flowg_ir::{BinaryOp, DType, FunctionGraph, Module, Node, Op, Result, Rewriter, UnaryOp, Value, rewrite};

use crate::claims::is_elementwise;

pub(super) fn canonicalize(module: &mut Module, graph: &FunctionGraph) -> Result<FunctionGraph> {
    rewrite(module, graph, |r| {
        let (node, operands) = (r.node(), r.operands().to_vec());
        if node.names_state() {
            Ok(None)
        } else if only_reshapes(graph, node) {
            push(r, Op::Reshape(graph.ty(node.results()[0]).shape().to_vec()), &operands[..1]).map(Some)
        } else {
            push(r, node.op().clone(), &operands).map(Some)
        }
    })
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

/// Adds an operation in its simplest form.
fn push(r: &mut Rewriter<'_>, op: Op, operands: &[Value]) -> Result<Vec<Value>> {
    let is_idle = match &op {
        Op::Reshape(shape) => r.ty(operands[0]).shape() == shape,
        Op::Transpose(order) => order.is_sorted(),
        _ => false,
    };
    // A view of a version of state outlives that version.
    if is_idle && !r.graph().producer(operands[0]).is_some_and(Node::names_state) {
        return Ok(operands.to_vec());
    }
    if let Op::Transpose(outer) = &op
        && let Some((source, inner)) = transposed(r, operands[0])
    {
        return push(r, Op::Transpose(outer.iter().map(|&axis| inner[axis]).collect()), &[source]);
    }
    // A last-place error is lost in these, so the quotient in a GELU or a soft cap need not be exact.
    if let Op::Unary(UnaryOp::Erf | UnaryOp::Tanh) = op
        && let Some((x, divisor)) = divided_by_number(r, operands[0])
    {
        let factor = r.literal(1.0 / divisor, DType::F32)?;
        let product = r.mul(x, factor)?;
        return r.push(op, &[product]);
    }
    let is_computed =
        |(source, _): &(Value, _)| r.graph().producer(*source).is_some_and(|node| !node.operands().is_empty());
    match operands.iter().filter_map(|&operand| transposed(r, operand)).find(is_computed) {
        Some((_, order)) if is_elementwise(&op) => above_transpose(r, op, operands, order),
        _ => r.push(op, operands),
    }
}

/// Computes an elementwise node before the transpose of its operand, where it can join the group that gives that.
fn above_transpose(r: &mut Rewriter<'_>, op: Op, operands: &[Value], order: Vec<usize>) -> Result<Vec<Value>> {
    let mut back = order.clone();
    order.iter().enumerate().for_each(|(to, &from)| back[from] = to);
    let operands = operands.iter().map(|&operand| Ok(push(r, Op::Transpose(back.clone()), &[operand])?[0]));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    let result = r.push(op, &operands)?;
    r.push(Op::Transpose(order), &result)
}

/// What `value` is a transpose of, and how.
fn transposed(r: &Rewriter<'_>, value: Value) -> Option<(Value, Vec<usize>)> {
    let node = r.producer(value)?;
    let Op::Transpose(order) = node.op() else { return None };
    Some((node.operands()[0], order.clone()))
}

/// The dividend and the divisor of an f32 quotient by a number of ordinary size.
fn divided_by_number(r: &Rewriter<'_>, value: Value) -> Option<(Value, f64)> {
    let node = r.producer(value).filter(|node| *node.op() == Op::Binary(BinaryOp::Div))?;
    let divisor = r.graph().uniform(node.operands()[1])?.as_f64();
    (r.ty(value).dtype() == DType::F32 && (1e-9..1e9).contains(&divisor.abs())).then_some((node.operands()[0], divisor))
}
