//! The sums' way out: through workgroup memory into runs of four, and from there to the epilogue.
//!
//! Where several workgroups share a tile's depth, each leaves its sums in memory. The last to arrive adds them, in a fixed
//! order.

use flowg_ir::Dim;

use super::{Pipeline, Share, TileMatmul};
use crate::Region;
use crate::fuse::Branch;
use crate::kernel::{Access, Builder, Builtin, Index, Role, Scope, Ty, Val, Var};

/// The buffers in which the workgroups that share a tile meet.
#[derive(Clone, Copy)]
pub(super) struct Split {
    parts: usize,
    counters: usize,
    /// Tiles along the second axis of the workgroups.
    across: u32,
}

impl Split {
    pub(super) fn new(k: &Builder, across: u32) -> Self {
        Self { parts: k.buffer(Access::Coherent), counters: k.buffer(Access::Write), across }
    }

    /// Their regions and sizes, for tiles whose parts have so many sums together.
    pub(super) fn scratch(self, down: &Dim, sums: u32) -> Vec<(Region, Dim)> {
        let words = down * i64::from(4 * self.across);
        vec![(Region::Registers, &words * i64::from(sums)), (Region::Globals, words)]
    }
}

/// Four neighbouring sums of each matmul, in a patch.
#[derive(Clone, Copy)]
struct Run<'k> {
    line: Index<'k>,
    vector: Index<'k>,
}

/// Sums in workgroup memory that some threads write out together.
#[derive(Clone, Copy)]
struct Patch<'k> {
    /// Where in the tile it starts, and its lines and its vectors of each matmul.
    top: Index<'k>,
    left: Index<'k>,
    lines: u32,
    vectors: u32,
    /// Where it lies, and how many such lie there one after another, to be added.
    origin: Index<'k>,
    terms: u32,
    /// This thread's number among them, and theirs.
    thread: Index<'k>,
    threads: u32,
}

