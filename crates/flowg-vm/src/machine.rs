//! A plan loaded on a device, and its queue of runs.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use flowg_compile::Region;
use flowg_emit::Executable;
use flowg_ir::{Bindings, Bytes, Tensor, Type, interrupt};
use rayon::prelude::*;

use crate::adapter::Adapter;
use crate::chain::{Chain, NEAR_BYTES};
use crate::check;
use crate::commands::Lane;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::memory::{Access, Block};
use crate::outcome::outcome;
use crate::pipelines::Pipelines;
use crate::profile::{Counters, Profile, Timing};
use crate::record::{Recorder, Recording};
use crate::regions::Regions;
use crate::state::{Home, Probe};
use crate::upload::upload;

/// The most runs in flight.
const SLOTS: usize = 8;
/// How many pairs of an entry and its bindings stay evaluated, and recorded in each slot.
const KEPT: usize = 16;
/// The most that one allocation holds, unless it is a single buffer.
const BLOCK_BYTES: u64 = 1 << 30;
/// Room for the inputs and outputs of most runs, so that a slot seldom has to grow and record again.
const MAPPED_BYTES: u64 = 64 << 10;

/// How long the host watches for the end of a lone run before it sleeps.
const POLLING: Duration = Duration::from_millis(2);

/// The most slots that a user's outputs may occupy. Two let a loop hold one result while it makes the next.
const MOST_LENT: usize = 2;

/// Stands for the outputs of a run, which are kept until [`Machine::wait`] takes them.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub struct Ticket(u64);

/// The few most recently used values.
struct Recent<T>(VecDeque<T>);

impl<T> Recent<T> {
    fn get_or_make(&mut self, wanted: impl Fn(&T) -> bool, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        let value = match self.0.iter().position(wanted).and_then(|index| self.0.remove(index)) {
            Some(value) => value,
            None => make()?,
        };
        self.0.truncate(KEPT - 1);
        self.0.push_front(value);
        Ok(&self.0[0])
    }
}

/// What one run in flight has to itself. The lane comes first, so that a drop waits before it frees the rest.
struct Slot {
    lane: Lane,
    /// While a run is in flight, its recording is the first.
    recordings: Recent<Recording>,
    /// Shared while the outputs of a run are views of it.
    mapped: Arc<Block>,
    /// Takes the direct inputs.
    near: Block,
    ticket: Option<u64>,
}

impl Slot {
    fn is_lent(&self) -> bool {
        Arc::strong_count(&self.mapped) > 1
    }
}

/// An executable on a device: its memory, pipelines and recorded chains. See the [crate's example](crate).
pub struct Machine {
    // First, so that a drop waits for all runs before it frees what they use.
    slots: Vec<Slot>,
    regions: Regions,
    pipelines: Pipelines,
    device: Arc<Device>,
    evaluator: Evaluator,
    finished: HashMap<u64, Result<Vec<Tensor>>>,
    counters: Counters,
    profile: Option<Profile>,
}

/// Turns an entry's name and bindings into a chain.
struct Evaluator {
    executable: Executable,
    fixed: Bindings,
    most_groups: [u32; 3],
    block_bytes: u64,
    chains: Recent<(Bindings, Arc<Chain>)>,
}

impl Evaluator {
    fn chain(&mut self, name: &str, bindings: &Bindings) -> Result<Arc<Chain>> {
        let plan = self.executable.plan();
        let entry = plan.entries.iter().position(|entry| entry.name == name);
        let entry = entry.ok_or_else(|| Error::Input(format!("the plan has no entry {name:?}")))?;
        let evaluate = || {
            let mut all = bindings.clone();
            for (symbol, fixed) in self.fixed.iter() {
                if let Some(other) = bindings.get(symbol).filter(|&other| other != fixed) {
                    return Err(Error::Input(format!(
                        "symbol {symbol} was fixed at {fixed} on loading, and cannot be {other}"
                    )));
                }
                all.set(symbol, fixed);
            }
            check::bindings(plan, &all)?;
            Ok((bindings.clone(), Arc::new(Chain::new(plan, entry, &all, self.most_groups, self.block_bytes)?)))
        };
        Ok(self.chains.get_or_make(|(known, chain)| chain.entry == entry && known == bindings, evaluate)?.1.clone())
    }
}

