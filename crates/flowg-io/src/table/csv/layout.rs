//! Where the table in a CSV file starts: which of its first rows are titles, and whether the next holds names.

use crate::csv::{Row, Sample};
use crate::table::number;
use crate::table::survey::{is_date, is_value};
use crate::text::is_missing;

/// The most rows that may stand above a table.
const MOST_TITLES: usize = 100;
const YEARS: std::ops::RangeInclusive<i64> = 1700..=2200;

fn is_label(cell: &str) -> bool {
    !cell.is_empty() && !is_value(cell) && !is_missing(cell)
}

fn is_year(cell: &str) -> bool {
    cell.len() == 4 && cell.parse().is_ok_and(|year| YEARS.contains(&year))
}

fn median(mut numbers: Vec<usize>) -> usize {
    numbers.sort_unstable();
    numbers.get(numbers.len() / 2).copied().unwrap_or(0)
}

/// The cells of a column that say something.
fn column(rows: &[Sample], at: usize) -> impl Iterator<Item = &str> {
    rows.iter().map(move |row| row.row().cell(at)).filter(|cell| !cell.is_empty() && !is_missing(cell))
}

/// Whether most of a column's cells are numbers, dates or truth values.
fn holds_values(rows: &[Sample], at: usize) -> bool {
    2 * column(rows, at).filter(|cell| is_value(cell)).count() > column(rows, at).count()
}

/// Whether a row names the columns below it.
pub(super) enum Verdict {
    Names,
    /// It holds values, but is unlike those below.
    ProbablyNames,
    Data,
    Open,
}

/// For a row whose only values, in the columns `places`, are whole numbers.
fn judge_numbers(row: Row<'_>, places: &[usize], numbers: &[i64], below: &[Sample]) -> Verdict {
    let under = || places.iter().flat_map(|&at| column(below, at));
    let has_labels = row.filled().any(is_label);
    let has_fractions = under().any(|cell| cell.parse::<i64>().is_err());
    let steps: Vec<_> = numbers.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).collect();
    let is_count = !steps.is_empty() && steps.iter().all(|&step| step == 1);
    let is_ordered = steps.iter().all(|&step| step > 0) || steps.iter().all(|&step| step < 0);
    if places.iter().all(|&at| is_year(row.cell(at))) && is_ordered && !under().all(is_year) {
        let is_unlike = has_fractions || !under().any(is_year);
        let is_clear = is_count || is_unlike && (numbers.len() > 1 || has_labels);
        if is_clear { Verdict::ProbablyNames } else { Verdict::Open }
    } else if is_count && (numbers[0] == 0 && has_fractions || has_labels && numbers.len() > 2 && numbers[0] <= 1) {
        // pandas numbers the columns that have no names, and a survey its questions.
        Verdict::Open
    } else {
        Verdict::Data
    }
}

pub(super) fn judge(row: Row<'_>, below: &[Sample]) -> Verdict {
    let places = || 0..row.record.len();
    let values: Vec<_> = places().filter(|&at| is_value(row.cell(at))).collect();
    let has_labels = row.filled().any(is_label);
    if values.is_empty() || below.is_empty() {
        return if has_labels { Verdict::Names } else { Verdict::Data };
    }
    let has_bare_value =
        |at: usize| below.iter().map(Sample::row).any(|row| is_value(row.cell(at)) && !row.is_quoted(row.cell(at)));
    let is_unlike = |at: usize| match column(below, at).next() {
        Some(first) => !holds_values(below, at) || is_date(row.cell(at)) != is_date(first),
        None => false,
    };
    if values.iter().all(|&at| row.is_quoted(row.cell(at)) && !row.cell(at).contains(',') && has_bare_value(at)) {
        Verdict::Names
    } else if places().any(|at| is_label(row.cell(at)) && holds_values(below, at))
        || values.iter().all(|&at| is_unlike(at))
    {
        Verdict::ProbablyNames
    } else {
        let numbers = values.iter().map(|&at| row.cell(at).parse().ok()).collect::<Option<Vec<_>>>();
        numbers.map_or(Verdict::Data, |numbers| judge_numbers(row, &values, &numbers, below))
    }
}

