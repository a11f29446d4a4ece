//! Allocations of device memory.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ash::vk;
use ash::vk::MemoryPropertyFlags as Flags;
use flowg_compile::BUFFER_ALIGNMENT;

use crate::device::Device;
use crate::error::{Action, Error, Result, size};

/// Who touches an allocation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    /// Only the device.
    Device,
    /// The host reads it, or writes it in any order.
    Host,
    /// The host writes it once, and kernels read it often.
    Arguments,
}

impl Access {
    /// The best of the memory types in the mask `allowed`. Drivers list faster types first.
    fn memory_type(self, device: &Device, allowed: u32) -> Option<usize> {
        let mapped = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let wishes = match self {
            Self::Device => [Flags::DEVICE_LOCAL, Flags::empty()],
            Self::Host => [mapped | Flags::HOST_CACHED, mapped],
            Self::Arguments => [mapped | Flags::DEVICE_LOCAL, mapped],
        };
        let types = device.adapter.memory.memory_types_as_slice();
        wishes.into_iter().find_map(|wish| {
            (0..types.len()).find(|&index| allowed >> index & 1 == 1 && types[index].property_flags.contains(wish))
        })
    }
}

/// Refuses unless the device has room for all of `parts`, which are names and sizes.
pub(crate) fn check_budget(device: &Device, parts: &[(&str, u64)]) -> Result<()> {
    let memory = &device.adapter.memory;
    let heap =
        Access::Device.memory_type(device, u32::MAX).map_or(0, |index| memory.memory_types[index].heap_index as usize);
    let unallocated = memory.memory_heaps[heap].size.saturating_sub(device.allocated.load(Ordering::Relaxed));
    let free = device.adapter.free_bytes(heap).unwrap_or(unallocated).min(unallocated);
    let total = parts.iter().fold(0, |total: u64, (_, bytes)| total.saturating_add(*bytes));
    if total <= free {
        return Ok(());
    }
    let parts: Vec<_> = parts.iter().map(|(name, bytes)| format!("{name} {}", size(*bytes))).collect();
    Err(Error::TooLarge {
        device: device.adapter.name(),
        needed: format!("{} ({})", size(total), parts.join(", ")),
        free,
    })
}

/// One allocation, with one Vulkan buffer over all of it. Its owner keeps it until the device is done with it.
pub(crate) struct Block {
    device: Arc<Device>,
    memory: vk::DeviceMemory,
    mapping: Option<NonNull<u8>>,
    counted: u64,
    pub(crate) buffer: vk::Buffer,
    pub(crate) address: u64,
    pub(crate) bytes: u64,
}

// SAFETY: the mapping belongs to the block alone, and is written only through `&mut self` or atomically.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

/// The mapped bytes, to read. No pending submit may use the block.
impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the mapping spans `bytes` and lives as long as the block, and a shared block is not submitted.
        self.mapping.map_or(&[], |start| unsafe { std::slice::from_raw_parts(start.as_ptr(), self.bytes as usize) })
    }
}

impl Block {
    pub(crate) fn new(device: &Arc<Device>, bytes: u64, access: Access) -> Result<Self> {
        let bytes = bytes.max(1).next_multiple_of(BUFFER_ALIGNMENT);
        if bytes > device.adapter.max_allocation {
            let limit = size(device.adapter.max_allocation);
            return Err(device
                .adapter
                .unsupported(format!("one allocation of {} passes its limit of {limit}", size(bytes))));
        }
        let usage = vk::BufferUsageFlags::STORAGE_BUFFER
            | vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS
            | vk::BufferUsageFlags::INDIRECT_BUFFER
            | vk::BufferUsageFlags::TRANSFER_SRC
            | vk::BufferUsageFlags::TRANSFER_DST
            | if access == Access::Arguments { vk::BufferUsageFlags::UNIFORM_BUFFER } else { Default::default() };
        let action = format!("allocate {}", size(bytes));
        // SAFETY: the size is positive and within the device's limit.
        let buffer = unsafe { device.create_buffer(&vk::BufferCreateInfo::default().size(bytes).usage(usage), None) }
            .to(&action)?;
        let memory = vk::DeviceMemory::null();
        let mut block = Self { device: device.clone(), memory, mapping: None, counted: 0, buffer, address: 0, bytes };

        // SAFETY: the buffer was just made.
        let needs = unsafe { device.get_buffer_memory_requirements(buffer) };
        let index = access.memory_type(device, needs.memory_type_bits);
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
            if access != Access::Device {
                let start =
                    device.map_memory(block.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty()).to(&action)?;
                block.mapping = NonNull::new(start.cast());
            }
        }
        if device.adapter.memory.memory_types[index].property_flags.contains(Flags::DEVICE_LOCAL) {
            block.counted = needs.size;
            device.allocated.fetch_add(needs.size, Ordering::Relaxed);
        }
        Ok(block)
    }

    /// The mapped bytes; none for [`Access::Device`]. No pending submit may use the block.
    pub(crate) fn mapped(&mut self) -> &mut [u8] {
        match self.mapping {
            // SAFETY: the mapping spans `bytes`, lives as long as the block, and is borrowed with it.
            Some(start) => unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), self.bytes as usize) },
            None => &mut [],
        }
    }

    /// Some mapped words, which the device may be writing; none for [`Access::Device`].
    pub(crate) fn words(&self, offset: u64, bytes: u64) -> &[AtomicU32] {
        assert!(offset.is_multiple_of(4) && offset + bytes <= self.bytes);
        // SAFETY: the words lie aligned in the mapping, which lives as long as the block. The host touches a block of
        // Metrics or Control in no other way.
        self.mapping.map_or(&[], |start| unsafe {
            std::slice::from_raw_parts(start.as_ptr().add(offset as usize).cast(), bytes as usize / 4)
        })
    }

    pub(crate) fn at(&self, offset: u64) -> Location {
        Location { buffer: self.buffer, offset, address: self.address + offset }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.device.allocated.fetch_sub(self.counted, Ordering::Relaxed);
        // SAFETY: owners wait for their submits before they drop a block; freeing a null handle is allowed.
        unsafe {
            self.device.destroy_buffer(self.buffer, None);
            self.device.free_memory(self.memory, None);
        }
    }
}

/// A place in a block, as copies and as kernels name it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Location {
    pub(crate) buffer: vk::Buffer,
    pub(crate) offset: u64,
    pub(crate) address: u64,
}
