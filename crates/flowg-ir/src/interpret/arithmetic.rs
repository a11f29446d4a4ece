//! Elementwise operations, folds and sorting.

use std::cmp::Ordering;

use super::element::{View, int_range, write_float, write_int};
use crate::tensor::{read_float, read_int};
use crate::{BinaryOp, CompareOp, DType, ReduceOp, Scalar, UnaryOp};

fn elements(dtype: DType, out: &mut [u8]) -> impl Iterator<Item = (usize, &mut [u8])> {
    out.chunks_exact_mut(dtype.bytes()).enumerate()
}

pub(super) fn literal(value: Scalar, dtype: DType, out: &mut [u8]) {
    match value {
        Scalar::Int(value) => write_int(dtype, value.into(), out),
        Scalar::Float(value) => write_float(dtype, value, out),
    }
}

pub(super) fn iota(dtype: DType, shape: &[usize], axis: usize, out: &mut [u8]) {
    let inner: usize = shape[axis + 1..].iter().product();
    elements(dtype, out).for_each(|(i, out)| write_int(dtype, (i / inner % shape[axis]) as i128, out));
}

pub(super) fn cast(x: &View<'_>, dtype: DType, out: &mut [u8]) {
    if x.dtype.is_float() {
        elements(dtype, out).for_each(|(i, out)| write_float(dtype, x.float(i), out));
    } else {
        elements(dtype, out).for_each(|(i, out)| write_int(dtype, x.int(i), out));
    }
}

pub(super) fn unary(op: UnaryOp, x: &View<'_>, out: &mut [u8]) {
    for (i, out) in elements(x.dtype, out) {
        match op {
            _ if x.dtype.is_float() => write_float(x.dtype, float_unary(op, x.float(i)), out),
            UnaryOp::Neg => write_int(x.dtype, -x.int(i), out),
            UnaryOp::Abs => write_int(x.dtype, x.int(i).abs(), out),
            _ if x.dtype == DType::Bool => write_int(x.dtype, x.int(i) ^ 1, out),
            _ => write_int(x.dtype, !x.int(i), out),
        }
    }
}

fn float_unary(op: UnaryOp, x: f64) -> f64 {
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Exp => x.exp(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Rsqrt => x.sqrt().recip(),
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
        UnaryOp::Tanh => x.tanh(),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Sigmoid => (1.0 + (-x).exp()).recip(),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Round => x.round_ties_even(),
        UnaryOp::Not => unreachable!("the graph is verified"),
    }
}

pub(super) fn binary(op: BinaryOp, a: &View<'_>, b: &View<'_>, out: &mut [u8]) {
    out.copy_from_slice(a.bytes);
    combine(op, a.dtype, out, b.bytes);
}

/// Replaces each element of `target` by `op` of it and the matching element of `other`.
pub(super) fn combine(op: BinaryOp, dtype: DType, target: &mut [u8], other: &[u8]) {
    for (a, b) in target.chunks_exact_mut(dtype.bytes()).zip(other.chunks_exact(dtype.bytes())) {
        if dtype.is_float() {
            write_float(dtype, float_binary(op, read_float(dtype, a), read_float(dtype, b)), a);
        } else {
            write_int(dtype, int_binary(op, dtype, read_int(dtype, a), read_int(dtype, b)), a);
        }
    }
}

#[inline]
fn float_binary(op: BinaryOp, a: f64, b: f64) -> f64 {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Rem => a % b,
        BinaryOp::Pow => a.powf(b),
        BinaryOp::Min | BinaryOp::Max if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryOp::Min => a.min(b),
        BinaryOp::Max => a.max(b),
        _ => unreachable!("the graph is verified"),
    }
}

