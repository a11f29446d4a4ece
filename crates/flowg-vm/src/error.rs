//! What can go wrong in the VM.

/// Why a device could not be opened, or a plan loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system has no driver of this kind, or the driver finds no device.
    #[error("{0}")]
    NoDriver(String),
    /// The device lacks something that the VM or the kernels need.
    #[error("{device}: {cause}")]
    Unsupported {
        /// The device's name.
        device: String,
        /// What it lacks.
        cause: String,
    },
    /// The buffers do not fit.
    #[error("the model is too large for {device}: it needs {needed}, but {} are free", size(*.free))]
    TooLarge {
        /// The device's name.
        device: String,
        /// The sizes that were asked for, in words.
        needed: String,
        /// The bytes that the device has left.
        free: u64,
    },
    /// The plan contradicts itself, or passes a limit.
    #[error("cannot run the plan: {0}")]
    Plan(String),
    /// The inputs are not what the entry takes.
    #[error("{0}")]
    Input(String),
    /// An environment variable has a value that cannot be used.
    #[error("{variable}: {cause}")]
    Environment {
        /// Its name.
        variable: &'static str,
        /// What is wrong with it.
        cause: String,
    },
    /// The validation layer objected.
    #[error("Vulkan validation failed:\n{0}")]
    Validation(String),
    /// A call into the driver failed.
    #[error("{api} could not {action}: {cause}")]
    Driver {
        /// The kind of driver.
        api: &'static str,
        /// What was being done.
        action: String,
        /// What the driver said.
        cause: String,
    },
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A byte count as people read it.
pub(crate) fn size(bytes: u64) -> String {
    let mebibytes = bytes as f64 / f64::from(1 << 20);
    if mebibytes < 1024.0 { format!("{mebibytes:.1} MiB") } else { format!("{:.2} GiB", mebibytes / 1024.0) }
}
