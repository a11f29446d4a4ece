//! Amounts of energy.

use serde::Serialize;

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
    /// So many joules.
    pub fn new(joules: f64, measured: bool) -> Self {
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
