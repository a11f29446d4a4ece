//! A table's columns as arrays whose values mark the empty cells, and back.

use flowg_io::table::{Column, Kind, Style};
use flowg_ir::{DType, Tensor};

use crate::labels::{Labels, nullable};
use crate::{Error, ErrorKind};

/// Each element's bits, with the sign of an integer carried through all 64.
pub(crate) fn words(values: &Tensor) -> impl Iterator<Item = u64> {
    let dtype = values.dtype();
    let spare = if dtype.is_integer() && dtype.is_signed() { 64 - 8 * dtype.bytes() } else { 0 };
    values.bytes().chunks_exact(dtype.bytes()).map(move |bytes| {
        let word = bytes.iter().rev().fold(0u64, |word, &byte| word << 8 | u64::from(byte));
        ((word << spare).cast_signed() >> spare).cast_unsigned()
    })
}

/// A tensor of the low bytes of each word.
pub(crate) fn tensor(dtype: DType, shape: &[usize], words: impl Iterator<Item = u64>) -> Result<Tensor, Error> {
    let mut bytes = Vec::with_capacity(shape.iter().product::<usize>() * dtype.bytes());
    words.for_each(|word| bytes.extend_from_slice(&word.to_le_bytes()[..dtype.bytes()]));
    Ok(Tensor::from_bytes(dtype, shape, bytes)?)
}

/// Among floats any NaN is an empty cell, but for this one, which a file spelled out.
fn spelled_nan(dtype: DType) -> u64 {
    flowg_io::float_bits(dtype, f64::NAN).unwrap_or_default() | 1
}

pub(crate) fn cells(column: &Column) -> Result<(Tensor, Labels), Error> {
    let (values, dtype) = (column.values(), column.values().dtype());
    let is_valid = |row: usize| column.valid().is_none_or(|valid| valid.bytes()[row] != 0);
    let labels = match column.kind() {
        Kind::Text(texts) => return Ok((values.clone(), Labels::Texts(texts.clone()))),
        Kind::Date => Labels::Dates,
        Kind::Time(clock) => Labels::Times(clock.clone()),
        _ if dtype.is_float() => {
            let floats = values.to_f64();
            let mark = |(row, word)| if is_valid(row) && f64::is_nan(floats[row]) { spelled_nan(dtype) } else { word };
            return Ok((tensor(dtype, values.shape(), words(values).enumerate().map(mark))?, Labels::None));
        }
        _ if column.valid().is_some() => Labels::Integers(dtype),
        _ => Labels::None,
    };
    if column.valid().is_none() {
        return Ok((values.clone(), labels));
    }
    let (empty, wide) = (labels.empty() as u64, if labels == Labels::Dates { dtype } else { nullable(dtype) });
    if words(values).any(|word| word == empty) {
        return Err(Error::new(
            ErrorKind::Io,
            format!("column {:?} has empty cells and {empty}, which marks them", column.name()),
        ));
    }
    let marked = words(values).enumerate().map(|(row, word)| if is_valid(row) { word } else { empty });
    Ok((tensor(wide, values.shape(), marked)?, labels))
}

pub(super) fn column(name: &str, values: &Tensor, labels: &Labels, style: Style) -> Result<Column, Error> {
    let kind = match labels {
        Labels::None | Labels::Integers(_) => Kind::Plain,
        Labels::Texts(texts) => Kind::Text(texts.clone()),
        Labels::OpenTexts => return Err(super::malformed()),
        Labels::Dates => Kind::Date,
        Labels::Times(clock) => Kind::Time(clock.clone()),
    };
    let valid: Vec<u8> = match labels {
        Labels::None if values.dtype().is_float() => {
            let is_valid = |(value, word): (f64, u64)| !value.is_nan() || word == spelled_nan(values.dtype());
            values.to_f64().into_iter().zip(words(values)).map(is_valid).map(u8::from).collect()
        }
        Labels::None => vec![],
        _ => words(values).map(|word| u8::from(word != labels.empty() as u64)).collect(),
    };
    let values = match labels {
        Labels::Integers(own) => {
            tensor(*own, values.shape(), words(values).zip(&valid).map(|(word, &is_valid)| word * u64::from(is_valid)))?
        }
        _ => values.clone(),
    };
    let valid = valid.contains(&0).then(|| Tensor::from_bytes(DType::Bool, values.shape(), valid)).transpose()?;
    let style = if labels.categories().is_some() { style.ordered() } else { style };
    Ok(Column::new(name, kind, values, valid)?.with_style(style))
}

/// Floats in a narrower type, as a cast gives them.
pub(crate) fn rounded(values: &Tensor, dtype: DType) -> Result<Tensor, Error> {
    let bits = |value| flowg_io::float_bits(dtype, value).unwrap_or_default();
    tensor(dtype, values.shape(), values.to_f64().into_iter().map(bits))
}
