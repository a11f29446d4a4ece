//! The Vulkan driver. Kernels are SPIR-V, and take their buffers as device addresses.
#![allow(unsafe_code)]

mod adapter;
mod descriptors;
mod device;
mod heaps;
mod instance;
mod memory;
mod pipeline;
mod quirks;
mod recording;
mod statistics;

use std::sync::Arc;

use ash::vk;
use flowg_compile::{Executable, KernelInfo, Language, Target};
use flowg_ir::Bytes;

use adapter::Adapter;
pub(crate) use adapter::adapters;
use device::Device;

use crate::adapter::Description;
use crate::error::{Error, Result};
use crate::hal::{self, Block, Command, Driver, Limits, Memory, Recording};

/// The most that one allocation holds, unless it is a single buffer.
const BLOCK_BYTES: u64 = 1 << 30;

/// Names the action that a Vulkan result belongs to.
trait Action<T> {
    fn to(self, action: &str) -> Result<T>;
}

impl<T> Action<T> for Result<T, vk::Result> {
    fn to(self, action: &str) -> Result<T> {
        self.map_err(|code| Error::Driver { api: "Vulkan", action: action.into(), cause: format!("{code:?}") })
    }
}

fn no_driver(cause: impl std::fmt::Display) -> Error {
    Error::NoDriver(format!("no Vulkan driver: {cause}; install your GPU's Vulkan driver, or Mesa's lavapipe"))
}

impl hal::Adapter for Adapter {
    fn description(&self) -> Description {
        Description {
            name: self.name(),
            driver: self.driver.clone(),
            kind: self.kind(),
            language: Language::Spirv,
            memory_bytes: Some(self.memory_bytes()),
            pci_address: self.pci_address(),
        }
    }

    fn available_bytes(&self) -> Option<u64> {
        self.heaps.for_models().map(|heap| self.free_bytes(heap)).sum()
    }

    fn target(&self) -> Result<Option<Target>> {
        self.usable()?;
        Ok(Some(self.capabilities.allowed()?.target()))
    }

    fn accepts(&self, target: &Target) -> bool {
        self.capabilities.accept(self.name(), target).is_ok()
    }

    fn wants_check(&self) -> bool {
        self.capabilities.allowed().is_ok_and(|allowed| allowed.wants_check)
    }

    fn statistics(&self, executable: &Executable) -> Result<Vec<Vec<(String, f64)>>> {
        self.usable()?;
        self.capabilities.accept(self.name(), executable.target())?;
        statistics::statistics(self, executable)
    }

    fn open(&self, executable: &Executable) -> Result<Arc<dyn Driver>> {
        self.usable()?;
        self.capabilities.accept(self.name(), executable.target())?;
        Ok(Device::shared(self)?)
    }
}

impl Driver for Device {
    fn name(&self) -> String {
        self.adapter.name()
    }

    fn limits(&self) -> Limits {
        Limits {
            block_bytes: self.adapter.max_allocation.min(BLOCK_BYTES),
            max_groups: self.adapter.properties.limits.max_compute_work_group_count,
            kernels_reach_host: true,
            upload_memory: true,
            unified_memory: self.allowed.unified_memory && self.allowed.prefers_unified_memory,
            longest_submit: self.allowed.longest_submit,
            partial_dispatches: true,
            timestamps: self.timestamp_bits > 0,
            validates: self.adapter.instance.validates(),
            queue_depth: 4,
        }
    }

    fn free_bytes(&self) -> u64 {
        memory::free_bytes(self)
    }

    fn allocate(self: Arc<Self>, bytes: u64, memory: Memory) -> Result<Block> {
        Ok(Arc::new(memory::Buffer::new(&self, bytes, memory)?))
    }

    fn pipeline(self: Arc<Self>, kernel: &KernelInfo, code: &Bytes) -> Result<hal::Pipeline> {
        Ok(Arc::new(pipeline::Pipeline::new(&self, kernel, code, vk::PipelineCreateFlags::empty())?))
    }

    fn record(self: Arc<Self>, commands: &[Command]) -> Result<Box<dyn Recording>> {
        Ok(Box::new(recording::CommandBuffer::new(&self, commands)?))
    }
}
