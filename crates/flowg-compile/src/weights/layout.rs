//! One device layout for weight matrices of every encoding.
//!
//! A row is cut into *units* of 32 elements, and rows are grouped into *tiles* of 16. A tile is a sequence of *planes*.
//! A plane holds one small entry per unit (or per block) and row, rows fastest, so that neighbouring threads take
//! neighbouring rows with aligned loads of up to 16 bytes. The planes come from the codec's description alone:
//!
//! - A code is cut into *slices* of 8, 4, 2 and 1 bits. Each byte of a slice's word serves one element of a *quad* of
//!   four, so one shift and one mask yield four codes as bytes, ready for an integer dot product.
//! - With a codebook, a unit has instead a word of signs, if any, and then its indices one after another. The codebook
//!   follows the last tile.
//! - Scale and offset fields are widened to powers of two and collected in two *records*: one per unit, one per block.
//!
//! Dense weights are only codes. Rows and columns past the matrix's end are zero.

use std::sync::Arc;

use flowg_ir::{Codec, Constant, DType, Field, FieldKind};

use super::{Book, Lookup, Vectors};

/// Elements in a unit.
pub(crate) const UNIT: u32 = 32;
/// Elements in four units: one for each of the lanes that share a row of a matrix tile.
pub(crate) const SPAN: u32 = 4 * UNIT;
/// Rows in a tile.
pub(crate) const TILE: u32 = 16;

/// The element of its quad that each byte of a word of codes stands for. Alternate bytes are then neighbours, which one
/// mask turns into a pair of halves.
pub(crate) const QUAD_ORDER: [u32; 4] = [0, 2, 1, 3];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub(crate) rows: u32,
    pub(crate) columns: u32,
    pub(crate) format: Format,
    /// The code's planes, then one for each record.
    pub(crate) planes: Vec<Plane>,
    pub(crate) tile_bytes: u32,
    /// Whether the file has f32 where the device has f16.
    pub(crate) halved: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    Dense(DType),
    Coded(Coded),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Coded {
    pub(crate) codec: Arc<Codec>,
    pub(crate) slices: Vec<Slice>,
    /// For codes from a codebook, which have no slices.
    pub(crate) lookup: Option<Lookup>,
    pub(crate) records: Vec<Vec<Slot>>,
}

/// Some bits of every code in a unit. It fills as many words as it is wide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slice {
    pub(crate) low: u32,
    pub(crate) width: u32,
}

/// The place of one field's value in a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot {
    /// Index into [`Coded::fields`], of the first that is this field.
    pub(crate) field: usize,
    /// The halves of the unit, `first..=last`, that it applies to.
    pub(crate) halves: [u32; 2],
    pub(crate) bit: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Plane {
    /// Bytes from the tile's start.
    pub(crate) start: u32,
    /// Bytes in an entry: 1, 2, 4, 8 or 16.
    pub(crate) bytes: u32,
    /// Units that share an entry.
    pub(crate) span: u32,
}

impl Coded {
    /// The scale's factors, then the offset's.
    pub(crate) fn fields(&self) -> Vec<&Field> {
        let scale = self.lookup.as_ref().map_or(self.codec.scale(), |lookup| &lookup.vectors.scale);
        scale.iter().chain(self.codec.offset()).collect()
    }

    /// The number of a field in [`Slot::field`].
    pub(crate) fn number(&self, field: &Field) -> usize {
        self.fields().iter().position(|known| *known == field).expect("it is one of the codec's")
    }

    /// The step and the zero of codes whose table is `code × step - zero` in signed bytes.
    pub(crate) fn progression(&self) -> Option<(u32, f32)> {
        let FieldKind::Table(table) = self.codec.code().kind() else { return None };
        let step = (table[1] - table[0]) as u32;
        let holds = table.iter().zip(0u32..).all(|(&level, code)| level == table[0] + code as f32 * step as f32);
        (holds && table[0].fract() == 0.0 && (1..=127 / (table.len() as u32 - 1)).contains(&step))
            .then(|| (step, -table[0]))
    }

