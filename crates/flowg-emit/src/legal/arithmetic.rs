//! Elementwise operations where formats leave open what the IR defines, and those that a format lacks.

use std::f64::consts::FRAC_2_SQRT_PI;

use flowg_ir::BinaryOp::{And, Div, Min, Mul, Or, Pow, Rem, Shl, Shr, Sub, Xor};
use flowg_ir::CompareOp::{Eq, Ge, Lt, Ne};
use flowg_ir::{BinaryOp, Builder, CompareOp, DType, Op, Result, Scalar, UnaryOp, Value};

use super::{Dialect, angles, number, range};

pub(super) fn rule(b: &mut Builder<'_>, dialect: &Dialect, op: &Op, x: &[Value]) -> Result<Option<Vec<Value>>> {
    let Some(dtype) = x.first().map(|&x| b.ty(x).dtype()) else { return Ok(None) };
    let is_half = |dtype| matches!(dtype, DType::F16 | DType::BF16);
    let computed = if is_half(dtype) { DType::F32 } else { dtype };
    Ok(Some(vec![match *op {
        Op::Unary(UnaryOp::Abs) if !dtype.is_signed() => x[0],
        Op::Unary(UnaryOp::Neg) if dtype.is_integer() => negated(b, x[0])?,
        Op::Unary(function @ (UnaryOp::Erf | UnaryOp::Sigmoid | UnaryOp::Rsqrt)) if !(dialect.has)(op, computed) => {
            let wide = b.cast(x[0], computed)?;
            let result = if function == UnaryOp::Erf { erf(b, wide)? } else { reciprocal_of(b, function, wide)? };
            b.cast(result, dtype)?
        }
        Op::Unary(function @ (UnaryOp::Sin | UnaryOp::Cos)) if dialect.rough_sines && computed == DType::F32 => {
            let wide = b.cast(x[0], computed)?;
            let angle = b.traced(&[wide], |x| vec![angles::within_half_a_turn(x[0])])?[0];
            let result = b.unary(function, angle)?;
            b.cast(result, dtype)?
        }
        Op::Binary(Pow) if dtype.is_float() && dialect.rough_powers => float_power(b, x[0], x[1])?,
        Op::Binary(op @ (Div | Rem)) if dtype.is_integer() => divide(b, op, x[0], x[1])?,
        Op::Binary(Pow) if dtype.is_integer() => power(b, x[0], x[1])?,
        Op::Binary(shift @ (Shl | Shr)) => {
            let count = with(b, And, x[1], 8 * dtype.bytes() as i64 - 1)?;
            if (dialect.has)(op, dtype) { b.binary(shift, x[0], count)? } else { signed_shift(b, shift, x[0], count)? }
        }
        Op::Cast(to) | Op::Bitcast(to) if to == dtype => x[0],
        Op::Cast(to) if dtype.is_float() && to.is_integer() => {
            let wide = b.cast(x[0], computed)?;
            saturate(b, wide, to)?
        }
        Op::Cast(to) if (is_half(to) || is_half(dtype)) && to != DType::F64 && dtype != DType::F64 => {
            let single = b.cast(x[0], DType::F32)?;
            b.cast(single, to)?
        }
        Op::Bitcast(to) if to.is_integer() && dtype.is_integer() => b.cast(x[0], to)?,
        _ => return Ok(None),
    }]))
}

fn with(b: &mut Builder<'_>, op: BinaryOp, x: Value, value: impl Into<Scalar>) -> Result<Value> {
    let value = number(b, x, value)?;
    b.binary(op, x, value)
}

fn is(b: &mut Builder<'_>, x: Value, op: CompareOp, value: impl Into<Scalar>) -> Result<Value> {
    let value = number(b, x, value)?;
    b.compare(op, x, value)
}

/// `x`, but `value` where the condition holds.
fn except(b: &mut Builder<'_>, x: Value, condition: Value, value: impl Into<Scalar>) -> Result<Value> {
    let value = number(b, x, value)?;
    b.select(condition, value, x)
}

fn negated(b: &mut Builder<'_>, x: Value) -> Result<Value> {
    let zero = number(b, x, 0)?;
    b.sub(zero, x)
}

/// The value of all elements, if `x` is a spread integer literal.
fn known(b: &Builder<'_>, x: Value) -> Option<i64> {
    let node = b.graph().producer(x)?;
    match node.op() {
        Op::Literal(Scalar::Int(value), _) => Some(*value),
        Op::Broadcast(_) | Op::Reshape(_) => known(b, node.operands()[0]),
        _ => None,
    }
}

