//! Compute pipelines, created on demand and in parallel.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use ash::vk;
use flowg_compile::{KernelInfo, PUSH_CONSTANT_BYTES};
use flowg_emit::Executable;

use crate::cache::DiskCache;
use crate::descriptors::Signature;
use crate::device::Device;
use crate::error::{Action, Result};

pub(crate) struct Pipelines {
    device: Arc<Device>,
    /// Push constants and nothing else.
    layout: vk::PipelineLayout,
    /// What each kernel with descriptors has in its place.
    pub(crate) signatures: Vec<Option<Signature>>,
    made: Vec<OnceLock<vk::Pipeline>>,
    cache: Option<DiskCache>,
    cache_grew: AtomicBool,
}

impl Pipelines {
    pub(crate) fn new(device: &Arc<Device>, kernels: &[KernelInfo]) -> Result<Self> {
        let signature = |kernel: &KernelInfo| kernel.descriptors.then(|| Signature::new(device, kernel)).transpose();
        let signatures = kernels.iter().map(signature).collect::<Result<_>>()?;
        let range = [vk::PushConstantRange {
            stage_flags: vk::ShaderStageFlags::COMPUTE,
            offset: 0,
            size: PUSH_CONSTANT_BYTES as u32,
        }];
        let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&range);
        // SAFETY: every device has this many bytes of push constants.
        let layout = unsafe { device.create_pipeline_layout(&info, None) }.to("create a pipeline layout")?;
        let made = vec![OnceLock::new(); kernels.len()];
        Ok(Self {
            device: device.clone(),
            layout,
            signatures,
            made,
            cache: DiskCache::find(),
            cache_grew: AtomicBool::new(false),
        })
    }

    /// The pipeline of a kernel that has been prepared.
    pub(crate) fn get(&self, kernel: usize) -> vk::Pipeline {
        *self.made[kernel].get().expect("kernels are prepared before they are recorded")
    }

    pub(crate) fn layout(&self, kernel: usize) -> vk::PipelineLayout {
        self.signatures[kernel].as_ref().map_or(self.layout, |signature| signature.layout)
    }

    /// Creates the pipelines that `kernels` still lack.
    pub(crate) fn prepare(&mut self, executable: &Executable, kernels: impl Iterator<Item = usize>) -> Result<()> {
        let mut missing: Vec<_> = kernels.filter(|&kernel| self.made[kernel].get().is_none()).collect();
        missing.sort_unstable();
        missing.dedup();
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(&kernel) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                let pipeline =
                    self.create(&executable.plan().kernels[kernel], &executable.spirv(kernel), self.layout(kernel))?;
                self.made[kernel].get_or_init(|| pipeline);
            }
            Ok(())
        };
        // Not on rayon's pool, where an upload would wait behind these long jobs.
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..rayon::current_num_threads().min(missing.len())).map(|_| scope.spawn(work)).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        if let Some(cache) = self.cache.as_ref().filter(|_| self.cache_grew.swap(false, Ordering::Relaxed)) {
            cache.prune();
        }
        self.device.adapter.instance.check()
    }

    fn cache_key(&self, kernel: &KernelInfo, words: &[u32]) -> blake3::Hash {
        let properties = &self.device.adapter.properties;
        let head =
            [properties.vendor_id, properties.device_id, properties.driver_version, kernel.subgroup.unwrap_or(0)];
        let bytes: Vec<u8> = head.iter().chain(words).flat_map(|word| word.to_le_bytes()).collect();
        blake3::Hasher::new().update(&properties.pipeline_cache_uuid).update(&bytes).finalize()
    }

    fn create(&self, kernel: &KernelInfo, words: &[u32], layout: vk::PipelineLayout) -> Result<vk::Pipeline> {
        let (device, action) = (&self.device, format!("compile kernel {}", kernel.name));
        let key = self.cache_key(kernel, words);
        let stored = self.cache.as_ref().and_then(|cache| cache.read(key));

        // SAFETY: the code is the compiler's, or has passed its checksum.
        let module = unsafe { device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(words), None) }
            .to(&action)?;
        let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main");
        if let Some(subgroup) = kernel.subgroup.filter(|&subgroup| subgroup > 1) {
            size.required_subgroup_size = subgroup;
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS).push_next(&mut size);
        }
        let info = [vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout)];
        let seed = vk::PipelineCacheCreateInfo::default().initial_data(stored.as_deref().unwrap_or_default());
        // SAFETY: the stored data is what this driver wrote. The cache, which may be null, and the module are used by
        // this thread alone, and a pipeline needs neither once it is made.
        unsafe {
            let cache = device.create_pipeline_cache(&seed, None).unwrap_or_default();
            // A driver may crash on code that the validation layer has refused.
            let made = device.adapter.instance.check().and_then(|()| {
                device.create_compute_pipelines(cache, &info, None).map_err(|(_, code)| code).to(&action)
            });
            if let Some(disk) = &self.cache
                && made.is_ok()
                && stored.is_none()
                && cache != vk::PipelineCache::null()
                && let Ok(data) = device.get_pipeline_cache_data(cache)
            {
                disk.write(key, &data);
                self.cache_grew.store(true, Ordering::Relaxed);
            }
            device.destroy_pipeline_cache(cache, None);
            device.destroy_shader_module(module, None);
            Ok(made?[0])
        }
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        // SAFETY: the machine waits for its submits before it drops its pipelines.
        unsafe {
            for &pipeline in self.made.iter().filter_map(OnceLock::get) {
                self.device.destroy_pipeline(pipeline, None);
            }
            self.device.destroy_pipeline_layout(self.layout, None);
        }
    }
}
