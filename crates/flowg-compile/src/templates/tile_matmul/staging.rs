//! The operands' way into workgroup memory: fetched as vectors of words, then decoded and staged as halves.

use super::TileMatmul;
use super::shape::{Pipeline, Route, Shape};
use crate::kernel::{Index, Shared, Ty, Val};
use crate::templates::packed::Packed;
use crate::weights::{SPAN, UNIT};

/// A way to set an element of a workgroup array.
type Put<'a, 'k> = &'a dyn Fn(Shared<'k>, Index<'k>, Val<'k>);

/// The operands of one branch of a workgroup.
pub(super) struct Operands<'a, 'k> {
    pub(super) matmul: &'a TileMatmul<'a, 'k>,
    pub(super) weights: Vec<Packed<'k>>,
    /// The row of the weights that the tile's first column is.
    pub(super) first_row: Index<'k>,
    /// The workgroup's part of the depth, from which all other steps here are counted.
    pub(super) first_step: Index<'k>,
    pub(super) steps: u32,
}

/// One unit of one line of the weights.
struct WeightTask<'k> {
    matrix: Packed<'k>,
    row: Index<'k>,
    /// Which of the step's units it is.
    unit: Index<'k>,
    column: Index<'k>,
    exists: Val<'k>,
}

impl<'k> Operands<'_, 'k> {
    fn left_rounds(&self) -> u32 {
        (self.matmul.shape.height * self.matmul.shape.depth / 8).div_ceil(self.matmul.threads)
    }

    /// The line of this thread's task in a round, and which eight of a step's elements it takes.
    fn left_task(&self, round: Index<'k>) -> (Index<'k>, Index<'k>) {
        let TileMatmul { f, shape, threads, .. } = *self.matmul;
        (f.k.threads(threads) + round * threads).div_rem(shape.depth / 8)
    }

    /// The `piece`-th eight elements that a step takes of a line of the left operand.
    pub(super) fn left_elements(&self, step: Index<'k>, line: Index<'k>, piece: Index<'k>) -> Vec<Val<'k>> {
        let TileMatmul { f, shape, left, .. } = *self.matmul;
        if shape.pipeline != Pipeline::Swapped {
            return self.left_run(step, line, piece, 8);
        }
        // It has the same pair of each of a span's units.
        let ((outer, _), (slice, pair)) = (self.matmul.row(line), piece.div_rem(SPAN / 8));
        let (span, spans) = ((self.first_step + step) * shape.slices + slice, self.weights[0].layout.columns / SPAN);
        let element = |i: u32| f.along(left, &outer, span.clamp(spans) * SPAN + pair * 2 + (i / 2 * UNIT + i % 2));
        (0..8).map(|i| span.lt(spans).select(element(i), 0)).collect()
    }

    /// The same for pieces of `len` elements.
    fn left_run(&self, step: Index<'k>, line: Index<'k>, piece: Index<'k>, len: u32) -> Vec<Val<'k>> {
        let TileMatmul { f, shape, left, .. } = *self.matmul;
        let ((outer, _), depth) = (self.matmul.row(line), f.shape(left).last().expect("a matrix has a last axis"));
        f.padded(depth, (self.first_step + step) * shape.depth + piece * len, len, |i| f.along(left, &outer, i))
    }

    /// A vector of halves for each task.
    fn fetch_left(&self, step: Index<'k>) -> Vec<Val<'k>> {
        let f = self.matmul.f;
        let fetch = |(line, piece)| Val::halves(&f.rounding(|| self.left_elements(step, line, piece)));
        (0..self.left_rounds()).map(|round| fetch(self.left_task(f.k.index(round)))).collect()
    }

    fn put_left(&self, step: Index<'k>, (line, piece): (Index<'k>, Index<'k>), halves: Val<'k>, put: Put<'_, 'k>) {
        let TileMatmul { f, shape, tile, .. } = *self.matmul;
        f.k.when(line.lt(shape.height), || put(tile, shape.place(step, line, piece), halves));
    }

    /// Twice as many vectors of floats. Neighbouring threads take neighbouring ones, as copies need.
    fn fetch_floats(&self, step: Index<'k>) -> Vec<Val<'k>> {
        let TileMatmul { f, shape, threads, .. } = *self.matmul;
        let fetch = |round: u32| {
            let (line, piece) = (f.k.threads(threads) + round * threads).div_rem(shape.depth / 4);
            Val::words_of(&self.left_run(step, line, piece, 4))
        };
        (0..2 * self.left_rounds()).map(fetch).collect()
    }

    /// Of each two rounds, an even thread stages the first with its neighbour's floats, and that one the second.
    fn stage_floats(&self, step: Index<'k>, fetched: &[Val<'k>]) {
        let TileMatmul { f, shape, threads, .. } = *self.matmul;
        let (pair, parity) = f.k.threads(threads).div_rem(2);
        for (floats, round) in fetched.chunks(2).zip(0u32..) {
            let [first, second] = [0, 1].map(|i| Val::halves(&Vec::from_iter(floats[i].bits(Ty::F32X4).lanes())));
            let is_even = parity.lt(1);
            let other = is_even.select(second, first).shuffle_xor(1);
            let words = [is_even.select(first, other), is_even.select(other, second)].into_iter().flat_map(Val::lanes);
            let task = ((parity + 2 * round) * (threads / 2) + pair).div_rem(shape.depth / 8);
            self.put_left(step, task, f.k.vector(&Vec::from_iter(words)), &Shared::set);
        }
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
                let (row, column) = (matrix.safe_row(self.first_row + column), column + number * width);
                tasks.push(WeightTask { matrix, row, unit, column, exists: task.lt(count) });
            }
        }
        tasks
    }

    fn fetch_weights(&self, step: Index<'k>) -> Vec<Val<'k>> {
        let first = (self.first_step + step) * (self.matmul.shape.depth / UNIT);
        // Units past the end of a row meet zeros, so any will do for them.
        let fetch = |WeightTask { matrix, row, unit, .. }: WeightTask<'k>| {
            matrix.entries(row, (first + unit).clamp(matrix.layout.units()))
        };
        self.weight_tasks().into_iter().flat_map(fetch).collect()
    }

    fn stage_weights(&self, step: Index<'k>, fetched: &mut impl Iterator<Item = Val<'k>>, put: Put<'_, 'k>) {
        let (TileMatmul { shape, tile, .. }, k) = (*self.matmul, self.matmul.f.k);
        for WeightTask { matrix, row, unit, column, exists } in self.weight_tasks() {
            let fetched = matrix.unit(row, fetched);
            k.when(exists, || {
                for i in 0..4 {
                    let halves = k.vector(&[0, 1, 2, 3].map(|j| fetched.halves(4 * i + j, shape.is_grouped())));
                    put(tile, shape.weights_place(step, column, unit * 4 + i), halves);
                }
            });
        }
    }

    /// This thread's vectors of a step, of the operands that take a route. The left one's come first.
    pub(super) fn fetch(&self, step: Index<'k>, route: Route) -> Vec<Val<'k>> {
        let [left, weights] = self.matmul.shape.routes.map(|own| own == route);
        let weights = || if weights { self.fetch_weights(step) } else { vec![] };
        // They need not wait for the dispatch before this one.
        let early = self.matmul.f.target.dependent_launch.then(weights);
        let left = left.then(|| if route == Route::Ring { self.fetch_floats(step) } else { self.fetch_left(step) });
        [left.unwrap_or_default(), early.unwrap_or_else(weights)].concat()
    }

    pub(super) fn put(&self, step: Index<'k>, route: Route, fetched: Vec<Val<'k>>, put: Put<'_, 'k>) {
        let [has_left, has_weights] = self.matmul.shape.routes.map(|own| own == route);
        let vectors = u32::from(has_left) * self.left_rounds() * if route == Route::Ring { 2 } else { 1 };
        let (left, weights) = fetched.split_at(vectors as usize);
        if route == Route::Ring {
            self.stage_floats(step, left);
        } else {
            let task = |round: u32| self.left_task(self.matmul.f.k.index(round));
            left.iter().zip(0..).for_each(|(&halves, round)| self.put_left(step, task(round), halves, put));
        }
        if has_weights {
            self.stage_weights(step, &mut weights.iter().copied(), put);
        }
    }

    /// Starts the operands that pass no register on their way.
    pub(super) fn start_copies(&self, step: Index<'k>) {
        self.matmul.ring.start_copies(step, &self.fetch(step, Route::Ring));
        self.put(step, Route::Copy, self.fetch(step, Route::Copy), &Shared::start_copy);
    }

    /// The same for the first steps, of which each becomes a batch, and waits for the first. The weights start before any
    /// of the left operand, since they need not wait for the dispatch before this one.
    pub(super) fn start_first_copies(&self, count: u32) {
        let (k, [left, weights]) = (self.matmul.f.k, self.matmul.shape.routes);
        let early = if weights == Route::Copy { count.min(self.steps) } else { 0 };
        for step in (0..early).map(|step| k.index(step)) {
            self.stage_weights(step, &mut self.fetch_weights(step).into_iter(), &Shared::start_copy);
        }
        let rest = [left, if early > 0 { Route::Registers } else { weights }];
        let matmul = &TileMatmul { shape: Shape { routes: rest, ..self.matmul.shape }, ..*self.matmul };
        let rest = Operands { matmul, weights: self.weights.clone(), ..*self };
        for step in 0..count {
            k.when(k.index(step).lt(self.steps), || rest.start_copies(k.index(step)));
            k.await_copies(count - 1);
        }
    }

    /// Stages what was fetched into registers of a step, and what has arrived in the ring.
    pub(super) fn stage(&self, step: Index<'k>, fetched: Vec<Val<'k>>) {
        self.put(step, Route::Ring, self.matmul.ring.arrived(step, &self.fetch(step, Route::Ring)), &Shared::set);
        self.put(step, Route::Registers, fetched, &Shared::set);
    }

    /// Fetches and stages a step of the left operand, with `change` of each whole element in its place.
    pub(super) fn stage_changed_left(&self, step: Index<'k>, change: impl Fn(Val<'k>) -> Val<'k>) {
        self.matmul.f.k.repeat(self.left_rounds(), |round| {
            let (line, piece) = self.left_task(round);
            let changed: Vec<_> = self.left_elements(step, line, piece).into_iter().map(change).collect();
            self.put_left(step, (line, piece), Val::halves(&changed), &Shared::set);
        });
    }

    /// Fetches and stages a step of the weights.
    pub(super) fn stage_weights_again(&self, step: Index<'k>) {
        self.stage_weights(step, &mut self.fetch_weights(step).into_iter(), &Shared::set);
    }
}
