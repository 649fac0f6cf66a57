//! A compiled policy: takes a spec, and gives its actions, indexed by prefix.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use jiff::Timestamp;

use super::exclude::Exclusions;
use super::rule::expand;
use super::timing::Written;
use super::validate::validate;
use super::{ActionKind, Invalid, RuleAction, UploadVerdict};
use crate::api::policy::PolicySpec;
use crate::core::history::{Entry, History, Upload};
use crate::core::migration::stamp::Stamp;

/// What the rules mean. Whether to act on it (`dryRun`, `suspend`, `guard`) is the caller's business.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    actions: Vec<Arc<RuleAction>>,
    /// The enabled actions, by the length of their prefix and then the prefix, so a key costs one look-up for each length.
    by_prefix: BTreeMap<usize, BTreeMap<String, Vec<Arc<RuleAction>>>>,
    pub(super) exclusions: Arc<Exclusions>,
    origin_before: Option<Timestamp>,
}

impl Policy {
    pub fn compile(spec: &PolicySpec) -> Result<Self, Invalid> {
        validate(spec)?;
        let exclusions = Exclusions::new(&spec.exclude)
            .map_err(|error| Invalid { field: "spec.exclude".to_owned(), problem: error.to_string() })?;
        let mut actions: Vec<RuleAction> = spec.rules.iter().flat_map(expand).collect();
        // Rules that differ only in id or status share their state, so the first enabled one stands for them all.
        let enabled: BTreeSet<_> = actions.iter().filter(|action| action.enabled).map(RuleAction::id).collect();
        let mut seen = BTreeSet::new();
        actions.retain(|action| action.enabled == enabled.contains(&action.id()) && seen.insert(action.id()));
        Ok(Self::new(actions.into_iter().map(Arc::new).collect(), Arc::new(exclusions), spec.use_origin_time_before))
    }

    fn new(actions: Vec<Arc<RuleAction>>, exclusions: Arc<Exclusions>, origin_before: Option<Timestamp>) -> Self {
        let mut by_prefix = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for action in actions.iter().filter(|action| action.enabled) {
            let prefix = &action.filter.prefix;
            by_prefix.entry(prefix.len()).or_default().entry(prefix.clone()).or_default().push(action.clone());
        }
        Self { actions, by_prefix, exclusions, origin_before }
    }

    /// Trusts the stamps on versions from before the bucket's cutover, unless the spec names a time of its own.
    pub fn with_cutover(self, cutover: Option<Timestamp>) -> Self {
        Self { origin_before: self.origin_before.or(cutover), ..self }
    }

    pub fn origin_before(&self) -> Option<Timestamp> {
        self.origin_before
    }

    /// One for each `ActionId`, in the order of the rules, disabled ones included.
    pub fn actions(&self) -> &[Arc<RuleAction>] {
        &self.actions
    }

    /// The same policy with fewer actions.
    pub fn only(&self, keep: impl Fn(&RuleAction) -> bool) -> Self {
        let actions = self.actions.iter().filter(|action| keep(action)).cloned().collect();
        Self::new(actions, self.exclusions.clone(), self.origin_before)
    }

    /// What a scan must list: sorted, and none inside another.
    pub fn prefixes(&self) -> Vec<String> {
        prefixes_of(self.enabled().filter(|action| action.kind != ActionKind::AbortMultipartUpload))
    }

    pub fn upload_prefixes(&self) -> Vec<String> {
        prefixes_of(self.enabled().filter(|action| action.kind == ActionKind::AbortMultipartUpload))
    }

    pub fn concerns(&self, key: &str) -> bool {
        self.for_key(key).next().is_some()
    }

    /// Whether a verdict can turn on other keys.
    pub fn needs_listing(&self) -> bool {
        self.enabled().any(|action| action.needs_listing())
    }

    /// Whether the key's versions are compared with others: nothing is in doubt, and it is known not to be excluded.
    pub(super) fn ranks(&self, history: &History) -> bool {
        history.doubt.is_none() && self.exclusions.spare(history) == Some(false)
    }

    /// When it was first written, if it is a version that is known to match the rule.
    pub(super) fn rank_of(&self, rule: &RuleAction, key: &str, entry: &Entry) -> Option<Written> {
        let matches = !entry.is_marker() && rule.filter.admits(entry) == Some(true) && !self.stamp_is_unread(entry);
        matches.then(|| self.written(key, entry))
    }

