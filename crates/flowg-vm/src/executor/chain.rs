//! An entry with its symbols given values: numbers only, all within their limits.

use std::collections::BTreeSet;
use std::ops::Range;

use flowg_compile::{BUFFER_ALIGNMENT, Entry, PerKey, Plan, Port, Region};
use flowg_ir::{Bindings, DType, Dim, Tensor, Type};

use super::check::value;
use super::layout::{Layout, padded};
use super::pace::Load;
use crate::error::{Error, Result};
use crate::hal::Limits;

/// The room for inputs that the host writes straight to the device.
pub(crate) const NEAR_BYTES: u64 = 128 << 10;

/// Which of a run's tensors do not pass through the host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Residence {
    /// By position; false past its end.
    pub(crate) inputs: Vec<bool>,
    pub(crate) outputs: bool,
}

/// How an input or an output travels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    /// The recording copies it between mapped memory and its buffer.
    Staged,
    /// Kernels use that mapped memory itself, which saves a copy and a barrier.
    Direct,
    /// The host writes it straight to the device, into a block of [`NEAR_BYTES`].
    Near,
    /// It is copied between its buffer and a device tensor, outside the recording.
    Resident,
}

/// An input or output, and its place in the mapped memory of a run.
pub(crate) struct Transfer {
    pub(crate) dtype: DType,
    /// Of an output whose size is measured: the elements that there is room for.
    pub(crate) shape: Vec<usize>,
    pub(crate) buffer: usize,
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
    pub(crate) route: Route,
}

/// A step, in numbers.
#[derive(Clone)]
pub(crate) struct Launch {
    /// Index into the entry's steps.
    pub(crate) step: usize,
    pub(crate) scalars: Vec<u32>,
    /// The bytes of each binding, if its kernel has descriptors.
    pub(crate) lengths: Vec<u64>,
    pub(crate) groups: [u32; 3],
    pub(crate) barrier: bool,
    pub(crate) bytes: u64,
    pub(crate) operations: u64,
    pub(crate) per_key: Option<KeyWork>,
}

/// What an attention over a cache adds to a launch for each key that it sees.
#[derive(Clone, Copy)]
pub(crate) struct KeyWork {
    pub(crate) bytes: u64,
    pub(crate) operations: u64,
    pub(crate) most_keys: u64,
}

/// Launches that go to the device together.
pub(crate) struct Submit {
    pub(crate) launches: Range<usize>,
    /// The positions of a run that needs it again.
    unfinished: Vec<Range<u32>>,
}

/// An entry at given sizes: the chain of dispatches of one run, and the memory that they need.
pub(crate) struct BoundEntry {
    pub(crate) entry: usize,
    pub(crate) residence: Residence,
    pub(crate) inputs: Vec<Transfer>,
    pub(crate) outputs: Vec<Transfer>,
    /// The position and the measured symbols, if the entry has control kernels.
    pub(crate) status: Option<Transfer>,
    /// Without the steps that have no groups, and with loops unrolled.
    pub(crate) launches: Vec<Launch>,
    /// The first starts a run. With loops, the second is the same from where a run resumes, and any others follow that.
    pub(crate) submits: Vec<Submit>,
    pub(crate) load: Load,
    /// The input that holds the positions of an attention's tokens.
    positions: Option<usize>,
    pub(crate) bindings: Bindings,
    pub(crate) registers: Layout,
    pub(crate) mapped_bytes: u64,
}

/// An entry of a checked plan, at given sizes.
struct Evaluation<'a> {
    plan: &'a Plan,
    entry: &'a Entry,
    bindings: &'a Bindings,
    limits: &'a Limits,
}

