//! Tensors that stay on a device between runs.

use std::sync::Arc;

use flowg_ir::{DType, Tensor, Type};

use crate::error::{Error, Result};
use crate::executor::state;
use crate::hal::{Driver, Span};

/// A tensor in a device's memory. It never changes, clones share it, and it outlives the session that made it.
#[derive(Clone)]
pub struct DeviceTensor {
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) span: Span,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
}

impl std::fmt::Debug for DeviceTensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{:?} on {}", self.dtype, self.shape, self.driver.name())
    }
}

/// A tensor in the host's memory or in a device's.
#[derive(Clone, Debug)]
pub enum AnyTensor {
    /// In the host's.
    Host(Tensor),
    /// In a device's.
    Device(DeviceTensor),
}

impl From<Tensor> for AnyTensor {
    fn from(tensor: Tensor) -> Self {
        Self::Host(tensor)
    }
}

impl AnyTensor {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Host(tensor) => tensor.dtype(),
            Self::Device(tensor) => tensor.dtype,
        }
    }

    /// Its dimensions.
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Host(tensor) => tensor.shape(),
            Self::Device(tensor) => &tensor.shape,
        }
    }

    /// Both together.
    pub fn ty(&self) -> Type {
        Type::new(self.dtype(), self.shape().iter().copied())
    }

    /// The tensor, if it lies in the host's memory.
    pub fn as_host(&self) -> Option<&Tensor> {
        if let Self::Host(tensor) = self { Some(tensor) } else { None }
    }

    /// The tensor in the host's memory, where it is copied if it lies elsewhere.
    pub fn to_host(&self) -> Result<Tensor> {
        match self {
            Self::Host(tensor) => Ok(tensor.clone()),
            Self::Device(DeviceTensor { driver, span, dtype, shape }) => {
                Tensor::from_bytes(*dtype, shape.clone(), state::read(driver, span)?)
                    .map_err(|cause| Error::Plan(cause.to_string()))
            }
        }
    }
}
