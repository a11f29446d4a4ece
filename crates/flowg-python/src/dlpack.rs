//! Tensors that may lie on a device, and DLPack, by which they pass to and from other libraries.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use flowg_ir::{DType, Tensor};
use flowg_runtime::{AnyTensor, DeviceTensor};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::arrays::{self, Lent};
use crate::errors::{Failure, Result};

const UNUSED: &CStr = c"dltensor";
const USED: &CStr = c"used_dltensor";
/// Values of `DLDeviceType`.
const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;

/// `DLManagedTensor`, with the fields of its `DLTensor` first.
#[repr(C)]
struct Managed {
    data: *mut u8,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
}

/// Its `DLDataTypeCode` and its bits.
fn code_of(dtype: DType) -> (u8, u8) {
    let code = match dtype {
        DType::Bool => 6,
        DType::BF16 => 4,
        _ if dtype.is_float() => 2,
        _ => u8::from(!dtype.is_signed()),
    };
    (code, 8 * dtype.bytes() as u8)
}

fn contiguous_strides(shape: &[usize]) -> Vec<i64> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as i64).collect()
}

/// A tensor that another library has handed over.
struct Taken(NonNull<Managed>);

// SAFETY: DLPack lets any thread call the deleter, and nothing else is done with the pointer after `import`.
unsafe impl Send for Taken {}
// SAFETY: as above.
unsafe impl Sync for Taken {}

impl Drop for Taken {
    fn drop(&mut self) {
        // SAFETY: the capsule was renamed, so this is the one call of the deleter.
        unsafe { self.0.as_ref().deleter.into_iter().for_each(|delete| delete(self.0.as_ptr())) }
    }
}

/// Appends the elements of a strided view.
///
/// # Safety
/// Each element that the `axes`, which are lengths and strides, reach from `start` must be readable.
unsafe fn gather(start: *const u8, axes: &[(usize, i64)], size: usize, out: &mut Vec<u8>) {
    // SAFETY: the caller's promise covers each of these elements.
    unsafe {
        match axes {
            [] => out.extend_from_slice(std::slice::from_raw_parts(start, size)),
            [(len, stride), rest @ ..] => (0..*len as isize)
                .for_each(|index| gather(start.offset(index * *stride as isize * size as isize), rest, size, out)),
        }
    }
}

fn import(capsule: &Bound<'_, PyCapsule>) -> Result<AnyTensor> {
    let pointer = capsule.pointer_checked(Some(UNUSED))?.cast::<Managed>();
    // SAFETY: a capsule of that name holds such a structure, and the new name is static and passes the duty to delete it.
    let (managed, owner) = unsafe {
        ffi::PyCapsule_SetName(capsule.as_ptr(), USED.as_ptr());
        (pointer.as_ref(), Taken(pointer))
    };
    let dtype = DType::ALL.iter().find(|&&dtype| code_of(dtype) == (managed.code, managed.bits) && managed.lanes == 1);
    let dtype = *dtype.ok_or_else(|| Failure::Input("flowg has no tensors of its element type".into()))?;
    let numbers = |start: *const i64| {
        // SAFETY: each has a number for every axis, unless it is null.
        (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, managed.rank as usize) })
    };
    let shape: Vec<_> = numbers(managed.shape).unwrap_or_default().iter().map(|&len| len as usize).collect();
    let (usual, count) = (contiguous_strides(&shape), shape.iter().product::<usize>());
    let axes: Vec<_> = shape.iter().copied().zip(numbers(managed.strides).unwrap_or(&usual).iter().copied()).collect();
    let is_contiguous =
        count == 0 || axes.iter().zip(&usual).all(|(&(len, stride), &usual)| len == 1 || stride == usual);
    if managed.data.is_null() && count > 0 {
        return Err(Failure::Input("it has a shape, and no elements in memory".into()));
    }
    let start = managed.data.wrapping_add(managed.byte_offset as usize);
    // SAFETY: the structure describes memory that lasts until its deleter is called, which only dropping `owner` does.
    unsafe {
        let bytes = match (managed.device, is_contiguous) {
            ([CPU | PINNED, _], true) => Lent::bytes(start, count * dtype.bytes(), owner),
            ([CPU | PINNED, _], false) => {
                let mut bytes = Vec::new();
                bytes
                    .try_reserve_exact(count.saturating_mul(dtype.bytes()))
                    .map_err(|cause| Failure::Other(cause.to_string()))?;
                gather(start, &axes, dtype.bytes(), &mut bytes);
                bytes.into()
            }
            ([CUDA, ordinal], true) => {
                let tensor = DeviceTensor::from_cuda((ordinal as usize, start as u64), dtype, shape, Box::new(owner));
                return Ok(AnyTensor::Device(tensor.map_err(flowg_runtime::Error::from)?));
            }
            ([CUDA, _], false) => return Err(Failure::Input("a tensor on a CUDA device must be contiguous".into())),
            ([kind, _], _) => {
                return Err(Failure::Input(format!(
                    "it lies on a device of DLPack's type {kind}; copy it to the host"
                )));
            }
        };
        Ok(Tensor::from_bytes(dtype, shape, bytes)?.into())
    }
}

