//! Functions along an axis: reductions, running folds and sorts.

use flowg_ir::{CompareOp, DType, Dim, Op, ReduceOp};

use super::{Builtin, builtin};
use crate::draft::Id;
use crate::effects::Labels;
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

/// Makes the empty cells of texts or dates the greatest integer, and that an empty cell.
fn exchange_nulls(e: &mut Evaluator, id: Id, labels: &Labels) -> Result<Id> {
    if *labels == Labels::None {
        return Ok(id);
    }
    let (dtype, d) = (e.d.dtype(id), &mut e.d);
    let ends = [labels.empty(), i64::MAX >> (64 - 8 * dtype.bytes())];
    ends.into_iter().zip(ends.into_iter().rev()).try_fold(id, |exchanged, (from, to)| {
        let (from, to) = (d.literal(from, dtype)?, d.literal(to, dtype)?);
        d.elementwise(Op::Compare(CompareOp::Eq), &[id, from]).and_then(|is_it| d.select(is_it, to, exchanged))
    })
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
    if is_extreme && e.d.dtype(id) != DType::Bool {
        axes.iter().try_for_each(|&axis| {
            e.require_size(&(&shape[axis] - 1), &format!("there are no elements to take the {op} of"))
        })?;
    }
    let is_moved = op == ReduceOp::Min && x[0].labels() != Labels::None;
    id = if is_moved { exchange_nulls(e, id, &x[0].labels())? } else { id };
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
    Ok(Val::Array(if is_moved { exchange_nulls(e, id, &x[0].labels())? } else { id }, x[0].labels()))
}

fn scan(e: &mut Evaluator, x: &[Val], op: ReduceOp) -> Result<Val> {
    let (id, axis) = operand(e, &x[0], op).and_then(|id| along(e, id, &x[1]))?;
    Ok(Val::Array(e.d.one(Op::Scan { op, axis }, &[id])?, x[0].labels()))
}

fn sort(e: &mut Evaluator, x: &[Val]) -> Result<Vec<Id>> {
    let (id, axis) = e.array(&x[0]).and_then(|id| along(e, id, &x[1]))?;
    let keys = exchange_nulls(e, id, &x[0].labels())?;
    let mut results = e.d.push(Op::Sort { axis, descending: e.flag(&x[2])? }, &[keys])?;
    results[0] = exchange_nulls(e, results[0], &x[0].labels())?;
    e.d.known_below(results[1], e.d.shape(id).swap_remove(axis));
    Ok(results)
}
