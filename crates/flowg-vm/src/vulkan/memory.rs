//! Allocations of device memory.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ash::vk;

use super::Action;
use super::device::Device;
use crate::error::{Result, size};
use crate::hal::{self, Mapping, Memory, Span};

fn room_in(device: &Device, heap: usize) -> u64 {
    let unallocated = device.adapter.heaps.size(heap).saturating_sub(device.allocated[heap].load(Ordering::Relaxed));
    device.adapter.free_bytes(heap).unwrap_or(unallocated).min(unallocated)
}

pub(super) fn free_bytes(device: &Device) -> u64 {
    device.adapter.heaps.for_models().map(|heap| room_in(device, heap)).sum()
}

/// Memory for a buffer from the best heap that has room, and that heap.
fn allocate(
    device: &Device,
    needs: vk::MemoryRequirements,
    kind: Memory,
) -> Result<(vk::DeviceMemory, usize), vk::Result> {
    let heaps = &device.adapter.heaps;
    let mut types = heaps.types(kind, needs.memory_type_bits);
    if heaps.are_shared && types.len() > 1 {
        // Their drivers overfill a heap without a word, and then move memory about at every submit.
        types.sort_by_cached_key(|&ty| room_in(device, heaps.heap_of(ty)) < needs.size);
    }
    let attempt = |ty: usize| {
        let mut flags = vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(ty as u32);
        // SAFETY: the type is one of the device's, and the size is positive.
        unsafe { device.allocate_memory(&info.push_next(&mut flags), None) }.map(|memory| (memory, heaps.heap_of(ty)))
    };
    let mut large_enough = types.into_iter().filter(|&ty| needs.size <= heaps.size(heaps.heap_of(ty)));
    large_enough.find_map(|ty| attempt(ty).ok()).ok_or(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)
}

/// One allocation, with one Vulkan buffer over all of it.
pub(super) struct Buffer {
    device: Arc<Device>,
    memory: vk::DeviceMemory,
    mapping: Option<Mapping>,
    /// Its heap, and the bytes that it takes there.
    counted: (usize, u64),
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
            Self { device: device.clone(), memory, mapping: None, counted: (0, 0), raw: buffer, address: 0, bytes };

        // SAFETY: the buffer was just made.
        let needs = unsafe { device.get_buffer_memory_requirements(buffer) };
        let (memory, heap) = allocate(device, needs, kind).to(&action)?;
        (block.memory, block.counted) = (memory, (heap, needs.size));
        device.allocated[heap].fetch_add(needs.size, Ordering::Relaxed);
        // SAFETY: the memory meets the buffer's requirements, and is mapped only if its type is visible to the host.
        unsafe {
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
        Ok(block)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.device.allocated[self.counted.0].fetch_sub(self.counted.1, Ordering::Relaxed);
        // SAFETY: a recording's owner keeps its blocks until its submits have ended; freeing a null handle is allowed.
        unsafe {
            self.device.destroy_buffer(self.raw, None);
            self.device.free_memory(self.memory, None);
        }
    }
}
