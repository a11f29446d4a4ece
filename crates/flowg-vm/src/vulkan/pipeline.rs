//! Compute pipelines, whose compiled code is cached on disk.

use std::sync::{Arc, Mutex, PoisonError};

use ash::vk;
use flowg_compile::{KernelInfo, PUSH_CONSTANT_BYTES};
use flowg_ir::Bytes;

use super::Action;
use super::descriptors::set_layout;
use super::device::Device;
use crate::error::Result;

pub(super) struct Pipeline {
    device: Arc<Device>,
    pub(super) kernel: KernelInfo,
    code: Bytes,
    pub(super) raw: vk::Pipeline,
    /// The same for a dispatch that does not start at the first workgroup, once there has been one.
    offset: Mutex<vk::Pipeline>,
    pub(super) layout: vk::PipelineLayout,
    /// The bindings of a kernel with descriptors. Any other has push constants and nothing else.
    pub(super) set: Option<vk::DescriptorSetLayout>,
}

impl Pipeline {
    pub(super) fn new(
        device: &Arc<Device>,
        kernel: &KernelInfo,
        code: &Bytes,
        flags: vk::PipelineCreateFlags,
    ) -> Result<Self> {
        let set = kernel.descriptors.then(|| set_layout(device, kernel)).transpose()?;
        let (raw, offset, layout) = Default::default();
        let mut pipeline =
            Self { device: device.clone(), kernel: kernel.clone(), code: code.clone(), raw, offset, layout, set };
        let (stage_flags, size) = (vk::ShaderStageFlags::COMPUTE, PUSH_CONSTANT_BYTES as u32);
        let range = [vk::PushConstantRange { stage_flags, offset: 0, size }];
        let info = vk::PipelineLayoutCreateInfo::default();
        let info = if set.is_some() { info.set_layouts(set.as_slice()) } else { info.push_constant_ranges(&range) };
        // SAFETY: every device has this many bytes of push constants, and the set's layout is this device's.
        pipeline.layout = unsafe { device.create_pipeline_layout(&info, None) }.to("create a pipeline layout")?;
        pipeline.raw = pipeline.compile(flags)?;
        device.adapter.instance.check().map(|()| pipeline)
    }

    /// The pipeline for a dispatch with this first workgroup.
    pub(super) fn starting_at(&self, first_group: [u32; 3]) -> Result<vk::Pipeline> {
        if first_group == [0; 3] {
            return Ok(self.raw);
        }
        let mut offset = self.offset.lock().unwrap_or_else(PoisonError::into_inner);
        if *offset == vk::Pipeline::null() {
            *offset = self.compile(vk::PipelineCreateFlags::DISPATCH_BASE)?;
        }
        Ok(*offset)
    }

    fn cache_key(&self, required: Option<u32>, flags: vk::PipelineCreateFlags) -> blake3::Hash {
        let properties = &self.device.adapter.properties;
        let head = [
            properties.vendor_id,
            properties.device_id,
            properties.driver_version,
            required.unwrap_or(0),
            flags.as_raw(),
        ];
        let head = head.map(u32::to_le_bytes).concat();
        blake3::Hasher::new().update(&properties.pipeline_cache_uuid).update(&head).update(&self.code).finalize()
    }

    fn compile(&self, flags: vk::PipelineCreateFlags) -> Result<vk::Pipeline> {
        let (device, code, action) = (&self.device, &self.code, format!("compile kernel {}", self.kernel.name));
        let required = self.kernel.subgroup.filter(|&size| size > 1 && device.allowed.can_require(size));
        let key = self.cache_key(required, flags);
        let stored = device.cache.read(key);

        let words: Vec<_> = code.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        // SAFETY: the code is the compiler's, or has passed its checksum.
        let module = unsafe { device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&words), None) }
            .to(&action)?;
        let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main");
        if let Some(subgroup) = required {
            size.required_subgroup_size = subgroup;
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS).push_next(&mut size);
        }
        let info = [vk::ComputePipelineCreateInfo::default().flags(flags).stage(stage).layout(self.layout)];
        let seed = vk::PipelineCacheCreateInfo::default().initial_data(stored.as_deref().unwrap_or_default());
        // SAFETY: the stored data is what this driver wrote. The cache, which may be null, and the module are used by
        // this thread alone, and a pipeline needs neither once it is made.
        unsafe {
            let cache = device.create_pipeline_cache(&seed, None).unwrap_or_default();
            // A driver may crash on code that the validation layer has refused.
            let made = device.adapter.instance.check().and_then(|()| {
                device.create_compute_pipelines(cache, &info, None).map_err(|(_, code)| code).to(&action)
            });
            if made.is_ok()
                && stored.is_none()
                && cache != vk::PipelineCache::null()
                && let Ok(data) = device.get_pipeline_cache_data(cache)
            {
                device.cache.write(key, &data);
            }
            device.destroy_pipeline_cache(cache, None);
            device.destroy_shader_module(module, None);
            Ok(made?[0])
        }
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // SAFETY: a recording's owner keeps its pipelines until its submits have ended; a null handle may be destroyed.
        unsafe {
            self.device.destroy_pipeline(self.raw, None);
            self.device.destroy_pipeline(*self.offset.get_mut().unwrap_or_else(PoisonError::into_inner), None);
            self.device.destroy_pipeline_layout(self.layout, None);
            self.device.destroy_descriptor_set_layout(self.set.unwrap_or_default(), None);
        }
    }
}
