//! Flags that several commands share.

use std::ffi::OsStr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow, bail};
use flowg_ir::{Bindings, Precision};
use flowg_llm::{Benchmark, CacheType, LanguageModel};
use flowg_runtime::{Device, DeviceInfo, LoadOptions, Model, Placer, Quantization, Session, Workload};

use crate::terminal::{note, with_progress};
use crate::usage::Usage;

/// Where a model lies, after downloading it if need be.
pub(crate) fn locate(model: &Path, options: &LoadOptions) -> Result<PathBuf> {
    if !model.as_os_str().as_encoded_bytes().starts_with(b"hf:") {
        let is_bare =
            model.is_relative() && model.iter().count() == 2 && model.parent().is_some_and(|owner| !owner.exists());
        if is_bare && model.extension().is_none_or(|ending| ending.len() > 4) {
            bail!("{0}: there is no such file or folder; a model on the Hugging Face Hub is hf:{0}", model.display());
        }
        return Ok(model.into());
    }
    Ok(crate::terminal::with_download(|progress| options.locate(model, progress))?)
}

/// A model's name without its folder, and if it is a file without its ending.
pub(crate) fn short_name(model: &Path) -> &OsStr {
    let is_repository = model.to_str().is_some_and(|name| name.starts_with("hf:") && model.iter().count() == 2);
    let is_checkpoint = is_repository || model.join("config.json").exists();
    if is_checkpoint { model.file_name() } else { model.file_stem() }.unwrap_or("model".as_ref())
}

#[derive(clap::Args)]
pub(crate) struct Dimensions {
    /// Give a symbolic dimension a value
    #[arg(long, value_name = "NAME=N", value_parser = parse_dimension)]
    dim: Vec<(String, i64)>,
}

fn parse_dimension(text: &str) -> Result<(String, i64), &'static str> {
    let parsed = text
        .split_once('=')
        .and_then(|(name, value)| Some((name.into(), value.parse().ok().filter(|&value| value >= 0)?)));
    parsed.ok_or("expected a name, `=` and a whole number")
}

impl Dimensions {
    /// The values, which must be for symbols of `model` and within their bounds.
    pub(crate) fn bindings(&self, model: &Model) -> Result<Bindings> {
        for (name, value) in &self.dim {
            let symbol = model.symbols().iter().find(|symbol| symbol.name() == name);
            let known = || model.symbols().iter().map(|symbol| symbol.name()).collect::<Vec<_>>();
            symbol
                .ok_or_else(|| anyhow!("{}: it has no dimension {name:?}, only {:?}", model.name(), known()))?
                .check(*value)?;
        }
        Ok(self.dim.iter().cloned().collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.dim.is_empty()
    }
}

#[derive(Clone, clap::Args)]
pub(crate) struct Keys {
    /// Read a language model as if this key of its metadata or JSON files were absent; a final * stands for any ending
    #[arg(long, value_name = "KEY")]
    ignore_key: Vec<String>,
}

impl Keys {
    pub(crate) fn options(&self) -> LoadOptions {
        self.ignore_key.iter().fold(LoadOptions::new(), LoadOptions::ignore_key)
    }
}

#[derive(Clone, clap::Args)]
pub(crate) struct Rounding {
    /// With f16, matmuls may round their operands, and so use half-precision matrix units
    #[arg(long, value_name = "P", value_parser = ["f32", "f16"], default_value = "f32")]
    precision: String,
    /// Pack a language model's dense weights in this encoding as they are loaded
    #[arg(long, value_name = "ENCODING", value_parser = ["q8_0", "q4_0"], ignore_case = true)]
    quantize: Option<String>,
    /// Add a LoRA adapter to a language model: a GGUF file, or the folder that PEFT saved
    #[arg(long, value_name = "FILE")]
    lora: Vec<std::path::PathBuf>,
    #[command(flatten)]
    keys: Keys,
}

impl Rounding {
    pub(crate) fn load(&self, model: &Path) -> Result<Model> {
        self.load_with(model, |options| options)
    }

    fn load_with(&self, model: &Path, more: fn(LoadOptions) -> LoadOptions) -> Result<Model> {
        let options = match &self.quantize {
            Some(name) if name.eq_ignore_ascii_case("q8_0") => self.keys.options().quantize(Quantization::Q8_0),
            Some(_) => self.keys.options().quantize(Quantization::Q4_0),
            None => self.keys.options(),
        };
        let options = self.lora.iter().fold(options, LoadOptions::lora);
        Ok(Model::load_with(locate(model, &options)?, &more(options))?)
    }

    pub(crate) fn apply(&self, model: Model) -> Result<Model> {
        Ok(model.with_precision(if self.precision == "f16" { Precision::Reduced } else { Precision::Exact })?)
    }
}

#[derive(Clone, clap::Args)]
pub(crate) struct Settings {
    /// Give a parameter of a Lux program's `main` another value than its default
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_setting)]
    set: Vec<(String, String)>,
    /// Leave out the regulators of a Lux program's stages
    #[arg(long)]
    unregulated: bool,
}

fn parse_setting(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected a name, `=` and a value")
}

