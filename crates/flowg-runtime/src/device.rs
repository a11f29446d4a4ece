//! What every device offers.

use std::time::{Duration, Instant};

use flowg_compile::{Language, Target};
use flowg_ir::{Bindings, FunctionGraph, Module, Op, Tensor};
use serde::Serialize;

use crate::{AnyTensor, EnergyEstimate, Error, Model, Probe, Receipt, Result, Timing};

/// What sort of device it is, in the order that `auto` prefers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceKind {
    /// A GPU with its own memory.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// The host's processor, with kernels of its own.
    Cpu,
    /// A graphics driver that runs on the CPU.
    Software,
    /// The reference interpreter: right, and slow.
    Reference,
}

impl DeviceKind {
    /// Repeats some work until a device of this kind can be timed. An idle card runs at a fifth of its clock, and under
    /// Vulkan it keeps that for the first tenths of a second.
    #[doc(hidden)]
    pub fn warm_up<T, E>(self, mut work: impl FnMut() -> Result<T, E>) -> Result<(), E> {
        let start = Instant::now();
        while self == Self::Discrete && start.elapsed() < Duration::from_millis(400) {
            work()?;
        }
        Ok(())
    }
}

/// A description of a device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What selects it, such as `vulkan:0`.
    pub id: String,
    /// What its maker calls it.
    pub name: String,
    /// What sort it is.
    pub kind: DeviceKind,
    /// Its driver and version.
    pub driver: Option<String>,
    /// The size of its memory.
    pub memory_bytes: Option<u64>,
    /// What kernels are built for, if it runs kernels.
    pub target: Option<Target>,
    /// Why it cannot be used, if it cannot.
    pub problem: Option<String>,
}

impl DeviceInfo {
    /// A description with nothing else known.
    pub fn new(id: impl Into<String>, name: impl Into<String>, kind: DeviceKind) -> Self {
        let (id, name) = (id.into(), name.into());
        Self { id, name, kind, driver: None, memory_bytes: None, target: None, problem: None }
    }
}

/// A model and what will be asked of it, so that a device compiles no more than that, and can refuse early.
#[derive(Clone)]
pub struct Workload {
    pub(crate) model: Model,
    pub(crate) fixed: Bindings,
    pub(crate) reserved: Bindings,
    /// The most that its state may grow to on a GPU, with all else that it holds there.
    pub(crate) most_bytes: Option<u64>,
    pub(crate) expected: Vec<(String, Bindings)>,
}

impl Workload {
    /// A workload with no runs yet.
    pub fn new(model: Model) -> Self {
        Self { model, fixed: Bindings::new(), reserved: Bindings::new(), most_bytes: None, expected: Vec::new() }
    }

    /// Gives a symbol one value for the whole session. Every symbol in the shape of a state slot needs one.
    #[must_use]
    pub fn fix(mut self, symbol: &str, value: i64) -> Self {
        self.fixed.set(symbol, value);
        self
    }

    /// Asks a [`Placer`](crate::Placer) to leave room for the state at a value that [`Session::resize`] may give a fixed
    /// symbol later.
    #[must_use]
    pub fn reserve(mut self, symbol: &str, value: i64) -> Self {
        self.reserved.set(symbol, value);
        self
    }

    /// Announces a function that will run, with its largest dimensions. Only announced functions are loaded.
    #[must_use]
    pub fn expect(mut self, function: &str, largest: Bindings) -> Self {
        self.expected.push((function.into(), largest));
        self
    }

    /// The symbols that have one value for the whole session.
    pub fn fixed(&self) -> &Bindings {
        &self.fixed
    }

    /// The model's graph with only the announced functions. It is refused if the model may not run its kernels.
    pub fn graph(&self) -> Result<Module> {
        let model = &self.model;
        if model.undetermined().is_some() {
            return Err(model.no_graph());
        }
        model.check_kernels()?;
        let (code, device) = match model.executable().map(|executable| executable.language()) {
            Some(Language::Ptx) => ("PTX", "CUDA"),
            _ => ("SPIR-V", "Vulkan"),
        };
        let refuse =
            || Error::Device(format!("{}: it holds {code} and no graph, so it needs a {device} device", model.name()));
        Ok(self.expected_of(model.module().ok_or_else(refuse)?))
    }

    /// The sizes that kernels are shaped for: the largest announced, and the fixed.
    pub(crate) fn usual(&self) -> Bindings {
        let mut sizes: Vec<_> = self.expected.iter().flat_map(|(_, sizes)| sizes.iter()).collect();
        sizes.sort_by_key(|&(_, size)| size);
        sizes.into_iter().chain(self.fixed.iter()).collect()
    }

