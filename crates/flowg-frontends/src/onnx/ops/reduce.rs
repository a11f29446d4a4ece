//! Reductions, running folds and softmax.

use flowg_ir::ReduceOp::{self, Max, Min, Product, Sum};
use flowg_ir::{DType, Op};

use super::{Expr, Node, Operator, Result, one};
use crate::onnx::node::{axes_of, axis_of};

const REDUCTION: &str = "axes keepdims noop_with_empty_axes";

pub(super) const OPERATORS: &[Operator] = &[
    one("ReduceSum", REDUCTION, |n| reduce(n, |x, axes| x.fold(Sum, axes))).wide(),
    one("ReduceProd", REDUCTION, |n| reduce(n, |x, axes| x.fold(Product, axes))).wide(),
    one("ReduceMin", REDUCTION, |n| reduce(n, |x, axes| x.fold(Min, axes))),
    one("ReduceMax", REDUCTION, |n| reduce(n, |x, axes| x.fold(Max, axes))),
    one("ReduceMean", REDUCTION, |n| reduce(n, |x, axes| x.mean(axes))).wide(),
    one("ReduceSumSquare", REDUCTION, |n| reduce(n, |x, axes| (x * x).fold(Sum, axes))).wide(),
    one("ReduceL1", REDUCTION, |n| reduce(n, |x, axes| x.abs().fold(Sum, axes))).wide(),
    one("ReduceL2", REDUCTION, |n| reduce(n, |x, axes| (real(x) * real(x)).fold(Sum, axes).sqrt())).wide(),
    one("ReduceLogSum", REDUCTION, |n| reduce(n, |x, axes| real(x).fold(Sum, axes).log())).wide(),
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

fn reduce<'g>(n: &Node<'g>, fold: fn(Expr<'g>, &[usize]) -> Expr<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    let mut axes = axes_of(&n.list("axes", 1)?.unwrap_or_default(), x.rank())?;
    if axes.is_empty() && !n.flag("noop_with_empty_axes") {
        axes.extend(0..x.rank());
    }
    axes.sort_unstable();
    let kept = fold(x, &axes).cast(x.dtype());
    Ok(if n.int("keepdims", 1) != 0 { kept } else { axes.into_iter().rev().fold(kept, Expr::squeeze) })
}

fn log_sum_exp<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    let peak = x.fold(Max, axes);
    let shift = peak.abs().lt(f64::INFINITY).select(peak, 0);
    (x - shift).exp().fold(Sum, axes).log() + shift
}

pub(super) fn log_softmax(x: Expr<'_>, axis: usize) -> Expr<'_> {
    let shifted = x - x.fold(Max, &[axis]);
    shifted - shifted.exp().fold(Sum, &[axis]).log()
}

/// Values whose order is the opposite, without the overflow of negating the least integer.
fn reversed_order(x: Expr<'_>) -> Expr<'_> {
    if x.dtype().is_float() { -x } else { !x }
}

/// The i32 index of the first maximum along an axis, which is removed.
pub(super) fn argmax(x: Expr<'_>, axis: usize) -> Expr<'_> {
    x.move_axis(axis, x.last()).apply(Op::ArgMax)
}

fn arg_extreme<'g>(n: &Node<'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let axis = n.axis(0, x.rank())?;
    let index =
        if n.flag("select_last_index") { -argmax(x.reverse(axis), axis) + (x.dim(axis) - 1) } else { argmax(x, axis) };
    Ok(if n.int("keepdims", 1) != 0 { index.unsqueeze(axis) } else { index }.cast(DType::I64))
}

fn running<'g>(n: &Node<'g>, op: ReduceOp, identity: i32) -> Result<Expr<'g>> {
    let (x, axis) = (n.input(0), axis_of(n.input(1).int()?, n.input(0).rank())?);
    let oriented = |x: Expr<'g>| if n.flag("reverse") { x.reverse(axis) } else { x };
    let shifted =
        oriented(x).pad(axis, i32::from(n.flag("exclusive")), 0, x.like(identity)).slice(axis, 0, x.dim(axis));
    Ok(oriented(shifted.scan(op, axis)))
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
