//! Lux programs as models, and what the host does for their runs.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use flowg_io::Datum;
use flowg_ir::{Bindings, CustomOp, Dim, Module, Symbol, Tensor, Type};
use flowg_lux::{Header, Host, Program, Services, Source};

use crate::model::{Form, Origin};
use crate::{Call, Error, Model, Result, Session, Signature};

/// How often a reading of metrics is tried again, if a run has torn it.
const READINGS: usize = 16;

pub(crate) struct Script {
    source: Source,
    /// What it was compiled for.
    sizes: Bindings,
    pub(crate) inputs: Vec<(String, Type)>,
    /// Those in the types of the inputs.
    pub(crate) symbols: Vec<Symbol>,
    /// Unless the sizes of the inputs must be known first.
    program: Option<Program>,
}

struct Imports;

impl Services for Imports {
    fn import(&self, path: &Path, sizes: &Bindings) -> Result<Module, String> {
        let import = || {
            let model = Model::load(path)?;
            let is_known = |&(name, _): &(&str, i64)| model.symbols().iter().any(|symbol| symbol.name() == name);
            let sizes: Bindings = sizes.iter().filter(is_known).collect();
            let model = if sizes.iter().next().is_some() { model.with_sizes(&sizes)? } else { model };
            model.graph().cloned()
        };
        import().map_err(|error| error.to_string())
    }

    fn check_kernel(&self, custom: &CustomOp) -> Result<(), String> {
        flowg_compile::check_kernel(custom)
    }
}

/// `source`, able to import every kind of model.
pub(crate) fn served(source: Source) -> Source {
    source.with_services(Arc::new(Imports))
}

impl Model {
    /// Compiles a Lux program. It may import any model, and read and write the files that it names.
    pub fn from_lux(source: Source) -> Result<Self> {
        Self::watched(&Default::default(), || Self::from_script(served(source), &Bindings::new()))
    }

    pub(crate) fn from_script(source: Source, sizes: &Bindings) -> Result<Self> {
        require_feature!("lux", source.name());
        let (form, inputs, program) = match source.compile(sizes) {
            Ok(program) => (Form::Graph(program.module().clone()), program.inputs().to_vec(), Some(program)),
            Err(ref error) if let Some(inputs) = error.needs_sizes_of() => {
                (Form::Undetermined(error.to_string()), inputs.to_vec(), None)
            }
            Err(error) => return Err(error.into()),
        };
        let mut model = Self::new(source.name().into(), "lux", form);
        let names: BTreeSet<_> = inputs.iter().flat_map(|(_, ty)| ty.shape()).flat_map(Dim::symbols).collect();
        let symbols = names.into_iter().map(|name| Symbol::new(name, 0, None)).collect::<Result<_, _>>()?;
        model.origin = Origin::Lux(Arc::new(Script { source, sizes: sizes.clone(), inputs, symbols, program }));
        Ok(model)
    }
}

impl Script {
    pub(crate) fn with_sizes(&self, model: &Model, sizes: &Bindings) -> Result<Model> {
        Model::from_script(self.source.clone(), &self.sizes.iter().chain(sizes.iter()).collect())?
            .with_precision(model.precision)
    }

    /// The program is compiled again for the sizes at hand, and the files that it reads follow the given inputs.
    pub(crate) fn call(&self, model: &Model, given: &[(String, Datum)], sizes: &Bindings) -> Result<Call> {
        let sizes = Signature::sizes_of_main(&self.inputs, given, sizes)?;
        let model = if sizes.iter().next().is_some() { self.with_sizes(model, &sizes)? } else { model.clone() };
        let program = match &model.origin {
            Origin::Lux(script) if let Some(program) = &script.program => program.clone(),
            _ => return Err(model.no_graph()),
        };
        let names = program.module().functions()[0].inputs()[self.inputs.len()..].iter().map(|(name, _)| name.clone());
        let all: Vec<_> =
            given.iter().cloned().chain(names.zip(program.data().iter().cloned().map(Datum::Tensor))).collect();
        let mut call = model.general_call("main", &all, &Bindings::new())?;
        call.program = Some(program);
        Ok(call)
    }
}

/// How a call ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Performance {
    /// The model's named outputs.
    pub outputs: Vec<(String, Datum)>,
    /// What a Lux program asks for, if `ask` ended it.
    pub request: Option<String>,
}

/// Copies the words of a slot of metrics as they are now.
pub type Probe = Arc<dyn Fn(&mut [u32]) + Send + Sync>;

/// Reads the headers of a program's regulated stages, from any thread and while it runs.
#[derive(Clone)]
pub struct Monitor(Vec<(String, Probe)>);

impl Monitor {
    /// The names of the stages.
    pub fn stages(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// The header of a stage's latest message. It waits for no fence.
    pub fn poll(&self, stage: &str) -> Option<Header> {
        let ((_, probe), mut words) = (self.0.iter().find(|(name, _)| name == stage)?, Default::default());
        (0..READINGS).find_map(|_| {
            probe(<[u32; _]>::as_mut_slice(&mut words));
            Header::from_words(words)
        })
    }
}

impl Call {
    pub(crate) fn host(&self) -> Result<Option<Host>> {
        Ok(Host::of(self.workload().model.metadata())?)
    }

    /// Runs it and does its input and output: what a Lux program prints goes to `console`. A program that reads a video
    /// runs once for each frame.
    pub fn perform(&self, session: &mut dyn Session, console: &mut dyn Write) -> Result<Performance> {
        let results = session.run(self.function(), self.inputs())?;
        let Some(host) = self.host()? else {
            return Ok(Performance { outputs: self.outputs(results)?, request: None });
        };
        // A link may have changed while it ran.
        self.workload().model.check_rights()?;
        let mut host = host.allow_writing();
        let mut outcome = host.perform(results, console)?;
        while let Some(data) = self.program.as_ref().map(Program::next_data).transpose()?.flatten() {
            let inputs: Vec<Tensor> = [&self.inputs()[..self.inputs().len() - data.len()], &data].concat();
            outcome = host.perform(session.run(self.function(), &inputs)?, console)?;
        }
        host.finish()?;
        Ok(Performance { outputs: self.named(outcome.results), request: outcome.request })
    }

    /// Sets a `control` of a Lux program for the runs that follow. 1 wakes a dormant stage, and 0 sends it to sleep.
    pub fn control(&self, session: &mut dyn Session, name: &str, value: f64) -> Result<()> {
        let host =
            self.host()?.ok_or_else(|| Error::Input(format!("there is no control {name:?}: only Lux has them")))?;
        let (slot, words) = host.control(name, value)?;
        session.write_state(&slot, words.bytes())
    }

    /// A monitor of its regulated stages, as they run in `session`.
    pub fn monitor(&self, session: &mut dyn Session) -> Result<Monitor> {
        let stages = self.host()?.map(|host| host.stages()).unwrap_or_default();
        stages.into_iter().map(|(name, slot)| Ok((name, session.probe(&slot)?))).collect::<Result<_>>().map(Monitor)
    }
}
