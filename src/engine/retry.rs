//! Counts failures against a retry budget, and says how long to wait.

use std::time::Duration;

use jiff::Timestamp;

use crate::api::blocker::Stream;
use crate::api::{Retry, RetryBudget};

const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// Keeps status small. The entry that gives way is the newest, so the oldest failures still run out of budget.
const MAX_RETRIES: usize = 32;

/// The wait after this many failures in a row.
pub fn backoff(attempts: i32) -> Duration {
    let doublings = attempts.saturating_sub(1).clamp(0, 16).unsigned_abs();
    (FIRST_WAIT * 2_u32.pow(doublings)).min(LONGEST_WAIT)
}

/// Adds one failure to `retries`, which lives in status. Returns the wait, or `None` once the budget is spent.
pub fn charge(
    retries: &mut Vec<Retry>,
    stream: Stream,
    key: &str,
    budget: &RetryBudget,
    now: Timestamp,
) -> Option<Duration> {
    let known = retries.iter().position(|retry| retry.stream == stream && retry.key == key);
    let index = known.unwrap_or_else(|| {
        retries.truncate(MAX_RETRIES - 1);
        retries.push(Retry { stream, key: key.to_owned(), attempts: 0, first_seen_time: now });
        retries.len() - 1
    });
    let retry = &mut retries[index];
    retry.attempts = retry.attempts.saturating_add(1);
    let age = Duration::try_from(now.duration_since(retry.first_seen_time)).unwrap_or_default();
    let left = budget.max_age.duration().saturating_sub(age);
    (retry.attempts < budget.attempts && !left.is_zero()).then(|| backoff(retry.attempts).min(left))
}

pub fn clear(retries: &mut Vec<Retry>, stream: Stream, key: &str) {
    retries.retain(|retry| retry.stream != stream || retry.key != key);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Span;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn waits_double_from_a_second_to_five_minutes() {
        assert_eq!([1, 2, 3, 9, 10, i32::MAX].map(|n| backoff(n).as_secs()), [1, 2, 4, 256, 300, 300]);
    }

    #[test]
    fn the_budget_ends_by_attempts_or_by_age() {
        let budget = RetryBudget { attempts: 3, max_age: Span::from_secs(60) };
        let mut retries = Vec::new();
        let mut fail = |key, second| charge(&mut retries, Stream::Bootstrap, key, &budget, at(second)).is_some();
        assert_eq!(
            [fail("a", 0), fail("b", 0), fail("a", 1), fail("a", 3), fail("b", 60)],
            [true, true, true, false, false]
        );
    }
}
