//! The error of every fallible operation in this crate.

use std::path::Path;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The broad class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A graph, type, constant or codec breaks a rule of the IR.
    Invalid,
    /// A dimension cannot be evaluated.
    Dimension,
    /// Text or a stored file is malformed.
    Format,
    /// A function cannot run on the inputs that it was given.
    Run,
    /// The operating system refused a file operation.
    Io,
}

/// What went wrong, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    place: String,
    cause: String,
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}: {}", self.place, self.cause)
    }
}

impl std::error::Error for Error {}

impl Error {
    pub(crate) fn new(kind: ErrorKind, place: impl ToString, cause: impl ToString) -> Self {
        Self { kind, place: place.to_string(), cause: cause.to_string() }
    }

    pub(crate) fn invalid(place: impl ToString, cause: impl ToString) -> Self {
        Self::new(ErrorKind::Invalid, place, cause)
    }

    pub(crate) fn io(path: &Path, cause: impl ToString) -> Self {
        Self::new(ErrorKind::Io, path.display(), cause)
    }

    /// Puts a wider place, such as a file, in front of the present one.
    pub(crate) fn within(mut self, outer: impl std::fmt::Display) -> Self {
        self.place = format!("{outer}: {}", self.place);
        self
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The file, function, node or expression at fault.
    pub fn place(&self) -> &str {
        &self.place
    }

    /// What is wrong with it.
    pub fn cause(&self) -> &str {
        &self.cause
    }
}

/// Returns a formatted cause unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($cause:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($cause)+));
        }
    }};
}
pub(crate) use ensure;
