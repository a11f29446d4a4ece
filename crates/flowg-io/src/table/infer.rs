//! Cells of text become typed columns, in two passes: one finds what each column is, and one converts it.

use flowg_ir::{DType, Tensor};

use super::dictionary::Dictionary;
use super::spellings::Spellings;
use super::survey::{Cell, Dates, MARKS, Survey, is_value};
use super::{Clock, Column, ColumnType, Kind, MAX_COLUMNS, Options, Style, Zone, date, number, types};
use crate::text::{flag, is_missing};

/// How many rows tell whether a column of text is mostly values.
const SAMPLE_ROWS: usize = 200;

/// A table's cells, which can be walked more than once.
pub(super) trait Cells {
    /// What a `line` counts.
    const UNIT: &str;
    /// Whether the format tells strings from other values.
    const HAS_STRINGS: bool;
    /// Visits the cells, each column's from the top down, and counts the rows.
    fn walk(&mut self, visit: impl FnMut(Cell<'_>)) -> Result<usize, String>;
    /// The columns' names, after a walk. One may be empty.
    fn names(&self) -> Vec<String>;
    /// Whether the format makes it safe to take `1.234` for a fraction.
    fn favours_points(&self) -> bool;
    /// The size of the file.
    fn bytes(&self) -> usize;
}

/// The only one of two readings that does not fail.
fn only(fails: [bool; 2]) -> Option<usize> {
    (fails[0] != fails[1]).then_some(usize::from(fails[0]))
}

fn only_mark(survey: &Survey) -> Option<usize> {
    only(survey.numbers.map(|numbers| numbers.fails))
}

fn only_order(survey: &Survey) -> Option<usize> {
    only(survey.dates.map(|dates| dates.fails))
}

/// The reading that some columns need and none rules out.
fn agreed(mut needs: impl Iterator<Item = usize>) -> Option<usize> {
    needs.next().filter(|first| needs.all(|other| other == *first))
}

enum Parser {
    Flag,
    Number(char, DType),
    Date {
        day_first: bool,
    },
    /// It keeps each time with its offset from UTC, if there are zones.
    Time {
        day_first: bool,
        nanoseconds: bool,
        offsets: Vec<(i64, i32)>,
    },
    Text(Dictionary),
    /// Texts that look like values. Unless they are strings, a mark for a missing value is one.
    Numerals(Dictionary),
}

impl Parser {
    fn dtype(&self) -> DType {
        match self {
            Self::Flag => DType::Bool,
            Self::Number(_, dtype) => *dtype,
            Self::Time { .. } => DType::I64,
            Self::Date { .. } | Self::Text(_) | Self::Numerals(_) => DType::I32,
        }
    }

    fn of_dates(dates: Dates, day_first: bool) -> Self {
        if dates.has_time_of_day || dates.has_zone == Some(true) {
            Self::Time { day_first, nanoseconds: dates.has_nanoseconds, offsets: Vec::new() }
        } else {
            Self::Date { day_first }
        }
    }

    /// Numbers that are names, or that no type holds, stay text: converting would change them or merge them.
    fn of_numbers(survey: &Survey, way: usize, floats: DType) -> Self {
        let numbers = survey.numbers[way];
        let are_telephones = survey.pluses == survey.filled && !numbers.has_fraction;
        let dtype = match numbers.has_fraction {
            true if way == 0 && survey.has_leading_zero && !survey.has_ornament => None,
            true => Some(floats).filter(|&floats| floats == DType::F32 || !numbers.passes_f64),
            false if survey.has_leading_zero || are_telephones => None,
            false if numbers.passes_i64 => Some(DType::U64).filter(|_| !numbers.passes_u64),
            false => Some(DType::I64),
        };
        dtype.map_or_else(|| Self::Numerals(Dictionary::default()), |dtype| Self::Number(MARKS[way], dtype))
    }
}

/// What the other columns and the format say, where a column's own cells leave a question open.
struct Customs {
    mark: Option<usize>,
    order: Option<usize>,
    favours_points: bool,
    floats: DType,
}

impl Customs {
    fn mark_of(&self, survey: &Survey) -> Result<usize, &'static str> {
        let has_point = self.favours_points && survey.doubt.as_ref().is_some_and(|(_, text)| text.contains('.'));
        (only_mark(survey).or(self.mark).or((has_point || survey.doubt.is_none()).then_some(0)))
            .ok_or("may have a fraction or groups of thousands; set decimal_comma, or write no groups")
    }

    fn order_of(&self, survey: &Survey) -> Result<usize, &'static str> {
        (only_order(survey).or(self.order).or(survey.doubt.is_none().then_some(0)))
            .ok_or("may have the day or the month first; set day_first, or write dates as 2024-01-31")
    }

