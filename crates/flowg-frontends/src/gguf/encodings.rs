//! GGUF's tensor types. A block encoding is one row of [`BLOCKS`].

use std::sync::{Arc, LazyLock};

use flowg_ir::FieldKind::{self, F16, Signed, Table, Unsigned};
use flowg_ir::{Codebook, Codec, DType, Field, Piece, Result};

use super::grids;
use crate::error::{Fault, refuse};

pub(super) enum Encoding {
    Dense(DType),
    Blocks(Arc<Codec>),
}

const DENSE: &[(u32, DType)] = &[
    (0, DType::F32),
    (1, DType::F16),
    (24, DType::I8),
    (25, DType::I16),
    (26, DType::I32),
    (27, DType::I64),
    (28, DType::F64),
    (30, DType::BF16),
];

type Layout = fn() -> Result<Codec>;

const BLOCKS: &[(u32, Layout)] = &[
    (2, || Codec::new("Q4_0", 18, biased(8, [planes(32, 4, 2, 16)])?, [half(0)?])),
    (3, || Codec::new("Q4_1", 20, biased(0, [planes(32, 4, 4, 16)])?, [half(0)?])?.with_offset(1.0, [half(2)?])),
    (6, || Codec::new("Q5_0", 22, biased(16, [planes(32, 4, 6, 16), packed(32, 1, 2)])?, [half(0)?])),
    (7, || {
        let code = biased(0, [planes(32, 4, 8, 16), packed(32, 1, 4)])?;
        Codec::new("Q5_1", 24, code, [half(0)?])?.with_offset(1.0, [half(2)?])
    }),
    (8, || Codec::new("Q8_0", 34, Field::new(Signed, [packed(32, 8, 2)])?, [half(0)?])),
    (10, || {
        let nibbles = |shift: u32| biased(0, [Piece::new(4, (0..16).map(|byte| 8 * byte + shift))]);
        Codec::new("Q2_K", 84, biased(0, [planes(256, 2, 16, 32)])?, [half(80)?, nibbles(0)?])?
            .with_offset(-1.0, [half(82)?, nibbles(4)?])
    }),
    (11, || {
        let code = biased(4, [planes(256, 2, 32, 32), planes(256, 1, 0, 32)])?;
        Codec::new("Q3_K", 110, code, [half(108)?, biased(32, [planes(16, 4, 96, 8), planes(16, 2, 104, 4)])?])
    }),
    (12, || with_six_bit_scales("Q4_K", 144, biased(0, [planes(256, 4, 16, 32)])?)),
    (13, || with_six_bit_scales("Q5_K", 176, biased(0, [planes(256, 4, 48, 32), planes(256, 1, 16, 32)])?)),
    (14, || {
        let code = biased(32, [planes(256, 4, 0, 64), planes(256, 2, 128, 32)])?;
        Codec::new("Q6_K", 210, code, [half(208)?, Field::new(Signed, [packed(16, 8, 192)])?])
    }),
    (16, || {
        let code = Field::new(grids::IQ2_XXS.times(0.125), [runs(32, 8, 16, 4, 64)])?;
        Codec::new("IQ2_XXS", 66, code, [half(0)?, odd(runs(8, 4, 76, 1, 64))?, signs(runs(32, 7, 48, 4, 64))?])
    }),
    (17, || {
        let code = Field::new(grids::IQ2_XS.times(0.125), [runs(32, 9, 16, 1, 16)])?;
        Codec::new("IQ2_XS", 74, code, [half(0)?, odd(packed(16, 4, 66))?, signs(runs(32, 7, 25, 1, 16))?])
    }),
    (18, || {
        let code = Field::new(grids::IQ3_XXS.times(0.25), [packed(64, 8, 2)])?;
        Codec::new("IQ3_XXS", 98, code, [half(0)?, odd(runs(8, 4, 556, 1, 32))?, signs(runs(32, 7, 528, 4, 32))?])
    }),
    (19, || {
        // One bit shifts the four vectors of 32 elements.
        let shift = Piece::new(1, (0..32).map(|i| 287 + i / 4 * 16));
        let code = Field::new(grids::IQ1.shifted(0.125), [packed(32, 8, 2), runs(32, 3, 272, 4, 16), shift])?;
        Codec::new("IQ1_S", 50, code, [half(0)?, odd(runs(8, 3, 284, 1, 16))?])
    }),
    (20, || Codec::new("IQ4_NL", 18, Field::new(table(IQ4_LEVELS), [planes(32, 4, 2, 16)])?, [half(0)?])),
    (21, || {
        let code = Field::new(grids::IQ3_S.times(1.0), [packed(64, 8, 2), packed(64, 1, 66)])?;
        Codec::new("IQ3_S", 110, code, [half(0)?, odd(packed(8, 4, 106))?, signs(packed(32, 8, 74))?])
    }),
    (22, || {
        let code = Field::new(grids::IQ2_S.times(0.125), [packed(32, 8, 2), packed(32, 2, 66)])?;
        Codec::new("IQ2_S", 82, code, [half(0)?, odd(packed(16, 4, 74))?, signs(packed(32, 8, 34))?])
    }),
    (23, || {
        let code = Field::new(table(IQ4_LEVELS), [planes(256, 4, 8, 16)])?;
        Codec::new("IQ4_XS", 136, code, [half(0)?, biased(32, [packed(8, 4, 4), packed(8, 2, 2)])?])
    }),
    (29, || {
        // The block's scale fills the top nibbles of the four words that hold the finer ones.
        let scale = Field::new(F16, [0, 1, 2, 3].map(|word| Piece::new(4, [396 + 16 * word])))?;
        let code = Field::new(grids::IQ1.shifted(0.125), [packed(32, 8, 0), packed(32, 4, 32)])?;
        Codec::new("IQ1_M", 56, code, [scale, odd(runs(16, 3, 384, 4, 16))?])
    }),
    (34, || Codec::new("TQ1_0", 54, Field::new(trits(), [packed(52, 8, 0)])?, [half(52)?])),
    (35, || Codec::new("TQ2_0", 66, biased(1, [planes(256, 2, 0, 32)])?, [half(64)?])),
    (39, || {
        // The levels are twice the FP4 values, so that they are integers; the scale is halved to match.
        let powers = Table((0..256).map(|exponent| 2f64.powi(exponent - 128) as f32).collect());
        let code = Field::new(table(FP4_LEVELS), [planes(32, 4, 1, 16)])?;
        Codec::new("MXFP4", 17, code, [Field::new(powers, [packed(1, 8, 0)])?])
    }),
    (40, || {
        // Halved likewise. The scales are E4M3 without a sign, and with 0 for NaN.
        let scale = |bits: u16| if bits == 127 { 0.0 } else { 128.0 * half::f16::from_bits(bits << 7).to_f32() };
        let scales = Field::new(Table((0..128).map(scale).collect()), [runs(4, 7, 0, 1, 8)])?;
        Codec::new("NVFP4", 36, Field::new(table(FP4_LEVELS), [planes(64, 4, 4, 8)])?, [scales])
    }),
    (41, || Codec::new("Q1_0", 18, Field::new(table([-1, 1]), [packed(128, 1, 2)])?, [half(0)?])),
    (42, || Codec::new("Q2_0", 18, biased(1, [packed(64, 2, 2)])?, [half(0)?])),
    (43, || Codec::new("F8_E4M3", 32, Field::new(FieldKind::e4m3(), [packed(32, 8, 0)])?, [])),
];

