//! A module loaded for the CPU: its memory, its threads, and the loop over its blocks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use flowg_compile::schedule::{Block, Exit, Schedule, schedule};
use flowg_compile::{Condition, Port, Region};
use flowg_ir::{Bindings, Dim, Module, Tensor, Type, interrupt};

use crate::memory::{Buffer, Memory};
use crate::pool::{FIXED_SCRATCH, Pool};
use crate::prepare::{Prepared, Setting, prepare};
use crate::{Error, Processor, load};

/// For how many sets of sizes a block keeps its phases.
const REMEMBERED: usize = 8;
const PAGE: usize = 4096;

/// The totals of one task of one function, over all its runs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Timing {
    /// The function's name.
    pub function: String,
    /// The task's position in the function.
    pub index: usize,
    /// The task's name.
    pub task: String,
    /// The kind of its loops.
    pub kind: &'static str,
    /// How often it ran.
    pub count: u64,
    /// Its time, with that of waking the threads and waiting for them.
    pub nanoseconds: f64,
    /// Bytes read and written.
    pub bytes: u64,
    /// Arithmetic operations; a multiplication and an addition are two.
    pub operations: u64,
}

/// The phases of a block, by the values of the symbols that it names.
struct Remembered {
    symbols: Vec<String>,
    kept: VecDeque<(Vec<Option<i64>>, Arc<Prepared>)>,
}

impl Remembered {
    fn new(block: &Block) -> Self {
        let (graph, mut symbols) = (&block.graph, BTreeSet::new());
        let mut note = |dim: &Dim| {
            symbols.extend(dim.symbols().into_iter().map(String::from));
            Dim::default()
        };
        let values =
            graph.inputs().iter().map(|(_, input)| input).chain(graph.nodes().iter().flat_map(|node| node.results()));
        values.for_each(|&value| _ = graph.ty(value).map_dims(&mut note));
        graph.nodes().iter().for_each(|node| _ = node.op().map_dims(&mut note));
        Self { symbols: symbols.into_iter().collect(), kept: VecDeque::new() }
    }
}

/// A buffer, with the copy of it that other threads read.
struct Watched {
    buffer: usize,
    copy: Arc<[AtomicU32]>,
    /// For each block of each routine, whether it uses the buffer.
    is_named: Vec<Vec<bool>>,
}

/// A module with its weights repacked, its state, and threads to run it. See the [crate's example](crate).
pub struct Machine {
    schedule: Arc<Schedule>,
    setting: Setting,
    pool: Pool,
    /// The most that buffers may take together.
    limit: u64,
    /// For each routine: the sizes that its memory was last checked for, and each of its blocks.
    routines: Vec<(Option<Bindings>, Vec<Remembered>)>,
    /// The routine that ran last, and its sizes if it measured any.
    last: Option<(usize, Option<Bindings>)>,
    watched: Vec<Watched>,
    dispatches: u64,
    profile: Option<BTreeMap<(usize, usize), Timing>>,
}

fn check(conditions: &[Condition], bindings: &Bindings, suffix: &str) -> Result<(), Error> {
    for condition in conditions {
        if condition.value.eval(bindings)? < 0 {
            return Err(Error::Input(format!("{}{suffix}", condition.fault)));
        }
    }
    Ok(())
}

fn fits(port: &Port, tensor: &Tensor, bindings: &Bindings) -> bool {
    let agrees = |(dim, &len): (&Dim, &usize)| dim.eval(bindings).is_ok_and(|value| value == len as i64);
    port.dtype == tensor.dtype()
        && port.shape.len() == tensor.shape().len()
        && port.shape.iter().zip(tensor.shape()).all(agrees)
}

