//! The virtual machine of flowg: one executor of plans, over a driver for each kind of device. It knows no workload,
//! and takes kernels as bytes.
//!
//! Programs use it through `flowg-runtime`; this interface changes with that crate.
//!
//! ```
//! use flowg_ir::{Bindings, Builder, DType, Module, Tensor, Type};
//! use flowg_vm::{Adapter, Machine};
//!
//! let mut module = Module::new();
//! let mut b = Builder::new(&mut module, "double");
//! let x = b.input("x", Type::new(DType::F32, [2]));
//! let y = b.add(x, x)?;
//! b.output("y", y);
//! let function = b.finish()?;
//! module.add_function(function)?;
//!
//! let executable = flowg_emit::spirv::compile(&module, &flowg_compile::Target::portable())?;
//! let mut machine = Machine::load(&Adapter::vulkan()?[0], executable, &Bindings::new(), &[], &mut |_, _| ())?;
//! let ticket = machine.submit("double", &[Tensor::from_f32([2], &[1.0, 2.5])?], &Bindings::new())?;
//! assert_eq!(machine.wait(ticket)?[0].to_f32(), [2.0, 5.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod adapter;
mod cache;
mod capabilities;
mod error;
mod executor;
mod hal;
mod tensor;

#[cfg(feature = "cuda")]
mod cuda;
mod vulkan;
#[cfg(feature = "wasm")]
mod wasm;
#[cfg(feature = "webgpu")]
mod webgpu;

#[doc(hidden)]
pub use adapter::{Adapter, Description, Kind};
#[doc(hidden)]
pub use error::Error;
#[doc(hidden)]
pub use executor::{Counters, Machine, Probe, Ticket, Timing};
pub use tensor::{AnyTensor, DeviceTensor};
