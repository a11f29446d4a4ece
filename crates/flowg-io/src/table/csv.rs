//! Tables as CSV.

use std::borrow::Cow;
use std::io::{self, Write};

use ::csv::StringRecord;

use super::infer::{self, Cell, Cells};
use super::{Column, Kind, Options, Table, date, number};
use crate::csv::{Dialect, inert_number};
use crate::text::is_missing;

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
    cell.split_inclusive(BREAKS).flat_map(|part| [if is_formula(part) { "'" } else { "" }, part]).collect()
}

fn restored(cell: &str) -> Cow<'_, str> {
    let bare = |part| str::strip_prefix(part, '\'').filter(|rest| is_formula(rest)).unwrap_or(part);
    if cell.contains('\'') { cell.split_inclusive(BREAKS).map(bare).collect() } else { cell.into() }
}

fn is_value(cell: &str) -> bool {
    number::is_number(cell) || [true, false].into_iter().any(|day_first| date::parse(cell, day_first).is_some())
}

fn filled(record: &StringRecord) -> impl Iterator<Item = &str> {
    record.iter().map(str::trim).filter(|cell| !cell.is_empty())
}

/// The number of cells up to the last that is not empty.
fn extent(record: &StringRecord) -> usize {
    record.len() - record.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
}

/// How many of the first rows are titles.
fn titles(sample: &[StringRecord], usual: usize) -> usize {
    let is_label = |record: &&StringRecord| filled(record).all(|cell| !is_value(cell) && !is_missing(cell));
    let width = sample.iter().filter(|record| record.len() == usual).map(extent).max().unwrap_or(0);
    let is_title = |record: &&StringRecord| {
        let count = filled(record).count();
        let narrow = extent(record) < width && (count <= 2 || 2 * count <= width);
        let long = record.len() > usual && extent(record) > width;
        (narrow || long) && filled(record).next().is_some_and(|cell| !is_value(cell))
    };
    let titles = sample.iter().take_while(is_title).count();
    // Above numbers, all rows of labels but the last are titles, however wide they are.
    let labels = sample[titles..].iter().take_while(is_label).count();
    let below = &sample[titles + labels..];
    let numbers = !below.is_empty() && below.iter().flat_map(filled).all(|cell| is_value(cell) || is_missing(cell));
    titles + if width == 1 && numbers && labels <= 4 { labels.saturating_sub(1) } else { 0 }
}

struct Sheet<'a> {
    dialect: Dialect<'a>,
    /// How many rows that are not empty stand above the data.
    skipped: usize,
    header: Option<StringRecord>,
    width: usize,
    /// The least number of cells in a row.
    named: usize,
    /// How many rows of data are taken.
    most: usize,
}

impl Cells for Sheet<'_> {
    const UNIT: &'static str = "line";

    fn walk(&mut self, mut visit: impl FnMut(Cell<'_>)) -> Result<usize, String> {
        let (mut above, mut row) = (self.skipped, 0);
        self.dialect.walk(|line, record| {
            if above > 0 || row == self.most || self.header.as_ref() == Some(record) && self.width > 1 {
                above = above.saturating_sub(1);
                return Ok(());
            } else if record.len() < self.named || (record.len() > self.width && extent(record) > self.width) {
                let (found, expected) = (record.len(), self.named);
                return Err(format!("line {line} has {found} cells, but the table has {expected} columns"));
            }
            for (column, text) in record.iter().map(str::trim).enumerate().filter(|(_, text)| !text.is_empty()) {
                visit(Cell { row, line, column, text: &restored(text) });
            }
            row += 1;
            Ok(())
        })?;
        Ok(row)
    }

    fn names(&self) -> Vec<String> {
        let names = self.header.iter().flatten().map(|name| restored(name.trim()).to_string());
        names.chain(std::iter::repeat(String::new())).take(self.width).collect()
    }

    fn favours_points(&self) -> bool {
        self.dialect.separator != b';'
    }

    fn bytes(&self) -> usize {
        self.dialect.text.len()
    }
}

/// The last row, if it is labelled as a total and one of its numbers is the sum of those above.
fn total_row(columns: &[Column]) -> Option<usize> {
    let last = columns.first()?.values.elements().checked_sub(1).filter(|&above| above > 1)?;
    let is_label =
        |cell: String| ["total", "totals", "grand total", "sum"].contains(&cell.to_lowercase().trim_end_matches(':'));
    let is_sum = |column: &Column| {
        let values = column.values.to_f64();
        let above = || values[..last].iter().filter(|value| !value.is_nan());
        column.holds(last)
            && (above().sum::<f64>() - values[last]).abs() <= 1e-4 * above().map(|value| value.abs()).sum::<f64>()
    };
    let is_labelled = columns.iter().filter_map(|column| column.cell(last)).any(is_label);
    (is_labelled && columns.iter().filter(|column| column.kind == Kind::Plain).any(is_sum)).then_some(last)
}

pub(super) fn read(text: &str, options: &Options) -> Result<Vec<Column>, String> {
    let mut dialect = Dialect::of(text, b',');
    let sample = dialect.sample();
    // One column with decimal commas looks like a title above two columns of whole numbers.
    if let [first, rest @ ..] = &sample[..]
        && (dialect.separator, first.len()) == (b',', 1)
        && rest.iter().any(|record| record.len() == 2)
        && rest.iter().all(|record| record.len() <= 2 && record.iter().all(|cell| cell.parse::<i64>().is_ok()))
    {
        match options.decimal_comma {
            Some(true) => dialect.separator = b';',
            Some(false) => {}
            None => return Err("it may be one column with decimal commas, or two columns; set decimal_comma".into()),
        }
    }
    let sample = dialect.sample();
    let titles = titles(&sample, crate::csv::usual_length(&sample).0);
    let first = sample.get(titles).or(sample.first()).ok_or("it is empty")?;
    let titles = titles % sample.len();
    let has_header = options.header.unwrap_or_else(|| !filled(first).all(|cell| is_value(cell) || is_missing(cell)));
    let (header, skipped) = (has_header.then(|| first.clone()), titles + usize::from(has_header));
    let sheet =
        |most| Sheet { dialect, skipped, header: header.clone(), width: first.len(), named: extent(first), most };
    let columns = infer::columns(sheet(usize::MAX), options)?;
    total_row(&columns).map_or(Ok(columns), |last| infer::columns(sheet(last), options))
}

pub(super) fn write(out: &mut dyn Write, table: &Table, separator: u8) -> io::Result<()> {
    let mut writer = ::csv::WriterBuilder::new().delimiter(separator).from_writer(out);
    writer.write_record(table.columns.iter().map(|column| inert(column.name.clone())))?;
    for row in 0..table.rows() {
        writer.write_record(table.columns.iter().map(|column| match (column.cell(row), &column.kind) {
            (Some(cell), Kind::Plain) => inert_number(cell),
            (cell, _) => inert(cell.unwrap_or_default()),
        }))?;
    }
    writer.flush()
}
