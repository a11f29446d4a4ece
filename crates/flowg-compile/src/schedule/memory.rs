//! Orders each block's groups, and gives every stored value a buffer.

use std::collections::HashMap;

use flowg_ir::passes::{Exposed, expose_effects};
use flowg_ir::{DType, Dim, FunctionGraph, Module, Op, State, StateId, Type, Value};

use super::conditions::{conditions, of_any_device};
use super::flatten::{Flow, flatten, has_control};
use super::levels::{Lifetime, levels, share_buffers};
use super::{Block, Exit, Group, Observer, Routine, Schedule, Task, Template, natural, result_of};
use crate::element::scalarize;
use crate::fuse::{Form, Storage, Survey, fit_halves, fuse, storage_of_values};
use crate::{Buffer, Effects, Error, Port, Region, Target, error, passes};

/// The steps between the passes on functions and those on blocks, which change a function's ports.
pub(super) const EXPOSE_EFFECTS: &str = "expose-effects";
pub(super) const FLATTEN: &str = "flatten";

pub(crate) fn bytes(ty: &Type) -> Dim {
    ty.elements() * ty.dtype().bytes() as i64
}

/// Where a stored value lies.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    /// In this buffer.
    Lasting(usize),
    /// In working memory that has no buffer yet; the number is that of its [`Lifetime`].
    Working(usize),
}

pub(super) struct Planner<'a> {
    pub(super) schedule: Schedule,
    target: &'a Target,
    observer: &'a Observer<'a>,
    /// State slots from this one on only carry values between blocks.
    first_working_slot: usize,
    /// The place of each constant and state slot, by the operation that names it.
    named: HashMap<Op, Place>,
    /// Of the routine at hand.
    lifetimes: Vec<Lifetime>,
}

impl<'a> Planner<'a> {
    pub(super) fn new(module: &Module, target: &'a Target, observer: &'a Observer<'a>) -> Self {
        let (buffers, constants, routines, named, lifetimes) = Default::default();
        let schedule = Schedule { module: module.clone(), buffers, constants, routines };
        Self { schedule, target, observer, first_working_slot: module.states().len(), named, lifetimes }
    }

    fn buffer(&mut self, name: &str, region: Region, bytes: Dim) -> Place {
        self.schedule.buffers.push(Buffer { name: name.into(), region, bytes });
        Place::Lasting(self.schedule.buffers.len() - 1)
    }

    fn working(&mut self, ty: &Type) -> Place {
        self.lifetimes.push(Lifetime { bytes: bytes(ty), first: usize::MAX, last: 0 });
        Place::Working(self.lifetimes.len() - 1)
    }

    fn named(&mut self, op: &Op) -> Place {
        if !self.named.contains_key(op) {
            let module = self.schedule.module.clone();
            let place = match *op {
                Op::Constant(id) => {
                    self.schedule.constants.insert(self.schedule.buffers.len(), id);
                    self.buffer(module.constant(id).name(), Region::Heap, module.constant(id).data().len().into())
                }
                Op::State(id) if id.index() >= self.first_working_slot => self.working(module.state(id).ty()),
                Op::State(id) => {
                    let state = module.state(id);
                    let region = match state.name() {
                        name if self.target.mapped_state && name.starts_with(State::METRICS) => Region::Metrics,
                        name if self.target.mapped_state && name.starts_with(State::CONTROL) => Region::Control,
                        _ => Region::Globals,
                    };
                    self.buffer(state.name(), region, bytes(state.ty()))
                }
                _ => unreachable!("only constants and state have names"),
            };
            self.named.insert(op.clone(), place);
        }
        self.named[op]
    }

    /// Gives memory to the slots that no function names, but that the host or a later module may want.
    pub(super) fn declare_lasting_slots(&mut self) {
        let module = self.schedule.module.clone();
        for id in module.state_ids().take(self.first_working_slot) {
            if [State::METRICS, State::CONTROL, State::KEPT]
                .iter()
                .any(|kind| module.state(id).name().starts_with(kind))
            {
                self.slot(id);
            }
        }
    }

    fn touch(&mut self, place: Place, level: usize) {
        if let Place::Working(number) = place {
            let lifetime = &mut self.lifetimes[number];
            (lifetime.first, lifetime.last) = (lifetime.first.min(level), lifetime.last.max(level));
        }
    }

    /// By [`Value::index`], the place of each stored value.
    fn places(&mut self, graph: &FunctionGraph, stored: &[bool], storage: &[Storage]) -> Vec<Option<Place>> {
        let mut places = vec![None; graph.value_count()];
        graph.inputs().iter().for_each(|&(_, input)| places[input.index()] = Some(self.working(graph.ty(input))));
        for node in graph.nodes().iter().filter(|node| stored[result_of(node).index()]) {
            let first = if let Op::Custom(_) | Op::Map { .. } = node.op() { 0 } else { node.results().len() - 1 };
            for (number, &result) in node.results().iter().enumerate().skip(first) {
                places[result.index()] = match node.op() {
                    Op::Constant(_) | Op::State(_) => Some(self.named(node.op())),
                    Op::Map { targets, .. } if number < *targets => places[node.operands()[number].index()],
                    _ if node.updates_state() => places[node.operands()[0].index()],
                    _ if let Storage::Twice(_) = storage[result.index()] => {
                        Some(self.working(&Type::new(DType::F16, [graph.ty(result).elements() * 3])))
                    }
                    _ => Some(self.working(graph.ty(result))),
                };
            }
        }
        places
    }

