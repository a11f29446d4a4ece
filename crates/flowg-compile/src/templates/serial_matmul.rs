//! The matmul for one thread with vectors of four.
//!
//! A workgroup copies a block of rows into a buffer. It then copies four columns at a time, decoding them if need be,
//! and passes them over the rows, two by two, with a vector of partial sums along the depth for each result.

use flowg_ir::{Dim, Op};

use super::{Fused, Launch, scalar};
use crate::Region;
use crate::fuse::Branch;
use crate::kernel::{Access, Index, Ty, Val};
use crate::weights::UNIT;

/// The rows of a workgroup. They stay in the second-level cache while all columns pass.
const BLOCK: u32 = 128;
const COLUMNS: u32 = 4;
/// Vectors in one step along the depth.
const QUADS: u32 = UNIT / 4;

struct SerialMatmul<'f, 'k> {
    f: &'f Fused<'k>,
    rows: &'k [Dim],
    batch: Vec<Index<'k>>,
    depth: &'k Dim,
    steps: Index<'k>,
    /// The rows that are summed together, how many such sets this workgroup has, and its first row.
    height: u32,
    sets: Index<'k>,
    top: Index<'k>,
    /// The buffers of the copies. Both interleave their lines, so that one step reads consecutive vectors.
    left: usize,
    right: usize,
}

fn count(dims: &[Dim]) -> Dim {
    dims.iter().product()
}

pub(super) fn write(f: &Fused<'_>) -> Launch {
    let (k, (first, node)) = (f.k, f.anchor());
    let (depth, outer) = f.shape(node.operands()[0]).split_last().expect("a matrix has a last axis");
    let (batch, rows) = outer.split_at(f.shape(node.operands()[1]).len() - 2);
    k.threads(1);
    let (all_rows, top) = (f.dim(&count(rows)), k.group(0) * BLOCK);
    let height = if count(rows).as_const() == Some(1) { 1 } else { 2 };
    let sets = (all_rows.val() - top.val()).min(BLOCK).below(BLOCK + 1).div_ceil(height);
    let (steps, [left, right]) = (f.dim(depth).div_ceil(UNIT), [(); 2].map(|()| k.buffer(Access::Write)));
    let p =
        SerialMatmul { f, rows, batch: f.unflatten(batch, k.group(2)), depth, steps, height, sets, top, left, right };

    k.repeat(sets * height, |row| {
        let (outer, (set, within)) = (p.row((top + row).clamp(all_rows)), row.div_rem(height));
        k.repeat(steps * QUADS, |quad| {
            let elements = f.padded(depth, quad * 4, 4, |i| f.along(node.operands()[0], &outer, i));
            k.store(left, (set * steps * QUADS + quad) * height + within, k.vector(&elements).bits(Ty::U32X4));
        });
    });
    f.group.branches.iter().for_each(|branch| p.branch(branch));

    let line = depth.ceil_div(&UNIT.into()) * i64::from(4 * UNIT);
    let lines = [count(rows).minimum(&BLOCK.into()) + 1, (first.anchors.len() as u32 * COLUMNS).into()];
    let scratch = lines.map(|lines| (Region::Registers, lines * &line)).into();
    Launch { scratch, ..Launch::of(count(rows).ceil_div(&BLOCK.into()), 1, count(batch)) }
}

/// The sum of each of four vectors.
fn totals<'k>(sums: &[Val<'k>]) -> Val<'k> {
    let k = sums[0].k;
    let pick = |a: Val<'k>, b: Val<'k>, [i, j]: [u32; 2]| k.vector(&[a.lane(i), a.lane(j), b.lane(i), b.lane(j)]);
    let [a, b] = [0, 2].map(|i| pick(sums[i], sums[i + 1], [0, 1]) + pick(sums[i], sums[i + 1], [2, 3]));
    pick(a, b, [0, 2]) + pick(a, b, [1, 3])
}

impl<'k> SerialMatmul<'_, 'k> {
    /// The coordinates of a row, without the last.
    fn row(&self, row: Index<'k>) -> Vec<Index<'k>> {
        [&self.batch[..], &self.f.unflatten(self.rows, row)].concat()
    }

    fn branch(&self, branch: &Branch) {
        let (f, k, result) = (self.f, self.f.k, self.f.node(branch.anchors[0]).results()[0]);
        let columns = f.dim(f.shape(result).last().expect("a matrix has a last axis"));
        let ty = Ty::Vector(scalar::zero(k, f.graph.ty(result).dtype()).ty().elem(), 4);
        k.repeat(columns.div_ceil(COLUMNS), |panel| {
            for (&anchor, matmul) in branch.anchors.iter().zip(0..) {
                k.repeat(COLUMNS, |within| {
                    self.copy_column(anchor, matmul, (panel * COLUMNS + within).clamp(columns), within)
                });
            }
            k.repeat(self.sets, |set| {
                let matmuls: Vec<_> =
                    (0..branch.anchors.len() as u32).map(|matmul| self.sums(ty, set, matmul)).collect();
                for i in 0..self.height {
                    let (row, results) = (
                        self.top + set * self.height + i,
                        matmuls.iter().map(|rows| rows[i as usize].lanes().collect()),
                    );
                    let finish = || f.finish(branch, &self.row(row), panel * COLUMNS, &results.collect::<Vec<_>>());
                    k.when(row.lt(f.dim(&count(self.rows))), finish);
                }
            });
        });
    }

    fn copy_column(&self, anchor: usize, matmul: u32, column: Index<'k>, within: Index<'k>) {
        let (f, node) = (self.f, self.f.node(anchor));
        let element = |i| {
            let last =
                if matches!(node.op(), Op::MatMul { transpose_b: true, .. }) { [column, i] } else { [i, column] };
            f.at(node.operands()[1], &[&self.batch[..], &last].concat())
        };
        f.k.repeat(self.steps, |step| {
            for (four, quad) in f.padded(self.depth, step * UNIT, UNIT, element).chunks(4).zip(0u32..) {
                let place = ((self.steps * matmul + step) * QUADS + quad) * COLUMNS + within;
                f.k.store(self.right, place, f.k.vector(four).bits(Ty::U32X4));
            }
        });
    }

    /// For each row of a set, its dot products with the four columns.
    fn sums(&self, ty: Ty, set: Index<'k>, matmul: u32) -> Vec<Val<'k>> {
        let k = self.f.k;
        let sums: Vec<_> = (0..self.height * COLUMNS).map(|_| k.var(k.constant(ty, 0))).collect();
        let quads = self.steps * QUADS;
        // Not unrolled, since V8 would start all the loads first, and spill them.
        k.repeat(quads, |quad| {
            let row = |i| k.load(self.left, 4, (set * quads + quad) * self.height + i).bits(ty);
            let rows: Vec<_> = (0..self.height).map(row).collect();
            for j in 0..COLUMNS {
                let column = k.load(self.right, 4, (quads * matmul + quad) * COLUMNS + j).bits(ty);
                let own = sums.iter().skip(j as usize).step_by(COLUMNS as usize);
                own.zip(&rows).for_each(|(sum, row)| sum.update(|sum| row.mul_add(column, sum)));
            }
        });
        sums.chunks(COLUMNS as usize).map(|row| totals(&row.iter().map(|sum| sum.get()).collect::<Vec<_>>())).collect()
    }
}
