//! What a device can do, as far as kernel templates care.

use std::collections::BTreeMap;

use flowg_ir::{Bindings, Dim};
use serde::{Deserialize, Serialize};

use crate::tuning::{PARAMETERS, Settings};

/// The capabilities and tuning values that kernels are built for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Target {
    /// The size of the full subgroups that kernels may require and shuffle within; 1 for no subgroup operations.
    pub subgroup: u32,
    /// Bytes of workgroup memory.
    pub shared_bytes: u32,
    /// The most invocations in a workgroup.
    pub max_threads: u32,
    /// How many compute units (multiprocessors) there are to fill.
    #[doc(hidden)]
    pub compute_units: u32,
    /// Whether there is a dot product of packed signed 8-bit integers.
    pub integer_dot: bool,
    /// `[m, n, k]` of a subgroup's cooperative matrix product with f16 operands and an f32 accumulator. It implies
    /// f16 arithmetic and the Vulkan memory model.
    pub matrix: Option<[u32; 3]>,
    /// Whether kernels can read a clock that the whole device shares.
    #[serde(default)]
    #[doc(hidden)]
    pub clock: bool,
    /// Whether the workgroups of a dispatch have no way to pass data to one another.
    #[serde(skip)]
    pub(crate) isolated_groups: bool,
    /// Whether threads run one after another, each with vectors of four, so that none can wait for another.
    #[serde(skip)]
    pub(crate) serial: bool,
    /// Whether a group may take several dispatches, or be a custom operation's own kernel.
    #[serde(skip)]
    pub(crate) has_passes: bool,
    /// Whether a long sort is cheaper without its indices.
    #[serde(skip)]
    pub(crate) sorts_values: bool,
    /// Overrides of template parameters, by name.
    #[serde(default)]
    #[doc(hidden)]
    pub tuning: BTreeMap<String, u32>,
    /// The values that symbols are expected to have. Kernels are shaped for these, and are right for all.
    #[serde(skip)]
    #[doc(hidden)]
    pub usual: Bindings,
    /// For single kernels, by [key](crate::tuning::Tunable::key), the values of parameters that `tuning` leaves open.
    #[serde(skip)]
    #[doc(hidden)]
    pub winners: BTreeMap<String, Settings>,
}

impl Target {
    /// What every Vulkan 1.2 device with buffer device addresses runs.
    pub fn portable() -> Self {
        Self {
            subgroup: 1,
            shared_bytes: 16 << 10,
            max_threads: 128,
            compute_units: 32,
            integer_dot: false,
            matrix: None,
            clock: false,
            isolated_groups: false,
            serial: false,
            has_passes: false,
            sorts_values: false,
            tuning: BTreeMap::new(),
            usual: Bindings::new(),
            winners: BTreeMap::new(),
        }
    }

    /// What every WebGPU device runs.
    #[doc(hidden)]
    pub fn webgpu() -> Self {
        Self { max_threads: 256, isolated_groups: true, ..Self::portable() }
    }

    /// What the CPU's outline is made for.
    #[doc(hidden)]
    pub fn cpu() -> Self {
        Self { sorts_values: true, clock: true, ..Self::portable() }
    }

    /// WebAssembly on one thread.
    #[doc(hidden)]
    pub fn wasm() -> Self {
        Self { serial: true, isolated_groups: true, ..Self::portable() }
    }

    /// The template parameter `name`: its override, or else `default`.
    pub(crate) fn tuned(&self, name: &str, default: u32) -> u32 {
        debug_assert!(PARAMETERS.iter().any(|(known, _)| *known == name), "{name}");
        self.tuning.get(name).copied().unwrap_or(default)
    }

    /// A dimension's value, or a guess at it.
    pub(crate) fn guess(&self, dim: &Dim) -> u32 {
        self.guess_with(dim, 512)
    }

    /// The same where it costs less to guess too much than too little.
    pub(crate) fn guess_large(&self, dim: &Dim) -> u32 {
        self.guess_with(dim, 1 << 24)
    }

    fn guess_with(&self, dim: &Dim, unknown: i64) -> u32 {
        let value = dim.substitute(|symbol| Some(self.usual.get(symbol).unwrap_or(unknown).into())).as_const();
        value.map_or(i32::MAX, |value| value.clamp(0, i32::MAX.into()) as i32) as u32
    }
}
