//! Models, told apart by what their files hold.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use flowg_compile::Executable;
use flowg_frontends::{General, checkpoint, onnx, torch};
use flowg_io::Error as FileError;
use flowg_ir::{Bindings, Bytes, Dim, Metadata, Module, Precision, Symbol, Tensor, Type, Watch, keys};
use flowg_rights::{Grant, Rights};

use crate::embedded::Embedded;
use crate::lux::Script;
use crate::specialize::{reduce_precision, specialize};
use crate::{Error, LoadOptions, Quantization, Result, Signature};

/// How much of a file is looked at to tell what it is.
const HEAD_BYTES: usize = 512;
const GGUF_MAGIC: &[u8] = b"GGUF";

/// A graph, or kernels compiled from one. Weights stay mapped, and clones share them.
#[derive(Clone)]
pub struct Model {
    pub(crate) name: String,
    pub(crate) format: &'static str,
    pub(crate) form: Form,
    pub(crate) origin: Origin,
    pub(crate) precision: Precision,
    pub(crate) rights: Rights,
    /// The inputs that its graph was made for, if it serves no others.
    pub(crate) only_inputs: Option<Vec<Tensor>>,
    /// The mapped files that it was read from.
    pub(crate) files: Watch,
}

/// What can make the graph again, for inputs or sizes that it does not serve.
#[derive(Clone)]
pub(crate) enum Origin {
    Settled,
    Onnx(Arc<onnx::Source>),
    Torch(Arc<torch::Source>),
    Lux(Arc<Script>),
    Embedded(Arc<Embedded>),
}

#[derive(Clone)]
pub(crate) enum Form {
    Graph(Module),
    Compiled(Executable),
    /// Why there is no graph until the inputs are known.
    Undetermined(String),
}

impl From<General> for Form {
    fn from(general: General) -> Self {
        match general {
            General::Graph(module) => Self::Graph(module),
            General::Undetermined(reason) => Self::Undetermined(reason),
        }
    }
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

/// The folder of a checkpoint, given that or its weights or configuration.
fn checkpoint_folder(path: &Path) -> Option<&Path> {
    let is_part = path.is_file() && (path.ends_with("config.json") || path.ends_with("model.safetensors"));
    let folder = if is_part { path.parent().filter(|folder| *folder != "").unwrap_or(".".as_ref()) } else { path };
    folder.join("config.json").exists().then_some(folder)
}

impl Model {
    pub(crate) fn new(name: String, format: &'static str, form: Form) -> Self {
        let (origin, precision, rights) = (Origin::Settled, Precision::Exact, Rights::default());
        Self { name, format, form, origin, precision, rights, only_inputs: None, files: Watch::default() }
    }

    /// What `read` makes of `earlier` and of the files that it maps, unless one of them has changed by then.
    pub(crate) fn watched(earlier: &Watch, read: impl FnOnce() -> Result<Self>) -> Result<Self> {
        earlier.during(read).map(|(model, files)| Self { files, ..model })
    }

    /// Imports an ONNX or PyTorch model, with some sizes fixed.
    pub(crate) fn from_origin(name: String, format: &'static str, origin: Origin, sizes: &Bindings) -> Result<Self> {
        let general = match &origin {
            Origin::Onnx(source) if cfg!(feature = "onnx") => source.general(sizes)?,
            Origin::Torch(source) if cfg!(feature = "pytorch") => source.general(sizes)?,
            _ => unreachable!("only the importers of this build make sources"),
        };
        Ok(Self { origin, ..Self::new(name, format, general.into()) })
    }

