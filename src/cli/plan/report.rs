//! Takes the forecast of each key, and gives the sums that `sluice plan` prints. Its size does not grow with the bucket.

use std::collections::BTreeMap;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::manifest::Manifest;
use crate::core::history::{Entry, History};
use crate::core::lifecycle::{ActionId, ActionKind, DAY, Forecast, RuleAction, UploadVerdict, Why, later};

pub const HORIZON_DAYS: u32 = 90;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub policy: String,
    pub pool: String,
    pub bucket: String,
    pub at: Timestamp,
    /// What the rules' prefixes hold.
    pub listed: Amount,
    /// By `at`.
    pub due: Tally,
    /// The versions that are hidden or deleted by `at`, each counted once.
    pub due_versions: u64,
    pub actions: Vec<ActionReport>,
    /// By UTC date, after `at`.
    pub upcoming: BTreeMap<Date, Tally>,
    pub kept: Kept,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comparison: Option<Comparison>,
    pub notes: Vec<String>,
    /// By UTC date, after `at`: the versions that are hidden or deleted then, and in a comparison sooner than before.
    #[serde(skip)]
    pub waves: BTreeMap<Date, u64>,
    #[serde(skip)]
    pub end: Timestamp,
    #[serde(skip)]
    rows: BTreeMap<ActionId, usize>,
    #[serde(skip)]
    samples: usize,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Amount {
    pub versions: u64,
    pub bytes: u64,
}

impl Amount {
    fn add(&mut self, entry: &Entry) {
        if !entry.is_marker() {
            self.versions += 1;
            self.bytes = self.bytes.saturating_add(entry.size);
        }
    }
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Tally {
    /// For good.
    pub deleted: Amount,
    /// Under a new marker.
    pub hidden: Amount,
    /// Markers removed.
    pub markers: u64,
    /// Uploads aborted.
    pub uploads: u64,
}

impl Tally {
    fn add(&mut self, entry: &Entry, hidden: bool) {
        self.markers += u64::from(entry.is_marker());
        if hidden { self.hidden.add(entry) } else { self.deleted.add(entry) }
    }

    pub fn total(&self) -> u64 {
        self.deleted.versions + self.hidden.versions + self.markers + self.uploads
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ActionReport {
    pub rule_id: String,
    pub rule_hash: String,
    pub action_kind: ActionKind,
    pub enabled: bool,
    /// For a size limit: what matches now, and its `maxSize`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_size_bytes: Option<u64>,
    pub due: Tally,
    pub upcoming: Tally,
    /// Of what is due.
    pub sample_keys: Vec<String>,
}

/// Entries that stay for a reason other than the rules' filters and ages.
#[derive(Default, Serialize)]
pub struct Kept {
    pub excluded: u64,
    pub locked: u64,
    pub unreplicated: u64,
    pub newest: u64,
    pub thinning: u64,
    pub doubtful: u64,
    pub unread: u64,
}

/// Counts are of versions. One that is hidden under one policy and deleted under the other counts as a difference.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub with: String,
    pub newly_due: Amount,
    pub no_longer_due: Amount,
    /// Not yet due, but due within the horizon, and on an earlier date than before.
    pub sooner: Amount,
    /// Of what is newly due.
    pub sample_keys: Vec<String>,
}

impl Report {
    pub fn new(manifest: &Manifest, at: Timestamp, samples: usize) -> Self {
        let row = |action: &RuleAction| ActionReport {
            rule_id: action.rule_id.clone(),
            rule_hash: action.hash.to_string(),
            action_kind: action.kind,
            enabled: action.enabled,
            max_size_bytes: action.max_bytes(),
            ..ActionReport::default()
        };
        let actions = manifest.policy.actions();
        Self {
            policy: manifest.name.clone(),
            pool: manifest.spec.pool_ref.name.clone(),
            bucket: manifest.spec.bucket.clone(),
            at,
            actions: actions.iter().map(|action| row(action)).collect(),
            end: later(at, DAY * HORIZON_DAYS),
            rows: actions.iter().map(|action| action.id()).zip(0..).collect(),
            samples,
            ..Self::default()
        }
    }

