//! PyTorch programs, in the `.pt2` archives that `torch.export.save` writes. No Python runs, and no pickle is read.
//!
//! ```no_run
//! use flowg_frontends::{General, torch};
//!
//! match torch::Source::open("model.pt2")?.general(&flowg_ir::Bindings::new())? {
//!     General::Graph(module) => println!("{}", module.to_brief_text()),
//!     General::Undetermined(reason) => println!("it needs its sizes: {reason}"),
//! }
//! # Ok::<(), flowg_frontends::Error>(())
//! ```

mod archive;
mod call;
mod ops;
mod ports;
mod schema;
mod sizes;
mod variable;
mod walk;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use archive::Contents;
use flowg_ir::{Bindings, Builder, Bytes, DType, Dim, Module, Symbol, Type};
use ports::Ports;
use schema::{InputSpec, OutputSpec};
use variable::Variable;
use walk::Import;

use crate::error::{Fault, InFile, refuse, require};
use crate::general::pinned;
use crate::{Error, General, Parts};
use flowg_ir::trace::{Expr, Result, Tracer};

/// Whether a file starts as a zip archive does.
pub fn is_archive(head: &[u8]) -> bool {
    head.starts_with(b"PK\x03\x04")
}

/// A program that is parsed, and whose operators are all supported.
pub struct Source {
    path: PathBuf,
    contents: Contents,
    ports: Ports,
}

/// The stored tensors that a run changes: their places, and a name for each.
type Changing<'a> = BTreeMap<usize, &'a str>;

struct Lowered<'a, 'g> {
    outputs: Vec<(String, Expr<'g>)>,
    /// The name and the last value of each stored tensor that the run changes.
    changed: BTreeMap<usize, (&'a str, Expr<'g>)>,
}

impl Source {
    /// Maps an archive.
    pub fn open(path: impl AsRef<Path>) -> crate::Result<Self> {
        Self::from_bytes(&path, Bytes::map(&path).map_err(Error::Unreadable)?)
    }

    /// Reads an archive. Errors call it `path`.
    pub fn from_bytes(path: impl AsRef<Path>, file: Bytes) -> crate::Result<Self> {
        Self::of(path.as_ref(), archive::read(file))
    }

    /// Reads what [`Self::to_parts`] gave.
    pub fn from_parts(path: impl AsRef<Path>, parts: Parts) -> crate::Result<Self> {
        Self::of(path.as_ref(), Contents::from_parts(parts))
    }

    /// The stored tensors, and the program without its notes.
    pub fn to_parts(&self) -> crate::Result<Parts> {
        self.contents.to_parts().map_err(|fault| fault.in_file(&self.path))
    }

    fn of(path: &Path, contents: Result<Contents>) -> crate::Result<Self> {
        let read = |contents: Contents| {
            walk::check_operators(&contents.program.graph_module.graph)?;
            Ok(Self { path: path.into(), ports: Ports::of(&contents.program)?, contents })
        };
        contents.and_then(read).map_err(|fault| fault.in_file(path))
    }

    /// The name and the type of each input.
    pub fn inputs(&self) -> &[(String, Type)] {
        &self.ports.inputs
    }

    /// The symbols in the shapes of the inputs.
    pub fn symbols(&self) -> &[Symbol] {
        &self.ports.symbols
    }

    /// The dynamic graph for all inputs whose sizes agree with `fixed` and meet the module's assumptions, if there is one.
    pub fn general(&self, fixed: &Bindings) -> crate::Result<General> {
        General::of(self.import(fixed, Changing::new(), true), &self.path)
    }

    /// The same with the weights as the file has them: none is folded into another constant.
    pub fn unfolded(&self, fixed: &Bindings) -> crate::Result<General> {
        General::of(self.import(fixed, Changing::new(), false), &self.path)
    }

    fn import(&self, fixed: &Bindings, changing: Changing<'_>, folds: bool) -> Result<Module> {
        let tracer = Tracer::new(&pinned(self.symbols(), fixed)?)?;
        let Lowered { mut outputs, changed } = self.lower(&tracer, fixed, &changing)?;
        if changing.is_empty() && !changed.is_empty() {
            return self.import(fixed, changed.iter().map(|(&place, (name, _))| (place, *name)).collect(), folds);
        }
        let results = outputs.len();
        outputs.extend(changed.values().map(|(name, value)| (format!("{name}#next"), *value)));
        let module = tracer.finish_with(&outputs, folds)?;
        Ok(if changing.is_empty() { module } else { with_state(module, self.inputs().len(), results)? })
    }

