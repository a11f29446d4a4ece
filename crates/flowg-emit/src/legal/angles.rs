//! Brings an f32 angle of any size within half a turn, for consumers whose sine is good only there.

use std::f64::consts::{PI, TAU};

use flowg_ir::DType;
use flowg_ir::trace::Expr;

/// The first 192 bits of 1/2π.
const TURNS_PER_RADIAN: [u64; 3] = [0x28BE_60DB_9391_054A, 0x7F09_D5F4_7D4D_3770, 0x36D8_A566_4F10_E410];
/// A mantissa is taken in two pieces of this many bits.
const PIECE: i64 = 12;
/// What the exponent field is more than the exponent of a mantissa's last bit.
const BIAS: i64 = 150;

/// The first 64 bits after the point of `2^exponent / 2π`.
fn turns(exponent: i64) -> u64 {
    let bit = |place: i64| {
        let word = usize::try_from(place).ok().and_then(|place| TURNS_PER_RADIAN.get(place / 64));
        word.map_or(0, |word| word >> (63 - place % 64) & 1)
    };
    (exponent..exponent + 64).fold(0, |bits, place| bits << 1 | bit(place))
}

/// Whole turns fall out of a sum of 32-bit products, which wraps. Floats add what those leave out.
pub(super) fn within_half_a_turn(x: Expr<'_>) -> Expr<'_> {
    let (tracer, bits) = (x.tracer(), x.abs().bitcast(DType::I32));
    let table: Vec<_> = (0..256 + PIECE).map(|field| turns(field - BIAS)).collect();
    let leading = tracer.ints(table.iter().map(|&bits| i64::from((bits >> 32) as i32)), DType::I32);
    let rest = tracer.floats(table.iter().map(|&bits| f64::from(bits as u32) / 2f64.powi(32)), DType::F32);

    let (field, low, high) = (bits >> 23, bits & ((1 << PIECE) - 1), (bits >> PIECE & 0x7FF) + 0x800);
    let wrapped = low * leading.gather(&[field]) + high * leading.gather(&[field + PIECE]);
    let small = low.cast(DType::F32) * rest.gather(&[field]) + high.cast(DType::F32) * rest.gather(&[field + PIECE]);
    let angle = (wrapped.cast(DType::F32) + small) * (TAU / 2f64.powi(32));
    let reduced = field.lt(255).select(x.lt(0).select(-angle, angle), f64::NAN);
    x.abs().lt(PI).select(x, reduced)
}
