//! Scatters that combine single elements, as a histogram does. Many updates are first combined in a table for each piece.

use bytemuck::{cast_slice, cast_slice_mut};
use flowg_ir::{BinaryOp, DType};

use super::Pieces;
use super::fold::{Folded, elements};
use super::scan::with_constant;
use crate::expr::{CHUNK, Source};
use crate::memory::{Place, Scratch, Writer};
use crate::pool::{Context, Phase};

pub(crate) struct Tally {
    pub(crate) op: BinaryOp,
    /// A type of register.
    pub(crate) dtype: DType,
    pub(crate) updates: Source,
    /// An i32 or i64 for each update. One that lies outside a table drops it.
    pub(crate) bins: Source,
    pub(crate) pieces: Pieces,
    /// As many equal tables as there are pieces.
    pub(crate) tables: Place,
}

#[inline(always)]
fn combine<T: Folded, B: Copy + Into<i64>>(op: BinaryOp, table: &mut [T], bins: &[B], updates: &[T]) {
    with_constant!(op, |op| for (&bin, &update) in bins.iter().zip(updates) {
        if let Some(element) = usize::try_from(bin.into()).ok().and_then(|bin| table.get_mut(bin)) {
            *element = element.step(op, update);
        }
    })
}

impl Tally {
    fn piece<T: Folded>(&self, piece: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let bytes = self.tables.len / self.pieces.count();
        let stored = cast_slice_mut::<_, T>(writer.bytes(self.tables, piece * bytes, bytes));
        let [bin_room, room] = [(); 2].map(|()| scratch.take(8 * CHUNK));
        for run in self.pieces.runs(piece) {
            let bins = elements(&self.bins, cx, run, bin_room, scratch.rest());
            let updates = cast_slice(elements(&self.updates, cx, run, room, scratch.rest()));
            match self.bins.size {
                4 => combine::<T, i32>(self.op, stored, cast_slice(bins), updates),
                _ => combine::<T, i64>(self.op, stored, cast_slice(bins), updates),
            }
        }
    }
}

impl Phase for Tally {
    fn tasks(&self) -> usize {
        self.pieces.count()
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, scratch: Scratch<'_>) {
        match self.dtype {
            DType::F32 => self.piece::<f32>(task, cx, writer, scratch),
            DType::F64 => self.piece::<f64>(task, cx, writer, scratch),
            DType::I32 => self.piece::<i32>(task, cx, writer, scratch),
            DType::I64 => self.piece::<i64>(task, cx, writer, scratch),
            _ => self.piece::<u64>(task, cx, writer, scratch),
        }
    }
}
