//! From what a device offers to the `Target` that kernels are built for.

mod overrides;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use flowg_compile::{HalfConversion, Target};

use crate::error::{Error, Result};

/// How long a submit may take where a watchdog may be looking. Windows resets a GPU after two seconds.
pub(crate) const SAFE_SUBMIT: Duration = Duration::from_millis(500);

/// All that a device could be asked for. A [`Target`] is one choice among these.
#[derive(Clone, Debug)]
pub(crate) struct Capabilities {
    /// The sizes of full subgroups with shuffles that a pipeline can require.
    pub(crate) required_subgroups: Option<RangeInclusive<u32>>,
    /// The least size of a subgroup in a pipeline that requires none; 1 if there are no shuffles.
    pub(crate) least_subgroup: u32,
    /// The size that is worth choosing, if the device has it.
    pub(crate) preferred_subgroup: u32,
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
    pub(crate) few_tiles: bool,
    pub(crate) float16: bool,
    pub(crate) prefers_float16: bool,
    /// The ways beside emulation, the best first.
    pub(crate) half_conversions: Vec<HalfConversion>,
    pub(crate) free_no_contraction: bool,
    pub(crate) coherent_workgroups: bool,
    pub(crate) clock: bool,
    pub(crate) float64: bool,
    pub(crate) atomics64: bool,
    pub(crate) mma_layout: bool,
    /// Whether a specification promises that layout. If not, whoever compiles for it must check that it holds.
    pub(crate) promises_mma_layout: bool,
    pub(crate) group_matmul: bool,
    pub(crate) dependent_launch: bool,
    pub(crate) byte_permute: bool,
    pub(crate) tf32: bool,
    /// Whether the host can map memory that kernels use as fast as any.
    pub(crate) unified_memory: bool,
    pub(crate) prefers_unified_memory: bool,
    /// How long a submit may take, if a watchdog may end a longer one.
    pub(crate) longest_submit: Option<Duration>,
    /// Whether its kernels should be compared with the reference before it is first used.
    pub(crate) wants_check: bool,
    /// Whether an override that it cannot follow is passed over, as one that is meant for another device.
    pub(crate) is_lenient: bool,
    pub(crate) tuning: BTreeMap<String, u32>,
}

impl Capabilities {
    /// Those of a device that offers just one choice.
    pub(crate) fn of(target: &Target) -> Self {
        Self {
            required_subgroups: (target.subgroup > 1).then_some(target.subgroup..=target.subgroup),
            least_subgroup: 1,
            preferred_subgroup: 32,
            subgroups_per_workgroup: u32::MAX,
            shared_bytes: target.shared_bytes,
            max_threads: target.max_threads,
            compute_units: target.compute_units,
            integer_dot: target.integer_dot,
            prefers_integer_dot: target.integer_dot,
            matrices: target.matrix.into_iter().collect(),
            prefers_matrices: true,
            few_tiles: target.few_tiles,
            float16: target.float16,
            prefers_float16: target.float16,
            half_conversions: Vec::new(),
            free_no_contraction: target.free_no_contraction,
            coherent_workgroups: target.coherent_workgroups,
            clock: target.clock,
            float64: target.float64,
            atomics64: target.atomics64,
            mma_layout: target.mma_layout,
            promises_mma_layout: target.mma_layout,
            group_matmul: target.group_matmul,
            dependent_launch: target.dependent_launch,
            byte_permute: target.byte_permute,
            tf32: target.tf32,
            unified_memory: false,
            prefers_unified_memory: false,
            longest_submit: None,
            wants_check: false,
            is_lenient: false,
            tuning: BTreeMap::new(),
        }
    }

    /// Refuses kernels that were built for more than the device of this name is allowed.
    pub(crate) fn accept(&self, device: String, target: &Target) -> Result<()> {
        let lacks = self.allowed()?.lacks(target).join(", ");
        let cause = format!("the kernels need what it lacks: {lacks}; compile for `--target portable`");
        if lacks.is_empty() { Ok(()) } else { Err(Error::Unsupported { device, cause }) }
    }

    /// Whether a pipeline can require subgroups of this size.
    pub(crate) fn can_require(&self, size: u32) -> bool {
        self.required_subgroups.as_ref().is_some_and(|sizes| sizes.contains(&size))
    }

    /// Shuffles among a few neighbours work in any subgroup that is at least as large.
    fn has_subgroup(&self, size: u32) -> bool {
        size.is_power_of_two() && (self.can_require(size) || size <= self.least_subgroup)
    }

