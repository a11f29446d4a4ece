//! Lux, a small typed array language. A program compiles to a module of flowg's IR; docs/lux.md is its manual.
//!
//! ```
//! use flowg_ir::{Bindings, Interpreter, Tensor};
//!
//! let source = flowg_lux::Source::new("twice.lux", "fn main(x: f32[N]) -> f32 { 2 * sum(x) }");
//! let program = source.compile(&Bindings::new())?;
//! let mut interpreter = Interpreter::new(program.module(), &Bindings::new())?;
//! let outputs = interpreter.run("main", &[Tensor::from_f32([2], &[1.0, 2.5])?])?;
//! assert_eq!(outputs[0].to_f32(), [7.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod array_ops;
mod assertions;
mod builtins;
mod compile;
mod effects;
mod error;
mod eval;
mod fault;
mod files;
mod host;
mod labels;
mod prompt;
mod source;
mod syntax;
mod text;
mod value;
mod window;

#[doc(hidden)]
pub use assertions::with_assertions;
pub use compile::Program;
pub use error::{Error, ErrorKind};
pub use host::{Header, Status};
#[doc(hidden)]
pub use host::{Host, Outcome, Progress};
#[doc(hidden)]
pub use prompt::{Line, Prompt};
pub use source::Source;
use source::read_source;
#[doc(hidden)]
pub use source::{Cause, Services};
#[doc(hidden)]
pub use window::{Content, Slot, Stage, Window};

/// Runs a step of a recursion whose depth the program decides.
fn with_stack<T>(step: impl FnOnce() -> T) -> T {
    stacker::maybe_grow(256 << 10, 16 << 20, step)
}
