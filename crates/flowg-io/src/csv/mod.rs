//! Tensors as CSV files of numbers.

mod dialect;

use std::path::Path;

use flowg_ir::Tensor;

pub(crate) use self::dialect::{Dialect, Lines, Row, Sample, excerpt};
use crate::elements::Elements;
use crate::text::{is_missing, number, spell};
use crate::{Error, write_file};

/// A spreadsheet would take `-inf` for a formula.
pub(crate) fn inert_number(word: String) -> String {
    if word == "-inf" { "-1e999".into() } else { word }
}

/// Whether a comma in `word` could as well group thousands as start a fraction.
fn is_ambiguous(word: &str) -> bool {
    let parts = word.trim_start_matches(['-', '+']).split_once(',');
    parts.is_some_and(|(whole, rest)| rest.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0'))
}

/// Whether a cell can belong to a title or a header. A damaged number or a mark for a missing one cannot.
fn is_label(word: &str) -> bool {
    !is_missing(word) && number(word).is_none() && !word.starts_with(|c: char| c.is_ascii_digit())
}

/// Adds the numbers to `elements`, and gives their shape: that of a matrix, unless another `rank` is wanted.
pub(crate) fn parse(text: &str, rank: Option<usize>, elements: &mut Elements) -> Result<Vec<usize>, String> {
    let (dialect, mut rows, mut columns, mut empty_row) = (Dialect::of(text, b' '), 0, 0, None);
    // The first cell whose comma is ambiguous, and whether any other comma settles the question.
    let (mut doubt, mut settled) = (None, false);
    dialect.walk(|row| {
        let (line, cells) = (row.line, row.record.iter().map(str::trim).take(row.extent()));
        let cells: Vec<_> = cells.filter(|cell| dialect.separator != b' ' || !cell.is_empty()).collect();
        let words: Vec<_> = cells.iter().map(|cell| cell.replace(',', ".").replace('\u{2212}', "-")).collect();
        if row.is_blank() && !row.raw.starts_with('"') {
            empty_row = empty_row.or((rows > 0 && !row.raw.trim().is_empty()).then_some(line));
            return Ok(());
        } else if let Some(line) = empty_row.or(row.is_blank().then_some(line)) {
            return Err(format!("line {line} has only empty cells; write NaN there, or delete it"));
        } else if rows == 0 && words.iter().all(|word| is_label(word)) {
            elements.notes.push(format!("line {line} is skipped as a title or a header: {}", excerpt(row.raw)));
            return Ok(());
        } else if rows > 0 && cells.len() != columns {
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
            let word = if number(word).is_some() { word } else { *cell };
            elements.push(word).map_err(|cause| format!("{}: {cause}", place()))?;
        }
        Ok(())
    })?;
    Ok(match (rank, doubt) {
        (_, Some(doubt)) if !settled => return Err(format!("{doubt}; write it with a decimal point and no groups")),
        _ if rows == 0 => return Err("it has no row of numbers".into()),
        (Some(0), _) if rows * columns == 1 => vec![],
        (Some(1), _) if rows == 1 || columns == 1 => vec![rows * columns],
        (Some(rank @ 3..), _) => [vec![1; rank - 2], vec![rows, columns]].concat(),
        _ => vec![rows, columns],
    })
}

/// Writes one row for each run of the last axis; a vector is one column.
pub fn write(path: &Path, tensor: &Tensor) -> Result<(), Error> {
    let columns = if let [_, .., last] = tensor.shape() { *last } else { 1 };
    let end = |index: usize| if (index + 1).is_multiple_of(columns) { '\n' } else { ',' };
    write_file(path, |out| {
        spell(tensor).map(inert_number).enumerate().try_for_each(|(index, word)| write!(out, "{word}{}", end(index)))
    })
}
