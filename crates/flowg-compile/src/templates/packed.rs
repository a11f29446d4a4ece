//! Kernel code that reads a packed matrix. Fetching a unit and decoding it are separate, so that loads can run ahead.

use flowg_ir::{DType, Field, FieldKind};

use super::tables;
use crate::kernel::{Builder, Index, Shared, Ty, Val};
use crate::weights::{Coded, Format, Layout, Lookup, Nibbles, Plane, QUAD_ORDER, TILE, UNIT};

/// Entries in [`Levels::Staged`].
pub(crate) const LEVEL_PAIRS: u32 = 256;

/// The sixteen levels that codes of four bits stand for.
#[derive(Clone, Copy)]
pub(crate) enum Levels<'k> {
    /// In workgroup memory: for each byte of two codes, their levels in bytes 0 and 2 of a word.
    Staged(Shared<'k>),
    /// In registers, for a target that can pick bytes.
    Picked([u8; 16]),
}

/// A packed matrix among a kernel's arguments.
#[derive(Clone, Copy)]
pub(crate) struct Packed<'k> {
    pub(crate) k: &'k Builder,
    pub(crate) layout: &'k Layout,
    pub(crate) buffer: usize,
    pub(crate) levels: Option<Levels<'k>>,
    /// A copy of the codebook.
    pub(crate) book: Option<Shared<'k>>,
}

/// 32 elements of one row, as fetched.
pub(crate) struct Unit<'k> {
    pub(crate) matrix: Packed<'k>,
    pub(crate) row: Index<'k>,
    pub(crate) words: Vec<Val<'k>>,
}

impl<'k> Packed<'k> {
    /// `row`, or one that is safe to fetch if it lies past the matrix's end.
    pub(crate) fn safe_row(self, row: Index<'k>) -> Index<'k> {
        (row / TILE).clamp(self.layout.rows.div_ceil(TILE)) * TILE + row % TILE
    }

    /// The loads of a unit: a vector from each plane.
    pub(crate) fn entries(self, row: Index<'k>, unit: Index<'k>) -> Vec<Val<'k>> {
        let (tile, lane) = row.div_rem(TILE);
        let load = |plane: &Plane| {
            let entry = tile * (self.layout.tile_bytes / plane.bytes) + plane.start / plane.bytes;
            let entry = entry + unit / plane.span * TILE + lane;
            // Rows share the word of a smaller entry.
            self.k.load(
                self.buffer,
                plane.bytes.div_ceil(4),
                if plane.bytes < 4 { entry / (4 / plane.bytes) } else { entry },
            )
        };
        self.layout.planes.iter().map(load).collect()
    }

    /// The unit whose [entries](Self::entries) come next.
    pub(crate) fn unit(self, row: Index<'k>, entries: &mut impl Iterator<Item = Val<'k>>) -> Unit<'k> {
        Unit { matrix: self, row, words: entries.take(self.layout.planes.len()).flat_map(Val::lanes).collect() }
    }

    pub(crate) fn fetch(self, row: Index<'k>, unit: Index<'k>) -> Unit<'k> {
        self.unit(row, &mut self.entries(row, unit).into_iter())
    }

    /// An entry of the codebook, from the buffer.
    pub(crate) fn stored_vector(self, index: Index<'k>) -> Val<'k> {
        let words = self.layout.book().expect("only asked of a matrix with a codebook").entry_words;
        self.k.load(self.buffer, words, index + (self.layout.book_start() / 4 / u64::from(words)) as u32)
    }

    pub(crate) fn element(self, row: Index<'k>, column: Index<'k>) -> Val<'k> {
        let (unit, within) = column.div_rem(UNIT);
        let unit = self.fetch(row, unit);
        if let Some(element) = within.as_constant() {
            return unit.element(element);
        }
        let step = within.alignment(UNIT);
        let (choice, first) = within.div_rem(step);
        let first = first.as_constant().expect("an index is constant modulo its alignment");
        Val::pick(&(first..UNIT).step_by(step as usize).map(|e| unit.element(e)).collect::<Vec<_>>(), choice)
    }
}

/// `element = (code - zero) × scale + offset`.
pub(crate) struct Affine<'k> {
    pub(crate) zero: f32,
    pub(crate) scale: Val<'k>,
    pub(crate) offset: Option<Val<'k>>,
}

