//! Runs whose tensors stay on the device.
//!
//! A recording names fixed places in Registers, so device tensors are copied to and from those, on the device.

use std::sync::Arc;

use flowg_ir::Bindings;

use super::Machine;
use super::chain::{BoundEntry, Residence};
use super::memory::allocate;
use super::outcome::Output;
use crate::error::Result;
use crate::hal::{Command, Memory, Recorded, Span};
use crate::tensor::{AnyTensor, DeviceTensor};

impl Machine {
    /// Runs an entry after those already submitted, and leaves its outputs on the device. An input that lies on
    /// another device comes by way of the host.
    pub fn run_resident(&mut self, entry: &str, inputs: &[AnyTensor], bindings: &Bindings) -> Result<Vec<AnyTensor>> {
        let inputs = inputs.iter().map(|input| self.reachable(input)).collect::<Result<Vec<_>>>()?;
        let residence = Residence { inputs: inputs.iter().map(|it| it.as_host().is_none()).collect(), outputs: true };
        let chain = self.evaluator.chain(entry, bindings, residence)?;
        let inputs = self.evaluator.executable.plan().entries[chain.entry].effects.inputs(&inputs);
        self.prepare(&chain, inputs.iter().map(|input| (input.dtype(), input.shape())))?;

        let spans = self.regions.spans(&chain.registers);
        let copies = inputs.iter().zip(&chain.inputs).filter_map(|(input, transfer)| match input {
            AnyTensor::Device(tensor) => Command::copy(tensor.span.clone(), spans[transfer.buffer].as_ref()?),
            AnyTensor::Host(_) => None,
        });
        let mut arriving = Recorded::new(&self.driver, copies)?;
        arriving.submit()?;
        let ticket = self.launch(&chain, &inputs.iter().map(AnyTensor::as_host).collect::<Vec<_>>())?;
        let outputs = self.outputs(ticket)?;
        arriving.wait()?;
        self.detach(&chain, &spans, outputs)
    }

    /// The tensor itself, or a copy on the host if it lies on another device.
    fn reachable(&mut self, input: &AnyTensor) -> Result<AnyTensor> {
        match input {
            AnyTensor::Device(tensor) if !Arc::ptr_eq(&tensor.driver, &self.driver) => {
                self.counters.bytes_to_host += tensor.span.bytes;
                input.to_host().map(AnyTensor::Host)
            }
            _ => Ok(input.clone()),
        }
    }

    /// Copies the outputs of the run that has just ended out of Registers, which the next run overwrites.
    fn detach(&self, chain: &BoundEntry, spans: &[Option<Span>], outputs: Vec<Output>) -> Result<Vec<AnyTensor>> {
        let (mut tensors, mut copies) = (Vec::new(), Vec::new());
        for (output, transfer) in outputs.into_iter().zip(&chain.outputs) {
            tensors.push(match output {
                Output::Host(tensor) => tensor.into(),
                Output::Resident(shape) => {
                    let bytes = (shape.iter().product::<usize>() * transfer.dtype.bytes()) as u64;
                    let span = Span::new(&allocate(&self.driver, bytes, Memory::Device)?, 0, bytes);
                    copies.extend(spans[transfer.buffer].as_ref().and_then(|it| Command::copy(it.at(0, bytes), &span)));
                    AnyTensor::Device(DeviceTensor { driver: self.driver.clone(), span, dtype: transfer.dtype, shape })
                }
            });
        }
        Recorded::run(&self.driver, copies).map(|()| tensors)
    }
}
