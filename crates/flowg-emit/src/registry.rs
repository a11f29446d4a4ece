//! Finding emitters by name: flowg's own, those that a library adds, and programs on `PATH`.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use flowg_compile::Target;
use flowg_io::Error as FileError;
use flowg_ir::Module;

use crate::{Emitter, Error, Output, Page, dot, folder, graph, listing, mlir, onnx, triton};

/// A set of output formats.
///
/// ```
/// use flowg_emit::{Emitter, Error, Output, Registry, Target};
///
/// struct Count;
///
/// impl Emitter for Count {
///     fn name(&self) -> &str {
///         "count"
///     }
///
///     fn emit(&self, module: &flowg_ir::Module, _: &Target, output: Output<'_>) -> Result<(), Error> {
///         output.write(|out| writeln!(out, "{} functions", module.functions().len()))
///     }
/// }
///
/// let (mut registry, mut text) = (Registry::new(), Vec::new());
/// registry.register(Count);
/// registry.find("count").unwrap().emit(&flowg_ir::Module::new(), &Target::portable(), Output::Stream(&mut text))?;
/// assert_eq!(text, b"0 functions\n");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Registry {
    emitters: Vec<Arc<dyn Emitter>>,
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl Registry {
    /// flowg's own formats.
    pub fn new() -> Self {
        Self {
            emitters: vec![
                Arc::new(graph::Binary),
                Arc::new(folder::Folder::Spirv),
                Arc::new(folder::Folder::Ptx),
                Page::default().emitter("wgsl"),
                Page::default().emitter("wasm"),
                Arc::new(onnx::Onnx),
                Arc::new(mlir::STABLEHLO),
                Arc::new(mlir::LINALG),
                Arc::new(triton::Triton),
                Arc::new(graph::Text),
                Arc::new(dot::Dot),
                Arc::new(listing::Listing::Schedule),
                Arc::new(listing::Listing::Plan),
                Arc::new(listing::Listing::Kernels),
            ],
        }
    }

    /// Adds a format, in place of any that has its name.
    pub fn register(&mut self, emitter: impl Emitter + 'static) {
        self.emitters.retain(|other| other.name() != emitter.name());
        self.emitters.push(Arc::new(emitter));
    }

    /// The names of the registered formats.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.emitters.iter().map(|emitter| emitter.name())
    }

    /// The registered format of that name, or else the program `flowg-emit-NAME` on `PATH`.
    pub fn find(&self, name: &str) -> Option<Arc<dyn Emitter>> {
        let registered = self.emitters.iter().find(|emitter| emitter.name() == name).cloned();
        registered.or_else(|| Some(Arc::new(Program::find(name)?)))
    }
}

/// An emitter in another program, run as `flowg-emit-NAME MODEL.fg [-o PATH]`.
struct Program {
    name: String,
    path: PathBuf,
}

impl Program {
    fn find(name: &str) -> Option<Self> {
        // The name becomes a path, so it must not lead out of the folder.
        let plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_');
        let file = format!("flowg-emit-{name}{}", std::env::consts::EXE_SUFFIX);
        let folders = std::env::var_os("PATH").filter(|_| plain)?;
        let path = std::env::split_paths(&folders).map(|folder| folder.join(&file)).find(|path| path.is_file())?;
        Some(Self { name: name.into(), path: std::path::absolute(path).ok()? })
    }
}

impl Emitter for Program {
    fn name(&self) -> &str {
        &self.name
    }

    fn emit(&self, module: &Module, _: &Target, output: Output<'_>) -> Result<(), Error> {
        let around = std::env::temp_dir();
        let scratch = flowg_ir::files::Temporary::folder(&around).map_err(|cause| FileError::new(&around, cause))?;
        let model = scratch.path().join("model.fg");
        module.save(&model)?;
        let failed = |cause: io::Error| FileError::new(&self.path, cause);
        let mut command = Command::new(&self.path);
        command.arg(&model).stdin(Stdio::null());
        let status = match output {
            Output::Path(path) => command.args([OsString::from("-o"), path.into()]).status().map_err(failed)?,
            Output::Stream(out) => {
                let mut child = command.stdout(Stdio::piped()).spawn().map_err(failed)?;
                let copied = io::copy(&mut child.stdout.take().expect("it is piped"), out).and_then(|_| out.flush());
                let status = child.wait().map_err(failed)?;
                copied.map_err(Error::Stream)?;
                status
            }
        };
        if status.success() {
            Ok(())
        } else {
            Err(FileError::new(&self.path, format!("it failed with {status}")).into())
        }
    }
}