/// Whether the rows start with names that the header has no cell for, as in what R's `write.table` writes.
pub(super) fn has_row_names(header: Row<'_>, below: &[Sample], separator: u8) -> bool {
    let count = header.record.len();
    let is_longer = below.iter().all(|row| row.record.len() == count + 1) && column(below, count).next().is_some();
    let names: std::collections::HashSet<_> = below.iter().map(|row| row.row().cell(0)).collect();
    let are_numbered = below.iter().zip(1..).all(|(row, number)| row.row().cell(0).parse() == Ok(number));
    // A decimal comma, or a comma in a text, adds a cell to each row too.
    let may_be_cut = separator == b',' && (count == 1 || column(below, count).all(|cell| cell.parse::<u64>().is_ok()));
    let are_quoted = header.raw.starts_with('"') && below.iter().all(|row| row.row().raw.starts_with('"'));
    is_longer && (are_quoted || names.len() == below.len() && !may_be_cut && (are_numbered || !holds_values(below, 0)))
}

/// Whether a row has nothing but units, as `$`, `kg` or `[m/s]`, each above a column of numbers.
pub(super) fn has_only_units(row: Row<'_>, below: &[Sample]) -> bool {
    const SYMBOLS: &str =
        "mm cm m km mg g kg t ml l ms s min h Hz W kW kWh V A Pa hPa K °C °F m² m³ m/s km/h EUR USD GBP";
    let is_unit = |cell: &str| {
        let is_bracketed = cell.starts_with(['(', '[']) && cell.ends_with([')', ']']);
        let is_sign = cell.chars().count() == 1 && number::unit(cell).is_some();
        is_label(cell) && (is_bracketed || is_sign || SYMBOLS.split(' ').any(|symbol| symbol == cell))
    };
    let mut filled = (0..row.extent()).filter(|&at| !row.cell(at).is_empty() && !is_missing(row.cell(at)));
    row.filled().any(is_unit)
        && filled.all(|at| is_unit(row.cell(at)) && holds_values(below, at) && column(below, at).all(is_value))
}

/// The first rows of a file, and what its later ones look like.
struct Top<'a> {
    rows: &'a [Sample],
    /// The usual numbers of cells in a row: all, up to the last that is filled, and those that are filled.
    len: usize,
    extent: usize,
    filled: usize,
    /// The columns that hold values.
    typed: Vec<usize>,
}

