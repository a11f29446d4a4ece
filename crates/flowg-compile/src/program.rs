//! The compiler's front door and its result.

use std::collections::HashMap;

use flowg_ir::Module;

use crate::conditions::{conditions, of_a_gpu};
use crate::kernel::Kernel;
use crate::lower::Lowering;
use crate::outline::{Outline, outline};
use crate::tuning::Tunable;
use crate::{Contents, Error, Plan, Target, support};

/// A compiled module.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub(crate) plan: Plan,
    pub(crate) kernels: Vec<Kernel>,
    pub(crate) tunables: Vec<Tunable>,
    pub(crate) contents: HashMap<usize, Contents>,
}

impl Program {
    /// The buffers and dispatch chains.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The code of each of the plan's kernels.
    #[doc(hidden)]
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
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
}

fn with_passes(target: &Target) -> Target {
    Target { has_passes: !target.serial, sorts_values: !target.serial, ..target.clone() }
}

/// The outline that [`compile`] writes kernels for, unless the templates cannot express it.
#[doc(hidden)]
pub fn checked_outline(module: &Module, target: &Target) -> Result<Outline, Error> {
    support::check_target(target)?;
    let outline = outline(module, &with_passes(target))?;
    support::check_outline(&outline).map(|()| outline)
}

/// Compiles every function of `module`. It reads no weights and needs no device.
pub fn compile(module: &Module, target: &Target) -> Result<Program, Error> {
    let (mut outline, target) = (checked_outline(module, target)?, &with_passes(target));
    for routine in &mut outline.routines {
        for block in 0..routine.blocks.len() {
            routine.require(
                block,
                conditions([&routine.blocks[block].graph], |graph, node| of_a_gpu(graph, node, target))?,
                true,
            );
        }
    }
    let mut lowering = Lowering::new(&outline, target)?;
    outline.routines.iter().try_for_each(|routine| lowering.entry(routine))?;
    Ok(lowering.finish())
}
