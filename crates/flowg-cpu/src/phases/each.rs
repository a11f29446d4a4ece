//! A map's code, run for a few hundred elements at a time. A branch or a loop masks the lanes that do not take it.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use flowg_ir::{AtomicOp, BinaryOp, DType, interrupt};

use super::{Cut, parts};
use crate::expr::{Function, apply, binary, load, register, select, store};
use crate::memory::{LINE, Place, Scratch, Writer};
use crate::pool::{Context, Phase};

pub(crate) const LANES: usize = 256;
/// How many lists of positions are kept for later accesses.
pub(crate) const LISTS: usize = 4;
/// Bytes from one slot to the next.
const PITCH: usize = 8 * LANES + LINE;

/// Where a register lies.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(crate) number: usize,
    pub(crate) dtype: DType,
}

/// An element of an array for each lane.
pub(crate) struct Access {
    pub(crate) place: Place,
    /// The list that has the positions, less `offset`.
    pub(crate) list: usize,
    /// Each coordinate that is no constant, with its stride. None if an earlier access has left the same in the list.
    pub(crate) at: Option<Vec<(Slot, u32)>>,
    pub(crate) offset: u32,
    /// Whether other tasks may use the same elements.
    pub(crate) is_shared: bool,
}

pub(crate) enum Instruction {
    Index {
        out: Slot,
        stride: usize,
        len: usize,
    },
    Apply {
        out: Slot,
        function: Function,
        operands: Vec<Slot>,
    },
    Load(Slot, Access),
    Copy {
        out: Slot,
        from: Slot,
    },
    /// The same for the lanes that are active.
    Set {
        out: Slot,
        from: Slot,
    },
    /// A branch, or a loop. The lanes that run its code are kept in `mask`.
    Within {
        condition: Slot,
        mask: Slot,
        repeats: bool,
        code: Vec<Instruction>,
    },
    Update {
        to: Access,
        value: Slot,
        combine: Option<BinaryOp>,
    },
    Atomic {
        to: Access,
        op: AtomicOp,
        values: Vec<Slot>,
        former: Slot,
    },
}

pub(crate) struct Each {
    pub(crate) code: Vec<Instruction>,
    /// The bits of the slots that never change. The first is the mask of all lanes.
    pub(crate) constants: Vec<(Slot, u64)>,
    pub(crate) slots: usize,
    pub(crate) elements: Cut,
    /// Held while a target is read or written.
    pub(crate) targets: Mutex<()>,
}

struct Lanes<'a, 'm> {
    each: &'a Each,
    cx: Context<'a>,
    writer: &'a mut Writer<'m>,
    slots: &'a mut [u8],
    first: usize,
    count: usize,
    positions: &'a mut [u32],
    /// For each list, the step from one position to the next, if that is always the same.
    steps: [Option<u32>; LISTS],
    /// Elements as they lie in memory.
    stored: &'a mut [u8],
    scratch: Scratch<'a>,
}

impl Phase for Each {
    fn tasks(&self) -> usize {
        self.elements.tasks()
    }

    fn scratch(&self) -> usize {
        self.slots * PITCH
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let (slots, positions, stored) =
            (scratch.take(self.slots * PITCH), scratch.take(LISTS * LANES), scratch.take(PITCH));
        let count = self.elements.range(task).len().min(LANES);
        let mut lanes =
            Lanes { each: self, cx, writer, slots, first: 0, count, positions, steps: [None; LISTS], stored, scratch };
        for &(slot, bits) in &self.constants {
            match split(lanes.slots, count, slot, [slot; 0]).0 {
                out if register(slot.dtype).bytes() == 4 => cast_slice_mut(out).fill(bits as u32),
                out => cast_slice_mut(out).fill(bits),
            }
        }
        for elements in parts(self.elements.range(task), LANES) {
            (lanes.first, lanes.count) = (elements.start, elements.len());
            lanes.run(&self.code, self.constants[0].0);
        }
    }
}

fn read(slots: &[u8], count: usize, slot: Slot) -> &[u8] {
    &slots[slot.number * PITCH..][..count * register(slot.dtype).bytes()]
}

/// One slot to write, and others to read.
#[inline(always)]
fn split<const N: usize>(slots: &mut [u8], count: usize, out: Slot, others: [Slot; N]) -> (&mut [u8], [&[u8]; N]) {
    let (below, rest) = slots.split_at_mut(out.number * PITCH);
    let (own, above) = rest.split_at_mut(PITCH);
    let other = |slot: Slot| match slot.number.checked_sub(out.number + 1) {
        Some(number) => read(above, count, Slot { number, ..slot }),
        None => read(below, count, slot),
    };
    (&mut own[..count * register(out.dtype).bytes()], others.map(other))
}

/// The positions of an access.
#[derive(Clone, Copy)]
struct Positions<'a> {
    list: &'a [u32],
    step: Option<u32>,
    offset: u32,
}

impl<'a> Positions<'a> {
    fn of(access: &Access, lists: &'a [u32], steps: [Option<u32>; LISTS], count: usize) -> Self {
        Self { list: &lists[access.list * LANES..][..count], step: steps[access.list], offset: access.offset }
    }

