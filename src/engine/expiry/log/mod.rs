//! Expiry from a change log: streams that each read it a fixed time behind now, and name the keys to look at.

mod bookmark;
mod lost;
mod reader;
mod route;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use tokio::time::Instant;

pub use self::bookmark::CursorStore;
use self::reader::Reader;
use self::route::Routes;
use super::book::earliest;
use super::holds::Lane;
use super::pending::Spot;
use super::runner::{Runner, Trouble};
use crate::api::policy_status::DegradedReason;
use crate::core::history::Versioning;
use crate::core::lifecycle::{ActionId, Policy, later};
use crate::store::{ChangeKind, ChangeLog};

/// A filer that cannot be read for this long leaves its actions to scans until it is back.
const UNREADABLE_LIMIT: Duration = Duration::from_secs(60);
/// A stream that is this late marks its actions `LagHigh`.
const LAG_LIMIT: Duration = Duration::from_secs(600);
/// Less lateness than this is not worth a status write.
const LAG_FLOOR: Duration = Duration::from_secs(10);

/// A pool's change log, and where one policy keeps its place in it.
#[derive(Clone)]
pub struct Logged {
    pub log: Arc<dyn ChangeLog>,
    pub cursors: Arc<dyn CursorStore>,
}

pub struct Streams {
    source: Logged,
    routes: Routes,
    /// Empty until the bookmark is loaded.
    readers: Vec<Reader>,
    /// Filers that left the pool after they were read to their end.
    retired: Vec<String>,
    /// The bookmark as it is stored; `None` until it is loaded.
    stored: Option<String>,
    stored_at: Option<Instant>,
    /// There has been a turn since.
    unsaved: bool,
}

/// How well the log serves one action.
#[derive(Clone, Copy, Default)]
pub struct Standing {
    pub follows: bool,
    pub degraded: Option<DegradedReason>,
}

impl Streams {
    pub fn new(source: Logged, policy: &Policy) -> Self {
        let routes = Routes::new(policy, source.log.retention());
        Self { source, routes, readers: Vec::new(), retired: Vec::new(), stored: None, stored_at: None, unsaved: false }
    }

    /// Takes in events, and returns once one of them brings work nearer. Cancel-safe.
    pub async fn listen(&mut self) {
        std::future::poll_fn(|waker| {
            let news = self.readers.iter_mut().fold(false, |news, reader| reader.poll(waker) | news);
            if news { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    /// When a turn is next needed though no event falls due.
    pub fn next_tick(&self) -> Option<Instant> {
        let retention = self.source.log.retention();
        self.readers.iter().filter_map(|reader| reader.next_tick(retention)).chain(self.next_save()).min()
    }

    /// Where in the log the lane met this key.
    pub fn position(&self, lane: &Lane, key: &str) -> Option<Timestamp> {
        self.readers.iter().filter(|reader| reader.lane() == *lane).find_map(|reader| reader.taken.get(key).copied())
    }
}

impl Runner {
    /// When the next event falls due on a stream that is free to go on.
    pub fn next_log_work(&self) -> Option<Timestamp> {
        let readers = self.streams.iter().flat_map(|streams| &streams.readers);
        earliest(readers.filter(|reader| !self.is_held(&reader.lane())).map(Reader::next_due))
    }

    /// One batch from each stream.
    pub async fn log_turn(&mut self) -> Result<(), Trouble> {
        let Some(streams) = &mut self.streams else { return Ok(()) };
        for reader in &mut streams.readers {
            reader.tend(streams.source.log.as_ref(), &self.spec.bucket, self.now);
        }
        streams.listen().now_or_never();
        for index in 0..streams.readers.len() {
            self.read_batch(index).await?;
        }
        self.raise_lost_logs().await?;
        self.follow_or_scan();
        Ok(())
    }

    fn reader(&mut self, index: usize) -> Option<&mut Reader> {
        self.streams.as_mut()?.readers.get_mut(index)
    }

    async fn read_batch(&mut self, index: usize) -> Result<(), Trouble> {
        let now = self.now;
        let Some((lane, events)) = self.reader(index).map(|reader| (reader.lane(), reader.due(now))) else {
            return Ok(());
        };
        if self.is_held(&lane) {
            return Ok(());
        }
        if !events.is_empty() {
            self.freshen_bucket().await?;
            // Only where there are versions can a removal make something else due.
            let versioned = self.bucket.versioning != Versioning::Unversioned;
            let (mut spots, mut taken) = (BTreeSet::new(), BTreeMap::new());
            for (position, change) in
                events.iter().filter(|(_, change)| versioned || change.kind != ChangeKind::Removal)
            {
                spots.insert(Spot { key: change.key.clone(), uploads: change.kind == ChangeKind::Upload });
                taken.entry(change.key.clone()).or_insert(*position);
                if change.kind == ChangeKind::Edit {
                    self.edited.insert(change.key.clone());
                }
            }
            self.reader(index).into_iter().for_each(|reader| reader.taken = std::mem::take(&mut taken));
            let visited = self.visit(&lane, spots).await;
            self.edited.clear();
            visited?;
        }
        let resolved = !self.is_held(&lane);
        self.reader(index).into_iter().for_each(|reader| reader.pass(events.len(), resolved, now));
        Ok(())
    }

    /// Since when the stream has been late.
    fn late_since(&self, reader: &Reader) -> Option<Timestamp> {
        let held = self.holds.get(&reader.lane()).map(|hold| hold.since);
        earliest([reader.next_due(), reader.failing_since, held]).filter(|time| later(*time, LAG_FLOOR) <= self.now)
    }

    fn standing(&self, streams: &Streams, action: ActionId) -> Standing {
        if streams.routes.too_short.contains(&action) {
            return Standing { follows: false, degraded: Some(DegradedReason::RetentionBelowHorizon) };
        }
        let Some(tracks) = streams.routes.tracks_of.get(&action) else { return Standing::default() };
        let readers = || streams.readers.iter().filter(|reader| tracks.contains(&reader.cursor.track));
        let past = |since: Option<Timestamp>, limit| since.is_some_and(|since| later(since, limit) <= self.now);
        if readers().any(|reader| reader.cursor.lost.is_some()) {
            Standing { follows: false, degraded: Some(DegradedReason::LostLog) }
        } else if readers().any(|reader| past(reader.failing_since, UNREADABLE_LIMIT)) {
            Standing { follows: false, degraded: Some(DegradedReason::LagHigh) }
        } else {
            let lagging = readers().any(|reader| past(self.late_since(reader), LAG_LIMIT));
            Standing { follows: true, degraded: lagging.then_some(DegradedReason::LagHigh) }
        }
    }

    /// Decides for each action whether the log finds its work.
    pub fn follow_or_scan(&mut self) {
        let standing = |id| self.streams.as_ref().map(|streams| self.standing(streams, id)).unwrap_or_default();
        let standings: Vec<_> = self.book.actions.iter().map(|action| standing(action.rule.id())).collect();
        for (action, standing) in self.book.actions.iter_mut().zip(standings) {
            // Keys that the log was to bring were never put in Pending.
            if action.log.follows && !standing.follows {
                action.reach = earliest([action.reach, Some(self.now)]);
            }
            action.log = standing;
        }
        let readers = self.streams.iter().flat_map(|streams| &streams.readers);
        self.book.status.lagging_since_time = earliest(readers.map(|reader| self.late_since(reader)));
    }
}
