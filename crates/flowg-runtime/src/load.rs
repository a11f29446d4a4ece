//! Finding a model, and the choices about how it is read.

use std::path::{Path, PathBuf};

use flowg_frontends::{checkpoint, gguf};
use flowg_io::hub::Hub;

use crate::{Quantization, Result};

/// How a model is read, by [`Model::load_with`](crate::Model::load_with).
///
/// ```no_run
/// use flowg_runtime::{LoadOptions, Model};
///
/// let model = Model::load_with("model.gguf", &LoadOptions::new().ignore_key("general.sampling"))?;
/// # Ok::<(), flowg_runtime::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct LoadOptions(pub(crate) gguf::Options);

impl LoadOptions {
    /// The options of [`Model::load`](crate::Model::load).
    pub fn new() -> Self {
        Self::default()
    }

    /// Packs the dense matrices of a GGUF file or a checkpoint in memory.
    #[must_use]
    pub fn quantize(mut self, quantization: Quantization) -> Self {
        self.0.quantization = Some(quantization);
        self
    }

    /// Adds a LoRA adapter to a GGUF file or a checkpoint: a GGUF file, or the folder that PEFT saved. Several add up.
    #[must_use]
    pub fn lora(mut self, adapter: impl Into<PathBuf>) -> Self {
        self.0.adapters.push(adapter.into());
        self
    }

    /// Reads a language model as if a key of its GGUF metadata or its JSON files were absent, as `--ignore-key` does. The
    /// keys under `key` and a dot go too, and a final `*` stands for any ending.
    #[must_use]
    pub fn ignore_key(mut self, key: impl Into<String>) -> Self {
        self.0.ignored_keys.push(key.into());
        self
    }

    /// Lets the language model of a GGUF file or a checkpoint take embeddings in place of tokens.
    #[must_use]
    pub fn take_embeddings(mut self) -> Self {
        self.0.takes_embeddings = true;
        self
    }

    /// Lets it take the rows of images: their embeddings, their places in a grid, and how far they see.
    #[must_use]
    pub fn take_images(mut self) -> Self {
        self.0.takes_images = true;
        self
    }

    /// Lets it give its last hidden states beside its logits.
    #[must_use]
    pub fn give_hidden_states(mut self) -> Self {
        self.0.gives_hidden = true;
        self
    }

    /// Lets it also be an encoder, which pools those states into an embedding. One whose files say how to pool is one
    /// anyway.
    #[must_use]
    pub fn pool_hidden_states(mut self) -> Self {
        self.0.pools = true;
        self
    }

    /// Reads a checkpoint's vision tower, in place of its language model. An `mmproj` file is one anyway.
    #[must_use]
    pub fn vision_tower(mut self) -> Self {
        self.0.is_vision_tower = true;
        self
    }

    /// [`locate`], where a checkpoint that these options cannot read is refused before its weights are downloaded.
    pub fn locate(&self, model: impl AsRef<Path>, progress: &mut dyn FnMut(u64, u64)) -> Result<PathBuf> {
        let model = model.as_ref();
        let Some(name) = model.to_str().and_then(|text| text.strip_prefix("hf:")) else { return Ok(model.into()) };
        let hub = Hub {
            companions: checkpoint::COMPANIONS,
            check_config: &|path| checkpoint::check_config(path, &self.0).map_err(|cause| cause.to_string()),
            receipts: flowg_io::folders::cache().map(|folder| folder.join("downloads")),
        };
        Ok(hub.locate(name, progress)?)
    }
}

/// Where a model lies on this machine. `hf:OWNER/REPO[@REVISION][:TAG|/FILE]` is downloaded unless the cache has it, while
/// `progress` is told the bytes done and their total. Any other path is given back as it is.
///
/// ```
/// let path = flowg_runtime::locate("model.gguf", &mut |_, _| ())?;
/// assert_eq!(path.to_str(), Some("model.gguf"));
/// # Ok::<(), flowg_runtime::Error>(())
/// ```
pub fn locate(model: impl AsRef<Path>, progress: &mut dyn FnMut(u64, u64)) -> Result<PathBuf> {
    LoadOptions::new().locate(model, progress)
}
