//! NumPy's arrays as tensors, and back. Neither way copies them.
#![allow(unsafe_code)]

use std::sync::Arc;

use flowg_io::{Datum, Narrow};
use flowg_ir::{Bytes, DType, Tensor};
use numpy::{PyArray1, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::errors::{Failure, Result};

/// Each element type with its name in NumPy or `ml_dtypes`, and its kind where NumPy itself has it.
const PLAIN: [(DType, &str, u8); 13] = [
    (DType::F32, "float32", b'f'),
    (DType::I64, "int64", b'i'),
    (DType::I32, "int32", b'i'),
    (DType::F16, "float16", b'f'),
    (DType::F64, "float64", b'f'),
    (DType::Bool, "bool", b'b'),
    (DType::U8, "uint8", b'u'),
    (DType::I8, "int8", b'i'),
    (DType::I16, "int16", b'i'),
    (DType::U16, "uint16", b'u'),
    (DType::U32, "uint32", b'u'),
    (DType::U64, "uint64", b'u'),
    (DType::BF16, "bfloat16", 0),
];
const NARROW: [(Narrow, &str); 10] = [
    (Narrow::F8E4M3, "float8_e4m3fn"),
    (Narrow::F8E4M3Uz, "float8_e4m3fnuz"),
    (Narrow::F8E5M2, "float8_e5m2"),
    (Narrow::F8E5M2Uz, "float8_e5m2fnuz"),
    (Narrow::F8E8M0, "float8_e8m0fnu"),
    (Narrow::F4E2M1, "float4_e2m1fn"),
    (Narrow::I4, "int4"),
    (Narrow::U4, "uint4"),
    (Narrow::I2, "int2"),
    (Narrow::U2, "uint2"),
];

pub(crate) fn numpy_name(dtype: DType) -> &'static str {
    PLAIN.iter().find(|plain| plain.0 == dtype).map_or("void", |plain| plain.1)
}

/// Another library's memory, and what keeps it alive.
pub(crate) struct Lent<T> {
    start: usize,
    len: usize,
    _owner: T,
}

impl<T: Send + Sync + 'static> Lent<T> {
    /// # Safety
    /// While `owner` lives, so many bytes from `start` on must be readable. Python's rule is that nobody writes an array
    /// which another thread is using; flowg copies any input that it keeps after a call.
    pub(crate) unsafe fn bytes(start: *const u8, len: usize, owner: T) -> Bytes {
        if len == 0 {
            Vec::new().into()
        } else {
            Bytes::lent(Arc::new(Self { start: start as usize, len, _owner: owner }))
        }
    }
}

impl<T> AsRef<[u8]> for Lent<T> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the caller of `bytes` has promised this, and the owner is here.
        unsafe { std::slice::from_raw_parts(self.start as *const u8, self.len) }
    }
}

fn element(descriptor: &Bound<'_, PyArrayDescr>) -> Result<Option<(DType, Option<Narrow>)>> {
    let (kind, size) = (descriptor.kind(), descriptor.itemsize());
    if let Some(plain) = PLAIN.iter().find(|plain| plain.2 == kind && plain.0.bytes() == size) {
        return Ok(Some((plain.0, None)));
    }
    let name: String = descriptor.getattr(intern!(descriptor.py(), "name"))?.extract()?;
    let plain = PLAIN.iter().find(|plain| plain.1 == name).map(|plain| (plain.0, None));
    Ok(plain.or(NARROW.iter().find(|narrow| narrow.1 == name).map(|narrow| (DType::U8, Some(narrow.0)))))
}

/// A view of `object`, if it is a contiguous array in the machine's byte order, of a type that flowg has.
pub(crate) fn borrowed(object: &Bound<'_, PyAny>) -> Result<Option<Datum>> {
    let Ok(array) = object.cast_exact::<PyUntypedArray>() else { return Ok(None) };
    let descriptor = array.dtype();
    let is_plain = array.is_c_contiguous() && descriptor.is_native_byteorder() != Some(false);
    let Some((dtype, narrow)) = element(&descriptor)?.filter(|_| is_plain) else { return Ok(None) };
    // SAFETY: a contiguous array has these bytes, and cannot be resized while another reference to it lives.
    let bytes = unsafe {
        Lent::bytes((*array.as_array_ptr()).fields.data.cast(), array.len() * dtype.bytes(), array.clone().unbind())
    };
    let tensor = Tensor::from_bytes(dtype, array.shape(), bytes)?;
    Ok(Some(match narrow {
        Some(narrow) => Datum::Narrow(narrow, tensor),
        None => tensor.into(),
    }))
}

/// The same for an array that the package has put in that form.
pub(crate) fn tensor(object: &Bound<'_, PyAny>) -> Result<Tensor> {
    match borrowed(object)? {
        Some(Datum::Tensor(tensor)) => Ok(tensor),
        _ => Err(Failure::Input(format!("flowg has no tensors of {}", object.getattr("dtype")?))),
    }
}

pub(crate) fn array<'py>(py: Python<'py>, tensor: Tensor, dtype: &str) -> PyResult<Bound<'py, PyAny>> {
    let shape = pyo3::types::PyTuple::new(py, tensor.shape())?;
    let bytes = PyArray1::from_vec(py, tensor.into_vec());
    py.get_type::<PyUntypedArray>().call1((shape, dtype, bytes))
}

/// An array, a list of them for a sequence, or `None`.
pub(crate) fn to_python(py: Python<'_>, datum: Datum) -> PyResult<Bound<'_, PyAny>> {
    let plain = |tensor: Tensor| {
        let name = numpy_name(tensor.dtype());
        array(py, tensor, name)
    };
    match datum {
        Datum::Tensor(tensor) => plain(tensor),
        Datum::Narrow(narrow, codes) => {
            array(py, codes, NARROW.iter().find(|it| it.0 == narrow).map_or("void", |it| it.1))
        }
        Datum::Sequence(tensors) => {
            Ok(PyList::new(py, tensors.into_iter().map(plain).collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
        Datum::Optional(Some(inner)) => to_python(py, *inner),
        _ => Ok(py.None().into_bound(py)),
    }
}
