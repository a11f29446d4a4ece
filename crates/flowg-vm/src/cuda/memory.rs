//! Allocations on the card, and pinned ones on the host. One space of addresses spans both.

use std::ptr::NonNull;
use std::sync::Arc;

use cudarc::driver::sys as cu;

use super::{Action, Device};
use crate::error::{Error, Result, size};
use crate::hal::{self, Driver, Mapping, Memory, Span};

pub(super) struct Buffer {
    pub(super) device: Arc<Device>,
    address: u64,
    bytes: u64,
    mapping: Option<Mapping>,
    /// What keeps it, if it is another library's.
    owner: Option<Box<dyn Send + Sync>>,
}

pub(super) fn address(span: &Span) -> u64 {
    span.buffer::<Buffer>().expect("a driver is given only its own blocks").address + span.offset
}

impl Buffer {
    pub(super) fn lent(device: Arc<Device>, address: u64, bytes: u64, owner: Box<dyn Send + Sync>) -> Self {
        Self { device, address, bytes, mapping: None, owner: Some(owner) }
    }

    pub(super) fn new(device: Arc<Device>, bytes: u64, memory: Memory) -> Result<Self> {
        let (_current, action) = (device.enter()?, format!("allocate {}", size(bytes)));
        let mut buffer = Self { device, address: 0, bytes, mapping: None, owner: None };
        if memory == Memory::Device {
            // SAFETY: the context is current.
            return match unsafe { cu::cuMemAlloc_v2(&mut buffer.address, bytes as usize) } {
                cu::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::TooLarge {
                    device: buffer.device.name(),
                    needed: size(bytes),
                    free: buffer.device.free_bytes(),
                }),
                result => result.to(&action).map(|()| buffer),
            };
        }
        let mut start = std::ptr::null_mut();
        // SAFETY: the context is current. The new pages are the mapping's alone until the buffer is dropped.
        unsafe {
            cu::cuMemHostAlloc(&mut start, bytes as usize, cu::CU_MEMHOSTALLOC_DEVICEMAP).to(&action)?;
            buffer.mapping = NonNull::new(start.cast()).map(|start| Mapping::new(start, bytes as usize));
            cu::cuMemHostGetDevicePointer_v2(&mut buffer.address, start, 0).to(&action)?;
        }
        Ok(buffer)
    }
}

impl hal::Buffer for Buffer {
    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn mapping(&self) -> Option<&Mapping> {
        self.mapping.as_ref()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let (None, Ok(_current)) = (&self.owner, self.device.enter()) else { return };
        // SAFETY: a recording's owner keeps its blocks until its submits have ended; address zero may be freed.
        let _ = unsafe {
            match &self.mapping {
                Some(mapping) => cu::cuMemFreeHost(mapping.start().cast()),
                None => cu::cuMemFree_v2(self.address),
            }
        };
    }
}
