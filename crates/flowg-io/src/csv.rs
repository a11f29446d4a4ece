//! CSV: its dialects, and tensors as tables of numbers.

use std::collections::BTreeMap;
use std::path::Path;

use ::csv::StringRecord;
use flowg_ir::{DType, Tensor, Type};

use crate::text::{is_missing, number, push_element, spell};
use crate::{Error, write_file};

/// How many rows decide what the separator and the header are.
const SAMPLE_ROWS: usize = 200;

/// A file's text, and what separates its cells.
#[derive(Clone, Copy)]
pub(crate) struct Dialect<'a> {
    pub text: &'a str,
    pub separator: u8,
}

/// The commonest length of a row, and how many rows have it. A tie goes to the longer.
pub(crate) fn usual_length(rows: &[StringRecord]) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    rows.iter().for_each(|row| *counts.entry(row.len()).or_insert(0) += 1);
    counts.into_iter().max_by_key(|&(_, count)| count).unwrap_or((1, 0))
}

fn is_blank(record: &StringRecord) -> bool {
    record.as_slice().trim_start().is_empty()
}

impl<'a> Dialect<'a> {
    /// Takes the separator that Excel's `sep=` names, or that cuts the most rows alike, or else `otherwise`.
    pub(crate) fn of(text: &'a str, otherwise: u8) -> Self {
        if let [b's', b'e', b'p', b'=', separator, b'\r' | b'\n', ..] = *text.as_bytes() {
            return Self { text: &text[5..], separator };
        }
        let with = |separator| Self { text, separator };
        let score = |separator| {
            let (cut, whole): (Vec<_>, Vec<_>) = with(separator).sample().into_iter().partition(|row| row.len() > 1);
            let alike = usual_length(&cut).1;
            (alike > 0 && (alike >= whole.len() || alike > 1 && whole.len() < 8)).then_some((alike, separator))
        };
        // The last of equals wins.
        with(b",|;\t".iter().copied().filter_map(score).max_by_key(|score| score.0).map_or(otherwise, |score| score.1))
    }

    fn reader(&self, bytes: usize) -> ::csv::Reader<&'a [u8]> {
        let text = &self.text.as_bytes()[..self.text.floor_char_boundary(bytes)];
        ::csv::ReaderBuilder::new().delimiter(self.separator).has_headers(false).flexible(true).from_reader(text)
    }

    /// The first rows that are not empty.
    pub(crate) fn sample(&self) -> Vec<StringRecord> {
        self.reader(1 << 24).into_records().flatten().filter(|record| !is_blank(record)).take(SAMPLE_ROWS).collect()
    }

    /// Visits each row that is not empty, with the number of its first line.
    pub(crate) fn walk(&self, mut visit: impl FnMut(usize, &StringRecord) -> Result<(), String>) -> Result<(), String> {
        let (mut reader, mut record, bytes) = (self.reader(usize::MAX), StringRecord::new(), self.text.as_bytes());
        let (mut line, mut counted) = (1, 0);
        while reader.read_record(&mut record).map_err(|cause| cause.to_string())? {
            // The reader's own position lies before the empty lines that it skipped.
            let from = record.position().map_or(0, |position| position.byte() as usize);
            let start = from + bytes[from..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
            let passed = &bytes[counted..start];
            let feeds = passed.iter().filter(|&&byte| byte == b'\n').count();
            line += if feeds > 0 { feeds } else { passed.iter().filter(|&&byte| byte == b'\r').count() };
            counted = start;
            let is_last = reader.position().byte() as usize == bytes.len();
            if is_last && record.as_slice().contains(['\n', '\r']) && self.text[start..].matches('"').count() % 2 == 1 {
                return Err(format!("line {line} opens a quotation that never ends"));
            } else if !is_blank(&record) {
                visit(line, &record)?;
            }
        }
        Ok(())
    }
}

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

pub(crate) fn parse(text: &str, wanted: Option<Type>) -> Result<Tensor, String> {
    let (dtype, dialect) = (wanted.as_ref().map_or(DType::F32, Type::dtype), Dialect::of(text, b' '));
    let (mut rows, mut columns, mut bytes) = (0, 0, Vec::new());
    // The first cell whose comma is ambiguous, and whether any other comma settles the question.
    let (mut doubt, mut settled) = (None, false);
    dialect.walk(|line, record| {
        let cells = record.iter().map(str::trim);
        let mut cells: Vec<_> = cells.filter(|cell| dialect.separator != b' ' || !cell.is_empty()).collect();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
        let words: Vec<_> = cells.iter().map(|cell| cell.replace(',', ".").replace('\u{2212}', "-")).collect();
        if cells.is_empty() || (rows == 0 && words.iter().all(|word| is_label(word))) {
            return Ok(());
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
        Ok(())
    })?;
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
    write_file(path, |out| {
        spell(tensor).map(inert_number).enumerate().try_for_each(|(index, word)| write!(out, "{word}{}", end(index)))
    })
}
