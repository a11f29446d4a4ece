//! Decimals: integers with a point so many digits from their end.

use flowg_ir::DType;

use crate::table::Kind;
use crate::table::dictionary::Dictionary;
use crate::table::number::is_spelled_by;

/// An f64 keeps every digit of a smaller integer, and holds the powers of ten up to that one exactly.
const SURE: u128 = 1_000_000_000_000_000;
const EXACT_POWERS: u8 = 22;

/// A big-endian integer in two's complement.
pub(super) fn from_bytes(bytes: &[u8]) -> Option<i128> {
    let (first, rest) = bytes.split_first()?;
    rest.iter().try_fold(i128::from(first.cast_signed()), |sum, &byte| sum.checked_mul(256)?.checked_add(byte.into()))
}

/// The fewest bytes that hold so many digits and a sign.
pub(super) fn byte_count(precision: u8) -> usize {
    ((f64::from(precision) * 10f64.log2() + 1.0) / 8.0).ceil() as usize
}

pub(super) fn to_bytes(unscaled: i128, count: usize) -> Vec<u8> {
    let sign = std::iter::repeat_n((unscaled >> 127) as u8, count.saturating_sub(16));
    sign.chain(unscaled.to_be_bytes().into_iter().skip(16usize.saturating_sub(count))).collect()
}

fn spell(unscaled: i128, scale: u8) -> String {
    let digits = format!("{:01$}", unscaled.unsigned_abs(), usize::from(scale) + 1);
    let (whole, fraction) = digits.split_at(digits.len() - usize::from(scale));
    [if unscaled < 0 { "-" } else { "" }, whole, if scale > 0 { "." } else { "" }, fraction].concat()
}

/// The integer for a numeral, if the type holds that exactly.
pub(super) fn parse(numeral: &str, precision: u8, scale: u8) -> Option<i128> {
    let (whole, fraction) = numeral.split_once('.').unwrap_or((numeral, ""));
    let fraction = Some(fraction.trim_end_matches('0')).filter(|fraction| fraction.len() <= scale.into())?;
    let unscaled: i128 = format!("{whole}{fraction:0<0$}", scale.into()).parse().ok()?;
    10u128.checked_pow(precision.into()).is_none_or(|end| unscaled.unsigned_abs() < end).then_some(unscaled)
}

/// The nearest f64, and whether it has all the digits.
fn nearest(unscaled: i128, scale: u8) -> (f64, bool) {
    if unscaled.unsigned_abs() < SURE && scale <= EXACT_POWERS {
        return (unscaled as f64 / 10f64.powi(scale.into()), true);
    }
    let numeral = spell(unscaled, scale);
    let value = numeral.parse().expect("it has only digits");
    (value, is_spelled_by(value, &numeral))
}

/// The cells as the first of i64, f64 and text that keeps every digit. With `may_round` they are never text.
pub(super) fn values(cells: &[Option<i128>], scale: u8, may_round: bool) -> (Kind, DType, Vec<u8>) {
    let filled = || cells.iter().flatten().copied();
    if scale == 0 && filled().all(|whole| i64::try_from(whole).is_ok()) {
        let bytes = cells.iter().flat_map(|cell| (cell.unwrap_or(0) as i64).to_le_bytes());
        (Kind::Plain, DType::I64, bytes.collect())
    } else if may_round || filled().all(|unscaled| nearest(unscaled, scale).1) {
        let bytes = cells.iter().flat_map(|cell| cell.map_or(f64::NAN, |x| nearest(x, scale).0).to_le_bytes());
        (Kind::Plain, DType::F64, bytes.collect())
    } else {
        let mut dictionary = Dictionary::default();
        let codes = cells.iter().map(|cell| cell.map_or(-1, |unscaled| dictionary.code(&spell(unscaled, scale))));
        let mut codes: Vec<_> = codes.flat_map(i32::to_le_bytes).collect();
        (dictionary.finish(&mut codes, true), DType::I32, codes)
    }
}
