//! Functions of f64, of which devices have only the arithmetic. None relies on a fused multiply-add.

use std::f64::consts::{FRAC_2_SQRT_PI, LOG2_E};

use crate::kernel::{Ty, Unary, Val};

/// They add up to ln 2, and the first is so short that its product with an exponent is exact.
const LN_2: [f64; 2] = [0.6931471806019545, -4.2009150726810846e-11];

/// By Horner's rule, from the coefficients of 1, `x`, `x²` and so on.
pub(super) fn polynomial(x: Val<'_>, coefficients: impl DoubleEndedIterator<Item = f64>) -> Val<'_> {
    let mut terms = coefficients.rev().map(|coefficient| x.splat(coefficient));
    let highest = terms.next().expect("a polynomial has a term");
    terms.fold(highest, |sum, term| sum.mul_add(x, term))
}

/// Two floats that add up to `x`, each with half its bits, so that products of such halves are exact.
pub(super) fn halves(x: Val<'_>) -> [Val<'_>; 2] {
    let high = match x.ty() {
        Ty::F64 => (x.bits(Ty::U64) + (1 << 26)) >> 27 << 27,
        _ => (x.bits(Ty::U32) + 0x800) & 0xFFFF_F000,
    };
    [high.bits(x.ty()), x - high.bits(x.ty())]
}

/// `a - b × c` without the rounding of the product.
pub(super) fn remainder<'k>(a: Val<'k>, b: Val<'k>, c: Val<'k>) -> Val<'k> {
    halves(b).into_iter().fold(a, |rest, b| halves(c).into_iter().fold(rest, |rest, c| (-b).mul_add(c, rest)))
}

/// The nearest integer, halves to even. Lavapipe's own instruction leaves numbers past 2²⁴ as they are.
pub(super) fn round(x: Val<'_>) -> Val<'_> {
    let whole = x.abs().unary(Unary::Floor);
    let (rest, is_odd) = (x.abs() - whole, (whole * 0.5).unary(Unary::Floor).ne(whole * 0.5));
    let nearest = (rest.gt(0.5) | rest.eq(0.5) & is_odd).select(whole + 1.0, whole);
    (nearest.bits(Ty::U64) | x.bits(Ty::U64) >> 63 << 63).bits(Ty::F64)
}

/// 2 to the power of an i32 from -1022 to 1023.
fn power_of_two(n: Val<'_>) -> Val<'_> {
    Val::join(Ty::U64, n.k.u32(0), (n + 1023).bits(Ty::U32) << 20).bits(Ty::F64)
}

/// An i32 `n` and an `m` such that `exp(x + tail)` is `2ⁿ (1 + m)`. `tail` is small, and `x` within ±800.
fn split_exp<'k>(x: Val<'k>, tail: Val<'k>) -> (Val<'k>, Val<'k>) {
    let n = (x * LOG2_E).unary(Unary::RoundEven);
    let r = n.mul_add(-LN_2[0], x) + n.mul_add(-LN_2[1], tail);
    let series = polynomial(r, (2..14).map(|n| 1.0 / (1..=n).map(f64::from).product::<f64>()));
    (n.convert(Ty::I32), (r * r).mul_add(series, r))
}

fn exp_of_sum<'k>(x: Val<'k>, tail: Val<'k>) -> Val<'k> {
    let (n, m) = split_exp(x.max(-800.0).min(800.0), x.abs().lt(800.0).select(tail, 0.0));
    // Two factors reach both the subnormals and infinity.
    let power = (m + 1.0) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
    x.is_nan().select(x, power)
}

pub(super) fn exp(x: Val<'_>) -> Val<'_> {
    exp_of_sum(x, x.splat(0.0))
}

pub(super) fn tanh(x: Val<'_>) -> Val<'_> {
    let (n, m) = split_exp(x.abs().min(20.0) * 2.0, x.splat(0.0));
    let less_one = power_of_two(n).mul_add(m, power_of_two(n) - 1.0);
    let magnitude = less_one / (less_one + 2.0);
    x.is_nan().select(x, x.has_sign().select(-magnitude, magnitude))
}

/// The logarithm of a positive finite number, and a correction that adds some bits to it.
fn split_log(x: Val<'_>) -> [Val<'_>; 2] {
    /// The high word of the square root of a half.
    const LEAST: u32 = 0x3FE6_A09E;
    let is_subnormal = x.lt(f64::MIN_POSITIVE);
    let [low, high] = is_subnormal.select(x * 2f64.powi(54), x).bits(Ty::U64).words();
    let exponent = (high - LEAST).bits(Ty::I32) >> 20;
    let f = Val::join(Ty::U64, low, high - (exponent.bits(Ty::U32) << 20)).bits(Ty::F64) - 1.0;
    let exponent = is_subnormal.select(exponent - 54, exponent).convert(Ty::F64);

    // log(1 + f) is 2 atanh(s).
    let s = f / (f + 2.0);
    let s_error = remainder(f - s * 2.0, s, f) / (f + 2.0);
    let series = s * s * s * polynomial(s * s, (1..13).map(|i| 2.0 / f64::from(2 * i + 1)));
    let (whole, small) = (exponent * LN_2[0], s_error.mul_add(2.0, exponent.mul_add(LN_2[1], series)));
    let large = whole + s * 2.0;
    let small = (whole - large) + s * 2.0 + small;
    let sum = large + small;
    [sum, (large - sum) + small]
}

pub(super) fn log(x: Val<'_>) -> Val<'_> {
    let edge = x.eq(0.0).select(x.splat(f64::NEG_INFINITY), x.gt(0.0).select(x, f64::NAN));
    (x.gt(0.0) & x.is_finite()).select(split_log(x)[0], edge)
}

/// Of a positive finite base and a finite exponent.
pub(super) fn pow<'k>(base: Val<'k>, exponent: Val<'k>) -> Val<'k> {
    let [log, correction] = split_log(base);
    let product = log * exponent;
    exp_of_sum(product, correction * exponent - remainder(product, log, exponent))
}

/// Correctly rounded, whatever the device's own is.
pub(super) fn sqrt(x: Val<'_>) -> Val<'_> {
    let rough = x.unary(Unary::Sqrt);
    (x.gt(1e-280) & x.lt(1e300)).select(rough + remainder(x, rough, rough) / (rough * 2.0), rough)
}

/// By a series of positive terms up to 2, and by the continued fraction of `erfc` from there on.
pub(super) fn erf(x: Val<'_>) -> Val<'_> {
    const DEPTH: u32 = 48;
    let (k, t) = (x.k, x.abs().min(7.0));
    let (series, fraction) = (k.var(t.splat(1.0)), k.var(t + 2.0));
    k.repeat(DEPTH, |i| {
        let n = (k.u32(DEPTH) - i.val()).convert(Ty::F64);
        series.update(|series| series * t * t / (n + 0.5) + 1.0);
        fraction.update(|fraction| t + n * 0.5 / fraction);
    });
    let gauss = exp_of_sum(-(t * t), remainder(t * t, t, t)) * FRAC_2_SQRT_PI;
    let magnitude = t.lt(2.0).select(gauss * t * series.get(), t.splat(1.0) - gauss * 0.5 / fraction.get());
    x.is_nan().select(x, x.has_sign().select(-magnitude, magnitude))
}
