//! What a device can do, as far as kernel templates care.

use std::collections::BTreeMap;

use flowg_ir::{Bindings, Dim};
use serde::{Deserialize, Serialize};

use crate::tuning::{PARAMETERS, Settings};

/// The capabilities and tuning values that kernels are built for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Target {
    /// How many neighbouring threads may shuffle among themselves; 1 for no subgroup operations. A device's subgroups
    /// may be a multiple of that, unless there are matrices.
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
    /// `[m, n, k]` of a subgroup's cooperative matmul with f16 operands and an f32 accumulator. It implies
    /// f16 arithmetic and the Vulkan memory model.
    pub matrix: Option<[u32; 3]>,
    /// Whether registers hold fewer tiles than on NVIDIA's cards. On RDNA 3 each half of a subgroup has a whole operand.
    #[serde(skip)]
    #[doc(hidden)]
    pub few_tiles: bool,
    /// Whether arithmetic on pairs of f16 is worth using.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub float16: bool,
    /// How SPIR-V and WGSL convert between f32 and f16.
    #[serde(default, skip_serializing_if = "HalfConversion::is_emulated")]
    #[doc(hidden)]
    pub half_conversion: HalfConversion,
    /// Whether SPIR-V's `NoContraction` on a subtraction costs nothing. MoltenVK makes an unoptimized call of each.
    #[serde(skip)]
    #[doc(hidden)]
    pub free_no_contraction: bool,
    /// Whether kernels can read a clock that the whole device shares.
    #[serde(default)]
    #[doc(hidden)]
    pub clock: bool,
    /// Whether there is f64 arithmetic. In a compiled plan: whether a kernel uses it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub float64: bool,
    /// Whether 64-bit words can be compared and exchanged atomically. In a compiled plan: whether a kernel does so.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub atomics64: bool,
    /// Whether the lanes hold a tile of 16 by 16 as [`Ty::Matrix`](crate::kernel::Ty::Matrix) describes, so that a kernel
    /// may build tiles in its registers and read them there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mma_layout: bool,
    /// Whether there are also tiles of 16 by 16 by 8 in [TF32](crate::kernel::Role::A32).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tf32: bool,
    /// Whether four subgroups can multiply together in the background, as [`GroupMatMul`](crate::kernel::GroupMatMul) has
    /// it, and threads can [copy](crate::kernel::AsyncCopy) its operands in the background.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub group_matmul: bool,
    /// Whether a dispatch can start before the one before it has ended, and wait for it later.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dependent_launch: bool,
    /// Whether one instruction [picks bytes](crate::kernel::Binary::PickBytes) out of two words.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub byte_permute: bool,
    /// Whether the threads of a workgroup can wait for one another. If not, they may run one after another.
    #[serde(skip, default = "yes")]
    pub workgroup_barriers: bool,
    /// Whether the workgroups of a dispatch can pass data to one another through memory. On Metal they cannot.
    #[serde(skip)]
    pub coherent_workgroups: bool,
    /// Whether one thread computes on vectors of four as fast as on scalars.
    #[serde(skip)]
    pub vector_unit: bool,
    /// Whether a fused group may take several dispatches, as a long scan or a radix sort does.
    #[serde(skip, default = "yes")]
    pub multi_dispatch: bool,
    /// Whether a long sort is cheaper without its indices.
    #[serde(skip, default = "yes")]
    pub value_sorts: bool,
    /// Whether a matmul in f64 stays one. If not, it becomes a reduction.
    #[serde(skip)]
    pub double_matmuls: bool,
    /// Whether a custom operation runs as its WGSL or SPIR-V kernel. If not, it needs a body.
    #[serde(skip, default = "yes")]
    pub custom_kernels: bool,
    /// Whether the host can reach state in Metrics and Control while a run goes on.
    #[serde(skip, default = "yes")]
    pub mapped_state: bool,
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

/// A way to convert between f32 and f16 that rounds to the nearest, ties to even, and keeps subnormal halves. Neither
/// SPIR-V nor WGSL promises that of its packing instructions, and AMD's truncate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HalfConversion {
    /// Arithmetic on bits, which is right on any device.
    #[default]
    Emulated,
    /// The packing instructions, on a device that has been checked.
    Packing,
    /// A conversion under a declared rounding mode, on a device that has been seen to keep subnormals.
    Rounding,
    /// The same, with subnormals declared too.
    Preserving,
}

impl HalfConversion {
    /// Whether it asks nothing of a device.
    pub fn is_emulated(&self) -> bool {
        *self == Self::Emulated
    }
}

fn yes() -> bool {
    true
}

impl Target {
    /// What every Vulkan 1.2 device with buffer device addresses runs. A model in f64 needs a device that has that too.
    pub fn portable() -> Self {
        Self {
            subgroup: 1,
            shared_bytes: 16 << 10,
            max_threads: 128,
            compute_units: 32,
            integer_dot: false,
            matrix: None,
            few_tiles: false,
            float16: false,
            half_conversion: HalfConversion::Emulated,
            free_no_contraction: false,
            clock: false,
            float64: true,
            atomics64: true,
            mma_layout: false,
            tf32: false,
            group_matmul: false,
            dependent_launch: false,
            byte_permute: false,
            workgroup_barriers: true,
            coherent_workgroups: false,
            vector_unit: false,
            multi_dispatch: true,
            value_sorts: true,
            double_matmuls: true,
            custom_kernels: true,
            mapped_state: true,
            tuning: BTreeMap::new(),
            usual: Bindings::new(),
            winners: BTreeMap::new(),
        }
    }

    /// What every NVIDIA card of a compute capability has under CUDA, such as 80 for `sm_80`.
    pub fn cuda(compute_capability: u32) -> Self {
        let is_hopper = compute_capability == 90;
        Self {
            subgroup: 32,
            shared_bytes: if is_hopper { 227 << 10 } else { 48 << 10 },
            max_threads: 1024,
            compute_units: if is_hopper { 132 } else { 64 },
            integer_dot: true,
            matrix: Some([16, 16, if compute_capability < 80 { 8 } else { 16 }]),
            clock: true,
            mma_layout: compute_capability >= 80,
            tf32: compute_capability >= 80,
            group_matmul: is_hopper,
            dependent_launch: compute_capability >= 90,
            byte_permute: true,
            coherent_workgroups: true,
            custom_kernels: false,
            ..Self::portable()
        }
    }

    /// One dispatch for each fused group, and no optional capability: where a new back end starts from.
    pub fn minimal() -> Self {
        Self {
            float64: false,
            atomics64: false,
            multi_dispatch: false,
            double_matmuls: false,
            value_sorts: false,
            custom_kernels: false,
            mapped_state: false,
            ..Self::portable()
        }
    }

    /// Whether kernels may reach into tiles.
    pub(crate) fn has_open_tiles(&self) -> bool {
        self.mma_layout && self.matrix == Some([16; 3]) && self.subgroup == 32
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
