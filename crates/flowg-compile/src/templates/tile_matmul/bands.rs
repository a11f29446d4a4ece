//! An element of the left operand may be too large for an f16, which shows as sums that are not finite. The workgroup
//! then starts again, and takes the elements in two bands.

use flowg_ir::DType;

use super::TileMatmul;
use crate::kernel::{Builtin, Index, Scope, Ty, Val, Var};

/// Which elements of the left operand a pass over the depth takes.
pub(super) enum Band {
    All,
    /// Those from [`LARGE`] up, divided by [`SCALE`]. An f16 then holds all up to 3.5e13 with its full precision.
    Large,
    Small,
    None,
}

pub(super) const LARGE: f32 = 32_768.0;
pub(super) const SCALE: f32 = (1 << 29) as f32;

impl<'k> TileMatmul<'_, 'k> {
    /// Whether any row of the workgroup has sums that are not finite. Such an element spoils its whole row.
    fn has_overflowed(&self, subgroup: Index<'k>, sums: &[Vec<Var<'k>>]) -> Val<'k> {
        let (k, [m, n, _]) = (self.f.k, self.sides);
        let (origin, stride) = (subgroup * (m * self.outgoing_stride(&sums[0])), n / 4 + 1);
        self.tile.set_rows(origin, stride, Val::sum(sums.iter().map(|strip| strip[0].get())));
        k.barrier(Scope::Subgroup);
        let lanes = self.f.target.subgroup;
        let row = |i: u32| (k.builtin(Builtin::Lane).below(lanes) + i * lanes) % m;
        let is_finite = |i| self.tile.get(origin + row(i) * stride).lane(0).bits(Ty::F32).is_finite();
        let are_finite = (0..m.div_ceil(lanes)).map(is_finite).reduce(|a, b| a & b).expect("a tile has a row");
        k.max_across(self.threads, are_finite.select(k.u32(0), 1)).ne(0)
    }

    /// Runs `multiply` on all elements and, if that overflows, on each band in turn.
    pub(super) fn in_bands(&self, subgroup: Index<'k>, sums: &[Vec<Var<'k>>], multiply: impl Fn(Val<'k>)) {
        let k = self.f.k;
        if self.f.graph.ty(self.left).dtype() == DType::F16 {
            return multiply(k.u32(Band::All as u32));
        }
        let band = k.var(k.u32(Band::All as u32));
        let pass = || {
            let done = band.get();
            multiply(done);
            band.set(done + 1);
            k.when(done.eq(Band::All as u32), || {
                let has_overflowed = self.has_overflowed(subgroup, sums);
                band.set(has_overflowed.select(k.u32(Band::Large as u32), Band::None as u32));
            });
            let next = band.get();
            k.when(next.eq(Band::Large as u32), || sums.concat().iter().for_each(|sum| sum.update(|s| s.splat(0.0))));
            k.when(next.eq(Band::Small as u32), || sums.concat().iter().for_each(|sum| sum.update(|s| s * SCALE)));
            next.ne(Band::None as u32)
        };
        k.repeat_while(pass, || {});
    }
}
