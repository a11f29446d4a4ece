//! The cost model of one device: its prior, and the file that holds its calibration.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use flowg_io::Error as FileError;
use serde::{Deserialize, Serialize};

use super::chain::Amount;
use crate::{DeviceInfo, DeviceKind, Result};

const VERSION: u64 = 1;
const MAX_FILE_BYTES: usize = 1 << 20;

// M. Horowitz, "Computing's energy problem", ISSCC 2014, at 45 nm: the mean of a multiplication and an addition in f32
// and in f16, and the low end for a byte of DDR memory.
const F32_JOULES: f64 = 2.3e-12;
const F16_JOULES: f64 = 0.75e-12;
const DDR_JOULES: f64 = 160e-12;
// M. O'Connor and others, "Fine-grained DRAM", MICRO 2017: about 4 pJ for a bit of HBM2.
const HBM_JOULES: f64 = 32e-12;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cost {
    pub(crate) seconds: f64,
    pub(crate) joules: f64,
}

impl Cost {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self { seconds: self.seconds + other.seconds, joules: self.joules + other.joules }
    }

    fn times(self, count: f64) -> Self {
        Self { seconds: self.seconds * count, joules: self.joules * count }
    }
}

/// What one class of kernels costs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rates {
    pub(crate) dispatch: Cost,
    pub(crate) operation: Cost,
    pub(crate) byte: Cost,
}

/// The joules in each [`Cost`] come on top of the idle power.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Costs {
    /// The power counter that the joules were fitted to.
    pub(crate) counter: Option<String>,
    pub(crate) idle_watts: f64,
    /// It bounds a figure whose work is overestimated, as that of a branch not taken is.
    pub(crate) peak_watts: f64,
    pub(crate) submit: Cost,
    /// For each byte of an input or an output.
    pub(crate) transfer: Cost,
    /// By template. `map` also stands for those that are missing.
    pub(crate) kernels: BTreeMap<String, Rates>,
}

impl Costs {
    /// The speeds and powers are round figures for a compute unit of an H100 and a core of a server, as calibrated.
    pub(crate) fn prior(device: &DeviceInfo) -> Self {
        let threads = |driver: &str| driver.rsplit(' ').nth(1)?.parse().ok();
        let cores = || std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64);
        let units: f64 = match (device.kind, &device.target) {
            (DeviceKind::Cpu, _) => device.driver.as_deref().and_then(threads).unwrap_or(1.0),
            (DeviceKind::Discrete | DeviceKind::Integrated, target) => {
                target.as_ref().map_or(32.0, |target| target.compute_units.into())
            }
            (DeviceKind::Software, Some(_)) => cores(),
            _ => 1.0,
        };
        let ddr = (8e9 * units).min(60e9);
        // Seconds for a submit and a dispatch; then for each second: bytes moved, bytes transferred, and the operations
        // of a product and of any other kernel.
        let ([submit, dispatch], [memory, bus, product, other], idle_watts) = match device.kind {
            DeviceKind::Discrete => ([20e-6, 3e-6], [18e9 * units, 16e9, 1e11 * units, 1e11 * units], 0.7 * units),
            DeviceKind::Integrated => ([60e-6, 8e-6], [50e9, 6e9, 2e10 * units, 2e10 * units], 8.0),
            DeviceKind::Cpu => {
                let together = units.powf(0.8);
                ([1e-6, 1e-6 + 2e-7 * units], [ddr, 8e9, 6e10 * together, 4e9 * together], 5.0 + 4.0 * units)
            }
            DeviceKind::Software => ([60e-6, 25e-6], [ddr / 8.0, 4e9, 2e9 * units, 5e8 * units], 5.0 + 4.0 * units),
            _ => ([1e-6, 1e-6], [1e9, 4e9, 5e8, 5e7], 9.0),
        };
        let is_discrete = device.kind == DeviceKind::Discrete;
        let fixed = |seconds: f64| Cost { seconds, joules: 0.1 * idle_watts * seconds };
        let rates = |speed: f64, joules| Rates {
            dispatch: fixed(dispatch),
            operation: Cost { seconds: speed.recip(), joules },
            byte: Cost { seconds: memory.recip(), joules: if is_discrete { HBM_JOULES } else { DDR_JOULES } },
        };
        let (plain, tiled) =
            (rates(product, F32_JOULES), rates(product * if is_discrete { 15.0 } else { 3.0 }, F16_JOULES));
        let kernels = [
            ("map", rates(other, F32_JOULES)),
            ("matmul", plain),
            ("attention", plain),
            ("matvec", rates(product * 4.0, F16_JOULES)),
            ("tile_matmul", tiled),
            ("tile_attention", tiled),
        ];
        Self {
            counter: None,
            idle_watts,
            peak_watts: 8.0 * idle_watts,
            submit: fixed(submit),
            transfer: Cost { seconds: bus.recip(), joules: DDR_JOULES },
            kernels: kernels.into_iter().map(|(kind, rates)| (kind.into(), rates)).collect(),
        }
    }

    /// The device's calibration, or the prior if it has none that can be read.
    pub(crate) fn of(device: &DeviceInfo) -> Self {
        Calibration::stored(device).ok().flatten().map_or_else(|| Self::prior(device), |stored| stored.costs)
    }

    pub(crate) fn rates(&self, kind: &str) -> Rates {
        self.kernels.get(kind).or(self.kernels.get("map")).copied().unwrap_or_default()
    }

    pub(crate) fn of_step(&self, kind: &str, amount: Amount) -> Cost {
        let Rates { dispatch, operation, byte } = self.rates(kind);
        dispatch.times(amount.dispatches).plus(operation.times(amount.operations)).plus(byte.times(amount.bytes))
    }

    /// What runs cost beside their steps.
    pub(crate) fn of_runs(&self, submits: f64, transferred: f64) -> Cost {
        self.submit.times(submits).plus(self.transfer.times(transferred))
    }

    /// The whole energy of work that took `seconds`.
    pub(crate) fn with_idle(&self, joules: f64, seconds: f64) -> f64 {
        (joules + self.idle_watts * seconds).min(self.peak_watts * seconds)
    }

    fn is_sound(&self) -> bool {
        let rates = self.kernels.values().flat_map(|rates| [rates.dispatch, rates.operation, rates.byte]);
        let numbers = rates.chain([self.submit, self.transfer]).flat_map(|cost| [cost.seconds, cost.joules]);
        self.kernels.contains_key("map")
            && self.peak_watts > 0.0
            && numbers.chain([self.idle_watts, self.peak_watts]).all(|number| (0.0..1e9).contains(&number))
    }
}

