//! The operands' way into workgroup memory: fetched as words, then decoded and staged as halves.

use super::TileMatmul;
use super::bands::{Band, LARGE, SCALE};
use crate::kernel::{Index, Val};
use crate::templates::packed::{Packed, Unit};
use crate::weights::UNIT;

/// What one thread has fetched of one step: a list of words for each of its tasks, the left operand's first.
pub(super) type Fetched<'k> = Vec<Vec<Val<'k>>>;

/// The operands of one branch of a workgroup.
pub(super) struct Operands<'a, 'k> {
    pub(super) matmul: &'a TileMatmul<'a, 'k>,
    pub(super) weights: Vec<Packed<'k>>,
    /// The row of the weights that the tile's first column is.
    pub(super) first_row: Index<'k>,
}

/// One unit of one line of the weights.
struct WeightTask<'k> {
    matrix: Packed<'k>,
    row: Index<'k>,
    /// Which of the step's units it is.
    unit: Index<'k>,
    line: Index<'k>,
    exists: Val<'k>,
}

impl<'k> Operands<'_, 'k> {
    pub(super) fn steps(&self) -> u32 {
        self.weights[0].layout.columns.div_ceil(self.matmul.shape.depth)
    }

    fn left_rounds(&self) -> u32 {
        (self.matmul.shape.height * self.matmul.shape.depth / 8).div_ceil(self.matmul.threads)
    }

    fn left_task(&self, round: Index<'k>) -> Index<'k> {
        self.matmul.f.k.threads(self.matmul.threads) + round * self.matmul.threads
    }

    /// A task's eight elements of the left operand.
    fn left_elements(&self, step: Index<'k>, round: Index<'k>) -> Vec<Val<'k>> {
        let TileMatmul { f, shape, left, .. } = *self.matmul;
        let (line, piece) = shape.line_and_piece(self.left_task(round));
        let ((outer, _), depth) = (self.matmul.row(line), f.shape(left).last().expect("a matrix has a last axis"));
        f.padded(depth, step * shape.depth + piece * 8, 8, |i| f.along(left, &outer, i))
    }

    fn stage_left(&self, step: Index<'k>, round: Index<'k>, halves: impl FnOnce() -> Val<'k>) {
        let (TileMatmul { f, shape, tile, .. }, task) = (*self.matmul, self.left_task(round));
        let (line, piece) = shape.line_and_piece(task);
        f.k.when(task.lt(shape.height * shape.depth / 8), || tile.set(shape.place(step, line, piece), halves()));
    }

    /// The matmuls of a branch start at different threads, to share the work.
    fn weight_tasks(&self) -> Vec<WeightTask<'k>> {
        let TileMatmul { f, shape, threads, .. } = *self.matmul;
        let width = shape.columns / self.weights.len() as u32;
        let (count, mut tasks) = (width * shape.depth / UNIT, Vec::new());
        for (&matrix, number) in self.weights.iter().zip(0u32..) {
            for round in 0..count.div_ceil(threads) {
                let task = (f.k.threads(threads) + number * count) % threads + round * threads;
                // Threads with no task fetch another's, which costs less than a branch around the loads.
                let (unit, column) = (task % count).div_rem(width);
                let (row, line) = (matrix.safe_row(self.first_row + column), column + (shape.height + number * width));
                tasks.push(WeightTask { matrix, row, unit, line, exists: task.lt(count) });
            }
        }
        tasks
    }

    pub(super) fn fetch(&self, step: Index<'k>) -> Fetched<'k> {
        let TileMatmul { f, shape, .. } = *self.matmul;
        let left = |round: u32| vec![Val::halves(&f.rounding(|| self.left_elements(step, f.k.index(round))))];
        // Units past the end of a row meet zeros, so any will do for them.
        let weights = |WeightTask { matrix, row, unit, .. }: WeightTask<'k>| {
            matrix.fetch(row, (step * (shape.depth / UNIT) + unit).clamp(matrix.layout.units())).words
        };
        let left: Vec<_> = (0..self.left_rounds()).map(left).collect();
        left.into_iter().chain(self.weight_tasks().into_iter().map(weights)).collect()
    }

    /// Stages what was fetched for `step`. Of the left operand that is only the part in `band`.
    pub(super) fn stage(&self, step: Index<'k>, fetched: &Fetched<'k>, band: Val<'k>) {
        let (TileMatmul { f, shape, tile, .. }, k) = (*self.matmul, self.matmul.f.k);
        let (left, weights) = fetched.split_at(self.left_rounds() as usize);
        left.iter().zip(0u32..).for_each(|(halves, round)| self.stage_left(step, f.k.index(round), || halves[0]));
        for (WeightTask { matrix, row, unit, line, exists }, words) in self.weight_tasks().into_iter().zip(weights) {
            let fetched = Unit { matrix, row, words: words.clone() };
            k.when(exists, || {
                for i in 0..4 {
                    let halves = k.vector(&[0, 1, 2, 3].map(|j| fetched.halves(4 * i + j)));
                    tile.set(shape.place(step, line, unit * 4 + i), halves);
                }
            });
        }
        k.when(band.ne(Band::All as u32), || self.restage_band(step, band));
    }

    /// Replaces what this thread has staged of the left operand by its part in a band.
    fn restage_band(&self, step: Index<'k>, band: Val<'k>) {
        let takes_large = band.eq(Band::Large as u32);
        let part = |x: Val<'k>| x.abs().lt(LARGE).ne(takes_large).select(takes_large.select(x * (1.0 / SCALE), x), 0.0);
        self.matmul.f.k.repeat(self.left_rounds(), |round| {
            let parts: Vec<_> = self.left_elements(step.clamp(self.steps()), round).into_iter().map(part).collect();
            self.stage_left(step, round, || Val::halves(&parts));
        });
    }
}
