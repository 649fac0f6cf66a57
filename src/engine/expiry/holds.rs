//! Failed keys. A stream goes no further until its failed keys are done, or a person has set them aside.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::pending::Spot;
use super::runner::{Runner, Trouble};
use super::visit::Findings;
use crate::api::Span;
use crate::api::blocker::{BlockerSpec, Stream};
use crate::api::policy_status::Backlog;
use crate::core::lifecycle::{ActionId, later};
use crate::engine::executor::Outcome;
use crate::engine::retry;

/// One stream: for the change log, at one delay on one filer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    pub stream: Stream,
    pub filer: Option<String>,
    pub delay: Option<Span>,
}

impl Lane {
    pub fn of(stream: Stream) -> Self {
        Self { stream, filer: None, delay: None }
    }

    pub fn named_by(blocker: &BlockerSpec) -> Self {
        Self { stream: blocker.stream, filer: blocker.filer.clone(), delay: blocker.delay }
    }
}

/// At most one batch of keys.
#[derive(Default)]
pub struct Hold {
    pub spots: BTreeSet<Spot>,
    pub since: Timestamp,
    pub until: Timestamp,
    pub attempts: i32,
    pub error: String,
    pub action: Option<ActionId>,
    pub backlog: Backlog,
}

impl Hold {
    pub fn has(&self, key: &str) -> bool {
        self.spots.contains(&Spot::history(key)) || self.spots.contains(&Spot::uploads(key))
    }
}

impl Runner {
    pub fn is_held(&self, lane: &Lane) -> bool {
        self.holds.contains_key(lane) || self.is_blocked(lane)
    }

    fn is_blocked(&self, lane: &Lane) -> bool {
        self.blockers.open().any(|blocker| blocker.spec.key.is_some() && Lane::named_by(&blocker.spec) == *lane)
    }

    pub fn next_retry(&self) -> Option<Timestamp> {
        self.holds.iter().filter(|(lane, _)| !self.is_blocked(lane)).map(|(_, hold)| hold.until).min()
    }

    /// Has the lane try this spot before anything else.
    pub fn hold_now(&mut self, lane: Lane, spot: Spot) {
        let hold = self.holds.entry(lane).or_insert_with(|| Hold { since: self.now, ..Hold::default() });
        hold.spots.insert(spot);
        hold.until = Timestamp::MIN;
    }

    pub async fn retry_holds(&mut self) -> Result<(), Trouble> {
        let ready = self.holds.iter().filter(|(lane, hold)| hold.until <= self.now && !self.is_blocked(lane));
        let ready: Vec<_> = ready.map(|(lane, hold)| (lane.clone(), hold.spots.clone())).collect();
        for (lane, spots) in ready {
            self.visit(&lane, spots).await?;
        }
        Ok(())
    }

    /// Looks at these spots for a lane, and holds the lane at those that fail.
    pub async fn visit(&mut self, lane: &Lane, spots: impl IntoIterator<Item = Spot>) -> Result<(), Trouble> {
        let spots: BTreeSet<_> = spots.into_iter().collect();
        if spots.is_empty() {
            return Ok(());
        }
        // The look notes afresh when each must be seen again.
        let mut listed = Vec::new();
        for spot in &spots {
            let notes = [self.pending.remove(spot), self.hints.remove(spot)];
            listed.extend(notes.into_iter().flatten().min().map(|note| (spot.clone(), note)));
        }
        let visit = async {
            let findings = self.look_at(spots).await?;
            self.conclude(lane, &findings).await
        };
        let result = visit.await;
        if result.is_err() {
            listed.into_iter().for_each(|(spot, (time, action))| self.look_again(spot, time, action));
        }
        result
    }

    /// Frees the lane, or holds it for a retry, or opens a blocker.
    pub async fn conclude(&mut self, lane: &Lane, findings: &Findings) -> Result<(), Trouble> {
        let status = &mut self.book.status;
        if status.held_as_unconditional.is_empty() {
            status.held_as_unconditional = findings.unconditional;
        }
        status.retries.retain(|retry| {
            let spots = [Spot::history(&retry.key), Spot::uploads(&retry.key)];
            retry.stream != lane.stream
                || !spots.iter().any(|spot| findings.looked_at.contains(spot))
                || spots.iter().any(|spot| findings.failed.contains_key(spot))
        });
        let Some((spot, failed)) = findings.failed.first_key_value() else {
            self.holds.remove(lane);
            return Ok(());
        };
        let (wait, error) = match &failed.outcome {
            Outcome::RetryLater(error) => {
                let (budget, now) = (&self.spec.retry_budget, self.context.control.now());
                (retry::charge(&mut status.retries, lane.stream, &spot.key, budget, now), error.clone())
            }
            Outcome::Blocked { detail, .. } => (None, detail.clone()),
            _ => (None, String::new()),
        };
        if wait.is_none() {
            self.blockers.raise(self.key_failure(lane, spot, failed, &error)).await?;
            retry::clear(&mut self.book.status.retries, lane.stream, &spot.key);
        }
        let earlier = self.holds.remove(lane);
        let hold = Hold {
            spots: findings.failed.keys().cloned().collect(),
            since: earlier.as_ref().map_or(self.now, |hold| hold.since),
            until: later(self.now, wait.unwrap_or_default()),
            attempts: earlier.filter(|_| wait.is_some()).map_or(1, |hold| hold.attempts.saturating_add(1)),
            error,
            action: failed.order.as_ref().map(|(_, rule)| rule.id()),
            backlog: findings.stuck,
        };
        self.holds.insert(lane.clone(), hold);
        Ok(())
    }
}
