//! Turns fused groups into a plan's kernels, steps and buffers.

use std::collections::{HashMap, HashSet};

use flowg_ir::{ConstId, Dim, FunctionGraph, Module, Op, Precision, StateId, Type, Value};

use crate::fuse::{Group, fuse, result_of};
use crate::kernel::{Access, Builder, Kernel};
use crate::schedule::{Lifetime, levels, share_buffers};
use crate::signature::{Signature, Survey};
use crate::simplify::updates_state;
use crate::templates::{Fused, Launch, Leaf, is_linear};
use crate::tuning::{self, Tunable};
use crate::weights::Layout;
use crate::{Buffer, Contents, Entry, Error, KernelInfo, Port, Program, Region, Step, Target};

/// Where a stored value lies.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    /// In this buffer of the plan.
    Lasting(usize),
    /// In working memory that has no buffer yet; the number is that of its [`Lifetime`].
    Working(usize),
}

/// A kernel, and what its steps have in common.
#[derive(Clone)]
struct Written {
    number: usize,
    scalars: Vec<Dim>,
    launch: Launch,
}

/// A step whose place in the chain and whose buffers are still open.
struct Dispatch {
    step: Step,
    reads: Vec<Place>,
    writes: Vec<Place>,
}

pub(crate) struct Lowering<'a> {
    module: &'a Module,
    target: &'a Target,
    layouts: HashMap<ConstId, Layout>,
    constants: HashMap<ConstId, usize>,
    states: HashMap<StateId, usize>,
    written: HashMap<Signature, Written>,
    program: Program,
}

fn bytes(ty: &Type) -> Dim {
    ty.elements() * ty.dtype().bytes() as i64
}

fn constant_of(graph: &FunctionGraph, value: Value) -> Option<ConstId> {
    graph.producer(value).and_then(|node| if let Op::Constant(id) = node.op() { Some(*id) } else { None })
}

impl<'a> Lowering<'a> {
    /// Constants have one layout for all entries: packed if they are encoded or any entry multiplies by them.
    pub(crate) fn new(module: &'a Module, graphs: &[FunctionGraph], target: &'a Target) -> Result<Self, Error> {
        let nodes = || graphs.iter().flat_map(|graph| graph.nodes().iter().map(move |node| (graph, node)));
        let mut exact = HashSet::new();
        for (graph, node) in nodes() {
            let rounds = matches!(node.op(), Op::MatMul { precision: Precision::Reduced, .. });
            exact.extend(node.operands().iter().filter(|_| !rounds).filter_map(|&operand| constant_of(graph, operand)));
        }
        let mut layouts = HashMap::new();
        for (graph, node) in nodes() {
            let packed = match node.op() {
                Op::Constant(id) if module.constant(*id).codec().is_some() => Some(*id),
                _ if is_linear(graph, node) => constant_of(graph, node.operands()[1]),
                _ => None,
            };
            if let Some(id) = packed.filter(|id| !layouts.contains_key(id)) {
                let constant = module.constant(id);
                let refuse = |cause| Error::Unsupported(vec![format!("constant {:?}: {cause}", constant.name())]);
                layouts.insert(id, Layout::of(constant, !exact.contains(&id)).map_err(refuse)?);
            }
        }
        let mut program = Program::default();
        program.plan.symbols = module.symbols().to_vec();
        let (constants, states, written) = Default::default();
        Ok(Self { module, target, layouts, constants, states, written, program })
    }

    pub(crate) fn finish(self) -> Program {
        self.program
    }

    fn add_buffer(&mut self, name: &str, region: Region, bytes: Dim) -> usize {
        self.program.plan.buffers.push(Buffer { name: name.into(), region, bytes });
        self.program.plan.buffers.len() - 1
    }

    fn constant_buffer(&mut self, id: ConstId) -> usize {
        if !self.constants.contains_key(&id) {
            let constant = self.module.constant(id);
            let contents = match self.layouts.get(&id) {
                Some(layout) => Contents::packed(constant.data().clone(), layout.clone()),
                None => Contents::raw(constant.data().clone()),
            };
            let buffer = self.add_buffer(constant.name(), Region::Heap, (contents.len() as i64).into());
            self.program.contents.insert(buffer, contents);
            self.constants.insert(id, buffer);
        }
        self.constants[&id]
    }

    fn state_buffer(&mut self, id: StateId) -> usize {
        if !self.states.contains_key(&id) {
            let state = self.module.state(id);
            let buffer = self.add_buffer(state.name(), Region::Globals, bytes(state.ty()));
            self.states.insert(id, buffer);
        }
        self.states[&id]
    }

