//! The `wgsl` format: the Kernel IR printed for WebGPU, with a plan that stays inside its default bindings.

mod bindings;
mod code;

use std::collections::BTreeMap;

use flowg_compile::{Contents, Executable, Language, Plan, Program, Target};
use flowg_ir::Module;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use rayon::prelude::*;

use crate::Error;

/// A plan whose kernels are WGSL. A step's buffers are the storage bindings of group 0, in order; its scalars, if it
/// has any, fill the uniform binding after them.
#[doc(hidden)]
pub struct WebProgram {
    program: Program,
    target: Target,
    plan: Plan,
    sources: Vec<String>,
    /// For each Heap buffer of `program`, the buffers of `plan` that hold it, each but the last a full binding.
    parts: BTreeMap<usize, Vec<usize>>,
}

impl WebProgram {
    /// What every WebGPU device has.
    pub fn target() -> Target {
        let mut target = Target::portable();
        target.max_threads = 256;
        (target.float64, target.atomics64) = (false, false);
        target
    }

    /// The same with every optional feature. No adapter's subgroups are smaller than these.
    pub fn target_with_features() -> Target {
        let mut target = Self::target();
        (target.subgroup, target.integer_dot, target.float16) = (4, true, true);
        target
    }

    /// Compiles every function of `module`, with as much of `target` as WGSL has.
    pub fn compile(module: &Module, target: &Target) -> Result<Self, Error> {
        let mut web = Self::target();
        (web.subgroup, web.integer_dot, web.float16) = (target.subgroup, target.integer_dot, target.float16);
        (web.shared_bytes, web.max_threads) = (target.shared_bytes, target.max_threads);
        (web.compute_units, web.half_conversion) = (target.compute_units, target.half_conversion);
        (web.usual, web.tuning) = (target.usual.clone(), target.tuning.clone());
        let program = flowg_compile::compile(module, &web)?;
        let bindings::Fitted { plan, sources, parts } = bindings::fit(&program, web.half_conversion)?;
        Ok(Self { program, target: web, plan, sources, parts })
    }

    /// WebGPU's names for the optional features that its kernels use.
    pub(crate) fn features(&self) -> Vec<&'static str> {
        let all = [
            (code::SUBGROUPS, "subgroups"),
            (code::HALVES, "shader-f16"),
            (code::DOT_PRODUCTS, "packed_4x8_integer_dot_product"),
        ];
        let own = || self.plan.kernels.iter().zip(&self.sources).filter(|(kernel, _)| !kernel.descriptors);
        let is_used = |lines: &str| own().any(|(_, source)| source.contains(lines));
        all.into_iter().filter_map(|(lines, name)| is_used(lines).then_some(name)).collect()
    }

    /// A kernel as naga takes it, which has subgroups but not the directive that asks for them.
    pub fn for_naga(source: &str) -> &str {
        source.strip_prefix(code::SUBGROUPS).unwrap_or(source)
    }

    /// The buffers, kernels and entries.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The code of each of the plan's kernels.
    pub fn sources(&self) -> &[String] {
        &self.sources
    }

    /// Refuses a kernel that naga does not take with the target's capabilities alone.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let mut capabilities = Capabilities::empty();
        capabilities.set(Capabilities::SUBGROUP, self.target.subgroup > 1);
        capabilities.set(Capabilities::SHADER_FLOAT16, self.target.float16);
        let check = |source: &str| {
            let module = naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
            let mut validator = Validator::new(ValidationFlags::all(), capabilities);
            validator.validate(&module).map(drop).map_err(|error| error.emit_to_string(source))
        };
        self.plan.kernels.par_iter().zip(&self.sources).try_for_each(|(kernel, source)| {
            check(Self::for_naga(source))
                .map_err(|cause| Error::Unsupported(vec![format!("kernel {} is not valid WGSL: {cause}", kernel.name)]))
        })
    }

    /// The constants, in the order of their buffers.
    pub(crate) fn constants(&self) -> impl Iterator<Item = &Contents> {
        self.parts.keys().filter_map(|&buffer| self.program.contents(buffer))
    }

    /// The bytes of each of the buffers that hold those.
    pub(crate) fn part_sizes(&self) -> impl Iterator<Item = (usize, u64)> {
        self.parts.values().flatten().filter_map(|&part| Some((part, self.plan.buffers[part].bytes.as_const()? as u64)))
    }

    /// The same for the VM.
    pub fn into_executable(self) -> Executable {
        let mut contents = BTreeMap::new();
        for (&buffer, parts) in &self.parts {
            let whole = self.program.contents(buffer).expect("it lies in the Heap");
            let starts = (0..).step_by(bindings::PART_BYTES as usize);
            let part = |start: u64| whole.slice(start..whole.len().min(start + bindings::PART_BYTES));
            contents.extend(parts.iter().copied().zip(starts.map(part)));
        }
        Executable::new(Language::Wgsl, self.plan, self.target, contents, move |kernel| {
            Self::for_naga(&self.sources[kernel]).as_bytes().to_vec().into()
        })
    }
}