impl<'k> Unit<'k> {
    fn coded(&self) -> &'k Coded {
        match &self.matrix.layout.format {
            Format::Coded(coded) => coded,
            Format::Dense(_) => unreachable!("dense weights have no codes"),
        }
    }

    /// A word of a plane. An entry of less than a word is in its low bits.
    fn word(&self, plane: usize, word: u32) -> Val<'k> {
        let planes = &self.matrix.layout.planes;
        let first: u32 = planes[..plane].iter().map(|plane| plane.bytes.div_ceil(4)).sum();
        match (self.words[(first + word) as usize], planes[plane].bytes) {
            (word, bytes @ ..4) => word >> (self.row % (4 / bytes) * (8 * bytes)).val(),
            (word, _) => word,
        }
    }

    /// `width` of the bits that the planes hold one after another, from bit `first` on.
    fn bits(&self, first: u32, width: u32) -> Val<'k> {
        let (mut bits, mut start) = (self.matrix.k.u32(0), 0);
        for (number, plane) in self.matrix.layout.planes.iter().enumerate() {
            for word in 0..plane.bytes.div_ceil(4) {
                let end = start + 8 * plane.bytes.min(4);
                if let (low, high) = (first.max(start), end.min(first + width))
                    && low < high
                {
                    bits =
                        bits | (self.word(number, word) >> (low - start) & ((1 << (high - low)) - 1)) << (low - first);
                }
                start = end;
            }
        }
        bits
    }

    /// A quad of codes from a codebook, as signed bytes.
    fn vector(&self, quad: u32, Lookup { vectors, book }: &Lookup) -> Val<'k> {
        let (k, quads) = (self.matrix.k, vectors.length as u32 / 4);
        let first = if vectors.has_signs() { UNIT } else { 0 } + quad / quads * vectors.width;
        let index = self.bits(first, vectors.width - u32::from(book.top.is_some())).below(book.entries());
        let entry = match self.matrix.book {
            Some(staged) => k.remember(vec![index.key(), usize::MAX - 1], || staged.get(index)),
            None => self.matrix.stored_vector(index),
        };
        let word = entry.lanes().nth((quad % book.entry_words) as usize).expect("an entry has that many words");
        let word = book.top.map_or(word, |top| word + self.bits(first + vectors.width - 1, 1) * top);
        if let Some(Nibbles { step, .. }) = book.nibbles {
            return (word >> (4 * (quad % 2)) & 0x0F0F_0F0F) * step;
        }
        if !vectors.has_signs() {
            return word;
        }
        // No byte is zero, so negating one carries nothing into the next.
        let negative = self.words[0] >> quad & 0x0101_0101;
        (word ^ (negative * 0xFF)) + negative
    }

    /// A quad of codes that are looked up, as signed bytes.
    fn looked_up(&self, quad: u32) -> Option<Val<'k>> {
        let vector = self.coded().lookup.as_ref().map(|lookup| self.vector(quad, lookup));
        vector.or_else(|| self.matrix.levels.map(|table| self.levels(quad, table)))
    }

    /// `onto` with the bits of a quad's codes from its byte `first` on. Each starts at one of the ones of `places`.
    fn gathered(&self, quad: u32, first: u32, places: u32, mut onto: Val<'k>) -> Val<'k> {
        let mut words = &self.words[..];
        for slice in &self.coded().slices {
            let (word, from) = (words[(quad * slice.width / 8) as usize], quad * slice.width % 8 + 8 * first);
            let to = slice.low + places.trailing_zeros();
            let moved = if from >= to { word >> (from - to) } else { word << (to - from) };
            onto = onto | moved & ((((1 << slice.width) - 1) << slice.low) * places);
            words = &words[slice.width as usize..];
        }
        onto
    }

    /// The codes of a quad from its byte `first` on, in the bytes of a word that have a 1 in `bytes`.
    /// Signed codes come with their sign bit flipped, which makes them unsigned.
    fn codes(&self, quad: u32, first: u32, bytes: u32) -> Val<'k> {
        let (coded, codes) = (self.coded(), self.gathered(quad, first, bytes, self.matrix.k.u32(0)));
        let code = coded.codec.code();
        let codes = coded.progression().map_or(codes, |(step, _)| codes * step);
        if matches!(code.kind(), FieldKind::Signed) { codes ^ bytes << (code.width() - 1) } else { codes }
    }

    /// What to subtract from the result of [`Self::codes`] or [`Self::looked_up`].
    fn zero(&self) -> f32 {
        let code = self.coded().codec.code();
        match code.kind() {
            FieldKind::Unsigned { zero } => *zero as f32,
            FieldKind::Signed => (1u32 << (code.width() - 1)) as f32,
            FieldKind::Table(_) => self.coded().progression().map_or(0.0, |(_, zero)| zero),
            _ => self.matrix.layout.book().and_then(|book| book.nibbles).map_or(0.0, |nibbles| nibbles.zero as f32),
        }
    }

    fn field(&self, field: &Field, half: u32) -> Val<'k> {
        let (coded, number) = (self.coded(), self.coded().number(field));
        for (slots, plane) in coded.records.iter().zip(self.matrix.layout.planes.len() - coded.records.len()..) {
            if let Some(slot) = slots.iter().find(|slot| slot.field == number && slot.halves.contains(&half)) {
                return number_of(field, self.word(plane, slot.bit / 32), slot.bit % 32);
            }
        }
        unreachable!("every field has a slot for both halves")
    }

    /// How the codes of one half of the unit become elements.
    fn affine(&self, half: u32) -> Affine<'k> {
        let coded = self.coded();
        let factors: Vec<_> = coded.fields().into_iter().map(|field| self.field(field, half)).collect();
        let (scale, offset) = factors.split_at(factors.len() - coded.codec.offset().len());
        let product = |factors: &[Val<'k>]| factors.iter().copied().reduce(|a, b| a * b);
        let unit = coded.lookup.as_ref().map(|lookup| lookup.vectors.unit).filter(|&unit| unit != 1.0);
        let scale = [unit.map(|unit| self.matrix.k.f32(unit)).as_slice(), scale].concat();
        Affine {
            zero: self.zero(),
            scale: product(&scale).unwrap_or(self.matrix.k.f32(1.0)),
            offset: product(offset).map(|offset| if coded.codec.offset_sign() < 0.0 { -offset } else { offset }),
        }
    }

    /// A quad of codes from a table, as signed bytes. One word of codes holds two quads, which share their look-ups.
    fn levels(&self, quad: u32, levels: Levels<'k>) -> Val<'k> {
        let word = self.words[quad as usize / 2];
        let table = match levels {
            Levels::Staged(table) => table,
            Levels::Picked(levels) => return picked_levels(levels, word, quad % 2),
        };
        let pair = |byte: u32| {
            let code = (word >> (8 * byte) & 0xFF).index();
            self.matrix.k.remember(vec![code.key(), usize::MAX], || table.get(code))
        };
        let [low, high] = [0, 2].map(|byte| pair(byte) | pair(byte + 1) << 8);
        if quad.is_multiple_of(2) { low & 0xFFFF | high << 16 } else { low >> 16 | high & 0xFFFF_0000 }
    }

    /// One half of the unit as four quads of signed bytes, for a layout that [has them](Layout::has_byte_codes).
    pub(crate) fn bytes(&self, half: u32) -> ([Val<'k>; 4], Affine<'k>) {
        let quads = [0, 1, 2, 3].map(|quad| 4 * half + quad);
        if let [Some(a), Some(b), Some(c), Some(d)] = quads.map(|quad| self.looked_up(quad)) {
            return ([a, b, c, d], self.affine(half));
        }
        if self.coded().codec.code().width() == 8 {
            return (quads.map(|quad| self.words[quad as usize]), Affine { zero: 0.0, ..self.affine(half) });
        }
        (quads.map(|quad| self.codes(quad, 0, 0x0101_0101)), self.affine(half))
    }

    pub(crate) fn element(&self, element: u32) -> Val<'k> {
        let k = self.matrix.k;
        let coded = match &self.matrix.layout.format {
            Format::Coded(coded) => coded,
            Format::Dense(dtype) => {
                let bit = element * 8 * dtype.bytes() as u32;
                return self.words[bit as usize / 32].decode(*dtype, k.index(bit % 32));
            }
        };
        let (quad, byte) = (element / 4, QUAD_ORDER[element as usize % 4]);
        let code = match &coded.lookup {
            Some(lookup) => self.vector(quad, lookup) >> (8 * byte) & 0xFF ^ 0x80,
            None => self.codes(quad, byte, 1),
        };
        let Affine { zero, mut scale, offset } = self.affine(element / 16);
        let zero = if coded.lookup.is_some() { zero + 128.0 } else { zero };
        let code = match coded.codec.code().kind() {
            kind @ FieldKind::Table(_) if *kind == FieldKind::e4m3() => {
                scale = scale * tables::E4M3_FACTOR;
                tables::e4m3(self.words[quad as usize], byte)
            }
            FieldKind::Table(table) if coded.progression().is_none() => k.look_up(table, code),
            // A small integer in the mantissa of 2²³ converts with one subtraction.
            _ => (code | 0x4B00_0000).bits(Ty::F32) - (8_388_608.0 + zero),
        };
        offset.map_or_else(|| code * scale, |offset| code.mul_add(scale, offset))
    }

    /// Elements `2 × pair` and the next as a word of two halves. Needs f16 arithmetic.
    ///
    /// With `spares_shifts`, high nibbles are scaled where they lie, which saves instructions and takes registers.
    pub(crate) fn halves(&self, pair: u32, spares_shifts: bool) -> Val<'k> {
        if !self.matrix.layout.has_byte_codes() || self.zero().abs() > 1024.0 {
            return self.element(2 * pair).pack_halves(self.element(2 * pair + 1));
        }
        let both = |value: Val<'k>| value.pack_halves(value).bits(Ty::F16X2);
        let Affine { zero, scale, offset } = self.affine(pair / 8);
        // Small integers in the mantissas of two halves of 2¹⁰.
        let exponents = self.matrix.k.in_register(0x6400_6400);
        let floats = |codes: Val<'k>| (codes | exponents).bits(Ty::F16X2);
        let gathered = |places: u32| self.gathered(pair / 2, pair % 2, places, exponents).bits(Ty::F16X2);
        let code = self.coded().codec.code();
        let is_plain = matches!(code.kind(), FieldKind::Unsigned { .. });
        let is_high_nibble = spares_shifts && (4..=6).contains(&code.width()) && zero <= 64.0 && pair / 2 % 2 == 1;
        let codes = match self.looked_up(pair / 2) {
            Some(bytes) => floats(bytes >> (8 * (pair % 2)) & 0x00FF_00FF ^ 0x0080_0080) - (1152.0 + zero),
            None if is_plain && is_high_nibble => gathered(0x0010_0010).mul_add(1.0 / 16.0, -(64.0 + zero)),
            None if is_plain => gathered(0x0001_0001) - (1024.0 + zero),
            None => floats(self.codes(pair / 2, pair % 2, 0x0001_0001)) - (1024.0 + zero),
        };
        offset.map_or_else(|| codes * both(scale), |offset| codes.mul_add(both(scale), both(offset))).bits(Ty::U32)
    }
}

