//! Why a program does not compile, or why its run failed.

use flowg_ir::Type;

use crate::eval::Evaluator;
use crate::fault::{Fault, Severity};

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The program does not compile: it has a mistake, passes a limit, or cannot read a file that it names.
    Compile,
    /// An assertion, an index or another check failed in a run.
    Check,
    /// A file is not as it was when the program was compiled, or a run would see its old contents.
    Stale,
    /// A file or the console could not be read or written.
    Io,
    /// The caller gave or asked for something that the program does not take.
    Input,
    /// It would write without leave, or give a secret away.
    Denied,
    /// A compiled program is damaged.
    Malformed,
}

/// Why a program does not compile, or why its run failed. It prints each mistake with its line of source.
///
/// ```
/// let error = flowg_lux::Source::new("a.lux", "print(x)").compile(&Default::default()).err().unwrap();
/// assert_eq!(error.kind(), flowg_lux::ErrorKind::Compile);
/// assert!(error.to_string().starts_with("there is no `x`"));
/// ```
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    kind: ErrorKind,
    text: String,
    inputs: Option<Vec<(String, Type)>>,
    #[source]
    cause: Option<Box<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, text: impl ToString) -> Self {
        Self { kind, text: text.to_string(), inputs: None, cause: None }
    }

    /// What it is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The inputs of `main`, if nothing is wrong but that their sizes must be known.
    #[doc(hidden)]
    pub fn needs_sizes_of(&self) -> Option<&[(String, Type)]> {
        self.inputs.as_deref()
    }

    /// Says what those inputs are.
    pub(crate) fn with_inputs(self, inputs: &[(String, Type)]) -> Self {
        Self { inputs: self.inputs.map(|_| inputs.into()), ..self }
    }
}

impl From<flowg_io::Error> for Error {
    fn from(error: flowg_io::Error) -> Self {
        let own = Self::new(ErrorKind::Io, &error);
        Self { cause: Some(error.into()), ..own }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let own = Self::new(ErrorKind::Io, format!("printing failed: {error}"));
        Self { cause: Some(error.into()), ..own }
    }
}

impl From<flowg_ir::Error> for Error {
    fn from(error: flowg_ir::Error) -> Self {
        Self::new(ErrorKind::Malformed, error)
    }
}

impl Evaluator {
    /// The result, unless it or anything before it has failed.
    pub(crate) fn verdict<T>(&mut self, result: Result<T, Fault>) -> Result<T, Error> {
        let result = result.map_err(|fault| self.faults.extend((fault.0.severity != Severity::Echo).then_some(fault)));
        let faults = std::mem::take(&mut self.faults);
        let is_real = |fault: &&Fault| fault.0.severity != Severity::NeedsSizes;
        let inputs = (!faults.is_empty() && !faults.iter().any(|fault| is_real(&fault))).then(Vec::new);
        let shown = faults.iter().filter(|fault| inputs.is_some() || is_real(fault));
        let shown = shown.map(|fault| fault.render(&self.files, |text| self.sources.masked(text)));
        let text = shown.collect::<Vec<_>>().join("\n\n");
        // Whoever prints it says "error" first.
        result.ok().filter(|_| faults.is_empty()).ok_or(Error {
            kind: ErrorKind::Compile,
            text: text.trim_start_matches("error: ").into(),
            inputs,
            cause: None,
        })
    }
}