    pub fn add(&mut self, history: &History, forecast: &Forecast) {
        history.entries.iter().for_each(|entry| self.listed.add(entry));
        for event in &forecast.events {
            let add = |tally: &mut Tally| tally.add(&history.entries[event.entry], event.hidden);
            self.record(&event.rule, &history.key, event.time, add);
        }
        let is_due =
            |(entry, fate): &(&Entry, Fate)| !entry.is_marker() && fate.gone.is_some_and(|time| time <= self.at);
        self.due_versions += history.entries.iter().zip(fates(history, forecast)).filter(is_due).count() as u64;
        for stay in &forecast.stays {
            match stay.why {
                Why::Excluded => self.kept.excluded += 1,
                Why::Locked { .. } => self.kept.locked += 1,
                Why::ReplicationOwed { .. } => self.kept.unreplicated += 1,
                Why::AmongNewest { .. } => self.kept.newest += 1,
                Why::KeptByThinning { .. } | Why::TooYoung(_) | Why::FolderSpared(_) => self.kept.thinning += 1,
                Why::Doubtful => self.kept.doubtful += 1,
                _ => {}
            }
        }
        self.kept.unread += forecast.unread.len() as u64;
    }

    pub fn add_sizes(&mut self, sizes: Vec<(ActionId, u64)>) {
        for (action, bytes) in sizes {
            if let Some(row) = self.rows.get(&action) {
                self.actions[*row].size_bytes = Some(bytes);
            }
        }
    }

    pub fn add_upload(&mut self, key: &str, verdict: UploadVerdict) {
        if let UploadVerdict::AbortUpload { rule, due } | UploadVerdict::NotDue { rule, due } = verdict
            && due <= self.end
        {
            self.record(&rule, key, due, |tally| tally.uploads += 1);
        }
    }

    fn record(&mut self, rule: &RuleAction, key: &str, time: Timestamp, add: impl Fn(&mut Tally)) {
        let Some(row) = self.rows.get(&rule.id()).map(|row| &mut self.actions[*row]) else { return };
        if time <= self.at {
            add(&mut self.due);
            add(&mut row.due);
            sample(&mut row.sample_keys, key, self.samples);
        } else {
            add(self.upcoming.entry(date(time)).or_default());
            add(&mut row.upcoming);
        }
    }

    pub fn add_waves(&mut self, history: &History, before: &Forecast, after: &Forecast) {
        for (_, times) in shifts(history, before, after).filter(|(entry, _)| !entry.is_marker()) {
            if let Some(time) = brought_forward(times, self.at) {
                *self.waves.entry(date(time)).or_default() += 1;
            }
        }
    }

    pub fn compare(&mut self, history: &History, before: &Forecast, after: &Forecast) {
        let Some(comparison) = &mut self.comparison else { return };
        let is_due = |time: Option<Timestamp>| time.is_some_and(|time| time <= self.at);
        for (entry, times) in shifts(history, before, after) {
            if times.iter().any(|(before, after)| is_due(*after) && !is_due(*before)) {
                comparison.newly_due.add(entry);
                if !entry.is_marker() {
                    sample(&mut comparison.sample_keys, &history.key, self.samples);
                }
            } else if times.iter().any(|(before, after)| is_due(*before) && !is_due(*after)) {
                comparison.no_longer_due.add(entry);
            } else if brought_forward(times, self.at).is_some() {
                comparison.sooner.add(entry);
            }
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Fate {
    /// When it is first hidden or deleted.
    gone: Option<Timestamp>,
    deleted: Option<Timestamp>,
}

fn fates(history: &History, forecast: &Forecast) -> Vec<Fate> {
    let mut fates = vec![Fate::default(); history.entries.len()];
    for event in &forecast.events {
        let fate = &mut fates[event.entry];
        fate.gone.get_or_insert(event.time);
        fate.deleted = (!event.hidden).then_some(event.time);
    }
    fates
}

/// When an entry is gone, and when it is deleted: each under the old policy, and then under the new.
type Shift = [(Option<Timestamp>, Option<Timestamp>); 2];

fn shifts<'a>(history: &'a History, before: &Forecast, after: &Forecast) -> impl Iterator<Item = (&'a Entry, Shift)> {
    let both = fates(history, before).into_iter().zip(fates(history, after));
    history.entries.iter().zip(both.map(|(old, new)| [(old.gone, new.gone), (old.deleted, new.deleted)]))
}

/// The first new time that is after `at`, and on an earlier date than before.
fn brought_forward(times: Shift, at: Timestamp) -> Option<Timestamp> {
    let is_sooner = |old: Option<Timestamp>, new| old.is_none_or(|old| date(new) < date(old));
    times.into_iter().find_map(|(old, new)| new.filter(|new| *new > at && is_sooner(old, *new)))
}

fn sample(keys: &mut Vec<String>, key: &str, most: usize) {
    if keys.len() < most && keys.last().is_none_or(|last| last != key) {
        keys.push(key.to_owned());
    }
}

pub fn date(time: Timestamp) -> Date {
    TimeZone::UTC.to_datetime(time).date()
}