impl Evaluation<'_> {
    fn size(&self, buffer: usize) -> Result<u64> {
        let buffer = &self.plan.buffers[buffer];
        value(&buffer.bytes, self.bindings, u64::MAX, &buffer.name, "the size")
    }

    /// One for each step that has groups.
    fn launches(&self) -> Result<Vec<Launch>> {
        let (bindings, mut launches, mut barrier) = (self.bindings, Vec::new(), false);
        let count_of = |dim: &Dim| dim.eval(bindings).map_or(0, |count| count.max(0) as u64);
        let key_work = |PerKey { operations, bytes, window, .. }: &PerKey| KeyWork {
            bytes: count_of(bytes),
            operations: count_of(operations),
            most_keys: if *window == 0 { u64::MAX } else { (*window).into() },
        };
        for (index, step) in self.entry.steps.iter().enumerate() {
            let word = |dim, most: u32, what| value(dim, bindings, most.into(), &step.name, what).map(|it| it as u32);
            let count = |axis: usize| word(&step.groups[axis], self.limits.max_groups[axis], "a workgroup count");
            let groups = [count(0)?, count(1)?, count(2)?];
            barrier |= step.barrier;
            if groups.contains(&0) {
                continue;
            }
            let bound = |(length, &buffer): (_, &usize)| {
                let length = value(length, bindings, self.size(buffer)?, &step.name, "a binding's length")?;
                Ok(length.max(1).next_multiple_of(4))
            };
            launches.push(Launch {
                step: index,
                scalars: step.scalars.iter().map(|dim| word(dim, u32::MAX, "a scalar")).collect::<Result<_>>()?,
                lengths: step.lengths.iter().zip(&step.buffers).map(bound).collect::<Result<_>>()?,
                groups,
                barrier: std::mem::take(&mut barrier),
                bytes: value(&step.bytes, bindings, u64::MAX, &step.name, "the traffic")?,
                operations: count_of(&step.operations),
                per_key: step.per_key.as_ref().map(key_work),
            });
        }
        Ok(launches)
    }

    /// The launches with each loop's copied as often as it is expected to run, and the submits that they make.
    fn unroll(&self, launches: Vec<Launch>) -> (Vec<Launch>, Vec<Submit>) {
        let first = |end| Submit { launches: 0..end, unfinished: vec![] };
        let Some(steering) = self.entry.steering.as_ref().filter(|steering| !steering.repeats.is_empty()) else {
            let only = first(launches.len());
            return (launches, vec![only]);
        };
        let of_step = |step| launches.binary_search_by_key(&step, |launch| launch.step).ok();
        let (mut unrolled, mut submits) = (Vec::new(), Vec::new());
        for submit in self.entry.submits(self.bindings) {
            let start = unrolled.len();
            unrolled.extend(submit.steps.into_iter().filter_map(of_step).map(|at| launches[at].clone()));
            submits.push(Submit { launches: start..unrolled.len(), unfinished: submit.unfinished });
        }
        let end = submits[0].launches.end;
        submits[0].launches.start = unrolled[..end].iter().take_while(|launch| launch.step < steering.resume).count();
        submits.insert(0, first(end));
        (unrolled, submits)
    }

    fn registers(&self) -> Result<Layout> {
        let used: BTreeSet<_> = self.entry.buffers().collect();
        let registers = used.into_iter().filter(|&buffer| self.plan.buffers[buffer].region == Region::Registers);
        let sizes = registers.map(|buffer| Ok((buffer, self.size(buffer)?))).collect::<Result<Vec<_>>>()?;
        Ok(Layout::new(sizes, self.limits.block_bytes))
    }

    /// A staged transfer that has no place yet.
    fn transfer(&self, port: &Port) -> Result<Transfer> {
        let refuse = |cause: String| Error::Plan(format!("entry {:?}: port {:?}: {cause}", self.entry.name, port.name));
        let (room, mut measured) = (self.size(port.buffer)?, self.entry.steering.iter().flat_map(|it| &it.measured));
        let shape = match measured.any(|name| port.shape.iter().any(|dim| dim.symbols().contains(&**name))) {
            true => vec![room as usize / port.dtype.bytes()],
            false => Type::new(port.dtype, &port.shape).eval(self.bindings).map_err(|it| refuse(it.to_string()))?,
        };
        let bytes = (shape.iter().product::<usize>() * port.dtype.bytes()) as u64;
        if bytes > room {
            return Err(refuse(format!("its {bytes} bytes do not fit its buffer of {room}")));
        }
        Ok(Transfer { dtype: port.dtype, shape, buffer: port.buffer, offset: 0, bytes, route: Route::Staged })
    }

    /// Host memory is slow to reach, so only a few lone workgroups may go there, and only for a few bytes.
    fn may_lie_on_host(&self, buffer: usize, launches: &[Launch]) -> Result<bool> {
        let users = launches.iter().filter(|launch| self.entry.steps[launch.step].buffers.contains(&buffer));
        let groups = users.map(|launch| launch.groups.iter().map(|&count| u128::from(count)).product::<u128>());
        let is_small = self.limits.kernels_reach_host && self.size(buffer)? <= BUFFER_ALIGNMENT;
        Ok(is_small && groups.sum::<u128>() <= 2 && self.is_one_port(buffer))
    }

    /// Whether a transfer has its buffer to itself, on a device whose memory is the host's.
    fn is_unified(&self, transfer: &Transfer) -> Result<bool> {
        let fills_it = self.size(transfer.buffer)? <= padded(transfer.bytes);
        Ok(self.limits.unified_memory && fills_it && self.is_one_port(transfer.buffer))
    }

    fn is_one_port(&self, buffer: usize) -> bool {
        self.entry.inputs.iter().chain(&self.entry.outputs).filter(|port| port.buffer == buffer).count() == 1
    }
}