/// What [`calibrate`](crate::calibrate) has found for one device and driver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Calibration {
    version: u64,
    device: String,
    driver: String,
    #[serde(flatten)]
    costs: Costs,
}

impl Calibration {
    pub(super) fn new(device: &DeviceInfo, costs: Costs) -> Self {
        Self { version: VERSION, device: device.name.clone(), driver: device.driver.clone().unwrap_or_default(), costs }
    }

    /// Where the calibration of a device is kept, if the user has a place for data.
    pub fn path(device: &DeviceInfo) -> Option<PathBuf> {
        let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let home = || Some(absolute("HOME")?.join(".local/share"));
        let name = format!("{} {}", device.name, device.driver.as_deref().unwrap_or_default());
        let name: String = name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).take(200).collect();
        let root = absolute("XDG_DATA_HOME").or_else(|| absolute("LOCALAPPDATA")).or_else(home)?;
        Some(root.join("flowg/calibration").join(name + ".json"))
    }

    /// The calibration of a device, if there is one. Where this fails, estimates come from the prior.
    pub fn stored(device: &DeviceInfo) -> Result<Option<Self>> {
        Self::path(device).filter(|path| path.is_file()).map(|path| Self::read(&path)).transpose()
    }

    fn read(path: &Path) -> Result<Self> {
        let refuse = |cause: String| FileError::new(path, format!("{cause}; run `flowg calibrate` again"));
        let file = flowg_ir::Bytes::map(path)?;
        let text = &file[..file.len().min(MAX_FILE_BYTES)];
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let value: serde_json::Value = serde_json::from_slice(text).map_err(|cause| refuse(cause.to_string()))?;
        if value["version"] != VERSION {
            return Err(refuse(format!("its version is {}, and this flowg reads {VERSION}", value["version"])).into());
        }
        let stored: Self = serde_json::from_value(value).map_err(|cause| refuse(cause.to_string()))?;
        if stored.costs.is_sound() {
            Ok(stored)
        } else {
            Err(refuse("a cost is missing or out of range".into()).into())
        }
    }

    /// The power counter that it was fitted to. Without one only its times are calibrated.
    pub fn counter(&self) -> Option<&str> {
        self.costs.counter.as_deref()
    }
}

/// A table of the costs.
impl std::fmt::Display for Calibration {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Costs { idle_watts, submit, transfer, kernels, .. } = &self.costs;
        let headings = ["µs/dispatch", "ps/operation", "ps/byte", "µJ/dispatch", "pJ/operation", "pJ/byte"];
        writeln!(f, "{:15}{}", "kernel", headings.map(|heading| format!("{heading:>13}")).concat())?;
        let run = Rates { dispatch: *submit, byte: *transfer, ..Rates::default() };
        for (kind, rates) in
            kernels.iter().map(|(kind, rates)| (kind.as_str(), rates)).chain([("a run's submit", &run)])
        {
            let costs = [rates.dispatch.times(1e6), rates.operation.times(1e12), rates.byte.times(1e12)];
            let numbers = costs.iter().map(|cost| cost.seconds).chain(costs.iter().map(|cost| cost.joules));
            writeln!(f, "{kind:15}{}", numbers.map(|number| format!("{number:13.4}")).collect::<String>())?;
        }
        write!(f, "and {idle_watts:.1} W for as long as a run takes")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The file is frozen: every later version must read it as it is.
    #[test]
    fn version_1_still_opens() {
        let stored = Calibration::read("../../fixtures/calibration/v1.json".as_ref()).unwrap();
        let amount = Amount { dispatches: 2.0, operations: 1e9, bytes: 1e6 };
        let Cost { seconds, joules } = stored.costs.of_step("matvec", amount).plus(stored.costs.of_runs(1.0, 1e3));
        assert_eq!(stored.counter(), Some("NVML"));
        assert!((seconds - (8e-6 + 2e-5 + 4e-7 + 2e-5 + 1e-7)).abs() < 1e-15);
        assert!((stored.costs.with_idle(joules, 1e-4) - (2e-4 + 5e-4 + 1e-4 + 1e-5 + 2e-7 + 1e-2)).abs() < 1e-12);
        assert_eq!(stored.costs.rates("unheard of"), stored.costs.rates("map"));
    }
}