fn divide(b: &mut Builder<'_>, op: BinaryOp, x: Value, y: Value) -> Result<Value> {
    let finish = |b: &mut Builder<'_>, quotient| match op {
        Rem => b.mul(quotient, y).and_then(|whole| b.sub(x, whole)),
        _ => Ok(quotient),
    };
    if known(b, y).is_some_and(|y| y > 0) {
        let quotient = b.div(x, y)?;
        return finish(b, quotient);
    }
    let by_zero = is(b, y, Eq, 0)?;
    let mut divisor = except(b, y, by_zero, 1)?;
    if b.ty(x).dtype().is_signed() {
        // The least value over -1 wraps to itself, as it is over 1.
        let (least, by_minus_one) = (is(b, x, Eq, range(b.ty(x).dtype())[0])?, is(b, y, Eq, -1)?);
        let overflows = b.binary(And, least, by_minus_one)?;
        divisor = except(b, divisor, overflows, 1)?;
    }
    let quotient = b.div(x, divisor)?;
    let result = finish(b, quotient)?;
    except(b, result, by_zero, 0)
}

/// By repeated squaring. Of a negative exponent only the lowest bit counts, as the base is then 1, -1 or gives 0.
fn power(b: &mut Builder<'_>, x: Value, y: Value) -> Result<Value> {
    let dtype = b.ty(x).dtype();
    let bits = match known(b, y) {
        Some(exponent @ 0..) => 64 - exponent.leading_zeros(),
        _ => 8 * dtype.bytes() as u32,
    };
    let one = number(b, x, 1)?;
    let (mut result, mut square) = (b.broadcast(one, b.ty(x).shape().to_vec())?, x);
    for bit in 0..bits {
        let is_sign = dtype.is_signed() && bit + 1 == 8 * dtype.bytes() as u32;
        let masked = with(b, And, y, if is_sign { range(dtype)[0] } else { Scalar::Int(1 << bit) })?;
        let (set, product) = (is(b, masked, Ne, 0)?, b.mul(result, square)?);
        (result, square) = (b.select(set, product, result)?, b.mul(square, square)?);
    }
    if !dtype.is_signed() {
        return Ok(result);
    }
    let (magnitude, negative) = (b.unary(UnaryOp::Abs, x)?, is(b, y, Lt, 0)?);
    let shrinks = is(b, magnitude, Ne, 1)?;
    let vanishes = b.binary(And, negative, shrinks)?;
    except(b, result, vanishes, 0)
}

/// Takes a power only of a magnitude, and settles the sign and the cases of IEEE 754 around it.
fn float_power(b: &mut Builder<'_>, x: Value, y: Value) -> Result<Value> {
    let is_whole = |b: &mut Builder<'_>, x| b.unary(UnaryOp::Floor, x).and_then(|floor| b.compare(Eq, floor, x));
    let (size, half, one) = (b.unary(UnaryOp::Abs, x)?, with(b, Mul, y, 0.5)?, number(b, x, 1)?);
    let (magnitude, is_unit, is_zeroth) = (b.binary(Pow, size, y)?, is(b, size, Eq, 1)?, is(b, y, Eq, 0)?);
    let magnitude = except(b, magnitude, is_unit, 1)?;
    let (whole, even) = (is_whole(b, y)?, is_whole(b, half)?);
    let (odd, inverse) = (b.binary(Xor, whole, even)?, b.div(one, x)?);
    // The inverse tells the sign of a zero.
    let (negative, negative_zero) = (is(b, x, Lt, 0)?, is(b, inverse, Lt, 0)?);
    let signed = b.binary(Or, negative, negative_zero)?;
    let (flips, mirrored) = (b.binary(And, odd, signed)?, b.unary(UnaryOp::Neg, magnitude)?);
    let result = b.select(flips, mirrored, magnitude)?;
    let (fractional, finite) = (b.unary(UnaryOp::Not, whole)?, is(b, size, Lt, f64::INFINITY)?);
    let (undefined, is_nan) = (b.binary(And, negative, finite)?, b.compare(Ne, y, y)?);
    let (undefined, not_one) = (b.binary(And, undefined, fractional)?, is(b, x, Ne, 1)?);
    let (is_nan, base_is_nan) = (b.binary(And, is_nan, not_one)?, b.compare(Ne, x, x)?);
    let undefined = [is_nan, base_is_nan].into_iter().try_fold(undefined, |any, case| b.binary(Or, any, case))?;
    let result = except(b, result, undefined, f64::NAN)?;
    except(b, result, is_zeroth, 1)
}

