//! Single elementwise operations on registers, of any type.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use flowg_ir::{BinaryOp, CompareOp, DType, UnaryOp};

use super::convert::{map, register};
use super::fused;
use crate::kernels::lanes::{self, Argument, Binary, Instruction, Unary};
use crate::simd::{Level, vectorized};

/// `b` is as long as `a`, or a single element.
#[inline(always)]
fn zip<T: Pod, R: Pod>(a: &[u8], b: &[u8], out: &mut [u8], f: impl Fn(T, T) -> R) {
    match *cast_slice::<_, T>(b) {
        [b] => map(
            a,
            out,
            #[inline(always)]
            |a| f(a, b),
        ),
        ref b => {
            for ((out, &a), &b) in cast_slice_mut::<_, R>(out).iter_mut().zip(cast_slice::<_, T>(a)).zip(b) {
                *out = f(a, b);
            }
        }
    }
}

/// One of the operations that have an instruction.
pub(super) fn in_lanes(level: Level, op: Unary, x: &[u8], out: &mut [u8]) {
    lanes::run(
        level,
        &[Instruction::Binary(Binary::Load, Argument::Input(0)), Instruction::Unary(op)],
        &[x],
        &mut [],
        out,
    )
}

/// One of the others.
pub(super) fn unary(level: Level, op: UnaryOp, dtype: DType, x: &[u8], out: &mut [u8]) {
    match (register(dtype), op) {
        (DType::F32, UnaryOp::Floor) => vectorized!(level, |_s| map(x, out, f32::floor)),
        (DType::F32, UnaryOp::Ceil) => vectorized!(level, |_s| map(x, out, f32::ceil)),
        (DType::F32, UnaryOp::Log) => map(x, out, f32::ln),
        (DType::F32, UnaryOp::Sin) => map(x, out, f32::sin),
        (DType::F32, UnaryOp::Cos) => map(x, out, f32::cos),
        (DType::F32, _) => unreachable!("{op} has an instruction"),
        (DType::F64, _) => {
            let function: fn(f64) -> f64 = match op {
                UnaryOp::Neg => |x| -x,
                UnaryOp::Abs => f64::abs,
                UnaryOp::Exp => f64::exp,
                UnaryOp::Sigmoid => |x| 1.0 / (1.0 + (-x).exp()),
                UnaryOp::Tanh => f64::tanh,
                UnaryOp::Erf => libm::erf,
                UnaryOp::Log => f64::ln,
                UnaryOp::Sqrt => f64::sqrt,
                UnaryOp::Rsqrt => |x| x.sqrt().recip(),
                UnaryOp::Sin => f64::sin,
                UnaryOp::Cos => f64::cos,
                UnaryOp::Floor => f64::floor,
                UnaryOp::Ceil => f64::ceil,
                UnaryOp::Round => f64::round_ties_even,
                _ => unreachable!("{op} takes no floats"),
            };
            map(x, out, function)
        }
        (_, UnaryOp::Not) => map(x, out, |x: u32| !x),
        (DType::I32, UnaryOp::Neg) => map(x, out, i32::wrapping_neg),
        (DType::I32, _) => map(x, out, i32::wrapping_abs),
        (_, UnaryOp::Neg) => map(x, out, i64::wrapping_neg),
        (DType::I64, _) => map(x, out, i64::wrapping_abs),
        _ => out.copy_from_slice(x),
    }
}

macro_rules! float_binary {
    ($t:ty, $op:expr, $a:expr, $b:expr, $out:expr) => {
        match $op {
            BinaryOp::Add => zip($a, $b, $out, |a: $t, b| a + b),
            BinaryOp::Sub => zip($a, $b, $out, |a: $t, b| a - b),
            BinaryOp::Mul => zip($a, $b, $out, |a: $t, b| a * b),
            BinaryOp::Div => zip($a, $b, $out, |a: $t, b| a / b),
            BinaryOp::Rem => zip($a, $b, $out, |a: $t, b| a % b),
            BinaryOp::Pow => zip($a, $b, $out, <$t>::powf),
            BinaryOp::Min => zip($a, $b, $out, |a: $t, b| if a < b || a.is_nan() { a } else { b }),
            BinaryOp::Max => zip($a, $b, $out, |a: $t, b| if a > b || a.is_nan() { a } else { b }),
            op => unreachable!("{op} takes no floats"),
        }
    };
}

/// Correct modulo 2^64.
fn power(base: i128, exponent: i128) -> u64 {
    let (mut result, mut square, mut bits) = (1u64, base as u64, exponent.unsigned_abs());
    while bits > 0 {
        result = result.wrapping_mul(if bits & 1 == 1 { square } else { 1 });
        (square, bits) = (square.wrapping_mul(square), bits >> 1);
    }
    if exponent < 0 && base.abs() != 1 { 0 } else { result }
}

