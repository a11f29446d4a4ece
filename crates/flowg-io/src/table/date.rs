//! Dates and times as people and spreadsheets spell them.

use chrono::{DateTime, Month, NaiveDate, NaiveDateTime, NaiveTime};

/// The microseconds of a day.
pub(super) const DAY: i64 = 86_400_000_000;

pub(super) fn moment(microseconds: i64) -> Option<NaiveDateTime> {
    DateTime::from_timestamp_micros(microseconds).map(|moment| moment.naive_utc())
}

pub(super) fn day(days: i64) -> Option<NaiveDate> {
    moment(days.checked_mul(DAY)?).map(|moment| moment.date())
}

fn digits(word: &str, most: usize) -> Option<u32> {
    (word.len() <= most && word.bytes().all(|byte| byte.is_ascii_digit())).then(|| word.parse().ok())?
}

/// A year has four digits, since two would leave the century to a guess.
fn date(text: &str, day_first: bool) -> Option<NaiveDate> {
    let mut words = text.split(['-', '/', '.', ' ', ',']).filter(|word| !word.is_empty());
    let ([a, b, c], None) = ([words.next()?, words.next()?, words.next()?], words.next()) else { return None };
    let named = |word: &str| word.parse::<Month>().ok().map(|month| month.number_from_month());
    let (year, month, day) = match () {
        () if a.len() == 4 && digits(a, 4).is_some() => (a, b, c),
        () if named(a).is_some() => (c, a, b),
        () if day_first || named(b).is_some() || text.contains('.') => (c, b, a),
        () => (c, a, b),
    };
    let day = ["st", "nd", "rd", "th"].iter().find_map(|ending| day.strip_suffix(ending)).unwrap_or(day);
    let year = digits(year, 4).filter(|_| year.len() == 4)?;
    NaiveDate::from_ymd_opt(year as i32, digits(month, 2).or_else(|| named(month))?, digits(day, 2)?)
}

/// The time of day, and the minutes by which its zone is ahead of UTC.
fn time(text: &str) -> Option<(NaiveTime, i64)> {
    let (clock, rest) = text.split_at(text.find(|c| !matches!(c, '0'..='9' | ':' | '.')).unwrap_or(text.len()));
    let mut parts = clock.splitn(3, ':');
    let (mut hour, minute, seconds) =
        (digits(parts.next()?, 2)?, digits(parts.next()?, 2)?, parts.next().unwrap_or("0"));
    let (second, fraction) = seconds.split_once('.').unwrap_or((seconds, "0"));
    let nanoseconds = digits(fraction, 9)? * 10u32.pow(9 - fraction.len() as u32);
    let mut ahead = 0;
    match rest.trim() {
        "" | "Z" | "UTC" | "GMT" => {}
        "AM" | "am" if (1..=12).contains(&hour) => hour %= 12,
        "PM" | "pm" if (1..=12).contains(&hour) => hour = hour % 12 + 12,
        zone => {
            let (hours, minutes) = zone.strip_prefix(['+', '-'])?.split_at_checked(2)?;
            let minutes = if minutes.is_empty() { 0 } else { digits(minutes.trim_start_matches(':'), 2)? };
            ahead = i64::from(digits(hours, 2)? * 60 + minutes) * if zone.starts_with('-') { -1 } else { 1 };
        }
    }
    Some((NaiveTime::from_hms_nano_opt(hour, minute, digits(second, 2)?, nanoseconds)?, ahead))
}

/// The microseconds since 1970 of a date, which a time may follow.
pub(super) fn parse(cell: &str, day_first: bool) -> Option<i64> {
    let (day, (time, ahead)) = match cell.find(':') {
        Some(colon) => cell[..colon].rfind([' ', 'T']).and_then(|at| Some((&cell[..at], time(&cell[at + 1..])?)))?,
        None => (cell, (NaiveTime::MIN, 0)),
    };
    Some(date(day, day_first)?.and_time(time).and_utc().timestamp_micros() - ahead * 60_000_000)
}
