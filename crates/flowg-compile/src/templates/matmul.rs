//! The matmul that runs everywhere and takes any operands: tiles in workgroup memory, 4 × 4 sums a thread.

use flowg_ir::{Dim, Op, Value};

use super::{Fused, Launch, scalar};
use crate::fuse::Branch;
use crate::kernel::{Index, Scope, Shared, Ty, Val};
use crate::weights::UNIT;

/// The most columns of all of a branch's matmuls together in a workgroup's tile.
const COLUMNS: u32 = 64;
/// Vectors from one line of a tile to the next; the odd one spreads lines over the banks.
const STRIDE: u32 = UNIT / 4 + 1;

struct Matmul<'f, 'k> {
    f: &'f Fused<'k>,
    /// Rows and columns in a workgroup's tile.
    height: u32,
    breadth: u32,
    /// The axes of the left operand that count as rows, and the coordinates along those before them.
    rows: &'k [Dim],
    batch: Vec<Index<'k>>,
    depth: &'k Dim,
    /// The left operand's lines, then the right ones'.
    tile: Shared<'k>,
}

pub(super) fn write(f: &Fused<'_>) -> Launch {
    let (k, (first, node)) = (f.k, f.anchor());
    let (depth, outer) = f.shape(node.operands()[0]).split_last().expect("a matrix has a last axis");
    let (batch, rows) = outer.split_at(f.shape(node.operands()[1]).len() - 2);
    let matmuls = first.anchors.len() as u32;
    let roomy = f.target.max_threads >= 256 && f.target.shared_bytes >= (64 + COLUMNS) * STRIDE * 16;
    let is_narrow = |branch: &Branch| {
        let columns = f.shape(f.node(branch.anchors[0]).results()[0]).last().and_then(Dim::as_const);
        columns.is_some_and(|columns| columns <= i64::from(COLUMNS / 2))
    };
    let breadth = if matmuls == 1 && f.group.branches.iter().all(is_narrow) { COLUMNS / 2 } else { COLUMNS };
    let height = if roomy { 64 } else { 32 };
    let tile = k.shared(Ty::U32X4, (height + breadth) * STRIDE);
    let matmul = Matmul { f, height, breadth, rows, batch: f.unflatten(batch, k.group(2)), depth, tile };

    let mut start = Dim::from(0);
    for branch in &f.group.branches {
        let columns = f.shape(f.node(branch.anchors[0]).results()[0]).last().expect("a matrix has a last axis");
        let count = columns.ceil_div(&(breadth / matmuls).into());
        let group = k.group(1).val() - f.dim(&start).val();
        k.when(group.lt(f.dim(&count).val()), || matmul.branch(branch, columns, group.index()));
        start = &start + &count;
    }
    let count = |dims: &[Dim]| dims.iter().cloned().product::<Dim>();
    Launch::of(count(rows).ceil_div(&height.into()), start, count(batch))
}

impl<'k> Matmul<'_, 'k> {
    /// The coordinates of a row, without the last.
    fn row(&self, row: Index<'k>) -> Vec<Index<'k>> {
        [&self.batch[..], &self.f.unflatten(self.rows, row)].concat()
    }

    /// Stages `len` elements of a line from the `piece`-th `len` of a step on, with zeros past the depth.
    fn stage(
        &self,
        line: Index<'k>,
        step: Index<'k>,
        (piece, len): (Index<'k>, u32),
        element: impl Fn(Index<'k>) -> Val<'k>,
    ) {
        let elements = self.f.padded(self.depth, step * UNIT + piece * len, len, element);
        for (four, i) in elements.chunks(4).zip(0u32..) {
            self.tile.set(line * STRIDE + piece * (len / 4) + i, self.f.k.vector(four).bits(Ty::U32X4));
        }
    }

    fn right(&self, anchor: usize, column: Index<'k>, depth: Index<'k>) -> Val<'k> {
        let node = self.f.node(anchor);
        let transposed = matches!(node.op(), Op::MatMul { transpose_b: true, .. });
        let last = if transposed { [column, depth] } else { [depth, column] };
        self.f.at(node.operands()[1], &[&self.batch[..], &last].concat())
    }

    fn branch(&self, branch: &Branch, columns: &Dim, group: Index<'k>) {
        let (f, k, node) = (self.f, self.f.k, self.f.node(branch.anchors[0]));
        let left: Value = node.operands()[0];
        let width = self.breadth / branch.anchors.len() as u32;
        let (down, across) = k.threads(self.height / 4 * width / 4).div_rem(width / 4);
        let (top, rows) = (k.group(0) * self.height, f.dim(&self.rows.iter().cloned().product()));
        let zero = scalar::zero(k, f.graph.ty(node.results()[0]).dtype());
        let sums: Vec<_> = branch.anchors.iter().map(|_| [(); 4].map(|()| [(); 4].map(|()| k.var(zero)))).collect();
        // A thread's four columns are staged apart, so that neighbouring threads read neighbouring lines.
        let line =
            |matmul: u32, column: Index<'k>| column % 4 * (width / 4) + column / 4 + (self.height + matmul * width);

        k.repeat(f.dim(self.depth).div_ceil(UNIT), |step| {
            k.share(self.height * UNIT / 4, |task| {
                let (row, piece) = task.div_rem(UNIT / 4);
                let outer = self.row((top + row).clamp(rows));
                self.stage(row, step, (piece, 4), |depth| f.along(left, &outer, depth));
            });
            for (&anchor, matmul) in branch.anchors.iter().zip(0..) {
                k.share(width, |column| {
                    let source = (group * width + column).clamp(f.dim(columns));
                    self.stage(line(matmul, column), step, (k.index(0), UNIT), |depth| {
                        self.right(anchor, source, depth)
                    });
                });
            }
            k.barrier(Scope::Workgroup);
            k.repeat(UNIT / 4, |piece| {
                let read = |line: Index<'k>| self.tile.get(line * STRIDE + piece).bits(Ty::Vector(zero.ty().elem(), 4));
                let a = [0, 1, 2, 3].map(|i| read(down * 4 + i));
                for (sums, matmul) in sums.iter().zip(0..) {
                    let b = [0, 1, 2, 3].map(|j| read(line(matmul, across * 4 + j)));
                    for (sum, (a, b)) in sums.as_flattened().iter().zip(a.iter().flat_map(|a| b.map(|b| (a, b)))) {
                        sum.update(|sum| a.lanes().zip(b.lanes()).fold(sum, |sum, (a, b)| a.mul_add(b, sum)));
                    }
                }
            });
            k.barrier(Scope::Workgroup);
        });

        for i in 0..4 {
            let row = top + down * 4 + i;
            let results: Vec<_> = sums.iter().map(|sums| sums[i as usize].map(|sum| sum.get()).to_vec()).collect();
            k.when(row.lt(rows), || f.finish(branch, &self.row(row), group * width + across * 4, &results));
        }
    }
}