    /// Tensors in `changing` become inputs after the caller's, behind a flag that tells whether a run has set them.
    fn lower<'a: 'g, 'g>(
        &'a self,
        tracer: &'g Tracer,
        fixed: &Bindings,
        changing: &Changing<'_>,
    ) -> Result<Lowered<'a, 'g>> {
        let Contents { program, places, tensors, .. } = &self.contents;
        let (graph, signature) = (&program.graph_module.graph, &program.graph_module.signature);
        let fix = |dim: &Dim| dim.substitute(|symbol| fixed.get(symbol).map(Dim::from));
        let import = Import::new(
            tracer,
            graph,
            self.ports.meanings.iter().map(|(name, dim)| (name.clone(), fix(dim))).collect(),
        );
        self.ports.guards.iter().try_for_each(|(margin, words)| import.guard(&[fix(margin)], words))?;
        for guard in &program.guards_code {
            import.demand(guard, |path| self.ports.axis(program, path).as_ref().map(fix))?;
        }

        let given = |(name, ty): &(String, Type)| {
            Variable::new(tracer.input(name, ty.map_dims(fix), None), !graph.tensor_values.contains_key(name))
        };
        let mut given = Vec::from_iter(self.inputs().iter().map(given)).into_iter();
        let started = (!changing.is_empty()).then(|| tracer.input("#started", Type::scalar(DType::Bool), None));
        let kept: HashMap<_, _> = changing
            .iter()
            .map(|(&place, name)| (place, tracer.input(&format!("{name}#kept"), tensors[place].ty(), None)))
            .collect();
        let place = |key: &str| {
            places.get(key).copied().ok_or_else(|| Fault::Malformed(format!("the archive has no tensor {key:?}")))
        };
        let (mut inputs, mut stored) = (Vec::new(), BTreeMap::new());
        for (_, spec) in graph.inputs.iter().zip(&signature.input_specs).filter(|(input, _)| input.name().is_some()) {
            inputs.extend(match spec {
                InputSpec::Parameter(tensor) => {
                    let place = place(&tensor.key)?;
                    let first = || {
                        let first = tracer.constant(&tensor.key, tensors[place].clone());
                        let value =
                            started.zip(kept.get(&place)).map_or(first, |(started, &kept)| started.select(kept, first));
                        (&*tensor.key, Variable::new(value, false))
                    };
                    Some(stored.entry(place).or_insert_with(first).1.clone())
                }
                InputSpec::UserInput(_) => given.next(),
                InputSpec::ConstantInput(_) => None,
            });
        }

        let results = import.run(graph, inputs)?;
        require!(
            results.len() == signature.output_specs.len(),
            "its signature does not list its {} outputs",
            results.len()
        );
        let mut changed = BTreeMap::new();
        for (&place, (name, variable)) in stored.iter().filter(|(_, (_, variable))| variable.was_written()) {
            changed.insert(place, (*name, variable.read()?));
        }
        let count = signature.output_specs.iter().filter(|spec| matches!(spec, OutputSpec::UserOutput(_))).count();
        let (mut names, mut outputs) = (ports::output_names(program, count).into_iter(), Vec::new());
        for (result, spec) in results.into_iter().zip(&signature.output_specs) {
            match (spec, result.map(|variable| variable.read()).transpose()?) {
                (OutputSpec::UserOutput(_), value) => outputs.extend(names.next().zip(value)),
                (OutputSpec::BufferMutation(tensor), Some(value)) => {
                    let place = place(&tensor.key)?;
                    changed.insert(
                        place,
                        (&*tensor.key, value.cast(tensors[place].dtype()).fit(tensors[place].ty().shape())),
                    );
                }
                _ => {}
            }
        }
        if outputs.is_empty() {
            refuse!(Unsupported, "it gives no tensor and no number");
        }
        Ok(Lowered { outputs, changed })
    }
}

/// Makes state of the inputs and outputs of `main` past the given numbers of them. The first such input is the flag.
fn with_state(mut module: Module, inputs: usize, outputs: usize) -> flowg_ir::Result<Module> {
    let inner = module.functions()[0].clone();
    let slot = |(name, value): &(String, _)| module.add_state(name.trim_end_matches("#kept"), inner.ty(*value).clone());
    let slots: Vec<_> = inner.inputs()[inputs..].iter().map(slot).collect();
    let mut b = Builder::new(&mut module, "main");
    let mut arguments: Vec<_> =
        inner.inputs()[..inputs].iter().map(|(name, value)| b.input(name, inner.ty(*value).clone())).collect();
    for &slot in &slots {
        arguments.push(b.state(slot)?);
    }
    let results = b.inline(&inner, &arguments)?;
    inner.outputs()[..outputs].iter().zip(&results).for_each(|((name, _), &value)| b.output(name, value));
    let started = b.literal(true, DType::Bool)?;
    for (&slot, &value) in slots.iter().zip([&started].into_iter().chain(&results[outputs..])) {
        b.assign(slot, value)?;
    }
    let function = b.finish()?;
    module.replace_function(function)?;
    Ok(module)
}
