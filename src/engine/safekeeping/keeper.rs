//! An executor in front of another. It passes on only the orders whose versions are archived and whose records are stored.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use jiff::Timestamp;

use super::archive::{self, Archive, RECORDS};
use super::{CopyError, Place, Places, Shelf, logbook};
use crate::api::reason::Reason;
use crate::core::undo::{ArchivedCopy, Ending, FORMAT, Fate, KeptAttributes, Record};
use crate::engine::bytes::VersionBytes;
use crate::engine::concurrently;
use crate::engine::deleter::Principal;
use crate::engine::executor::{Batch, Doomed, Executed, Executor, Interruption, Local, Marks, Noop, Outcome};
use crate::engine::in_doubt::InDoubtWrites;
use crate::store::{ErrorKind, StoreError};

const MAX_RECORDS: usize = 10_000;
const FEEDS_ITSELF: &str =
    "it has come out of the policy's own archive or audit log, which the rule would feed into itself";

type Outcomes = [Option<Outcome>];
/// By key, id and time.
type Copies = BTreeMap<(String, String, Timestamp), (ArchivedCopy, KeptAttributes)>;

pub struct Keeper {
    pub places: Places,
    /// The policy's.
    pub name: String,
    pub generation: i64,
    /// It judges the orders, and sends no delete.
    pub judge: Local,
    pub executor: Box<dyn Executor>,
}

#[async_trait]
impl Executor for Keeper {
    async fn execute(&self, batch: Batch<'_>) -> Executed {
        let mut outcomes = vec![None; batch.orders.len()];
        let interruption = self.run(batch, &mut outcomes).await.err();
        Executed::new(outcomes, interruption)
    }
}

fn unavailable(reason: Reason, place: &Place, error: StoreError) -> Interruption {
    match error.kind {
        ErrorKind::Cancelled => error.into(),
        _ => Interruption::Unkept(reason, place.locate(error)),
    }
}

/// A move that has the bucket would not carry what is written to it now.
async fn open(place: Option<&Place>, reason: Reason) -> Result<Option<Shelf<'_>>, Interruption> {
    let Some(place) = place else { return Ok(None) };
    let opening = async {
        let shelf = place.open().await?;
        match Marks::read(shelf.pool.as_ref(), &place.bucket).await?.holder {
            Some(name) => Err(StoreError::new(ErrorKind::Unavailable, format!("move {name} holds it"))),
            None => Ok(Some(shelf)),
        }
    };
    opening.await.map_err(|error| unavailable(reason, place, error))
}

fn identity(batch: Batch<'_>, doomed: &Doomed) -> Option<(String, String, Timestamp)> {
    let version = doomed.destroyed_version()?;
    Some((batch.orders[doomed.order].key.clone(), version.id.clone(), version.time))
}

/// Takes all the orders of these keys out: a marker that went without the version below it would bring that back.
fn withhold(batch: Batch<'_>, keys: &BTreeSet<&String>, outcomes: &mut Outcomes) {
    for (_, outcome) in batch.orders.iter().zip(outcomes).filter(|(order, _)| keys.contains(&order.key)) {
        outcome.get_or_insert(Outcome::NoopResolved(Noop::Changed));
    }
}

