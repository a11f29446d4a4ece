//! Removes nodes that change nothing, and moves transposes down to where they may cancel.

use flowg_ir::{BinaryOp, DType, Dim, FunctionGraph, Module, Node, Op, Result, Rewriter, UnaryOp, Value, rewrite};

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
        Op::Transpose(order) => {
            order.iter().filter(|&&axis| from.shape()[axis].as_const() != Some(1)).is_sorted() && is_row_wise(order)
        }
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
    let simpler = match &op {
        Op::Transpose(order) => transpose(r, order, operands[0])?,
        Op::Reshape(shape) => reshape(r, shape, operands[0])?,
        Op::Broadcast(_) if let Some(source) = spread(r, operands[0]) => Some(push_one(r, op.clone(), source)?),
        // A last-place error is lost in these, so the quotient in a GELU or a soft cap need not be exact.
        Op::Unary(UnaryOp::Erf | UnaryOp::Tanh) if let Some((x, divisor)) = divided_by_number(r, operands[0]) => {
            let factor = r.literal(1.0 / divisor, DType::F32)?;
            let product = r.mul(x, factor)?;
            Some(r.push(op.clone(), &[product])?[0])
        }
        _ => before_transpose(r, &op, operands)?,
    };
    simpler.map_or_else(|| r.push(op, operands), |value| Ok(vec![value]))
}

fn push_one(r: &mut Rewriter<'_>, op: Op, operand: Value) -> Result<Value> {
    Ok(push(r, op, &[operand])?[0])
}

/// A transpose of another is one, and that of a broadcast is a broadcast.
fn transpose(r: &mut Rewriter<'_>, order: &[usize], x: Value) -> Result<Option<Value>> {
    let Some(node) = r.producer(x).cloned() else { return Ok(None) };
    match node.op() {
        Op::Transpose(inner) => {
            push_one(r, Op::Transpose(order.iter().map(|&axis| inner[axis]).collect()), node.operands()[0]).map(Some)
        }
        Op::Broadcast(to) => {
            let (mut source, from) = (node.operands()[0], r.ty(node.operands()[0]).shape().to_vec());
            let from = [vec![Dim::from(1); to.len() - from.len()], from].concat();
            let permuted = |shape: &[Dim]| order.iter().map(|&axis| shape[axis].clone()).collect::<Vec<_>>();
            if order.iter().filter(|&&axis| from[axis].as_const() != Some(1)).is_sorted() {
                source =
                    if r.ty(source).rank() == 0 { source } else { push_one(r, Op::Reshape(permuted(&from)), source)? };
            } else {
                source = push_one(r, Op::Reshape(from), source)?;
                source = push_one(r, Op::Transpose(order.to_vec()), source)?;
            }
            Ok(Some(r.push(Op::Broadcast(permuted(to)), &[source])?[0]))
        }
        _ => Ok(None),
    }
}

fn reshape(r: &mut Rewriter<'_>, shape: &[Dim], x: Value) -> Result<Option<Value>> {
    let (Some(node), again) = (r.producer(x).cloned(), || Op::Reshape(shape.to_vec())) else { return Ok(None) };
    let undone = |&operand: &Value| {
        let source =
            r.producer(operand).filter(|node| matches!(node.op(), Op::Reshape(_))).map(|node| node.operands()[0]);
        source.filter(|&source| r.ty(source).shape() == shape && is_computed(r, source))
    };
    match node.op() {
        Op::Reshape(_) => push_one(r, again(), node.operands()[0]).map(Some),
        // An image's places become one axis, and it stays channels-last.
        Op::Transpose(order) if is_computed(r, node.operands()[0]) && order.len() > 3 && is_channels_first(order) => {
            let ([count, channels, places], true) = (shape, shape.get(..2) == r.ty(x).shape().get(..2)) else {
                return Ok(None);
            };
            let rows =
                push_one(r, Op::Reshape(vec![count.clone(), places.clone(), channels.clone()]), node.operands()[0])?;
            push_one(r, Op::Transpose(vec![0, 2, 1]), rows).map(Some)
        }
        // A mask may be added under another shape than that of the scores.
        op if is_elementwise(op)
            && r.has_one_user(x)
            && node.operands().iter().any(|operand| undone(operand).is_some()) =>
        {
            // The rule is not tried on the other operands, so that it never walks along a chain.
            let undone: Vec<_> = node.operands().iter().map(undone).collect();
            let operands = node
                .operands()
                .iter()
                .zip(undone)
                .map(|(&operand, undone)| undone.map_or_else(|| r.reshape(operand, shape.to_vec()), Ok));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            Ok(Some(r.push(op.clone(), &operands)?[0]))
        }
        _ => Ok(None),
    }
}

