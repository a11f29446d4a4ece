//! Numbers that a copy must spell as their file did, since they may be versions or ids: `3.10`, `4E10`.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::number;

/// What stands before an exponent that has no sign.
fn mantissa(cell: &str) -> Option<&str> {
    let (mantissa, exponent) = cell.split_once(['e', 'E'])?;
    exponent.starts_with(|c: char| c.is_ascii_digit()).then_some(mantissa)
}

/// Whether a number has more than its value: zeros at its end, or a letter as in an id.
pub(super) fn is_unusual(cell: &str) -> bool {
    let is_padded = |(_, fraction): (&str, &str)| fraction.len() > 1 && !fraction.contains(['e', 'E']);
    cell.ends_with('0') && cell.split_once('.').is_some_and(is_padded) || mantissa(cell).is_some()
}

/// How each value of a column is spelled.
#[derive(Default)]
pub(super) struct Spellings {
    seen: HashMap<u64, Box<str>>,
    /// Whether the cells are names: two have one value, or one is like `12E3`, which no program prints for a number.
    pub are_names: bool,
}

impl Spellings {
    pub(super) fn see(&mut self, cell: &str) {
        let (digits, mantissa) = (cell.strip_prefix('-').unwrap_or(cell), mantissa(cell));
        let is_scientific = mantissa.is_none() && cell.contains(['e', 'E']);
        let is_plain = mantissa.unwrap_or(digits).split('.').all(number::is_numeral)
            && digits.starts_with(|c: char| c.is_ascii_digit());
        let Some(value) = cell.parse::<f64>().ok().filter(|_| is_plain && !is_scientific && !self.are_names) else {
            return;
        };
        let known = self.seen.entry(value.to_bits()).or_insert_with(|| cell.into());
        // Columns of measurements mix `0` and `0.0`.
        let is_whole = |text: &str| !text.contains(['.', 'e', 'E']);
        let has_letter = mantissa.is_some() || known.contains(['e', 'E']);
        self.are_names = **known != *cell && (has_letter || !is_whole(known) && !is_whole(cell))
            || mantissa.is_some_and(|mantissa| mantissa.trim_start_matches('-').len() > 1 && is_whole(mantissa));
    }

    /// Those that a writer with so many decimals would change, by the bits of their values.
    pub(super) fn finish(self, decimals: Option<u8>) -> BTreeMap<u64, Box<str>> {
        self.seen.into_iter().filter(|(bits, cell)| **cell != number::spell(f64::from_bits(*bits), decimals)).collect()
    }
}
