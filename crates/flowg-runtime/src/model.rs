//! Models, told apart by what their files hold.

use std::path::Path;

use flowg_emit::Executable;
use flowg_io::Error as FileError;
use flowg_ir::{Bytes, Metadata, Module, Symbol, Type};

use crate::{Result, Signature};

/// How much of a file is looked at to tell what it is.
const HEAD_BYTES: usize = 512;
const GGUF_MAGIC: &[u8] = b"GGUF";

/// A graph, or kernels compiled from one. Weights stay mapped, and clones share them.
#[derive(Clone)]
pub struct Model {
    name: String,
    format: &'static str,
    pub(crate) form: Form,
}

#[derive(Clone)]
pub(crate) enum Form {
    Graph(Module),
    Compiled(Executable),
}

/// What a file is that someone may take for a model.
fn impostor(head: &[u8]) -> Option<&'static str> {
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start();
    Some(if head.is_empty() {
        "the file is empty"
    } else if text.starts_with(b"version https://git-lfs") {
        "this is a Git LFS pointer, not the model; fetch the real file with `git lfs pull`"
    } else if text.starts_with(b"<") {
        "this is an HTML page or XML, not a model; download the file itself, not the page about it"
    } else if text.starts_with(b"{") {
        "this is JSON, not a model; if it is a plan.json, name its folder"
    } else {
        return None;
    })
}

impl Model {
    /// Loads a GGUF, `.fg` or `.fgt` file, or a folder written by the `spirv` emitter.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let refuse = |cause: &str| Err(FileError::new(path, cause).into());
        let name = path.display().to_string();
        if path.is_dir() {
            if !path.join("plan.json").exists() {
                return refuse("the folder has no plan.json, so it was not written by `--emit spirv`");
            }
            return Ok(Self { name, format: "spirv", form: Form::Compiled(Executable::load(path)?) });
        }
        let file = Bytes::map(path)?;
        let head = &file[..file.len().min(HEAD_BYTES)];
        let binary_name = path.extension().is_some_and(|extension| extension == "gguf" || extension == "fg");
        let (format, module) = if head.starts_with(GGUF_MAGIC) {
            ("gguf", flowg_frontends::gguf::load(path)?)
        } else if flowg_ir::is_fg(head) {
            ("fg", Module::open(path)?)
        } else if let Some(cause) = impostor(head) {
            return refuse(cause);
        } else if (binary_name && !head.windows(6).any(|word| word == b"flowg ")) || head.contains(&0) {
            return refuse(&format!(
                "not a GGUF, .fg or .fgt file: it starts with \"{}\"",
                head[..head.len().min(8)].escape_ascii()
            ));
        } else {
            let text = std::str::from_utf8(&file)
                .map_err(|cause| FileError::new(path, format!("not a model, nor text: {cause}")))?;
            ("fgt", Module::from_text(text).map_err(|cause| FileError::new(path, cause))?)
        };
        Ok(Self { name, format, form: Form::Graph(module) })
    }

    /// Loads only the metadata, which for a GGUF file works whatever its architecture and encodings.
    pub fn load_metadata(path: impl AsRef<Path>) -> Result<Metadata> {
        if Bytes::map(&path).is_ok_and(|file| file.starts_with(GGUF_MAGIC)) {
            return Ok(flowg_frontends::gguf::read_metadata(path)?);
        }
        Ok(Self::load(path)?.metadata().clone())
    }

    /// A model made in memory. Errors call it `name`.
    pub fn from_module(name: impl Into<String>, module: Module) -> Self {
        Self { name: name.into(), format: "graph", form: Form::Graph(module) }
    }

    /// Its path, or the name that it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it was loaded from: `gguf`, `fg`, `fgt`, `spirv`, or `graph` for memory.
    pub fn format(&self) -> &'static str {
        self.format
    }

    /// The graph, unless the model is already compiled.
    pub fn module(&self) -> Option<&Module> {
        match &self.form {
            Form::Graph(module) => Some(module),
            Form::Compiled(_) => None,
        }
    }

    /// The plan and kernels, if the model is already compiled.
    pub fn executable(&self) -> Option<&Executable> {
        match &self.form {
            Form::Graph(_) => None,
            Form::Compiled(executable) => Some(executable),
        }
    }

    /// Facts that travel with it, such as its tokenizer.
    pub fn metadata(&self) -> &Metadata {
        match &self.form {
            Form::Graph(module) => module.metadata(),
            Form::Compiled(executable) => executable.metadata(),
        }
    }

    /// The symbols that its shapes refer to.
    pub fn symbols(&self) -> &[Symbol] {
        match &self.form {
            Form::Graph(module) => module.symbols(),
            Form::Compiled(executable) => &executable.plan().symbols,
        }
    }

    /// What each of its functions takes and gives.
    pub fn signatures(&self) -> Vec<Signature> {
        match &self.form {
            Form::Graph(module) => (module.functions().iter())
                .map(|function| {
                    let ports = [function.inputs(), function.outputs()];
                    let [inputs, outputs] = ports.map(|ports| {
                        ports.iter().map(|(name, value)| (name.clone(), function.ty(*value).clone())).collect()
                    });
                    Signature { name: function.name().into(), inputs, outputs }
                })
                .collect(),
            Form::Compiled(executable) => (executable.plan().entries.iter())
                .map(|entry| {
                    let ports = [&entry.inputs, &entry.outputs];
                    let [inputs, outputs] = ports.map(|ports| {
                        ports.iter().map(|port| (port.name.clone(), Type::new(port.dtype, &port.shape))).collect()
                    });
                    Signature { name: entry.name.clone(), inputs, outputs }
                })
                .collect(),
        }
    }
}
