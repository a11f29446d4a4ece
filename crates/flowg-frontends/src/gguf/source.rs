//! An architecture's view of a file: checked hyperparameters, and tensors that must all be used.

use std::collections::BTreeMap;

use flowg_ir::keys::{self, Reader};
use flowg_ir::{Constant, Metadata, MetadataValue, Tensor};

use super::container::Container;
use super::header::quoted;
use super::unread;
use crate::error::{Fault, refuse};

/// Keys are given without the architecture's prefix.
pub(super) struct Source {
    reader: Reader,
    tensors: BTreeMap<String, Constant>,
    is_checkpoint: bool,
    architecture: String,
}

impl Source {
    pub(super) fn new(Container { metadata, tensors, is_checkpoint }: Container, architecture: String) -> Self {
        Self { reader: Reader::new(metadata), tensors, is_checkpoint, architecture }
    }

    pub(super) fn is_checkpoint(&self) -> bool {
        self.is_checkpoint
    }

    /// A key as messages spell it.
    pub(super) fn name(&self, key: &str) -> String {
        format!("metadata \"{}.{key}\"", self.architecture)
    }

    pub(super) fn get(&self, key: &str) -> Option<&MetadataValue> {
        self.reader.get(&format!("{}.{key}", self.architecture))
    }

    pub(super) fn optional_flag(&self, key: &str) -> Result<Option<bool>, Fault> {
        match self.get(key) {
            None => Ok(None),
            Some(&MetadataValue::Bool(flag)) => Ok(Some(flag)),
            Some(&MetadataValue::Int(flag @ (0 | 1))) => Ok(Some(flag == 1)),
            Some(_) => refuse!(Malformed, "{} is not true or false", self.name(key)),
        }
    }

    /// A positive size that fits an i32. A list with one value for each layer must not vary.
    pub(super) fn optional_size(&self, key: &str) -> Result<Option<usize>, Fault> {
        let value = match self.get(key) {
            None => return Ok(None),
            Some(MetadataValue::Int(value)) => *value,
            Some(MetadataValue::Ints(values)) => match &values[..] {
                [first, rest @ ..] if rest.iter().all(|value| value == first) => *first,
                _ => refuse!(Unsupported, "{} differs between layers, which is not supported", self.name(key)),
            },
            Some(_) => refuse!(Malformed, "{} is not an integer", self.name(key)),
        };
        if !(1..=i32::MAX.into()).contains(&value) {
            refuse!(Malformed, "{} is {value}, expected a positive size below 2^31", self.name(key));
        }
        Ok(Some(value as usize))
    }

    /// A size that may be 0.
    pub(super) fn optional_count(&self, key: &str) -> Result<Option<usize>, Fault> {
        if self.get(key) == Some(&MetadataValue::Int(0)) { Ok(Some(0)) } else { self.optional_size(key) }
    }

    pub(super) fn size(&self, key: &str) -> Result<usize, Fault> {
        self.optional_size(key)?.ok_or_else(|| self.missing(key))
    }

    /// A finite number that is not negative.
    pub(super) fn optional_number(&self, key: &str) -> Result<Option<f64>, Fault> {
        match self.get(key) {
            None => Ok(None),
            Some(&MetadataValue::Float(value)) if value.is_finite() && value >= 0.0 => Ok(Some(value)),
            Some(&MetadataValue::Int(value)) if value >= 0 => Ok(Some(value as f64)),
            Some(_) => refuse!(Malformed, "{} is not a finite number of zero or more", self.name(key)),
        }
    }

    pub(super) fn number(&self, key: &str) -> Result<f64, Fault> {
        self.optional_number(key)?.ok_or_else(|| self.missing(key))
    }

    fn missing(&self, key: &str) -> Fault {
        Fault::Malformed(format!("{} is missing", self.name(key)))
    }

    /// The length of a tensor's outermost axis.
    pub(super) fn rows(&self, name: &str) -> Result<usize, Fault> {
        match self.tensors.get(name).map(|tensor| tensor.shape().first().copied().unwrap_or(0)) {
            Some(0) => refuse!(Malformed, "tensor {name:?} has no rows"),
            Some(rows) => Ok(rows),
            None => refuse!(Malformed, "tensor {name:?} is missing"),
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Takes a tensor of floats that must have this shape.
    pub(super) fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Constant, Fault> {
        match self.tensors.remove(name) {
            None => refuse!(Malformed, "tensor {name:?} is missing"),
            Some(tensor) if tensor.shape() != shape => {
                refuse!(Malformed, "tensor {name:?} has shape {:?}, but the metadata implies {shape:?}", tensor.shape())
            }
            Some(tensor) if !tensor.ty().dtype().is_float() || tensor.ty().dtype().bytes() > 4 => {
                refuse!(
                    Unsupported,
                    "tensor {name:?} holds {}, which is not supported for weights",
                    tensor.ty().dtype()
                )
            }
            Some(tensor) => Ok(tensor),
        }
    }

    /// If a layer has the weights or the biases of several matmuls as one tensor, cuts it into theirs, of so many rows
    /// each. Nothing is copied.
    pub(super) fn split(&mut self, layer: &str, whole: &str, parts: &[(&str, usize)]) -> Result<(), Fault> {
        for kind in ["weight", "bias"] {
            let name = format!("{layer}.{whole}.{kind}");
            let Some(mut shape) = self.tensors.get(&name).map(Constant::shape) else { continue };
            let total = parts.iter().map(|(_, rows)| rows).sum();
            shape.splice(..shape.len().min(1), [total]);
            let (tensor, mut start) = (self.tensor(&name, &shape)?, 0);
            for &(part, rows) in parts {
                let (name, end) = (format!("{layer}.{part}.{kind}"), start + tensor.data().len() / total * rows);
                let data = tensor.data().slice(std::mem::replace(&mut start, end)..end);
                shape[0] = rows;
                let part = match tensor.codec() {
                    Some(codec) => Constant::encoded(&name, &shape, codec.clone(), data)?,
                    None => Constant::new(&name, Tensor::from_bytes(tensor.ty().dtype(), shape.clone(), data)?),
                };
                if self.tensors.insert(name.clone(), part).is_some() {
                    refuse!(Malformed, "tensor {name:?} appears both alone and as a part of {whole:?}");
                }
            }
        }
        Ok(())
    }

    /// Gives up the metadata that passes into the module. A key or a tensor that is left would have had a part in the
    /// result.
    pub(super) fn finish(self) -> Result<Metadata, Fault> {
        unread::refuse_the_rest(&self.reader, &self.architecture).map_err(Fault::Unsupported)?;
        if let Some(name) = self.tensors.keys().next() {
            refuse!(Unsupported, "tensor {} has no place in the {} architecture", quoted(name), self.architecture);
        }
        let mut metadata = self.reader.into_metadata();
        let others = metadata.iter().map(|(key, _)| key).filter(|key| !keys::is_named(key, unread::KEPT));
        for key in others.map(String::from).collect::<Vec<_>>() {
            metadata.remove(&key);
        }
        Ok(metadata)
    }
}
