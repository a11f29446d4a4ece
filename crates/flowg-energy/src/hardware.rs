//! What the cost model knows of a device.

/// What sort of device it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Class {
    /// A GPU with its own memory.
    DiscreteGpu,
    /// A GPU that shares the host's memory.
    IntegratedGpu,
    /// The host's processor.
    Cpu,
    /// A graphics driver that runs on the processor.
    SoftwareGpu,
    /// The reference interpreter.
    Interpreter,
}

/// A device. A `&flowg_runtime::DeviceInfo` converts into one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hardware {
    /// What its maker calls it.
    pub name: String,
    /// Its driver and version. Each has a calibration of its own.
    pub driver: String,
    /// What sort it is.
    pub class: Class,
    /// Its compute units or threads.
    pub units: u32,
    /// Its place on the PCI bus, as `0000:03:00.0`, by which its power counter is found.
    pub pci_address: Option<String>,
}

impl Hardware {
    /// A device whose place is not known.
    pub fn new(name: impl Into<String>, driver: impl Into<String>, class: Class, units: u32) -> Self {
        Self { name: name.into(), driver: driver.into(), class, units, pci_address: None }
    }
}
