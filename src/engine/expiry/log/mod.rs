//! Expiry from a change log: streams that each read it a fixed time behind now, and name the keys to look at.

mod bookmark;
mod lost;
mod reader;
mod route;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use tokio::time::Instant;

use self::bookmark::Bookmark;
pub use self::bookmark::CursorStore;
pub use self::lost::answer_lost;
use self::reader::{Cursor, Reader};
use self::route::{Routes, Track};
use super::error::TurnError;
use super::holds::Holds;
use super::pending::KeyRef;
use super::schedule::{Coverage, ScanSchedule, earliest};
use super::task::Task;
use super::visit::{Keys, Visitor};
use crate::api::policy_status::DegradedReason;
use crate::core::history::Versioning;
use crate::core::lifecycle::{ActionId, Policy, later};
use crate::engine::control::ControlError;
use crate::store::{ChangeKind, ChangeLog};

/// A filer that cannot be read for this long leaves its actions to scans until it is back.
const UNREADABLE_LIMIT: Duration = Duration::from_secs(60);
/// A stream that is this late marks its actions `LagHigh`.
const LAG_LIMIT: Duration = Duration::from_secs(600);
/// Less lateness than this is not worth a status write.
const LAG_FLOOR: Duration = Duration::from_secs(10);
const SAVE_INTERVAL: Duration = Duration::from_secs(2);
const MAX_RETIRED: usize = 64;

/// A pool's change log, and where one policy keeps its place in it.
#[derive(Clone)]
pub struct Logged {
    pub log: Arc<dyn ChangeLog>,
    pub cursors: Arc<dyn CursorStore>,
}

pub struct LogSource {
    log: Arc<dyn ChangeLog>,
    routes: Routes,
    /// Empty until the bookmark is loaded.
    readers: Vec<Reader>,
    /// Filers that left the pool after they were read to their end.
    retired: Vec<String>,
    cursors: Arc<dyn CursorStore>,
    /// The bookmark as it is stored; `None` until it is loaded.
    stored: Option<String>,
    stored_at: Option<Instant>,
    /// There has been a turn since.
    unsaved: bool,
}

impl LogSource {
    pub fn new(Logged { log, cursors }: Logged, policy: &Policy) -> Self {
        let routes = Routes::new(policy, log.retention());
        Self {
            log,
            routes,
            readers: Vec::new(),
            retired: Vec::new(),
            cursors,
            stored: None,
            stored_at: None,
            unsaved: false,
        }
    }

    /// Acts once, before any other work, so that the cursors lie before all that the first scan can miss.
    pub async fn load(&mut self, task: &mut Task) -> Result<(), ControlError> {
        if self.stored.is_some() {
            return Ok(());
        }
        let text = self.cursors.load().await?.unwrap_or_default();
        let bookmark = Bookmark::parse(self.stored.insert(text));
        bookmark.restore(task);
        self.retired = bookmark.retired;
        for track in self.resume(bookmark.cursors, task.bucket.now) {
            self.scan_for(track, &mut task.schedule, task.bucket.now);
        }
        self.follow_or_scan(task);
        Ok(())
    }

    /// Returns whether the stored bookmark is now up to date. Unless `at_once`, it is stored at most every two seconds.
    pub async fn save(&mut self, task: &Task, at_once: bool) -> Result<bool, ControlError> {
        let Some(stored) = &self.stored else { return Ok(true) };
        self.unsaved = true;
        if !at_once && self.next_save().is_some_and(|time| Instant::now() < time) {
            return Ok(false);
        }
        let cursors = self.readers.iter().map(|reader| reader.cursor.clone()).collect();
        let text = serde_json::to_string(&Bookmark::of(task, cursors, self.retired.clone()));
        let text = text.map_err(|error| ControlError::Unavailable(error.to_string()))?;
        if text != *stored {
            self.cursors.save(&text).await?;
            (self.stored, self.stored_at) = (Some(text), Some(Instant::now()));
        }
        self.unsaved = false;
        Ok(true)
    }

    fn next_save(&self) -> Option<Instant> {
        self.stored_at.filter(|_| self.unsaved).map(|stored_at| stored_at + SAVE_INTERVAL)
    }

    /// Makes one reader for each track and filer. Returns the tracks that start afresh somewhere.
    fn resume(&mut self, cursors: Vec<Cursor>, now: Timestamp) -> Vec<Track> {
        let filers = self.log.filers();
        let mut known: BTreeMap<_, _> =
            cursors.into_iter().map(|cursor| ((cursor.track, cursor.filer.clone()), cursor)).collect();
        let mut fresh = Vec::new();
        for (track, interest) in &self.routes.interests {
            for filer in &filers {
                let reader = match known.remove(&(*track, filer.clone())) {
                    // Events that were passed over may matter to the new actions.
                    Some(cursor) if cursor.serves != interest.digest => {
                        let (position, serves) = (cursor.position.min(track.start(now)), interest.digest.clone());
                        Reader::new(Cursor { position, serves, at_end: false, ..cursor }, interest.clone())
                    }
                    Some(cursor) => Reader::new(cursor, interest.clone()),
                    None => {
                        fresh.push(*track);
                        Reader::fresh(*track, filer, interest, now)
                    }
                };
                self.readers.push(reader);
            }
        }
        for mut cursor in known.into_values() {
            let Some(interest) = self.routes.interests.get(&cursor.track) else { continue };
            if cursor.at_end && cursor.lost.is_none() {
                self.retired.retain(|filer| *filer != cursor.filer);
                self.retired.push(cursor.filer);
            } else {
                cursor.lost.get_or_insert_with(|| "it left spec.changeLog.filers before it was read to its end".into());
                self.readers.push(Reader::new(cursor, interest.clone()));
            }
        }
        let is_read = |filer: &String| self.readers.iter().any(|reader| reader.cursor.filer == *filer);
        self.retired.retain(|filer| !is_read(filer));
        self.retired.drain(..self.retired.len().saturating_sub(MAX_RETIRED));
        fresh
    }

