//! The flowg compiler: a module in, a plan of dispatches and their kernels out.
//!
//! Each function is simplified, cut into fused groups, and scheduled. Each distinct group becomes one kernel.
//! Programs use it through `flowg-runtime` and `flowg-emit`: only [`Target`] and [`Error`] are promised.
//!
//! ```
//! use flowg_compile::{Target, compile};
//! use flowg_ir::{Builder, DType, Module, ReduceOp, Type};
//!
//! let mut module = Module::new();
//! let mut b = Builder::new(&mut module, "squares");
//! let x = b.input("x", Type::new(DType::F32, [8, 100]));
//! let squares = b.mul(x, x)?;
//! let sums = b.reduce(ReduceOp::Sum, squares, 1)?;
//! b.output("sums", sums);
//! let function = b.finish()?;
//! module.add_function(function)?;
//!
//! let program = compile(&module, &Target::portable())?;
//! assert_eq!(program.plan().entries[0].steps.len(), 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod conditions;
#[doc(hidden)]
pub mod element;
mod error;
mod foreign;
mod fuse;
#[doc(hidden)]
pub mod kernel;
mod lower;
#[doc(hidden)]
pub mod outline;
mod plan;
mod program;
mod signature;
mod simplify;
mod steer;
mod support;
mod target;
mod templates;
#[doc(hidden)]
pub mod tuning;
mod weights;

pub use error::Error;
#[doc(hidden)]
pub use foreign::check_kernel;
#[doc(hidden)]
pub use kernel::Kernel;
#[doc(hidden)]
pub use plan::{
    BUFFER_ALIGNMENT, Buffer, Condition, Entry, KernelInfo, PUSH_CONSTANT_BYTES, Plan, Port, Region, Repeat, Steering,
    Step,
};
#[doc(hidden)]
pub use program::checked_outline;
#[doc(hidden)]
pub use program::{Program, compile};
#[doc(hidden)]
pub use support::node_refusal;
pub use target::Target;
#[doc(hidden)]
pub use weights::Contents;
