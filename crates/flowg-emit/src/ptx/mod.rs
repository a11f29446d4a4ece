//! Prints the Kernel IR as PTX for NVIDIA's cards, from Turing on. docs/plan.md says how a host launches it.

mod arithmetic;
mod code;
mod launch;
mod memory;
mod tiles;
mod writer;

use flowg_compile::{Executable, Kernel, KernelInfo, Language, Target};
use flowg_ir::{Bytes, Module};

use crate::Error;

/// The oldest generation that has all that a target lists. A driver compiles its PTX for any later one too, but for
/// `sm_90a`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Generation {
    Turing,
    Ampere,
    Hopper,
    /// Hopper alone, with `wgmma`.
    HopperOnly,
}

impl Generation {
    fn of(target: &Target) -> Self {
        match target {
            Target { group_matmul: true, .. } => Self::HopperOnly,
            Target { dependent_launch: true, .. } => Self::Hopper,
            Target { matrix: Some([_, _, 16]), .. } => Self::Ampere,
            _ => Self::Turing,
        }
    }

    fn name(self) -> &'static str {
        ["sm_75", "sm_80", "sm_90", "sm_90a"][self as usize]
    }
}

/// The module of one kernel, whose entry point has the kernel's name.
pub fn text(kernel: &Kernel, name: &str, target: &Target) -> String {
    code::print(kernel, name, target)
}

/// Compiles every function of `module`. A target without subgroups of 32, as the portable one is, stands for Turing.
pub fn compile(module: &Module, target: &Target) -> Result<Executable, Error> {
    let mut own = if target.subgroup == 32 { target.clone() } else { Target::cuda(75) };
    (own.usual, own.custom_kernels) = (target.usual.clone(), false);
    own.matrix = own.matrix.filter(|sides| matches!(sides, [16, 16, 8 | 16]));
    let (program, target) = (flowg_compile::compile(module, &own)?, own.clone());
    let print = move |kernel: &Kernel, info: &KernelInfo| Bytes::from(text(kernel, &info.name, &target).into_bytes());
    Ok(program.into_executable(Language::Ptx, &own, print).with_metadata(module.metadata().clone()))
}
