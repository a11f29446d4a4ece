//! The WebGPU driver: WGSL kernels, run through wgpu on Metal, DirectX 12 or Vulkan.
//!
//! A buffer cannot be bound for reading and for writing at once, so each has a block to itself. Kernels cannot reach
//! the host's memory, which is therefore plain heap.
#![allow(unsafe_code)]

mod recording;

use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::Duration;

use flowg_compile::{Executable, HalfConversion, KernelInfo, Language, Target};
use flowg_ir::Bytes;
use wgpu::{BufferUsages, Features};

use crate::adapter::{Description, Kind};
use crate::capabilities::{Capabilities, SAFE_SUBMIT};
use crate::error::{Error, Result, size};
use crate::hal::{self, Block, Command, Driver, HeapBuffer, Limits, Mapping, Memory, Recording};

/// WebGPU's default `maxComputeWorkgroupsPerDimension`.
const MAX_GROUPS: u32 = 65_535;

fn failed(action: &str, cause: impl std::fmt::Display) -> Error {
    Error::Driver { api: "WebGPU", action: action.into(), cause: cause.to_string() }
}

pub(crate) struct Adapter {
    raw: wgpu::Adapter,
    capabilities: Capabilities,
    opened: Mutex<Weak<Device>>,
}

fn capabilities(adapter: &wgpu::Adapter) -> Capabilities {
    let (info, features, limits) = (adapter.get_info(), adapter.features(), adapter.limits());
    let (is_software, is_apple) = (info.device_type == wgpu::DeviceType::Cpu, info.name.starts_with("Apple"));
    Capabilities {
        // Metal does not tell before a pipeline is made, so wgpu reports the least that any of its devices has.
        least_subgroup: match features.contains(Features::SUBGROUP) {
            true if is_apple => 32,
            true => info.subgroup_min_size,
            false => 1,
        },
        shared_bytes: limits.max_compute_workgroup_storage_size,
        max_threads: limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x),
        compute_units: if info.device_type == wgpu::DeviceType::DiscreteGpu { 64 } else { 16 },
        // The language always has them, and Metal spells them out.
        integer_dot: true,
        prefers_integer_dot: info.backend != wgpu::Backend::Metal,
        float16: features.contains(Features::SHADER_F16),
        prefers_float16: !is_software && !is_apple,
        half_conversions: vec![HalfConversion::Packing],
        longest_submit: (!is_software).then_some(SAFE_SUBMIT),
        wants_check: true,
        is_lenient: true,
        ..Capabilities::of(&Target::minimal())
    }
}

impl Adapter {
    pub(crate) fn find() -> Result<Self> {
        // Not wgpu's default for a debug build, which loads the validation layers of the system's API.
        let flags = wgpu::InstanceFlags::empty();
        let descriptor = wgpu::InstanceDescriptor { flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
        let power_preference = wgpu::PowerPreference::HighPerformance;
        let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
        let raw = pollster::block_on(wgpu::Instance::new(descriptor.with_env()).request_adapter(&options));
        let raw = raw.map_err(|cause| Error::NoDriver(format!("there is no WebGPU device: {cause}")))?;
        Ok(Self { capabilities: capabilities(&raw), raw, opened: Mutex::default() })
    }
}

impl hal::Adapter for Adapter {
    fn description(&self) -> Description {
        let info = self.raw.get_info();
        let kind = match info.device_type {
            wgpu::DeviceType::DiscreteGpu => Kind::Discrete,
            wgpu::DeviceType::Cpu => Kind::Software,
            _ => Kind::Integrated,
        };
        let driver = format!("wgpu on {} {} {}", info.backend, info.driver, info.driver_info).trim_end().into();
        Description { name: info.name, driver, kind, language: Language::Wgsl, memory_bytes: None, pci_address: None }
    }

    fn target(&self) -> Result<Option<Target>> {
        Ok(Some(self.capabilities.allowed()?.target()))
    }

    fn accepts(&self, target: &Target) -> bool {
        self.capabilities.accept("webgpu".into(), target).is_ok()
    }

    fn wants_check(&self) -> bool {
        self.capabilities.allowed().is_ok_and(|allowed| allowed.wants_check)
    }

    fn open(&self, _: &Executable) -> Result<Arc<dyn Driver>> {
        let mut opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        let device = match opened.upgrade().filter(|device| device.fault.get().is_none()) {
            Some(device) => device,
            None => Arc::new(Device::open(&self.raw, self.capabilities.allowed()?.longest_submit)?),
        };
        *opened = Arc::downgrade(&device);
        Ok(device)
    }
}

/// An open device, whose errors are results and not panics.
struct Device {
    raw: wgpu::Device,
    queue: wgpu::Queue,
    longest_submit: Option<Duration>,
    /// The first error, after which nothing that the device gives is trusted.
    fault: Arc<OnceLock<String>>,
}

struct Buffer(wgpu::Buffer);

impl hal::Buffer for Buffer {
    fn bytes(&self) -> u64 {
        self.0.size()
    }

