//! One column of a table, and its cells as text.

use std::sync::Arc;

use flowg_ir::{DType, Tensor};

use super::style::Annotation;
use super::{Clock, Style, date};
use crate::{Error, text};

/// What a column's values stand for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Numbers or booleans.
    Plain,
    /// `i32` places in a dictionary. A reader sorts it: by code points or, if it took the texts for numerals, by value.
    /// Ordered categories keep their own order.
    Text(Arc<[String]>),
    /// `i32` days since 1970-01-01.
    Date,
    /// `i64` counts of a clock.
    Time(Clock),
}

impl Kind {
    /// One word for it, in the plural.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Plain => "numbers",
            Self::Text(_) => "texts",
            Self::Date => "dates",
            Self::Time(_) => "times",
        }
    }
}

/// A named vector. Where a reader found no value, floats are NaN, text is -1 and all else is 0.
#[derive(Clone, Debug)]
pub struct Column {
    pub(super) name: String,
    pub(super) kind: Kind,
    pub(super) values: Tensor,
    pub(super) valid: Option<Tensor>,
    pub(super) style: Style,
    pub(super) why_text: Option<String>,
}

/// Columns are equal if their names and their cells are, in whatever style.
impl PartialEq for Column {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.kind, &self.values, &self.valid) == (&other.name, &other.kind, &other.values, &other.valid)
    }
}

impl Eq for Column {}

impl Column {
    /// A column over a tensor of rank 1. `valid` is a boolean tensor of the same shape, false in empty cells.
    pub fn new(name: impl Into<String>, kind: Kind, values: Tensor, valid: Option<Tensor>) -> Result<Self, Error> {
        let column = Self { name: name.into(), kind, values, valid, style: Style::default(), why_text: None };
        let (values, fail) = (&column.values, |cause| Err(Error::at(&format!("column {:?}", column.name), cause)));
        let dtype = match column.kind {
            Kind::Plain => values.dtype(),
            Kind::Text(_) | Kind::Date => DType::I32,
            Kind::Time(_) => DType::I64,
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
            Kind::Time(clock) => date::wall_time(value, clock).is_some(),
        };
        let mut rows = (0..values.elements()).take_while(|_| column.kind != Kind::Plain);
        if let Some(row) = rows.find(|&row| column.holds(row) && !fits(column.integer(row))) {
            return fail(format!("row {} has {}, which stands for no text or date", row + 1, column.integer(row)));
        }
        Ok(column)
    }

    /// The same column, to be stored as another was.
    #[must_use]
    pub fn with_style(self, style: Style) -> Self {
        Self { style, ..self }
    }

    /// How its file stored it.
    pub fn style(&self) -> &Style {
        &self.style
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

    pub(super) fn holds(&self, row: usize) -> bool {
        self.valid.as_ref().is_none_or(|valid| valid.bytes()[row] != 0)
    }

    /// The value in a column of `i32` or `i64`.
    pub(super) fn integer(&self, row: usize) -> i64 {
        match self.values.dtype() {
            DType::I64 => i64::from_le_bytes(self.values.bytes().as_chunks().0[row]),
            _ => i32::from_le_bytes(self.values.bytes().as_chunks().0[row]).into(),
        }
    }

    /// Parquet's times of day are integers, which a text shows as a clock does.
    fn time_of_day(&self, row: usize) -> Option<String> {
        let Annotation::TimeOfDay { unit, .. } = self.style.annotation() else { return None };
        matches!(self.values.dtype(), DType::I32 | DType::I64).then_some(())?;
        date::spell_time_of_day(self.integer(row).checked_mul(unit.nanoseconds())?)
    }

    /// Whether a cell is written as a number or a truth value, not as a text.
    pub(super) fn is_number(&self, row: usize) -> bool {
        self.kind == Kind::Plain && self.time_of_day(row).is_none()
    }

    fn number(&self, row: usize) -> String {
        if self.values.dtype() != DType::F64 {
            return text::spell_one(&self.values, row);
        }
        let bits = u64::from_le_bytes(self.values.bytes().as_chunks().0[row]);
        let usual = || super::number::spell(f64::from_bits(bits), self.style.decimals);
        self.style.spellings.get(&bits).map_or_else(usual, ToString::to_string)
    }

    /// A cell as text; `None` if it is empty or past the end.
    pub fn cell(&self, row: usize) -> Option<String> {
        (row < self.values.elements() && self.holds(row)).then_some(())?;
        match (&self.kind, self.style.times) {
            (Kind::Plain, _) => self.time_of_day(row).or_else(|| Some(self.number(row))),
            (Kind::Text(words), _) => Some(words[self.integer(row) as usize].clone()),
            (Kind::Date, None) => date::day(self.integer(row)).map(|day| day.to_string()),
            (Kind::Date, Some(spelling)) => date::spell(self.integer(row) * date::DAY, &Clock::default(), spelling),
            (Kind::Time(clock), spelling) => date::spell(self.integer(row), clock, spelling.unwrap_or_default()),
        }
    }
}
