//! Codes from a codebook. After its coarse factors, a block has the words of all its indices. A unit has a word of signs
//! in place of its codes, or nothing. A vector is a word of nibbles, which stand for up to sixteen levels.

use flowg_compile::{Vectors, distinct};
use flowg_ir::Codec;

#[derive(Debug)]
pub(crate) struct Lookup {
    pub(crate) vectors: Vectors,
    /// Each vector's first quad in the low nibbles of its bytes, and its second, if any, in the high ones.
    pub(crate) entries: Vec<u32>,
    /// The byte below 128 that each nibble stands for. With signs, the top bit of a nibble negates.
    pub(super) levels: [u8; 16],
    /// The byte that stands for 0.
    pub(super) zero: f32,
}

impl Lookup {
    pub(super) fn new(codec: &Codec) -> Option<Self> {
        let vectors = Vectors::of(codec)?;
        let known = distinct(&vectors.entries);
        let count = if vectors.has_signs() { 8 } else { 16 };
        let sign = |nibble: usize| if nibble < count { 1 } else { -1 };
        let levels: [i32; 16] =
            std::array::from_fn(|nibble| sign(nibble) * i32::from(known[nibble % count % known.len()]));
        let least = levels.into_iter().min()?;
        if known.len() > count || levels.iter().any(|level| level - least > 127) {
            return None;
        }
        let nibble =
            |(i, x): (usize, &i8)| (known.partition_point(|level| level < x) as u32) << (i % 4 * 8 + i / 4 * 4);
        let entries =
            vectors.entries.chunks(vectors.length).map(|vector| vector.iter().enumerate().map(nibble).sum()).collect();
        Some(Self { vectors, entries, levels: levels.map(|level| (level - least) as u8), zero: -least as f32 })
    }

    /// A unit's word of signs, from a bit for each element. Shifted up by `3 - j`, it has those of the `j`-th eight
    /// elements at the tops of their nibbles.
    pub(super) fn interleave(signs: u32) -> u32 {
        let in_bytes = |quad: u32| ((signs >> (4 * quad) & 15) * 0x0020_4081) & 0x0101_0101;
        (0..8).map(|quad| in_bytes(quad) << (quad % 2 * 4 + quad / 2)).sum()
    }
}