    fn mapping(&self) -> Option<&Mapping> {
        None
    }
}

impl Device {
    /// With the features that kernels may use, and with buffers and workgroups as large as the adapter allows.
    fn open(adapter: &wgpu::Adapter, longest_submit: Option<Duration>) -> Result<Self> {
        let most = adapter.limits();
        let required_limits = wgpu::Limits {
            max_buffer_size: most.max_buffer_size,
            max_storage_buffer_binding_size: most.max_storage_buffer_binding_size,
            max_compute_workgroup_storage_size: most.max_compute_workgroup_storage_size,
            max_compute_invocations_per_workgroup: most.max_compute_invocations_per_workgroup,
            max_compute_workgroup_size_x: most.max_compute_workgroup_size_x,
            ..Default::default()
        };
        let required_features = adapter.features() & (Features::SUBGROUP | Features::SHADER_F16);
        let descriptor = wgpu::DeviceDescriptor { required_features, required_limits, ..Default::default() };
        let opened = pollster::block_on(adapter.request_device(&descriptor));
        let (raw, queue) = opened.map_err(|cause| failed("open the device", cause))?;
        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (fault.clone(), fault.clone());
        raw.on_uncaptured_error(Arc::new(move |error: wgpu::Error| drop(on_error.set(error.to_string()))));
        raw.set_device_lost_callback(move |_, cause| drop(on_loss.set(format!("the device was lost: {cause}"))));
        Ok(Self { raw, queue, longest_submit, fault })
    }

    fn check(&self, action: &str) -> Result<()> {
        self.fault.get().map_or(Ok(()), |cause| Err(failed(action, cause)))
    }

    /// Refuses `bytes` past one of the device's limits.
    fn within(&self, what: &str, bytes: u64, most: u64) -> Result<()> {
        let cause = format!("one {what} of {} passes its limit of {}", size(bytes), size(most));
        if bytes <= most { Ok(()) } else { Err(Error::Unsupported { device: self.name(), cause }) }
    }

    fn buffer(&self, size: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        self.within("buffer", size, self.raw.limits().max_buffer_size)?;
        let usage = usage | BufferUsages::COPY_DST;
        let buffer =
            self.raw.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false });
        self.check("allocate memory").map(|()| buffer)
    }
}

impl Driver for Device {
    fn name(&self) -> String {
        "webgpu".into()
    }

    fn limits(&self) -> Limits {
        Limits {
            block_bytes: 0,
            max_groups: [MAX_GROUPS; 3],
            kernels_reach_host: false,
            upload_memory: false,
            unified_memory: false,
            longest_submit: self.longest_submit,
            partial_dispatches: false,
            timestamps: false,
            validates: false,
            queue_depth: 2,
        }
    }

    /// WebGPU does not tell.
    fn free_bytes(&self) -> u64 {
        u64::MAX
    }

    fn allocate(self: Arc<Self>, bytes: u64, memory: Memory) -> Result<Block> {
        if memory != Memory::Device {
            return Ok(Arc::new(HeapBuffer::new(bytes)));
        }
        Ok(Arc::new(Buffer(
            self.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::INDIRECT)?,
        )))
    }

    fn pipeline(self: Arc<Self>, kernel: &KernelInfo, code: &Bytes) -> Result<hal::Pipeline> {
        let (label, source) = (Some(&*kernel.name), wgpu::ShaderSource::Wgsl(String::from_utf8_lossy(code)));
        let (descriptor, checks) =
            (wgpu::ShaderModuleDescriptor { label, source }, wgpu::ShaderRuntimeChecks::all(kernel.descriptors));
        // SAFETY: a user's kernel is checked. The compiler's keep to their buffers, as they must on every other driver.
        let module = unsafe { self.raw.create_shader_module_trusted(descriptor, checks) };
        let pipeline = self.raw.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: None,
            module: &module,
            entry_point: None,
            // The compiler's kernels write workgroup memory before they read it.
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: kernel.descriptors,
            },
            cache: None,
        });
        self.check(&format!("compile kernel {}", kernel.name))?;
        Ok(Arc::new(pipeline))
    }

    fn record(self: Arc<Self>, commands: &[Command]) -> Result<Box<dyn Recording>> {
        Ok(Box::new(recording::Bound::new(self, commands)?))
    }
}
