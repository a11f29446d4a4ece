//! Finding devices by name.

use flowg_cpu::Processor;

use crate::model::Form;
use crate::reference::Reference;
use crate::vulkan::Vulkan;
use crate::{Device, DeviceInfo, DeviceKind, Error, Result, Session, Workload};

/// Describes every device. If Vulkan offers none, or `cpu` cannot be set up, the second value says why.
pub fn list() -> (Vec<DeviceInfo>, Option<Error>) {
    let (vulkan, problem) =
        Vulkan::all().map_or_else(|error| (Vec::new(), Some(error.into())), |devices| (devices, None));
    let cpu = Processor::detect();
    let devices = vulkan
        .iter()
        .map(Device::info)
        .chain(webgpu().ok().map(|device| device.info()))
        .chain(cpu.iter().map(Device::info))
        .chain(wasm().ok().map(|device| device.info()))
        .chain([Reference.info()]);
    (devices.collect(), cpu.err().map(Error::from).or(problem))
}

/// The device `cpu`, `ref`, `webgpu`, `wasm`, `vulkan:N`, the best `vulkan` one, or `auto`.
///
/// `auto` is the best hardware GPU, or else `cpu`. It also loads on `cpu` a graph that the GPU cannot compute, and on a
/// software Vulkan driver a model that is already SPIR-V. A session's [`Receipt`](crate::Receipt) names its device.
pub fn select(name: &str) -> Result<Box<dyn Device>> {
    open(name, || Ok(Processor::detect()?))
}

/// As [`select`], with this many threads for `cpu` in place of one for each physical core.
pub fn select_with_threads(name: &str, threads: usize) -> Result<Box<dyn Device>> {
    open(name, || Ok(Processor::detect()?.with_threads(threads)?))
}

fn open(name: &str, cpu: impl FnOnce() -> Result<Processor>) -> Result<Box<dyn Device>> {
    Ok(match name {
        "ref" => Box::new(Reference),
        "cpu" => Box::new(cpu()?),
        "webgpu" => webgpu()?,
        "wasm" => wasm()?,
        "auto" => match best_vulkan() {
            Err(error @ flowg_vm::Error::Environment { .. }) => return Err(error.into()),
            vulkan => Box::new(Auto { vulkan: vulkan.ok(), cpu: cpu()? }),
        },
        _ => Box::new(select_vulkan(name)?),
    })
}

fn webgpu() -> Result<Box<dyn Device>> {
    #[cfg(feature = "webgpu")]
    return Ok(Box::new(crate::webgpu::WebGpu::find()?));
    #[cfg(not(feature = "webgpu"))]
    Err(Error::Device("this flowg was built without its feature webgpu".into()))
}

fn wasm() -> Result<Box<dyn Device>> {
    #[cfg(feature = "wasm")]
    return Ok(Box::new(crate::wasm::Wasm));
    #[cfg(not(feature = "wasm"))]
    Err(Error::Device("this flowg was built without its feature wasm".into()))
}

struct Auto {
    vulkan: Option<Vulkan>,
    cpu: Processor,
}

impl Auto {
    fn gpu(&self) -> Option<&Vulkan> {
        self.vulkan.as_ref().filter(|vulkan| vulkan.info().kind < DeviceKind::Cpu)
    }
}

impl Device for Auto {
    fn info(&self) -> DeviceInfo {
        self.gpu().map_or_else(|| self.cpu.info(), Device::info)
    }

    fn load(&self, workload: &Workload, progress: &mut dyn FnMut(u64, u64)) -> Result<Box<dyn Session>> {
        if let (Some(vulkan), Form::Compiled(_)) = (&self.vulkan, &workload.model.form) {
            return vulkan.load(workload, progress);
        }
        match self.gpu().map(|gpu| gpu.load(workload, progress)) {
            None | Some(Err(Error::Compile(_) | Error::Vulkan(flowg_vm::Error::TooLarge { .. }))) => {
                self.cpu.load(workload, progress)
            }
            Some(loaded) => loaded,
        }
    }
}

pub(crate) fn select_vulkan(name: &str) -> Result<Vulkan> {
    let refuse = |cause: &str| {
        Error::Device(format!("{cause}; the devices are auto, vulkan, vulkan:N, webgpu, cpu, wasm and ref"))
    };
    match name {
        "auto" | "vulkan" => Ok(best_vulkan()?),
        "ref" | "cpu" | "webgpu" | "wasm" => {
            Err(Error::Device(format!("{name} has no Vulkan kernels to build; name a Vulkan device")))
        }
        _ => {
            let index: Option<usize> = name.strip_prefix("vulkan:").and_then(|index| index.parse().ok());
            let index = index.ok_or_else(|| refuse(&format!("unknown device {name:?}")))?;
            let device = Vulkan::all()?.into_iter().nth(index);
            let device =
                device.ok_or_else(|| Error::Device(format!("there is no {name}; `flowg devices` lists them")))?;
            device.adapter.target()?;
            Ok(device)
        }
    }
}

fn best_vulkan() -> Result<Vulkan, flowg_vm::Error> {
    let best =
        Vulkan::all()?.into_iter().min_by_key(|device| (device.adapter.usable().is_err(), device.adapter.kind()));
    let best = best.ok_or_else(|| flowg_vm::Error::NoDriver("the loader finds no device".into()))?;
    best.adapter.target()?;
    Ok(best)
}
