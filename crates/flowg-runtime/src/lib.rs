//! The front door of flowg: load any [`Model`], choose a [`Device`], and run it in a [`Session`].
//!
//! ```
//! use flowg_ir::{Bindings, Builder, DType, Module, Tensor, Type};
//! use flowg_runtime::{Model, Workload};
//!
//! let mut module = Module::new();
//! let mut b = Builder::new(&mut module, "square");
//! let x = b.input("x", Type::new(DType::F32, [2]));
//! let y = b.mul(x, x)?;
//! b.output("y", y);
//! let function = b.finish()?;
//! module.add_function(function)?;
//!
//! let workload = Workload::new(Model::from_module("example", module)).expect("square", Bindings::new());
//! let mut session = flowg_runtime::select("auto")?.load(&workload, &mut |_, _| ())?;
//! let outputs = session.run("square", &[Tensor::from_f32([2], &[3.0, -4.0])?])?;
//! assert_eq!(outputs[0].to_f32(), [9.0, 16.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

/// Refuses the model of that name unless the build has a feature. The linker then drops what would follow.
macro_rules! require_feature {
    ($feature:literal, $name:expr) => {
        if cfg!(not(feature = $feature)) {
            let cause = concat!("this build cannot read it; build flowg with the feature `", $feature, "`");
            return Err(flowg_io::Error::new(std::path::Path::new(&$name), cause).into());
        }
    };
}

mod call;
mod chain;
mod check;
mod cpu;
mod device;
mod effects;
mod embedded;
mod energy;
mod future;
mod live;
mod load;
mod lux;
mod model;
mod peak;
mod placement;
mod reference;
mod runner;
mod select;
mod signature;
mod specialize;
mod statistics;
mod tuning;
mod vm;
mod window;

pub use call::{Call, Input};
pub use chain::{BuiltChain, Chain};
#[doc(hidden)]
pub use check::{Finding, Report, check};
pub use device::{Device, DeviceInfo, DeviceKind, Session, Transfers, Workload};
pub use effects::Sources;
pub use energy::{Calibration, EnergyEstimate, Receipt, StepReceipt, calibrate};
#[doc(inline)]
pub use flowg_frontends::gguf::Quantization;
#[doc(hidden)]
pub use flowg_frontends::onnx::write_pb;
#[doc(inline)]
pub use flowg_io::Datum;
#[doc(hidden)]
pub use flowg_lux::Window;
#[doc(inline)]
pub use flowg_lux::{Header, Source as LuxSource, Status};
#[doc(inline)]
pub use flowg_vm::{AnyTensor, DeviceTensor, Timing};
pub use future::AsyncSession;
pub use load::{LoadOptions, locate};
pub use lux::{Monitor, Performance};
#[doc(hidden)]
pub use lux::{Probe, served};
pub use model::Model;
pub use peak::Peak;
pub use placement::{Objective, Part, Placement, Placer};
pub use runner::Runner;
pub use select::{list, select, select_with_threads, target};
pub use signature::Signature;
#[doc(hidden)]
pub use specialize::specialize;
#[doc(hidden)]
pub use statistics::Statistics;
#[doc(hidden)]
pub use tuning::{Tuned, tune};
#[doc(hidden)]
pub use window::{Frame, Windowed};

/// Why a model could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is missing, or is no model.
    #[error(transparent)]
    File(#[from] flowg_io::Error),
    /// A foreign file was refused.
    #[error(transparent)]
    #[doc(hidden)]
    Frontend(#[from] flowg_frontends::Error),
    /// A Lux program does not compile, or one of its checks failed.
    #[error(transparent)]
    Lux(#[from] flowg_lux::Error),
    /// The model has an effect that its [rights](Model::with_rights) do not allow.
    #[error("{0}")]
    Denied(String),
    /// A graph is malformed, or the reference interpreter refused it.
    #[error(transparent)]
    Graph(#[from] flowg_ir::Error),
    /// A graph could not be compiled, or a compiled folder read.
    #[error(transparent)]
    Compile(#[from] flowg_emit::Error),
    /// A driver is missing, or refused the model.
    #[error(transparent)]
    #[doc(hidden)]
    Vm(flowg_vm::Error),
    /// The CPU device refused the model, or its settings.
    #[error(transparent)]
    #[doc(hidden)]
    Cpu(#[from] flowg_cpu::Error),
    /// The device does not exist, or cannot do what was asked.
    #[error("{0}")]
    Device(String),
    /// A run was not started, since it would have passed a [budget](Placer::with_max_joules).
    #[error("the energy budget of {budget} has no room for a run of about {next}, with {spent} spent")]
    #[non_exhaustive]
    Budget {
        /// The budget.
        budget: EnergyEstimate,
        /// What the earlier runs took.
        spent: EnergyEstimate,
        /// What this one was expected to take.
        next: EnergyEstimate,
    },
    /// The inputs or dimensions are not what the model takes.
    #[error("{0}")]
    Input(String),
}

impl From<flowg_vm::Error> for Error {
    fn from(error: flowg_vm::Error) -> Self {
        if let flowg_vm::Error::Input(cause) = error { Self::Input(cause) } else { Self::Vm(error) }
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
