//! An architecture's view of a file: checked hyperparameters, and tensors that must all be used.

use flowg_ir::{Constant, Metadata, MetadataValue};

use super::container::Container;
use super::header::quoted;
use crate::error::{Fault, refuse};

/// Keys are given without the architecture's prefix.
pub(super) struct Source {
    container: Container,
    architecture: String,
}

impl Source {
    pub fn new(container: Container, architecture: String) -> Self {
        Self { container, architecture }
    }

    /// A key as messages spell it.
    pub fn name(&self, key: &str) -> String {
        format!("metadata \"{}.{key}\"", self.architecture)
    }

    pub fn get(&self, key: &str) -> Option<&MetadataValue> {
        self.container.metadata.get(&format!("{}.{key}", self.architecture))
    }

    /// The number of tokens in the tokenizer, if there is one.
    pub fn token_count(&self) -> Option<usize> {
        self.container.metadata.texts("tokenizer.ggml.tokens").map(<[_]>::len)
    }

    /// A positive size that fits an i32. A list with one value for each layer must not vary.
    pub fn optional_size(&self, key: &str) -> Result<Option<usize>, Fault> {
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

    pub fn size(&self, key: &str) -> Result<usize, Fault> {
        self.optional_size(key)?.ok_or_else(|| self.missing(key))
    }

    /// A finite number that is not negative.
    pub fn optional_number(&self, key: &str) -> Result<Option<f64>, Fault> {
        match self.get(key) {
            None => Ok(None),
            Some(&MetadataValue::Float(value)) if value.is_finite() && value >= 0.0 => Ok(Some(value)),
            Some(&MetadataValue::Int(value)) if value >= 0 => Ok(Some(value as f64)),
            Some(_) => refuse!(Malformed, "{} is not a finite number of zero or more", self.name(key)),
        }
    }

    pub fn number(&self, key: &str) -> Result<f64, Fault> {
        self.optional_number(key)?.ok_or_else(|| self.missing(key))
    }

    fn missing(&self, key: &str) -> Fault {
        Fault::Malformed(format!("{} is missing", self.name(key)))
    }

    /// Refuses a setting that the architecture does not implement, unless it has a value that does nothing.
    pub fn require_neutral(&self, key: &str, neutral: &[f64]) -> Result<(), Fault> {
        let value = match self.get(key) {
            Some(&MetadataValue::Bool(flag)) => Some(f64::from(flag)),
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
    pub fn rows(&self, name: &str) -> Result<usize, Fault> {
        match self.container.tensors.get(name).map(|tensor| tensor.shape().first().copied().unwrap_or(0)) {
            Some(0) => refuse!(Malformed, "tensor {name:?} has no rows"),
            Some(rows) => Ok(rows),
            None => refuse!(Malformed, "tensor {name:?} is missing"),
        }
    }

    /// Takes a tensor of floats that must have this shape if it is there.
    pub fn optional_tensor(&mut self, name: &str, shape: &[usize]) -> Result<Option<Constant>, Fault> {
        match self.container.tensors.remove(name) {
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
            tensor => Ok(tensor),
        }
    }

    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Constant, Fault> {
        self.optional_tensor(name, shape)?.ok_or_else(|| Fault::Malformed(format!("tensor {name:?} is missing")))
    }

    /// Gives up the metadata. A tensor that is left would have had a part in the result.
    pub fn finish(self) -> Result<Metadata, Fault> {
        match self.container.tensors.keys().next() {
            Some(name) => {
                refuse!(Unsupported, "tensor {} has no place in the {} architecture", quoted(name), self.architecture)
            }
            None => Ok(self.container.metadata),
        }
    }
}
