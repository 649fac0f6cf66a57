//! One stream on one filer: its subscription, the events that wait for their time, and its cursor.

use std::collections::VecDeque;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::route::{Interest, Track};
use crate::core::lifecycle::later;
use crate::engine::expiry::holds::StreamId;
use crate::engine::retry::backoff;
use crate::store::{self, Change, ChangeLog, LogItem, MAX_BATCH};

/// The most items taken in at one time, so that a long replay leaves room for other work.
const MAX_POLL: usize = 4096;
const MAX_RECONNECT_WAIT: Duration = Duration::from_secs(15);
/// A subscription that says nothing for this long is at the log's end.
const QUIET: Duration = Duration::from_secs(5);
/// A stream with a full buffer and nothing due within this time hangs up, and comes back when there is room.
const FAR: Duration = Duration::from_secs(60);
/// Where the log is trimmed, a cursor that has been quiet this long moves on by as much, or it would seem to be left behind.
const HEARTBEAT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cursor {
    #[serde(flatten)]
    pub track: Track,
    pub filer: String,
    /// Every event up to here is resolved.
    pub position: Timestamp,
    /// The digest of the actions that it was read for.
    pub serves: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<i64>,
    /// When last heard, the filer had nothing more.
    #[serde(default)]
    pub at_end: bool,
    /// Why events after `position` can no longer be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost: Option<String>,
}

pub struct Reader {
    pub cursor: Cursor,
    pub failing_since: Option<Timestamp>,
    pub interest: Interest,
    /// The last position that the filer sent.
    read: Timestamp,
    waiting: VecDeque<(Timestamp, Change)>,
    feed: Option<BoxStream<'static, store::Result<LogItem>>>,
    /// When the open subscription last sent something.
    heard_at: Option<Instant>,
    opened_at: Option<Instant>,
    failures: i32,
    retry_at: Instant,
}

impl Reader {
    pub fn new(cursor: Cursor, interest: Interest) -> Self {
        Self {
            read: cursor.position,
            cursor,
            interest,
            failing_since: None,
            waiting: VecDeque::new(),
            feed: None,
            heard_at: None,
            opened_at: None,
            failures: 0,
            retry_at: Instant::now(),
        }
    }

    pub fn fresh(track: Track, filer: &str, interest: &Interest, now: Timestamp) -> Self {
        let (filer, position, serves) = (filer.to_owned(), track.start(now), interest.digest.clone());
        let cursor = Cursor { track, filer, position, serves, signature: None, at_end: false, lost: None };
        Self::new(cursor, interest.clone())
    }

    pub fn stream(&self) -> StreamId {
        let Cursor { track, filer, .. } = &self.cursor;
        StreamId { stream: track.stream, filer: Some(filer.clone()), delay: Some(track.delay) }
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        self.waiting.front().map(|(position, _)| self.cursor.track.due(*position))
    }

    pub fn due(&self, now: Timestamp) -> Vec<(Timestamp, Change)> {
        self.waiting.iter().take_while(|(position, _)| self.cursor.track.due(*position) <= now).cloned().collect()
    }

    /// Drops the events that were looked at. The cursor follows only once they are all resolved.
    pub fn pass(&mut self, events: usize, resolved: bool, now: Timestamp) {
        // The subscription is not listened to while the buffer is full, so its silence meant nothing.
        if self.waiting.len() >= MAX_BATCH {
            self.heard_at = self.heard_at.map(|_| Instant::now());
        }
        self.waiting.drain(..events);
        if !resolved || self.cursor.lost.is_some() {
            return;
        }
        let before = |position: &Timestamp| position.checked_sub(SignedDuration::from_nanos(1)).unwrap_or(*position);
        let next = self.waiting.front().map_or(self.read, |(position, _)| before(position));
        self.cursor.position = self.cursor.position.max(next);
        self.cursor.at_end |= self.waiting.is_empty() && self.is_quiet_for(QUIET);
        if self.waiting.len() >= MAX_BATCH && self.next_due().is_some_and(|due| due > later(now, FAR)) {
            self.hang_up();
        }
    }

