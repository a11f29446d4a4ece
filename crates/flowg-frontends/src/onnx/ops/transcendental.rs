//! Exponential and trigonometric functions. Those that the IR lacks are composed so that they keep their relative
//! accuracy near zero, where a GPU's own logarithm and sine do not.

use std::f64::consts::{FRAC_PI_2, LN_2};

use flowg_ir::DType;

use super::{Expr, Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Exp", "", |n| Ok(n.input(0).exp())),
    one("Log", "", |n| Ok(n.input(0).log())),
    one("Expm1", "", |n| Ok(expm1(n.input(0)))).wide(),
    one("Log1p", "", |n| Ok(log1p(n.input(0)))).wide(),
    one("Erf", "", |n| Ok(n.input(0).wide().erf().cast(n.input(0).dtype()))),
    one("Sin", "", |n| Ok(n.input(0).sin())),
    one("Cos", "", |n| Ok(n.input(0).cos())),
    one("Tan", "", |n| Ok(n.input(0).sin() / n.input(0).cos())).wide(),
    one("Atan", "", |n| Ok(atan(n.input(0)))).wide(),
    one("Asin", "", |n| Ok(atan(n.input(0) / ((1.0 - n.input(0)) * (1.0 + n.input(0))).sqrt()))).wide(),
    one("Acos", "", |n| Ok(2.0 * atan(((1.0 - n.input(0)) / (1.0 + n.input(0))).sqrt()))).wide(),
    one("Tanh", "", |n| Ok(n.input(0).tanh())),
    one("Sinh", "", |n| Ok(sinh(n.input(0)))).wide(),
    one("Cosh", "", |n| Ok(half_exp(n.input(0)) + half_exp(-n.input(0)))).wide(),
    one("Asinh", "", |n| Ok(asinh(n.input(0)))).wide(),
    one("Acosh", "", |n| Ok(acosh(n.input(0)))).wide(),
    one("Atanh", "", |n| Ok(0.5 * (log1p(n.input(0)) - log1p(-n.input(0))))).wide(),
];

/// From here on, `x² ± 1` rounds to `x²` in any float type.
const LARGE: f64 = 1e9;

/// The power series in `x` with coefficients `coefficient(0)`, `coefficient(1)`, ..., to `terms` for f32 and to twice
/// as many for f64.
fn series(x: Expr<'_>, terms: i32, coefficient: impl Fn(i32) -> f64) -> Expr<'_> {
    let last = if x.dtype() == DType::F64 { 2 * terms } else { terms } - 1;
    (0..last).rev().fold(x.like(coefficient(last)), |sum, k| sum * x + coefficient(k))
}

pub(super) fn expm1(x: Expr<'_>) -> Expr<'_> {
    let near_zero = x * series(x, 7, |k| 1.0 / (1..=k + 1).map(f64::from).product::<f64>());
    x.abs().lt(0.3).select(near_zero, x.exp() - 1)
}

pub(super) fn log1p(x: Expr<'_>) -> Expr<'_> {
    let z = x / (x + 2);
    let near_zero = z * series(z * z, 6, |k| 2.0 / f64::from(2 * k + 1));
    z.abs().lt(0.2).select(near_zero, (x + 1).log())
}

fn atan<'g>(x: Expr<'g>) -> Expr<'g> {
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

fn sinh(x: Expr<'_>) -> Expr<'_> {
    x.abs().lt(1).select(0.5 * (expm1(x) - expm1(-x)), half_exp(x) - half_exp(-x))
}

fn asinh(x: Expr<'_>) -> Expr<'_> {
    let a = x.abs();
    let magnitude = a.gt(LARGE).select(a.log() + LN_2, log1p(a + a * a / ((a * a + 1).sqrt() + 1)));
    x.lt(0).select(-magnitude, magnitude)
}

fn acosh(x: Expr<'_>) -> Expr<'_> {
    x.gt(LARGE).select(x.log() + LN_2, log1p(x - 1 + (x - 1).sqrt() * (x + 1).sqrt()))
}
