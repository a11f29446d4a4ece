//! Descriptor sets, for the kernels that take bindings and not addresses.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ash::vk;
use ash::vk::DescriptorType;
use flowg_compile::{KernelInfo, Step};

use crate::chain::Dispatch;
use crate::device::Device;
use crate::error::{Action, Result, size};
use crate::layout::padded;
use crate::memory::{Access, Block, Location};
use crate::pipelines::Pipelines;

const ACTION: &str = "bind a kernel's buffers";

/// The layouts of one kernel: its storage buffers, and then a uniform buffer if it has scalars.
pub(crate) struct Signature {
    device: Arc<Device>,
    set: vk::DescriptorSetLayout,
    pub(crate) layout: vk::PipelineLayout,
}

fn kinds(buffers: usize, scalars: usize) -> impl Iterator<Item = (DescriptorType, u32)> {
    let uniform = (scalars > 0).then_some(DescriptorType::UNIFORM_BUFFER);
    std::iter::repeat_n(DescriptorType::STORAGE_BUFFER, buffers).chain(uniform).zip(0..)
}

impl Signature {
    pub(crate) fn new(device: &Arc<Device>, kernel: &KernelInfo) -> Result<Self> {
        let limits = &device.adapter.properties.limits;
        let most = limits.max_per_stage_descriptor_storage_buffers.min(limits.max_descriptor_set_storage_buffers);
        if kernel.buffers > most as usize || kernel.scalars > limits.max_uniform_buffer_range as usize / 8 {
            let cause = format!("kernel {} binds {} buffers, and it allows {most}", kernel.name, kernel.buffers);
            return Err(device.adapter.unsupported(cause));
        }
        let one =
            vk::DescriptorSetLayoutBinding::default().descriptor_count(1).stage_flags(vk::ShaderStageFlags::COMPUTE);
        let bindings: Vec<_> = kinds(kernel.buffers, kernel.scalars)
            .map(|(kind, number)| one.binding(number).descriptor_type(kind))
            .collect();
        let mut signature = Self { device: device.clone(), set: Default::default(), layout: Default::default() };
        // SAFETY: the bindings have different numbers, and are within the device's limits.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            signature.set = device.create_descriptor_set_layout(&info, None).to(ACTION)?;
            let sets = [signature.set];
            let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets);
            signature.layout = device.create_pipeline_layout(&info, None).to(ACTION)?;
        }
        Ok(signature)
    }
}

impl Drop for Signature {
    fn drop(&mut self) {
        // SAFETY: the machine waits for its submits before it drops its pipelines; a null handle may be destroyed.
        unsafe {
            self.device.destroy_pipeline_layout(self.layout, None);
            self.device.destroy_descriptor_set_layout(self.set, None);
        }
    }
}

/// The sets of one recording, by step.
pub(crate) struct Sets {
    device: Arc<Device>,
    pool: vk::DescriptorPool,
    sets: HashMap<usize, vk::DescriptorSet>,
    scalars: Option<Block>,
}

impl Sets {
    pub(crate) fn new(
        device: &Arc<Device>,
        pipelines: &Pipelines,
        steps: &[Step],
        dispatches: &[Dispatch],
        locations: &[Location],
    ) -> Result<Self> {
        let mut made = Self { device: device.clone(), pool: Default::default(), sets: HashMap::new(), scalars: None };
        let with_signature = |dispatch| {
            let &Dispatch { step, .. } = dispatch;
            Some((step, (dispatch, pipelines.signatures[steps[step].kernel].as_ref()?)))
        };
        let bound: BTreeMap<_, _> = dispatches.iter().filter_map(with_signature).collect();
        if bound.is_empty() {
            return Ok(made);
        }
        let room = |dispatch: &Dispatch| padded(4 * dispatch.scalars.len() as u64);
        let bytes = bound.values().map(|(dispatch, _)| room(dispatch)).sum();
        let scalars = made.scalars.insert(Block::new(device, bytes, Access::Arguments)?);
        let buffers: usize = bound.values().map(|(dispatch, _)| dispatch.lengths.len()).sum();
        let sizes = [(DescriptorType::STORAGE_BUFFER, buffers), (DescriptorType::UNIFORM_BUFFER, bound.len())]
            .map(|(ty, count)| vk::DescriptorPoolSize { ty, descriptor_count: count as u32 });
        let info = vk::DescriptorPoolCreateInfo::default().max_sets(bound.len() as u32).pool_sizes(&sizes);
        // SAFETY: every count is positive.
        made.pool = unsafe { device.create_descriptor_pool(&info, None) }.to(ACTION)?;

        let (most, mut offset) = (u64::from(device.adapter.properties.limits.max_storage_buffer_range), 0);
        for (step, (dispatch, signature)) in bound {
            if let Some(&bytes) = dispatch.lengths.iter().find(|&&bytes| bytes > most) {
                let cause = format!("{:?} binds {}, and it allows {}", steps[step].name, size(bytes), size(most));
                return Err(device.adapter.unsupported(cause));
            }
            let words = scalars.mapped()[offset as usize..][..room(dispatch) as usize].as_chunks_mut().0;
            words
                .iter_mut()
                .zip(dispatch.scalars.iter().chain([0].iter().cycle()))
                .for_each(|(word, n)| *word = n.to_le_bytes());
            let storage =
                steps[step].buffers.iter().map(|&buffer| locations[buffer]).zip(dispatch.lengths.iter().copied());
            let ranges: Vec<_> = (storage.chain([(scalars.at(offset), room(dispatch))]))
                .map(|(Location { buffer, offset, .. }, range)| [vk::DescriptorBufferInfo { buffer, offset, range }])
                .collect();
            offset += room(dispatch);
            let layouts = [signature.set];
            let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(made.pool).set_layouts(&layouts);
            // SAFETY: the pool is this thread's alone and has room. Each range lies in its block, at an offset that is
            // aligned as strictly as any device may ask, and has the type of its binding.
            unsafe {
                let set = device.allocate_descriptor_sets(&info).to(ACTION)?[0];
                let write = vk::WriteDescriptorSet::default().dst_set(set);
                let writes: Vec<_> = (kinds(dispatch.lengths.len(), dispatch.scalars.len()).zip(&ranges))
                    .map(|((kind, number), range)| write.dst_binding(number).descriptor_type(kind).buffer_info(range))
                    .collect();
                device.update_descriptor_sets(&writes, &[]);
                made.sets.insert(step, set);
            }
        }
        Ok(made)
    }

    pub(crate) fn of(&self, step: usize) -> Option<vk::DescriptorSet> {
        self.sets.get(&step).copied()
    }
}

impl Drop for Sets {
    fn drop(&mut self) {
        // SAFETY: a recording is dropped only once its submits have ended; a null handle may be destroyed.
        unsafe { self.device.destroy_descriptor_pool(self.pool, None) };
    }
}
