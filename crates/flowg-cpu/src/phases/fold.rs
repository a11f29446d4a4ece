//! Reductions. Their operands and results have the types of registers.

use std::ops::Range;

use bytemuck::{Pod, bytes_of, cast, cast_slice, pod_read_unaligned};
use flowg_ir::{BinaryOp, DType};

use super::{Cut, parts};
use crate::expr::{CHUNK, Reader, Run, Sink, Source, binary};
use crate::kernels::math;
use crate::memory::{Place, Scratch, Writer};
use crate::pool::{Context, Phase};
use crate::simd::{LANES, Level, Simd, vectorized};

/// About how many elements of a chain's lines stay in the first cache from one pass to the next.
const IN_CACHE: usize = 4096;

/// A type of register, with the arithmetic of folds.
pub(crate) trait Folded: Pod {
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

/// The fold of one or more floats: in four vectors, then in one, and then among its lanes.
#[inline(always)]
fn fold_floats<S: Simd>(s: S, op: BinaryOp, values: &[f32], step: impl Fn(S::V, S::V) -> S::V) -> f32 {
    let (lines, rest) = values.as_chunks::<LANES>();
    let (fours, single) = lines.as_chunks::<4>();
    let start = match op {
        BinaryOp::Add => -0.0,
        BinaryOp::Mul => 1.0,
        _ => values[0],
    };
    let mut all = [s.float(start); 4];
    for &[a, b, c, d] in fours {
        all = [step(all[0], cast(a)), step(all[1], cast(b)), step(all[2], cast(c)), step(all[3], cast(d))];
    }
    let mut one = step(step(all[0], all[1]), step(all[2], all[3]));
    for &line in single {
        one = step(one, cast(line));
    }
    let total = match op {
        _ if lines.is_empty() => start,
        BinaryOp::Add => s.sum(one),
        _ => {
            // Each round folds a lane with the one that is half as far away as in the round before.
            for distance in [8, 4, 2, 1] {
                let twice: [f32; 2 * LANES] = cast([one; 2]);
                one = step(one, bytemuck::pod_read_unaligned(cast_slice(&twice[distance..][..LANES])));
            }
            cast::<_, [f32; LANES]>(one)[0]
        }
    };
    rest.iter().fold(total, |a, &b| a.step(op, b))
}

/// Folds each line of `values` into its result, which it replaces if it `starts`.
#[inline(always)]
fn each_line<T: Folded>(
    op: BinaryOp,
    values: &[u8],
    len: usize,
    starts: bool,
    results: &mut [u8],
    fold: impl Fn(&[T]) -> T,
) {
    for (line, result) in cast_slice::<_, T>(values).chunks(len).zip(results.chunks_mut(size_of::<T>())) {
        let own = fold(line);
        result.copy_from_slice(bytes_of(&if starts { own } else { pod_read_unaligned::<T>(result).step(op, own) }));
    }
}

fn fold_lines<T: Folded>(op: BinaryOp, values: &[u8], len: usize, starts: bool, results: &mut [u8]) {
    each_line(op, values, len, starts, results, |line: &[T]| line[1..].iter().fold(line[0], |a, &b| a.step(op, b)))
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
        DType::F32 => vectorized!(level, |s| each_line(
            op,
            values,
            len,
            starts,
            results,
            #[inline(always)]
            |line| match op {
                BinaryOp::Add => fold_floats(
                    s,
                    op,
                    line,
                    #[inline(always)]
                    |a, b| s.add(a, b)
                ),
                BinaryOp::Mul => fold_floats(
                    s,
                    op,
                    line,
                    #[inline(always)]
                    |a, b| s.mul(a, b)
                ),
                BinaryOp::Min => fold_floats(
                    s,
                    op,
                    line,
                    #[inline(always)]
                    |a, b| math::min(s, a, b)
                ),
                _ => fold_floats(
                    s,
                    op,
                    line,
                    #[inline(always)]
                    |a, b| math::max(s, a, b)
                ),
            }
        )),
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
    fn lines(&self, lines: Range<usize>, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let (room, size) = (scratch.take(8 * CHUNK), self.source.size);
        // Either several whole lines at a time, or one line in parts.
        for lines in parts(lines, (CHUNK / self.len).max(1)) {
            let results = writer.bytes(self.place, lines.start * size, lines.len() * size);
            for part in parts(0..self.len, CHUNK) {
                let run = Run { start: lines.start * self.len + part.start, len: lines.len() * part.len() };
                let values = elements(&self.source, cx, run, room, scratch.rest());
                fold(cx.level, self.op, self.dtype, values, part.len(), part.start == 0, results);
            }
        }
    }
}

pub(crate) enum Pass {
    Fold(Fold),
    /// With its elements for each line.
    Write(Sink, usize),
}

/// Passes over the lines along a last axis. Each may use what those before it gave for the same line.
pub(crate) struct Passes {
    pub(crate) passes: Vec<Pass>,
    pub(crate) len: usize,
    pub(crate) lines: Cut,
}

impl Phase for Passes {
    fn tasks(&self) -> usize {
        self.lines.tasks()
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        for lines in parts(self.lines.range(task), (IN_CACHE / self.len).max(1)) {
            for pass in &self.passes {
                match pass {
                    Pass::Fold(fold) => fold.lines(lines.clone(), cx, writer, scratch.rest()),
                    Pass::Write(sink, len) => sink.fill(cx, writer, lines.start * len..lines.end * len, scratch.rest()),
                }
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

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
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
            writer.bytes(*place, (outer * inner + first) * source.size, bytes).copy_from_slice(&sums[..bytes]);
        }
    }
}