    /// Loads a GGUF, ONNX, `.pt2`, `.lux`, `.jm`, `.joule`, `.fg` or `.fgt` file, a Hugging Face checkpoint, or a
    /// folder written by the `spirv` emitter. A name such as `hf:OWNER/REPO` is first [located](crate::locate).
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path, &LoadOptions::new())
    }

    /// The same with options.
    pub fn load_with(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let path = options.locate(path, &mut |_, _| ())?;
        let mut model = Self::watched(&Watch::default(), || Self::read(&path, options))?;
        match &mut model.form {
            Form::Graph(module) => keys::remove(module.metadata_mut(), &options.0.ignored_keys),
            Form::Compiled(executable) => keys::remove(executable.metadata_mut(), &options.0.ignored_keys),
            Form::Undetermined(_) => {}
        }
        Ok(model)
    }

    fn read(path: &Path, LoadOptions(options): &LoadOptions) -> Result<Self> {
        let refuse = |cause: &str| Err(FileError::new(path, cause).into());
        let name = path.display().to_string();
        if let Some(folder) = checkpoint_folder(path) {
            return Ok(Self::new(name, "safetensors", Form::Graph(checkpoint::load(folder, options)?)));
        } else if (options.quantization.is_some() || !options.adapters.is_empty())
            && (path.is_dir() || !Bytes::map(path)?.starts_with(GGUF_MAGIC))
        {
            return refuse("only a GGUF file or a checkpoint can be quantized, or take an adapter");
        } else if path.is_dir() {
            if !path.join("plan.json").exists() {
                return refuse("the folder has no plan.json from `--emit spirv`, and no config.json of a checkpoint");
            }
            return Ok(Self::new(name, "spirv", Form::Compiled(flowg_emit::load(path)?)));
        }
        if flowg_lux::Source::is_program(path) {
            return Self::from_lux(flowg_lux::Source::open(path)?);
        }
        let file = Bytes::map(path)?;
        let head = &file[..file.len().min(HEAD_BYTES)];
        let binary_name = path.extension().is_some_and(|extension| extension == "gguf" || extension == "fg");
        let is_text = head.windows(6).any(|word| word == b"flowg ");
        let (format, module) = if head.starts_with(GGUF_MAGIC) {
            ("gguf", flowg_frontends::gguf::load_with(path, options)?)
        } else if flowg_ir::is_fg(head) {
            ("fg", Module::open(path)?)
        } else if torch::is_archive(head) {
            return Self::from_archive(name, file);
        } else if let Some(cause) = impostor(head) {
            return refuse(cause);
        } else if onnx::is_onnx(head) || path.extension().is_some_and(|extension| extension == "onnx") && !is_text {
            require_feature!("onnx", name);
            return Self::from_origin(name, "onnx", Origin::Onnx(onnx::Source::open(path)?.into()), &Bindings::new());
        } else if (binary_name && !is_text) || head.contains(&0) {
            return refuse(&format!(
                "not a GGUF, ONNX, .pt2, .fg or .fgt file: it starts with \"{}\"",
                head[..head.len().min(8)].escape_ascii()
            ));
        } else {
            let text = std::str::from_utf8(&file)
                .map_err(|cause| FileError::new(path, format!("not a model, nor text: {cause}")))?;
            ("fgt", Module::from_text(text).map_err(|cause| FileError::new(path, cause))?)
        };
        Self::from_stored(name, format, module)
    }

    fn from_archive(name: String, archive: Bytes) -> Result<Self> {
        require_feature!("pytorch", name);
        let origin = Origin::Torch(torch::Source::from_bytes(&name, archive)?.into());
        Self::from_origin(name, "pt2", origin, &Bindings::new())
    }

    /// Reads an ONNX model or a `.pt2` archive that lies in memory. Errors call it `name`.
    pub fn from_bytes(name: &str, bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes: Bytes = bytes.into();
        Self::watched(&Watch::default(), || {
            if torch::is_archive(&bytes) {
                return Self::from_archive(name.into(), bytes);
            }
            require_feature!("onnx", name);
            let origin = Origin::Onnx(onnx::Source::from_bytes(name, bytes)?.into());
            Self::from_origin(name.into(), "onnx", origin, &Bindings::new())
        })
    }

    /// Loads a language model with dense weights, from a GGUF file or a checkpoint, and packs its matrices in memory.
    pub fn load_quantized(path: impl AsRef<Path>, quantization: Quantization) -> Result<Self> {
        Self::load_with(path, &LoadOptions::new().quantize(quantization))
    }

    /// Loads only the metadata, which for a GGUF file or a checkpoint works whatever its architecture and encodings.
    pub fn load_metadata(path: impl AsRef<Path>) -> Result<Metadata> {
        Self::load_metadata_with(path, &LoadOptions::new())
    }

    /// The same with options.
    pub fn load_metadata_with(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Metadata> {
        let path = &*options.locate(path, &mut |_, _| ())?;
        let (mut metadata, _) = Watch::default().during(|| match checkpoint_folder(path) {
            Some(folder) => Ok(checkpoint::read_metadata(folder, &options.0)?),
            None if Bytes::map(path).is_ok_and(|file| file.starts_with(GGUF_MAGIC)) => {
                Ok(flowg_frontends::gguf::read_metadata(path)?)
            }
            None => Self::load(path).map(|model| model.metadata().clone()),
        })?;
        keys::remove(&mut metadata, &options.0.ignored_keys);
        Ok(metadata)
    }

    /// A model made in memory. Errors call it `name`.
    pub fn from_module(name: impl Into<String>, module: Module) -> Self {
        let files = Watch::of(module.constants().iter().map(|constant| constant.data()));
        let model = Self { files, ..Self::new(name.into(), "graph", Form::Graph(module)) };
        model.with_rights(Rights::new(Grant::new().kernels(true)))
    }

    /// The same model with some symbols made constant.
    pub fn with_sizes(self, sizes: &Bindings) -> Result<Self> {
        Self::watched(&self.files.clone(), || self.specialized(sizes))
    }

    fn specialized(self, sizes: &Bindings) -> Result<Self> {
        match &self.origin {
            Origin::Settled | Origin::Embedded(_) => {
                Ok(Self { form: Form::Graph(specialize(self.graph()?, sizes)?), ..self })
            }
            Origin::Lux(script) => script.with_sizes(&self, sizes),
            _ => Self::from_origin(self.name, self.format, self.origin, sizes)?.with_precision(self.precision),
        }
    }

    /// With [`Precision::Reduced`], the same model with every matmul allowed to round its operands.
    pub fn with_precision(self, precision: Precision) -> Result<Self> {
        match &self.form {
            _ if precision == Precision::Exact => Ok(self),
            Form::Graph(module) => Ok(Self { form: Form::Graph(reduce_precision(module)?), precision, ..self }),
            Form::Undetermined(_) => Ok(Self { precision, ..self }),
            Form::Compiled(_) => Err(self.no_graph()),
        }
    }

    pub(crate) fn no_graph(&self) -> Error {
        Error::Input(match self.undetermined() {
            Some(reason) if matches!(self.origin, Origin::Torch(_)) => {
                format!("{}: it has no graph until --dim fixes its sizes: {reason}", self.name)
            }
            Some(reason) => format!("{}: it has no graph until its inputs are known: {reason}", self.name),
            None => format!("{}: it is already compiled, and holds no graph", self.name),
        })
    }

    /// Why it has no graph until its inputs are known, if that is so. [`Model::call`] then makes one.
    pub fn undetermined(&self) -> Option<&str> {
        if let Form::Undetermined(reason) = &self.form { Some(reason) } else { None }
    }

    /// The graph, or the reason why there is none.
    pub fn graph(&self) -> Result<&Module> {
        self.module().ok_or_else(|| self.no_graph())
    }

    /// What to hand the emitter of `format`. `sizes` are those that [`Model::with_sizes`] was given.
    ///
    /// Other runtimes cannot import an undetermined model again, so they get a graph that computes more for itself.
    pub fn to_emitted(&self, format: &str, sizes: &Bindings) -> Result<Module> {
        if let (Form::Graph(_), Origin::Lux(script)) = (&self.form, &self.origin) {
            return script.emitted(self, format);
        }
        if format == "fg" {
            return self.to_stored();
        }
        let keeps_defaults = format == "onnx" && self.onnx_ports().is_some_and(onnx::Source::has_defaults);
        if !keeps_defaults && self.undetermined().is_none() {
            return crate::lux::emitted(self.graph()?, format);
        }
        let Origin::Onnx(source) = self.imported()? else { return Err(self.no_graph()) };
        let stored = if let Origin::Embedded(embedded) = &self.origin { embedded.fixed() } else { Bindings::new() };
        let form = source.exported(&stored.iter().chain(sizes.iter()).collect(), format == "onnx")?.into();
        Self { form, ..self.clone() }.with_precision(self.precision)?.graph().cloned()
    }

    /// The ONNX model that it comes from, which may lack its weights.
    pub(crate) fn onnx_ports(&self) -> Option<&onnx::Source> {
        match &self.origin {
            Origin::Onnx(source) => Some(source),
            Origin::Embedded(embedded) => embedded.ports.as_ref(),
            _ => None,
        }
    }

    /// Does `work`, which reads the weights itself, and fails if the model's files have changed by its end. No output is
    /// committed meanwhile once they have.
    #[doc(hidden)]
    pub fn reading<T, E: From<flowg_ir::Error>>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        self.files.during(work).map(|(result, _)| result)
    }

    /// Its path, or the name that it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it was loaded from: `gguf`, `safetensors`, `onnx`, `pt2`, `lux`, `fg`, `fgt`, `spirv`, or `graph` for memory.
    pub fn format(&self) -> &'static str {
        self.format
    }

    /// The graph, unless the model is already compiled, or undetermined.
    pub fn module(&self) -> Option<&Module> {
        match &self.form {
            Form::Graph(module) => Some(module),
            _ => None,
        }
    }

    /// The plan and kernels, if the model is already compiled.
    #[doc(hidden)]
    pub fn executable(&self) -> Option<&Executable> {
        match &self.form {
            Form::Compiled(executable) => Some(executable),
            _ => None,
        }
    }

    /// Facts that travel with it, such as its tokenizer.
    pub fn metadata(&self) -> &Metadata {
        static NONE: LazyLock<Metadata> = LazyLock::new(Metadata::new);
        match &self.form {
            Form::Graph(module) => module.metadata(),
            Form::Compiled(executable) => executable.metadata(),
            Form::Undetermined(_) => &NONE,
        }
    }

    /// The symbols that its shapes refer to.
    pub fn symbols(&self) -> &[Symbol] {
        match &self.form {
            Form::Graph(module) => module.symbols(),
            Form::Compiled(executable) => &executable.plan().symbols,
            Form::Undetermined(_) => match &self.origin {
                Origin::Settled | Origin::Embedded(_) => &[],
                Origin::Onnx(source) => source.symbols(),
                Origin::Torch(source) => source.symbols(),
                Origin::Lux(script) => &script.symbols,
            },
        }
    }

    /// The expressions that must not be negative in a run. One that cannot be read never holds.
    fn assumptions(&self) -> Vec<Dim> {
        let pinned = |name: &str| {
            let symbol = self.symbols().iter().find(|symbol| symbol.name() == name)?;
            symbol.max().filter(|&max| max == symbol.min()).map(Dim::from)
        };
        let texts = self.metadata().texts(flowg_ir::trace::ASSUMPTIONS_KEY).unwrap_or_default();
        texts.iter().map(|text| text.parse().unwrap_or(Dim::from(-1)).substitute(pinned)).collect()
    }

    /// What each of its functions takes and gives. An undetermined model has none yet.
    pub fn signatures(&self) -> Vec<Signature> {
        let assumed = self.assumptions();
        let signature = |name: &str, inputs, outputs| {
            let (name, assumed, only_inputs) = (name.into(), assumed.clone(), self.only_inputs.clone());
            Signature { name, inputs, outputs, assumed, only_inputs }
        };
        match &self.form {
            Form::Undetermined(_) => Vec::new(),
            Form::Graph(module) => (module.functions().iter())
                .map(|function| {
                    let ports = [function.inputs(), function.outputs()];
                    let [inputs, outputs] = ports.map(|ports| {
                        ports.iter().map(|(name, value)| (name.clone(), function.ty(*value).clone())).collect()
                    });
                    signature(function.name(), inputs, outputs)
                })
                .collect(),
            Form::Compiled(executable) => (executable.plan().entries.iter())
                .map(|entry| {
                    let ports = entry.effects.own_ports(&entry.inputs, &entry.outputs);
                    let [inputs, outputs] = ports.map(|ports| {
                        ports.iter().map(|port| (port.name.clone(), Type::new(port.dtype, &port.shape))).collect()
                    });
                    signature(&entry.name, inputs, outputs)
                })
                .collect(),
        }
    }
}
