//! Descriptor sets, for the kernels that take bindings and not addresses.

use std::collections::HashMap;
use std::sync::Arc;

use ash::vk;
use ash::vk::DescriptorType;
use flowg_compile::{BUFFER_ALIGNMENT, KernelInfo};

use super::Action;
use super::device::Device;
use super::memory::{Buffer, raw};
use super::pipeline::Pipeline;
use crate::error::{Result, size};
use crate::hal::Dispatch;

const ACTION: &str = "bind a kernel's buffers";

/// A kernel's bindings: its storage buffers, and then a uniform buffer if it has scalars.
fn kinds(buffers: usize, scalars: usize) -> impl Iterator<Item = (DescriptorType, u32)> {
    let uniform = (scalars > 0).then_some(DescriptorType::UNIFORM_BUFFER);
    std::iter::repeat_n(DescriptorType::STORAGE_BUFFER, buffers).chain(uniform).zip(0..)
}

pub(super) fn set_layout(device: &Device, kernel: &KernelInfo) -> Result<vk::DescriptorSetLayout> {
    let limits = &device.adapter.properties.limits;
    let most = limits.max_per_stage_descriptor_storage_buffers.min(limits.max_descriptor_set_storage_buffers);
    if kernel.buffers > most as usize || kernel.scalars > limits.max_uniform_buffer_range as usize / 8 {
        let cause = format!("kernel {} binds {} buffers, and it allows {most}", kernel.name, kernel.buffers);
        return Err(device.adapter.unsupported(cause));
    }
    let one = vk::DescriptorSetLayoutBinding::default().descriptor_count(1).stage_flags(vk::ShaderStageFlags::COMPUTE);
    let bindings: Vec<_> =
        kinds(kernel.buffers, kernel.scalars).map(|(kind, number)| one.binding(number).descriptor_type(kind)).collect();
    let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
    // SAFETY: the bindings have different numbers, and are within the device's limits.
    unsafe { device.create_descriptor_set_layout(&info, None) }.to(ACTION)
}

/// The sets of one recording, by the dispatch's position among its dispatches.
pub(super) struct Sets {
    device: Arc<Device>,
    pool: vk::DescriptorPool,
    sets: HashMap<usize, vk::DescriptorSet>,
    scalars: Option<Buffer>,
}

impl Sets {
    pub(super) fn new(device: &Arc<Device>, dispatches: &[&Dispatch]) -> Result<Self> {
        let mut made = Self { device: device.clone(), pool: Default::default(), sets: HashMap::new(), scalars: None };
        let (mut bound, mut image) = (Vec::new(), Vec::new());
        for (position, &dispatch) in dispatches.iter().enumerate() {
            let Some(layout) = dispatch.pipeline::<Pipeline>().set else { continue };
            let start = image.len();
            image.extend(dispatch.scalars.iter().flat_map(|scalar| scalar.to_le_bytes()));
            image.resize((image.len() + 1).next_multiple_of(BUFFER_ALIGNMENT as usize), 0);
            bound.push((position, dispatch, layout, start as u64..image.len() as u64));
        }
        if bound.is_empty() {
            return Ok(made);
        }
        let scalars = made.scalars.insert(Buffer::holding(device, &image)?).raw;
        let buffers: usize = bound.iter().map(|(_, dispatch, ..)| dispatch.buffers.len()).sum();
        let sizes = [(DescriptorType::STORAGE_BUFFER, buffers), (DescriptorType::UNIFORM_BUFFER, bound.len())]
            .map(|(ty, count)| vk::DescriptorPoolSize { ty, descriptor_count: count as u32 });
        let info = vk::DescriptorPoolCreateInfo::default().max_sets(bound.len() as u32).pool_sizes(&sizes);
        // SAFETY: every count is positive.
        made.pool = unsafe { device.create_descriptor_pool(&info, None) }.to(ACTION)?;
        for (position, dispatch, layout, own) in bound {
            let uniform = vk::DescriptorBufferInfo { buffer: scalars, offset: own.start, range: own.end - own.start };
            let set = made.bind(dispatch, layout, uniform)?;
            made.sets.insert(position, set);
        }
        Ok(made)
    }

    fn bind(
        &self,
        dispatch: &Dispatch,
        layout: vk::DescriptorSetLayout,
        uniform: vk::DescriptorBufferInfo,
    ) -> Result<vk::DescriptorSet> {
        let device = &self.device;
        let most = u64::from(device.adapter.properties.limits.max_storage_buffer_range);
        if let Some(span) = dispatch.buffers.iter().find(|span| span.bytes > most) {
            let name = &dispatch.pipeline::<Pipeline>().kernel.name;
            let cause = format!("kernel {name} binds {}, and it allows {}", size(span.bytes), size(most));
            return Err(device.adapter.unsupported(cause));
        }
        let storage = (dispatch.buffers.iter()).map(|span| vk::DescriptorBufferInfo {
            buffer: raw(span),
            offset: span.offset,
            range: span.bytes,
        });
        let (ranges, layouts): (Vec<_>, _) = (storage.chain([uniform]).map(|range| [range]).collect(), [layout]);
        let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(self.pool).set_layouts(&layouts);
        // SAFETY: the pool is this thread's alone and has room. Each range lies in its block, at an offset that is
        // aligned as strictly as any device may ask, and has the type of its binding.
        unsafe {
            let set = device.allocate_descriptor_sets(&info).to(ACTION)?[0];
            let write = vk::WriteDescriptorSet::default().dst_set(set);
            let writes: Vec<_> = (kinds(dispatch.buffers.len(), dispatch.scalars.len()).zip(&ranges))
                .map(|((kind, number), range)| write.dst_binding(number).descriptor_type(kind).buffer_info(range))
                .collect();
            device.update_descriptor_sets(&writes, &[]);
            Ok(set)
        }
    }

    pub(super) fn of(&self, position: usize) -> Option<vk::DescriptorSet> {
        self.sets.get(&position).copied()
    }
}

impl Drop for Sets {
    fn drop(&mut self) {
        // SAFETY: a recording is dropped only once its submits have ended; a null handle may be destroyed.
        unsafe { self.device.destroy_descriptor_pool(self.pool, None) };
    }
}
