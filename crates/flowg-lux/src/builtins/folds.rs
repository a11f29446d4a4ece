//! Functions along an axis: reductions, running folds, sorts and the Fourier transform.

use flowg_ir::trace::{Id, Trace};
use flowg_ir::{Combiner, CompareOp, DType, Dim, Fft, Op, ReduceOp, UnaryOp};

use super::{Builtin, builtin, sums};
use crate::array_ops::ArrayOps;
use crate::eval::Evaluator;
use crate::fault::{Fault, Result, fail};
use crate::labels::Labels;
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
            let (present, dtype) = (e.is_present(id, &labels)?, e.trace.dtype(id));
            id = end_of(&mut e.trace, dtype, false).and_then(|loser| e.trace.select(present, id, loser))?;
        } else if e.has_gaps(id) {
            id = without_gaps(e, id, ReduceOp::Max)?.0;
        }
        let (id, axis) = along(e, id, &x[1])?;
        let (len, last) = (e.trace.shape(id).swap_remove(axis), e.trace.move_axis(id, axis, e.trace.rank(id) - 1)?);
        e.require_size(&(&len - 1), "there are no elements to find the greatest or the least of")?;
        let places = e.trace.one(Op::ArgMax, &[last])?;
        Ok(e.trace.known_below(places, len).into())
    }),
    builtin("sort(x, axis = -1, descending = false)", |e, x| sort(e, x).map(|[values, _]| values)),
    builtin("argsort(x, axis = -1, descending = false)", |e, x| sort(e, x).map(|[_, indices]| indices)),
    builtin("_sort_key(x, falls)", sort_key),
    builtin("_sum_by(labels, count, weights, mode)", sum_by),
    builtin("_fft(real, imaginary, inverse)", fft),
    builtin("softmax(x, axis = -1)", |e, x| {
        let id = e.floats(&x[0])?;
        let (axis, last) = (e.axis(&x[1], id)?, e.trace.rank(id) - 1);
        let weights = e.trace.move_axis(id, axis, last).and_then(|scores| e.trace.one(Op::Softmax, &[scores]))?;
        Ok(e.trace.move_axis(weights, last, axis)?.into())
    }),
];

/// With no axis, all elements make one line.
fn along(e: &mut Evaluator, id: Id, axis: &Val) -> Result<(Id, usize)> {
    if axis.is_none() { Ok((e.trace.flat(id)?, 0)) } else { Ok((id, e.axis(axis, id)?)) }
}

/// The least or the greatest integer of a type.
fn end_of(trace: &mut Trace, dtype: DType, is_greatest: bool) -> Result<Id> {
    let least = trace.literal(if dtype.is_signed() { i64::MIN >> (64 - 8 * dtype.bytes()) } else { 0 }, dtype)?;
    if is_greatest { trace.one(Op::Unary(UnaryOp::Not), &[least]) } else { Ok(least) }
}

/// Makes the empty cells of a column the greatest integer, and that an empty cell.
fn exchange_nulls(e: &mut Evaluator, id: Id, labels: &Labels) -> Result<Id> {
    if *labels == Labels::None {
        return Ok(id);
    }
    let (dtype, trace) = (e.trace.dtype(id), &mut e.trace);
    let ends = [trace.literal(labels.empty(), dtype)?, end_of(trace, dtype, true)?];
    ends.into_iter().zip(ends.into_iter().rev()).try_fold(id, |exchanged, (from, to)| {
        trace.elementwise(Op::Compare(CompareOp::Eq), &[id, from]).and_then(|is_it| trace.select(is_it, to, exchanged))
    })
}

/// What sorts as a column is to, with its empty cells last.
fn sort_key(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    let (id, labels) = (e.raw(&x[0])?, x[0].labels());
    let reverse = Op::Unary(if e.trace.dtype(id).is_float() { UnaryOp::Neg } else { UnaryOp::Not });
    let key = if e.flag(&x[1])? { e.trace.one(reverse, &[id])? } else { id };
    if labels == Labels::None {
        return Ok(key.into());
    }
    let (present, dtype) = (e.is_present(id, &labels)?, e.trace.dtype(id));
    Ok(end_of(&mut e.trace, dtype, true).and_then(|last| e.trace.select(present, key, last))?.into())
}

/// The terms of a sum or a product, and their labels. An empty cell among integers changes nothing.
fn terms(e: &mut Evaluator, value: &Val, op: ReduceOp) -> Result<(Id, Labels)> {
    let value = e.numbers(value)?;
    let (id, labels) = (e.raw(&value)?, value.labels());
    let id = if labels == Labels::None { id } else { e.filled_with(id, &labels, (op == ReduceOp::Product).into())? };
    Ok((id, labels))
}

