//! Matmuls. A task computes a block of results in its own memory, and hands it to the epilogue from there.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::Cut;
use super::block::{Block, FEW_ROWS, Words, wide_row};
use crate::expr::{Resident, Sink, Source};
use crate::kernels::ahead::Ahead;
use crate::kernels::dense;
use crate::memory::{LINE, Place, Scratch, Writer};
use crate::pool::{Context, Phase};
use crate::simd::{LANES, Level};
use crate::weights::{Layout, Panels};

const MOST_ROWS: usize = 144;
const MOST_PANELS: usize = 16;
/// The fewest multiplications that are worth handing to another thread.
const LEAST_WORK: usize = 1 << 13;

pub(crate) enum Left {
    Words(Words),
    Quantized(Place),
    /// Narrowed integers with their [`RowFacts`], and both operands as they were, for rows that did not fit.
    Bytes {
        words: Words,
        facts: Place,
        wide: Box<[Source; 2]>,
        depth: usize,
    },
}

pub(crate) struct Factors {
    pub(crate) left: Left,
    pub(crate) right: Panels,
}

/// Matmuls of one shape whose results meet in an epilogue.
pub(crate) struct Branch {
    pub(crate) matmuls: Vec<Factors>,
    pub(crate) columns: usize,
    pub(crate) sink: Sink,
}

pub(crate) struct Matmul {
    /// Each with its panels, cut into blocks.
    branches: Vec<(Branch, Cut)>,
    batches: usize,
    rows: Cut,
    column_blocks: usize,
    /// Whether neighbouring tasks share their panels, and not their rows.
    by_columns: bool,
    threads: usize,
}

impl Matmul {
    pub(crate) fn new(branches: Vec<Branch>, [batches, rows, depth]: [usize; 3], level: Level, threads: usize) -> Self {
        let granule =
            if matches!(branches[0].matmuls[0].left, Left::Bytes { .. }) { dense::byte_rows(level) } else { 6 };
        let panels = |branch: &Branch| branch.columns.div_ceil(LANES);
        let all_panels: usize = branches.iter().map(panels).sum();
        let threads = threads.min((batches * rows * all_panels).saturating_mul(LANES * depth) / LEAST_WORK).max(1);
        let (each_row, each_panel) = if rows <= FEW_ROWS {
            let share = (batches * all_panels).div_ceil(threads);
            (rows, share.div_ceil(share.div_ceil(MOST_PANELS)))
        } else {
            let blocks = |each: usize| branches.iter().map(|branch| panels(branch).div_ceil(each)).sum::<usize>();
            // Fetching a block's operands and starting on it cost as much as so many more rows and panels would.
            let cost = |&(height, width): &(usize, usize)| {
                let tasks = batches * rows.div_ceil(height) * blocks(width);
                let width = all_panels as f64 / blocks(width) as f64;
                let narrow = if width < 3.0 { 1.0 + 0.3 / width } else { 1.0 };
                let waves = tasks.div_ceil(threads) as f64 + if threads > 1 { 0.3 } else { 0.0 };
                (waves * (height.min(rows) as f64 + 6.0) * (width + 0.3) * narrow) as u64
            };
            let heights = (rows.div_ceil(MOST_ROWS)..)
                .take(4 * threads)
                .map(|count| rows.div_ceil(count).next_multiple_of(granule));
            heights
                .flat_map(|height| [MOST_PANELS, 8, 4, 2, 1].map(|width| (height, width)))
                .min_by_key(cost)
                .unwrap_or((1, 1))
        };
        let cut = |branch: Branch| {
            let cut = Cut::by(panels(&branch), each_panel);
            (branch, cut)
        };
        let branches: Vec<_> = branches.into_iter().map(cut).collect();
        let column_blocks = branches.iter().map(|(_, panels)| panels.tasks()).sum();
        Self {
            branches,
            batches,
            rows: Cut::by(rows, each_row),
            column_blocks,
            by_columns: all_panels * LANES > rows,
            threads,
        }
    }
}

/// Where a task's block lies.
struct Position<'a> {
    branch: &'a Branch,
    /// Counted through all batches.
    rows: Range<usize>,
    /// Within the branch, and the number of the first through all batches.
    panels: Range<usize>,
    first_panel: usize,
    /// Whether it is the first of its neighbours to read the rows, and the panels.
    is_new: [bool; 2],
}

