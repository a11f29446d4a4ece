//! Matrix products. A task computes a block of results in its own memory, and hands it to the epilogue from there.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::operand::RowFacts;
use super::{Cut, parts};
use crate::expr::{Affine, CHUNK, Resident, Sink, Source};
use crate::kernels::coded::{self, Quantized, Unpacked};
use crate::kernels::dense::{self, Element, Segment, Sums};
use crate::memory::{LINE, Place, Scratch};
use crate::pool::{Context, Phase};
use crate::simd::{LANES, Line, Simd, vectorized};
use crate::weights::{Format, LONGEST_BLOCK, Layout, Panels, UNIT};

/// Steps in a block of the depth, so that what many rows share of a panel stays in the nearest caches.
const STEPS: usize = 256;
/// Up to this many rows read encoded weights as they lie, one row after another.
const FEW_ROWS: usize = 2;
const MOST_ROWS: usize = 144;
const MOST_PANELS: usize = 16;
/// The fewest multiplications that are worth handing to another thread.
const LEAST_WORK: usize = 1 << 13;

/// Rows of words, read where they lie.
#[derive(Clone)]
pub(crate) struct Words {
    place: Place,
    rows: Affine,
    /// The segments of each block of the depth.
    blocks: Vec<Vec<Segment>>,
}

impl Words {
    /// The inner axis of `within`, the map of one row, must be contiguous.
    pub(crate) fn new(place: Place, rows: Affine, within: &Affine, layout: &Layout) -> Self {
        let steps = match layout {
            Layout::Coded(format) => STEPS.next_multiple_of(format.units * UNIT),
            Layout::Dense(_) if rows.len() <= FEW_ROWS => within.len(),
            Layout::Dense(_) => within.len().div_ceil((within.len() + STEPS / 2).div_euclid(STEPS).max(1)),
        };
        let segments = |block: Range<usize>| {
            let mut segments = Vec::new();
            within.pieces(block.start, block.len(), |start, len| segments.push(Segment { start, len }));
            segments
        };
        Self { place, rows, blocks: parts(0..within.len(), steps).map(segments).collect() }
    }
}

pub(crate) enum Left {
    Words(Words),
    /// The units of each row.
    Quantized(Place, usize),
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

/// Products of one shape whose results meet in an epilogue.
pub(crate) struct Branch {
    pub(crate) products: Vec<Factors>,
    pub(crate) columns: usize,
    pub(crate) sink: Sink,
}

pub(crate) struct Product {
    /// Each with its panels, cut into blocks.
    branches: Vec<(Branch, Cut)>,
    batches: usize,
    rows: Cut,
    column_blocks: usize,
    /// Whether neighbouring tasks share their panels, and not their rows.
    by_columns: bool,
}

/// What one task computes.
struct Block<'a> {
    /// Counted through all batches.
    rows: Range<usize>,
    panels: Range<usize>,
    /// The bytes of those panels and of all after them.
    right: &'a [u8],
    panel_bytes: usize,
}

impl Product {
    pub(crate) fn new(branches: Vec<Branch>, [batches, rows, depth]: [usize; 3], threads: usize) -> Self {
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
                let turns = tasks.div_ceil(threads) as f64 + if threads > 1 { 0.3 } else { 0.0 };
                (turns * (height.min(rows) as f64 + 6.0) * (width + 0.3) * narrow) as u64
            };
            let heights =
                (rows.div_ceil(MOST_ROWS)..).take(4 * threads).map(|count| rows.div_ceil(count).next_multiple_of(6));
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
        Self { branches, batches, rows: Cut::by(rows, each_row), column_blocks, by_columns: all_panels * LANES > rows }
    }
}

impl Phase for Product {
    fn tasks(&self) -> usize {
        self.batches * self.rows.tasks() * self.column_blocks
    }

