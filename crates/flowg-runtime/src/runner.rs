//! One function of a model on a device, for inputs of any shapes: the sessions that they need are loaded as they come.

use std::collections::VecDeque;
use std::io::Write;

use flowg_compile::Region;
use flowg_io::Datum;
use flowg_ir::{Bindings, DType, Module, Op, State, Tensor, Type};
use flowg_lux::Host;
use flowg_rights::Effect;

use crate::{AnyTensor, Call, Device, Error, Input, Model, Result, Session, Signature, Workload};

/// How many graphs that were made for particular inputs stay loaded. Each may hold the weights once more.
const MOST_SPECIALIZED: usize = 2;

/// The types of some inputs, in the order of the signature.
type Shapes = Vec<(DType, Vec<usize>)>;

/// A session of the model's own graph, and the inputs that it ran last.
struct Loaded {
    session: Box<dyn Session>,
    shapes: Shapes,
}

impl Loaded {
    fn has_run(&self, inputs: &[AnyTensor]) -> bool {
        self.shapes.iter().map(|(dtype, shape)| (*dtype, &shape[..])).eq(inputs.iter().map(|x| (x.dtype(), x.shape())))
    }
}

struct Specialized {
    graph: Module,
    fixed: Bindings,
    session: Box<dyn Session>,
}

/// Runs a function on named inputs, as often as you like.
///
/// The first shapes get kernels of their own, which are the fastest. Any others share one session of the dynamic graph. Inputs
/// that this does not serve, such as those whose values decide a shape, have the model imported again.
///
/// ```
/// use flowg_ir::Tensor;
/// use flowg_runtime::{LuxSource, Model, Runner, select};
///
/// let model = Model::from_lux(LuxSource::new("sum.lux", "fn main(x: f32[N]) { sum(x) }"))?;
/// let mut runner = Runner::new(model, None, select("auto")?)?;
/// for length in [2, 5] {
///     let x = Tensor::from_f32([length], &vec![1.0; length])?;
///     let outputs = runner.run(&[("x".into(), x.into())], &mut std::io::stdout())?;
///     assert_eq!(outputs[0].1.tensors()[0].to_f32(), [length as f32]);
/// }
/// # Ok::<(), flowg_runtime::Error>(())
/// ```
pub struct Runner {
    model: Model,
    function: String,
    device: Box<dyn Device>,
    inputs: Vec<Input>,
    outputs: Vec<(String, Option<Type>)>,
    /// That of the model's own graph, if a run of that is all there is to do.
    signature: Option<Signature>,
    host: Option<Host>,
    /// What a compiled Lux program has read from its files.
    data: Vec<(String, Datum)>,
    sizes: Bindings,
    has_loops: bool,
    first: Option<Loaded>,
    dynamic: Option<Loaded>,
    /// The one that was used last is last.
    specialized: VecDeque<Specialized>,
    /// The energy of the sessions that have been dropped.
    spent_joules: f64,
}

fn has_state(module: &Module) -> bool {
    module.states().iter().any(|state| !state.name().starts_with(State::METRICS))
}

fn refuse_request(request: Option<String>) -> Result<()> {
    request.map_or(Ok(()), |request| Err(Error::Input(format!("the program asks for data: {request}"))))
}

/// A datum that shares no memory with the caller's, since a graph that is made from it may keep it.
fn owned(datum: &Datum) -> Datum {
    let copy = |x: &Tensor| Tensor::from_bytes(x.dtype(), x.shape(), x.bytes().to_vec()).expect("it has the same size");
    match datum {
        Datum::Tensor(tensor) => copy(tensor).into(),
        Datum::Narrow(narrow, codes) => Datum::Narrow(*narrow, copy(codes)),
        Datum::Sequence(tensors) => Datum::Sequence(tensors.iter().map(copy).collect()),
        Datum::Optional(Some(inner)) => Datum::Optional(Some(owned(inner).into())),
        other => other.clone(),
    }
}

