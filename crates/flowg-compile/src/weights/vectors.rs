//! Codes from a codebook, in the form that every device decodes: each run of four or eight elements is one vector of
//! small integers, and may have signs of its own.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use flowg_ir::{Codebook, Codec, Field, FieldKind};

/// The most bits in an index. Such a codebook fits workgroup memory, and a first-level cache.
const WIDEST_INDEX: u32 = 12;

/// How the blocks of a codec become indices of vectors.
#[derive(Debug)]
pub struct Vectors {
    /// Elements in a vector: 4 or 8.
    pub length: usize,
    /// Bits in an index.
    pub width: u32,
    /// A vector for each index. If there are signs, all elements are positive.
    pub entries: Vec<i8>,
    /// What the integers are to be multiplied by.
    pub unit: f32,
    /// The factors of the codec's scale, without the signs.
    pub scale: Vec<Field>,
    code: Field,
    /// The field, and for each of its bit patterns which of eight elements are negative.
    signs: Option<(Field, Vec<u8>)>,
    regrouping: Option<Regrouping>,
}

/// For a codebook whose own vectors are not such runs. The new one has every vector of its levels, so an index is a
/// number whose digits are levels.
#[derive(Debug)]
struct Regrouping {
    base: u32,
    /// For each value of the old codebook, which level it is.
    digits: Vec<u8>,
    old_length: usize,
    /// [`Codebook::place`] of each element.
    places: Vec<(usize, usize)>,
}

/// The values as signed bytes times a power of two.
fn integers(values: &[f32]) -> Option<(Vec<i8>, f32)> {
    let unit =
        (0..16).map(|n| 0.5f32.powi(n)).find(|unit| values.iter().all(|x| f32::from((x / unit) as i8) * unit == *x))?;
    Some((values.iter().map(|x| (x / unit) as i8).collect(), unit))
}

fn codebook(field: &Field) -> Option<&Arc<Codebook>> {
    if let FieldKind::Codebook(book) = field.kind() { Some(book) } else { None }
}

/// Which elements each bit pattern negates, if the field holds nothing but a sign for each element.
fn sign_masks(field: &Field, block: usize) -> Option<Vec<u8>> {
    let book = codebook(field).filter(|book| book.length() == 8 && book.order().is_empty())?;
    let mask = |eight: &[f32]| eight.iter().rev().fold(0, |mask, &x| mask << 1 | u8::from(x < 0.0));
    (field.count() == block && book.values().iter().all(|x| x.abs() == 1.0))
        .then(|| book.values().chunks(8).map(mask).collect())
}

/// The different values, in ascending order.
pub fn distinct(values: &[i8]) -> Vec<i8> {
    let mut seen = [false; 256];
    values.iter().for_each(|&value| seen[usize::from(value as u8)] = true);
    (i8::MIN..=i8::MAX).filter(|&value| seen[usize::from(value as u8)]).collect()
}

impl Vectors {
    /// Nothing, unless the code is from a codebook of small integers that is not too large.
    pub fn of(codec: &Codec) -> Option<Self> {
        let (code, block) = (codec.code().clone(), codec.block());
        let book = codebook(codec.code()).filter(|_| block.is_multiple_of(32))?;
        let ((entries, unit), mut scale) = (integers(book.values())?, codec.scale().to_vec());
        let signs = scale.iter().enumerate().find_map(|(at, field)| Some((at, sign_masks(field, block)?)));
        let signs = signs.map(|(at, masks)| (scale.remove(at), masks));
        if signs.is_some() && entries.iter().any(|&entry| entry <= 0) {
            return None;
        }
        let (length, width) = (book.length(), code.width());
        let own = Self { length, width, entries, unit, scale, code, signs, regrouping: None };
        if matches!(length, 4 | 8) && book.order().is_empty() && width <= WIDEST_INDEX {
            return Some(own);
        }
        let levels = distinct(&own.entries);
        let base = levels.len().max(2);
        let length =
            [8, 4].into_iter().find(|&length| base.checked_pow(length).is_some_and(|n| n <= 1 << WIDEST_INDEX))?;
        let width = base.pow(length).next_power_of_two().ilog2();
        let level = |index: usize, i: u32| levels[index / base.pow(i) % levels.len()];
        let regrouping = Regrouping {
            base: base as u32,
            digits: own.entries.iter().map(|entry| levels.partition_point(|level| level < entry) as u8).collect(),
            old_length: own.length,
            places: (0..block).map(|element| book.place(element)).collect(),
        };
        let entries = (0..1 << width).flat_map(|index| (0..length).map(move |i| level(index, i))).collect();
        Some(Self { length: length as usize, width, entries, regrouping: Some(regrouping), ..own })
    }

