//! What a file holds now, in the types that a program was compiled for. Nothing is lost that it did not ask to lose.

use flowg_io::table::{Clock, is_missing};
use flowg_ir::{DType, Tensor};

use super::columns::{tensor, words};
use crate::labels::Labels;

const DAY_MICROSECONDS: i64 = 86_400_000_000;

#[derive(Clone, Copy)]
enum Number {
    Null,
    Whole(i128),
    Float(f64),
}

/// What may change on the way.
#[derive(Clone, Copy, Default)]
pub(super) struct Allowance {
    pub floats_round: bool,
    pub integers_round: bool,
    /// Texts such as `007` may become numbers, and times may lose their zone and their nanoseconds.
    pub spellings_go: bool,
}

fn numbers<'a>(values: &'a Tensor, labels: &'a Labels) -> Box<dyn Iterator<Item = Number> + 'a> {
    if values.dtype().is_float() {
        return Box::new(values.to_f64().into_iter().map(|x| if x.is_nan() { Number::Null } else { Number::Float(x) }));
    }
    Box::new(words(values).map(move |word| match labels {
        _ if *labels != Labels::None && word == labels.empty() as u64 => Number::Null,
        Labels::Texts(texts) if is_missing(&texts[word as usize]) => Number::Null,
        Labels::Texts(texts) => {
            let text = &texts[word as usize];
            text.parse().map_or_else(|_| Number::Float(text.parse().unwrap_or(f64::NAN)), Number::Whole)
        }
        _ if values.dtype() == DType::U64 => Number::Whole(word.into()),
        _ => Number::Whole(word.cast_signed().into()),
    }))
}

fn float(number: Number, dtype: DType, allowed: Allowance) -> Result<u64, String> {
    let (value, may_round, is_exact) = match number {
        Number::Null => (f64::NAN, true, true),
        Number::Whole(whole) => (whole as f64, allowed.integers_round, whole as f64 as i128 == whole),
        Number::Float(value) => (value, allowed.floats_round, true),
    };
    let is_kept = is_exact && (dtype == DType::F64 || dtype == DType::F32 && f64::from(value as f32) == value);
    let bits = flowg_io::float_bits(dtype, value).filter(|_| is_kept || may_round);
    bits.ok_or_else(|| format!("{value}, which {dtype} does not hold"))
}

fn integer(number: Number, dtype: DType, null: Option<i64>) -> Result<u64, String> {
    let span = if dtype == DType::Bool { 2 } else { 1i128 << (8 * dtype.bytes()) };
    let least = if dtype.is_signed() { -span / 2 } else { 0 };
    match number {
        Number::Null => null.map(i64::cast_unsigned).ok_or("an empty cell, where it had none".into()),
        Number::Whole(whole) if null.is_some_and(|null| whole == null.into()) => {
            Err(format!("{whole}, which marks empty cells"))
        }
        Number::Whole(whole) if (least..least + span).contains(&whole) => Ok(whole as u64),
        Number::Whole(whole) => Err(format!("{whole}, which {dtype} does not hold")),
        Number::Float(value) if value.fract() == 0.0 && value.abs() < 2f64.powi(53) => {
            integer(Number::Whole(value as i128), dtype, null)
        }
        Number::Float(value) => Err(format!("{value}, where it had whole numbers")),
    }
}

fn time(count: i64, own: &Clock, wanted: &Clock, allowed: Allowance) -> Result<u64, String> {
    let microsecond = count.div_euclid(own.per_microsecond());
    let offset = |clock: &Clock| clock.zone.as_ref().map(|zone| zone.offset(microsecond));
    if offset(own) != offset(wanted) && !allowed.spellings_go {
        return Err("a time in another zone".into());
    }
    let fitted = match (own.nanoseconds, wanted.nanoseconds) {
        (true, false) => Some(microsecond).filter(|_| allowed.spellings_go || count % 1000 == 0),
        (false, true) => count.checked_mul(1000),
        _ => Some(count),
    };
    fitted.map(i64::cast_unsigned).ok_or("a time that the program's unit does not hold".into())
}

/// The values as an array of `dtype` with the labels `wanted`, which are no texts, or what in them prevents that.
pub(super) fn fitted(
    (values, labels): (&Tensor, &Labels),
    (dtype, wanted): (DType, &Labels),
    allowed: Allowance,
) -> Result<Tensor, String> {
    if (values.dtype(), labels) == (dtype, wanted) {
        return Ok(values.clone());
    }
    let are_numbers = labels.are_numbers() || allowed.spellings_go && labels.numerals().is_some();
    let null = (*wanted != Labels::None).then(|| wanted.empty());
    let one = |number| match (number, labels, wanted) {
        (Number::Null, ..) if !dtype.is_float() => integer(number, dtype, null),
        (Number::Null, ..) => float(number, dtype, allowed),
        (_, _, Labels::None) if are_numbers && dtype.is_float() => float(number, dtype, allowed),
        (_, _, Labels::None) if are_numbers => integer(number, dtype, null),
        (_, _, Labels::Integers(own)) if are_numbers => integer(number, *own, null),
        (Number::Whole(days), Labels::Dates, Labels::Times(clock)) => {
            time((days as i64).saturating_mul(DAY_MICROSECONDS), &Clock::default(), clock, allowed)
        }
        (Number::Whole(count), Labels::Times(own), Labels::Times(clock)) => time(count as i64, own, clock, allowed),
        _ => Err("another kind of values".into()),
    };
    let words = numbers(values, labels).map(one).collect::<Result<Vec<_>, _>>()?;
    tensor(dtype, values.shape(), words.into_iter()).map_err(|error| error.to_string())
}
