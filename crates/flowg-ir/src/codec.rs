//! Block encodings of weights, described as data.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use half::{bf16, f16};

use crate::{Error, Result};

/// The most elements, and the most bytes, in one block.
const MAX_BLOCK: usize = 1 << 16;
/// The most fields in a scale or an offset.
const MAX_FACTORS: usize = 8;

/// A run of bits that every index of a [`Field`] has somewhere in the block.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    width: u32,
    at: Vec<u32>,
}

impl Piece {
    /// `width` bits at each of the given bit offsets. [`Field::new`] checks them.
    pub fn new(width: u32, at: impl IntoIterator<Item = u32>) -> Self {
        Self { width, at: at.into_iter().collect() }
    }

    /// The number of bits.
    pub fn width(&self) -> u32 {
        self.width
    }

    /// For each index, the offset of the lowest bit in the little-endian block.
    pub fn at(&self) -> &[u32] {
        &self.at
    }

    #[inline]
    fn read(&self, block: &[u8], index: usize) -> u32 {
        let (byte, shift) = (self.at[index] as usize / 8, self.at[index] % 8);
        let mut bits = u64::from(block[byte]);
        for extra in 1..(shift + self.width).div_ceil(8) as usize {
            bits |= u64::from(block[byte + extra]) << (8 * extra);
        }
        ((bits >> shift) & ((1 << self.width) - 1)) as u32
    }
}

/// Vectors of one length, of which each index of a [`Field`] chooses one.
///
/// ```
/// use flowg_ir::{Codebook, Codec, Field, Piece};
///
/// // Each of two bits chooses a pair.
/// let pairs = Codebook::new(2, [1.0, 2.0, -3.0, 0.5]);
/// let code = Field::new(pairs.into(), [Piece::new(1, [0, 1])])?;
/// assert_eq!(Codec::new("pairs", 1, code, [])?.decode(&[0b01]), [-3.0, 0.5, 1.0, 2.0]);
/// # Ok::<(), flowg_ir::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Codebook {
    length: usize,
    values: Vec<f32>,
    order: Vec<u32>,
}

impl Codebook {
    /// `values` are vectors of `length`, one after another. [`Field::new`] checks them.
    pub fn new(length: usize, values: impl IntoIterator<Item = f32>) -> Self {
        Self { length, values: values.into_iter().collect(), order: Vec::new() }
    }

    /// The same for a field whose values are those at these positions among the elements of its chosen vectors.
    #[must_use]
    pub fn in_order(self, order: impl IntoIterator<Item = u32>) -> Self {
        Self { order: order.into_iter().collect(), ..self }
    }

    /// Elements in a vector.
    pub fn length(&self) -> usize {
        self.length
    }

    /// All vectors, one after another.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// What [`Codebook::in_order`] was given. It is empty if the field's values are the chosen vectors as they come.
    pub fn order(&self) -> &[u32] {
        &self.order
    }

    /// Which of a field's indices gives one of its values, and which element of that vector it is.
    #[inline]
    pub fn place(&self, value: usize) -> (usize, usize) {
        let position = self.order.get(value).map_or(value, |&position| position as usize);
        (position / self.length, position % self.length)
    }
}

impl From<Codebook> for FieldKind {
    fn from(codebook: Codebook) -> Self {
        Self::Codebook(Arc::new(codebook))
    }
}

/// How a field's bits become a number.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum FieldKind {
    /// The bits as an unsigned integer, less `zero`.
    Unsigned {
        /// The code that stands for 0.
        zero: i32,
    },
    /// Two's complement.
    Signed,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    BF16,
    /// IEEE single precision.
    F32,
    /// The bits index a table.
    Table(Arc<[f32]>),
    /// The bits index a table of vectors, and so give several values.
    Codebook(Arc<Codebook>),
}

impl FieldKind {
    /// The table of the 8-bit floats with four bits of exponent, which have a NaN but no infinity.
    pub fn e4m3() -> Self {
        // Seven bits further up, they are halves with a bias that is larger by 8.
        let magnitude = |bits: u16| if bits == 127 { f32::NAN } else { 256.0 * f16::from_bits(bits << 7).to_f32() };
        Self::Table((0..128).map(magnitude).chain((0..128).map(|bits| -magnitude(bits))).collect())
    }

    fn key(&self) -> (std::mem::Discriminant<Self>, Vec<u32>) {
        let payload = match self {
            Self::Unsigned { zero } => vec![*zero as u32],
            Self::Table(values) => values.iter().map(|value| value.to_bits()).collect(),
            Self::Codebook(book) => {
                let (sizes, values) = ([book.length, book.order.len()], book.values.iter().map(|x| x.to_bits()));
                sizes.into_iter().map(|size| size as u32).chain(book.order.iter().copied()).chain(values).collect()
            }
            _ => Vec::new(),
        };
        (std::mem::discriminant(self), payload)
    }
}