    /// The place of every stored value, and the sizes of those in working memory.
    fn places(&mut self, graph: &FunctionGraph, stored: &[bool]) -> (HashMap<Value, Place>, Vec<Dim>) {
        let mut sizes = Vec::new();
        let mut working = |value| {
            sizes.push(bytes(graph.ty(value)));
            Place::Working(sizes.len() - 1)
        };
        let mut places: HashMap<_, _> = graph.inputs().iter().map(|&(_, input)| (input, working(input))).collect();
        for node in graph.nodes().iter().filter(|node| stored[result_of(node).index()]) {
            let place = match *node.op() {
                Op::Constant(id) => Place::Lasting(self.constant_buffer(id)),
                Op::State(id) => Place::Lasting(self.state_buffer(id)),
                _ if updates_state(node) => places[&node.operands()[0]],
                _ => working(result_of(node)),
            };
            places.insert(result_of(node), place);
        }
        (places, sizes)
    }

    /// A group's kernel, its scalar arguments and its launch, unless it needs more than the target has.
    fn draft(
        &self,
        graph: &FunctionGraph,
        group: &Group,
        survey: &Survey,
        target: &Target,
    ) -> Option<(Kernel, Vec<Dim>, Launch)> {
        let accesses = [vec![Access::Read; survey.reads.len()], vec![Access::Write; group.branches.len()]].concat();
        let k = Builder::new(accesses, self.target.subgroup);
        let leaf = |(buffer, &value)| {
            (value, Leaf { buffer, layout: constant_of(graph, value).and_then(|id| self.layouts.get(&id)) })
        };
        let reads = survey.reads.iter().enumerate().map(leaf).collect();
        let writes =
            group.branches.iter().map(|branch| branch.sink.destination(graph)).zip(survey.reads.len()..).collect();
        let fused = Fused::new(&k, target, graph, group, reads, writes);
        let launch = group.template.write(&fused);
        let scalars = fused.into_scalars();
        let kernel = k.finish();

        let fits = kernel.shared_bytes() <= target.shared_bytes && kernel.threads <= target.max_threads;
        fits.then_some((kernel, scalars, launch))
    }

    fn write_kernel(&mut self, graph: &FunctionGraph, group: &Group, survey: &Survey) -> Result<Written, Error> {
        let (number, key) = (self.program.kernels.len(), survey.key(self.target));
        let name = format!("{}_{number}", group.template.name());
        let winner = self.target.winners.get(&key).filter(|settings| tuning::fault(settings).is_none());
        let tuned = winner.and_then(|settings| {
            let tuning = settings.clone().into_iter().chain(self.target.tuning.clone()).collect();
            self.draft(graph, group, survey, &Target { tuning, ..self.target.clone() })
        });
        let Some((kernel, scalars, launch)) = tuned.or_else(|| self.draft(graph, group, survey, self.target)) else {
            let cause = format!("kernel {name} needs more threads or workgroup memory than the target has");
            return Err(Error::Unsupported(vec![cause]));
        };
        self.program.plan.kernels.push(KernelInfo {
            name,
            buffers: kernel.buffers.len(),
            scalars: kernel.scalars,
            threads: kernel.threads,
            subgroup: kernel.uses_subgroups().then_some(self.target.subgroup),
        });
        self.program.kernels.push(kernel);
        self.program.tunables.push(Tunable { template: group.template.name(), key });
        Ok(Written { number, scalars, launch })
    }

    /// The bytes that a group moves. Of a gather's table and of a cache, only what it writes can be told in advance.
    fn traffic(&self, graph: &FunctionGraph, group: &Group, survey: &Survey) -> Dim {
        let is_indexed = |value: Value| {
            survey.nodes.iter().map(|&node| &graph.nodes()[node]).any(|node| match node.op() {
                Op::Gather => node.operands()[0] == value,
                Op::CachedAttention { .. } => node.operands()[1..3].contains(&value),
                _ => false,
            })
        };
        let size = |&value: &Value| match constant_of(graph, value).and_then(|id| self.layouts.get(&id)) {
            Some(layout) => (layout.bytes() as i64).into(),
            None => bytes(graph.ty(value)),
        };
        let written = group.branches.iter().map(|branch| bytes(graph.ty(branch.sink.source(graph))));
        survey.reads.iter().filter(|&&value| !is_indexed(value)).map(size).chain(written).sum()
    }

