//! Moves a matrix from its file's layout to the device's, a tile at a time.
//!
//! A codec's blocks are repacked by a little program derived from where each bit comes from. It works on the same block
//! of all 16 rows at once, which the host's compiler turns into vector code. With a codebook, the words of a block's
//! signs and indices follow its own.

use flowg_ir::Field;

use super::Vectors;
use super::layout::{Coded, Format, Layout, Plane, QUAD_ORDER, TILE, UNIT};

const ROWS: usize = TILE as usize;

pub(super) struct Repacker {
    layout: Layout,
    /// Every word that a block becomes; empty for dense weights.
    program: Vec<Word>,
}

struct Word {
    plane: Plane,
    /// Which of the block's entries in that plane.
    entry: u32,
    /// Bytes from the entry's start.
    offset: u32,
    moves: Vec<Move>,
}

/// Bits that come from one word of the block by one shift.
struct Move {
    source: usize,
    /// To the right; negative for left.
    shift: i32,
    mask: u32,
}

/// Where in its block a bit of a field's `index`-th value lies.
fn source_bit(field: &Field, index: u32, mut bit: u32) -> Option<u32> {
    field.pieces().iter().find_map(|piece| {
        let found = (bit < piece.width()).then(|| piece.at()[index as usize] + bit);
        bit = bit.saturating_sub(piece.width());
        found
    })
}

fn moves(source: impl Fn(u32) -> Option<u32>) -> Vec<Move> {
    let mut moves: Vec<Move> = Vec::new();
    for (bit, from) in (0..32).filter_map(|bit| Some((bit, source(bit)?))) {
        let (source, shift) = (from as usize / 32, from as i32 % 32 - bit as i32);
        match moves.iter_mut().find(|known| (known.source, known.shift) == (source, shift)) {
            Some(known) => known.mask |= 1 << bit,
            None => moves.push(Move { source, shift, mask: 1 << bit }),
        }
    }
    moves
}

/// Where a bit of a unit's signs and indices lies, among those of its block.
fn vector_bit(vectors: &Vectors, unit: u32, bit: u32) -> Option<u32> {
    let bits = UNIT / vectors.length as u32 * vectors.width;
    match bit.checked_sub(if vectors.has_signs() { UNIT } else { 0 }) {
        None => Some(UNIT * unit + 4 * (bit % 8) + QUAD_ORDER[bit as usize / 8]),
        Some(bit) => (bit < bits).then_some(32 * vectors.sign_words() as u32 + unit * bits + bit),
    }
}

fn program(coded: &Coded, planes: &[Plane]) -> Vec<Word> {
    let (codec, fields) = (&coded.codec, coded.fields());
    let block = codec.block() as u32;
    let mut program = Vec::new();
    for unit in 0..block / UNIT {
        let mut places =
            planes.iter().flat_map(|&plane| (0..plane.bytes).step_by(4).map(move |offset| (plane, offset)));
        for slice in &coded.slices {
            for (word, (plane, offset)) in (0..slice.width).zip(&mut places) {
                let moves = moves(|bit| {
                    let quad = (8 * word + bit % 8) / slice.width;
                    let element = UNIT * unit + 4 * quad + QUAD_ORDER[bit as usize / 8];
                    source_bit(codec.code(), element, slice.low + bit % slice.width)
                });
                program.push(Word { plane, entry: unit, offset, moves });
            }
        }
        let (code_planes, record_planes) = planes.split_at(planes.len() - coded.records.len());
        if let Some(lookup) = &coded.lookup {
            let (own_bits, mut first) = (32 * codec.bytes().div_ceil(4) as u32, 0);
            for (plane, offset) in places.take(code_planes.iter().map(|plane| plane.bytes.div_ceil(4) as usize).sum()) {
                let moves = moves(|bit| Some(own_bits + vector_bit(&lookup.vectors, unit, first + bit)?));
                program.push(Word { plane, entry: unit, offset, moves });
                first += 8 * plane.bytes.min(4);
            }
        }
        for (slots, &plane) in coded.records.iter().zip(record_planes).filter(|(_, plane)| unit % plane.span == 0) {
            for offset in (0..plane.bytes).step_by(4) {
                let moves = moves(|bit| {
                    slots.iter().find_map(|slot| {
                        let field = fields[slot.field];
                        let index = (UNIT * unit + 16 * slot.halves[0]) / (block / field.count() as u32);
                        source_bit(field, index, (8 * offset + bit).checked_sub(slot.bit)?)
                    })
                });
                program.push(Word { plane, entry: unit / plane.span, offset, moves });
            }
        }
    }
    program
}

