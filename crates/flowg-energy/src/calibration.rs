//! The file that holds a device's calibration.

use std::path::{Path, PathBuf};

use flowg_io::Error;
use serde::{Deserialize, Serialize};

use crate::Hardware;
use crate::costs::{Costs, Rates};

const VERSION: u64 = 1;
const MAX_FILE_BYTES: usize = 1 << 20;

impl Costs {
    /// The device's calibration, or the prior if it has none that can be read.
    pub fn of(device: impl Into<Hardware>) -> Self {
        let device = device.into();
        Calibration::stored(device.clone()).ok().flatten().map_or_else(|| Self::prior(&device), |stored| stored.costs)
    }
}

/// What `flowg calibrate` has found for one device and driver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Calibration {
    version: u64,
    device: String,
    driver: String,
    #[serde(flatten)]
    costs: Costs,
}

impl Calibration {
    pub(super) fn new(device: &Hardware, costs: Costs) -> Self {
        Self { version: VERSION, device: device.name.clone(), driver: device.driver.clone(), costs }
    }

    /// Where the calibration of a device is kept, if the user has a place for data.
    pub fn path(device: impl Into<Hardware>) -> Option<PathBuf> {
        let device = device.into();
        let name = format!("{} {}", device.name, device.driver);
        let name: String = name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).take(200).collect();
        Some(flowg_io::folders::data()?.join("calibration").join(name + ".json"))
    }

    /// The calibration of a device, if there is one. Where this fails, estimates come from the prior.
    pub fn stored(device: impl Into<Hardware>) -> Result<Option<Self>, Error> {
        Self::path(device).filter(|path| path.is_file()).map(|path| Self::read(&path)).transpose()
    }

    fn read(path: &Path) -> Result<Self, Error> {
        let refuse = |cause: String| Error::new(path, format!("{cause}; run `flowg calibrate` again"));
        let file = flowg_ir::Bytes::map(path).map_err(|cause| refuse(cause.cause().into()))?;
        let text = &file[..file.len().min(MAX_FILE_BYTES)];
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let value: serde_json::Value = serde_json::from_slice(text).map_err(|cause| refuse(cause.to_string()))?;
        if value["version"] != VERSION {
            return Err(refuse(format!("its version is {}, and this flowg reads {VERSION}", value["version"])));
        }
        let stored: Self = serde_json::from_value(value).map_err(|cause| refuse(cause.to_string()))?;
        if stored.costs.is_sound() { Ok(stored) } else { Err(refuse("a cost is missing or out of range".into())) }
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
    use crate::costs::{Amount, Cost};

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
