//! A lower bound on a store's clock, from the Date headers of its replies.

use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

const MAX_AGE: Duration = Duration::from_secs(60);
/// Our clock may run this much faster than the store's.
const DRIFT: f64 = 0.001;

#[derive(Debug, Default)]
pub struct Clock(Mutex<Option<(Timestamp, Instant)>>);

impl Clock {
    pub fn now(&self) -> Option<Timestamp> {
        self.at(Instant::now())
    }

    pub fn ago(&self, age: Duration) -> Option<Timestamp> {
        self.now()?.checked_sub(age).ok()
    }

    /// It has been known, and is too old to go by.
    pub fn is_stale(&self) -> bool {
        self.now().is_none() && self.0.lock().is_some()
    }

    fn at(&self, moment: Instant) -> Option<Timestamp> {
        let (date, seen) = (*self.0.lock())?;
        let age = moment.saturating_duration_since(seen);
        date.checked_add(age.mul_f64(1.0 - DRIFT)).ok().filter(|_| age < MAX_AGE)
    }

    /// A Date is cut to whole seconds, so the best bound is kept, unless this reply shows that the clock went back.
    pub fn observe(&self, date: Timestamp, asked: Instant) {
        let still_true = self.at(asked).is_some_and(|bound| bound.as_second() <= date.as_second());
        if !still_true || self.now().is_none_or(|bound| bound < date) {
            *self.0.lock() = Some((date, Instant::now()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn keeps_the_best_bound_follows_a_clock_set_back_and_forgets() {
        let (clock, at) = (Clock::default(), |second| Timestamp::from_second(second).unwrap());
        clock.observe(at(100), Instant::now());
        tokio::time::advance(Duration::from_millis(900)).await;
        clock.observe(at(100), Instant::now());
        assert_eq!(clock.now().unwrap().as_millisecond(), 100_899);
        clock.observe(at(50), Instant::now());
        assert_eq!(clock.now(), Some(at(50)));
        tokio::time::advance(MAX_AGE).await;
        assert_eq!(clock.now(), None);
    }
}
