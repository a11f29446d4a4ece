//! Fits a plan to WebGPU's bindings: eight storage buffers a dispatch, of 128 MiB each, none both read and written.
//!
//! Larger weights are split over several bindings. A step that would need too many gets its smallest operands copied
//! into one buffer first, by a step of its own, so that neither fusion nor a host has to know of the limit.

use std::collections::{BTreeMap, HashMap};

use flowg_compile::{Buffer, HalfConversion, KernelInfo, Plan, Program, Region, Step};
use flowg_ir::Dim;

use super::code::{self, Source, Usage};
use crate::Error;

/// WebGPU's default `maxStorageBuffersPerShaderStage`.
const MOST_BINDINGS: usize = 8;
/// WebGPU's default `maxStorageBufferBindingSize`.
pub(super) const PART_BYTES: u64 = 128 << 20;
/// The most workgroups of a step that packs.
const PACKING_GROUPS: i64 = 1024;
/// What a symbol is taken to be when operands are ordered by size.
const USUAL_LENGTH: i64 = 512;

pub(super) struct Fitted {
    pub(super) plan: Plan,
    pub(super) sources: Vec<String>,
    pub(super) parts: BTreeMap<usize, Vec<usize>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Variant {
    /// A kernel of the program, and where each of its buffer arguments comes from.
    Kernel(usize, Vec<Source>),
    /// The kernel that packs this many buffers.
    Pack(usize),
}

struct Fitting<'a> {
    program: &'a Program,
    halves: HalfConversion,
    usages: Vec<Usage>,
    fitted: Fitted,
    variants: HashMap<Variant, usize>,
    /// The buffer that packed operands go to, for each size of it.
    packs: HashMap<Dim, usize>,
}

pub(super) fn fit(program: &Program, halves: HalfConversion) -> Result<Fitted, Error> {
    let (mut plan, mut parts) = (program.plan().clone(), BTreeMap::new());
    plan.kernels.clear();
    for (buffer, whole) in program.plan().buffers.iter().enumerate() {
        let Some(bytes) = program.contents(buffer).map(|contents| contents.len()) else { continue };
        let mut own = vec![buffer];
        plan.buffers[buffer].bytes = bytes.min(PART_BYTES).into();
        for start in (PART_BYTES..bytes).step_by(PART_BYTES as usize) {
            own.push(plan.buffers.len());
            plan.buffers.push_mut(whole.clone()).bytes = (bytes - start).min(PART_BYTES).into();
        }
        parts.insert(buffer, own);
    }
    let (usages, fitted) = (program.kernels().iter().map(Usage::of).collect(), Fitted { plan, sources: vec![], parts });
    let mut fitting = Fitting { program, halves, usages, fitted, variants: HashMap::new(), packs: HashMap::new() };
    for (number, entry) in program.plan().entries.iter().enumerate() {
        let (mut steps, mut starts) = (Vec::new(), vec![0]);
        for step in &entry.steps {
            let refuse =
                |cause| Error::Unsupported(vec![format!("function {:?}: {:?}: {cause}", entry.name, step.name)]);
            fitting.step(step, &mut steps).map_err(refuse)?;
            starts.push(steps.len());
        }
        let entry = &mut fitting.fitted.plan.entries[number];
        entry.steps = steps;
        if let Some(steering) = &mut entry.steering {
            steering.resume = starts[steering.resume];
            move_steps(&mut steering.repeats, &starts);
        }
    }
    Ok(fitting.fitted)
}

/// Makes loops follow their steps, given where each of those now starts.
fn move_steps(repeats: &mut [flowg_compile::Repeat], starts: &[usize]) {
    for repeat in repeats {
        repeat.steps = starts[repeat.steps.start]..starts[repeat.steps.end];
        move_steps(&mut repeat.inner, starts);
    }
}

