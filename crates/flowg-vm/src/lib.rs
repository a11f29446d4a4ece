//! The Vulkan virtual machine of flowg. It runs any plan of the compiler, and knows no workload.
//!
//! Programs use it through `flowg-runtime`; this interface changes with that crate.
//!
//! ```
//! use flowg_emit::Executable;
//! use flowg_ir::{Bindings, Builder, DType, Module, Tensor, Type};
//! use flowg_vm::Machine;
//!
//! let mut module = Module::new();
//! let mut b = Builder::new(&mut module, "double");
//! let x = b.input("x", Type::new(DType::F32, [2]));
//! let y = b.add(x, x)?;
//! b.output("y", y);
//! let function = b.finish()?;
//! module.add_function(function)?;
//!
//! let adapter = &flowg_vm::adapters()?[0];
//! let executable = Executable::compile(&module, &adapter.target()?)?;
//! let mut machine = Machine::load(adapter, executable, &Bindings::new(), &[], &mut |_, _| ())?;
//! let ticket = machine.submit("double", &[Tensor::from_f32([2], &[1.0, 2.5])?], &Bindings::new())?;
//! assert_eq!(machine.wait(ticket)?[0].to_f32(), [2.0, 5.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod adapter;
mod cache;
mod capabilities;
mod chain;
mod check;
mod commands;
mod descriptors;
mod device;
mod error;
mod instance;
mod layout;
mod machine;
mod memory;
mod outcome;
mod pipelines;
mod profile;
mod record;
mod regions;
mod state;
mod upload;

#[doc(hidden)]
pub use adapter::{Adapter, Kind, adapters};
pub use cache::cache_folder;
#[doc(hidden)]
pub use error::Error;
#[doc(hidden)]
pub use machine::{Machine, Ticket};
#[doc(hidden)]
pub use profile::{Counters, Timing};
#[doc(hidden)]
pub use state::Probe;
