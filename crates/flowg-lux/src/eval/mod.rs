//! Runs a program at compile time. Whatever it does to arrays is left in a trace.
//!
//! Calls are written out, so a function is checked at each use with the types of that use.

mod annotations;
mod assign;
mod bodies;
mod branch;
mod budget;
mod call;
mod checks;
mod codec;
mod complex;
mod convert;
mod expression;
mod foreign;
mod index;
mod interval;
mod kernel;
mod labelled;
mod live;
mod loops;
mod map;
mod matmul;
mod model;
mod modules;
mod operators;
mod precision;
mod program;
mod sources;
mod stage;
mod state;
mod strings;
mod transform;
mod vectors;
mod weights;

use std::cell::{Cell, RefCell};
use std::path::PathBuf;

use flowg_ir::DType;
use flowg_ir::trace::{Id, Trace};
use foldhash::HashMap;

pub(crate) use checks::Recorder;
pub(crate) use codec::{Bits, Coding};
pub(crate) use expression::known_text;
pub(crate) use interval::Interval;
pub(crate) use model::Model;
pub(crate) use sources::{Openness, Part, Reading, Sources};
pub(crate) use stage::Stages;
pub(crate) use transform::Derived;

use crate::Source;
use crate::fault::{Fault, Result, Severity};
use crate::files::{Files, Span};
use crate::syntax::MOST_FAULTS;
use crate::syntax::tree::{Action, Pattern, Statement, Storage};
use crate::value::{Access, Scope, Val, Variable};

/// The most expressions that compiling evaluates.
const MAX_STEPS: usize = 1 << 24;

pub(crate) struct Evaluator {
    pub(crate) trace: Trace,
    pub(crate) files: Files,
    pub(crate) source: Source,
    pub(crate) scope: Scope,
    pub(crate) faults: Vec<Fault>,
    pub(crate) recorder: Recorder,
    pub(crate) sources: Sources,
    pub(crate) stages: Stages,
    /// The type of a plain float that meets no other.
    pub(crate) float: DType,
    /// Whether the program names f64, or lets an f32 meet one.
    pub(crate) wants_f64: Cell<bool>,
    intervals: RefCell<HashMap<Id, Interval>>,
    /// How often an interval has decided a type.
    guesses: Cell<usize>,
    /// The variables that any call may change: state, and those that the compiler keeps.
    pub(crate) globals: Vec<Variable>,
    /// What is to be stored at the end: variables, each with the slots that it was read from.
    pub(crate) stored: Vec<state::Stored>,
    /// Imported files. One that is still being imported has no scope.
    pub(crate) modules: HashMap<PathBuf, Option<Scope>>,
    /// The statement of the user's that is being evaluated, and the call in it.
    pub(crate) here: Span,
    /// How many maps enclose it.
    pub(crate) maps: usize,
    /// For each derivative that is being taken of it, the first array that it is taken by.
    pub(crate) derivatives: Vec<Option<Id>>,
    /// Whether a model with a loop has been called.
    has_model_loops: bool,
    /// Whether it serves a prompt, where every variable lasts.
    pub(crate) is_interactive: bool,
    prelude: Scope,
    /// The names of the settings that it has asked for.
    settings: std::collections::BTreeSet<String>,
    /// Whether the indexing at hand is the library's, which keeps its indices in range.
    is_trusted: bool,
    /// The functions that have been called.
    called: foldhash::HashSet<Span>,
    /// Whether `main` has run before.
    started: Option<Id>,
    /// The iterations that an element of the innermost map may still take.
    fuel: Option<Variable>,
    calls: usize,
    /// How many operations on typed numbers the compiler has done itself. A budget counts them.
    pub(crate) folded: usize,
    pub(crate) steps: usize,
}

impl Evaluator {
    pub(crate) fn new(source: Source, float: DType, openness: Openness) -> Result<Self> {
        let (mut trace, builtins) = (Trace::new(Default::default()), Scope::file(None));
        for &dtype in DType::ALL {
            builtins.declare(dtype.name(), Val::DType(dtype), Access::Fixed);
        }
        for (name, parts) in complex::COMPLEX_TYPES {
            builtins.declare(name, Val::ComplexType(parts), Access::Fixed);
        }
        for builtin in crate::builtins::all() {
            builtins.declare(builtin.name(), Val::Builtin(builtin), Access::Fixed);
        }
        let (recorder, stages) = (Recorder::new(&mut trace)?, Stages::new(&mut trace)?);
        let mut evaluator = Self {
            globals: [recorder.variables(), stages.variables()].concat(),
            scope: builtins.clone(),
            prelude: builtins,
            sources: Sources::new(openness, source.path.clone()),
            float,
            wants_f64: Cell::new(false),
            intervals: RefCell::default(),
            guesses: Cell::new(0),
            trace,
            source,
            recorder,
            stages,
            files: Files::default(),
            faults: vec![],
            stored: vec![],
            modules: HashMap::default(),
            here: Span::default(),
            maps: 0,
            derivatives: vec![],
            has_model_loops: false,
            is_interactive: false,
            is_trusted: false,
            called: Default::default(),
            settings: Default::default(),
            started: None,
            fuel: None,
            calls: 0,
            folded: 0,
            steps: 0,
        };
        evaluator.prelude = evaluator.library("core")?;
        evaluator.scope = Scope::file(Some(evaluator.prelude.clone()));
        Ok(evaluator)
    }

