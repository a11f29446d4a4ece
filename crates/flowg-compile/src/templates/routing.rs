//! Collects the rows that chose one expert, so that a workgroup can multiply them as a tile and reads its weights once.

use flowg_ir::{Dim, Node};

use super::{Fused, known};
use crate::kernel::{Index, Scope, Shared, Ty};

/// Rows whose choice a thread looks at: the bits of a word.
const OWN_ROWS: u32 = 32;

/// The expert of a row of an expert matmul.
pub(super) fn expert<'k>(f: &Fused<'k>, node: &Node, row: &[Index<'k>]) -> Index<'k> {
    f.clamped(node.operands()[2], row, &f.shape(node.operands()[1])[0])
}

/// Some rows of one expert.
#[derive(Clone, Copy)]
pub(super) struct Routed<'k> {
    pub(super) expert: Index<'k>,
    rows: Shared<'k>,
    /// At least one.
    count: Index<'k>,
}

impl<'k> Routed<'k> {
    /// The row for a line of the tile. Lines past the last repeat it.
    pub(super) fn row(self, line: Index<'k>) -> Index<'k> {
        self.rows.get(line.clamp(self.count)).index()
    }

    pub(super) fn has(self, line: Index<'k>) -> crate::kernel::Val<'k> {
        line.lt(self.count)
    }
}

/// The workgroup memory that [`each_tile`] takes at most.
pub(super) const SHARED_BYTES: u32 = 4 << 10;

/// Calls `multiply` for each `height` rows of this workgroup's expert, and gives the workgroups along the first and the
/// last axis. They take a stretch of the rows and an expert.
pub(super) fn each_tile<'k>(f: &Fused<'k>, threads: u32, height: u32, multiply: impl Fn(Routed<'k>)) -> [Dim; 2] {
    let (k, node) = (f.k, f.anchor().1);
    let (shape, thread, own) = (f.shape(node.operands()[2]), k.threads(threads), k.group(2));
    let all: Dim = shape.iter().product();
    let row = |bit: Index<'k>| (k.group(0) * OWN_ROWS + bit) * threads + thread;
    let (mut mask, mut count) = (k.u32(0), k.u32(0));
    for bit in 0..OWN_ROWS {
        let row = row(k.index(bit));
        let chosen = expert(f, node, &f.unflatten(shape, row.clamp(f.dim(&all))));
        let is_mine = (row.lt(f.dim(&all)) & chosen.val().eq(own.val())).select(k.u32(1), 0);
        (mask, count) = (mask | is_mine << bit, count + is_mine);
    }

    let (counts, rows) = (k.shared(Ty::U32, threads), k.shared(Ty::U32, height));
    counts.set(thread, count);
    k.barrier(Scope::Workgroup);
    let (before, total) = (k.var(k.u32(0)), k.var(k.u32(0)));
    k.repeat(threads / 8, |round| {
        for other in (0..8).map(|i| round * 8 + i) {
            let count = counts.get(other);
            before.update(|before| before + other.lt(thread).select(count, 0));
            total.update(|total| total + count);
        }
    });
    let (before, total) = (before.get(), total.get());
    k.repeat(total.index().div_ceil(height), |tile| {
        let first = (tile * height).val();
        // Before the tile's first row this wraps, and so compares as past its last.
        let line = k.var(before - first);
        k.when(mask.ne(0), || {
            k.repeat(OWN_ROWS, |bit| {
                k.when((mask >> bit.val() & 1).ne(0), || {
                    let place = line.get();
                    k.when(place.lt(height), || rows.set(place.index(), row(bit).val()));
                    line.set(place + 1);
                });
            });
        });
        k.barrier(Scope::Workgroup);
        multiply(Routed { expert: own, rows, count: (total - first).min(height).index() });
        k.barrier(Scope::Workgroup);
    });
    [all.ceil_div(&(threads * OWN_ROWS).into()), known(&f.shape(node.operands()[1])[0]).into()]
}
