//! Takes a policy, and gives the streams that its actions need.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::api::Span;
use crate::api::blocker::Stream;
use crate::core::lifecycle::{ActionId, ActionKind, DAY, Policy, RuleAction, Timing, later};
use crate::store::{Change, ChangeKind};

/// Each is a connection to each filer. Actions with further ages are left to scans.
const MAX_TRACKS: usize = 16;
/// How much longer than a stream needs the log must be kept, so that a short outage loses nothing.
const RETENTION_MARGIN: Duration = Duration::from_secs(3600);
/// A new stream starts this much before the oldest event that it needs, in case clocks differ.
const OVERLAP: Duration = Duration::from_secs(60);

const PREDICATE: Track = Track { stream: Stream::Predicate, delay: Span::from_secs(60), midnight: false };
const AT_ONCE: Track = Track { stream: Stream::Original, delay: Span::from_secs(0), midnight: false };

/// One way of reading the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Track {
    pub stream: Stream,
    pub delay: Span,
    /// It counts days, so its events wait for midnight.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub midnight: bool,
}

impl Track {
    /// When an event is looked at: no sooner than its write can be due.
    pub fn due(&self, position: Timestamp) -> Timestamp {
        let days = u32::try_from(self.delay.duration().as_secs() / DAY.as_secs()).unwrap_or(u32::MAX);
        let next_second = Timestamp::from_second(position.as_second().saturating_add(1)).unwrap_or(Timestamp::MAX);
        let at_midnight = Timing::Days(days).runs_out(position).filter(|_| self.midnight);
        at_midnight.unwrap_or_else(|| later(next_second, self.delay.duration()))
    }

    /// How old an event can be and still not be due.
    fn horizon(&self) -> Duration {
        self.delay.duration() + if self.midnight { DAY } else { Duration::ZERO }
    }

    /// Everything before this is due already, so a scan that begins now finds it.
    pub fn start(&self, now: Timestamp) -> Timestamp {
        now.checked_sub(self.horizon() + OVERLAP).unwrap_or(Timestamp::MIN).max(Timestamp::UNIX_EPOCH)
    }
}

/// The events that one track is read for.
#[derive(Clone)]
pub struct Interest {
    stream: Stream,
    entries: Policy,
    uploads: Policy,
    /// Changes with the actions that the track serves.
    pub digest: String,
}

impl Interest {
    pub fn wants(&self, change: &Change) -> bool {
        match (self.stream, change.kind) {
            (Stream::Original, ChangeKind::Upload) => self.uploads.concerns(&change.key),
            (Stream::Original, ChangeKind::Write) | (Stream::Predicate, ChangeKind::Edit | ChangeKind::Removal) => {
                self.entries.concerns(&change.key)
            }
            _ => false,
        }
    }
}

#[derive(Default)]
pub struct Routes {
    pub interests: BTreeMap<Track, Interest>,
    /// The tracks without which an action needs scans.
    pub tracks_of: BTreeMap<ActionId, BTreeSet<Track>>,
    /// Actions whose age is more than the log keeps.
    pub too_short: BTreeSet<ActionId>,
}

impl Routes {
    pub fn new(policy: &Policy, retention: Option<Duration>) -> Self {
        let mut routes = Self::default();
        let mut served: BTreeMap<Track, BTreeSet<ActionId>> = BTreeMap::new();
        let excludes_by_tag = policy.excludes_by_tags();
        for action in policy.enabled() {
            let mut tracks = tracks(action);
            let outlives = |kept| tracks.iter().any(|track| track.horizon() + RETENTION_MARGIN > kept);
            if retention.is_some_and(outlives) {
                routes.too_short.insert(action.id());
                continue;
            }
            let new = tracks.iter().filter(|track| !served.contains_key(track)).count();
            if tracks.is_empty() || served.len() + new > MAX_TRACKS {
                continue;
            }
            for track in &tracks {
                served.entry(*track).or_default().insert(action.id());
            }
            // For the others it only saves waiting for a safety scan after a removal or a lifted hold.
            if !action.filters_on_tags() && !excludes_by_tag {
                tracks.remove(&PREDICATE);
            }
            routes.tracks_of.insert(action.id(), tracks);
        }
        for (track, actions) in served {
            let of_uploads = |uploads: bool| {
                policy.only(|rule| {
                    actions.contains(&rule.id()) && uploads == (rule.kind == ActionKind::AbortMultipartUpload)
                })
            };
            let names: Vec<_> = actions.iter().map(|(hash, kind)| format!("{hash}{kind}")).collect();
            let digest = hex::encode(&Sha256::digest(names.concat())[..8]);
            let interest =
                Interest { stream: track.stream, entries: of_uploads(false), uploads: of_uploads(true), digest };
            routes.interests.insert(track, interest);
        }
        routes
    }
}

/// None for an action that no event announces.
fn tracks(action: &RuleAction) -> BTreeSet<Track> {
    let aged =
        |age: Duration, midnight| Track { stream: Stream::Original, delay: Span::from_secs(age.as_secs()), midnight };
    let mut tracks = BTreeSet::from([match action.timing {
        _ if action.needs_listing() => return BTreeSet::new(),
        Timing::Date(_) => return BTreeSet::new(),
        Timing::Days(days) => aged(DAY * days, true),
        Timing::After(age) => aged(age, false),
        Timing::AtOnce => AT_ONCE,
    }]);
    // A new version can push one that is old enough out of the newest few.
    if action.keep > 0 {
        tracks.insert(AT_ONCE);
    }
    if action.kind != ActionKind::AbortMultipartUpload {
        tracks.insert(PREDICATE);
    }
    tracks
}
