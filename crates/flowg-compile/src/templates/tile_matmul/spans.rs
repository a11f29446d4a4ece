//! A span of 16 rows of packed weights, as one subgroup copies it to workgroup memory and its lanes read it there.
//!
//! The planes follow one another, the largest first, so that each copy is a whole vector from its neighbour's side.

use crate::kernel::{Index, Shared, Val};
use crate::templates::packed::Packed;
use crate::weights::{Layout, Plane, TILE};

/// The vectors that a plane has in a span.
fn vectors(plane: &Plane) -> u32 {
    plane.bytes * 4u32.div_ceil(plane.span)
}

/// The copies that each of 32 lanes makes for a span.
pub(super) fn rounds(layout: &Layout) -> u32 {
    layout.planes.iter().map(vectors).sum::<u32>().div_ceil(32)
}

/// The vector at which each plane starts.
fn starts(layout: &Layout) -> Vec<u32> {
    let rank = |number: usize| (std::cmp::Reverse(vectors(&layout.planes[number])), number);
    let earlier = |number| (0..layout.planes.len()).filter(move |&other| rank(other) < rank(number));
    (0..layout.planes.len()).map(|number| earlier(number).map(|other| vectors(&layout.planes[other])).sum()).collect()
}

/// Whether a plane fills whole rounds, in which the four units of a row would share their banks.
fn is_swizzled(plane: &Plane) -> bool {
    vectors(plane) >= 32
}

/// Where a vector of such a plane lies among the plane's.
fn swizzle<'k>(plane: &Plane, vector: Index<'k>) -> Index<'k> {
    let (unit, within) = vector.div_rem(vectors(plane) / 4);
    unit * (vectors(plane) / 4) + within / 8 * 8 + ((within % 8).val() ^ (unit * 2).val()).below(8)
}

/// A place for a span.
#[derive(Clone, Copy)]
pub(super) struct Span<'k> {
    pub(super) matrix: Packed<'k>,
    pub(super) array: Shared<'k>,
    pub(super) origin: Index<'k>,
}

impl<'k> Span<'k> {
    /// Starts a lane's copies of the span `number` of the rows from `first_row` on. Zeros arrive unless it `exists`.
    pub(super) fn request(self, first_row: Index<'k>, number: Index<'k>, exists: Val<'k>, lane: Index<'k>) {
        let (Packed { k, layout, buffer, .. }, starts) = (self.matrix, starts(self.matrix.layout));
        let tile = self.matrix.safe_row(first_row) / TILE * (layout.tile_bytes / 16);
        for first in (0..rounds(layout)).map(|round| 32 * round) {
            let (mut from, mut to, mut end) = (None, lane + first, first);
            for (plane, &start) in layout.planes.iter().zip(&starts) {
                if start >= first + 32 || start + vectors(plane) <= first {
                    continue;
                }
                // For the lanes of earlier planes this wraps.
                let vector = (lane + first).val() - start;
                let own = (tile + number * 4 / plane.span * plane.bytes + plane.start / 16).val() + vector;
                from = Some(from.map_or(own, |others| vector.lt(vectors(plane)).select(own, others)));
                if is_swizzled(plane) {
                    to = swizzle(plane, lane + (first - start)) + start;
                }
                end = end.max(start + vectors(plane));
            }
            let words = k.load(buffer, 4, from.expect("a round has a plane").index());
            self.array.start_copy_if(exists & (lane + first).lt(end), self.origin + to, words);
        }
    }

    /// The [entries](Packed::entries) of one of the 16 rows and one of the four units.
    pub(super) fn entries(self, row: Index<'k>, unit: Index<'k>) -> Vec<Val<'k>> {
        let read = |(plane, start): (&Plane, u32)| {
            let (vector, byte) = ((unit / plane.span * TILE + row) * plane.bytes).div_rem(16);
            let vector = self.origin + start + if is_swizzled(plane) { swizzle(plane, vector) } else { vector };
            let words = plane.bytes.div_ceil(4);
            self.array.words(words, vector * (4 / words) + byte / (4 * words))
        };
        self.matrix.layout.planes.iter().zip(starts(self.matrix.layout)).map(read).collect()
    }
}
