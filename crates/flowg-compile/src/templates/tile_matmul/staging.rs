//! The operands' way into workgroup memory: fetched as words, then decoded and staged as halves.

use super::TileMatmul;
use crate::kernel::{Index, Val, Var};
use crate::templates::packed::{Packed, Unit};
use crate::weights::UNIT;

/// What one thread has fetched of one step: a list of words for each of its tasks, the left operand's first.
pub(super) type Fetched<'k> = Vec<Vec<Val<'k>>>;

/// Steps that were fetched and are not yet staged, in registers that last from one iteration of a loop to the next.
pub(super) struct Queue<'k> {
    /// None if only one step ever waits, which it then does within an iteration.
    registers: Vec<Vec<Vec<Var<'k>>>>,
    only: Fetched<'k>,
    pushed: usize,
    popped: usize,
}

impl<'k> Queue<'k> {
    /// With room for `len` steps that are like `like`.
    pub(super) fn new(like: &Fetched<'k>, len: u32) -> Self {
        let room = |words: &Vec<Val<'k>>| words.iter().map(|word| word.k.var(word.k.constant(word.ty(), 0))).collect();
        let registers = (0..len).filter(|_| len > 1).map(|_| like.iter().map(room).collect()).collect();
        Self { registers, only: Vec::new(), pushed: 0, popped: 0 }
    }

    pub(super) fn push(&mut self, fetched: Fetched<'k>) {
        match self.pushed.checked_rem(self.registers.len()) {
            Some(at) => self.registers[at].concat().iter().zip(fetched.concat()).for_each(|(var, word)| var.set(word)),
            None => self.only = fetched,
        }
        self.pushed += 1;
    }

    pub(super) fn pop(&mut self) -> Fetched<'k> {
        self.popped += 1;
        match (self.popped - 1).checked_rem(self.registers.len()) {
            Some(at) => self.registers[at].iter().map(|words| words.iter().map(|var| var.get()).collect()).collect(),
            None => std::mem::take(&mut self.only),
        }
    }
}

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
        let (line, piece) = self.left_task(round).div_rem(shape.depth / 8);
        let ((outer, _), depth) = (self.matmul.row(line), f.shape(left).last().expect("a matrix has a last axis"));
        f.padded(depth, step * shape.depth + piece * 8, 8, |i| f.along(left, &outer, i))
    }

    fn stage_left(&self, step: Index<'k>, round: Index<'k>, halves: Val<'k>) {
        let (TileMatmul { f, shape, tile, .. }, task) = (*self.matmul, self.left_task(round));
        let (line, piece) = task.div_rem(shape.depth / 8);
        f.k.when(task.lt(shape.height * shape.depth / 8), || tile.set(shape.place(step, line, piece), halves));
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

    fn fetch_weights(&self, step: Index<'k>) -> Fetched<'k> {
        // Units past the end of a row meet zeros, so any will do for them.
        let fetch = |WeightTask { matrix, row, unit, .. }: WeightTask<'k>| {
            matrix.fetch(row, (step * (self.matmul.shape.depth / UNIT) + unit).clamp(matrix.layout.units())).words
        };
        self.weight_tasks().into_iter().map(fetch).collect()
    }

    fn stage_weights(&self, step: Index<'k>, fetched: &[Vec<Val<'k>>]) {
        let (TileMatmul { shape, tile, .. }, k) = (*self.matmul, self.matmul.f.k);
        for (WeightTask { matrix, row, unit, line, exists }, words) in self.weight_tasks().into_iter().zip(fetched) {
            let fetched = Unit { matrix, row, words: words.clone() };
            k.when(exists, || {
                for i in 0..4 {
                    let halves = k.vector(&[0, 1, 2, 3].map(|j| fetched.halves(4 * i + j)));
                    tile.set(shape.place(step, line, unit * 4 + i), halves);
                }
            });
        }
    }

    pub(super) fn fetch(&self, step: Index<'k>) -> Fetched<'k> {
        // They need not wait for the dispatch before this one.
        let (f, early) = (self.matmul.f, self.matmul.f.target.dependent_launch.then(|| self.fetch_weights(step)));
        let left = |round: u32| vec![Val::halves(&f.rounding(|| self.left_elements(step, f.k.index(round))))];
        let left: Vec<_> = (0..self.left_rounds()).map(left).collect();
        [left, early.unwrap_or_else(|| self.fetch_weights(step))].concat()
    }

    pub(super) fn stage(&self, step: Index<'k>, fetched: &Fetched<'k>) {
        let (k, (left, weights)) = (self.matmul.f.k, fetched.split_at(self.left_rounds() as usize));
        left.iter().zip(0u32..).for_each(|(halves, round)| self.stage_left(step, k.index(round), halves[0]));
        self.stage_weights(step, weights);
    }

    /// Fetches and stages a step, with `change` of each whole element of the left operand in its place.
    pub(super) fn stage_changed(&self, step: Index<'k>, change: impl Fn(Val<'k>) -> Val<'k>) {
        self.matmul.f.k.repeat(self.left_rounds(), |round| {
            let changed: Vec<_> = self.left_elements(step, round).into_iter().map(change).collect();
            self.stage_left(step, round, Val::halves(&changed));
        });
        self.stage_weights(step, &self.fetch_weights(step));
    }
}
