//! Numbers in text as the elements of a tensor.

use flowg_ir::{DType, Tensor};

use crate::text::{flag, number, spell_one};

/// A number of no more characters than this is the shortest spelling of its f32.
const SURE_CHARACTERS: usize = 6;

/// The elements of one type that words have spelled so far.
pub(crate) struct Elements {
    dtype: DType,
    bytes: Vec<u8>,
    /// Whether every word so far spells a value of each of [`Elements::EXACT`].
    are_exact: [bool; 3],
    has_rounded: bool,
    /// What the user should know: what was skipped, and the first number that was rounded.
    pub notes: Vec<String>,
}

impl Elements {
    const EXACT: [DType; 3] = [DType::Bool, DType::I64, DType::U64];

    /// The tensor that `read` fills, and gives the shape of. With no `dtype` it takes one that loses nothing.
    pub(crate) fn tensor(
        dtype: Option<DType>,
        notes: &mut Vec<String>,
        read: impl Fn(&mut Self) -> Result<Vec<usize>, String>,
    ) -> Result<Tensor, String> {
        let (is_open, dtype) = (dtype.is_none(), dtype.unwrap_or(DType::F64));
        let mut elements = Self { dtype, bytes: vec![], are_exact: [is_open; 3], has_rounded: false, notes: vec![] };
        let shape = read(&mut elements)?;
        if let Some(exact) = elements.are_exact.iter().position(|&is| is && !elements.bytes.is_empty()) {
            return Self::tensor(Some(Self::EXACT[exact]), notes, read);
        }
        notes.append(&mut elements.notes);
        Tensor::from_bytes(dtype, shape, elements.bytes).map_err(|error| error.to_string())
    }

    /// Appends the element that `word` spells, which must lie in the type's range.
    pub(crate) fn push(&mut self, word: &str) -> Result<(), String> {
        let value = number(word).ok_or_else(|| format!("{word:?} is not a number"))?;
        let [flags, signed, unsigned] = self.are_exact;
        self.are_exact = [
            flags && flag(word).is_some(),
            signed && word.parse::<i64>().is_ok(),
            unsigned && word.parse::<u64>().is_ok(),
        ];
        let bits = match self.dtype {
            DType::F32 => word.parse().unwrap_or(value as f32).to_bits().into(),
            dtype if let Some(bits) = crate::float_bits(dtype, value) => bits,
            dtype => whole(word, value, dtype).ok_or_else(|| format!("{word} is no {dtype}"))? as u64,
        };
        let bytes = &bits.to_le_bytes()[..self.dtype.bytes()];
        self.bytes.extend_from_slice(bytes);
        let may_round = match self.dtype {
            DType::F64 => value.abs() >= 2f64.powi(53) && word.parse::<i128>().is_ok(),
            DType::F32 if (value as f32).is_infinite() => true,
            DType::F32 => !self.has_rounded && word.len() > SURE_CHARACTERS && f64::from(value as f32) != value,
            dtype => dtype.is_float(),
        };
        if may_round && value.is_finite() { self.check_rounding(word, value, bytes) } else { Ok(()) }
    }

    fn check_rounding(&mut self, word: &str, value: f64, bytes: &[u8]) -> Result<(), String> {
        let dtype = self.dtype;
        let stored = Tensor::from_bytes(dtype, [1], bytes.to_vec()).map_err(|error| error.to_string())?;
        let nearest = stored.to_f64()[0];
        if nearest.is_infinite() {
            return Err(format!("{word} is too large for {dtype}"));
        } else if self.has_rounded {
            return Ok(());
        }
        let spelled = spell_one(&stored, 0);
        self.has_rounded = match dtype {
            DType::F64 => word.parse() != Ok(nearest as i128),
            _ => nearest != value && spelled.parse() != Ok(value),
        };
        self.notes
            .extend(self.has_rounded.then(|| format!("its numbers are rounded to {dtype}, as {word} to {spelled}")));
        Ok(())
    }
}

/// The integer that a word spells, if the type holds it.
fn whole(word: &str, value: f64, dtype: DType) -> Option<i128> {
    let span = if dtype == DType::Bool { 2 } else { 1i128 << (8 * dtype.bytes()) };
    let least = if dtype.is_signed() { -span / 2 } else { 0 };
    let whole = word.parse().ok().or((value.fract() == 0.0 && value.abs() <= 2f64.powi(53)).then_some(value as i128));
    whole.filter(|whole| (least..least + span).contains(whole))
}
