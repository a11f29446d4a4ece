//! Lux programs as models, and what the host does for their runs.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use flowg_io::Datum;
use flowg_ir::{Bindings, CustomOp, Dim, Module, Symbol, Tensor, Type};
use flowg_lux::{Cause, Header, Host, Program, Services, Source};

use crate::model::{Form, Origin};
use crate::{Call, Error, Model, Result, Session, Signature, live};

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
    fn import(&self, path: &Path, sizes: &Bindings) -> Result<Module, Cause> {
        let model = Model::load(path)?;
        let sizes = known(&model, sizes);
        let model = if sizes.iter().next().is_some() { model.with_sizes(&sizes)? } else { model };
        Ok(model.graph()?.clone())
    }

    fn import_unfolded(&self, path: &Path, sizes: &Bindings) -> Result<Option<Module>, Cause> {
        let model = Model::load(path)?;
        let general = match &model.origin {
            Origin::Onnx(source) if cfg!(feature = "onnx") => source.unfolded(&known(&model, sizes))?,
            Origin::Torch(source) if cfg!(feature = "pytorch") => source.unfolded(&known(&model, sizes))?,
            _ => return Ok(None),
        };
        Ok(Some(Model { form: general.into(), ..model }.graph()?.clone()))
    }

    fn check_kernel(&self, custom: &CustomOp) -> Result<(), Cause> {
        Ok(flowg_compile::check_kernel(custom)?)
    }
}

/// The sizes that a model has.
fn known(model: &Model, sizes: &Bindings) -> Bindings {
    sizes.iter().filter(|&(name, _)| model.symbols().iter().any(|symbol| symbol.name() == name)).collect()
}

/// `source`, able to import every kind of model.
pub fn served(source: Source) -> Source {
    source.with_services(Arc::new(Imports))
}

/// A graph for the emitter of `format`. Where no Lux host will run a program, its checks become assertions.
pub(crate) fn emitted(module: &Module, format: &str) -> Result<Module> {
    let has_host = ["fg", "text", "dot", "spirv", "plan", "kernels"].contains(&format);
    Ok(if has_host { module.clone() } else { flowg_lux::with_assertions(module.clone())? })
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

    /// What to hand the emitter of `format`. One that flowg runs again reads files of any size, if the program can.
    pub(crate) fn emitted(&self, model: &Model, format: &str) -> Result<Module> {
        let program = self.program.as_ref().ok_or_else(|| model.no_graph())?;
        program.check_secrets()?;
        let module = match format {
            "fg" | "text" => program.standalone()?.dynamic(),
            "spirv" => program.standalone()?.module().clone(),
            "dot" | "plan" | "kernels" => return emitted(model.graph()?, format),
            _ if let Some(module) = program.without_live_prints()? => emitted(&module, format)?,
            _ => return emitted(model.graph()?, format),
        };
        Model::from_module(model.name(), module).with_precision(model.precision)?.graph().cloned()
    }

    /// The program is compiled again for the sizes and the files at hand, and the files that it reads follow the given inputs.
    pub(crate) fn call(&self, model: &Model, given: &[(String, Datum)], sizes: &Bindings) -> Result<Call> {
        let sizes = Signature::sizes_of_main(&self.inputs, given, sizes)?;
        let is_outdated = sizes.iter().next().is_some() || self.program.as_ref().is_some_and(Program::is_stale);
        let model = if is_outdated { self.with_sizes(model, &sizes)? } else { model.clone() };
        let program = match &model.origin {
            Origin::Lux(script) if let Some(program) = &script.program => program.clone(),
            _ => return Err(model.no_graph()),
        };
        let names = program.module().functions()[0].inputs()[self.inputs.len()..].iter().map(|(name, _)| name.clone());
        let all: Vec<_> =
            given.iter().cloned().chain(names.zip(program.data().iter().cloned().map(Datum::Tensor))).collect();
        model.general_call("main", &all, &Bindings::new())?.performed(Some(program))
    }
}

impl Model {
    /// The sizes that the files of a compiled Lux program decide, as they were when it was compiled.
    #[doc(hidden)]
    pub fn usual_sizes(&self) -> Result<Bindings> {
        Ok(Host::of(self.metadata())?.iter().flat_map(Host::sizes).cloned().collect())
    }

    /// A call of a graph that is all there is to its model. A compiled Lux program's is fitted to its files, as its
    /// source's would be.
    pub(crate) fn settled_call(&self, function: &str, given: &[(String, Datum)], sizes: &Bindings) -> Result<Call> {
        let call = self.general_call(function, given, sizes)?;
        let (open, fixed) = (self.usual_sizes()?, call.workload().fixed());
        let of_files: Bindings = open.iter().filter_map(|(name, _)| Some((name, fixed.get(name)?))).collect();
        if of_files.iter().next().is_none() {
            return call.performed(None);
        }
        self.clone().with_sizes(&of_files)?.general_call(function, given, sizes)?.performed(None)
    }
}

/// What lasts from one performance of a Lux program to the next.
pub(crate) struct Performer {
    /// If it was compiled from its source just now.
    pub(crate) program: Option<Program>,
    /// The host, and whether it has performed.
    host: Mutex<(Host, bool)>,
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
        let model = &self.workload().model;
        let mut host = Host::of(model.metadata())?;
        if let Some(host) = &mut host {
            let names = model.signatures().into_iter().find(|signature| signature.name == self.function());
            let place = |name: &str| names.as_ref()?.inputs.iter().position(|(own, _)| own == name);
            host.learn_texts(|name| self.inputs().get(place(name)?).cloned());
        }
        Ok(host)
    }

    fn performed(mut self, program: Option<Program>) -> Result<Self> {
        self.program = self.host()?.map(|host| Performer { program, host: Mutex::new((host.allow_writing(), false)) });
        Ok(self)
    }

    /// Refuses a call that cannot be performed twice, since the second time it would not see what its files hold.
    pub fn check_repeatable(&self) -> Result<()> {
        if self.program.as_ref().and_then(|own| own.program.as_ref()).is_some_and(Program::reads_frames) {
            return Err(Error::Input("a program that reads a video runs once for each frame, and no more".into()));
        }
        Ok(self.host()?.iter().try_for_each(Host::check_repeatable)?)
    }

    /// Runs it and does its input and output: what a Lux program prints goes to `console`. A program that reads a video
    /// runs once for each frame. A further performance adds its frames to the videos of those before.
    pub fn perform(&self, session: &mut dyn Session, console: &mut dyn Write) -> Result<Performance> {
        let Some(Performer { program, host }) = &self.program else {
            return Ok(Performance {
                outputs: self.outputs(session.run(self.function(), self.inputs())?)?,
                request: None,
            });
        };
        let (host, has_performed) = &mut *host.lock().unwrap_or_else(PoisonError::into_inner);
        let reads_frames = program.as_ref().is_some_and(Program::reads_frames);
        if *has_performed && reads_frames {
            self.check_repeatable()?;
        } else if std::mem::replace(has_performed, true) || reads_frames {
            host.check_repeatable()?;
        }
        let results = live::run(host, session, (self.function(), self.inputs()), console)?;
        // A link may have changed while it ran.
        self.workload().model.check_rights()?;
        let mut outcome = host.conclude(results, console)?;
        while outcome.request.is_none()
            && let Some(data) = program.as_ref().map(Program::next_data).transpose()?.flatten()
        {
            let inputs: Vec<Tensor> = [&self.inputs()[..self.inputs().len() - data.len()], &data].concat();
            outcome = host.conclude(live::run(host, session, (self.function(), &inputs), console)?, console)?;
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
