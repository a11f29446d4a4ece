//! Command buffers, with their fences and timestamp queries.
//!
//! Every command buffer ends in a barrier against all that follows, so none needs one at its start.

use std::sync::Arc;

use ash::vk;
use ash::vk::{AccessFlags as Access, PipelineStageFlags as Stage};
use flowg_compile::PUSH_CONSTANT_BYTES;

use super::Action;
use super::descriptors::Sets;
use super::device::Device;
use super::memory::{Buffer, address, raw};
use super::pipeline::Pipeline;
use crate::error::Result;
use crate::hal::{Command, Dispatch, Recording};

const ARGUMENT_ALIGNMENT: usize = 16;

/// A kind of work that a barrier waits for or holds back.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Work {
    Kernels,
    Copies,
}

impl Work {
    /// Its stage, and how it reads and writes.
    fn scope(self) -> (Stage, Access, Access) {
        match self {
            Self::Kernels => (Stage::COMPUTE_SHADER, Access::SHADER_READ, Access::SHADER_WRITE),
            Self::Copies => (Stage::TRANSFER, Access::TRANSFER_READ, Access::TRANSFER_WRITE),
        }
    }
}

/// A command buffer with a pool of its own.
pub(super) struct CommandBuffer {
    device: Arc<Device>,
    pool: vk::CommandPool,
    raw: vk::CommandBuffer,
    fence: vk::Fence,
    queries: vk::QueryPool,
    timestamps: u32,
    sets: Sets,
    /// The arguments that are too long for push constants.
    _spilled: Option<Buffer>,
}

/// A dispatch's arguments, unless it takes them through descriptors.
fn arguments(dispatch: &Dispatch) -> Vec<u8> {
    if dispatch.pipeline::<Pipeline>().set.is_some() {
        return Vec::new();
    }
    let addresses = dispatch.buffers.iter().flat_map(|span| address(span).to_le_bytes());
    addresses.chain(dispatch.scalars.iter().flat_map(|scalar| scalar.to_le_bytes())).collect()
}

/// Moves each list of arguments that is too long into memory, and leaves its address in its place.
fn spill(device: &Arc<Device>, pushed: &mut [Vec<u8>]) -> Result<Option<Buffer>> {
    let long: Vec<_> = pushed.iter_mut().filter(|arguments| arguments.len() > PUSH_CONSTANT_BYTES).collect();
    let (mut image, mut offsets) = (Vec::new(), Vec::new());
    for arguments in &long {
        offsets.push(image.len() as u64);
        image.extend_from_slice(arguments);
        image.resize(image.len().next_multiple_of(ARGUMENT_ALIGNMENT), 0);
    }
    if image.is_empty() {
        return Ok(None);
    }
    let buffer = Buffer::holding(device, &image)?;
    long.into_iter().zip(offsets).for_each(|(arguments, at)| *arguments = (buffer.address + at).to_le_bytes().into());
    Ok(Some(buffer))
}

impl CommandBuffer {
    pub(super) fn new(device: &Arc<Device>, commands: &[Command]) -> Result<Self> {
        const ACTION: &str = "record commands";
        let dispatches = commands.iter().filter_map(|it| if let Command::Dispatch(it) = it { Some(it) } else { None });
        let dispatches: Vec<_> = dispatches.collect();
        let mut pushed: Vec<_> = dispatches.iter().copied().map(arguments).collect();
        let (_spilled, sets) = (spill(device, &mut pushed)?, Sets::new(device, &dispatches)?);
        let timestamps = commands.iter().filter(|command| matches!(command, Command::Timestamp)).count() as u32;
        let (pool, raw, fence, queries) = Default::default();
        let mut made = Self { device: device.clone(), pool, raw, fence, queries, timestamps, sets, _spilled };
        // SAFETY: the family is that of the device's queue, and the new objects are used by this thread alone.
        unsafe {
            let info = vk::CommandPoolCreateInfo::default().queue_family_index(device.family);
            made.pool = device.create_command_pool(&info, None).to(ACTION)?;
            made.fence = device.create_fence(&vk::FenceCreateInfo::default(), None).to(ACTION)?;
            let info = vk::CommandBufferAllocateInfo::default().command_pool(made.pool).command_buffer_count(1);
            made.raw = device.allocate_command_buffers(&info).to(ACTION)?[0];
            device.begin_command_buffer(made.raw, &vk::CommandBufferBeginInfo::default()).to(ACTION)?;
            if timestamps > 0 {
                let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP);
                made.queries = device.create_query_pool(&info.query_count(timestamps), None).to(ACTION)?;
                device.cmd_reset_query_pool(made.raw, made.queries, 0, timestamps);
            }
        }
        Encoder::new(&made).encode(commands, &pushed)?;
        // SAFETY: the buffer is recording.
        unsafe { device.end_command_buffer(made.raw) }.to(ACTION)?;
        Ok(made)
    }
}

