//! GGUF language models, versions 2 and 3.
//!
//! A loaded module keeps the [`Contract`](crate::contract::Contract). Its metadata also has the file's `general.*` and
//! `tokenizer.*` entries. Learned positions bound its context.

mod architectures;
mod blocks;
mod container;
mod encoder;
pub(crate) mod encodings;
mod grids;
mod header;
mod ollama;
mod quantize;
mod source;
mod unread;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use flowg_ir::{Codec, Metadata, Module, keys};

use crate::error::{Fault, InFile, Result, refuse};
use crate::lora;
use crate::vision::mmproj;
use architectures::ARCHITECTURES;
use blocks::Decoder;
pub(crate) use container::Container;
pub use quantize::Quantization;
use source::Source;

/// How a language model is read.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The encoding to pack dense matrices in.
    pub quantization: Option<Quantization>,
    /// Patterns for the keys that are taken to be absent.
    pub ignored_keys: Vec<String>,
    /// Whether a checkpoint's vision tower is read, in place of its language model.
    pub is_vision_tower: bool,
    /// Whether `forward` also takes embeddings.
    pub takes_embeddings: bool,
    /// Whether it takes embeddings, and what else the rows of an image need.
    pub takes_images: bool,
    /// Whether it also gives hidden states.
    pub gives_hidden: bool,
    /// The LoRA adapters to add.
    pub adapters: Vec<PathBuf>,
    /// Whether it also pools those, as an encoder.
    pub pools: bool,
}

/// Loads a model, or the first file of a split one. Weights stay mapped, and none is read.
///
/// ```
/// let error = flowg_frontends::gguf::load("Cargo.toml").unwrap_err();
/// assert!(error.to_string().starts_with("Cargo.toml: not a GGUF file"));
/// ```
pub fn load(path: impl AsRef<Path>) -> Result<Module> {
    load_with(path, &Options::default())
}

/// The same with options.
pub fn load_with(path: impl AsRef<Path>, options: &Options) -> Result<Module> {
    let path = path.as_ref();
    build(Container::open(path)?, options).map_err(|fault| fault.in_file(path))
}

/// Reads all of a file's metadata, whatever its architecture and encodings.
pub fn read_metadata(path: impl AsRef<Path>) -> Result<Metadata> {
    let (mut header, _) = container::read_header(path.as_ref())?;
    ollama::complete_tokenizer(&mut header.metadata);
    Ok(header.metadata)
}

/// The codec of each block encoding that can be loaded, under its GGUF name.
///
/// ```
/// let q4_k = flowg_frontends::gguf::codecs().find(|codec| codec.name() == "Q4_K").unwrap();
/// assert_eq!((q4_k.block(), q4_k.bytes()), (256, 144));
/// ```
pub fn codecs() -> impl Iterator<Item = Arc<Codec>> {
    encodings::codecs()
}

pub(crate) fn build(mut container: Container, options: &Options) -> Result<Module, Fault> {
    keys::remove(&mut container.metadata, &options.ignored_keys);
    let Some(name) = container.metadata.text("general.architecture").map(str::to_owned) else {
        refuse!(Malformed, "metadata \"general.architecture\" is missing");
    };
    if name == mmproj::ARCHITECTURE {
        return mmproj::build(container);
    } else if encoder::applies(&container, &name, options) {
        return encoder::build(container, &name, options);
    }
    let Some(architecture) = ARCHITECTURES.iter().find(|known| known.name == ollama::usual_name(&name)) else {
        let known: Vec<_> = ARCHITECTURES
            .iter()
            .map(|known| known.name)
            .chain(encoder::ARCHITECTURES.iter().map(|known| known.0))
            .collect();
        refuse!(Unsupported, "unknown architecture {}; supported: {}", header::quoted(&name), known.join(", "));
    };
    if !container.is_checkpoint {
        ollama::normalize(&mut container, &name);
    }
    options.quantization.map(|quantization| quantization.apply(&mut container)).transpose()?;
    let (mut module, base) = (Module::new(), lora::Base::of(&container, &name));
    let mut source = Source::new(container, name);
    let mut model = Decoder::new(&mut source, &mut module, architecture.traits, options)?;
    let logits = (architecture.forward)(&mut model)?;
    let function = model.finish(logits)?;
    module.add_function(function)?;
    let own = std::mem::replace(module.metadata_mut(), source.finish()?);
    own.iter().for_each(|(key, value)| module.metadata_mut().set(key, value.clone()));
    lora::add(&mut module, &base, options).map(|()| module)
}
