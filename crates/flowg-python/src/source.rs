//! A model that has been read, and is on no device yet.

use std::collections::BTreeMap;
use std::path::PathBuf;

use flowg_ir::{Bindings, Precision};
use flowg_llm::{Encoder, LanguageModel, SpeechModel};
use flowg_rights::{Grant, Rights};
use flowg_runtime::{LoadOptions, LuxSource, Model, Placer, Quantization};
use pyo3::prelude::*;

use crate::errors::{Failure, Result};
use crate::graph::Module;
use crate::threads::interruptibly;

/// What `flowg._options.Options` says of reading a model.
#[derive(FromPyObject)]
pub(crate) struct Reading {
    precision: String,
    quantize: Option<String>,
    lora: Vec<PathBuf>,
    ignore_keys: Vec<String>,
    embeddings: bool,
    settings: BTreeMap<String, String>,
    allow_read: Vec<PathBuf>,
    allow_write: Vec<PathBuf>,
    allow_hosts: Vec<String>,
    allow_kernels: bool,
}

impl Reading {
    fn options(&self) -> LoadOptions {
        let options = self.ignore_keys.iter().fold(LoadOptions::new(), LoadOptions::ignore_key);
        let options = self.lora.iter().fold(options, LoadOptions::lora);
        let options = if self.embeddings { options.pool_hidden_states() } else { options };
        match self.quantize.as_deref() {
            Some("q8_0") => options.quantize(Quantization::Q8_0),
            Some(_) => options.quantize(Quantization::Q4_0),
            None => options,
        }
    }

    fn rights(&self) -> Result<Rights> {
        let grant = self.allow_read.iter().try_fold(Grant::new().kernels(self.allow_kernels), Grant::read);
        let grant = grant.and_then(|grant| self.allow_write.iter().try_fold(grant, Grant::write));
        let grant = grant.and_then(|grant| self.allow_hosts.iter().try_fold(grant, |grant, host| grant.host(host)));
        grant.map(Rights::new).map_err(|cause| Failure::Input(cause.to_string()))
    }

    fn lux(&self, source: LuxSource) -> Result<Model> {
        Ok(Model::from_lux(
            self.settings.iter().fold(source, |source, (name, value)| source.with_setting(name, value)),
        )?)
    }

    fn read(self, py: Python<'_>, read: impl FnOnce(&Self) -> Result<Model> + Send + 'static) -> Result<Source> {
        interruptibly(py, move || {
            let precision = if self.precision == "f16" { Precision::Reduced } else { Precision::Exact };
            Ok(Source(read(&self)?.with_rights(self.rights()?).with_precision(precision)?))
        })
    }
}

/// What it says of the device.
#[derive(FromPyObject)]
pub(crate) struct Placing {
    device: String,
    threads: Option<usize>,
}

impl Placing {
    pub(crate) fn placer(&self) -> Result<Placer> {
        Ok(Placer::named(&self.device, self.threads)?)
    }
}

#[pyclass(frozen, module = "flowg._native")]
pub(crate) struct Source(pub(crate) Model);

#[pymethods]
impl Source {
    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf, reading: Reading) -> Result<Self> {
        reading.read(py, move |reading| match reading.settings.is_empty() {
            true => Ok(Model::load_with(path, &reading.options())?),
            false => reading.lux(LuxSource::open(path).map_err(flowg_runtime::Error::from)?),
        })
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, bytes: &[u8], reading: Reading) -> Result<Self> {
        let bytes = bytes.to_vec();
        reading.read(py, move |_| Ok(Model::from_bytes("<bytes>", bytes)?))
    }

    #[staticmethod]
    fn from_lux(py: Python<'_>, text: &str, reading: Reading) -> Result<Self> {
        let source = LuxSource::new("<lux>", text);
        reading.read(py, move |reading| reading.lux(source))
    }

    #[staticmethod]
    fn from_module(py: Python<'_>, module: &Module, reading: Reading) -> Result<Self> {
        let module = module.0.clone();
        reading.read(py, move |_| Ok(Model::from_module("<module>", module)))
    }

    #[getter]
    fn kind(&self) -> &'static str {
        match &self.0 {
            model if Encoder::recognizes(model) => "encoder",
            model if LanguageModel::recognizes(model) => "language",
            model if SpeechModel::recognizes(model) => "speech",
            _ => "graph",
        }
    }

    /// Its graph as the emitter of `format` wants it, with some sizes fixed.
    fn module(&self, py: Python<'_>, format: String, sizes: BTreeMap<String, i64>) -> Result<Module> {
        let (model, sizes) = (self.0.clone(), Bindings::from_iter(sizes));
        interruptibly(py, move || {
            let model = if sizes.iter().next().is_some() { model.with_sizes(&sizes)? } else { model };
            Ok(Module(model.to_emitted(&format, &sizes)?))
        })
    }
}
