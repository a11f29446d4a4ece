//! Hugging Face checkpoints: a folder with `config.json` and safetensors weights, of the Llama, Qwen or GPT-2 families.
//!
//! Settings, tensors and the tokenizer take the names that they have in GGUF, and become the same module as
//! [`gguf`](crate::gguf) describes.

mod config;
mod tensors;
mod tokenizer;

use std::path::Path;

use flowg_ir::{Bytes, Metadata, Module};
use serde_json::Value;

use crate::error::{Error, Fault, Result};
use crate::gguf::{self, Container, Quantization};

/// The largest JSON file; the tokenizers of real models have up to 35 MiB.
const MAX_JSON_BYTES: usize = 256 << 20;

/// Loads a checkpoint, and packs its matrices if asked to. Otherwise they stay mapped, but for GPT-2's.
///
/// ```
/// let error = flowg_frontends::checkpoint::load("src", None).unwrap_err();
/// assert!(error.to_string().contains("config.json"));
/// ```
pub fn load(folder: impl AsRef<Path>, quantization: Option<Quantization>) -> Result<Module> {
    let (folder, path) = (folder.as_ref(), folder.as_ref().join("config.json"));
    let config = read_json(&path)?;
    let mut container = Container { metadata: Metadata::new(), tensors: Default::default(), is_checkpoint: true };
    config::translate(&config, &mut container).map_err(|fault| fault.in_file(&path))?;
    tensors::read(folder, &config, &mut container)?;
    match tokenizer::read(folder, &config, &mut container.metadata) {
        // The model still takes token ids.
        Err(Error::Unsupported { path, cause }) => {
            container.metadata.set("tokenizer.ggml.refusal", format!("{}: {cause}", path.display()))
        }
        other => other?,
    }
    gguf::build(container, quantization).map_err(|fault| fault.in_file(folder))
}

/// Refuses a checkpoint by its `config.json` alone, before its weights are there.
#[doc(hidden)]
pub fn check_config(path: &Path) -> Result<()> {
    let mut container = Container { metadata: Metadata::new(), tensors: Default::default(), is_checkpoint: true };
    config::translate(&read_json(path)?, &mut container).map_err(|fault| fault.in_file(path))
}

/// Reads only the tokenizer, whatever the architecture.
pub fn read_metadata(folder: impl AsRef<Path>) -> Result<Metadata> {
    let (folder, mut metadata) = (folder.as_ref(), Metadata::new());
    tokenizer::read(folder, &read_json(&folder.join("config.json"))?, &mut metadata).map(|()| metadata)
}

fn read_json(path: &Path) -> Result<Value> {
    let file = Bytes::map(path).map_err(Error::Unreadable)?;
    let text = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file);
    let cause = match (text.len() <= MAX_JSON_BYTES).then(|| serde_json::from_slice(text)) {
        Some(Ok(object @ Value::Object(_))) => return Ok(object),
        Some(Ok(_)) => "it is not a JSON object".into(),
        Some(Err(cause)) => format!("it is not JSON: {cause}"),
        None => format!("it is larger than the limit of {} MiB", MAX_JSON_BYTES >> 20),
    };
    Err(Fault::Malformed(cause).in_file(path))
}

/// Null if the file is not there.
fn optional_json(path: &Path) -> Result<Value> {
    if path.exists() { read_json(path) } else { Ok(Value::Null) }
}
