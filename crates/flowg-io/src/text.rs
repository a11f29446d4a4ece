//! What the text formats share: decoding a file, and spelling numbers.

use flowg_ir::{DType, Tensor};

/// UTF-8, or UTF-16 with a byte order mark. Other bytes can only be in labels, and are replaced.
pub(crate) fn decode(file: &[u8]) -> String {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
    };
    match file {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    }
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
        DType::F64 => value.to_bits(),
        DType::F32 => word.parse().unwrap_or(value as f32).to_bits().into(),
        DType::F16 => half::f16::from_f64(value).to_bits().into(),
        DType::BF16 => half::bf16::from_f64(value).to_bits().into(),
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

/// The shortest spelling of each element that reads back as the same value.
pub(crate) fn spell(tensor: &Tensor) -> Box<dyn Iterator<Item = String> + '_> {
    match tensor.dtype() {
        DType::Bool => Box::new(tensor.bytes().iter().map(|&byte| (byte != 0).to_string())),
        DType::U64 => Box::new(tensor.bytes().as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes).to_string())),
        DType::F64 => Box::new(tensor.to_f64().into_iter().map(|value| format!("{value:?}"))),
        dtype if dtype.is_float() => Box::new(tensor.to_f32().into_iter().map(|value| format!("{value:?}"))),
        _ => Box::new(tensor.to_i64().into_iter().map(|value| value.to_string())),
    }
}
