//! Reductions, running folds and softmax.

use flowg_ir::DType;
use flowg_ir::ReduceOp::{self, Max, Min, Product, Sum};

use super::computed::{self, ChosenAxes};
use super::{Expr, Node, Operator, Result, one};
use crate::formula::reduce::{Axes, argmax, log_softmax, log_sum_exp, reversed_order};
use crate::formula::{axes_of, axis_of};

const REDUCTION: &str = "axes keepdims noop_with_empty_axes";

pub(super) const OPERATORS: &[Operator] = &[
    one("ReduceSum", REDUCTION, |n| reduce(n, |x, axes| axes.fold(roomy(x), Sum))).wide(),
    one("ReduceProd", REDUCTION, |n| reduce(n, |x, axes| axes.fold(x, Product))).wide(),
    one("ReduceMin", REDUCTION, |n| reduce(n, |x, axes| axes.fold(x, Min))),
    one("ReduceMax", REDUCTION, |n| reduce(n, |x, axes| axes.fold(x, Max))),
    one("ReduceMean", REDUCTION, |n| reduce(n, |x, axes| axes.fold(roomy(x), Sum) / axes.count(roomy(x)))).wide(),
    one("ReduceSumSquare", REDUCTION, |n| reduce(n, |x, axes| axes.fold(roomy(x) * roomy(x), Sum))).wide(),
    one("ReduceL1", REDUCTION, |n| reduce(n, |x, axes| axes.fold(roomy(x).abs(), Sum))).wide(),
    one("ReduceL2", REDUCTION, |n| reduce(n, |x, axes| axes.fold(real(x) * real(x), Sum).sqrt())).wide(),
    one("ReduceLogSum", REDUCTION, |n| reduce(n, |x, axes| axes.fold(real(x), Sum).log())).wide(),
    one("ReduceLogSumExp", REDUCTION, |n| reduce(n, |x, axes| log_sum_exp(real(x), axes))).wide(),
    one("ArgMax", "axis keepdims select_last_index", |n| arg_extreme(n, n.input(0))),
    one("ArgMin", "axis keepdims select_last_index", |n| arg_extreme(n, reversed_order(n.input(0)))),
    one("CumSum", "exclusive reverse", |n| running(n, Sum, 0)).wide(),
    one("CumProd", "exclusive reverse", |n| running(n, Product, 1)).wide(),
    one("Softmax", "axis", |n| normalized(n, Expr::softmax)),
    one("LogSoftmax", "axis", |n| normalized(n, log_softmax)).wide(),
    one("Hardmax", "axis", |n| {
        normalized(n, |x, axis| argmax(x, axis).unsqueeze(axis).eq(x.positions(axis)).cast(x.dtype()))
    }),
];

fn real(x: Expr<'_>) -> Expr<'_> {
    if x.dtype().is_float() { x } else { x.cast(DType::F64) }
}

/// `x` in a type in which its sums do not wrap.
fn roomy(x: Expr<'_>) -> Expr<'_> {
    if x.dtype().is_integer() && x.dtype().bytes() < 8 { x.cast(DType::I64) } else { x }
}

/// A result in its input's type. An integer that does not fit fails the run.
fn narrowed(result: Expr<'_>, dtype: DType) -> Expr<'_> {
    let narrow = result.cast(dtype);
    if result.dtype() == DType::I64 && dtype != DType::I64 {
        result.tracer.require(narrow.cast(DType::I64).eq(result), &format!("a sum does not fit in {dtype}"));
    }
    narrow
}

fn reduce<'g>(n: &Node<'g>, fold: fn(Expr<'g>, &dyn Axes<'g>) -> Expr<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    if let Some(list) = n.computed(1) {
        let axes = ChosenAxes::new(list, x.shape())?;
        let kept = narrowed(fold(x, &axes), x.dtype());
        return if n.int("keepdims", 1) != 0 { Ok(kept) } else { computed::squeeze(kept, list) };
    }
    let mut axes = axes_of(&n.list("axes", 1)?.unwrap_or_default(), x.rank())?;
    if axes.is_empty() && !n.flag("noop_with_empty_axes") {
        axes.extend(0..x.rank());
    }
    axes.sort_unstable();
    let kept = narrowed(fold(x, &axes), x.dtype());
    Ok(if n.int("keepdims", 1) != 0 { kept } else { axes.into_iter().rev().fold(kept, Expr::squeeze) })
}

fn arg_extreme<'g>(n: &Node<'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let axis = n.axis(0, x.rank())?;
    let index =
        if n.flag("select_last_index") { -argmax(x.reverse(axis), axis) + (x.dim(axis) - 1) } else { argmax(x, axis) };
    Ok(if n.int("keepdims", 1) != 0 { index.unsqueeze(axis) } else { index }.cast(DType::I64))
}

fn running<'g>(n: &Node<'g>, op: ReduceOp, identity: i32) -> Result<Expr<'g>> {
    let x = n.input(0);
    let along = |axis: usize| {
        let oriented = |x: Expr<'g>| if n.flag("reverse") { x.reverse(axis) } else { x };
        let shifted = oriented(x).pad(axis, i32::from(n.flag("exclusive")), 0, x.like(identity));
        oriented(shifted.slice(axis, 0, x.dim(axis)).scan(op, axis))
    };
    let Some(axis) = n.computed(1) else { return Ok(along(axis_of(n.input(1).int()?, x.rank())?)) };
    let chosen = computed::named(axis, x.rank());
    Ok((0..x.rank()).fold(x, |y, axis| chosen.at(0, axis).select(along(axis), y)))
}

/// Before version 13, all axes from `axis` on count as one.
fn normalized<'g>(n: &Node<'g>, along: fn(Expr<'g>, usize) -> Expr<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    if n.version >= 13 {
        return Ok(along(x, n.axis(-1, x.rank())?));
    }
    let axis = n.axis(1, x.rank())?;
    Ok(along(x.merge(axis..x.rank()), axis).reshape(x.shape()))
}
