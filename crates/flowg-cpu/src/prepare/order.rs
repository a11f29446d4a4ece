//! Work in which each element depends on those before it, cut so that threads can share it: scans, long sorts and tallies.

use flowg_compile::schedule::{Branch, Sink, result_of};
use flowg_ir::{DType, Op, ReduceOp};

use super::Preparer;
use super::lines::identity;
use crate::expr::{Affine, Expr, Kind, Source, register};
use crate::memory::{LINE, Place};
use crate::phases::radix::{DIGIT_BITS, DIGITS, Radix};
use crate::phases::scan::Scan;
use crate::phases::tally::Tally;
use crate::phases::write::Fill;
use crate::phases::{Cut, Pieces};

/// The longest line that is sorted by comparisons.
pub(super) const SHORT_SORT: usize = 4096;
/// The fewest elements in a piece of a line, and the most pieces.
const LEAST_PIECE: usize = 1 << 16;
const MOST_PIECES: usize = 128;

impl Preparer<'_> {
    fn scan(&mut self, op: ReduceOp, x: &Expr, len: usize, place: Place) {
        let pieces = Pieces::new(x.len / len, len, LEAST_PIECE, MOST_PIECES);
        let is_split = pieces.count() > pieces.lines;
        let totals = self.temporary(if is_split { pieces.count() } else { 0 }, 8);
        let tasks = Cut::new(pieces.count(), len.min(LEAST_PIECE), self.setting.threads);
        for place in is_split.then_some(None).into_iter().chain([Some(place)]) {
            self.push(Scan { op: op.step(), source: Source::new(x), dtype: x.dtype, pieces, tasks, totals, place });
        }
    }

    /// Writes the sorted lines to `place`, or their order. `bits` are those in which keys can differ.
    fn sort(&mut self, x: &Expr, len: usize, bits: usize, [descending, is_order]: [bool; 2], place: Place) {
        let (dtype, pieces) = (x.dtype, Pieces::new(x.len / len, len, 4 * LEAST_PIECE, MOST_PIECES));
        let (counts, rounds) = (self.temporary(pieces.count(), 4 * DIGITS), bits.div_ceil(DIGIT_BITS));
        // Each round writes the side that the one before it read, and the last writes the first side.
        let spare = self.temporary(x.len, dtype.bytes());
        let key_sides = [if is_order { self.temporary(x.len, dtype.bytes()) } else { place }, spare];
        let order_sides = is_order.then(|| [place, self.temporary(x.len, 4)]);
        let positions = Expr::new(DType::I64, len, Kind::Position).cast(DType::I32);
        let (mut keys, mut order) = (x.clone(), positions.view(&Affine::new(0, &[pieces.lines, len], &[0, 1])));
        for (round, side) in (0..rounds).map(|round| (round, (rounds - 1 - round) % 2)) {
            let shift = round * DIGIT_BITS;
            let counting = || Radix {
                keys: Source::new(&keys),
                dtype,
                descending,
                shift,
                pieces,
                counts,
                sorted: None,
                order: None,
            };
            let sorted = (!is_order || round + 1 < rounds).then_some(key_sides[side]);
            self.push(counting());
            self.push(Radix {
                sorted,
                order: order_sides.map(|sides| (Source::new(&order), sides[side])),
                ..counting()
            });
            keys = Expr::memory(dtype, key_sides[side]);
            order = order_sides.map_or(order, |sides| Expr::memory(DType::I32, sides[side]));
        }
    }

    /// A branch whose anchor is a scan or a sort.
    pub(super) fn ordered(&mut self, branch: &Branch) {
        let node = self.node(branch.anchors[0]);
        let (Op::Scan { axis, .. } | Op::Sort { axis, .. } | Op::Sorted { axis, .. }) = *node.op() else {
            unreachable!("it is a scan or a sort")
        };
        let (input, result) = (node.operands()[0], result_of(node));
        let ([outer, len, inner], x) = (self.around(input, axis), self.value(input));
        let lines = x.cast(register(x.dtype)).transpose(&[outer, len, inner], &[0, 2, 1]);
        let dtype = register(self.dtype(result));
        let is_final = matches!(branch.sink, Sink::Fill(_, source) if source == result)
            && inner == 1
            && dtype == self.dtype(result);
        let own = self.place(branch.sink.destination(&self.block.graph)).filter(|_| is_final);
        let place = own.unwrap_or_else(|| self.temporary(x.len, dtype.bytes()));
        let bits = 8 * if x.dtype.is_signed() { lines.dtype } else { x.dtype }.bytes();
        match *node.op() {
            Op::Scan { op, .. } => self.scan(op, &lines, len, place),
            Op::Sort { descending, .. } => self.sort(&lines, len, bits, [descending, true], place),
            Op::Sorted { descending, .. } => self.sort(&lines, len, bits, [descending, false], place),
            _ => unreachable!("it is a scan or a sort"),
        }
        if own.is_none() {
            let results = Expr::memory(dtype, place).transpose(&[outer, inner, len], &[0, 2, 1]);
            self.known.insert(result, results.cast(self.dtype(result)));
            self.finish(branch);
        }
    }

    /// Combines `updates` into the elements of `target` that `bins` name, after the phases of the group.
    pub(super) fn tally(&mut self, op: ReduceOp, updates: &Expr, bins: &Expr, target: Place) {
        let (dtype, threads, len) = (updates.dtype, self.setting.threads, target.len / updates.dtype.bytes());
        let pieces = Pieces::new(1, updates.len, LEAST_PIECE.max(len.saturating_mul(32)), MOST_PIECES);
        let tally = |updates, bins, pieces, tables| {
            Box::new(Tally {
                op: op.step(),
                dtype,
                updates: Source::new(updates),
                bins: Source::new(bins),
                pieces,
                tables,
            })
        };
        if pieces.count() == 1 {
            return self.scatters.push(tally(updates, bins, pieces, target));
        }
        // Whole cache lines keep the threads' tables apart. What lands in the rest of one is dropped at the end.
        let padded = len.next_multiple_of(LINE);
        let tables = self.temporary(pieces.count() * padded, dtype.bytes());
        let parts = Expr::memory(dtype, tables);
        let columns =
            Expr::new(DType::I64, padded, Kind::Position).view(&Affine::new(0, &[pieces.count(), padded], &[0, 1]));
        self.scatters.push(Box::new(Fill::new(&identity(op, dtype, parts.len), tables, threads)));
        self.scatters.push(tally(updates, bins, pieces, tables));
        self.scatters.push(tally(&parts, &columns, Pieces::new(1, parts.len, 1, 1), target));
    }
}
