//! GGUF's tensor types. A block encoding is one row of [`BLOCKS`].

use std::sync::{Arc, LazyLock};

use flowg_ir::FieldKind::{self, F16, Signed, Table, Unsigned};
use flowg_ir::{Codec, DType, Field, Piece, Result};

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
    (20, || Codec::new("IQ4_NL", 18, Field::new(table(IQ4_LEVELS), [planes(32, 4, 2, 16)])?, [half(0)?])),
    (23, || {
        let code = Field::new(table(IQ4_LEVELS), [planes(256, 4, 8, 16)])?;
        Codec::new("IQ4_XS", 136, code, [half(0)?, biased(32, [packed(8, 4, 4), packed(8, 2, 2)])?])
    }),
    (39, || {
        // The levels are twice the FP4 values, so that they are integers; the scale is halved to match.
        let powers = Table((0..256).map(|exponent| 2f64.powi(exponent - 128) as f32).collect());
        let code = Field::new(table(FP4_LEVELS), [planes(32, 4, 1, 16)])?;
        Codec::new("MXFP4", 17, code, [Field::new(powers, [packed(1, 8, 0)])?])
    }),
];

/// Types that exist but have no codec here, so that a refusal can name them.
const OTHERS: &[(u32, &str)] = &[
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
];

const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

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

fn half(byte: u32) -> Result<Field> {
    Field::new(F16, [packed(1, 16, byte)])
}

fn biased<const N: usize>(zero: i32, pieces: [Piece; N]) -> Result<Field> {
    Field::new(Unsigned { zero }, pieces)
}

fn table(levels: [i8; 16]) -> FieldKind {
    Table(levels.map(f32::from).into())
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
