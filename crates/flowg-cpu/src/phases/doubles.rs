//! Matmuls in f64. A task takes a block of the result, and adds to it a stretch of the depth at a time.

use bytemuck::{cast_slice, cast_slice_mut};

use super::parts;
use crate::memory::{Place, Scratch, Target, Writer};
use crate::pool::{Context, Phase};
use crate::simd::{Simd, vectorized};

/// The columns of a panel of the right operand.
pub(crate) const PANEL: usize = 16;
/// The rows and the columns of a task, and the stretch of a panel that stays in the first cache.
const BLOCK: [usize; 2] = [96, 256];
const STRETCH: usize = 256;

pub(crate) struct Doubles {
    /// `[batches, rows, depth]`.
    pub(crate) left: Place,
    /// `[batches, panels, depth, PANEL]`.
    pub(crate) right: Place,
    pub(crate) place: Place,
    /// The batches, rows, columns and depth.
    pub(crate) sizes: [usize; 4],
}

#[inline(always)]
fn tile<S: Simd, const ROWS: usize, const COLUMNS: usize>(
    s: S,
    rows: [&[f64]; ROWS],
    panel: &[[f64; PANEL]],
    first: usize,
) -> [[f64; COLUMNS]; ROWS] {
    let (rows, mut sums) = (rows.map(|row| &row[..panel.len()]), [[0.0; COLUMNS]; ROWS]);
    for (step, line) in panel.iter().enumerate() {
        let line: [f64; COLUMNS] = *line[first..].first_chunk().expect("tiles divide a panel");
        for (sums, row) in sums.iter_mut().zip(rows) {
            for (sum, factor) in sums.iter_mut().zip(line) {
                *sum = s.mul_add_doubles(row[step], factor, *sum);
            }
        }
    }
    sums
}

impl Doubles {
    fn blocks(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.sizes[1 + axis].div_ceil(BLOCK[axis]))
    }

    #[inline(always)]
    fn block<S: Simd, const ROWS: usize, const COLUMNS: usize>(
        &self,
        s: S,
        task: usize,
        cx: Context<'_>,
        mut target: Target<'_>,
    ) {
        let ([_, rows, columns, depth], [down, across]) = (self.sizes, self.blocks());
        let (batch, top, start) = (task / (down * across), task / across % down * BLOCK[0], task % across * BLOCK[1]);
        let left: &[f64] = cast_slice(cx.memory.at(self.left).whole());
        let right: &[[f64; PANEL]] = cast_slice(cx.memory.at(self.right).whole());
        for steps in parts(0..depth, STRETCH) {
            for own in parts(start..columns.min(start + BLOCK[1]), COLUMNS) {
                let panel = &right[(batch * columns.div_ceil(PANEL) + own.start / PANEL) * depth..][steps.clone()];
                for these in parts(batch * rows + top..batch * rows + rows.min(top + BLOCK[0]), ROWS) {
                    let row = |at: usize| &left[(these.start + at).min(these.end - 1) * depth + steps.start..];
                    let sums = tile::<S, ROWS, COLUMNS>(s, std::array::from_fn(row), panel, own.start % PANEL);
                    for (row, sums) in these.clone().zip(&sums) {
                        let out: &mut [f64] =
                            cast_slice_mut(target.bytes(8 * (row * columns + own.start), 8 * own.len()));
                        match (steps.start, out.first_chunk_mut::<COLUMNS>()) {
                            (0, Some(whole)) => *whole = *sums,
                            (0, None) => out.copy_from_slice(&sums[..own.len()]),
                            _ => out.iter_mut().zip(sums).for_each(|(out, sum)| *out += sum),
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn in_registers<S: Simd>(&self, s: S, task: usize, cx: Context<'_>, target: Target<'_>) {
        if S::WIDE { self.block::<S, 8, 16>(s, task, cx, target) } else { self.block::<S, 6, 8>(s, task, cx, target) }
    }
}

impl Phase for Doubles {
    fn tasks(&self) -> usize {
        self.sizes[0] * self.blocks().iter().product::<usize>()
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, _: Scratch<'_>) {
        vectorized!(cx.level, |s| self.in_registers(s, task, cx, writer.target(self.place)));
    }
}
