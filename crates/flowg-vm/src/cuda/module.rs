//! Kernels: PTX that the driver compiles, and its machine code, which is cached on disk.

use std::ffi::{CStr, CString, c_void};
use std::sync::Arc;

use cudarc::driver::sys::{self as cu, CUfunction_attribute as Attribute, CUjit_option};
use flowg_compile::KernelInfo;

use super::{Action, Device, Handle};
use crate::error::{Error, Result};

pub(super) struct Function {
    device: Arc<Device>,
    module: Handle<cu::CUmod_st>,
    pub(super) raw: Handle<cu::CUfunc_st>,
    pub(super) threads: u32,
    pub(super) shared_bytes: u32,
    /// Whether it waits by itself for the kernel before it.
    pub(super) has_dependent_launch: bool,
}

/// The machine code of some PTX, for the current context.
fn assemble(ptx: &[u8], action: &str) -> Result<Vec<u8>> {
    let (mut ptx, mut log) = ([ptx, &[0]].concat(), vec![0u8; 2048]);
    let mut options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), std::ptr::without_provenance_mut(log.len() - 1)];
    let (mut link, mut image, mut len) = (std::ptr::null_mut(), std::ptr::null_mut(), 0);
    // SAFETY: the options, the log and the text outlive the link, and its image is copied before it is destroyed.
    let assembled = unsafe {
        cu::cuLinkCreate_v2(2, options.as_mut_ptr(), values.as_mut_ptr(), &mut link).to(action)?;
        let (kind, text, none) = (cu::CUjitInputType::CU_JIT_INPUT_PTX, ptx.as_mut_ptr().cast(), std::ptr::null_mut());
        let added = cu::cuLinkAddData_v2(link, kind, text, ptx.len(), c"kernel".as_ptr(), 0, none, none.cast());
        let completed = added.to(action).and_then(|()| cu::cuLinkComplete(link, &mut image, &mut len).to(action));
        let assembled = completed.map(|()| std::slice::from_raw_parts(image.cast::<u8>(), len).to_vec());
        let _ = cu::cuLinkDestroy(link);
        assembled
    };
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
    assembled.map_err(|error| match error {
        Error::Driver { api, action, cause } => {
            Error::Driver { api, action, cause: format!("{cause}: {}", log.trim()) }
        }
        other => other,
    })
}

impl Function {
    pub(super) fn new(device: Arc<Device>, kernel: &KernelInfo, ptx: &[u8]) -> Result<Self> {
        const WAIT: &[u8] = b"griddepcontrol.wait";
        let (_current, action) = (device.enter()?, format!("compile kernel {}", kernel.name));
        let head = [device.adapter.compute_capability, device.adapter.driver_version as u32].map(u32::to_le_bytes);
        let key = blake3::Hasher::new().update(&head.concat()).update(ptx).finalize();
        let image = match device.cache.read(key) {
            Some(image) => image,
            None => assemble(ptx, &action).inspect(|image| device.cache.write(key, image))?,
        };
        let name =
            CString::new(&*kernel.name).map_err(|_| Error::Plan(format!("kernel {:?} has a bad name", kernel.name)))?;
        let mut function = Self {
            device,
            module: Handle::null(),
            raw: Handle::null(),
            threads: kernel.threads,
            shared_bytes: kernel.shared_bytes,
            has_dependent_launch: ptx.windows(WAIT.len()).rev().any(|text| text == WAIT),
        };
        // SAFETY: the context is current, and the image is the driver's own, behind a checksum if it was cached.
        unsafe {
            cu::cuModuleLoadData(&mut function.module.0, image.as_ptr().cast()).to(&action)?;
            cu::cuModuleGetFunction(&mut function.raw.0, function.module.0, name.as_ptr()).to(&action)?;
            let most = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            cu::cuFuncSetAttribute(function.raw.0, most, kernel.shared_bytes as i32).to(&action)?;
        }
        Ok(function)
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        if let (Ok(_current), false) = (self.device.enter(), self.module.0.is_null()) {
            // SAFETY: a recording's owner keeps its pipelines until its submits have ended.
            let _ = unsafe { cu::cuModuleUnload(self.module.0) };
        }
    }
}
