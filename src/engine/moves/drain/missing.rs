//! Source entries that have no copy on a target that is the clients'. One that Cutover verified was deleted or replaced
//! there by a client, and may go. Drain first counts them all, since many at once look like a target that lost data.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use kube::ResourceExt;
use parking_lot::Mutex;

use super::source_check::SourceChecker;
use crate::api::Flavor;
use crate::api::blocker::{BlockerReason, Resolution};
use crate::api::decommission::{OnTargetChange, RecordState, SourceCheck, Tally};
use crate::core::history::{Entry, History};
use crate::core::migration::claim::{ALL_DAMAGED, DAMAGED_TAG, State};
use crate::core::migration::verified::Item;
use crate::engine::blockers::{Blockers, Failure};
use crate::engine::deleter::Absence;
use crate::engine::executor::tags_or_none;
use crate::engine::moves::step::bucket_failure;
use crate::engine::moves::{During, KeyError, Route, Stop};
use crate::store::ErrorKind;

/// Copies are missing in bulk from this many on, if they are also more than one in so many of the bucket's versions.
const BULK: [(i64, i64); 2] = [(10, 3), (1000, 20)];
/// Bounds memory. The rest are counted by the next step.
const MAX_COUNTED: usize = 250_000;
/// A Resume accepts what its blocker's message has said.
const IN_BULK: &str = "which is so many that it may have lost data";
const NO_RECORD: &str = "and this move has no record to show that they once had one";

/// A tag's value can have 256 characters.
const MAX_NAMED_BYTES: usize = 240;

pub fn is_bulk(vanished: i64, total: i64) -> bool {
    BULK.iter().any(|&(least, share)| vanished >= least && vanished * share > total)
}

fn names(damaged: &str, item: &str) -> bool {
    damaged == ALL_DAMAGED || damaged.contains(item)
}

fn question(message: String) -> Failure {
    bucket_failure(BlockerReason::TargetConflict, "missing", message)
}

/// What a pass of Drain removes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Nothing: it only checks.
    Inspect,
    /// The keys whose copies are all there. Those with a missing copy are counted, and stay.
    Drain,
    /// The keys that were counted, too.
    Release,
}

pub struct MissingCopies<'a> {
    route: &'a Route<'a>,
    pub checker: SourceChecker<'a>,
    /// The versions whose copies this pass has found gone without trace.
    pub vanished: AtomicI64,
    /// A helper has counted some as missing, so `counted` lacks them.
    pub is_counted_elsewhere: AtomicBool,
    /// The entries that this step has counted as missing. No other may go without a copy.
    counted: Mutex<BTreeSet<Item>>,
    /// The source's `DAMAGED_TAG`, once it has been read. Held while the tag is written.
    damaged: tokio::sync::Mutex<Option<String>>,
}

impl<'a> MissingCopies<'a> {
    pub fn new(route: &'a Route<'a>) -> Self {
        let (vanished, is_counted_elsewhere, counted, damaged) = Default::default();
        Self { route, checker: SourceChecker::new(route), vanished, is_counted_elsewhere, counted, damaged }
    }

    pub async fn absence(&self, source: &History, index: usize) -> Result<Absence, KeyError> {
        let (key, entry) = (&source.key, &source.entries[index]);
        let item = Item::of(key, entry).to_string();
        let known = |check: &SourceCheck| (check.record, check.exceptions.contains(&item));
        let (record, is_exception) =
            self.route.tracker.read(|status| status.source_check.as_ref().map(known)).unwrap_or_default();
        if is_exception || self.was_damaged(&item, entry).await? {
            return Ok(Absence::Late);
        }
        // It is a copy of what a client wrote to the target, or the target has got it since.
        let terms = &self.route.terms;
        if terms.switched.as_ref().is_some_and(|it| terms.stamp(key, entry).is_some() || it.was_carried(key, entry)) {
            return Ok(Absence::Verified);
        }
        if let Some(report) = &self.route.report
            && report.has_copy(key, entry).await.during(report.store(), "read the report", &entry.id)?
        {
            return Ok(Absence::Verified);
        }
        if !self.checker.is_old(entry) {
            // Once a move is Retained the source's policies run again.
            let may_be_ruled = entry.is_marker() && self.route.state == State::Done;
            let below = History { entries: source.entries[..index].to_vec(), ..History::empty(key, source.versioning) };
            let is_ruled = may_be_ruled
                && self.route.task.job.expiry.would_hide(&self.route.source, &below, entry.written_by()).await?;
            return Ok(if is_ruled { Absence::Ruled } else { Absence::Late });
        }
        Ok(match record {
            _ if self.checker.was_skipped(key) || self.has_whole_report().await? => Absence::Late,
            RecordState::Incomplete => Absence::Late,
            _ if self.may_have_been_hidden(key).await? => Absence::Late,
            RecordState::Holds => Absence::Verified,
            // With no true time of cutover, it may as well be a straggler's.
            RecordState::Unknown if !self.checker.knows_cutover() => Absence::Late,
            RecordState::Unknown => Absence::Unrecorded,
        })
    }

    /// A report that was set after cutover has none of Cutover's records.
    async fn has_whole_report(&self) -> Result<bool, KeyError> {
        let Some(report) = &self.route.report else { return Ok(false) };
        Ok(!report.copied(0).await.during(report.store(), "read the report", "")?.is_empty())
    }

