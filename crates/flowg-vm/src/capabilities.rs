//! From what a device offers, and the user's overrides, to the `Target` that kernels are built for.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use flowg_compile::Target;

use crate::error::{Error, Result};

const OVERRIDES: &str = "FLOWG_TARGET";

/// All that a device could be asked for. A [`Target`] is one choice among these.
#[derive(Clone, Debug)]
pub(crate) struct Capabilities {
    /// The sizes of full subgroups with shuffles that a pipeline can require.
    pub(crate) subgroups: Option<RangeInclusive<u32>>,
    pub(crate) subgroups_per_workgroup: u32,
    pub(crate) shared_bytes: u32,
    pub(crate) max_threads: u32,
    pub(crate) compute_units: u32,
    pub(crate) integer_dot: bool,
    /// Whether the integer dot product is worth choosing unasked.
    pub(crate) prefers_integer_dot: bool,
    pub(crate) matrices: Vec<[u32; 3]>,
    /// Whether they are worth choosing unasked.
    pub(crate) prefers_matrices: bool,
    pub(crate) clock: bool,
    pub(crate) float64: bool,
    pub(crate) atomics64: bool,
    pub(crate) mma_layout: bool,
    /// Whether a specification promises that layout. If not, whoever compiles for it must check that it holds.
    pub(crate) promises_mma_layout: bool,
    pub(crate) group_matmul: bool,
    pub(crate) dependent_launch: bool,
    pub(crate) byte_permute: bool,
    pub(crate) tuning: BTreeMap<String, u32>,
}

impl Capabilities {
    /// Those of a device that offers just one choice.
    pub(crate) fn of(target: &Target) -> Self {
        Self {
            subgroups: (target.subgroup > 1).then_some(target.subgroup..=target.subgroup),
            subgroups_per_workgroup: u32::MAX,
            shared_bytes: target.shared_bytes,
            max_threads: target.max_threads,
            compute_units: target.compute_units,
            integer_dot: target.integer_dot,
            prefers_integer_dot: target.integer_dot,
            matrices: target.matrix.into_iter().collect(),
            prefers_matrices: true,
            clock: target.clock,
            float64: target.float64,
            atomics64: target.atomics64,
            mma_layout: target.mma_layout,
            promises_mma_layout: target.mma_layout,
            group_matmul: target.group_matmul,
            dependent_launch: target.dependent_launch,
            byte_permute: target.byte_permute,
            tuning: BTreeMap::new(),
        }
    }

    /// What the user's overrides leave.
    pub(crate) fn allowed(&self) -> Result<Self> {
        let mut allowed = self.clone();
        allowed.apply(&std::env::var_os(OVERRIDES).unwrap_or_default().to_string_lossy())?;
        Ok(allowed)
    }

    /// Refuses kernels that were built for more than the device of this name is allowed.
    pub(crate) fn accept(&self, device: String, target: &Target) -> Result<()> {
        let lacks = self.allowed()?.lacks(target).join(", ");
        let cause = format!("the kernels need what it lacks: {lacks}; compile for `--target portable`");
        if lacks.is_empty() { Ok(()) } else { Err(Error::Unsupported { device, cause }) }
    }

