//! Dense operands in TF32. That has the digits of an f16 and the range of an f32, so small gradients keep theirs.

use super::Matmul;
use crate::kernel::{Builtin, Role, Ty, Val};
use crate::weights::UNIT;

const SIDE: u32 = 16;
const DEPTH: u32 = 8;
/// The subgroups side by side in a workgroup.
const ACROSS: u32 = 2;

/// A tile ignores the last 13 bits, so adding half of what they count rounds to the nearest.
fn rounded(x: Val<'_>) -> Val<'_> {
    let bits = x.bits(Ty::U32);
    x.is_nan().select(bits | 0x0040_0000, bits + 0x1000)
}

impl Matmul<'_, '_> {
    pub(super) fn write_tiles(&self) {
        let (f, k, stride) = (self.f, self.f.k, self.shape.form.stride());
        let subgroups = self.shape.threads[0] * self.shape.threads[1] / f.target.subgroup;
        let [height, width] = [self.shape.height() * ACROSS / subgroups, self.shape.width() / ACROSS];
        let (down, across) = k.builtin(Builtin::Subgroup).below(subgroups).div_rem(ACROSS);
        let (top, left) = (down * height, across * width);
        let zero = k.constant(Ty::Matrix(Role::Sum, SIDE, SIDE), 0);
        let sums: Vec<Vec<_>> = (0..height / SIDE).map(|_| (0..width / SIDE).map(|_| k.var(zero)).collect()).collect();

        self.over_depth(UNIT, rounded, || {
            for vector in (0..UNIT / 4).step_by(DEPTH as usize / 4) {
                let right = |j: u32| {
                    let line = left + self.shape.height() + j * SIDE;
                    self.tile.columns(Ty::Matrix(Role::B32, DEPTH, SIDE), line * stride + vector, stride)
                };
                let rights: Vec<_> = (0..width / SIDE).map(right).collect();
                for (sums, i) in sums.iter().zip(0u32..) {
                    let a =
                        self.tile.rows(Ty::Matrix(Role::A32, SIDE, DEPTH), (top + i * SIDE) * stride + vector, stride);
                    sums.iter().zip(&rights).for_each(|(sum, &b)| sum.update(|sum| a.mul_add(b, sum)));
                }
            }
        });

        let (lane_row, lane_pair) = k.builtin(Builtin::Lane).below(f.target.subgroup).div_rem(4);
        for (sums, i) in sums.iter().zip(0u32..) {
            for half in 0..2 {
                let row = self.corner[0] + top + lane_row + (i * SIDE + half * 8);
                k.when(row.lt(self.row_count()), || {
                    let outer = self.row(row);
                    let own =
                        sums.iter().flat_map(|tile| [0, 4].map(|block| (tile.get().sums(), block + 2 * half as usize)));
                    let stores: Vec<_> = (own.zip(0u32..))
                        .map(|((all, at), j)| {
                            let column = self.corner[1] + left + lane_pair * 2 + j * 8;
                            f.prepare(self.branch, &outer, column, &[all[at..at + 2].to_vec()])
                        })
                        .collect();
                    stores.iter().for_each(|store| store());
                });
            }
        }
    }
}
