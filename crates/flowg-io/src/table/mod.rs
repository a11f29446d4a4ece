//! Tables of named columns, in CSV, JSON and Parquet files.
//!
//! ```
//! use flowg_io::{Source, table};
//!
//! let file = Source::new("prices.csv", b"Prices\n\nfruit;price\npear;1,5\napple;\n".to_vec());
//! let table = table::read(&file, &table::Options::new())?;
//! let [fruit, price] = table.columns() else { panic!() };
//! assert_eq!(fruit.dictionary().unwrap(), ["apple", "pear"]);
//! assert_eq!(fruit.values().to_i32(), [1, 0]);
//! assert_eq!(price.values().to_f32()[0], 1.5);
//! assert_eq!(price.valid().unwrap().to_i32(), [1, 0]);
//! # Ok::<(), flowg_io::Error>(())
//! ```

mod csv;
mod date;
mod dictionary;
mod infer;
mod json;
mod number;
#[cfg(feature = "media")]
mod parquet;

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use flowg_ir::{DType, Tensor};

use crate::source::{deliver, extension};
use crate::{Error, Source, text};

const MAX_COLUMNS: usize = 1 << 16;
/// How many rows a table prints from each of its ends.
const SHOWN_ROWS: usize = 10;

/// What a column's values stand for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Numbers or booleans.
    Plain,
    /// `i32` places in a dictionary. A reader sorts it, so that codes compare as the texts' code points do.
    Text(Arc<[String]>),
    /// `i32` days since 1970-01-01.
    Date,
    /// `i64` microseconds since 1970-01-01 began; in UTC if the file gave zones.
    Time,
}

/// A named vector. Where a reader found no value, floats are NaN, text is -1 and all else is 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    name: String,
    kind: Kind,
    values: Tensor,
    valid: Option<Tensor>,
    why_text: Option<String>,
}

impl Column {
    /// A column over a tensor of rank 1. `valid` is a boolean tensor of the same shape, false in empty cells.
    pub fn new(name: impl Into<String>, kind: Kind, values: Tensor, valid: Option<Tensor>) -> Result<Self, Error> {
        let column = Self { name: name.into(), kind, values, valid, why_text: None };
        let (values, fail) = (&column.values, |cause| Err(Error::at(&format!("column {:?}", column.name), cause)));
        let dtype = match column.kind {
            Kind::Plain => values.dtype(),
            Kind::Text(_) | Kind::Date => DType::I32,
            Kind::Time => DType::I64,
        };
        if values.shape().len() != 1 || values.dtype() != dtype {
            return fail(format!("it needs a vector of {dtype}, not {}", values.ty()));
        } else if let Some(valid) = column.valid().filter(|valid| valid.ty() != values.ty().with_dtype(DType::Bool)) {
            return fail(format!("{} cannot mark the cells of {}", valid.ty(), values.ty()));
        }
        let fits = |value| match &column.kind {
            Kind::Plain => true,
            Kind::Text(words) => (0..words.len() as i64).contains(&value),
            Kind::Date => date::day(value).is_some(),
            Kind::Time => date::moment(value).is_some(),
        };
        let mut rows = (0..values.elements()).take_while(|_| column.kind != Kind::Plain);
        if let Some(row) = rows.find(|&row| column.holds(row) && !fits(column.integer(row))) {
            return fail(format!("row {} has {}, which stands for no text or date", row + 1, column.integer(row)));
        }
        Ok(column)
    }

    /// The name in the header.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the values stand for.
    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    /// One value for each row.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Which cells hold a value; `None` if all do.
    pub fn valid(&self) -> Option<&Tensor> {
        self.valid.as_ref()
    }

    /// The texts of a text column.
    pub fn dictionary(&self) -> Option<&[String]> {
        if let Kind::Text(words) = &self.kind { Some(words) } else { None }
    }

    /// The cell that made this column text, if others in it are numbers or dates: for whoever expected those.
    #[doc(hidden)]
    pub fn why_text(&self) -> Option<&str> {
        self.why_text.as_deref()
    }

    fn holds(&self, row: usize) -> bool {
        self.valid.as_ref().is_none_or(|valid| valid.bytes()[row] != 0)
    }

    /// The value in a column of `i32` or `i64`.
    fn integer(&self, row: usize) -> i64 {
        match self.values.dtype() {
            DType::I64 => i64::from_le_bytes(self.values.bytes().as_chunks().0[row]),
            _ => i32::from_le_bytes(self.values.bytes().as_chunks().0[row]).into(),
        }
    }

    /// A cell as text; `None` if it is empty or past the end.
    pub fn cell(&self, row: usize) -> Option<String> {
        (row < self.values.elements() && self.holds(row)).then_some(())?;
        match &self.kind {
            Kind::Plain => Some(text::spell_one(&self.values, row)),
            Kind::Text(words) => Some(words[self.integer(row) as usize].clone()),
            Kind::Date => date::day(self.integer(row)).map(|day| day.to_string()),
            Kind::Time => date::moment(self.integer(row)).map(|moment| format!("{moment:?}")),
        }
    }
}

/// Columns of one length, with different names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    columns: Vec<Column>,
}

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
        Ok(Self { columns })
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

/// What a reader is told, where it would otherwise look for itself or refuse to guess.
#[derive(Clone, Debug, Default)]
pub struct Options {
    doubles: bool,
    decimal_comma: Option<bool>,
    day_first: Option<bool>,
    header: Option<bool>,
}

impl Options {
    /// Floats are `f32`, and all else is inferred.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether floats are `f64`.
    pub fn doubles(self, doubles: bool) -> Self {
        Self { doubles, ..self }
    }

    /// Whether `1,234` is a little more than one.
    pub fn decimal_comma(self, comma: bool) -> Self {
        Self { decimal_comma: Some(comma), ..self }
    }

    /// Whether `01/02/2024` is in February.
    pub fn day_first(self, day_first: bool) -> Self {
        Self { day_first: Some(day_first), ..self }
    }

    /// Whether a CSV file names its columns. Those without a name are `column_1` and so on.
    pub fn header(self, header: bool) -> Self {
        Self { header: Some(header), ..self }
    }

    fn floats(&self) -> DType {
        if self.doubles { DType::F64 } else { DType::F32 }
    }
}

/// Reads a CSV, JSON or Parquet file, told apart by its content.
pub fn read(source: &Source, options: &Options) -> Result<Table, Error> {
    let columns = match &source.bytes()[..] {
        #[cfg(feature = "media")]
        [b'P', b'A', b'R', b'1', 0x15, ..] => parquet::read(source.bytes(), options),
        #[cfg(not(feature = "media"))]
        [b'P', b'A', b'R', b'1', 0x15, ..] => Err(crate::needs_media("Parquet")),
        file if !text::is_text(file) => {
            Err("it holds control characters, so it is no CSV, JSON or Parquet file; unpack or export it first".into())
        }
        file => match text::decode(file) {
            text if json::is_json(&text) || extension(source.name().as_ref()).starts_with("json") => {
                json::read(&text, options)
            }
            text => csv::read(&text, options),
        },
    };
    Table::new(columns.map_err(|cause| source.error(cause))?).map_err(|cause| source.error(cause))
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
