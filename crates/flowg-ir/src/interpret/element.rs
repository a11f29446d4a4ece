//! Reading and writing the elements of tensors of any type.

use std::ops::Range;

use half::{bf16, f16};

use crate::tensor::{read_float, read_int};
use crate::{Codec, DType};

/// A borrowed tensor. Only [`View::read`] understands an encoded one.
pub(super) struct View<'a> {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: &'a [u8],
    pub codec: Option<&'a Codec>,
}

impl<'a> View<'a> {
    #[inline]
    pub(super) fn element(&self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.dtype.bytes()..][..self.dtype.bytes()]
    }

    #[inline]
    pub(super) fn float(&self, index: usize) -> f64 {
        read_float(self.dtype, self.element(index))
    }

    #[inline]
    pub(super) fn int(&self, index: usize) -> i128 {
        read_int(self.dtype, self.element(index))
    }

    /// A run of elements as floats. If the tensor is encoded, the run must be whole blocks.
    pub(super) fn read(&self, range: Range<usize>) -> Vec<f64> {
        let Some(codec) = self.codec else { return range.map(|index| self.float(index)).collect() };
        let offset = |element| element / codec.block() * codec.bytes();
        codec.decode(&self.bytes[offset(range.start)..offset(range.end)]).into_iter().map(f64::from).collect()
    }

    /// The number of elements in the axes before `axis`, in it, and after it.
    pub(super) fn around(&self, axis: usize) -> (usize, usize, usize) {
        (self.shape[..axis].iter().product(), self.shape[axis], self.shape[axis + 1..].iter().product())
    }
}

/// Zeroed memory for a tensor. Its pages cost nothing until they are written.
pub(super) fn zeroed(dtype: DType, shape: &[usize]) -> Result<Vec<u8>, String> {
    let bytes = shape.iter().product::<usize>() * dtype.bytes();
    // `vec!` aborts when memory runs out, so the allocator is asked first.
    let mut probe = Vec::<u8>::new();
    probe
        .try_reserve_exact(bytes)
        .map_err(|_| format!("{dtype}{shape:?} needs {bytes} bytes, more than the host has"))?;
    drop(std::hint::black_box(probe));
    Ok(vec![0; bytes])
}

/// Stores an integer: wrapped into an integer type, rounded into a float type.
#[inline]
pub(crate) fn write_int(dtype: DType, value: i128, out: &mut [u8]) {
    match dtype {
        DType::Bool => out[0] = (value != 0).into(),
        DType::F32 => out.copy_from_slice(&(value as f32).to_le_bytes()),
        DType::F16 | DType::BF16 | DType::F64 => write_float(dtype, value as f64, out),
        _ => out.copy_from_slice(&value.to_le_bytes()[..dtype.bytes()]),
    }
}

/// Stores a float: rounded into a float type, truncated and saturated into an integer type.
#[inline]
pub(crate) fn write_float(dtype: DType, value: f64, out: &mut [u8]) {
    match dtype {
        DType::F32 => out.copy_from_slice(&(value as f32).to_le_bytes()),
        DType::F64 => out.copy_from_slice(&value.to_le_bytes()),
        DType::F16 => out.copy_from_slice(&f16::from_f32(round_to_odd(value)).to_le_bytes()),
        DType::BF16 => out.copy_from_slice(&bf16::from_f32(round_to_odd(value)).to_le_bytes()),
        DType::Bool => out[0] = (value != 0.0).into(),
        _ => {
            let (low, high) = int_range(dtype);
            out.copy_from_slice(&(value as i128).clamp(low, high).to_le_bytes()[..dtype.bytes()]);
        }
    }
}

/// Narrows so that rounding again, to fewer bits, gives what rounding once would have.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if !nearest.is_finite() || f64::from(nearest) == value {
        return nearest;
    }
    let towards_zero = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(towards_zero | 1)
}

/// The least and greatest value of an integer type or of `Bool`.
pub(crate) fn int_range(dtype: DType) -> (i128, i128) {
    let bits = if dtype == DType::Bool { 1 } else { 8 * dtype.bytes() };
    if dtype.is_signed() { (-1 << (bits - 1), (1 << (bits - 1)) - 1) } else { (0, (1 << bits) - 1) }
}
