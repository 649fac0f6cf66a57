//! What the rules do to a history over time.

use super::*;
use crate::core::lifecycle::forecast::Event;

const BOTH: &str = "expiration: {days: 30}, noncurrentVersionExpiration: {noncurrentDays: 7}";

fn forecast(policy: &Policy, history: &History, end: &str) -> Forecast {
    policy.forecast(history, &Circumstances::at(time(WRITTEN)), time(WRITTEN), time(end))
}

fn story(forecast: &Forecast) -> Vec<String> {
    let line = |event: &Event| {
        format!("{} {} {}", event.time.strftime("%F"), event.entry, if event.hidden { "hidden" } else { "deleted" })
    };
    forecast.events.iter().map(line).collect()
}

#[test]
fn a_marker_starts_the_noncurrent_clock_of_the_version_that_it_hides() {
    let whole = ["2027-01-23 0 deleted", "2027-02-15 1 hidden", "2027-02-23 1 deleted"];
    assert_eq!(story(&forecast(&rule(BOTH), &history("v1 v2"), LATER)), whole);
    assert_eq!(story(&forecast(&rule(BOTH), &history("v1 v2"), "2027-02-22T00:00:00Z")), whole[..2]);
}

#[test]
fn a_locked_version_goes_when_its_retention_ends() {
    let history = history("v1 M").retained(0, "2027-03-01T12:00:00Z");
    assert_eq!(story(&forecast(&rule(BOTH), &history, LATER)), ["2027-03-01 0 deleted", "2027-03-01 1 deleted"]);
}

#[test]
fn attributes_are_asked_for_as_far_as_the_forecast_reaches() {
    let (policy, history) = (filtered("tags: {a: b}", BOTH), history("v1 v2").unread());
    assert_eq!(forecast(&policy, &history, "2027-02-01T00:00:00Z").unread, [0].into());
    assert_eq!(forecast(&policy, &history, LATER).unread, [0, 1].into());
}

#[test]
fn many_due_times_are_followed_by_the_day() {
    let mut history = history(&(0..3000).map(|n| format!("v{n} ")).collect::<String>());
    let start = time("2027-01-16T00:00:00Z");
    history.entries.iter_mut().zip(0..).for_each(|(entry, n)| entry.time = start + jiff::SignedDuration::from_mins(n));
    let forecast = forecast(&rule("noncurrentVersionExpiration: {after: 1d}"), &history, LATER);
    let on = |date| story(&forecast).iter().filter(|line| line.starts_with(date)).count();
    assert_eq!([on("2027-01-17"), on("2027-01-18"), on("2027-01-19")], [1439, 1440, 120]);
}
