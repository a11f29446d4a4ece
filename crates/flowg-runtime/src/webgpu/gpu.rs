//! An open device, whose errors are results and not panics.

use std::sync::{Arc, OnceLock};

use flowg_compile::BUFFER_ALIGNMENT;
use wgpu::BufferUsages;

use crate::{Error, Result};

/// Kernels index a buffer with 32 bits.
const BUFFER_LIMIT: u64 = (1 << 32) - BUFFER_ALIGNMENT;

pub(super) struct Gpu {
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    /// The first error, after which nothing that the device gives is trusted.
    fault: Arc<OnceLock<String>>,
}

pub(super) fn failed(cause: impl std::fmt::Display) -> Error {
    Error::Device(format!("webgpu: {cause}"))
}

impl Gpu {
    /// With WebGPU's default limits, but for buffers as large as the adapter allows.
    pub(super) fn open(adapter: &wgpu::Adapter) -> Result<Self> {
        let wgpu::Limits { max_buffer_size, max_storage_buffer_binding_size, .. } = adapter.limits();
        let required_limits = wgpu::Limits { max_buffer_size, max_storage_buffer_binding_size, ..Default::default() };
        let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).map_err(failed)?;
        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (fault.clone(), fault.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| drop(on_error.set(error.to_string()))));
        device.set_device_lost_callback(move |_, cause| drop(on_loss.set(format!("the device was lost: {cause}"))));
        Ok(Self { device, queue, fault })
    }

    pub(super) fn check(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |cause| Err(failed(cause)))
    }

    /// Waits for a submit, or else for all.
    pub(super) fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        self.check()?;
        self.device.poll(wgpu::PollType::Wait { submission_index, timeout: None }).map_err(failed)?;
        self.check()
    }

    /// Zeros, with the padding that kernels may read.
    pub(super) fn buffer(&self, name: &str, bytes: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let limits = self.device.limits();
        let binding =
            if usage.contains(BufferUsages::STORAGE) { limits.max_storage_buffer_binding_size } else { u64::MAX };
        let most = limits.max_buffer_size.min(binding).min(BUFFER_LIMIT) / BUFFER_ALIGNMENT * BUFFER_ALIGNMENT;
        if bytes > most {
            return Err(failed(format!("buffer {name:?} takes {bytes} bytes, and this device allows {most}")));
        }
        let (size, usage) = (bytes.max(1).next_multiple_of(BUFFER_ALIGNMENT), usage | BufferUsages::COPY_DST);
        let buffer =
            self.device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false });
        self.check().map(|()| buffer)
    }

    pub(super) fn storage(&self, name: &str, bytes: u64) -> Result<wgpu::Buffer> {
        self.buffer(name, bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::INDIRECT)
    }

    pub(super) fn write(&self, buffer: &wgpu::Buffer, offset: u64, bytes: &[u8]) {
        let (words, rest) = bytes.split_at(bytes.len() / 4 * 4);
        self.queue.write_buffer(buffer, offset, words);
        if !rest.is_empty() {
            self.queue.write_buffer(buffer, offset + words.len() as u64, &[rest, &[0; 4][rest.len()..]].concat());
        }
    }

    pub(super) fn pipeline(&self, name: &str, source: &str) -> Result<wgpu::ComputePipeline> {
        let (label, source) = (Some(name), wgpu::ShaderSource::Wgsl(source.into()));
        let module = self.device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source });
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: None,
            module: &module,
            entry_point: None,
            // The compiler's kernels write workgroup memory before they read it.
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: name.starts_with("custom"),
            },
            cache: None,
        });
        self.check().map(|()| pipeline)
    }
}
