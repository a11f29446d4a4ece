//! The layout of encoded weights, derived from the description of their codec.
//!
//! Sixteen rows make a *panel*, and each lane of a vector serves one of them. A panel is a sequence of the codec's
//! blocks. A block starts with its *coarse* scale and offset, and goes on with *units* of 32 columns. A unit has its
//! *fine* factors, signed bytes or halves, and then its codes. Those are cut into *slices* of 8, 4, 2 and 1 bits, so that a
//! shift and a mask give a *quad*: four columns of each row as bytes, ready for an integer dot product.

use std::sync::Arc;

use flowg_ir::{Codec, Field, FieldKind};
use half::f16;

use super::Lookup;
use crate::simd::LANES;

/// Columns in a unit.
pub(crate) const UNIT: usize = 32;
pub(crate) const QUADS: usize = UNIT / 4;
/// The most columns in a block.
pub(crate) const LONGEST_BLOCK: usize = 512;

/// The widths of the slices of a code, from its low bits up. A slice fills as many vectors as it is wide.
pub(crate) const fn slices(width: usize) -> [usize; 2] {
    let first = 1 << width.ilog2();
    [first, width - first]
}

#[derive(Clone, Debug)]
pub(crate) struct Format {
    /// Bits in a code: 1 to 6, or 8. With a codebook it is 0.
    pub(crate) width: usize,
    pub(crate) lookup: Option<Arc<Lookup>>,
    /// Whether the codes are E4M3 floats, which no integer dot product takes.
    pub(crate) floats: bool,
    /// A further factor of the scale, for a width of 0 or 1.
    pub(crate) step: f32,
    /// The bytes that codes of four bits stand for.
    pub(crate) table: Option<[u8; 16]>,
    /// The byte that stands for a weight of zero.
    pub(crate) zero: f32,
    /// Units in a block.
    pub(crate) units: usize,
    /// One for a scale alone, or two with an offset.
    pub(crate) terms: usize,
    /// For each term, whether its coarse factor is f32 and not f16.
    pub(crate) wide: [bool; 2],
    pub(crate) fine: Fine,
    /// Whether each half of a unit has fine factors of its own.
    pub(crate) split: bool,
}

/// The type of fine factors, as its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fine {
    None = 0,
    Bytes = 1,
    Halves = 2,
}

impl Format {
    /// Of the whole blocks among so many units of a panel.
    pub(crate) fn bytes(&self, units: usize) -> usize {
        units / self.units * self.block_bytes()
    }

    pub(crate) fn block_bytes(&self) -> usize {
        let fine = self.fine as usize * (1 + usize::from(self.split)) * self.terms;
        let words = self.lookup.as_ref().map_or(0, |lookup| lookup.vectors.index_words() + lookup.vectors.sign_words());
        let coarse: usize = self.wide[..self.terms].iter().map(|&wide| if wide { 4 } else { 2 }).sum();
        LANES * (coarse + 4 * words + self.units * (fine + 4 * self.width))
    }
}

/// A scale or an offset, as the fields that serve a whole block and the one that serves less.
struct Term {
    coarse: Vec<Field>,
    fine: Option<Field>,
    sign: f32,
}

impl Term {
    fn new(fields: &[Field], sign: f32, block: usize) -> Option<Self> {
        let (coarse, mut rest): (Vec<_>, Vec<_>) = fields.iter().cloned().partition(|field| field.count() == 1);
        let fine = rest.pop();
        let suits = |field: &Field| {
            let span = block / field.count();
            fine_type(field).is_some() && (span == UNIT / 2 || span.is_multiple_of(UNIT))
        };
        (rest.is_empty() && fine.iter().all(suits)).then_some(Self { coarse, fine, sign })
    }
}

fn fine_type(field: &Field) -> Option<Fine> {
    match field.kind() {
        _ if is_signed_byte(field) => Some(Fine::Bytes),
        FieldKind::Table(values) if values.iter().all(|&x| x.is_nan() || f16::from_f32(x).to_f32() == x) => {
            Some(Fine::Halves)
        }
        FieldKind::F16 => Some(Fine::Halves),
        _ => None,
    }
}