impl PartialEq for FieldKind {
    fn eq(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Codebook(a), Self::Codebook(b)) if Arc::ptr_eq(a, b))
            || self.key() == other.key()
    }
}

impl Eq for FieldKind {}

impl Hash for FieldKind {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            // These are long, and few.
            Self::Codebook(book) => book.values.len().hash(state),
            _ => self.key().hash(state),
        }
    }
}

/// An array of numbers in a block. Element `e` uses value `e / (block / count)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    kind: FieldKind,
    pieces: Vec<Piece>,
}

impl Field {
    /// A field whose bits are those of the pieces, low bits first.
    pub fn new(kind: FieldKind, pieces: impl Into<Vec<Piece>>) -> Result<Self> {
        let pieces = pieces.into();
        let fail = |cause: &str| Err(Error::invalid("codec field", cause));
        let count = pieces.first().map_or(0, |piece| piece.at.len());
        if count == 0 || pieces.iter().any(|piece| piece.at.len() != count || piece.width == 0) {
            return fail("it needs pieces of at least one bit, all with the same positive number of offsets");
        }
        let width: u64 = pieces.iter().map(|piece| u64::from(piece.width)).sum();
        match &kind {
            _ if width > 32 => fail("it is wider than 32 bits"),
            FieldKind::F16 | FieldKind::BF16 if width != 16 => fail("a half-precision field needs 16 bits"),
            FieldKind::F32 if width != 32 => fail("an f32 field needs 32 bits"),
            FieldKind::Table(values) if values.len() as u64 != 1 << width => {
                fail("a table needs one value for each bit pattern")
            }
            FieldKind::Codebook(book)
                if book.length == 0 || book.values.len() as u128 != (book.length as u128) << width =>
            {
                fail("a codebook needs one vector of at least one element for each bit pattern")
            }
            FieldKind::Codebook(book) if book.order.iter().any(|&at| at as usize / book.length >= count) => {
                fail("a codebook's order reaches past the chosen vectors")
            }
            _ => Ok(Self { kind, pieces }),
        }
    }

    /// The pieces, low bits first.
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// The number of values in a block.
    pub fn count(&self) -> usize {
        match &self.kind {
            FieldKind::Codebook(book) if book.order.is_empty() => self.indices() * book.length,
            FieldKind::Codebook(book) => book.order.len(),
            _ => self.indices(),
        }
    }

    /// The number of bit patterns in a block. Only with a codebook does it differ from [`Field::count`].
    pub fn indices(&self) -> usize {
        self.pieces[0].at.len()
    }

    /// The total number of bits at an index.
    pub fn width(&self) -> u32 {
        self.pieces.iter().map(Piece::width).sum()
    }

    /// How the bits become a number.
    pub fn kind(&self) -> &FieldKind {
        &self.kind
    }

    /// The raw bits at an index.
    ///
    /// # Panics
    /// If `block` is shorter than the codec's blocks or `index` is not below [`Field::indices`].
    #[inline]
    #[doc(hidden)]
    pub fn bits(&self, block: &[u8], index: usize) -> u32 {
        let (mut bits, mut shift) = (0, 0);
        for piece in &self.pieces {
            bits |= piece.read(block, index) << shift;
            shift += piece.width;
        }
        bits
    }

    /// One value. Panics as [`Field::bits`] does.
    #[inline]
    #[doc(hidden)]
    pub fn value(&self, block: &[u8], index: usize) -> f32 {
        let (index, element) = if let FieldKind::Codebook(book) = &self.kind { book.place(index) } else { (index, 0) };
        let bits = self.bits(block, index);
        match &self.kind {
            FieldKind::Codebook(book) => book.values[bits as usize * book.length + element],
            FieldKind::Unsigned { zero } => (i64::from(bits) - i64::from(*zero)) as f32,
            FieldKind::Signed => {
                let unused = 32 - self.width();
                ((bits << unused) as i32 >> unused) as f32
            }
            FieldKind::F16 => f16::from_bits(bits as u16).to_f32(),
            FieldKind::BF16 => bf16::from_bits(bits as u16).to_f32(),
            FieldKind::F32 => f32::from_bits(bits),
            FieldKind::Table(values) => values[bits as usize],
        }
    }
}

