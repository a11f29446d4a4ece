//! What the text formats share: decoding a file, and spelling numbers.

use std::borrow::Cow;

use encoding_rs::UTF_8;
use flowg_ir::{DType, Tensor};

use crate::{Error, ErrorKind, Source};

/// How much of a file is looked at to tell text from other formats.
const HEAD_BYTES: usize = 512;

fn control_bytes(file: &[u8]) -> usize {
    let is_control = |byte: &&u8| **byte < b' ' && !byte.is_ascii_whitespace() && **byte != 0x1a;
    match file {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => 0,
        _ => file.iter().take(HEAD_BYTES).filter(is_control).count(),
    }
}

pub(crate) fn is_text(file: &[u8]) -> bool {
    control_bytes(file) == 0
}

/// Whether a file is an archive, or has more control characters than a few odd cells would give it.
pub(crate) fn is_packed(file: &[u8]) -> bool {
    matches!(file, [b'P', b'K', 3, 4, ..] | [0x1f, 0x8b, ..]) || 8 * control_bytes(file) > file.len().min(HEAD_BYTES)
}

/// A file's text: by its byte order mark, or else in the encoding that was named for it, or else in UTF-8.
/// If it does not decode, the number of the first line that does not, and the encoding's name.
pub(crate) fn text_of(source: &Source) -> Result<Cow<'_, str>, (usize, &'static str)> {
    let (text, encoding, is_damaged) = source.encoding().unwrap_or(UTF_8).decode(source.bytes());
    if !is_damaged {
        return Ok(text);
    }
    // A sound file may hold the replacement character too, so the decoder has to tell where it stops.
    let mut sound = String::with_capacity(text.len() + 4);
    _ = encoding.new_decoder().decode_to_string_without_replacement(source.bytes(), &mut sound, true);
    Err((1 + sound.matches('\n').count().max(sound.matches('\r').count()), encoding.name()))
}

/// The text of a data file. DOS's mark for the end is dropped.
pub(crate) fn decode(source: &Source) -> Result<Cow<'_, str>, Error> {
    let refusal = |(line, encoding)| {
        let cause = format!(
            "line {line} is not valid {encoding}; name the file's encoding, as with `encoding = \"windows-1252\"` in \
             Lux or `--encoding windows-1252`"
        );
        source.error(cause).of_kind(ErrorKind::Encoding)
    };
    Ok(match text_of(source).map_err(refusal)? {
        Cow::Borrowed(text) => text.trim_end_matches('\u{1a}').into(),
        Cow::Owned(text) if text.ends_with('\u{1a}') => text.trim_end_matches('\u{1a}').to_owned().into(),
        text => text,
    })
}

/// Whether a cell among numbers or dates says that it has no value.
pub fn is_missing(word: &str) -> bool {
    let marks = ["n/a", "na", "#n/a", "null", "none", "-", "–", "—", "?", "\\N"];
    !word.ends_with(|c: char| c.is_ascii_digit()) && marks.iter().any(|mark| word.eq_ignore_ascii_case(mark))
}

/// `true` or `false`, in any case.
pub(crate) fn flag(word: &str) -> Option<bool> {
    ["false", "true"].iter().position(|flag| word.eq_ignore_ascii_case(flag)).map(|at| at == 1)
}

/// The value of a number, `true` or `false`.
pub(crate) fn number(word: &str) -> Option<f64> {
    flag(word).map(f64::from).or_else(|| word.parse().ok())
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
