//! Turns the indices and signs of weights with a codebook into codes of four bits.

use bytemuck::cast;

use super::coded::take;
use crate::simd::{Line, Simd};
use crate::weights::Lookup;

/// Takes the indices of a block, and gives their vectors.
#[inline(always)]
pub(super) fn look_up_block<S: Simd>(s: S, lookup: &Lookup, bytes: &mut &[u8], vectors: &mut [Line]) {
    let (width, (words, rest)) = (lookup.vectors.width as usize, bytes.split_at(64 * lookup.vectors.index_words()));
    let words = words.as_chunks::<64>().0;
    for (number, vector) in vectors.iter_mut().enumerate() {
        let (word, bit) = (number * width / 32, number * width % 32);
        let mut index = s.shift(cast(words[word]), -(bit as i32));
        if bit + width > 32 {
            index = s.or(index, s.shift(cast(words[word + 1]), (32 - bit) as i32));
        }
        *vector = cast(s.and(index, s.splat((1 << width) - 1)));
    }
    // One at a time: a gather instruction is no faster.
    let last = lookup.entries.len().checked_sub(1).expect("a codebook has entries");
    for vector in vectors {
        for lane in vector {
            *lane = lookup.entries[*lane as usize & last];
        }
    }
    *bytes = rest;
}

/// Takes the signs of a unit, and gives its codes as nibbles: two quads to a line.
#[inline(always)]
pub(super) fn signed_vectors<S: Simd>(
    s: S,
    lookup: &Lookup,
    bytes: &mut &[u8],
    vectors: &[Line],
    unit: usize,
) -> [[u8; 64]; 4] {
    let signs = if lookup.vectors.has_signs() { cast(*take::<64>(bytes)) } else { s.zero() };
    let mut lines = [[0; 64]; 4];
    for (j, line) in lines.iter_mut().enumerate() {
        let nibbles = match lookup.vectors.length {
            8 => cast(vectors[4 * unit + j]),
            _ => s.or(cast(vectors[8 * unit + 2 * j]), s.shift(cast(vectors[8 * unit + 2 * j + 1]), 4)),
        };
        *line = cast(s.or(nibbles, s.and(s.shift(signs, 3 - j as i32), s.splat(0x8888_8888))));
    }
    lines
}
