//! A program that arrives line by line. Each line is a module whose new arrays go to state slots of their own.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::rc::Rc;

use flowg_ir::trace::{Id, Trace};
use flowg_ir::{Bindings, DType, Dim, Module, Op, State, Tensor, Type};

use crate::array_ops::ArrayOps;
use crate::eval::{Evaluator, Recorder};
use crate::fault::Fault;
use crate::syntax::{KEYWORDS, is_unfinished};
use crate::value::{Scope, Val, Variable};
use crate::{Error, ErrorKind, Source};

/// The names and values that lines have made.
pub struct Prompt {
    evaluator: Evaluator,
    /// What earlier lines measured.
    sizes: Bindings,
}

/// A line that is ready to run. [`Prompt::accept`] or [`Prompt::reject`] must follow.
pub struct Line {
    /// It declares every slot that is still in use.
    pub module: Module,
    /// The inputs.
    pub data: Vec<Tensor>,
    /// The values of its symbols.
    pub sizes: Bindings,
    before: Snapshot,
    /// Each new array, with its slot.
    kept: Vec<(Id, Id)>,
    /// Each symbol that it measures, with the output that tells the size.
    measured: Vec<(String, usize)>,
}

struct Snapshot {
    names: Vec<Variable>,
    values: Vec<(Variable, Val)>,
    globals: Vec<Variable>,
    modules: Vec<PathBuf>,
}

/// Every variable that a later line can reach.
fn reachable(evaluator: &Evaluator) -> Vec<Variable> {
    let mut scopes: Vec<Scope> = evaluator.modules.values().flatten().chain([&evaluator.scope]).cloned().collect();
    let (mut seen, mut found, mut looked) = (HashSet::new(), evaluator.globals.clone(), 0);
    while let Some(scope) = scopes.pop() {
        if seen.insert(Rc::as_ptr(&scope.0)) {
            found.extend(scope.0.own.borrow().values().cloned());
        }
        for variable in &found[std::mem::replace(&mut looked, found.len())..] {
            _ = variable.get().map_leaves(&mut |leaf| {
                scopes.extend(leaf.scope());
                Ok(Val::None)
            });
        }
    }
    found
}

/// A slot with room for a value, whatever the data.
fn slot_for(trace: &mut Trace, id: Id) -> Id {
    let ty = trace.ty(id).clone();
    let is_measured = ty.shape().iter().any(|dim| trace.is_measured(dim));
    let stored = if is_measured { Type::new(ty.dtype(), [trace.most(&ty.elements())]) } else { ty.clone() };
    trace.slot(&format!("{}{}", State::KEPT, id.index()), stored, ty)
}

/// The symbols that a line measures outside its branches and loops.
fn measured_symbols(trace: &Trace) -> Vec<String> {
    let symbol = |op: &Op| if let Op::Measure { symbol, .. } = op { Some(symbol.to_string()) } else { None };
    trace.nodes().filter_map(|node| symbol(&node.op)).collect()
}

impl Prompt {
    /// A prompt that imports and reads as `source` would.
    pub fn new(source: Source) -> Result<Self, Error> {
        let mut evaluator = Evaluator::new(source, DType::F32, Default::default())
            .map_err(|fault| Error::new(ErrorKind::Compile, &fault.0.message))?;
        evaluator.is_interactive = true;
        Ok(Self { evaluator, sizes: Bindings::new() })
    }

    /// Whether more lines must follow before text can run.
    pub fn is_unfinished(text: &str) -> bool {
        is_unfinished(text)
    }

    /// What a word may be completed to. After `name.` that is a field, or a member of a module.
    pub fn completions(&self, word: &str) -> BTreeSet<String> {
        let (scope, (owner, _)) = (&self.evaluator.scope, word.rsplit_once('.').unwrap_or_default());
        let names = match scope.find(owner).map(|variable| variable.get()) {
            Some(Val::Module(module)) => module.own_names(),
            Some(Val::Group(group)) => group.names.clone(),
            _ => scope.names().into_iter().chain(KEYWORDS.iter().map(|&keyword| keyword.into())).collect(),
        };
        let whole = |name| if owner.is_empty() { format!("{name}") } else { format!("{owner}.{name}") };
        names
            .into_iter()
            .filter(|name| !name.starts_with('_'))
            .map(whole)
            .filter(|name| name.starts_with(word))
            .collect()
    }

    fn snapshot(&self) -> Snapshot {
        let e = &self.evaluator;
        let values = reachable(e).into_iter().map(|variable| (variable.clone(), variable.get())).collect();
        let names = e.scope.0.own.borrow().values().cloned().collect();
        Snapshot { names, values, globals: e.globals.clone(), modules: e.modules.keys().cloned().collect() }
    }

