//! Numbers as people and spreadsheets spell them.

use std::borrow::Cow;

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

/// The cell as Rust would spell it, if it is a number at all when `mark` starts the fraction.
pub(super) fn plain(cell: &str, mark: char) -> Option<Cow<'_, str>> {
    if mark == '.' && cell.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'-' | b'e')) && !cell.ends_with('-')
    {
        return Some(cell.into());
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