fn kernels<'a>(executable: &'a Executable, chain: &'a Chain) -> impl Iterator<Item = usize> + 'a {
    chain.dispatches.iter().map(|dispatch| executable.plan().entries[chain.entry].steps[dispatch.step].kernel)
}

/// One core copies several times more slowly than the bus, but waking others is worth it only for megabytes.
fn copy(from: &[u8], to: &mut [u8]) {
    const PIECE: usize = 1 << 19;
    if from.len() < 4 * PIECE {
        return to.copy_from_slice(from);
    }
    to.par_chunks_mut(PIECE).zip(from.par_chunks(PIECE)).for_each(|(to, from)| to.copy_from_slice(from));
}

impl Machine {
    /// Opens the device, allocates the regions and uploads the weights, telling `progress` the bytes done and their
    /// total. `fixed` gives the symbols that state depends on.
    ///
    /// `expected` lists the largest runs to come. Their memory is checked before anything is uploaded, and their
    /// pipelines are created during the upload. Any other run is prepared when it is first submitted.
    pub fn load(
        adapter: &Adapter,
        executable: Executable,
        fixed: &Bindings,
        expected: &[(String, Bindings)],
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        Self::load_on(adapter, None, executable, (fixed, expected), progress)
    }

    /// Takes another executable in place of its own. State slots that have the same name and size keep what they hold.
    /// After a failure it is as it was.
    pub fn reload(&mut self, executable: Executable, fixed: &Bindings, expected: &[(String, Bindings)]) -> Result<()> {
        self.forget_recordings()?;
        let device = Some(self.device.clone());
        let next = Self::load_on(&self.device.adapter, device, executable, (fixed, expected), &mut |_, _| ())?;
        next.regions.inherit(&self.regions)?;
        *self = Self { counters: self.counters, ..next };
        Ok(())
    }

    fn load_on(
        adapter: &Adapter,
        device: Option<Arc<Device>>,
        executable: Executable,
        (fixed, expected): (&Bindings, &[(String, Bindings)]),
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        adapter.usable()?;
        let lacks = adapter.allowed()?.lacks(executable.target());
        if !lacks.is_empty() {
            let lacks = lacks.join(", ");
            return Err(adapter
                .unsupported(format!("the kernels need what it lacks: {lacks}; compile for `--target portable`")));
        }
        check::plan(executable.plan(), executable.target())?;
        check::bindings(executable.plan(), fixed)?;

        let block_bytes = adapter.max_allocation.min(BLOCK_BYTES);
        let most_groups = adapter.properties.limits.max_compute_work_group_count;
        let mut evaluator =
            Evaluator { executable, fixed: fixed.clone(), most_groups, block_bytes, chains: Recent(VecDeque::new()) };
        let chains =
            expected.iter().map(|(entry, bindings)| evaluator.chain(entry, bindings)).collect::<Result<Vec<_>>>()?;
        let (executable, plan) = (&evaluator.executable, evaluator.executable.plan());

        let mut images = Vec::new();
        for (index, buffer) in plan.buffers.iter().enumerate().filter(|(_, buffer)| buffer.region == Region::Heap) {
            let bytes = check::value(&buffer.bytes, fixed, u64::MAX, &buffer.name, "the size")?;
            let contents = executable.contents(index).filter(|contents| contents.len() == bytes);
            images.push((
                contents.ok_or_else(|| Error::Plan(format!("buffer {:?} has no image of its size", buffer.name)))?,
                index,
            ));
        }

        let device = device.map_or_else(|| Device::open(adapter), Ok)?;
        let working: Vec<_> = chains.iter().map(|chain| &chain.registers).collect();
        let regions = Regions::new(&device, plan, fixed, &working, block_bytes)?;
        let locations = regions.locations(&Layout::default());
        let images: Vec<_> = images.into_iter().map(|(contents, index)| (contents, locations[index])).collect();
        let mut pipelines = Pipelines::new(&device, &plan.kernels)?;
        std::thread::scope(|scope| {
            let preparing = scope
                .spawn(|| pipelines.prepare(executable, chains.iter().flat_map(|chain| kernels(executable, chain))));
            let uploaded = upload(&device, &images, progress);
            preparing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(uploaded)
        })?;
        let (slots, finished, counters) = Default::default();
        Ok(Self { slots, regions, pipelines, device, evaluator, finished, counters, profile: None })
    }