    fn run(&self, task: usize, cx: Context<'_>, mut scratch: Scratch<'_>) {
        let (down, across) = (self.rows.tasks(), self.column_blocks);
        let (batch, task) = (task / (down * across), task % (down * across));
        let (row, mut column) =
            if self.by_columns { (task % down, task / down) } else { (task / across, task % across) };
        let holds_it =
            |(_, panels): &&(Branch, Cut)| column.checked_sub(panels.tasks()).map(|rest| column = rest).is_none();
        let (branch, cut) = self.branches.iter().find(holds_it).expect("every task has a branch");
        let (rows, panels, first_row) = (self.rows.range(row), cut.range(column), batch * self.rows.count);
        let rows = first_row + rows.start..first_row + rows.end;

        let mut held = [Resident::default(); 2];
        for (Factors { left, right }, held) in branch.products.iter().zip(&mut held) {
            let (lines, panel_bytes) = (scratch.take(rows.len() * panels.len()), right.panel_bytes);
            let bytes = &cx.memory.at(right.place).whole()[(batch * cut.count + panels.start) * panel_bytes..];
            let block = Block { rows: rows.clone(), panels: panels.clone(), right: bytes, panel_bytes };
            match (left, &right.layout) {
                (Left::Quantized(place, units), Layout::Coded(format)) => {
                    block.coded(cast_slice(cx.memory.at(*place).whole()), *units, format, lines, cx, scratch.rest())
                }
                (Left::Words(words), layout) => block.dense(words, layout, lines, cx, scratch.rest()),
                (Left::Bytes { words, facts, wide, depth }, layout) => {
                    let facts = &cast_slice(cx.memory.at(*facts).whole())[rows.clone()];
                    block.dense(words, layout, lines, cx, scratch.rest());
                    block.restore_offsets(facts, lines, cx);
                    for (i, _) in facts.iter().enumerate().filter(|(_, facts)| facts.fits == 0) {
                        let sums = cast_slice_mut(&mut lines[i * panels.len()..][..panels.len()]);
                        let columns = panels.start * LANES..branch.columns;
                        wide_row(wide, *depth, rows.start + i, columns.zip(sums), cx, scratch.rest());
                    }
                }
                _ => unreachable!("only encoded weights take rounded rows"),
            }
            *held = Resident { bytes: cast_slice(lines), pitch: panels.len() * LINE };
        }
        let (first, starts) = (panels.start * LANES, scratch.take(rows.len()));
        starts.iter_mut().zip(rows).for_each(|(start, row)| *start = row * branch.columns + first);
        let len = branch.columns.min(panels.end * LANES) - first;
        branch.sink.finish(cx, starts, len, &held[..branch.products.len()], scratch);
    }
}

