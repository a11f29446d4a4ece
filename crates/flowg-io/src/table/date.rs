//! Dates and times as people and spreadsheets spell them.

use chrono::{DateTime, FixedOffset, Month, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Timelike};

use super::Clock;
use super::style::TimeSpelling;

/// The microseconds of a day.
pub(super) const DAY: i64 = 86_400_000_000;

pub(super) fn day(days: i64) -> Option<NaiveDate> {
    DateTime::from_timestamp_micros(days.checked_mul(DAY)?).map(|moment| moment.date_naive())
}

/// What a wall clock shows at a count, and by how many seconds its zone is ahead of UTC then.
pub(super) fn wall_time(count: i64, clock: &Clock) -> Option<(NaiveDateTime, Option<i32>)> {
    let per_microsecond = clock.per_microsecond();
    let (microseconds, nanoseconds) = (count.div_euclid(per_microsecond), count.rem_euclid(per_microsecond));
    let ahead = clock.zone.as_ref().map(|zone| zone.offset(microseconds));
    let rest = TimeDelta::seconds(ahead.unwrap_or(0).into()) + TimeDelta::nanoseconds(nanoseconds);
    Some((DateTime::from_timestamp_micros(microseconds)?.naive_utc().checked_add_signed(rest)?, ahead))
}

/// As `+02:00`.
pub(super) fn spell_offset(seconds: i32) -> Option<String> {
    FixedOffset::east_opt(seconds).map(|offset| offset.to_string())
}

/// In the form of ISO 8601.
pub(super) fn spell(count: i64, clock: &Clock, spelling: TimeSpelling) -> Option<String> {
    let (wall, ahead) = wall_time(count, clock)?;
    let zone = match ahead {
        None => String::new(),
        Some(0) if spelling.has_zulu => "Z".into(),
        Some(seconds) => spell_offset(seconds)?,
    };
    Some(format!("{}{}{}{zone}", wall.date(), if spelling.has_space { ' ' } else { 'T' }, wall.time()))
}

pub(super) fn spell_time_of_day(nanoseconds: i64) -> Option<String> {
    let (seconds, rest) = (nanoseconds.div_euclid(1_000_000_000), nanoseconds.rem_euclid(1_000_000_000));
    NaiveTime::from_num_seconds_from_midnight_opt(seconds.try_into().ok()?, rest as u32).map(|time| time.to_string())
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

/// The seconds by which a zone such as `Z`, `+02`, `-0330` or `+05:45` is ahead of UTC.
pub(super) fn offset(zone: &str) -> Option<i32> {
    if ["Z", "UTC", "GMT"].contains(&zone) {
        return Some(0);
    }
    let (mut rest, mut seconds) = (zone.strip_prefix(['+', '-']).filter(|rest| !rest.is_empty())?, 0);
    for unit in [3600, 60, 1] {
        if !rest.is_empty() {
            let (part, after) = rest.split_at_checked(2)?;
            (seconds, rest) = (seconds + unit * digits(part, 2)? as i32, after.strip_prefix(':').unwrap_or(after));
        }
    }
    (rest.is_empty() && seconds < 86_400).then_some(if zone.starts_with('-') { -seconds } else { seconds })
}

/// The time of day, and its zone's offset if it has one.
fn time(text: &str) -> Option<(NaiveTime, Option<i32>)> {
    let (clock, rest) = text.split_at(text.find(|c| !matches!(c, '0'..='9' | ':' | '.')).unwrap_or(text.len()));
    let mut parts = clock.splitn(3, ':');
    let (mut hour, minute, seconds) =
        (digits(parts.next()?, 2)?, digits(parts.next()?, 2)?, parts.next().unwrap_or("0"));
    let (second, fraction) = seconds.split_once('.').unwrap_or((seconds, "0"));
    let nanoseconds = digits(fraction, 9)? * 10u32.pow(9 - fraction.len() as u32);
    let mut ahead = None;
    match rest.trim() {
        "" => {}
        "AM" | "am" if (1..=12).contains(&hour) => hour %= 12,
        "PM" | "pm" if (1..=12).contains(&hour) => hour = hour % 12 + 12,
        zone => ahead = Some(offset(zone)?),
    }
    Some((NaiveTime::from_hms_nano_opt(hour, minute, digits(second, 2)?, nanoseconds)?, ahead))
}

/// A cell that holds a date, and perhaps a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Moment {
    /// Since 1970; in UTC if it has an offset.
    pub microseconds: i64,
    /// What those leave.
    pub nanoseconds: i64,
    pub offset: Option<i32>,
    /// How its time is spelled, if it has one.
    pub spelling: Option<TimeSpelling>,
}

impl Moment {
    pub(super) fn in_nanoseconds(self) -> Option<i64> {
        self.microseconds.checked_mul(1000)?.checked_add(self.nanoseconds)
    }
}

pub(super) fn parse(cell: &str, day_first: bool) -> Option<Moment> {
    let (day, (time, offset), spelling) = match cell.find(':') {
        Some(colon) => {
            let (day, rest) = cell.split_at(cell[..colon].rfind([' ', 'T'])?);
            let spelling = TimeSpelling { has_space: rest.starts_with(' '), has_zulu: rest.ends_with('Z') };
            (day, time(&rest[1..])?, Some(spelling))
        }
        None => (cell, (NaiveTime::MIN, None), None),
    };
    let wall = date(day, day_first)?.and_time(time).and_utc().timestamp_micros();
    let microseconds = wall - i64::from(offset.unwrap_or(0)) * 1_000_000;
    Some(Moment { microseconds, nanoseconds: i64::from(time.nanosecond() % 1000), offset, spelling })
}
