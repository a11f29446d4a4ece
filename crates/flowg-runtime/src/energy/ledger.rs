//! Keeps count of the work that a session does and of the time that it takes, and prices both.

use std::time::{Duration, Instant};

use flowg_energy::{Amount, number};
use flowg_ir::{Bindings, DType, Tensor, Type, Watch};

use super::{Cost, Costs, Dispatches, EnergyEstimate, Receipt, StepReceipt};
use crate::placement::Sketch;
use crate::{AnyTensor, DeviceInfo, DeviceKind, Probe, Result, Session, Signature, Timing, Transfers, Workload};

/// Runs of one function at the same sizes.
#[derive(Default)]
struct Stretch {
    shapes: Vec<Vec<usize>>,
    amounts: Vec<[Amount; 2]>,
    transfer: f64,
    runs: f64,
    /// Summed over the runs.
    keys: f64,
    dispatches: f64,
}

/// An input, as far as the ledger can see it.
struct Given<'a> {
    dtype: DType,
    shape: &'a [usize],
    on_host: Option<&'a Tensor>,
}

struct Account {
    chain: Dispatches,
    signature: Signature,
    /// Whether it attends to a cache, and which input then has the positions.
    attends: Option<Option<usize>>,
    /// Of the earlier stretches.
    totals: Vec<Amount>,
    transferred: f64,
    open: Option<Stretch>,
}

impl Account {
    fn totals(&self) -> impl Iterator<Item = Amount> {
        let (steps, open) = (&self.chain.steps, self.open.as_ref().filter(|open| open.runs > 0.0));
        // The device tells only how many dispatches there were. Those beyond one of each step go to the loops.
        let looped = steps.iter().filter(|step| step.iterations.is_some()).count() as f64;
        let times = move |open: &Stretch, is_looped: bool| match open.dispatches - open.runs * steps.len() as f64 {
            more if more > 0.0 && looped > 0.0 => open.runs + if is_looped { more / looped } else { 0.0 },
            _ => open.dispatches / steps.len() as f64,
        };
        steps.iter().zip(&self.totals).enumerate().map(move |(index, (step, &total))| {
            open.map_or(total, |open| {
                let [each, per_key] = open.amounts[index];
                total.plus(each.plus(per_key, step.seen(open.keys / open.runs)), times(open, step.iterations.is_some()))
            })
        })
    }

    fn transferred(&self) -> f64 {
        self.transferred + self.open.as_ref().map_or(0.0, |open| open.runs * open.transfer)
    }

    fn stretch(&mut self, inputs: &[Given<'_>], fixed: &Bindings) -> &mut Stretch {
        if self.open.as_ref().is_none_or(|open| !open.shapes.iter().eq(inputs.iter().map(|input| input.shape))) {
            (self.totals, self.transferred) = (self.totals().collect(), self.transferred());
            let types: Vec<_> = inputs.iter().map(|it| Type::new(it.dtype, it.shape.iter().copied())).collect();
            let sizes = self.signature.bind_types(&types, fixed).unwrap_or_default();
            self.open = Some(Stretch {
                shapes: inputs.iter().map(|input| input.shape.into()).collect(),
                amounts: self.chain.steps.iter().map(|step| step.amounts(&sizes)).collect(),
                transfer: number(&self.chain.transfer, &sizes),
                ..Stretch::default()
            });
        }
        self.open.get_or_insert_default()
    }
}

struct Metered {
    inner: Box<dyn Session>,
    device: DeviceInfo,
    costs: Costs,
    fixed: Bindings,
    /// The files that its runs still read weights from.
    files: Watch,
    accounts: Vec<Account>,
    /// The keys that the last token saw. A function that keeps its positions in state is taken to go on from there.
    keys: f64,
    submits: f64,
    /// The time for which the device had work, up to the start of the runs that are still queued.
    busy: Duration,
    since: Instant,
    queued: usize,
}

fn accounts(dispatches: Vec<Dispatches>, workload: &Workload) -> Vec<Account> {
    let signatures = workload.model.signatures();
    let account = |chain: Dispatches| {
        Some(Account {
            signature: Signature::find(&signatures, &chain.function).ok()?.clone(),
            attends: chain.steps.iter().find_map(|step| Some(step.work.per_key.as_ref()?.positions)),
            totals: vec![Amount::default(); chain.steps.len()],
            chain,
            transferred: 0.0,
            open: None,
        })
    };
    dispatches.into_iter().filter_map(account).collect()
}

/// Checks the files that a device has just loaded. The processor goes on reading them; any other device has a copy.
fn still_read(device: &DeviceInfo, workload: &Workload) -> Result<Watch> {
    workload.model.files.check()?;
    let reads_files = matches!(device.kind, DeviceKind::Cpu | DeviceKind::Reference);
    Ok(if reads_files { workload.model.files.clone() } else { Watch::default() })
}

/// `session` with energy on its receipts, and with no result from a file that has changed.
/// `dispatches` are those of its functions.
pub(crate) fn metered(
    session: impl Session + 'static,
    dispatches: Vec<Dispatches>,
    device: DeviceInfo,
    workload: &Workload,
) -> Result<Box<dyn Session>> {
    Ok(Box::new(Metered {
        inner: Box::new(session),
        files: still_read(&device, workload)?,
        costs: Costs::of(&device),
        device,
        fixed: workload.fixed.clone(),
        accounts: accounts(dispatches, workload),
        keys: 0.0,
        submits: 0.0,
        busy: Duration::ZERO,
        since: Instant::now(),
        queued: 0,
    }))
}

impl Metered {
    fn seconds(&self) -> f64 {
        (self.busy + if self.queued > 0 { self.since.elapsed() } else { Duration::ZERO }).as_secs_f64()
    }

