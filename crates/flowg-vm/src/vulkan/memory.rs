//! Allocations of device memory.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ash::vk;
use ash::vk::MemoryPropertyFlags as Flags;

use super::Action;
use super::device::Device;
use crate::error::{Result, size};
use crate::hal::{self, Mapping, Memory, Span};

/// The best of the memory types in the mask `allowed`. Drivers list faster types first.
fn memory_type(device: &Device, memory: Memory, allowed: u32) -> Option<usize> {
    let mapped = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
    let wishes = match memory {
        Memory::Device => [Flags::DEVICE_LOCAL, Flags::empty()],
        Memory::Host => [mapped | Flags::HOST_CACHED, mapped],
        Memory::Upload => [mapped | Flags::DEVICE_LOCAL, mapped],
    };
    let types = device.adapter.memory.memory_types_as_slice();
    wishes.into_iter().find_map(|wish| {
        (0..types.len()).find(|&index| allowed >> index & 1 == 1 && types[index].property_flags.contains(wish))
    })
}

pub(super) fn free_bytes(device: &Device) -> u64 {
    let memory = &device.adapter.memory;
    let heap = memory_type(device, Memory::Device, u32::MAX).map_or(0, |index| memory.memory_types[index].heap_index);
    let unallocated = memory.memory_heaps[heap as usize].size.saturating_sub(device.allocated.load(Ordering::Relaxed));
    device.adapter.free_bytes(heap as usize).unwrap_or(unallocated).min(unallocated)
}

/// One allocation, with one Vulkan buffer over all of it.
pub(super) struct Buffer {
    device: Arc<Device>,
    memory: vk::DeviceMemory,
    mapping: Option<Mapping>,
    counted: u64,
    bytes: u64,
    pub(super) raw: vk::Buffer,
    pub(super) address: u64,
}

fn own(span: &Span) -> &Buffer {
    span.buffer().expect("a driver is given only its own blocks")
}

pub(super) fn raw(span: &Span) -> vk::Buffer {
    own(span).raw
}

pub(super) fn address(span: &Span) -> u64 {
    own(span).address + span.offset
}

impl hal::Buffer for Buffer {
    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn mapping(&self) -> Option<&Mapping> {
        self.mapping.as_ref()
    }
}

impl Buffer {
    /// Memory that kernels read `image` from, which is not empty.
    pub(super) fn holding(device: &Arc<Device>, image: &[u8]) -> Result<Self> {
        let buffer = Self::new(device, image.len() as u64, Memory::Upload)?;
        let start = buffer.mapping.as_ref().expect("it is mapped").start();
        // SAFETY: the mapping is as long as the image, and nothing else knows of it yet.
        unsafe { start.copy_from_nonoverlapping(image.as_ptr(), image.len()) };
        Ok(buffer)
    }

    pub(super) fn new(device: &Arc<Device>, bytes: u64, kind: Memory) -> Result<Self> {
        if bytes > device.adapter.max_allocation {
            let cause = format!(
                "one allocation of {} passes its limit of {}",
                size(bytes),
                size(device.adapter.max_allocation)
            );
            return Err(device.adapter.unsupported(cause));
        }
        let usage = vk::BufferUsageFlags::STORAGE_BUFFER
            | vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS
            | vk::BufferUsageFlags::INDIRECT_BUFFER
            | vk::BufferUsageFlags::TRANSFER_SRC
            | vk::BufferUsageFlags::TRANSFER_DST
            | if kind == Memory::Upload { vk::BufferUsageFlags::UNIFORM_BUFFER } else { Default::default() };
        let action = format!("allocate {}", size(bytes));
        // SAFETY: the size is positive and within the device's limit.
        let buffer = unsafe { device.create_buffer(&vk::BufferCreateInfo::default().size(bytes).usage(usage), None) }
            .to(&action)?;
        let memory = vk::DeviceMemory::null();
        let mut block =
            Self { device: device.clone(), memory, mapping: None, counted: 0, raw: buffer, address: 0, bytes };

        // SAFETY: the buffer was just made.
        let needs = unsafe { device.get_buffer_memory_requirements(buffer) };
        let index = memory_type(device, kind, needs.memory_type_bits);
        let index = index.ok_or_else(|| device.adapter.unsupported("it has no memory that the host can map".into()))?;
        let mut flags = vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        let info = vk::MemoryAllocateInfo::default()
            .allocation_size(needs.size)
            .memory_type_index(index as u32)
            .push_next(&mut flags);
        // SAFETY: the memory meets the buffer's requirements, and is mapped only if its type is visible to the host.
        unsafe {
            block.memory = device.allocate_memory(&info, None).to(&action)?;
            device.bind_buffer_memory(buffer, block.memory, 0).to(&action)?;
            block.address = device.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(buffer));
            // Lavapipe reports success for memory that it could not map, and gives `mmap`'s -1 as its address.
            if block.address == u64::MAX {
                return Err(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY).to(&action);
            }
            if kind != Memory::Device {
                let start =
                    device.map_memory(block.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty()).to(&action)?;
                block.mapping = NonNull::new(start.cast()).map(|start| Mapping::new(start, bytes as usize));
            }
        }
        if device.adapter.memory.memory_types[index].property_flags.contains(Flags::DEVICE_LOCAL) {
            block.counted = needs.size;
            device.allocated.fetch_add(needs.size, Ordering::Relaxed);
        }
        Ok(block)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.device.allocated.fetch_sub(self.counted, Ordering::Relaxed);
        // SAFETY: a recording's owner keeps its blocks until its submits have ended; freeing a null handle is allowed.
        unsafe {
            self.device.destroy_buffer(self.raw, None);
            self.device.free_memory(self.memory, None);
        }
    }
}