impl Settings {
    /// The model, if these flags make it a Lux program.
    pub(crate) fn program(&self, path: &std::path::Path) -> Result<Option<Model>> {
        if self.set.is_empty() && !self.unregulated {
            return Ok(None);
        } else if !flowg_runtime::LuxSource::is_program(path) {
            bail!(Usage(format!("{}: --set and --unregulated need a .lux, .jm or .joule file", path.display())));
        }
        let source = flowg_runtime::LuxSource::open(path)?.with_regulators(!self.unregulated);
        Ok(Some(Model::from_lux(
            self.set.iter().fold(source, |source, (name, value)| source.with_setting(name, value)),
        )?))
    }
}

/// What runs, and where.
#[derive(Clone, clap::Args)]
pub(crate) struct Execution {
    /// The model file or folder
    pub(crate) model: PathBuf,
    #[command(flatten)]
    pub(crate) placing: crate::placing::Placing,
    #[command(flatten)]
    rounding: Rounding,
    #[command(flatten)]
    settings: Settings,
    /// Print the time of each dispatch and kernel, and how near it is to the device's limits, on standard error
    #[arg(long)]
    pub(crate) profile: bool,
    /// A language model's context, in tokens [default: what the job needs, or for a chat or a server the model's own]
    #[arg(long, value_name = "N")]
    pub(crate) ctx: Option<NonZeroUsize>,
    /// What a language model's KV cache holds; q8_0 takes about half the memory
    #[arg(long, value_name = "TYPE", value_parser = ["f16", "q8_0"], default_value = "f16", ignore_case = true)]
    cache_type: String,
    #[command(flatten, next_help_heading = "Rights")]
    pub(crate) authority: crate::rights::Authority,
}

impl Execution {
    /// Sets the number of threads, then reads the model.
    pub(crate) fn open(&self) -> Result<Model> {
        self.open_with(|options| options)
    }

    /// The same with `more` options than the flags give.
    pub(crate) fn open_with(&self, more: fn(LoadOptions) -> LoadOptions) -> Result<Model> {
        static HAS_THREADS: AtomicBool = AtomicBool::new(false);
        if let Some(threads) = self.placing.threads.filter(|_| !HAS_THREADS.swap(true, Ordering::Relaxed)) {
            rayon::ThreadPoolBuilder::new().num_threads(threads.into()).build_global()?;
        }
        let load =
            || self.settings.program(&self.model)?.map_or_else(|| self.rounding.load_with(&self.model, more), Ok);
        self.rounding.apply(self.authority.admit(&self.model, load)?)
    }

    /// The same flags for a further model, less those that belong to the first one's files. This one must not have been
    /// opened, so that each gets rights of its own.
    #[cfg(feature = "server")]
    pub(crate) fn for_further(&self, model: &Path) -> Self {
        let rounding = Rounding { lora: Vec::new(), ..self.rounding.clone() };
        let settings = Settings { set: Vec::new(), unregulated: false };
        Self { model: model.into(), rounding, settings, ..self.clone() }
    }

    /// Where the model lies, after downloading it if need be.
    #[cfg(feature = "server")]
    pub(crate) fn locate(&self) -> Result<PathBuf> {
        locate(&self.model, &self.rounding.keys.options())
    }

    /// Reads a vision tower, which `--quantize` leaves as it is.
    pub(crate) fn open_tower(&self, path: &Path) -> Result<Model> {
        let options = self.rounding.keys.options().vision_tower();
        self.rounding.apply(Model::load_with(locate(path, &options)?, &options)?)
    }

    /// Reads a draft model, which the adapters are not for.
    pub(crate) fn open_draft(&self, path: &Path) -> Result<Model> {
        let options = self.rounding.keys.options();
        self.rounding.apply(Model::load_with(locate(path, &options)?, &options)?)
    }

    pub(crate) fn language_model(&self, model: Model) -> Result<LanguageModel> {
        let cache_type = if self.cache_type.eq_ignore_ascii_case("q8_0") { CacheType::Q8_0 } else { CacheType::F16 };
        let model = LanguageModel::new(model)?.with_cache_type(cache_type);
        Ok(match self.ctx {
            Some(tokens) => model.with_context(tokens.get()),
            None => model,
        })
    }

    /// The tests that `-p`, `-n` and `--depth` ask for.
    pub(crate) fn benchmark(&self, model: Model, prompt: usize, generate: usize, depth: usize) -> Result<Benchmark> {
        if prompt == 0 && generate == 0 {
            bail!(Usage("-p 0 and -n 0 leave nothing to measure".into()));
        }
        Ok(Benchmark::new(&self.language_model(model)?, prompt, generate, depth)?)
    }

    /// The devices that the flags ask for, within the model's rights.
    pub(crate) fn placer(&self, max_joules: Option<f64>) -> Result<Placer> {
        let placer = self.placing.placer(&self.authority.devices(&self.placing.device)?)?;
        Ok(self.authority.max_joules(max_joules).into_iter().fold(placer, Placer::with_max_joules))
    }

    /// A session, and the first device that it uses, under the id of them all.
    pub(crate) fn load(&self, workload: &Workload, max_joules: Option<f64>) -> Result<(DeviceInfo, Box<dyn Session>)> {
        let placer = self.placer(max_joules)?;
        let session = with_progress("loading", |progress| placer.load(workload, progress))?;
        let (used, preferred) = (session.receipt().device, placer.info());
        if used != preferred.id {
            note(format!("running on {used}; `flowg inspect --placement` says why"));
        }
        let first = placer.devices().into_iter().find(|device| used.split(',').next() == Some(&device.id));
        let mut device = first.unwrap_or(preferred);
        device.id = used;
        Ok((device, session))
    }
}
