//! What a policy keeps of the log across restarts: cursors and Pending, in one document. Losing it only forces a scan.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Streams;
use super::reader::{Cursor, Reader};
use super::route::Track;
use crate::api::blocker::Stream;
use crate::engine::control::ControlError;
use crate::engine::expiry::holds::Lane;
use crate::engine::expiry::pending::Spot;
use crate::engine::expiry::runner::Runner;

const FORMAT: u32 = 1;
const SAVE_INTERVAL: Duration = Duration::from_secs(2);
const MAX_RETIRED: usize = 64;

/// Holds one policy's bookmark: a text of less than 1 MiB.
#[async_trait]
pub trait CursorStore: Send + Sync {
    async fn load(&self) -> Result<Option<String>, ControlError>;

    async fn save(&self, bookmark: &str) -> Result<(), ControlError>;
}

/// Actions are named by their place in the policy, which holds for one generation.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Bookmark {
    format: u32,
    generation: i64,
    cursors: Vec<Cursor>,
    retired: Vec<String>,
    /// Action, and the time by which its prefix needs a scan.
    scans: Vec<(usize, Timestamp)>,
    /// The actions for which Pending overflowed.
    overflowed: Vec<usize>,
    /// Since when Pending has been held at keys that are not in `pending`.
    held_since: Option<Timestamp>,
    /// Due time in Unix seconds, action, whether it is an upload, and key.
    pending: Vec<(i64, usize, bool, String)>,
}

impl Streams {
    pub(super) fn next_save(&self) -> Option<Instant> {
        self.stored_at.filter(|_| self.unsaved).map(|stored_at| stored_at + SAVE_INTERVAL)
    }

    /// Makes one reader for each track and filer. Returns the tracks that start afresh somewhere.
    fn resume(&mut self, cursors: Vec<Cursor>, now: Timestamp) -> Vec<Track> {
        let filers = self.source.log.filers();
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
}

impl Runner {
    /// Runs once, before any other work, so that the cursors lie before all that the first scan can miss.
    pub async fn load_bookmark(&mut self) -> Result<(), ControlError> {
        let Some(streams) = self.streams.as_mut().filter(|streams| streams.stored.is_none()) else { return Ok(()) };
        let text = streams.source.cursors.load().await?.unwrap_or_default();
        let bookmark = serde_json::from_str(&text).ok().filter(|bookmark: &Bookmark| bookmark.format == FORMAT);
        let Bookmark { generation, cursors, retired, scans, overflowed, held_since, pending, .. } =
            bookmark.unwrap_or_default();
        streams.stored = Some(text);
        streams.retired = retired;
        let fresh = streams.resume(cursors, self.now);
        let unread = streams.routes.tracks_of.iter().filter(|(_, tracks)| fresh.iter().any(|new| tracks.contains(new)));
        let unread: Vec<_> = unread.map(|(action, _)| *action).collect();

        // If no action followed the log, the policy may have run without it since this was written.
        if generation == self.book.generation && self.book.actions.iter().any(|action| action.log.follows) {
            let ids: Vec<_> = self.book.actions.iter().map(|action| action.rule.id()).collect();
            for (at, action) in self.book.actions.iter_mut().enumerate() {
                action.reach = held_since;
                action.overflowed = overflowed.contains(&at);
            }
            for (id, time) in scans.into_iter().filter_map(|(at, time)| Some((*ids.get(at)?, time))) {
                self.book.scan_by(id, time);
            }
            for (second, at, uploads, key) in pending {
                if let (Some(id), Ok(time)) = (ids.get(at), Timestamp::from_second(second)) {
                    self.look_again(Spot { key, uploads }, time, *id);
                }
            }
        }
        unread.into_iter().for_each(|action| self.book.scan_by(action, self.now));
        self.follow_or_scan();
        Ok(())
    }

    /// Returns whether the stored bookmark is now up to date. Unless `at_once`, it is stored at most every two seconds.
    pub async fn save_bookmark(&mut self, at_once: bool) -> Result<bool, ControlError> {
        let Some(streams) = self.streams.as_mut().filter(|streams| streams.stored.is_some()) else { return Ok(true) };
        streams.unsaved = true;
        if !at_once && streams.next_save().is_some_and(|time| Instant::now() < time) {
            return Ok(false);
        }
        let actions = || self.book.actions.iter().enumerate();
        let places: BTreeMap<_, _> = actions().map(|(at, action)| (action.rule.id(), at)).collect();
        let pending = self.pending.all().filter_map(|(spot, time, id)| {
            let second = time.as_second() + i64::from(time.subsec_nanosecond() > 0);
            Some((second, *places.get(&id)?, spot.uploads, spot.key.clone()))
        });
        let bookmark = Bookmark {
            format: FORMAT,
            generation: self.book.generation,
            cursors: streams.readers.iter().map(|reader| reader.cursor.clone()).collect(),
            retired: streams.retired.clone(),
            scans: actions().filter_map(|(at, action)| Some((at, action.reach?))).collect(),
            overflowed: actions().filter(|(_, action)| action.overflowed).map(|(at, _)| at).collect(),
            held_since: self.holds.get(&Lane::of(Stream::Pending)).map(|hold| hold.since),
            pending: pending.collect(),
        };
        let text = serde_json::to_string(&bookmark).map_err(|error| ControlError::Unavailable(error.to_string()))?;
        if streams.stored.as_ref() != Some(&text) {
            streams.source.cursors.save(&text).await?;
            streams.stored = Some(text);
            streams.stored_at = Some(Instant::now());
        }
        streams.unsaved = false;
        Ok(true)
    }
}
