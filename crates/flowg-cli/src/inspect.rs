//! `flowg inspect`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use flowg_compile::{Region, Target};
use flowg_ir::{Bindings, Dim, MetadataValue, Module, Type};
use flowg_llm::contract::Size;
use flowg_llm::{Benchmark, LanguageModel};
use flowg_runtime::{Model, Placement, Workload};
use serde_json::{Value, json};

use crate::options::{Dimensions, Keys, locate};
use crate::placing::Placing;
use crate::terminal::{print, print_json, size};

/// Longer text is cut short, except in JSON.
const SHOWN_CHARACTERS: usize = 80;
/// A longer list of texts is given by its length.
const SHOWN_ITEMS: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The model file or folder
    model: PathBuf,
    #[command(flatten)]
    dimensions: Dimensions,
    #[command(flatten)]
    keys: Keys,
    /// Say where each part would run, and why
    #[arg(long)]
    placement: bool,
    #[command(flatten)]
    placing: Placing,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// For a language model a prompt of up to 512 tokens and one token more, and for any other each function.
fn place(model: &Model, sizes: &Bindings, placing: &Placing) -> Result<Placement> {
    let workload = if LanguageModel::recognizes(model) {
        let model = LanguageModel::new(model.clone())?;
        let usual = model.contract().trained_context.min(4096);
        let context = sizes.get(Size::Context.name()).map_or(usual, |context| context.max(1) as usize);
        let model = model.with_context(context);
        Benchmark::new(&model, context.min(512), 1, 0)?.workload().clone()
    } else {
        let workload =
            sizes.iter().fold(Workload::new(model.clone()), |workload, (name, size)| workload.fix(name, size));
        model.signatures().iter().fold(workload, |workload, function| workload.expect(&function.name, Bindings::new()))
    };
    Ok(placing.placer(&placing.device)?.place(&workload)?)
}

/// The number of tensors, elements and bytes in each encoding.
fn weights(module: &Module) -> BTreeMap<&str, [u64; 3]> {
    let mut weights = BTreeMap::<_, [u64; 3]>::new();
    for constant in module.constants() {
        let encoding = constant.codec().map_or(constant.ty().dtype().name(), |codec| codec.name());
        let [tensors, elements, bytes] = weights.entry(encoding).or_default();
        *tensors += 1;
        *elements += constant.shape().iter().product::<usize>() as u64;
        *bytes += constant.data().len() as u64;
    }
    weights
}

/// How many nodes each operation has.
fn operations(module: &Module) -> BTreeMap<&str, usize> {
    let (mut counts, mut functions) = (BTreeMap::new(), Vec::from_iter(module.functions()));
    while let Some(function) = functions.pop() {
        for node in function.nodes() {
            *counts.entry(node.op().name()).or_default() += 1;
            functions.extend(node.op().bodies().iter().map(|body| &**body));
        }
    }
    counts
}

