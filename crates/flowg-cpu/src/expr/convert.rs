//! Elements between memory, where they have their own types, and registers, where they have one of five.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use flowg_ir::DType;
use half::{bf16, f16};

use crate::simd::{LANES, Level, Simd, vectorized};

/// The type that holds `dtype` in a register.
pub(crate) fn register(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        DType::Bool | DType::I8 | DType::U8 | DType::I16 | DType::U16 => DType::I32,
        DType::U32 => DType::U64,
        _ => dtype,
    }
}

#[inline(always)]
pub(super) fn map<A: Pod, R: Pod>(from: &[u8], to: &mut [u8], f: impl Fn(A) -> R) {
    for (to, &from) in cast_slice_mut::<_, R>(to).iter_mut().zip(cast_slice::<_, A>(from)) {
        *to = f(from);
    }
}

#[inline(always)]
fn update<T: Pod>(values: &mut [u8], f: impl Fn(T) -> T) {
    for value in cast_slice_mut(values) {
        *value = f(*value);
    }
}

/// Converts whole vectors, of `A` and `B` bytes, and what is left over as part of one.
#[inline(always)]
fn by_vectors<const A: usize, const B: usize>(from: &[u8], to: &mut [u8], f: impl Fn(&[u8; A]) -> [u8; B]) {
    let ((whole, rest), (out, out_rest)) = (from.as_chunks(), to.as_chunks_mut());
    for (out, from) in out.iter_mut().zip(whole) {
        *out = f(from);
    }
    if !rest.is_empty() {
        let mut padded = [0; A];
        padded[..rest.len()].copy_from_slice(rest);
        out_rest.copy_from_slice(&f(&padded)[..out_rest.len()]);
    }
}

/// From memory, which need not be aligned, to a register.
#[inline]
pub(crate) fn load(level: Level, dtype: DType, from: &[u8], to: &mut [u8]) {
    if dtype == register(dtype) {
        return to.copy_from_slice(from);
    }
    vectorized!(level, |s| match dtype {
        DType::F16 => by_vectors::<32, 64>(
            from,
            to,
            #[inline(always)]
            |halves| cast(s.load_f16(halves))
        ),
        DType::BF16 => map(from, to, |x| u32::from(u16::from_le_bytes(x)) << 16),
        DType::Bool => map(from, to, |x: u8| i32::from(x != 0)),
        DType::I8 => map(from, to, |x: i8| i32::from(x)),
        DType::U8 => map(from, to, |x: u8| i32::from(x)),
        DType::I16 => map(from, to, |x| i32::from(i16::from_le_bytes(x))),
        DType::U16 => map(from, to, |x| i32::from(u16::from_le_bytes(x))),
        _ => map(from, to, |x| u64::from(u32::from_le_bytes(x))),
    })
}

/// From a register to memory, rounding or wrapping.
#[inline]
pub(crate) fn store(level: Level, dtype: DType, from: &[u8], to: &mut [u8]) {
    if dtype == register(dtype) {
        return to.copy_from_slice(from);
    }
    vectorized!(level, |s| match dtype {
        DType::F16 => by_vectors::<64, 32>(
            from,
            to,
            #[inline(always)]
            |floats| s.to_f16(cast(*floats))
        ),
        DType::BF16 => map(from, to, |x| bf16::from_f32(x).to_le_bytes()),
        DType::Bool | DType::I8 | DType::U8 => map(from, to, |x: i32| x as u8),
        DType::I16 | DType::U16 => map(from, to, |x: i32| (x as u16).to_le_bytes()),
        _ => map(from, to, |x: u64| (x as u32).to_le_bytes()),
    })
}

