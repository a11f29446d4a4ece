//! Reductions. Their operands and results have the types of registers.

use std::ops::Range;

use bytemuck::{Pod, bytes_of, cast_slice, pod_read_unaligned};
use flowg_ir::{BinaryOp, DType};

use super::{Cut, parts};
use crate::expr::{CHUNK, Reader, Run, Sink, Source, binary};
use crate::memory::{Place, Scratch};
use crate::pool::{Context, Phase};
use crate::simd::{Level, vectorized};

/// About how many elements of a chain's lines stay in the first cache from one pass to the next.
const IN_CACHE: usize = 4096;

/// A type of register, with the arithmetic of folds.
pub(super) trait Folded: Pod {
    fn step(self, op: BinaryOp, other: Self) -> Self;
}

macro_rules! folded {
    ($($t:ty: |$a:ident, $b:ident| $all:expr;)+) => {$(
        impl Folded for $t {
            #[inline(always)]
            fn step(self, op: BinaryOp, other: Self) -> Self {
                let ($a, $b) = (self, other);
                let [sum, product, least, most] = $all;
                match op {
                    BinaryOp::Add => sum,
                    BinaryOp::Mul => product,
                    BinaryOp::Min => least,
                    _ => most,
                }
            }
        }
    )+};
}

folded! {
    f32: |a, b| [a + b, a * b, if a < b || a.is_nan() { a } else { b }, if a > b || a.is_nan() { a } else { b }];
    f64: |a, b| [a + b, a * b, if a < b || a.is_nan() { a } else { b }, if a > b || a.is_nan() { a } else { b }];
    i32: |a, b| [a.wrapping_add(b), a.wrapping_mul(b), a.min(b), a.max(b)];
    i64: |a, b| [a.wrapping_add(b), a.wrapping_mul(b), a.min(b), a.max(b)];
    u64: |a, b| [a.wrapping_add(b), a.wrapping_mul(b), a.min(b), a.max(b)];
}

/// The fold of one or more values, in lanes that are then folded by halves.
#[inline(always)]
fn fold_by<T: Pod>(values: &[T], step: impl Fn(T, T) -> T) -> T {
    let (whole, rest) = values.as_chunks::<32>();
    let Some((&(mut lanes), whole)) = whole.split_first() else {
        return rest[1..].iter().fold(rest[0], |a, &b| step(a, b));
    };
    for values in whole {
        for (lane, &value) in lanes.iter_mut().zip(values) {
            *lane = step(*lane, value);
        }
    }
    for half in [16, 8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = step(lanes[i], lanes[i + half]);
        }
    }
    rest.iter().fold(lanes[0], |a, &b| step(a, b))
}

/// Folds each line of `values` into its result, which it replaces if it `starts`.
#[inline(always)]
fn fold_lines<T: Folded>(op: BinaryOp, values: &[u8], len: usize, starts: bool, results: &mut [u8]) {
    for (line, result) in cast_slice::<_, T>(values).chunks(len).zip(results.chunks_mut(size_of::<T>())) {
        let own = match op {
            BinaryOp::Add => fold_by(
                line,
                #[inline(always)]
                |a, b| a.step(BinaryOp::Add, b),
            ),
            BinaryOp::Mul => fold_by(
                line,
                #[inline(always)]
                |a, b| a.step(BinaryOp::Mul, b),
            ),
            BinaryOp::Min => fold_by(
                line,
                #[inline(always)]
                |a, b| a.step(BinaryOp::Min, b),
            ),
            _ => fold_by(
                line,
                #[inline(always)]
                |a, b| a.step(BinaryOp::Max, b),
            ),
        };
        result.copy_from_slice(bytes_of(&if starts { own } else { pod_read_unaligned::<T>(result).step(op, own) }));
    }
}

pub(super) fn fold(
    level: Level,
    op: BinaryOp,
    dtype: DType,
    values: &[u8],
    len: usize,
    starts: bool,
    results: &mut [u8],
) {
    match dtype {
        DType::F32 => vectorized!(level, |_s| fold_lines::<f32>(op, values, len, starts, results)),
        DType::I32 => fold_lines::<i32>(op, values, len, starts, results),
        DType::F64 => fold_lines::<f64>(op, values, len, starts, results),
        DType::I64 => fold_lines::<i64>(op, values, len, starts, results),
        _ => fold_lines::<u64>(op, values, len, starts, results),
    }
}