impl Machine {
    /// Loads every function of `module`. `fixed` must give each symbol that sizes the state its value. Memory is set
    /// aside for the `expected` runs, and `progress` hears of the bytes repacked and their total.
    pub fn load(
        processor: Processor,
        module: &Module,
        fixed: &Bindings,
        expected: &[(String, Bindings)],
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self, Error> {
        let (Processor { level, threads }, schedule) = (processor, Arc::new(schedule(module, &Processor::target())?));
        let (temporary, packed, empty) =
            (schedule.buffers.len(), schedule.buffers.len() + 1, Buffer::zeroed("", 0, false)?);
        let mut buffers = load::buffers(&schedule, &empty);
        buffers.extend([empty.clone(), empty]);
        let scratch =
            (0..threads).map(|_| Buffer::zeroed("a thread", FIXED_SCRATCH, false)).collect::<Result<_, _>>()?;
        let remembered = |blocks: &[Block]| (None, blocks.iter().map(Remembered::new).collect());
        let mut machine = Self {
            setting: Setting { module: schedule.module.clone(), level, threads, packed: Default::default(), temporary },
            pool: Pool::new(level, Memory { buffers, scratch })?,
            limit: Processor::memory_bytes().unwrap_or(u64::MAX),
            routines: schedule.routines.iter().map(|routine| remembered(&routine.blocks)).collect(),
            schedule: schedule.clone(),
            last: None,
            watched: Vec::new(),
            dispatches: 0,
            profile: None,
        };
        let plans = load::plan_weights(&schedule, level, packed);
        machine.grow(packed, "the weights", load::packed_bytes(&plans), true)?;
        for (index, state) in schedule.buffers.iter().enumerate().filter(|(_, buffer)| buffer.region == Region::Globals)
        {
            machine.grow(index, &format!("state {:?}", state.name), state.bytes.eval(fixed)? as usize, false)?;
        }
        for (name, sizes) in expected {
            let sizes: Bindings = sizes.iter().chain(fixed.iter()).collect();
            // Sizes that are left open now are known at the run.
            if let Err(error @ Error::Memory { .. }) = machine.reserve(machine.find(name)?, &sizes) {
                return Err(error);
            }
        }
        machine.setting.packed = load::repack(plans, &mut machine.pool, progress)?;
        Ok(machine)
    }

    fn find(&self, function: &str) -> Result<usize, Error> {
        let found = self.schedule.routines.iter().position(|routine| routine.name == function);
        found.ok_or_else(|| Error::Input(format!("no function {function:?} was loaded")))
    }

    /// Makes a buffer at least so long. What it held is lost if it grows.
    fn grow(&mut self, buffer: usize, name: &str, len: usize, fully_used: bool) -> Result<(), Error> {
        let more = len.saturating_sub(self.pool.memory().buffers[buffer].len());
        if more > 0 {
            if self.bytes().saturating_add(more as u64) > self.limit {
                return Err(Error::Memory { name: name.into(), bytes: len as u64 });
            }
            self.pool.memory_mut().buffers[buffer] = Buffer::zeroed(name, len, fully_used)?;
        }
        Ok(())
    }

    /// Makes room for a run of a routine.
    fn reserve(&mut self, number: usize, bindings: &Bindings) -> Result<(), Error> {
        let schedule = self.schedule.clone();
        let routine = &schedule.routines[number];
        let ports = routine.inputs.iter().chain(&routine.outputs).map(|port| port.buffer);
        let used: BTreeSet<_> =
            routine.blocks.iter().flat_map(|block| block.buffers.iter().flatten().copied()).chain(ports).collect();
        let name = format!("the working memory of function {:?}", routine.name);
        for buffer in used.into_iter().filter(|&buffer| schedule.buffers[buffer].region == Region::Registers) {
            let len = schedule.buffers[buffer].bytes.eval(bindings)?.max(0) as usize;
            self.grow(buffer, &name, len, routine.measured.is_empty())?;
        }
        // The caller gets copies.
        let size = |port: &Port| schedule.buffers[port.buffer].bytes.eval(bindings).map(|n| n.max(0) as u64);
        let bytes = routine.outputs.iter().try_fold(0u64, |sum, port| size(port).map(|n| sum.saturating_add(n)))?;
        if self.bytes().saturating_add(bytes) > self.limit {
            return Err(Error::Memory { name: format!("the outputs of function {:?}", routine.name), bytes });
        }
        Ok(())
    }

    fn prepared(
        &mut self,
        routine: usize,
        number: usize,
        block: &Block,
        bindings: &Bindings,
    ) -> Result<Arc<Prepared>, Error> {
        let Remembered { symbols, kept } = &mut self.routines[routine].1[number];
        let key = || symbols.iter().map(|symbol| bindings.get(symbol));
        if let Some((_, prepared)) = kept.iter().find(|(values, _)| key().eq(values.iter().copied())) {
            return Ok(prepared.clone());
        }
        let (key, prepared) = (key().collect(), Arc::new(prepare(&self.setting, block, bindings)?));
        self.grow(self.setting.temporary, "the operands of a kernel", prepared.temporary_bytes, true)?;
        let scratch =
            prepared.phases.iter().map(|phase| phase.scratch()).max().unwrap_or(0).saturating_add(FIXED_SCRATCH);
        if scratch > self.pool.memory().scratch[0].len() {
            let larger = (0..self.setting.threads).map(|_| Buffer::zeroed("a thread", scratch, false));
            self.pool.memory_mut().scratch = larger.collect::<Result<_, _>>()?;
        }
        let kept = &mut self.routines[routine].1[number].kept;
        kept.truncate(REMEMBERED - 1);
        kept.push_front((key, prepared.clone()));
        Ok(prepared)
    }

    fn run_block(&mut self, routine: usize, number: usize, bindings: &Bindings) -> Result<(), Error> {
        let schedule = self.schedule.clone();
        let (blocks, name) = (&schedule.routines[routine].blocks, &schedule.routines[routine].name);
        check(&blocks[number].conditions, bindings, ", for a size that the data gave")?;
        let prepared = self.prepared(routine, number, &blocks[number], bindings)?;
        self.dispatches += prepared.steps.len() as u64;
        let Some(profile) = &mut self.profile else {
            return self.pool.run(&prepared.phases, 0..prepared.phases.len());
        };
        let first = blocks[..number].iter().map(|block| block.tasks.len()).sum();
        for (((phases, bytes), task), index) in prepared.steps.iter().zip(&blocks[number].tasks).zip(first..) {
            let start = Instant::now();
            self.pool.run(&prepared.phases, phases.clone())?;
            let (nanoseconds, kind) = (start.elapsed().as_nanos() as f64, task.group.template.name());
            let new = || Timing { function: name.clone(), index, task: task.name.clone(), kind, ..Timing::default() };
            let timing = profile.entry((routine, index)).or_insert_with(new);
            timing.count += 1;
            timing.nanoseconds += nanoseconds;
            timing.bytes = timing.bytes.saturating_add(*bytes);
            let operations = task.work(&blocks[number].graph, |_| None).operations.eval(bindings);
            timing.operations = timing.operations.saturating_add(operations.map_or(0, |count| count.max(0) as u64));
        }
        Ok(())
    }

    /// Runs a function, with values for all its symbols. This allocates only for sizes that it has not met lately.
    pub fn run(&mut self, function: &str, inputs: &[Tensor], bindings: &Bindings) -> Result<(), Error> {
        let (schedule, number) = (self.schedule.clone(), self.find(function)?);
        let routine = &schedule.routines[number];
        self.last = None;
        if self.routines[number].0.as_ref() != Some(bindings) {
            for symbol in schedule.module.symbols() {
                bindings.get(symbol.name()).map_or(Ok(()), |value| symbol.check(value))?;
            }
            check(&routine.conditions, bindings, "")?;
            self.reserve(number, bindings)?;
            self.routines[number].0 = Some(bindings.clone());
        }
        let inputs = &*routine.effects.inputs(inputs);
        if inputs.len() != routine.inputs.len()
            || !routine.inputs.iter().zip(inputs).all(|(port, x)| fits(port, x, bindings))
        {
            return Err(Error::Input(format!("the inputs are not those that function {function:?} takes")));
        }
        for (port, tensor) in routine.inputs.iter().zip(inputs) {
            self.pool.buffer_mut(port.buffer)[..tensor.bytes().len()].copy_from_slice(tensor.bytes());
        }
        let (mut block, mut measured) = (0, None);
        loop {
            self.run_block(number, block, measured.as_ref().unwrap_or(bindings))?;
            if interrupt::is_requested() {
                return Err(Error::Interrupted);
            }
            let start_of = |buffer: usize, len| self.pool.memory().buffers[buffer].start(len);
            for Watched { buffer, copy, .. } in self.watched.iter().filter(|it| it.is_named[number][block]) {
                let words = start_of(*buffer, 4 * copy.len()).as_chunks().0;
                copy.iter()
                    .zip(words)
                    .for_each(|(copy, word)| copy.store(u32::from_le_bytes(*word), Ordering::Relaxed));
            }
            block = match routine.blocks[block].exit {
                Exit::End => break,
                Exit::Jump(next) => next,
                Exit::Branch { flag, then, otherwise } => [otherwise, then][usize::from(start_of(flag, 1) != [0])],
                Exit::Measure { count, ref symbol, next } => {
                    let count: i32 = bytemuck::pod_read_unaligned(start_of(count, 4));
                    measured.get_or_insert_with(|| bindings.clone()).set(symbol, count.into());
                    next
                }
            };
        }
        let failed = routine.outputs.last().filter(|_| !routine.effects.assertions.is_empty());
        let failure = failed.and_then(|port| routine.effects.failure(self.pool.memory().buffers[port.buffer].start(4)));
        if let Some(failure) = failure {
            return Err(Error::Assertion(failure.into()));
        }
        self.last = Some((number, measured));
        Ok(())
    }

    /// Copies of the outputs of the last run, if that succeeded.
    pub fn outputs(&self) -> Result<Vec<Tensor>, Error> {
        let Some((routine, measured)) = &self.last else { return Ok(Vec::new()) };
        let bindings = measured.as_ref().or(self.routines[*routine].0.as_ref()).expect("the run had sizes");
        let output = |port: &Port| {
            let shape = Type::new(port.dtype, &port.shape).eval(bindings)?;
            let (len, mut bytes) = (shape.iter().product::<usize>() * port.dtype.bytes(), Vec::new());
            let refuse = |_| Error::Memory { name: format!("output {:?}", port.name), bytes: len as u64 };
            bytes.try_reserve_exact(len).map_err(refuse)?;
            bytes.extend_from_slice(self.pool.memory().buffers[port.buffer].start(len));
            Ok(Tensor::from_bytes(port.dtype, shape, bytes)?)
        };
        let routine = &self.schedule.routines[*routine];
        routine.effects.own_ports(&routine.inputs, &routine.outputs)[1].iter().map(output).collect()
    }

    fn state_buffer(&self, name: &str) -> Option<usize> {
        self.schedule.buffers.iter().position(|buffer| buffer.region == Region::Globals && buffer.name == name)
    }

    /// The bytes of the state slot of this name, if it has memory.
    pub fn state(&mut self, name: &str) -> Option<&mut [u8]> {
        let buffer = self.state_buffer(name)?;
        Some(self.pool.buffer_mut(buffer))
    }

    /// A copy of a state slot's words, which a run keeps up to date between its branches and iterations.
    pub fn watch(&mut self, name: &str) -> Option<Arc<[AtomicU32]>> {
        let buffer = self.state_buffer(name)?;
        let words = self.state(name)?.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word).into()).collect();
        let names = |block: &Block| block.buffers.contains(&Some(buffer));
        let is_named =
            self.schedule.routines.iter().map(|routine| routine.blocks.iter().map(names).collect()).collect();
        self.watched.retain(|watched| Arc::strong_count(&watched.copy) > 1);
        Some(self.watched.push_mut(Watched { buffer, copy: words, is_named }).copy.clone())
    }

    /// Exchanges each state slot with that of another machine which has its name and size.
    pub fn inherit(&mut self, other: &mut Self) {
        let slots = other.schedule.buffers.iter().enumerate().filter(|(_, buffer)| buffer.region == Region::Globals);
        for (theirs, slot) in slots {
            let Some(own) = self.state_buffer(&slot.name) else { continue };
            let (own, theirs) =
                (&mut self.pool.memory_mut().buffers[own], &mut other.pool.memory_mut().buffers[theirs]);
            if own.len() == theirs.len() {
                std::mem::swap(own, theirs);
            }
        }
    }

    /// Gives each state slot its size for other values of the fixed symbols. It keeps its first bytes, and gains zeros.
    pub fn resize(&mut self, fixed: &Bindings) -> Result<(), Error> {
        let (schedule, mut resized, mut total) = (self.schedule.clone(), Vec::new(), self.bytes());
        for (index, state) in schedule.buffers.iter().enumerate().filter(|(_, it)| it.region == Region::Globals) {
            let (old, new) = (self.pool.memory().buffers[index].len(), state.bytes.eval(fixed)?.max(0) as usize);
            let name = format!("state {:?}", state.name);
            total = total.saturating_add(new as u64) - old as u64;
            if new > old && total > self.limit {
                return Err(Error::Memory { name, bytes: new as u64 });
            } else if new != old {
                resized.push((index, Buffer::zeroed(&name, new, false)?));
            }
        }
        for (index, new) in resized {
            let old = std::mem::replace(&mut self.pool.memory_mut().buffers[index], new);
            let new = self.pool.buffer_mut(index);
            let kept = old.start(old.len().min(new.len()));
            new[..kept.len()].copy_from_slice(kept);
        }
        Ok(())
    }

    /// Makes all state zero again.
    pub fn reset(&mut self) {
        for (state, _) in
            self.schedule.buffers.iter().enumerate().filter(|(_, buffer)| buffer.region == Region::Globals)
        {
            // Pages that were never written still take no memory afterwards.
            let pages = self.pool.buffer_mut(state).chunks_mut(PAGE);
            pages.filter(|page| **page != [0; PAGE][..page.len()]).for_each(|page| page.fill(0));
        }
    }

    /// The fused groups that it runs.
    #[doc(hidden)]
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// How many fused groups have run.
    pub fn dispatches(&self) -> u64 {
        self.dispatches
    }

    /// The bytes set aside for repacked weights, state and working memory.
    pub fn bytes(&self) -> u64 {
        let own = self.pool.memory().buffers.iter().filter(|buffer| matches!(***buffer, Buffer::Mapped { .. }));
        own.map(|buffer| buffer.len() as u64).sum()
    }

    /// Times every group from now on.
    pub fn start_profile(&mut self) {
        self.profile = Some(BTreeMap::new());
    }

    /// Stops timing and gives the times.
    pub fn end_profile(&mut self) -> Vec<Timing> {
        self.profile.take().into_iter().flat_map(BTreeMap::into_values).collect()
    }
}
