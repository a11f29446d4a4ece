//! The devices that the VM drives: `vulkan:N`, `cuda:N`, `webgpu` and `wasm`.

use std::collections::VecDeque;
use std::sync::Arc;

use flowg_compile::{Executable, Language, Target};
use flowg_emit::{WasmProgram, WebProgram, ptx, spirv};
use flowg_ir::{Bindings, Tensor};
use flowg_vm::{Adapter, Kind, Machine, Ticket};

use crate::energy::{Dispatches, metered};
use crate::{AnyTensor, Device, DeviceInfo, DeviceKind, Probe, Receipt, Result, Session, Signature};
use crate::{Timing, Transfers, Workload};

#[derive(Clone)]
pub(crate) struct VmDevice {
    id: String,
    pub(crate) adapter: Adapter,
}

impl VmDevice {
    pub(crate) fn new(id: impl Into<String>, adapter: Adapter) -> Self {
        Self { id: id.into(), adapter }
    }

    /// The devices `FAMILY:0`, `FAMILY:1` and so on.
    pub(crate) fn numbered(family: &str, adapters: Vec<Adapter>) -> Vec<Self> {
        adapters
            .into_iter()
            .enumerate()
            .map(|(index, adapter)| Self::new(format!("{family}:{index}"), adapter))
            .collect()
    }

    /// What kernels are built for: this device, the workload's largest sizes, and what tuning has found.
    pub(crate) fn target(&self, workload: &Workload) -> Result<Target> {
        let mut target = crate::check::trusted_target(self)?;
        target.usual = workload.usual();
        target.winners = crate::tuning::winners(&self.adapter);
        Ok(target)
    }

    fn executable(&self, workload: &Workload, target: &Target) -> Result<Executable> {
        let language = self.adapter.description().language;
        if let Some(stored) = workload.model.executable().filter(|stored| stored.language() == language) {
            crate::check::trust(self, stored.target())?;
            return workload.model.check_kernels().map(|()| stored.clone());
        }
        let module = workload.shaped(workload.graph()?);
        Ok(match language {
            Language::Spirv => spirv::compile(&module, target)?,
            Language::Ptx if cfg!(feature = "cuda") => ptx::compile(&module, target)?,
            Language::Wgsl if cfg!(feature = "webgpu") => WebProgram::compile(&module, target)?.into_executable(),
            Language::Wasm if cfg!(feature = "wasm") => WasmProgram::compile(&module)?.into_executable(),
            _ => unreachable!("a build without a driver has no such adapter"),
        })
    }

    pub(crate) fn load_for(
        &self,
        workload: &Workload,
        target: &Target,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Box<dyn Session>> {
        let executable = self.executable(workload, target)?;
        let dispatches = Dispatches::of_plan(executable.plan());
        let mut machine = Machine::load(&self.adapter, executable, &workload.fixed, &workload.expected, progress)?;
        workload.most_bytes.into_iter().for_each(|bytes| machine.limit_growth(bytes));
        let (signatures, fixed) = (workload.model.signatures(), workload.fixed.clone());
        let session = Loaded { device: self.clone(), machine, signatures, fixed, queued: VecDeque::new() };
        metered(session, dispatches, self.info(), workload)
    }
}

impl Device for VmDevice {
    fn info(&self) -> DeviceInfo {
        let (description, target) = (self.adapter.description(), self.adapter.target());
        DeviceInfo {
            id: self.id.clone(),
            name: description.name,
            kind: match description.kind {
                Kind::Discrete => DeviceKind::Discrete,
                Kind::Software => DeviceKind::Software,
                _ => DeviceKind::Integrated,
            },
            driver: Some(description.driver),
            memory_bytes: description.memory_bytes,
            problem: target.as_ref().err().map(ToString::to_string),
            target: target.ok().flatten(),
        }
    }

    fn free_bytes(&self) -> Option<u64> {
        self.adapter.available_bytes().or(self.adapter.description().memory_bytes)
    }

    fn load(&self, workload: &Workload, progress: &mut dyn FnMut(u64, u64)) -> Result<Box<dyn Session>> {
        self.load_for(workload, &self.target(workload)?, progress)
    }
}

struct Loaded {
    device: VmDevice,
    machine: Machine,
    signatures: Vec<Signature>,
    fixed: Bindings,
    queued: VecDeque<Ticket>,
}

impl Session for Loaded {
    fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<()> {
        let bindings = Signature::find(&self.signatures, function)?.bind(inputs, &self.fixed)?;
        self.queued.push_back(self.machine.submit(function, inputs, &bindings)?);
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<Vec<Tensor>>> {
        Ok(self.queued.pop_front().map(|ticket| self.machine.wait(ticket)).transpose()?)
    }

    fn run_resident(&mut self, function: &str, inputs: &[AnyTensor]) -> Result<Vec<AnyTensor>> {
        self.drain()?;
        let bindings = Signature::find(&self.signatures, function)?.bind_resident(inputs, &self.fixed)?;
        Ok(self.machine.run_resident(function, inputs, &bindings)?)
    }

    fn transfers(&self) -> Transfers {
        let counters = self.machine.counters();
        Transfers { to_device: counters.bytes_to_device, to_host: counters.bytes_to_host }
    }

    fn queue_depth(&self) -> usize {
        self.machine.queue_depth()
    }

    fn reset(&mut self) -> Result<()> {
        Ok(self.machine.reset()?)
    }

    fn resize(&mut self, sizes: &Bindings) -> Result<()> {
        self.machine.resize(sizes)?;
        self.fixed = self.fixed.iter().chain(sizes.iter()).collect();
        Ok(())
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
        let executable = self.device.executable(workload, &self.device.target(workload)?)?;
        self.machine.reload(executable, &workload.fixed, &workload.expected)?;
        (self.signatures, self.fixed) = (workload.model.signatures(), workload.fixed.clone());
        self.queued.clear();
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