impl Block<'_> {
    fn dense(&self, words: &Words, layout: &Layout, lines: &mut [Line], cx: Context<'_>, mut scratch: Scratch<'_>) {
        let (rows, count, mut done) = (scratch.take(self.rows.len()), self.panels.len(), 0);
        rows.iter_mut().zip(self.rows.clone()).for_each(|(start, row)| *start = words.rows.at(row) as usize);
        let left = cx.memory.at(words.place).whole().as_chunks().0;
        for (number, segments) in words.blocks.iter().enumerate() {
            let (steps, mut scratch) = (segments.iter().map(|segment| segment.len).sum::<usize>(), scratch.rest());
            let (element, right, panel_bytes, next) = match layout {
                Layout::Dense(element) => {
                    let (size, is_last) = (element.step_bytes(), number + 1 == words.blocks.len());
                    let next = if is_last { count * self.panel_bytes - done * size } else { steps * size };
                    (*element, &self.right[done * size..], self.panel_bytes, next as isize)
                }
                Layout::Coded(format) => {
                    let (units, floats) = (scratch.take(steps / UNIT), scratch.take::<Line>(count * steps));
                    for (panel, floats) in floats.chunks_mut(steps).enumerate() {
                        self.unpack(format, panel, done / UNIT, units, cx);
                        coded::decode(cx.level, format, units, floats);
                    }
                    (Element::F32, cast_slice(floats), steps * LINE, 0)
                }
            };
            let block = dense::Block { left, rows, segments, right, panel_bytes, next };
            dense::multiply(
                cx.level,
                element,
                &block,
                &mut Sums { lines, pitch: count, panels: count, fresh: done == 0 },
            );
            done += steps;
        }
    }

    /// Whole blocks of one of the panels, from the unit `first` on.
    fn unpack(&self, format: &Format, panel: usize, first: usize, out: &mut [Unpacked], cx: Context<'_>) {
        let bytes = |units: usize| units / format.units * format.block_bytes();
        coded::unpack(
            cx.level,
            format,
            &self.right[panel * self.panel_bytes + bytes(first)..][..bytes(out.len())],
            out,
        );
    }

    fn coded(
        &self,
        left: &[Quantized],
        units: usize,
        format: &Format,
        lines: &mut [Line],
        cx: Context<'_>,
        mut scratch: Scratch<'_>,
    ) {
        let (left, pitch, rows) = (&left[self.rows.start * units..], self.panels.len(), self.rows.len());
        if rows <= FEW_ROWS {
            for (panel, bytes) in self.right.chunks(self.panel_bytes).take(pitch).enumerate() {
                for (row, left) in left.chunks(units).take(rows).enumerate() {
                    lines[row * pitch + panel] = coded::multiply_row(cx.level, format, left, bytes);
                }
            }
            return;
        }
        let most = LONGEST_BLOCK / UNIT / format.units * format.units;
        let room = scratch.take(2 * most);
        for part in parts(0..units, most) {
            for pair in parts(0..pitch, 2) {
                for (panel, out) in pair.clone().zip(room.chunks_mut(part.len())) {
                    self.unpack(format, panel, part.start, out, cx);
                }
                let block =
                    coded::Block { left: &left[part.start..], pitch: units, rows, right: room, units: part.len() };
                let mut sums =
                    Sums { lines: &mut lines[pair.start..], pitch, panels: pair.len(), fresh: part.start == 0 };
                coded::multiply(cx.level, format, &block, &mut sums);
            }
        }
    }

    /// Adds what the offsets of the rows and of the columns contribute.
    fn restore_offsets(&self, facts: &[RowFacts], lines: &mut [Line], cx: Context<'_>) {
        vectorized!(cx.level, |s| {
            for (panel, bytes) in self.right.chunks(self.panel_bytes).take(self.panels.len()).enumerate() {
                let [sums, offsets]: [Line; 2] = bytemuck::pod_read_unaligned(&bytes[bytes.len() - 2 * LINE..]);
                for (facts, line) in facts.iter().zip(lines[panel..].iter_mut().step_by(self.panels.len())) {
                    let of_row = s.mul_ints(s.splat(facts.offset as u32), cast(sums));
                    let of_columns = s.mul_ints(s.splat(facts.sum as u32), cast(offsets));
                    *line = cast(s.add_ints(cast(*line), s.add_ints(of_row, of_columns)));
                }
            }
        })
    }
}

/// Results of one row from the operands as i32.
fn wide_row<'a>(
    [left, right]: &[Source; 2],
    depth: usize,
    row: usize,
    sums: impl Iterator<Item = (usize, &'a mut i32)>,
    cx: Context<'_>,
    mut scratch: Scratch<'_>,
) {
    let [a, b] = [(); 2].map(|()| scratch.take::<i32>(CHUNK));
    for (column, sum) in sums {
        *sum = 0;
        for part in parts(0..depth, CHUNK) {
            let (a, b) = (&mut a[..part.len()], &mut b[..part.len()]);
            left.read_all(cx, row * depth + part.start, cast_slice_mut(a), scratch.rest());
            right.read_all(cx, column * depth + part.start, cast_slice_mut(b), scratch.rest());
            *sum = a.iter().zip(b).fold(*sum, |sum, (a, b)| sum.wrapping_add(a.wrapping_mul(*b)));
        }
    }
}
