//! What `sluice restore` would do or has done, as JSON and as text.

use std::collections::BTreeMap;
use std::fmt::Display;

use jiff::Timestamp;
use serde::Serialize;

use super::Args;
use crate::cli::output::{self, plural, printable, table};
use crate::core::history::{Entry, History, Versioning};
use crate::core::undo::{Addition, Plan, Step};
use crate::engine::safekeeping::CopyError;

/// JSON has them all.
const MAX_SHOWN: usize = 50;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    policy: String,
    bucket: String,
    /// False for a preview.
    applied: bool,
    versions: u64,
    bytes: u64,
    markers_removed: u64,
    markers_added: u64,
    pub left: u64,
    pub failed: u64,
    entries: Vec<Row>,
    warnings: Vec<String>,
    /// By policy: how many of the keys it would take again, and how many of those at once.
    #[serde(skip)]
    takers: BTreeMap<String, (u64, u64)>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    key: String,
    version_id: Option<String>,
    written: Option<Timestamp>,
    size: u64,
    action: Action,
    /// Why it is left.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
    message: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
enum Action {
    Failed,
    Leave,
    AddVersion,
    RemoveMarker,
    AddMarker,
}

impl Row {
    pub fn failed(key: &str, why: &impl Display) -> Self {
        let (key, message) = (key.to_owned(), format!("failed: {why}"));
        Self { key, version_id: None, written: None, size: 0, action: Action::Failed, reason: None, message }
    }

    /// `failure` has the step that failed. Those after it were not tried.
    pub fn all(live: &History, plan: &Plan, failure: Option<(usize, CopyError)>) -> Vec<Self> {
        let row = |entry: &Entry, action, message: String| {
            let (version_id, written) = (Some(entry.id.clone()), Some(entry.time));
            Self { key: live.key.clone(), version_id, written, size: entry.size, action, reason: None, message }
        };
        let replaces = live.versioning != Versioning::Enabled && live.versions().any(Entry::is_null);
        let steps = plan.steps().iter().map(|step| match step {
            Step::Add(Addition { version, copy, in_place, is_unconfirmed }) => {
                let from = if copy.is_some() { "the archive" } else { "its old version" };
                let place = match (in_place, replaces) {
                    (true, _) => "to its old place",
                    (false, true) => "over the current object, which is destroyed",
                    (false, false) => "as the current version",
                };
                let doubt = if *is_unconfirmed { "; the rule's delete was never confirmed" } else { "" };
                row(version, Action::AddVersion, format!("copy from {from} {place}{doubt}"))
            }
            Step::RemoveMarker(marker) => row(marker, Action::RemoveMarker, "remove the rule's marker".into()),
            Step::AddMarker(version) => row(version, Action::AddMarker, "hide under a marker".into()),
        });
        let mut rows: Vec<_> = steps.collect();
        if let Some((step, error)) = failure {
            rows.truncate(step + 1);
            (rows[step].action, rows[step].message) = (Action::Failed, format!("failed: {error}"));
        }
        rows.extend(plan.left.iter().map(|(version, why)| Self {
            reason: Some(why.into()),
            ..row(version, Action::Leave, format!("left: {why}"))
        }));
        rows
    }
}

impl Report {
    pub fn new(args: &Args, bucket: &str) -> Self {
        Self { policy: args.policy.clone(), bucket: bucket.to_owned(), applied: args.yes, ..Self::default() }
    }

    pub fn add(&mut self, rows: Vec<Row>, takers: Vec<(String, bool)>) {
        for row in &rows {
            *match row.action {
                Action::Failed => &mut self.failed,
                Action::Leave => &mut self.left,
                Action::AddVersion => &mut self.versions,
                Action::RemoveMarker => &mut self.markers_removed,
                Action::AddMarker => &mut self.markers_added,
            } += 1;
            self.bytes += if row.action == Action::AddVersion { row.size } else { 0 };
        }
        self.entries.extend(rows);
        for (policy, is_due) in takers {
            let (keys, at_once) = self.takers.entry(policy).or_default();
            (*keys, *at_once) = (*keys + 1, *at_once + u64::from(is_due));
        }
    }

    pub fn conclude(&mut self) {
        self.entries.sort_by(|one, other| one.key.cmp(&other.key));
        self.warnings.extend(self.takers.iter().map(|(policy, (keys, at_once))| {
            let keys = plural(*keys, "key");
            format!("Policy {policy} has rules that can take {keys} of these again, {at_once} at once. Fix them before it runs.")
        }));
    }

    pub fn text(&self) -> String {
        if self.entries.is_empty() {
            return format!("There is nothing to restore in bucket {}.\n", self.bucket);
        }
        let mut shown: Vec<_> = self.entries.iter().collect();
        shown.sort_by_key(|row| row.action.min(Action::AddVersion));
        let rows = shown.iter().take(MAX_SHOWN).map(|row| {
            let written = row.written.map_or_else(|| "-".to_owned(), |time| format!("{time:.0}"));
            [row.key.clone(), written, output::bytes(row.size), row.message.clone()]
        });
        let mut text = table(["KEY", "WRITTEN", "SIZE", "ACTION"], rows);
        if shown.len() > MAX_SHOWN {
            text += &format!("and {} more; -o json shows all\n", shown.len() - MAX_SHOWN);
        }
        let (versions, bytes) = (plural(self.versions, "version"), output::bytes(self.bytes));
        let (removed, added) = (plural(self.markers_removed, "marker"), self.markers_added);
        text += &match self.applied {
            true => format!("\nBrought back {versions} ({bytes}), removed {removed} and added {added}.\n"),
            false => {
                format!("\nWith --yes, this brings back {versions} ({bytes}), removes {removed} and adds {added}.\n")
            }
        };
        text + &self.warnings.iter().map(|warning| format!("Warning: {}\n", printable(warning))).collect::<String>()
    }
}
