//! Element types and tensor types.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::op::keywords;
use crate::{Bindings, Dim, Error, ErrorKind, Result};

keywords! {
    /// The type of one element. Data is little-endian.
    DType {
        /// One byte, 0 or 1.
        Bool = "bool",
        /// Signed, 8 bits.
        I8 = "i8",
        /// Unsigned, 8 bits.
        U8 = "u8",
        /// Signed, 16 bits.
        I16 = "i16",
        /// Unsigned, 16 bits.
        U16 = "u16",
        /// Signed, 32 bits.
        I32 = "i32",
        /// Unsigned, 32 bits.
        U32 = "u32",
        /// Signed, 64 bits.
        I64 = "i64",
        /// Unsigned, 64 bits.
        U64 = "u64",
        /// IEEE half precision.
        F16 = "f16",
        /// The upper half of an f32.
        BF16 = "bf16",
        /// IEEE single precision.
        F32 = "f32",
        /// IEEE double precision.
        F64 = "f64",
    }
}

impl DType {
    /// The size of an element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is an integer type; `Bool` is not.
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// Whether this holds negative values: the signed integers and the floats.
    pub fn is_signed(self) -> bool {
        self.is_float() || matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// The numbers that an integer type holds, or 0 and 1 for `bool`.
    pub fn range(self) -> std::ops::RangeInclusive<i128> {
        let bits = if self == Self::Bool { 1 } else { 8 * self.bytes() as u32 };
        if self.is_signed() { -1 << (bits - 1)..=(1 << (bits - 1)) - 1 } else { 0..=(1 << bits) - 1 }
    }
}

impl Serialize for DType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for DType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// An element type and a row-major shape, written `f32[T, 64]`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Type {
    dtype: DType,
    shape: Vec<Dim>,
}

impl Type {
    /// A type from anything that yields dimensions.
    pub fn new<D: Into<Dim>>(dtype: DType, shape: impl IntoIterator<Item = D>) -> Self {
        Self { dtype, shape: shape.into_iter().map(Into::into).collect() }
    }

    /// A type of rank 0.
    pub fn scalar(dtype: DType) -> Self {
        Self { dtype, shape: Vec::new() }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[Dim] {
        &self.shape
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn elements(&self) -> Dim {
        self.shape.iter().product()
    }

    /// The number of elements, if the shape names no symbol.
    pub fn static_elements(&self) -> Option<usize> {
        self.static_shape()?.into_iter().try_fold(1, usize::checked_mul)
    }

    /// The lengths, if they name no symbol.
    pub fn static_shape(&self) -> Option<Vec<usize>> {
        self.shape().iter().map(|dim| usize::try_from(dim.as_const()?).ok()).collect()
    }

    /// The same shape with another element type.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, shape: self.shape.clone() }
    }

    /// The same type with `f` applied to each dimension.
    pub fn map_dims(&self, f: impl FnMut(&Dim) -> Dim) -> Self {
        Self::new(self.dtype, self.shape.iter().map(f))
    }

    /// The concrete shape. Fails if an axis is negative or the size in bytes overflows.
    pub fn eval(&self, bindings: &Bindings) -> Result<Vec<usize>> {
        let fail = |cause: String| Error::new(ErrorKind::Dimension, self, cause);
        let mut shape = Vec::with_capacity(self.rank());
        for dim in &self.shape {
            let length = dim.eval(bindings)?;
            shape.push(usize::try_from(length).map_err(|_| fail(format!("an axis has length {length}")))?);
        }
        match checked_elements(&shape) {
            Some(_) => Ok(shape),
            None => Err(fail("the number of elements overflows".into())),
        }
    }
}

/// The number of elements, if every stride and the size in bytes of any element type fit an `i64`.
pub(crate) fn checked_elements(shape: &[usize]) -> Option<usize> {
    let bound = shape.iter().try_fold(8usize, |product, &length| product.checked_mul(length.max(1)))?;
    isize::try_from(bound).ok().map(|_| shape.iter().product())
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
