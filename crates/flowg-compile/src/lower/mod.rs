//! Turns a schedule's tasks into a plan's kernels and steps.

mod control;
mod custom;
mod program;
mod support;

use std::ops::Range;
use std::sync::Arc;

use flowg_ir::{ConstId, CustomOp, Dim, ExpertMatMul, FunctionGraph, Op, Precision, Value};
use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use control::{Arguments, control_steps, entrances};
pub use program::{Program, checked_schedule, compile};
pub use support::node_refusal;

use crate::claims::{Template, is_linear, is_routed};
use crate::fuse::{Form, Group, Signature, Survey};
use crate::kernel::{Access, Builder, Kernel};
use crate::schedule::{Block, Lifetime, Loop, Routine, Schedule, Task, natural, share_buffers};
use crate::templates::{self, Fused, Launch, Leaf};
use crate::tuning::{self, Tunable};
use crate::weights::Layout;
use crate::{Buffer, Contents, Entry, Error, KernelInfo, Region, Repeat, Steering, Step, Target};

/// A kernel, and what its steps have in common.
#[derive(Clone)]
struct Written {
    number: usize,
    scalars: Vec<Dim>,
    launch: Launch,
    /// Whether it loads its scalars, since some are measured.
    loads_scalars: bool,
}

/// An entry being written.
struct EntryWriter<'a> {
    routine: &'a Routine,
    steps: Vec<Step>,
    /// The control buffer, if there is more than one block.
    control: Option<usize>,
    /// Working memory that templates ask for, and the steps and the argument that each goes to.
    scratch: Vec<(Lifetime, (Range<usize>, usize))>,
}

pub(crate) struct Lowering<'a> {
    target: &'a Target,
    layouts: HashMap<ConstId, Layout>,
    /// One for each pass.
    written: HashMap<Signature, Vec<Written>>,
    /// The numbers of the kernels that no template wrote.
    fixed_kernels: Vec<usize>,
    customs: HashMap<Arc<CustomOp>, usize>,
    program: Program,
}

fn constant_of(graph: &FunctionGraph, value: Value) -> Option<ConstId> {
    graph.producer(value).and_then(|node| if let Op::Constant(id) = node.op() { Some(*id) } else { None })
}

/// Loops as spans of steps, given the first step of each block.
fn repeats(loops: &[Loop], starts: &[usize]) -> Vec<Repeat> {
    let repeat = |Loop { blocks, times, inner }: &Loop| Repeat {
        steps: starts[blocks.start]..starts[blocks.end],
        times: times.clone(),
        positions: blocks.start as u32..blocks.end as u32,
        inner: repeats(inner, starts),
    };
    loops.iter().map(repeat).collect()
}

