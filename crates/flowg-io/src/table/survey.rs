//! What the cells of one column of text have in common, which decides its type.

use super::style::TimeSpelling;
use super::{Options, date, number, spellings};
use crate::text::{flag, is_missing};

/// The digits that every f64 keeps, and those that tell any two apart.
const SURE_DIGITS: usize = 15;
const ALL_DIGITS: usize = 17;
/// With more decimals than this, a number of up to [`ALL_DIGITS`] was printed from an f64, and is no sum of money.
const MONEY_DECIMALS: usize = 6;

pub(super) const MARKS: [char; 2] = ['.', ','];

pub(super) fn is_date(cell: &str) -> bool {
    [true, false].into_iter().any(|day_first| date::parse(cell, day_first).is_some())
}

/// Whether a cell can be read as a number, a truth value or a date.
pub(super) fn is_value(cell: &str) -> bool {
    number::is_number(cell) || flag(cell).is_some() || is_date(cell)
}

/// A cell that is not empty, or that is quoted. `line` is what an error calls its row.
#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub row: usize,
    pub line: usize,
    pub column: usize,
    /// With the spaces around it that its quotes hold.
    pub text: &'a str,
    /// Whether the format says that it is text, as JSON does of a string.
    pub is_string: bool,
}

/// What holds of every cell so far, if they are read as numbers with one decimal mark.
#[derive(Clone, Copy, Default)]
pub(super) struct Numbers {
    pub fails: bool,
    pub has_fraction: bool,
    pub passes_i64: bool,
    pub passes_u64: bool,
    /// One has digits that an f64 would lose.
    pub passes_f64: bool,
    /// The decimals of all, once one has been seen.
    pub decimals: Option<Option<u8>>,
}

/// The same for dates with the month or the day first.
#[derive(Clone, Copy, Default)]
pub(super) struct Dates {
    pub fails: bool,
    pub has_time_of_day: bool,
    pub has_nanoseconds: bool,
    /// One lies outside the years that nanoseconds can count.
    pub is_far: bool,
    pub has_zone: Option<bool>,
    pub spelling: Option<TimeSpelling>,
}

#[derive(Clone, Default)]
pub(super) struct Survey {
    /// The cells that are not missing.
    pub filled: usize,
    /// How many of those start with a plus sign.
    pub pluses: usize,
    pub has_string: bool,
    pub has_other_than_strings: bool,
    pub has_leading_zero: bool,
    /// Whether a number has groups, a unit or another sign than a numeral.
    pub has_ornament: bool,
    pub has_other_than_flags: bool,
    /// Whether a cell is a word for a missing value.
    pub has_null_word: bool,
    /// Whether one is neither that nor a word that may be a name as well as a float, as `Nan` may.
    pub has_clear_value: bool,
    /// Whether numbers are spelled as `2`, as `2.0`, as `2e-5`, and as `2.10` or `2E5`.
    pub has_bare_whole: bool,
    pub has_point_zero: bool,
    pub has_exponent: bool,
    pub has_unusual: bool,
    /// The first cell like `1-` or `(1)`. It is a grade or a footnote, unless the column has an amount.
    grade: Option<(usize, String)>,
    has_amount: bool,
    /// With a decimal point, and with a comma.
    pub numbers: [Numbers; 2],
    /// With the month first, and with the day.
    pub dates: [Dates; 2],
    unit: Option<char>,
    /// The first cell that two readings take differently.
    pub doubt: Option<(usize, String)>,
    /// The cell that ended the last reading.
    pub stray: Option<(usize, String)>,
}

impl Numbers {
    fn see_decimals(&mut self, decimals: Option<u8>) {
        self.decimals = Some(decimals.filter(|_| self.decimals.is_none_or(|before| before == decimals)));
    }

    fn see_whole(&mut self, word: &str) {
        self.passes_i64 = self.passes_i64 || word.parse::<i64>().is_err();
        self.passes_u64 = self.passes_u64 || word.parse::<u64>().is_err();
    }

    /// `word` is how Rust would spell the cell.
    fn see(&mut self, word: &str, value: f64) {
        let (whole, fraction) =
            word.trim_start_matches('-').split_once('.').unwrap_or((word.trim_start_matches('-'), ""));
        if !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
            self.has_fraction = true;
            let has_digits =
                word.bytes().take_while(|byte| !b"eE".contains(byte)).any(|byte| matches!(byte, b'1'..=b'9'));
            // The last is how minus infinity is written.
            self.passes_f64 |= has_digits && (value == 0.0 || value.is_infinite()) && word != "-1e999";
            return if value.is_finite() {
                self.see_decimals(None)
            };
        }
        if word.contains('.') {
            self.has_fraction = true
        } else {
            self.see_whole(word)
        }
        let digits = whole.trim_start_matches('0').len() + fraction.len();
        let is_printed_double = digits <= ALL_DIGITS && fraction.len() > MONEY_DECIMALS;
        if digits <= SURE_DIGITS || !is_printed_double && number::is_spelled_by(value, word) {
            return self.see_decimals(fraction.len().try_into().ok());
        }
        self.see_decimals(None);
        self.passes_f64 = self.passes_f64 || !is_printed_double && format!("{value:.*}", fraction.len()) != word;
    }
}

