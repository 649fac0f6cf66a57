//! Pure: says when work may next run, given the windows of the pools that it uses.

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::api::pool::Window;

const DAY_MINUTES: i64 = 24 * 60;
/// Zones that change their clocks on different dates can first overlap months from now.
const HORIZON_DAYS: i64 = 370;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WindowError {
    #[error("spec.windows names the time zone {0:?}, which is unknown; use an IANA name such as Europe/Berlin")]
    Zone(String),
    #[error("spec.windows has the time {0:?}; write HH:MM")]
    Time(String),
}

struct Weekly {
    /// From Monday, which is 0.
    days: Vec<i8>,
    /// Minutes from the midnight that starts the opening day.
    opens: i64,
    closes: i64,
    zone: TimeZone,
}

/// One pool's windows. With none, it is always open.
#[derive(Default)]
pub struct Schedule(Vec<Weekly>);

impl Schedule {
    pub fn new(windows: &[Window]) -> Result<Self, WindowError> {
        windows.iter().map(Weekly::new).collect::<Result<_, _>>().map(Self)
    }

    /// The first open moment at or after `from`.
    fn next_open(&self, from: Timestamp) -> Option<Timestamp> {
        if self.0.is_empty() { Some(from) } else { self.0.iter().filter_map(|window| window.next_open(from)).min() }
    }
}

/// The first moment, from `now` on, at which all are open. `None` if there is none within a year.
pub fn next_open(schedules: &[Schedule], now: Timestamp) -> Option<Timestamp> {
    let (mut time, horizon) = (now, now.checked_add((HORIZON_DAYS * 24).hours()).ok()?);
    while time < horizon {
        let latest = schedules.iter().try_fold(time, |time, schedule| schedule.next_open(time))?;
        if latest == time {
            return Some(time);
        }
        time = latest;
    }
    None
}

impl Weekly {
    fn new(window: &Window) -> Result<Self, WindowError> {
        let minutes = |text: &str| {
            let parts = text.split_once(':').and_then(|(h, m)| Some((h.parse::<u8>().ok()?, m.parse::<u8>().ok()?)));
            parts.map(|(h, m)| i64::from(h) * 60 + i64::from(m)).ok_or_else(|| WindowError::Time(text.into()))
        };
        let (opens, end) = (minutes(&window.start)?, minutes(&window.end)?);
        Ok(Self {
            days: window.days.iter().map(|day| *day as i8).collect(),
            opens,
            closes: if end > opens { end } else { end + DAY_MINUTES },
            zone: TimeZone::get(&window.time_zone).map_err(|_| WindowError::Zone(window.time_zone.clone()))?,
        })
    }

    fn next_open(&self, from: Timestamp) -> Option<Timestamp> {
        let yesterday = self.zone.to_datetime(from).date().yesterday().ok()?;
        // Two weeks, because a change of the clocks can swallow one week's window.
        let dates = yesterday.series(1.day()).take(16);
        let opens = |date: &Date| self.days.is_empty() || self.days.contains(&date.weekday().to_monday_zero_offset());
        dates.filter(opens).find_map(|date| {
            let start = self.moment(date, self.opens)?.max(from);
            (start < self.moment(date, self.closes)?).then_some(start)
        })
    }

    fn moment(&self, date: Date, minutes: i64) -> Option<Timestamp> {
        self.zone.to_timestamp(date.at(0, 0, 0, 0).checked_add(minutes.minutes()).ok()?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::pool::Day;

    fn window(days: &[Day], start: &str, end: &str, zone: &str) -> Window {
        Window { days: days.to_vec(), start: start.into(), end: end.into(), time_zone: zone.into() }
    }

    fn next(pools: &[&[Window]], now: &str) -> Option<String> {
        let schedules: Vec<_> = pools.iter().map(|windows| Schedule::new(windows).unwrap()).collect();
        next_open(&schedules, now.parse().unwrap()).map(|time| time.strftime("%FT%RZ").to_string())
    }

    #[test]
    fn an_overnight_window_belongs_to_the_day_it_opens() {
        let nights = [window(&[Day::Mon, Day::Fri], "22:00", "06:00", "Europe/Berlin")];
        // 8 January 2027 is a Friday, and Berlin is an hour ahead.
        for (now, opens) in [
            ("2027-01-08T03:00Z", "2027-01-08T21:00Z"),
            ("2027-01-08T21:00Z", "2027-01-08T21:00Z"),
            ("2027-01-09T04:59Z", "2027-01-09T04:59Z"),
            ("2027-01-09T05:00Z", "2027-01-11T21:00Z"),
            ("2027-07-09T03:00Z", "2027-07-09T20:00Z"),
        ] {
            assert_eq!(next(&[&nights], now).unwrap(), opens, "at {now}");
        }
    }

    #[test]
    fn no_windows_and_whole_days_are_always_open() {
        for windows in [vec![], vec![window(&[], "00:00", "24:00", "UTC")], vec![window(&[], "09:00", "09:00", "UTC")]]
        {
            for now in ["2027-01-08T00:00Z", "2027-01-08T09:00Z", "2027-01-08T23:59Z"] {
                assert_eq!(next(&[&windows], now).unwrap(), now);
            }
        }
    }

    #[test]
    fn a_window_that_the_clocks_skip_opens_the_week_after() {
        let skipped = [window(&[Day::Sun], "02:00", "03:00", "Europe/Berlin")];
        assert_eq!(next(&[&skipped], "2027-03-22T12:00Z").unwrap(), "2027-04-04T00:00Z");
    }

    #[test]
    fn two_pools_are_open_only_where_they_overlap() {
        let (early, late) = ([window(&[], "01:00", "05:00", "UTC")], [window(&[Day::Sat], "04:00", "08:00", "UTC")]);
        assert_eq!(next(&[&early, &late], "2027-01-08T02:00Z").unwrap(), "2027-01-09T04:00Z");
        assert_eq!(next(&[&early, &[window(&[], "05:00", "01:00", "UTC")]], "2027-01-08T02:00Z"), None);
    }

    #[test]
    fn rejects_an_unknown_time_zone() {
        let error = Schedule::new(&[window(&[], "01:00", "05:00", "Europe/Atlantis")]).err();
        assert_eq!(error, Some(WindowError::Zone("Europe/Atlantis".into())));
    }
}