impl<'a> Position<'a> {
    fn block(&self, right: &Panels, cx: Context<'a>) -> Block<'a> {
        let ([new_rows, new_panels], panel_bytes) = (self.is_new, right.panel_bytes);
        let right = &cx.memory.at(right.place).whole()[self.first_panel * panel_bytes..];
        Block { rows: self.rows.clone(), panels: self.panels.len(), right, panel_bytes, new_rows, new_panels }
    }

    fn want(&self, Factors { left, right }: &Factors, cx: Context<'a>, ahead: &mut Ahead<'_>) {
        match (left, &right.layout) {
            (Left::Words(words) | Left::Bytes { words, .. }, layout) => {
                self.block(right, cx).want_dense(words, layout, [0, 0], cx, ahead)
            }
            (_, Layout::Coded(format)) => self.block(right, cx).want_coded(format, ahead),
            _ => {}
        }
    }
}

impl Matmul {
    fn position(&self, task: usize) -> Position<'_> {
        let (down, across) = (self.rows.tasks(), self.column_blocks);
        let (batch, task) = (task / (down * across), task % (down * across));
        let (row, mut column) =
            if self.by_columns { (task % down, task / down) } else { (task / across, task % across) };
        let is_new = [column == 0 || self.by_columns && down > 1, row == 0 || !self.by_columns && across > 1];
        let holds_it =
            |(_, panels): &&(Branch, Cut)| column.checked_sub(panels.tasks()).map(|rest| column = rest).is_none();
        let (branch, cut) = self.branches.iter().find(holds_it).expect("every task has a branch");
        let (rows, panels, first_row) = (self.rows.range(row), cut.range(column), batch * self.rows.count);
        let (rows, first_panel) = (first_row + rows.start..first_row + rows.end, batch * cut.count + panels.start);
        Position { branch, rows, panels, first_panel, is_new }
    }
}

impl Phase for Matmul {
    fn tasks(&self) -> usize {
        self.batches * self.rows.tasks() * self.column_blocks
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let here @ Position { branch, rows, panels, .. } = &self.position(task);
        let (columns, starts) =
            (panels.start * LANES..branch.columns.min(panels.end * LANES), scratch.take(rows.len()));
        starts.iter_mut().zip(rows.clone()).for_each(|(start, row)| *start = row * branch.columns + columns.start);
        // A thread's share is a range of tasks, so it most likely takes the next one too, if it takes more than one.
        let reads_on = self.tasks() > self.threads && task + 1 < self.tasks();

        let mut held = [Resident::default(); 2];
        for (number, Factors { left, right }) in branch.matmuls.iter().enumerate() {
            let later = |ahead: &mut Ahead<'_>| match branch.matmuls.get(number + 1) {
                Some(twin) => here.want(twin, cx, ahead),
                None => {
                    branch.sink.want(starts, columns.len(), cx, ahead);
                    let next = reads_on.then(|| self.position(task + 1));
                    next.inspect(|next| next.want(&next.branch.matmuls[0], cx, ahead));
                }
            };
            let (block, lines) = (here.block(right, cx), scratch.take(rows.len() * panels.len()));
            match (left, &right.layout) {
                (Left::Quantized(place), Layout::Coded(format)) => match cast_slice(cx.memory.at(*place).whole()) {
                    left if self.rows.count <= FEW_ROWS => block.row_by_row(left, format, lines, reads_on, cx),
                    left => block.coded(left, format, lines, &later, cx, scratch.rest()),
                },
                (Left::Words(words), layout) => block.dense(words, layout, lines, &later, cx, scratch.rest()),
                (Left::Bytes { words, facts, wide, depth }, layout) => {
                    let (facts, done) =
                        (&cast_slice(cx.memory.at(*facts).whole())[rows.clone()], block.in_tiles(words, lines, cx));
                    if done < rows.len() {
                        let rest = Block { rows: rows.start + done..rows.end, ..block.clone() };
                        rest.dense(words, layout, &mut lines[done * panels.len()..], &later, cx, scratch.rest());
                    }
                    block.restore_offsets(facts, lines, cx);
                    for (i, _) in facts.iter().enumerate().filter(|(_, facts)| facts.fits == 0) {
                        let sums = cast_slice_mut(&mut lines[i * panels.len()..][..panels.len()]);
                        wide_row(wide, *depth, rows.start + i, columns.clone().zip(sums), cx, scratch.rest());
                    }
                }
                _ => unreachable!("only encoded weights take rounded rows"),
            }
            held[number] = Resident { bytes: cast_slice(lines), pitch: panels.len() * LINE };
        }
        branch.sink.finish(cx, writer, starts, columns.len(), &held[..branch.matmuls.len()], scratch);
    }
}
