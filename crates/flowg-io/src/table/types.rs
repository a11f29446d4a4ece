//! Types that the user gives to columns, and single cells read as such types.

use std::fmt;

use chrono::format::{Parsed, StrftimeItems};
use chrono::{NaiveTime, Timelike};
use flowg_ir::DType;
use serde::{Deserialize, Serialize};

use super::infer::{self, Cells};
use super::survey::Cell;
use super::{Column, Kind, Options, Zone, date, number};

/// What a column is to be read as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ColumnType {
    /// Numbers or truth values of this type. Floats are rounded to it, and integers must fit.
    Plain(DType),
    /// Text as it stands, also where it looks like a number or like a mark for a missing value.
    Text,
    /// Dates without a time of day.
    Date,
    /// Dates with times. One that has none is at midnight.
    Time,
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => write!(f, "{dtype}"),
            Self::Text => f.write_str("text"),
            Self::Date => f.write_str("date"),
            Self::Time => f.write_str("time"),
        }
    }
}

impl Column {
    fn column_type(&self) -> ColumnType {
        match self.kind {
            Kind::Plain => ColumnType::Plain(self.values.dtype()),
            Kind::Text(_) => ColumnType::Text,
            Kind::Date => ColumnType::Date,
            Kind::Time(_) => ColumnType::Time,
        }
    }
}

/// A column's cells as they would be written.
struct Spelled<'a>(&'a Column);

impl Cells for Spelled<'_> {
    const UNIT: &'static str = "row";
    const HAS_STRINGS: bool = false;

    fn walk(&mut self, mut visit: impl FnMut(Cell<'_>)) -> Result<usize, String> {
        let rows = self.0.values.elements();
        for (row, text) in (0..rows).filter_map(|row| Some((row, self.0.cell(row)?))) {
            visit(Cell { row, line: row + 1, column: 0, text: &text, is_string: false });
        }
        Ok(rows)
    }

    fn names(&self) -> Vec<String> {
        vec![self.0.name.clone()]
    }

    fn favours_points(&self) -> bool {
        true
    }

    fn bytes(&self) -> usize {
        self.0.values.bytes().len()
    }
}

/// Gives the columns of a file that has types of its own those that the user names.
#[cfg_attr(not(feature = "media"), expect(dead_code, reason = "only Parquet has types"))]
pub(super) fn convert(columns: &mut [Column], options: &Options, notes: &mut Vec<String>) -> Result<(), String> {
    for column in columns {
        if options.types.get(&column.name).is_some_and(|&wanted| wanted != column.column_type()) {
            let options = if column.dictionary().is_some() { options } else { &options.clone().decimal_comma(false) };
            *column = infer::columns(&mut Spelled(column), options, notes)?.pop().ok_or("a column has no name")?;
        }
    }
    Ok(())
}

/// Refuses a type for a column that is not there.
pub(super) fn check_names(columns: &[Column], options: &Options) -> Result<(), String> {
    let names: Vec<_> = columns.iter().map(|column| &column.name).collect();
    match options.types.keys().find(|name| !names.contains(name)) {
        Some(name) => Err(format!("a type is given for {name:?}, but the columns are {names:?}")),
        None => Ok(()),
    }
}