/// Types that llama.cpp has for activations and never for weights, so that a refusal can name them.
const OTHERS: &[(u32, &str)] = &[(9, "Q8_1"), (15, "Q8_K")];

const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
pub(crate) const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// `count` values of `width` bits from `byte` on. Each group of `run` bytes holds `run` consecutive
/// values in its lowest bits, the next `run` in the bits above, and so on.
fn planes(count: u32, width: u32, byte: u32, run: u32) -> Piece {
    let group = run * 8 / width;
    Piece::new(width, (0..count).map(|i| 8 * (byte + i / group * run + i % run) + i % group / run * width))
}

/// `count` values of `width` bits, one after another from `byte` on.
fn packed(count: u32, width: u32, byte: u32) -> Piece {
    Piece::new(width, (0..count).map(|i| 8 * byte + i * width))
}

/// `count` values of `width` bits from `bit` on, in runs of `run` that start `step` bits apart.
fn runs(count: u32, width: u32, bit: u32, run: u32, step: u32) -> Piece {
    Piece::new(width, (0..count).map(|i| bit + i / run * step + i % run * width))
}

fn half(byte: u32) -> Result<Field> {
    Field::new(F16, [packed(1, 16, byte)])
}

fn biased<const N: usize>(zero: i32, pieces: [Piece; N]) -> Result<Field> {
    Field::new(Unsigned { zero }, pieces)
}