macro_rules! integer_binary {
    ($t:ty, $op:expr, $dtype:expr, $a:expr, $b:expr, $out:expr) => {{
        let counts = 8 * $dtype.bytes() as u32 - 1;
        match $op {
            BinaryOp::Add => zip($a, $b, $out, <$t>::wrapping_add),
            BinaryOp::Sub => zip($a, $b, $out, <$t>::wrapping_sub),
            BinaryOp::Mul => zip($a, $b, $out, <$t>::wrapping_mul),
            BinaryOp::Div => zip($a, $b, $out, |a: $t, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
            BinaryOp::Rem => zip($a, $b, $out, |a: $t, b| a.checked_rem(b).unwrap_or(0)),
            BinaryOp::Pow => zip($a, $b, $out, |a: $t, b| power(a.into(), b.into()) as $t),
            BinaryOp::Min => zip($a, $b, $out, <$t>::min),
            BinaryOp::Max => zip($a, $b, $out, <$t>::max),
            BinaryOp::And => zip($a, $b, $out, |a: $t, b| a & b),
            BinaryOp::Or => zip($a, $b, $out, |a: $t, b| a | b),
            BinaryOp::Xor => zip($a, $b, $out, |a: $t, b| a ^ b),
            BinaryOp::Shl => zip($a, $b, $out, |a: $t, b| a.wrapping_shl(b as u32 & counts)),
            BinaryOp::Shr => zip($a, $b, $out, |a: $t, b| a.wrapping_shr(b as u32 & counts)),
            op => unreachable!("{op} is unknown"),
        }
    }};
}

/// `b` may be a single element.
pub(crate) fn binary(level: Level, op: BinaryOp, dtype: DType, a: &[u8], b: &[u8], out: &mut [u8]) {
    match register(dtype) {
        wide if let Some([op, _]) = fused::binary(op, wide) => {
            let code = [(Binary::Load, 0), (op, 1)].map(|(op, input)| Instruction::Binary(op, Argument::Input(input)));
            lanes::run(level, &code, &[a, b], &mut [], out)
        }
        DType::F32 => float_binary!(f32, op, a, b, out),
        DType::I32 => vectorized!(level, |_s| integer_binary!(i32, op, dtype, a, b, out)),
        DType::F64 => float_binary!(f64, op, a, b, out),
        DType::I64 => integer_binary!(i64, op, dtype, a, b, out),
        _ => integer_binary!(u64, op, dtype, a, b, out),
    }
}

/// `b` may be a single element.
pub(super) fn compare(level: Level, op: CompareOp, dtype: DType, a: &[u8], b: &[u8], out: &mut [u8]) {
    #[inline(always)]
    fn of<T: Pod + PartialOrd>(op: CompareOp, a: &[u8], b: &[u8], out: &mut [u8]) {
        match op {
            CompareOp::Eq => zip(a, b, out, |a: T, b| i32::from(a == b)),
            CompareOp::Ne => zip(a, b, out, |a: T, b| i32::from(a != b)),
            CompareOp::Lt => zip(a, b, out, |a: T, b| i32::from(a < b)),
            CompareOp::Le => zip(a, b, out, |a: T, b| i32::from(a <= b)),
            CompareOp::Gt => zip(a, b, out, |a: T, b| i32::from(a > b)),
            CompareOp::Ge => zip(a, b, out, |a: T, b| i32::from(a >= b)),
            op => unreachable!("{op} is unknown"),
        }
    }
    match register(dtype) {
        DType::F32 => vectorized!(level, |_s| of::<f32>(op, a, b, out)),
        DType::I32 => vectorized!(level, |_s| of::<i32>(op, a, b, out)),
        DType::F64 => of::<f64>(op, a, b, out),
        DType::I64 => of::<i64>(op, a, b, out),
        _ => of::<u64>(op, a, b, out),
    }
}

pub(crate) fn select(level: Level, [condition, a, b]: [&[u8]; 3], out: &mut [u8]) {
    #[inline(always)]
    fn of<T: Pod>(condition: &[i32], a: &[T], b: &[T], out: &mut [T]) {
        for (((out, &condition), &a), &b) in out.iter_mut().zip(condition).zip(a).zip(b) {
            *out = if condition != 0 { a } else { b };
        }
    }
    if a.len() == condition.len() {
        vectorized!(level, |_s| of::<u32>(cast_slice(condition), cast_slice(a), cast_slice(b), cast_slice_mut(out)))
    } else {
        of::<u64>(cast_slice(condition), cast_slice(a), cast_slice(b), cast_slice_mut(out))
    }
}