    /// The parser and style for a type that the user gives. If the cells are of another kind, the first of them fails.
    fn given(&self, survey: &Survey, wanted: ColumnType) -> Result<(Parser, Style), &'static str> {
        let parser = match wanted {
            ColumnType::Text => Parser::Text(Dictionary::default()),
            ColumnType::Plain(DType::Bool) => Parser::Flag,
            ColumnType::Plain(dtype) => {
                Parser::Number(MARKS[if survey.are_numbers() { self.mark_of(survey)? } else { 0 }], dtype)
            }
            ColumnType::Date | ColumnType::Time => {
                let way = if survey.are_numbers() { 0 } else { self.order_of(survey)? };
                let (day_first, nanoseconds) = (way == 1, survey.dates[way].has_nanoseconds);
                if wanted == ColumnType::Time {
                    let style = Style { times: survey.dates[way].spelling, ..Style::default() };
                    return Ok((Parser::Time { day_first, nanoseconds, offsets: Vec::new() }, style));
                }
                Parser::Date { day_first }
            }
        };
        Ok((parser, Style::default()))
    }

    /// A column's parser and style, or the question that its doubtful cell raises.
    fn choose(&self, survey: &Survey, is_text: bool) -> Result<(Parser, Style), &'static str> {
        let are_strings = survey.has_string && !survey.has_other_than_strings;
        let are_finite = survey.numbers[0].decimals.is_some() || survey.filled == 0;
        let are_plain = !survey.has_other_than_flags || survey.are_numbers() && !survey.has_ornament && are_finite;
        let mut style = Style::default();
        let are_words = !survey.has_clear_value && (survey.has_null_word || survey.filled > 0);
        let parser = if survey.stray.is_some() || are_words {
            Parser::Text(Dictionary::default())
        } else if is_text || are_strings && are_plain {
            Parser::Numerals(Dictionary::default())
        } else if survey.filled == 0 {
            Parser::Number('.', self.floats)
        } else if !survey.has_other_than_flags {
            Parser::Flag
        } else if survey.are_numbers() {
            let way = self.mark_of(survey)?;
            style.decimals = survey.numbers[way].decimals.flatten().filter(|&decimals| decimals > 0);
            Parser::of_numbers(survey, way, self.floats)
        } else {
            let way = self.order_of(survey)?;
            style.times = survey.dates[way].spelling;
            Parser::of_dates(survey.dates[way], way == 1)
        };
        Ok((parser, style))
    }
}

/// The bits of an integer, or of a float of 16 bits, if its type holds what a word spells.
fn narrow_bits(word: &str, dtype: DType) -> Option<u64> {
    if dtype.is_float() {
        let value: f64 = word.parse().ok()?;
        let bits = crate::float_bits(dtype, value);
        return bits.filter(|_| value.is_infinite() || bits != crate::float_bits(dtype, f64::INFINITY.copysign(value)));
    }
    let span = 1i128 << (8 * dtype.bytes());
    let least = if dtype.is_signed() { -span / 2 } else { 0 };
    types::whole(word).filter(|whole| (least..least + span).contains(whole)).map(|whole| whole as u64)
}

/// A column in the making.
struct Filling {
    parser: Parser,
    style: Style,
    values: Vec<u8>,
    valid: Vec<u8>,
}

impl Filling {
    fn new(parser: Parser, style: Style, rows: usize) -> Self {
        let empty = match parser {
            Parser::Text(_) | Parser::Numerals(_) => u64::MAX,
            _ => crate::float_bits(parser.dtype(), f64::NAN).unwrap_or(0),
        };
        let values = empty.to_le_bytes()[..parser.dtype().bytes()].repeat(rows);
        Self { parser, style, values, valid: vec![0; rows] }
    }