impl<'a> Lowering<'a> {
    /// Constants have one layout for all entries: packed if they are encoded or any entry multiplies by them.
    pub(crate) fn new(schedule: &Schedule, target: &'a Target) -> Result<Self, Error> {
        let (module, blocks) = (&schedule.module, || schedule.routines.iter().flat_map(|routine| &routine.blocks));
        let nodes = || blocks().flat_map(|Block { graph, .. }| graph.nodes().iter().map(move |node| (graph, node)));
        let mut exact = HashSet::default();
        for (graph, node) in nodes() {
            let rounds = matches!(
                node.op(),
                Op::MatMul { precision: Precision::Reduced, .. }
                    | Op::ExpertMatMul(ExpertMatMul { precision: Precision::Reduced, .. })
            );
            exact.extend(node.operands().iter().filter(|_| !rounds).filter_map(|&operand| constant_of(graph, operand)));
        }
        let mut layouts = HashMap::default();
        for (graph, node) in nodes() {
            let packed = match node.op() {
                Op::Constant(id) if module.constant(*id).codec().is_some() => Some(*id),
                _ if is_linear(graph, node) || is_routed(graph, node) => constant_of(graph, node.operands()[1]),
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
        program.plan.buffers = schedule.buffers.clone();
        for (&buffer, id) in &schedule.constants {
            let data = module.constant(*id).data().clone();
            let contents = match layouts.get(id) {
                Some(layout) => Contents::packed(data, layout.clone()),
                None => Contents::raw(data),
            };
            program.plan.buffers[buffer].bytes = contents.len().into();
            program.contents.insert(buffer, contents);
        }
        Ok(Self {
            target,
            layouts,
            written: HashMap::default(),
            fixed_kernels: vec![],
            customs: HashMap::default(),
            program,
        })
    }

    pub(crate) fn finish(self) -> Program {
        self.program
    }

    fn add_buffer(&mut self, name: &str, region: Region, bytes: Dim) -> usize {
        self.program.plan.buffers.push(Buffer { name: name.into(), region, bytes });
        self.program.plan.buffers.len() - 1
    }

    /// A group's kernel, its scalar arguments and its launch, unless it needs more than the target has.
    fn kernel(
        &self,
        block: &Block,
        group: &Group,
        survey: &Survey,
        target: &Target,
        pass: usize,
    ) -> Option<(Kernel, Vec<Dim>, Launch)> {
        let (graph, destinations) = (&block.graph, group.destinations(&block.graph));
        let is_packed = |&value: &Value| constant_of(graph, value).is_some_and(|id| self.layouts.contains_key(&id));
        let reads = survey.reads.iter().map(|value| if is_packed(value) { Access::Constant } else { Access::Read });
        let accesses = reads.chain(destinations.iter().map(|_| Access::Write)).collect();
        let mut k = Builder::new(accesses, self.target.subgroup);
        k.packs = target.vector_unit;
        let leaf = |(&value, buffer): (&Value, usize)| {
            let layout = constant_of(graph, value).and_then(|id| self.layouts.get(&id));
            (value, Leaf { buffer, layout, storage: block.storage[value.index()] })
        };
        let reads = survey.reads.iter().chain(&group.replaced(graph)).zip(0..).map(leaf).collect();
        let writes = destinations.iter().zip(survey.reads.len()..).map(leaf).collect();
        let mut fused = Fused::new(&k, target, graph, group, reads, writes);
        fused.pass = pass;
        let launch = templates::write(&fused);
        let scalars = fused.into_scalars();
        let kernel = k.finish();

        let fits = kernel.shared_bytes() <= target.shared_bytes && kernel.threads <= target.max_threads;
        fits.then_some((kernel, scalars, launch))
    }

    fn add_kernel(&mut self, kernel: Kernel, tunable: Tunable) -> usize {
        debug_assert_eq!(kernel.verify(), Ok(()), "{kernel}");
        let number = self.program.kernels.len();
        self.program.plan.kernels.push(KernelInfo {
            name: format!("{}_{number}", tunable.template),
            buffers: kernel.buffers.len(),
            scalars: kernel.scalars,
            threads: kernel.threads,
            subgroup: kernel.uses_subgroups().then_some(self.target.subgroup),
            shared_bytes: kernel.shared_bytes(),
            descriptors: kernel.foreign.is_some(),
        });
        self.program.kernels.push(kernel);
        self.program.tunables.push(tunable);
        number
    }

    /// Writes, on all cores, each kernel that these tasks need and that no earlier one did.
    fn write_kernels(&mut self, routine: &Routine, block: &Block, surveys: &[Survey]) -> Result<(), Error> {
        let is_measured = |scalars: &[Dim]| scalars.iter().any(|scalar| routine.is_measured(scalar));
        let mut seen = HashSet::default();
        let is_new = |(_, Survey { signature, .. }): &(_, &Survey)| {
            // Another function may be given the symbol that this one measures.
            let differs = |written: &Written| written.loads_scalars != is_measured(&written.scalars);
            self.written.get(signature).is_none_or(|passes| passes.iter().any(differs))
        };
        let new = block.tasks.iter().zip(surveys).filter(is_new).filter(|(_, survey)| seen.insert(&survey.signature));
        let new: Vec<_> = new.collect();
        let write = |&(task, survey): &(&Task, &Survey)| {
            let (key, passes) = (survey.key(self.target), templates::dispatches(&block.graph, &task.group));
            let attempt = |target: &Target| -> Option<Vec<_>> {
                (0..passes).map(|pass| self.kernel(block, &task.group, survey, target, pass)).collect()
            };
            let winner = self.target.winners.get(&key).filter(|settings| tuning::fault(settings).is_none());
            let tuned = winner.map(|settings| {
                let tuning = settings.clone().into_iter().chain(self.target.tuning.clone()).collect();
                Target { tuning, ..self.target.clone() }
            });
            (tuned.as_ref().and_then(attempt).or_else(|| attempt(self.target)), key)
        };
        for ((task, survey), (attempt, key)) in new.iter().zip(new.par_iter().map(write).collect::<Vec<_>>()) {
            let Some(passes) = attempt else {
                let cause = format!("{:?} needs more threads or workgroup memory than the target has", task.name);
                return Err(Error::Unsupported(vec![cause]));
            };
            let add = |(mut kernel, scalars, launch): (Kernel, Vec<Dim>, _)| {
                let loads_scalars = is_measured(&scalars);
                if loads_scalars {
                    kernel.load_scalars();
                }
                let number =
                    self.add_kernel(kernel, Tunable { template: task.group.template.name(), key: key.clone() });
                Written { number, scalars, launch, loads_scalars }
            };
            let passes = passes.into_iter().map(add).collect();
            self.written.insert(survey.signature.clone(), passes);
        }
        Ok(())
    }

    /// Adds a block's steps. With `arguments` they are indirect, and what they read of the control buffer goes there.
    fn block(
        &mut self,
        writer: &mut EntryWriter<'_>,
        block: &Block,
        mut arguments: Option<&mut Arguments>,
    ) -> Result<(), Error> {
        let (graph, routine) = (&block.graph, writer.routine);
        let stored: Vec<_> = block.buffers.iter().map(Option::is_some).collect();
        let mut previous = arguments.is_none().then_some(0);
        let form = |value: Value| match constant_of(graph, value).and_then(|id| self.layouts.get(&id)) {
            Some(layout) => Form::Packed(layout.clone()),
            None => Form::Dense(block.storage[value.index()]),
        };
        let surveys: Vec<_> =
            block.tasks.par_iter().map(|task| Survey::of(graph, &stored, &task.group, form)).collect();
        self.write_kernels(routine, block, &surveys)?;
        for (task, survey) in block.tasks.iter().zip(surveys) {
            let mut steps = match task.group.template {
                Template::Custom => self.custom(writer, block, task)?,
                _ => self.passes(writer, block, task, &survey, arguments.as_deref_mut()),
            };
            steps[0].barrier |= previous.replace(task.level) != Some(task.level);
            for mut step in steps {
                if let Some(arguments) = &mut arguments {
                    step.groups = step.groups.map(natural);
                    step.indirect = Some(arguments.find_or_add(&step.groups));
                }
                (step.groups, step.bytes) = (step.groups.map(|count| routine.most(&count)), routine.most(&step.bytes));
                writer.steps.push(step);
            }
        }
        Ok(())
    }

    /// The steps of a task whose kernels are written. They are about to follow those written so far.
    fn passes(
        &mut self,
        writer: &mut EntryWriter<'_>,
        block: &Block,
        task: &Task,
        survey: &Survey,
        mut arguments: Option<&mut Arguments>,
    ) -> Vec<Step> {
        let (graph, passes) = (&block.graph, self.written[&survey.signature].clone());
        let values = survey.reads.iter().copied().chain(task.group.destinations(graph));
        let mut buffers: Vec<_> = values.filter_map(|value| block.buffers[value.index()]).collect();
        for (region, bytes) in &passes[0].launch.scratch {
            let bytes = writer.routine.most(bytes);
            buffers.push(if *region == Region::Registers {
                let lifetime = Lifetime { bytes, first: task.level, last: task.level };
                writer.scratch.push((lifetime, (writer.steps.len()..writer.steps.len() + passes.len(), buffers.len())));
                usize::MAX
            } else {
                self.add_buffer(&task.name, *region, bytes)
            });
        }
        let work = task.work(graph, |value| Some(self.layouts.get(&constant_of(graph, value)?)?.bytes()));
        let [bytes, operations] = [work.bytes, work.operations].map(|all| all.floor_div(&passes.len().into()));
        let step = |(pass, Written { number, scalars, launch, loads_scalars })| {
            let mut step = Step::new(task.name.clone(), number, buffers.clone(), launch.groups);
            (step.barrier, step.bytes) = (pass > 0, bytes.clone());
            (step.operations, step.per_key) = (writer.routine.most(&operations), work.per_key.clone());
            step.scalars = if arguments.is_some() { scalars.into_iter().map(natural).collect() } else { scalars };
            if let Some(arguments) = arguments.as_mut().filter(|_| loads_scalars) {
                step.buffers.extend(writer.control);
                step.scalars = vec![arguments.find_or_add(&step.scalars).into()];
            }
            step
        };
        passes.into_iter().enumerate().map(step).collect()
    }

    /// Adds the blocks after the first, each behind its control kernels.
    fn controlled(&mut self, writer: &mut EntryWriter<'_>) -> Result<Steering, Error> {
        let routine = writer.routine;
        let buffer = *writer.control.insert(self.add_buffer("control", Region::Control, 0.into()));
        let (mut starts, mut faults, mut words) = (vec![0], Vec::new(), 0);
        for (number, (block, entrances)) in routine.blocks.iter().zip(entrances(routine)).enumerate().skip(1) {
            let (start, first_scratch) = (*starts.push_mut(writer.steps.len()), writer.scratch.len());
            let mut arguments = Arguments::new(routine);
            self.block(writer, block, Some(&mut arguments))?;
            let control = control_steps(routine, number, &entrances, &arguments, faults.len());
            faults.extend(block.conditions.iter().map(|condition| condition.fault.clone()));
            words = words.max(arguments.end());
            for (_, (steps, _)) in &mut writer.scratch[first_scratch..] {
                *steps = steps.start + control.len()..steps.end + control.len();
            }
            let step = |control::ControlStep { kernel, buffers, scalars, barrier }| {
                let (kernel, buffers) = (self.fixed_kernel(kernel, "control"), [vec![buffer], buffers].concat());
                Step { barrier, scalars, ..Step::new("control".into(), kernel, buffers, [1; 3].map(Dim::from)) }
            };
            writer.steps.splice(start..start, control.into_iter().map(step).collect::<Vec<_>>());
        }
        self.program.plan.buffers[buffer].bytes = (4 * words).into();
        Ok(Steering {
            buffer,
            end: routine.blocks.len() as u32 - 1,
            resume: starts[1],
            measured: routine.measured.iter().map(|(symbol, _)| symbol.clone()).collect(),
            repeats: repeats(&routine.loops, &starts),
            faults,
        })
    }

    pub(crate) fn entry(&mut self, routine: &Routine) -> Result<(), Error> {
        let mut writer = EntryWriter { routine, steps: vec![], control: None, scratch: vec![] };
        self.block(&mut writer, &routine.blocks[0], None)?;
        let steering = (routine.blocks.len() > 1).then(|| self.controlled(&mut writer)).transpose()?;

        let (lifetimes, users): (Vec<_>, Vec<_>) = writer.scratch.into_iter().unzip();
        let ((sizes, homes), first) = (share_buffers(&lifetimes), self.program.plan.buffers.len());
        for (number, bytes) in sizes.into_iter().enumerate() {
            self.add_buffer(&format!("{}.scratch.{number}", routine.name), Region::Registers, bytes);
        }
        for ((steps, argument), home) in users.into_iter().zip(homes) {
            writer.steps[steps].iter_mut().for_each(|step| step.buffers[argument] = first + home);
        }
        self.program.plan.entries.push(Entry {
            name: routine.name.clone(),
            inputs: routine.inputs.clone(),
            outputs: routine.outputs.clone(),
            effects: routine.effects.clone(),
            steps: writer.steps,
            conditions: routine.conditions.clone(),
            steering,
        });
        Ok(())
    }
}