    fn is_quiet_for(&self, time: Duration) -> bool {
        self.heard_at.is_some_and(|heard_at| heard_at.elapsed() >= time)
    }

    fn hang_up(&mut self) {
        self.feed = None;
        self.heard_at = None;
    }

    fn wants_feed(&self) -> bool {
        self.feed.is_none() && self.cursor.lost.is_none() && self.waiting.len() < MAX_BATCH / 2
    }

    /// Subscribes if it should, and keeps up with the clock.
    pub fn tend(&mut self, log: &dyn ChangeLog, bucket: &str, now: Timestamp) {
        // A filer that answers and then fails at once has not recovered.
        if self.opened_at.is_some_and(|opened_at| opened_at.elapsed() >= QUIET) {
            (self.failures, self.failing_since) = (0, None);
        } else if self.failures > 0 {
            self.failing_since.get_or_insert(now);
        }
        let retention = log.retention();
        if retention.is_some() && self.waiting.len() < MAX_BATCH && self.is_quiet_for(2 * HEARTBEAT) {
            self.read = self.read.max(now.checked_sub(HEARTBEAT).unwrap_or(Timestamp::MIN));
            self.heard_at = Instant::now().checked_sub(QUIET);
        }
        if !self.wants_feed() || Instant::now() < self.retry_at {
            return;
        }
        if retention.is_some_and(|kept| later(self.read, kept) < now) {
            self.cursor.lost = Some("its unread events are older than spec.changeLog.retention".into());
            return;
        }
        self.feed = Some(log.follow(&self.cursor.filer, bucket, self.read));
    }

    pub fn next_tick(&self, retention: Option<Duration>) -> Option<Instant> {
        let reconnect = self.wants_feed().then_some(self.retry_at);
        let ending = self.heard_at.filter(|_| self.waiting.is_empty() && !self.cursor.at_end).map(|at| at + QUIET);
        let heartbeat = self.heard_at.filter(|_| retention.is_some()).map(|at| at + 2 * HEARTBEAT);
        let recovered = self.opened_at.filter(|_| self.failures > 0).map(|at| at + QUIET);
        let to_come = [ending, heartbeat, recovered].into_iter().flatten().filter(|tick| *tick > Instant::now());
        to_come.chain(reconnect).min()
    }

    /// Takes in what has arrived. Returns whether the task should take a turn.
    pub fn poll(&mut self, waker: &mut Context<'_>) -> bool {
        let mut news = false;
        for _ in 0..MAX_POLL {
            let feed = self.feed.as_mut().filter(|_| self.waiting.len() < MAX_BATCH);
            let Some(Poll::Ready(item)) = feed.map(|feed| feed.poll_next_unpin(waker)) else { return news };
            news |= match item {
                Some(Ok(item)) => self.take_in(item),
                Some(Err(error)) => self.fail(&error.to_string()),
                None => self.fail("the filer hung up"),
            };
        }
        waker.waker().wake_by_ref();
        news
    }

    fn take_in(&mut self, item: LogItem) -> bool {
        self.heard_at = Some(Instant::now());
        let (position, change) = match item {
            LogItem::Opened { signature } => {
                if *self.cursor.signature.get_or_insert(signature) != signature {
                    self.cursor.lost = Some("it now has another signature, so its metadata store was replaced".into());
                    self.hang_up();
                }
                self.opened_at = Some(Instant::now());
                return true;
            }
            LogItem::Passed { position } => (position, None),
            LogItem::Change { position, change } => {
                (position, Some(change).filter(|change| self.interest.wants(change)))
            }
        };
        self.read = self.read.max(position);
        let Some(change) = change else { return false };
        self.cursor.at_end = false;
        self.waiting.push_back((position, change));
        self.waiting.len() == 1 || self.waiting.len() == MAX_BATCH
    }

    fn fail(&mut self, error: &str) -> bool {
        self.hang_up();
        self.opened_at = None;
        self.failures = self.failures.saturating_add(1);
        self.retry_at = Instant::now() + backoff(self.failures).min(MAX_RECONNECT_WAIT);
        if self.failures == 1 {
            tracing::warn!(filer = %self.cursor.filer, error, "cannot read the change log");
        }
        true
    }
}
