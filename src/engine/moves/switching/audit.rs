//! Lists the side that the clients have left, and records what of it the other side is known to have got.
//!
//! A write that went round the gateway after the last check is found here. It is named, so that it is never taken
//! for something that a client has deleted since.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::replicas::Replicas;
use super::routes::Routes;
use super::uploads;
use crate::api::switch::Side;
use crate::core::history::History;
use crate::core::migration::verified::{CutoverRecord, Item};
use crate::core::routing::{Handover, Routing};
use crate::engine::TaskError;
use crate::engine::moves::Route;
use crate::store::{Bucket, KeyRange, Store};

/// A store that lists whole seconds can give a write of the next second's first instant the time before it.
const ROUNDING: SignedDuration = SignedDuration::from_secs(1);

/// One page after another.
struct Listing<'a> {
    route: &'a Route<'a>,
    store: &'a dyn Store,
    bucket: &'a Bucket,
    rest: Option<KeyRange>,
}

impl Listing<'_> {
    async fn next(&mut self) -> Result<Option<Vec<History>>, TaskError> {
        let (Some(range), task) = (self.rest.take(), self.route.task) else { return Ok(None) };
        let _turn = task.context.cancel.race(task.context.control.admit()).await?;
        let lister = self.store.bare_if(true);
        let page = task.with_retries(|| lister.list(self.bucket, &range)).await?;
        self.rest = page.next.map(|after| KeyRange { after: Some(after), ..range });
        Ok(Some(page.histories))
    }
}

/// `route` is the move's own.
pub async fn run(route: &Route<'_>, routes: Routes<'_>, routing: &Routing) -> Result<(), TaskError> {
    let Some(handover) = routing.handover.as_deref() else { return Ok(()) };
    let (store, bucket, other) = match routing.clients {
        Side::Target => (route.from, &route.source, route.to),
        Side::Source => (route.to, &route.target, route.from),
    };
    let followed = CutoverRecord::parse(&handover.followed).unwrap_or_default();
    let horizon = followed.newest().max(handover.checked_time);
    // From then on, whatever is written there is newer than the record.
    let ahead = horizon.duration_since(store.now(&bucket.name).await?) + ROUNDING;
    route.task.context.cancel.sleep(Duration::try_from(ahead.min(ROUNDING * 4)).unwrap_or_default()).await?;

    let (mut found, mut replicas) = (Found::default(), Replicas::new(routes));
    let back = &route.leading_from(routing.clients.other(), route.terms.switched.clone());
    let mut listing = Listing { route, store, bucket, rest: Some(KeyRange::default()) };
    while let Some(histories) = listing.next().await? {
        histories.iter().for_each(|history| found.add(history, handover, horizon, other.capabilities().has_versions));
        replicas.poll(routing, false).await?;
        found.later -= uploads::answer(&mut replicas, back, None).await?.len() as i64;
    }
    replicas.poll(routing, false).await?;
    let handover = found.conclude(handover, &followed);
    route.tracker.update(|status| status.late_writes = found.later.max(0) + found.strangers);
    routes.write(&Routing { handover: Some(Box::new(handover)), ..routing.revised() }).await
}

#[derive(Default)]
struct Found {
    /// How many entries are no newer than the check, and the record of those that the other side was to get.
    checked: (i64, CutoverRecord),
    /// All the newer ones up to the switch, and those of them that it was to get.
    followed: (CutoverRecord, Vec<(Item, Timestamp)>),
    later: i64,
    strangers: i64,
}

impl Found {
    fn add(&mut self, history: &History, handover: &Handover, horizon: Timestamp, holds_histories: bool) {
        let key = &history.key;
        let is_skipped = !handover.strangers.is_empty() && handover.strangers.contains(&Item::of_key(key).to_string());
        let was_read = history.entries.iter().rfind(|entry| entry.time <= horizon).filter(|entry| !entry.is_marker());
        for entry in &history.entries {
            let was_given = !is_skipped && (holds_histories || was_read == Some(entry));
            if entry.time <= handover.checked_time {
                self.checked.0 += 1;
                if was_given {
                    self.checked.1.add(key, entry);
                }
            } else if entry.time > horizon {
                self.later += 1;
            } else if !is_skipped {
                self.followed.0.add(key, entry);
                self.followed.1.extend(was_given.then(|| (Item::of(key, entry), entry.time)));
            }
        }
    }

    /// What cannot be told from a stranger stays out of the record, and so is never let go without a copy.
    fn conclude(&mut self, handover: &Handover, expected: &CutoverRecord) -> Handover {
        let (mut record, mut handover) = (self.checked.1.clone(), handover.clone());
        match expected.difference(&self.followed.0) {
            _ if self.checked.0 > handover.checked_entries => {
                (record, self.strangers) = (CutoverRecord::default(), self.checked.0 - handover.checked_entries);
            }
            None => self.strangers = (self.followed.0.entries - expected.entries).abs().max(1),
            Some(strangers) => {
                let strangers: BTreeSet<_> = strangers.into_iter().collect();
                let given = self.followed.1.iter().filter(|(item, _)| !strangers.contains(item));
                given.for_each(|(item, time)| record.add_item(*item, *time));
                self.strangers = self.followed.1.iter().filter(|(item, _)| strangers.contains(item)).count() as i64;
                handover.strangers.extend(strangers.iter().map(ToString::to_string));
            }
        }
        Handover { verified: Some(record.to_string()), ..handover }
    }
}

/// Whether the side that `route` leads to has no old entry beyond those in the record, as far as that can be told.
pub async fn has_gained_nothing(route: &Route<'_>) -> Result<bool, TaskError> {
    let record = route.tracker.read(|status| status.verified.as_deref().and_then(CutoverRecord::parse));
    let Some(record) = record else { return Ok(false) };
    let mut old = CutoverRecord::default();
    let mut pages = Listing { route, store: route.to, bucket: &route.target, rest: Some(KeyRange::default()) };
    while let Some(histories) = pages.next().await? {
        for History { key, entries, .. } in &histories {
            entries.iter().filter(|entry| entry.time <= record.newest()).for_each(|entry| old.add(key, entry));
        }
    }
    // The record can have more: it misses the removals of the last seconds before a crash.
    let fewer = record.entries - old.entries;
    Ok(record.difference(&old).map_or(fewer > 0, |named| fewer == named.len() as i64))
}
