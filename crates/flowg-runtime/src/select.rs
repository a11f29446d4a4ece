//! Finding devices by name.

use flowg_compile::Target;
use flowg_cpu::Processor;
use flowg_vm::Adapter;

use crate::check::trusted_target;
use crate::reference::Reference;
use crate::vm::VmDevice;
use crate::{Device, DeviceInfo, DeviceKind, Error, Objective, Placer, Result};

/// Describes every device. If there is no GPU, or `cpu` cannot be set up, the second value says why.
pub fn list() -> (Vec<DeviceInfo>, Option<Error>) {
    let (cuda, vulkan, cpu) = (family("cuda").unwrap_or_default(), family("vulkan"), Processor::detect());
    let devices = (cuda.iter().chain(vulkan.iter().flatten()).map(Device::info))
        .chain(webgpu().ok().map(|device| device.info()))
        .chain(cpu.iter().map(Device::info))
        .chain(wasm().ok().map(|device| device.info()))
        .chain([Reference.info()]);
    let devices = devices.collect();
    (devices, cpu.err().map(Error::from).or(vulkan.err().filter(|_| cuda.is_empty()).map(Error::from)))
}

/// The device `cpu`, `ref`, `webgpu`, `wasm`, `vulkan:N`, `cuda:N`, the best `vulkan` or `cuda` one, `auto`, or a list such as `vulkan,cpu`.
///
/// `auto` places a workload on the best hardware GPU and `cpu`, for the least time, and loads on a software Vulkan
/// driver only a model that is already SPIR-V. It takes `cuda` before `vulkan`, unless the model has kernels for Vulkan
/// alone or that driver fails, and `webgpu` where only that reaches a GPU. See [`Placer`].
pub fn select(name: &str) -> Result<Box<dyn Device>> {
    Ok(Box::new(Placer::named(name, None)?))
}

/// As [`select`], with this many threads for `cpu` in place of one for each physical core.
pub fn select_with_threads(name: &str, threads: usize) -> Result<Box<dyn Device>> {
    Ok(Box::new(Placer::named(name, Some(threads))?))
}

/// What to build kernels for: `portable`, an NVIDIA generation such as `sm_90`, or a device of this machine.
pub fn target(name: &str) -> Result<Target> {
    let lacks_one = || Error::Device(format!("device {name} is neither a Vulkan nor a CUDA device"));
    match name {
        "portable" => Ok(Target::portable()),
        _ if let Some(Ok(number @ 75..)) = name.strip_prefix("sm_").map(str::parse) => Ok(Target::cuda(number)),
        _ => trusted_target(&select_gpu(&select(name)?.info().id).map_err(|_| lacks_one())?),
    }
}

impl Placer {
    /// What [`select`] gives, with any number of threads for `cpu`.
    pub fn named(name: &str, threads: Option<usize>) -> Result<Self> {
        let cpu = || Processor::detect().and_then(|cpu| threads.map_or(Ok(cpu), |threads| cpu.with_threads(threads)));
        if name == "auto" {
            let cpu = cpu()?;
            return match best("cuda") {
                Ok(card) => {
                    let mut placer = Self::new(Box::new(card), [Box::new(cpu) as _]).with_objective(Objective::Latency);
                    placer.without_cuda = Some(Box::new(move || Self::without_cuda(cpu)));
                    Ok(placer)
                }
                Err(_) => Self::without_cuda(cpu),
            };
        }
        let mut devices = Vec::<Box<dyn Device>>::new();
        for name in name.split(',').map(str::trim) {
            let device: Box<dyn Device> = match name {
                "ref" => Box::new(Reference),
                "cpu" => Box::new(cpu()?),
                "webgpu" => Box::new(webgpu()?),
                "wasm" => wasm()?,
                "auto" => return Err(Error::Device("auto cannot be one of a list of devices".into())),
                _ => Box::new(select_gpu(name)?),
            };
            if devices.iter().any(|earlier| earlier.info().id == device.info().id) {
                return Err(Error::Device(format!("the list of devices has {} twice", device.info().id)));
            }
            devices.push(device);
        }
        Ok(Self::new(devices.remove(0), devices))
    }

