//! The units and the zones of times.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The years 2100 to 2499 in microseconds. Days of the week fall on the same dates every 400 years, and so do the rules.
const CYCLE: Range<i64> = 4_102_444_800_000_000..16_725_225_600_000_000;

/// How the integers of a column of times count. They start when 1970 did: in UTC if there is a zone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clock {
    /// Whether they count nanoseconds. A reader takes microseconds unless a time needs more.
    pub nanoseconds: bool,
    /// The zone whose wall clock the times are shown by.
    pub zone: Option<Zone>,
}

impl Clock {
    /// How many of its counts make a microsecond.
    pub fn per_microsecond(&self) -> i64 {
        if self.nanoseconds { 1000 } else { 1 }
    }
}

/// How far a wall clock is ahead of UTC, as that changes through the years.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Zone {
    name: Option<String>,
    first: i32,
    changes: Arc<[(i64, i32)]>,
}

impl Zone {
    /// A zone that is always so many seconds ahead of UTC.
    pub fn fixed(seconds: i32) -> Self {
        Self { name: None, first: seconds, changes: Arc::default() }
    }

    /// The zone that gives each of these times its offset, unless one time has two.
    pub(super) fn fitting(mut times: Vec<(i64, i32)>) -> Option<Self> {
        times.sort_unstable();
        if times.windows(2).any(|pair| pair[0].0 == pair[1].0 && pair[0].1 != pair[1].1) {
            return None;
        }
        // When the offset changed between two times is unknown. A guess far from both keeps it for times near either.
        let change = |pair: &[(i64, i32)]| {
            let ((before, _), (after, seconds)) = (pair[0], pair[1]);
            let whole_hour = after - (after + i64::from(seconds) * 1_000_000).rem_euclid(3_600_000_000);
            let halfway = after - (after - before) / 2;
            (if whole_hour > before { whole_hour.min(halfway) } else { halfway }, seconds)
        };
        let changes = times.windows(2).filter(|pair| pair[0].1 != pair[1].1).map(change).collect();
        Some(Self { name: None, first: times.first()?.1, changes })
    }

    /// An offset such as `+02:00` or `UTC`; with the feature `media`, also a zone of the IANA database.
    pub fn named(name: &str) -> Option<Self> {
        let fixed = super::date::offset(name).map(|seconds| Self { name: Some(name.into()), ..Self::fixed(seconds) });
        #[cfg(feature = "media")]
        let fixed = fixed.or_else(|| Self::of_database(name));
        fixed
    }

    #[cfg(feature = "media")]
    fn of_database(name: &str) -> Option<Self> {
        let zone = jiff::tz::TimeZone::get(name).ok()?;
        let changes = zone.following(jiff::Timestamp::MIN).take_while(|x| x.timestamp().as_microsecond() < CYCLE.end);
        let changes = changes.map(|change| (change.timestamp().as_microsecond(), change.offset().seconds())).collect();
        Some(Self { name: Some(name.into()), first: zone.to_offset(jiff::Timestamp::MIN).seconds(), changes })
    }

    /// Its name in the file, if it had one, as `Europe/Oslo`.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The span of microseconds whose changes repeat ever after, if it has such rules.
    pub fn cycle(&self) -> Option<Range<i64>> {
        (self.name.is_some() && self.changes.last().is_some_and(|last| last.0 >= CYCLE.start)).then_some(CYCLE)
    }

    /// The whole cycles by which a time lies after that span, in microseconds.
    fn past_cycle(&self, microsecond: i64) -> i64 {
        let since = |cycle: Range<i64>| microsecond.max(cycle.start) - cycle.start;
        self.cycle().map_or(0, |cycle| since(cycle.clone()) - since(cycle.clone()) % (cycle.end - cycle.start))
    }

    /// Each change of the offset: from which microsecond of UTC on, and to how many seconds.
    pub fn changes(&self) -> &[(i64, i32)] {
        &self.changes
    }

    fn offset_after(&self, changes: usize) -> i32 {
        changes.checked_sub(1).map_or(self.first, |last| self.changes[last].1)
    }

    /// The seconds by which its wall clock is ahead at a microsecond of UTC.
    pub fn offset(&self, microsecond: i64) -> i32 {
        let microsecond = microsecond - self.past_cycle(microsecond);
        self.offset_after(self.changes.partition_point(|change| change.0 <= microsecond))
    }

    /// The microsecond of UTC at which its wall clock shows a time, unless it skips that or shows it twice.
    pub(super) fn only_instant(&self, wall: i64) -> Option<i64> {
        let instant = |seconds: i32| Some(wall - i64::from(seconds) * 1_000_000).filter(|&x| self.offset(x) == seconds);
        let nearby = [-super::date::DAY, super::date::DAY].map(|away| self.offset(wall + away));
        let mut instants = nearby.into_iter().filter_map(instant);
        instants.next().filter(|&first| instants.all(|other| other == first))
    }

    /// The microsecond of UTC at which its wall clock shows a time. One that it skips counts as just before the change.
    pub fn instant(&self, wall: i64) -> i64 {
        let later = self.past_cycle(wall);
        let shifted = |seconds: i32| (wall - later).saturating_sub(i64::from(seconds) * 1_000_000);
        let passed = self.changes.partition_point(|&(from, seconds)| from <= shifted(seconds));
        let next = self.changes.get(passed).map_or(i64::MAX, |change| change.0.saturating_sub(1));
        shifted(self.offset_after(passed)).min(next).saturating_add(later)
    }
}
