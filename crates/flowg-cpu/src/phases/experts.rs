//! Matmuls in which each row has its own expert. A task takes some columns of one expert, and all the rows that chose it.

use bytemuck::{cast_slice, cast_slice_mut};

use super::block::{Block, FEW_ROWS};
use super::matmul::{Branch, Factors, Left};
use super::{Cut, parts};
use crate::expr::Resident;
use crate::kernels::coded::Quantized;
use crate::memory::{LINE, Place, Scratch, Writer};
use crate::pool::{Context, Phase};
use crate::simd::LANES;
use crate::weights::{Layout, UNIT};

/// The rows that are multiplied together.
const MOST_ROWS: usize = 48;
/// The panels in a task.
const PANELS: usize = 4;

pub(crate) struct Experts {
    pub(crate) branch: Branch,
    /// For each row, an i64 that is in range.
    pub(crate) chosen: Place,
    pub(crate) experts: usize,
    pub(crate) depth: usize,
}

impl Experts {
    fn panels(&self) -> Cut {
        Cut::by(self.branch.columns / LANES, PANELS)
    }
}

impl Phase for Experts {
    fn tasks(&self) -> usize {
        self.experts * self.panels().tasks()
    }

    fn scratch(&self) -> usize {
        self.chosen.len + MOST_ROWS * self.depth / UNIT * size_of::<Quantized>()
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        // Experts vary fastest, so that any range of tasks has its share of the few that are chosen.
        let (expert, panels) = (task % self.experts, self.panels().range(task / self.experts));
        let chosen: &[u64] = cast_slice(cx.memory.at(self.chosen).whole());
        let (own, mut count) = (scratch.take::<usize>(chosen.len()), 0);
        for (row, _) in chosen.iter().enumerate().filter(|(_, chosen)| **chosen == expert as u64) {
            (own[count], count) = (row, count + 1);
        }
        for rows in parts(0..count, MOST_ROWS).map(|part| &own[part]) {
            let (mut scratch, mut held) = (scratch.rest(), [Resident::default(); 2]);
            for (Factors { left, right }, held) in self.branch.matmuls.iter().zip(&mut held) {
                let (panel_bytes, first) = (right.panel_bytes, expert * self.panels().count() + panels.start);
                let bytes = &cx.memory.at(right.place).whole()[first * panel_bytes..];
                let block = Block {
                    rows: 0..rows.len(),
                    panels: panels.len(),
                    right: bytes,
                    panel_bytes,
                    new_rows: false,
                    new_panels: true,
                };
                let (lines, mut scratch) = (scratch.take(rows.len() * panels.len()), scratch.rest());
                match (left, &right.layout) {
                    (Left::Quantized(place), Layout::Coded(format)) => {
                        let size = self.depth / UNIT * size_of::<Quantized>();
                        let left = scratch.take::<Quantized>(rows.len() * self.depth / UNIT);
                        for (copy, row) in cast_slice_mut(left).chunks_mut(size).zip(rows) {
                            copy.copy_from_slice(cx.memory.at(*place).read(row * size, size));
                        }
                        match rows.len() {
                            ..=FEW_ROWS => block.row_by_row(left, format, lines, false, cx),
                            _ => block.coded(left, format, lines, &|_| (), cx, scratch),
                        }
                    }
                    (Left::Words(words), layout) => {
                        block.dense_rows(words, rows.iter().copied(), layout, lines, &|_| (), (cx, scratch))
                    }
                    _ => unreachable!("experts hold floats"),
                }
                *held = Resident { bytes: cast_slice(lines), pitch: panels.len() * LINE };
            }
            let starts = scratch.take(rows.len());
            starts
                .iter_mut()
                .zip(rows)
                .for_each(|(start, row)| *start = row * self.branch.columns + panels.start * LANES);
            self.branch.sink.finish(
                cx,
                writer,
                starts,
                panels.len() * LANES,
                &held[..self.branch.matmuls.len()],
                scratch,
            );
        }
    }
}