/// Correct modulo 2^64, which is all that is stored.
fn int_binary(op: BinaryOp, dtype: DType, a: i128, b: i128) -> i128 {
    let count = || b.rem_euclid(8 * dtype.bytes() as i128);
    match op {
        BinaryOp::Add => a.wrapping_add(b),
        BinaryOp::Sub => a.wrapping_sub(b),
        BinaryOp::Mul => a.wrapping_mul(b),
        BinaryOp::Div => a.checked_div(b).unwrap_or(0),
        BinaryOp::Rem => a.checked_rem(b).unwrap_or(0),
        BinaryOp::Pow if b < 0 && a.abs() != 1 => 0,
        BinaryOp::Pow => (0..64).rev().fold(1i128, |power, bit| {
            power.wrapping_mul(power).wrapping_mul(if (b.abs() >> bit) & 1 == 1 { a } else { 1 })
        }),
        BinaryOp::Min => a.min(b),
        BinaryOp::Max => a.max(b),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::Shl => a << count(),
        BinaryOp::Shr => a >> count(),
    }
}

pub(super) fn compare(op: CompareOp, a: &View<'_>, b: &View<'_>, out: &mut [u8]) {
    for (i, out) in out.iter_mut().enumerate() {
        let order =
            if a.dtype.is_float() { a.float(i).partial_cmp(&b.float(i)) } else { Some(a.int(i).cmp(&b.int(i))) };
        *out = u8::from(match op {
            CompareOp::Eq => order.is_some_and(Ordering::is_eq),
            CompareOp::Ne => order.is_none_or(Ordering::is_ne),
            CompareOp::Lt => order.is_some_and(Ordering::is_lt),
            CompareOp::Le => order.is_some_and(Ordering::is_le),
            CompareOp::Gt => order.is_some_and(Ordering::is_gt),
            CompareOp::Ge => order.is_some_and(Ordering::is_ge),
        });
    }
}

pub(super) fn select(condition: &View<'_>, a: &View<'_>, b: &View<'_>, out: &mut [u8]) {
    for (i, out) in elements(a.dtype, out) {
        out.copy_from_slice(if condition.bytes[i] != 0 { a } else { b }.element(i));
    }
}

/// A reduction, or a scan if `running`.
pub(super) fn fold(op: ReduceOp, x: &View<'_>, axis: usize, running: bool, out: &mut [u8]) {
    let (dtype, size) = (x.dtype, x.dtype.bytes());
    let (step, float_identity, int_identity) = match op {
        ReduceOp::Sum => (BinaryOp::Add, 0.0, 0),
        ReduceOp::Product => (BinaryOp::Mul, 1.0, 1),
        ReduceOp::Min => (BinaryOp::Min, f64::INFINITY, int_range(dtype).1),
        ReduceOp::Max => (BinaryOp::Max, f64::NEG_INFINITY, int_range(dtype).0),
    };
    let (outer, length, inner) = x.around(axis);
    for lane in 0..outer * inner {
        let (mut float, mut int) = (float_identity, int_identity);
        let mut store = |index: usize, float, int| match &mut out[index * size..][..size] {
            out if dtype.is_float() => write_float(dtype, float, out),
            out => write_int(dtype, int, out),
        };
        let first = lane / inner * length * inner + lane % inner;
        for index in (first..).step_by(inner).take(length) {
            if dtype.is_float() {
                float = float_binary(step, float, x.float(index));
            } else {
                int = int_binary(step, dtype, int, x.int(index));
            }
            if running {
                store(index, float, int);
            }
        }
        if !running {
            store(lane, float, int);
        }
    }
}

pub(super) fn sort(x: &View<'_>, axis: usize, descending: bool, values: &mut [u8], indices: &mut [u8]) {
    let ascending = |i, j| {
        if !x.dtype.is_float() {
            return x.int(i).cmp(&x.int(j));
        }
        let (a, b) = (x.float(i), x.float(j));
        a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
    };
    let ((outer, length, inner), size) = (x.around(axis), x.dtype.bytes());
    for lane in 0..outer * inner {
        let at = |position: usize| (lane / inner * length + position) * inner + lane % inner;
        let mut order: Vec<_> = (0..length).collect();
        order.sort_by(|&i, &j| if descending { ascending(at(j), at(i)) } else { ascending(at(i), at(j)) });
        for (to, from) in order.into_iter().enumerate() {
            values[at(to) * size..][..size].copy_from_slice(x.element(at(from)));
            write_int(DType::I32, from as i128, &mut indices[at(to) * 4..][..4]);
        }
    }
}
