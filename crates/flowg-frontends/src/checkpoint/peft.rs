//! LoRA adapters as PEFT saves them.

use std::path::Path;

use flowg_ir::{Bytes, Constant, Tensor};

use super::json::Object;
use super::tensors::{self, Found};
use crate::error::{Error, Fault, InFile, Result, refuse};
use crate::lora::{Adapter, Scale};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

/// Settings of training, and those that the tensors repeat.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "auto_mapping", "base_model_name_or_path", "corda_config", "ensure_weight_tying", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform", "loftq_config", "lora_dropout",
    "megatron_core", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision", "runtime_config",
    "target_modules", "task_type", "unsloth_*",
];

fn scale(mut config: Object<'_>) -> Result<Scale, Fault> {
    let alpha = config.number("lora_alpha")?.unwrap_or(8.0);
    let scale = if config.flag("use_rslora")? == Some(true) { Scale::OverRoot(alpha) } else { Scale::OverRank(alpha) };
    config.allow("peft_type", "LORA");
    config.allow("bias", "none");
    ["use_dora", "use_qalora", "use_bdlora", "lora_bias"].into_iter().for_each(|key| config.allow(key, false));
    // The other ways to start also change the base model's weights.
    [true, false].into_iter().for_each(|start| config.allow("init_lora_weights", start));
    ["gaussian", "eva", "orthogonal"].into_iter().for_each(|start| config.allow("init_lora_weights", start));
    config.pass(HARMLESS);
    config.finish().map(|()| scale)
}

/// The tensors under the names that they have in a GGUF adapter.
fn factors(file: &Bytes) -> Result<Vec<Constant>, Fault> {
    let mut found = [Found::new(), Found::new()];
    // The frozen embedding is saved beside an adapter for it.
    for raw in tensors::listed(file)?.into_iter().filter(|raw| !raw.name.ends_with(".base_layer.weight")) {
        let (name, tensor) = (raw.name.clone(), raw.floats()?);
        let parts = name.strip_prefix("base_model.model.").and_then(|name| name.split_once(".lora_"));
        let (module, which, tensor): (_, _, Tensor) = match parts {
            Some((module, "A.weight")) => (module, 0, tensor),
            Some((module, "embedding_A")) => (module, 0, tensors::transposed(&tensor)?),
            Some((module, "B.weight" | "embedding_B")) => (module, 1, tensor),
            _ => refuse!(Unsupported, "tensor {name:?} is neither an A nor a B of LoRA"),
        };
        tensors::insert(&mut found[which], Constant::new(format!("{module}.weight"), tensor))?;
    }
    let named =
        found.into_iter().zip(["a", "b"]).flat_map(|(found, which)| found.into_iter().map(move |entry| (entry, which)));
    named.map(|((name, parts), which)| tensors::stacked(&format!("{name}.lora_{which}"), parts)).collect()
}

/// Reads the adapter of a folder, or of one of its two files.
pub(crate) fn read(path: &Path, ignored: &[String]) -> Result<Adapter> {
    let config = if path.is_dir() { path.join(CONFIG) } else { path.with_file_name(CONFIG) };
    let weights = if path.is_dir() || path == config { config.with_file_name(WEIGHTS) } else { path.into() };
    let scale = scale(Object::read(&config, ignored)?).map_err(|fault| fault.in_file(&config))?;
    let factors =
        factors(&Bytes::map(&weights).map_err(Error::Unreadable)?).map_err(|fault| fault.in_file(&weights))?;
    Ok(Adapter { architecture: None, scale, factors })
}
