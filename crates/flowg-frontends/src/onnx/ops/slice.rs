//! Operators that cut or extend axes.

use flowg_ir::{DType, Dim};

use super::{Expr, Node, Operator, Result, many, one, unrolled};
use crate::error::{refuse, require};
use crate::onnx::draft::Draft;
use crate::onnx::node::{axes_of, axis_of};

pub(super) const OPERATORS: &[Operator] = &[
    one("Slice", "starts ends axes", slice).moves(),
    many("Split", "axis split num_outputs", split).moves(),
    one("Pad", "mode pads value", pad),
    one("CenterCropPad", "axes", center_crop_pad),
    one("Trilu", "upper", trilu),
    one("ReverseSequence", "batch_axis time_axis", reverse_sequence),
];

/// An index this small is taken to lie inside an axis of unknown length.
const NEAR: u64 = 2;
/// An index this large is taken to lie outside one.
const FAR: i64 = i32::MAX as i64;

/// A list of sizes from an attribute or an input.
fn sizes(n: &Node<'_>, name: &str, index: usize) -> Result<Vec<Dim>> {
    match (n.optional(index), n.ints(name)) {
        (Some(input), _) => input.sizes(),
        (None, Some(values)) => Ok(values.into_iter().map(Dim::from).collect()),
        (None, None) => refuse!(Malformed, "its {name} are missing"),
    }
}

/// The axes that are listed, or else the first `count`.
fn chosen_axes(listed: Option<Vec<i64>>, count: usize, rank: usize) -> Result<Vec<usize>> {
    axes_of(&listed.unwrap_or_else(|| (0..count as i64).collect()), rank)
}

/// Whether an index is taken at its word. Any other is clamped by a minimum and a maximum.
fn is_usual(index: &Dim) -> bool {
    index.as_const().is_none_or(|value| value.unsigned_abs() <= NEAR)
}

/// An index that may count from the end of `length`, brought into `low..=high`.
fn clamped(draft: &Draft, index: &Dim, length: &Dim, low: &Dim, high: &Dim) -> Dim {
    let from_end = match index.as_const() {
        Some(value) if value >= FAR && draft.prefers(&(Dim::from(FAR) - length)) => return high.clone(),
        Some(value) if value <= -FAR && draft.prefers(&(Dim::from(FAR - 1) - length)) => return low.clone(),
        Some(value) => value < 0,
        None => draft.proves(&(index * -1)) && draft.assume(&(index * -1 - 1)) || !draft.assume(index),
    };
    let at = if from_end { index + length } else { index.clone() };
    let usual = is_usual(index);
    let raised = if usual && draft.prefers(&(&at - low)) { at } else { draft.larger(&at, low) };
    let inside = if usual { draft.prefers(&(high - &raised)) } else { draft.proves(&(high - &raised)) };
    if inside { raised } else { raised.minimum(high) }
}

fn slice<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (mut x, starts, ends) = (n.input(0), sizes(n, "starts", 1)?, sizes(n, "ends", 2)?);
    let axes = chosen_axes(n.list("axes", 3)?, starts.len(), x.rank())?;
    let steps = n.list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    let matched = [ends.len(), axes.len(), steps.len()] == [starts.len(); 3];
    require!(matched, "its starts, ends, axes and steps differ in number");
    for (i, &axis) in axes.iter().enumerate() {
        let (length, step, zero) = (x.dim(axis), steps[i].max(-i64::MAX), Dim::from(0));
        require!(step != 0, "a step is zero");
        let (floor, top) = if step > 0 { (0.into(), length.clone()) } else { ((-1).into(), &length - 1) };
        let start = clamped(n.draft, &starts[i], &length, &zero, &top);
        let span = (clamped(n.draft, &ends[i], &length, &floor, &top) - &start) * step.signum();
        let far = |index: &Dim| index.as_const().is_some_and(|value| !(1 - FAR..FAR).contains(&value));
        let usual = [&starts[i], &ends[i]].into_iter().all(|index| is_usual(index) || far(index));
        let span = if usual && n.draft.prefers(&span) { span } else { n.draft.larger(&span, &zero) };
        let count = (span - 1).floor_div(&step.abs().into()) + 1;
        x = x.strided(axis, start, count, step);
    }
    Ok(x)
}

/// Consecutive parts of an axis.
pub(super) fn parts<'g>(x: Expr<'g>, axis: usize, lengths: &[Dim]) -> Result<Vec<Expr<'g>>> {
    let whole = x.draft.assume_equal(&lengths.iter().sum(), &x.dim(axis)) && lengths.iter().all(|l| x.draft.assume(l));
    require!(whole, "parts of {lengths:?} do not make up axis {axis} of {}", x.ty());
    let mut end = Dim::from(0);
    let part = |length: &Dim| {
        end = &end + length;
        x.slice(axis, &end - length, length)
    };
    Ok(lengths.iter().map(part).collect())
}

