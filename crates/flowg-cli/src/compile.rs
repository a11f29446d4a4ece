//! `flowg compile`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use flowg_compile::schedule::{pass_names, print_after};
use flowg_emit::{Emitter, Output, Registry};
use flowg_llm::LanguageModel;
use flowg_runtime::{Model, Statistics};

use crate::options::{Dimensions, Rounding, short_name};
use crate::outputs::{protect, spare_inputs};
use crate::terminal::note;

/// The metadata of a Lux program.
const EFFECTS: &str = "lux.effects";
/// What emitters add to the output's name for a file of weights.
const SIDE_FILES: [&str; 2] = ["safetensors", "data"];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The model file
    model: PathBuf,
    #[arg(long, value_name = "FORMAT", value_parser = format, help = format!("The format to write: {}", formats()))]
    emit: Arc<dyn Emitter>,
    /// Keep only this function [default: all; for a format that holds one, main or else the first]
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// Where to write [default: NAME.FORMAT in this folder; standard output for what is meant to be read]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// The names of a classifier's classes, for the page of wgsl and wasm: one on each line, or JSON
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    #[command(flatten)]
    dimensions: Dimensions,
    #[command(flatten)]
    rounding: Rounding,
    /// What to build kernels for: portable, an NVIDIA generation such as sm_90, or a device of this machine
    #[arg(long, value_name = "portable|sm_NN|DEVICE", default_value = "portable")]
    target: String,
    /// Print each function on stderr, as this pass of the compiler leaves it; repeatable
    #[arg(long, value_name = "PASS", value_parser = pass)]
    print_after: Vec<String>,
}

fn registry() -> Registry {
    let mut registry = Registry::new();
    registry.register(Statistics("vulkan".into()));
    registry
}

fn formats() -> String {
    if cfg!(not(feature = "compile")) {
        return "none, since this build lacks the feature `compile`".into();
    }
    format!("{}, or X for a program flowg-emit-X on PATH", registry().names().collect::<Vec<_>>().join(", "))
}

fn format(name: &str) -> Result<Arc<dyn Emitter>, String> {
    let found = if cfg!(feature = "compile") { registry().find(name) } else { None };
    found.ok_or_else(|| format!("the formats are {}", formats()))
}

fn pass(name: &str) -> Result<String, String> {
    let names = pass_names();
    names.iter().find(|known| *known == name).cloned().ok_or_else(|| format!("the passes are {}", names.join(", ")))
}

pub(crate) fn compile(arguments: &Arguments) -> Result<()> {
    if arguments.labels.is_some() && !flowg_emit::Page::is_in(arguments.emit.name()) {
        bail!(crate::usage::Usage("--labels needs a format that has a page: wgsl or wasm".into()));
    }
    let model = arguments.rounding.load(&arguments.model)?;
    model.reading(|| write(arguments, model.clone()))
}

/// The emitter, with the device that it asks or with what the model's files say about its page.
fn configured(arguments: &Arguments, model: &Model, module: &flowg_ir::Module) -> Result<Arc<dyn Emitter>> {
    if arguments.emit.name() == "statistics" && arguments.target != "portable" {
        return Ok(Arc::new(Statistics(arguments.target.clone())));
    } else if !flowg_emit::Page::is_in(arguments.emit.name()) {
        return Ok(arguments.emit.clone());
    }
    let (path, name) = (Path::new(model.name()), short_name(&arguments.model).to_string_lossy());
    let page = flowg_emit::Page::read(module, path, model.format() == "onnx", &name, arguments.labels.as_deref())?;
    page.notes().iter().for_each(note);
    Ok(page.emitter(arguments.emit.name()))
}

fn write(arguments: &Arguments, mut model: Model) -> Result<()> {
    let emitter = &arguments.emit;
    let sizes = arguments.dimensions.bindings(&model)?;
    if !arguments.dimensions.is_empty() {
        model = model.with_sizes(&sizes)?;
    }
    let model = arguments.rounding.apply(model)?;
    let mut module = model.to_emitted(emitter.name(), &sizes)?;
    if let Some(name) = &arguments.function {
        if module.function(name).is_none() {
            bail!("{}: there is no function {name:?}; it has {:?}", model.name(), model.functions());
        }
        module.retain_functions(|function| function.name() == name);
    }
    let emitter = configured(arguments, &model, &module)?;
    let default = emitter.suffix().map(|suffix| {
        let mut name = short_name(&arguments.model).to_owned();
        name.push(suffix);
        PathBuf::from(name)
    });
    let path = arguments.output.as_ref().or(default.as_ref()).filter(|path| *path != Path::new("-"));
    if let Some(path) = path {
        protect(&arguments.model, path)?;
        SIDE_FILES.iter().try_for_each(|ending| spare_inputs(&path.with_added_extension(ending)))?;
    }

    let target = flowg_runtime::target(&arguments.target)?;
    if emitter.compiles() && LanguageModel::recognizes(&model) {
        let language = LanguageModel::new(Model::from_module(model.name(), module.clone()))?;
        // Only these formats come back to flowg; the hosts of the others sample by themselves.
        let comes_back = ["spirv", "ptx", "statistics"].contains(&emitter.name());
        module = if comes_back { language.entries_with_sampling()? } else { language.entries()? }.unwrap_or(module);
        let tokenizer = language.tokenizer().map_err(|cause| cause.to_string());
        if let Err(reason) = tokenizer.and_then(|own| if comes_back { Ok(()) } else { own.check_page() }) {
            note(format!("the output takes token ids and no text: {reason}"));
        }
    }
    if !arguments.print_after.is_empty() {
        let listing = print_after(&module, &target, &arguments.print_after)?;
        std::io::Write::write_all(&mut std::io::stderr(), listing.as_bytes())?;
    }
    let mut outputs = module.functions().iter().flat_map(|function| function.outputs());
    let is_for_flowg =
        ["fg", "spirv", "ptx", "text", "dot", "schedule", "plan", "kernels", "statistics"].contains(&emitter.name());
    if !is_for_flowg && outputs.any(|(name, _)| name.starts_with("host.")) && module.metadata().get(EFFECTS).is_some() {
        note("outside flowg, what the program would print or write is in the outputs host.N");
    }
    for source in model.withheld_sources()?.iter().filter(|_| is_for_flowg) {
        note(format!(
            "it holds neither the password nor the query of {source}; give a run the whole URL with --source"
        ));
    }
    match path {
        Some(path) => {
            emitter.emit(&module, &target, Output::Path(path))?;
            note(format!("wrote {}", path.display()));
            if let Some(reason) = model.undetermined().filter(|_| module.functions().is_empty()) {
                note(format!("it holds the ONNX model, and each run makes the graph for its inputs: {reason}"));
            }
        }
        None => emitter.emit(&module, &target, Output::Stream(&mut std::io::BufWriter::new(std::io::stdout())))?,
    }
    Ok(())
}