    fn restore(&mut self, before: Snapshot) {
        let e = &mut self.evaluator;
        *e.scope.0.own.borrow_mut() = before.names.into_iter().map(|variable| (variable.name(), variable)).collect();
        before.values.into_iter().for_each(|(variable, value)| variable.set(value));
        e.modules.retain(|key, _| before.modules.contains(key));
        e.globals = before.globals;
    }

    fn evaluate(&mut self, text: &str) -> Result<Val, Fault> {
        let e = &mut self.evaluator;
        e.trace.restart();
        e.steps = 0;
        e.wants_f64.set(false);
        e.sources.restart();
        e.recorder.restart(&mut e.trace)?;
        e.stages.restart(&mut e.trace)?;
        e.file("input", text, Some(PathBuf::new()))
    }

    /// The type of an expression, which is not run.
    pub fn type_of(&mut self, text: &str) -> Result<String, Error> {
        let before = self.snapshot();
        self.evaluator.source.forget();
        let described =
            self.evaluate(text).map(|value| self.with_known_sizes(&value)).map(|x| self.evaluator.describe(&x));
        self.restore(before);
        self.evaluator.verdict(described)
    }

    fn with_known_sizes(&mut self, value: &Val) -> Val {
        let (trace, sizes) = (&mut self.evaluator.trace, &self.sizes);
        let known =
            |id| Ok(trace.given(trace.ty(id).map_dims(|dim| dim.substitute(|name| sizes.get(name).map(Dim::from)))));
        value.map_arrays(known).unwrap_or(Val::None)
    }

    /// Compiles a line. If it ends in a value, its run prints that.
    /// From the first line that computes in f64 on, plain numbers are f64.
    pub fn compile(&mut self, text: &str) -> Result<Line, Error> {
        self.evaluator.source.forget();
        let line = self.attempt(text);
        if !self.evaluator.needs_f64(line.as_ref().ok().map(|line| &line.module)) {
            return line;
        }
        line.into_iter().for_each(|line| self.reject(line));
        self.evaluator.float = DType::F64;
        self.attempt(text).inspect_err(|_| self.evaluator.float = DType::F32)
    }

    fn attempt(&mut self, text: &str) -> Result<Line, Error> {
        let before = self.snapshot();
        let built = self.evaluate(text).and_then(|value| {
            let e = &mut self.evaluator;
            if !e.faults.is_empty() {
                return Err(Fault::echo());
            } else if !value.is_none() {
                e.print(&value)?;
            }
            let own = Recorder::variables(&e.recorder);
            let is_lasting = |variable: &Variable| !own.iter().any(|own| own.is(variable));
            let arrays: BTreeSet<_> =
                reachable(e).into_iter().filter(is_lasting).flat_map(|x| x.get().held()).collect();
            let (old, new): (Vec<Id>, Vec<_>) = arrays.into_iter().partition(|&id| e.trace.outlives_a_run(id));
            let kept: Vec<_> = new.into_iter().map(|id| (id, slot_for(&mut e.trace, id))).collect();
            let mut measured = Vec::new();
            for symbol in measured_symbols(&e.trace) {
                let size = e.trace.size(&Dim::symbol(&symbol), DType::I32)?;
                measured.push((symbol, e.recorder.output(size)));
            }
            let (mut module, data) =
                e.module_of(&[], &Val::None, &kept.iter().map(|&(id, slot)| (slot, id)).collect::<Vec<_>>())?;
            // If this line fails, what it would have replaced is still wanted.
            let earlier = before.values.iter().flat_map(|(_, value)| value.held());
            for (name, ty) in old.into_iter().chain(earlier).filter_map(|id| e.trace.slot_of(id)) {
                if module.states().iter().all(|state| state.name() != name) {
                    module.add_state(name, ty.clone());
                }
            }
            Ok((module, data, kept, measured))
        });
        match self.evaluator.verdict(built) {
            Ok((module, data, kept, measured)) => {
                Ok(Line { module, data, sizes: self.sizes.clone(), before, kept, measured })
            }
            Err(error) => Err((self.restore(before), error).1),
        }
    }

    /// Keeps what a line has made, given the outputs of its run.
    pub fn accept(&mut self, line: Line, outputs: &[Tensor]) {
        for (id, slot) in line.kept {
            self.evaluator.remember(id);
            self.evaluator.trace.equate(id, slot);
        }
        line.measured.into_iter().for_each(|(symbol, output)| self.sizes.set(&symbol, outputs[output].to_i64()[0]));
    }

    /// Forgets a line whose run has failed.
    pub fn reject(&mut self, line: Line) {
        self.restore(line.before);
    }
}