    /// Fails for a cell that the type does not hold.
    fn put(&mut self, cell: Cell<'_>) -> Option<()> {
        let text = cell.text.trim();
        let bits = match &mut self.parser {
            Parser::Text(dictionary) => dictionary.code(cell.text) as u64,
            Parser::Numerals(dictionary) if cell.is_string => dictionary.code(cell.text) as u64,
            _ if text.is_empty() || is_missing(text) => return Some(()),
            Parser::Numerals(dictionary) => dictionary.code(text) as u64,
            Parser::Flag => flag(text).or_else(|| ["0", "1"].contains(&text).then_some(text == "1"))?.into(),
            Parser::Date { day_first } => {
                let moment = date::parse(text, *day_first)?;
                let wall = moment.microseconds + i64::from(moment.offset.unwrap_or(0)) * 1_000_000;
                (wall % date::DAY == 0 && moment.nanoseconds == 0).then_some((wall / date::DAY) as u64)?
            }
            Parser::Time { day_first, nanoseconds, offsets } => {
                let moment = date::parse(text, *day_first)?;
                offsets.extend(moment.offset.map(|offset| (moment.microseconds, offset)));
                (if *nanoseconds { moment.in_nanoseconds()? } else { moment.microseconds }) as u64
            }
            Parser::Number(mark, dtype) => match (number::plain(text, *mark)?, *dtype) {
                (word, DType::F64) => word.parse::<f64>().ok()?.to_bits(),
                (word, DType::F32) => {
                    let fits = |value: &f32| !value.is_infinite() || word.parse().is_ok_and(f64::is_infinite);
                    word.parse().ok().filter(fits)?.to_bits().into()
                }
                (word, DType::I64) if let Ok(whole) = word.parse::<i64>() => whole as u64,
                (word, dtype) => narrow_bits(&word, dtype)?,
            },
        };
        let width = self.parser.dtype().bytes();
        self.values[cell.row * width..][..width].copy_from_slice(&bits.to_le_bytes()[..width]);
        self.valid[cell.row] = 1;
        Some(())
    }

    fn finish(mut self, name: String, notes: &mut Vec<String>) -> Column {
        let dtype = self.parser.dtype();
        let kind = match self.parser {
            Parser::Text(dictionary) => dictionary.finish(&mut self.values, false),
            Parser::Numerals(dictionary) => dictionary.finish(&mut self.values, true),
            Parser::Time { nanoseconds, offsets, .. } => {
                let utc = || {
                    notes.push(format!("column {name:?} has one instant in two zones, so its times are given in UTC"));
                    Zone::fixed(0)
                };
                let zone = (!offsets.is_empty()).then(|| Zone::fitting(offsets).unwrap_or_else(utc));
                Kind::Time(Clock { nanoseconds, zone })
            }
            Parser::Date { .. } => Kind::Date,
            Parser::Flag | Parser::Number(..) => Kind::Plain,
        };
        let rows = self.valid.len();
        let tensor = |dtype, bytes: Vec<u8>| Tensor::from_bytes(dtype, [rows], bytes).expect("each row has a value");
        let valid = self.valid.contains(&0).then(|| tensor(DType::Bool, self.valid));
        Column { name, kind, values: tensor(dtype, self.values), valid, style: self.style, why_text: None }
    }
}

/// Whether a column of text would be numbers or dates, but for a few of its cells.
fn is_mostly_values(column: &Column) -> bool {
    let cells: Vec<_> = (0..SAMPLE_ROWS).filter_map(|row| column.cell(row)).collect();
    2 * cells.iter().filter(|cell| is_value(cell)).count() > cells.len()
}

/// The number of rows, and what each column's cells are.
fn survey<C: Cells>(cells: &mut C, options: &Options) -> Result<(usize, Vec<Survey>), String> {
    let mut surveys = Vec::new();
    let rows = cells.walk(|cell| {
        if surveys.len() <= cell.column && cell.column < MAX_COLUMNS {
            surveys.resize(cell.column + 1, Survey::new(options));
        }
        surveys.get_mut(cell.column).into_iter().for_each(|survey| survey.see(cell));
    })?;
    let count = cells.names().len();
    if count > MAX_COLUMNS || rows > i32::MAX as usize {
        return Err(format!("{rows} rows and {count} columns pass the limits of 2^31 and {MAX_COLUMNS}"));
    } else if rows * count > (16 * cells.bytes()).max(1 << 26) {
        return Err(format!("its {rows} records share too few of their {count} keys to be a table"));
    }
    surveys.resize(count, Survey::new(options));
    surveys.iter_mut().for_each(Survey::close);
    Ok((rows, surveys))
}

