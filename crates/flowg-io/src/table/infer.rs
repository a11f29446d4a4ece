//! Cells of text become typed columns, in two passes: one finds what each column is, and one converts it.

use flowg_ir::{DType, Tensor};

use super::dictionary::Dictionary;
use super::{Column, Kind, MAX_COLUMNS, Options, date, number};
use crate::text::is_missing;

/// A cell that is not empty. `line` is what an error calls its row.
#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub row: usize,
    pub line: usize,
    pub column: usize,
    pub text: &'a str,
}

/// A table's cells, which can be walked more than once.
pub(super) trait Cells {
    /// What a `line` counts.
    const UNIT: &str;
    /// Visits the cells, each column's from the top down, and counts the rows.
    fn walk(&mut self, visit: impl FnMut(Cell<'_>)) -> Result<usize, String>;
    /// The columns' names, after a walk. One may be empty.
    fn names(&self) -> Vec<String>;
    /// Whether the format makes it safe to take `1.234` for a fraction.
    fn favours_points(&self) -> bool;
    /// The size of the file.
    fn bytes(&self) -> usize;
}

/// What holds of every cell so far, if a column is read in one way.
#[derive(Clone, Copy, Default)]
struct Reading {
    fails: bool,
    /// A float, or a time of day.
    fine: bool,
    /// Beyond 32 bits.
    wide: bool,
    /// A whole number beyond 64 bits.
    huge: bool,
}

#[derive(Clone, Default)]
struct Survey {
    filled: usize,
    flags: Reading,
    /// With a decimal point, and with a comma.
    numbers: [Reading; 2],
    /// With the month first, and with the day.
    dates: [Reading; 2],
    unit: Option<char>,
    /// The first cell that two readings take differently.
    doubt: Option<(usize, String)>,
    /// The cell that ended the last reading.
    stray: Option<(usize, String)>,
}

const MARKS: [char; 2] = ['.', ','];

fn flag(text: &str) -> Option<bool> {
    ["false", "true"].iter().position(|flag| text.eq_ignore_ascii_case(flag)).map(|at| at == 1)
}

impl Survey {
    fn new(options: &Options) -> Self {
        let told = |choice: Option<bool>| {
            [true, false].map(|other| Reading { fails: choice == Some(other), ..Reading::default() })
        };
        Self { numbers: told(options.decimal_comma), dates: told(options.day_first), ..Self::default() }
    }

    fn number(&mut self, way: usize, text: &str) -> Option<u64> {
        let word = number::plain(text, MARKS[way])?;
        if matches!(word, std::borrow::Cow::Owned(_))
            && let Some(unit) = number::unit(text)
        {
            (*self.unit.get_or_insert(unit) == unit).then_some(())?;
        }
        let (reading, value) = (&mut self.numbers[way], word.parse::<f64>().ok()?);
        let whole = word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        reading.fine |= !whole;
        reading.wide |= whole && word.parse::<i32>().is_err();
        reading.huge |= whole && word.parse::<i64>().is_err();
        Some(value.to_bits())
    }

    fn date(&mut self, way: usize, text: &str) -> Option<u64> {
        let moment = date::parse(text, way == 1)?;
        self.dates[way].fine |= moment % date::DAY != 0;
        Some(moment as u64)
    }

    fn see(&mut self, Cell { text, line, .. }: Cell<'_>) {
        if self.stray.is_some() || is_missing(text) {
            return;
        }
        if let Ok(whole) = text.parse::<i64>() {
            self.numbers.iter_mut().for_each(|reading| reading.wide |= i32::try_from(whole).is_err());
            (self.flags.fails, self.dates[0].fails, self.dates[1].fails) = (true, true, true);
        } else {
            self.flags.fails = self.flags.fails || flag(text).is_none();
            let numbers = [0, 1].map(|way| if self.numbers[way].fails { None } else { self.number(way, text) });
            let dates = [0, 1].map(|way| if self.dates[way].fails { None } else { self.date(way, text) });
            for (readings, values) in [(&mut self.numbers, numbers), (&mut self.dates, dates)] {
                [readings[0].fails, readings[1].fails] = values.map(|value| value.is_none());
                if matches!(values, [Some(a), Some(b)] if a != b) {
                    self.doubt.get_or_insert_with(|| (line, text.into()));
                }
            }
        }
        if self.flags.fails && self.numbers.iter().chain(&self.dates).all(|reading| reading.fails) {
            self.stray = Some((line, text.chars().take(60).collect()));
        } else {
            self.filled += 1;
        }
    }
}

/// The only one of two readings that holds.
fn only(readings: &[Reading; 2]) -> Option<usize> {
    (readings[0].fails != readings[1].fails).then_some(usize::from(readings[0].fails))
}

/// The reading that some columns need and none rules out.
fn agreed(mut needs: impl Iterator<Item = usize>) -> Option<usize> {
    needs.next().filter(|first| needs.all(|other| other == *first))
}

enum Parser {
    Flag,
    Number(char),
    Date { day_first: bool },
    Text(Dictionary),
}

/// A column in the making.
struct Filling {
    parser: Parser,
    dtype: DType,
    values: Vec<u8>,
    valid: Vec<u8>,
}

impl Filling {
    fn new(parser: Parser, dtype: DType, rows: usize) -> Self {
        let empty = match (&parser, dtype) {
            (Parser::Text(_), _) => u64::MAX,
            _ => crate::float_bits(dtype, f64::NAN).unwrap_or(0),
        };
        Self { parser, dtype, values: empty.to_le_bytes()[..dtype.bytes()].repeat(rows), valid: vec![0; rows] }
    }

    /// Fails only for a number beyond the range of `f32`.
    fn put(&mut self, Cell { text, row, .. }: Cell<'_>) -> Option<()> {
        let bits = match &mut self.parser {
            Parser::Text(dictionary) => dictionary.code(text) as u64,
            _ if is_missing(text) => return Some(()),
            Parser::Flag => flag(text)?.into(),
            Parser::Date { day_first } if self.dtype == DType::I64 => date::parse(text, *day_first)? as u64,
            Parser::Date { day_first } => (date::parse(text, *day_first)? / date::DAY) as u64,
            Parser::Number(mark) => match (number::plain(text, *mark)?, self.dtype) {
                (word, DType::F64) => word.parse::<f64>().ok()?.to_bits(),
                (word, DType::F32) => {
                    let fits = |value: &f32| !value.is_infinite() || word.parse().is_ok_and(f64::is_infinite);
                    word.parse().ok().filter(fits)?.to_bits().into()
                }
                (word, _) => word.parse::<i64>().ok()? as u64,
            },
        };
        let width = self.dtype.bytes();
        self.values[row * width..][..width].copy_from_slice(&bits.to_le_bytes()[..width]);
        self.valid[row] = 1;
        Some(())
    }

    fn finish(mut self, name: String, why_text: Option<String>) -> Column {
        let kind = match self.parser {
            Parser::Text(dictionary) => dictionary.finish(&mut self.values),
            Parser::Date { .. } if self.dtype == DType::I64 => Kind::Time,
            Parser::Date { .. } => Kind::Date,
            _ => Kind::Plain,
        };
        let rows = self.valid.len();
        let tensor = |dtype, bytes: Vec<u8>| Tensor::from_bytes(dtype, [rows], bytes).expect("each row has a value");
        let valid = self.valid.contains(&0).then(|| tensor(DType::Bool, self.valid));
        Column { name, kind, values: tensor(self.dtype, self.values), valid, why_text }
    }
}

pub(super) fn columns<C: Cells>(mut cells: C, options: &Options) -> Result<Vec<Column>, String> {
    let mut surveys = Vec::new();
    let rows = cells.walk(|cell| {
        if surveys.len() <= cell.column && cell.column < MAX_COLUMNS {
            surveys.resize(cell.column + 1, Survey::new(options));
        }
        surveys.get_mut(cell.column).into_iter().for_each(|survey| survey.see(cell));
    })?;
    let names = cells.names();
    if names.len() > MAX_COLUMNS || rows > i32::MAX as usize {
        return Err(format!("{rows} rows and {} columns pass the limits of 2^31 and {MAX_COLUMNS}", names.len()));
    } else if rows * names.len() > (16 * cells.bytes()).max(1 << 26) {
        return Err(format!("its {rows} records share too few of their {} keys to be a table", names.len()));
    }
    surveys.resize(names.len(), Survey::new(options));

    let typed = || surveys.iter().filter(|survey| survey.stray.is_none());
    let mark = agreed(typed().filter_map(|survey| only(&survey.numbers)));
    let order = agreed(typed().filter_map(|survey| only(&survey.dates)));
    let name = |at: usize| if names[at].is_empty() { format!("column_{}", at + 1) } else { names[at].clone() };
    let place = |at, (line, text): &(usize, String)| format!("{} {line}, column {:?}: {text:?}", C::UNIT, name(at));
    let filling = |(at, survey): (usize, &Survey)| {
        let choose = |readings, usual: Option<usize>, question: &str| match (only(readings).or(usual), &survey.doubt) {
            (None, Some(doubt)) => Err(format!("{} {question}", place(at, doubt))),
            (way, _) => Ok(way.unwrap_or(0)),
        };
        let (parser, dtype) = if survey.stray.is_some() {
            (Parser::Text(Dictionary::default()), DType::I32)
        } else if survey.filled == 0 {
            (Parser::Number('.'), options.floats())
        } else if !survey.flags.fails {
            (Parser::Flag, DType::Bool)
        } else if survey.numbers.iter().all(|reading| reading.fails) {
            let question = "may have the day or the month first; set day_first, or write dates as 2024-01-31";
            let way = choose(&survey.dates, order, question)?;
            (Parser::Date { day_first: way == 1 }, if survey.dates[way].fine { DType::I64 } else { DType::I32 })
        } else {
            let point = cells.favours_points() && survey.doubt.as_ref().is_some_and(|(_, text)| text.contains('.'));
            let question = "may have a fraction or groups of thousands; set decimal_comma, or write no groups";
            let way = choose(&survey.numbers, mark.or(point.then_some(0)), question)?;
            match survey.numbers[way] {
                Reading { fine: true, .. } => (Parser::Number(MARKS[way]), options.floats()),
                // Such numbers are names, which rounding would merge.
                Reading { huge: true, .. } => (Parser::Text(Dictionary::default()), DType::I32),
                Reading { wide, .. } => (Parser::Number(MARKS[way]), if wide { DType::I64 } else { DType::I32 }),
            }
        };
        Ok(Filling::new(parser, dtype, rows))
    };
    let mut fillings = surveys.iter().enumerate().map(filling).collect::<Result<Vec<_>, String>>()?;

    let mut overflow = None;
    cells.walk(|cell| {
        if fillings[cell.column].put(cell).is_none() {
            overflow.get_or_insert_with(|| place(cell.column, &(cell.line, cell.text.into())));
        }
    })?;
    if let Some(place) = overflow {
        return Err(format!("{place} is too large for f32; read the table with doubles"));
    }
    let finish = |(at, filling): (usize, Filling)| {
        let stray = surveys[at].stray.as_ref().filter(|_| surveys[at].filled > 0);
        filling.finish(name(at), stray.map(|stray| format!("{} is unlike the values above it", place(at, stray))))
    };
    let used = |(at, filling): &(usize, Filling)| !names[*at].is_empty() || filling.valid.contains(&1);
    Ok(fillings.into_iter().enumerate().filter(used).map(finish).collect())
}
