//! The executor: a plan loaded on any driver, and its queue of runs.

mod chain;
mod check;
mod evaluator;
mod layout;
mod memory;
mod outcome;
mod pace;
mod pipelines;
mod profile;
mod record;
mod regions;
mod resident;
mod slot;
pub(crate) mod state;
mod upload;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use flowg_compile::{Contents, Executable, Region};
use flowg_ir::{Bindings, Bytes, DType, Tensor, Type, interrupt};

use chain::{BoundEntry, Residence, Route};
use evaluator::Evaluator;
use layout::Layout;
use outcome::{Output, outcome};
use pace::{Job, Pace};
use pipelines::Pipelines;
use profile::Profile;
pub use profile::{Counters, Timing};
use record::Recorder;
use regions::Regions;
use slot::{Recordings, Slot};
pub use state::Probe;

use crate::Adapter;
use crate::error::{Error, Result};
use crate::hal::{Driver, Recorded, Span, View};

/// The most runs in flight.
const SLOTS: usize = 8;
/// How long the host watches for the end of a lone run before it sleeps.
const POLLING: Duration = Duration::from_millis(2);
/// The most slots that a user's outputs may occupy. Two let a loop hold one result while it makes the next.
const MOST_LENT: usize = 2;

/// Stands for the outputs of a run, which are kept until [`Machine::wait`] takes them.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub struct Ticket(u64);

/// An executable on a device: its memory, pipelines and recorded chains. See the [crate's example](crate).
pub struct Machine {
    slots: Vec<Slot>,
    regions: Regions,
    pipelines: Pipelines,
    driver: Arc<dyn Driver>,
    adapter: Adapter,
    evaluator: Evaluator,
    pace: Pace,
    finished: HashMap<u64, Result<Vec<Output>>>,
    counters: Counters,
    profile: Option<Profile>,
    most_bytes: u64,
}

/// The contents of each Heap buffer, with its index.
fn images<'a>(executable: &'a Executable, fixed: &Bindings) -> Result<Vec<(&'a Contents, usize)>> {
    let heap = executable.plan().buffers.iter().enumerate().filter(|(_, buffer)| buffer.region == Region::Heap);
    let image = |(index, buffer): (usize, &flowg_compile::Buffer)| {
        let bytes = check::value(&buffer.bytes, fixed, u64::MAX, &buffer.name, "the size")?;
        let contents = executable.contents(index).filter(|contents| contents.len() == bytes);
        Ok((contents.ok_or_else(|| Error::Plan(format!("buffer {:?} has no image of its size", buffer.name)))?, index))
    };
    heap.map(image).collect()
}

impl Machine {
    /// Opens the device, allocates the regions and uploads the weights, telling `progress` the bytes done and their
    /// total. `fixed` gives the symbols that state depends on.
    ///
    /// `expected` lists the largest runs to come. Their memory is checked before anything is uploaded, and their
    /// pipelines are built during the upload. Any other run is prepared when it is first submitted.
    pub fn load(
        adapter: &Adapter,
        executable: Executable,
        fixed: &Bindings,
        expected: &[(String, Bindings)],
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        let (description, language) = (adapter.description(), executable.language());
        if description.language != language {
            let cause = format!("it does not run kernels in {}", format!("{language:?}").to_uppercase());
            return Err(Error::Unsupported { device: description.name, cause });
        }
        let driver = adapter.hal.open(&executable)?;
        let mut limits = driver.limits();
        limits.block_bytes = limits.block_bytes.min(adapter.block_bytes);
        limits.longest_submit = adapter.longest_submit.or(limits.longest_submit);
        let pace = Pace::new(&limits, description.kind);
        let mut evaluator = Evaluator::new(executable, limits, fixed)?;
        let chains = expected.iter().map(|(entry, sizes)| evaluator.chain(entry, sizes, Residence::default()));
        let chains = chains.collect::<Result<Vec<_>>>()?;

        let executable = &evaluator.executable;
        let images = images(executable, fixed)?;
        let working: Vec<_> = chains.iter().map(|chain| &chain.registers).collect();
        let regions = Regions::new(&driver, &evaluator.limits, executable.plan(), fixed, &working)?;
        let mut spans = regions.spans(&Layout::default());
        let images: Vec<_> =
            images.into_iter().filter_map(|(image, index)| Some((image, spans[index].take()?))).collect();
        let pipelines = Pipelines::new(executable);
        std::thread::scope(|scope| {
            let kernels = || chains.iter().flat_map(|chain| evaluator.kernels(chain));
            let (pipelines, driver) = (&pipelines, &driver);
            let preparing = scope.spawn(move || pipelines.prepare(driver, executable, kernels()));
            let uploaded = upload::upload(driver, &images, progress);
            preparing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(uploaded)
        })?;
        let (adapter, (slots, finished, counters)) = (adapter.clone(), Default::default());
        let (profile, most_bytes) = (None, u64::MAX);
        Ok(Self {
            slots,
            regions,
            pipelines,
            driver,
            adapter,
            evaluator,
            pace,
            finished,
            counters,
            profile,
            most_bytes,
        })
    }

