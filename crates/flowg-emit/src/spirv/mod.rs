//! Prints the Kernel IR as SPIR-V 1.5 for Vulkan.
//!
//! A kernel of flowg's has no descriptor sets: its buffers are device addresses in its arguments.

mod code;
mod declarations;

use flowg_compile::{Executable, Kernel, Language, Target};
use flowg_ir::{Bytes, Module};

use crate::Error;

/// The SPIR-V module of a kernel that was written for `target`, with the entry point `main`.
pub fn words(kernel: &Kernel, target: &Target) -> Vec<u32> {
    kernel.foreign.as_ref().map_or_else(|| code::print(kernel, target), |foreign| foreign.spirv.clone())
}

/// Compiles every function of `module`.
pub fn compile(module: &Module, target: &Target) -> Result<Executable, Error> {
    // A target that was made for another back end keeps only what Vulkan can have.
    let mut target = target.clone();
    (target.group_matmul, target.dependent_launch, target.byte_permute, target.tf32) = Default::default();
    let printed_for = target.clone();
    let print = move |kernel: &Kernel, _: &_| {
        Bytes::from(Vec::from_iter(words(kernel, &printed_for).into_iter().flat_map(u32::to_le_bytes)))
    };
    Ok(flowg_compile::compile(module, &target)?
        .into_executable(Language::Spirv, &target, print)
        .with_metadata(module.metadata().clone()))
}
