//! The running softmax of a strip, where lanes can reach into tiles: scores become weights in the registers that hold them.

use super::{Seen, TileAttention};
use crate::kernel::{Builtin, Index, Role, Val, Var};
use crate::templates::attention::NO_SCORE;

/// One of the two tokens of which a lane has scores.
pub(super) struct Row<'k> {
    pub(super) token: Index<'k>,
    largest: Var<'k>,
    /// This lane's part of the sum of the token's weights.
    total: Var<'k>,
}

/// Of a lane's eight sums of a tile, the row and the column of the one at `index`, less those of its first.
fn place(index: usize) -> (usize, u32) {
    (index / 2 % 2, (index / 4 * 8 + index % 2) as u32)
}

/// Combines a value over the four lanes that share a token.
fn across_row<'k>(value: Val<'k>, combine: fn(Val<'k>, Val<'k>) -> Val<'k>) -> Val<'k> {
    [1, 2].into_iter().fold(value, |value, mask| combine(value, value.shuffle_xor(mask)))
}

impl<'k> TileAttention<'_, 'k> {
    fn lane(&self) -> Index<'k> {
        self.f.k.builtin(Builtin::Lane).below(32)
    }

    /// This lane's tokens in the strip that starts at the token `top`.
    pub(super) fn rows(&self, top: Index<'k>) -> [Row<'k>; 2] {
        let k = self.f.k;
        let token = |down: u32| (top + self.lane() / 4 + down).clamp(self.f.dim(&self.p.tokens));
        [0, 8].map(|down| Row { token: token(down), largest: k.var(k.f32(NO_SCORE)), total: k.var(k.f32(0.0)) })
    }

    /// The weights of the keys from `first` on, as left operands. The sums so far are rescaled to suit them.
    pub(super) fn weigh_in_registers(
        &self,
        rows: &[Row<'k>; 2],
        seen: &[Seen<'k>; 2],
        first: Index<'k>,
        products: &[Val<'k>],
    ) -> Vec<Val<'k>> {
        let first = first + self.lane() % 4 * 2;
        let score = |(index, product): (usize, Val<'k>)| {
            let (row, column) = place(index % 8);
            self.masked(&seen[row], first, column + index as u32 / 8 * 16, product)
        };
        let scores: Vec<_> = products.iter().flat_map(|tile| tile.sums()).enumerate().map(score).collect();
        let of_row = |all: &[Val<'k>], row: usize| -> Vec<_> {
            all.iter().enumerate().filter(|(index, _)| place(index % 8).0 == row).map(|(_, &x)| x).collect()
        };
        let before = rows.each_ref().map(|row| row.largest.get());
        let largest =
            [0, 1].map(|row| across_row(Val::tree(&of_row(&scores, row), Val::max), Val::max).max(before[row]));
        let rescale = [0, 1].map(|row| self.p.weight(before[row] - largest[row]));
        let weight = |(index, &score): (usize, &Val<'k>)| self.p.weight(score - largest[place(index % 8).0]);
        let weights: Vec<_> = scores.iter().enumerate().map(weight).collect();
        for (number, row) in rows.iter().enumerate() {
            row.largest.set(largest[number]);
            row.total.update(|total| total.mul_add(rescale[number], Val::sum(of_row(&weights, number))));
        }
        let factors = Val::tile(Role::Sum, &std::array::from_fn::<_, 8, _>(|index| rescale[place(index).0]));
        self.sums.iter().for_each(|sum| sum.update(|sum| sum * factors));
        let words: Vec<_> = weights.chunks(2).map(|pair| pair[0].pack_halves(pair[1])).collect();
        words.chunks(4).map(|words| Val::tile(Role::A, words)).collect()
    }

    /// The sum of the weights of the token that this lane writes: the first of its two if its number is even.
    pub(super) fn total_of_rows(&self, rows: &[Row<'k>; 2]) -> Val<'k> {
        Val::pick(&rows.each_ref().map(|row| across_row(row.total.get(), |a, b| a + b)), self.lane() % 2)
    }

    /// The largest score of that token.
    pub(super) fn largest_of_rows(&self, rows: &[Row<'k>; 2]) -> Val<'k> {
        Val::pick(&rows.each_ref().map(|row| row.largest.get()), self.lane() % 2)
    }
}
