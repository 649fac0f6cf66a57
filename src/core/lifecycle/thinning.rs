//! `thinning` of objects and folders: takes the histories under a rule's prefix, and gives the backups that it keeps.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::calendar::Calendar;
use super::clause::Retain;
use super::timing::Written;
use super::{ActionKind, Policy, RuleAction, later};
use crate::core::history::History;

/// The most folders that one listing remembers. Those after them stay until a later listing has room.
const MAX_FOLDERS: usize = 100_000;
/// What we know of a store's clock lags, so only a write from further ahead than this is taken as misdated.
const CLOCK_SLACK: Duration = Duration::from_secs(60);

/// What a listing showed of one rule's backups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backups {
    pub(super) calendar: Calendar,
    folders: Arc<BTreeMap<String, Folder>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Folder {
    /// Its newest object, which gives the folder its time.
    pub newest: Option<(Written, String)>,
    /// One of its keys is excluded or could not be judged.
    pub is_spared: bool,
}

impl Backups {
    /// The keys whose loss would make the rule keep something else, in byte order.
    pub fn keys(&self) -> Vec<String> {
        self.calendar.names().into_iter().cloned().collect()
    }

    /// These backups, as far as a fresh look at `keys` bears them out.
    pub fn confirmed_by(&self, fresh: Self) -> Self {
        Self { calendar: fresh.calendar, folders: self.folders.clone() }
    }

    pub(super) fn folder(&self, name: &str) -> Option<&Folder> {
        self.folders.get(name)
    }
}

impl RuleAction {
    /// The key up to the first slash after the rule's prefix.
    pub fn folder_of<'k>(&self, key: &'k str) -> Option<&'k str> {
        let slash = key.strip_prefix(&self.filter.prefix)?.find('/')?;
        Some(&key[..=self.filter.prefix.len() + slash])
    }

    /// A backup that is younger than `minAge` may be unfinished, and one from the future would never grow old.
    pub(super) fn is_settled(&self, written: Written, now: Timestamp) -> bool {
        written.listed <= later(now, CLOCK_SLACK) && self.timing.due(written, now) <= now
    }

    /// An empty calendar, if it thins.
    pub(super) fn calendar(&self) -> Option<Calendar> {
        if let Some(Retain::Counts(counts)) = &self.retain { Some(Calendar::new(counts)) } else { None }
    }
}

/// Takes histories in key order, each once. A backup that it cannot be sure of takes no place.
pub struct BackupCollector<'a> {
    policy: &'a Policy,
    rule: &'a RuleAction,
    now: Timestamp,
    calendar: Calendar,
    folders: BTreeMap<String, Folder>,
    /// The folder that the listing is in.
    open: Option<(String, Folder)>,
}

impl<'a> BackupCollector<'a> {
    /// `None` unless the rule thins objects or folders.
    pub fn new(policy: &'a Policy, rule: &'a RuleAction, now: Timestamp) -> Option<Self> {
        let calendar = rule.calendar().filter(|_| rule.needs_listing())?;
        Some(Self { policy, rule, now, calendar, folders: BTreeMap::new(), open: None })
    }

    /// The entries whose attributes should be read before `add`.
    pub fn unread(&self, history: &History) -> Vec<usize> {
        let length = history.entries.len();
        self.policy.unread_to_rank(self.rule, history, length.saturating_sub(1)..length)
    }

    pub fn add(&mut self, history: &History) {
        let is_absent = history.current().is_none_or(|top| top.is_marker()) || history.is_folder_marker();
        if is_absent && history.doubt.is_none() {
            return;
        }
        let current = history.current().filter(|_| self.policy.ranks(history));
        let written = current.and_then(|current| self.policy.rank_of(self.rule, &history.key, current));
        if self.rule.kind == ActionKind::Thinning {
            return written.into_iter().for_each(|written| self.place(written, &history.key));
        }
        let Some(name) = self.rule.folder_of(&history.key) else { return };
        if self.open.as_ref().is_some_and(|(open, _)| open != name) {
            self.close_folder();
        }
        let (_, folder) = self.open.get_or_insert_with(|| (name.to_owned(), Folder::default()));
        folder.is_spared |= written.is_none();
        folder.newest = folder.newest.take().max(written.map(|written| (written, history.key.clone())));
    }

    fn place(&mut self, written: Written, key: &str) {
        if self.rule.is_settled(written, self.now) {
            self.calendar.add(written.listed, key);
        }
    }

    fn close_folder(&mut self) {
        let Some((name, folder)) = self.open.take() else { return };
        if let Some((written, key)) = folder.newest.as_ref().filter(|_| !folder.is_spared) {
            self.place(*written, key);
        }
        if self.folders.len() < MAX_FOLDERS {
            self.folders.insert(name, folder);
        }
    }

    pub fn finish(mut self) -> Backups {
        self.close_folder();
        Backups { calendar: self.calendar, folders: Arc::new(self.folders) }
    }
}
