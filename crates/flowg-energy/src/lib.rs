//! What runs cost in time and energy: the cost model, power counters, and calibration. `docs/energy.md` is its manual.
//!
//! It knows no device. `flowg-runtime` describes one as [`Hardware`], and runs the probes of a calibration on it.
//!
//! ```
//! use flowg_energy::EnergyEstimate;
//!
//! let total: EnergyEstimate = [EnergyEstimate::new(0.01, true), EnergyEstimate::new(0.0025, false)].into_iter().sum();
//! assert_eq!((total.to_string().as_str(), total.measured), ("12.5 mJ", false));
//! ```

mod bound;
mod calibrate;
mod calibration;
mod costs;
mod counter;
mod dispatches;
mod estimate;
mod fit;
mod hardware;
mod probes;

#[doc(hidden)]
pub use bound::{Most, Unbounded, most_joules, scalar_joules};
#[doc(hidden)]
pub use calibrate::{Bench, calibrate};
pub use calibration::Calibration;
#[doc(hidden)]
pub use costs::{Amount, Cost, Costs};
#[doc(hidden)]
pub use dispatches::{Dispatches, Step, number};
pub use estimate::EnergyEstimate;
pub use hardware::{Class, Hardware};
