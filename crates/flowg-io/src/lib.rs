//! Files of tensors, tables, images, sound and video, and output that appears whole or not at all.
//!
//! ```
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("x.npy");
//! let tensor = flowg_ir::Tensor::from_f32([2], &[1.0, 2.0])?;
//! flowg_io::npy::write(&path, &tensor)?;
//! assert_eq!(flowg_io::npy::read(&path)?, tensor);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod atomic;
mod bundle;
#[doc(hidden)]
pub mod csv;
mod datum;
mod elements;
#[doc(hidden)]
pub mod folders;
#[doc(hidden)]
pub mod gif;
#[cfg(feature = "http")]
mod http;
#[doc(hidden)]
pub mod hub;
#[doc(hidden)]
pub mod image;
#[doc(hidden)]
pub mod json;
pub mod npy;
mod plot;
mod resize;
pub mod sound;
mod source;
pub mod table;
mod tensors;
mod terminal;
mod text;
#[doc(hidden)]
pub mod url;
#[doc(hidden)]
pub mod video;
#[doc(hidden)]
pub mod wav;

use std::path::Path;

#[doc(hidden)]
pub use atomic::{PendingFile, write_file, write_folder};
#[doc(hidden)]
pub use datum::float_bits;
pub use datum::{Datum, Narrow};
#[cfg(feature = "http")]
#[doc(hidden)]
pub use http::http_agent_config;
#[doc(hidden)]
pub use plot::Plot;
#[doc(hidden)]
pub use resize::resized;
pub use source::Source;
#[doc(hidden)]
pub use source::{fetch, fetch_directly};
#[doc(hidden)]
pub use tensors::{Contents, Wanted, parse, read, write};
#[doc(hidden)]
pub use terminal::{Graphics, show};

fn needs_media(what: &str) -> String {
    format!("this build has no {what}; build flowg with the feature `media`")
}

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The system, or a server, could not give or take the bytes.
    Access,
    /// A text is not in the encoding that it was read in.
    Encoding,
    /// The contents are not what their format asks for, or can be read in two ways.
    Malformed,
    /// Anything else, such as a value that its format cannot hold.
    Other,
}

/// A file that could not be read or written.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct Error {
    kind: ErrorKind,
    place: String,
    cause: String,
    /// The system's error if a pipe's reader has left, which a program may take for no fault.
    #[source]
    closed: Option<std::io::Error>,
}

impl Error {
    /// An error about the file at `path`.
    pub fn new(path: &Path, cause: impl ToString) -> Self {
        Self::at(&path.display().to_string(), cause)
    }

    /// What it is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    fn of_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    fn of_access(place: impl AsRef<Path>, cause: impl ToString) -> Self {
        Self::new(place.as_ref(), cause).of_kind(ErrorKind::Access)
    }

    fn at(place: &str, cause: impl ToString) -> Self {
        Self { kind: ErrorKind::Other, place: url::masked(place), cause: url::masked(&cause.to_string()), closed: None }
    }

    fn of_writing(path: &Path, cause: std::io::Error) -> Self {
        let error = Self::of_access(path, &cause);
        Self { closed: (cause.kind() == std::io::ErrorKind::BrokenPipe).then_some(cause), ..error }
    }
}