    /// Each step, its dispatches and their cost in the model.
    fn steps(&self) -> impl Iterator<Item = (&Account, &str, f64, Cost)> {
        self.accounts.iter().filter(|account| account.open.is_some()).flat_map(move |account| {
            let steps = account.chain.steps.iter().zip(account.totals());
            steps.map(move |(step, total)| {
                (account, &*step.name, total.dispatches, self.costs.of_step(&step.kind, total))
            })
        })
    }
}

/// Whole numbers in the proportions of `weights`, which add up to `total` unless all weights are zero.
fn apportion(total: u64, weights: Vec<f64>) -> impl Iterator<Item = u64> {
    let (all, mut so_far, mut given) = (weights.iter().sum::<f64>(), 0.0, 0);
    weights.into_iter().map(move |weight| {
        so_far += weight;
        let due = if so_far == all { total } else { ((so_far / all * total as f64).round() as u64).min(total) };
        due - std::mem::replace(&mut given, due)
    })
}

impl Metered {
    /// Enters a run that `start` queues.
    fn enter<T>(
        &mut self,
        function: &str,
        inputs: &[Given<'_>],
        start: impl FnOnce(&mut dyn Session) -> Result<T>,
    ) -> Result<T> {
        let account = self.accounts.iter_mut().find(|account| account.chain.function == function);
        let has_control_flow = account.as_ref().is_some_and(|account| account.chain.has_control_flow);
        let (before, started) = (has_control_flow.then(|| self.inner.receipt().dispatches), Instant::now());
        let submitted = start(&mut *self.inner);
        // The processor has done the run by now, and any other device has copied the inputs.
        if let Err(changed) = self
            .files
            .check()
            .and_then(|()| Watch::of(inputs.iter().filter_map(|it| Some(it.on_host?.bytes()))).check())
        {
            (_, self.queued) = (self.inner.drain(), 0);
            return Err(changed.into());
        }
        let submitted = submitted?;
        self.since = if self.queued == 0 { started } else { self.since };
        (self.queued, self.submits) = (self.queued + 1, self.submits + 1.0);

        let Some(account) = account else { return Ok(submitted) };
        let mut keys = 0.0;
        if let Some(input) = account.attends {
            let given = input.and_then(|input| inputs.get(input)?.on_host).filter(|given| given.dtype() == DType::I32);
            let seen = given.map_or_else(|| vec![self.keys], Tensor::to_f64).into_iter().map(|at| at.max(0.0) + 1.0);
            keys = seen.clone().sum::<f64>() / seen.len().max(1) as f64;
            self.keys = seen.fold(0.0, f64::max);
        }
        let dispatches =
            before.map_or(account.chain.steps.len() as u64, |before| self.inner.receipt().dispatches - before);
        let open = account.stretch(inputs, &self.fixed);
        (open.runs, open.keys, open.dispatches) =
            (open.runs + 1.0, open.keys + keys, open.dispatches + dispatches as f64);
        Ok(submitted)
    }

    /// Notes that the oldest queued run has ended.
    fn leave(&mut self) {
        if self.queued == 1 {
            self.busy += self.since.elapsed();
        }
        self.queued = self.queued.saturating_sub(1);
    }
}

impl Session for Metered {
    fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<()> {
        let given = inputs.iter().map(|it| Given { dtype: it.dtype(), shape: it.shape(), on_host: Some(it) });
        self.enter(function, &given.collect::<Vec<_>>(), |session| session.submit(function, inputs))
    }

