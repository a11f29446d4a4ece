//! The flowg compiler: a module in, a plan of dispatches and their kernels out.
//!
//! Each function goes through the passes, is cut into fused groups, and is scheduled. Each distinct group becomes one
//! [`Kernel`]. An emitter of your own can print the [`Plan`] and its kernels; see `examples/opencl`.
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

// Each module uses only those of the paragraphs before its own.
mod error;
mod plan;
mod target;
#[doc(hidden)]
pub mod tuning;
mod weights;

mod executable;

mod claims;
#[doc(hidden)]
pub mod element;

#[doc(hidden)]
pub mod passes;

mod fuse;

#[doc(hidden)]
pub mod schedule;

mod foreign;
pub mod kernel;

mod templates;

mod lower;

pub use error::Error;
pub use executable::{Executable, Language};
#[doc(hidden)]
pub use foreign::check_kernel;
pub use kernel::Kernel;
pub use lower::{Program, compile};
#[doc(hidden)]
pub use lower::{checked_schedule, node_refusal};
#[doc(hidden)]
pub use plan::PerKey;
pub use plan::{
    BUFFER_ALIGNMENT, Buffer, Condition, Effects, Entry, KernelInfo, PUSH_CONSTANT_BYTES, Plan, Port, Region, Repeat,
    Steering, Step,
};
#[doc(hidden)]
pub use target::HalfConversion;
pub use target::Target;
pub use weights::Contents;
#[doc(hidden)]
pub use weights::{Vectors, distinct, packed_bytes};
