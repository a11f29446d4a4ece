//! Kernel code that reads a packed matrix. Fetching a unit and decoding it are separate, so that loads can run ahead.

use flowg_ir::{DType, Field, FieldKind};

use crate::kernel::{Builder, Index, Shared, Ty, Val};
use crate::weights::{Coded, Format, Layout, Plane, QUAD_ORDER, TILE, UNIT};

/// Entries in [`Packed::levels`].
pub(crate) const LEVEL_PAIRS: u32 = 256;

/// A packed matrix among a kernel's arguments.
#[derive(Clone, Copy)]
pub(crate) struct Packed<'k> {
    pub(crate) k: &'k Builder,
    pub(crate) layout: &'k Layout,
    pub(crate) buffer: usize,
    /// For codes from a table: for each byte of two codes, their levels in bytes 0 and 2 of a word.
    pub(crate) levels: Option<Shared<'k>>,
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
            // Two rows share the word of a two-byte entry.
            self.k.load(self.buffer, plane.bytes.div_ceil(4), if plane.bytes == 2 { entry / 2 } else { entry })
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

    /// The codes of a quad from its byte `first` on, in the bytes of a word that have a 1 in `bytes`.
    /// Signed codes come with their sign bit flipped, which makes them unsigned.
    fn codes(&self, quad: u32, first: u32, bytes: u32) -> Val<'k> {
        let (coded, mut words) = (self.coded(), &self.words[..]);
        let mut codes = self.matrix.k.u32(0);
        for slice in &coded.slices {
            let (word, from) = (words[(quad * slice.width / 8) as usize], quad * slice.width % 8 + 8 * first);
            let moved = if from >= slice.low { word >> (from - slice.low) } else { word << (slice.low - from) };
            codes = codes | moved & ((((1 << slice.width) - 1) << slice.low) * bytes);
            words = &words[slice.width as usize..];
        }
        let code = coded.codec.code();
        if matches!(code.kind(), FieldKind::Signed) { codes ^ bytes << (code.width() - 1) } else { codes }
    }

    /// What to subtract from the result of [`Self::codes`].
    fn zero(&self) -> f32 {
        let code = self.coded().codec.code();
        match code.kind() {
            FieldKind::Unsigned { zero } => *zero as f32,
            FieldKind::Signed => (1u32 << (code.width() - 1)) as f32,
            _ => 0.0,
        }
    }

    fn field(&self, number: usize, field: &Field, half: u32) -> Val<'k> {
        let (coded, planes) = (self.coded(), &self.matrix.layout.planes);
        let mut words = &self.words[coded.codec.code().width() as usize..];
        for (slots, plane) in coded.records.iter().zip(&planes[planes.len() - coded.records.len()..]) {
            if let Some(slot) = slots.iter().find(|slot| slot.field == number && slot.halves.contains(&half)) {
                let word = words[slot.bit as usize / 32];
                let word = if plane.bytes == 2 { word >> (self.row % 2 * 16).val() } else { word };
                return number_of(field, word, slot.bit % 32);
            }
            words = &words[plane.bytes.div_ceil(4) as usize..];
        }
        unreachable!("every field has a slot for both halves")
    }

    /// How the codes of one half of the unit become elements.
    fn affine(&self, half: u32) -> Affine<'k> {
        let coded = self.coded();
        let factors: Vec<_> = coded.fields().into_iter().enumerate().map(|(i, f)| self.field(i, f, half)).collect();
        let (scale, offset) = factors.split_at(coded.codec.scale().len());
        let product = |factors: &[Val<'k>]| factors.iter().copied().reduce(|a, b| a * b);
        Affine {
            zero: self.zero(),
            scale: product(scale).unwrap_or(self.matrix.k.f32(1.0)),
            offset: product(offset).map(|offset| if coded.codec.offset_sign() < 0.0 { -offset } else { offset }),
        }
    }

    /// A quad of codes from a table, as signed bytes. One word of codes holds two quads, which share their look-ups.
    fn levels(&self, quad: u32, table: Shared<'k>) -> Val<'k> {
        let word = self.words[quad as usize / 2];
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
        if let Some(table) = self.matrix.levels {
            return (quads.map(|quad| self.levels(quad, table)), self.affine(half));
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
        let code = self.codes(element / 4, QUAD_ORDER[element as usize % 4], 1);
        let Affine { zero, scale, offset } = self.affine(element / 16);
        let code = match coded.codec.code().kind() {
            FieldKind::Table(table) => k.look_up(table, code),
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
        let floats = |codes: Val<'k>| (codes | 0x6400_6400).bits(Ty::F16X2);
        let is_high_nibble = spares_shifts
            && self.coded().codec.code().width() == 4
            && matches!(self.coded().codec.code().kind(), FieldKind::Unsigned { zero: 0..=16 })
            && pair / 2 % 2 == 1;
        let codes = match self.matrix.levels {
            Some(table) => {
                floats(self.levels(pair / 2, table) >> (8 * (pair % 2)) & 0x00FF_00FF ^ 0x0080_0080) - 1152.0
            }
            None if is_high_nibble => floats(self.words[pair as usize / 4] >> (8 * (pair % 2)) & 0x00F0_00F0)
                .mul_add(1.0 / 16.0, -(64.0 + zero)),
            None => floats(self.codes(pair / 2, pair % 2, 0x0001_0001)) - (1024.0 + zero),
        };
        offset.map_or_else(|| codes * both(scale), |offset| codes.mul_add(both(scale), both(offset))).bits(Ty::U32)
    }
}

/// The value of a field whose bits start at `bit` of `word`.
fn number_of<'k>(field: &Field, word: Val<'k>, bit: u32) -> Val<'k> {
    let (k, width) = (word.k, field.width());
    let bits = || word >> bit & u32::MAX >> (32 - width);
    match field.kind() {
        FieldKind::Unsigned { zero: 0 } => bits().convert(Ty::F32),
        FieldKind::Unsigned { zero } => bits().convert(Ty::F32) - *zero as f32,
        FieldKind::Signed => ((word << (32 - width - bit)).bits(Ty::I32) >> (32 - width)).convert(Ty::F32),
        FieldKind::Table(table) => k.look_up(table, bits()),
        FieldKind::F16 => word.decode(DType::F16, k.index(bit)),
        FieldKind::BF16 => word.decode(DType::BF16, k.index(bit)),
        _ => word.bits(Ty::F32),
    }
}
