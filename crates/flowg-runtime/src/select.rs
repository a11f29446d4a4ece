//! Finding devices by name.

use crate::reference::Reference;
use crate::vulkan::Vulkan;
use crate::{Device, DeviceInfo, Error, Result};

/// Describes every device. If Vulkan offers none, the second value says why.
pub fn list() -> (Vec<DeviceInfo>, Option<Error>) {
    let (vulkan, problem) =
        Vulkan::all().map_or_else(|error| (Vec::new(), Some(error.into())), |devices| (devices, None));
    (vulkan.iter().map(Device::info).chain([Reference.info()]).collect(), problem)
}

/// The device `ref`, `vulkan:N`, the best `vulkan` one, or for `auto` the best that there is.
///
/// `auto` falls back to `ref` where Vulkan has no usable device, so look at [`Device::info`] before a long job.
pub fn select(name: &str) -> Result<Box<dyn Device>> {
    match name {
        "ref" => Ok(Box::new(Reference)),
        "auto" => match best_vulkan() {
            Ok(device) => Ok(Box::new(device)),
            Err(error @ flowg_vm::Error::Environment { .. }) => Err(error.into()),
            Err(_) => Ok(Box::new(Reference)),
        },
        _ => Ok(Box::new(select_vulkan(name)?)),
    }
}

pub(crate) fn select_vulkan(name: &str) -> Result<Vulkan> {
    let refuse = |cause: &str| Error::Device(format!("{cause}; the devices are auto, vulkan, vulkan:N and ref"));
    match name {
        "auto" | "vulkan" => Ok(best_vulkan()?),
        "ref" => Err(Error::Device("ref runs no kernels; name a Vulkan device".into())),
        "cpu" | "webgpu" | "wasm" => Err(refuse(&format!("this version has no {name} device"))),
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
