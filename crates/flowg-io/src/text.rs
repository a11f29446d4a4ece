//! What the text formats share: decoding a file, and spelling numbers.

use std::borrow::Cow;

use flowg_ir::{DType, Tensor};

/// How much of a file is looked at to tell text from other formats.
const HEAD_BYTES: usize = 512;

pub(crate) fn is_text(file: &[u8]) -> bool {
    let is_control = |byte: &u8| *byte < b' ' && !byte.is_ascii_whitespace() && *byte != 0x1a;
    matches!(file, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) || !file.iter().take(HEAD_BYTES).any(is_control)
}

/// UTF-8, UTF-16 with a byte order mark, or else Windows-1252. DOS's mark for the end is dropped.
pub(crate) fn decode(file: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(file) {
        Ok(text) => text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}').into(),
        Err(_) => encoding_rs::WINDOWS_1252.decode(file).0,
    }
}

/// Whether a cell among numbers or dates says that it has no value.
pub(crate) fn is_missing(word: &str) -> bool {
    let marks = ["n/a", "na", "#n/a", "null", "none", "-", "–", "—", "?", "\\N"];
    !word.ends_with(|c: char| c.is_ascii_digit()) && marks.iter().any(|mark| word.eq_ignore_ascii_case(mark))
}

/// The value of a number, `true` or `false`.
pub(crate) fn number(word: &str) -> Option<f64> {
    let flag = ["false", "true"].iter().position(|flag| word.eq_ignore_ascii_case(flag));
    flag.map(|flag| flag as f64).or_else(|| word.parse().ok())
}

/// Appends the element that `word` spells. An integer type takes only whole numbers within its range.
pub(crate) fn push_element(word: &str, dtype: DType, bytes: &mut Vec<u8>) -> Result<(), String> {
    let value = number(word).ok_or_else(|| format!("{word:?} is not a number"))?;
    let bits = match dtype {
        DType::F32 => word.parse().unwrap_or(value as f32).to_bits().into(),
        _ if let Some(bits) = crate::float_bits(dtype, value) => bits,
        _ => {
            let span = if dtype == DType::Bool { 2 } else { 1i128 << (8 * dtype.bytes()) };
            let least = if dtype.is_signed() { -span / 2 } else { 0 };
            let whole =
                word.parse().ok().or((value.fract() == 0.0 && value.abs() <= 2f64.powi(53)).then_some(value as i128));
            whole
                .filter(|whole| (least..least + span).contains(whole))
                .ok_or_else(|| format!("{word} is no {dtype}"))? as u64
        }
    };
    bytes.extend_from_slice(&bits.to_le_bytes()[..dtype.bytes()]);
    Ok(())
}

/// The shortest spelling of an element that reads back as the same value.
pub(crate) fn spell_one(tensor: &Tensor, index: usize) -> String {
    let (dtype, mut bytes) = (tensor.dtype(), [0; 8]);
    bytes[..dtype.bytes()].copy_from_slice(&tensor.bytes()[index * dtype.bytes()..][..dtype.bytes()]);
    let (bits, spare) = (u64::from_le_bytes(bytes), 64 - 8 * dtype.bytes());
    match dtype {
        DType::Bool => (bits != 0).to_string(),
        DType::F64 => format!("{:?}", f64::from_bits(bits)),
        DType::F32 => format!("{:?}", f32::from_bits(bits as u32)),
        DType::F16 => format!("{:?}", half::f16::from_bits(bits as u16).to_f32()),
        DType::BF16 => format!("{:?}", half::bf16::from_bits(bits as u16).to_f32()),
        _ if dtype.is_signed() => ((bits << spare).cast_signed() >> spare).to_string(),
        _ => bits.to_string(),
    }
}

pub(crate) fn spell(tensor: &Tensor) -> impl Iterator<Item = String> {
    (0..tensor.elements()).map(|index| spell_one(tensor, index))
}
