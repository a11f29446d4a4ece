//! Tables as CSV. A line that could be data is kept, and a note tells of each other that is left out.

mod cells;
mod layout;
mod total;

use ::csv::StringRecord;

pub(super) use self::cells::write;
use self::layout::Verdict;
use self::total::LastRow;
use super::infer::{self, Cells};
use super::survey::{Cell, is_value};
use super::{Column, Options};
use crate::csv::{Dialect, Lines, Row, Sample};

struct Sheet<'a> {
    dialect: Dialect<'a>,
    /// The lines that hold the data.
    lines: std::ops::Range<usize>,
    header: Option<StringRecord>,
    /// Whether a row that equals the header cannot be data.
    skips_headers: bool,
    /// The names of the columns, of which some may be empty.
    names: Vec<String>,
    /// The least number of cells in a row.
    needed: usize,
    seen: Seen,
}

/// What a walk has met besides rows of data.
#[derive(Default)]
struct Seen {
    headers: Lines,
    empty_rows: Lines,
    padding: Lines,
    /// The line and the start of the last row.
    last: (usize, String),
}

impl Sheet<'_> {
    fn check_length(&self, row: Row<'_>) -> Result<(), String> {
        let (line, found, needed) = (row.line, row.record.len(), self.needed);
        if found < needed || found > self.names.len() && row.extent() > self.names.len() {
            return Err(format!("line {line} has {found} cells, but the table has {needed} columns"));
        }
        Ok(())
    }
}

impl Cells for Sheet<'_> {
    const UNIT: &'static str = "line";
    const HAS_STRINGS: bool = false;

    fn walk(&mut self, mut visit: impl FnMut(Cell<'_>)) -> Result<usize, String> {
        let (mut rows, mut seen, mut last) = (0, Seen::default(), (0, ""));
        // In a table of one column, an empty line is an empty cell.
        let is_narrow = self.names.len() == 1;
        self.dialect.walk(|row| {
            if !self.lines.contains(&row.line) {
                return Ok(());
            } else if is_narrow {
                seen.padding.extend((row.line - row.blank_lines).max(self.lines.start)..row.line);
            }
            if row.is_blank() && !row.raw.starts_with('"') {
                // They are rows if data follows them.
                seen.padding.extend((is_narrow || row.record.len() > 1).then_some(row.line));
                return Ok(());
            } else if self.skips_headers && self.header.as_ref() == Some(row.record) {
                seen.headers.extend([row.line]);
                return Ok(());
            }
            self.check_length(row)?;
            rows += seen.padding.count;
            seen.empty_rows.append(std::mem::take(&mut seen.padding));
            for (column, whole) in row.record.iter().enumerate().take(self.names.len()) {
                let bare = whole.trim();
                let text = if bare.len() != whole.len() && row.is_quoted(whole) { whole } else { bare };
                if !text.is_empty() {
                    visit(Cell { row: rows, line: row.line, column, text: &cells::restored(text), is_string: false });
                }
            }
            (rows, last) = (rows + 1, (row.line, self.dialect.raw(row)));
            Ok(())
        })?;
        self.seen = Seen { last: (last.0, crate::csv::excerpt(last.1)), ..seen };
        Ok(rows)
    }

    fn names(&self) -> Vec<String> {
        self.names.clone()
    }

    fn favours_points(&self) -> bool {
        self.dialect.separator != b';'
    }

    fn bytes(&self) -> usize {
        self.dialect.text.len()
    }
}

fn dialect<'a>(text: &'a str, options: &Options) -> Result<Dialect<'a>, String> {
    let mut dialect = Dialect::of_table(text, options.skip.unwrap_or(0));
    // One column with decimal commas looks like a title above two columns of whole numbers.
    if let [first, rest @ ..] = &dialect.sample()[..]
        && (dialect.separator, first.record.len()) == (b',', 1)
        && rest.iter().any(|row| row.record.len() == 2)
        && rest.iter().all(|row| row.record.len() <= 2 && !row.row().raw.contains('"'))
        && rest.iter().flat_map(|row| &row.record).all(|cell| cell.parse::<i64>().is_ok())
    {
        match options.decimal_comma {
            Some(true) => dialect.separator = b';',
            Some(false) => {}
            None => return Err("it may be one column with decimal commas, or two columns; set decimal_comma".into()),
        }
    }
    Ok(dialect)
}