    /// The entries to read so that `ranks` and `rank_of` can answer for these.
    pub(super) fn unread_to_rank(&self, rule: &RuleAction, history: &History, entries: Range<usize>) -> Vec<usize> {
        let admits = |at: &usize| rule.filter.admits(&history.entries[*at]);
        let mut open = entries.filter(|at| !history.entries[*at].is_marker() && admits(at) != Some(false));
        match self.exclusions.spare(history) {
            None if open.next().is_some() => history.unread_versions().collect(),
            Some(false) => {
                open.filter(|at| admits(at).is_none() || self.stamp_is_unread(&history.entries[*at])).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn excludes_by_tags(&self) -> bool {
        self.exclusions.read_tags()
    }

    /// Whether a verdict can turn on tags or stamps.
    pub fn reads_attributes(&self) -> bool {
        self.excludes_by_tags() || self.enabled().any(|action| action.filters_on_tags()) || self.origin_before.is_some()
    }

    pub fn evaluate_upload(&self, upload: &Upload, now: Timestamp) -> UploadVerdict {
        let Some(initiated) = upload.initiated else { return UploadVerdict::Stays };
        let whole_seconds = initiated.subsec_nanosecond() == 0;
        let began = Written::of(&Entry { time: initiated, whole_seconds, ..Entry::default() });
        let earliest = self
            .for_key(&upload.key)
            .filter(|action| action.kind == ActionKind::AbortMultipartUpload)
            .map(|action| (action.clone(), action.timing.due(began, now)))
            .min_by_key(|(_, due)| *due);
        match earliest.filter(|_| !self.exclusions.spare_name(&upload.key)) {
            Some((rule, due)) if due <= now => UploadVerdict::AbortUpload { rule, due },
            Some((rule, due)) => UploadVerdict::NotDue { rule, due },
            None => UploadVerdict::Stays,
        }
    }

    pub fn enabled(&self) -> impl Iterator<Item = &Arc<RuleAction>> {
        self.actions.iter().filter(|action| action.enabled)
    }

    /// The enabled actions whose prefix the key has.
    pub fn for_key(&self, key: &str) -> impl Iterator<Item = &Arc<RuleAction>> {
        self.by_prefix.range(..=key.len()).filter_map(|(&length, actions)| actions.get(key.get(..length)?)).flatten()
    }

    /// Whether a stamp makes one of its versions older than its write.
    pub fn backdates(&self, history: &History) -> bool {
        history.entries.iter().any(|entry| self.written(&history.key, entry).latest < entry.written_by())
    }

    pub(super) fn written(&self, key: &str, entry: &Entry) -> Written {
        written(key, entry, self.origin_before)
    }

    pub(super) fn stamp_is_unread(&self, entry: &Entry) -> bool {
        entry.attributes.is_none() && trusts_stamp(entry, self.origin_before)
    }
}

/// By the version's origin stamp if it was written before `origin_before`, else by its own time, rounded up.
pub fn first_written(key: &str, version: &Entry, origin_before: Option<Timestamp>) -> Timestamp {
    written(key, version, origin_before).latest
}

/// A stamp can only make a version older, so one that was not read errs towards keeping it.
fn written(key: &str, entry: &Entry, origin_before: Option<Timestamp>) -> Written {
    let own = Written::of(entry);
    match trusts_stamp(entry, origin_before).then(|| Stamp::on(key, entry)).flatten() {
        Some(stamp) if stamp.first_written < own.latest => Written::exactly(stamp.first_written),
        _ => own,
    }
}

fn trusts_stamp(entry: &Entry, origin_before: Option<Timestamp>) -> bool {
    !entry.is_marker() && origin_before.is_some_and(|limit| entry.time < limit && entry.written_by() <= limit)
}

fn prefixes_of<'a>(actions: impl Iterator<Item = &'a Arc<RuleAction>>) -> Vec<String> {
    outermost(actions.map(|action| action.filter.prefix.clone()).collect())
}

/// Sorts prefixes, and drops those that lie inside another.
pub fn outermost(mut prefixes: Vec<String>) -> Vec<String> {
    prefixes.sort();
    prefixes.dedup_by(|inner, outer| inner.starts_with(outer.as_str()));
    prefixes
}