    fn at(self, lane: usize) -> usize {
        self.list[lane].wrapping_add(self.offset) as usize
    }

    /// The elements from the first position to the last, and the step, if that is even and they lie among `len`.
    fn span(self, len: usize) -> Option<(Range<usize>, usize)> {
        let (first, step) = (self.at(0), self.step? as usize);
        let end = first + step * (self.list.len() - 1) + 1;
        (end <= len).then_some((first..end, step))
    }
}

/// An idle lane may name any position, and an empty array gives zeros.
fn gather<T: Pod>(from: &[u8], positions: Positions<'_>, out: &mut [u8]) {
    let (from, out): (&[T], &mut [T]) = (cast_slice(from), cast_slice_mut(out));
    match positions.span(from.len()) {
        Some((span, 0)) => out.fill(from[span.start]),
        Some((span, 1)) => out.copy_from_slice(&from[span]),
        _ => {
            for (out, position) in out.iter_mut().zip(positions.list) {
                *out = from.get(position.wrapping_add(positions.offset) as usize).copied().unwrap_or(T::zeroed());
            }
        }
    }
}

fn spread<T: Pod>(values: &[u8], step: usize, to: &mut [u8]) {
    let (values, to): (&[T], &mut [T]) = (cast_slice(values), cast_slice_mut(to));
    to.chunks_mut(step).zip(values).for_each(|(to, &value)| to[0] = value);
}

impl Lanes<'_, '_> {
    fn locate(&mut self, access: &Access) {
        let Some(at) = &access.at else { return };
        let positions = &mut self.positions[access.list * LANES..][..self.count];
        positions.fill(0);
        for &(slot, stride) in at {
            for (position, index) in positions.iter_mut().zip(cast_slice::<_, u32>(read(self.slots, self.count, slot)))
            {
                *position = position.wrapping_add(index.wrapping_mul(stride));
            }
        }
        let step = positions.get(1).map_or(1, |second| second.wrapping_sub(positions[0]));
        let strays =
            positions.iter().zip(&positions[1..]).fold(0, |strays, (a, b)| strays | (b.wrapping_sub(*a) ^ step));
        self.steps[access.list] = (strays == 0).then_some(step);
    }