/// The whole number that a word such as `7`, `7.0` or `7e3` spells.
pub(super) fn whole(word: &str) -> Option<i128> {
    let (digits, exponent) = word.split_once(['e', 'E']).unwrap_or((word, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let (number, exponent) = match fraction.trim_end_matches('0') {
        "" => (whole.parse::<i128>().ok()?, exponent.parse::<i32>().ok()?),
        fraction => {
            let shift = exponent.parse::<i32>().ok()?.checked_sub(fraction.len().try_into().ok()?)?;
            ([whole, fraction].concat().parse().ok()?, shift)
        }
    };
    let scale = 10i128.checked_pow(exponent.unsigned_abs())?;
    if exponent >= 0 { number.checked_mul(scale) } else { (number % scale == 0).then_some(number / scale) }
}

fn mark(decimal_comma: bool) -> char {
    if decimal_comma { ',' } else { '.' }
}

/// The number that a cell spells, as a table may spell it.
pub fn parse_float(cell: &str, decimal_comma: bool) -> Option<f64> {
    number::plain(cell.trim(), mark(decimal_comma))?.parse().ok()
}

/// The same for a whole number.
pub fn parse_integer(cell: &str, decimal_comma: bool) -> Option<i64> {
    whole(&number::plain(cell.trim(), mark(decimal_comma))?)?.try_into().ok()
}

/// How dates are spelled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DateSpelling {
    /// In the codes of `strftime`. Without it, any spelling that a table may have is read.
    pub format: Option<String>,
    /// Without it, a date that could have the day or the month first is none.
    pub day_first: Option<bool>,
}

impl DateSpelling {
    /// The microseconds since 1970 on a cell's wall clock, and its offset from UTC in seconds.
    fn wall(&self, cell: &str) -> Option<(i64, Option<i32>)> {
        let Some(format) = &self.format else {
            let orders = [true, false].into_iter().filter(|&order| self.day_first.is_none_or(|own| own == order));
            let mut readings = orders.filter_map(|day_first| date::parse(cell, day_first));
            let moment = readings.next().filter(|first| first.nanoseconds == 0 && readings.all(|x| x == *first))?;
            return Some((moment.microseconds + i64::from(moment.offset.unwrap_or(0)) * 1_000_000, moment.offset));
        };
        let mut parsed = Parsed::new();
        chrono::format::parse(&mut parsed, cell, StrftimeItems::new(format)).ok()?;
        let has_time = parsed.hour_mod_12().is_some();
        if has_time && parsed.minute().is_none() {
            parsed.set_minute(0).ok()?;
        }
        let time = if has_time { parsed.to_naive_time().ok()? } else { NaiveTime::MIN };
        let wall = parsed.to_naive_date().ok()?.and_time(time).and_utc().timestamp_micros();
        time.nanosecond().is_multiple_of(1000).then_some((wall, parsed.offset()))
    }

    /// The days since 1970 of a cell, whatever its time of day.
    pub fn date(&self, cell: &str) -> Option<i64> {
        Some(self.wall(cell.trim())?.0.div_euclid(date::DAY))
    }

    /// A cell's microseconds since 1970, in UTC if there is a zone. Without one, it must have no offset.
    pub fn time(&self, cell: &str, zone: Option<&Zone>) -> Option<i64> {
        match (self.wall(cell.trim())?, zone) {
            ((wall, None), None) => Some(wall),
            ((wall, None), Some(zone)) => zone.only_instant(wall),
            ((wall, Some(offset)), _) => zone.map(|_| wall - i64::from(offset) * 1_000_000),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cell_is_read_rightly_or_not_at_all() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |pieces: &[&str], most| {
            String::from_iter((0..random.usize(..most)).map(|_| pieces[random.usize(..pieces.len())]))
        };
        let (zone, mut found) = (Zone::named("+01:00"), [0; 2]);
        for _ in 0..50_000 {
            let cell = text(&["0", "1", "12", "2024", "99999999999", ".", ",", "-", "+", "e", "%", " ", ":", "é"], 7);
            if let Some(whole) = parse_integer(&cell, false) {
                assert_eq!(parse_float(&cell, false), Some(whole as f64), "{cell:?}");
                found[0] += 1;
            }
            let cell = text(&["2024", "12", "1", "-", "é", "+0100"], 5);
            let format = Some(text(&["%Y%j", "%Y%m%d", "%H", "%z", "%s", "%", "-", "é"], 4));
            let spelling = DateSpelling { format, day_first: None };
            if let Some(time) = spelling.time(&cell, None) {
                assert_eq!(spelling.date(&cell), Some(time.div_euclid(date::DAY)), "{cell:?}");
                assert_eq!(spelling.time(&cell, zone.as_ref()), Some(time - 3_600_000_000), "{cell:?}");
                found[1] += 1;
            }
        }
        assert!(found.iter().all(|&count| count > 10), "{found:?}");
    }

    #[test]
    fn whole_numbers_keep_every_digit() {
        let found =
            ["7", "-7.00", "1.5e3", "9007199254740993.0", "500e-2", "7.5", "1e-1", "1e99", ".", "nan"].map(whole);
        assert_eq!(found[..5], [7, -7, 1500, 9_007_199_254_740_993, 5].map(Some));
        assert_eq!(found[5..], [None; 5]);
    }
}
