//! An entry with its symbols given values: numbers only, all within their limits.

use std::collections::BTreeSet;

use flowg_compile::{BUFFER_ALIGNMENT, Plan, Port, Region};
use flowg_ir::{Bindings, DType, Type};

use crate::check::value;
use crate::error::{Error, Result};
use crate::layout::{Layout, padded};

/// The room for inputs that the host writes straight to the device.
pub(crate) const NEAR_BYTES: u64 = 128 << 10;

/// An input or output, and its place in the mapped memory of a run.
pub(crate) struct Transfer {
    pub(crate) dtype: DType,
    /// Of an output whose size is measured: the elements that there is room for.
    pub(crate) shape: Vec<usize>,
    pub(crate) buffer: usize,
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
    /// Whether kernels use the mapped memory itself, which saves a copy and a barrier. For an input that is memory on
    /// the device, of [`NEAR_BYTES`].
    pub(crate) direct: bool,
}

#[derive(Clone)]
pub(crate) struct Dispatch {
    /// Index into the entry's steps.
    pub(crate) step: usize,
    pub(crate) scalars: Vec<u32>,
    /// The bytes of each binding, if its kernel has descriptors.
    pub(crate) lengths: Vec<u64>,
    pub(crate) groups: [u32; 3],
    pub(crate) barrier: bool,
    pub(crate) bytes: u64,
}

pub(crate) struct Chain {
    pub(crate) entry: usize,
    pub(crate) inputs: Vec<Transfer>,
    pub(crate) outputs: Vec<Transfer>,
    /// The position and the measured symbols, if the entry steers itself.
    pub(crate) status: Option<Transfer>,
    /// Without the steps that have no groups, and with loops written out.
    pub(crate) dispatches: Vec<Dispatch>,
    /// The dispatch at which a further submit starts, if one may be needed.
    pub(crate) resume: Option<usize>,
    pub(crate) bindings: Bindings,
    pub(crate) registers: Layout,
    pub(crate) mapped_bytes: u64,
}

