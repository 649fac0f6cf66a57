//! Thinning's arithmetic: takes the times of backups, and says which of its counts keeps a backup of a given time.
//!
//! It counts as restic's `forget` does. A backup that it is not told of can only make it keep more.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::api::policy::Thinning;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    Hour,
    Day,
    Week,
    Month,
    Year,
}

impl Period {
    /// The field that counts it. The rule hash is taken of this.
    pub fn field(self) -> &'static str {
        match self {
            Self::Hour => "keepHourly",
            Self::Day => "keepDaily",
            Self::Week => "keepWeekly",
            Self::Month => "keepMonthly",
            Self::Year => "keepYearly",
        }
    }

    fn around(self, time: Timestamp, zone: &TimeZone) -> PeriodId {
        let local = zone.to_datetime(time);
        match self {
            Self::Hour => (local.year(), local.day_of_year(), local.hour()),
            Self::Day => (local.year(), local.day_of_year(), 0),
            Self::Week => {
                let date = local.date().iso_week_date();
                (date.year(), date.week().into(), 0)
            }
            Self::Month => (local.year(), local.month().into(), 0),
            Self::Year => (local.year(), 0, 0),
        }
    }
}

/// Each kind of period, with the spec's count of it.
pub(super) fn periods(spec: &Thinning) -> [(Period, Option<i32>); 5] {
    [
        (Period::Hour, spec.keep_hourly),
        (Period::Day, spec.keep_daily),
        (Period::Week, spec.keep_weekly),
        (Period::Month, spec.keep_monthly),
        (Period::Year, spec.keep_yearly),
    ]
}

/// Of two periods of one kind, the later has the greater id.
type PeriodId = (i16, i16, i8);

/// What a thinning rule keeps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counts {
    pub last: usize,
    /// None has a count of zero.
    pub periods: Vec<(Period, usize)>,
    pub zone: TimeZone,
}

/// A backup's time, and the key that shows it.
type Backup = (Timestamp, String);

/// Holds only the backups that a count keeps, and the oldest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Calendar {
    counts: Counts,
    last: BTreeSet<Backup>,
    /// For each of `counts.periods`, the newest backup in each of its latest periods.
    periods: Vec<BTreeMap<PeriodId, Backup>>,
    oldest: Option<Backup>,
    newest: Option<Timestamp>,
}

impl Calendar {
    pub fn new(counts: &Counts) -> Self {
        let periods = vec![BTreeMap::new(); counts.periods.len()];
        Self { counts: counts.clone(), last: BTreeSet::new(), periods, oldest: None, newest: None }
    }

    pub fn add(&mut self, time: Timestamp, name: &str) {
        let backup = || (time, name.to_owned());
        self.last.insert(backup());
        if self.last.len() > self.counts.last {
            self.last.pop_first();
        }
        for ((period, count), latest) in self.counts.periods.iter().zip(&mut self.periods) {
            let id = period.around(time, &self.counts.zone);
            if latest.get(&id).is_none_or(|(known, _)| *known < time) {
                latest.insert(id, backup());
            }
            if latest.len() > *count {
                latest.pop_first();
            }
        }
        if self.oldest.as_ref().is_none_or(|(known, _)| time < *known) {
            self.oldest = Some(backup());
        }
        self.newest = self.newest.max(Some(time));
    }

    /// The first field that keeps it. Backups of one time cannot be put in order, so they stay or go together.
    pub fn keeper_of(&self, time: Timestamp) -> Option<&'static str> {
        if self.last.len() < self.counts.last || self.last.first().is_some_and(|(least, _)| time >= *least) {
            return Some("keepLast");
        }
        let is_oldest = self.oldest.as_ref().is_none_or(|(oldest, _)| time <= *oldest);
        let mut periods = self.counts.periods.iter().zip(&self.periods);
        periods.find_map(|((period, count), latest)| {
            let id = period.around(time, &self.counts.zone);
            let keeps = match latest.get(&id) {
                // A count that is not used up keeps the oldest backup too, which makes the history as long as it can be.
                Some((newest, _)) => time >= *newest || (is_oldest && latest.range(id..).count() < *count),
                None => latest.len() < *count || latest.first_key_value().is_some_and(|(first, _)| id > *first),
            };
            keeps.then_some(period.field())
        })
    }

    /// What it does not keep has been due since this time at the latest.
    pub fn newest(&self) -> Option<Timestamp> {
        self.newest
    }

    /// The backups that its answers rest on.
    pub fn names(&self) -> BTreeSet<&String> {
        let of_periods = self.periods.iter().flat_map(BTreeMap::values);
        self.last.iter().chain(of_periods).chain(&self.oldest).map(|(_, name)| name).collect()
    }
}