impl Keeper {
    async fn run(&self, batch: Batch<'_>, outcomes: &mut Outcomes) -> Result<(), Interruption> {
        let mut doomed = self.judge.preview(batch, outcomes).await?;
        let is_own = |key: &str| self.places.archive.iter().chain(&self.places.audit_log).any(|place| place.holds(key));
        for own in doomed.extract_if(.., |it| is_own(&batch.orders[it.order].key)) {
            outcomes[own.order] = Some(Outcome::refused(FEEDS_ITSELF));
        }
        if doomed.is_empty() {
            return Ok(());
        }
        let shelf = open(self.places.archive.as_ref(), Reason::ArchiveUnavailable).await?;
        let log = open(self.places.audit_log.as_ref(), Reason::AuditLogUnavailable).await?;
        let principal = Principal { in_doubt: InDoubtWrites::default(), ..self.judge.principal.clone() };
        let archive = shelf.map(|shelf| Archive {
            shelf,
            policy: &self.name,
            keep_for: self.places.keep_for,
            principal,
            fence: batch.fence,
        });
        let mut copies = Copies::new();
        if let Some(archive) = archive.as_ref().filter(|_| doomed.iter().any(|it| it.destroyed_version().is_some())) {
            copies = self.copy(archive, batch, &doomed, outcomes).await?;
            // Copying takes long, and an order for a whole history takes whatever that holds when it is sent.
            doomed = self.judge.preview(batch, outcomes).await?;
            let is_bare = |it: &&Doomed| identity(batch, it).is_some_and(|version| !copies.contains_key(&version));
            withhold(batch, &doomed.iter().filter(is_bare).map(|it| &batch.orders[it.order].key).collect(), outcomes);
            doomed.retain(|it| outcomes[it.order].is_none());
        }
        if doomed.is_empty() {
            return Ok(());
        }

        // The executor checks again. This keeps most batches that a change stops out of the records.
        batch.fence.check_fence().await?;
        let now = self.judge.store.now(&batch.bucket.name).await?;
        let mut books = Vec::new();
        let (hidings, removals): (Vec<_>, Vec<_>) = doomed.iter().partition(|it| it.act == "AddMarker");
        // Only its record tells a rule's marker from a client's, and the version below can be archived at any later time.
        for (doomed, keep_for) in [(removals, self.places.keep_for), (hidings, None)] {
            let in_archive = (archive.as_ref().map(|it| &it.shelf), archive::folder(RECORDS, &self.name, keep_for));
            for doomed in doomed.chunks(MAX_RECORDS) {
                let mut records: Vec<_> = doomed.iter().map(|it| self.record(batch, it, now, &copies)).collect();
                for ((shelf, folder), reason) in [
                    (in_archive.clone(), Reason::ArchiveUnavailable),
                    ((log.as_ref(), logbook::AUDIT.to_owned()), Reason::AuditLogUnavailable),
                ] {
                    if let Some(shelf) = shelf {
                        let name = logbook::append(shelf, &folder, &records).await;
                        books.push((
                            shelf,
                            name.map_err(|error| unavailable(reason, shelf.place, error))?,
                            doomed.to_vec(),
                        ));
                    }
                    // More people may read a log than an archive.
                    records.iter_mut().for_each(|record| record.attributes = None);
                }
            }
        }

        let passed: BTreeSet<_> = doomed.iter().map(|it| it.order).collect();
        let orders: Vec<_> = passed.iter().map(|order| batch.orders[*order].clone()).collect();
        let executed = self.executor.execute(Batch { orders: &orders, ..batch }).await;
        passed.into_iter().zip(executed.outcomes).for_each(|(order, outcome)| outcomes[order] = Some(outcome));
        if let Ok(time) = self.judge.store.now(&batch.bucket.name).await {
            for (shelf, name, doomed) in books {
                let ending = |doomed: &Doomed| Ending {
                    time,
                    key: batch.orders[doomed.order].key.clone(),
                    version_id: doomed.entry.as_ref().map(|entry| entry.id.clone()),
                    outcome: fate(doomed, outcomes),
                };
                let endings: Vec<_> = doomed.into_iter().map(ending).collect();
                if let Err(error) = logbook::end(shelf, &name, &endings).await {
                    tracing::warn!(%error, name, "cannot store the outcomes of a batch, which stays unconfirmed");
                }
            }
        }
        executed.interruption.map_or(Ok(()), Err)
    }