impl Chain {
    /// Evaluates an entry of a checked plan.
    pub(crate) fn new(
        plan: &Plan,
        entry: usize,
        bindings: &Bindings,
        most_groups: [u32; 3],
        block_bytes: u64,
    ) -> Result<Self> {
        let (index, entry) = (entry, &plan.entries[entry]);
        entry.check(bindings).map_err(Error::Input)?;
        let mut dispatches = Vec::with_capacity(entry.steps.len());
        let mut barrier = false;
        for (index, step) in entry.steps.iter().enumerate() {
            let word =
                |dim, most: u32, what| value(dim, bindings, most.into(), &step.name, what).map(|value| value as u32);
            let [x, y, z] = [0, 1, 2].map(|axis| word(&step.groups[axis], most_groups[axis], "a workgroup count"));
            let groups = [x?, y?, z?];
            barrier |= step.barrier;
            if !groups.contains(&0) {
                let scalars = step.scalars.iter().map(|dim| word(dim, u32::MAX, "a scalar")).collect::<Result<_>>()?;
                let bytes = value(&step.bytes, bindings, u64::MAX, &step.name, "the traffic")?;
                let bound = |(length, &buffer): (_, &usize)| {
                    let room = value(&plan.buffers[buffer].bytes, bindings, u64::MAX, &step.name, "a buffer's size")?;
                    Ok(value(length, bindings, room, &step.name, "a binding's length")?.max(1).next_multiple_of(4))
                };
                dispatches.push(Dispatch {
                    lengths: step.lengths.iter().zip(&step.buffers).map(bound).collect::<Result<_>>()?,
                    step: index,
                    scalars,
                    groups,
                    barrier: std::mem::take(&mut barrier),
                    bytes,
                });
            }
        }
        let mut resume = None;
        if let Some(steering) = entry.steering.as_ref().filter(|steering| !steering.repeats.is_empty()) {
            let of_step = |step| dispatches.binary_search_by_key(&step, |dispatch| dispatch.step).ok();
            dispatches =
                entry.order(bindings).into_iter().filter_map(of_step).map(|at| dispatches[at].clone()).collect();
            resume = Some(dispatches.iter().take_while(|dispatch| dispatch.step < steering.resume).count());
        }

        let size = |buffer: usize| {
            value(&plan.buffers[buffer].bytes, bindings, u64::MAX, &plan.buffers[buffer].name, "the size")
        };
        let ports = entry.inputs.iter().chain(&entry.outputs).map(|port| port.buffer);
        let ports = ports.chain(entry.steering.as_ref().map(|steering| steering.buffer));
        let used: BTreeSet<_> = entry.steps.iter().flat_map(|step| step.buffers.iter().copied()).chain(ports).collect();
        let registers = used.into_iter().filter(|&buffer| plan.buffers[buffer].region == Region::Registers);
        let registers = registers.map(|buffer| Ok((buffer, size(buffer)?))).collect::<Result<Vec<_>>>()?;

        // Host memory is slow to reach, so only a few lone workgroups may go there, and only for a few bytes.
        let rarely_touched = |buffer: usize| {
            let users = dispatches.iter().filter(|dispatch| entry.steps[dispatch.step].buffers.contains(&buffer));
            let groups = users.map(|dispatch| dispatch.groups.iter().map(|&count| u128::from(count)).product::<u128>());
            let ports = entry.inputs.iter().chain(&entry.outputs).filter(|port| port.buffer == buffer);
            groups.sum::<u128>() <= 2 && ports.count() == 1
        };
        let measured = entry.steering.as_ref().map_or(&[][..], |steering| &steering.measured);
        let status = entry.steering.as_ref().map(|steering| {
            let (words, buffer) = (1 + measured.len(), steering.buffer);
            Transfer {
                dtype: DType::U32,
                shape: vec![words],
                buffer,
                offset: 0,
                bytes: 4 * words as u64,
                direct: false,
            }
        });
        let mut mapped_bytes = status.as_ref().map_or(0, |status| padded(status.bytes));
        let mut near_bytes = 0;
        let mut transfer = |port: &Port, output: bool| {
            let refuse = |cause: String| Error::Plan(format!("entry {:?}: port {:?}: {cause}", entry.name, port.name));
            let room = size(port.buffer)?;
            let shape = match measured.iter().any(|name| port.shape.iter().any(|dim| dim.symbols().contains(&**name))) {
                true => vec![room as usize / port.dtype.bytes()],
                false => {
                    Type::new(port.dtype, &port.shape).eval(bindings).map_err(|error| refuse(error.to_string()))?
                }
            };
            let bytes = (shape.iter().product::<usize>() * port.dtype.bytes()) as u64;
            if bytes > room {
                return Err(refuse(format!("its {bytes} bytes do not fit its buffer of {room}")));
            }
            let direct = match output {
                true => room <= BUFFER_ALIGNMENT && rarely_touched(port.buffer),
                false => padded(room) <= NEAR_BYTES - near_bytes,
            };
            let end = if direct && !output { &mut near_bytes } else { &mut mapped_bytes };
            let offset = *end;
            *end = offset.saturating_add(padded(if direct { room } else { bytes }));
            Ok(Transfer { dtype: port.dtype, shape, buffer: port.buffer, offset, bytes, direct })
        };
        let inputs = entry.inputs.iter().map(|port| transfer(port, false)).collect::<Result<_>>()?;
        let outputs = entry.outputs.iter().map(|port| transfer(port, true)).collect::<Result<_>>()?;
        Ok(Self {
            entry: index,
            inputs,
            outputs,
            status,
            dispatches,
            resume,
            bindings: bindings.clone(),
            registers: Layout::new(registers, block_bytes),
            mapped_bytes,
        })
    }
}