    /// The tasks of a block whose levels start at `first`, and the places of its values.
    fn tasks(
        &mut self,
        graph: &FunctionGraph,
        fit_halves: &[bool],
        storage: &[Storage],
        first: usize,
    ) -> Result<(Vec<Task>, Vec<Option<Place>>), Error> {
        let (mut groups, stored) = fuse(graph, self.target);
        groups.retain(|group| !writes_nothing(graph, group));
        let places = self.places(graph, &stored, storage);
        let place = |value: &Value| places[value.index()].expect("groups read and write stored values");
        let (mut tasks, mut accesses) = (Vec::new(), Vec::<(Vec<_>, Vec<_>)>::new());
        for mut group in groups {
            if group.template == Template::Each {
                let number = group.branches[0].sink.node();
                let node = &graph.nodes()[number];
                let types: Vec<_> = node.operands().iter().map(|&operand| graph.ty(operand)).collect();
                let refuse = |cause| Error::Unsupported(vec![format!("{}: {cause}", error::place(graph, number))]);
                group.code = Some(scalarize(&self.schedule.module, node.op(), &types).map_err(refuse)?.into());
            }
            group.input_fits = group.template == Template::TileMatmul
                && fit_halves[graph.nodes()[group.branches[0].anchors[0]].operands()[0].index()];
            let survey = Survey::of(graph, &stored, &group, |_| Form::Dense(Storage::Plain));
            let writes = group.destinations(graph).iter().map(place).collect();
            accesses.push((survey.reads.iter().map(place).collect(), writes));
            let name = task_name(graph, &group, &survey.nodes);
            let replaced = group.replaced(graph).filter(|_| survey.reads_replaced());
            let reads = survey.reads.into_iter().chain(replaced).collect();
            tasks.push(Task { name, group, nodes: survey.nodes, reads, level: 0 });
        }
        let levels = levels(accesses.iter().map(|(reads, writes)| (&reads[..], &writes[..])));
        for ((task, (reads, writes)), level) in tasks.iter_mut().zip(&accesses).zip(levels) {
            task.level = first + level;
            reads.iter().chain(writes).for_each(|&place| self.touch(place, task.level));
        }
        tasks.sort_by_key(|task| task.level);
        Ok((tasks, places))
    }

    /// A function after the passes that see it whole, its effects, and its blocks if it has several.
    fn prepared(&mut self, function: &FunctionGraph) -> Result<(FunctionGraph, Effects, Option<Flow>), Error> {
        let module = &mut self.schedule.module;
        let function = passes::on_functions(self.target).after_each(self.observer).run_on(module, function)?;
        let Exposed { function, takes_entropy, assertions, .. } = expose_effects(module, &function)?;
        (self.observer)(EXPOSE_EFFECTS, module, &function);
        let flow = has_control(&function).then(|| flatten(module, &function)).transpose()?;
        match &flow {
            Some(flow) => flow.blocks.iter().for_each(|(block, _)| (self.observer)(FLATTEN, module, block)),
            None => (self.observer)(FLATTEN, module, &function),
        }
        Ok((function, Effects { entropy: takes_entropy, assertions }, flow))
    }

