//! The tables of codecs in a kernel. Where a few instructions give the same numbers, they spare a load for each lane.

use flowg_ir::DType;
use half::f16;

use crate::kernel::{Ty, Val};

/// The entries that may differ from a formula, and are then chosen one by one.
const MOST_EXCEPTIONS: usize = 2;

#[derive(Clone, Copy)]
enum Formula {
    /// `index × step + first`.
    Linear { step: f32, first: f32 },
    /// The index as the highest bits below the sign of an f32, times a factor.
    Exponent { factor: f32 },
    /// The index as the exponent and mantissa of a half that has three bits of the latter, times a factor.
    Half { factor: f32 },
}

impl Formula {
    fn at(self, index: u32) -> f32 {
        match self {
            Self::Linear { step, first } => index as f32 * step + first,
            Self::Exponent { factor } => f32::from_bits(index << 23) * factor,
            Self::Half { factor } => f16::from_bits((index << 7) as u16).to_f32() * factor,
        }
    }

    fn write(self, index: Val<'_>) -> Val<'_> {
        match self {
            Self::Linear { step, first } => index.convert(Ty::F32).mul_add(step, first),
            Self::Exponent { factor } => (index << 23).bits(Ty::F32) * factor,
            Self::Half { factor } => (index << 7).decode(DType::F16, index.k.index(0)) * factor,
        }
    }
}

/// `table[index]`.
pub(super) fn look_up<'k>(table: &[f32], index: Val<'k>) -> Val<'k> {
    let middle = table.len() / 2;
    if middle == 128 && (0..middle).all(|at| table[middle + at].to_bits() == (-table[at]).to_bits()) {
        return (look_up(&table[..middle], index & 127).bits(Ty::U32) ^ index >> 7 << 31).bits(Ty::F32);
    }
    let factor = |unscaled: Formula| table[middle] / unscaled.at(middle as u32);
    // Only with integers does it not matter whether a device fuses the product and the sum.
    let is_whole = table.iter().all(|x| x.fract() == 0.0 && x.abs() < 65536.0);
    let formulas = [
        is_whole.then(|| Formula::Linear { step: table[1] - table[0], first: table[0] }),
        (table.len() == 256).then(|| Formula::Exponent { factor: factor(Formula::Exponent { factor: 1.0 }) }),
        (table.len() == 128).then(|| Formula::Half { factor: factor(Formula::Half { factor: 1.0 }) }),
    ];
    for formula in formulas.into_iter().flatten() {
        let exceptions: Vec<_> =
            table.iter().zip(0u32..).filter(|&(&x, at)| x.to_bits() != formula.at(at).to_bits()).collect();
        if exceptions.len() <= MOST_EXCEPTIONS {
            let choose = |value, (&x, at): (&f32, u32)| index.eq(at).select(index.k.f32(x), value);
            return exceptions.into_iter().fold(formula.write(index), choose);
        }
    }
    index.k.look_up(table, index)
}

/// The E4M3 float in one byte of a word, divided by [`E4M3_FACTOR`]. Alternate bytes share their instructions.
pub(super) fn e4m3(word: Val<'_>, byte: u32) -> Val<'_> {
    // A carry out of the largest magnitude completes the exponent of a NaN.
    let magnitudes = word & 0x7F7F_7F7F;
    let magnitudes = magnitudes | (magnitudes + 0x0101_0101) & 0x8080_8080;
    let halves = match byte % 2 {
        0 => magnitudes << 7 & 0x7F80_7F80 | word << 8 & 0x8000_8000,
        _ => magnitudes >> 1 & 0x7F80_7F80 | word & 0x8000_8000,
    };
    halves.decode(DType::F16, word.k.index(byte / 2 * 16))
}

pub(super) const E4M3_FACTOR: f32 = 256.0;