    /// The entry's copy is damaged, so Cutover's word for it no longer counts: whoever deletes that copy wants a new one.
    pub async fn distrust(&self, key: &str, entry: &Entry) -> Result<(), KeyError> {
        if self.route.task.is_helper() {
            return Err(KeyError::Abort(self.route.task.give_back()));
        }
        let item = Item::of(key, entry).to_string();
        self.route.tracker.update(|status| {
            // Until the source is checked, only keys that Cutover skipped come here, and it has no word for them.
            // An empty check in status would pass for one that was made.
            if let Some(check) = status.source_check.as_mut().filter(|check| !check.exceptions.contains(&item)) {
                check.exceptions.push(item.clone());
            }
        });
        self.route.tracker.save().await?;
        // The blocker advises deleting the copy, so this must outlive the status.
        let (Route { from, source, .. }, mut known) = (self.route, self.damaged.lock().await);
        let mut tags = tags_or_none(*from, &source.name).await.during(*from, "read the bucket's tags", &entry.id)?;
        let named = tags.entry(DAMAGED_TAG.to_owned()).or_default();
        if names(named, &item) {
            return Ok(());
        }
        *named =
            if named.len() < MAX_NAMED_BYTES { format!("{named} {item}").trim().into() } else { ALL_DAMAGED.into() };
        *known = None;
        let written = from.put_bucket_tags(&source.name, &tags).await;
        self.route.task.context.common.in_doubt.heed(&written);
        match written {
            Err(error) if matches!(error.kind, ErrorKind::NotImplemented | ErrorKind::Rejected) => Ok(()),
            written => written.during(*from, "tag the bucket", &entry.id),
        }
    }

    async fn was_damaged(&self, item: &str, entry: &Entry) -> Result<bool, KeyError> {
        let (Route { from, source, .. }, mut known) = (self.route, self.damaged.lock().await);
        if known.is_none() {
            let tags = tags_or_none(*from, &source.name).await.during(*from, "read the bucket's tags", &entry.id);
            *known = Some(tags?.remove(DAMAGED_TAG).unwrap_or_default());
        }
        Ok(known.iter().any(|named| names(named, item)))
    }

    /// MinIO shows `a/b` only once Drain has removed `a`, whose copy then tells of it.
    async fn may_have_been_hidden(&self, key: &str) -> Result<bool, KeyError> {
        let above: Vec<_> = key.trim_end_matches('/').match_indices('/').map(|(at, _)| key[..at].to_owned()).collect();
        let Route { to, target, terms, .. } = self.route;
        if terms.source != Flavor::MinIO || above.is_empty() {
            return Ok(false);
        }
        let held = to.histories(target, &above).await.during(*to, "list this key's folders", "")?;
        Ok(held.iter().any(|history| !history.entries.is_empty() || self.checker.was_skipped(&history.key)))
    }

    /// Notes an entry as counted. Returns whether it may go: in a pass that releases, if the pass before counted it.
    pub fn count(&self, key: &str, entry: &Entry, mode: Mode) -> bool {
        let (mut counted, item) = (self.counted.lock(), Item::of(key, entry));
        if mode == Mode::Drain && counted.len() < MAX_COUNTED {
            counted.insert(item);
        }
        mode == Mode::Release && counted.contains(&item)
    }

    /// Whether too many copies have vanished.
    pub fn suspects_loss(&self) -> bool {
        let vanished = self.vanished.load(Ordering::Relaxed);
        let (total, accepted) = self.route.tracker.read(|status| {
            let total = status.progress.as_ref().map_or(0, |sum| sum.total_versions - sum.expired_versions);
            (total, status.missing_accepted)
        });
        !accepted && self.route.task.job.spec.on_target_change == OnTargetChange::Block && is_bulk(vanished, total)
    }

    /// Takes a person's Resume. Returns whether the question is still open.
    pub async fn is_asked(&self, blockers: &mut Blockers) -> Result<bool, Stop> {
        let name = blockers.name(&question(String::new()));
        let Some(blocker) = blockers.open().find(|blocker| blocker.name_any() == name) else { return Ok(false) };
        if blocker.resolution() != Resolution::Resume {
            return Ok(true);
        }
        let said = |words| blocker.status.as_ref().is_some_and(|status| status.message.contains(words));
        self.route.tracker.update(|status| {
            status.missing_accepted |= said(IN_BULK);
            status.unrecorded_accepted = said(NO_RECORD);
        });
        self.route.tracker.save().await?;
        blockers.resolve(&name).await?;
        Ok(false)
    }

    /// Opens the one blocker for the missing copies that a pass has counted, or closes it. Returns whether it is open.
    pub async fn ask(&self, tally: &Tally, blockers: &mut Blockers) -> Result<bool, Stop> {
        let (pool, tracker) = (self.route.to.name(), self.route.tracker);
        let vanished = self.vanished.load(Ordering::Relaxed);
        let in_bulk = (self.suspects_loss())
            .then(|| format!("The copies of at least {vanished} versions are gone from pool {pool}, {IN_BULK}."));
        let unrecorded = (tally.unrecorded_entries > 0 && tracker.read(|status| !status.unrecorded_accepted)).then(|| {
            let count = tally.unrecorded_entries;
            format!("At least {count} versions and markers from before cutover have no copy on pool {pool}, {NO_RECORD}.")
        });
        let found = in_bulk.into_iter().chain(unrecorded).collect::<Vec<_>>().join(" ");
        if found.is_empty() {
            blockers.resolve(&blockers.name(&question(String::new()))).await?;
            return Ok(false);
        }
        let message = format!(
            "{found} Drain has stopped and the source keeps them; `sluice verify` names them. If clients deleted or replaced \
             them, set resolution to Resume: they are then removed from the source too, and are on neither pool. If the \
             target lost them, restore it; the blocker then closes by itself. No answer writes to the target."
        );
        blockers.raise(question(message)).await?;
        Ok(true)
    }
}