    /// A track that starts afresh leaves what came before it to a scan.
    fn scan_for(&self, track: Track, schedule: &mut ScanSchedule, now: Timestamp) {
        for (action, _) in self.routes.tracks_of.iter().filter(|(_, tracks)| tracks.contains(&track)) {
            schedule.scan_by(*action, now);
        }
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
        let retention = self.log.retention();
        self.readers.iter().filter_map(|reader| reader.next_tick(retention)).chain(self.next_save()).min()
    }

    /// When the next event falls due on a stream that is free to go on.
    pub fn next_work(&self, task: &Task) -> Option<Timestamp> {
        earliest(self.readers.iter().filter(|reader| !task.is_held(&reader.stream())).map(Reader::next_due))
    }

    /// One batch from each stream.
    pub async fn turn(&mut self, visitor: &mut Visitor<'_>) -> Result<(), TurnError> {
        for reader in &mut self.readers {
            reader.tend(self.log.as_ref(), &visitor.task.bucket.name, visitor.task.bucket.now);
        }
        self.listen().now_or_never();
        for reader in &mut self.readers {
            visit_due(reader, visitor).await?;
        }
        for reader in &mut self.readers {
            lost::raise(&reader.cursor, &mut visitor.task.blockers).await?;
        }
        self.follow_or_scan(visitor.task);
        Ok(())
    }

    fn coverage(&self, action: ActionId, holds: &Holds, now: Timestamp) -> Coverage {
        if self.routes.too_short.contains(&action) {
            return Coverage { follows: false, degraded: Some(DegradedReason::RetentionBelowHorizon) };
        }
        let Some(tracks) = self.routes.tracks_of.get(&action) else { return Coverage::default() };
        let readers = || self.readers.iter().filter(|reader| tracks.contains(&reader.cursor.track));
        let past = |since: Option<Timestamp>, limit| since.is_some_and(|since| later(since, limit) <= now);
        if readers().any(|reader| reader.cursor.lost.is_some()) {
            Coverage { follows: false, degraded: Some(DegradedReason::LostLog) }
        } else if readers().any(|reader| past(reader.failing_since, UNREADABLE_LIMIT)) {
            Coverage { follows: false, degraded: Some(DegradedReason::LagHigh) }
        } else {
            let lagging = readers().any(|reader| past(late_since(reader, holds, now), LAG_LIMIT));
            Coverage { follows: true, degraded: lagging.then_some(DegradedReason::LagHigh) }
        }
    }

    /// Decides for each action whether the log finds its work.
    fn follow_or_scan(&self, task: &mut Task) {
        let (holds, now) = (&task.holds, task.bucket.now);
        task.schedule.set_coverage(now, |action| self.coverage(action, holds, now));
        task.schedule.status.lagging_since_time = earliest(self.readers.iter().map(|it| late_since(it, holds, now)));
    }
}

/// Has the keys of the reader's due events visited, and moves it past them.
async fn visit_due(reader: &mut Reader, visitor: &mut Visitor<'_>) -> Result<(), TurnError> {
    let (stream, now) = (reader.stream(), visitor.task.bucket.now);
    if visitor.task.is_held(&stream) {
        return Ok(());
    }
    let events = reader.due(now);
    if !events.is_empty() {
        visitor.refresh_bucket().await?;
        // Only where there are versions can a removal make something else due.
        let versioned = visitor.task.bucket.settings.versioning != Versioning::Unversioned;
        let mut batch = Keys::default();
        for (position, change) in events.iter().filter(|(_, change)| versioned || change.kind != ChangeKind::Removal) {
            batch.keys.insert(KeyRef { key: change.key.clone(), uploads: change.kind == ChangeKind::Upload });
            batch.positions.entry(change.key.clone()).or_insert(*position);
            if change.kind == ChangeKind::Edit {
                batch.edited.insert(change.key.clone());
            }
        }
        visitor.visit(&stream, batch).await?;
    }
    reader.pass(events.len(), !visitor.task.is_held(&stream), now);
    Ok(())
}

/// Since when the reader's stream has been late.
fn late_since(reader: &Reader, holds: &Holds, now: Timestamp) -> Option<Timestamp> {
    let held = holds.get(&reader.stream()).map(|hold| hold.since);
    earliest([reader.next_due(), reader.failing_since, held]).filter(|time| later(*time, LAG_FLOOR) <= now)
}