/// Computes a node before the transpose of an operand, where it can join the group that gives that.
fn before_transpose(r: &mut Rewriter<'_>, op: &Op, operands: &[Value]) -> Result<Option<Value>> {
    let is_spread = |&operand: &Value| {
        r.producer(operand).is_some_and(|node| matches!(node.op(), Op::Broadcast(_) | Op::Constant(_)))
    };
    // The operand that is computed last decides, since only its group can take the node in.
    let source = |&operand: &Value| transposed(r, operand).map_or(operand, |(source, _)| source);
    let candidates = operands.iter().filter(|operand| !is_spread(operand) && is_computed(r, source(operand)));
    let last = candidates.max_by_key(|operand| r.graph().producer_index(source(operand)));
    let Some((_, order)) = last.and_then(|&operand| transposed(r, operand)) else { return Ok(None) };
    let is_alike = |&operand: &Value| transposed(r, operand).is_some_and(|(_, own)| own == order);
    let takes_rows = is_row_wise(&order) && is_alike(&operands[0]);
    // The operation there, and how many of its operands move with it.
    let (moved, count) = match op.clone() {
        op if is_elementwise(&op) => (op, operands.len()),
        Op::Concat { axis } if operands.iter().all(|x| is_alike(x) || is_spread(x)) => {
            (Op::Concat { axis: order[axis] }, operands.len())
        }
        Op::Slice { axis, start, len, step } => (Op::Slice { axis: order[axis], start, len, step }, 1),
        Op::Pad { axis, before, after } if is_row_wise(&order) || is_channels_first(&order) => {
            (Op::Pad { axis: order[axis], before, after }, 1)
        }
        op @ (Op::LayerNorm(_) | Op::RmsNorm(_)) if takes_rows => (op, 1),
        op @ Op::MatMul { .. } if takes_rows && r.ty(operands[1]).rank() == 2 => (op, 1),
        _ => return Ok(None),
    };
    let (mut back, mut operands) = (order.clone(), operands.to_vec());
    order.iter().enumerate().for_each(|(to, &from)| back[from] = to);
    for operand in &mut operands[..count] {
        *operand = push_one(r, Op::Transpose(back.clone()), *operand)?;
    }
    let result = r.push(moved, &operands)?;
    Ok(Some(r.push(Op::Transpose(order), &result)?[0]))
}

/// What `value` is a broadcast of, or the number that it is a reshape of.
fn spread(r: &Rewriter<'_>, value: Value) -> Option<Value> {
    let node = r.producer(value)?;
    let source = *node.operands().first()?;
    (matches!(node.op(), Op::Broadcast(_)) || matches!(node.op(), Op::Reshape(_)) && r.ty(source).rank() == 0)
        .then_some(source)
}

fn is_computed(r: &Rewriter<'_>, value: Value) -> bool {
    r.graph().producer(value).is_some_and(|node| !node.operands().is_empty())
}

/// Whether a transpose leaves the last axis where it is.
fn is_row_wise(order: &[usize]) -> bool {
    order.last().is_some_and(|&last| last + 1 == order.len())
}

/// Whether a transpose takes `[N, .., C]` to `[N, C, ..]`.
pub(super) fn is_channels_first(order: &[usize]) -> bool {
    order.len() > 2 && order.iter().copied().eq([0, order.len() - 1].into_iter().chain(1..order.len() - 1))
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
