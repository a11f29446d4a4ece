//! Texts as the cells of a CSV file, which no spreadsheet computes, and back.

use std::borrow::Cow;
use std::io::{self, Write};

use crate::csv::inert_number;
use crate::table::survey::is_value;
use crate::table::{Table, is_numeral};

/// What ends a cell in a spreadsheet whose locale has another separator than the file, and that so misses its quotes.
const BREAKS: [char; 5] = [',', ';', '\t', '\n', '\r'];

/// Whether a spreadsheet would compute the text, were it not for the apostrophes that it may start with.
fn is_formula(text: &str) -> bool {
    let text = text.trim_start_matches('\'');
    let bare = text.trim_start_matches(|c: char| c == '"' || c.is_whitespace());
    text.starts_with(['\t', '\r']) || bare.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
}

/// Puts an apostrophe before each formula.
fn inert(cell: String) -> String {
    if is_numeral(&cell) {
        return cell;
    }
    cell.split_inclusive(BREAKS).flat_map(|part| [if is_formula(part) { "'" } else { "" }, part]).collect()
}

pub(super) fn restored(cell: &str) -> Cow<'_, str> {
    let bare = |part| str::strip_prefix(part, '\'').filter(|rest| is_formula(rest)).unwrap_or(part);
    if cell.contains('\'') { cell.split_inclusive(BREAKS).map(bare).collect() } else { cell.into() }
}

/// Quotes keep spaces, and what any reader might take for a separator.
fn text(cell: String, is_quoted: bool) -> String {
    let cell = inert(cell);
    if is_quoted || cell.trim().len() != cell.len() || cell.contains(BREAKS) || cell.contains(['"', '|']) {
        format!("\"{}\"", cell.replace('"', "\"\""))
    } else {
        cell
    }
}

fn write_row(out: &mut dyn Write, cells: impl Iterator<Item = String>, separator: u8) -> io::Result<()> {
    let cells: Vec<_> = cells.collect();
    // Without quotes, a row of nulls would look like the padding that spreadsheets leave.
    let mark = if cells.iter().all(String::is_empty) { "\"\"" } else { "" };
    writeln!(out, "{mark}{}", cells.join(char::from(separator).encode_utf8(&mut [0; 4])))
}

pub(in crate::table) fn write(out: &mut dyn Write, table: &Table, separator: u8) -> io::Result<()> {
    if table.columns.is_empty() {
        return Ok(());
    }
    let names = table.columns.iter().map(|column| text(column.name.clone(), is_value(&column.name)));
    write_row(out, names, separator)?;
    for row in 0..table.rows() {
        let cells = table.columns.iter().map(|column| match column.cell(row) {
            Some(cell) if column.is_number(row) => inert_number(cell),
            cell => text(cell.unwrap_or_default(), false),
        });
        write_row(out, cells, separator)?;
    }
    Ok(())
}