impl Survey {
    pub(super) fn new(options: &Options) -> Self {
        let ruled_out = |choice: Option<bool>| [true, false].map(|other| choice == Some(other));
        Self {
            numbers: ruled_out(options.decimal_comma).map(|fails| Numbers { fails, ..Numbers::default() }),
            dates: ruled_out(options.day_first).map(|fails| Dates { fails, ..Dates::default() }),
            ..Self::default()
        }
    }

    fn number(&mut self, way: usize, text: &str) -> Option<u64> {
        let word = number::plain(text, MARKS[way]).filter(|_| !self.numbers[way].fails)?;
        if word != text {
            self.has_ornament |= way == 0 && !text.starts_with('+');
            if let Some(unit) = number::unit(text) {
                (*self.unit.get_or_insert(unit) == unit).then_some(())?;
            }
        }
        let value = word.parse().ok()?;
        self.numbers[way].see(&word, value);
        Some(value.to_bits())
    }

    fn date(&mut self, way: usize, text: &str) -> Option<i64> {
        let dates = Some(&mut self.dates[way]).filter(|dates| !dates.fails)?;
        let moment = date::parse(text, way == 1)?;
        dates.has_time_of_day |= moment.microseconds % date::DAY != 0 || moment.nanoseconds != 0;
        dates.has_nanoseconds |= moment.nanoseconds != 0;
        dates.is_far |= moment.in_nanoseconds().is_none();
        dates.spelling = dates.spelling.or(moment.spelling);
        // Times with and without a zone have no common clock.
        let is_alike = *dates.has_zone.get_or_insert(moment.offset.is_some()) == moment.offset.is_some();
        (is_alike && !(dates.has_nanoseconds && dates.is_far)).then_some(moment.microseconds)
    }

    /// The quick way, for a whole number that an f64 holds too.
    fn see_whole(&mut self, is_negative: bool) {
        for numbers in &mut self.numbers {
            numbers.passes_u64 |= is_negative;
            numbers.see_decimals(Some(0));
        }
        (self.has_other_than_flags, self.dates[0].fails, self.dates[1].fails) = (true, true, true);
    }

    fn see_any(&mut self, text: &str, line: usize) {
        self.has_point_zero |= text.ends_with(".0");
        self.has_exponent |= text.contains(['e', 'E']);
        self.has_unusual = self.has_unusual || spellings::is_unusual(text);
        if text.ends_with(['-', '\u{2212}', ')']) {
            self.grade.get_or_insert_with(|| (line, text.into()));
        }
        self.has_other_than_flags = self.has_other_than_flags || flag(text).is_none();
        let (numbers, dates) = ([0, 1].map(|way| self.number(way, text)), [0, 1].map(|way| self.date(way, text)));
        for way in [0, 1] {
            (self.numbers[way].fails, self.dates[way].fails) = (numbers[way].is_none(), dates[way].is_none());
        }
        if matches!(numbers, [Some(a), Some(b)] if a != b) || matches!(dates, [Some(a), Some(b)] if a != b) {
            self.doubt.get_or_insert_with(|| (line, text.into()));
        }
    }

    pub(super) fn see(&mut self, cell: Cell<'_>) {
        self.has_string |= cell.is_string;
        self.has_other_than_strings |= !cell.is_string;
        let text = cell.text.trim();
        if self.stray.is_some() || text.is_empty() || is_missing(text) {
            self.has_null_word |= !text.is_empty();
            return;
        }
        let may_be_name = |word: &str| text.eq_ignore_ascii_case(word) && !["inf", "nan", "NaN"].contains(&text);
        self.has_clear_value = self.has_clear_value || !["inf", "infinity", "nan"].into_iter().any(may_be_name);
        self.has_bare_whole = self.has_bare_whole || text.trim_start_matches('-').bytes().all(|x| x.is_ascii_digit());
        self.has_amount = self.has_amount || text.chars().filter(|c| c.is_numeric()).count() > 2;
        let narrow = if text.is_ascii() { text.into() } else { number::half_width(text) };
        self.pluses += usize::from(narrow.starts_with('+'));
        self.has_leading_zero |= matches!(narrow.trim_start_matches(['+', '-']).as_bytes(), [b'0', b'0'..=b'9', ..]);
        match text.parse::<i64>() {
            Ok(whole) if text.len() <= SURE_DIGITS => self.see_whole(whole < 0),
            _ => self.see_any(text, cell.line),
        }
        if self.has_other_than_flags && !self.are_numbers() && self.dates.iter().all(|dates| dates.fails) {
            self.stray = Some((cell.line, text.chars().take(60).collect()));
        } else {
            self.filled += 1;
        }
    }

    /// Decides what only the whole column can.
    pub(super) fn close(&mut self) {
        let has_fraction = self.numbers.iter().any(|numbers| !numbers.fails && numbers.has_fraction);
        if self.stray.is_none() && self.are_numbers() && !self.has_amount && !has_fraction && self.unit.is_none() {
            self.stray = self.grade.take();
        }
    }

    pub(super) fn are_numbers(&self) -> bool {
        self.numbers.iter().any(|numbers| !numbers.fails)
    }
}
