//! Operators that copy elements into a new order: joins, repeats, pads and triangles.

use flowg_ir::Dim;

use super::{Call, Expr, Operator, Result, dims, many, one};
use crate::error::{refuse, require};
use crate::formula::slice::{Border, bordered, tiled};
use crate::formula::{axes_of, axis_of};

pub(super) const OPERATORS: &[Operator] = &[
    one("cat concat concatenate", concatenate),
    one("stack", |c| {
        let parts = promoted(c);
        Ok(c.tracer.stack(&parts, axis_of(c.int("dim", 0), parts.first().map_or(0, |x| x.rank() + 1))?))
    }),
    one("repeat", |c| Ok(repeated(c.x(), c.sizes("repeats")))),
    one("tile", |c| Ok(repeated(c.x(), c.sizes("dims")))),
    one("repeat_interleave", interleave),
    one("flip", |c| Ok(axes_of(&c.ints("dims"), c.x().rank())?.into_iter().fold(c.x(), Expr::reverse))),
    one("roll", roll),
    one("constant_pad_nd pad", pad),
    one("reflection_pad1d reflection_pad2d reflection_pad3d", |c| padded(c.x(), &c.sizes("padding"), Border::Reflect)),
    one("replication_pad1d replication_pad2d replication_pad3d", |c| padded(c.x(), &c.sizes("padding"), Border::Edge)),
    one("triu", |c| Ok(above_diagonal(c)?.ge(0).select(c.x(), 0))),
    one("tril", |c| Ok(above_diagonal(c)?.le(0).select(c.x(), 0))),
    one("diff", difference),
    one("pixel_shuffle", pixel_shuffle),
    one("pixel_unshuffle", pixel_unshuffle),
    many("broadcast_tensors", |c| Ok(c.tracer.broadcast_together(&c.tensors("tensors")))).opaque_view(),
    many("meshgrid", mesh).opaque_view(),
];

fn promoted<'g>(c: &Call<'_, 'g>) -> Vec<Expr<'g>> {
    c.tensors("tensors").into_iter().map(|x| x.cast(c.dtype())).collect()
}

/// A tensor of shape `[0]` joins any other.
fn concatenate<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (all, dim) = (promoted(c), c.int("dim", 0));
    let parts: Vec<_> = all.iter().copied().filter(|x| x.shape() != dims![0]).collect();
    match (parts.first(), all.first()) {
        (Some(first), _) => Ok(c.tracer.concat(&parts, axis_of(dim, first.rank())?)),
        (_, Some(&empty)) => Ok(empty),
        _ => refuse!(Malformed, "it joins no tensors"),
    }
}

fn repeated<'g>(x: Expr<'g>, times: Vec<Dim>) -> Expr<'g> {
    let x = x.with_rank(times.len());
    (0..x.rank())
        .rev()
        .zip(times.iter().rev())
        .filter(|(_, times)| **times != 1.into())
        .fold(x, |x, (axis, times)| tiled(x, axis, times))
}

fn interleave<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (x, _) = (if c.has("dim") { c.x() } else { c.x().flatten() }, c.item("output_size"));
    if !matches!(c.at(1), super::Item::Number(_)) {
        refuse!(Unsupported, "its repeats must be one number, not a tensor");
    }
    Ok(x.repeat(c.axis("dim", 0, x)?, c.size("repeats")))
}

fn roll<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let listed = c.ints("dims");
    let (x, listed) = if listed.is_empty() { (c.x().flatten(), vec![0]) } else { (c.x(), listed) };
    let rolled = listed.into_iter().zip(c.sizes("shifts")).try_fold(x, |x, (dim, shift)| {
        let axis = axis_of(dim, x.rank())?;
        Result::Ok(x.take(axis, (c.tracer.count(x.dim(axis), 0, 1) - shift).modulo(x.dim(axis))))
    })?;
    Ok(rolled.reshape(c.x().shape()))
}

/// `amounts` holds the front and the back of the last axis, then those of the one before it, and so on.
fn padded<'g>(x: Expr<'g>, amounts: &[Dim], border: Border<'g>) -> Result<Expr<'g>> {
    require!(amounts.len().is_multiple_of(2) && amounts.len() <= 2 * x.rank(), "{amounts:?} cannot pad {}", x.ty());
    amounts
        .chunks(2)
        .zip((0..x.rank()).rev())
        .try_fold(x, |x, (pair, axis)| bordered(x, axis, &pair[0], &pair[1], border))
}

fn pad<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let fill = c.optional("value").map_or_else(|| c.x().like(0), |value| value.cast(c.dtype()));
    let border = match c.text("mode", "constant") {
        "constant" => Border::Constant(fill),
        "reflect" => Border::Reflect,
        "replicate" => Border::Edge,
        "circular" => Border::Wrap,
        other => refuse!(Malformed, "{other:?} is no mode of padding"),
    };
    padded(c.x(), &c.sizes("pad"), border)
}

fn above_diagonal<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let x = c.x();
    let above = x.positions(x.last()) - x.positions(axis_of(-2, x.rank())?);
    Ok(c.optional("diagonal").map_or(above, |shift| above - shift.index()))
}

fn difference<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (axis, times) = (c.axis("dim", -1, c.x())?, c.int("n", 1));
    require!((0..=64).contains(&times), "it takes from 0 to 64 differences, not {times}");
    let parts: Vec<_> =
        [c.maybe_operand("prepend"), Some(c.input()), c.maybe_operand("append")].into_iter().flatten().collect();
    Ok((0..times).fold(c.tracer.concat(&parts, axis), |x, _| {
        let count = c.tracer.larger(&(x.dim(axis) - 1), &0.into());
        let [earlier, later] = [0.into(), x.dim(axis) - &count].map(|start: Dim| x.slice(axis, start, &count));
        if x.dtype() == flowg_ir::DType::Bool { later ^ earlier } else { later - earlier }
    }))
}

fn factor(c: &Call<'_, '_>) -> Result<i64> {
    let size = c.nth(1).int()?;
    require!(c.x().rank() >= 3 && (1..1 << 16).contains(&size), "{} has no blocks of {size}", c.x().ty());
    Ok(size)
}

fn pixel_shuffle<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (size, axis) = (factor(c)?, c.x().rank().saturating_sub(3));
    let blocks = c.x().regroup(axis..axis + 1, dims![c.x().dim(axis).floor_div(&(size * size).into()), size, size]);
    Ok(blocks
        .transpose((0..axis).chain([0, 3, 1, 4, 2].map(|i| axis + i)))
        .merge(axis + 3..axis + 5)
        .merge(axis + 1..axis + 3))
}

fn pixel_unshuffle<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (size, axis) = (Dim::from(factor(c)?), c.x().rank().saturating_sub(3));
    let [rows, columns] = [1, 2].map(|i| c.x().dim(axis + i).floor_div(&size));
    let whole = c.x().fit(&[c.x().split_shape(axis + 1).0, dims![&rows * &size, &columns * &size]].concat());
    let blocks = whole.regroup(axis + 1..axis + 3, dims![rows, size, columns, size]);
    Ok(blocks.transpose((0..axis).chain([0, 2, 4, 1, 3].map(|i| axis + i))).merge(axis..axis + 3))
}

fn mesh<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (lines, swaps) = (c.tensors("tensors"), c.text("indexing", "ij") == "xy");
    let axis = |index: usize| if swaps && index < 2 && lines.len() > 1 { 1 - index } else { index };
    let laid: Vec<_> = lines.iter().enumerate().map(|(index, x)| x.flatten().along(axis(index), lines.len())).collect();
    Ok(c.tracer.broadcast_together(&laid))
}
