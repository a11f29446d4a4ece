//! The devices `vulkan:N`.

use std::collections::VecDeque;
use std::sync::Arc;

use flowg_compile::Target;
use flowg_emit::Executable;
use flowg_ir::{Bindings, Tensor};
use flowg_vm::{Adapter, Kind, Machine, Ticket};

use crate::energy::{Chain, metered};
use crate::model::Form;
use crate::{Device, DeviceInfo, DeviceKind, Probe, Receipt, Result, Session, Signature, Timing, Workload};

#[derive(Clone)]
pub(crate) struct Vulkan {
    id: String,
    pub(crate) adapter: Adapter,
}

impl Vulkan {
    pub(crate) fn all() -> Result<Vec<Self>, flowg_vm::Error> {
        Ok(flowg_vm::adapters()?
            .into_iter()
            .enumerate()
            .map(|(index, adapter)| Self { id: format!("vulkan:{index}"), adapter })
            .collect())
    }

    /// What kernels are built for: this device, the workload's largest sizes, and what tuning has found.
    pub(crate) fn target(&self, workload: &Workload) -> Result<Target> {
        let mut target = self.adapter.target()?;
        target.usual = workload.usual();
        target.winners = crate::tuning::winners(&self.adapter);
        Ok(target)
    }

    pub(crate) fn load_for(
        &self,
        workload: &Workload,
        target: &Target,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Box<dyn Session>> {
        let executable = executable(workload, target)?;
        let chains = Chain::of_plan(executable.plan());
        let machine = Machine::load(&self.adapter, executable, &workload.fixed, &workload.expected, progress)?;
        let (signatures, fixed) = (workload.model.signatures(), workload.fixed.clone());
        let session = Loaded { device: self.clone(), machine, signatures, fixed, queued: VecDeque::new() };
        metered(session, chains, self.info(), workload)
    }
}

fn executable(workload: &Workload, target: &Target) -> Result<Executable> {
    workload.model.check_kernels()?;
    match &workload.model.form {
        Form::Compiled(executable) => Ok(executable.clone()),
        Form::Undetermined(_) => Err(workload.model.no_graph()),
        Form::Graph(module) => Ok(Executable::compile(&workload.expected_of(module), target)?),
    }
}

impl Device for Vulkan {
    fn info(&self) -> DeviceInfo {
        let target = self.adapter.target();
        DeviceInfo {
            id: self.id.clone(),
            name: self.adapter.name(),
            kind: match self.adapter.kind() {
                Kind::Discrete => DeviceKind::Discrete,
                Kind::Software => DeviceKind::Software,
                _ => DeviceKind::Integrated,
            },
            driver: Some(self.adapter.driver().into()),
            memory_bytes: Some(self.adapter.memory_bytes()),
            problem: target.as_ref().err().map(ToString::to_string),
            target: target.ok(),
        }
    }

    fn free_bytes(&self) -> Option<u64> {
        self.adapter.available_bytes().or(Some(self.adapter.memory_bytes()))
    }

    fn load(&self, workload: &Workload, progress: &mut dyn FnMut(u64, u64)) -> Result<Box<dyn Session>> {
        self.load_for(workload, &self.target(workload)?, progress)
    }
}

struct Loaded {
    device: Vulkan,
    machine: Machine,
    signatures: Vec<Signature>,
    fixed: Bindings,
    queued: VecDeque<Ticket>,
}

impl Session for Loaded {
    fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<()> {
        let signature = Signature::find(&self.signatures, function)?;
        let bindings = signature.bind(inputs, &self.fixed)?;
        self.queued.push_back(self.machine.submit(function, inputs, &bindings)?);
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<Vec<Tensor>>> {
        Ok(self.queued.pop_front().map(|ticket| self.machine.wait(ticket)).transpose()?)
    }

    fn queue_depth(&self) -> usize {
        4
    }

    fn reset(&mut self) -> Result<()> {
        Ok(self.machine.reset()?)
    }

    fn read_state(&mut self, slot: &str) -> Result<Vec<u8>> {
        Ok(self.machine.read_state(slot)?)
    }

    fn write_state(&mut self, slot: &str, bytes: &[u8]) -> Result<()> {
        Ok(self.machine.write_state(slot, bytes)?)
    }

    fn probe(&mut self, slot: &str) -> Result<Probe> {
        let probe = self.machine.probe(slot)?;
        Ok(Arc::new(move |words| probe.read(words)))
    }

    fn reload(&mut self, workload: &Workload) -> Result<()> {
        self.machine.reload(
            executable(workload, &self.device.target(workload)?)?,
            &workload.fixed,
            &workload.expected,
        )?;
        (self.signatures, self.fixed, self.queued) =
            (workload.model.signatures(), workload.fixed.clone(), VecDeque::new());
        Ok(())
    }

    fn receipt(&self) -> Receipt {
        let counters = self.machine.counters();
        Receipt::new(&self.device.id, counters.submits, counters.dispatches)
    }

    fn device_bytes(&self) -> u64 {
        self.machine.device_bytes()
    }

    fn start_profile(&mut self) -> Result<()> {
        Ok(self.machine.start_profile()?)
    }

    fn end_profile(&mut self) -> Result<Vec<Timing>> {
        Ok(self.machine.end_profile()?)
    }
}
