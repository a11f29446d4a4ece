//! The error of every front-end.

use std::path::{Path, PathBuf};

pub(crate) use flowg_ir::trace::Fault;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model file was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file cannot be opened.
    #[error(transparent)]
    Unreadable(flowg_ir::Error),
    /// The file is damaged, or is not what it should be.
    #[error("{}: {cause}", path.display())]
    Malformed {
        /// The file.
        path: PathBuf,
        /// The place in it, and what is wrong there.
        cause: String,
    },
    /// The file is sound, but uses something that flowg does not implement.
    #[error("{}: {cause}", path.display())]
    Unsupported {
        /// The file.
        path: PathBuf,
        /// What it uses.
        cause: String,
    },
}

/// Makes an [`Error`] of a fault, which has yet to be given its file.
pub(crate) trait InFile {
    fn in_file(self, path: &Path) -> Error;
}

impl InFile for Fault {
    fn in_file(self, path: &Path) -> Error {
        match self {
            Self::Malformed(cause) => Error::Malformed { path: path.into(), cause },
            Self::Unsupported(cause) | Self::Undetermined(cause) => Error::Unsupported { path: path.into(), cause },
        }
    }
}

/// An empty vector with room for as many bytes as a file asks for.
pub(crate) fn room_for(bytes: usize) -> Result<Vec<u8>, Fault> {
    let mut room = Vec::new();
    room.try_reserve_exact(bytes).map_err(|_| Fault::Unsupported(format!("there is no memory for {bytes} bytes")))?;
    Ok(room)
}

/// Returns a [`Fault`] of the given kind with a formatted cause.
macro_rules! refuse {
    ($kind:ident, $($cause:tt)+) => {
        return Err($crate::error::Fault::$kind(format!($($cause)+)))
    };
}
pub(crate) use refuse;

/// Returns a [`Fault::Malformed`] with a formatted cause unless the condition holds.
macro_rules! require {
    ($condition:expr, $($cause:tt)+) => {
        if !$condition {
            $crate::error::refuse!(Malformed, $($cause)+);
        }
    };
}
pub(crate) use require;