impl<'a> Top<'a> {
    fn new(rows: &'a [Sample]) -> Self {
        let later = &rows[rows.len() / 2..];
        let usual = |count: fn(Row<'_>) -> usize| median(later.iter().map(|row| count(row.row())).collect());
        let (len, extent) = (usual(|row| row.record.len()), usual(|row| row.extent()));
        let typed = (0..extent).filter(|&at| holds_values(later, at)).collect();
        Self { rows, len, extent, filled: usual(|row| row.filled().count()), typed }
    }

    /// Whether a row is a comment, or a few cells that start with words.
    fn may_be_title(&self, row: Row<'_>) -> bool {
        let (count, is_typed) = (row.filled().count(), !self.typed.is_empty());
        let is_sparse = count < self.filled && (count <= 2 || 2 * count <= self.filled);
        let starts_with_words = row.filled().next().is_some_and(|cell| !is_value(cell));
        is_sparse && starts_with_words && (is_typed || row.extent() < self.extent)
            || is_typed && row.raw.starts_with("# ")
    }

    fn could_be_data(&self, row: Row<'_>) -> bool {
        row.record.len() == self.len && !self.typed.iter().any(|&at| is_label(row.cell(at)))
    }

    /// Whether a row has only labels, and one above each column of values.
    fn names_values(&self, row: Row<'_>) -> bool {
        !self.typed.is_empty() && self.typed.iter().all(|&at| is_label(row.cell(at))) && row.filled().all(is_label)
    }

    /// Whether one of the first `count` rows has a value where the table has those, and so may be part of it.
    fn has_data_among(&self, count: usize) -> bool {
        let has_value = |row: Row<'_>| self.typed.iter().any(|&at| is_value(row.cell(at)));
        self.rows[..count].iter().any(|row| self.could_be_data(row.row()) && has_value(row.row()))
    }

    /// A row of names that an empty line parts from what stands above, however wide that is.
    fn header_after_gap(&self, from: usize) -> Option<usize> {
        let mut places = from + 1..(self.rows.len() - 1).min(from + 12);
        let is_new = |at: usize| self.rows[at].record != self.rows[from].record;
        places.find(|&at| self.rows[at].follows_gap && self.names_values(self.rows[at].row()) && is_new(at))
    }

    /// Where the table starts, if data follows the first `count` rows.
    fn header_among(&self, count: usize, separator: u8) -> usize {
        let may_name = |&at: &usize| {
            let row = self.rows[at].row();
            let is_wide = row.filled().count() > 1 || row.extent() == self.extent;
            !row.filled().any(is_value) && (is_wide || has_row_names(row, &self.rows[at + 1..], separator))
        };
        let first_data = (0..count).find(|&at| self.could_be_data(self.rows[at].row())).unwrap_or(count);
        let widest =
            (0..count.min(first_data + 1)).filter(may_name).max_by_key(|&at| self.rows[at].row().filled().count());
        widest.unwrap_or(first_data)
    }
}

/// How many rows of one label each stand above a row of names, and whether that is clearly the header.
fn lone_titles(rows: &[Sample]) -> Option<(usize, bool)> {
    let is_lone = |row: &&Sample| row.row().filled().count() == 1 && row.row().filled().all(is_label);
    let count = rows.iter().take(MOST_TITLES).take_while(is_lone).count();
    let (next, below) = rows[count..].split_first()?;
    let header = next.row();
    let names_values = (0..header.extent()).any(|at| is_label(header.cell(at)) && holds_values(below, at));
    let has_names = count > 0 && header.filled().count() > 1 && header.filled().all(is_label);
    has_names.then_some((count, names_values || count == 1 && next.follows_gap))
}

/// Whether a row has as many cells as those right below it, and only such texts as their columns have.
fn is_like_data(row: Row<'_>, below: &[Sample]) -> bool {
    let words = |cell: &str| cell.split_whitespace().count();
    let fits = |at: usize| {
        let (cell, most) = (row.cell(at), column(&below[1..], at).map(words).max().unwrap_or(0));
        cell.is_empty() || !holds_values(&below[1..], at) && words(cell) <= most && !cell.starts_with('#')
    };
    below.first().is_some_and(|next| !next.follows_gap && next.record.len() == row.record.len())
        && (0..row.record.len()).all(fits)
}

/// How many of the first rows are titles. A row that could belong to the table is none.
pub(super) fn titles(rows: &[Sample], separator: u8) -> Result<usize, String> {
    let count = likely_titles(rows, separator)?;
    let is_joined = rows.iter().take(count + 1).skip(1).all(|row| !row.follows_gap && !row.row().is_blank());
    if count > 0 && is_joined && rows[..count].iter().all(|row| is_like_data(row.row(), &rows[count..])) {
        return Err(format!(
            "line {} may be a title or data; set skip = {} if it is a title, and skip = 0 with header = false if not",
            rows[0].line,
            rows[count].line - 1
        ));
    }
    Ok(count)
}

fn likely_titles(rows: &[Sample], separator: u8) -> Result<usize, String> {
    let sparse = sparse_titles(rows, separator)?;
    let is_padded = |row: Row<'_>| row.extent() == 1 && row.record.len() > 1;
    match lone_titles(rows) {
        Some((count, true)) => Ok(count.max(sparse)),
        Some((count, false)) if sparse == 0 && is_padded(rows[0].row()) => Err(format!(
            "line {} may be a title or the header; set skip = {} if it is a title, and skip = 0 if not",
            rows[0].line,
            rows[count].line - 1
        )),
        _ => Ok(sparse),
    }
}

/// The same for rows that have fewer cells than the table's.
fn sparse_titles(rows: &[Sample], separator: u8) -> Result<usize, String> {
    let top = Top::new(rows);
    let count = rows.iter().take_while(|row| top.may_be_title(row.row())).count();
    if count == rows.len() || count > MOST_TITLES {
        return Ok(0);
    }
    if let Some(header) = top.header_after_gap(count) {
        let line = rows[header].line;
        if rows[count..header].iter().any(|row| top.could_be_data(row.row())) {
            return Err(format!(
                "line {line} looks like a header, but the lines above it could be data; set skip = {} if the table \
                 starts there, and skip = 0 if not",
                line - 1
            ));
        }
        return Ok(header);
    }
    let Some(last) = count.checked_sub(1).map(|last| rows[last].row()) else { return Ok(0) };
    let (first, below) = (rows[count].row(), &rows[count + 1..]);
    let is_named = match judge(first, below) {
        _ if top.names_values(first) => true,
        // Among values, words alone may be a row whose values are missing.
        Verdict::Names if top.could_be_data(first) && !top.typed.is_empty() => false,
        Verdict::Data => false,
        _ => rows[count].follows_gap || !top.has_data_among(count),
    };
    // Among texts any row looks like names, so only a lone cell or an empty line shows a title.
    let is_clear = !top.typed.is_empty() || last.filled().count() == 1 || rows[count].follows_gap;
    Ok(if is_named && is_clear { count } else { top.header_among(count, separator) })
}
