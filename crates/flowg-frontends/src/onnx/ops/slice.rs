//! Operators that cut or extend axes.

use flowg_ir::{DType, Dim};

use super::{Expr, Node, Operator, Result, computed, many, one, unrolled};
use crate::error::{refuse, require};
use crate::formula::index::counts;
use crate::formula::slice::{Border, bordered, pad_or_crop, parts, sliced};
use crate::formula::{axes_of, axis_of};

pub(super) const OPERATORS: &[Operator] = &[
    one("Slice", "starts ends axes", slice).moves(),
    many("Split", "axis split num_outputs", split).moves(),
    one("Pad", "mode pads value", pad),
    one("CenterCropPad", "axes", center_crop_pad),
    one("Trilu", "upper", trilu),
    one("ReverseSequence", "batch_axis time_axis", reverse_sequence),
];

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

fn slice<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    if (1..5).any(|index| n.computed(index).is_some()) {
        return computed::slice(n);
    }
    let (x, starts, ends) = (n.input(0), sizes(n, "starts", 1)?, sizes(n, "ends", 2)?);
    let axes = chosen_axes(n.list("axes", 3)?, starts.len(), x.rank())?;
    let steps = n.list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    let matched = [ends.len(), axes.len(), steps.len()] == [starts.len(); 3];
    require!(matched, "its starts, ends, axes and steps differ in number");
    (0..axes.len()).try_fold(x, |x, i| sliced(x, axes[i], &starts[i], &ends[i], steps[i]))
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

fn pad<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, amounts) = (n.input(0), sizes(n, "pads", 1)?);
    let axes = chosen_axes(n.list("axes", 3)?, x.rank(), x.rank())?;
    require!(amounts.len() == 2 * axes.len(), "{} axes need twice as many pads, not {amounts:?}", axes.len());
    let fill = n.filled(2).map_or_else(|| x.like(n.float("value", 0.0)), Expr::scalar);
    let border = match n.choice("mode", &["constant", "reflect", "edge", "wrap"])? {
        "constant" => Border::Constant(fill),
        "reflect" => Border::Reflect,
        "edge" => Border::Edge,
        _ => Border::Wrap,
    };
    (0..axes.len()).try_fold(x, |x, i| bordered(x, axes[i], &amounts[i], &amounts[i + axes.len()], border))
}

fn center_crop_pad<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (mut x, lengths) = (n.input(0), n.input(1).ints()?);
    let axes = chosen_axes(n.ints("axes"), x.rank(), x.rank())?;
    require!(lengths.len() == axes.len(), "{} axes need as many lengths, not {lengths:?}", axes.len());
    for (axis, length) in axes.into_iter().zip(lengths) {
        let growth = length.saturating_sub(n.tracer.fixed(&x.dim(axis))?);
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
fn reverse_each<'g>(x: Expr<'g>, lengths: Expr<'g>) -> Expr<'g> {
    let (time, lengths) = (x.tracer.count(x.dim(0), 0, 2), lengths.cast(DType::I32).fit(&[x.dim(1)]));
    x.gather(&[time.lt(lengths).select(lengths - 1 - time, time), x.tracer.count(x.dim(1), 1, 2)])
}

fn reverse_sequence<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let time = axes_of(&[n.int("time_axis", 0), n.int("batch_axis", 1)], 2)?[0];
    Ok(reverse_each(n.input(0).move_axis(time, 0), counts(n.input(1), n.input(0).dim(time), "a sequence's length"))
        .move_axis(0, time))
}
