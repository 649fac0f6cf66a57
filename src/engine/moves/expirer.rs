//! Runs what the source's policies have due before a key is copied, and keeps the report's record of that.

use std::collections::BTreeSet;

use tokio::sync::OnceCell;

use super::{Job, KeyPair, Route, Task, histories};
use crate::core::history::{Entry, History};
use crate::core::migration::record::{self, Record};
use crate::engine::TaskError;
use crate::engine::expiry_first::DueEntry;

pub struct Expirer<'a> {
    route: &'a Route<'a>,
    prepared: OnceCell<()>,
}

impl<'a> Expirer<'a> {
    pub fn new(route: &'a Route<'a>) -> Self {
        Self { route, prepared: OnceCell::new() }
    }

    /// Once for each pass. It also reads whether the source's own ages are in stamps, which the copies then take over.
    pub async fn prepare(&self) -> Result<(), TaskError> {
        self.prepared.get_or_try_init(|| self.route.task.job.expiry.prepare(&self.route.source)).await.copied()
    }

    /// Runs what is due on the keys that the target has nothing of, and lists them again.
    pub async fn expire(&self, pairs: &mut [KeyPair]) -> Result<(), TaskError> {
        let Task { context, job: Job { expiry, .. }, tracker, .. } = self.route.task;
        self.prepare().await?;
        let has_policies = !context.fence.policies.is_empty();
        let new = pairs.iter().filter(|pair| has_policies && pair.is_new());
        let mut new: Vec<History> = new.map(|pair| pair.source.clone()).collect();
        if new.is_empty() {
            return Ok(());
        }
        new.sort_by(|a, b| a.key.cmp(&b.key));
        let due = expiry.due(&self.route.source, &new).await?;
        if due.is_empty() {
            return Ok(());
        }
        if self.route.task.is_helper() {
            return Err(self.route.task.give_back());
        }
        let records = |due: &[DueEntry]| -> Vec<Record> {
            let record =
                |due: &DueEntry| Record::new(record::Outcome::Expired, context.source, &due.key, &due.entry, None);
            let removed = due.iter().filter(|due| !due.hidden);
            removed.map(|due| Record { rule: Some(due.rule_id.clone()), ..record(due) }).collect()
        };
        let intended = records(&due);
        let report = self.route.report.as_ref().filter(|_| !intended.is_empty());
        if let Some(report) = report {
            self.finish_records().await?;
            report.intend(&intended).await?;
        }
        let expired = records(&expiry.expire(&self.route.source, &due, self.route).await?);
        tracker.count(|progress| {
            progress.expired_versions += expired.iter().filter(|record| !record.marker).count() as i64;
            progress.expired_bytes += expired.iter().map(|record| record.size.cast_signed()).sum::<i64>();
        });
        match report {
            Some(report) if expired.len() == intended.len() => report.fulfil(&intended, &expired).await?,
            // A racing write can stop the delete of a whole history after its older entries have gone.
            Some(_) => self.finish_records().await?,
            None => {}
        }
        let keys: Vec<String> = due.into_iter().map(|due| due.key).collect::<BTreeSet<_>>().into_iter().collect();
        let mut fresh = histories(self.route.from, &self.route.source, &keys).await?;
        for pair in pairs {
            if let Ok(index) = keys.binary_search(&pair.source.key) {
                pair.source = std::mem::take(&mut fresh[index]);
            }
        }
        Ok(())
    }

    /// Writes the records of an expiry that was cut short, for the entries that did go.
    pub async fn finish_records(&self) -> Result<(), TaskError> {
        let Some(report) = &self.route.report else { return Ok(()) };
        let intended = report.intended().await?;
        if intended.is_empty() {
            return Ok(());
        }
        let Route { from, source, .. } = self.route;
        let read = |index: usize| from.entry(source, &intended[index].key, &intended[index].version_id);
        let live = self.route.each(0..intended.len(), read).await;
        let mut expired = Vec::new();
        for (record, live) in intended.iter().zip(live) {
            let is_replaced = |live: Entry| {
                live.is_marker() != record.marker
                    || (live.is_null() && !live.etag.is_empty() && live.etag != record.hash)
            };
            if live?.is_none_or(is_replaced) {
                expired.push(record.clone());
            }
        }
        Ok(report.fulfil(&intended, &expired).await?)
    }
}
