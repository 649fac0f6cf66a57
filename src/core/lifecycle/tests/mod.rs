//! Builders for the tests. Histories are written oldest first, as in `v1 M v2`; `M` is a marker.

mod compile;
mod forecast;
mod properties;
mod retention;
mod safeties;
mod semantics;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::*;
use crate::api::policy::PolicySpec;
use crate::core::history::{Attributes, Entry, EntryKind, History, Retention, RetentionMode, Versioning};

const WRITTEN: &str = "2027-01-15T10:30:00Z";
const LATER: &str = "2028-01-01T00:00:00Z";

pub fn time(text: &str) -> Timestamp {
    text.parse().unwrap()
}

/// Takes the spec's fields beside the pool and the bucket, as YAML.
pub fn spec(fields: &str) -> PolicySpec {
    serde_yaml::from_str(&format!("{{poolRef: {{name: pool}}, bucket: bucket, {fields}}}")).unwrap()
}

pub fn policy(fields: &str) -> Policy {
    Policy::compile(&spec(fields)).unwrap()
}

/// One rule with these actions, for the whole bucket.
pub fn rule(actions: &str) -> Policy {
    filtered("prefix: ''", actions)
}

fn filtered(filter: &str, actions: &str) -> Policy {
    policy(&format!("rules: [{{id: r, filter: {{{filter}}}, {actions}}}]"))
}

/// Every entry is written at `WRITTEN`. Versions hold one byte, and their attributes are read.
pub fn history(shape: &str) -> History {
    let entry = |(index, name)| {
        let entry = Entry { time: time(WRITTEN), ..Entry::default() };
        match name {
            "M" => Entry { id: format!("M{index}"), kind: EntryKind::Marker, ..entry },
            _ => Entry { id: name.to_owned(), size: 1, attributes: Some(Arc::default()), ..entry },
        }
    };
    let entries = shape.split_whitespace().enumerate().map(entry).collect();
    History { entries, ..History::empty("key", Versioning::Enabled) }
}

impl History {
    fn named(self, key: &str) -> Self {
        Self { key: key.to_owned(), ..self }
    }

    fn under(self, versioning: Versioning) -> Self {
        Self { versioning, ..self }
    }

    fn with(mut self, index: usize, change: impl FnOnce(&mut Entry)) -> Self {
        change(&mut self.entries[index]);
        self
    }

    fn written(self, index: usize, at: &str) -> Self {
        self.with(index, |entry| entry.time = time(at))
    }

    fn carrying(self, index: usize, change: impl FnOnce(&mut Attributes)) -> Self {
        self.with(index, |entry| change(Arc::make_mut(entry.attributes.get_or_insert_default())))
    }

    fn tagged(self, index: usize, name: &str, value: &str) -> Self {
        self.carrying(index, |attributes| attributes.tags.extend([(name.to_owned(), value.to_owned())]))
    }

    fn retained(self, index: usize, until: &str) -> Self {
        let retention = Retention { mode: RetentionMode::Governance, until: time(until) };
        self.carrying(index, |attributes| attributes.retention = Some(retention))
    }

    fn unread(mut self) -> Self {
        self.entries.iter_mut().for_each(|entry| entry.attributes = None);
        self
    }
}

impl Circumstances<'_> {
    /// Assumes nothing about the bucket.
    pub fn at(now: Timestamp) -> Self {
        Self { now, read_ahead: Duration::ZERO, object_lock: true, replicates: true, newest: None }
    }
}

impl Verdict {
    pub fn held_by_lock(&self) -> usize {
        self.stays.iter().filter(|stay| matches!(stay.why, Why::Locked { .. })).count()
    }

    pub fn held_by_replication(&self) -> usize {
        self.stays.iter().filter(|stay| matches!(stay.why, Why::ReplicationOwed { .. })).count()
    }
}

impl Action {
    pub fn is_permanent(&self) -> bool {
        !self.removed().is_empty()
    }
}

fn judge(policy: &Policy, history: &History, now: &str) -> Verdict {
    policy.evaluate(history, &Circumstances::at(time(now)))
}

fn shape(history: &History) -> String {
    let names: Vec<_> = history.entries.iter().map(|entry| if entry.is_marker() { "M" } else { &entry.id }).collect();
    names.join(" ")
}

/// The shape after one pass.
fn after(policy: &Policy, history: &History, now: &str) -> String {
    shape(&judge(policy, history, now).applied_to(history, time(now)))
}

/// When the history's first action falls due, checked from both sides of that moment.
fn first_due(policy: &Policy, history: &History) -> String {
    let at = |now| policy.evaluate(history, &Circumstances::at(now));
    let due = at(history.current().unwrap().time).next_due.unwrap();
    assert_eq!(at(due - jiff::SignedDuration::from_nanos(1)).actions, []);
    assert_ne!(at(due).actions, []);
    due.to_string()
}
