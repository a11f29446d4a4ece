//! A map's code, run for a few hundred elements at a time. A branch or a loop masks the lanes that do not take it.

use std::sync::{Mutex, PoisonError};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use flowg_ir::{AtomicOp, BinaryOp, DType, interrupt};

use super::{Cut, parts};
use crate::expr::{Function, apply, binary, load, register, select, store};
use crate::memory::{LINE, Place, Scratch, Writer};
use crate::pool::{Context, Phase};

pub(crate) const LANES: usize = 256;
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
    /// Each coordinate with its stride.
    pub(crate) at: Vec<(Slot, u32)>,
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
        let (slots, positions, stored) = (scratch.take(self.slots * PITCH), scratch.take(LANES), scratch.take(PITCH));
        let count = self.elements.range(task).len().min(LANES);
        let mut lanes = Lanes { each: self, cx, writer, slots, first: 0, count, positions, stored, scratch };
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

/// An idle lane may name any position, and an empty array gives zeros.
fn gather<T: Pod>(from: &[u8], positions: &[u32], out: &mut [u8]) {
    let from: &[T] = cast_slice(from);
    for (out, &position) in cast_slice_mut::<_, T>(out).iter_mut().zip(positions) {
        *out = from.get(position as usize).copied().unwrap_or(T::zeroed());
    }
}

impl Lanes<'_, '_> {
    fn locate(&mut self, access: &Access) {
        let positions = &mut self.positions[..self.count];
        positions.fill(0);
        for &(slot, stride) in &access.at {
            for (position, index) in positions.iter_mut().zip(cast_slice::<_, u32>(read(self.slots, self.count, slot)))
            {
                *position = position.wrapping_add(index.wrapping_mul(stride));
            }
        }
    }

    fn lock(each: &Each, access: &Access) -> Option<impl Sized> {
        access.is_shared.then(|| each.targets.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn load(&mut self, out: Slot, access: &Access) {
        self.locate(access);
        let (_guard, dtype) = (Self::lock(self.each, access), out.dtype);
        let (from, out) = (self.cx.memory.at(access.place).whole(), split(self.slots, self.count, out, []).0);
        let stored = &mut self.stored[..self.count * dtype.bytes()];
        match dtype.bytes() {
            1 => gather::<u8>(from, self.positions, stored),
            2 => gather::<[u8; 2]>(from, self.positions, stored),
            4 if dtype == register(dtype) => return gather::<[u8; 4]>(from, self.positions, out),
            4 => gather::<[u8; 4]>(from, self.positions, stored),
            _ => gather::<[u8; 8]>(from, self.positions, stored),
        }
        load(self.cx.level, dtype, stored, out);
    }

    /// Hands `change` each active lane, its element of the array, and its value as that would lie in memory.
    #[inline(always)]
    fn update(&mut self, to: &Access, value: Slot, mask: Slot, mut change: impl FnMut(usize, &mut [u8], &[u8])) {
        self.locate(to);
        let (size, mut target, _guard) = (value.dtype.bytes(), self.writer.target(to.place), Self::lock(self.each, to));
        let stored = &mut self.stored[..self.count * size];
        store(self.cx.level, value.dtype, read(self.slots, self.count, value), stored);
        for (lane, &is_active) in cast_slice::<_, i32>(read(self.slots, self.count, mask)).iter().enumerate() {
            let start = self.positions[lane] as usize * size;
            if is_active != 0 && start < to.place.len {
                change(lane, target.bytes(start, size), &stored[lane * size..][..size]);
            }
        }
    }

    fn run(&mut self, code: &[Instruction], mask: Slot) {
        let (count, cx) = (self.count, self.cx);
        for instruction in code {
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
