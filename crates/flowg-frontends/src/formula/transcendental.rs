//! The exponential and trigonometric functions that the IR lacks, composed so that they keep their relative accuracy
//! near zero, where a GPU's own logarithm and sine do not.

use std::f64::consts::{FRAC_PI_2, LN_2};

use flowg_ir::DType;

use flowg_ir::trace::Expr;

/// From here on, `x² ± 1` rounds to `x²` in any float type.
const LARGE: f64 = 1e9;

/// The power series in `x` with coefficients `coefficient(0)`, `coefficient(1)`, ..., to `terms` for f32 and to twice
/// as many for f64.
fn series(x: Expr<'_>, terms: i32, coefficient: impl Fn(i32) -> f64) -> Expr<'_> {
    let last = if x.dtype() == DType::F64 { 2 * terms } else { terms } - 1;
    (0..last).rev().fold(x.like(coefficient(last)), |sum, k| sum * x + coefficient(k))
}

pub(crate) fn expm1(x: Expr<'_>) -> Expr<'_> {
    let near_zero = x * series(x, 7, |k| 1.0 / (1..=k + 1).map(f64::from).product::<f64>());
    x.abs().lt(0.3).select(near_zero, x.exp() - 1)
}

pub(crate) fn log1p(x: Expr<'_>) -> Expr<'_> {
    let z = x / (x + 2);
    let near_zero = z * series(z * z, 6, |k| 2.0 / f64::from(2 * k + 1));
    z.abs().lt(0.2).select(near_zero, (x + 1).log())
}

pub(crate) fn atan<'g>(x: Expr<'g>) -> Expr<'g> {
    let steep = x.abs().gt(1);
    let halve = |t: Expr<'g>| t / ((t * t + 1).sqrt() + 1);
    let t = halve(halve(steep.select(1.0 / x, x)));
    let angle = t * series(t * t, 6, |k| 4.0 * (-1f64).powi(k) / f64::from(2 * k + 1));
    steep.select(x.lt(0).select(x.like(-FRAC_PI_2), FRAC_PI_2) - angle, angle)
}

/// `e^x / 2`, which is finite for a little longer than `e^x`.
fn half_exp(x: Expr<'_>) -> Expr<'_> {
    let root = (0.5 * x).exp();
    0.5 * root * root
}

pub(crate) fn sinh(x: Expr<'_>) -> Expr<'_> {
    x.abs().lt(1).select(0.5 * (expm1(x) - expm1(-x)), half_exp(x) - half_exp(-x))
}

pub(crate) fn asinh(x: Expr<'_>) -> Expr<'_> {
    // Unlike `abs`, it has a slope at 0.
    let a = x.lt(0).select(-x, x);
    let magnitude = a.gt(LARGE).select(a.log() + LN_2, log1p(a + a * a / ((a * a + 1).sqrt() + 1)));
    x.lt(0).select(-magnitude, magnitude)
}

pub(crate) fn acosh(x: Expr<'_>) -> Expr<'_> {
    x.gt(LARGE).select(x.log() + LN_2, log1p(x - 1 + (x - 1).sqrt() * (x + 1).sqrt()))
}

pub(crate) fn asin(x: Expr<'_>) -> Expr<'_> {
    atan(x / ((1.0 - x) * (1.0 + x)).sqrt())
}

pub(crate) fn acos(x: Expr<'_>) -> Expr<'_> {
    2.0 * atan(((1.0 - x) / (1.0 + x)).sqrt())
}

pub(crate) fn cosh(x: Expr<'_>) -> Expr<'_> {
    half_exp(x) + half_exp(-x)
}

pub(crate) fn atanh(x: Expr<'_>) -> Expr<'_> {
    0.5 * (log1p(x) - log1p(-x))
}