    async fn copy(
        &self,
        archive: &Archive<'_>,
        batch: Batch<'_>,
        doomed: &[Doomed],
        outcomes: &mut Outcomes,
    ) -> Result<Copies, Interruption> {
        let (store, bucket) = (self.judge.store.as_ref(), batch.bucket);
        let versions: Vec<_> = doomed.iter().filter_map(|it| Some((it, it.destroyed_version()?))).collect();
        let at_once = store.concurrency().min(archive.shelf.pool.concurrency());
        let kept = concurrently(0..versions.len(), at_once, |index| {
            let (Doomed { order, .. }, version) = versions[index];
            archive.keep(VersionBytes { store, bucket, key: &batch.orders[*order].key, version })
        });
        let (mut copies, mut failed) = (Copies::new(), BTreeSet::new());
        let kept = kept.await;
        let is_up = kept.iter().any(Result::is_ok);
        for (result, (doomed, _)) in kept.into_iter().zip(&versions) {
            let error = match result {
                Ok(copy) => {
                    copies.extend(identity(batch, doomed).map(|version| (version, copy)));
                    continue;
                }
                Err(error) => error,
            };
            let why = format!("it is not archived: {error}");
            outcomes[doomed.order] = Some(match error {
                CopyError::Source(error) if error.kind == ErrorKind::Cancelled => return Err(error.into()),
                CopyError::Source(error) if error.kind == ErrorKind::NotFound => Outcome::NoopResolved(Noop::Changed),
                CopyError::Source(error) => Outcome::from(&StoreError { detail: why, ..error }),
                CopyError::Destination(StoreError { kind: ErrorKind::BadDigest | ErrorKind::NotFound, .. })
                | CopyError::Spoilt(_) => Outcome::RetryLater(why),
                CopyError::Destination(StoreError {
                    kind: ErrorKind::Rejected | ErrorKind::EncryptionUnavailable,
                    ..
                })
                | CopyError::Impossible(_) => Outcome::refused(why),
                CopyError::Destination(error) if is_up && error.is_transient() => Outcome::RetryLater(why),
                CopyError::Destination(error) if is_up && error.kind == ErrorKind::AccessDenied => {
                    Outcome::refused(why)
                }
                CopyError::Destination(error) => {
                    return Err(unavailable(Reason::ArchiveUnavailable, archive.shelf.place, error));
                }
            });
            failed.insert(&batch.orders[doomed.order].key);
        }
        withhold(batch, &failed, outcomes);
        Ok(copies)
    }

    fn record(&self, batch: Batch<'_>, doomed: &Doomed, time: Timestamp, copies: &Copies) -> Record {
        let (copy, attributes) = identity(batch, doomed).and_then(|version| copies.get(&version)).cloned().unzip();
        let record = Record {
            format: FORMAT,
            time,
            act: doomed.act.to_owned(),
            resource: self.judge.principal.resource.clone(),
            generation: self.generation,
            rule_id: doomed.rule_id.clone(),
            pool: self.judge.store.name().to_owned(),
            bucket: batch.bucket.name.clone(),
            key: batch.orders[doomed.order].key.clone(),
            upload_id: doomed.upload_id.clone(),
            copy,
            attributes,
            ..Record::default()
        };
        doomed.entry.iter().fold(record, Record::about)
    }
}

fn fate(doomed: &Doomed, outcomes: &Outcomes) -> Fate {
    // A version that an undelete overtook can be gone under that outcome too.
    let may_be_overtaken = doomed.destroyed_version().is_some() && doomed.act == "DeleteVersion";
    match outcomes[doomed.order] {
        Some(Outcome::Done | Outcome::Overtaken(_)) => Fate::Done,
        // An order for a whole history can be carried out in part.
        _ if doomed.act == "DeleteAllVersions" => Fate::Unconfirmed,
        Some(Outcome::NoopResolved(Noop::Changed)) if may_be_overtaken => Fate::Unconfirmed,
        None | Some(Outcome::RetryLater(_)) => Fate::Unconfirmed,
        Some(_) => Fate::Skipped,
    }
}
