//! Due times: takes the moment at which a clock started, and gives the moment at which it runs out.

use std::time::Duration;

use jiff::Timestamp;

use crate::core::history::Entry;

const DAY_SECONDS: i64 = 86_400;
pub const DAY: Duration = Duration::from_secs(DAY_SECONDS.unsigned_abs());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// Rounded up to midnight UTC, as S3 does.
    Days(u32),
    After(Duration),
    Date(Timestamp),
    AtOnce,
}

impl Timing {
    /// The least time from the start of the clock until it runs out, if there is a clock.
    pub fn age(self) -> Option<Duration> {
        match self {
            Self::Days(days) => Some(Duration::from_secs(u64::from(days) * DAY_SECONDS.unsigned_abs())),
            Self::After(age) => Some(age),
            Self::Date(_) | Self::AtOnce => None,
        }
    }

    /// When a clock that starts at `start` runs out, if there is a clock.
    pub fn runs_out(self, start: Timestamp) -> Option<Timestamp> {
        self.age().map(|_| self.due(Written::exactly(start), start))
    }

    pub(super) fn due(self, start: Written, now: Timestamp) -> Timestamp {
        match self {
            Self::Days(days) => {
                let day = start.listed.as_second().div_euclid(DAY_SECONDS) + i64::from(days) + 1;
                Timestamp::from_second(day * DAY_SECONDS).unwrap_or(Timestamp::MAX)
            }
            Self::After(age) => later(start.latest, age),
            // A later write is due at once, but was not overdue before it existed.
            Self::Date(date) => date.max(start.listed.min(now)),
            Self::AtOnce => start.listed.min(now),
        }
    }
}

/// When a write happened. Cutting a time down to whole seconds never changes its date,
/// so day counts go by the listed time and exact ages by the latest possible one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Written {
    pub latest: Timestamp,
    pub listed: Timestamp,
}

impl Written {
    pub fn of(entry: &Entry) -> Self {
        Self { latest: entry.written_by(), listed: entry.time }
    }

    pub fn exactly(time: Timestamp) -> Self {
        Self { latest: time, listed: time }
    }
}

pub fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

pub(super) fn last_instant_of_day(time: Timestamp) -> Timestamp {
    let last_second = (time.as_second().div_euclid(DAY_SECONDS) + 1) * DAY_SECONDS - 1;
    Timestamp::new(last_second, 999_999_999).unwrap_or(Timestamp::MAX)
}

pub(super) fn next_midnight(time: Timestamp) -> Timestamp {
    later(last_instant_of_day(time), Duration::from_nanos(1))
}
