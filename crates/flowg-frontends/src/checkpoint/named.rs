//! The tensors and the sizes of a network that keeps the names which a checkpoint has for them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use flowg_ir::{Bytes, Constant, DType, Tensor};
use safetensors::{Dtype, SafeTensors};

use super::json::Object;
use crate::error::{Error, Fault, InFile, Result, refuse, require};
use crate::layers::{self, Activation};

/// What `transformers` notes of any model, and what bears only on training or on how it runs there.
#[rustfmt::skip]
pub(super) const NOTES: &[&str] = &[
    "architectures", "attention_dropout", "attn_implementation", "chunk_size_feed_forward", "dtype",
    "gradient_checkpointing", "id2label", "initializer_range", "label2id", "model_type", "output_attentions",
    "output_hidden_states", "return_dict", "tf_legacy_loss", "torch_dtype", "torchscript", "use_bfloat16", "use_cache",
];

type Tensors = BTreeMap<String, Constant>;

fn read_file(file: &Bytes, rename: &dyn Fn(&str) -> Option<String>, tensors: &mut Tensors) -> Result<(), Fault> {
    require!(!file.starts_with(b"version https://git-lfs"), "it is a Git LFS pointer; fetch it with `git lfs pull`");
    let (header, table) = SafeTensors::read_metadata(file)
        .map_err(|cause| Fault::Malformed(format!("it is truncated, or no safetensors file: {cause}")))?;
    for (name, info) in BTreeMap::from_iter(table.tensors()) {
        let Some(own) = rename(&name) else { continue };
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => refuse!(Unsupported, "tensor {name:?} holds {other:?}, which is not supported for weights"),
        };
        let bytes = file.slice(8 + header + info.data_offsets.0..8 + header + info.data_offsets.1);
        let constant = Constant::new(&own, Tensor::from_bytes(dtype, info.shape.clone(), bytes)?);
        require!(tensors.insert(own, constant).is_none(), "tensor {name:?} appears twice");
    }
    Ok(())
}

/// The tensors that `rename` gives a name. They stay mapped.
pub(super) fn read(folder: &Path, rename: &dyn Fn(&str) -> Option<String>) -> Result<Tensors> {
    let mut tensors = Tensors::new();
    for path in super::tensors::files(folder)? {
        let file = Bytes::map(&path).map_err(Error::Unreadable)?;
        read_file(&file, rename, &mut tensors).map_err(|fault| fault.in_file(&path))?;
    }
    Ok(tensors)
}

/// The settings of one `part` of the processor, and their file. Older checkpoints keep them in a file of their own.
pub(super) fn processor<'a>(folder: &Path, part: &str, ignored: &'a [String]) -> Result<(PathBuf, Object<'a>)> {
    let (whole, own) = (folder.join("processor_config.json"), folder.join("preprocessor_config.json"));
    let mut file = Object::read_optional(&whole, ignored)?;
    if file.peek(part).is_null() {
        return Object::read_optional(&own, ignored).map(|file| (own, file));
    }
    file.object(part).map_err(|fault| fault.in_file(&whole)).map(|part| (whole, part))
}

/// A size from 1 to `most`, which is `usual` if the file has none.
pub(super) fn bounded(file: &mut Object<'_>, key: &str, usual: usize, most: usize) -> Result<usize, Fault> {
    match file.integer(key)?.map_or(Ok(usual), usize::try_from) {
        Ok(size) if (1..=most).contains(&size) => Ok(size),
        _ => Err(file.wrong(key, &format!("a size from 1 to {most}"))),
    }
}

pub(super) fn size(file: &mut Object<'_>, key: &str, usual: usize) -> Result<usize, Fault> {
    bounded(file, key, usual, layers::MAX_SIZE)
}

pub(super) fn activation(file: &mut Object<'_>, key: &str, usual: &str) -> Result<Activation, Fault> {
    let name = file.text(key)?.unwrap_or(usual.into());
    layers::activation(&name).ok_or_else(|| Fault::Unsupported(format!("{key:?} is {name:?}, which is not supported")))
}
