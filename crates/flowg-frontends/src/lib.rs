//! Front-ends of flowg: a model file in, a verified [`flowg_ir::Module`] out.

pub mod checkpoint;
mod error;
pub mod gguf;
pub mod onnx;

pub use error::{Error, Result};