    /// The largest size that it has, up to `most`.
    fn subgroup_up_to(&self, most: u32) -> u32 {
        (0..=most.ilog2()).rev().map(|power| 1 << power).find(|&size| self.has_subgroup(size)).unwrap_or(1)
    }

    /// The most invocations in a workgroup whose subgroups have this size; 1 stands for any.
    fn threads(&self, subgroup: u32) -> u32 {
        let most = if self.can_require(subgroup) { self.subgroups_per_workgroup } else { u32::MAX };
        self.max_threads.min(most.saturating_mul(subgroup))
    }

    pub(crate) fn target(&self) -> Target {
        let mut target = Target::portable();
        target.subgroup = self.subgroup_up_to(self.preferred_subgroup);
        target.shared_bytes = self.shared_bytes;
        target.max_threads = self.threads(target.subgroup);
        target.compute_units = self.compute_units;
        target.integer_dot = self.integer_dot && self.prefers_integer_dot;
        if self.can_require(target.subgroup) && self.prefers_matrices {
            target.matrix = self.matrices.iter().copied().max_by_key(|&[m, n, k]| ([m, n, k] == [16; 3], m * n * k));
            target.few_tiles = self.few_tiles;
        }
        (target.float16, target.free_no_contraction) = (self.float16 && self.prefers_float16, self.free_no_contraction);
        target.half_conversion = self.half_conversions.first().copied().unwrap_or_default();
        (target.clock, target.float64, target.atomics64) = (self.clock, self.float64, self.atomics64);
        target.mma_layout = self.mma_layout && self.promises_mma_layout && target.matrix == Some([16; 3]);
        target.tf32 = self.tf32 && target.mma_layout;
        target.group_matmul = self.group_matmul && target.matrix == Some([16; 3]);
        (target.dependent_launch, target.byte_permute) = (self.dependent_launch, self.byte_permute);
        target.coherent_workgroups = self.coherent_workgroups;
        target.tuning = self.tuning.clone();
        target
    }

    /// What kernels built for `target` may use and the device does not have.
    fn lacks(&self, target: &Target) -> Vec<String> {
        let mut lacks = Vec::new();
        if !self.has_subgroup(target.subgroup) || target.matrix.is_some() && !self.can_require(target.subgroup) {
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
            ("f16", target.float16, self.float16),
            (
                "that way to round to f16",
                !target.half_conversion.is_emulated(),
                self.half_conversions.contains(&target.half_conversion),
            ),
            ("a clock", target.clock, self.clock),
            ("f64", target.float64, self.float64),
            ("64-bit atomics", target.atomics64, self.atomics64),
            ("the tile layout of mma", target.mma_layout, self.mma_layout),
            ("tiles in TF32", target.tf32, self.tf32),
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
            required_subgroups: Some(8..=64),
            least_subgroup: 8,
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
    fn subgroups_that_cannot_be_required_are_used_in_parts_and_without_matrices() {
        let wave = Capabilities { required_subgroups: None, least_subgroup: 64, ..card("").unwrap() };
        let target = wave.target();
        assert_eq!((target.subgroup, target.max_threads, target.matrix), (32, 1024, None));
        assert!(wave.lacks(&target).is_empty());
        assert_eq!(wave.lacks(&card("").unwrap().target()), ["subgroups of 32"]);
        assert_eq!(card("required_subgroups=0").unwrap().target().subgroup, 8);
    }

    #[test]
    fn a_profile_takes_what_the_device_has_of_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let under = |text: &str| {
            std::fs::write(file.path(), text).unwrap();
            card(&format!("@{}", file.path().display())).map(|card| card.target())
        };
        let target =
            under("# A phone.\r\nsubgroup=128\nfloat16=1, shared_bytes=32768 # less\n\nmax_threads=2048").unwrap();
        assert_eq!(
            (target.subgroup, target.float16, target.shared_bytes, target.max_threads),
            (64, false, 32768, 1024)
        );
        let error = under("matrix=0\nsubgroup").unwrap_err().to_string();
        assert!(error.contains(&format!("{}:2: \"subgroup\" is neither", file.path().display())), "{error}");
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
        for bad in [
            "subgroup=128",
            "subgroup=24",
            "subgroup=0",
            "matrix=0,matrix=1",
            "tile",
            "tile=-1",
            "float16=1",
            "shared_bytes=65537",
            "max_threads=64",
            "@/no/such/file",
        ] {
            assert!(card(bad).is_err(), "{bad}");
        }
    }
}
