//! Front-ends of flowg: a model file in, a verified [`flowg_ir::Module`] out.
//!
//! Programs use them through `Model::load` of `flowg-runtime`; this interface changes with that crate.

#[doc(hidden)]
pub mod checkpoint;
pub mod contract;
#[doc(hidden)]
pub mod encoder;
mod error;
mod formula;
mod general;
#[doc(hidden)]
pub mod gguf;
mod graft;
mod layers;
mod lora;
#[doc(hidden)]
pub mod onnx;
mod provenance;
#[doc(hidden)]
pub mod torch;
#[doc(hidden)]
pub mod vision;
#[doc(hidden)]
pub mod whisper;

#[doc(hidden)]
pub use error::{Error, Result};
#[doc(hidden)]
pub use general::{General, Parts};
