//! Writes an expression's elements to the same positions in memory.

use std::ops::Range;

use flowg_ir::DType;

use super::fused::Output;
use super::{CHUNK, Expr, Function, Kind, Reader, Resident, Run, Source, register, store};
use crate::kernels::ahead::Ahead;
use crate::memory::{Place, Scratch, Writer};
use crate::pool::Context;

/// The most results that a kernel hands to one expression.
const RESIDENTS: usize = 2;

pub(crate) struct Sink {
    source: Source,
    dtype: DType,
    place: Place,
    /// Whether it updates in place, and so must have read its elements before it borrows them to write.
    reads_place: bool,
}

impl Sink {
    pub(crate) fn new(expr: &Expr, place: Place) -> Self {
        // Storing rounds as this cast would.
        let unrounded = match &*expr.kind {
            Kind::Apply(Function::Cast, from) if from[0].dtype == DType::F32 && expr.dtype.is_float() => &from[0],
            _ => expr,
        };
        let source = Source::new(if register(expr.dtype) == DType::F32 { unrounded } else { expr });
        let reads_place = expr.follows(|kind| matches!(kind, Kind::Memory(read) if read.overlaps(place)));
        Self { source, dtype: expr.dtype, place, reads_place }
    }

    fn write(&self, reader: Reader<'_>, runs: &[Run], writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let (mut target, stored, size) = (writer.target(self.place), self.dtype.bytes(), self.source.size);
        if !self.reads_place {
            if let Some(fused) = self.source.fused().filter(|_| stored == size) {
                return fused.run(reader, runs, Output::Memory(target), scratch);
            } else if let ([run], true) = (runs, self.dtype == register(self.dtype)) {
                return self.source.read(reader, runs, target.bytes(run.start * size, run.len * size), scratch);
            }
        }
        let mut values = self.source.borrow(reader, runs).filter(|_| !self.reads_place).unwrap_or_else(|| {
            let values = scratch.take(size * runs.iter().map(|run| run.len).sum::<usize>());
            self.source.read(reader, runs, values, scratch);
            values
        });
        for run in runs {
            let (these, rest) = values.split_at(run.len * size);
            store(reader.cx.level, self.dtype, these, target.bytes(run.start * stored, run.len * stored));
            values = rest;
        }
    }

    /// Adds what [`Sink::finish`] will write, and what it will read of operands that are as large.
    pub(crate) fn want(&self, starts: &[usize], len: usize, cx: Context<'_>, ahead: &mut Ahead<'_>) {
        let read = self.source.fused().into_iter().flat_map(|fused| fused.dense_inputs()).map(|place| (place, 4));
        for (place, size) in read.chain([(self.place, self.dtype.bytes())]) {
            let address = cx.memory.at(place).address();
            starts.iter().for_each(|start| ahead.add(address + start * size, len * size));
        }
    }

    pub(crate) fn fill(
        &self,
        cx: Context<'_>,
        writer: &mut Writer<'_>,
        positions: Range<usize>,
        mut scratch: Scratch<'_>,
    ) {
        for start in positions.clone().step_by(CHUNK) {
            self.write(cx.into(), &[Run { start, len: CHUNK.min(positions.end - start) }], writer, scratch.rest());
        }
    }

    /// Writes `len` elements from each of `starts` on, for which a kernel holds its results.
    pub(crate) fn finish(
        &self,
        cx: Context<'_>,
        writer: &mut Writer<'_>,
        starts: &[usize],
        len: usize,
        held: &[Resident<'_>],
        mut scratch: Scratch<'_>,
    ) {
        in_chunks(starts, len, held, scratch.take(CHUNK), |runs, residents| {
            self.write(Reader { cx, residents }, runs, writer, scratch.rest())
        });
    }
}

/// Cuts rows into lists of runs that fit a register.
#[inline]
fn in_chunks(
    starts: &[usize],
    len: usize,
    held: &[Resident<'_>],
    room: &mut [Run],
    mut visit: impl FnMut(&[Run], &[Resident<'_>]),
) {
    let together = (CHUNK / len).max(1);
    for (starts, row) in starts.chunks(together).zip((0..).step_by(together)) {
        for first in (0..len).step_by(CHUNK) {
            let (runs, mut residents) = (&mut room[..starts.len()], [Resident::default(); RESIDENTS]);
            for (run, start) in runs.iter_mut().zip(starts) {
                *run = Run { start: start + first, len: CHUNK.min(len - first) };
            }
            for (resident, &Resident { bytes, pitch }) in residents.iter_mut().zip(held) {
                *resident = Resident { bytes: &bytes[row * pitch + 4 * first..], pitch };
            }
            visit(runs, &residents);
        }
    }
}

impl Source {
    /// Reads `len` elements from each of `starts` on. A kernel may hold results for them.
    pub(crate) fn read_rows(
        &self,
        cx: Context<'_>,
        (starts, len): (&[usize], usize),
        held: &[Resident<'_>],
        mut out: &mut [u8],
        mut scratch: Scratch<'_>,
    ) {
        in_chunks(starts, len, held, scratch.take(CHUNK), |runs, residents| {
            let out = out.split_off_mut(..runs.len() * runs[0].len * self.size).expect("there is room for all rows");
            self.read(Reader { cx, residents }, runs, out, scratch.rest())
        });
    }
}