fn is_signed_byte(field: &Field) -> bool {
    field.width() <= 8
        && match field.kind() {
            FieldKind::Signed => true,
            FieldKind::Unsigned { zero } => *zero <= 128 && (1i64 << field.width()) - i64::from(*zero) <= 128,
            FieldKind::Table(values) => values.iter().all(|&value| f32::from(value as i8) == value),
            _ => false,
        }
}

/// Where one piece of the codes has each quad, if four bytes in a row hold it: the first byte, and the shift.
type Shortcut = Vec<(usize, u32)>;

pub(super) struct Repacker {
    pub(super) format: Format,
    codec: Arc<Codec>,
    terms: Vec<Term>,
    /// What flips each code's bits, so that it is a weight for the dot product.
    flip: u8,
    shortcuts: Option<Vec<Shortcut>>,
}

impl Repacker {
    /// Nothing, if the codec's weights are not small integers times factors that suit the layout.
    pub(super) fn new(codec: &Arc<Codec>, byte_bias: u8) -> Option<Self> {
        let (block, code) = (codec.block(), codec.code());
        let lookup = Lookup::new(codec).map(Arc::new);
        if !block.is_multiple_of(UNIT) || block > LONGEST_BLOCK || (code.width() > 8 && lookup.is_none()) {
            return None;
        }
        let scale = lookup.as_ref().map_or(codec.scale(), |lookup| &lookup.vectors.scale);
        let mut terms = vec![Term::new(scale, 1.0, block)?];
        if !codec.offset().is_empty() {
            terms.push(Term::new(codec.offset(), codec.offset_sign(), block)?);
        }
        let (bias, top) = (f32::from(byte_bias), 1u8 << (code.width().min(8) - 1));
        let floats = *code.kind() == FieldKind::e4m3();
        let mut step = lookup.as_ref().map_or(1.0, |lookup| lookup.vectors.unit);
        let (mut flip, mut zero, table) = match code.kind() {
            _ if floats => (0, 0.0, None),
            FieldKind::Codebook(_) => (0, lookup.as_ref()?.zero, Some(lookup.as_ref()?.levels)),
            FieldKind::Table(values) if values[..] == [-values[1], values[1]] => {
                step = 2.0 * values[1];
                (0, 0.5, None)
            }
            FieldKind::Unsigned { zero } if (0..=256).contains(zero) => (0, *zero as f32, None),
            FieldKind::Signed => (top, f32::from(top), None),
            FieldKind::Table(values) if values.len() <= 16 && is_signed_byte(code) => {
                (0, bias, Some(std::array::from_fn(|i| (values[i % values.len()] as i8 as u8) ^ byte_bias)))
            }
            _ => return None,
        };
        let width = match code.width() as usize {
            _ if lookup.is_some() => 0,
            _ if table.is_some() => 4,
            7.. => 8,
            width => width,
        };
        if width == 8 && byte_bias == 0 && !floats {
            (flip, zero) = (flip ^ 128, zero - 128.0);
        }
        let fine = || terms.iter().flat_map(|term| &term.fine);
        let is_half =
            |term: &Term| term.coarse.len() < 2 && term.coarse.iter().all(|field| *field.kind() == FieldKind::F16);
        let format = Format {
            width,
            lookup,
            floats,
            step,
            table,
            zero,
            units: block / UNIT,
            terms: terms.len(),
            wide: [0, 1].map(|term| !terms.get(term).is_none_or(is_half)),
            fine: fine().filter_map(fine_type).max().unwrap_or(Fine::None),
            split: fine().any(|field| block / field.count() < UNIT),
        };
        let shortcut = |piece: &flowg_ir::Piece| {
            let quad = |at: &[u32]| {
                let in_a_row = at.windows(2).all(|pair| pair[1] == pair[0] + 8) && at[0] % 8 + piece.width() <= 8;
                in_a_row.then_some((at[0] as usize / 8, at[0] % 8))
            };
            piece.at().chunks(4).map(quad).collect()
        };
        let shortcuts = code.pieces().iter().map(shortcut).collect();
        Some(Self { format, codec: codec.clone(), terms, flip, shortcuts })
    }

