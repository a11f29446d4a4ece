//! Front-ends of flowg: a model file in, a verified [`flowg_ir::Module`] out.

pub mod checkpoint;
mod draft;
mod error;
mod formula;
mod general;
pub mod gguf;
pub mod onnx;
pub mod torch;

pub use error::{Error, Result};
pub use general::General;
