//! Front-ends of flowg: a model file in, a verified [`flowg_ir::Module`] out.

mod error;
pub mod gguf;

pub use error::{Error, Result};
