//! The device `webgpu`: the WGSL kernels, run through wgpu on Metal, DirectX 12 or Vulkan.

mod chain;
mod gpu;
mod session;

use flowg_compile::Target;
use flowg_emit::WebProgram;

use crate::energy::{Chain, metered};
use crate::{Device, DeviceInfo, DeviceKind, Error, Result, Session, Workload};

const ID: &str = "webgpu";

pub(crate) struct WebGpu {
    adapter: wgpu::Adapter,
}

impl WebGpu {
    /// The fastest adapter among the back ends that `WGPU_BACKEND` allows.
    pub(crate) fn find() -> Result<Self> {
        // Not wgpu's default for a debug build, which loads the validation layers of the system's API.
        let flags = wgpu::InstanceFlags::empty();
        let descriptor = wgpu::InstanceDescriptor { flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
        let power_preference = wgpu::PowerPreference::HighPerformance;
        let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
        let adapter = pollster::block_on(wgpu::Instance::new(descriptor.with_env()).request_adapter(&options));
        Ok(Self { adapter: adapter.map_err(|cause| Error::Device(format!("there is no WebGPU device: {cause}")))? })
    }
}

impl Device for WebGpu {
    fn info(&self) -> DeviceInfo {
        let info = self.adapter.get_info();
        let kind = match info.device_type {
            wgpu::DeviceType::DiscreteGpu => DeviceKind::Discrete,
            wgpu::DeviceType::Cpu => DeviceKind::Software,
            _ => DeviceKind::Integrated,
        };
        let driver = Some(format!("wgpu on {} {} {}", info.backend, info.driver, info.driver_info).trim_end().into());
        DeviceInfo { driver, ..DeviceInfo::new(ID, info.name, kind) }
    }

    fn load(&self, workload: &Workload, progress: &mut dyn FnMut(u64, u64)) -> Result<Box<dyn Session>> {
        let mut target = Target::portable();
        target.usual = workload.usual();
        let program = WebProgram::compile(&workload.graph()?, &target)?;
        let chains = Chain::of_plan(program.plan());
        let session = session::Loaded::new(gpu::Gpu::open(&self.adapter)?, program, workload, progress)?;
        metered(session, chains, self.info(), workload)
    }
}