    /// Takes another executable in place of its own. State slots that have the same name and size keep what they hold.
    /// After a failure it is as it was.
    pub fn reload(&mut self, executable: Executable, fixed: &Bindings, expected: &[(String, Bindings)]) -> Result<()> {
        self.forget_recordings()?;
        let next = Self::load(&self.adapter, executable, fixed, expected, &mut |_, _| ())?;
        next.regions.inherit(&self.regions)?;
        *self = Self { counters: self.counters, most_bytes: self.most_bytes, ..next };
        Ok(())
    }

    /// Makes [`Machine::resize`] refuse to grow [its memory](Machine::device_bytes) past so many bytes.
    pub fn limit_growth(&mut self, bytes: u64) {
        self.most_bytes = bytes;
    }

    /// Gives fixed symbols other values, after the runs already submitted. A state slot that changes its size keeps its
    /// first bytes, and gains zeros. After a failure the symbols have their former values.
    pub fn resize(&mut self, sizes: &Bindings) -> Result<()> {
        let fixed = self.evaluator.fixed_with(sizes)?;
        let changes = self.regions.plan_resize(self.evaluator.executable.plan(), &fixed, self.most_bytes)?;
        self.evaluator.try_out(&fixed)?;
        self.forget_recordings()?;
        let plan = self.evaluator.executable.plan();
        // Only slots that shrink lose anything, so they go last, and stay as they are if that fails.
        let (growing, shrinking): (Vec<_>, Vec<_>) =
            changes.into_iter().partition(|&(buffer, bytes)| bytes > self.regions.bytes_of(buffer));
        growing.into_iter().try_for_each(|(buffer, bytes)| self.regions.resize(plan, buffer, bytes))?;
        shrinking.into_iter().for_each(|(buffer, bytes)| _ = self.regions.resize(plan, buffer, bytes));
        self.evaluator.fix(fixed);
        Ok(())
    }

    /// Queues a run behind those already submitted, as one submit. It waits only if eight runs are in flight, if
    /// working memory has to grow, or if the run needs more submits before any other: for a loop, or for a watchdog.
    pub fn submit(&mut self, entry: &str, inputs: &[Tensor], bindings: &Bindings) -> Result<Ticket> {
        let chain = self.evaluator.chain(entry, bindings, Residence::default())?;
        let inputs = self.evaluator.executable.plan().entries[chain.entry].effects.inputs(inputs);
        self.prepare(&chain, inputs.iter().map(|input| (input.dtype(), input.shape())))?;
        self.launch(&chain, &inputs.iter().map(Some).collect::<Vec<_>>())
    }

    /// Waits for a run to end, and gives its outputs.
    pub fn wait(&mut self, ticket: Ticket) -> Result<Vec<Tensor>> {
        let on_host = |output| if let Output::Host(tensor) = output { Some(tensor) } else { None };
        Ok(self.outputs(ticket)?.into_iter().filter_map(on_host).collect())
    }