/// Floats with what changes no fold in place of their empty cells, and where they have none.
fn without_gaps(e: &mut Evaluator, id: Id, op: ReduceOp) -> Result<(Id, Id)> {
    let neutral = match op {
        ReduceOp::Sum => 0.0,
        ReduceOp::Product => 1.0,
        ReduceOp::Min => f64::INFINITY,
        _ => f64::NEG_INFINITY,
    };
    let (dtype, trace) = (e.trace.dtype(id), &mut e.trace);
    let (present, neutral) =
        (trace.elementwise(Op::Compare(CompareOp::Eq), &[id, id])?, trace.literal(neutral, dtype)?);
    Ok((trace.select(present, id, neutral)?, present))
}

/// The same if a program folds a column. The library's formulas count their terms, so they skip cells themselves.
fn skipping_gaps(e: &mut Evaluator, id: Id, op: ReduceOp) -> Result<(Id, Option<Id>)> {
    if e.in_library() || !e.has_gaps(id) {
        return Ok((id, None));
    }
    without_gaps(e, id, op).map(|(filled, present)| (filled, Some(present)))
}

fn nan_unless(trace: &mut Trace, present: Id, floats: Id) -> Result<Id> {
    trace.literal(f64::NAN, trace.dtype(floats)).and_then(|null| trace.select(present, floats, null))
}

/// Neighbouring axes are folded as one.
fn reduce_axes(trace: &mut Trace, mut id: Id, op: ReduceOp, axes: &[usize]) -> Result<Id> {
    for run in axes.chunk_by(|a, b| a + 1 == *b).rev() {
        let mut merged = trace.shape(id);
        let len: Dim = merged.drain(run[0]..run[0] + run.len()).product();
        merged.insert(run[0], len);
        id = trace.reshape(id, &merged).and_then(|merged| trace.one(Op::Reduce { op, axis: run[0] }, &[merged]))?;
    }
    Ok(id)
}

/// The least or the greatest along some axes. Of a labelled column, that among its filled cells.
fn extreme(e: &mut Evaluator, id: Id, labels: Labels, op: ReduceOp, axes: &[usize]) -> Result<Val> {
    let (shape, dtype) = (e.trace.shape(id), e.trace.dtype(id));
    for &axis in axes.iter().filter(|_| dtype != DType::Bool) {
        if shape[axis].as_const() == Some(0) {
            return Err(Fault::new(format!("{} has no elements to take the {op} of", e.trace.ty(id))));
        }
        e.require_size(&(&shape[axis] - 1), &format!("there are no elements to take the {op} of"))?;
    }
    if labels == Labels::None {
        let (id, present) = skipping_gaps(e, id, op)?;
        let found = reduce_axes(&mut e.trace, id, op, axes)?;
        let Some(present) = present else { return Ok(found.into()) };
        let has_any = reduce_axes(&mut e.trace, present, ReduceOp::Max, axes)?;
        return Ok(nan_unless(&mut e.trace, has_any, found)?.into());
    }
    let (present, trace) = (e.is_present(id, &labels)?, &mut e.trace);
    let filled = end_of(trace, dtype, op == ReduceOp::Min).and_then(|loser| trace.select(present, id, loser))?;
    let (found, has_any) = (reduce_axes(trace, filled, op, axes)?, reduce_axes(trace, present, ReduceOp::Max, axes)?);
    e.emptied(found, has_any, labels)
}

fn reduce(e: &mut Evaluator, x: &[Val], op: ReduceOp) -> Result<Val> {
    let is_extreme = matches!(op, ReduceOp::Min | ReduceOp::Max);
    let (id, labels) = if is_extreme { e.labelled_array(&x[0])? } else { terms(e, &x[0], op)? };
    let shape = e.trace.shape(id);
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
        let (id, _) = skipping_gaps(e, id, op)?;
        sums::exact(e, id, op, &count, &|trace, terms| reduce_axes(trace, terms, op, &axes))?.into()
    };
    if !e.flag(&x[2])? {
        return Ok(result);
    }
    let kept = shape.into_iter().enumerate().map(|(axis, len)| if axes.contains(&axis) { 1.into() } else { len });
    let kept: Vec<_> = kept.collect();
    result.map_arrays(|id| e.trace.reshape(id, &kept))
}

