//! An architecture's view of a file: checked hyperparameters, and tensors that must all be used.

use std::cell::RefCell;
use std::collections::BTreeSet;

use flowg_ir::{Constant, Metadata, MetadataValue, Tensor};

use super::container::Container;
use super::header::quoted;
use crate::error::{Fault, refuse};

/// Settings that change the result, each with the values that mean "off". Unless the architecture has read one, any other
/// value is refused.
const NEUTRAL: &[(&str, &[f64])] = &[
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.key_length_swa", &[]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.output_scale", &[0.0, 1.0]),
    ("attention.scale", &[0.0]),
    ("attention.shared_kv_layers", &[0.0]),
    ("attention.sliding_window", &[0.0]),
    ("attention.sliding_window_pattern", &[]),
    ("attention.temperature_scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    ("expert_count", &[0.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_shared_count", &[0.0]),
    ("expert_weights_norm", &[1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("rope.dimension_count_swa", &[]),
    ("rope.dimension_sections", &[]),
    ("rope.scaling.alpha", &[0.0]),
    ("rope.scaling.yarn_attn_factor", &[1.0]),
    ("rope.scaling.yarn_ext_factor", &[1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
    ("router_logit_softcapping", &[0.0]),
    ("ssm.dt_b_c_rms", &[0.0]),
    ("swin_norm", &[0.0]),
    ("use_parallel_residual", &[0.0]),
];

/// Keys are given without the architecture's prefix.
pub(super) struct Source {
    container: Container,
    architecture: String,
    /// The keys that have been asked for.
    read: RefCell<BTreeSet<String>>,
}

impl Source {
    pub(super) fn new(container: Container, architecture: String) -> Self {
        Self { container, architecture, read: RefCell::default() }
    }

    pub(super) fn is_checkpoint(&self) -> bool {
        self.container.is_checkpoint
    }

    /// A key as messages spell it.
    pub(super) fn name(&self, key: &str) -> String {
        format!("metadata \"{}.{key}\"", self.architecture)
    }

    pub(super) fn get(&self, key: &str) -> Option<&MetadataValue> {
        self.read.borrow_mut().insert(key.into());
        self.container.metadata.get(&format!("{}.{key}", self.architecture))
    }

    /// The number of tokens in the tokenizer, if there is one.
    pub(super) fn token_count(&self) -> Option<usize> {
        self.container.metadata.texts("tokenizer.ggml.tokens").map(<[_]>::len)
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

    /// Refuses a setting that the architecture does not implement, unless it has a value that does nothing.
    fn require_neutral(&self, key: &str, neutral: &[f64]) -> Result<(), Fault> {
        let value = match self.get(key) {
            Some(&MetadataValue::Bool(flag)) => Some(f64::from(flag)),
            Some(MetadataValue::Ints(_) | MetadataValue::Floats(_)) => {
                refuse!(Unsupported, "{} is not supported for this architecture", self.name(key))
            }
            _ => self.optional_number(key)?,
        };
        match value {
            Some(value) if !neutral.contains(&value) => {
                refuse!(Unsupported, "{} is {value}, which is not supported for this architecture", self.name(key))
            }
            _ => Ok(()),
        }
    }

    /// The length of a tensor's outermost axis.
    pub(super) fn rows(&self, name: &str) -> Result<usize, Fault> {
        match self.container.tensors.get(name).map(|tensor| tensor.shape().first().copied().unwrap_or(0)) {
            Some(0) => refuse!(Malformed, "tensor {name:?} has no rows"),
            Some(rows) => Ok(rows),
            None => refuse!(Malformed, "tensor {name:?} is missing"),
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.container.tensors.contains_key(name)
    }

    /// Takes a tensor of floats that must have this shape.
    pub(super) fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Constant, Fault> {
        match self.container.tensors.remove(name) {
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

    /// If a layer has the weights or the biases of several products as one tensor, cuts it into theirs, of so many rows
    /// each. Nothing is copied.
    pub(super) fn split(&mut self, layer: &str, whole: &str, parts: &[(&str, usize)]) -> Result<(), Fault> {
        for kind in ["weight", "bias"] {
            let name = format!("{layer}.{whole}.{kind}");
            let Some(mut shape) = self.container.tensors.get(&name).map(Constant::shape) else { continue };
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
                if self.container.tensors.insert(name.clone(), part).is_some() {
                    refuse!(Malformed, "tensor {name:?} appears both alone and as a part of {whole:?}");
                }
            }
        }
        Ok(())
    }

    /// Gives up the metadata. A tensor that is left would have had a part in the result.
    pub(super) fn finish(self) -> Result<Metadata, Fault> {
        let unread: Vec<_> = NEUTRAL.iter().filter(|(key, _)| !self.read.borrow().contains(*key)).collect();
        unread.into_iter().try_for_each(|(key, neutral)| self.require_neutral(key, neutral))?;
        match self.container.tensors.keys().next() {
            Some(name) => {
                refuse!(Unsupported, "tensor {} has no place in the {} architecture", quoted(name), self.architecture)
            }
            None => Ok(self.container.metadata),
        }
    }
}
