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

/// A file that could not be read or written.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct Error {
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

    fn at(place: &str, cause: impl ToString) -> Self {
        Self { place: url::masked(place), cause: url::masked(&cause.to_string()), closed: None }
    }

    fn of_writing(path: &Path, cause: std::io::Error) -> Self {
        let error = Self::new(path, &cause);
        Self { closed: (cause.kind() == std::io::ErrorKind::BrokenPipe).then_some(cause), ..error }
    }
}