fn has_header(first: Row<'_>, below: &[Sample], notes: &mut Vec<String>) -> Result<bool, String> {
    let (line, text) = (first.line, crate::csv::excerpt(first.raw));
    match layout::judge(first, below) {
        Verdict::Names => return Ok(true),
        Verdict::Open => return Err(format!("line {line} may hold names or data: {text}; set header = true or false")),
        Verdict::ProbablyNames => {
            notes.push(format!("line {line} is read as the header: {text}; header = false makes it data"));
            return Ok(true);
        }
        Verdict::Data => notes.push(format!("line {line} is read as data: {text}; header = true makes it the header")),
    }
    Ok(false)
}

fn sheet<'a>(dialect: Dialect<'a>, options: &Options, notes: &mut Vec<String>) -> Result<Sheet<'a>, String> {
    let sample = dialect.sample();
    let titles = if options.skip.is_some() { 0 } else { layout::titles(&sample, dialect.separator)? };
    let (first, below) = sample[titles..].split_first().ok_or("it is empty")?;
    for title in &sample[..titles] {
        notes.push(format!("line {} is skipped as a title: {}", title.line, crate::csv::excerpt(title.row().raw)));
    }
    let has_header = options.header.map_or_else(|| has_header(first.row(), below, notes), Ok)?;
    let unnamed = usize::from(has_header && layout::has_row_names(first.row(), below, dialect.separator));
    let name = |cell: &str| if has_header { cells::restored(cell.trim()).into() } else { String::new() };
    let is_typed = below.iter().any(|row| row.record != first.record && row.row().filled().any(is_value));
    let mut first_line = if has_header || titles > 0 { first.line + usize::from(has_header) } else { 0 };
    if let Some((units, rest)) = below.split_first().filter(|_| has_header && options.skip.is_none())
        && layout::has_only_units(units.row(), rest)
    {
        notes.push(format!("line {} is skipped as units: {}", units.line, crate::csv::excerpt(units.row().raw)));
        first_line = units.line + 1;
    }
    Ok(Sheet {
        dialect,
        lines: first_line..usize::MAX,
        header: has_header.then(|| first.record.clone()),
        skips_headers: is_typed && first.record.len() > 1 && !first.row().filled().all(is_value),
        names: std::iter::repeat_n(String::new(), unnamed).chain(first.record.iter().map(name)).collect(),
        needed: unnamed + first.row().extent(),
        seen: Seen::default(),
    })
}

pub(super) fn read(text: &str, options: &Options, notes: &mut Vec<String>) -> Result<Vec<Column>, String> {
    let (mut sheet, mut of_columns) = (sheet(dialect(text, options)?, options, notes)?, Vec::new());
    let mut columns = infer::columns(&mut sheet, options, &mut of_columns);
    let last_row = match (options.total, &columns) {
        (Some(true), _) => LastRow::Total,
        (Some(false), _) => LastRow::Data,
        (None, Ok(columns)) => total::judge(columns),
        (None, Err(_)) if options.types.is_empty() => return columns,
        // The label of a total need not have its column's type.
        (None, Err(cause)) => {
            total::judge(&infer::columns(&mut sheet, &options.lenient(), &mut vec![]).or(Err(cause))?)
        }
    };
    let (line, text) = sheet.seen.last.clone();
    if line == 0 && columns.is_err() {
        return columns;
    }
    match last_row {
        LastRow::Data => {}
        LastRow::Doubtful => notes.push(format!(
            "line {line} is read as data, since not all its numbers are sums: {text}; total = true skips it"
        )),
        LastRow::Total => {
            let note = format!("line {line} is skipped as a total: {text}; total = false keeps it");
            notes.extend(options.total.is_none().then_some(note));
            (sheet.lines.end, of_columns) = (line, Vec::new());
            columns = infer::columns(&mut sheet, options, &mut of_columns);
        }
    }
    notes.extend(sheet.seen.headers.note("skipped as a repeated header"));
    notes.extend(sheet.seen.empty_rows.note("empty, and read as nulls"));
    notes.extend(sheet.seen.padding.note("empty, and skipped since no data follows"));
    notes.append(&mut of_columns);
    columns
}
