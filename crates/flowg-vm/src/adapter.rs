//! The devices that the VM can run on, before they are opened.

use std::sync::Arc;
use std::time::Duration;

use flowg_compile::{Executable, Language, Target};

use crate::error::Result;
use crate::hal;

/// What sort of device an adapter is, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Kind {
    /// A GPU with its own memory.
    Discrete,
    /// A GPU that shares the host's memory, or a virtual one.
    Integrated,
    /// A driver that runs on the CPU.
    Software,
}

/// What there is to tell of a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The name that its driver gives it.
    pub name: String,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it is hardware.
    pub kind: Kind,
    /// What it runs.
    pub language: Language,
    /// The size of its memory.
    pub memory_bytes: Option<u64>,
    /// Its place on the PCI bus, as `0000:03:00.0`.
    pub pci_address: Option<String>,
}

/// A device that a [`Machine`](crate::Machine) can be loaded on.
#[derive(Clone)]
pub struct Adapter {
    pub(crate) hal: Arc<dyn hal::Adapter>,
    pub(crate) block_bytes: u64,
    pub(crate) longest_submit: Option<Duration>,
}

impl Adapter {
    fn new(hal: impl hal::Adapter + 'static) -> Self {
        Self { hal: Arc::new(hal), block_bytes: u64::MAX, longest_submit: None }
    }

    /// The Vulkan devices, in the loader's order. `FLOWG_VALIDATE` is read here.
    pub fn vulkan() -> Result<Vec<Self>> {
        Ok(crate::vulkan::adapters()?.into_iter().map(Self::new).collect())
    }

    /// The CUDA devices, in the driver's order.
    #[cfg(feature = "cuda")]
    pub fn cuda() -> Result<Vec<Self>> {
        Ok(crate::cuda::adapters()?.into_iter().map(Self::new).collect())
    }

    /// The fastest WebGPU device, among the back ends that `WGPU_BACKEND` allows.
    #[cfg(feature = "webgpu")]
    pub fn webgpu() -> Result<Self> {
        crate::webgpu::Adapter::find().map(Self::new)
    }

    /// WebAssembly, run by wasmtime on the calling thread.
    #[cfg(feature = "wasm")]
    pub fn wasm() -> Self {
        Self::new(crate::wasm::Adapter)
    }

    /// Describes it.
    pub fn description(&self) -> Description {
        self.hal.description()
    }

    /// How much of its memory this process may still take, if its driver tells.
    pub fn available_bytes(&self) -> Option<u64> {
        self.hal.available_bytes()
    }

    /// What to compile for so as to run best on it, after `FLOWG_TARGET`; none if its language is the same on every
    /// device. It fails, with the reason, if the VM cannot use the device.
    pub fn target(&self) -> Result<Option<Target>> {
        self.hal.target()
    }

    /// Whether it would load kernels for `target`, which may list more than [`Self::target`] does unasked.
    #[doc(hidden)]
    pub fn accepts(&self, target: &Target) -> bool {
        self.hal.accepts(target)
    }

    /// Whether its kernels should be compared with the reference before it is first used.
    pub fn wants_check(&self) -> bool {
        self.hal.wants_check()
    }

    /// For each kernel, the names and values of what the driver's compiler reports, such as its registers.
    pub fn statistics(&self, executable: &Executable) -> Result<Vec<Vec<(String, f64)>>> {
        self.hal.statistics(executable)
    }

    /// The same device, with runs cut into submits that take about so long.
    #[must_use]
    pub fn with_submit_limit(self, longest: Duration) -> Self {
        Self { longest_submit: Some(longest), ..self }
    }

    /// The same device, with buffers packed into allocations of at most `bytes`.
    #[must_use]
    pub fn with_block_limit(self, bytes: u64) -> Self {
        Self { block_bytes: bytes, ..self }
    }
}