/// A block layout and its decoding: `code * product(scale) + offset_sign * product(offset)`.
///
/// ```
/// use flowg_ir::{Codec, Field, FieldKind, Piece};
///
/// // Two signed nibbles in byte 0, times the unsigned scale in byte 1.
/// let code = Field::new(FieldKind::Signed, [Piece::new(4, [0, 4])])?;
/// let scale = Field::new(FieldKind::Unsigned { zero: 0 }, [Piece::new(8, [8])])?;
/// let codec = Codec::new("nibbles", 2, code, [scale])?;
/// assert_eq!(codec.decode(&[0xf3, 10]), [30.0, -10.0]);
/// # Ok::<(), flowg_ir::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Codec {
    name: String,
    bytes: usize,
    code: Field,
    scale: Vec<Field>,
    offset: Vec<Field>,
    subtract: bool,
}

impl Codec {
    /// A codec with blocks of `bytes` bytes, one element for each value of `code`, and no offset.
    pub fn new(name: impl Into<String>, bytes: usize, code: Field, scale: impl Into<Vec<Field>>) -> Result<Self> {
        Self { name: name.into(), bytes, code, scale: scale.into(), offset: Vec::new(), subtract: false }.checked()
    }

    /// The same codec with an offset term, whose sign is 1 or -1.
    pub fn with_offset(self, sign: f32, offset: impl Into<Vec<Field>>) -> Result<Self> {
        if sign.abs() != 1.0 {
            return Err(Error::invalid(format!("codec {:?}", self.name), "the offset's sign must be 1 or -1"));
        }
        let offset = offset.into();
        Self { subtract: sign < 0.0 && !offset.is_empty(), offset, ..self }.checked()
    }

    fn checked(self) -> Result<Self> {
        let fail = |cause: String| Err(Error::invalid(format!("codec {:?}", self.name), cause));
        if self.bytes > MAX_BLOCK || self.block() > MAX_BLOCK {
            return fail(format!("a block holds at most {MAX_BLOCK} elements and as many bytes"));
        }
        if self.scale.len().max(self.offset.len()) > MAX_FACTORS {
            return fail(format!("a scale or an offset has at most {MAX_FACTORS} fields"));
        }
        for field in [&self.code].into_iter().chain(&self.scale).chain(&self.offset) {
            if !self.block().is_multiple_of(field.count()) {
                return fail(format!("a field's {} values do not divide {} elements", field.count(), self.block()));
            }
            let outside = |piece: &Piece| {
                piece.at.iter().any(|&at| u64::from(at) + u64::from(piece.width) > 8 * self.bytes as u64)
            };
            if field.pieces.iter().any(outside) {
                return fail(format!("a field reaches past the block's {} bytes", self.bytes));
            }
        }
        Ok(self)
    }

    /// The name, such as `Q4_K`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Elements in a block.
    pub fn block(&self) -> usize {
        self.code.count()
    }

    /// Bytes in a block.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The field with one value for each element.
    pub fn code(&self) -> &Field {
        &self.code
    }

    /// The factors of the scale.
    pub fn scale(&self) -> &[Field] {
        &self.scale
    }

    /// The factors of the offset; none means that there is no offset.
    pub fn offset(&self) -> &[Field] {
        &self.offset
    }

    /// 1 if the offset is added, -1 if it is subtracted.
    pub fn offset_sign(&self) -> f32 {
        if self.subtract { -1.0 } else { 1.0 }
    }

    /// Decodes one block.
    ///
    /// # Panics
    /// If `block` is shorter than [`Codec::bytes`] or `out` than [`Codec::block`].
    #[doc(hidden)]
    pub fn decode_block(&self, block: &[u8], out: &mut [f32]) {
        let elements = self.block();
        // The longest run of elements over which no scale or offset changes.
        let run = self.scale.iter().chain(&self.offset).fold(elements, |run, field| gcd(run, elements / field.count()));
        for (group, out) in out[..elements].chunks_exact_mut(run).enumerate() {
            let first = group * run;
            let product = |fields: &[Field]| -> f32 {
                fields.iter().map(|field| field.value(block, first / (elements / field.count()))).product()
            };
            let scale = product(&self.scale);
            // Adding -0 changes nothing, not even the sign of a zero.
            let offset = if self.offset.is_empty() { -0.0 } else { self.offset_sign() * product(&self.offset) };
            for (index, element) in out.iter_mut().enumerate() {
                *element = self.code.value(block, first + index) * scale + offset;
            }
        }
    }

    /// Decodes every whole block in `data`.
    pub fn decode(&self, data: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; data.len() / self.bytes * self.block()];
        for (block, out) in data.chunks_exact(self.bytes).zip(values.chunks_exact_mut(self.block())) {
            self.decode_block(block, out);
        }
        values
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
