//! Functions of vectors of f32.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E};

use crate::simd::Simd;

/// Adding this rounds a number below 2^22 to an integer, which then fills the low bits.
const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
pub(crate) fn abs<S: Simd>(s: S, x: S::V) -> S::V {
    s.and(x, s.splat(u32::MAX >> 1))
}

/// NaN if either is.
#[inline(always)]
pub(crate) fn min<S: Simd>(s: S, a: S::V, b: S::V) -> S::V {
    s.if_nan(a, a, s.smaller_or_second(a, b))
}

/// NaN if either is.
#[inline(always)]
pub(crate) fn max<S: Simd>(s: S, a: S::V, b: S::V) -> S::V {
    s.if_nan(a, a, s.larger_or_second(a, b))
}

/// Keeps a NaN.
#[inline(always)]
pub(crate) fn clamp<S: Simd>(s: S, x: S::V, low: f32, high: f32) -> S::V {
    s.smaller_or_second(s.float(high), s.larger_or_second(s.float(low), x))
}

/// The coefficients start with that of the highest power.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, coefficients: [f32; N], x: S::V) -> S::V {
    let mut sum = s.float(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = s.fma(sum, x, s.float(coefficient));
    }
    sum
}

/// The exponential of anything less is all but subnormal.
const LEAST_NORMAL: f32 = -86.9;

/// `e^x`, doubled for each 1 by which `bias` exceeds `ROUNDER + 126`, for an `x` at which that is a normal number or overflows.
#[inline(always)]
fn scaled_exp<S: Simd>(s: S, x: S::V, bias: S::V) -> S::V {
    /// The logarithm of two, as a short part whose multiples are exact and the rest.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    /// Twice the series, for half the power of two: 2^128 is no f32.
    const TAYLOR: [f32; 8] = [2.0 / 5040.0, 2.0 / 720.0, 2.0 / 120.0, 2.0 / 24.0, 2.0 / 6.0, 1.0, 2.0, 2.0];
    let shifted = s.fma(x, s.float(LOG2_E), bias);
    let n = s.sub(shifted, bias);
    let rest = s.fma(n, s.float(-LN_2[1]), s.fma(n, s.float(-LN_2[0]), x));
    s.mul(polynomial(s, TAYLOR, rest), s.shift(shifted, 23))
}

/// For a term of a sum that is at least 1. It gives zero in place of a result that is all but subnormal, on which many
/// processors would stall.
#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: S::V) -> S::V {
    let result = scaled_exp(s, clamp(s, x, LEAST_NORMAL, 89.0), s.float(ROUNDER + 126.0));
    s.if_less(x, s.float(LEAST_NORMAL), s.zero(), result)
}

/// With subnormal results too. Only those stall: a result of zero, as for a masked score, does not.
#[inline(always)]
pub(crate) fn gradual_exp<S: Simd>(s: S, x: S::V) -> S::V {
    const LEAST: f32 = -104.0;
    let if_small = |small: f32, usual: f32| s.if_less(x, s.float(LEAST_NORMAL), s.float(small), s.float(usual));
    let raised = scaled_exp(s, clamp(s, x, LEAST, 89.0), if_small(ROUNDER + 126.0 + 32.0, ROUNDER + 126.0));
    s.mul(raised, s.if_less(x, s.float(LEAST), s.zero(), if_small(1.0 / 4_294_967_296.0, 1.0)))
}

/// `x` times the sigmoid of `gate`.
#[inline(always)]
pub(crate) fn gated<S: Simd>(s: S, x: S::V, gate: S::V) -> S::V {
    s.div(x, s.add(s.float(1.0), exp(s, s.xor(gate, s.float(-0.0)))))
}

#[inline(always)]
pub(crate) fn tanh<S: Simd>(s: S, x: S::V) -> S::V {
    const TAYLOR: [f32; 6] = [-1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    let (size, one) = (abs(s, x), s.float(1.0));
    let far = s.sub(one, s.div(s.float(2.0), s.add(exp(s, s.add(size, size)), one)));
    let near = s.mul(x, polynomial(s, TAYLOR, s.mul(x, x)));
    s.if_less(size, s.float(0.4), near, s.or(far, s.xor(x, size)))
}

/// A rational function, fitted for the least relative error up to where the result rounds to one.
#[inline(always)]
pub(crate) fn erf<S: Simd>(s: S, x: S::V) -> S::V {
    const ABOVE: [f32; 6] =
        [2.050_079_5e-6, 2.848_842_7e-4, 3.765_676e-3, 5.274_890_4e-2, 0.190_407_81, FRAC_2_SQRT_PI];
    const BELOW: [f32; 6] = [3.809_171_5e-5, 1.162_550_3e-3, 1.496_933_4e-2, 0.114_109_67, 0.502_077_3, 1.0];
    let (size, square, one) = (abs(s, x), s.mul(x, x), s.float(1.0));
    let near = s.div(s.mul(size, polynomial(s, ABOVE, square)), polynomial(s, BELOW, square));
    s.or(s.if_less(s.float(3.92), size, one, s.smaller_or_second(one, near)), s.xor(x, size))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{LANES, Level, vectorized};

    #[test]
    fn each_function_is_within_a_few_roundings_of_the_exact_one() {
        let exact: [fn(f64) -> f64; 4] = [f64::exp, |x| 1.0 / (1.0 + (-x).exp()), f64::tanh, libm::erf];
        let special = [0.0, 88.7, 88.73, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
        for level in Level::available() {
            for x in (0..=u32::MAX).step_by(9973).map(f32::from_bits).chain(special) {
                let all = vectorized!(level, |s| {
                    let x = s.float(x);
                    let all: [[f32; LANES]; 4] =
                        bytemuck::cast([exp(s, x), gated(s, s.float(1.0), x), tanh(s, x), erf(s, x)]);
                    all.map(|lanes| lanes[0])
                });
                for (got, wanted) in all.into_iter().zip(exact.map(|exact| exact(x.into()) as f32)) {
                    let close = (got - wanted).abs() <= 5e-7 * wanted.abs() + 2.0 * f32::MIN_POSITIVE;
                    let same = got == wanted || got.is_nan() && wanted.is_nan();
                    assert!(same || close && wanted.is_finite(), "{level:?} at {x}: {got}, not {wanted}");
                }
            }
        }
    }

    #[test]
    fn the_exponential_underflows_gradually() {
        let special = [f32::NEG_INFINITY, -1e9, 88.7, 88.73, f32::INFINITY, f32::NAN];
        for level in Level::available() {
            for x in (-11_000..9000).map(|step| step as f32 / 100.0).chain(special) {
                let [got, ..]: [f32; LANES] = vectorized!(level, |s| bytemuck::cast(gradual_exp(s, s.float(x))));
                let wanted = f64::from(x).exp() as f32;
                let is_near = got.to_bits().abs_diff(wanted.to_bits()) <= 4;
                assert!(is_near || got.is_nan() && wanted.is_nan(), "{level:?} at {x}: {got}, not {wanted}");
            }
        }
    }
}
