//! Command buffers, fences and timestamp queries.
//!
//! Every command buffer ends in a barrier against all that follows, so none needs one at its start.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use ash::vk;
use ash::vk::{AccessFlags as Access, PipelineStageFlags as Stage};

use crate::device::Device;
use crate::error::{Action, Result};
use crate::memory::{Block, Location};

/// A kind of work that a barrier waits for or holds back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Work {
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

/// The workgroup counts of a dispatch.
pub(crate) enum Groups {
    Given([u32; 3]),
    /// Three words that lie inside their block.
    At(Location),
}

/// A command buffer with a pool of its own. The blocks and pipelines named to it must outlive its submits.
pub(crate) struct Commands {
    device: Arc<Device>,
    pool: vk::CommandPool,
    raw: vk::CommandBuffer,
    queries: vk::QueryPool,
    stamps: u32,
    bound: vk::Pipeline,
    /// What has been recorded since the last barrier.
    open: Option<Work>,
}

impl Commands {
    /// Starts recording, with room for `stamps` timestamps.
    pub(crate) fn begin(device: &Arc<Device>, stamps: u32) -> Result<Self> {
        const ACTION: &str = "start recording";
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(device.family);
        // SAFETY: the family is that of the device's queue.
        let pool = unsafe { device.create_command_pool(&info, None) }.to(ACTION)?;
        let (raw, queries, bound) = Default::default();
        let mut commands = Self { device: device.clone(), pool, raw, queries, stamps: 0, bound, open: None };
        // SAFETY: the pool is new and used by this thread alone.
        unsafe {
            let info = vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
            commands.raw = device.allocate_command_buffers(&info).to(ACTION)?[0];
            device.begin_command_buffer(commands.raw, &vk::CommandBufferBeginInfo::default()).to(ACTION)?;
            if stamps > 0 {
                let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(stamps);
                commands.queries = device.create_query_pool(&info, None).to(ACTION)?;
                device.cmd_reset_query_pool(commands.raw, commands.queries, 0, stamps);
            }
        }
        Ok(commands)
    }

    fn wait_for_open(&mut self, stages: Stage, access: Access) {
        let Some((from, _, writes)) = self.open.take().map(Work::scope) else { return };
        let barrier = [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(access)];
        // SAFETY: the buffer is recording, and each access belongs to one of its stages.
        unsafe {
            self.device.cmd_pipeline_barrier(self.raw, from, stages, vk::DependencyFlags::empty(), &barrier, &[], &[])
        };
    }

    /// Makes later kernels wait for earlier ones.
    pub(crate) fn barrier(&mut self) {
        if self.open == Some(Work::Kernels) {
            self.wait_for_open(Stage::COMPUTE_SHADER, Access::SHADER_READ | Access::SHADER_WRITE);
        }
    }

    /// Makes later kernels, and the reading of their group counts, wait for earlier kernels.
    pub(crate) fn indirect_barrier(&mut self) {
        let access = Access::SHADER_READ | Access::SHADER_WRITE | Access::INDIRECT_COMMAND_READ;
        self.wait_for_open(Stage::COMPUTE_SHADER | Stage::DRAW_INDIRECT, access);
    }

    /// Makes all later work, and the host after the fence, wait for earlier work.
    pub(crate) fn full_barrier(&mut self) {
        let [(kernels, read, write), (copies, copy_read, copy_write)] = [Work::Kernels, Work::Copies].map(Work::scope);
        self.wait_for_open(kernels | copies | Stage::HOST, read | write | copy_read | copy_write | Access::HOST_READ);
    }

    /// Kernels and copies never overlap.
    fn start(&mut self, work: Work) {
        if self.open != Some(work) {
            self.full_barrier();
        }
        self.open = Some(work);
    }

