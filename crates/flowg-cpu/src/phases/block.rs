//! The block of a matmul that one task computes, in parts of its depth.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::operand::RowFacts;
use super::parts;
use crate::expr::{Affine, CHUNK, Source};
use crate::kernels::ahead::Ahead;
use crate::kernels::coded::{self, Quantized, Unpacked};
use crate::kernels::dense::{self, Element, Segment, Sums};
use crate::kernels::library;
use crate::memory::{LINE, Place, Scratch};
use crate::pool::Context;
use crate::simd::blas::Blas;
use crate::simd::{Line, Simd, vectorized};
use crate::weights::{Format, LONGEST_BLOCK, Layout, UNIT};

/// Steps in a part of the depth, so that what many rows share of a panel stays in the nearest caches.
const STEPS: usize = 256;
/// Up to this many rows read weights as they lie, from end to end.
pub(crate) const FEW_ROWS: usize = 2;
/// The most cache lines that one part asks for in advance.
const MOST_AHEAD: usize = 8192;

/// Rows of words, read where they lie.
#[derive(Clone)]
pub(crate) struct Words {
    place: Place,
    rows: Affine,
    /// The segments of each part of the depth.
    blocks: Vec<Vec<Segment>>,
    /// What multiplies them, if not the kernels.
    pub(crate) library: Option<Blas>,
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
        Self { place, rows, blocks: parts(0..within.len(), steps).map(segments).collect(), library: None }
    }
}

#[derive(Clone)]
pub(super) struct Block<'a> {
    /// Counted through all batches.
    pub(super) rows: Range<usize>,
    pub(super) panels: usize,
    /// The bytes of those panels and of all after them.
    pub(super) right: &'a [u8],
    pub(super) panel_bytes: usize,
    /// Whether the block before it had other rows, and other panels: then they are far away.
    pub(super) new_rows: bool,
    pub(super) new_panels: bool,
}

