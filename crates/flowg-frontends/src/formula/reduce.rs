//! Reductions.

use flowg_ir::ReduceOp::{self, Max, Sum};
use flowg_ir::{Dim, Op};

use flowg_ir::trace::Expr;

/// The axes that a reduction folds, each to length 1.
pub(crate) trait Axes<'g> {
    fn fold(&self, x: Expr<'g>, op: ReduceOp) -> Expr<'g>;

    /// What a fold gave, ready to broadcast against `x`.
    fn spread(&self, folded: Expr<'g>, x: Expr<'g>) -> Expr<'g>;

    /// How many elements of `x` are folded into each result, in the type of `x`.
    fn count(&self, x: Expr<'g>) -> Expr<'g>;
}

/// They ascend.
impl<'g> Axes<'g> for Vec<usize> {
    fn fold(&self, x: Expr<'g>, op: ReduceOp) -> Expr<'g> {
        x.fold(op, self)
    }

    fn spread(&self, folded: Expr<'g>, _: Expr<'g>) -> Expr<'g> {
        folded
    }

    fn count(&self, x: Expr<'g>) -> Expr<'g> {
        x.like(self.iter().map(|&axis| x.dim(axis)).product::<Dim>())
    }
}

pub(crate) fn log_sum_exp<'g>(x: Expr<'g>, axes: &dyn Axes<'g>) -> Expr<'g> {
    let peak = axes.fold(x, Max);
    let shift = peak.abs().lt(f64::INFINITY).select(peak, 0);
    axes.fold((x - axes.spread(shift, x)).exp(), Sum).log() + shift
}

pub(crate) fn log_softmax(x: Expr<'_>, axis: usize) -> Expr<'_> {
    let shifted = x - x.fold(Max, &[axis]);
    shifted - shifted.exp().fold(Sum, &[axis]).log()
}

/// Values whose order is the opposite, without the overflow of negating the least integer.
pub(crate) fn reversed_order(x: Expr<'_>) -> Expr<'_> {
    if x.dtype().is_float() { -x } else { !x }
}

/// The i32 index of the first maximum along an axis, which is removed.
pub(crate) fn argmax(x: Expr<'_>, axis: usize) -> Expr<'_> {
    x.move_axis(axis, x.last()).apply(Op::ArgMax)
}

/// Where `bias` hides every key from a query, whose result is then zero.
pub(crate) fn blind(bias: Expr<'_>) -> Expr<'_> {
    bias.fold(Max, &[bias.last()]).eq(bias.lowest())
}
