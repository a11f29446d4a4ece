//! Tensors in host memory.

use half::{bf16, f16};

use crate::types::checked_elements;
use crate::{Bytes, DType, Error, Result, Type};

/// A dense, row-major, little-endian tensor.
///
/// ```
/// let tensor = flowg_ir::Tensor::from_i32([2, 2], &[1, 2, 3, 4])?;
/// assert_eq!(tensor.to_f32(), [1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), flowg_ir::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Bytes,
}

impl Tensor {
    /// A tensor over bytes, whose length must match the shape.
    pub fn from_bytes(dtype: DType, shape: impl Into<Vec<usize>>, bytes: impl Into<Bytes>) -> Result<Self> {
        let (shape, bytes) = (shape.into(), bytes.into());
        let cause = match checked_elements(&shape).map(|count| count * dtype.bytes()) {
            Some(needed) if needed == bytes.len() => return Ok(Self { dtype, shape, bytes }),
            Some(needed) => format!("it needs {needed} bytes, but {} were given", bytes.len()),
            None => "the number of elements overflows".into(),
        };
        Err(Error::invalid(format!("tensor {dtype}{shape:?}"), cause))
    }

    /// Its bytes, which are copied unless nothing else shares them.
    pub fn into_vec(self) -> Vec<u8> {
        self.bytes.into_vec()
    }

    /// An f32 tensor.
    pub fn from_f32(shape: impl Into<Vec<usize>>, values: &[f32]) -> Result<Self> {
        Self::from_bytes(DType::F32, shape, values.iter().flat_map(|v| v.to_le_bytes()).collect::<Vec<_>>())
    }

    /// An i32 tensor.
    pub fn from_i32(shape: impl Into<Vec<usize>>, values: &[i32]) -> Result<Self> {
        Self::from_bytes(DType::I32, shape, values.iter().flat_map(|v| v.to_le_bytes()).collect::<Vec<_>>())
    }

    /// An i64 tensor.
    pub fn from_i64(shape: impl Into<Vec<usize>>, values: &[i64]) -> Result<Self> {
        Self::from_bytes(DType::I64, shape, values.iter().flat_map(|v| v.to_le_bytes()).collect::<Vec<_>>())
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type and the shape.
    pub fn ty(&self) -> Type {
        Type::new(self.dtype, self.shape.iter().copied())
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.bytes.len() / self.dtype.bytes()
    }

    /// The stored elements.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub(crate) fn into_bytes(self) -> Bytes {
        self.bytes
    }

    /// The elements, converted to f32.
    pub fn to_f32(&self) -> Vec<f32> {
        self.values().map(|value| value as f32).collect()
    }

    /// The elements, converted to i32 by truncating and saturating.
    pub fn to_i32(&self) -> Vec<i32> {
        self.values().map(|value| value as i32).collect()
    }

    /// The elements, converted to i64 by truncating and saturating. Integers that fit are exact.
    pub fn to_i64(&self) -> Vec<i64> {
        if self.dtype.is_float() {
            return self.values().map(|value| value as i64).collect();
        }
        let exact = |element| i64::try_from(read_int(self.dtype, element)).unwrap_or(i64::MAX);
        self.bytes.chunks_exact(self.dtype.bytes()).map(exact).collect()
    }

    /// The elements, converted to f64.
    pub fn to_f64(&self) -> Vec<f64> {
        self.values().collect()
    }

    fn values(&self) -> impl Iterator<Item = f64> {
        self.bytes.chunks_exact(self.dtype.bytes()).map(|element| read_float(self.dtype, element))
    }
}

#[inline]
fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().expect("an element is whole")
}

/// The integer or boolean at the start of `bytes`; a float gives its bits.
#[inline]
pub(crate) fn read_int(dtype: DType, bytes: &[u8]) -> i128 {
    match dtype {
        DType::Bool => (bytes[0] != 0).into(),
        DType::I8 => (bytes[0] as i8).into(),
        DType::U8 => bytes[0].into(),
        DType::I16 => i16::from_le_bytes(array(bytes)).into(),
        DType::U16 | DType::F16 | DType::BF16 => u16::from_le_bytes(array(bytes)).into(),
        DType::I32 => i32::from_le_bytes(array(bytes)).into(),
        DType::U32 | DType::F32 => u32::from_le_bytes(array(bytes)).into(),
        DType::I64 => i64::from_le_bytes(array(bytes)).into(),
        DType::U64 | DType::F64 => u64::from_le_bytes(array(bytes)).into(),
    }
}

/// The element at the start of `bytes`, as a float.
#[inline]
pub(crate) fn read_float(dtype: DType, bytes: &[u8]) -> f64 {
    match dtype {
        DType::F16 => f16::from_le_bytes(array(bytes)).to_f64(),
        DType::BF16 => bf16::from_le_bytes(array(bytes)).to_f32().into(),
        DType::F32 => f32::from_le_bytes(array(bytes)).into(),
        DType::F64 => f64::from_le_bytes(array(bytes)),
        _ => read_int(dtype, bytes) as f64,
    }
}
