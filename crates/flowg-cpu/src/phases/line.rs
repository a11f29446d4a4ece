//! What needs the order of a line's elements: short sorts, and the place of the maximum.

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use flowg_ir::{BinaryOp, DType};

use super::fold::{elements, fold};
use super::{Cut, parts};
use crate::expr::{CHUNK, Run, Source};
use crate::memory::{Place, Scratch, Writer};
use crate::pool::{Context, Phase};

#[derive(Clone, Copy)]
pub(crate) enum Job {
    /// Gives the order, as i32.
    Sort { descending: bool },
    /// Gives one i32.
    ArgMax,
}

pub(crate) struct Lines {
    pub(crate) job: Job,
    pub(crate) source: Source,
    pub(crate) dtype: DType,
    pub(crate) len: usize,
    pub(crate) place: Place,
    pub(crate) lines: Cut,
}

/// A number that orders as the element does, with NaN above all and both zeros the same.
fn rank(dtype: DType, element: &[u8]) -> u64 {
    const SIGN: u64 = 1 << 63;
    let float = |x: f64| match (x + 0.0).to_bits() {
        _ if x.is_nan() => u64::MAX,
        bits if bits & SIGN != 0 => !bits,
        bits => bits | SIGN,
    };
    match dtype {
        DType::F32 => float(pod_read_unaligned::<f32>(element).into()),
        DType::F64 => float(pod_read_unaligned(element)),
        DType::I32 => i64::from(pod_read_unaligned::<i32>(element)) as u64 ^ SIGN,
        DType::I64 => pod_read_unaligned::<u64>(element) ^ SIGN,
        _ => pod_read_unaligned(element),
    }
}

impl Lines {
    fn sort(&self, line: usize, descending: bool, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let (keys, room) = (scratch.take::<[u64; 2]>(self.len), scratch.take(8 * CHUNK));
        for part in parts(0..self.len, CHUNK) {
            let run = Run { start: line * self.len + part.start, len: part.len() };
            let values = elements(&self.source, cx, run, room, scratch.rest()).chunks(self.source.size);
            for (i, rank) in part.zip(values.map(|element| rank(self.dtype, element))) {
                keys[i] = [if descending { !rank } else { rank }, i as u64];
            }
        }
        keys.sort_unstable();
        let order = cast_slice_mut(writer.bytes(self.place, 4 * line * self.len, 4 * self.len));
        order.iter_mut().zip(keys).for_each(|(index, key)| *index = key[1] as i32);
    }

    fn arg_max(&self, line: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let (room, size, mut best) = (scratch.take(8 * CHUNK), self.source.size, None);
        for part in parts(0..self.len, CHUNK) {
            let run = Run { start: line * self.len + part.start, len: part.len() };
            let (values, mut peak) = (elements(&self.source, cx, run, room, scratch.rest()), [0u8; 8]);
            fold(cx.level, BinaryOp::Max, self.dtype, values, part.len(), true, &mut peak[..size]);
            let peak = rank(self.dtype, &cast_slice(&peak)[..size]);
            if best.is_none_or(|(rank, _)| peak > rank) {
                let within = values.chunks(size).position(|element| rank(self.dtype, element) == peak);
                best = within.map(|within| (peak, (part.start + within) as i32));
            }
        }
        writer.bytes(self.place, 4 * line, 4).copy_from_slice(&best.map_or(0, |(_, index)| index).to_le_bytes());
    }
}

impl Phase for Lines {
    fn tasks(&self) -> usize {
        self.lines.tasks()
    }

    fn scratch(&self) -> usize {
        if let Job::Sort { .. } = self.job { self.len.saturating_mul(16) } else { 0 }
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        for line in self.lines.range(task) {
            match self.job {
                Job::Sort { descending } => self.sort(line, descending, cx, writer, scratch.rest()),
                Job::ArgMax => self.arg_max(line, cx, writer, scratch.rest()),
            }
        }
    }
}