fn split<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, count) = (n.input(0), n.positive("num_outputs", Some(n.proto.output.len() as i64))?);
    let axis = n.axis(0, x.rank())?;
    if n.filled(1).is_some() || n.ints("split").is_some() {
        return parts(x, axis, &sizes(n, "split", 1)?);
    }
    let each = x.dim(axis).ceil_div(&count.into());
    let mut lengths = vec![each.clone(); unrolled(n, &count.into())? - 1];
    lengths.push(if n.version >= 18 { x.dim(axis) - each * (count - 1) } else { each });
    parts(x, axis, &lengths)
}

/// Adds `before` and `after` elements to an axis; a negative number removes some.
pub(super) fn pad_or_crop<'g>(x: Expr<'g>, axis: usize, before: &Dim, after: &Dim, fill: Expr<'g>) -> Expr<'g> {
    let (before, after, x) = crop(x, axis, before, after);
    x.pad(axis, before, after, fill)
}

/// Carries out the negative part of a padding, and gives the rest.
fn crop<'g>(x: Expr<'g>, axis: usize, before: &Dim, after: &Dim) -> (Dim, Dim, Expr<'g>) {
    let [front, back] = [before, after].map(|amount| if x.draft.assume(amount) { 0.into() } else { amount * -1 });
    (before + &front, after + &back, x.slice(axis, &front, x.dim(axis) - &front - &back))
}

fn pad<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (mut x, amounts) = (n.input(0), sizes(n, "pads", 1)?);
    let axes = chosen_axes(n.list("axes", 3)?, x.rank(), x.rank())?;
    require!(amounts.len() == 2 * axes.len(), "{} axes need twice as many pads, not {amounts:?}", axes.len());
    let fill = n.filled(2).map_or_else(|| x.like(n.float("value", 0.0)), Expr::scalar);
    let mode = n.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    for (i, &axis) in axes.iter().enumerate() {
        let (before, after, cropped) = crop(x, axis, &amounts[i], &amounts[i + axes.len()]);
        if mode == "constant" || &before + &after == 0.into() {
            x = cropped.pad(axis, before, after, fill);
            continue;
        }
        let length = cropped.dim(axis);
        require!(n.draft.assume(&(&length - 1)), "an empty axis has nothing to repeat");
        let at = n.draft.count(&length + &before + after, 0, 1) - before;
        let source = match mode {
            "edge" => at,
            "wrap" => at.modulo(length),
            _ => {
                let period = at.like(length * 2 - 2).max(1);
                let phase = at.abs() % period;
                phase.min(period - phase)
            }
        };
        x = cropped.take(axis, source);
    }
    Ok(x)
}

fn center_crop_pad<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (mut x, lengths) = (n.input(0), n.input(1).ints()?);
    let axes = chosen_axes(n.ints("axes"), x.rank(), x.rank())?;
    require!(lengths.len() == axes.len(), "{} axes need as many lengths, not {lengths:?}", axes.len());
    for (axis, length) in axes.into_iter().zip(lengths) {
        let growth = length.saturating_sub(n.draft.fixed(&x.dim(axis))?);
        x = pad_or_crop(x, axis, &(growth / 2).into(), &(growth - growth / 2).into(), x.like(0));
    }
    Ok(x)
}

fn trilu<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    let above = x.positions(x.last()) - x.positions(axis_of(-2, x.rank())?);
    let shift = n.optional(1).map_or_else(|| above.like(0), |k| k.scalar().index());
    Ok(if n.int("upper", 1) != 0 { above.ge(shift) } else { above.le(shift) }.select(x, 0))
}

/// Reverses the first `lengths[b]` steps of each sequence `b` of `[T, B, ...]`.
pub(super) fn reverse_each<'g>(x: Expr<'g>, lengths: Expr<'g>) -> Expr<'g> {
    let (time, lengths) = (x.draft.count(x.dim(0), 0, 2), lengths.cast(DType::I32).fit(&[x.dim(1)]));
    x.gather(&[time.lt(lengths).select(lengths - 1 - time, time), x.draft.count(x.dim(1), 1, 2)])
}

fn reverse_sequence<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let time = axes_of(&[n.int("time_axis", 0), n.int("batch_axis", 1)], 2)?[0];
    Ok(reverse_each(n.input(0).move_axis(time, 0), n.input(1)).move_axis(0, time))
}