/// The elements of a run of at most [`CHUNK`], where they lie or else in `room`.
pub(super) fn elements<'a>(
    source: &Source,
    cx: Context<'a>,
    run: Run,
    room: &'a mut [u8],
    scratch: Scratch<'_>,
) -> &'a [u8] {
    source.borrow(Reader::from(cx), &[run]).unwrap_or_else(|| {
        let room = &mut room[..run.len * source.size];
        source.read(cx.into(), &[run], room, scratch);
        room
    })
}

/// A fold of one or more elements for each result.
pub(crate) struct Fold {
    pub(crate) source: Source,
    pub(crate) op: BinaryOp,
    pub(crate) dtype: DType,
    pub(crate) len: usize,
    pub(crate) place: Place,
}

impl Fold {
    fn lines(&self, lines: Range<usize>, cx: Context<'_>, mut scratch: Scratch<'_>) {
        let (room, size) = (scratch.take(8 * CHUNK), self.source.size);
        // Either several whole lines at a time, or one line in parts.
        for lines in parts(lines, (CHUNK / self.len).max(1)) {
            let results = cx.memory.at(self.place).write(lines.start * size, lines.len() * size);
            for part in parts(0..self.len, CHUNK) {
                let run = Run { start: lines.start * self.len + part.start, len: lines.len() * part.len() };
                let values = elements(&self.source, cx, run, room, scratch.rest());
                fold(cx.level, self.op, self.dtype, values, part.len(), part.start == 0, results);
            }
        }
    }
}

/// Folds along the last axis, each of which may use the results of those before it for the same line, as the sink may.
pub(crate) struct Chain {
    pub(crate) folds: Vec<Fold>,
    /// With its elements for each line.
    pub(crate) sink: Option<(Sink, usize)>,
    pub(crate) lines: Cut,
}

impl Phase for Chain {
    fn tasks(&self) -> usize {
        self.lines.tasks()
    }

    fn run(&self, task: usize, cx: Context<'_>, mut scratch: Scratch<'_>) {
        for lines in parts(self.lines.range(task), (IN_CACHE / self.folds[0].len).max(1)) {
            self.folds.iter().for_each(|fold| fold.lines(lines.clone(), cx, scratch.rest()));
            if let Some((sink, len)) = &self.sink {
                sink.fill(cx, lines.start * len..lines.end * len, scratch.rest());
            }
        }
    }
}

/// A fold along an axis that has `inner` elements after it.
pub(crate) struct Columns {
    pub(crate) fold: Fold,
    pub(crate) inner: usize,
    /// Each index of the axes before has `inner` results, in strips of [`CHUNK`].
    pub(crate) strips: Cut,
}

impl Phase for Columns {
    fn tasks(&self) -> usize {
        self.strips.tasks()
    }

    fn run(&self, task: usize, cx: Context<'_>, mut scratch: Scratch<'_>) {
        let (Fold { source, op, dtype, len, place }, inner) = (&self.fold, self.inner);
        let [room, mut sums, mut next] = [(); 3].map(|()| scratch.take::<u8>(8 * CHUNK));
        for strip in self.strips.range(task) {
            let (outer, first) = (strip / inner.div_ceil(CHUNK), strip % inner.div_ceil(CHUNK) * CHUNK);
            let (count, start) = (CHUNK.min(inner - first), outer * len * inner + first);
            let bytes = count * source.size;
            source.read_all(cx, start, &mut sums[..bytes], scratch.rest());
            for row in 1..*len {
                let values = elements(source, cx, Run { start: start + row * inner, len: count }, room, scratch.rest());
                binary(cx.level, *op, *dtype, &sums[..bytes], values, &mut next[..bytes]);
                std::mem::swap(&mut sums, &mut next);
            }
            cx.memory.at(*place).write((outer * inner + first) * source.size, bytes).copy_from_slice(&sums[..bytes]);
        }
    }
}
