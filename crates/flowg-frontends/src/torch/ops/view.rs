//! Operators whose results share the storage of their first argument.

use flowg_ir::Dim;

use super::{Call, Expr, Operator, Result, many, one};
use crate::error::{refuse, require};
use crate::formula::slice::{parts, reshaped, sliced};
use crate::formula::{axes_of, axis_of};

/// The most parts that a tensor is cut into.
const MAX_PARTS: usize = 100_000;

pub(super) const OPERATORS: &[Operator] = &[
    one("alias detach lift_fresh resolve_conj resolve_neg", |c| Ok(c.x())).views(),
    one("view _unsafe_view", |c| {
        if c.has("size") { reshaped(c.x(), &c.sizes("size")) } else { Ok(c.x().bitcast(c.dtype())) }
    })
    .views(),
    one("view_as", |c| reshaped(c.x(), &c.nth(1).shape())).views(),
    one("reshape", |c| reshaped(c.x(), &c.sizes("shape"))).may_view(),
    one("reshape_as", |c| reshaped(c.x(), &c.nth(1).shape())).may_view(),
    one("flatten", |c| Ok(c.x().with_rank(1).merge(c.axis("start_dim", 0, c.x())?..c.axis("end_dim", -1, c.x())? + 1)))
        .may_view(),
    one("unflatten", unflatten).views(),
    one("squeeze", squeeze).views(),
    one("unsqueeze", |c| Ok(c.x().unsqueeze(axis_of(c.count("dim"), c.x().rank() + 1)?))).views(),
    one("expand broadcast_to", expand).views(),
    one("expand_as", |c| Ok(c.x().broadcast(c.nth(1).shape()))).views(),
    one("permute", |c| Ok(c.x().transpose(axes_of(&c.ints("dims"), c.x().rank())?))).views(),
    one("transpose swapdims", |c| Ok(exchanged(c.x(), c.axis("dim0", 0, c.x())?, c.axis("dim1", 0, c.x())?))).views(),
    one("swapaxes", |c| Ok(exchanged(c.x(), c.axis("axis0", 0, c.x())?, c.axis("axis1", 0, c.x())?))).views(),
    one("t numpy_T", |c| Ok(c.x().transpose((0..c.x().rank()).rev()))).views(),
    one("mT", |c| Ok(c.x().swap_last())).views(),
    one("movedim moveaxis", move_axes).views(),
    one("slice", |c| slice(c, c.x())).views(),
    one("select", |c| select(c, c.x())).views(),
    one("narrow", narrow).views(),
    one("diagonal", |c| diagonal(c, c.x())).views(),
    one("unfold", unfold).views(),
    one("as_strided", as_strided).views(),
    many("split split_with_sizes unsafe_split", split).views(),
    many("chunk unsafe_chunk", |c| {
        even_parts(c, c.x().dim(c.axis("dim", 0, c.x())?).ceil_div(&c.count("chunks").max(1).into()))
    })
    .views(),
    many("unbind", |c| {
        let axis = c.axis("dim", 0, c.x())?;
        Ok(even_parts(c, 1.into())?.into_iter().map(|part| part.squeeze(axis)).collect())
    })
    .views(),
];

fn exchanged(x: Expr<'_>, a: usize, b: usize) -> Expr<'_> {
    x.transpose((0..x.rank()).map(|axis| {
        if axis == a {
            b
        } else if axis == b {
            a
        } else {
            axis
        }
    }))
}

fn unflatten<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (x, axis) = (c.x(), c.axis("dim", 0, c.x())?);
    reshaped(x, &[x.split_shape(axis).0, c.sizes("sizes"), x.split_shape(axis + 1).1].concat())
}

/// A symbolic length was above 1 when the program was traced, so it stays.
fn squeeze<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (x, axes, meta) = (c.x(), c.axes("dim", c.x())?, c.arguments.first().and_then(|given| given.meta));
    let is_one = |axis: &usize| meta.and_then(|meta| meta.sizes.get(*axis)?.fixed()) == Some(1);
    Ok(axes.into_iter().rev().filter(is_one).fold(x, Expr::squeeze))
}

fn expand<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (sizes, x) = (c.sizes("size"), c.x());
    let x = x.with_rank(sizes.len());
    Ok(x.broadcast(
        sizes.iter().enumerate().map(|(axis, size)| if *size == (-1).into() { x.dim(axis) } else { size.clone() }),
    ))
}

fn move_axes<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (x, rank) = (c.x(), c.x().rank());
    let (from, to) = (axes_of(&c.ints("source"), rank)?, axes_of(&c.ints("destination"), rank)?);
    let mut others = (0..rank).filter(|axis| !from.contains(axis));
    let source =
        |axis| to.iter().position(|&to| to == axis).and_then(|at| from.get(at).copied()).or_else(|| others.next());
    Ok(x.transpose((0..rank).filter_map(source)))
}