    pub(super) fn routine(&mut self, function: &FunctionGraph) -> Result<(), Error> {
        let (function, effects, flow) = self.prepared(function)?;
        let function = &function;
        let given: Vec<_> = match &flow {
            Some(flow) => flow.blocks.iter().map(|(graph, exit)| (graph, exit.clone())).collect(),
            None => vec![(function, Exit::End)],
        };
        let mut routine = Routine { name: function.name().into(), effects, ..Routine::default() };
        for (symbol, bound) in function.measured() {
            routine.measured.push((symbol.into(), natural(routine.most(bound))));
        }

        // A block's exit has a level of its own, after those of its tasks.
        let (mut places, mut starts) = (Vec::new(), vec![0]);
        let mut passes = passes::on_blocks(self.target).after_each(self.observer);
        for (number, (graph, exit)) in given.iter().enumerate() {
            let simplified = passes.run_on(&mut self.schedule.module, graph)?;
            let fit_halves = fit_halves(&self.schedule.module, &simplified, self.target);
            let storage = storage_of_values(&self.schedule.module, &simplified, &fit_halves, self.target);
            let (tasks, block_places) = self.tasks(&simplified, &fit_halves, &storage, starts[number])?;
            let end = tasks.last().map_or(starts[number], |task| task.level + 1);
            if let Exit::Branch { flag: slot, .. } | Exit::Measure { count: slot, .. } = *exit {
                let place = self.slot(slot);
                self.touch(place, end);
            }
            let required = conditions([*graph, &simplified], of_any_device)?;
            routine.blocks.push(Block {
                storage,
                graph: simplified,
                buffers: vec![],
                tasks,
                conditions: vec![],
                exit: Exit::End,
            });
            routine.require(number, required, number == 0);
            places.push(block_places);
            starts.push(end + 1);
        }
        let [inputs, outputs] = match &flow {
            Some(flow) => {
                [&flow.inputs, &flow.outputs].map(|slots| slots.iter().map(|&slot| self.slot(slot)).collect())
            }
            None => [routine.blocks[0].graph.inputs(), routine.blocks[0].graph.outputs()]
                .map(|ports| ports.iter().filter_map(|(_, value)| places[0][value.index()]).collect::<Vec<_>>()),
        };
        inputs.iter().for_each(|&place| self.touch(place, 0));
        outputs.iter().for_each(|&place| self.touch(place, usize::MAX));
        if let Some(Flow { loops, .. }) = &flow {
            routine.loops = loops.iter().map(|own| own.bounded(&routine)).collect();
            self.keep_through(loops.iter().map(|own| [starts[own.blocks.start], starts[own.blocks.end] - 1]).collect());
        }

        let buffer = self.share_buffers(&routine);
        let ports = |ports: &[(String, Value)], places: Vec<Place>| {
            let port = |((name, value), place): (&(String, Value), _)| {
                let ty = function.ty(*value);
                Port { name: name.clone(), dtype: ty.dtype(), shape: ty.shape().to_vec(), buffer: buffer(place) }
            };
            ports.iter().zip(places).map(port).collect()
        };
        (routine.inputs, routine.outputs) = (ports(function.inputs(), inputs), ports(function.outputs(), outputs));
        for ((block, places), (_, exit)) in routine.blocks.iter_mut().zip(places).zip(given) {
            block.buffers = places.into_iter().map(|place| place.map(&buffer)).collect();
            block.exit = match exit {
                Exit::End => Exit::End,
                Exit::Jump(next) => Exit::Jump(next),
                Exit::Branch { flag, then, otherwise } => {
                    Exit::Branch { flag: buffer(self.slot(flag)), then, otherwise }
                }
                Exit::Measure { count, symbol, next } => {
                    Exit::Measure { count: buffer(self.slot(count)), symbol, next }
                }
            };
        }
        self.named.retain(|_, place| matches!(place, Place::Lasting(_)));
        self.schedule.routines.push(routine);
        Ok(())
    }

    fn slot(&mut self, slot: StateId) -> Place {
        self.named(&Op::State(slot))
    }

    /// Keeps each slot that a loop touches for all of that loop's levels.
    fn keep_through(&mut self, loops: Vec<[usize; 2]>) {
        let around = |level: usize| {
            loops.get(loops.partition_point(|&[_, last]| last < level)).filter(|[first, _]| *first <= level)
        };
        // A value that passes between blocks may be needed in the next iteration; any other dies in its block.
        for (op, place) in &self.named {
            if let (Op::State(_), &Place::Working(number)) = (op, place) {
                let lifetime = &mut self.lifetimes[number];
                lifetime.first = around(lifetime.first).map_or(lifetime.first, |levels| levels[0]);
                lifetime.last = around(lifetime.last).map_or(lifetime.last, |levels| levels[1]);
            }
        }
    }

    /// Adds the routine's working memory to the buffers, and tells the buffer of each place.
    fn share_buffers(&mut self, routine: &Routine) -> impl Fn(Place) -> usize + use<> {
        self.lifetimes.iter_mut().for_each(|lifetime| lifetime.bytes = routine.most(&lifetime.bytes));
        let (sizes, homes) = share_buffers(&std::mem::take(&mut self.lifetimes));
        let first = self.schedule.buffers.len();
        for (number, bytes) in sizes.into_iter().enumerate() {
            self.buffer(&format!("{}.{number}", routine.name), Region::Registers, bytes);
        }
        move |place| match place {
            Place::Lasting(buffer) => buffer,
            Place::Working(number) => first + homes[number],
        }
    }
}

fn writes_nothing(graph: &FunctionGraph, group: &Group) -> bool {
    !group.template.writes_all_results()
        && group.branches.iter().all(|branch| graph.ty(branch.sink.source(graph)).elements().as_const() == Some(0))
}

fn task_name(graph: &FunctionGraph, group: &Group, nodes: &[usize]) -> String {
    let first = &group.branches[0];
    let origin = graph.nodes()[first.anchors.first().copied().unwrap_or(first.sink.node())].origin();
    let mut ops = Vec::new();
    for op in nodes.iter().map(|&node| graph.nodes()[node].op()) {
        let name = if let Op::Custom(custom) = op { custom.name() } else { op.name() };
        if !matches!(op, Op::Reshape(_) | Op::Broadcast(_) | Op::Literal(..)) && !ops.contains(&name) {
            ops.push(name);
        }
    }
    let ops = if ops.is_empty() { "copy".into() } else { ops.join(" ") };
    if origin.is_empty() { ops } else { format!("{origin}: {ops}") }
}
