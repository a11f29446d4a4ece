//! An element of the left operand may be too large for an f16, which shows as sums that are not finite. The workgroup
//! then starts again, and takes the elements in two bands: first the large ones, scaled down, and then the rest.
//!
//! That path is apart from the usual one, and slow. Sharing their loop cost the usual one an eighth of its speed.

use super::staging::Operands;
use super::{Direct, Pipeline, Share, Swapped, TileMatmul};
use crate::kernel::{Builtin, Scope, Ty, Val};

const LARGE: f32 = 32_768.0;
/// What the large elements are divided by. An f16 then holds all up to 3.5e13 with its full precision.
const SCALE: f32 = (1 << 29) as f32;

impl<'k> TileMatmul<'_, 'k> {
    /// Whether any row of the workgroup has sums that are not finite. Such an element spoils its whole row.
    fn has_overflowed(&self, share: &Share<'k>) -> Val<'k> {
        let (k, [m, n, _]) = (self.f.k, self.sides);
        let firsts = Val::sum(share.sums.iter().map(|strip| strip[0].get()));
        if self.f.target.has_open_tiles() {
            return k.max_across(self.threads, Val::sum(firsts.sums()).is_finite().select(k.u32(0), 1)).ne(0);
        }
        let (origin, stride) = (share.subgroup * (m * self.outgoing_stride(&share.sums[0])), n / 4 + 1);
        self.tile.set_rows(origin, stride, firsts);
        k.barrier(Scope::Subgroup);
        let lanes = self.f.target.subgroup;
        let row = |i: u32| (k.builtin(Builtin::Lane).below(lanes) + i * lanes) % m;
        let is_finite = |i| self.tile.get(origin + row(i) * stride).lane(0).bits(Ty::F32).is_finite();
        let are_finite = (0..m.div_ceil(lanes)).map(is_finite).reduce(|a, b| a & b).expect("a tile has a row");
        k.max_across(self.threads, are_finite.select(k.u32(0), 1)).ne(0)
    }

    /// Computes the sums again if they have overflowed.
    pub(super) fn redo_in_bands(&self, operands: &Operands<'_, 'k>, share: &Share<'k>) {
        let k = self.f.k;
        if self.f.group.input_fits {
            return;
        }
        k.when(self.has_overflowed(share), || {
            share.sums.concat().iter().for_each(|sum| sum.update(|sum| sum.splat(0.0)));
            k.repeat(2, |band| {
                let takes_large = band.lt(1);
                let part = |x: Val<'k>| {
                    x.abs().lt(LARGE).ne(takes_large).select(takes_large.select(x * (1.0 / SCALE), x), 0.0)
                };
                k.repeat(operands.steps, |step| {
                    let direct = Direct { operands, share };
                    match self.shape.pipeline {
                        Pipeline::Direct => {
                            direct.stage_left(step, &direct.fetch_left(step, part));
                            k.barrier(Scope::Workgroup);
                            direct.multiply(step, &direct.fetch_weights(step));
                        }
                        Pipeline::Swapped => {
                            operands.stage_changed_left(step, part);
                            k.barrier(Scope::Workgroup);
                            let weights = direct.fetch_weights(step);
                            Swapped(direct).multiply(step, &weights, || ());
                        }
                        Pipeline::Staged | Pipeline::Grouped => {
                            operands.stage_changed_left(step, part);
                            operands.stage_weights_again(step);
                            k.barrier(Scope::Workgroup);
                            self.multiply(share, step);
                        }
                    }
                    self.await_all();
                });
                k.when(takes_large, || share.sums.concat().iter().for_each(|sum| sum.update(|sum| sum * SCALE)));
            });
        });
    }
}
