//! Conversions between element types, the narrow ones among them.

use flowg_io::Narrow;
use flowg_ir::DType;

use super::{Expr, Item, Node, Operator, Result, items};
use crate::error::require;
use crate::onnx::tensors::Element;

pub(super) const OPERATORS: &[Operator] = &[
    items("Cast", "to saturate round_mode", |n| cast(n, Element::from_code(n.required_int("to")?)?)),
    items("CastLike", "saturate round_mode", |n| cast(n, n.item(1).stored()?.0)),
    items("BitCast", "to", bit_cast),
];

fn cast<'g>(n: &Node<'g>, to: Element) -> Result<Vec<Item<'g>>> {
    Ok(vec![if n.item(0).stored()?.0 == to { n.item(0) } else { encode(n, n.unrounded(decode(&n.item(0))?), to)? }])
}

fn bit_cast<'g>(n: &Node<'g>) -> Result<Vec<Item<'g>>> {
    let ((from, x), to) = (n.item(0).stored()?, Element::from_code(n.required_int("to")?)?);
    let bits = |element| {
        if let Element::Narrow(narrow) = element { narrow.bits() } else { 8 * element.storage().bytes() as u32 }
    };
    require!(bits(from) == bits(to), "{from} and {to} differ in width");
    let boolean = [from, to].contains(&Element::Plain(DType::Bool));
    Ok(vec![Item::new(to, if boolean { x.cast(to.storage()) } else { x.bitcast(to.storage()) })])
}

/// The least and the greatest value of an integer type of at most 32 bits.
pub(super) fn integer_range(element: Element) -> Option<(f64, f64)> {
    let (bits, signed) = match element {
        Element::Plain(dtype) if dtype.is_integer() && dtype.bytes() <= 4 => {
            (8 * dtype.bytes() as u32, dtype.is_signed())
        }
        Element::Narrow(narrow @ (Narrow::I4 | Narrow::I2)) => (narrow.bits(), true),
        Element::Narrow(narrow @ (Narrow::U4 | Narrow::U2)) => (narrow.bits(), false),
        _ => return None,
    };
    let span = (1u64 << bits) as f64;
    Some(if signed { (-span / 2.0, span / 2.0 - 1.0) } else { (0.0, span - 1.0) })
}

/// The values of a tensor; those of a narrow type as f32.
pub(in crate::onnx) fn decode<'g>(item: &Item<'g>) -> Result<Expr<'g>> {
    let Item::Narrow(narrow, codes) = item else { return item.tensor() };
    let values = (0..1u32 << narrow.bits()).map(|code| narrow.value(code as u8).into());
    Ok(codes.tracer.floats(values, DType::F32).gather(&[*codes]))
}

/// Converts values, as the node's `saturate` and `round_mode` say.
pub(super) fn encode<'g>(n: &Node<'g>, x: Expr<'g>, to: Element) -> Result<Item<'g>> {
    let Element::Narrow(narrow) = to else { return Ok(Item::Tensor(x.cast(to.storage()))) };
    let rounding = if narrow == Narrow::F8E8M0 { n.choice("round_mode", &["up", "down", "nearest"])? } else { "" };
    Ok(Item::Narrow(narrow, codes(x, narrow, n.int("saturate", 1) != 0, rounding, n.version)))
}

/// The codes of values that a narrow type holds.
pub(in crate::onnx) fn exact_codes(x: Expr<'_>, narrow: Narrow) -> Expr<'_> {
    codes(x, narrow, false, "nearest", i64::MAX)
}

fn codes<'g>(x: Expr<'g>, narrow: Narrow, saturate: bool, rounding: &str, version: i64) -> Expr<'g> {
    let codes = match narrow {
        _ if integer_range(Element::Narrow(narrow)).is_some() => x.cast(DType::I32) & ((1 << narrow.bits()) - 1),
        Narrow::F8E8M0 => power_of_two(x.cast(DType::F32), saturate, rounding),
        _ => small_float(x.cast(DType::F32), narrow, saturate, version),
    };
    codes.cast(DType::U8)
}

const F32_INFINITY: i32 = 0x7f80_0000;

fn power_of_two<'g>(x: Expr<'g>, saturate: bool, rounding: &str) -> Expr<'g> {
    let magnitude = x.bitcast(DType::I32) & i32::MAX;
    let carry = match rounding {
        "up" => (1 << 23) - 1,
        "nearest" => 1 << 22,
        _ => 0,
    };
    // Code 0 is 2^-127, which f32 holds as a subnormal with only its top bit set.
    let least = if rounding == "up" { 1 << 22 } else { (3 << 21) - 1 };
    let code = magnitude.le(least).select(magnitude.like(0), (magnitude.min(F32_INFINITY) + carry) >> 23);
    magnitude.gt(F32_INFINITY).select(code.like(255), code.min(if saturate { 254 } else { 255 }))
}

/// Rounds to the nearest code, halves to even.
fn small_float(x: Expr<'_>, narrow: Narrow, saturate: bool, version: i64) -> Expr<'_> {
    // The bits of fraction, the least exponent, and the codes of the greatest number, of overflow and of NaN.
    let (fraction, least, greatest, overflow, nan) = match narrow {
        Narrow::F8E4M3 => (3, -6, 0x7e, 0x7f, 0x7f),
        Narrow::F8E4M3Uz => (3, -7, 0x7f, 0x80, 0x80),
        Narrow::F8E5M2 => (2, -14, 0x7b, 0x7c, 0x7e),
        Narrow::F8E5M2Uz => (2, -15, 0x7f, 0x80, 0x80),
        _ => (1, 0, 0x7, 0x7, 0x8),
    };
    let bits = x.bitcast(DType::I32);
    let magnitude = bits & i32::MAX;
    let bounded = magnitude.min(2f32.powi(20).to_bits().cast_signed());
    let exponent = ((bounded >> 23) - 127).max(least);
    let steps_per_unit = ((exponent.like(127 + fraction) - exponent) << 23).bitcast(DType::F32);
    let steps = (bounded.bitcast(DType::F32) * steps_per_unit).round().cast(DType::I32);
    let code = (((exponent - least) << fraction) + steps).min(if saturate { greatest } else { overflow });
    let one_zero = nan == 0x80;
    let negative = if one_zero { bits.lt(0) & code.ne(0) } else { bits.lt(0) };
    // Before version 24, an infinity did not saturate in the types that have one zero.
    let undefined = if one_zero && version < 24 { magnitude.ge(F32_INFINITY) } else { magnitude.gt(F32_INFINITY) };
    undefined.select(code.like(nan), negative.select(code | (1 << (narrow.bits() - 1)), code))
}