    /// Refuses inputs that a chain does not take, and makes room for its working memory.
    fn prepare<'a>(
        &mut self,
        chain: &'a BoundEntry,
        given: impl Iterator<Item = (DType, &'a [usize])> + Clone,
    ) -> Result<()> {
        let takes = chain.inputs.iter().map(|input| (input.dtype, &input.shape[..]));
        if !takes.clone().eq(given.clone()) {
            let ty = |(dtype, shape): (DType, &[usize])| Type::new(dtype, shape.iter().copied());
            let (takes, given): (Vec<_>, Vec<_>) = (takes.map(ty).collect(), given.map(ty).collect());
            let entry = &self.evaluator.executable.plan().entries[chain.entry].name;
            return Err(Error::Input(format!("entry {entry:?} takes {takes:?}, but was given {given:?}")));
        }
        if !self.regions.holds(&chain.registers) {
            self.forget_recordings()?;
            self.regions.grow(self.evaluator.executable.plan(), &chain.registers)?;
        }
        Ok(())
    }

    /// Submits a prepared chain, with those of its inputs that come from the host.
    fn launch(&mut self, chain: &Arc<BoundEntry>, inputs: &[Option<&Tensor>]) -> Result<Ticket> {
        /// Shared by all machines, so that none takes another's ticket for its own.
        static TICKETS: AtomicU64 = AtomicU64::new(0);

        let index = self.free_slot(chain.mapped_bytes)?;
        let (slot, executable) = (&mut self.slots[index], &self.evaluator.executable);
        slot.stage(chain, inputs);
        let record = || {
            self.pipelines.prepare(&self.driver, executable, self.evaluator.kernels(chain))?;
            Ok(Recordings { chain: chain.clone(), submits: chain.submits.iter().map(|_| None).collect() })
        };
        slot.recordings.get_or_make(|known| Arc::ptr_eq(&known.chain, chain), record)?;
        self.start(index, 0, chain.keys(inputs))?;
        let slot = &mut self.slots[index];
        self.counters.bytes_to_device += inputs.iter().flatten().map(|input| input.bytes().len() as u64).sum::<u64>();
        let ticket = Ticket(*slot.ticket.insert(TICKETS.fetch_add(1, Ordering::Relaxed)));
        if chain.has_loops() {
            slot.recordings.0[0].get(0).poll(POLLING);
            self.finish(index, false)?;
        }
        Ok(ticket)
    }

    /// Starts a submit of a slot's latest chain. What has to go in pieces ends before this returns.
    fn start(&mut self, slot: usize, submit: usize, keys: u64) -> Result<()> {
        let (Slot { recordings, staging, .. }, plan) = (&mut self.slots[slot], self.evaluator.executable.plan());
        let recordings = &mut recordings.0[0];
        let chain = recordings.chain.clone();
        if recordings.submits[submit].is_none() {
            let mut recorder =
                Recorder::new(plan, &self.pipelines, &chain, self.regions.spans(&chain.registers), staging);
            recorder.timed = self.profile.is_some();
            recordings.submits[submit] = Some(Recorded::new(&self.driver, recorder.commands(submit))?);
        }
        let launches = chain.launches_of(submit);
        let job = Job { entry: chain.entry, launches, load: chain.load, keys };
        let paced = self.pace.submit(&self.driver, recordings.get(submit), job)?;
        self.counters.submits += paced.as_ref().map_or(1, |paced| paced.submits);
        self.counters.dispatches += launches.len() as u64;
        if let Some((profile, paced)) = self.profile.as_mut().zip(paced) {
            profile.add(plan, &chain, submit, &paced.intervals);
        }
        Ok(())
    }

    fn outputs(&mut self, ticket: Ticket) -> Result<Vec<Output>> {
        if let Some(slot) = self.slots.iter().position(|slot| slot.ticket == Some(ticket.0)) {
            // With nothing queued behind this run, the time that a sleeping thread takes to wake is lost.
            if self.slots.iter().filter(|slot| slot.ticket.is_some()).count() == 1 {
                self.slots[slot].recordings.0[0].get(0).poll(POLLING);
            }
            self.finish(slot, self.slots.iter().filter(|slot| slot.is_lent()).count() < MOST_LENT)?;
        }
        let lost = || Error::Input("the ticket's run failed, or was on another machine".into());
        self.finished.remove(&ticket.0).ok_or_else(lost)?
    }

