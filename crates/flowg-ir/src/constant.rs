//! Immutable tensors of a module.

use std::sync::Arc;

use crate::types::checked_elements;
use crate::{Bytes, Codec, DType, Error, Result, Tensor, Type};

/// A named tensor with a static shape, stored densely or in the blocks of a [`Codec`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Constant {
    name: String,
    ty: Type,
    codec: Option<Arc<Codec>>,
    data: Bytes,
}

impl Constant {
    /// A dense constant.
    pub fn new(name: impl Into<String>, tensor: Tensor) -> Self {
        Self { name: name.into(), ty: tensor.ty(), codec: None, data: tensor.bytes().clone() }
    }

    /// An f32 constant stored in blocks that run along its last axis.
    pub fn encoded(
        name: impl Into<String>,
        shape: &[usize],
        codec: Arc<Codec>,
        data: impl Into<Bytes>,
    ) -> Result<Self> {
        let (name, data) = (name.into(), data.into());
        let fail = |cause: String| Err(Error::invalid(format!("constant {name:?}"), cause));
        let (block, encoding) = (codec.block(), codec.name());
        if !shape.last().is_some_and(|row| row.is_multiple_of(block)) {
            return fail(format!("shape {shape:?} does not end in a multiple of {encoding}'s {block} elements"));
        }
        let needed = checked_elements(shape).and_then(|count| (count / block).checked_mul(codec.bytes()));
        if needed != Some(data.len()) {
            return fail(format!("{} bytes are not the size of shape {shape:?} in {encoding}", data.len()));
        }
        Ok(Self { name, ty: Type::new(DType::F32, shape.iter().copied()), codec: Some(codec), data })
    }

    /// The name; it need not be unique.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of the decoded value.
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    /// The encoding, unless the constant is dense.
    pub fn codec(&self) -> Option<&Arc<Codec>> {
        self.codec.as_ref()
    }

    /// The stored bytes.
    pub fn data(&self) -> &Bytes {
        &self.data
    }

    /// The length of each axis.
    pub fn shape(&self) -> Vec<usize> {
        self.ty.shape().iter().filter_map(|dim| dim.as_const()).map(|length| length as usize).collect()
    }

    /// The value as a dense tensor, decoded if need be.
    pub fn to_tensor(&self) -> Tensor {
        let tensor = match &self.codec {
            Some(codec) => Tensor::from_f32(self.shape(), &codec.decode(&self.data)),
            None => Tensor::from_bytes(self.ty.dtype(), self.shape(), self.data.clone()),
        };
        tensor.expect("the constructors checked the size")
    }
}