    fn receive(&mut self) -> Result<Option<Vec<Tensor>>> {
        let outputs = self.inner.receive();
        self.leave();
        outputs
    }

    fn run_resident(&mut self, function: &str, inputs: &[AnyTensor]) -> Result<Vec<AnyTensor>> {
        self.drain()?;
        let given = inputs.iter().map(|it| Given { dtype: it.dtype(), shape: it.shape(), on_host: it.as_host() });
        let outputs =
            self.enter(function, &given.collect::<Vec<_>>(), |session| session.run_resident(function, inputs));
        self.leave();
        outputs
    }

    fn transfers(&self) -> Transfers {
        self.inner.transfers()
    }

    fn queue_depth(&self) -> usize {
        self.inner.queue_depth()
    }

    fn reset(&mut self) -> Result<()> {
        self.keys = 0.0;
        self.inner.reset()
    }

    fn energy(&self) -> EnergyEstimate {
        let runs = self.costs.of_runs(self.submits, self.accounts.iter().map(Account::transferred).sum());
        let joules = self.steps().fold(runs.joules, |joules, (.., cost)| joules + cost.joules);
        EnergyEstimate::new(self.costs.with_idle(joules, self.seconds()), self.costs.counter.is_some())
    }

    /// The time that was really taken, and the cost of submits, fall to the steps in the proportions of the model.
    fn receipt(&self) -> Receipt {
        let (mut receipt, whole) = (self.inner.receipt(), self.energy());
        let counts = apportion(receipt.dispatches, self.steps().map(|(_, _, count, _)| count).collect());
        let ran: Vec<_> = self.steps().zip(counts).filter(|&(_, count)| count > 0).collect();
        let weights = ran.iter().map(|((.., cost), _)| cost.joules + self.costs.idle_watts * cost.seconds).collect();
        for (&((account, name, ..), count), picojoules) in ran.iter().zip(apportion(whole.picojoules, weights)) {
            let (function, device) = (account.chain.function.clone(), receipt.device.clone());
            let mut energy = whole;
            energy.picojoules = picojoules;
            receipt.steps.push(StepReceipt { function, name: name.into(), device, count, energy });
        }
        Receipt { energy: whole, ..receipt }
    }

    fn resize(&mut self, sizes: &Bindings) -> Result<()> {
        self.inner.resize(sizes)?;
        self.fixed = self.fixed.iter().chain(sizes.iter()).collect();
        Ok(())
    }

    fn read_state(&mut self, slot: &str) -> Result<Vec<u8>> {
        self.inner.read_state(slot)
    }

    fn write_state(&mut self, slot: &str, bytes: &[u8]) -> Result<()> {
        self.inner.write_state(slot, bytes)
    }

    fn probe(&mut self, slot: &str) -> Result<Probe> {
        self.inner.probe(slot)
    }

    /// The ledger goes on, with the schedule's steps standing for the new dispatches.
    fn reload(&mut self, workload: &Workload) -> Result<()> {
        self.inner.reload(workload)?;
        self.files = still_read(&self.device, workload)?;
        let dispatches = Sketch::of(workload, &self.device).map_or_else(|_| vec![], |sketch| sketch.dispatches);
        self.accounts.retain(|account| account.open.is_some());
        self.accounts.splice(..0, accounts(dispatches, workload));
        (self.fixed, self.queued) = (workload.fixed.clone(), 0);
        Ok(())
    }

    fn device_bytes(&self) -> u64 {
        self.inner.device_bytes()
    }

    fn start_profile(&mut self) -> Result<()> {
        self.inner.start_profile()
    }

    fn end_profile(&mut self) -> Result<Vec<Timing>> {
        self.inner.end_profile()
    }
}
