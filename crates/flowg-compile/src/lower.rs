//! Turns an outline's tasks into a plan's kernels and steps.

mod custom;

use std::ops::Range;
use std::sync::Arc;

use flowg_ir::{ConstId, CustomOp, Dim, FunctionGraph, Op, Precision, Value};
use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use crate::fuse::Group;
use crate::kernel::{Access, Builder, Kernel};
use crate::outline::schedule::{Lifetime, share_buffers};
use crate::outline::{Block, Outline, Routine, Task, natural};
use crate::signature::{Signature, Survey};
use crate::steer::{Arguments, entrances, steer};
use crate::templates::{Fused, Launch, Leaf, Template, is_linear, is_routed};
use crate::tuning::{self, Tunable};
use crate::weights::Layout;
use crate::{Buffer, Contents, Entry, Error, KernelInfo, Program, Region, Repeat, Steering, Step, Target};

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
struct Chain<'a> {
    routine: &'a Routine,
    steps: Vec<Step>,
    /// The steering buffer, if there is more than one block.
    steering: Option<usize>,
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

impl<'a> Lowering<'a> {
    /// Constants have one layout for all entries: packed if they are encoded or any entry multiplies by them.
    pub(crate) fn new(outline: &Outline, target: &'a Target) -> Result<Self, Error> {
        let (module, blocks) = (&outline.module, || outline.routines.iter().flat_map(|routine| &routine.blocks));
        let nodes = || blocks().flat_map(|Block { graph, .. }| graph.nodes().iter().map(move |node| (graph, node)));
        let mut exact = HashSet::default();
        for (graph, node) in nodes() {
            let rounds = matches!(
                node.op(),
                Op::MatMul { precision: Precision::Reduced, .. } | Op::ExpertMatMul { precision: Precision::Reduced }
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
        program.plan.buffers = outline.buffers.clone();
        for (&buffer, id) in &outline.constants {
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
    fn draft(
        &self,
        graph: &FunctionGraph,
        group: &Group,
        survey: &Survey,
        target: &Target,
        pass: usize,
    ) -> Option<(Kernel, Vec<Dim>, Launch)> {
        let destinations = group.destinations(graph);
        let accesses = [vec![Access::Read; survey.reads.len()], vec![Access::Write; destinations.len()]].concat();
        let mut k = Builder::new(accesses, self.target.subgroup);
        k.packs = target.serial;
        let leaf = |(buffer, &value)| {
            (value, Leaf { buffer, layout: constant_of(graph, value).and_then(|id| self.layouts.get(&id)) })
        };
        let reads = survey.reads.iter().enumerate().map(leaf).collect();
        let writes = destinations.into_iter().zip(survey.reads.len()..).collect();
        let mut fused = Fused::new(&k, target, graph, group, reads, writes);
        fused.pass = pass;
        let launch = group.template.write(&fused);
        let scalars = fused.into_scalars();
        let kernel = k.finish();

        let fits = kernel.shared_bytes() <= target.shared_bytes && kernel.threads <= target.max_threads;
        fits.then_some((kernel, scalars, launch))
    }

    fn add_kernel(&mut self, kernel: Kernel, tunable: Tunable) -> usize {
        let number = self.program.kernels.len();
        self.program.plan.kernels.push(KernelInfo {
            name: format!("{}_{number}", tunable.template),
            buffers: kernel.buffers.len(),
            scalars: kernel.scalars,
            threads: kernel.threads,
            subgroup: kernel.uses_subgroups().then_some(self.target.subgroup),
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
            let (key, passes) = (survey.key(self.target), task.group.template.passes(&block.graph, &task.group));
            let draft = |target: &Target| -> Option<Vec<_>> {
                (0..passes).map(|pass| self.draft(&block.graph, &task.group, survey, target, pass)).collect()
            };
            let winner = self.target.winners.get(&key).filter(|settings| tuning::fault(settings).is_none());
            let tuned = winner.map(|settings| {
                let tuning = settings.clone().into_iter().chain(self.target.tuning.clone()).collect();
                Target { tuning, ..self.target.clone() }
            });
            (tuned.as_ref().and_then(draft).or_else(|| draft(self.target)), key)
        };
        for ((task, survey), (draft, key)) in new.iter().zip(new.par_iter().map(write).collect::<Vec<_>>()) {
            let Some(passes) = draft else {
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

    /// Adds a block's steps. With `arguments` they are indirect, and what they read of the steering buffer goes there.
    fn block(
        &mut self,
        chain: &mut Chain<'_>,
        block: &Block,
        mut arguments: Option<&mut Arguments>,
    ) -> Result<(), Error> {
        let (graph, routine) = (&block.graph, chain.routine);
        let stored: Vec<_> = block.buffers.iter().map(Option::is_some).collect();
        let mut previous = arguments.is_none().then_some(0);
        let layout = |value| self.layouts.get(&constant_of(graph, value)?).cloned();
        let surveys: Vec<_> =
            block.tasks.par_iter().map(|task| Survey::of(graph, &stored, &task.group, layout)).collect();
        self.write_kernels(routine, block, &surveys)?;
        for (task, survey) in block.tasks.iter().zip(surveys) {
            let mut steps = match task.group.template {
                Template::Custom => self.custom(chain, block, task)?,
                _ => self.passes(chain, block, task, &survey, arguments.as_deref_mut()),
            };
            steps[0].barrier |= previous.replace(task.level) != Some(task.level);
            for mut step in steps {
                if let Some(arguments) = &mut arguments {
                    step.groups = step.groups.map(natural);
                    step.indirect = Some(arguments.find_or_add(&step.groups));
                }
                (step.groups, step.bytes) = (step.groups.map(|count| routine.most(&count)), routine.most(&step.bytes));
                chain.steps.push(step);
            }
        }
        Ok(())
    }

    /// The steps of a task whose kernels are written. They are about to follow those of the chain.
    fn passes(
        &mut self,
        chain: &mut Chain<'_>,
        block: &Block,
        task: &Task,
        survey: &Survey,
        mut arguments: Option<&mut Arguments>,
    ) -> Vec<Step> {
        let (graph, passes) = (&block.graph, self.written[&survey.signature].clone());
        let values = survey.reads.iter().copied().chain(task.group.destinations(graph));
        let mut buffers: Vec<_> = values.filter_map(|value| block.buffers[value.index()]).collect();
        for (region, bytes) in &passes[0].launch.scratch {
            let bytes = chain.routine.most(bytes);
            buffers.push(if *region == Region::Registers {
                let lifetime = Lifetime { bytes, first: task.level, last: task.level };
                chain.scratch.push((lifetime, (chain.steps.len()..chain.steps.len() + passes.len(), buffers.len())));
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
            (step.operations, step.per_key) = (chain.routine.most(&operations), work.per_key.clone());
            step.scalars = if arguments.is_some() { scalars.into_iter().map(natural).collect() } else { scalars };
            if let Some(arguments) = arguments.as_mut().filter(|_| loads_scalars) {
                step.buffers.extend(chain.steering);
                step.scalars = vec![arguments.find_or_add(&step.scalars).into()];
            }
            step
        };
        passes.into_iter().enumerate().map(step).collect()
    }

    /// Adds the blocks after the first, each behind the step that steers it.
    fn steered(&mut self, chain: &mut Chain<'_>) -> Result<Steering, Error> {
        let routine = chain.routine;
        let buffer = *chain.steering.insert(self.add_buffer("steering", Region::Registers, 0.into()));
        let (mut starts, mut faults, mut words) = (vec![0], Vec::new(), 0);
        for (number, (block, entrances)) in routine.blocks.iter().zip(entrances(routine)).enumerate().skip(1) {
            let (start, mut arguments) = (*starts.push_mut(chain.steps.len()), Arguments::new(routine));
            chain.steps.push(Step {
                barrier: true,
                ..Step::new("steer".into(), usize::MAX, vec![buffer], [1; 3].map(Dim::from))
            });
            self.block(chain, block, Some(&mut arguments))?;
            let (kernel, flags, scalars) = steer(routine, number, &entrances, &arguments, faults.len());
            faults.extend(block.conditions.iter().map(|condition| condition.fault.clone()));
            words = words.max(arguments.end());
            let step = &mut chain.steps[start];
            step.kernel = self.fixed_kernel(kernel, "steer");
            step.buffers.extend(flags);
            step.scalars = scalars;
        }
        self.program.plan.buffers[buffer].bytes = (4 * words).into();
        let repeat = |(blocks, times): &(Range<usize>, Dim)| Repeat {
            steps: starts[blocks.start]..starts[blocks.end],
            times: times.clone(),
        };
        Ok(Steering {
            buffer,
            end: routine.blocks.len() as u32 - 1,
            resume: starts[1],
            measured: routine.measured.iter().map(|(symbol, _)| symbol.clone()).collect(),
            repeats: routine.loops.iter().map(repeat).collect(),
            faults,
        })
    }

    pub(crate) fn entry(&mut self, routine: &Routine) -> Result<(), Error> {
        let mut chain = Chain { routine, steps: vec![], steering: None, scratch: vec![] };
        self.block(&mut chain, &routine.blocks[0], None)?;
        let steering = (routine.blocks.len() > 1).then(|| self.steered(&mut chain)).transpose()?;

        let (lifetimes, users): (Vec<_>, Vec<_>) = chain.scratch.into_iter().unzip();
        let ((sizes, homes), first) = (share_buffers(&lifetimes), self.program.plan.buffers.len());
        for (number, bytes) in sizes.into_iter().enumerate() {
            self.add_buffer(&format!("{}.scratch.{number}", routine.name), Region::Registers, bytes);
        }
        for ((steps, argument), home) in users.into_iter().zip(homes) {
            chain.steps[steps].iter_mut().for_each(|step| step.buffers[argument] = first + home);
        }
        let Routine { name, inputs, outputs, conditions, .. } = routine;
        let (name, inputs, outputs, conditions) = (name.clone(), inputs.clone(), outputs.clone(), conditions.clone());
        self.program.plan.entries.push(Entry { name, inputs, outputs, steps: chain.steps, conditions, steering });
        Ok(())
    }
}
