//! An opened device with its one queue.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, PoisonError};

use ash::{ext, khr, vk};

use super::Action;
use super::adapter::{Adapter, Features};
use crate::cache::DiskCache;
use crate::capabilities::Capabilities;
use crate::error::Result;

/// Threads open and close devices one at a time, as a precaution: drivers change process-wide state then.
static OPENING: Mutex<()> = Mutex::new(());

pub(super) struct Device {
    raw: ash::Device,
    queue: Mutex<vk::Queue>,
    pub(super) family: u32,
    pub(super) timestamp_bits: u32,
    /// Bytes now allocated in each heap.
    pub(super) allocated: [AtomicU64; vk::MAX_MEMORY_HEAPS],
    pub(super) cache: DiskCache,
    pub(super) adapter: Adapter,
    /// What the user's overrides leave of the adapter's capabilities.
    pub(super) allowed: Capabilities,
}

impl Device {
    /// The open device of a usable adapter.
    pub(super) fn shared(adapter: &Adapter) -> Result<Arc<Self>> {
        let mut devices = adapter.instance.devices.lock().unwrap_or_else(PoisonError::into_inner);
        let known = devices.entry(adapter.physical).or_default();
        let device = known.upgrade().map_or_else(|| Self::open(adapter, false), Ok)?;
        *known = Arc::downgrade(&device);
        Ok(device)
    }

    /// Opens `adapter` with every feature that kernels may use, and for one that has the extension, with `statistics`.
    pub(super) fn open(adapter: &Adapter, statistics: bool) -> Result<Arc<Self>> {
        let ((family, timestamp_bits), allowed) = (adapter.queue.unwrap_or_default(), adapter.capabilities.allowed()?);
        let (Features { core, v11, v12 }, offers) = (&adapter.features, &adapter.capabilities);
        let core = vk::PhysicalDeviceFeatures {
            shader_int16: core.shader_int16,
            shader_int64: core.shader_int64,
            shader_float64: core.shader_float64,
            ..Default::default()
        };
        let mut v11 = vk::PhysicalDeviceVulkan11Features {
            storage_buffer16_bit_access: v11.storage_buffer16_bit_access,
            ..Default::default()
        };
        let mut v12 = vk::PhysicalDeviceVulkan12Features {
            buffer_device_address: vk::TRUE,
            scalar_block_layout: v12.scalar_block_layout,
            shader_buffer_int64_atomics: v12.shader_buffer_int64_atomics,
            shader_shared_int64_atomics: v12.shader_shared_int64_atomics,
            shader_float16: v12.shader_float16,
            shader_int8: v12.shader_int8,
            shader_subgroup_extended_types: v12.shader_subgroup_extended_types,
            storage_buffer8_bit_access: v12.storage_buffer8_bit_access,
            vulkan_memory_model: v12.vulkan_memory_model,
            vulkan_memory_model_device_scope: v12.vulkan_memory_model_device_scope,
            ..Default::default()
        };
        let mut sizes = vk::PhysicalDeviceSubgroupSizeControlFeatures::default()
            .subgroup_size_control(true)
            .compute_full_subgroups(true);
        let mut dot = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default().shader_integer_dot_product(true);
        let mut clock = vk::PhysicalDeviceShaderClockFeaturesKHR::default().shader_device_clock(true);
        let mut matrix = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);

        let queues = [vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0])];
        let mut info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_features(&core)
            .push_next(&mut v11)
            .push_next(&mut v12);
        let mut extensions = vec![ext::memory_budget::NAME, khr::portability_subset::NAME];
        if offers.required_subgroups.is_some() {
            info = info.push_next(&mut sizes);
            extensions.push(ext::subgroup_size_control::NAME);
        }
        if offers.integer_dot {
            info = info.push_next(&mut dot);
            extensions.push(khr::shader_integer_dot_product::NAME);
        }
        if offers.clock {
            info = info.push_next(&mut clock);
            extensions.push(khr::shader_clock::NAME);
        }
        if !offers.matrices.is_empty() {
            info = info.push_next(&mut matrix);
            extensions.push(khr::cooperative_matrix::NAME);
        }
        let mut reports =
            vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default().pipeline_executable_info(true);
        if statistics {
            info = info.push_next(&mut reports);
            extensions.push(khr::pipeline_executable_properties::NAME);
        }
        let extensions: Vec<_> = extensions.iter().filter(|name| adapter.has(name)).map(|name| name.as_ptr()).collect();
        let info = info.enabled_extension_names(&extensions);
        let opening = OPENING.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: only features and extensions that the device listed are asked for.
        let raw = unsafe { adapter.instance.raw.create_device(adapter.physical, &info, None) }.to("open the device")?;
        drop(opening);
        // SAFETY: this queue was asked for above.
        let queue = Mutex::new(unsafe { raw.get_device_queue(family, 0) });
        Ok(Arc::new(Self {
            raw,
            queue,
            family,
            timestamp_bits,
            allocated: Default::default(),
            cache: DiskCache::find(),
            adapter: adapter.clone(),
            allowed,
        }))
    }

    /// Queues `commands`, unless the validation layer has objected to anything so far.
    ///
    /// # Safety
    /// The commands are recorded and not pending, and they and all they refer to live until `fence` is signalled.
    /// The fence is unsignalled and not in use.
    pub(super) unsafe fn submit(&self, commands: vk::CommandBuffer, fence: vk::Fence) -> Result<()> {
        self.adapter.instance.check()?;
        let commands = [commands];
        let queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's promise, and the lock on the queue.
        unsafe { self.raw.queue_submit(*queue, &[vk::SubmitInfo::default().command_buffers(&commands)], fence) }
            .to("submit work")
    }
}

impl Deref for Device {
    type Target = ash::Device;

    fn deref(&self) -> &ash::Device {
        &self.raw
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let _closing = OPENING.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: every object of the device holds an `Arc` of it, so none is left.
        unsafe { self.raw.destroy_device(None) };
    }
}
