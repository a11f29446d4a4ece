//! The output formats of flowg: one [`Emitter`] each, found by name.
//!
//! ```
//! use flowg_emit::{Output, Registry, Target};
//!
//! let mut text = Vec::new();
//! let dot = Registry::new().find("dot").unwrap();
//! dot.emit(&flowg_ir::Module::new(), &Target::portable(), Output::Stream(&mut text))?;
//! assert!(text.starts_with(b"digraph"));
//! # Ok::<(), flowg_emit::Error>(())
//! ```

mod dot;
mod folder;
mod graph;
mod legal;
mod listing;
mod mlir;
mod onnx;
mod page;
#[doc(hidden)]
pub mod ptx;
mod registry;
#[doc(hidden)]
pub mod spirv;
mod triton;
mod wasm;
mod web;
mod weights;
mod wgsl;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use flowg_io::PendingFile;
use flowg_ir::{FunctionGraph, Module, Node};

pub use flowg_compile::Target;
#[doc(hidden)]
pub use folder::load;
#[doc(hidden)]
pub use page::Page;
#[doc(hidden)]
pub use page::window::{WINDOW_FILES, window_page};
pub use registry::Registry;
#[doc(hidden)]
pub use wasm::WasmProgram;
#[doc(hidden)]
pub use wgsl::WebProgram;

/// The most causes that one error lists.
const LISTED: usize = 20;

/// Why something could not be emitted, or read back.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The compiler refused the module.
    #[error(transparent)]
    Compile(#[from] flowg_compile::Error),
    /// The module could not be stored.
    #[error(transparent)]
    Graph(#[from] flowg_ir::Error),
    /// A file could not be written or read, or is damaged.
    #[error(transparent)]
    File(#[from] flowg_io::Error),
    /// The stream could not be written.
    #[error("cannot write the output: {0}")]
    Stream(#[source] io::Error),
    /// What the format cannot express: a place and a cause for each.
    #[error("{}", .0.join("\n"))]
    Unsupported(Vec<String>),
}

impl Error {
    fn unsupported(mut causes: Vec<String>) -> Self {
        causes.dedup();
        if causes.len() > LISTED {
            let more = causes.split_off(LISTED).len();
            causes.push(format!("and {more} more"));
        }
        Self::Unsupported(causes)
    }

    fn no_operation(format: &str, graph: &FunctionGraph, node: &Node) -> Self {
        Self::Unsupported(vec![format!("{}: {format} has no such operation", legal::place(graph, node))])
    }
}

/// Where an emitter writes.
#[non_exhaustive]
pub enum Output<'a> {
    /// A file or folder, which appears whole or not at all.
    Path(&'a Path),
    /// A stream, for formats that are one file.
    Stream(&'a mut dyn Write),
}

impl Output<'_> {
    /// Writes one file, or to the stream.
    pub fn write(self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
        self.write_with(None, write)
    }

    /// Writes the output, and gives its companion its name only once both are whole.
    fn write_with(
        self,
        companion: Option<PendingFile>,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), Error> {
        match self {
            Self::Path(path) => {
                let mut file = PendingFile::create(path)?;
                file.append(|out| write(out).and_then(|()| out.flush()))?;
                Ok(companion.into_iter().chain([file]).try_for_each(PendingFile::commit)?)
            }
            Self::Stream(out) => write(out).and_then(|()| out.flush()).map_err(Error::Stream),
        }
    }

    /// The output's path with `suffix` added, unless the output is a stream, a pipe or a device.
    fn beside(&self, suffix: &str) -> Option<PathBuf> {
        let Self::Path(path) = self else { return None };
        let mut name = path.as_os_str().to_owned();
        name.push(suffix);
        (path.is_file() || !path.exists()).then(|| name.into())
    }
}

/// An output format.
pub trait Emitter: Send + Sync {
    /// What `--emit` calls it.
    fn name(&self) -> &str;

    /// What follows the model's name in the default output's, such as `.fg`; `None` for standard output.
    fn suffix(&self) -> Option<&str> {
        None
    }

    /// Whether it compiles the module's functions for the target, and does not store them as graphs.
    fn compiles(&self) -> bool {
        false
    }

    /// Writes `module` in this format.
    fn emit(&self, module: &Module, target: &Target, output: Output<'_>) -> Result<(), Error>;
}
