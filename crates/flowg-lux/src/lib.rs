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
mod draft;
mod effects;
mod eval;
mod fault;
mod files;
mod host;
mod prompt;
mod source;
mod syntax;
mod value;

use flowg_ir::{Bindings, Module, Tensor, Type};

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
        let shown =
            faults.iter().filter(|fault| inputs.is_some() || is_real(fault)).map(|fault| fault.render(&self.files));
        let text = shown.collect::<Vec<_>>().join("\n\n");
        // Whoever prints it says "error" first.
        result.ok().filter(|_| faults.is_empty()).ok_or(Error {
            text: text.trim_start_matches("error: ").into(),
            inputs,
            cause: None,
        })
    }
}

/// A compiled program. Its module has one function, `main`.
#[derive(Clone)]
pub struct Program {
    module: Module,
    inputs: Vec<(String, Type)>,
    data: Vec<Tensor>,
    /// Which of the data is a video's frame.
    frame: Option<usize>,
    source: Source,
}

impl Source {
    /// Compiles it, with these sizes in the types of its inputs fixed.
    pub fn compile(&self, sizes: &Bindings) -> Result<Program, Error> {
        let mut evaluator = Evaluator::new(self.clone()).map_err(|fault| Error::new(&fault.0.message))?;
        let mut ports = Vec::new();
        let built = evaluator.program(sizes, &mut ports).and_then(|results| {
            let stores = evaluator.stores()?;
            let built = evaluator.faults.is_empty().then(|| evaluator.module_of(&ports, &results, &stores));
            evaluator.check_the_rest().and_then(|()| built.unwrap_or_else(|| Err(Fault::echo())))
        });
        let inputs = evaluator.types_of(&ports);
        let (module, data) = evaluator
            .verdict(built)
            .map_err(|error| Error { inputs: error.inputs.and(Some(inputs.clone())), ..error })?;
        let recorder = &evaluator.recorder;
        let frame = recorder.reads.iter().find(|read| recorder.stream.is_some_and(|(frame, _)| frame == read.0));
        let frame =
            frame.and_then(|(_, frame, _)| recorder.effects.reads.iter().position(|read| read.input == frame.input));
        Ok(Program { module, inputs, data, frame, source: self.clone() })
    }
}

impl Program {
    /// The graph. What the program prints, writes and checks is further outputs, which `flowg-runtime` acts on.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The inputs that `main` declares. Those for the files that it reads follow them.
    pub fn inputs(&self) -> &[(String, Type)] {
        &self.inputs
    }

    /// The inputs for the files that it reads.
    pub fn data(&self) -> &[Tensor] {
        &self.data
    }

    /// The same for the next frame of the video that it reads, if there is one.
    #[doc(hidden)]
    pub fn next_data(&self) -> Result<Option<Vec<Tensor>>, Error> {
        let Some(at) = self.frame else { return Ok(None) };
        Ok(self.source.next_frame()?.map(|frame| [&self.data[..at], &[frame], &self.data[at + 1..]].concat()))
    }
}