/// Lets a copy spell each plain fraction as the file does. Those that are names become text.
fn keep_spellings(
    cells: &mut impl Cells,
    surveys: &[Survey],
    given: &[Option<ColumnType>],
    choices: &mut [(Parser, Style)],
) -> Result<(), String> {
    let mut all = Vec::new();
    for ((survey, given), (parser, style)) in surveys.iter().zip(given).zip(&mut *choices) {
        let is_uneven = given.is_none()
            && matches!(parser, Parser::Number('.', DType::F64))
            && style.decimals.is_none()
            && !survey.has_ornament;
        if is_uneven && !survey.has_exponent && survey.numbers[0].decimals.is_some() {
            style.decimals = Some((survey.has_point_zero || !survey.has_bare_whole).into());
        }
        all.push((is_uneven && survey.has_unusual).then(Spellings::default));
    }
    if all.iter().any(Option::is_some) {
        cells.walk(|cell| all[cell.column].iter_mut().for_each(|spellings| spellings.see(cell.text.trim())))?;
    }
    for (spellings, (parser, style)) in all.into_iter().zip(choices) {
        match spellings {
            Some(spellings) if spellings.are_names => *parser = Parser::Numerals(Dictionary::default()),
            Some(spellings) => style.spellings = spellings.finish(style.decimals),
            None => {}
        }
    }
    Ok(())
}

pub(super) fn columns<C: Cells>(
    cells: &mut C,
    options: &Options,
    notes: &mut Vec<String>,
) -> Result<Vec<Column>, String> {
    let ((rows, surveys), names) = (survey(cells, options)?, cells.names());
    let name = |at: usize| if names[at].is_empty() { format!("column_{}", at + 1) } else { names[at].clone() };
    let given: Vec<_> = (0..names.len()).map(|at| options.types.get(&name(at)).copied()).collect();
    let typed = || {
        let values = surveys.iter().zip(&given).filter(|(_, given)| **given != Some(ColumnType::Text));
        values.map(|(survey, _)| survey).filter(|survey| survey.stray.is_none())
    };
    let customs = Customs {
        mark: agreed(typed().filter_map(only_mark)),
        order: agreed(typed().filter_map(only_order)),
        favours_points: cells.favours_points(),
        floats: options.floats(),
    };
    let place = |at, (line, text): &(usize, String)| format!("{} {line}, column {:?}: {text:?}", C::UNIT, name(at));
    let mut choices = Vec::new();
    for (at, survey) in surveys.iter().enumerate() {
        let ask = |question| format!("{} {question}", place(at, survey.doubt.as_ref().expect("a cell raised it")));
        let choice = match (given[at], &survey.stray) {
            (None, _) => customs.choose(survey, options.texts.contains(&name(at))),
            (Some(wanted @ (ColumnType::Text | ColumnType::Plain(DType::Bool))), _) => customs.given(survey, wanted),
            (Some(wanted), Some(stray)) if !survey.are_numbers() => {
                return Err(format!("{} does not fit a column of {wanted}", place(at, stray)));
            }
            (Some(wanted), _) => customs.given(survey, wanted),
        };
        let (parser, style) = choice.map_err(ask)?;
        choices.push((parser, Style { is_json: C::HAS_STRINGS && !survey.has_string, ..style }));
    }
    if !C::HAS_STRINGS {
        keep_spellings(cells, &surveys, &given, &mut choices)?;
    }
    let mut fillings: Vec<_> = choices.into_iter().map(|(parser, style)| Filling::new(parser, style, rows)).collect();

    let mut misfit = None;
    cells.walk(|cell| {
        if fillings[cell.column].put(cell).is_none() {
            misfit.get_or_insert_with(|| (place(cell.column, &(cell.line, cell.text.into())), given[cell.column]));
        }
    })?;
    match misfit {
        Some((place, Some(wanted))) => return Err(format!("{place} does not fit a column of {wanted}")),
        Some((place, None)) => return Err(format!("{place} is too large for f32; read the table with doubles")),
        None => {}
    }
    let finish = |(at, filling): (usize, Filling)| {
        let (mut column, survey) = (filling.finish(name(at), notes), &surveys[at]);
        if given[at].is_some() {
            return column;
        }
        let Some(stray) = &survey.stray else {
            let is_wordy = survey.has_null_word && survey.filled == 0;
            column.why_text = is_wordy.then(|| format!("column {:?} has no number, so it is text", column.name));
            return column;
        };
        let is_surprise = survey.has_other_than_strings && is_mostly_values(&column);
        let why = format!("{} is unlike the column's other values", place(at, stray));
        notes.extend(is_surprise.then(|| format!("{why}, so all are read as text")));
        column.why_text = (is_surprise || survey.filled > 0).then_some(why);
        column
    };
    let used = |(at, filling): &(usize, Filling)| !names[*at].is_empty() || filling.valid.contains(&1);
    Ok(fillings.into_iter().enumerate().filter(used).map(finish).collect())
}