impl Fitting<'_> {
    fn buffer(&self, buffer: usize) -> &Buffer {
        &self.program.plan().buffers[buffer]
    }

    fn parts(&self, buffer: usize) -> Vec<usize> {
        self.fitted.parts.get(&buffer).cloned().unwrap_or_else(|| vec![buffer])
    }

    /// The arguments of a step that are to be packed.
    fn packed(&self, step: &Step) -> Result<Vec<usize>, &'static str> {
        let (accesses, usage) = (&self.program.kernels()[step.kernel].buffers, &self.usages[step.kernel]);
        let used = (0..step.buffers.len()).filter(|&argument| usage.is_used(argument));
        let bindings: usize = used.clone().map(|argument| self.parts(step.buffers[argument]).len()).sum();
        let (mut reads, writes): (Vec<_>, Vec<_>) = used.partition(|&argument| accesses[argument].is_read_only());
        let is_written = |read: usize| writes.iter().any(|&write| step.buffers[write] == step.buffers[read]);
        let usual =
            |read: usize| self.buffer(step.buffers[read]).bytes.substitute(|_| Some(USUAL_LENGTH.into())).as_const();
        reads.retain(|&read| self.parts(step.buffers[read]).len() == 1);
        reads.sort_by_cached_key(|&read| (!is_written(read), usual(read).unwrap_or(i64::MAX)));
        let fits = |count: &usize| bindings - count + usize::from(*count > 0) <= MOST_BINDINGS;
        let count = (reads.iter().filter(|&&read| is_written(read)).count()..=reads.len()).find(fits);
        reads.truncate(count.ok_or("its weights and results need more than WebGPU's 8 bindings of 128 MiB")?);
        reads.sort_unstable();
        Ok(reads)
    }

    fn step(&mut self, step: &Step, steps: &mut Vec<Step>) -> Result<(), &'static str> {
        if self.program.kernels()[step.kernel].foreign.is_some() {
            if step.buffers.len() > MOST_BINDINGS || step.buffers.iter().any(|&buffer| self.parts(buffer).len() > 1) {
                return Err("its kernel needs more than WebGPU's 8 bindings of 128 MiB");
            }
            let mut fitted = step.clone();
            fitted.kernel = self.kernel(Variant::Kernel(step.kernel, vec![]), step.kernel, step);
            steps.push(fitted);
            return Ok(());
        }
        let (packed, usage) = (self.packed(step)?, &self.usages[step.kernel]);
        let mut fitted = Step::clone(step);
        fitted.buffers.clear();
        fitted.scalars.retain(|_| usage.takes_scalars);
        // The word at which each packed operand starts, and the end of the last.
        let mut starts = vec![Dim::from(0)];
        let mut sources = Vec::new();
        for (argument, &buffer) in step.buffers.iter().enumerate() {
            sources.push(if !usage.is_used(argument) {
                Source::Unused
            } else if packed.contains(&argument) {
                let start = starts[starts.len() - 1].clone();
                // Kernels may read a whole vector of which only the start is an element.
                starts.push(&start + self.buffer(buffer).bytes.ceil_div(&16.into()) * 4);
                fitted.scalars.push(start);
                Source::Packed { start: fitted.scalars.len() - 1 }
            } else {
                let (first, parts) = (fitted.buffers.len(), self.parts(buffer));
                fitted.buffers.extend(&parts);
                Source::Bound { first, parts: parts.len() }
            });
        }
        if !packed.is_empty() {
            let pack = self.pack_buffer(&starts[packed.len()] * 4, step.buffers[packed[0]]);
            for (chunk, arguments) in packed.chunks(MOST_BINDINGS - 1).enumerate() {
                let starts = &starts[chunk * (MOST_BINDINGS - 1)..][..=arguments.len()];
                let buffers = arguments.iter().map(|&argument| step.buffers[argument]).chain([pack]).collect();
                steps.push(self.packing(step, buffers, starts));
            }
            fitted.buffers.push(pack);
            fitted.barrier = true;
        }
        fitted.kernel = self.kernel(Variant::Kernel(step.kernel, sources), step.kernel, &fitted);
        steps.push(fitted);
        Ok(())
    }

    /// `like` is any buffer, since a new one can be made only as a copy.
    fn pack_buffer(&mut self, bytes: Dim, like: usize) -> usize {
        let buffers = &mut self.fitted.plan.buffers;
        *self.packs.entry(bytes.clone()).or_insert_with(|| {
            let buffer = buffers.push_mut(buffers[like].clone());
            (buffer.name, buffer.region, buffer.bytes) = ("packed operands".into(), Region::Registers, bytes);
            buffers.len() - 1
        })
    }

    /// The step that packs operands for `user`. It always runs, which does no harm where `user` is skipped.
    fn packing(&mut self, user: &Step, buffers: Vec<usize>, starts: &[Dim]) -> Step {
        let (mut step, words) = (user.clone(), &starts[starts.len() - 1] - &starts[0]);
        let groups = words.ceil_div(&code::PACKING_THREADS.into()).minimum(&PACKING_GROUPS.into());
        step.name = format!("{} (operands)", user.name);
        step.scalars = [&groups * i64::from(code::PACKING_THREADS)].into_iter().chain(starts.iter().cloned()).collect();
        (step.buffers, step.groups) = (buffers, [groups, 1.into(), 1.into()]);
        (step.indirect, step.barrier, step.bytes) = (None, true, words * 8);
        step.kernel = self.kernel(Variant::Pack(starts.len() - 1), user.kernel, &step);
        step
    }

    /// The number of a variant, which `step` runs. A new one is described by a changed copy of the kernel `like`.
    fn kernel(&mut self, variant: Variant, like: usize, step: &Step) -> usize {
        let Fitted { plan, sources, .. } = &mut self.fitted;
        *self.variants.entry(variant).or_insert_with_key(|variant| {
            let mut info = KernelInfo::clone(&self.program.plan().kernels[like]);
            (info.buffers, info.scalars) = (step.buffers.len(), step.scalars.len());
            let template = match variant {
                Variant::Kernel(kernel, _) if let Some(foreign) = &self.program.kernels()[*kernel].foreign => {
                    sources.push(foreign.wgsl.clone());
                    "custom"
                }
                Variant::Kernel(kernel, from) => {
                    sources.push(code::print(
                        &self.program.kernels()[*kernel],
                        &self.usages[*kernel],
                        from,
                        &info,
                        self.halves,
                    ));
                    info.name.rsplit_once('_').map_or("kernel", |(template, _)| template)
                }
                Variant::Pack(count) => {
                    sources.push(code::packing(*count));
                    info.threads = code::PACKING_THREADS;
                    "pack"
                }
            };
            info.name = format!("{template}_{}", plan.kernels.len());
            plan.kernels.push(info);
            plan.kernels.len() - 1
        })
    }
}
