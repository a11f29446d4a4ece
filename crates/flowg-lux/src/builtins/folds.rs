//! Functions along an axis: reductions, running folds and sorts.

use flowg_ir::{Combiner, CompareOp, DType, Dim, Op, ReduceOp, UnaryOp};

use super::{Builtin, builtin, sums};
use crate::draft::{Draft, Id};
use crate::labels::Labels;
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
        let (mut id, labels) = e.labelled_array(&x[0])?;
        if labels != Labels::None {
            let (present, dtype) = (e.is_present(id, &labels)?, e.d.dtype(id));
            id = end_of(&mut e.d, dtype, false).and_then(|loser| e.d.select(present, id, loser))?;
        }
        let (id, axis) = along(e, id, &x[1])?;
        let (len, last) = (e.d.shape(id).swap_remove(axis), e.d.move_axis(id, axis, e.d.rank(id) - 1)?);
        e.require_size(&(&len - 1), "there are no elements to find the greatest or the least of")?;
        let places = e.d.one(Op::ArgMax, &[last])?;
        Ok(e.d.known_below(places, len).into())
    }),
    builtin("sort(x, axis = -1, descending = false)", |e, x| sort(e, x).map(|[values, _]| values)),
    builtin("argsort(x, axis = -1, descending = false)", |e, x| sort(e, x).map(|[_, indices]| indices)),
    builtin("_sort_key(x, falls)", sort_key),
    builtin("_sum_by(labels, count, weights, mode)", sum_by),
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

/// The least or the greatest integer of a type.
fn end_of(d: &mut Draft, dtype: DType, is_greatest: bool) -> Result<Id> {
    let least = d.literal(if dtype.is_signed() { i64::MIN >> (64 - 8 * dtype.bytes()) } else { 0 }, dtype)?;
    if is_greatest { d.one(Op::Unary(UnaryOp::Not), &[least]) } else { Ok(least) }
}

/// Makes the empty cells of a column the greatest integer, and that an empty cell.
fn exchange_nulls(e: &mut Evaluator, id: Id, labels: &Labels) -> Result<Id> {
    if *labels == Labels::None {
        return Ok(id);
    }
    let (dtype, d) = (e.d.dtype(id), &mut e.d);
    let ends = [d.literal(labels.empty(), dtype)?, end_of(d, dtype, true)?];
    ends.into_iter().zip(ends.into_iter().rev()).try_fold(id, |exchanged, (from, to)| {
        d.elementwise(Op::Compare(CompareOp::Eq), &[id, from]).and_then(|is_it| d.select(is_it, to, exchanged))
    })
}

/// What sorts as a column is to, with its empty cells last.
fn sort_key(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    let (id, labels) = (e.raw(&x[0])?, x[0].labels());
    let turn = Op::Unary(if e.d.dtype(id).is_float() { UnaryOp::Neg } else { UnaryOp::Not });
    let key = if e.flag(&x[1])? { e.d.one(turn, &[id])? } else { id };
    if labels == Labels::None {
        return Ok(key.into());
    }
    let (present, dtype) = (e.is_present(id, &labels)?, e.d.dtype(id));
    Ok(end_of(&mut e.d, dtype, true).and_then(|last| e.d.select(present, key, last))?.into())
}

/// The terms of a sum or a product, and their labels. An empty cell among integers changes nothing.
fn terms(e: &mut Evaluator, value: &Val, op: ReduceOp) -> Result<(Id, Labels)> {
    let value = e.numbers(value)?;
    let (id, labels) = (e.raw(&value)?, value.labels());
    let id = if labels == Labels::None { id } else { e.filled_with(id, &labels, (op == ReduceOp::Product).into())? };
    Ok((id, labels))
}

/// Neighbouring axes are folded as one.
fn reduce_axes(d: &mut Draft, mut id: Id, op: ReduceOp, axes: &[usize]) -> Result<Id> {
    for run in axes.chunk_by(|a, b| a + 1 == *b).rev() {
        let mut merged = d.shape(id);
        let len: Dim = merged.drain(run[0]..run[0] + run.len()).product();
        merged.insert(run[0], len);
        id = d.reshape(id, &merged).and_then(|merged| d.one(Op::Reduce { op, axis: run[0] }, &[merged]))?;
    }
    Ok(id)
}

/// The least or the greatest along some axes. Of a labelled column, that among its filled cells.
fn extreme(e: &mut Evaluator, id: Id, labels: Labels, op: ReduceOp, axes: &[usize]) -> Result<Val> {
    let (shape, dtype) = (e.d.shape(id), e.d.dtype(id));
    for &axis in axes.iter().filter(|_| dtype != DType::Bool) {
        if shape[axis].as_const() == Some(0) {
            return Err(Fault::new(format!("{} has no elements to take the {op} of", e.d.ty(id))));
        }
        e.require_size(&(&shape[axis] - 1), &format!("there are no elements to take the {op} of"))?;
    }
    if labels == Labels::None {
        return Ok(reduce_axes(&mut e.d, id, op, axes)?.into());
    }
    let (present, d) = (e.is_present(id, &labels)?, &mut e.d);
    let filled = end_of(d, dtype, op == ReduceOp::Min).and_then(|loser| d.select(present, id, loser))?;
    let (found, has_any) = (reduce_axes(d, filled, op, axes)?, reduce_axes(d, present, ReduceOp::Max, axes)?);
    e.emptied(found, has_any, labels)
}

