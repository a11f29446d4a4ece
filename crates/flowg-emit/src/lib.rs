//! The output formats of flowg: one [`Emitter`] each, found by name.
//!
//! ```
//! use flowg_emit::Output;
//!
//! let mut text = Vec::new();
//! let dot = flowg_emit::find("dot").unwrap();
//! dot.emit(&flowg_ir::Module::new(), &flowg_compile::Target::portable(), Output::Stream(&mut text))?;
//! assert!(text.starts_with(b"digraph"));
//! # Ok::<(), flowg_emit::Error>(())
//! ```

mod dot;
mod executable;
mod folder;
mod graph;
pub mod spirv;

use std::io::{self, Write};
use std::path::Path;

use flowg_compile::Target;
use flowg_ir::Module;

pub use executable::Executable;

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
}

/// Where an emitter writes.
pub enum Output<'a> {
    /// A file or folder, which appears whole or not at all.
    Path(&'a Path),
    /// A stream, for formats that are one file.
    Stream(&'a mut dyn Write),
}

impl Output<'_> {
    fn write(self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
        match self {
            Self::Path(path) => Ok(flowg_io::write_file(path, write)?),
            Self::Stream(out) => write(out).and_then(|()| out.flush()).map_err(Error::Stream),
        }
    }
}

/// An output format.
pub trait Emitter: Sync {
    /// What `--emit` calls it.
    fn name(&self) -> &'static str;

    /// What follows the model's name in the default output's, such as `.fg`; `None` for standard output.
    fn suffix(&self) -> Option<&'static str>;

    /// Whether it compiles the module's functions for the target, and does not store them as graphs.
    fn compiles(&self) -> bool {
        false
    }

    /// Writes `module` in this format.
    fn emit(&self, module: &Module, target: &Target, output: Output<'_>) -> Result<(), Error>;
}

/// Every format.
pub fn emitters() -> &'static [&'static dyn Emitter] {
    &[&graph::Binary, &folder::Folder, &graph::Text, &dot::Dot]
}

/// The format of that name.
pub fn find(name: &str) -> Option<&'static dyn Emitter> {
    emitters().iter().copied().find(|emitter| emitter.name() == name)
}