    /// A network with its fixed sizes as numbers, for which far better kernels can be written. Other programs, and the
    /// sizes of state, keep their symbols, so that a driver's cache of kernels serves every size.
    pub(crate) fn shaped(&self, module: Module) -> Module {
        let is_network = |function: &FunctionGraph| {
            function.nodes().iter().any(|node| match node.op() {
                Op::MatMul { .. } | Op::Conv(_) => {
                    function.producer(node.operands()[1]).is_some_and(|weights| matches!(weights.op(), Op::Constant(_)))
                }
                _ => false,
            })
        };
        let sizes_state = |name: &str| {
            module.states().iter().flat_map(|state| state.ty().shape()).any(|dim| dim.symbols().contains(name))
        };
        let sizes: Bindings =
            self.fixed.iter().filter(|(name, _)| !sizes_state(name) && module.symbol(name).is_some()).collect();
        let pays = sizes.iter().next().is_some() && module.functions().iter().any(is_network);
        // Sizes that do not suit are refused by the conditions of a run, in their words.
        pays.then(|| crate::specialize(&module, &sizes).ok()).flatten().unwrap_or(module)
    }

    /// `module` with only the announced functions.
    pub(crate) fn expected_of(&self, module: &Module) -> Module {
        let mut module = module.clone();
        module.retain_functions(|function| self.expected.iter().any(|(name, _)| name == function.name()));
        module
    }
}

/// Something that runs models. One of your own can stand beside flowg's in a [`Placer`](crate::Placer).
///
/// ```
/// use flowg_ir::{Bindings, Interpreter, Module, Tensor};
/// use flowg_runtime::{Device, DeviceInfo, DeviceKind, Error, Model, Placer, Receipt, Session, Workload};
///
/// struct Own;
/// struct Loaded(Interpreter, std::collections::VecDeque<Vec<Tensor>>, u64);
///
/// impl Device for Own {
///     fn info(&self) -> DeviceInfo {
///         DeviceInfo::new("own", "an interpreter", DeviceKind::Reference)
///     }
///     fn load(&self, workload: &Workload, _: &mut dyn FnMut(u64, u64)) -> Result<Box<dyn Session>, Error> {
///         Ok(Box::new(Loaded(Interpreter::new(&workload.graph()?, workload.fixed())?, Default::default(), 0)))
///     }
/// }
///
/// impl Session for Loaded {
///     fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<(), Error> {
///         self.1.push_back(self.0.run(function, inputs)?);
///         self.2 += 1;
///         Ok(())
///     }
///     fn receive(&mut self) -> Result<Option<Vec<Tensor>>, Error> {
///         Ok(self.1.pop_front())
///     }
///     fn reset(&mut self) -> Result<(), Error> {
///         Ok(self.0.reset())
///     }
///     fn receipt(&self) -> Receipt {
///         Receipt::new("own", self.2, self.2)
///     }
/// }
///
/// let model = Model::from_lux(flowg_runtime::LuxSource::new("sum.lux", "fn main(x: f32[2]) { sum(x) }"))?;
/// let call = model.call("main", &[("x".into(), Tensor::from_f32([2], &[1.0, 2.0])?.into())], &Bindings::new())?;
/// let placer = Placer::new(Box::new(Own), [flowg_runtime::select("cpu")?]);
/// let mut session = placer.load(call.workload(), &mut |_, _| ())?;
/// assert_eq!(session.run("main", call.inputs())?[0].to_f32(), [3.0]);
/// assert_eq!(session.receipt().device, "own");
/// # Ok::<(), Error>(())
/// ```
pub trait Device: Send + Sync {
    /// Describes it.
    fn info(&self) -> DeviceInfo;

    /// The memory that a workload may take now, if that is known.
    fn free_bytes(&self) -> Option<u64> {
        self.info().memory_bytes
    }

    /// Makes a workload ready to run, telling `progress` the bytes loaded and their total.
    fn load(&self, workload: &Workload, progress: &mut dyn FnMut(u64, u64)) -> Result<Box<dyn Session>>;
}

/// The bytes of inputs and outputs that have crossed between the host and a device with memory of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfers {
    /// From the host.
    pub to_device: u64,
    /// To the host.
    pub to_host: u64,
}

fn cannot(session: &(impl Session + ?Sized), what: &str) -> Error {
    Error::Device(format!(
        "this session on {} cannot {what}; a plain one on cpu or vulkan can",
        session.receipt().device
    ))
}

