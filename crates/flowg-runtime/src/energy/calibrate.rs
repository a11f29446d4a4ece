//! Runs the probes of a calibration on a device.

use std::sync::Arc;

use flowg_energy::{Bench, Hardware};
use flowg_ir::{Bindings, Codec, Module, Tensor};

use super::{Calibration, Dispatches};
use crate::placement::Sketch;
use crate::select::select_gpu;
use crate::{Device, DeviceKind, Error, Model, Result, Session, Workload};

struct OnDevice<'a>(&'a dyn Device);

impl Bench for OnDevice<'_> {
    type Session = Box<dyn Session>;
    type Error = Error;

    fn codecs(&self) -> Vec<Arc<Codec>> {
        flowg_frontends::gguf::codecs().collect()
    }

    fn load(&self, name: &str, module: Module) -> Result<(Self::Session, Vec<Dispatches>)> {
        let model = Model::from_module(name, module);
        let functions = model.functions();
        let announce = |workload: Workload, function: &String| workload.expect(function, Bindings::new());
        let workload = functions.iter().fold(Workload::new(model.clone()), announce);
        let dispatches = Sketch::of(&workload, &self.0.info())?.dispatches;
        Ok((self.0.load(&workload, &mut |_, _| ())?, dispatches))
    }

    fn run(&self, session: &mut Self::Session, function: &str, inputs: &[Tensor]) -> Result<()> {
        session.run(function, inputs).map(drop)
    }
}

/// Measures what each class of kernel costs on a device, and stores that for all later estimates on it and its driver.
/// `progress` hears the probes done and their number.
pub fn calibrate(device: &dyn Device, progress: &mut dyn FnMut(u64, u64)) -> Result<Calibration> {
    let info = device.info();
    if info.kind != DeviceKind::Cpu && (info.target.is_none() || info.id == "webgpu") {
        return Err(Error::Device(format!("{} cannot be calibrated, only cpu and Vulkan devices", info.id)));
    }
    let path = Calibration::path(&info)
        .ok_or_else(|| Error::Device("there is no folder to keep the result in; set XDG_DATA_HOME".into()))?;
    let mut hardware = Hardware::from(&info);
    hardware.pci_address = select_gpu(&info.id).ok().and_then(|vulkan| vulkan.adapter.description().pci_address);
    flowg_energy::calibrate(&hardware, &OnDevice(device), &path, progress)
}