    /// The format, and each plane's bytes and span.
    fn new(codec: &Arc<Codec>) -> Result<(Self, Vec<(u32, u32)>), String> {
        let refuse = |why: &str| Err(format!("codec {:?} cannot run on a GPU: {why}", codec.name()));
        let (block, code) = (codec.block() as u32, codec.code());
        if !block.is_multiple_of(UNIT) {
            return refuse("its block is not a multiple of 32 elements");
        }
        let mut coded = Self { codec: codec.clone(), slices: vec![], lookup: None, records: vec![] };
        let mut planes = vec![];
        if let Some(vectors) = Vectors::of(codec) {
            let bytes = 4 * u32::from(vectors.has_signs()) + (UNIT / vectors.length as u32 * vectors.width).div_ceil(8);
            planes.extend([16, 8, 4, 2, 1].into_iter().filter(|size| bytes & size != 0).map(|size| (size, 1)));
            coded.lookup = Some(Lookup { book: Arc::new(Book::new(&vectors)), vectors: Arc::new(vectors) });
        } else if matches!(code.kind(), FieldKind::Codebook(_)) {
            return refuse("its codebook is not one of up to 4,096 vectors of 4 or 8 small integers");
        } else if code.width() > 8 {
            return refuse("its codes are wider than 8 bits");
        } else {
            for width in [8, 4, 2, 1].into_iter().filter(|width| code.width() & width != 0) {
                coded.slices.push(Slice { low: coded.slices.iter().map(|slice| slice.width).sum(), width });
                planes.extend(vec![(4 * width.min(4), 1); width.div_ceil(4) as usize]);
            }
        }
        // Beside so few bits of codes, a byte is much.
        let (least_bits, least_bytes) = if coded.lookup.is_some() { (4, 1) } else { (8, 2) };
        let (mut per_unit, mut per_block) = (vec![], vec![]);
        for (number, field) in coded.fields().into_iter().enumerate().filter(|&(at, field)| coded.number(field) == at) {
            let bits = field.width().next_power_of_two().max(least_bits);
            match block / field.count() as u32 {
                _ if matches!(field.kind(), FieldKind::Codebook(_)) => {
                    return refuse("a scale has a codebook that is not of the signs of positive vectors");
                }
                16 => per_unit.extend([(bits, number, [0, 0]), (bits, number, [1, 1])]),
                span if span == block && block > UNIT => per_block.push((bits, number, [0, 1])),
                span if span.is_multiple_of(UNIT) => per_unit.push((bits, number, [0, 1])),
                _ => return refuse("a scale serves neither 16 elements nor a multiple of 32"),
            }
        }
        for (mut members, span) in [(per_unit, 1), (per_block, block / UNIT)] {
            // Widest first, so that no slot straddles words.
            members.sort_by_key(|&(bits, ..)| std::cmp::Reverse(bits));
            let mut end = 0;
            let place = |(bits, field, halves)| {
                end += bits;
                Slot { field, halves, bit: end - bits }
            };
            let slots: Vec<_> = members.into_iter().map(place).collect();
            if end > 128 {
                return refuse("32 elements have more than 16 bytes of scales");
            } else if end > 0 {
                coded.records.push(slots);
                planes.push((end.div_ceil(8).next_power_of_two().max(least_bytes), span));
            }
        }
        Ok((coded, planes))
    }
}

impl Layout {
    /// The layout of a constant, whose last axis is the columns and whose other axes are the rows.
    ///
    /// If all its readers `may_round` it, f32 becomes f16.
    pub(crate) fn of(constant: &Constant, may_round: bool) -> Result<Self, String> {
        let size = |dim: flowg_ir::Dim| dim.as_const().and_then(|n| u32::try_from(n).ok()).ok_or("it is too large");
        let (columns, rows) = constant.ty().shape().split_last().ok_or("it is a scalar")?;
        let (columns, rows) = (size(columns.clone())?, size(rows.iter().cloned().product())?);
        let halved = may_round && constant.codec().is_none() && constant.ty().dtype() == DType::F32;
        let dtype = if halved { DType::F16 } else { constant.ty().dtype() };
        let (format, entries) = match constant.codec() {
            Some(codec) => Coded::new(codec).map(|(coded, planes)| (Format::Coded(coded), planes))?,
            None => (Format::Dense(dtype), vec![(16, 1); 2 * dtype.bytes()]),
        };
        let mut layout = Self { rows, columns, format, planes: vec![], tile_bytes: 0, halved };
        for (bytes, span) in entries {
            layout.planes.push(Plane { start: layout.tile_bytes, bytes, span });
            let plane_bytes = (layout.units() / span).checked_mul(TILE * bytes);
            layout.tile_bytes = plane_bytes.and_then(|n| n.checked_add(layout.tile_bytes)).ok_or("it is too large")?;
        }
        Ok(layout)
    }

    /// Units in a row.
    pub(crate) fn units(&self) -> u32 {
        self.columns.div_ceil(UNIT)
    }

    /// The size of all tiles.
    pub(crate) fn book_start(&self) -> u64 {
        u64::from(self.rows.div_ceil(TILE)) * u64::from(self.tile_bytes)
    }

    pub(crate) fn book(&self) -> Option<&Arc<Book>> {
        let Format::Coded(coded) = &self.format else { return None };
        coded.lookup.as_ref().map(|lookup| &lookup.book)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.book_start() + self.book().map_or(0, |book| book.bytes().into())
    }

    /// The registers that one fetched unit takes.
    pub(crate) fn unit_words(&self) -> u32 {
        self.planes.iter().map(|plane| plane.bytes.div_ceil(4)).sum()
    }

    /// The values of 4-bit codes as signed bytes, if only a table can give them and they fit.
    pub(crate) fn levels(&self) -> Option<[u8; 16]> {
        let Format::Coded(coded) = &self.format else { return None };
        let FieldKind::Table(table) = coded.codec.code().kind() else { return None };
        let table: [f32; 16] = table[..].try_into().ok().filter(|_| coded.progression().is_none())?;
        table.iter().all(|&level| f32::from(level as i8) == level).then(|| table.map(|level| level as i8 as u8))
    }

    /// Whether the codes are integers that fit signed bytes.
    pub(crate) fn has_byte_codes(&self) -> bool {
        let Format::Coded(coded) = &self.format else { return false };
        match coded.codec.code().kind() {
            FieldKind::Signed | FieldKind::Codebook(_) => true,
            FieldKind::Unsigned { .. } => coded.codec.code().width() < 8,
            _ => coded.progression().is_some() || self.levels().is_some(),
        }
    }
}