    /// The codes of a block, four to a word.
    fn quads(&self, block: &[u8], quads: &mut [u32]) {
        let (code, mut low) = (self.codec.code(), 0);
        quads.fill(u32::from_le_bytes([self.flip; 4]));
        let Some(shortcuts) = &self.shortcuts else {
            return (0..code.count()).for_each(|i| quads[i / 4] ^= code.bits(block, i) << (i % 4 * 8));
        };
        for (piece, shortcut) in code.pieces().iter().zip(shortcuts) {
            let mask = 0x0101_0101 * ((1 << piece.width()) - 1);
            for (quad, &(byte, shift)) in quads.iter_mut().zip(shortcut) {
                *quad ^= (bytemuck::pod_read_unaligned::<u32>(&block[byte..byte + 4]) >> shift & mask) << low;
            }
            low += piece.width();
        }
    }

    /// Writes one block of the file into a lane of a panel's block.
    fn block(&self, block: &[u8], lane: usize, out: &mut [u8], quads: &mut [u32]) {
        let (format, mut at) = (&self.format, 0);
        let mut put = |bytes: &[u8]| {
            out[at + lane * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
            at += LANES * bytes.len();
        };
        for (term, wide) in self.terms.iter().zip(format.wide) {
            let coarse = term.sign * term.coarse.iter().map(|field| field.value(block, 0)).product::<f32>();
            if wide { put(&coarse.to_le_bytes()) } else { put(&f16::from_f32(coarse).to_le_bytes()) }
        }
        let mut signs = [0; LONGEST_BLOCK / UNIT];
        if let Some(Lookup { vectors, .. }) = format.lookup.as_deref() {
            vectors.signs(block, &mut signs);
            vectors.indices(block, quads);
            quads[..vectors.index_words()].iter().for_each(|word| put(&word.to_le_bytes()));
        } else {
            self.quads(block, quads);
        }
        let parts = usize::from(format.fine != Fine::None) + usize::from(format.split);
        for (unit, quads) in quads.as_chunks::<QUADS>().0.iter().enumerate() {
            for part in 0..parts {
                for term in &self.terms {
                    let index = |field: &Field| ((2 * unit + part) * field.count()) as u32 / (2 * format.units) as u32;
                    let factor = term.fine.as_ref().map_or(1.0, |field| field.value(block, index(field) as usize));
                    match format.fine {
                        Fine::Halves => put(&f16::from_f32(factor).to_le_bytes()),
                        _ => put(&[factor as i8 as u8]),
                    }
                }
            }
            if let Some(lookup) = &format.lookup {
                if lookup.vectors.has_signs() {
                    put(&Lookup::interleave(signs[unit]).to_le_bytes());
                }
                continue;
            }
            let mut low = 0;
            for width in slices(format.width) {
                let mask = 0x0101_0101 * ((1 << width) - 1);
                for line in 0..width {
                    let (mut word, mut quad) = (0, line);
                    while quad < QUADS {
                        word |= (quads[quad] >> low & mask) << (quad - line);
                        quad += width;
                    }
                    put(&word.to_le_bytes());
                }
                low += width;
            }
        }
    }

    /// Writes a row of the file into a lane of a panel.
    pub(super) fn row(&self, row: &[u8], lane: usize, panel: &mut [u8]) {
        let mut quads = [0; LONGEST_BLOCK / 4];
        for (block, out) in row.chunks(self.codec.bytes()).zip(panel.chunks_mut(self.format.block_bytes())) {
            self.block(block, lane, out, &mut quads[..self.format.units * QUADS]);
        }
    }
}