/// Takes room for `bytes` at `end`, and gives its offset.
fn append(end: &mut u64, bytes: u64) -> u64 {
    std::mem::replace(end, end.saturating_add(padded(bytes)))
}

impl BoundEntry {
    /// Evaluates an entry of a checked plan.
    pub(crate) fn new(
        plan: &Plan,
        index: usize,
        bindings: &Bindings,
        residence: Residence,
        limits: &Limits,
    ) -> Result<Self> {
        let entry = &plan.entries[index];
        entry.check(bindings).map_err(Error::Input)?;
        let evaluation = Evaluation { plan, entry, bindings, limits };
        let (launches, submits) = evaluation.unroll(evaluation.launches()?);

        let (mut mapped_bytes, mut near_bytes) = (0, 0);
        let status = entry.steering.as_ref().map(|steering| {
            let words = 1 + steering.measured.len();
            let (buffer, bytes) = (steering.buffer, 4 * words as u64);
            let offset = append(&mut mapped_bytes, bytes);
            Transfer { dtype: DType::U32, shape: vec![words], buffer, offset, bytes, route: Route::Staged }
        });
        let mut inputs = Vec::new();
        for (position, port) in entry.inputs.iter().enumerate() {
            let (input, room) = (inputs.push_mut(evaluation.transfer(port)?), evaluation.size(port.buffer)?);
            let is_near = limits.upload_memory && padded(room) <= NEAR_BYTES - near_bytes;
            (input.route, input.offset) = match residence.inputs.get(position) {
                Some(true) => (Route::Resident, 0),
                _ if is_near && (!residence.outputs || evaluation.is_one_port(port.buffer)) => {
                    (Route::Near, append(&mut near_bytes, room))
                }
                _ if evaluation.is_unified(input)? => (Route::Direct, append(&mut mapped_bytes, room)),
                _ => (Route::Staged, append(&mut mapped_bytes, input.bytes)),
            };
        }
        let (own_outputs, mut outputs) = (entry.effects.own_ports(&entry.inputs, &entry.outputs)[1].len(), Vec::new());
        for (position, port) in entry.outputs.iter().enumerate() {
            let output = outputs.push_mut(evaluation.transfer(port)?);
            (output.route, output.offset) = if residence.outputs && position < own_outputs {
                (Route::Resident, 0)
            } else if evaluation.is_unified(output)? || evaluation.may_lie_on_host(port.buffer, &launches)? {
                (Route::Direct, append(&mut mapped_bytes, evaluation.size(port.buffer)?))
            } else {
                (Route::Staged, append(&mut mapped_bytes, output.bytes))
            };
        }
        let (bindings, registers) = (bindings.clone(), evaluation.registers()?);
        Ok(Self {
            entry: index,
            residence,
            inputs,
            outputs,
            status,
            load: Load::of(&launches),
            positions: entry.steps.iter().find_map(|step| step.per_key.as_ref()?.positions),
            launches,
            submits,
            bindings,
            registers,
            mapped_bytes,
        })
    }

    pub(crate) fn has_loops(&self) -> bool {
        self.submits.len() > 1
    }

    /// The number of the submit that goes on with a run which another has left unfinished in `mapped`.
    pub(crate) fn after(&self, submit: usize, mapped: &[u8]) -> usize {
        let offset = self.status.as_ref().expect("a chain with loops has a status").offset as usize;
        let (position, submit) = (u32::from_le_bytes(mapped[offset..].as_chunks().0[0]), submit.max(1));
        let is_through = !self.submits[submit].unfinished.iter().any(|positions| positions.contains(&position));
        (submit + usize::from(is_through)).min(self.submits.len() - 1)
    }

    pub(crate) fn launches_of(&self, submit: usize) -> &[Launch] {
        &self.launches[self.submits[submit].launches.clone()]
    }

    /// The most keys that an attention sees in a run with these inputs, or 0 if the host cannot tell.
    pub(crate) fn keys(&self, inputs: &[Option<&Tensor>]) -> u64 {
        let positions = self.positions.and_then(|input| *inputs.get(input)?);
        positions.map_or(0, |positions| positions.to_f64().into_iter().fold(0.0, f64::max) as u64 + 1)
    }
}