/// A model on a device, with its state. Runs take effect, and are received, in the order of their submission.
pub trait Session: Send {
    /// Queues a run. Symbols that the workload has not fixed take their values from the shapes of the inputs.
    fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<()>;

    /// Waits for the oldest run not yet received and gives its outputs, or `None` if there is no such run.
    fn receive(&mut self) -> Result<Option<Vec<Tensor>>>;

    /// As [`run`](Self::run), but the outputs stay in the device's memory, and the inputs may lie there.
    ///
    /// Sessions that were loaded on one device pass such tensors to each other with no copy to the host. Any other
    /// tensor comes by way of the host, and a device with no memory of its own gives host tensors.
    ///
    /// ```
    /// use flowg_ir::{Bindings, Tensor};
    /// use flowg_runtime::{LuxSource, Model, Workload, select};
    ///
    /// let device = select("auto")?;
    /// let load = |code| {
    ///     let model = Model::from_lux(LuxSource::new("part.lux", code))?;
    ///     device.load(&Workload::new(model).expect("main", Bindings::new()), &mut |_, _| ())
    /// };
    /// let (mut square, mut total) = (load("fn main(x: f32[2]) { x * x }")?, load("fn main(x: f32[2]) { sum(x) }")?);
    /// let squares = square.run_resident("main", &[Tensor::from_f32([2], &[3.0, 4.0])?.into()])?;
    /// assert_eq!(total.run_resident("main", &squares)?[0].to_host()?.to_f32(), [25.0]);
    /// # Ok::<(), flowg_runtime::Error>(())
    /// ```
    fn run_resident(&mut self, function: &str, inputs: &[AnyTensor]) -> Result<Vec<AnyTensor>> {
        let inputs = inputs.iter().map(AnyTensor::to_host).collect::<Result<Vec<_>, _>>()?;
        Ok(self.run(function, &inputs)?.into_iter().map(AnyTensor::Host).collect())
    }

    /// What the runs so far moved.
    fn transfers(&self) -> Transfers {
        Transfers::default()
    }

    /// How many runs are worth having queued, so that the device never waits for the host.
    fn queue_depth(&self) -> usize {
        1
    }

    /// Makes all state zero again.
    fn reset(&mut self) -> Result<()>;

    /// What the runs so far took.
    fn receipt(&self) -> Receipt;

    /// The energy on that receipt, which is cheaper to get.
    fn energy(&self) -> EnergyEstimate {
        self.receipt().energy
    }

    /// The bytes of device memory in use.
    fn device_bytes(&self) -> u64 {
        0
    }

    /// Times every dispatch from now on, which slows runs down.
    fn start_profile(&mut self) -> Result<()> {
        Err(cannot(self, "profile its dispatches"))
    }

    /// Stops timing and gives the times.
    fn end_profile(&mut self) -> Result<Vec<Timing>> {
        Ok(Vec::new())
    }

    /// The bytes of the state slot of this name, after the runs already submitted.
    fn read_state(&mut self, _slot: &str) -> Result<Vec<u8>> {
        Err(cannot(self, "read state"))
    }

    /// Overwrites a state slot for the runs that follow.
    fn write_state(&mut self, _slot: &str, _bytes: &[u8]) -> Result<()> {
        Err(cannot(self, "write state"))
    }

    /// Gives symbols that size the state other values, after the runs already submitted. A slot keeps its first bytes and
    /// gains zeros, so one that grows along its first axis keeps its rows. After a failure the former values hold.
    fn resize(&mut self, _sizes: &Bindings) -> Result<()> {
        Err(cannot(self, "resize its state"))
    }

    /// A way to read a slot of metrics while runs go on.
    #[doc(hidden)]
    fn probe(&mut self, _slot: &str) -> Result<Probe> {
        Err(cannot(self, "show metrics"))
    }

    /// Takes another workload. State slots keep what they hold if it has them too. After a failure nothing has changed.
    #[doc(hidden)]
    fn reload(&mut self, _: &Workload) -> Result<()> {
        Err(cannot(self, "keep state for another program"))
    }

    /// Waits for all queued runs, and gives the outputs of the last.
    fn drain(&mut self) -> Result<Option<Vec<Tensor>>> {
        std::iter::from_fn(|| self.receive().transpose()).try_fold(None, |_, outputs| outputs.map(Some))
    }

    /// Submits a run and waits for its outputs, dropping those of any run queued before.
    fn run(&mut self, function: &str, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.submit(function, inputs)?;
        self.drain()?.ok_or_else(|| Error::Device("the device lost a run".into()))
    }
}
