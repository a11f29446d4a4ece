//! The CPU device of flowg. It runs the fused groups and the memory plan that the compiler makes for every device.
//!
//! Programs use it through `flowg-runtime`; this interface changes with that crate.
//!
//! ```
//! use flowg_cpu::{Machine, Processor};
//! use flowg_ir::{Bindings, Builder, DType, Module, Tensor, Type};
//!
//! let mut module = Module::new();
//! let mut b = Builder::new(&mut module, "square");
//! let x = b.input("x", Type::new(DType::F32, [2]));
//! let y = b.mul(x, x)?;
//! b.output("y", y);
//! let function = b.finish()?;
//! module.add_function(function)?;
//!
//! let sizes = Bindings::new();
//! let mut machine = Machine::load(Processor::detect()?, &module, &sizes, &[], &mut |_, _| ())?;
//! machine.run("square", &[Tensor::from_f32([2], &[3.0, -4.0])?], &sizes)?;
//! assert_eq!(machine.outputs()?[0].to_f32(), [9.0, 16.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod expr;
mod kernels;
mod load;
mod machine;
mod memory;
mod phases;
mod pool;
mod prepare;
mod processor;
mod simd;
mod weights;

#[doc(hidden)]
pub use machine::{Machine, Timing};
#[doc(hidden)]
pub use processor::Processor;

/// Why a module could not be loaded or run on the CPU.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[doc(hidden)]
pub enum Error {
    /// The compiler refused the module.
    #[error(transparent)]
    Compile(#[from] flowg_compile::Error),
    /// A size has no value, or one out of its bounds.
    #[error(transparent)]
    Size(#[from] flowg_ir::Error),
    /// The inputs are not what the function takes.
    #[error("{0}")]
    Input(String),
    /// An assertion of the graph failed, with this message.
    #[error("{0}")]
    Assertion(String),
    /// The run was asked to end.
    #[error("{}", flowg_ir::interrupt::MESSAGE)]
    Interrupted,
    /// The instruction set or the threads that were asked for cannot be had.
    #[error("{0}")]
    Setting(String),
    /// The buffers do not fit.
    #[error(
        "the job is too large for this machine's memory: beside the rest, there is no room for the {bytes} bytes of \
         {name}; try smaller sizes or a shorter context"
    )]
    Memory {
        /// What was being given memory.
        name: String,
        /// How much.
        bytes: u64,
    },
    /// A kernel broke one of its own rules.
    #[error("a CPU kernel failed, which is a fault in flowg; `--device ref` may run the model")]
    Kernel,
}