    pub(crate) fn entry(&mut self, graph: &FunctionGraph) -> Result<(), Error> {
        let (groups, stored) = fuse(graph, self.target);
        let (places, mut sizes) = self.places(graph, &stored);
        let mut dispatches = Vec::new();
        for group in groups.iter().filter(|group| !writes_nothing(graph, group)) {
            let survey =
                Survey::of(graph, &stored, group, |value| self.layouts.get(&constant_of(graph, value)?).cloned());
            if !self.written.contains_key(&survey.signature) {
                let written = self.write_kernel(graph, group, &survey)?;
                self.written.insert(survey.signature.clone(), written);
            }
            let Written { number, scalars, launch } = self.written[&survey.signature].clone();
            let name = step_name(graph, group, &survey);
            let mut writes: Vec<_> =
                group.branches.iter().map(|branch| places[&branch.sink.destination(graph)]).collect();
            for (region, bytes) in launch.scratch {
                writes.push(if region == Region::Registers {
                    sizes.push(bytes);
                    Place::Working(sizes.len() - 1)
                } else {
                    Place::Lasting(self.add_buffer(&name, region, bytes))
                });
            }
            let bytes = self.traffic(graph, group, &survey);
            let step =
                Step { name, kernel: number, buffers: vec![], scalars, groups: launch.groups, barrier: false, bytes };
            dispatches.push(Dispatch { step, reads: survey.reads.iter().map(|value| places[value]).collect(), writes });
        }
        self.chain(graph, &places, sizes, dispatches);
        Ok(())
    }

    /// Orders the dispatches, gives working memory its buffers, and adds the entry.
    fn chain(
        &mut self,
        graph: &FunctionGraph,
        places: &HashMap<Value, Place>,
        sizes: Vec<Dim>,
        dispatches: Vec<Dispatch>,
    ) {
        let levels = levels(dispatches.iter().map(|dispatch| (&dispatch.reads[..], &dispatch.writes[..])));
        let mut lifetimes: Vec<_> =
            sizes.into_iter().map(|bytes| Lifetime { bytes, first: usize::MAX, last: 0 }).collect();
        let mut touch = |place: &Place, level: usize| {
            if let Place::Working(number) = *place {
                let lifetime = &mut lifetimes[number];
                (lifetime.first, lifetime.last) = (lifetime.first.min(level), lifetime.last.max(level));
            }
        };
        graph.inputs().iter().for_each(|(_, input)| touch(&places[input], 0));
        graph.outputs().iter().for_each(|(_, output)| touch(&places[output], usize::MAX));
        for (dispatch, &level) in dispatches.iter().zip(&levels) {
            dispatch.reads.iter().chain(&dispatch.writes).for_each(|place| touch(place, level));
        }

        let (sizes, homes) = share_buffers(&lifetimes);
        let first = self.program.plan.buffers.len();
        for (number, bytes) in sizes.into_iter().enumerate() {
            self.add_buffer(&format!("{}.{number}", graph.name()), Region::Registers, bytes);
        }
        let buffer = |place: &Place| match *place {
            Place::Lasting(buffer) => buffer,
            Place::Working(number) => first + homes[number],
        };
        let port = |(name, value): &(String, Value)| {
            let ty = graph.ty(*value);
            Port { name: name.clone(), dtype: ty.dtype(), shape: ty.shape().to_vec(), buffer: buffer(&places[value]) }
        };

        let mut ordered: Vec<_> = levels.into_iter().zip(dispatches).collect();
        ordered.sort_by_key(|(level, _)| *level);
        let mut previous = 0;
        let step = |(level, Dispatch { step, reads, writes })| {
            let barrier = std::mem::replace(&mut previous, level) != level;
            Step { buffers: reads.iter().chain(&writes).map(buffer).collect(), barrier, ..step }
        };
        self.program.plan.entries.push(Entry {
            name: graph.name().into(),
            inputs: graph.inputs().iter().map(port).collect(),
            outputs: graph.outputs().iter().map(port).collect(),
            steps: ordered.into_iter().map(step).collect(),
            conditions: vec![],
        });
    }
}

fn writes_nothing(graph: &FunctionGraph, group: &Group) -> bool {
    group.branches.iter().all(|branch| graph.ty(branch.sink.source(graph)).elements().as_const() == Some(0))
}

/// As `blk.0.ffn_gate: rms_norm matmul silu mul`.
fn step_name(graph: &FunctionGraph, group: &Group, survey: &Survey) -> String {
    let first = &group.branches[0];
    let origin = graph.nodes()[first.anchors.first().copied().unwrap_or(first.sink.node())].origin();
    let mut ops = Vec::new();
    for op in survey.nodes.iter().map(|&node| graph.nodes()[node].op()) {
        if !matches!(op, Op::Reshape(_) | Op::Broadcast(_) | Op::Literal(..)) && !ops.contains(&op.name()) {
            ops.push(op.name());
        }
    }
    let ops = if ops.is_empty() { "copy".into() } else { ops.join(" ") };
    if origin.is_empty() { ops } else { format!("{origin}: {ops}") }
}
