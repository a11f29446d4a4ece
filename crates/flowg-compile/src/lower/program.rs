//! The compiler's front door and its result.

use std::collections::BTreeMap;

use flowg_ir::{Bytes, Module};

use super::{Lowering, support};
use crate::kernel::Kernel;
use crate::schedule::{Schedule, conditions, of_a_gpu, schedule};
use crate::tuning::Tunable;
use crate::{Contents, Error, Executable, KernelInfo, Language, Plan, Target};

/// A compiled module.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub(crate) plan: Plan,
    pub(crate) kernels: Vec<Kernel>,
    pub(crate) tunables: Vec<Tunable>,
    pub(crate) contents: BTreeMap<usize, Contents>,
}

impl Program {
    /// The buffers and dispatch chains.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The code of each of the plan's kernels.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// What a device must have to run it: `target`, less the 64-bit capabilities that no kernel uses.
    pub fn needs(&self, target: &Target) -> Target {
        let (float64, atomics64) =
            (self.kernels.iter().any(Kernel::uses_float64), self.kernels.iter().any(Kernel::uses_atomics64));
        Target { float64, atomics64, ..target.clone() }
    }

    /// What tuning needs to know of each of the plan's kernels.
    #[doc(hidden)]
    pub fn tunables(&self) -> &[Tunable] {
        &self.tunables
    }

    /// What the plan's buffer with this index holds, if it is in the Heap.
    pub fn contents(&self, buffer: usize) -> Option<&Contents> {
        self.contents.get(&buffer)
    }

    /// The same for a device, which gets each kernel as `print` spells it. `target` is what it was compiled for.
    pub fn into_executable(
        self,
        language: Language,
        target: &Target,
        print: impl Fn(&Kernel, &KernelInfo) -> Bytes + Send + Sync + 'static,
    ) -> Executable {
        let (needs, kernels, infos) = (self.needs(target), self.kernels, self.plan.kernels.clone());
        Executable::new(language, self.plan, needs, self.contents, move |kernel| {
            print(&kernels[kernel], &infos[kernel])
        })
    }
}

/// The schedule that [`compile`] writes kernels for, unless the templates cannot express it.
#[doc(hidden)]
pub fn checked_schedule(module: &Module, target: &Target) -> Result<Schedule, Error> {
    support::check_target(target)?;
    let schedule = schedule(module, target)?;
    support::check_schedule(&schedule, target).map(|()| schedule)
}

/// Compiles every function of `module`. It reads no weights and needs no device.
pub fn compile(module: &Module, target: &Target) -> Result<Program, Error> {
    let mut schedule = checked_schedule(module, target)?;
    for routine in &mut schedule.routines {
        for block in 0..routine.blocks.len() {
            let required = conditions([&routine.blocks[block].graph], |graph, node| of_a_gpu(graph, node, target))?;
            routine.require(block, required, true);
        }
    }
    let mut lowering = Lowering::new(&schedule, target)?;
    schedule.routines.iter().try_for_each(|routine| lowering.entry(routine))?;
    Ok(lowering.finish())
}
