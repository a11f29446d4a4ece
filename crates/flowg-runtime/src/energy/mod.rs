//! The energy that sessions take. `flowg-energy` has the cost model, which docs/energy.md describes.

mod calibrate;
mod ledger;

use flowg_energy::{Class, Hardware};
use serde::Serialize;

use crate::{DeviceInfo, DeviceKind};
pub use calibrate::calibrate;
#[doc(inline)]
pub use flowg_energy::{Calibration, EnergyEstimate};
pub(crate) use flowg_energy::{Cost, Costs, Dispatches};
pub(crate) use ledger::metered;

impl From<&DeviceInfo> for Hardware {
    fn from(device: &DeviceInfo) -> Self {
        let threads = |driver: &str| driver.rsplit(' ').nth(1)?.parse().ok();
        let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        let compute_units = device.target.as_ref().map_or(32, |target| target.compute_units);
        let (class, units) = match device.kind {
            DeviceKind::Discrete => (Class::DiscreteGpu, compute_units),
            DeviceKind::Integrated => (Class::IntegratedGpu, compute_units),
            DeviceKind::Cpu => (Class::Cpu, device.driver.as_deref().and_then(threads).unwrap_or(1)),
            DeviceKind::Software => (Class::SoftwareGpu, if device.target.is_some() { cores() } else { 1 }),
            DeviceKind::Reference => (Class::Interpreter, 1),
        };
        Self::new(&device.name, device.driver.as_deref().unwrap_or_default(), class, units)
    }
}

/// What a session's runs took, without the loading.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Receipt {
    /// The id of the device, or of several with commas between them.
    pub device: String,
    /// How often work was handed to a device.
    pub submits: u64,
    /// Kernel launches; for the reference interpreter, graph nodes.
    pub dispatches: u64,
    /// The sum over the steps.
    #[serde(flatten)]
    pub energy: EnergyEstimate,
    /// Each step of each function that has run. Their counts add up to the dispatches.
    pub steps: Vec<StepReceipt>,
}

impl Receipt {
    /// A receipt with no energy and no steps.
    pub fn new(device: &str, submits: u64, dispatches: u64) -> Self {
        Self { device: device.into(), submits, dispatches, ..Self::default() }
    }
}

/// What one step of a function took, over all its dispatches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StepReceipt {
    /// The function.
    pub function: String,
    /// Its origin and its operations.
    pub name: String,
    /// The id of its device.
    pub device: String,
    /// Its dispatches. In a branch or a loop that is its even share of them.
    pub count: u64,
    /// Their energy.
    #[serde(flatten)]
    pub energy: EnergyEstimate,
}
