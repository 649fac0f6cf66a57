//! A store's live event feed, as hints between scans. It has no replay, so no scan is ever skipped for it.

use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tokio::time::Instant;

use super::pending::KeyRef;
use super::task::Task;
use crate::core::lifecycle::{ActionKind, Policy, RuleAction, Timing, later};
use crate::engine::retry::backoff;
use crate::store::{self, Change, ChangeKind, MAX_BATCH};

/// A burst of events on one key makes one look.
const SETTLE: Duration = Duration::from_secs(1);

pub struct Feed {
    /// The actions that an event can make due before the next scan comes.
    actions: Policy,
    events: Option<BoxStream<'static, store::Result<Change>>>,
    heard: Vec<Change>,
    failures: i32,
    retry_at: Instant,
}

impl Feed {
    /// `None` if scans by age find everything in time.
    pub fn new(policy: &Policy) -> Option<Self> {
        let kinds = [ChangeKind::Write, ChangeKind::Edit, ChangeKind::Removal];
        let by_tag = policy.excludes_by_tags();
        let actions = policy.only(|action| action.enabled && kinds.iter().any(|kind| stirs(*kind, action, by_tag)));
        let feed = Self { actions, events: None, heard: Vec::new(), failures: 0, retry_at: Instant::now() };
        (!feed.actions.actions().is_empty()).then_some(feed)
    }

    /// Turns what was heard into hints. Returns false if the store has no feed.
    pub fn turn(&mut self, task: &mut Task) -> bool {
        if self.events.is_none() && self.retry_at <= Instant::now() {
            self.events = task.bucket.store.hints(&task.bucket.name);
            if self.events.is_none() {
                return false;
            }
        }
        while self.events.is_some() && self.heard.len() < MAX_BATCH && self.listen().now_or_never().is_some() {}
        let (now, by_tag) = (task.bucket.now, self.actions.excludes_by_tags());
        for Change { key, kind } in self.heard.drain(..) {
            let stirred = (self.actions.actions().iter())
                .filter(|action| key.starts_with(&action.filter.prefix) && stirs(kind, action, by_tag))
                .find(|action| !matches!(action.timing, Timing::Date(date) if date > now));
            if let Some(action) = stirred {
                task.hint(KeyRef::history(&key), later(now, SETTLE), action.id());
            }
        }
        true
    }

    /// Returns when there is an event, or it is time to connect again. Cancel-safe.
    pub async fn listen(&mut self) {
        let Some(events) = &mut self.events else { return tokio::time::sleep_until(self.retry_at).await };
        match events.next().await {
            Some(Ok(change)) => {
                self.failures = 0;
                self.heard.push(change);
            }
            ended => {
                tracing::debug!(?ended, "the store's event feed ended");
                self.events = None;
                self.failures = self.failures.saturating_add(1);
                self.retry_at = Instant::now() + backoff(self.failures);
            }
        }
    }
}

fn stirs(event: ChangeKind, action: &RuleAction, excludes_by_tag: bool) -> bool {
    match event {
        _ if action.kind == ActionKind::AbortMultipartUpload => false,
        // A write makes other keys due, which only a scan finds.
        _ if action.retains() && action.needs_listing() => false,
        ChangeKind::Write => action.timing.age().is_none() || (action.keep > 0 && !action.keeps_newest()),
        ChangeKind::Edit => action.filters_on_tags() || excludes_by_tag,
        ChangeKind::Removal => action.kind == ActionKind::ExpiredDeleteMarker,
        ChangeKind::Upload => false,
    }
}
