//! Prints the Kernel IR as SPIR-V 1.5 for Vulkan.
//!
//! A kernel of flowg's has no descriptor sets: its buffers are device addresses in its arguments.

mod code;
mod declarations;

use flowg_compile::kernel::Kernel;

/// The SPIR-V module of `kernel`, with the entry point `main`.
pub fn words(kernel: &Kernel) -> Vec<u32> {
    kernel.foreign.as_ref().map_or_else(|| code::print(kernel), |foreign| foreign.spirv.clone())
}