/// Through the unsigned type. An arithmetic shift of a negative number is the complement of that of its complement.
fn signed_shift(b: &mut Builder<'_>, op: BinaryOp, x: Value, count: Value) -> Result<Value> {
    let dtype = b.ty(x).dtype();
    let unsigned = if dtype.bytes() == 8 { DType::U64 } else { DType::U32 };
    let negative = is(b, x, Lt, 0)?;
    let flip = |b: &mut Builder<'_>, x| match op {
        Shr => b.unary(UnaryOp::Not, x).and_then(|complement| b.select(negative, complement, x)),
        _ => Ok(x),
    };
    let x = flip(b, x)?;
    let (x, count) = (b.cast(x, unsigned)?, b.cast(count, unsigned)?);
    let shifted = b.binary(op, x, count)?;
    let shifted = b.cast(shifted, dtype)?;
    flip(b, shifted)
}

fn saturate(b: &mut Builder<'_>, x: Value, to: DType) -> Result<Value> {
    let [least, greatest] = range(to);
    let end = 2f64.powi(8 * to.bytes() as i32 - i32::from(to.is_signed()));
    let (below, above, nan) = (is(b, x, Lt, least.as_f64())?, is(b, x, Ge, end)?, b.compare(Ne, x, x)?);
    let outside = b.binary(Or, below, above)?;
    let outside = b.binary(Or, outside, nan)?;
    let fitting = except(b, x, outside, 0)?;
    let whole = b.cast(fitting, to)?;
    let whole = except(b, whole, below, least)?;
    except(b, whole, above, greatest)
}

fn reciprocal_of(b: &mut Builder<'_>, function: UnaryOp, x: Value) -> Result<Value> {
    let one = number(b, x, 1)?;
    let divisor = if function == UnaryOp::Sigmoid {
        let negative = b.unary(UnaryOp::Neg, x)?;
        let decay = b.unary(UnaryOp::Exp, negative)?;
        b.add(one, decay)?
    } else {
        b.unary(UnaryOp::Sqrt, x)?
    };
    b.div(one, divisor)
}

/// The polynomial with these coefficients, the constant first.
fn polynomial(b: &mut Builder<'_>, x: Value, coefficients: &[f64]) -> Result<Value> {
    let (highest, rest) = coefficients.split_last().expect("there is a coefficient");
    rest.iter().rev().try_fold(number(b, x, *highest)?, |sum, &coefficient| {
        let scaled = b.mul(sum, x)?;
        with(b, BinaryOp::Add, scaled, coefficient)
    })
}

/// `2/√π · x · exp(-x²) · Σ (2x²)ⁿ / (2n+1)!!`, whose terms never cancel. In f32 that serves below 1, and formula
/// 7.1.26 of Abramowitz and Stegun, good to 1.5e-7, beyond; in f64 it serves up to 6, past which erf rounds to 1.
fn erf(b: &mut Builder<'_>, x: Value) -> Result<Value> {
    let (terms, limit) = if b.ty(x).dtype() == DType::F64 { (105, 6.0) } else { (11, 1.0) };
    let magnitude = b.unary(UnaryOp::Abs, x)?;
    let magnitude = with(b, Min, magnitude, 6.0)?;
    let square = b.mul(magnitude, magnitude)?;
    let negative = b.unary(UnaryOp::Neg, square)?;
    let bell = b.unary(UnaryOp::Exp, negative)?;
    // Each term is a factor times the one before, so that no coefficient is small enough to be taken for zero.
    let series = (1..terms).rev().try_fold(number(b, x, FRAC_2_SQRT_PI)?, |later, n| {
        let ratio = with(b, Mul, square, 2.0 / f64::from(2 * n + 1))?;
        let later = b.mul(later, ratio)?;
        with(b, BinaryOp::Add, later, FRAC_2_SQRT_PI)
    })?;
    let near = b.mul(series, magnitude)?;
    let near = b.mul(near, bell)?;

    let (one, divisor) = (number(b, x, 1)?, polynomial(b, magnitude, &[1.0, 0.327_591_1])?);
    let t = b.div(one, divisor)?;
    let tail = polynomial(b, t, &[0.0, 0.254_829_592, -0.284_496_736, 1.421_413_741, -1.453_152_027, 1.061_405_429])?;
    let tail = b.binary(Mul, tail, bell)?;
    let (far, is_far) = (b.binary(Sub, one, tail)?, is(b, magnitude, Ge, limit)?);
    let result = b.select(is_far, far, near)?;
    let (mirrored, is_negative) = (b.unary(UnaryOp::Neg, result)?, is(b, x, Lt, 0)?);
    b.select(is_negative, mirrored, result)
}