impl Runner {
    /// Checks the model's rights, and loads nothing yet. Without a `function` it takes `main`, or else the first.
    pub fn new(model: Model, function: Option<&str>, device: Box<dyn Device>) -> Result<Self> {
        model.check_rights()?;
        let functions = model.functions();
        let usual = functions.iter().find(|name| *name == "main").or(functions.first());
        let function = function.or(usual.map(String::as_str)).unwrap_or("main").to_owned();
        let (data, mut inputs) = (model.read_sources(&[])?, model.inputs(&function)?);
        inputs.retain(|input| data.iter().all(|(name, _)| *name != input.name));

        let host = Host::of(model.metadata())?;
        let signature = model.signatures().into_iter().find(|signature| signature.name == function);
        let own = signature
            .iter()
            .flat_map(|signature| &signature.outputs)
            .map(|(name, ty)| (name.clone(), Some(ty.clone())));
        let outputs = match model.onnx_ports() {
            Some(source) if signature.is_none() => {
                source.outputs().iter().map(|port| (port.name().into(), port.ty())).collect()
            }
            _ => own.take(host.as_ref().map_or(usize::MAX, Host::results)).collect(),
        };
        let writes = model.effects()?.iter().any(|effect| matches!(effect, Effect::Write(_)));
        let is_given = |(name, _): &(String, Type)| inputs.iter().any(|input| input.name == *name);
        let signature = signature.filter(|signature| !writes && signature.inputs.iter().all(is_given));

        let graph = model.module().and_then(|module| module.function(&function));
        let mut has_loops = graph.is_none();
        graph.inspect(|graph| graph.walk(&mut |_, node| has_loops |= matches!(node.op(), Op::While { .. })));
        let (sizes, first, dynamic, specialized) = Default::default();
        Ok(Self {
            model,
            function,
            device,
            inputs,
            outputs,
            signature,
            host,
            data,
            sizes,
            has_loops,
            first,
            dynamic,
            specialized,
            spent_joules: 0.0,
        })
    }

    /// Gives values to the symbols that no input's shape decides, such as those of the state.
    #[must_use]
    pub fn with_sizes(self, sizes: Bindings) -> Self {
        Self { sizes, ..self }
    }

    /// The name of the function.
    pub fn function(&self) -> &str {
        &self.function
    }

    /// The inputs that a caller gives, in order.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The outputs with their types, as far as they are known before a run.
    pub fn outputs(&self) -> &[(String, Option<Type>)] {
        &self.outputs
    }

    /// That of the model's dynamic graph, if it has one that takes just these inputs.
    pub fn signature(&self) -> Option<&Signature> {
        self.signature.as_ref()
    }

    /// Whether a run can depend on those before it.
    pub fn has_state(&self) -> bool {
        let of_plan = || {
            self.model
                .executable()
                .is_some_and(|stored| stored.plan().buffers.iter().any(|it| it.region == Region::Globals))
        };
        self.model.module().map_or_else(of_plan, has_state) || self.specialized.iter().any(|one| has_state(&one.graph))
    }

    fn sessions(&self) -> impl Iterator<Item = &dyn Session> {
        let own = self.first.iter().chain(&self.dynamic).map(|loaded| &*loaded.session);
        own.chain(self.specialized.iter().map(|one| &*one.session))
    }

    /// The device of a session that is loaded, which may not be the one that `auto` prefers, or else that one.
    pub fn device(&self) -> String {
        self.sessions().next().map_or_else(|| self.device.info().id, |session| session.receipt().device)
    }

    /// What all its runs have taken.
    pub fn joules(&self) -> f64 {
        self.spent_joules + self.sessions().map(|session| session.energy().joules()).sum::<f64>()
    }

    /// Makes all state zero again.
    pub fn reset(&mut self) -> Result<()> {
        let own = self.first.iter_mut().chain(&mut self.dynamic).map(|loaded| &mut loaded.session);
        own.chain(self.specialized.iter_mut().map(|one| &mut one.session)).try_for_each(|session| session.reset())
    }

