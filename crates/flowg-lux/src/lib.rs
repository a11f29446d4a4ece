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

mod builtins;
mod compile;
mod draft;
mod effects;
mod eval;
mod fault;
mod files;
mod host;
mod labels;
mod prompt;
mod source;
mod syntax;
mod value;

use flowg_ir::Type;

pub use compile::Program;
pub use host::{Header, Status};
#[doc(hidden)]
pub use host::{Host, Outcome};
#[doc(hidden)]
pub use prompt::{Line, Prompt};
#[doc(hidden)]
pub use source::Services;
pub use source::Source;
use source::read_source;

use crate::eval::Evaluator;
use crate::fault::{Fault, Severity};

/// Runs a step of a recursion whose depth the program decides.
fn with_stack<T>(step: impl FnOnce() -> T) -> T {
    stacker::maybe_grow(256 << 10, 16 << 20, step)
}

/// Why a program does not compile, or why its run failed. It prints each mistake with its line of source.
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    text: String,
    inputs: Option<Vec<(String, Type)>>,
    #[source]
    cause: Option<Box<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    fn new(text: impl ToString) -> Self {
        Self { text: text.to_string(), inputs: None, cause: None }
    }

    /// The inputs of `main`, if nothing is wrong but that their sizes must be known.
    #[doc(hidden)]
    pub fn needs_sizes_of(&self) -> Option<&[(String, Type)]> {
        self.inputs.as_deref()
    }
}

impl From<flowg_io::Error> for Error {
    fn from(error: flowg_io::Error) -> Self {
        Self { text: error.to_string(), inputs: None, cause: Some(error.into()) }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self { text: format!("printing failed: {error}"), inputs: None, cause: Some(error.into()) }
    }
}

impl From<flowg_ir::Error> for Error {
    fn from(error: flowg_ir::Error) -> Self {
        Self::new(error)
    }
}

impl Evaluator {
    /// The result, unless it or anything before it has failed.
    fn verdict<T>(&mut self, result: Result<T, Fault>) -> Result<T, Error> {
        let result = result.map_err(|fault| self.faults.extend((fault.0.severity != Severity::Echo).then_some(fault)));
        let faults = std::mem::take(&mut self.faults);
        let is_real = |fault: &&Fault| fault.0.severity != Severity::NeedsSizes;
        let inputs = (!faults.is_empty() && !faults.iter().any(|fault| is_real(&fault))).then(Vec::new);
        let shown = faults.iter().filter(|fault| inputs.is_some() || is_real(fault));
        let shown = shown.map(|fault| fault.render(&self.files, |text| self.sources.masked(text)));
        let text = shown.collect::<Vec<_>>().join("\n\n");
        // Whoever prints it says "error" first.
        result.ok().filter(|_| faults.is_empty()).ok_or(Error {
            text: text.trim_start_matches("error: ").into(),
            inputs,
            cause: None,
        })
    }
}
