//! Numbers as people and spreadsheets spell them.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::RangeInclusive;

const CURRENCIES: [char; 5] = ['$', '€', '£', '¥', '₹'];
const GROUPS: [char; 7] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// The currency or percent sign in a cell.
pub(super) fn unit(cell: &str) -> Option<char> {
    cell.chars().find(|c| *c == '%' || CURRENCIES.contains(c))
}

/// Takes the separators out of `1,234,567`, or out of India's `12,34,567`.
fn ungrouped(whole: &str) -> Option<String> {
    let Some(mark) = whole.chars().find(|c| GROUPS.contains(c)) else { return Some(whole.into()) };
    let groups: Vec<_> = whole.split(mark).collect();
    let [first, middle @ .., last] = &groups[..] else { return None };
    let even = |length| middle.iter().all(|group| group.len() == length);
    let starts = (1..=3).contains(&first.len()) && !first.starts_with('0');
    (starts && last.len() == 3 && (even(3) || (mark == ',' && even(2)))).then(|| groups.concat())
}

/// A cell with ASCII in place of its full-width characters, which East Asian keyboards type.
pub(super) fn half_width(cell: &str) -> Cow<'_, str> {
    const FULL_WIDTH: RangeInclusive<char> = '！'..='～';
    let narrow = |c: char| if FULL_WIDTH.contains(&c) { char::from((u32::from(c) - 0xfee0) as u8) } else { c };
    if cell.contains(|c| FULL_WIDTH.contains(&c)) { cell.chars().map(narrow).collect() } else { cell.into() }
}

/// The cell as Rust would spell it, if it is a number at all when `mark` starts the fraction.
pub(super) fn plain(cell: &str, mark: char) -> Option<Cow<'_, str>> {
    if mark == '.' && cell.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'-' | b'e')) && !cell.ends_with('-')
    {
        return Some(cell.into());
    } else if let Cow::Owned(narrow) = half_width(cell) {
        return plain(&narrow, mark).map(|word| word.into_owned().into());
    }
    let bare = |text| str::trim_matches(text, |c: char| c.is_whitespace() || CURRENCIES.contains(&c));
    let (cell, minus) = (bare(cell), ['-', '\u{2212}']);
    let negated = (cell.strip_prefix(minus).or_else(|| cell.strip_suffix(minus)))
        .or_else(|| cell.strip_prefix('(')?.strip_suffix(')'));
    let (sign, cell) =
        (if negated.is_some() { "-" } else { "" }, bare(negated.or(cell.strip_prefix('+')).unwrap_or(cell)));
    if ["inf", "infinity", "nan"].iter().any(|word| cell.eq_ignore_ascii_case(word)) {
        return Some(format!("{sign}{cell}").into());
    }
    let (digits, exponent) = match cell.strip_suffix('%') {
        Some(digits) => (digits.trim_end(), "e-2"),
        None => cell.split_at(cell.find(['e', 'E']).unwrap_or(cell.len())),
    };
    let (whole, point, fraction) = digits.split_once(mark).map_or((digits, "", ""), |(whole, rest)| (whole, ".", rest));
    let whole = ungrouped(whole).filter(|whole| whole.bytes().all(|byte| byte.is_ascii_digit()))?;
    Some([sign, &whole, point, fraction, exponent].concat().into())
}

/// Whether the cell is a number with either decimal mark.
pub(super) fn is_number(cell: &str) -> bool {
    ['.', ','].into_iter().any(|mark| plain(cell, mark).is_some_and(|word| word.parse::<f64>().is_ok()))
}

/// Whether a text is a number in plain digits, as `007` or `-1.50` are.
pub fn is_numeral(text: &str) -> bool {
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    digits.starts_with(|c: char| c.is_ascii_digit()) && digits.parse::<f64>().is_ok()
}

/// The digits before and after the point, without the zeros that change nothing.
fn significant(numeral: &str) -> (&str, &str) {
    let (whole, fraction) = numeral.split_once('.').unwrap_or((numeral, ""));
    (whole.trim_start_matches(['+', '-', '0']), fraction.trim_end_matches('0'))
}

/// Orders [numerals](is_numeral) by their values, however many digits they have.
pub fn compare_numerals(a: &str, b: &str) -> Ordering {
    let value = |numeral: &str| numeral.parse().unwrap_or(f64::NAN);
    let by_digits = || {
        let [own, other] = [a, b].map(significant).map(|(whole, fraction)| (whole.len(), whole, fraction));
        if a.starts_with('-') { other.cmp(&own) } else { own.cmp(&other) }
    };
    value(a).total_cmp(&value(b)).then_with(by_digits).then_with(|| a.cmp(b))
}

/// Whether `value`, written as briefly as it can be, is the number that `numeral` spells.
pub(super) fn is_spelled_by(value: f64, numeral: &str) -> bool {
    significant(&value.to_string()) == significant(numeral)
}

/// The shortest spelling. With `decimals` it has no exponent, and zeros added up to so many.
pub(super) fn spell(value: f64, decimals: Option<u8>) -> String {
    let Some(decimals) = decimals else { return format!("{value:?}") };
    let shortest = value.to_string();
    let (whole, fraction) = shortest.split_once('.').unwrap_or((&shortest, ""));
    if !value.is_finite() || decimals == 0 { shortest } else { format!("{whole}.{fraction:0<0$}", decimals.into()) }
}
