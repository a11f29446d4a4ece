//! Tensors and ports as C sees them.

use std::ffi::{CString, c_char, c_void};

use flowg_io::Datum;
use flowg_ir::{DType, Tensor, Type};

use crate::error::{Result, bad_input, c_string, given, slice, text};

/// An element type: one of the `FLOWG_` constants below.
pub type FlowgDtype = u32;
/// That of a port which is no plain tensor of known rank.
pub const FLOWG_UNKNOWN: FlowgDtype = 0;
/// One byte, 0 or 1.
pub const FLOWG_BOOL: FlowgDtype = 1;
/// `int8_t`
pub const FLOWG_I8: FlowgDtype = 2;
/// `uint8_t`
pub const FLOWG_U8: FlowgDtype = 3;
/// `int16_t`
pub const FLOWG_I16: FlowgDtype = 4;
/// `uint16_t`
pub const FLOWG_U16: FlowgDtype = 5;
/// `int32_t`
pub const FLOWG_I32: FlowgDtype = 6;
/// `uint32_t`
pub const FLOWG_U32: FlowgDtype = 7;
/// `int64_t`
pub const FLOWG_I64: FlowgDtype = 8;
/// `uint64_t`
pub const FLOWG_U64: FlowgDtype = 9;
/// IEEE half precision.
pub const FLOWG_F16: FlowgDtype = 10;
/// The upper half of a `float`.
pub const FLOWG_BF16: FlowgDtype = 11;
/// `float`
pub const FLOWG_F32: FlowgDtype = 12;
/// `double`
pub const FLOWG_F64: FlowgDtype = 13;

#[rustfmt::skip]
const DTYPES: [(FlowgDtype, DType); 13] = [
    (FLOWG_BOOL, DType::Bool), (FLOWG_I8, DType::I8), (FLOWG_U8, DType::U8), (FLOWG_I16, DType::I16),
    (FLOWG_U16, DType::U16), (FLOWG_I32, DType::I32), (FLOWG_U32, DType::U32), (FLOWG_I64, DType::I64),
    (FLOWG_U64, DType::U64), (FLOWG_F16, DType::F16), (FLOWG_BF16, DType::BF16), (FLOWG_F32, DType::F32),
    (FLOWG_F64, DType::F64),
];

/// The bytes of one element of a type; 0 if it is unknown.
#[unsafe(no_mangle)]
pub extern "C" fn flowg_dtype_size(dtype: FlowgDtype) -> usize {
    DTYPES.iter().find(|(code, _)| *code == dtype).map_or(0, |(_, dtype)| dtype.bytes())
}

/// A named tensor whose elements lie in row-major order. As a port it has no data, and a free dimension is -1.
#[repr(C)]
pub struct FlowgTensor {
    /// In UTF-8.
    pub name: *const c_char,
    /// The type of its elements.
    pub dtype: FlowgDtype,
    /// How many dimensions it has.
    pub rank: usize,
    /// Their lengths.
    pub shape: *const i64,
    /// Its elements.
    pub data: *const c_void,
    /// How many bytes those take.
    pub bytes: usize,
}

impl FlowgTensor {
    /// # Safety
    /// Its pointers are null or valid.
    pub(crate) unsafe fn copied(&self) -> Result<(String, Datum)> {
        // SAFETY: as the caller has promised.
        let (name, shape, data) = unsafe {
            let name = given(text(self.name, "an input's name")?, "an input's name")?;
            (
                name,
                slice(self.shape, self.rank, "an input's shape")?,
                slice(self.data.cast::<u8>(), self.bytes, "an input's data")?,
            )
        };
        let refuse = |cause: &dyn std::fmt::Display| bad_input(format!("input {name:?}: {cause}"));
        let (_, dtype) =
            DTYPES.iter().find(|(code, _)| *code == self.dtype).ok_or_else(|| refuse(&"its dtype is unknown"))?;
        let shape = shape.iter().map(|&len| usize::try_from(len)).collect::<std::result::Result<Vec<_>, _>>();
        let tensor = Tensor::from_bytes(*dtype, shape.map_err(|_| refuse(&"a dimension is negative"))?, data.to_vec());
        Ok((name.into(), tensor.map_err(|cause| refuse(&cause))?.into()))
    }
}

/// Some tensors or ports, and the memory that they point to.
#[derive(Default)]
pub struct FlowgTensors {
    views: Vec<FlowgTensor>,
    held: Vec<(CString, Vec<i64>, Vec<u64>)>,
}

impl FlowgTensors {
    pub(crate) fn push(&mut self, name: &str, ty: Option<&Type>, data: &[u8]) {
        let shape = ty.iter().flat_map(|ty| ty.shape()).map(|dim| dim.as_const().unwrap_or(-1)).collect();
        // In words, so that it is aligned for any type.
        let word = |bytes: &[u8]| u64::from_ne_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)));
        let (name, shape, words) = &*self.held.push_mut((c_string(name), shape, data.chunks(8).map(word).collect()));
        let dtype =
            DTYPES.iter().find(|(_, dtype)| Some(*dtype) == ty.map(Type::dtype)).map_or(FLOWG_UNKNOWN, |it| it.0);
        let start = if data.is_empty() { std::ptr::null() } else { words.as_ptr().cast() };
        self.views.push(FlowgTensor {
            name: name.as_ptr(),
            dtype,
            rank: shape.len(),
            shape: shape.as_ptr(),
            data: start,
            bytes: data.len(),
        });
    }
}

/// How many there are; 0 for null.
#[unsafe(no_mangle)]
pub extern "C" fn flowg_tensors_count(tensors: Option<&FlowgTensors>) -> usize {
    tensors.map_or(0, |tensors| tensors.views.len())
}

/// One of them, which lasts as long as they do; null past the last.
#[unsafe(no_mangle)]
pub extern "C" fn flowg_tensors_get(tensors: Option<&FlowgTensors>, index: usize) -> Option<&FlowgTensor> {
    tensors?.views.get(index)
}

/// Frees the outputs of a run. Null is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn flowg_tensors_free(tensors: Option<Box<FlowgTensors>>) {
    drop(tensors);
}
