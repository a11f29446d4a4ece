//! What a submit has left in its mapped memory.

use flowg_compile::{Plan, Port};
use flowg_ir::{Bytes, Tensor, Type};

use crate::chain::{Chain, Transfer};
use crate::error::{Error, Result};

/// An output of this many bytes is worth not copying.
const LENT_BYTES: usize = 1 << 20;

/// The outputs, or none if the run has not ended. Large ones are views of `mapped` if it `may_lend` them.
pub(crate) fn outcome(plan: &Plan, chain: &Chain, mapped: &Bytes, may_lend: bool) -> Result<Option<Vec<Tensor>>> {
    let entry = &plan.entries[chain.entry];
    let mut measured = None;
    if let Some((steering, status)) = entry.steering.as_ref().zip(chain.status.as_ref()) {
        let bindings = measured.insert(chain.bindings.clone());
        if !steering.has_ended(&mapped[status.offset as usize..], bindings).map_err(Error::Input)? {
            return Ok(None);
        }
    }
    let output = |(port, transfer): (&Port, &Transfer)| {
        let refuse = |cause: String| Error::Plan(format!("output {:?}: {cause}", port.name));
        let shape = match &measured {
            Some(bindings) => Type::new(port.dtype, &port.shape).eval(bindings).map_err(|e| refuse(e.to_string()))?,
            None => transfer.shape.clone(),
        };
        let (start, len) = (transfer.offset as usize, shape.iter().product::<usize>() * port.dtype.bytes());
        let view = mapped.slice(start..start + len.min(transfer.bytes as usize));
        let bytes = if may_lend && len >= LENT_BYTES { view } else { view.to_vec().into() };
        Tensor::from_bytes(port.dtype, shape, bytes).map_err(|error| refuse(error.to_string()))
    };
    let outputs = entry.outputs.iter().zip(&chain.outputs).map(output).collect::<Result<_>>()?;
    entry.effects.outputs(outputs).map(Some).map_err(Error::Input)
}
