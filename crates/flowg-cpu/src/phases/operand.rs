//! The left operand of a matmul with integer weights, brought into bytes.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use super::fold::elements;
use super::{Cut, parts};
use crate::expr::{CHUNK, Run, Source};
use crate::kernels::coded::{Quantized, quantize};
use crate::memory::{Place, Scratch, Writer};
use crate::pool::{Context, Phase};
use crate::simd::vectorized;
use crate::weights::UNIT;

/// Rounds floats to [`Quantized`] units.
pub(crate) struct Quantize {
    pub(crate) source: Source,
    pub(crate) place: Place,
    pub(crate) units: Cut,
    pub(crate) by_halves: bool,
}

impl Phase for Quantize {
    fn tasks(&self) -> usize {
        self.units.tasks()
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let (room, size) = (scratch.take(4 * CHUNK), size_of::<Quantized>());
        for units in parts(self.units.range(task), CHUNK / UNIT) {
            let run = Run { start: units.start * UNIT, len: units.len() * UNIT };
            let out = writer.bytes(self.place, units.start * size, units.len() * size);
            quantize(
                cx.level,
                cast_slice(elements(&self.source, cx, run, room, scratch.rest())),
                self.by_halves,
                cast_slice_mut(out),
            );
        }
    }
}

/// What was taken off a row of integers to leave unsigned bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RowFacts {
    pub(crate) offset: i32,
    /// Of the row as it was.
    pub(crate) sum: i32,
    /// Zero if its integers lie too far apart.
    pub(crate) fits: u32,
}

/// Narrows rows of i32 without loss, wherever each spans no more than a byte does.
pub(crate) struct Narrow {
    pub(crate) source: Source,
    pub(crate) depth: usize,
    /// The words of each row.
    pub(crate) words: usize,
    pub(crate) place: Place,
    pub(crate) facts: Place,
    pub(crate) rows: Cut,
}

impl Phase for Narrow {
    fn tasks(&self) -> usize {
        self.rows.tasks()
    }

    fn scratch(&self) -> usize {
        4 * self.depth
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let (room, per_lane) = (scratch.take(4 * self.depth), cx.level.integers().1);
        for row in self.rows.range(task) {
            let run = Run { start: row * self.depth, len: self.depth };
            let values: &[i32] = cast_slice(self.source.borrow(cx.into(), &[run]).unwrap_or_else(|| {
                self.source.read_all(cx, run.start, room, scratch.rest());
                room
            }));
            let out = writer.bytes(self.place, 4 * row * self.words, 4 * self.words);
            let facts = vectorized!(cx.level, |_s| {
                let (mut low, mut high, mut sum) = (i32::MAX, i32::MIN, 0i32);
                for &x in values {
                    (low, high, sum) = (low.min(x), high.max(x), sum.wrapping_add(x));
                }
                // What follows the row in its last word meets weights of zero.
                if per_lane == 4 {
                    out.iter_mut().zip(values).for_each(|(out, x)| *out = x.wrapping_sub(low) as u8);
                } else {
                    let out = cast_slice_mut::<_, u16>(out);
                    out.iter_mut().zip(values).for_each(|(out, x)| *out = x.wrapping_sub(low) as u16);
                }
                RowFacts { offset: low, sum, fits: (high.abs_diff(low) <= 255).into() }
            });
            let size = size_of::<RowFacts>();
            writer.bytes(self.facts, row * size, size).copy_from_slice(bytemuck::bytes_of(&facts));
        }
    }
}