    fn lock(each: &Each, access: &Access) -> Option<impl Sized> {
        access.is_shared.then(|| each.targets.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn load(&mut self, out: Slot, access: &Access) {
        let (_guard, dtype) = (Self::lock(self.each, access), out.dtype);
        let (from, out) = (self.cx.memory.at(access.place).whole(), split(self.slots, self.count, out, []).0);
        let stored = &mut self.stored[..self.count * dtype.bytes()];
        let positions = Positions::of(access, self.positions, self.steps, self.count);
        match dtype.bytes() {
            1 => gather::<u8>(from, positions, stored),
            2 => gather::<[u8; 2]>(from, positions, stored),
            4 if dtype == register(dtype) => return gather::<[u8; 4]>(from, positions, out),
            4 => gather::<[u8; 4]>(from, positions, stored),
            _ => return gather::<[u8; 8]>(from, positions, out),
        }
        load(self.cx.level, dtype, stored, out);
    }

    /// Writes all lanes' own results at once, if they lie evenly. What is between them is theirs too.
    fn try_to_spread(&mut self, to: &Access, value: Slot, mask: Slot) -> bool {
        let size = value.dtype.bytes();
        let is_plain = mask.number == 0 && !to.is_shared && value.dtype == register(value.dtype);
        let span = Positions::of(to, self.positions, self.steps, self.count).span(to.place.len / size);
        let Some((span, step @ 1..)) = span.filter(|_| is_plain) else { return false };
        let (values, mut target) = (read(self.slots, self.count, value), self.writer.target(to.place));
        let spread = if size == 4 { spread::<[u8; 4]> } else { spread::<[u8; 8]> };
        spread(values, step, target.bytes(span.start * size, span.len() * size));
        true
    }

    /// Hands `change` each active lane, its element of the array, and its value as that would lie in memory.
    #[inline(always)]
    fn update(&mut self, to: &Access, value: Slot, mask: Slot, mut change: impl FnMut(usize, &mut [u8], &[u8])) {
        let positions = Positions::of(to, self.positions, self.steps, self.count);
        let (size, mut target, _guard) = (value.dtype.bytes(), self.writer.target(to.place), Self::lock(self.each, to));
        let stored = &mut self.stored[..self.count * size];
        store(self.cx.level, value.dtype, read(self.slots, self.count, value), stored);
        for (lane, &is_active) in cast_slice::<_, i32>(read(self.slots, self.count, mask)).iter().enumerate() {
            let start = positions.at(lane) * size;
            if is_active != 0 && start < to.place.len {
                change(lane, target.bytes(start, size), &stored[lane * size..][..size]);
            }
        }
    }

    fn run(&mut self, code: &[Instruction], mask: Slot) {
        let (count, cx) = (self.count, self.cx);
        for instruction in code {
            if let Instruction::Load(_, access)
            | Instruction::Update { to: access, .. }
            | Instruction::Atomic { to: access, .. } = instruction
            {
                self.locate(access);
            }
            match *instruction {
                Instruction::Index { out, stride, len } => {
                    let (mut index, mut within) = (self.first / stride % len, self.first % stride);
                    for out in cast_slice_mut::<_, u32>(split(self.slots, count, out, []).0) {
                        (*out, within) = (index as u32, within + 1);
                        if within == stride {
                            (index, within) = (if index + 1 == len { 0 } else { index + 1 }, 0);
                        }
                    }
                }
                Instruction::Apply { out, ref function, ref operands } => {
                    let operand = |at: usize| operands[at.min(operands.len() - 1)];
                    let (result, values) = split(self.slots, count, out, [0, 1, 2].map(operand));
                    apply(cx, function, [operands[0].dtype, out.dtype], values, &[], result, self.scratch.rest());
                }
                Instruction::Load(out, ref access) => self.load(out, access),
                Instruction::Set { out, from } if mask.number > 0 => {
                    let (out, [mask, from]) = split(self.slots, count, out, [mask, from]);
                    let old = &mut self.stored[..out.len()];
                    old.copy_from_slice(out);
                    select(cx.level, [mask, from, old], out);
                }
                Instruction::Copy { out, from } | Instruction::Set { out, from } => {
                    let (out, [from]) = split(self.slots, count, out, [from]);
                    out.copy_from_slice(from);
                }
                Instruction::Within { condition, mask: inner, repeats, ref code } => loop {
                    let (active, [outer, condition]) = split(self.slots, count, inner, [mask, condition]);
                    binary(cx.level, BinaryOp::And, DType::I32, outer, condition, active);
                    let is_due = cast_slice::<_, i32>(active).iter().fold(0, |any, lane| any | lane) != 0;
                    if is_due {
                        self.run(code, inner);
                    }
                    if !is_due || !repeats || interrupt::is_requested() {
                        break;
                    }
                },
                Instruction::Update { ref to, value, combine: None } if self.try_to_spread(to, value, mask) => {}
                Instruction::Update { ref to, value, combine: None } => self.update(to, value, mask, |_, old, new| {
                    if let (Ok(old), Ok(new)) = (<&mut [u8; 4]>::try_from(&mut *old), <[u8; 4]>::try_from(new)) {
                        *old = new;
                    } else {
                        old.copy_from_slice(new);
                    }
                }),
                Instruction::Update { ref to, value, combine: Some(op) } => {
                    self.update(to, value, mask, |_, old, new| merge(cx, op, value.dtype, old, new))
                }
                Instruction::Atomic { ref to, op, ref values, former } => {
                    let [mut expected, mut formers] = [[[0; 4]; LANES]; 2];
                    let (dtype, last) = (former.dtype, read(self.slots, count, values[values.len() - 1]));
                    store(cx.level, dtype, last, expected[..count].as_flattened_mut());
                    self.update(to, values[0], mask, |lane, old, new| {
                        formers[lane].copy_from_slice(old);
                        match op {
                            AtomicOp::Add => merge(cx, BinaryOp::Add, dtype, old, new),
                            AtomicOp::Min => merge(cx, BinaryOp::Min, dtype, old, new),
                            AtomicOp::Max => merge(cx, BinaryOp::Max, dtype, old, new),
                            AtomicOp::CompareSwap if *old != expected[lane] => {}
                            _ => old.copy_from_slice(new),
                        }
                    });
                    load(cx.level, dtype, formers[..count].as_flattened(), split(self.slots, count, former, []).0);
                }
            }
        }
    }
}

/// Combines one element in memory with another.
#[inline(always)]
fn merge(cx: Context<'_>, op: BinaryOp, dtype: DType, old: &mut [u8], new: &[u8]) {
    use bytemuck::{bytes_of, pod_read_unaligned as number};
    match (op, dtype) {
        (BinaryOp::Add, DType::F32) => old.copy_from_slice(bytes_of(&(number::<f32>(old) + number::<f32>(new)))),
        (BinaryOp::Add, DType::I32 | DType::U32) => {
            old.copy_from_slice(bytes_of(&number::<u32>(old).wrapping_add(number(new))))
        }
        _ => {
            let mut registers = [0u64; 3];
            let [a, b, out] = registers.each_mut().map(|x| &mut bytemuck::bytes_of_mut(x)[..register(dtype).bytes()]);
            load(cx.level, dtype, old, a);
            load(cx.level, dtype, new, b);
            binary(cx.level, op, dtype, a, b, out);
            store(cx.level, dtype, out, old);
        }
    }
}

/// Writes the low word of the nanoseconds since the first reading.
pub(crate) struct Clock(pub(crate) Place);

impl Phase for Clock {
    fn tasks(&self) -> usize {
        1
    }

    fn run(&self, _: usize, _: Context<'_>, writer: &mut Writer<'_>, _: Scratch<'_>) {
        static START: std::sync::LazyLock<std::time::Instant> = std::sync::LazyLock::new(std::time::Instant::now);
        writer.bytes(self.0, 0, 4).copy_from_slice(&(START.elapsed().as_nanos() as u32).to_le_bytes());
    }
}
