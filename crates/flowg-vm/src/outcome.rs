//! What a submit has left in its mapped memory.

use flowg_compile::{Plan, Port, Steering};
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
        let word = |index: usize| u32::from_le_bytes(mapped[status.offset as usize..].as_chunks().0[index]);
        if let Some(fault) = word(0).checked_sub(Steering::FIRST_FAULT) {
            let cause = steering.faults.get(fault as usize).map_or("an unknown fault", |cause| cause);
            return Err(Error::Input(format!("{cause}, for a size that the data gave")));
        } else if word(0) != steering.end {
            return Ok(None);
        }
        let bindings = measured.insert(chain.bindings.clone());
        steering.measured.iter().zip(1..).for_each(|(symbol, index)| bindings.set(symbol, word(index).into()));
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
    entry.outputs.iter().zip(&chain.outputs).map(output).collect::<Result<_>>().map(Some)
}
