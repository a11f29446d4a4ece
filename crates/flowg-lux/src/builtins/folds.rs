//! Functions along an axis: reductions, running folds and sorts.

use flowg_ir::{DType, Dim, Op, ReduceOp};

use super::{Builtin, builtin};
use crate::draft::Id;
use crate::eval::Evaluator;
use crate::fault::{Fault, Result, fail};
use crate::value::Val;

pub(super) const ALL: &[Builtin] = &[
    builtin("sum(x, axis = none, keepdims = false)", |e, x| reduce(e, x, ReduceOp::Sum)),
    builtin("prod(x, axis = none, keepdims = false)", |e, x| reduce(e, x, ReduceOp::Product)),
    builtin("min(x, axis = none, keepdims = false)", |e, x| reduce(e, x, ReduceOp::Min)),
    builtin("max(x, axis = none, keepdims = false)", |e, x| reduce(e, x, ReduceOp::Max)),
    builtin("cumsum(x, axis = none)", |e, x| scan(e, x, ReduceOp::Sum)),
    builtin("cumprod(x, axis = none)", |e, x| scan(e, x, ReduceOp::Product)),
    builtin("cummin(x, axis = none)", |e, x| scan(e, x, ReduceOp::Min)),
    builtin("cummax(x, axis = none)", |e, x| scan(e, x, ReduceOp::Max)),
    builtin("argmax(x, axis = none)", |e, x| {
        let id = e.array(&x[0])?;
        let (id, axis) = along(e, id, &x[1])?;
        let (len, last) = (e.d.shape(id).swap_remove(axis), e.d.move_axis(id, axis, e.d.rank(id) - 1)?);
        let places = e.d.one(Op::ArgMax, &[last])?;
        Ok(e.d.known_below(places, len).into())
    }),
    builtin("sort(x, axis = -1, descending = false)", |e, x| Ok(Val::Array(sort(e, x)?[0], x[0].labels()))),
    builtin("argsort(x, axis = -1, descending = false)", |e, x| Ok(sort(e, x)?[1].into())),
    builtin("softmax(x, axis = -1)", |e, x| {
        let id = e.floats(&x[0])?;
        let (axis, last) = (e.axis(&x[1], id)?, e.d.rank(id) - 1);
        let weights = e.d.move_axis(id, axis, last).and_then(|scores| e.d.one(Op::Softmax, &[scores]))?;
        Ok(e.d.move_axis(weights, last, axis)?.into())
    }),
];

/// With no axis, all elements make one line.
fn along(e: &mut Evaluator, id: Id, axis: &Val) -> Result<(Id, usize)> {
    if axis.is_none() { Ok((e.d.flat(id)?, 0)) } else { Ok((id, e.axis(axis, id)?)) }
}

/// Sums and products of narrow types are kept in 32 bits.
fn operand(e: &mut Evaluator, value: &Val, op: ReduceOp) -> Result<Id> {
    let id = e.array(value)?;
    match e.d.dtype(id) {
        _ if matches!(op, ReduceOp::Min | ReduceOp::Max) => Ok(id),
        dtype if dtype.bytes() < 4 => e.d.cast(id, if dtype.is_float() { DType::F32 } else { DType::I32 }),
        _ => e.without_labels(value).map(|()| id),
    }
}

fn reduce(e: &mut Evaluator, x: &[Val], op: ReduceOp) -> Result<Val> {
    let mut id = operand(e, &x[0], op)?;
    let shape = e.d.shape(id);
    let is_extreme = matches!(op, ReduceOp::Min | ReduceOp::Max);
    let mut axes = match &x[1] {
        Val::None => (0..shape.len()).collect(),
        axes => e
            .axes(axes, id)
            .map_err(|fault| if is_extreme { fault.help(format!("`{op}imum(a, b)` compares two")) } else { fault })?,
    };
    axes.sort_unstable();
    if axes.windows(2).any(|pair| pair[0] == pair[1]) {
        fail!("an axis is named twice");
    } else if is_extreme && e.d.dtype(id) != DType::Bool && axes.iter().any(|&axis| shape[axis].as_const() == Some(0)) {
        return Err(Fault::new(format!("{} has no elements to take the {op} of", e.d.ty(id))));
    }
    // Neighbouring axes are folded as one.
    for run in axes.chunk_by(|a, b| a + 1 == *b).rev() {
        let mut merged = e.d.shape(id);
        let len: Dim = merged.drain(run[0]..run[0] + run.len()).product();
        merged.insert(run[0], len);
        id = e.d.reshape(id, &merged).and_then(|merged| e.d.one(Op::Reduce { op, axis: run[0] }, &[merged]))?;
    }
    if e.flag(&x[2])? {
        let kept = shape.into_iter().enumerate().map(|(axis, len)| if axes.contains(&axis) { 1.into() } else { len });
        id = e.d.reshape(id, &kept.collect::<Vec<_>>())?;
    }
    Ok(Val::Array(id, x[0].labels()))
}

fn scan(e: &mut Evaluator, x: &[Val], op: ReduceOp) -> Result<Val> {
    let (id, axis) = operand(e, &x[0], op).and_then(|id| along(e, id, &x[1]))?;
    Ok(Val::Array(e.d.one(Op::Scan { op, axis }, &[id])?, x[0].labels()))
}

fn sort(e: &mut Evaluator, x: &[Val]) -> Result<Vec<Id>> {
    let (id, axis) = e.array(&x[0]).and_then(|id| along(e, id, &x[1]))?;
    let results = e.d.push(Op::Sort { axis, descending: e.flag(&x[2])? }, &[id])?;
    e.d.known_below(results[1], e.d.shape(id).swap_remove(axis));
    Ok(results)
}