    /// Whether elements have signs of their own.
    pub fn has_signs(&self) -> bool {
        self.signs.is_some()
    }

    /// The words that [`Vectors::signs`] writes for a block.
    pub fn sign_words(&self) -> usize {
        if self.has_signs() { self.code.count() / 32 } else { 0 }
    }

    /// The words that [`Vectors::indices`] writes for a block.
    pub fn index_words(&self) -> usize {
        (self.code.count() / self.length * self.width as usize).div_ceil(32)
    }

    /// Writes a bit for each element of a block, which is set if it is negative.
    pub fn signs(&self, block: &[u8], words: &mut [u32]) {
        let Some((field, masks)) = &self.signs else { return };
        for (number, word) in words[..self.sign_words()].iter_mut().enumerate() {
            *word = u32::from_le_bytes([0, 1, 2, 3].map(|i| masks[field.bits(block, 4 * number + i) as usize]));
        }
    }

    /// Writes the indices of a block one after another, low bits first.
    pub fn indices(&self, block: &[u8], words: &mut [u32]) {
        words[..self.index_words()].fill(0);
        for number in 0..self.code.count() / self.length {
            let (index, bit) = (self.index(block, number), number * self.width as usize);
            words[bit / 32] |= index << (bit % 32);
            if bit % 32 + self.width as usize > 32 {
                words[bit / 32 + 1] |= index >> (32 - bit % 32);
            }
        }
    }

    fn index(&self, block: &[u8], number: usize) -> u32 {
        let Some(Regrouping { base, digits, old_length, places }) = &self.regrouping else {
            return self.code.bits(block, number);
        };
        places[number * self.length..][..self.length].iter().rev().fold(0, |index, &(old, element)| {
            index * base + u32::from(digits[self.code.bits(block, old) as usize * old_length + element])
        })
    }
}

/// The codebook as a kernel reads it, which lies after the tiles of its matrix.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Book {
    /// For each entry, the bytes of its quads in [`super::QUAD_ORDER`].
    pub(crate) words: Vec<u32>,
    /// Words in an entry: 1 or 2.
    pub(crate) entry_words: u32,
    /// If two quads share a word, as nibbles: an element is `nibble × step - zero`.
    pub(crate) nibbles: Option<Nibbles>,
    /// If only half of the entries are there: what the top bit of an index adds to a word.
    pub(crate) top: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Nibbles {
    pub(crate) step: u32,
    pub(crate) zero: i32,
}

impl Book {
    /// As small as can be, since each workgroup copies it.
    pub(crate) fn new(vectors: &Vectors) -> Self {
        let levels: Vec<i32> = distinct(&vectors.entries).into_iter().map(i32::from).collect();
        let fits =
            |&step: &i32| levels.iter().map(|x| x - levels[0]).all(|x| x % step == 0 && x / step < 16 && x < 128);
        let step = (1..=8).find(fits).filter(|_| vectors.length == 8 && !vectors.has_signs());
        let quad = |quad: &[i8]| {
            let byte = |x: i8| step.map_or(x.into(), |step| (i32::from(x) - levels[0]) / step) as u8;
            u32::from_le_bytes(super::QUAD_ORDER.map(|element| byte(quad[element as usize])))
        };
        let mut words: Vec<u32> = vectors.entries.chunks(4).map(quad).collect();
        if step.is_some() {
            words = words.chunks(2).map(|quads| quads[0] | quads[1] << 4).collect();
        }
        let (entry_words, half) = (words.len() as u32 >> vectors.width, words.len() / 2);
        let difference = |at: usize| words[half + at].wrapping_sub(words[at]);
        let top = (0..half).all(|at| difference(at) == difference(0)).then(|| difference(0));
        words.truncate(if top.is_some() { half } else { 2 * half });
        Self { words, entry_words, nibbles: step.map(|step| Nibbles { step: step as u32, zero: -levels[0] }), top }
    }

    pub(crate) fn bytes(&self) -> u32 {
        4 * self.words.len() as u32
    }

    pub(crate) fn entries(&self) -> u32 {
        self.words.len() as u32 / self.entry_words
    }
}

/// Both, for a layout. They follow from its codec, so they need not tell layouts apart.
#[derive(Clone, Debug)]
pub(crate) struct Lookup {
    pub(crate) vectors: Arc<Vectors>,
    pub(crate) book: Arc<Book>,
}

impl PartialEq for Lookup {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Lookup {}

impl Hash for Lookup {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}
