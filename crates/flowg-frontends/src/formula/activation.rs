//! Activations and other elementwise functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use flowg_ir::Op;

use super::transcendental::{expm1, log1p};
use flowg_ir::trace::Expr;

/// An activation with its parameters.
pub(crate) type Activation = Box<dyn for<'g> Fn(Expr<'g>) -> Expr<'g>>;

pub(crate) fn sign(x: Expr<'_>) -> Expr<'_> {
    // Rounding ends the derivative, and keeps 0 and NaN.
    let rest = if x.dtype().is_float() { x.floor() } else { x };
    x.gt(0).select(x.like(1), if x.dtype().is_signed() { x.lt(0).select(x.like(-1), rest) } else { x })
}

/// `x`, with `replacement` where it is negative.
pub(crate) fn below_zero<'g>(x: Expr<'g>, replacement: Expr<'g>) -> Expr<'g> {
    x.lt(0).select(replacement, x)
}

pub(crate) fn elu(x: Expr<'_>, alpha: f64) -> Expr<'_> {
    below_zero(x, alpha * expm1(x))
}

pub(crate) fn celu(x: Expr<'_>, alpha: f64) -> Expr<'_> {
    below_zero(x, alpha * expm1(x / alpha))
}

pub(crate) fn hard_sigmoid(x: Expr<'_>, alpha: f64, beta: f64) -> Expr<'_> {
    (alpha * x + beta).clamp(0, 1)
}

pub(crate) fn swish(x: Expr<'_>, alpha: f64) -> Expr<'_> {
    if alpha == 1.0 { x.apply(Op::Silu) } else { x * (alpha * x).sigmoid() }
}

pub(crate) fn softplus(x: Expr<'_>) -> Expr<'_> {
    // With `max` and `abs`, the second derivative at 0 would be lost.
    x.gt(0).select(x, 0) + log1p(x.gt(0).select(-x, x).exp())
}

pub(crate) fn gelu(x: Expr<'_>) -> Expr<'_> {
    0.5 * x * ((x * FRAC_1_SQRT_2).erf() + 1)
}

pub(crate) fn tanh_gelu(x: Expr<'_>) -> Expr<'_> {
    0.5 * x * ((FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh() + 1)
}

/// `x` to a power that is cheaper, and more exact, as products.
pub(crate) fn small_power(x: Expr<'_>, exponent: f64) -> Option<Expr<'_>> {
    match exponent {
        1.0 => Some(x),
        2.0 => Some(x * x),
        3.0 => Some(x * x * x),
        _ => None,
    }
}
