//! Writing an expression: all of it, or its rows to where indices say.

use bytemuck::cast_slice_mut;
use flowg_ir::{BinaryOp, DType};

use super::{Cut, parts};
use crate::expr::{CHUNK, Expr, Sink, Source, binary, load, store};
use crate::memory::{Place, Scratch};
use crate::pool::{Context, Phase};

pub(crate) struct Fill {
    sink: Sink,
    len: usize,
    chunks: Cut,
}

impl Fill {
    pub(crate) fn new(expr: &Expr, place: Place, threads: usize) -> Self {
        Self { sink: Sink::new(expr, place), len: expr.len, chunks: Cut::new(expr.len.div_ceil(CHUNK), CHUNK, threads) }
    }
}

impl Phase for Fill {
    fn tasks(&self) -> usize {
        self.chunks.tasks()
    }

    fn run(&self, task: usize, cx: Context<'_>, scratch: Scratch<'_>) {
        let chunks = self.chunks.range(task);
        self.sink.fill(cx, chunks.start * CHUNK..self.len.min(chunks.end * CHUNK), scratch);
    }
}

/// One task, since updates that meet must be applied in their order.
pub(crate) struct Scatter {
    pub(crate) updates: Source,
    /// For each row of updates its row in the target, as an i64 that is negative if there is none.
    pub(crate) rows: Source,
    pub(crate) count: usize,
    pub(crate) width: usize,
    pub(crate) combine: Option<BinaryOp>,
    pub(crate) dtype: DType,
    pub(crate) place: Place,
}

impl Phase for Scatter {
    fn tasks(&self) -> usize {
        1
    }

    fn run(&self, _: usize, cx: Context<'_>, mut scratch: Scratch<'_>) {
        let (target, stored, size, width) =
            (cx.memory.at(self.place), self.dtype.bytes(), self.updates.size, self.width);
        let (rows, [updates, old, new]) = (scratch.take::<i64>(CHUNK), [(); 3].map(|()| scratch.take(CHUNK * size)));
        // Either several whole rows at a time, or one row in parts.
        for these in parts(0..self.count, (CHUNK / width).max(1)) {
            let rows = &mut rows[..these.len()];
            self.rows.read_all(cx, these.start, cast_slice_mut(rows), scratch.rest());
            for columns in parts(0..width, CHUNK) {
                let updates = &mut updates[..these.len() * columns.len() * size];
                self.updates.read_all(cx, these.start * width + columns.start, updates, scratch.rest());
                for (&row, update) in
                    rows.iter().zip(updates.chunks(columns.len() * size)).filter(|(row, _)| **row >= 0)
                {
                    let out = target.write((row as usize * width + columns.start) * stored, columns.len() * stored);
                    let Some(op) = self.combine else {
                        store(cx.level, self.dtype, update, out);
                        continue;
                    };
                    let (old, new) = (&mut old[..update.len()], &mut new[..update.len()]);
                    load(cx.level, self.dtype, out, old);
                    binary(cx.level, op, self.dtype, old, update, new);
                    store(cx.level, self.dtype, new, out);
                }
            }
        }
    }
}
