//! Hugging Face checkpoints: a folder with `config.json` and safetensors weights.
//!
//! Settings, tensors and the tokenizer take the names that they have in GGUF, and become the same module as
//! [`gguf`](crate::gguf) describes. They mean what they mean in `transformers` 5.

mod config;
mod encoder;
mod families;
mod forms;
mod generation;
mod json;
mod layers;
mod named;
mod names;
pub(crate) mod peft;
mod quantized;
mod rope;
mod sentence;
mod tensors;
mod tokenizer;
mod vision;
mod whisper;
mod wrappers;

use std::path::Path;

use flowg_ir::{Metadata, Module};
use serde_json::Value;

use crate::error::{Error, InFile, Result};
use crate::gguf::{self, Container, Options};
use json::Object;

const CONFIG: &str = "config.json";
const GENERATION: &str = "generation_config.json";

/// The files beside `config.json` and the weights that are read if they are there.
pub const COMPANIONS: &[&str] = &[
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    GENERATION,
    "modules.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
];

fn empty_container() -> Container {
    Container { metadata: Metadata::new(), tensors: Default::default(), is_checkpoint: true }
}

/// Keeps the refusal of something that only text needs under `key`, since the model still takes token ids.
fn defer(outcome: Result<()>, key: &str, metadata: &mut Metadata) -> Result<()> {
    let Err(Error::Unsupported { path, cause }) = outcome else { return outcome };
    metadata.set(key, format!("{}: {cause}", path.file_name().unwrap_or_default().display()));
    Ok(())
}

/// Reads the tokenizer and the defaults of sampling.
fn read_text_settings(
    folder: &Path,
    config: &mut Object<'_>,
    ignored: &[String],
    metadata: &mut Metadata,
) -> Result<()> {
    let (older, path) = (generation::split_off(config), folder.join(GENERATION));
    let (generation, path) = if path.symlink_metadata().is_ok() {
        (Object::read(&path, ignored)?, path)
    } else {
        (older, folder.join(CONFIG))
    };
    let stated =
        [generation.peek("eos_token_id"), config.peek("eos_token_id"), &config.peek("text_config")["eos_token_id"]];
    let ends = stated.into_iter().flat_map(|ids| match ids {
        Value::Array(ids) => ids.as_slice(),
        id => std::slice::from_ref(id),
    });
    let ends = ends.filter_map(Value::as_i64).collect();
    defer(tokenizer::read(folder, config, ends, ignored, metadata), "tokenizer.ggml.refusal", metadata)?;
    let outcome = generation::translate(generation, metadata).map_err(|fault| fault.in_file(&path));
    defer(outcome, "general.sampling.refusal", metadata)
}

/// Loads a checkpoint. Its matrices stay mapped, unless they must be rearranged, are quantized or are to be.
///
/// ```
/// let error = flowg_frontends::checkpoint::load("src", &Default::default()).unwrap_err();
/// assert!(error.to_string().contains("config.json"));
/// ```
pub fn load(folder: impl AsRef<Path>, options: &Options) -> Result<Module> {
    let (folder, path) = (folder.as_ref(), folder.as_ref().join(CONFIG));
    let (mut config, mut container) = (Object::read(&path, &options.ignored_keys)?, empty_container());
    if options.is_vision_tower {
        return vision::load(folder, config, &options.ignored_keys);
    } else if whisper::is_whisper(&config) {
        return whisper::load(folder, config, options);
    } else if encoder::is_encoder(&config) {
        return encoder::load(folder, config, options);
    } else if sentence::is_wanted(folder, options) {
        return sentence::load_decoder(folder, &config, options);
    }
    read_text_settings(folder, &mut config, &options.ignored_keys, &mut container.metadata)?;
    let layout = config::translate(config, &mut container).map_err(|fault| fault.in_file(&path))?;
    let reordered = tensors::read(folder, &layout, &mut container)?;
    forms::apply(&layout, &mut container.tensors).map_err(|fault| fault.in_file(folder))?;
    let mut module = gguf::build(container, options).map_err(|fault| fault.in_file(folder))?;
    quantized::Matrix::reorder_inputs(&reordered, &mut module).map_err(|fault| fault.in_file(folder))?;
    Ok(module)
}

/// Refuses a checkpoint by its `config.json` alone, before its weights are there.
pub fn check_config(path: &Path, options: &Options) -> Result<()> {
    let mut config = Object::read(path, &options.ignored_keys)?;
    generation::split_off(&mut config);
    if whisper::is_whisper(&config) {
        return whisper::network(config).map(drop).map_err(|fault| fault.in_file(path));
    } else if encoder::is_encoder(&config) {
        return encoder::settings(config).map(drop).map_err(|fault| fault.in_file(path));
    }
    config::translate(config, &mut empty_container()).map(drop).map_err(|fault| fault.in_file(path))
}

/// Reads only the tokenizer and the defaults of sampling, whatever the architecture.
pub fn read_metadata(folder: impl AsRef<Path>, options: &Options) -> Result<Metadata> {
    let (folder, ignored, mut metadata) = (folder.as_ref(), &options.ignored_keys, Metadata::new());
    let mut config = Object::read(&folder.join(CONFIG), ignored)?;
    read_text_settings(folder, &mut config, ignored, &mut metadata).map(|()| metadata)
}
