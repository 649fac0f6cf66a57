//! Tries keys again on exact reads: within the retry budget, and then they get a blocker.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::causes::{common_cause, hold_up};
use super::{Outcome, PassRunner};
use crate::api::blocker::Stream;
use crate::api::decommission::{BucketStatus, Stage, Tally};
use crate::api::reason::Reason;
use crate::engine::blockers::Blockers;
use crate::engine::control::{Health, State};
use crate::engine::moves::copier::uploads;
use crate::engine::moves::key_error::KeyFailure;
use crate::engine::moves::pair::Consent;
use crate::engine::moves::step::{blocked_health, stop_if_blocked};
use crate::engine::moves::{KeyError, KeyPair, Stop, Task};
use crate::engine::{TaskError, retry};

/// A pass stops at this many open blockers: by then the cause is not the keys'.
const MAX_OPEN_BLOCKERS: usize = 20;
/// Reads in a row of a key that keeps changing, before that counts as a failure.
const MAX_STALE_READS: usize = 3;
/// Failures of a key in a row, before what it suspects is taken for the cause.
const FAILURES_TO_BLAME: usize = 2;
/// A helper tries a key this often, and then leaves it to its lender.
const HELPERS_ROUNDS: usize = 3;

/// Holds the pass at these keys, within the retry budget.
pub async fn retry(runner: &PassRunner<'_>, mut keys: Vec<String>, blockers: &mut Blockers) -> Result<Tally, Stop> {
    let Task { context, job, tracker, .. } = runner.route.task;
    let (phase, health) = tracker.read(|status| (status.phase, status.health()));
    let (mut tally, mut failed_once, mut rounds) = (Tally::default(), false, 0);
    let is_helper = runner.route.task.is_helper();
    while !keys.is_empty() {
        rounds += 1;
        let mut wait = Duration::ZERO;
        for (key, outcome) in attempt(runner, std::mem::take(&mut keys), Consent::None).await? {
            let cause =
                outcome.as_ref().err().and_then(|error| common_cause(error, rounds >= FAILURES_TO_BLAME, blockers));
            match (outcome, cause) {
                (Ok(done), _) => tally.add(done),
                (Err(KeyError::Transient(_)), None) if is_helper && rounds < HELPERS_ROUNDS => {
                    wait = retry::backoff(rounds as i32);
                    failed_once = true;
                    keys.push(key);
                    continue;
                }
                (Err(_), _) if is_helper => return Err(runner.route.task.give_back().into()),
                (_, Some(cause)) => tally.add(hold_up(runner.route, cause, &key, blockers).await?),
                (Err(error), None) => {
                    let (budget, now) = (&job.spec.retry_budget, context.control.now());
                    let charge = |status: &mut BucketStatus| {
                        retry::charge(&mut status.retries, Stream::Migration, &key, budget, now)
                    };
                    if let KeyError::Transient(failure) = &error
                        && let Some(pause) = tracker.update(charge)
                    {
                        let message = format!("Retrying key {key:?}: {}.", failure.last_error);
                        tracker.show(phase, &Health::new(State::Reconciling, Reason::Retrying, message));
                        (wait, failed_once) = (wait.max(pause), true);
                        keys.push(key);
                        continue;
                    }
                    tracker.update(|status| status.copied = false);
                    stop_if_full(blockers)?;
                    blockers.raise(error.into_failure().of_key(&key)).await?;
                    tally.skipped_keys += 1;
                }
            }
            tracker.update(|status| retry::clear(&mut status.retries, Stream::Migration, &key));
        }
        context.cancel.sleep(wait).await?;
    }
    if failed_once {
        // A failed attempt may have changed the key before it failed.
        tally.changed_keys += 1;
        tracker.show(phase, &health);
    }
    if let Some(health) = blocked_health(blockers) {
        tracker.show(phase, &health);
    }
    Ok(tally)
}

/// One attempt at each key. An error that comes back is `Common`, `Transient` or `Blocked`.
pub async fn attempt(
    runner: &PassRunner<'_>,
    mut keys: Vec<String>,
    consent: Consent,
) -> Result<BTreeMap<String, Outcome>, TaskError> {
    let (route, stage) = (runner.route, runner.handler.stage());
    let (mut results, mut sources, mut busy) = (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
    for round in 1..=MAX_STALE_READS {
        if keys.is_empty() {
            break;
        }
        if stage < Stage::Drain || consent != Consent::None {
            route.tracker.quiet().await?;
            uploads::abort_spent(route, stage).await?;
        }
        let (mut pairs, mut outcomes) = (Vec::new(), Vec::new());
        for (key, pair) in keys.iter().zip(route.each(0..keys.len(), |index| route.read_pair(&keys[index])).await) {
            match pair {
                Ok(pair) => {
                    let top = pair.source.current().map(|top| (top.id.clone(), top.etag.clone(), top.time));
                    let seen = (pair.source.entries.len(), top);
                    if sources.insert(key.clone(), seen.clone()).is_some_and(|before| before != seen) {
                        busy.insert(key.clone());
                    }
                    pairs.push(KeyPair { consent, ..pair });
                }
                Err(error) => outcomes.push((key.clone(), Err(error))),
            }
        }
        let read: Vec<_> = pairs.iter().map(|pair| pair.key().to_owned()).collect();
        outcomes.extend(read.into_iter().zip(runner.handler.handle(pairs).await?));
        keys.clear();
        for (key, outcome) in outcomes {
            let deferred = |why: String, waits: bool| {
                let deferred_because = Some(format!("Key {key:?}: {why}"));
                Ok(Tally { waiting_keys: waits.into(), deferred_keys: 1, deferred_because, ..Tally::default() })
            };
            let result = match outcome {
                // An earlier round may have changed the key before it found its read stale.
                Ok(done) => Ok(Tally { changed_keys: done.changed_keys + i64::from(round > 1), ..done }),
                Err(KeyError::Abort(error)) => return Err(error),
                Err(KeyError::Stale(_)) if round < MAX_STALE_READS => {
                    keys.push(key);
                    continue;
                }
                Err(KeyError::Stale(why)) if runner.handler.has_writers() && busy.contains(&key) => {
                    deferred(why, false)
                }
                Err(KeyError::Stale(why)) => Err(KeyError::Transient(KeyFailure::out_of_retries(None, why))),
                Err(KeyError::Behind(why)) => deferred(why, false),
                Err(KeyError::Deferred(why)) => deferred(why, true),
                failed => failed,
            };
            results.insert(key, result);
        }
    }
    uploads::abort_spent(route, stage).await?;
    Ok(results)
}

pub fn stop_if_full(blockers: &Blockers) -> Result<(), Stop> {
    if blockers.open().count() >= MAX_OPEN_BLOCKERS { stop_if_blocked(blockers) } else { Ok(()) }
}
