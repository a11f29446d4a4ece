//! The sine and the cosine of any finite f32 or f64. Devices promise only 11 bits of them, and only within ±π.
//!
//! The argument loses its multiples of π/2, by Cody and Waite's method if it is small and by Payne and Hanek's if not.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use super::double::polynomial;
use crate::kernel::{Ty, Unary, Val};

/// The bits of 2/π after the point, behind 64 zeros.
const TWO_OVER_PI: [u32; 40] = [
    0x0000_0000,
    0x0000_0000,
    0xA2F9_836E,
    0x4E44_1529,
    0xFC27_57D1,
    0xF534_DDC0,
    0xDB62_9599,
    0x3C43_9041,
    0xFE51_63AB,
    0xDEBB_C561,
    0xB724_6E3A,
    0x424D_D2E0,
    0x0649_2EEA,
    0x09D1_921C,
    0xFE1D_EB1C,
    0xB129_A73E,
    0xE882_35F5,
    0x2EBB_4484,
    0xE99C_7026,
    0xB45F_7E41,
    0x3991_D639,
    0x8353_39F4,
    0x9C84_5F8B,
    0xBDF9_283B,
    0x1FF8_97FF,
    0xDE05_980F,
    0xEF2F_118B,
    0x5A0A_6D1F,
    0x6D36_7ECF,
    0x27CB_09B7,
    0x4F46_3F66,
    0x9E5F_EA2D,
    0x7527_BAC7,
    0xEBE5_F17B,
    0x3D07_39F7,
    0x8A52_92EA,
    0x6BFB_5FB1,
    0x1F8D_5D08,
    0x5603_3046,
    0xFC7B_6BAB,
];

struct Format {
    /// Below this, products of the number of quarter turns with all but the last of `parts` are exact.
    small: f64,
    /// They add up to π/2.
    parts: [f64; 4],
    /// The bits of a mantissa that are stored, and what the exponent field is more than that of its last bit.
    stored: u32,
    bias: u32,
    /// The words of 2/π that give the rest of a large argument, however near it lies to a multiple of π/2.
    window: usize,
    /// The terms of each series, after the first.
    terms: u32,
}

const SINGLE: Format = Format {
    small: 6400.0,
    parts: [1.57080078125, -4.453584551811218e-06, -8.706138032721356e-10, 6.223371969669989e-14],
    stored: 23,
    bias: 150,
    window: 3,
    terms: 5,
};
const DOUBLE: Format = Format {
    small: 1.6e6,
    parts: [1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32],
    stored: 52,
    bias: 1075,
    window: 6,
    terms: 8,
};

pub(super) fn sin(x: Val<'_>) -> Val<'_> {
    let magnitude = shifted_sine(x.abs(), 0);
    x.has_sign().select(-magnitude, magnitude)
}

pub(super) fn cos(x: Val<'_>) -> Val<'_> {
    shifted_sine(x.abs(), 1)
}

/// The sine of `x` plus so many quarter turns. `x` is not negative.
fn shifted_sine(x: Val<'_>, quarters: u32) -> Val<'_> {
    let (k, format) = (x.k, if x.ty() == Ty::F64 { &DOUBLE } else { &SINGLE });
    let count = (x.min(format.small) * FRAC_2_PI).unary(Unary::RoundEven);
    let rest = format.parts.iter().fold(x, |rest, part| count.mul_add(-part, rest));
    let (quadrant, rest) = (k.var(count.convert(Ty::U32)), k.var(rest));
    k.when(x.gt(format.small), || {
        let (exact_quadrant, exact_rest) = reduce_large(x, format);
        quadrant.set(exact_quadrant);
        rest.set(exact_rest);
    });
    let (quadrant, r) = (quadrant.get() + quarters, rest.get());
    let sine = (r * r * r).mul_add(series(r * r, 3, format.terms), r);
    let cosine = (r * r).mul_add(series(r * r, 2, format.terms), 1.0);
    let magnitude = (quadrant & 1).eq(0).select(sine, cosine);
    x.is_finite().select((quadrant & 2).eq(0).select(magnitude, -magnitude), f64::NAN)
}

/// `-1 / first! + square / (first + 2)! - ...`
fn series(square: Val<'_>, first: u32, terms: u32) -> Val<'_> {
    let factorial = |n: u32| (1..=n).map(f64::from).product::<f64>();
    let term = |i: u32| if i.is_multiple_of(2) { -1.0 } else { 1.0 } / factorial(first + 2 * i);
    polynomial(square, (0..terms).map(term))
}

/// The nearest number of quarter turns in `x`, modulo four, and what is left, from integer arithmetic on its mantissa.
fn reduce_large<'k>(x: Val<'k>, format: &Format) -> (Val<'k>, Val<'k>) {
    let mut mantissa: Vec<_> = if x.ty() == Ty::F64 { x.bits(Ty::U64).words().into() } else { vec![x.bits(Ty::U32)] };
    let (top, shift) = (mantissa.pop().expect("a float has a word"), format.stored % 32);
    mantissa.push(top & ((1 << shift) - 1) | 1 << shift);
    // Earlier bits of 2/π only add whole turns.
    let first_bit = (top >> shift) + 62 - format.bias;
    let last_start = (format.bias - format.stored + 63 - format.stored) as usize / 32;
    let product = low_product(&mantissa, &window(first_bit, last_start, format.window));

    let (&highest, lower) = product.split_last().expect("the window has words");
    let is_negative = (highest & 1 << 29).ne(0);
    let size = |word: Val<'k>| is_negative.select(!word, word);
    let words = lower.iter().map(|&word| size(word)).chain([size(highest) & ((1 << 29) - 1)]);
    let fraction = words.map(|word| word.convert(x.ty())).reduce(|sum, word| sum.mul_add(0.5f64.powi(32), word));
    let rest = fraction.expect("the window has words") * (FRAC_PI_2 * 0.5f64.powi(30));
    ((highest + (1 << 29)) >> 30, is_negative.select(-rest, rest))
}

/// `len` words of [`TWO_OVER_PI`] from a bit on, which lies no later than in word `last_start`. The lowest comes first.
fn window(first_bit: Val<'_>, last_start: usize, len: usize) -> Vec<Val<'_>> {
    let (k, start, shift) = (first_bit.k, (first_bit >> 5).index(), first_bit & 31);
    let word = |i: usize| {
        let choices: Vec<_> = TWO_OVER_PI[i..=i + last_start].iter().map(|&word| k.u32(word)).collect();
        Val::pick(&choices, start)
    };
    (0..len).rev().map(|i| word(i) << shift | word(i + 1) >> 1 >> (k.u32(31) - shift)).collect()
}

/// As many words of a product as its second factor has. In all three the lowest comes first.
fn low_product<'k>(a: &[Val<'k>], b: &[Val<'k>]) -> Vec<Val<'k>> {
    let zero = a[0].k.u32(0);
    let (mut product, wide) = (vec![zero; b.len()], |word| Val::join(Ty::U64, word, zero));
    for (i, &a) in a.iter().enumerate() {
        let mut carry = zero;
        for (word, &b) in product[i..].iter_mut().zip(b) {
            [*word, carry] = (wide(a) * wide(b) + wide(*word) + wide(carry)).words();
        }
    }
    product
}
