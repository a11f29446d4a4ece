//! Tensors that pass to and from other libraries in the process, which share a card's primary context with flowg.

use std::sync::Arc;

use cudarc::driver::sys as cu;
use flowg_ir::DType;

use super::memory::{Buffer, address};
use super::{Action, adapters};
use crate::DeviceTensor;
use crate::error::{Error, Result};
use crate::hal::{Block, Span};

impl DeviceTensor {
    /// The number of its CUDA device and its address there, if it lies on one. Its elements are complete and contiguous.
    pub fn cuda_address(&self) -> Option<(usize, u64)> {
        self.span.buffer::<Buffer>().map(|buffer| (buffer.device.adapter.ordinal, address(&self.span)))
    }

    /// A view of memory on the CUDA device of that number. It first waits for all the work that is queued on that device.
    ///
    /// # Safety
    /// While `owner` lives, `address` must be that of so many contiguous elements on that device.
    pub unsafe fn from_cuda(
        (ordinal, address): (usize, u64),
        dtype: DType,
        shape: Vec<usize>,
        owner: Box<dyn Send + Sync>,
    ) -> Result<Self> {
        let device = match super::adapter::opened(ordinal) {
            Some(device) => device,
            None => {
                let missing = || Error::Input(format!("there is no cuda:{ordinal}"));
                adapters()?.into_iter().find(|adapter| adapter.ordinal == ordinal).ok_or_else(missing)?.device()?
            }
        };
        // SAFETY: the context is current.
        device.enter().and_then(|_current| unsafe { cu::cuCtxSynchronize() }.to("wait for a tensor"))?;
        let bytes = (shape.iter().product::<usize>() * dtype.bytes()) as u64;
        let block: Block = Arc::new(Buffer::lent(device.clone(), address, bytes, owner));
        Ok(Self { driver: device, span: Span::whole(&block), dtype, shape })
    }
}
