//! Functions of one f32 without branches or calls, so that a loop over one becomes vector code.

use std::f32::consts::LOG2_E;

use crate::simd::Simd;

/// Adding this rounds a number below 2^22 to an integer, which then fills the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// The nearest integer to a number below 2^22.
#[inline(always)]
pub(crate) fn nearest(x: f32) -> i32 {
    ((x + ROUNDER).to_bits() as i32).wrapping_sub(ROUNDER.to_bits() as i32)
}

/// The coefficients start with that of the highest power.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, coefficients: [f32; N], x: f32) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = s.mul_add(sum, x, coefficient);
    }
    sum
}

/// Gives zero in place of a subnormal result, on which many processors stall.
#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: f32) -> f32 {
    /// The logarithm of two, as a short part whose multiples are exact and the rest.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let vanishes = x < -87.33;
    let x = if vanishes { 0.0 } else { x };
    let x = if x > 89.0 { 89.0 } else { x };
    let shifted = s.mul_add(x, LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let near_one = polynomial(s, TAYLOR, s.mul_add(n, -LN_2[1], s.mul_add(n, -LN_2[0], x)));
    // 2^128 is no f32, so the last doubling of a positive power is done apart.
    let power = shifted.to_bits().wrapping_add(if x > 0.0 { 126 } else { 127 }) << 23;
    let result = if x > 0.0 { near_one + near_one } else { near_one } * f32::from_bits(power);
    if vanishes { 0.0 } else { result }
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(s: S, x: f32) -> f32 {
    1.0 / (1.0 + exp(s, -x))
}

#[inline(always)]
pub(crate) fn tanh<S: Simd>(s: S, x: f32) -> f32 {
    const TAYLOR: [f32; 6] = [-1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    let far = (1.0 - 2.0 / (exp(s, 2.0 * x.abs()) + 1.0)).copysign(x);
    if x.abs() < 0.4 { x * polynomial(s, TAYLOR, x * x) } else { far }
}

/// A rational function, fitted for the least relative error up to where the result rounds to one.
#[inline(always)]
pub(crate) fn erf<S: Simd>(s: S, x: f32) -> f32 {
    const ABOVE: [f32; 6] =
        [2.050_079_5e-6, 2.848_842_7e-4, 3.765_676e-3, 5.274_890_4e-2, 0.190_407_81, FRAC_2_SQRT_PI];
    const BELOW: [f32; 6] = [3.809_171_5e-5, 1.162_550_3e-3, 1.496_933_4e-2, 0.114_109_67, 0.502_077_3, 1.0];
    use std::f32::consts::FRAC_2_SQRT_PI;
    let near = (x * polynomial(s, ABOVE, x * x) / polynomial(s, BELOW, x * x)).clamp(-1.0, 1.0);
    if x.abs() >= 3.92 { 1f32.copysign(x) } else { near }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{Level, vectorized};

    #[test]
    fn each_function_is_within_a_few_roundings_of_the_exact_one() {
        let exact: [fn(f64) -> f64; 4] = [f64::exp, |x| 1.0 / (1.0 + (-x).exp()), f64::tanh, libm::erf];
        let special = [0.0, 88.7, 88.73, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
        for level in Level::available() {
            for x in (0..=u32::MAX).step_by(9973).map(f32::from_bits).chain(special) {
                let all = vectorized!(level, |s| [exp(s, x), sigmoid(s, x), tanh(s, x), erf(s, x)]);
                for (got, wanted) in all.into_iter().zip(exact.map(|exact| exact(x.into()) as f32)) {
                    let close = (got - wanted).abs() <= 5e-7 * wanted.abs() + 2.0 * f32::MIN_POSITIVE;
                    let same = got == wanted || got.is_nan() && wanted.is_nan();
                    assert!(same || close && wanted.is_finite(), "{level:?} at {x}: {got}, not {wanted}");
                }
            }
        }
    }
}
