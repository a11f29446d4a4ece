//! Runs the stages of a graph that was cut, and carries values between their devices.

use std::collections::{HashMap, VecDeque};

use flowg_ir::{Bindings, DType, Tensor};

use super::split::{Route, Stage};
use crate::{EnergyEstimate, Error, Probe, Receipt, Result, Session, Signature, Timing, Transfers};

pub(super) struct Staged {
    /// By device.
    pub(super) sessions: Vec<Option<Box<dyn Session>>>,
    pub(super) routes: Vec<Route>,
    pub(super) signatures: Vec<Signature>,
    pub(super) fixed: Bindings,
    pub(super) finished: VecDeque<Vec<Tensor>>,
}

fn run_level(
    sessions: &mut [Option<Box<dyn Session>>],
    level: &[Stage],
    sizes: &Bindings,
    values: &mut HashMap<usize, Tensor>,
) -> Result<()> {
    let lost = || Error::Device("a device lost a run".into());
    // A device without a queue works while it is being submitted to, so the others start first.
    let mut stages: Vec<_> = level.iter().collect();
    stages.sort_by_key(|stage| sessions[stage.device].as_ref().is_some_and(|session| session.queue_depth() == 1));
    for stage in &stages {
        let size = |name: &String| Tensor::from_bytes(DType::U8, [sizes.get(name).unwrap_or(0) as usize, 0], vec![]);
        let inputs = stage.inputs.iter().map(|input| values.get(input).cloned().ok_or_else(lost));
        let inputs = inputs.chain(stage.symbols.iter().map(|name| Ok(size(name)?))).collect::<Result<Vec<_>>>()?;
        sessions[stage.device].as_mut().ok_or_else(lost)?.submit(&stage.name, &inputs)?;
    }
    for stage in stages.iter().rev() {
        let outputs = sessions[stage.device].as_mut().ok_or_else(lost)?.receive()?.ok_or_else(lost)?;
        values.extend(stage.outputs.iter().copied().zip(outputs));
    }
    Ok(())
}

impl Staged {
    fn each(&mut self) -> impl Iterator<Item = &mut Box<dyn Session>> {
        self.sessions.iter_mut().flatten()
    }

    /// Asks each device in turn, since only one has any given state slot.
    fn owner<T>(&mut self, slot: &str, mut ask: impl FnMut(&mut dyn Session) -> Result<T>) -> Result<T> {
        let mut answer = Err(Error::no_state(slot));
        for session in self.each() {
            answer = answer.or_else(|_| ask(&mut **session));
        }
        answer
    }
}

impl Session for Staged {
    fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<()> {
        let route = self.routes.iter().find(|route| route.function == function);
        let route = route.ok_or_else(|| Error::not_loaded(function))?;
        let sizes = Signature::find(&self.signatures, function)?.bind(inputs, &self.fixed)?;
        let mut values = route.inputs.iter().copied().zip(inputs.iter().cloned()).collect();
        for level in route.stages.chunk_by(|a, b| a.level == b.level) {
            if let Err(cause) = run_level(&mut self.sessions, level, &sizes, &mut values) {
                self.each().for_each(|session| _ = session.drain());
                return Err(cause);
            }
        }
        self.finished.push_back(route.outputs.iter().map(|output| values[output].clone()).collect());
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<Vec<Tensor>>> {
        Ok(self.finished.pop_front())
    }

    fn reset(&mut self) -> Result<()> {
        self.each().try_for_each(|session| session.reset())
    }

    fn energy(&self) -> EnergyEstimate {
        self.sessions.iter().flatten().map(|session| session.energy()).sum()
    }

    fn receipt(&self) -> Receipt {
        let parts: Vec<_> = self.sessions.iter().flatten().map(|session| session.receipt()).collect();
        let mut steps = Vec::new();
        for route in &self.routes {
            for stage in &route.stages {
                let part = &parts[self.sessions[..stage.device].iter().flatten().count()];
                let own = part.steps.iter().filter(|step| step.function == stage.name).cloned();
                steps.extend(own.map(|step| crate::StepReceipt { function: route.function.clone(), ..step }));
            }
        }
        Receipt {
            device: parts.iter().map(|part| &*part.device).collect::<Vec<_>>().join(","),
            submits: parts.iter().map(|part| part.submits).sum(),
            dispatches: parts.iter().map(|part| part.dispatches).sum(),
            energy: parts.iter().map(|part| part.energy).sum(),
            steps,
        }
    }

    fn resize(&mut self, sizes: &Bindings) -> Result<()> {
        let (former, outcome) = (self.fixed.clone(), self.each().try_for_each(|session| session.resize(sizes)));
        match outcome {
            Ok(()) => self.fixed = former.iter().chain(sizes.iter()).collect(),
            Err(_) => self.each().for_each(|session| _ = session.resize(&former)),
        }
        outcome
    }

    fn read_state(&mut self, slot: &str) -> Result<Vec<u8>> {
        self.owner(slot, |session| session.read_state(slot))
    }

    fn write_state(&mut self, slot: &str, bytes: &[u8]) -> Result<()> {
        self.owner(slot, |session| session.write_state(slot, bytes))
    }

    fn probe(&mut self, slot: &str) -> Result<Probe> {
        self.owner(slot, |session| session.probe(slot))
    }

    fn transfers(&self) -> Transfers {
        let add = |sum: Transfers, part: Transfers| Transfers {
            to_device: sum.to_device + part.to_device,
            to_host: sum.to_host + part.to_host,
        };
        self.sessions.iter().flatten().map(|session| session.transfers()).fold(Transfers::default(), add)
    }

    /// Those of the first device, which a limit is meant for.
    fn device_bytes(&self) -> u64 {
        self.sessions.iter().flatten().next().map_or(0, |session| session.device_bytes())
    }

    fn start_profile(&mut self) -> Result<()> {
        self.each().try_for_each(|session| session.start_profile())
    }

    fn end_profile(&mut self) -> Result<Vec<Timing>> {
        Ok(self.each().map(|session| session.end_profile()).collect::<Result<Vec<_>>>()?.concat())
    }
}