    /// Loads the dynamic graph now, with kernels that suit the `usual` sizes best. It then serves the first shapes too.
    pub fn load_dynamic(&mut self, usual: &Bindings) -> Result<()> {
        if self.dynamic.is_some() || self.signature.is_none() {
            return Ok(());
        }
        let states = self.model.module().map_or(&[][..], Module::states);
        let sizes_state =
            |name: &str| states.iter().flat_map(|it| it.ty().shape()).any(|dim| dim.symbols().contains(name));
        let fixed = usual.iter().filter(|(name, _)| sizes_state(name)).chain(self.sizes.iter()).collect();
        self.dynamic = Some(self.load(fixed, usual.clone())?);
        Ok(())
    }

    fn load(&self, fixed: Bindings, usual: Bindings) -> Result<Loaded> {
        let workload = Workload { fixed, ..Workload::new(self.model.clone()) }.expect(&self.function, usual);
        Ok(Loaded { session: self.device.load(&workload, &mut |_, _| ())?, shapes: Shapes::new() })
    }

    /// The inputs in the order of the signature, if they are just those.
    fn ordered<T>(&self, given: &[(String, T)], tensor: impl Fn(&T) -> Option<AnyTensor>) -> Option<Vec<AnyTensor>> {
        let signature = self.signature.as_ref().filter(|signature| signature.inputs.len() == given.len())?;
        signature.inputs.iter().map(|(name, _)| tensor(&given.iter().find(|(own, _)| own == name)?.1)).collect()
    }

    /// Whether a run would load nothing and has no loop, so that it takes about as long as an earlier one.
    pub fn is_ready_for(&self, given: &[(String, AnyTensor)]) -> bool {
        let inputs = self.ordered(given, |tensor| Some(tensor.clone())).filter(|_| !self.has_loops);
        inputs.is_some_and(|inputs| self.first.iter().chain(&self.dynamic).any(|loaded| loaded.has_run(&inputs)))
    }

    /// A session of the model's own graph, unless that does not serve these inputs.
    fn session_for(&mut self, inputs: &[AnyTensor]) -> Result<Option<&mut dyn Session>> {
        let is_first = self.first.as_ref().is_some_and(|first| first.has_run(inputs));
        if !is_first && !self.dynamic.as_ref().is_some_and(|dynamic| dynamic.has_run(inputs)) {
            let types: Vec<_> = inputs.iter().map(AnyTensor::ty).collect();
            let is_within = |sizes: &Bindings| {
                self.model.symbols().iter().all(|it| sizes.get(it.name()).is_none_or(|size| it.check(size).is_ok()))
            };
            let sizes = self.signature.as_ref().and_then(|signature| signature.bind_types(&types, &self.sizes).ok());
            let Some(sizes) = sizes.filter(is_within) else { return Ok(None) };
            let shapes = inputs.iter().map(|input| (input.dtype(), input.shape().to_vec())).collect();
            if self.first.is_none() && self.dynamic.is_none() && !self.has_state() {
                let loaded = Loaded { shapes, ..self.load(sizes, Bindings::new())? };
                return Ok(Some(&mut *self.first.insert(loaded).session));
            }
            self.load_dynamic(&sizes)?;
            self.dynamic.as_mut().expect("it has just been loaded").shapes = shapes;
        }
        let loaded = if is_first { &mut self.first } else { &mut self.dynamic };
        Ok(Some(&mut *loaded.as_mut().expect("it serves these inputs").session))
    }

    fn named<T: Into<U>, U>(&self, results: Vec<T>) -> Vec<(String, U)> {
        self.outputs.iter().zip(results).map(|((name, _), result)| (name.clone(), result.into())).collect()
    }

