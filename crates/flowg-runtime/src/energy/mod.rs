//! What runs cost in time and energy. docs/energy.md describes the model.

mod calibrate;
mod chain;
mod costs;
mod counter;
mod fit;
mod ledger;
mod probes;

use serde::Serialize;

pub use calibrate::calibrate;
pub(crate) use chain::Chain;
pub use costs::Calibration;
pub(crate) use costs::{Cost, Costs};
pub(crate) use ledger::metered;

/// An amount of energy, and how well it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct EnergyEstimate {
    /// The amount. It stops at 18 megajoules.
    pub picojoules: u64,
    /// Whether all of it comes from a calibration against a power counter, and none from the analytical prior.
    pub measured: bool,
}

impl EnergyEstimate {
    pub(crate) fn new(joules: f64, measured: bool) -> Self {
        Self { picojoules: (joules * 1e12).round() as u64, measured }
    }

    /// The amount in joules.
    pub fn joules(self) -> f64 {
        self.picojoules as f64 / 1e12
    }

    /// What has been added since `earlier`.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        Self { picojoules: self.picojoules.saturating_sub(earlier.picojoules), ..self }
    }
}

impl std::iter::Sum for EnergyEstimate {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let add = |a: Self, b: Self| Self {
            picojoules: a.picojoules.saturating_add(b.picojoules),
            measured: a.measured && b.measured,
        };
        parts.reduce(add).unwrap_or_default()
    }
}

/// As in `12.5 mJ`.
impl std::fmt::Display for EnergyEstimate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let thousands = (self.picojoules.max(1).ilog10() / 3).min(4);
        let amount = self.picojoules as f64 / 1e3f64.powi(thousands as i32);
        let decimals = usize::from(amount < 10.0) + usize::from(amount < 100.0);
        f.pad(&format!("{amount:.decimals$} {}J", ["p", "n", "µ", "m", ""][thousands as usize]))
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