    /// Copies between ranges that lie inside their blocks.
    pub(crate) fn copy(&mut self, from: Location, to: Location, bytes: u64) {
        if bytes > 0 {
            self.start(Work::Copies);
            let region = [vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size: bytes }];
            // SAFETY: the buffer is recording; layouts keep the ranges inside their blocks.
            unsafe { self.device.cmd_copy_buffer(self.raw, from.buffer, to.buffer, &region) };
        }
    }

    pub(crate) fn fill(&mut self, block: &Block, word: u32) {
        self.start(Work::Copies);
        // SAFETY: the buffer is recording, and a block's size is a multiple of four.
        unsafe { self.device.cmd_fill_buffer(self.raw, block.buffer, 0, block.bytes, word) };
    }

    /// Binds a set for the next dispatch, whose pipeline has this layout.
    pub(crate) fn bind(&mut self, layout: vk::PipelineLayout, set: vk::DescriptorSet) {
        // SAFETY: the buffer is recording, and the set was made for the layout's only set.
        unsafe {
            self.device.cmd_bind_descriptor_sets(self.raw, vk::PipelineBindPoint::COMPUTE, layout, 0, &[set], &[])
        };
    }

    /// Runs a pipeline made with `layout`, on group counts that are within the device's limits.
    pub(crate) fn dispatch(
        &mut self,
        pipeline: vk::Pipeline,
        layout: vk::PipelineLayout,
        pushed: &[u8],
        groups: Groups,
    ) {
        self.start(Work::Kernels);
        // SAFETY: the buffer is recording, and `pushed` is whole words that fit the layout's range.
        unsafe {
            if std::mem::replace(&mut self.bound, pipeline) != pipeline {
                self.device.cmd_bind_pipeline(self.raw, vk::PipelineBindPoint::COMPUTE, pipeline);
            }
            if !pushed.is_empty() {
                self.device.cmd_push_constants(self.raw, layout, vk::ShaderStageFlags::COMPUTE, 0, pushed);
            }
            match groups {
                Groups::Given([x, y, z]) => self.device.cmd_dispatch(self.raw, x, y, z),
                Groups::At(counts) => self.device.cmd_dispatch_indirect(self.raw, counts.buffer, counts.offset),
            }
        }
    }

    /// Notes when all earlier work has ended. At most as many calls as `begin` was told.
    pub(crate) fn stamp(&mut self) {
        // SAFETY: the buffer is recording, and the query was reset at its start.
        unsafe { self.device.cmd_write_timestamp(self.raw, Stage::BOTTOM_OF_PIPE, self.queries, self.stamps) };
        self.stamps += 1;
    }

    pub(crate) fn end(mut self) -> Result<Recorded> {
        self.full_barrier();
        // SAFETY: the buffer is recording.
        unsafe { self.device.end_command_buffer(self.raw) }.to("end recording")?;
        Ok(Recorded(self))
    }

    /// Ends the commands, runs them and waits.
    pub(crate) fn run(self) -> Result<()> {
        let mut lane = Lane::new(&self.device)?;
        lane.submit(Arc::new(self.end()?))?;
        lane.wait()
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // SAFETY: a lane holds the commands while they are pending; destroying a null handle is allowed.
        unsafe {
            self.device.destroy_command_pool(self.pool, None);
            self.device.destroy_query_pool(self.queries, None);
        }
    }
}

/// Commands that can be submitted any number of times, one at a time.
pub(crate) struct Recorded(Commands);

impl Recorded {
    /// The nanoseconds between each timestamp and the next, in the run that last ended.
    pub(crate) fn intervals(&self) -> Result<Vec<f64>> {
        let Commands { device, queries, stamps, .. } = &self.0;
        let mut ticks = vec![0u64; *stamps as usize];
        if !ticks.is_empty() {
            // SAFETY: the pool has this many queries, each of 64 bits as the flag says.
            unsafe { device.get_query_pool_results(*queries, 0, &mut ticks, vk::QueryResultFlags::TYPE_64) }
                .to("read timestamps")?;
        }
        let mask = u64::MAX >> (64 - device.timestamp_bits.clamp(1, 64));
        let period = f64::from(device.adapter.properties.limits.timestamp_period);
        Ok(ticks.windows(2).map(|pair| (pair[1].wrapping_sub(pair[0]) & mask) as f64 * period).collect())
    }
}

/// Carries one submit at a time. Dropping it waits, so declare it before the blocks that its commands use.
pub(crate) struct Lane {
    device: Arc<Device>,
    fence: vk::Fence,
    pending: Option<Arc<Recorded>>,
}

impl Lane {
    pub(crate) fn new(device: &Arc<Device>) -> Result<Self> {
        // SAFETY: the device is alive.
        let fence = unsafe { device.create_fence(&vk::FenceCreateInfo::default(), None) }.to("create a fence")?;
        Ok(Self { device: device.clone(), fence, pending: None })
    }

    /// Queues commands that no other lane carries.
    pub(crate) fn submit(&mut self, commands: Arc<Recorded>) -> Result<()> {
        self.wait()?;
        // SAFETY: the fence is idle after the wait, and `pending` keeps the commands until the next one.
        unsafe { self.device.submit(commands.0.raw, self.fence) }?;
        self.pending = Some(commands);
        Ok(())
    }

    /// Returns once the commands have ended or `patience` has, without sleeping.
    pub(crate) fn poll(&self, patience: Duration) {
        let start = Instant::now();
        // SAFETY: a query of a fence that this lane owns.
        while start.elapsed() < patience && unsafe { self.device.get_fence_status(self.fence) } == Ok(false) {
            std::thread::yield_now();
        }
    }

    pub(crate) fn wait(&mut self) -> Result<()> {
        if self.pending.is_some() {
            // SAFETY: the fence was submitted, and is reset only once it has been signalled.
            unsafe {
                self.device.wait_for_fences(&[self.fence], true, u64::MAX).to("finish a run")?;
                self.pending = None;
                self.device.reset_fences(&[self.fence]).to("finish a run")?;
            }
        }
        self.device.adapter.instance.check()
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // SAFETY: the fence is destroyed once it is signalled, or the device is lost, which counts the same.
        unsafe {
            if self.pending.is_some() {
                let _ = self.device.wait_for_fences(&[self.fence], true, u64::MAX);
            }
            self.device.destroy_fence(self.fence, None);
        }
    }
}
