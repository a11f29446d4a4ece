//! The sums' way out: through workgroup memory into runs of four, and from there to the epilogue.
//!
//! Where several workgroups share a tile's depth, each leaves its sums in memory. The last to arrive adds them, in a fixed
//! order.

use flowg_ir::Dim;

use super::{Share, TileMatmul};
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

/// Four neighbouring sums of each matmul, in a subgroup's strip.
#[derive(Clone, Copy)]
struct Run<'k> {
    line: Index<'k>,
    vector: Index<'k>,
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

    /// Shares the runs of the strip that starts at line `top` out among the lanes. `prepare` gives what writes a run.
    fn runs<W: FnOnce()>(&self, top: Index<'k>, vectors: u32, prepare: impl Fn(Run<'k>) -> W) {
        let (f, k, m, lanes) = (self.f, self.f.k, self.sides[0], self.f.target.subgroup);
        let rounds = (m * vectors).div_ceil(lanes);
        let batch = rounds.min(f.target.tuned("tile_matmul.batch", if lanes < 32 { 1 } else { self.shape.batch }));
        k.repeat(rounds / batch, |i| {
            let prepare = |j: u32| {
                let task = (i * batch + j) * lanes + k.builtin(Builtin::Lane).below(lanes);
                let (line, vector) = task.clamp(m * vectors).div_rem(vectors);
                let exists = task.lt(m * vectors) & self.row(top + line).1;
                (exists, prepare(Run { line, vector }))
            };
            (0..batch).map(prepare).collect::<Vec<_>>().into_iter().for_each(|(exists, write)| k.when(exists, write));
        });
    }

    /// Writes the tile, whose first column is `left`.
    pub(super) fn finish(&self, branch: &Branch, share: &Share<'k>, left: Index<'k>) {
        let (f, k, shape, [m, n, _]) = (self.f, self.f.k, self.shape, self.sides);
        let (matmuls, stride) = (branch.anchors.len() as u32, self.outgoing_stride(&share.sums[0]));
        let (vectors, origin) = ((stride - 1) / matmuls, share.subgroup * (m * stride));
        let strips = || share.sums.iter().zip((0u32..).map(|i| share.top + i * m));
        let own = |run: Run<'k>, matmul: u32| self.tile.get(origin + run.line * stride + run.vector + matmul * vectors);
        let epilogue = |top: Index<'k>, run: Run<'k>, sums: &dyn Fn(u32) -> Val<'k>| {
            let results: Vec<Vec<Val<'k>>> = (0..matmuls).map(|matmul| sums(matmul).lanes().collect()).collect();
            f.prepare(branch, &self.row(top + run.line).0, left + share.left + run.vector * 4, &results)
        };
        let tile = self.split.map_or(k.index(0), |split| k.group(0) * split.across + k.group(1));
        let place = |part: Index<'k>, top: Index<'k>, run: Run<'k>, matmul: u32| {
            let line = (tile * shape.splits + part) * shape.height + top + run.line;
            (line * matmuls + matmul) * (shape.columns / matmuls / 4) + share.left / 4 + run.vector
        };

        self.join_slices(share);
        // Every subgroup passes the barriers, since lavapipe makes the whole workgroup wait at each.
        for (sums, top) in strips() {
            k.when(share.slice.lt(1), || {
                sums.iter().zip(0u32..).for_each(|(sum, j)| self.tile.set_rows(origin + j * n / 4, stride, sum.get()));
            });
            k.barrier(Scope::Subgroup);
            k.when(share.slice.lt(1), || match self.split {
                None => self.runs(top, vectors, |run| epilogue(top, run, &|matmul| own(run, matmul).bits(Ty::F32X4))),
                Some(Split { parts, .. }) => self.runs(top, vectors, |run| {
                    move || (0..matmuls).for_each(|i| k.store(parts, place(k.group(2), top, run, i), own(run, i)))
                }),
            });
            k.barrier(Scope::Subgroup);
        }
        let Some(Split { parts, counters, .. }) = self.split else { return };
        let total = |top: Index<'k>, run: Run<'k>, matmul: u32| {
            Val::sum(
                (0..shape.splits).map(|part| k.load(parts, 4, place(k.index(part), top, run, matmul)).bits(Ty::F32X4)),
            )
        };
        k.when(k.arrives_last(counters, tile, k.index(shape.splits)), || {
            // The slices take strips in turn.
            for ((_, top), i) in strips().zip(0u32..) {
                k.when(share.slice.val().eq(i % shape.slices), || {
                    self.runs(top, vectors, |run| epilogue(top, run, &|matmul| total(top, run, matmul)));
                });
            }
        });
    }
}