fn reduce(e: &mut Evaluator, x: &[Val], op: ReduceOp) -> Result<Val> {
    let is_extreme = matches!(op, ReduceOp::Min | ReduceOp::Max);
    let (id, labels) = if is_extreme { e.labelled_array(&x[0])? } else { terms(e, &x[0], op)? };
    let shape = e.d.shape(id);
    let mut axes = match &x[1] {
        Val::None => (0..shape.len()).collect(),
        axes => e
            .axes(axes, id)
            .map_err(|fault| if is_extreme { fault.help(format!("`{op}imum(a, b)` compares two")) } else { fault })?,
    };
    axes.sort_unstable();
    if axes.windows(2).any(|pair| pair[0] == pair[1]) {
        fail!("an axis is named twice");
    }
    let result = if is_extreme {
        extreme(e, id, labels, op, &axes)?
    } else {
        let count = axes.iter().map(|&axis| &shape[axis]).product();
        sums::exact(e, id, op, &count, &|d, terms| reduce_axes(d, terms, op, &axes))?.into()
    };
    if !e.flag(&x[2])? {
        return Ok(result);
    }
    let kept = shape.into_iter().enumerate().map(|(axis, len)| if axes.contains(&axis) { 1.into() } else { len });
    let kept: Vec<_> = kept.collect();
    result.map_arrays(|id| e.d.reshape(id, &kept))
}

/// An empty cell stays empty, and changes nothing after it.
fn scan(e: &mut Evaluator, x: &[Val], op: ReduceOp) -> Result<Val> {
    let is_extreme = matches!(op, ReduceOp::Min | ReduceOp::Max);
    let value = if is_extreme { x[0].clone() } else { e.numbers(&x[0])? };
    let (id, labels) = e.labelled_array(&value)?;
    let (mut id, axis) = along(e, id, &x[1])?;
    let present = (labels != Labels::None).then(|| e.is_present(id, &labels)).transpose()?;
    let fold = |d: &mut Draft, terms| d.one(Op::Scan { op, axis }, &[terms]);
    let (result, labels) = if is_extreme {
        if let Some(present) = present {
            let dtype = e.d.dtype(id);
            id = end_of(&mut e.d, dtype, op == ReduceOp::Min).and_then(|loser| e.d.select(present, id, loser))?;
        }
        (fold(&mut e.d, id)?, labels)
    } else {
        let ((id, _), count) = (terms(e, &Val::Array(id, labels), op)?, e.d.shape(id).swap_remove(axis));
        let totals = sums::exact(e, id, op, &count, &fold)?;
        (totals, Labels::Integers(e.d.dtype(totals)))
    };
    present.map_or(Ok(result.into()), |present| e.emptied(result, present, labels))
}

/// The sum of the weights for each label.
fn sum_by(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    let (labels, count, (weights, _)) = (e.integers(&x[0])?, e.size(&x[1])?, terms(e, &x[2], ReduceOp::Sum)?);
    let (labels, size) = (if e.d.dtype(labels) == DType::Bool { e.d.cast(labels, DType::I32)? } else { labels }, e.d.ty(labels).elements());
    if e.is_strict(&x[3], "drop")? {
        e.require_inside(labels, &count, &format!("an index lies outside the {count} bins"))?;
    }
    let Ok(weights) = e.d.broadcast(weights, &e.d.shape(labels)) else {
        fail!("the weights {} do not fit {}", e.d.ty(weights), e.d.ty(labels));
    };
    // Counting takes only 32 bits, which every device can add at once.
    let is_count = size.as_const().is_none() && !e.d.dtype(weights).is_float() && e.interval(weights).is_within(0, 1);
    let most = if is_count { Dim::from(i32::MAX) } else { size.clone() };
    if e.d.most(&size).as_const().is_none_or(|size| size > i32::MAX.into()) {
        e.require_size(&(&most - size), "there are too many elements to count")?;
    }
    let fold = |d: &mut Draft, terms| {
        let zeros = d.literal(0, d.dtype(terms)).and_then(|zero| d.broadcast(zero, std::slice::from_ref(&count)))?;
        d.one(Op::Scatter(Combiner::Add), &[zeros, terms, labels])
    };
    Ok(sums::exact(e, weights, ReduceOp::Sum, &most, &fold)?.into())
}

fn sort(e: &mut Evaluator, x: &[Val]) -> Result<[Val; 2]> {
    let (id, labels) = e.labelled_array(&x[0])?;
    let (id, axis) = along(e, id, &x[1])?;
    let keys = exchange_nulls(e, id, &labels)?;
    let results = e.d.push(Op::Sort { axis, descending: e.flag(&x[2])? }, &[keys])?;
    e.d.known_below(results[1], e.d.shape(id).swap_remove(axis));
    Ok([Val::Array(exchange_nulls(e, results[0], &labels)?, labels), results[1].into()])
}
