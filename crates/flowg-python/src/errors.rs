//! Errors as the package's exceptions.

use pyo3::PyErr;

pyo3::import_exception!(flowg._errors, Error);
pyo3::import_exception!(flowg._errors, InputError);

/// An error on its way to Python. It can be made without the interpreter.
pub(crate) enum Failure {
    /// The caller's arguments are at fault.
    Input(String),
    Other(String),
    Raised(PyErr),
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        let masked = |message: String| flowg_io::url::masked(&message).to_string();
        match failure {
            Failure::Input(message) => InputError::new_err(masked(message)),
            Failure::Other(message) => Error::new_err(masked(message)),
            Failure::Raised(raised) => raised,
        }
    }
}

impl From<PyErr> for Failure {
    fn from(raised: PyErr) -> Self {
        Self::Raised(raised)
    }
}

impl From<flowg_runtime::Error> for Failure {
    fn from(cause: flowg_runtime::Error) -> Self {
        let is_input = matches!(cause, flowg_runtime::Error::Input(_));
        if is_input { Self::Input(cause.to_string()) } else { Self::Other(cause.to_string()) }
    }
}

impl From<flowg_llm::Error> for Failure {
    fn from(cause: flowg_llm::Error) -> Self {
        match cause {
            flowg_llm::Error::Runtime(cause) => cause.into(),
            flowg_llm::Error::Input(_) | flowg_llm::Error::TooLong { .. } => Self::Input(cause.to_string()),
            _ => Self::Other(cause.to_string()),
        }
    }
}

impl From<flowg_ir::Error> for Failure {
    fn from(cause: flowg_ir::Error) -> Self {
        let is_io = cause.kind() == flowg_ir::ErrorKind::Io;
        if is_io { Self::Other(cause.to_string()) } else { Self::Input(cause.to_string()) }
    }
}
