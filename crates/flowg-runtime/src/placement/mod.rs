//! Choosing where each part of a graph runs. docs/energy.md describes the rules.

mod assign;
mod budget;
mod choose;
mod detach;
mod layout;
mod session;
mod sketch;
mod split;
mod survey;

use flowg_compile::Language;
use flowg_ir::{FunctionGraph, Op};
use serde::Serialize;

use crate::energy::Cost;
use crate::{Device, DeviceInfo, DeviceKind, EnergyEstimate, Error, Result, Session, Workload};
use layout::Layout;
pub(crate) use sketch::Sketch;

/// What placement keeps low.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Objective {
    /// The time of a run.
    #[default]
    Latency,
    /// Its joules.
    Energy,
}

impl Objective {
    fn of(self, cost: Cost) -> f64 {
        match self {
            Self::Latency => cost.seconds,
            Self::Energy => cost.joules,
        }
    }
}

/// Where the parts of a workload would run, and why.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Placement {
    /// Function after function, in running order.
    pub parts: Vec<Part>,
    /// What was weighed, in words.
    pub reasons: Vec<String>,
}

/// What one device does of a function with one submit. Its figures are for one run at the announced sizes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Part {
    /// The function.
    pub function: String,
    /// The id of the device.
    pub device: String,
    /// A function's parts of one level run at the same time.
    pub level: usize,
    /// Which nodes it has, in words.
    pub nodes: String,
    /// Its fused groups.
    pub dispatches: usize,
    /// The memory that all parts on its device need.
    pub device_bytes: u64,
    /// Its time, with the transfers.
    pub seconds: f64,
    /// Its energy.
    #[serde(flatten)]
    pub energy: EnergyEstimate,
}

/// Some devices that act as one. Each takes, in their order, all that it can run and hold, unless there is an objective.
///
/// ```
/// use flowg_runtime::{Device, Objective, Placer};
///
/// let device = Placer::named("auto", None)?.with_objective(Objective::Energy).with_max_joules(50.0);
/// println!("it prefers {}", device.info().name);
/// # Ok::<(), flowg_runtime::Error>(())
/// ```
pub struct Placer {
    devices: Vec<Box<dyn Device>>,
    /// What takes a model that is already SPIR-V, if no other device does.
    pub(crate) software: Option<Box<dyn Device>>,
    /// Where the first device is `cuda` by default, what finds the devices for a model that it cannot take.
    pub(crate) without_cuda: Option<Box<dyn Fn() -> Result<Self> + Send + Sync>>,
    objective: Option<Objective>,
    memory: Option<u64>,
    joules: Option<f64>,
}

impl Placer {
    /// A first device, and others after it.
    pub fn new(first: Box<dyn Device>, others: impl IntoIterator<Item = Box<dyn Device>>) -> Self {
        let devices = std::iter::once(first).chain(others).collect();
        Self { devices, software: None, without_cuda: None, objective: None, memory: None, joules: None }
    }

    /// Chooses by cost, and not by order.
    #[must_use]
    pub fn with_objective(self, objective: Objective) -> Self {
        Self { objective: Some(objective), ..self }
    }

    /// Limits the weights, state and working memory on each device but `cpu`.
    #[must_use]
    pub fn with_max_device_memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Makes each session refuse, with [`Error::Budget`], the run that is expected to take it past so many joules.
    #[must_use]
    pub fn with_max_joules(self, joules: f64) -> Self {
        Self { joules: Some(if joules.is_nan() { 0.0 } else { joules }), ..self }
    }

    /// The same rules over the devices without `cuda`, if there are such.
    fn instead(&self) -> Option<Result<Self>> {
        let Self { objective, memory, joules, .. } = *self;
        self.without_cuda.as_ref().map(|find| Ok(Self { objective, memory, joules, ..find()? }))
    }

    fn candidates(&self, workload: &Workload) -> &[Box<dyn Device>] {
        let software = self.software.as_slice();
        if workload.model.executable().is_some() && !software.is_empty() { software } else { &self.devices }
    }

    /// Describes the devices that it chooses among.
    pub fn devices(&self) -> Vec<DeviceInfo> {
        self.devices.iter().chain(&self.software).map(|device| device.info()).collect()
    }

    fn rank(&self, workload: &Workload) -> Result<(Vec<DeviceInfo>, Vec<Layout>, Vec<String>)> {
        let devices: Vec<_> = self.candidates(workload).iter().map(|device| device.info()).collect();
        let room = |(device, info): (&dyn Device, &DeviceInfo)| match info.kind {
            DeviceKind::Cpu | DeviceKind::Reference => u64::MAX,
            _ => device.free_bytes().into_iter().chain(self.memory).min().unwrap_or(u64::MAX),
        };
        let room: Vec<_> = self.candidates(workload).iter().map(AsRef::as_ref).zip(&devices).map(room).collect();
        let mut choice =
            choose::Choice { workload, devices: &devices, room: &room, objective: self.objective, reasons: vec![] };
        let (layouts, reasons) = (choice.rank()?, choice.reasons);
        Ok((devices, layouts, reasons))
    }