    fn without_cuda(cpu: Processor) -> Result<Self> {
        let vulkan = match best("vulkan") {
            Err(error @ flowg_vm::Error::Environment { .. }) => return Err(error.into()),
            found => found,
        };
        // It reaches Metal and Direct3D, and Vulkan devices that lack what the VM needs.
        let may_find_more =
            cfg!(any(target_os = "macos", windows)) || matches!(vulkan, Err(flowg_vm::Error::Unsupported { .. }));
        let is_sound = |gpu: &VmDevice| gpu.info().kind < DeviceKind::Cpu && !is_untrustworthy(gpu);
        let other = || may_find_more.then(webgpu)?.ok().filter(is_sound);
        if let Some(gpu) = vulkan.as_ref().ok().cloned().filter(is_sound).or_else(other) {
            return Ok(Self::new(Box::new(gpu), [Box::new(cpu) as _]).with_objective(Objective::Latency));
        }
        let mut placer = Self::new(Box::new(cpu), []);
        placer.software = vulkan.ok().map(|vulkan| Box::new(vulkan) as _);
        Ok(placer)
    }
}

fn is_untrustworthy(gpu: &VmDevice) -> bool {
    matches!(trusted_target(gpu), Err(Error::Vm(flowg_vm::Error::Unsupported { .. })))
}

/// `webgpu`, or a device of Vulkan or CUDA.
pub(crate) fn with_kernels(name: &str) -> Result<VmDevice> {
    if name == "webgpu" { webgpu() } else { select_gpu(name) }
}

fn webgpu() -> Result<VmDevice> {
    #[cfg(feature = "webgpu")]
    return Ok(VmDevice::new("webgpu", Adapter::webgpu()?));
    #[cfg(not(feature = "webgpu"))]
    Err(Error::Device("this flowg was built without its feature webgpu".into()))
}

fn wasm() -> Result<Box<dyn Device>> {
    #[cfg(feature = "wasm")]
    return Ok(Box::new(VmDevice::new("wasm", Adapter::wasm())));
    #[cfg(not(feature = "wasm"))]
    Err(Error::Device("this flowg was built without its feature wasm".into()))
}

/// A device whose kernels are built for it alone.
pub(crate) fn select_gpu(name: &str) -> Result<VmDevice> {
    match name.split_once(':').map_or((name, None), |(family, index)| (family, Some(index.parse::<usize>()))) {
        ("auto", None) => Ok(best("cuda").or_else(|_| best("vulkan"))?),
        (name @ ("vulkan" | "cuda"), None) => Ok(best(name)?),
        ("ref" | "cpu" | "webgpu" | "wasm", None) => {
            Err(Error::Device(format!("{name} has no kernels to build for itself; name a Vulkan or CUDA device")))
        }
        (api @ ("vulkan" | "cuda"), Some(Ok(index))) => {
            let device = family(api)?.into_iter().nth(index);
            let device =
                device.ok_or_else(|| Error::Device(format!("there is no {name}; `flowg devices` lists them")))?;
            device.adapter.target()?;
            Ok(device)
        }
        _ => Err(Error::Device(format!(
            "unknown device {name:?}; the devices are auto, vulkan, vulkan:N, cuda, cuda:N, webgpu, cpu, wasm and ref"
        ))),
    }
}

/// The devices of `vulkan` or of `cuda`. There is at least one.
fn family(name: &str) -> Result<Vec<VmDevice>, flowg_vm::Error> {
    let adapters = match name {
        "vulkan" => Adapter::vulkan()?,
        #[cfg(feature = "cuda")]
        "cuda" => Adapter::cuda()?,
        _ => return Err(flowg_vm::Error::NoDriver(format!("this flowg was built without its feature {name}"))),
    };
    Ok(VmDevice::numbered(name, adapters))
}

fn best(name: &str) -> Result<VmDevice, flowg_vm::Error> {
    let is_unusable = |device: &VmDevice| matches!(device.adapter.target(), Err(flowg_vm::Error::Unsupported { .. }));
    let best = family(name)?.into_iter().min_by_key(|device| (is_unusable(device), device.adapter.description().kind));
    let best = best.expect("a driver with no device is an error");
    best.adapter.target()?;
    Ok(best)
}