fn table<const N: usize>(levels: [i8; N]) -> FieldKind {
    Table(levels.map(f32::from).into())
}

/// The numbers 1, 3, 5 and so on.
fn odd(piece: Piece) -> Result<Field> {
    Field::new(Table((0..1 << piece.width()).map(|i| (2 * i + 1) as f32).collect()), [piece])
}

/// The signs of eight elements, a bit each. If there are only seven bits, an even number of the eight is negative.
fn signs(piece: Piece) -> Result<Field> {
    let parity = |bits: u32| if piece.width() == 7 { (bits.count_ones() % 2) << 7 } else { 0 };
    let eight = |bits: u32| (0..8).map(move |i| if bits >> i & 1 == 1 { -1.0 } else { 1.0 });
    let values = (0..1 << piece.width()).flat_map(|bits| eight(bits | parity(bits)));
    Field::new(Codebook::new(8, values).into(), [piece])
}

/// A byte is a fraction of 256, whose first digits in base 3 stand for -1, 0 or 1. In each of three runs of bytes, the
/// first digits of all come first.
fn trits() -> FieldKind {
    let digit = |byte: u32, place: u32| (byte * 3u32.pow(place + 1) / 256 % 3) as f32 - 1.0;
    let order = [(0..32, 5), (32..48, 5), (48..52, 4)]
        .into_iter()
        .flat_map(|(bytes, places)| (0..places).flat_map(move |place| bytes.clone().map(move |byte| 5 * byte + place)));
    Codebook::new(5, (0..256 * 5).map(|i| digit(i / 5, i % 5))).in_order(order).into()
}

/// Eight scales and eight minima in bytes 4 to 15. The first four of each fill the low six bits of a
/// byte; the others have a nibble in the last four bytes and borrow the top bits of the first four.
fn with_six_bit_scales(name: &str, bytes: usize, code: Field) -> Result<Codec> {
    let field = |first: u32, nibble: u32| {
        let low = (0..8).map(|i| if i < 4 { 8 * (first + i) } else { 8 * (8 + i) + nibble });
        let high = (0..8).map(|i| 8 * (first + i % 4) + if i < 4 { 4 } else { 6 });
        biased(0, [Piece::new(4, low), Piece::new(2, high)])
    };
    Codec::new(name, bytes, code, [half(0)?, field(4, 0)?])?.with_offset(-1.0, [half(2)?, field(8, 4)?])
}

static CODECS: LazyLock<Vec<(u32, Arc<Codec>)>> = LazyLock::new(|| {
    BLOCKS
        .iter()
        .map(|(number, layout)| (*number, Arc::new(layout().expect("the table's layouts are valid"))))
        .collect()
});

pub(super) fn codecs() -> impl Iterator<Item = Arc<Codec>> {
    CODECS.iter().map(|(_, codec)| codec.clone())
}

pub(super) fn by_number(number: u32) -> Result<Encoding, Fault> {
    if let Some((_, dtype)) = DENSE.iter().find(|row| row.0 == number) {
        return Ok(Encoding::Dense(*dtype));
    }
    if let Some((_, codec)) = CODECS.iter().find(|row| row.0 == number) {
        return Ok(Encoding::Blocks(codec.clone()));
    }
    let known = CODECS.iter().map(|(_, codec)| codec.name()).collect::<Vec<_>>().join(", ");
    match OTHERS.iter().find(|row| row.0 == number) {
        Some((_, name)) => refuse!(Unsupported, "encoding {name} is not supported; supported: F32, F16, BF16, {known}"),
        None => refuse!(Unsupported, "unknown encoding {number}; supported: F32, F16, BF16, {known}"),
    }
}