/// Writes into a command buffer that is recording, and makes each barrier no wider than it needs to be.
struct Encoder<'a> {
    target: &'a CommandBuffer,
    bound: vk::Pipeline,
    /// What has been recorded since the last barrier.
    open: Option<Work>,
    /// Whether the next work must wait for that.
    waits: bool,
    /// Whether group counts may have been written that no barrier has yet made visible.
    new_counts: bool,
}

impl<'a> Encoder<'a> {
    fn new(target: &'a CommandBuffer) -> Self {
        Self { target, bound: vk::Pipeline::null(), open: None, waits: false, new_counts: false }
    }

    fn encode(mut self, commands: &[Command], pushed: &[Vec<u8>]) -> Result<()> {
        let CommandBuffer { device, raw: buffer, queries, .. } = self.target;
        let (mut dispatches, mut timestamps) = (0, 0);
        for command in commands {
            match command {
                Command::Barrier => self.waits = true,
                Command::Dispatch(dispatch) => {
                    self.dispatch(dispatch, &pushed[dispatches], self.target.sets.of(dispatches))?;
                    dispatches += 1;
                }
                Command::Copy { from, to } => {
                    self.start(Work::Copies, false);
                    let region = [vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size: from.bytes }];
                    // SAFETY: the buffer is recording, and spans lie inside their blocks.
                    unsafe { device.cmd_copy_buffer(*buffer, raw(from), raw(to), &region) };
                }
                Command::Fill { to, ones } => {
                    self.start(Work::Copies, false);
                    let word = if *ones { u32::MAX } else { 0 };
                    // SAFETY: the buffer is recording, and the span is whole words inside its block.
                    unsafe { device.cmd_fill_buffer(*buffer, raw(to), to.offset, to.bytes, word) };
                }
                Command::Timestamp => {
                    // SAFETY: the buffer is recording, and has reset a query for each timestamp.
                    unsafe { device.cmd_write_timestamp(*buffer, Stage::BOTTOM_OF_PIPE, *queries, timestamps) };
                    timestamps += 1;
                }
            }
        }
        self.full_barrier();
        Ok(())
    }

    fn wait_for_open(&mut self, stages: Stage, access: Access) {
        let Some((from, _, writes)) = self.open.take().map(Work::scope) else { return };
        let barrier = [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(access)];
        let CommandBuffer { device, raw, .. } = self.target;
        // SAFETY: the buffer is recording, and each access belongs to one of its stages.
        unsafe { device.cmd_pipeline_barrier(*raw, from, stages, vk::DependencyFlags::empty(), &barrier, &[], &[]) };
    }

    /// Makes all later work, and the host after the fence, wait for earlier work.
    fn full_barrier(&mut self) {
        let [(kernels, read, write), (copies, copy_read, copy_write)] = [Work::Kernels, Work::Copies].map(Work::scope);
        self.wait_for_open(kernels | copies | Stage::HOST, read | write | copy_read | copy_write | Access::HOST_READ);
    }

    /// Puts the barrier that is due before more work, which may read group counts.
    fn start(&mut self, work: Work, reads_counts: bool) {
        let (waits, kernels) = (std::mem::take(&mut self.waits), Access::SHADER_READ | Access::SHADER_WRITE);
        if reads_counts && std::mem::take(&mut self.new_counts) {
            self.wait_for_open(Stage::COMPUTE_SHADER | Stage::DRAW_INDIRECT, kernels | Access::INDIRECT_COMMAND_READ);
        } else if self.open != Some(work) || waits && work == Work::Copies {
            self.full_barrier();
        } else if waits {
            self.wait_for_open(Stage::COMPUTE_SHADER, kernels);
        }
        self.open = Some(work);
    }

    fn dispatch(&mut self, dispatch: &Dispatch, pushed: &[u8], set: Option<vk::DescriptorSet>) -> Result<()> {
        self.start(Work::Kernels, dispatch.indirect.is_some());
        self.new_counts |= dispatch.indirect.is_none();
        let (CommandBuffer { device, raw: buffer, .. }, point) = (self.target, vk::PipelineBindPoint::COMPUTE);
        let pipeline = dispatch.pipeline::<Pipeline>();
        let variant = pipeline.starting_at(dispatch.first_group)?;
        // SAFETY: the buffer is recording. The set was made for the pipeline's layout, `pushed` is whole words that
        // fit its range, and the executor keeps group counts within the device's limits.
        unsafe {
            if std::mem::replace(&mut self.bound, variant) != variant {
                device.cmd_bind_pipeline(*buffer, point, variant);
            }
            if let Some(set) = set {
                device.cmd_bind_descriptor_sets(*buffer, point, pipeline.layout, 0, &[set], &[]);
            }
            if !pushed.is_empty() {
                device.cmd_push_constants(*buffer, pipeline.layout, vk::ShaderStageFlags::COMPUTE, 0, pushed);
            }
            match (&dispatch.indirect, dispatch.first_group, dispatch.groups) {
                (Some(counts), ..) => device.cmd_dispatch_indirect(*buffer, raw(counts), counts.offset),
                (None, [0, 0, 0], [x, y, z]) => device.cmd_dispatch(*buffer, x, y, z),
                (None, [a, b, c], [x, y, z]) => device.cmd_dispatch_base(*buffer, a, b, c, x, y, z),
            }
        }
        Ok(())
    }
}