/// What comes after a block's last part.
pub(super) type Later<'a> = &'a dyn Fn(&mut Ahead<'_>);

impl Block<'_> {
    fn want_panels(&self, bytes: Range<usize>, ahead: &mut Ahead<'_>) {
        for panel in (0..self.panels).filter(|_| self.new_panels) {
            ahead.add(self.right.as_ptr().addr() + panel * self.panel_bytes + bytes.start, bytes.len());
        }
    }

    /// Adds what a part of [`Block::dense`] reads from far away. It starts at step `first`.
    pub(super) fn want_dense(
        &self,
        words: &Words,
        layout: &Layout,
        [part, first]: [usize; 2],
        cx: Context<'_>,
        ahead: &mut Ahead<'_>,
    ) {
        let (segments, left) = (&words.blocks[part], cx.memory.at(words.place).address());
        if let Layout::Dense(element) = layout {
            let steps: usize = segments.iter().map(|segment| segment.len).sum();
            self.want_panels(first * element.step_bytes()..(first + steps) * element.step_bytes(), ahead);
        }
        // Windows overlap, so most of theirs is near already.
        if let ([segment], true) = (&segments[..], self.new_rows) {
            let stride = words.rows.inner().stride;
            words.rows.pieces(self.rows.start, self.rows.len(), |at, len| {
                let starts = (0..len as isize).map(|i| at.wrapping_add_signed(i * stride) + segment.start);
                starts.for_each(|start| ahead.add(left + 4 * start, 4 * segment.len));
            });
        }
    }

    pub(super) fn dense(
        &self,
        words: &Words,
        layout: &Layout,
        lines: &mut [Line],
        later: Later<'_>,
        cx: Context<'_>,
        scratch: Scratch<'_>,
    ) {
        self.dense_rows(words, self.rows.clone(), layout, lines, later, (cx, scratch));
    }

    /// The same for as many rows from anywhere.
    pub(super) fn dense_rows(
        &self,
        words: &Words,
        chosen: impl Iterator<Item = usize>,
        layout: &Layout,
        lines: &mut [Line],
        later: Later<'_>,
        (cx, mut scratch): (Context<'_>, Scratch<'_>),
    ) {
        let (rows, room, mut done) = (scratch.take(self.rows.len()), scratch.take(MOST_AHEAD), 0);
        rows.iter_mut().zip(chosen).for_each(|(start, row)| *start = words.rows.at(row) as usize);
        let left = cx.memory.at(words.place).whole().as_chunks().0;
        for (number, segments) in words.blocks.iter().enumerate() {
            let (steps, mut scratch) = (segments.iter().map(|segment| segment.len).sum::<usize>(), scratch.rest());
            let (element, right, panel_bytes) = match layout {
                Layout::Dense(element) => (*element, &self.right[done * element.step_bytes()..], self.panel_bytes),
                Layout::Coded(format) => {
                    let (units, floats) = (scratch.take(steps / UNIT), scratch.take::<Line>(self.panels * steps));
                    for (panel, floats) in floats.chunks_mut(steps).enumerate() {
                        self.unpack(format, panel, done / UNIT, units, cx);
                        coded::decode(cx.level, format, units, floats);
                    }
                    (Element::F32, cast_slice(floats), steps * LINE)
                }
            };
            let mut ahead = Ahead::new(room);
            if number + 1 < words.blocks.len() {
                self.want_dense(words, layout, [number + 1, done + steps], cx, &mut ahead);
            } else if rows.len() > FEW_ROWS {
                later(&mut ahead);
            }
            let ahead = ahead.over(dense::iterations(cx.level, rows.len(), self.panels, steps));
            let block = dense::Block { left, rows, segments, right, panel_bytes };
            let sums = &mut Sums { ahead, ..Sums::new(lines, self.panels, done == 0) };
            match words.library {
                Some(blas) => library::multiply(
                    blas,
                    &block,
                    scratch.take(rows.len() * steps),
                    scratch.take(self.panels * steps),
                    sums,
                ),
                None => dense::multiply(cx.level, element, &block, sums),
            }
            done += steps;
        }
    }

    /// Multiplies as many of the first rows of bytes as the processor's matrix tiles take, and tells how many.
    pub(super) fn in_tiles(&self, words: &Words, lines: &mut [Line], cx: Context<'_>) -> usize {
        let steps = self.panel_bytes / LINE - 2;
        let left = &cx.memory.at(words.place).whole()[4 * steps * self.rows.start..4 * steps * self.rows.end];
        dense::multiply_in_tiles(
            cx.level,
            left,
            steps,
            (self.right, self.panel_bytes),
            &mut Sums::new(lines, self.panels, true),
        )
    }

    /// Whole blocks of one of the panels, from the unit `first` on.
    fn unpack(&self, format: &Format, panel: usize, first: usize, out: &mut [Unpacked], cx: Context<'_>) {
        let blocks = &self.right[panel * self.panel_bytes + format.bytes(first)..][..format.bytes(out.len())];
        coded::unpack(cx.level, format, blocks, out);
    }

    /// For few rows. Unless it `reads_on`, this thread has no use for the panels after the block's.
    pub(super) fn row_by_row(
        &self,
        left: &[Quantized],
        format: &Format,
        lines: &mut [Line],
        reads_on: bool,
        cx: Context<'_>,
    ) {
        let units = self.panel_bytes / format.block_bytes() * format.units;
        let limit =
            self.right.as_ptr().addr() + if reads_on { self.right.len() } else { self.panels * self.panel_bytes } - 1;
        for (panel, bytes) in self.right.chunks(self.panel_bytes).take(self.panels).enumerate() {
            for (i, row) in self.rows.clone().enumerate() {
                lines[i * self.panels + panel] =
                    coded::multiply_row(cx.level, format, &left[row * units..][..units], bytes, limit);
            }
        }
    }

    /// Adds what the first part of [`Block::coded`] reads of the panels.
    pub(super) fn want_coded(&self, format: &Format, ahead: &mut Ahead<'_>) {
        self.want_panels(0..format.bytes(LONGEST_BLOCK / UNIT).min(self.panel_bytes), ahead);
    }

    pub(super) fn coded(
        &self,
        left: &[Quantized],
        format: &Format,
        lines: &mut [Line],
        later: Later<'_>,
        cx: Context<'_>,
        mut scratch: Scratch<'_>,
    ) {
        let (units, most) = (
            self.panel_bytes / format.block_bytes() * format.units,
            LONGEST_BLOCK / UNIT / format.units * format.units,
        );
        let (left, rows, most) = (&left[self.rows.start * units..], self.rows.len(), most.min(units));
        // A short last part would cost as much to start as a whole one.
        let most = units.div_ceil((units + most / 2) / most).next_multiple_of(format.units);
        let (right, room) = (scratch.take(2 * most), scratch.take(MOST_AHEAD));
        for part in parts(0..units, most) {
            let mut ahead = Ahead::new(room);
            if part.end < units {
                self.want_panels(format.bytes(part.end)..format.bytes(units.min(part.end + most)), &mut ahead);
            } else {
                later(&mut ahead);
            }
            let tiles = if cx.level.is_wide() {
                rows.div_ceil(6) * self.panels.div_ceil(2)
            } else {
                rows.div_ceil(4) * self.panels
            };
            let mut ahead = ahead.over(tiles * part.len());
            for pair in parts(0..self.panels, 2) {
                for (panel, out) in pair.clone().zip(right.chunks_mut(part.len())) {
                    self.unpack(format, panel, part.start, out, cx);
                }
                let block = coded::Block { left: &left[part.start..], pitch: units, rows, right, units: part.len() };
                let (lines, fresh) = (&mut lines[pair.start..], part.start == 0);
                let mut sums = Sums { lines, pitch: self.panels, panels: pair.len(), fresh, ahead };
                coded::multiply(cx.level, format, &block, &mut sums);
                ahead = sums.ahead;
            }
        }
    }

    /// Adds what the offsets of the rows and of the columns contribute.
    pub(super) fn restore_offsets(&self, facts: &[RowFacts], lines: &mut [Line], cx: Context<'_>) {
        vectorized!(cx.level, |s| {
            for (panel, bytes) in self.right.chunks(self.panel_bytes).take(self.panels).enumerate() {
                let [sums, offsets]: [Line; 2] = bytemuck::pod_read_unaligned(&bytes[bytes.len() - 2 * LINE..]);
                for (facts, line) in facts.iter().zip(lines[panel..].iter_mut().step_by(self.panels)) {
                    let of_row = s.mul_ints(s.splat(facts.offset as u32), cast(sums));
                    let of_columns = s.mul_ints(s.splat(facts.sum as u32), cast(offsets));
                    *line = cast(s.add_ints(cast(*line), s.add_ints(of_row, of_columns)));
                }
            }
        })
    }
}

/// Results of one row from the operands as i32.
pub(super) fn wide_row<'a>(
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