/// The levels of the low nibbles of a word, or for a `nibble` of 1 of the high ones.
fn picked_levels(levels: [u8; 16], word: Val<'_>, nibble: u32) -> Val<'_> {
    let k = word.k;
    let [a, b, c, d] = [0, 1, 2, 3].map(|i| k.u32(u32::from_le_bytes(levels.as_chunks().0[i])));
    // Three bits of a code pick from each half of the levels, and the fourth picks between those.
    let (within, halves) = (word & 0x7777_7777, word >> 1 & 0x4444_4444 | 0x3210_3210);
    let four =
        |shift: u32| (halves >> shift).pick_bytes([[a, b], [c, d]].map(|half| (within >> shift).pick_bytes(half)));
    k.u32(0x6420 + nibble * 0x1111).pick_bytes([four(0), four(16)])
}

/// The value of a field whose bits start at `bit` of `word`.
fn number_of<'k>(field: &Field, word: Val<'k>, bit: u32) -> Val<'k> {
    let (k, width) = (word.k, field.width());
    let bits = || word >> bit & u32::MAX >> (32 - width);
    match field.kind() {
        FieldKind::Unsigned { zero: 0 } => bits().convert(Ty::F32),
        FieldKind::Unsigned { zero } => bits().convert(Ty::F32) - *zero as f32,
        FieldKind::Signed => ((word << (32 - width - bit)).bits(Ty::I32) >> (32 - width)).convert(Ty::F32),
        FieldKind::Table(table) => tables::look_up(table, bits()),
        FieldKind::F16 => word.decode(DType::F16, k.index(bit)),
        FieldKind::BF16 => word.decode(DType::BF16, k.index(bit)),
        _ => word.bits(Ty::F32),
    }
}