    /// Makes all state zero again, after the runs already submitted.
    pub fn reset(&mut self) -> Result<()> {
        self.regions.zero_state()
    }

    fn state(&self, slot: &str) -> Result<&Span> {
        self.regions.slots.get(slot).ok_or_else(|| Error::Input(format!("no function uses the state {slot:?}")))
    }

    /// What a state slot holds after the runs already submitted.
    pub fn read_state(&mut self, slot: &str) -> Result<Vec<u8>> {
        self.finish_all()?;
        state::read(&self.driver, self.state(slot)?)
    }

    /// Overwrites a state slot for the next run. The recorded commands stay as they are.
    pub fn write_state(&mut self, slot: &str, bytes: &[u8]) -> Result<()> {
        self.finish_all()?;
        state::write(&self.driver, self.state(slot)?, bytes)
    }

    /// A way to watch a slot in Metrics or Control, if the driver maps those.
    pub fn probe(&self, slot: &str) -> Result<Probe> {
        let cause = format!("the state {slot:?} cannot be watched during a run");
        Probe::new(self.state(slot)?).ok_or_else(|| Error::Unsupported { device: self.driver.name(), cause })
    }

    /// Times every dispatch from now on. Dispatches then run one at a time, which is slower.
    pub fn start_profile(&mut self) -> Result<()> {
        if !self.evaluator.limits.timestamps {
            let cause = "it has no timestamps to profile with".into();
            return Err(Error::Unsupported { device: self.driver.name(), cause });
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

    /// The bytes of its five regions.
    pub fn device_bytes(&self) -> u64 {
        self.regions.bytes()
    }

    /// How many runs are worth having queued, so that the device never waits for the host.
    pub fn queue_depth(&self) -> usize {
        self.evaluator.limits.queue_depth
    }

    /// The index of an idle slot with `bytes` of mapped memory.
    fn free_slot(&mut self, bytes: u64) -> Result<usize> {
        let idle = self.slots.iter().position(|slot| slot.ticket.is_none() && !slot.is_lent());
        if idle.is_none() && self.slots.len() < SLOTS {
            self.slots.push(Slot::new(&self.driver, bytes)?);
            return Ok(self.slots.len() - 1);
        }
        let oldest = (0..self.slots.len()).min_by_key(|&index| self.slots[index].ticket.unwrap_or(u64::MAX));
        let index = idle.or(oldest).unwrap_or(0);
        self.finish(index, false)?;
        self.slots[index].reserve(&self.driver, bytes).map(|()| index)
    }

    /// Waits for the run in a slot, if there is one, and takes its outputs: as views of the slot's memory if they are
    /// large and it `may_lend` that, and otherwise as copies.
    fn finish(&mut self, index: usize, may_lend: bool) -> Result<()> {
        let Some(ticket) = self.slots[index].ticket.take() else { return Ok(()) };
        let (chain, mut submit) = (self.slots[index].recordings.0[0].chain.clone(), 0);
        let outcome = loop {
            let (plan, slot) = (self.evaluator.executable.plan(), &mut self.slots[index]);
            let submitted = slot.recordings.0[0].get(submit);
            let profile = self.profile.as_mut().filter(|_| submitted.is_pending());
            submitted.wait()?;
            if let Some(profile) = profile {
                profile.add(plan, &chain, submit, &submitted.intervals()?);
            }
            let mapped = Bytes::lent(Arc::new(View::new(&slot.staging.mapped)));
            submit = match outcome(plan, &chain, &mapped, may_lend).transpose() {
                Some(outcome) => break outcome,
                None if !chain.has_loops() => {
                    break Err(Error::Plan("a chain with no loop stopped before its end".into()));
                }
                None if interrupt::is_requested() => break Err(Error::Input(interrupt::MESSAGE.into())),
                None => chain.after(submit, &mapped),
            };
            drop(mapped);
            self.start(index, submit, 0)?;
        };
        let own = chain.outputs.iter().take(outcome.as_ref().map_or(0, Vec::len));
        self.counters.bytes_to_host += own.filter(|it| it.route != Route::Resident).map(|it| it.bytes).sum::<u64>();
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