    /// Queues a run behind those already submitted, as one submit. It waits only if eight runs are in flight, if
    /// working memory has to grow, or if the entry has a loop, which may need more submits before any other run.
    pub fn submit(&mut self, entry: &str, inputs: &[Tensor], bindings: &Bindings) -> Result<Ticket> {
        /// Shared by all machines, so that none takes another's ticket for its own.
        static TICKETS: AtomicU64 = AtomicU64::new(0);

        let chain = self.evaluator.chain(entry, bindings)?;
        let inputs = &*self.evaluator.executable.plan().entries[chain.entry].effects.inputs(inputs);
        let takes = chain.inputs.iter().map(|input| (input.dtype, &input.shape[..]));
        if !takes.clone().eq(inputs.iter().map(|input| (input.dtype(), input.shape()))) {
            let takes: Vec<_> = takes.map(|(dtype, shape)| Type::new(dtype, shape.iter().copied())).collect();
            let given: Vec<_> = inputs.iter().map(Tensor::ty).collect();
            return Err(Error::Input(format!("entry {entry:?} takes {takes:?}, but was given {given:?}")));
        }
        if !self.regions.holds(&chain.registers) {
            self.forget_recordings()?;
            self.regions.grow(self.evaluator.executable.plan(), &chain.registers)?;
        }
        let index = self.free_slot(chain.mapped_bytes)?;
        let (slot, executable) = (&mut self.slots[index], &self.evaluator.executable);
        let record = || {
            self.pipelines.prepare(executable, kernels(executable, &chain))?;
            let timed = self.profile.is_some();
            let recorder =
                Recorder { device: &self.device, plan: executable.plan(), pipelines: &self.pipelines, timed };
            recorder.record(chain.clone(), self.regions.locations(&chain.registers), [&slot.mapped, &slot.near])
        };
        let commands =
            slot.recordings.get_or_make(|recording| Arc::ptr_eq(&recording.chain, &chain), record)?.commands.clone();
        let mapped = Arc::get_mut(&mut slot.mapped).expect("a free slot is not lent").mapped();
        for (input, tensor) in chain.inputs.iter().zip(inputs) {
            let memory = if input.direct { slot.near.mapped() } else { &mut *mapped };
            copy(tensor.bytes(), &mut memory[input.offset as usize..][..input.bytes as usize]);
        }
        chain.status.iter().for_each(|status| mapped[status.offset as usize..][..status.bytes as usize].fill(0));
        slot.lane.submit(commands)?;
        self.counters.submits += 1;
        self.counters.dispatches += chain.dispatches.len() as u64;
        let ticket = Ticket(*slot.ticket.insert(TICKETS.fetch_add(1, Ordering::Relaxed)));
        if chain.resume.is_some() {
            slot.lane.poll(POLLING);
            self.finish(index, false)?;
        }
        Ok(ticket)
    }

    /// Waits for a run to end, and gives its outputs.
    pub fn wait(&mut self, ticket: Ticket) -> Result<Vec<Tensor>> {
        if let Some(slot) = self.slots.iter().position(|slot| slot.ticket == Some(ticket.0)) {
            // With nothing queued behind this run, the time that a sleeping thread takes to wake is lost.
            if self.slots.iter().filter(|slot| slot.ticket.is_some()).count() == 1 {
                self.slots[slot].lane.poll(POLLING);
            }
            self.finish(slot, self.slots.iter().filter(|slot| slot.is_lent()).count() < MOST_LENT)?;
        }
        self.finished
            .remove(&ticket.0)
            .ok_or_else(|| Error::Input("the ticket's run failed, or was on another machine".into()))?
    }

    /// Makes all state zero again, after the runs already submitted.
    pub fn reset(&mut self) -> Result<()> {
        self.regions.zero_state()
    }

    fn home(&self, slot: &str) -> Result<&Home> {
        self.regions.homes.get(slot).ok_or_else(|| Error::Input(format!("no function uses the state {slot:?}")))
    }

    /// What a state slot holds after the runs already submitted.
    pub fn read_state(&mut self, slot: &str) -> Result<Vec<u8>> {
        self.finish_all()?;
        self.home(slot)?.read(&self.device)
    }

