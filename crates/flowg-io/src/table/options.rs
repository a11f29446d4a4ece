//! What a table's reader is told.

use std::collections::{BTreeMap, BTreeSet};

use flowg_ir::DType;
use serde::{Deserialize, Serialize};

use super::ColumnType;

/// What a reader is told, where it would otherwise look for itself or refuse to guess.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    singles: bool,
    pub(super) decimal_comma: Option<bool>,
    pub(super) day_first: Option<bool>,
    pub(super) header: Option<bool>,
    pub(super) skip: Option<usize>,
    pub(super) total: Option<bool>,
    pub(super) texts: BTreeSet<String>,
    pub(super) types: BTreeMap<String, ColumnType>,
}

impl Options {
    /// All is inferred.
    pub fn new() -> Self {
        Self::default()
    }

    /// With `false`, numbers that would be `f64` are rounded to `f32`.
    pub fn doubles(self, doubles: bool) -> Self {
        Self { singles: !doubles, ..self }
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

    /// How many lines of a CSV file stand above the table. No other line is then taken for a title.
    pub fn skip(self, lines: usize) -> Self {
        Self { skip: Some(lines), ..self }
    }

    /// Whether the last row of a CSV file is a total, and so no data.
    pub fn total(self, total: bool) -> Self {
        Self { total: Some(total), ..self }
    }

    /// Makes a column of CSV or JSON text, whatever its cells look like.
    pub fn text(mut self, column: impl Into<String>) -> Self {
        self.texts.insert(column.into());
        self
    }

    /// Reads a column as this type. A cell that it does not hold is refused, as is a table without that column.
    pub fn column_type(mut self, column: impl Into<String>, wanted: ColumnType) -> Self {
        self.types.insert(column.into(), wanted);
        self
    }

    /// The same without the types that a cell can fail to have.
    pub(super) fn lenient(&self) -> Self {
        let mut options = self.clone();
        options.types.retain(|_, wanted| *wanted == ColumnType::Text);
        options
    }

    pub(super) fn floats(&self) -> DType {
        if self.singles { DType::F32 } else { DType::F64 }
    }
}
