//! Checks a move afresh and only reads: the target against the source, or against the report once the source is drained.

use std::collections::BTreeSet;

use serde::Serialize;

use super::bytes::{VersionBytes, same_bytes};
use super::moves::report::Report;
use super::moves::{KeyError, histories, read_attributes, target_history};
use crate::api::decommission::Verify;
use crate::core::history::{Entry, History, Retention};
use crate::core::migration::drain::find_copies;
use crate::core::migration::etag::{self, Proof};
use crate::core::migration::pairing::{Pairing, Terms};
use crate::core::migration::record::{Outcome, Record};
use crate::engine::concurrently;
use crate::engine::walk::{PAGES_AT_ONCE, Step, Walk};
use crate::store::{Bucket, Store};

/// Differences past this many are counted and not listed.
const MAX_LISTED: usize = 100;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Findings {
    /// Versions and markers compared.
    pub entries: u64,
    pub different_keys: u64,
    /// Versions that went with no copy, since clients had deleted or replaced it.
    pub accepted_versions: u64,
    pub differences: Vec<Difference>,
}

#[derive(Debug, Serialize)]
pub struct Difference {
    pub key: String,
    pub problem: String,
}

pub struct Comparison<'a> {
    pub from: &'a dyn Store,
    pub source: Bucket,
    pub to: &'a dyn Store,
    pub target: Bucket,
    pub terms: Terms,
    pub how: Verify,
    /// Told how many more entries have been compared.
    pub progress: &'a (dyn Fn(usize) + Sync),
}

/// How far the move has come, which decides what the two sides must share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extent {
    /// Every source entry has its copy.
    Draining,
    /// Every copy also has its source, and the same tags and locks.
    CutOver,
    /// The target is not yet the clients', so it holds nothing else in those keys.
    Copying,
}

/// What is wrong with a key, if anything.
type Verdict = Result<Option<String>, KeyError>;

impl Findings {
    fn add(&mut self, key: &str, entries: usize, verdict: Verdict) -> Result<(), KeyError> {
        self.entries += entries as u64;
        if let Some(problem) = verdict? {
            self.different_keys += 1;
            self.differences
                .extend((self.differences.len() < MAX_LISTED).then(|| Difference { key: key.to_owned(), problem }));
        }
        Ok(())
    }
}