impl<'k> TileMatmul<'_, 'k> {
    /// Vectors from one row of a strip of sums to the next.
    pub(super) fn outgoing_stride(&self, strip: &[Var<'k>]) -> u32 {
        strip.len() as u32 * self.sides[1] / 4 + 1
    }

    /// Adds the sums of the other slices to those of the first.
    fn join_slices(&self, share: &Share<'k>) {
        let (k, [m, n, _], others) = (self.f.k, self.sides, 1..self.shape.slices);
        for strip in share.sums.iter().filter(|_| !others.is_empty()) {
            let stride = self.outgoing_stride(strip);
            let place = |subgroup: Index<'k>, j: u32| subgroup * (m * stride) + j * n / 4;
            strip.iter().zip(0..).for_each(|(sum, j)| self.tile.set_rows(place(share.subgroup, j), stride, sum.get()));
            k.barrier(Scope::Workgroup);
            k.when(share.slice.lt(1), || {
                for (sum, j) in strip.iter().zip(0..) {
                    let of_slice =
                        |slice: u32| place(share.subgroup + slice * self.shape.grid[0] * self.shape.grid[1], j);
                    let parts = others
                        .clone()
                        .map(|slice| self.tile.rows(Ty::Matrix(Role::Sum, m, n), of_slice(slice), stride));
                    sum.update(|own| parts.fold(own, |sum, part| sum + part));
                }
            });
            k.barrier(Scope::Workgroup);
        }
    }

    /// Shares a patch's runs out among its threads. `prepare` gives what writes a run.
    fn runs<W: FnOnce()>(&self, patch: Patch<'k>, prepare: impl Fn(Run<'k>) -> W) {
        let (f, k, count) = (self.f, self.f.k, patch.lines * patch.vectors);
        let rounds = count.div_ceil(patch.threads);
        let most = f.target.tuned("tile_matmul.batch", if f.target.subgroup < 32 { 1 } else { self.shape.batch });
        let batch = (1..=most).rev().find(|batch| rounds.is_multiple_of(*batch)).unwrap_or(1);
        k.repeat(rounds / batch, |i| {
            let prepare = |j: u32| {
                let task = (i * batch + j) * patch.threads + patch.thread;
                let (line, vector) = task.clamp(count).div_rem(patch.vectors);
                let exists = task.lt(count) & self.row(patch.top + line).1;
                (exists, prepare(Run { line, vector }))
            };
            (0..batch).map(prepare).collect::<Vec<_>>().into_iter().for_each(|(exists, write)| k.when(exists, write));
        });
    }

    /// A subgroup's strips, each as it lies once it is stored.
    fn strips(&self, share: &Share<'k>, matmuls: u32) -> Vec<Patch<'k>> {
        let (lines, stride, threads) = (self.sides[0], self.outgoing_stride(&share.sums[0]), self.f.target.subgroup);
        let (origin, thread) = (share.subgroup * (lines * stride), self.f.k.builtin(Builtin::Lane).below(threads));
        let (left, vectors) = (share.left, (stride - 1) / matmuls);
        let strip = |i| Patch { top: share.top + i * lines, left, lines, vectors, origin, terms: 1, thread, threads };
        (0..share.sums.len() as u32).map(strip).collect()
    }

    /// Stores all of a transposed tile the right way round, since a subgroup's part of a row is too short to write well.
    fn turn(&self, share: &Share<'k>, matmuls: u32) -> Patch<'k> {
        let (k, shape, stride) = (self.f.k, self.shape, self.shape.columns / 4 + 1);
        for (strip, i) in share.sums.iter().zip(0u32..) {
            for (sum, &column) in strip.iter().zip(&share.lines) {
                let line = share.slice * shape.height + i * self.sides[0];
                self.tile.set_columns(line * stride + column / 4, stride, sum.get());
            }
        }
        k.barrier(Scope::Workgroup);
        let (zero, vectors, threads) = (k.index(0), shape.columns / 4 / matmuls, self.threads);
        let (lines, terms, thread) = (shape.height, shape.slices, k.threads(threads));
        Patch { top: zero, left: zero, lines, vectors, origin: zero, terms, thread, threads }
    }

    /// Writes the tile, whose first column is `left`.
    pub(super) fn finish(&self, branch: &Branch, share: &Share<'k>, left: Index<'k>) {
        let (f, k, shape, matmuls) = (self.f, self.f.k, self.shape, branch.anchors.len() as u32);
        let own = |patch: Patch<'k>, run: Run<'k>, matmul: u32| {
            let at = |term: u32| (run.line + term * patch.lines) * (matmuls * patch.vectors + 1) + run.vector;
            let term = |term| self.tile.get(patch.origin + at(term) + matmul * patch.vectors).bits(Ty::F32X4);
            Val::sum((0..patch.terms).map(term))
        };
        let epilogue = |patch: Patch<'k>, run: Run<'k>, sums: &dyn Fn(u32) -> Val<'k>| {
            let results: Vec<Vec<Val<'k>>> = (0..matmuls).map(|matmul| sums(matmul).lanes().collect()).collect();
            f.prepare(branch, &self.row(patch.top + run.line).0, left + patch.left + run.vector * 4, &results)
        };
        let tile = self.split.map_or(k.index(0), |split| k.group(0) * split.across + k.group(1));
        let place = |part: Index<'k>, patch: Patch<'k>, run: Run<'k>, matmul: u32| {
            let line = (tile * shape.splits + part) * shape.height + patch.top + run.line;
            (line * matmuls + matmul) * (shape.columns / matmuls / 4) + patch.left / 4 + run.vector
        };
        let pass_on = |patch: Patch<'k>| match self.split {
            None => self.runs(patch, |run| epilogue(patch, run, &|matmul| own(patch, run, matmul))),
            Some(Split { parts, .. }) => self.runs(patch, |run| {
                let store =
                    move |i| k.store(parts, place(k.group(2), patch, run, i), own(patch, run, i).bits(Ty::U32X4));
                move || (0..matmuls).for_each(store)
            }),
        };

        let is_turned = shape.pipeline == Pipeline::Swapped;
        let patches = if is_turned { vec![self.turn(share, matmuls)] } else { self.strips(share, matmuls) };
        if is_turned {
            pass_on(patches[0]);
        } else {
            self.join_slices(share);
            // Every subgroup passes the barriers, since lavapipe makes the whole workgroup wait at each.
            for (sums, &patch) in share.sums.iter().zip(&patches) {
                let at = |j: u32| patch.origin + j * self.sides[1] / 4;
                k.when(share.slice.lt(1), || {
                    let stride = self.outgoing_stride(sums);
                    sums.iter().zip(0..).for_each(|(sum, j)| self.tile.set_rows(at(j), stride, sum.get()));
                });
                k.barrier(Scope::Subgroup);
                k.when(share.slice.lt(1), || pass_on(patch));
                k.barrier(Scope::Subgroup);
            }
        }
        let Some(Split { parts, counters, .. }) = self.split else { return };
        let total = |patch: Patch<'k>, run: Run<'k>, matmul: u32| {
            Val::sum((0..shape.splits).map(|i| k.load(parts, 4, place(k.index(i), patch, run, matmul)).bits(Ty::F32X4)))
        };
        k.when(k.arrives_last(counters, tile, k.index(shape.splits)), || {
            // The slices take strips in turn.
            for (&patch, i) in patches.iter().zip(0u32..) {
                let is_own = if is_turned { k.constant(Ty::BOOL, 1) } else { share.slice.val().eq(i % shape.slices) };
                k.when(is_own, || self.runs(patch, |run| epilogue(patch, run, &|matmul| total(patch, run, matmul))));
            }
        });
    }
}
