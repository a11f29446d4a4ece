//! What a device can do, as far as kernel templates care.

use std::collections::BTreeMap;

use flowg_ir::{Bindings, Dim};
use serde::{Deserialize, Serialize};

/// The templates' parameters, and the values that each may take.
const PARAMETERS: &[(&str, &[u32])] = &[
    ("attention.batch", &[8, 16, 32, 64]),
    ("attention.heads", &[1, 2, 4]),
    ("attention.resident", &[128, 256, 512, 1024, 2048]),
    ("attention.share", &[64, 128, 256, 512, 1024]),
    ("attention.threads", &[64, 128, 256, 512, 1024]),
    ("map.threads", &[64, 128, 256]),
    ("matvec.resident", &[256, 512, 1024, 1536, 2048, 4096]),
    ("matvec.rows", &[16, 32, 64, 128, 256]),
    ("matvec.threads", &[128, 256, 512, 1024]),
    ("matvec.words", &[8, 16, 24, 32, 48, 64, 96]),
    ("reduce.threads", &[64, 128, 256, 512, 1024]),
    ("tile_attention.block", &[32, 64]),
    ("tile_attention.subgroups", &[2, 4, 8]),
    ("tile_matmul.across", &[1, 2, 4]),
    ("tile_matmul.columns", &[64, 128, 256]),
    ("tile_matmul.depth", &[32, 64, 128]),
    ("tile_matmul.down", &[1, 2, 4]),
    ("tile_matmul.fill", &[45, 90, 180]),
    ("tile_matmul.height", &[32, 64, 128, 256]),
];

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
    pub compute_units: u32,
    /// Whether there is a dot product of packed signed 8-bit integers.
    pub integer_dot: bool,
    /// `[m, n, k]` of a subgroup's cooperative matrix product with f16 operands and an f32 accumulator. It implies
    /// f16 arithmetic and the Vulkan memory model.
    pub matrix: Option<[u32; 3]>,
    /// Overrides of template parameters, by name.
    #[serde(default)]
    pub tuning: BTreeMap<String, u32>,
    /// The values that symbols are expected to have. Kernels are shaped for these, and are right for all.
    #[serde(skip)]
    pub usual: Bindings,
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
            tuning: BTreeMap::new(),
            usual: Bindings::new(),
        }
    }

    /// The template parameter `name`: its override, or else `default`.
    pub(crate) fn tuned(&self, name: &str, default: u32) -> u32 {
        debug_assert!(PARAMETERS.iter().any(|(known, _)| *known == name), "{name}");
        self.tuning.get(name).copied().unwrap_or(default)
    }

    /// A dimension's value, or a guess at it.
    pub(crate) fn guess(&self, dim: &Dim) -> u32 {
        let value = dim.substitute(|symbol| Some(self.usual.get(symbol).unwrap_or(512).into())).as_const();
        value.map_or(i32::MAX, |value| value.clamp(0, i32::MAX.into()) as i32) as u32
    }

    /// What is wrong with the overrides, if anything.
    pub(crate) fn tuning_fault(&self) -> Option<String> {
        self.tuning.iter().find_map(|(name, value)| match PARAMETERS.iter().find(|(known, _)| known == name) {
            None => Some(format!("no template has a parameter {name:?}")),
            Some((_, values)) if !values.contains(value) => Some(format!("{name} must be one of {values:?}")),
            Some(_) => None,
        })
    }
}
