//! What a submit has left in its mapped memory.

use flowg_compile::{Plan, Port};
use flowg_ir::{Bytes, Tensor, Type};

use super::chain::{BoundEntry, Route, Transfer};
use crate::error::{Error, Result};

/// An output of this many bytes is worth not copying.
const LENT_BYTES: usize = 1 << 20;

/// One of a function's outputs.
pub(crate) enum Output {
    Host(Tensor),
    /// It has this shape, and still lies in its buffer of Registers.
    Resident(Vec<usize>),
}

/// The outputs, or none if the run has not ended. Large ones are views of `mapped` if it `may_lend` them.
pub(crate) fn outcome(plan: &Plan, chain: &BoundEntry, mapped: &Bytes, may_lend: bool) -> Result<Option<Vec<Output>>> {
    let entry = &plan.entries[chain.entry];
    let mut measured = None;
    if let Some((steering, status)) = entry.steering.as_ref().zip(chain.status.as_ref()) {
        let bindings = measured.insert(chain.bindings.clone());
        if !steering.has_ended(&mapped[status.offset as usize..], bindings).map_err(Error::Input)? {
            return Ok(None);
        }
    }
    let [_, own] = entry.effects.own_ports(&entry.inputs, &entry.outputs);
    if let Some(report) = chain.outputs.get(own.len())
        && let Some(failure) = entry.effects.failure(&mapped[report.offset as usize..])
    {
        return Err(Error::Input(failure.into()));
    }
    let output = |(port, transfer): (&Port, &Transfer)| {
        let refuse = |cause: String| Error::Plan(format!("output {:?}: {cause}", port.name));
        let shape = match &measured {
            Some(bindings) => Type::new(port.dtype, &port.shape).eval(bindings).map_err(|e| refuse(e.to_string()))?,
            None => transfer.shape.clone(),
        };
        let (start, len) = (transfer.offset as usize, shape.iter().product::<usize>() * port.dtype.bytes());
        if len as u64 > transfer.bytes {
            return Err(refuse(format!("its {len} bytes do not fit its buffer of {}", transfer.bytes)));
        } else if transfer.route == Route::Resident {
            return Ok(Output::Resident(shape));
        }
        let view = mapped.slice(start..start + len);
        let bytes = if may_lend && len >= LENT_BYTES { view } else { view.to_vec().into() };
        Tensor::from_bytes(port.dtype, shape, bytes).map(Output::Host).map_err(|error| refuse(error.to_string()))
    };
    own.iter().zip(&chain.outputs).map(output).collect::<Result<_>>().map(Some)
}
