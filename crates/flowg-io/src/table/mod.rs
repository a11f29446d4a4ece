//! Tables of named columns, in CSV, JSON and Parquet files. One that is read and written again is unchanged.
//!
//! ```
//! use flowg_io::{Source, table};
//!
//! let file = Source::new("prices.csv", b"Prices\n\nfruit;price\npear;1,5\napple;\n".to_vec());
//! let table = table::read(&file, &table::Options::new())?;
//! let [fruit, price] = table.columns() else { panic!() };
//! assert_eq!(fruit.dictionary().unwrap(), ["apple", "pear"]);
//! assert_eq!(fruit.values().to_i32(), [1, 0]);
//! assert_eq!(price.values().to_f64()[0], 1.5);
//! assert_eq!(price.valid().unwrap().to_i32(), [1, 0]);
//! assert_eq!(table.notes(), ["line 1 is skipped as a title: \"Prices\""]);
//! # Ok::<(), flowg_io::Error>(())
//! ```

mod clock;
mod column;
mod csv;
mod date;
mod dictionary;
mod infer;
mod json;
mod number;
mod options;
#[cfg(feature = "media")]
mod parquet;
mod spellings;
mod style;
mod survey;
mod types;

use std::path::Path;
use std::{fmt, io};

#[doc(hidden)]
pub use crate::text::is_missing;
pub use clock::{Clock, Zone};
pub use column::{Column, Kind};
#[doc(hidden)]
pub use dictionary::are_ranked;
#[doc(hidden)]
pub use number::{compare_numerals, is_numeral};
pub use options::Options;
pub use style::Style;
pub use types::ColumnType;
#[doc(hidden)]
pub use types::{DateSpelling, parse_float, parse_integer};

use crate::source::{deliver, extension};
use crate::{Error, Source, text};

const MAX_COLUMNS: usize = 1 << 16;
/// How many rows a table prints from each of its ends.
const SHOWN_ROWS: usize = 10;

/// Columns of one length, with different names.
#[derive(Clone, Debug)]
pub struct Table {
    columns: Vec<Column>,
    notes: Vec<String>,
}

/// Tables are equal if their columns are.
impl PartialEq for Table {
    fn eq(&self, other: &Self) -> bool {
        self.columns == other.columns
    }
}

impl Eq for Table {}

impl Table {
    /// A table of these columns.
    pub fn new(columns: Vec<Column>) -> Result<Self, Error> {
        let mut names = std::collections::HashSet::new();
        for column in &columns {
            let (place, rows) = (format!("column {:?}", column.name), column.values.elements());
            if !names.insert(&column.name) {
                return Err(Error::at(&place, "another column has the same name"));
            } else if let first = columns[0].values.elements()
                && first != rows
            {
                return Err(Error::at(&place, format!("it has {rows} rows, but the first has {first}")));
            }
        }
        Ok(Self { columns, notes: Vec::new() })
    }

    /// The columns, in the file's order.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// The column with a name.
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The length of every column.
    pub fn rows(&self) -> usize {
        self.columns.first().map_or(0, |column| column.values.elements())
    }

    /// What the reader skipped or decided for itself, such as a title or a total. Show these to the user.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

/// Prints the first and last rows, aligned.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rows, hidden) = (self.rows(), SHOWN_ROWS..self.rows().saturating_sub(SHOWN_ROWS).max(SHOWN_ROWS));
        let lines = |column: &Column| {
            let cells = |rows: std::ops::Range<usize>| rows.map(|row| column.cell(row).unwrap_or_default());
            let gap = (!hidden.is_empty()).then(|| "...".to_string());
            let cells = cells(0..hidden.start.min(rows)).chain(gap).chain(cells(hidden.end..rows));
            let printable =
                |cell: String| cell.chars().map(|c| if c.is_control() { ' ' } else { c }).take(60).collect();
            let cells: Vec<String> = [column.name.clone()].into_iter().chain(cells).map(printable).collect();
            let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
            let pad =
                |cell| if column.kind == Kind::Plain { format!("{cell:>width$}") } else { format!("{cell:width$}") };
            cells.iter().map(pad).collect::<Vec<_>>()
        };
        let columns: Vec<_> = self.columns.iter().map(lines).collect();
        let line = |at: usize| columns.iter().map(|cells| &*cells[at]).collect::<Vec<_>>().join("  ").trim_end().into();
        f.write_str(&(0..columns.first().map_or(0, Vec::len)).map(line).collect::<Vec<String>>().join("\n"))?;
        if hidden.is_empty() { Ok(()) } else { write!(f, "\n({rows} rows)") }
    }
}

fn read_columns(source: &Source, options: &Options, notes: &mut Vec<String>) -> Result<Vec<Column>, Error> {
    let columns = match &source.bytes()[..] {
        #[cfg(feature = "media")]
        [b'P', b'A', b'R', b'1', 0x15, ..] => parquet::read(source.bytes(), options)
            .and_then(|mut columns| types::convert(&mut columns, options, notes).map(|()| columns)),
        #[cfg(not(feature = "media"))]
        [b'P', b'A', b'R', b'1', 0x15, ..] => Err(crate::needs_media("Parquet")),
        file if source.encoding().is_none() && text::is_packed(file) => {
            Err("it holds control characters, so it is no \
            CSV, JSON or Parquet file; unpack or export it first, or if it is UTF-16 name that `encoding`"
                .into())
        }
        _ => match text::decode(source)? {
            text if json::is_json(&text) || extension(source.name().as_ref()).starts_with("json") => {
                json::read(&text, options, notes)
            }
            text => csv::read(&text, options, notes),
        },
    };
    let columns = columns.and_then(|columns| types::check_names(&columns, options).map(|()| columns));
    columns.map_err(|cause| source.error(cause))
}

/// Reads a CSV, JSON or Parquet file, told apart by its content.
pub fn read(source: &Source, options: &Options) -> Result<Table, Error> {
    let mut notes = Vec::new();
    let columns = read_columns(source, options, &mut notes)?;
    Ok(Table { notes, ..Table::new(columns).map_err(|cause| source.error(cause))? })
}

/// Writes a `.csv`, `.tsv`, `.json`, `.jsonl` or `.parquet` file; `-` is CSV on the standard output.
pub fn write(path: &Path, table: &Table) -> Result<(), Error> {
    deliver(path, |out| match &*extension(path) {
        "csv" | "" => csv::write(out, table, b','),
        "tsv" => csv::write(out, table, b'\t'),
        "json" => json::write(out, table, false),
        "jsonl" | "ndjson" => json::write(out, table, true),
        #[cfg(feature = "media")]
        "parquet" => parquet::write(out, table).map_err(io::Error::other),
        #[cfg(not(feature = "media"))]
        "parquet" => Err(io::Error::other(crate::needs_media("Parquet"))),
        _ => Err(io::Error::other("a table's name must end in .csv, .tsv, .json, .jsonl or .parquet")),
    })
}