pub(super) fn slice<'g>(c: &Call<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let (axis, step) = (c.axis("dim", 0, x)?, c.int("step", 1));
    let end = c.maybe_size("end").filter(|end| end.as_const() != Some(i64::MAX)).unwrap_or_else(|| x.dim(axis));
    sliced(x, axis, &c.maybe_size("start").unwrap_or_default(), &end, step)
}

/// An index that may count from the end, of `len` elements that must lie inside the axis.
fn part<'g>(x: Expr<'g>, axis: usize, start: Dim, len: Dim) -> Result<Expr<'g>> {
    let first = if x.tracer.proves(&(&start * -1 - 1)) { &start + x.dim(axis) } else { start.clone() };
    let inside = x.tracer.assume(&first) && x.tracer.assume(&(x.dim(axis) - &first - &len));
    require!(inside, "{len} elements from {start} do not lie inside axis {axis} of {}", x.ty());
    Ok(x.slice(axis, first, len))
}

pub(super) fn select<'g>(c: &Call<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let (axis, index) = (c.axis("dim", 0, x)?, c.tensor("index"));
    if index.is_undetermined() {
        return Ok(x.take(axis, crate::formula::index::resolved(index, x.dim(axis))?));
    }
    Ok(part(x, axis, index.size()?, 1.into())?.squeeze(axis))
}

fn narrow<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    part(c.x(), c.axis("dim", 0, c.x())?, c.size("start"), c.size("length"))
}

pub(super) fn diagonal<'g>(c: &Call<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let (axes, offset) = (
        axes_of(&[c.int("dim1", 0), c.int("dim2", 1)], x.rank())?,
        c.int("offset", 0).clamp(-i64::from(i32::MAX), i32::MAX.into()),
    );
    let (row, column) = ((-offset).max(0), offset.max(0));
    let each =
        c.tracer.count(c.tracer.larger(&(x.dim(axes[0]) - row).minimum(&(x.dim(axes[1]) - column)), &0.into()), 0, 1);
    let square = x.transpose(axes.iter().copied().chain((0..x.rank()).filter(|axis| !axes.contains(axis))));
    Ok(square.gather(&[each + row, each + column]).move_axis(0, x.rank() - 2))
}

fn unfold<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (x, axis, size, step) = (c.x(), c.axis("dimension", 0, c.x())?, c.count("size"), c.count("step"));
    let fits = (1..=i32::MAX.into()).contains(&step) && c.tracer.assume(&(x.dim(axis) - size));
    require!(fits, "windows of {size} in steps of {step} do not suit axis {axis} of {}", x.ty());
    let starts = c.tracer.count((x.dim(axis) - size).floor_div(&step.into()) + 1, 0, 2) * step;
    Ok(x.take(axis, starts + c.tracer.count(size, 1, 2)).move_axis(axis + 1, x.rank()))
}

/// The strides count in the argument's storage, so that must hold its elements and no others.
fn as_strided<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (x, sizes, strides, offset) =
        (c.x(), c.sizes("size"), c.sizes("stride"), c.maybe_size("storage_offset").unwrap_or_default());
    let (mut order, meta) = (Vec::from_iter(0..x.rank()), c.arguments.first().and_then(|given| given.meta));
    order.sort_by_key(|&axis| std::cmp::Reverse(meta.and_then(|meta| meta.strides.get(axis)?.example())));
    let last = sizes.iter().zip(&strides).map(|(size, stride)| (size - 1) * stride).sum::<Dim>() + &offset;
    let is_whole =
        meta.is_some_and(|meta| meta.storage_offset.fixed() == Some(0) && meta.is_dense_in(order.iter().copied()));
    if !is_whole || sizes.len() != strides.len() || !c.tracer.assume(&(x.elements() - 1 - last)) {
        refuse!(Unsupported, "it may read storage outside its argument");
    }
    let steps = sizes
        .iter()
        .zip(strides)
        .enumerate()
        .map(|(axis, (size, stride))| c.tracer.count(size, axis, sizes.len()) * stride);
    let at = steps.fold(c.tracer.size(&offset, flowg_ir::DType::I32), |at, step| at + step);
    Ok(x.transpose(order).flatten().gather(&[at]))
}

fn split<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    match c.at(1) {
        super::Item::List(_) => parts(c.x(), c.axis("dim", 0, c.x())?, &c.sizes(c.arguments[1].name)),
        _ => even_parts(c, c.nth(1).size()?),
    }
}

/// As many parts as the node has results, of which the last may be shorter.
fn even_parts<'g>(c: &Call<'_, 'g>, each: Dim) -> Result<Vec<Expr<'g>>> {
    let (axis, count) = (c.axis("dim", 0, c.x())?, c.results.len().min(MAX_PARTS));
    let Some(whole) = count.checked_sub(1) else { return Ok(vec![]) };
    let rest = c.x().dim(axis) - &each * whole as i64;
    require!(c.tracer.assume(&(&each - &rest)), "axis {axis} of {} has more than {count} parts of {each}", c.x().ty());
    parts(c.x(), axis, &[vec![each; whole], vec![rest]].concat())
}
