//! Long lines, each cut into stretches of whole tiles for many workgroups, which meet between passes.

use flowg_ir::Dim;

use super::{Fused, Launch};
use crate::claims::lines_of;
use crate::kernel::{Index, Val};

/// Workgroups for each compute unit: enough that the last few, which leave it partly idle, do not matter.
const GROUPS_PER_UNIT: u32 = 32;

/// How the lines of the anchor's operand are cut.
pub(super) struct Stretches<'f, 'k> {
    f: &'f Fused<'k>,
    axis: usize,
    tile: u32,
    /// The tiles in a stretch.
    tiles: Dim,
    pub(super) len: Dim,
    pub(super) lines: Dim,
    /// The stretches in a line.
    pub(super) count: Dim,
}

/// One workgroup's part of a line.
pub(super) struct Stretch<'f, 'k> {
    all: &'f Stretches<'f, 'k>,
    outer: Vec<Index<'k>>,
    pub(super) line: Index<'k>,
    /// Which of its line's stretches it is.
    pub(super) number: Index<'k>,
}

impl<'f, 'k> Stretches<'f, 'k> {
    pub(super) fn new(f: &'f Fused<'k>, axis: usize, tile: u32) -> Self {
        let (len, lines) = lines_of(f.shape(f.anchor().1.operands()[0]), axis);
        let most = Dim::from((GROUPS_PER_UNIT * f.target.compute_units / f.target.guess(&lines).max(1)).max(1));
        let tiles = len.ceil_div(&tile.into());
        Self { f, axis, tile, count: tiles.minimum(&most), tiles: tiles.ceil_div(&most), len, lines }
    }

    /// Gives each stretch a workgroup, all of whose threads run `body`.
    pub(super) fn each(&'f self, body: impl FnOnce(Stretch<'f, 'k>)) -> Launch {
        let (f, groups) = (self.f, &self.lines * &self.count);
        let (launch, group) = Launch::line(f.k, groups.clone());
        f.k.when(group.lt(f.dim(&groups)), || {
            let mut others = f.shape(f.anchor().1.operands()[0]).to_vec();
            others.remove(self.axis);
            let is_alone = self.lines.as_const() == Some(1);
            let (line, number) = if is_alone { (f.k.index(0), group) } else { group.div_rem(f.dim(&self.count)) };
            body(Stretch { all: self, outer: f.unflatten(&others, line), line, number });
        });
        launch
    }
}

impl<'k> Stretch<'_, 'k> {
    /// Calls `body` with the first position of each of its tiles, in order.
    pub(super) fn tiles(&self, body: impl FnOnce(Index<'k>)) {
        let (f, tiles) = (self.all.f, self.all.f.dim(&self.all.tiles));
        f.k.repeat(tiles, |tile| {
            let first = (self.number * tiles + tile) * self.all.tile;
            f.k.when(first.lt(f.dim(&self.all.len)), || body(first));
        });
    }

    fn place(&self, i: Index<'k>) -> Vec<Index<'k>> {
        [&self.outer[..self.all.axis], &[i], &self.outer[self.all.axis..]].concat()
    }

    pub(super) fn element(&self, i: Index<'k>) -> Val<'k> {
        self.all.f.at(self.all.f.anchor().1.operands()[0], &self.place(i))
    }

    /// Hands over the results for an aligned run of positions, of which some may lie past the end.
    pub(super) fn finish(&self, first: Index<'k>, results: Vec<Val<'k>>) {
        let (f, branch) = (self.all.f, self.all.f.anchor().0);
        if self.all.axis == self.outer.len() {
            return f.finish(branch, &self.outer, first, &[results]);
        }
        for (result, i) in results.into_iter().zip(0..) {
            let place = self.place(first + i);
            let (last, outer) = place.split_last().expect("there is an axis");
            f.k.when((first + i).lt(f.dim(&self.all.len)), || f.finish(branch, outer, *last, &[vec![result]]));
        }
    }
}