impl Comparison<'_> {
    pub async fn with_source(&self, extent: Extent, findings: &mut Findings) -> Result<(), KeyError> {
        let sides =
            [(self.from, &self.source, self.to, &self.target), (self.to, &self.target, self.from, &self.source)];
        for (side, (store, bucket, other_store, other_bucket)) in
            sides.into_iter().enumerate().take(1 + usize::from(extent > Extent::Draining))
        {
            let mut walk = Walk::of_bucket();
            while !walk.is_done() {
                // Each page has one of the other side's beside it.
                let steps = walk.round(store, bucket, PAGES_AT_ONCE / 2).await?;
                let beside = concurrently(0..steps.len(), steps.len(), |at| {
                    let keys: Vec<_> = steps[at].histories.iter().map(|history| history.key.clone()).collect();
                    async move {
                        let hiding = if side == 0 { store.hiding_keys(bucket, &keys).await? } else { None };
                        Ok::<_, KeyError>((
                            histories(other_store, other_bucket, &keys).await?,
                            hiding.unwrap_or_default(),
                        ))
                    }
                });
                let beside = beside.await;
                for (Step { histories: listed, rest, .. }, beside) in steps.into_iter().zip(beside) {
                    let (listed, (others, hiding)) = (&listed, &beside?);
                    let verdicts = concurrently(0..listed.len(), self.to.concurrency(), |at| async move {
                        match side {
                            0 if hiding.contains(&listed[at].key) => {
                                Ok(Some("it hides the keys under it from the source's listings".into()))
                            }
                            0 => self.compare(listed[at].clone(), others[at].clone(), extent).await,
                            _ if others[at].entries.is_empty() => self.orphan(listed[at].clone()).await,
                            _ => Ok(None),
                        }
                    });
                    for (history, verdict) in listed.iter().zip(verdicts.await) {
                        findings.add(&history.key, if side == 0 { history.entries.len() } else { 0 }, verdict)?;
                    }
                    walk = rest;
                }
            }
        }
        findings.differences.sort_by(|one, other| one.key.cmp(&other.key));
        Ok(())
    }

    async fn compare(&self, mut source: History, mut target: History, extent: Extent) -> Verdict {
        let whole = extent > Extent::Draining;
        (self.progress)(source.entries.len());
        if target.entries.is_empty() && !source.entries.is_empty() {
            target = target_history(self.to, &self.target, &source).await?;
        }
        read_attributes(self.from, &self.source, &mut source, 0).await?;
        read_attributes(self.to, &self.target, &mut target, 0).await?;
        let pairing = Pairing::new(&source, &target, &[], &self.terms);
        let copies = find_copies(&pairing);
        for (entry, position) in source.entries.iter().zip(&copies) {
            let Some(copy) = position.map(|position| &target.entries[position]) else {
                let Some(position) = pairing.copy_of(entry) else {
                    return Ok(Some(format!("{} has no copy", entry.id)));
                };
                let what = self.terms.difference(&source.key, entry, &target.entries[position]);
                let what = what.as_deref().unwrap_or("order");
                return Ok(Some(format!("the copy of {} differs in its {what}", entry.id)));
            };
            if entry.is_marker() {
                continue;
            }
            let tags =
                |entry: &Entry| entry.attributes.as_ref().map(|own| self.terms.carried(&source.key, own).tags.clone());
            let version = VersionBytes { store: self.from, bucket: &self.source, key: &source.key, version: entry };
            let what = if whole && tags(entry) != tags(copy) {
                "tags"
            } else if whole && self.lacks_lock(entry, copy).await? {
                "lock"
            } else if !same_bytes(version, self.reader(&source.key, copy), self.how).await? {
                "bytes"
            } else {
                continue;
            };
            return Ok(Some(format!("the copy of {} differs in its {what}", entry.id)));
        }
        let is_spare = |(position, held): (usize, &Entry)| {
            !copies.contains(&Some(position))
                && !pairing.mirrored.contains(&position)
                && !pairing.foreign.contains(&position)
                && !held.is_marker()
        };
        if whole && target.entries.len() > source.entries.len() && target.entries.iter().enumerate().any(is_spare) {
            return Ok(Some("the target has a copy of a version that the source no longer has".into()));
        }
        let more = extent == Extent::Copying && target.entries.len() > source.entries.len();
        Ok(more.then(|| "the target has a version or marker that the source does not".into()))
    }

    /// A target without object lock is a finding that a person has accepted.
    async fn lacks_lock(&self, entry: &Entry, copy: &Entry) -> Result<bool, KeyError> {
        let (Some(own), Some(copied), true) = (&entry.attributes, &copy.attributes, self.target.object_lock) else {
            return Ok(false);
        };
        let retention = own.retention_at(self.to.now(&self.target.name).await?);
        // Stores round the date in different ways.
        let shorter = |own: Retention| {
            copied.retention.is_none_or(|kept| kept.mode != own.mode || kept.until.as_second() < own.until.as_second())
        };
        Ok((own.legal_hold && !copied.legal_hold) || retention.is_some_and(shorter))
    }

    async fn orphan(&self, mut target: History) -> Verdict {
        read_attributes(self.to, &self.target, &mut target, 0).await?;
        let orphaned = target.entries.iter().any(|held| self.terms.stamp(&target.key, held).is_some())
            && self.from.history(&self.source, &target.key).await?.entries.is_empty();
        Ok(orphaned.then(|| "the target has a copy of a key that the source no longer has".into()))
    }

    /// Every copy that the report records must be on the target as recorded, unless Drain accepted its loss.
    /// Returns how many objects of Cutover's records there were.
    pub async fn with_report(&self, report: &Report, findings: &mut Findings) -> Result<u64, KeyError> {
        let amendments = report.amendments().await?;
        let accepted = amendments.iter().filter(|record| record.outcome == Outcome::Accepted && !record.marker);
        findings.accepted_versions =
            accepted.map(|record| (&record.key, &record.version_id)).collect::<BTreeSet<_>>().len() as u64;
        let amended: BTreeSet<_> =
            amendments.iter().map(|record| (record.key.clone(), record.version_id.clone())).collect();
        let mut records: Vec<_> = amendments.into_iter().filter(|record| record.outcome == Outcome::Copied).collect();
        let mut number = 0;
        loop {
            let verdicts = concurrently(0..records.len(), self.to.concurrency(), |at| self.check(&records[at])).await;
            let mut last_different = None;
            for (record, verdict) in records.iter().zip(verdicts) {
                let verdict = verdict?.filter(|_| last_different.replace(&record.key) != Some(&record.key));
                findings.add(&record.key, 1, Ok(verdict))?;
            }
            records = report.copied(number).await?;
            if records.is_empty() {
                return Ok(number);
            }
            number += 1;
            records.retain(|record| !amended.contains(&(record.key.clone(), record.version_id.clone())));
        }
    }

    async fn check(&self, record: &Record) -> Verdict {
        (self.progress)(1);
        let (key, id) = (&record.key, record.target_version_id.as_deref().unwrap_or_default());
        let Some(copy) = self.to.entry(&self.target, key, id).await?.filter(|copy| copy.is_marker() == record.marker)
        else {
            return Ok(Some(format!("the copy of {} is gone", record.version_id)));
        };
        let differs =
            |what| Ok(Some(format!("the copy of {} differs from the report in its {what}", record.version_id)));
        let reader = self.reader(key, &copy);
        if record.marker {
            Ok(None)
        } else if (copy.size, Some(&copy.etag)) != (record.size, record.target_hash.as_ref()) {
            differs("size or ETag")
        } else if etag::shape(&copy.etag) != Proof::Nothing && !same_bytes(reader, reader, self.how).await? {
            differs("bytes")
        } else {
            Ok(None)
        }
    }

    fn reader<'b>(&'b self, key: &'b str, version: &'b Entry) -> VersionBytes<'b> {
        VersionBytes { store: self.to, bucket: &self.target, key, version }
    }
}