    /// Where a workload would go and what it would cost, without loading it.
    pub fn place(&self, workload: &Workload) -> Result<Placement> {
        if let Some(instead) = needs_vulkan(workload).then(|| self.instead()).flatten() {
            return instead?.place(workload);
        }
        let ((devices, layouts, reasons), mut parts) = (self.rank(workload)?, Vec::new());
        for route in &layouts[0].routes {
            for stage in &route.stages {
                let ((cost, dispatches), measured) =
                    layouts[0].of_stage(stage, &sketch::sizes(workload, &route.function));
                parts.push(Part {
                    function: route.function.clone(),
                    device: devices[stage.device].id.clone(),
                    level: stage.level,
                    nodes: match &stage.nodes {
                        _ if route.stages.len() == 1 => "all of it".into(),
                        (0, _) => "outputs alone".into(),
                        (1, [only, _]) => only.clone(),
                        (count, [first, last]) => format!("{count} nodes, from {first} to {last}"),
                    },
                    dispatches,
                    device_bytes: layouts[0].bytes(stage.device),
                    seconds: cost.seconds,
                    energy: EnergyEstimate::new(cost.joules, measured),
                });
            }
        }
        Ok(Placement { parts, reasons })
    }

    /// For tests: loads with each node on the device that `home` names, and all state on the last, if it can be cut.
    #[doc(hidden)]
    pub fn load_cut(&self, workload: &Workload, mut home: impl FnMut() -> usize) -> Result<Option<Box<dyn Session>>> {
        let (module, devices) = (detach::detach_small_state(&workload.graph()?)?, self.devices());
        let Ok(surveys) = survey::Survey::all(&module) else { return Ok(None) };
        let homes = surveys.iter().map(|survey| {
            let nodes = survey.graph.nodes().iter();
            nodes.map(|node| survey.slots(node).next().map_or_else(&mut home, |_| devices.len() - 1)).collect()
        });
        let layout = Layout::cut(workload, &devices, &surveys, &homes.collect())?;
        self.load_as(&layout, workload, &mut |_, _| ()).map(Some)
    }

    fn load_best(&self, workload: &Workload, progress: &mut dyn FnMut(u64, u64)) -> Result<Box<dyn Session>> {
        if let ([only], None, None) = (self.candidates(workload), self.memory, self.joules) {
            return only.load(workload, progress);
        }
        let workload = &Workload { most_bytes: self.memory, ..workload.clone() };
        let mut layouts = self.rank(workload)?.1.into_iter().peekable();
        loop {
            let layout = layouts.next().expect("there is a layout, and the last one returns");
            let session = match self.load_as(&layout, workload, progress) {
                // Some limits show only when kernels are written, or memory is allocated.
                Err(Error::Compile(_) | Error::Cpu(_) | Error::Vm(flowg_vm::Error::TooLarge { .. }))
                    if layouts.peek().is_some() =>
                {
                    continue;
                }
                session => session?,
            };
            return Ok(match self.joules {
                Some(joules) => Box::new(budget::Budgeted::new(session, layout, workload, joules)),
                None => session,
            });
        }
    }

    fn load_as(
        &self,
        layout: &Layout,
        workload: &Workload,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Box<dyn Session>> {
        let mut sessions = Vec::new();
        for (share, device) in layout.shares.iter().zip(self.candidates(workload)) {
            match share.as_ref().map(|(share, _)| device.load(share, progress)).transpose()? {
                Some(session) if layout.is_whole => return Ok(session),
                session => sessions.push(session),
            }
        }
        let (routes, signatures, fixed) = (layout.routes.clone(), workload.model.signatures(), workload.fixed.clone());
        Ok(Box::new(session::Staged { sessions, routes, signatures, fixed, finished: Default::default() }))
    }
}

impl Device for Placer {
    /// Describes the first device. A session's [`Receipt`](crate::Receipt) names those that it really uses.
    fn info(&self) -> DeviceInfo {
        self.devices[0].info()
    }

    fn load(&self, workload: &Workload, progress: &mut dyn FnMut(u64, u64)) -> Result<Box<dyn Session>> {
        if let Some(instead) = needs_vulkan(workload).then(|| self.instead()).flatten() {
            return instead?.load(workload, progress);
        }
        match self.load_best(workload, progress) {
            Err(error @ Error::Vm(_)) => match self.instead() {
                Some(Ok(instead)) => instead.load(workload, progress).map_err(|_| error),
                _ => Err(error),
            },
            loaded => loaded,
        }
    }
}

/// Whether a workload is SPIR-V already, or has a custom operation with nothing but a kernel.
pub(crate) fn needs_vulkan(workload: &Workload) -> bool {
    fn has_bare_kernel(graph: &FunctionGraph) -> bool {
        graph.nodes().iter().any(|node| match node.op() {
            Op::Custom(custom) => custom.body().is_none_or(has_bare_kernel),
            op => op.bodies().iter().any(|body| has_bare_kernel(body)),
        })
    }
    workload.model.executable().is_some_and(|stored| stored.language() == Language::Spirv)
        || workload.model.module().is_some_and(|module| module.functions().iter().any(has_bare_kernel))
}