    /// Runs it. What a Lux program prints goes to `console`.
    pub fn run(&mut self, given: &[(String, Datum)], console: &mut dyn Write) -> Result<Vec<(String, Datum)>> {
        let plain = |datum: &Datum| if let Datum::Tensor(tensor) = datum { Some(tensor.clone().into()) } else { None };
        let function = self.function.clone();
        let Some(inputs) = self.ordered(given, plain) else { return self.run_specialized(given, console) };
        if self.session_for(&inputs)?.is_none() {
            return self.run_specialized(given, console);
        }
        let loaded = self.first.iter_mut().chain(&mut self.dynamic).find(|loaded| loaded.has_run(&inputs));
        let session = &mut *loaded.expect("it serves these inputs").session;
        let inputs = Vec::from_iter(inputs.iter().filter_map(AnyTensor::as_host).cloned());
        let results = match &mut self.host {
            Some(host) => {
                let outcome =
                    host.conclude(crate::live::run(host, session, (&function, &inputs), console)?, console)?;
                refuse_request(outcome.request).map(|()| outcome.results)?
            }
            None => session.run(&function, &inputs)?,
        };
        Ok(self.named(results))
    }

    /// The same with inputs that may lie on the device, where the outputs stay. Those of a Lux program that prints or
    /// checks anything, and those of a graph that was made for its inputs, come to the host.
    pub fn run_resident(
        &mut self,
        given: &[(String, AnyTensor)],
        console: &mut dyn Write,
    ) -> Result<Vec<(String, AnyTensor)>> {
        let needs_host = self.signature.as_ref().is_none_or(|signature| signature.outputs.len() > self.outputs.len());
        let function = self.function.clone();
        if let Some(inputs) = self.ordered(given, |tensor| Some(tensor.clone())).filter(|_| !needs_host)
            && let Some(session) = self.session_for(&inputs)?
        {
            let results = session.run_resident(&function, &inputs)?;
            return Ok(self.named(results));
        }
        let on_host = given.iter().map(|(name, tensor)| Ok((name.clone(), tensor.to_host()?.into())));
        let plain = |(name, datum)| match datum {
            Datum::Tensor(tensor) => Ok((name, tensor.into())),
            other => Err(Error::Input(format!("output {name:?} is {other}, which cannot stay on a device"))),
        };
        self.run(&on_host.collect::<Result<Vec<_>>>()?, console)?.into_iter().map(plain).collect()
    }

    fn load_specialized(&mut self, call: &Call, graph: Module) -> Result<Specialized> {
        if has_state(&graph) && self.sessions().next().is_some() {
            let cause = "it has state, which one graph must keep, and these inputs need a graph of their own";
            return Err(Error::Input(format!("{}: {cause}", self.model.name())));
        }
        let dropped = self.specialized.drain(..(self.specialized.len() + 1).saturating_sub(MOST_SPECIALIZED));
        self.spent_joules += dropped.map(|one| one.session.energy().joules()).sum::<f64>();
        // It serves any inputs from which the same graph is made.
        let mut workload = call.workload().clone();
        workload.model.only_inputs = None;
        Ok(Specialized { graph, session: self.device.load(&workload, &mut |_, _| ())?, fixed: workload.fixed })
    }

    fn run_specialized(&mut self, given: &[(String, Datum)], console: &mut dyn Write) -> Result<Vec<(String, Datum)>> {
        let given = given.iter().map(|(name, datum)| (name.clone(), owned(datum))).chain(self.data.iter().cloned());
        let call = self.model.call(&self.function, &given.collect::<Vec<_>>(), &self.sizes);
        // The importer has read the model already, so what it refuses now are these inputs.
        let call =
            call.map_err(|cause| if let Error::Frontend(_) = cause { Error::Input(cause.to_string()) } else { cause })?;
        let graph = call.workload().graph()?;
        let known = self.specialized.iter().position(|one| one.fixed == *call.workload().fixed() && one.graph == graph);
        let one = match known.and_then(|index| self.specialized.remove(index)) {
            Some(one) => one,
            None => self.load_specialized(&call, graph)?,
        };
        let performance = call.perform(&mut *self.specialized.push_back_mut(one).session, console)?;
        refuse_request(performance.request).map(|()| performance.outputs)
    }
}
