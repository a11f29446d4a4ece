//! Running folds. A long line is totalled piece by piece first, so that threads can share it. Floats run as f64.

use bytemuck::{cast_slice, cast_slice_mut};
use flowg_ir::{BinaryOp, DType};

use super::fold::{Folded, elements};
use super::{Cut, Pieces};
use crate::expr::{CHUNK, Source};
use crate::memory::{Place, Scratch, Writer};
use crate::pool::{Context, Phase};
use crate::simd::vectorized;

/// Partial totals that are kept apart, so that none waits for another.
const APART: usize = 16;

pub(crate) struct Scan {
    pub(crate) op: BinaryOp,
    pub(crate) source: Source,
    /// A type of register.
    pub(crate) dtype: DType,
    pub(crate) pieces: Pieces,
    pub(crate) tasks: Cut,
    /// Eight bytes for each piece, if a line has several.
    pub(crate) totals: Place,
    /// Where the results go; none in the phase that writes the totals.
    pub(crate) place: Option<Place>,
}

/// Runs `$body` with `$op` as a constant, so that no loop in it has to choose.
macro_rules! with_constant {
    ($from:expr, |$op:ident| $body:expr) => {
        with_constant!($from, |$op| $body, Add Mul Min Max)
    };
    ($from:expr, |$op:ident| $body:expr, $($name:ident)+) => {
        match $from {
            $(BinaryOp::$name => {
                let $op = BinaryOp::$name;
                $body
            })+
            op => unreachable!("{op} is no fold"),
        }
    };
}
pub(super) use with_constant;

#[inline(always)]
fn total<T: Copy, A: Folded + From<T>>(op: BinaryOp, values: &[T]) -> A {
    let (rows, rest) = values.as_chunks::<APART>();
    let mut parts = rows.first().map(|row| row.map(A::from));
    if let Some(parts) = &mut parts {
        for row in &rows[1..] {
            for i in 0..APART {
                parts[i] = parts[i].step(op, row[i].into());
            }
        }
    }
    let all = parts.into_iter().flatten().chain(rest.iter().map(|&x| x.into()));
    all.reduce(|a, b| a.step(op, b)).expect("a run is not empty")
}

impl Scan {
    /// Elements of type `T` are folded as `A`.
    fn piece<T: Folded, A: Folded + From<T>>(
        &self,
        piece: usize,
        cx: Context<'_>,
        writer: &mut Writer<'_>,
        mut scratch: Scratch<'_>,
        round: impl Fn(A) -> T,
    ) {
        let (room, totals, size) = (scratch.take(8 * CHUNK), cx.memory.at(self.totals), size_of::<A>());
        let step = |a: A, b: A| a.step(self.op, b);
        let Some(place) = self.place else {
            let of_run = |run| {
                let values = cast_slice::<_, T>(elements(&self.source, cx, run, room, scratch.rest()));
                vectorized!(cx.level, |_s| with_constant!(self.op, |op| total::<T, A>(op, values)))
            };
            let total = self.pieces.runs(piece).map(of_run).reduce(step).expect("a piece is not empty");
            return writer.bytes(self.totals, piece * size, size).copy_from_slice(bytemuck::bytes_of(&total));
        };
        let earlier = self.pieces.beside(piece).start..piece;
        let mut before =
            earlier.map(|piece| bytemuck::pod_read_unaligned(totals.read(piece * size, size))).reduce(step);
        for run in self.pieces.runs(piece) {
            let values = cast_slice::<_, T>(elements(&self.source, cx, run, room, scratch.rest()));
            let out = cast_slice_mut::<_, T>(writer.bytes(place, run.start * size_of::<T>(), size_of_val(values)));
            let mut total = before.map_or(values[0].into(), |before| step(before, values[0].into()));
            out[0] = round(total);
            with_constant!(self.op, |op| for (out, &x) in out[1..].iter_mut().zip(&values[1..]) {
                total = total.step(op, x.into());
                *out = round(total);
            });
            before = Some(total);
        }
    }
}

impl Phase for Scan {
    fn tasks(&self) -> usize {
        self.tasks.tasks()
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        for piece in self.tasks.range(task) {
            match self.dtype {
                DType::F32 => self.piece(piece, cx, writer, scratch.rest(), |total: f64| total as f32),
                DType::F64 => self.piece(piece, cx, writer, scratch.rest(), |total: f64| total),
                DType::I32 => self.piece(piece, cx, writer, scratch.rest(), |total: i32| total),
                DType::I64 => self.piece(piece, cx, writer, scratch.rest(), |total: i64| total),
                _ => self.piece(piece, cx, writer, scratch.rest(), |total: u64| total),
            }
        }
    }
}