impl Repacker {
    pub(super) fn new(layout: Layout) -> Self {
        let program = match &layout.format {
            Format::Dense(_) => vec![],
            Format::Coded(coded) => program(coded, &layout.planes),
        };
        Self { layout, program }
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Bytes of the source that make one tile.
    pub(super) fn source_bytes(&self) -> usize {
        let columns = self.layout.columns as usize;
        ROWS * match &self.layout.format {
            Format::Dense(_) if self.layout.halved => columns * 4,
            Format::Dense(dtype) => columns * dtype.bytes(),
            Format::Coded(coded) => columns / coded.codec.block() * coded.codec.bytes(),
        }
    }

    /// Writes what the bytes from `offset` on have of the codebook, and gives those that come before it.
    pub(super) fn book<'a>(&self, offset: u64, out: &'a mut [u8]) -> &'a mut [u8] {
        let Some(book) = self.layout.book() else { return out };
        let start = self.layout.book_start();
        let (tiles, rest) = out.split_at_mut(start.saturating_sub(offset).min(out.len() as u64) as usize);
        let bytes = book.words.iter().flat_map(|word| word.to_le_bytes()).skip(offset.saturating_sub(start) as usize);
        rest.iter_mut().zip(bytes).for_each(|(out, byte)| *out = byte);
        tiles
    }

    /// Writes all of `tile` from up to 16 rows.
    pub(super) fn tile(&self, source: &[u8], tile: &mut [u8]) {
        let halves: Vec<u8>;
        let (mut source, mut row_bytes) = (source, self.source_bytes() / ROWS);
        if self.layout.halved {
            let floats = source.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
            halves = floats.flat_map(|x| half::f16::from_f32(x).to_le_bytes()).collect();
            (source, row_bytes) = (&halves, row_bytes / 2);
        }
        let rows: Vec<&[u8]> = source.chunks(row_bytes).collect();
        match &self.layout.format {
            Format::Dense(_) => self.dense(&rows, tile),
            Format::Coded(coded) => self.coded(coded, &rows, tile),
        }
    }

    fn dense(&self, rows: &[&[u8]], tile: &mut [u8]) {
        let (planes, units) = (self.layout.planes.len(), self.layout.units() as usize);
        for (number, entries) in tile.as_chunks_mut::<16>().0.chunks_exact_mut(ROWS).enumerate() {
            let from = 16 * (number % units * planes + number / units);
            for (row, entry) in entries.iter_mut().enumerate() {
                let rest = rows.get(row).and_then(|row| row.get(from..)).unwrap_or_default();
                *entry = rest.first_chunk().copied().unwrap_or_else(|| padded(rest));
            }
        }
    }

    fn coded(&self, coded: &Coded, rows: &[&[u8]], tile: &mut [u8]) {
        let (bytes, units) = (coded.codec.bytes(), coded.codec.block() / UNIT as usize);
        let vectors = coded.lookup.as_ref().map(|lookup| &*lookup.vectors);
        let mut derived = vec![0; vectors.map_or(0, |vectors| vectors.sign_words() + vectors.index_words())];
        let mut words = vec![[0u32; ROWS]; bytes.div_ceil(4) + derived.len()];
        for block in 0..self.layout.units() as usize / units {
            for (lane, row) in rows.iter().enumerate() {
                let (whole, rest) = row[block * bytes..][..bytes].as_chunks();
                words.iter_mut().zip(whole).for_each(|(word, bytes)| word[lane] = u32::from_le_bytes(*bytes));
                if !rest.is_empty() {
                    words[whole.len()][lane] = rest.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
                }
                if let Some(vectors) = vectors {
                    vectors.signs(&row[block * bytes..], &mut derived);
                    vectors.indices(&row[block * bytes..], &mut derived[vectors.sign_words()..]);
                    words[bytes.div_ceil(4)..].iter_mut().zip(&derived).for_each(|(word, &own)| word[lane] = own);
                }
            }
            for word in &self.program {
                let mut result = [0u32; ROWS];
                for step in &word.moves {
                    let (source, right, left) = (&words[step.source], step.shift.max(0), (-step.shift).max(0));
                    for row in 0..ROWS {
                        result[row] |= (source[row] >> right << left) & step.mask;
                    }
                }
                let size = word.plane.bytes as usize;
                let entry = block * units / word.plane.span as usize + word.entry as usize;
                let entries = &mut tile[word.plane.start as usize + entry * ROWS * size..][..ROWS * size];
                match size {
                    1 => put::<1, 1>(entries, 0, result),
                    2 => put::<2, 2>(entries, 0, result),
                    4 => put::<4, 4>(entries, 0, result),
                    8 => put::<8, 4>(entries, word.offset as usize, result),
                    _ => put::<16, 4>(entries, word.offset as usize, result),
                }
            }
        }
    }
}

fn put<const ENTRY: usize, const BYTES: usize>(entries: &mut [u8], offset: usize, words: [u32; ROWS]) {
    for (entry, word) in entries.as_chunks_mut::<ENTRY>().0.iter_mut().zip(words) {
        entry[offset..offset + BYTES].copy_from_slice(&word.to_le_bytes()[..BYTES]);
    }
}

fn padded(bytes: &[u8]) -> [u8; 16] {
    std::array::from_fn(|i| bytes.get(i).copied().unwrap_or(0))
}
