//! LoRA adapters as llama.cpp's converter writes them.

use std::path::Path;

use flowg_ir::{MetadataValue, keys};

use super::{Adapter, Scale};
use crate::error::{Fault, InFile, Result, refuse, require};
use crate::gguf::Container;

const ALPHA: &str = "adapter.lora.alpha";
/// Notes for whoever chooses among adapters.
const HARMLESS: &[&str] = &["adapter.type", ALPHA, "adapter.lora.task_name", "adapter.lora.prompt_prefix"];

fn adapter(Container { metadata, tensors, .. }: Container) -> Result<Adapter, Fault> {
    require!(
        (metadata.text("general.type"), metadata.text("adapter.type")) == (Some("adapter"), Some("lora")),
        "it is no LoRA adapter: \"general.type\" must be \"adapter\", and \"adapter.type\" \"lora\""
    );
    let Some(architecture) = metadata.text("general.architecture") else {
        refuse!(Malformed, "metadata \"general.architecture\" is missing");
    };
    let scale = match metadata.get(ALPHA) {
        None | Some(MetadataValue::Float(0.0)) => Scale::One,
        Some(&MetadataValue::Float(alpha)) if alpha.is_finite() => Scale::OverRank(alpha),
        Some(_) => refuse!(Malformed, "metadata {ALPHA:?} is not a finite float"),
    };
    if let Some((key, _)) = metadata.iter().find(|(key, _)| key.starts_with("adapter.") && !HARMLESS.contains(key)) {
        refuse!(Unsupported, "metadata {key:?} is not implemented; if it does not matter, pass --ignore-key {key}");
    }
    Ok(Adapter { architecture: Some(architecture.into()), scale, factors: tensors.into_values().collect() })
}

pub(super) fn read(path: &Path, ignored: &[String]) -> Result<Adapter> {
    let mut container = Container::open(path)?;
    keys::remove(&mut container.metadata, ignored);
    adapter(container).map_err(|fault| fault.in_file(path))
}
