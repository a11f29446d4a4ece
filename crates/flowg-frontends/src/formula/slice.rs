//! Cutting and extending an axis.

use flowg_ir::{DType, Dim};

use crate::error::require;
use flowg_ir::trace::{Expr, Result, Tracer};

/// An index this small is taken to lie inside an axis of unknown length.
const NEAR: u64 = 2;

/// An index this large is taken to lie outside one.
const FAR: i64 = i32::MAX as i64;

/// Whether an index is taken at its word. Any other is clamped by a minimum and a maximum.
fn is_usual(index: &Dim) -> bool {
    index.as_const().is_none_or(|value| value.unsigned_abs() <= NEAR)
}

/// An index that may count from the end of `length`, brought into `low..=high`.
fn clamped(tracer: &Tracer, index: &Dim, length: &Dim, low: &Dim, high: &Dim) -> Dim {
    let from_end = match index.as_const() {
        Some(value) if value >= FAR && tracer.prefers(&(Dim::from(FAR) - length)) => return high.clone(),
        Some(value) if value <= -FAR && tracer.prefers(&(Dim::from(FAR - 1) - length)) => return low.clone(),
        Some(value) => value < 0,
        None => tracer.proves(&(index * -1)) && tracer.assume(&(index * -1 - 1)) || !tracer.assume(index),
    };
    let at = if from_end { index + length } else { index.clone() };
    let usual = is_usual(index);
    let raised = if usual && tracer.prefers(&(&at - low)) { at } else { tracer.larger(&at, low) };
    let inside = if usual { tracer.prefers(&(high - &raised)) } else { tracer.proves(&(high - &raised)) };
    if inside { raised } else { raised.minimum(high) }
}

/// Consecutive parts of an axis.
pub(crate) fn parts<'g>(x: Expr<'g>, axis: usize, lengths: &[Dim]) -> Result<Vec<Expr<'g>>> {
    let whole =
        x.tracer.assume_equal(&lengths.iter().sum(), &x.dim(axis)) && lengths.iter().all(|l| x.tracer.assume(l));
    require!(whole, "parts of {lengths:?} do not make up axis {axis} of {}", x.ty());
    let mut end = Dim::from(0);
    let part = |length: &Dim| {
        end = &end + length;
        x.slice(axis, &end - length, length)
    };
    Ok(lengths.iter().map(part).collect())
}

/// Adds `before` and `after` elements to an axis; a negative number removes some.
pub(crate) fn pad_or_crop<'g>(x: Expr<'g>, axis: usize, before: &Dim, after: &Dim, fill: Expr<'g>) -> Expr<'g> {
    let (before, after, x) = crop(x, axis, before, after);
    x.pad(axis, before, after, fill)
}

/// Carries out the negative part of a padding, and gives the rest.
fn crop<'g>(x: Expr<'g>, axis: usize, before: &Dim, after: &Dim) -> (Dim, Dim, Expr<'g>) {
    let [front, back] = [before, after].map(|amount| if x.tracer.assume(amount) { 0.into() } else { amount * -1 });
    (before + &front, after + &back, x.slice(axis, &front, x.dim(axis) - &front - &back))
}

/// Python's `start:end:step` along an axis.
pub(crate) fn sliced<'g>(x: Expr<'g>, axis: usize, start: &Dim, end: &Dim, step: i64) -> Result<Expr<'g>> {
    let (tracer, length, step, zero) = (x.tracer, x.dim(axis), step.max(-i64::MAX), Dim::from(0));
    require!(step != 0, "a step is zero");
    let (floor, top) = if step > 0 { (0.into(), length.clone()) } else { ((-1).into(), &length - 1) };
    let first = clamped(tracer, start, &length, &zero, &top);
    let span = (clamped(tracer, end, &length, &floor, &top) - &first) * step.signum();
    let far = |index: &Dim| index.as_const().is_some_and(|value| !(1 - FAR..FAR).contains(&value));
    let usual = [start, end].into_iter().all(|index| is_usual(index) || far(index));
    let span = if usual && tracer.prefers(&span) { span } else { tracer.larger(&span, &zero) };
    Ok(x.strided(axis, first, (span - 1).floor_div(&step.abs().into()) + 1, step))
}

/// What stands beyond the ends of an axis.
#[derive(Clone, Copy)]
pub(crate) enum Border<'g> {
    Constant(Expr<'g>),
    Edge,
    Wrap,
    Reflect,
}

/// [`pad_or_crop`] with any border.
pub(crate) fn bordered<'g>(
    x: Expr<'g>,
    axis: usize,
    before: &Dim,
    after: &Dim,
    border: Border<'g>,
) -> Result<Expr<'g>> {
    let (before, after, x) = crop(x, axis, before, after);
    let length = x.dim(axis);
    match border {
        Border::Constant(fill) => return Ok(x.pad(axis, before, after, fill)),
        _ if &before + &after == 0.into() => return Ok(x),
        _ => require!(x.tracer.assume(&(&length - 1)), "an empty axis has nothing to repeat"),
    }
    let at = x.tracer.count(&length + &before + after, 0, 1) - before;
    let source = match border {
        Border::Wrap => at.modulo(length),
        Border::Reflect => {
            let period = at.like(length * 2 - 2).max(1);
            let phase = at.abs() % period;
            phase.min(period - phase)
        }
        _ => at,
    };
    Ok(x.take(axis, source))
}

/// The whole axis, `times` times over.
pub(crate) fn tiled<'g>(x: Expr<'g>, axis: usize, times: &Dim) -> Expr<'g> {
    let (before, after) = x.split_shape(axis);
    x.unsqueeze(axis).broadcast([before, vec![times.clone()], after].concat()).merge(axis..axis + 2)
}

/// The same elements under `asked`, in which one length may be -1.
pub(crate) fn reshaped<'g>(x: Expr<'g>, asked: &[Dim]) -> Result<Expr<'g>> {
    let (mut shape, mut free) = (asked.to_vec(), None);
    for (axis, length) in shape.iter_mut().enumerate() {
        match length.as_const() {
            Some(-1) if free.replace(axis).is_none() => *length = 1.into(),
            _ => require!(x.tracer.assume(length), "{asked:?} is no shape"),
        }
    }
    if let Some(axis) = free {
        let rest: Dim = shape.iter().product();
        require!(x.tracer.assume(&(&rest - 1)), "the -1 in {asked:?} could be any length");
        shape[axis] = x.elements().floor_div(&rest);
    }
    let count: Dim = shape.iter().product();
    require!(x.tracer.assume_equal(&count, &x.elements()), "{} cannot take the shape {asked:?}", x.ty());
    Ok(x.flatten().fit(&[count]).reshape(shape))
}

/// How many numbers a range of floats has, or less than 0 if its step leads away from its end.
pub(crate) fn float_range_length<'g>(start: Expr<'g>, end: Expr<'g>, step: Expr<'g>) -> Result<Dim> {
    let [start, end, step] = [start, end, step].map(|x| x.cast(DType::F64));
    ((end - start) / step).ceil().cast(DType::I64).size()
}
