//! The typed graph IR of flowg: builder, verifier, text form, file format and reference interpreter.
//!
//! A [`Module`] holds symbols, constants, state slots and [`FunctionGraph`]s. A [`Builder`] infers
//! the type of each node as it is added, so a graph that exists is well typed.
//!
//! ```
//! use flowg_ir::{Builder, DType, Dim, Module, Symbol, Type};
//!
//! let mut module = Module::new();
//! let n = module.add_symbol(Symbol::new("N", 1, None)?)?;
//! let mut b = Builder::new(&mut module, "main");
//! let x = b.input("x", Type::new(DType::F32, [n, Dim::from(4)]));
//! let y = b.softmax(x)?;
//! assert_eq!(b.ty(y).to_string(), "f32[N, 4]");
//! b.output("y", y);
//! let function = b.finish()?;
//! module.add_function(function)?;
//! # Ok::<(), flowg_ir::Error>(())
//! ```

mod attributes;
mod body;
mod builder;
mod bytes;
mod codec;
mod constant;
mod custom;
mod dim;
mod error;
mod fg;
#[doc(hidden)]
pub mod files;
mod graph;
mod infer;
mod interpret;
#[doc(hidden)]
pub mod interrupt;
#[doc(hidden)]
pub mod keys;
mod mapping;
mod metadata;
mod module;
mod op;
pub mod passes;
mod pattern;
mod rewrite;
mod scalar;
mod tables;
mod tensor;
mod text;
pub mod trace;
pub mod transform;
mod types;
mod uses;
mod verify;

pub use attributes::{
    AttentionOperands, CachedAttention, Conv, ConvTranspose, Coordinates, ExpertMatMul, Fft, GroupNorm, Interpolation,
    LayerNorm, Padding, Pool, PoolOp, Resize, RmsNorm, Rope, Rounding, WeightLayout, Window,
};
pub use body::Body;
pub use builder::Builder;
#[doc(hidden)]
pub use builder::Suspended;
pub use bytes::Bytes;
pub use codec::{Codebook, Codec, Field, FieldKind, Piece};
pub use constant::Constant;
pub use custom::{CustomKernel, CustomOp};
#[doc(hidden)]
pub use dim::DimOp;
pub use dim::{Bindings, Dim, Symbol};
pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use fg::is_fg;
pub use graph::{FunctionGraph, Node, Value, Wire};
pub use interpret::Interpreter;
#[doc(hidden)]
pub use mapping::Watch;
pub use metadata::{Metadata, MetadataValue};
pub use module::{ConstId, Module, State, StateId};
pub use op::{AtomicOp, BinaryOp, Combiner, CompareOp, Op, Precision, ReduceOp, UnaryOp};
pub use pattern::{Pattern, Rule};
pub use rewrite::{Replacement, Rewriter, rewrite, rewrite_outputs, with_bodies};
pub use scalar::{Real, Scalar};
pub use tensor::Tensor;
pub use types::{DType, Type};
pub use uses::Uses;

/// Random bits for a run whose function has [`Op::Entropy`]. They are not fit for keys.
pub fn entropy() -> u32 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0) as u32
}
