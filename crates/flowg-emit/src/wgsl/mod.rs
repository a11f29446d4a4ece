//! The `wgsl` format: the Kernel IR printed for WebGPU's default limits, with a plan that stays inside them.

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
    plan: Plan,
    sources: Vec<String>,
    /// For each Heap buffer of `program`, the buffers of `plan` that hold it, each but the last a full binding.
    parts: BTreeMap<usize, Vec<usize>>,
}

impl WebProgram {
    /// What every WebGPU device has.
    pub fn target() -> Target {
        let mut target = Target::portable();
        (target.max_threads, target.coherent_workgroups) = (256, false);
        (target.float64, target.atomics64) = (false, false);
        target
    }

    /// Compiles every function of `module`. Of `target`, only the usual sizes count.
    pub fn compile(module: &Module, target: &Target) -> Result<Self, Error> {
        let mut web = Self::target();
        web.usual = target.usual.clone();
        let program = flowg_compile::compile(module, &web)?;
        let bindings::Fitted { plan, sources, parts } = bindings::fit(&program)?;
        Ok(Self { program, plan, sources, parts })
    }

    /// The buffers, kernels and entries.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The code of each of the plan's kernels.
    pub fn sources(&self) -> &[String] {
        &self.sources
    }

    /// Refuses a kernel that naga does not take with no optional capability, as on any WebGPU device.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let check = |source: &str| {
            let module = naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
            let mut validator = Validator::new(ValidationFlags::all(), Capabilities::empty());
            validator.validate(&module).map(drop).map_err(|error| error.emit_to_string(source))
        };
        self.plan.kernels.par_iter().zip(&self.sources).try_for_each(|(kernel, source)| {
            check(source)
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
        Executable::new(Language::Wgsl, self.plan, Self::target(), contents, move |kernel| {
            self.sources[kernel].clone().into_bytes().into()
        })
    }
}