impl Recording for CommandBuffer {
    unsafe fn submit(&mut self, _: &[Command]) -> Result<()> {
        // SAFETY: the caller's promise; the fence was reset by the last wait.
        unsafe { self.device.submit(self.raw, self.fence) }
    }

    fn has_ended(&self) -> bool {
        // SAFETY: a query of its own fence.
        (unsafe { self.device.get_fence_status(self.fence) }) != Ok(false)
    }

    fn wait(&mut self) -> Result<()> {
        // SAFETY: the fence was submitted, and is reset only once it has been signalled.
        unsafe {
            // A wait that fails for want of memory leaves the submit running, and its buffers must outlive it.
            let short = [vk::Result::ERROR_OUT_OF_HOST_MEMORY, vk::Result::ERROR_OUT_OF_DEVICE_MEMORY];
            let waited = loop {
                match self.device.wait_for_fences(&[self.fence], true, u64::MAX) {
                    Err(error) if short.contains(&error) => std::thread::sleep(std::time::Duration::from_millis(1)),
                    waited => break waited,
                }
            };
            waited.to("finish a run")?;
            self.device.reset_fences(&[self.fence]).to("finish a run")?;
        }
        self.device.adapter.instance.check()
    }

    fn intervals(&self) -> Result<Vec<f64>> {
        let (device, mut ticks) = (&self.device, vec![0u64; self.timestamps as usize]);
        if !ticks.is_empty() {
            // SAFETY: the pool has this many queries, each of 64 bits as the flag says.
            unsafe { device.get_query_pool_results(self.queries, 0, &mut ticks, vk::QueryResultFlags::TYPE_64) }
                .to("read timestamps")?;
        }
        let mask = u64::MAX >> (64 - device.timestamp_bits.clamp(1, 64));
        let period = f64::from(device.adapter.properties.limits.timestamp_period);
        Ok(ticks.windows(2).map(|pair| (pair[1].wrapping_sub(pair[0]) & mask) as f64 * period).collect())
    }
}

impl Drop for CommandBuffer {
    fn drop(&mut self) {
        // SAFETY: whoever submits waits before a drop; destroying a null handle is allowed.
        unsafe {
            self.device.destroy_command_pool(self.pool, None);
            self.device.destroy_query_pool(self.queries, None);
            self.device.destroy_fence(self.fence, None);
        }
    }
}
