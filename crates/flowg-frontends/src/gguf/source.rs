//! An architecture's view of a file: checked hyperparameters, and tensors that must all be used.

use std::collections::{BTreeMap, BTreeSet};

use flowg_ir::keys::{self, Reader};
use flowg_ir::{Constant, Metadata, MetadataValue, Tensor};

use super::container::Container;
use super::header::quoted;
use super::unread;
use crate::error::{Fault, refuse};
use crate::graft::like;

/// How many of the last layers predict further tokens, and take no part.
pub(super) const IDLE_LAYERS: &str = "nextn_predict_layers";
/// How many of the last layers use the keys and values of earlier ones.
pub(super) const SHARED_KV_LAYERS: &str = "attention.shared_kv_layers";

/// Keys are given without the architecture's prefix.
pub(super) struct Source {
    reader: Reader,
    tensors: BTreeMap<String, Constant>,
    taken: BTreeSet<String>,
    is_checkpoint: bool,
    architecture: String,
}

impl Source {
    pub(super) fn new(Container { metadata, tensors, is_checkpoint }: Container, architecture: String) -> Self {
        Self { reader: Reader::new(metadata), tensors, taken: BTreeSet::new(), is_checkpoint, architecture }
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

    /// Answers for keys that describe parts which the file does not have.
    pub(super) fn accept(&self, keys: &[&str]) {
        keys.iter().for_each(|key| _ = self.get(key));
    }

    /// Answers for a number that is not read, if it says no more than `implied`.
    pub(super) fn allow_near(&self, key: &str, implied: f64) {
        let stated = self.reader.metadata().get(&format!("{}.{key}", self.architecture));
        if matches!(stated, Some(MetadataValue::Float(stated)) if (stated / implied - 1.0).abs() < 1e-4) {
            self.get(key);
        }
    }

    fn counted(&self, key: &str, value: i64) -> Result<usize, Fault> {
        if !(0..=i32::MAX.into()).contains(&value) {
            refuse!(Malformed, "{} is {value}, expected a positive size below 2^31", self.name(key));
        }
        Ok(value as usize)
    }

    fn positive(&self, key: &str, count: Option<usize>) -> Result<Option<usize>, Fault> {
        if count == Some(0) {
            refuse!(Malformed, "{} is 0, expected a positive size below 2^31", self.name(key));
        }
        Ok(count)
    }

    /// A size that may be 0, and fits an i32. A list with one value for each layer must not vary.
    pub(super) fn optional_count(&self, key: &str) -> Result<Option<usize>, Fault> {
        let value = match self.get(key) {
            None => return Ok(None),
            Some(&MetadataValue::Int(value)) => value,
            // The first files of Gemma 3n have a count as a float.
            Some(&MetadataValue::Float(value)) if key == SHARED_KV_LAYERS && value.fract() == 0.0 => value as i64,
            Some(MetadataValue::Ints(values)) => match &values[..] {
                [first, rest @ ..] if rest.iter().all(|value| value == first) => *first,
                _ => refuse!(Unsupported, "{} differs between layers, which is not supported", self.name(key)),
            },
            Some(_) => refuse!(Malformed, "{} is not an integer", self.name(key)),
        };
        self.counted(key, value).map(Some)
    }

    /// The same if it must be positive.
    pub(super) fn optional_size(&self, key: &str) -> Result<Option<usize>, Fault> {
        self.positive(key, self.optional_count(key)?)
    }

    /// A list of sizes that may be 0. A single one stands for a list of it.
    pub(super) fn counts(&self, key: &str) -> Result<Vec<usize>, Fault> {
        match self.get(key) {
            Some(MetadataValue::Ints(values)) => values.iter().map(|&value| self.counted(key, value)).collect(),
            _ => Ok(self.optional_count(key)?.into_iter().collect()),
        }
    }

    /// A layer's item of a list that has one for each.
    pub(super) fn item<T: Copy>(&self, key: &str, list: &[T], layer: usize) -> Result<T, Fault> {
        let blocks = self.size("block_count")?;
        let idle = self.reader.metadata().int(&format!("{}.{IDLE_LAYERS}", self.architecture)).unwrap_or(0);
        let fits = list.len() == blocks || (list.len() as i64).checked_add(idle) == Some(blocks as i64);
        match list.get(layer) {
            Some(&item) if fits => Ok(item),
            _ => refuse!(Malformed, "{} does not have one item for each layer", self.name(key)),
        }
    }

    /// A layer's size, which may be 0, from a list or from one number for all.
    pub(super) fn count_of(&self, key: &str, layer: usize) -> Result<Option<usize>, Fault> {
        match self.get(key) {
            Some(MetadataValue::Ints(values)) if values.windows(2).any(|pair| pair[0] != pair[1]) => {
                self.counted(key, self.item(key, values, layer)?).map(Some)
            }
            _ => self.optional_count(key),
        }
    }

    /// The same if it must be there, and positive.
    pub(super) fn size_of(&self, key: &str, layer: usize) -> Result<usize, Fault> {
        self.positive(key, self.count_of(key, layer)?)?.ok_or_else(|| self.missing(key))
    }

    /// A layer's flag, from a list or from one for all.
    pub(super) fn flag_of(&self, key: &str, layer: usize) -> Result<Option<bool>, Fault> {
        match self.get(key) {
            Some(MetadataValue::Ints(flags)) => Ok(Some(self.item(key, flags, layer)? != 0)),
            _ => self.optional_flag(key),
        }
    }

    /// A factor for which writers use 0 if it is not set.
    pub(super) fn factor(&self, key: &str) -> Result<Option<f64>, Fault> {
        Ok(self.optional_number(key)?.filter(|&factor| factor != 0.0))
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

    /// Takes a tensor of floats that must have this shape. As in GGML, outer axes of length one make no difference.
    pub(super) fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Constant, Fault> {
        self.taken.insert(name.into());
        let inner = |shape: &[usize]| Vec::from_iter(shape.iter().copied().skip_while(|&length| length == 1));
        let reshaped = |tensor: &Constant| match tensor.shape() {
            own if own != shape && inner(&own) == inner(shape) => {
                like(tensor, name, shape.into(), tensor.data().clone())
            }
            _ => Ok(tensor.clone()),
        };
        match self.tensors.get(name).map(reshaped).transpose()? {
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

    /// Leaves out the tensors that take no part: the one of this name, or all under it.
    pub(super) fn discard(&mut self, group: &str) {
        let named = self.tensors.range(group.to_owned()..).map(|(name, _)| name);
        let named = named.take_while(|name| name.starts_with(group)).filter(|name| keys::is_named(name, &[group]));
        self.taken.extend(named.cloned());
    }

    /// If a layer has the weights or the biases of several matmuls as one tensor, cuts it into theirs, of so many rows
    /// each. Nothing is copied.
    pub(super) fn split(&mut self, layer: &str, whole: &str, parts: &[(&str, usize)]) -> Result<(), Fault> {
        self.tensors.remove(&format!("{layer}.{whole}.input_scale"));
        if let Some(scale) = self.tensors.remove(&format!("{layer}.{whole}.scale")) {
            self.tensors.extend(parts.iter().map(|(part, _)| (format!("{layer}.{part}.scale"), scale.clone())));
        }
        for kind in ["weight", "bias"] {
            let name = format!("{layer}.{whole}.{kind}");
            let Some(mut shape) = self.tensors.get(&name).map(Constant::shape) else { continue };
            let total = parts.iter().map(|(_, rows)| rows).sum();
            shape.splice(..shape.len().min(1), [total]);
            let (tensor, mut start) = (self.tensor(&name, &shape)?, 0);
            self.tensors.remove(&name);
            self.taken.remove(&name);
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
        if let Some(name) = self.tensors.keys().find(|name| !self.taken.contains(*name)) {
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
