//! Blocks of floats in fewer bits, with a scale that they share.

use crate::kernel::{Binary, Ty, Val};
use crate::weights::QUAD_ORDER;

/// Elements that share a scale as bytes.
pub(super) const BLOCK: u32 = 16;

/// The bits of the largest magnitude. As integers, those of infinity and NaN are the largest, so they reach a scale.
fn peak<'k>(x: &[Val<'k>]) -> Val<'k> {
    Val::tree(&x.iter().map(|x| x.bits(Ty::U32) & 0x7FFF_FFFF).collect::<Vec<_>>(), Val::max)
}

/// A [`BLOCK`] as four quads of signed bytes, and its scale with the sum of its elements.
pub(super) fn bytes<'k>(x: &[Val<'k>]) -> [Val<'k>; 2] {
    let k = x[0].k;
    let scale = peak(x).max(0x0800_0000).bits(Ty::F32) * (1.0 / 127.0);
    let inverse = k.f32(1.0) / scale;
    // Adding 1.5 × 2²³ rounds to an integer and leaves it in the low bits.
    let byte = |x: Val<'k>| x.mul_add(inverse, 12_582_912.0).bits(Ty::U32) & 0xFF;
    let word =
        |x: &[Val<'k>]| (0..4).fold(k.u32(0), |word, i| word | byte(x[QUAD_ORDER[i as usize] as usize]) << (8 * i));
    let words: Vec<_> = x.chunks(4).map(word).collect();
    let sum = Val::sum(words.iter().map(|word| word.binary(Binary::DotBytes, 0x0101_0101)));
    [k.vector(&words), k.vector(&[scale, scale * sum.convert(Ty::F32)])]
}

/// The dot product of two blocks of bytes.
pub(super) fn dot<'k>(a: impl IntoIterator<Item = Val<'k>>, b: Val<'k>) -> Val<'k> {
    let dots = a.into_iter().zip(b.lanes()).map(|(a, b)| a.binary(Binary::DotBytes, b));
    dots.reduce(|a, b| a + b).expect("a block has four quads").convert(Ty::F32)
}

/// Floats as words of two halves, and their scale. The largest half lies from 16 to 32, so a sum of 32 products of
/// such blocks cannot overflow, and only what is 2¹⁸ times smaller is subnormal.
pub(super) fn halves<'k>(x: &[Val<'k>]) -> (Vec<Val<'k>>, Val<'k>) {
    let (k, peak) = (x[0].k, peak(x));
    let exponent = (peak >> 23).max(5);
    let inverse = ((k.u32(258) - exponent) << 23).bits(Ty::F32);
    // Rounded here, so that it does not matter which way the device converts.
    let rounded = |x: Val<'k>| (((x * inverse).bits(Ty::U32) + 0x1000) & 0xFFFF_E000).bits(Ty::F32);
    let word = |pair: &[Val<'k>]| k.vector(&[rounded(pair[0]), rounded(pair[1])]).convert(Ty::F16X2).bits(Ty::U32);
    (x.chunks(2).map(word).collect(), exponent.eq(255).select(peak, (exponent - 4) << 23).bits(Ty::F32))
}