    /// Overwrites a state slot for the next run. The recorded commands stay as they are.
    pub fn write_state(&mut self, slot: &str, bytes: &[u8]) -> Result<()> {
        self.finish_all()?;
        self.home(slot)?.write(&self.device, bytes)
    }

    /// A way to watch a slot in Metrics or Control.
    pub fn probe(&self, slot: &str) -> Result<Probe> {
        self.home(slot)?.probe().ok_or_else(|| Error::Input(format!("the state {slot:?} is not mapped")))
    }

    /// Times every dispatch from now on. Dispatches then run one at a time, which is slower.
    pub fn start_profile(&mut self) -> Result<()> {
        if self.device.timestamp_bits == 0 {
            return Err(self.device.adapter.unsupported("it has no timestamps to profile with".into()));
        }
        self.forget_recordings()?;
        self.profile = Some(Profile::default());
        Ok(())
    }

    /// Stops timing, and gives the times since [`Machine::start_profile`].
    pub fn end_profile(&mut self) -> Result<Vec<Timing>> {
        self.forget_recordings()?;
        Ok(self.profile.take().unwrap_or_default().into_timings())
    }

    /// The work of all runs so far.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// The bytes of device memory now allocated.
    pub fn device_bytes(&self) -> u64 {
        self.device.allocated.load(Ordering::Relaxed)
    }

    /// The index of an idle slot with `bytes` of mapped memory.
    fn free_slot(&mut self, bytes: u64) -> Result<usize> {
        let idle = self.slots.iter().position(|slot| slot.ticket.is_none() && !slot.is_lent());
        if idle.is_none() && self.slots.len() < SLOTS {
            let (lane, mapped) =
                (Lane::new(&self.device)?, Block::new(&self.device, bytes.max(MAPPED_BYTES), Access::Host)?.into());
            let near = Block::new(&self.device, NEAR_BYTES, Access::Arguments)?;
            self.slots.push(Slot { lane, recordings: Recent(VecDeque::new()), mapped, near, ticket: None });
            return Ok(self.slots.len() - 1);
        }
        let oldest = (0..self.slots.len()).min_by_key(|&index| self.slots[index].ticket.unwrap_or(u64::MAX));
        let index = idle.or(oldest).unwrap_or(0);
        self.finish(index, false)?;
        let slot = &mut self.slots[index];
        if slot.mapped.bytes < bytes {
            slot.recordings.0.clear();
            slot.mapped = Block::new(&self.device, bytes, Access::Host)?.into();
        }
        Ok(index)
    }

    /// Waits for the run in a slot, if there is one, and takes its outputs: as views of the slot's memory if they are
    /// large and it `may_lend` that, and otherwise as copies.
    fn finish(&mut self, slot: usize, may_lend: bool) -> Result<()> {
        let slot = &mut self.slots[slot];
        let Some(ticket) = slot.ticket else { return Ok(()) };
        let Recording { commands, resume, chain, .. } = &slot.recordings.0[0];
        let (plan, mut submitted) = (self.evaluator.executable.plan(), commands);
        let outcome = loop {
            slot.lane.wait()?;
            if let Some(profile) = &mut self.profile {
                profile.add(plan, chain, &submitted.intervals()?);
            }
            let mapped = Bytes::lent(slot.mapped.clone());
            match (outcome(plan, chain, &mapped, may_lend).transpose(), resume.as_ref().zip(chain.resume)) {
                (Some(outcome), _) => break outcome,
                (None, None) => break Err(Error::Plan("a chain with no loop stopped before its end".into())),
                _ if interrupt::is_requested() => break Err(Error::Input(interrupt::MESSAGE.into())),
                (None, Some((commands, first))) => {
                    drop(mapped);
                    submitted = commands;
                    slot.lane.submit(commands.clone())?;
                    self.counters.submits += 1;
                    self.counters.dispatches += (chain.dispatches.len() - first) as u64;
                }
            }
        };
        slot.ticket = None;
        self.finished.insert(ticket, outcome);
        Ok(())
    }

    fn finish_all(&mut self) -> Result<()> {
        (0..self.slots.len()).try_for_each(|slot| self.finish(slot, false))
    }

    fn forget_recordings(&mut self) -> Result<()> {
        self.finish_all()?;
        self.slots.iter_mut().for_each(|slot| slot.recordings.0.clear());
        Ok(())
    }
}
