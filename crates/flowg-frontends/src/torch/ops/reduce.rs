//! Reductions, running folds, softmax and sorts.

use flowg_ir::DType;
use flowg_ir::ReduceOp::{self, Max, Min, Product, Sum};

use super::{Call, Expr, Operator, Result, many, one};
use crate::error::require;
use crate::formula::reduce::{argmax, blind, log_softmax, log_sum_exp, reversed_order};

pub(super) const OPERATORS: &[Operator] = &[
    one("sum", |c| reduce(c, |axes| c.input().fold(Sum, axes))),
    one("prod", |c| reduce(c, |axes| c.input().fold(Product, axes))),
    one("mean", |c| reduce(c, |axes| c.input().mean(axes))),
    one("amax", |c| reduce(c, |axes| c.x().fold(Max, axes))),
    one("amin", |c| reduce(c, |axes| c.x().fold(Min, axes))),
    one("any", |c| reduce(c, |axes| c.x().cast(DType::Bool).fold(Max, axes))),
    one("all", |c| reduce(c, |axes| c.x().cast(DType::Bool).fold(Min, axes))),
    one("count_nonzero", |c| reduce(c, |axes| c.x().cast(DType::Bool).cast(DType::I32).fold(Sum, axes))),
    one("logsumexp", |c| reduce(c, |axes| log_sum_exp(c.input(), &axes.to_vec()))),
    one("var", |c| reduce(c, |axes| variance(c, axes))),
    one("std", |c| reduce(c, |axes| variance(c, axes).sqrt())),
    many("var_mean", |c| Ok(vec![reduce(c, |axes| variance(c, axes))?, reduce(c, |axes| c.input().mean(axes))?])),
    one("linalg_vector_norm", |c| reduce(c, |axes| norm(c.input(), c.float("ord", 2.0), axes))),
    one("norm", |c| reduce(c, |axes| norm(c.input(), c.float("p", 2.0), axes))),
    one("cdist _cdist_forward", distances),
    many("max", |c| extreme(c, Max)),
    many("min", |c| extreme(c, Min)),
    one("argmax", |c| place_of(c, Max)),
    one("argmin", |c| place_of(c, Min)),
    one("cumsum", |c| along(c, |x, axis| x.scan(Sum, axis))),
    one("cumprod", |c| along(c, |x, axis| x.scan(Product, axis))),
    one("softmax _softmax", |c| along(c, Expr::softmax)),
    one("log_softmax _log_softmax", |c| along(c, log_softmax)),
    one("_safe_softmax", |c| {
        along(c, |x, axis| {
            blind(x.move_axis(axis, x.last())).move_axis(x.last(), axis).select(x.like(0), x.softmax(axis))
        })
    }),
    many("sort", |c| ranked(c, c.flag("descending", false))),
    one("argsort", |c| Ok(ranked(c, c.flag("descending", false))?[1])),
    many("topk", |c| ranked(c, c.flag("largest", true))),
];

fn reduce<'g>(c: &Call<'_, 'g>, fold: impl FnOnce(&[usize]) -> Expr<'g>) -> Result<Expr<'g>> {
    let axes = c.axes("dim", c.x())?;
    let kept = fold(&axes);
    Ok(if c.flag("keepdim", false) { kept } else { axes.into_iter().rev().fold(kept, Expr::squeeze) })
}

fn along<'g>(c: &Call<'_, 'g>, function: fn(Expr<'g>, usize) -> Expr<'g>) -> Result<Expr<'g>> {
    Ok(function(c.input().with_rank(1), c.axis("dim", -1, c.x())?).reshape(c.x().shape()))
}

fn variance<'g>(c: &Call<'_, 'g>, axes: &[usize]) -> Expr<'g> {
    let (x, correction) = (c.input(), c.float("correction", c.float("unbiased", 1.0)));
    let (deviation, count) =
        (x - x.mean(axes), x.like(axes.iter().map(|&axis| x.dim(axis)).product::<flowg_ir::Dim>()));
    (deviation * deviation).fold(Sum, axes) / (count - correction).max(0)
}

pub(super) fn norm<'g>(x: Expr<'g>, order: f64, axes: &[usize]) -> Expr<'g> {
    match order {
        0.0 => x.ne(0).cast(x.dtype()).fold(Sum, axes),
        1.0 => x.abs().fold(Sum, axes),
        2.0 => (x * x).fold(Sum, axes).sqrt(),
        f64::INFINITY => x.abs().fold(Max, axes),
        f64::NEG_INFINITY => x.abs().fold(Min, axes),
        _ => x.abs().pow(order).fold(Sum, axes).pow(order.recip()),
    }
}

fn distances<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (a, b, _) = (c.input(), c.promote(c.nth(1)), c.item("compute_mode"));
    let apart = a.unsqueeze(a.last()) - b.unsqueeze(b.last().saturating_sub(1));
    Ok(norm(apart, c.float("p", 2.0), &[apart.last()]).squeeze(apart.last()))
}

fn place_of<'g>(c: &Call<'_, 'g>, op: ReduceOp) -> Result<Expr<'g>> {
    let x = if c.x().dtype() == DType::Bool { c.x().cast(DType::I32) } else { c.x() };
    let x = if op == Min { reversed_order(x) } else { x };
    reduce(c, |axes| match *axes {
        [axis] => argmax(x, axis).unsqueeze(axis),
        _ => argmax(x.flatten(), 0).with_rank(x.rank()),
    })
}

fn extreme<'g>(c: &Call<'_, 'g>, op: ReduceOp) -> Result<Vec<Expr<'g>>> {
    Ok(match c.maybe_operand("other") {
        Some(other) => vec![if op == Max { c.input().max(other) } else { c.input().min(other) }],
        None if c.has("dim") => vec![reduce(c, |axes| c.x().fold(op, axes))?, place_of(c, op)?],
        None => vec![reduce(c, |axes| c.x().fold(op, axes))?],
    })
}

fn ranked<'g>(c: &Call<'_, 'g>, descending: bool) -> Result<Vec<Expr<'g>>> {
    let (x, axis) = (c.x(), c.axis("dim", -1, c.x())?);
    let count = c.maybe_size("k").unwrap_or_else(|| x.dim(axis));
    require!(c.tracer.assume(&(x.dim(axis) - &count)), "axis {axis} of {} has fewer than {count} elements", x.ty());
    let indices = x.argsort(axis, descending).slice(axis, 0, count);
    Ok(vec![x.gather(&indices.coordinates(axis)), indices])
}
