//! Tensors as tables of numbers.

use std::path::Path;

use flowg_ir::{DType, Tensor, Type};

use crate::text::{number, push_element, spell};
use crate::{Error, write_file};

/// The separator of the last row with a digit, since titles and headers come first.
fn separator(text: &str) -> u8 {
    let row = text.rsplit(['\n', '\r']).find(|row| row.contains(|c: char| c.is_ascii_digit())).unwrap_or("");
    [b'\t', b';', b'|', b',', b' '].into_iter().find(|&mark| row.trim().as_bytes().contains(&mark)).unwrap_or(b',')
}

/// Whether a comma in `word` could as well group thousands as start a fraction.
fn is_ambiguous(word: &str) -> bool {
    let parts = word.trim_start_matches(['-', '+']).split_once(',');
    parts.is_some_and(|(whole, rest)| rest.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0'))
}

/// Whether a cell can belong to a title or a header. A damaged number or a mark for a missing one cannot.
fn is_label(word: &str) -> bool {
    let missing = ["n/a", "na", "#n/a", "null", "none", "-"].iter().any(|mark| word.eq_ignore_ascii_case(mark));
    !missing && number(word).is_none() && !word.starts_with(|c: char| c.is_ascii_digit())
}

pub(crate) fn parse(text: &str, wanted: Option<Type>) -> Result<Tensor, String> {
    let (dtype, separator) = (wanted.as_ref().map_or(DType::F32, Type::dtype), separator(text));
    let mut reader = ::csv::ReaderBuilder::new();
    let reader = reader
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(::csv::Trim::All)
        .from_reader(text.as_bytes());
    let (mut rows, mut columns, mut bytes) = (0, 0, Vec::new());
    // The first cell whose comma is ambiguous, and whether any other comma settles the question.
    let (mut doubt, mut settled) = (None, false);
    for record in reader.into_records() {
        let record = record.map_err(|cause| cause.to_string())?;
        let line = record.position().map_or(0, ::csv::Position::line);
        let mut cells: Vec<_> = record.iter().filter(|cell| separator != b' ' || !cell.is_empty()).collect();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
        let words: Vec<_> = cells.iter().map(|cell| cell.replace(',', ".").replace('\u{2212}', "-")).collect();
        if cells.is_empty() || (rows == 0 && words.iter().all(|word| is_label(word))) {
            continue;
        }
        if rows > 0 && cells.len() != columns {
            return Err(format!("line {line} has {} values, but the rows above have {columns}", cells.len()));
        }
        (rows, columns) = (rows + 1, cells.len());
        for (index, (cell, word)) in cells.iter().zip(&words).enumerate() {
            let place = || format!("line {line}, column {}", index + 1);
            if is_ambiguous(cell) {
                doubt.get_or_insert_with(|| {
                    format!("{}: {cell:?} may have a decimal comma or group thousands", place())
                });
            } else {
                settled |= cell.contains(',');
            }
            // An error quotes the cell as it was written.
            push_element(if number(word).is_some() { word } else { cell }, dtype, &mut bytes)
                .map_err(|cause| format!("{}: {cause}", place()))?;
        }
    }
    let shape = match (wanted.map(|ty| ty.rank()), doubt) {
        (_, Some(doubt)) if !settled => return Err(format!("{doubt}; write it with a decimal point and no groups")),
        _ if rows == 0 => return Err("it has no row of numbers".into()),
        (Some(0), _) if rows * columns == 1 => vec![],
        (Some(1), _) if rows == 1 || columns == 1 => vec![rows * columns],
        (Some(rank @ 3..), _) => [vec![1; rank - 2], vec![rows, columns]].concat(),
        _ => vec![rows, columns],
    };
    Tensor::from_bytes(dtype, shape, bytes).map_err(|error| error.to_string())
}

/// Writes one row for each run of the last axis; a vector is one column.
pub fn write(path: &Path, tensor: &Tensor) -> Result<(), Error> {
    let columns = if let [_, .., last] = tensor.shape() { *last } else { 1 };
    let end = |index: usize| if (index + 1).is_multiple_of(columns) { '\n' } else { ',' };
    write_file(path, |out| spell(tensor).enumerate().try_for_each(|(index, word)| write!(out, "{word}{}", end(index))))
}