/// An empty cell stays empty, and changes nothing after it.
fn scan(e: &mut Evaluator, x: &[Val], op: ReduceOp) -> Result<Val> {
    let is_extreme = matches!(op, ReduceOp::Min | ReduceOp::Max);
    let value = if is_extreme { x[0].clone() } else { e.numbers(&x[0])? };
    let (id, labels) = e.labelled_array(&value)?;
    let (id, axis) = along(e, id, &x[1])?;
    let (mut id, filled) = skipping_gaps(e, id, op)?;
    let present = (labels != Labels::None).then(|| e.is_present(id, &labels)).transpose()?;
    let fold = |trace: &mut Trace, terms| trace.one(Op::Scan { op, axis }, &[terms]);
    let (result, labels) = if is_extreme {
        if let Some(present) = present {
            let dtype = e.trace.dtype(id);
            id = end_of(&mut e.trace, dtype, op == ReduceOp::Min)
                .and_then(|loser| e.trace.select(present, id, loser))?;
        }
        (fold(&mut e.trace, id)?, labels)
    } else {
        let ((id, _), count) = (terms(e, &Val::Array(id, labels), op)?, e.trace.shape(id).swap_remove(axis));
        let totals = sums::exact(e, id, op, &count, &fold)?;
        (totals, Labels::Integers(e.trace.dtype(totals)))
    };
    let result = filled.map_or(Ok(result), |filled| nan_unless(&mut e.trace, filled, result))?;
    present.map_or(Ok(result.into()), |present| e.emptied(result, present, labels))
}

/// The sum of the weights for each label.
fn sum_by(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    let (labels, count, (weights, _)) = (e.integers(&x[0])?, e.size(&x[1])?, terms(e, &x[2], ReduceOp::Sum)?);
    let weights = if e.has_gaps(weights) { without_gaps(e, weights, ReduceOp::Sum)?.0 } else { weights };
    let (labels, size) = (
        if e.trace.dtype(labels) == DType::Bool { e.trace.cast(labels, DType::I32)? } else { labels },
        e.trace.ty(labels).elements(),
    );
    if e.is_strict(&x[3], "drop")? {
        e.require_inside(labels, &count, &format!("an index lies outside the {count} bins"))?;
    }
    let Ok(weights) = e.trace.broadcast(weights, &e.trace.shape(labels)) else {
        fail!("the weights {} do not fit {}", e.trace.ty(weights), e.trace.ty(labels));
    };
    // Counting takes only 32 bits, which every device can add at once.
    let is_count =
        size.as_const().is_none() && !e.trace.dtype(weights).is_float() && e.interval(weights).is_within(0, 1);
    let most = if is_count { Dim::from(i32::MAX) } else { size.clone() };
    if e.trace.most(&size).as_const().is_none_or(|size| size > i32::MAX.into()) {
        e.require_size(&(&most - size), "there are too many elements to count")?;
    }
    let fold = |trace: &mut Trace, terms| {
        let zeros = trace
            .literal(0, trace.dtype(terms))
            .and_then(|zero| trace.broadcast(zero, std::slice::from_ref(&count)))?;
        trace.one(Op::Scatter(Combiner::Add), &[zeros, terms, labels])
    };
    Ok(sums::exact(e, weights, ReduceOp::Sum, &most, &fold)?.into())
}

fn sort(e: &mut Evaluator, x: &[Val]) -> Result<[Val; 2]> {
    let (id, labels) = e.labelled_array(&x[0])?;
    let (id, axis) = along(e, id, &x[1])?;
    let keys = exchange_nulls(e, id, &labels)?;
    let results = e.trace.push(Op::Sort { axis, descending: e.flag(&x[2])? }, &[keys])?;
    e.trace.known_below(results[1], e.trace.shape(id).swap_remove(axis));
    Ok([Val::Array(exchange_nulls(e, results[0], &labels)?, labels), results[1].into()])
}

fn fft(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    if e.maps > 0 {
        return Err(Fault::new("a map cannot take a Fourier transform").help("`fft` transforms all rows at once"));
    }
    let parts = [e.floats(&x[0])?, e.floats(&x[1])?];
    let dtype = if parts.iter().any(|&part| e.trace.dtype(part) == DType::F64) { DType::F64 } else { DType::F32 };
    let parts = [e.cast(parts[0], dtype)?, e.cast(parts[1], dtype)?];
    let parts = e.trace.broadcast_together(&parts)?;
    if e.trace.rank(parts[0]) == 0 {
        return Err(e.expected("an array with an axis", &x[0]));
    }
    let op = Op::Fft(Fft::default().inverse(e.flag(&x[2])?));
    Val::tuple(e.trace.push(op, &parts)?.into_iter().map(Val::from))
}
