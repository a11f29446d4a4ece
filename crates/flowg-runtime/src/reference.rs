//! The device `ref`: the IR's interpreter.

use std::collections::VecDeque;

use flowg_ir::{Bindings, Interpreter, Module, StateId, Tensor};

use crate::energy::{Dispatches, metered};
use crate::{Device, DeviceInfo, DeviceKind, Error, Receipt, Result, Session, Signature, Workload};

const ID: &str = "ref";

pub(crate) struct Reference;

impl Device for Reference {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(ID, "reference interpreter", DeviceKind::Reference)
    }

    fn load(&self, workload: &Workload, _: &mut dyn FnMut(u64, u64)) -> Result<Box<dyn Session>> {
        let (model, module) = (&workload.model, workload.graph()?);
        let interpreter = Interpreter::new(&module, &workload.fixed)?;
        let receipt = Receipt::new(ID, 0, 0);
        let dispatches = Dispatches::of_nodes(&module);
        let session = Loaded {
            module,
            interpreter,
            signatures: model.signatures(),
            fixed: workload.fixed.clone(),
            finished: VecDeque::new(),
            receipt,
        };
        metered(session, dispatches, self.info(), workload)
    }
}

struct Loaded {
    module: Module,
    interpreter: Interpreter,
    signatures: Vec<Signature>,
    fixed: Bindings,
    finished: VecDeque<Vec<Tensor>>,
    receipt: Receipt,
}

impl Loaded {
    fn slot(&self, name: &str) -> Result<StateId> {
        self.module.state_ids().find(|&id| self.module.state(id).name() == name).ok_or_else(|| Error::no_state(name))
    }
}

impl Session for Loaded {
    fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<()> {
        if let Some(signature) = self.signatures.iter().find(|signature| signature.name == function) {
            signature.bind(inputs, &self.fixed)?;
        }
        self.finished.push_back(self.interpreter.run(function, inputs)?);
        self.receipt.submits += 1;
        self.receipt.dispatches += self.module.function(function).map_or(0, |function| function.nodes().len() as u64);
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<Vec<Tensor>>> {
        Ok(self.finished.pop_front())
    }

    fn reset(&mut self) -> Result<()> {
        self.interpreter.reset();
        Ok(())
    }

    fn resize(&mut self, sizes: &Bindings) -> Result<()> {
        self.interpreter.resize(sizes)?;
        self.fixed = self.fixed.iter().chain(sizes.iter()).collect();
        Ok(())
    }

    fn read_state(&mut self, slot: &str) -> Result<Vec<u8>> {
        Ok(self.interpreter.state(self.slot(slot)?)?.bytes().to_vec())
    }

    fn write_state(&mut self, slot: &str, bytes: &[u8]) -> Result<()> {
        let (id, ty) = self.slot(slot).map(|id| (id, self.module.state(id).ty()))?;
        Ok(self.interpreter.set_state(id, &Tensor::from_bytes(ty.dtype(), ty.eval(&self.fixed)?, bytes.to_vec())?)?)
    }

    fn receipt(&self) -> Receipt {
        self.receipt.clone()
    }
}
