//! The CUDA driver. Kernels are PTX, and a recording is a graph. It needs NVIDIA's driver at run time, and no toolkit.
#![allow(unsafe_code)]

mod adapter;
mod foreign;
mod memory;
mod module;
mod recording;

use std::ffi::CStr;
use std::sync::Arc;

use cudarc::driver::sys::{self as cu, CUresult};
use flowg_compile::KernelInfo;
use flowg_ir::Bytes;

use adapter::Adapter;
pub(crate) use adapter::adapters;

use crate::cache::DiskCache;
use crate::error::{Error, Result};
use crate::hal::{Block, Command, Driver, Limits, Memory, Pipeline, Recording};

/// Names the action that a result of the driver's belongs to.
trait Action {
    fn to(self, action: &str) -> Result<()>;
}

impl Action for CUresult {
    fn to(self, action: &str) -> Result<()> {
        if self == Self::CUDA_SUCCESS {
            return Ok(());
        }
        let mut text = c"an unknown error".as_ptr();
        // SAFETY: the driver leaves a static string there, or null.
        let text = unsafe {
            let _ = cu::cuGetErrorString(self, &mut text);
            if text.is_null() { c"an unknown error" } else { CStr::from_ptr(text) }
        };
        Err(Error::Driver { api: "CUDA", action: action.into(), cause: text.to_string_lossy().into_owned() })
    }
}

/// A handle of the driver's.
struct Handle<T>(*mut T);

// SAFETY: the driver's API may be called from any thread on which the context is current.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    fn null() -> Self {
        Self(std::ptr::null_mut())
    }
}

/// A card's primary context, which other libraries in the process share, and one stream in it.
struct Device {
    adapter: Adapter,
    context: Handle<cu::CUctx_st>,
    stream: Handle<cu::CUstream_st>,
    cache: DiskCache,
}

/// Keeps a context current on this thread, and then puts back the one that was.
struct Current(std::marker::PhantomData<*mut ()>);

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context when it made `self`.
        let _ = unsafe { cu::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
    }
}

impl Device {
    fn open(adapter: &Adapter) -> Result<Self> {
        const ACTION: &str = "open the device";
        let mut context = Handle::null();
        // SAFETY: the driver listed the device.
        unsafe { cu::cuDevicePrimaryCtxRetain(&mut context.0, adapter.raw) }.to(ACTION)?;
        let mut device = Self { adapter: adapter.clone(), context, stream: Handle::null(), cache: DiskCache::find() };
        let _current = device.enter()?;
        // SAFETY: the context is current.
        unsafe { cu::cuStreamCreate(&mut device.stream.0, cu::CUstream_flags::CU_STREAM_NON_BLOCKING as u32) }
            .to(ACTION)?;
        Ok(device)
    }

    fn enter(&self) -> Result<Current> {
        // SAFETY: the context is retained while `self` lives.
        unsafe { cu::cuCtxPushCurrent_v2(self.context.0) }.to("use the device").map(|()| Current(Default::default()))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: all that was made on the device holds an `Arc` of it, so none is left.
        unsafe {
            if let (Ok(_current), false) = (self.enter(), self.stream.0.is_null()) {
                let _ = cu::cuStreamDestroy_v2(self.stream.0);
            }
            let _ = cu::cuDevicePrimaryCtxRelease_v2(self.adapter.raw);
        }
    }
}

impl Driver for Device {
    fn name(&self) -> String {
        self.adapter.name.clone()
    }

    fn limits(&self) -> Limits {
        Limits {
            block_bytes: 1 << 30,
            max_groups: [i32::MAX as u32, 65_535, 65_535],
            kernels_reach_host: true,
            upload_memory: false,
            unified_memory: false,
            longest_submit: None,
            partial_dispatches: false,
            timestamps: true,
            validates: std::env::var_os("FLOWG_VALIDATE").is_some_and(|value| !value.is_empty() && value != "0"),
            queue_depth: 4,
        }
    }

    fn free_bytes(&self) -> u64 {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the context is current. A failure leaves no memory free.
        let _ = self.enter().map(|_current| unsafe { cu::cuMemGetInfo_v2(&mut free, &mut total) });
        free as u64
    }

    fn allocate(self: Arc<Self>, bytes: u64, memory: Memory) -> Result<Block> {
        Ok(Arc::new(memory::Buffer::new(self, bytes, memory)?))
    }

    fn pipeline(self: Arc<Self>, kernel: &KernelInfo, code: &Bytes) -> Result<Pipeline> {
        Ok(Arc::new(module::Function::new(self, kernel, code)?))
    }

    fn record(self: Arc<Self>, commands: &[Command]) -> Result<Box<dyn Recording>> {
        Ok(Box::new(recording::Graph::new(self, commands)?))
    }
}
