//! For encoded weights, where four subgroups multiply together: the tile is computed transposed.
//!
//! The weights are then the operand that may lie in registers, so each lane decodes its own as in [`Direct`], and no half
//! passes through workgroup memory. The left operand is [interleaved](crate::fuse::Order::Interleaved) to match, and is
//! only copied. The matrix units take as few as 16 of its rows.

use super::direct::Direct;
use super::shape::Route;
use super::spans::{self, Span};
use super::staging::Operands;
use crate::kernel::{Builtin, Index, Role, Scope, Shared, Val};
use crate::templates::packed::Packed;
use crate::weights::{SPAN, TILE};

/// The elements of the depth that one matmul takes: a block of the staged operand.
const BLOCK: u32 = 64;

pub(super) struct Swapped<'a, 'k>(pub(super) Direct<'a, 'k>);

impl<'k> Swapped<'_, 'k> {
    /// For each tile of the subgroup's weights, its first row and its place in the ring for a step.
    fn spans(&self, step: Index<'k>) -> Vec<(Index<'k>, Span<'k>)> {
        let (Operands { matmul, weights, first_row, .. }, share) = (self.0.operands, self.0.share);
        let (tiles, shape) = ((share.lines.len() / weights.len()) as u32, matmul.shape);
        let len = 32 * weights.iter().map(|matrix| spans::rounds(matrix.layout)).max().unwrap_or(0);
        let first = (step % shape.ahead() * shape.subgroups() + share.subgroup) * share.lines.len() as u32;
        let span = |((matrix, tile), number): ((Packed<'k>, u32), u32)| {
            let (array, origin) = (matmul.ring.vectors(), (first + number) * len);
            (*first_row + share.left + tile * TILE, Span { matrix, array, origin })
        };
        weights.iter().flat_map(|&matrix| (0..tiles).map(move |tile| (matrix, tile))).zip(0..).map(span).collect()
    }

    /// Requests have no branch, for which NVIDIA's assembler may make each matmul wait for the one before it.
    fn request_weights(&self, step: Index<'k>) {
        let Operands { matmul, weights, first_step, steps, .. } = self.0.operands;
        let number = (*first_step + step) * matmul.shape.slices + self.0.share.slice;
        let exists = step.lt(*steps) & number.lt(weights[0].layout.columns / SPAN);
        let lane = matmul.f.k.builtin(Builtin::Lane).below(32);
        self.spans(step).into_iter().for_each(|(first_row, span)| span.request(first_row, number, exists, lane));
    }

    /// What [`Direct::fetch_weights`] would give, from the ring.
    fn arrived(&self, step: Index<'k>) -> Vec<Val<'k>> {
        let [row, unit] = self.0.own();
        self.spans(step)
            .into_iter()
            .flat_map(|(_, span)| [0, 8].map(|down| span.entries(row + down, unit)))
            .flatten()
            .collect()
    }

    fn request_left(&self, step: Index<'k>) {
        let (operands, exists) = (self.0.operands, step.lt(self.0.operands.steps));
        let put = |tile: Shared<'k>, place, words| tile.start_copy_if(exists, place, words);
        operands.put(step, Route::Copy, operands.fetch(step, Route::Copy), &put);
    }

    /// Starts a step's matmuls, one for each tile of weights and block. Each is decoded while the one before it runs, and
    /// `meanwhile` follows the first.
    pub(super) fn multiply(&self, step: Index<'k>, weights: &[Val<'k>], meanwhile: impl FnOnce()) {
        let (matmul, share, shape) = (self.0.operands.matmul, self.0.share, self.0.operands.matmul.shape);
        let (units, mut meanwhile) = (self.0.units(weights), Some(meanwhile));
        for block in 0..SPAN / BLOCK {
            let left = shape.place(step, matmul.f.k.index(0), share.slice * (SPAN / 8) + block * (BLOCK / 8));
            for (number, units) in units.chunks(2).enumerate() {
                let tile = |pair: u32| {
                    let words = [pair, pair + 1].map(|pair| [0, 1].map(|row| units[row].halves(pair, true)));
                    Val::tile(Role::A, words.as_flattened())
                };
                let tiles: Vec<_> = (0..BLOCK / 16).map(|i| tile(block * (BLOCK / 8) + 2 * i)).collect();
                let sums: Vec<_> = share.sums.iter().map(|strip| strip[number]).collect();
                matmul.tile.start_matmul_of_tiles(&sums, &tiles, left);
                meanwhile.take().into_iter().for_each(|meanwhile| meanwhile());
                matmul.f.k.await_matmuls(1);
            }
        }
    }

    /// Goes through the depth.
    pub(super) fn steps(&self) {
        let (matmul, steps) = (self.0.operands.matmul, self.0.operands.steps);
        let (k, ahead) = (matmul.f.k, matmul.shape.ahead());
        // The weights need not wait for the dispatch before this one.
        (0..ahead.min(steps)).for_each(|step| self.request_weights(k.index(step)));
        for step in (0..ahead).map(|step| k.index(step)) {
            k.when(step.lt(steps), || self.request_left(step));
            k.await_copies(ahead - 1);
        }
        k.barrier(Scope::Workgroup);
        k.repeat(steps, |step| {
            let weights = self.arrived(step);
            self.multiply(step, &weights, || {
                k.barrier(Scope::Subgroup);
                self.request_weights(step + ahead);
                self.request_left(step + ahead);
            });
            k.await_copies(ahead - 1);
            k.barrier(Scope::Workgroup);
        });
        k.await_copies(0);
        matmul.await_all();
    }
}