    /// Whether the call at hand stands in the standard library.
    pub(crate) fn in_library(&self) -> bool {
        self.is_trusted
    }

    fn step(&mut self) -> Result<()> {
        self.steps += 1;
        if self.steps <= MAX_STEPS {
            return Ok(());
        }
        Err(Fault::new(format!("compiling takes more than {MAX_STEPS} steps")).with(Severity::Fatal))
    }

    /// Notes a fault, unless it ends the compilation.
    pub(crate) fn report(&mut self, fault: Fault) -> Result<()> {
        if fault.0.severity == Severity::Fatal {
            return Err(fault);
        }
        let is_known = self.faults.iter().any(|known| known.place(&self.files) == fault.place(&self.files));
        if fault.0.severity != Severity::Echo && !is_known {
            if self.faults.len() + 1 == MOST_FAULTS {
                return Err(fault.with(Severity::Fatal));
            }
            self.faults.push(fault);
        }
        Ok(())
    }

    pub(crate) fn within<T>(&mut self, scope: Scope, run: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.scope, scope);
        let result = run(self);
        self.scope = outer;
        result
    }

    fn block(&mut self, block: &[Statement]) -> Result<Val> {
        self.within(self.scope.inner(), |evaluator| evaluator.statements(block))
    }

    /// The value of the last. After a fault in the user's code, what it would have set is poison.
    pub(crate) fn statements(&mut self, statements: &[Statement]) -> Result<Val> {
        let (mut value, outer) = (Val::None, (self.here, self.trace.origin().clone()));
        for statement in statements {
            if self.files.is_library(statement.span) {
                value = self.statement(statement).map_err(|fault| fault.at(statement.span))?;
                continue;
            }
            self.here = statement.span;
            self.trace.set_origin(format!("{}{}", self.stages.prefix(), self.files.place(statement.span)));
            value = match self.statement(statement) {
                Ok(value) => value,
                Err(fault) => {
                    self.report(fault.at(statement.span))?;
                    match &statement.action {
                        Action::Declare(storage, pattern, ..) => {
                            self.bind(pattern, Val::Poison, self.access(*storage))?
                        }
                        Action::Import { name, .. } => _ = self.scope.declare(name, Val::Poison, Access::Fixed),
                        _ => {}
                    }
                    Val::Poison
                }
            };
        }
        self.here = outer.0;
        self.trace.set_origin(outer.1);
        Ok(value)
    }

    fn access(&self, storage: Storage) -> Access {
        if storage == Storage::Let { Access::Fixed } else { Access::Mutable(self.maps) }
    }

    fn statement(&mut self, statement: &Statement) -> Result<Val> {
        match &statement.action {
            Action::Expr(expr) => return self.eval(expr),
            Action::Declare(storage, pattern, annotation, expr) => {
                let value = |evaluator: &mut Self| {
                    let value = evaluator.eval(expr)?;
                    let conform =
                        |wanted| evaluator.conform(value.clone(), wanted, "this").map_err(|f| f.at(expr.span));
                    annotation.as_ref().map(conform).unwrap_or(Ok(value))
                };
                match storage {
                    Storage::State | Storage::Control => self.declare_state(*storage, pattern, value)?,
                    _ => value(self).and_then(|value| self.bind(pattern, value, self.access(*storage)))?,
                }
            }
            Action::Assign(place, sign, value) => self.assign(place, *sign, value)?,
            Action::For(pattern, source, body) => self.for_loop(pattern, source, body)?,
            Action::While(condition, body) => self.while_loop(condition, body)?,
            Action::Peeled(condition, body) => {
                _ = self.within(self.scope.inner(), |e| e.peeled_loop(condition, body))?
            }
            Action::Import { name, path, sizes } => self.import(name, path.as_ref(), sizes)?,
            Action::Function(_) | Action::Jump(..) => {}
        }
        Ok(Val::None)
    }

    fn bind(&mut self, pattern: &Pattern, value: Val, access: Access) -> Result<()> {
        match (pattern, &value) {
            (Pattern::Name(name), _) => _ = self.scope.declare(name, value, access),
            (_, Val::Poison) => {
                pattern.names().iter().for_each(|name| _ = self.scope.declare(name, Val::Poison, access))
            }
            (Pattern::Tuple(parts, span), _) => {
                let members = self.members(&value).ok().filter(|members| members.len() == parts.len());
                let fault = || Fault::new(format!("{} does not have {} parts", self.describe(&value), parts.len()));
                for (part, member) in parts.iter().zip(members.ok_or_else(|| fault().at(*span))?) {
                    self.bind(part, member, access)?;
                }
            }
            (Pattern::Record(fields), _) => {
                for (name, span) in fields {
                    let member = self.field(&value, name).map_err(|fault| fault.at(*span))?;
                    self.scope.declare(name, member, access);
                }
            }
        }
        Ok(())
    }
}

/// Functions hold the scope of their file, which holds them.
impl Drop for Evaluator {
    fn drop(&mut self) {
        for scope in self.modules.values().flatten().chain([&self.scope.of_file()]) {
            scope.0.own.take();
        }
    }
}