    /// Applies a list such as `subgroup=1,tile=64`.
    fn apply(&mut self, overrides: &str) -> Result<()> {
        let refuse = |cause: String| Error::Environment { variable: OVERRIDES, cause };
        for item in overrides.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            if item == "portable" {
                let portable = Target::portable();
                (self.subgroups, self.integer_dot, self.matrices) = (None, false, Vec::new());
                (self.shared_bytes, self.max_threads) = (portable.shared_bytes, portable.max_threads);
                (self.compute_units, self.clock) = (portable.compute_units, false);
                continue;
            }
            let (name, value) = item
                .split_once('=')
                .and_then(|(name, value)| Some((name.trim(), value.trim().parse::<u32>().ok()?)))
                .ok_or_else(|| refuse(format!("{item:?} is neither `portable` nor NAME=NUMBER")))?;
            match (name, value) {
                ("subgroup", 1) => self.subgroups = None,
                ("subgroup", size) if self.has_subgroup(size) => self.subgroups = Some(size..=size),
                ("integer_dot", 0) => self.integer_dot = false,
                ("integer_dot", 1) if self.integer_dot => self.prefers_integer_dot = true,
                ("matrix", 0) => self.matrices.clear(),
                ("matrix", 1) if !self.matrices.is_empty() => self.prefers_matrices = true,
                ("float64", 0) => self.float64 = false,
                ("atomics64", 0) => self.atomics64 = false,
                ("matrix_depth", depth) => self.matrices.retain(|sides| sides[2] == depth),
                ("mma_layout", 0) => self.mma_layout = false,
                ("group_matmul", 0) => self.group_matmul = false,
                ("dependent_launch", 0) => self.dependent_launch = false,
                ("byte_permute", 0) => self.byte_permute = false,
                (
                    "subgroup" | "integer_dot" | "matrix" | "float64" | "atomics64" | "mma_layout" | "group_matmul"
                    | "dependent_launch" | "byte_permute",
                    _,
                ) => {
                    return Err(refuse(format!("the device does not offer {name}={value}")));
                }
                _ => drop(self.tuning.insert(name.into(), value)),
            }
        }
        Ok(())
    }

    fn has_subgroup(&self, size: u32) -> bool {
        size.is_power_of_two() && self.subgroups.as_ref().is_some_and(|sizes| sizes.contains(&size))
    }

    /// The most invocations in a workgroup whose subgroups have this size; 1 stands for any.
    fn threads(&self, subgroup: u32) -> u32 {
        if subgroup == 1 {
            self.max_threads
        } else {
            self.max_threads.min(self.subgroups_per_workgroup.saturating_mul(subgroup))
        }
    }

    pub(crate) fn target(&self) -> Target {
        let mut target = Target::portable();
        target.subgroup = self.subgroups.as_ref().map_or(1, |sizes| 32.clamp(*sizes.start(), *sizes.end()));
        target.shared_bytes = self.shared_bytes;
        target.max_threads = self.threads(target.subgroup);
        target.compute_units = self.compute_units;
        target.integer_dot = self.integer_dot && self.prefers_integer_dot;
        if target.subgroup > 1 && self.prefers_matrices {
            target.matrix = self.matrices.iter().copied().max_by_key(|&[m, n, k]| ([m, n, k] == [16; 3], m * n * k));
        }
        (target.clock, target.float64, target.atomics64) = (self.clock, self.float64, self.atomics64);
        target.mma_layout = self.mma_layout && self.promises_mma_layout && target.matrix == Some([16; 3]);
        target.group_matmul = self.group_matmul && target.matrix == Some([16; 3]);
        (target.dependent_launch, target.byte_permute) = (self.dependent_launch, self.byte_permute);
        target.tuning = self.tuning.clone();
        target
    }

    /// What kernels built for `target` may use and the device does not have.
    fn lacks(&self, target: &Target) -> Vec<String> {
        let mut lacks = Vec::new();
        if target.subgroup != 1 && !self.has_subgroup(target.subgroup) {
            lacks.push(format!("subgroups of {}", target.subgroup));
        }
        if target.shared_bytes > self.shared_bytes {
            lacks.push(format!("{} bytes of workgroup memory", target.shared_bytes));
        }
        if target.max_threads > self.threads(target.subgroup) {
            lacks.push(format!("workgroups of {}", target.max_threads));
        }
        let features = [
            ("integer dot products", target.integer_dot, self.integer_dot),
            ("a clock", target.clock, self.clock),
            ("f64", target.float64, self.float64),
            ("64-bit atomics", target.atomics64, self.atomics64),
            ("the tile layout of mma", target.mma_layout, self.mma_layout),
            ("asynchronous matmuls", target.group_matmul, self.group_matmul),
            ("dependent launch", target.dependent_launch, self.dependent_launch),
        ];
        lacks.extend(features.into_iter().filter(|&(_, needs, has)| needs && !has).map(|(name, ..)| name.into()));
        if let Some([m, n, k]) = target.matrix.filter(|shape| !self.matrices.contains(shape)) {
            lacks.push(format!("{m}x{n}x{k} cooperative matrices"));
        }
        lacks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(overrides: &str) -> Result<Capabilities> {
        let mut card = Capabilities {
            subgroups: Some(8..=64),
            subgroups_per_workgroup: 16,
            shared_bytes: 65536,
            max_threads: 1024,
            compute_units: 60,
            integer_dot: true,
            prefers_integer_dot: true,
            matrices: vec![[16, 8, 16], [16, 16, 16], [32, 32, 16]],
            prefers_matrices: true,
            clock: false,
            float64: true,
            atomics64: true,
            ..Capabilities::of(&Target::portable())
        };
        card.apply(overrides).map(|()| card)
    }

    #[test]
    fn prefers_subgroups_of_32_and_square_matrices() {
        let target = card("").unwrap().target();
        assert_eq!((target.subgroup, target.max_threads, target.matrix), (32, 512, Some([16; 3])));
        assert!(card("").unwrap().lacks(&target).is_empty());
    }

    #[test]
    fn overrides_lower_capabilities_and_set_tuning() {
        assert_eq!(card("portable").unwrap().target(), Target::portable());
        let target = card("subgroup=1, integer_dot=0,tile=64").unwrap().target();
        assert_eq!((target.subgroup, target.matrix, target.integer_dot), (1, None, false));
        assert_eq!(target.tuning["tile"], 64);
        assert_eq!(card("portable").unwrap().lacks(&card("").unwrap().target()).len(), 5);
    }

    #[test]
    fn emulated_matrices_are_used_only_on_request() {
        let mut software = Capabilities { prefers_matrices: false, ..card("").unwrap() };
        assert_eq!(software.target().matrix, None);
        software.apply("matrix=1").unwrap();
        assert_eq!(software.target().matrix, Some([16; 3]));
    }

    #[test]
    fn overrides_cannot_raise_capabilities() {
        for bad in ["subgroup=128", "subgroup=24", "subgroup=0", "matrix=0,matrix=1", "tile", "tile=-1"] {
            assert!(card(bad).is_err(), "{bad}");
        }
    }
}
