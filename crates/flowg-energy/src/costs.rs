//! The cost model of one device, and its prior.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Class, Hardware};

// M. Horowitz, "Computing's energy problem", ISSCC 2014, at 45 nm: the mean of a multiplication and an addition in f32
// and in f16, and the low end for a byte of DDR memory.
pub(crate) const F32_JOULES: f64 = 2.3e-12;
const F16_JOULES: f64 = 0.75e-12;
pub(crate) const DDR_JOULES: f64 = 160e-12;
// M. O'Connor and others, "Fine-grained DRAM", MICRO 2017: about 4 pJ for a bit of HBM2.
const HBM_JOULES: f64 = 32e-12;

/// Some dispatches of one step.
#[derive(Clone, Copy, Default)]
pub struct Amount {
    /// How many.
    pub dispatches: f64,
    /// Their arithmetic operations.
    pub operations: f64,
    /// The bytes that they read and write.
    pub bytes: f64,
}

impl Amount {
    /// With `other` added so many times.
    pub fn plus(self, other: Self, times: f64) -> Self {
        Self {
            dispatches: self.dispatches + times * other.dispatches,
            operations: self.operations + times * other.operations,
            bytes: self.bytes + times * other.bytes,
        }
    }
}

/// Time and energy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    /// The time.
    pub seconds: f64,
    /// The energy.
    pub joules: f64,
}

impl Cost {
    /// The sum of both.
    pub fn plus(self, other: Self) -> Self {
        Self { seconds: self.seconds + other.seconds, joules: self.joules + other.joules }
    }

    pub(crate) fn times(self, count: f64) -> Self {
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
pub struct Costs {
    /// The power counter that the joules were fitted to.
    pub counter: Option<String>,
    /// The power for as long as a run takes.
    pub idle_watts: f64,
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
    pub(crate) fn prior(device: &Hardware) -> Self {
        let units = f64::from(device.units);
        let ddr = (8e9 * units).min(60e9);
        // Seconds for a submit and a dispatch; then for each second: bytes moved, bytes transferred, and the operations
        // of a matmul and of any other kernel.
        let ([submit, dispatch], [memory, bus, matmul, other], idle_watts) = match device.class {
            Class::DiscreteGpu => ([20e-6, 3e-6], [18e9 * units, 16e9, 1e11 * units, 1e11 * units], 0.7 * units),
            Class::IntegratedGpu => ([60e-6, 8e-6], [50e9, 6e9, 2e10 * units, 2e10 * units], 8.0),
            Class::Cpu => {
                let together = units.powf(0.8);
                ([1e-6, 1e-6 + 2e-7 * units], [ddr, 8e9, 6e10 * together, 4e9 * together], 5.0 + 4.0 * units)
            }
            Class::SoftwareGpu => ([60e-6, 25e-6], [ddr / 8.0, 4e9, 2e9 * units, 5e8 * units], 5.0 + 4.0 * units),
            Class::Interpreter => ([1e-6, 1e-6], [1e9, 4e9, 5e8, 5e7], 9.0),
        };
        let is_discrete = device.class == Class::DiscreteGpu;
        let fixed = |seconds: f64| Cost { seconds, joules: 0.1 * idle_watts * seconds };
        let rates = |speed: f64, joules| Rates {
            dispatch: fixed(dispatch),
            operation: Cost { seconds: speed.recip(), joules },
            byte: Cost { seconds: memory.recip(), joules: if is_discrete { HBM_JOULES } else { DDR_JOULES } },
        };
        let (plain, tiled) =
            (rates(matmul, F32_JOULES), rates(matmul * if is_discrete { 15.0 } else { 3.0 }, F16_JOULES));
        let kernels = [
            ("map", rates(other, F32_JOULES)),
            ("matmul", plain),
            ("attention", plain),
            ("matvec", rates(matmul * 4.0, F16_JOULES)),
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

    pub(crate) fn rates(&self, kind: &str) -> Rates {
        self.kernels.get(kind).or(self.kernels.get("map")).copied().unwrap_or_default()
    }

    /// What dispatches of one template cost.
    pub fn of_step(&self, kind: &str, amount: Amount) -> Cost {
        let Rates { dispatch, operation, byte } = self.rates(kind);
        dispatch.times(amount.dispatches).plus(operation.times(amount.operations)).plus(byte.times(amount.bytes))
    }

    /// What runs cost beside their steps.
    pub fn of_runs(&self, submits: f64, transferred: f64) -> Cost {
        self.submit.times(submits).plus(self.transfer.times(transferred))
    }

    /// The whole energy of work that took `seconds`.
    pub fn with_idle(&self, joules: f64, seconds: f64) -> f64 {
        (joules + self.idle_watts * seconds).min(self.peak_watts * seconds)
    }

    pub(crate) fn is_sound(&self) -> bool {
        let rates = self.kernels.values().flat_map(|rates| [rates.dispatch, rates.operation, rates.byte]);
        let numbers = rates.chain([self.submit, self.transfer]).flat_map(|cost| [cost.seconds, cost.joules]);
        self.kernels.contains_key("map")
            && self.peak_watts > 0.0
            && numbers.chain([self.idle_watts, self.peak_watts]).all(|number| (0.0..1e9).contains(&number))
    }
}