/// Rounds or wraps a register to the values of a narrower type.
#[inline]
pub(super) fn narrow(level: Level, dtype: DType, values: &mut [u8]) {
    if dtype == register(dtype) {
        return;
    }
    vectorized!(level, |s| match dtype {
        DType::F16 => {
            let (whole, rest) = cast_slice_mut::<_, f32>(values).as_chunks_mut::<LANES>();
            for floats in whole {
                *floats = cast(s.load_f16(&s.to_f16(cast(*floats))));
            }
            rest.iter_mut().for_each(|x| *x = f16::from_f32(*x).to_f32());
        }
        DType::BF16 => update(values, |x| bf16::from_f32(x).to_f32()),
        DType::Bool => update(values, |x: i32| x & 1),
        DType::I8 => update(values, |x: i32| x << 24 >> 24),
        DType::U8 => update(values, |x: i32| x & 0xff),
        DType::I16 => update(values, |x: i32| x << 16 >> 16),
        DType::U16 => update(values, |x: i32| x & 0xffff),
        _ => update(values, |x: u64| x & 0xffff_ffff),
    })
}

/// The least and the greatest value of an integer type or of `Bool`.
pub(crate) fn range(dtype: DType) -> (i128, i128) {
    let bits = if dtype == DType::Bool { 1 } else { 8 * dtype.bytes() };
    if dtype.is_signed() { (-1 << (bits - 1), (1 << (bits - 1)) - 1) } else { (0, (1 << bits) - 1) }
}

/// An f32 that rounds to a narrower type as `x` would: an inexact one has its last bit set.
fn sticky(x: f64) -> f32 {
    let near = x as f32;
    if f64::from(near) == x || !near.is_finite() {
        return near;
    }
    f32::from_bits((near.to_bits() - u32::from(f64::from(near).abs() > x.abs())) | 1)
}

/// The register's bits for an integer cast to `to`, before [`narrow`].
pub(super) fn from_integer(x: i128, to: DType) -> u64 {
    match to {
        DType::F32 => (x as f32).to_bits().into(),
        DType::Bool => (x != 0).into(),
        _ if to.is_float() => from_float(x as f64, to),
        _ => x as u64,
    }
}

/// The same for a float.
pub(super) fn from_float(x: f64, to: DType) -> u64 {
    match to {
        DType::F64 => x.to_bits(),
        DType::F32 => (x as f32).to_bits().into(),
        DType::Bool => (x != 0.0).into(),
        _ if to.is_float() => sticky(x).to_bits().into(),
        _ => (x as i128).clamp(range(to).0, range(to).1) as u64,
    }
}

/// Converts a register, up to the [`narrow`] that follows.
pub(super) fn convert([from, to]: [DType; 2], x: &[u8], out: &mut [u8]) {
    use DType::{Bool, F32, F64, I32, I64, U64};
    fn slowly<A: Pod>(x: &[u8], out: &mut [u8], to: DType, bits: impl Fn(A) -> u64) {
        if register(to).bytes() == 4 { map(x, out, |x| bits(x) as u32) } else { map(x, out, bits) }
    }
    match (register(from), register(to)) {
        (F32, _) if to == Bool => map(x, out, |x: f32| i32::from(x != 0.0)),
        (I32, _) if to == Bool => map(x, out, |x: i32| i32::from(x != 0)),
        (I64 | U64, _) if to == Bool => map(x, out, |x: u64| i32::from(x != 0)),
        (F32, F32) | (I32, I32) | (F64, F64) | (I64 | U64, I64 | U64) => out.copy_from_slice(x),
        (I32, I64 | U64) => map(x, out, |x: i32| i64::from(x)),
        (I64 | U64, I32) => map(x, out, |x: u64| x as u32),
        (I32, F32) if from != I32 => map(x, out, |x: i32| x as f32),
        (I64, F32) if to == F32 => map(x, out, |x: i64| x as f32),
        (F32, F64) => map(x, out, |x: f32| f64::from(x)),
        (F32, I32) if to == I32 => map(x, out, |x: f32| x as i32),
        (F32, I64) => map(x, out, |x: f32| x as i64),
        (F32, _) => slowly(x, out, to, |x: f32| from_float(x.into(), to)),
        (F64, _) => slowly(x, out, to, |x| from_float(x, to)),
        (I32, _) => slowly(x, out, to, |x: i32| from_integer(x.into(), to)),
        (I64, _) => slowly(x, out, to, |x: i64| from_integer(x.into(), to)),
        _ => slowly(x, out, to, |x: u64| from_integer(x.into(), to)),
    }
}
