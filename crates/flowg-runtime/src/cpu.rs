//! The device `cpu`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use flowg_cpu::{Machine, Processor};
use flowg_ir::{Bindings, Tensor};

use crate::energy::{Dispatches, metered};
use crate::{Device, DeviceInfo, DeviceKind, Error, Probe, Receipt, Result, Session, Signature, Timing, Workload};

const ID: &str = "cpu";

impl Device for Processor {
    fn info(&self) -> DeviceInfo {
        let plural = if self.threads() == 1 { "" } else { "s" };
        DeviceInfo {
            id: ID.into(),
            name: Self::name(),
            kind: DeviceKind::Cpu,
            driver: Some(format!("{} kernels on {} thread{plural}", self.simd(), self.threads())),
            memory_bytes: Self::memory_bytes(),
            target: None,
            problem: None,
        }
    }

    fn load(&self, workload: &Workload, progress: &mut dyn FnMut(u64, u64)) -> Result<Box<dyn Session>> {
        let machine = Machine::load(*self, &workload.graph()?, &workload.fixed, &workload.expected, progress)?;
        let (signatures, fixed) = (workload.model.signatures(), workload.fixed.clone());
        let dispatches = Dispatches::of_schedule(machine.schedule());
        let session = Loaded { processor: *self, machine, signatures, fixed, finished: VecDeque::new(), submits: 0 };
        metered(session, dispatches, self.info(), workload)
    }
}

struct Loaded {
    processor: Processor,
    machine: Machine,
    signatures: Vec<Signature>,
    fixed: Bindings,
    finished: VecDeque<Vec<Tensor>>,
    submits: u64,
}

impl Session for Loaded {
    fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<()> {
        let signature = Signature::find(&self.signatures, function)?;
        // A function without inputs, as the one that decodes, has no sizes but the fixed ones.
        let bound = match inputs {
            [] if signature.inputs.is_empty() && signature.assumed.is_empty() => None,
            _ => Some(signature.bind(inputs, &self.fixed)?),
        };
        self.machine.run(function, inputs, bound.as_ref().unwrap_or(&self.fixed))?;
        self.finished.push_back(self.machine.outputs()?);
        self.submits += 1;
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<Vec<Tensor>>> {
        Ok(self.finished.pop_front())
    }

    fn reset(&mut self) -> Result<()> {
        self.machine.reset();
        Ok(())
    }

    fn resize(&mut self, sizes: &Bindings) -> Result<()> {
        let fixed = self.fixed.iter().chain(sizes.iter()).collect();
        self.machine.resize(&fixed)?;
        self.fixed = fixed;
        Ok(())
    }

    fn read_state(&mut self, slot: &str) -> Result<Vec<u8>> {
        self.machine.state(slot).map(|bytes| bytes.to_vec()).ok_or_else(|| Error::no_state(slot))
    }

    fn write_state(&mut self, slot: &str, bytes: &[u8]) -> Result<()> {
        match self.machine.state(slot).ok_or_else(|| Error::no_state(slot))? {
            own if own.len() == bytes.len() => own.copy_from_slice(bytes),
            own => return Err(Error::Input(format!("the state slot holds {} bytes, not {}", own.len(), bytes.len()))),
        }
        Ok(())
    }

    fn probe(&mut self, slot: &str) -> Result<Probe> {
        let live = self.machine.watch(slot).ok_or_else(|| Error::no_state(slot))?;
        Ok(Arc::new(move |words| {
            words.iter_mut().zip(&*live).for_each(|(word, live)| *word = live.load(Ordering::Relaxed))
        }))
    }

    fn reload(&mut self, workload: &Workload) -> Result<()> {
        let mut next =
            Machine::load(self.processor, &workload.graph()?, &workload.fixed, &workload.expected, &mut |_, _| ())?;
        next.inherit(&mut self.machine);
        (self.machine, self.signatures, self.fixed) = (next, workload.model.signatures(), workload.fixed.clone());
        Ok(())
    }

    fn receipt(&self) -> Receipt {
        Receipt::new(ID, self.submits, self.machine.dispatches())
    }

    fn device_bytes(&self) -> u64 {
        self.machine.bytes()
    }

    fn start_profile(&mut self) -> Result<()> {
        self.machine.start_profile();
        Ok(())
    }

    fn end_profile(&mut self) -> Result<Vec<Timing>> {
        let convert = |own: flowg_cpu::Timing| {
            let mut timing = Timing::default();
            (timing.entry, timing.index, timing.step, timing.kernel) =
                (own.function, own.index, own.task, own.kind.into());
            (timing.count, timing.nanoseconds, timing.bytes) = (own.count, own.nanoseconds, own.bytes);
            timing.operations = own.operations;
            timing
        };
        Ok(self.machine.end_profile().into_iter().map(convert).collect())
    }
}