/// A tensor that is handed to another library, which sees its first field.
#[repr(C)]
struct Given {
    managed: Managed,
    _sizes: Vec<i64>,
    _memory: (Option<DeviceTensor>, Vec<u8>),
}

unsafe extern "C" fn delete_given(managed: *mut Managed) {
    // SAFETY: it is the first field of a boxed `Given`, whose deleter is called once.
    drop(unsafe { Box::from_raw(managed.cast::<Given>()) });
}

unsafe extern "C" fn delete_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: while it has this name, nobody else has taken what it holds.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) == 1 {
            delete_given(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}

#[pyclass(frozen, module = "flowg._native")]
pub(crate) struct Resident(pub(crate) AnyTensor);

impl Resident {
    fn on_cuda(&self) -> Option<(&DeviceTensor, (usize, u64))> {
        let AnyTensor::Device(tensor) = &self.0 else { return None };
        Some((tensor, tensor.cuda_address()?))
    }

    fn to_host(&self, py: Python<'_>) -> Result<Tensor> {
        Ok(py.detach(|| self.0.to_host()).map_err(flowg_runtime::Error::from)?)
    }
}

#[pymethods]
impl Resident {
    #[new]
    fn new(capsule: &Bound<'_, PyCapsule>) -> Result<Self> {
        import(capsule).map(Self)
    }

    #[getter]
    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        arrays::numpy_name(self.0.dtype())
    }

    /// The number of its CUDA device, if it lies on one.
    #[getter]
    fn cuda(&self) -> Option<usize> {
        self.on_cuda().map(|(_, (ordinal, _))| ordinal)
    }

    fn numpy<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        Ok(arrays::to_python(py, self.to_host(py)?.into())?)
    }

    /// Its own memory on a CUDA device, unless it is wanted `on_host`; otherwise a copy on the host.
    fn capsule<'py>(&self, py: Python<'py>, on_host: bool) -> Result<Bound<'py, PyCapsule>> {
        let (data, device, memory) = match self.on_cuda().filter(|_| !on_host) {
            Some((tensor, (ordinal, address))) => {
                (address as *mut u8, [CUDA, ordinal as i32], (Some(tensor.clone()), vec![]))
            }
            None => {
                let mut bytes = self.to_host(py)?.into_vec();
                (bytes.as_mut_ptr(), [CPU, 0], (None, bytes))
            }
        };
        let (shape, (code, bits)) = (self.0.shape(), code_of(self.0.dtype()));
        let sizes: Vec<_> = shape.iter().map(|&len| len as i64).chain(contiguous_strides(shape)).collect();
        let managed = Managed {
            data,
            device,
            rank: shape.len() as i32,
            code,
            bits,
            lanes: 1,
            shape: sizes.as_ptr(),
            strides: sizes[shape.len()..].as_ptr(),
            byte_offset: 0,
            context: std::ptr::null_mut(),
            deleter: Some(delete_given),
        };
        let given = NonNull::from(Box::leak(Box::new(Given { managed, _sizes: sizes, _memory: memory })));
        // SAFETY: the structure lives until either its taker or the capsule's destructor deletes it.
        Ok(unsafe { PyCapsule::new_with_pointer_and_destructor(py, given.cast(), UNUSED, Some(delete_unused)) }?)
    }
}
