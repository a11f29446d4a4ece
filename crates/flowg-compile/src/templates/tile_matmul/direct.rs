//! For few rows, as when several sequences decode: each lane decodes its weights straight into its part of a tile.
//!
//! A sum does not depend on the order of its terms. So the four lanes that share a column each take a whole unit of it, and
//! the left operand is staged with its elements in the order in which those lanes hold theirs.

use super::Share;
use super::staging::Operands;
use crate::kernel::{Builtin, Index, Role, Scope, Ty, Val};
use crate::templates::packed::{Packed, Unit};
use crate::weights::{SPAN, UNIT};

pub(super) struct Direct<'a, 'k> {
    pub(super) operands: &'a Operands<'a, 'k>,
    pub(super) share: &'a Share<'k>,
}

impl<'k> Direct<'_, 'k> {
    /// Which row of each eight, and which unit of a span, this lane decodes.
    pub(super) fn own(&self) -> [Index<'k>; 2] {
        self.operands.matmul.f.k.builtin(Builtin::Lane).below(32).div_rem(4).into()
    }

    /// That row of each eight of the subgroup's weights: two for each tile of a strip.
    fn rows(&self) -> Vec<(Packed<'k>, Index<'k>)> {
        let (Operands { weights, first_row, .. }, share) = (self.operands, self.share);
        let (first, blocks) = (*first_row + share.left + self.own()[0], 2 * (share.lines.len() / weights.len()) as u32);
        weights.iter().flat_map(|&matrix| (0..blocks).map(move |i| (matrix, matrix.safe_row(first + 8 * i)))).collect()
    }

    pub(super) fn fetch_weights(&self, step: Index<'k>) -> Vec<Val<'k>> {
        let span = (self.operands.first_step + step) * self.operands.matmul.shape.slices + self.share.slice;
        let unit = span * 4 + self.own()[1];
        // Units past the end of a row meet zeros, so any will do for them.
        let fetch = |(matrix, row): (Packed<'k>, _)| matrix.entries(row, unit.clamp(matrix.layout.units()));
        self.rows().into_iter().flat_map(fetch).collect()
    }

    /// This lane's units, from their loads.
    pub(super) fn units(&self, weights: &[Val<'k>]) -> Vec<Unit<'k>> {
        let entries = &mut weights.iter().copied();
        self.rows().into_iter().map(|(matrix, row)| matrix.unit(row, entries)).collect()
    }

    /// For each of this thread's tasks: whether it exists, its line, its span, and which eight elements of each of the
    /// span's units it takes.
    fn left_tasks(&self) -> impl Iterator<Item = (Val<'k>, [Index<'k>; 3])> + use<'k> {
        let (k, shape, threads) = (self.operands.matmul.f.k, self.operands.matmul.shape, self.operands.matmul.threads);
        let count = shape.height * shape.slices * 4;
        (0..count.div_ceil(threads)).map(move |round| {
            let task = k.threads(threads) + round * threads;
            let (span, line) = (task % count / 4).div_rem(shape.height);
            (task.lt(count), [line, span, task % 4])
        })
    }

    /// Each task's four vectors of halves, with `change` of each element in its place.
    pub(super) fn fetch_left(&self, step: Index<'k>, change: impl Fn(Val<'k>) -> Val<'k>) -> Vec<Val<'k>> {
        let fetch = |(_, [line, span, piece]): (_, [Index<'k>; 3])| {
            let eight = |unit: u32| self.operands.left_elements(step, line, (span * 4 + unit) * 4 + piece);
            [0, 1, 2, 3].map(|unit| Val::halves(&Vec::from_iter(eight(unit).into_iter().map(&change))))
        };
        self.left_tasks().flat_map(fetch).collect()
    }

    /// A staged vector has the same pair of each of the four units.
    pub(super) fn stage_left(&self, step: Index<'k>, fetched: &[Val<'k>]) {
        let (matmul, k) = (self.operands.matmul, self.operands.matmul.f.k);
        for ((exists, [line, span, piece]), units) in self.left_tasks().zip(fetched.chunks(4)) {
            k.when(exists, || {
                for pair in 0..4 {
                    let place = matmul.shape.place(step, line, span * (SPAN / 8) + piece * 4 + pair);
                    matmul.tile.set(place, k.vector(&[0, 1, 2, 3].map(|unit| units[unit].lane(pair))));
                }
            });
        }
    }

    pub(super) fn multiply(&self, step: Index<'k>, weights: &[Val<'k>]) {
        let (matmul, shape) = (self.operands.matmul, self.operands.matmul.shape);
        let units = self.units(weights);
        for pair in (0..UNIT / 2).step_by(2) {
            let words: Vec<_> =
                units.iter().flat_map(|unit| [pair, pair + 1].map(|pair| unit.halves(pair, true))).collect();
            let b: Vec<_> = words.chunks(4).map(|words| Val::tile(Role::B, words)).collect();
            for (sums, i) in self.share.sums.iter().zip(0u32..) {
                let place = shape.place(step, self.share.top + 16 * i, self.share.slice * (SPAN / 8) + pair);
                let a = matmul.tile.rows(Ty::Matrix(Role::A, 16, 16), place, shape.stride());
                sums.iter().zip(&b).for_each(|(sum, &b)| sum.update(|sum| a.mul_add(b, sum)));
            }
        }
    }

    /// Goes through the depth. Each step requests the next before it multiplies.
    pub(super) fn steps(&self) {
        let (f, k, steps) = (self.operands.matmul.f, self.operands.matmul.f.k, self.operands.steps);
        let left = |step: Index<'k>| f.rounding(|| self.fetch_left(step, |x| x));
        let first = self.fetch_weights(k.index(0));
        self.stage_left(k.index(0), &left(k.index(0)));
        // This always holds, which an assembler cannot know. It makes the wait for the first loads come before the loop,
        // where it would also be a wait for each step's.
        let has_rows = self.operands.matmul.row(k.index(0)).1;
        let weights: Vec<_> =
            first.into_iter().map(|entry| k.var(has_rows.select(entry, k.constant(entry.ty(), 0)))).collect();
        k.barrier(Scope::Workgroup);
        k.repeat(steps, |step| {
            let (current, goes_on) =
                (weights.iter().map(|entry| entry.get()).collect::<Vec<_>>(), (step + 1).lt(steps));
            let later = (step + 1).clamp(steps);
            let next = k.prefetch(goes_on, || [self.fetch_weights(later), left(later)].concat());
            self.multiply(step, &current);
            k.when(goes_on, || {
                self.stage_left(step + 1, &next[weights.len()..]);
                weights.iter().zip(&next).for_each(|(entry, &next)| entry.set(next));
            });
            k.barrier(Scope::Workgroup);
        });
    }
}
