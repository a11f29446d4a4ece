//! Writing an expression: all of it, or its rows to where indices say.

use bytemuck::cast_slice_mut;
use flowg_ir::{BinaryOp, DType};

use super::{Cut, parts};
use crate::expr::{CHUNK, Expr, Sink, Source, binary, load, store};
use crate::memory::{Place, Scratch, Writer};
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

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, scratch: Scratch<'_>) {
        let chunks = self.chunks.range(task);
        self.sink.fill(cx, writer, chunks.start * CHUNK..self.len.min(chunks.end * CHUNK), scratch);
    }
}

/// Each row of the target belongs to one task, so updates that meet are applied in their order.
pub(crate) struct Scatter {
    pub(crate) updates: Source,
    /// For each row of updates its row in the target, as an i64. One that lies outside the target drops it.
    pub(crate) rows: Source,
    pub(crate) count: usize,
    pub(crate) width: usize,
    pub(crate) tasks: usize,
    pub(crate) combine: Option<BinaryOp>,
    pub(crate) dtype: DType,
    pub(crate) place: Place,
}

impl Scatter {
    /// Every task reads all the indices, which only wide rows make up for.
    pub(crate) fn tasks_for(count: usize, width: usize, threads: usize) -> usize {
        Cut::new(count, width, threads).tasks().min(threads).min(width / 16).max(1)
    }
}

/// Writes single elements to their rows.
fn replace<const N: usize>(target: &mut [u8], rows: &[i64], elements: &[u8]) {
    let target = target.as_chunks_mut::<N>().0;
    for (&row, element) in rows.iter().zip(elements.as_chunks::<N>().0) {
        if let Some(place) = usize::try_from(row).ok().and_then(|row| target.get_mut(row)) {
            *place = *element;
        }
    }
}

impl Phase for Scatter {
    fn tasks(&self) -> usize {
        self.tasks
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let (mut target, stored, size, width) =
            (writer.target(self.place), self.dtype.bytes(), self.updates.size, self.width);
        let (rows, [updates, old, new]) = (scratch.take::<i64>(CHUNK), [(); 3].map(|()| scratch.take(CHUNK * size)));
        let together = if self.tasks == 1 { (CHUNK / width).max(1) } else { 1 };
        let height = (self.place.len / (width * stored)) as i64;
        let is_mine = |row: i64| (0..height).contains(&row) && (self.tasks == 1 || row as usize % self.tasks == task);
        // Either several whole rows at a time, or one row in parts.
        for these in parts(0..self.count, CHUNK).flat_map(|chunk| parts(chunk, together)) {
            if these.start % CHUNK == 0 {
                let rows = &mut rows[..CHUNK.min(self.count - these.start)];
                self.rows.read_all(cx, these.start, cast_slice_mut(rows), scratch.rest());
            }
            let rows = &rows[these.start % CHUNK..][..these.len()];
            for columns in parts(0..width, CHUNK).filter(|_| rows.iter().any(|&row| is_mine(row))) {
                let updates = &mut updates[..these.len() * columns.len() * size];
                self.updates.read_all(cx, these.start * width + columns.start, updates, scratch.rest());
                if width == 1 && self.tasks == 1 && self.combine.is_none() {
                    let (whole, elements) = (target.bytes(0, self.place.len), &mut new[..rows.len() * stored]);
                    store(cx.level, self.dtype, updates, elements);
                    match stored {
                        1 => replace::<1>(whole, rows, elements),
                        2 => replace::<2>(whole, rows, elements),
                        4 => replace::<4>(whole, rows, elements),
                        _ => replace::<8>(whole, rows, elements),
                    }
                    continue;
                }
                for (&row, update) in
                    rows.iter().zip(updates.chunks(columns.len() * size)).filter(|(row, _)| is_mine(**row))
                {
                    let out = target.bytes((row as usize * width + columns.start) * stored, columns.len() * stored);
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
