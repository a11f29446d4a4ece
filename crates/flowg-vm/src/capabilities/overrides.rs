//! `FLOWG_TARGET`, by which a user asks for less than a device offers, or for what it would not choose unasked.

use std::time::Duration;

use flowg_compile::Target;

use super::Capabilities;
use crate::error::{Error, Result};

const VARIABLE: &str = "FLOWG_TARGET";
/// The largest profile that is read.
const PROFILE_BYTES: u64 = 64 << 10;

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn setting(item: &str) -> Result<(&str, u32), String> {
    let setting = item.split_once('=').and_then(|(name, value)| Some((name.trim(), value.trim().parse().ok()?)));
    setting.ok_or_else(|| format!("{item:?} is neither `portable` nor NAME=NUMBER"))
}

impl Capabilities {
    /// What the user's overrides leave.
    pub(crate) fn allowed(&self) -> Result<Self> {
        let mut allowed = self.clone();
        allowed.apply(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())?;
        Ok(allowed)
    }

    /// Applies a list such as `subgroup=1,tile=64`.
    pub(super) fn apply(&mut self, overrides: &str) -> Result<()> {
        let apply = |item: &str| match item.strip_prefix('@') {
            Some(path) => self.apply_profile(path),
            None if self.apply_item(item)? || self.is_lenient => Ok(()),
            None => Err(format!("the device does not offer {item}")),
        };
        items(overrides).try_for_each(apply).map_err(|cause| Error::Environment { variable: VARIABLE, cause })
    }

    /// Applies the lists in a file that describes another device, as far as this one can follow them.
    fn apply_profile(&mut self, path: &str) -> Result<(), String> {
        let text = std::fs::File::open(path)
            .and_then(|file| std::io::read_to_string(std::io::Read::take(file, PROFILE_BYTES + 1)));
        let text = text.map_err(|cause| format!("{path}: {cause}"))?;
        if text.len() as u64 > PROFILE_BYTES {
            return Err(format!("{path}: it passes the limit of {} KiB", PROFILE_BYTES >> 10));
        }
        for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
            for item in items(line.split_once('#').map_or(line, |(list, _)| list)) {
                self.apply_item(item).map_err(|cause| format!("{path}:{number}: {cause}"))?;
            }
        }
        Ok(())
    }

    /// Comes as near to an item as the device can, and tells whether that is all the way.
    fn apply_item(&mut self, item: &str) -> Result<bool, String> {
        let portable = Target::portable();
        if item == "portable" {
            (self.required_subgroups, self.least_subgroup) = (None, 1);
            (self.integer_dot, self.float16, self.clock, self.free_no_contraction) = (false, false, false, false);
            (self.matrices, self.half_conversions) = Default::default();
            (self.shared_bytes, self.max_threads) = (portable.shared_bytes, portable.max_threads);
            (self.compute_units, self.coherent_workgroups) = (portable.compute_units, portable.coherent_workgroups);
            return Ok(true);
        }
        let lower = |limit: &mut u32, value: u32, least: u32| {
            *limit = value.max(least).min(*limit);
            *limit == value
        };
        // Turns a capability off, or has it chosen.
        let switch = |offered: &mut bool, preferred: &mut bool, value: u32| {
            (*offered, *preferred) = (*offered && value > 0, value > 0);
            value == u32::from(*offered)
        };
        let (name, value) = setting(item)?;
        let unasked = &mut false;
        Ok(match name {
            "subgroup" => self.keep_subgroup(value),
            "required_subgroups" => {
                self.required_subgroups.take_if(|_| value == 0);
                value == u32::from(self.required_subgroups.is_some())
            }
            "shared_bytes" => lower(&mut self.shared_bytes, value, portable.shared_bytes),
            "max_threads" => lower(&mut self.max_threads, value, portable.max_threads),
            "compute_units" => {
                self.compute_units = value.clamp(1, 4096);
                self.compute_units == value
            }
            "integer_dot" => switch(&mut self.integer_dot, &mut self.prefers_integer_dot, value),
            "float16" => switch(&mut self.float16, &mut self.prefers_float16, value),
            "unified_memory" => switch(&mut self.unified_memory, &mut self.prefers_unified_memory, value),
            "matrix" => {
                self.matrices.retain(|_| value > 0);
                switch(&mut !self.matrices.is_empty(), &mut self.prefers_matrices, value)
            }
            "matrix_depth" => {
                self.matrices.retain(|sides| sides[2] == value);
                true
            }
            "half_conversion" => {
                self.half_conversions.retain(|_| value > 0);
                value == u32::from(!self.half_conversions.is_empty())
            }
            "free_no_contraction" => switch(&mut self.free_no_contraction, unasked, value),
            "few_tiles" => {
                self.few_tiles = value > 0;
                true
            }
            "coherent_workgroups" => switch(&mut self.coherent_workgroups, unasked, value),
            "float64" => switch(&mut self.float64, unasked, value),
            "atomics64" => switch(&mut self.atomics64, unasked, value),
            "mma_layout" => switch(&mut self.mma_layout, unasked, value),
            "group_matmul" => switch(&mut self.group_matmul, unasked, value),
            "dependent_launch" => switch(&mut self.dependent_launch, unasked, value),
            "byte_permute" => switch(&mut self.byte_permute, unasked, value),
            "tf32" => switch(&mut self.tf32, unasked, value),
            "check" => switch(&mut self.wants_check, unasked, value),
            "submit_ms" => {
                self.longest_submit = (value > 0).then(|| Duration::from_millis(value.into()));
                true
            }
            _ => {
                self.tuning.insert(name.into(), value);
                true
            }
        })
    }

    /// Leaves only subgroups of `size`, or of the largest size below it that there is.
    fn keep_subgroup(&mut self, size: u32) -> bool {
        let kept = self.subgroup_up_to(size.max(1));
        self.required_subgroups = self.can_require(kept).then_some(kept..=kept);
        (self.least_subgroup, self.preferred_subgroup) = (self.least_subgroup.min(kept), kept);
        kept == size
    }
}