/// The bytes of weights, of state, and of the working memory of all functions, unless the model cannot be planned.
fn memory(model: &Model, sizes: &Bindings) -> Option<[(&'static str, Dim); 3]> {
    let buffers = match model.executable() {
        Some(executable) => executable.plan().buffers.clone(),
        None => flowg_compile::schedule::schedule(model.module()?, &Target::minimal()).ok()?.buffers,
    };
    Some([("weights", Region::Heap), ("state", Region::Globals), ("working", Region::Registers)].map(
        |(name, region)| {
            let bytes: Dim = buffers.iter().filter(|buffer| buffer.region == region).map(|buffer| &buffer.bytes).sum();
            (name, bytes.substitute(|symbol| sizes.get(symbol).map(Dim::from)))
        },
    ))
}

/// A list, which may be a whole vocabulary, is given by its length.
fn brief(value: &MetadataValue) -> Value {
    match value {
        MetadataValue::Int(value) => json!(value),
        MetadataValue::Float(value) => json!(value),
        MetadataValue::Text(value) => json!(value),
        MetadataValue::Bool(value) => json!(value),
        MetadataValue::Ints(values) => json!({"items": values.len()}),
        MetadataValue::Floats(values) => json!({"items": values.len()}),
        MetadataValue::Texts(values) if values.len() <= SHOWN_ITEMS => json!(values),
        MetadataValue::Texts(values) => json!({"items": values.len()}),
        MetadataValue::Bytes(values) => json!({"items": values.len()}),
        _ => Value::Null,
    }
}

fn as_json(model: &Model, sizes: &Bindings) -> Value {
    let port = |name: &str, ty: &Type| json!({"name": name, "dtype": ty.dtype(), "shape": ty.shape()});
    let ports = |ports: &[(String, Type)]| ports.iter().map(|(name, ty)| port(name, ty)).collect::<Value>();
    let functions = model
        .signatures()
        .into_iter()
        .map(|f| json!({"name": f.name, "inputs": ports(&f.inputs), "outputs": ports(&f.outputs)}));
    let mut description = json!({
        "format": model.format(),
        "symbols": model.symbols(),
        "functions": functions.collect::<Value>(),
        "metadata": model.metadata().iter().map(|(key, value)| (key, brief(value))).collect::<Value>(),
    });
    if let Some(reason) = model.undetermined() {
        description["undetermined"] = reason.into();
        description["inputs"] = model.inputs("main").unwrap_or_default().iter().map(ToString::to_string).collect();
    }
    if let Some(module) = model.module() {
        description["ops"] = json!(operations(module));
        let encoding = |(name, [tensors, elements, bytes]): (&str, [u64; 3])| json!({"encoding": name, "tensors": tensors, "elements": elements, "bytes": bytes});
        description["weights"] = weights(module).into_iter().map(encoding).collect();
        description["state"] = module.states().iter().map(|state| port(state.name(), state.ty())).collect();
    }
    if let Some(executable) = model.executable() {
        description["target"] = json!(executable.target());
        description["kernels"] = executable.plan().kernels.iter().map(|kernel| kernel.name.as_str()).collect();
    }
    if let Some(memory) = memory(model, sizes) {
        description["memory"] = memory.into_iter().map(|(name, bytes)| (name, json!(bytes))).collect();
    }
    description
}

pub(crate) fn inspect(arguments: &Arguments) -> Result<()> {
    let Arguments { model: path, dimensions, placing, json, .. } = arguments;
    // Nothing runs, but a device must be willing to plan it.
    let options = arguments.keys.options();
    let model = Model::load_with(locate(path, &options)?, &options)?.with_rights(flowg_rights::Rights::all());
    let (effects, signer) = (model.effects()?, crate::rights::signer(path));
    let sizes = dimensions.bindings(&model)?;
    let placement = match place(&model, &sizes, placing) {
        Err(cause) if arguments.placement || placing.device != "auto" => return Err(cause),
        placement => placement.ok(),
    };
    if *json {
        let mut description = as_json(&model, &sizes);
        description["placement"] = json!(placement);
        description["effects"] =
            effects.iter().map(|effect| json!({"kind": effect.kind(), "object": effect.object()})).collect();
        description["signer"] = json!(signer.and_then(Result::ok));
        return print_json(&description);
    }
    let line = |label: &str, text: String| print(format!("{label:<9} {text}"));
    line("format", model.format().into())?;
    if let Some(signer) = signer {
        line("signer", signer.map_or_else(|cause| format!("none: {cause}"), |key| key.to_string()))?;
    }
    effects.iter().try_for_each(|effect| line("effect", effect.to_string()))?;
    model.signatures().iter().try_for_each(|signature| line("function", signature.to_string()))?;
    if let Some(reason) = model.undetermined() {
        model.inputs("main")?.iter().try_for_each(|input| line("input", input.to_string()))?;
        line("graph", format!("made for each run's inputs: {reason}"))?;
    }
    if let Some(module) = model.module() {
        let counts: Vec<_> = operations(module).iter().map(|(name, count)| format!("{name} {count}")).collect();
        line("ops", counts.join(", "))?;
        line("nodes", operations(module).values().sum::<usize>().to_string())?;
        for (encoding, [tensors, elements, bytes]) in weights(module) {
            line("weights", format!("{encoding}: {tensors} tensors, {elements} elements, {}", size(bytes)))?;
        }
        let mut states = BTreeMap::<_, usize>::new();
        module.states().iter().for_each(|state| *states.entry(state.ty().to_string()).or_default() += 1);
        states.iter().try_for_each(|(ty, count)| line("state", format!("{count} of {ty}")))?;
    }
    if let Some(executable) = model.executable() {
        line("target", json!(executable.target()).to_string())?;
        line("kernels", executable.plan().kernels.len().to_string())?;
        for entry in &executable.plan().entries {
            let barriers = entry.steps.iter().filter(|step| step.barrier).count();
            line("chain", format!("{}: {} dispatches, {barriers} barriers", entry.name, entry.steps.len()))?;
        }
    }
    for (name, bytes) in memory(&model, &sizes).into_iter().flatten() {
        let amount = bytes.as_const().map_or_else(|| format!("{bytes} bytes"), |bytes| size(bytes as u64));
        line("memory", format!("{name}: {amount}"))?;
    }
    let estimates = placement.iter().flat_map(|placement| crate::energy::lines(placement, arguments.placement));
    estimates.into_iter().try_for_each(|(label, text)| line(label, text))?;
    model.metadata().iter().filter(|_| !arguments.placement).try_for_each(|(key, value)| {
        let text = brief(value).to_string();
        let cut = text.char_indices().nth(SHOWN_CHARACTERS).map(|(end, _)| format!("{}...", &text[..end]));
        line("metadata", format!("{key} = {}", cut.unwrap_or(text)))
    })
}
