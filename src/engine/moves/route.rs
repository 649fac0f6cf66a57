//! The two buckets as a step found and claimed them, where their report goes, and their task. Every part reads it.

use jiff::Timestamp;
use tokio::sync::OnceCell;

use super::pair::with_unlisted_copies;
use super::report::Report;
use super::{During, KeyError, KeyPair, Task, Tracker};
use crate::api::blocker::BlockerReason;
use crate::api::decommission::{BucketStatus, DecommissionSpec, FindingName};
use crate::core::access::acl;
use crate::core::history::{Doubt, Entry};
use crate::core::migration::claim::{Side, State};
use crate::core::migration::encryption::DefaultEncryption;
use crate::core::migration::pairing::{Pairing, Switched, Terms};
use crate::core::migration::sync::{self, Conflict, SyncPlan};
use crate::core::migration::verified::CutoverRecord;
use crate::engine::bytes::VersionBytes;
use crate::engine::concurrently_within;
use crate::store::{self, Bucket, Store};

pub struct Route<'a> {
    pub task: &'a Task,
    pub tracker: &'a Tracker,
    pub from: &'a dyn Store,
    pub to: &'a dyn Store,
    pub source: Bucket,
    pub target: Bucket,
    pub report: Option<Report>,
    pub state: State,
    pub terms: Terms,
    /// The buckets' own lifecycle configurations.
    pub native_rules: [Option<String>; 2],
    /// The target bucket's, read when the first encrypted version is copied.
    pub default_encryption: OnceCell<DefaultEncryption>,
    /// Read when the first version is copied.
    pub acl_terms: OnceCell<Option<acl::Terms>>,
}

/// What is fixed for every key of the move `id` from one bucket to another.
pub fn terms(
    id: &str,
    (from, source): (&dyn Store, &Bucket),
    (to, target): (&dyn Store, &Bucket),
    spec: &DecommissionSpec,
    status: &BucketStatus,
) -> Terms {
    let (from, to) = (from.capabilities(), to.capabilities());
    let listed = spec.accept_findings.iter().map(|accepted| accepted.name);
    let listed = listed.filter(|name| spec.accepts(*name, &status.name));
    Terms {
        move_id: id.to_owned(),
        source: from.flavor,
        target: to.flavor,
        keeps_identity: to.keeps_identity,
        repeats_markers: to.repeats_markers,
        types_drift: from.types_drift_in(source) || to.types_drift_in(target),
        accepted: listed.chain(status.accepted_findings.iter().copied()).collect(),
        adopted_time: status.adopted_time,
        cutover_time: status.cutover_time,
        newest_verified: status.verified.as_deref().and_then(CutoverRecord::parse).map(|record| record.newest()),
        switched: (status.switch.as_ref().filter(|_| status.has_switched()))
            .map(|switch| Switched { carried: switch.carried_uploads.clone(), ..Switched::default() }),
    }
}

impl<'a> Route<'a> {
    /// From the source to the target, for the move `id`.
    pub fn new(
        task: &'a Task,
        (id, state): (&str, State),
        [source, target]: [Bucket; 2],
        native_rules: [Option<String>; 2],
        report: Option<Report>,
    ) -> Self {
        let (Task { job, tracker, .. }, (default_encryption, acl_terms)) = (task, Default::default());
        let (from, to) = (job.source.as_ref(), job.target.as_ref());
        let terms = tracker.read(|status| terms(id, (from, &source), (to, &target), &job.spec, status));
        Self {
            task,
            tracker,
            from,
            to,
            source,
            target,
            report,
            state,
            terms,
            native_rules,
            default_encryption,
            acl_terms,
        }
    }

    /// Whether `to` is not the clients'.
    pub fn is_before_cutover(&self) -> bool {
        (self.state == State::Copying) != self.terms.is_reversed()
    }

    /// The move's own route, as it goes from this side to the other while a gateway has the clients. It has no report.
    pub fn leading_from(&self, side: Side, switched: Option<Switched>) -> Self {
        let mut ends = [(self.from, &self.source), (self.to, &self.target)];
        if side == Side::Target {
            ends.reverse();
        }
        let (&Self { task, tracker, state, .. }, [(from, source), (to, target)]) = (self, ends);
        let mut terms = tracker.read(|status| terms(&self.terms.move_id, ends[0], ends[1], &task.job.spec, status));
        (terms.cutover_time, terms.newest_verified) = (None, None);
        if let Some(switched) = switched {
            // These speak of a target that no client had used.
            terms.accepted.retain(|finding| *finding != FindingName::TargetDiffers);
            (terms.adopted_time, terms.switched) =
                (None, Some(Switched { is_reversed: side == Side::Target, ..switched }));
        }
        let buckets = [source.clone(), target.clone()];
        Self {
            from,
            to,
            terms,
            ..Self::new(task, (&self.terms.move_id, state), buckets, self.native_rules.clone(), None)
        }
    }

    pub fn accepts(&self, finding: FindingName) -> bool {
        self.terms.accepted.contains(&finding)
    }

    pub async fn source_now(&self) -> store::Result<Timestamp> {
        self.from.now(&self.source.name).await
    }

    pub async fn target_now(&self) -> store::Result<Timestamp> {
        self.to.now(&self.target.name).await
    }

    pub fn source_bytes<'v>(&'v self, key: &'v str, version: &'v Entry) -> VersionBytes<'v> {
        VersionBytes { store: self.from, bucket: &self.source, key, version }
    }

    pub fn target_bytes<'v>(&'v self, key: &'v str, version: &'v Entry) -> VersionBytes<'v> {
        VersionBytes { store: self.to, bucket: &self.target, key, version }
    }

    pub fn concurrency(&self) -> usize {
        self.from.concurrency().max(self.to.concurrency())
    }

    /// Runs `work` on as many items at once as the pools allow, and gives the results in order.
    pub async fn each<I, T, F: Future<Output = T>>(
        &self,
        items: impl IntoIterator<Item = I>,
        work: impl Fn(I) -> F,
    ) -> Vec<T> {
        concurrently_within(items, || self.concurrency(), work).await
    }

    /// Asks both pools for this one key.
    pub async fn read_pair(&self, key: &str) -> Result<KeyPair, KeyError> {
        let source = self.from.history(&self.source, key).await.during(self.from, "list this key", "")?;
        let listed = self.to.history(&self.target, key).await.during(self.to, "list this key", "")?;
        let is_unlisted = listed.doubt == Some(Doubt::Unlisted);
        let target = with_unlisted_copies(self.to, &self.target, &source, listed).await?;
        Ok(KeyPair { exact: true, is_unlisted, ..KeyPair::listed(source, target) })
    }

    pub fn pairing<'p>(&'p self, pair: &'p KeyPair) -> Pairing<'p> {
        Pairing::new(&pair.source, &pair.target, &pair.equal, &self.terms)
    }

    /// Before cutover: what the target needs, to equal the source. `now` is the target's time.
    pub fn plan(&self, pairing: &Pairing<'_>, now: Timestamp) -> Result<SyncPlan, KeyError> {
        let pool = self.to.name();
        sync::plan(pairing, now).map_err(|conflict| match conflict {
            Conflict::ForeignWrite(id) => KeyError::blocked(
                BlockerReason::TargetConflict,
                &id,
                format!(
                    "Pool {pool} holds version {id:?} of this key, which this move did not write and whose bytes the source \
                     does not have. Neither side is touched. Save that version if you need it and delete it from the target; \
                     the blocker then closes by itself. To have the source replace all such versions for good, list \
                     TargetDiffers in spec.acceptFindings. Resume and Retry only look again."
                ),
            ),
            Conflict::CannotHold => KeyError::blocked(
                BlockerReason::Rejected,
                "",
                format!(
                    "Pool {pool} keeps only one version of this key, and the source has a history. \
                     Let the target version the key if it can, or delete all of it but a current version from the source, \
                     then set resolution to Retry. Until then the target may hold an older copy, which clients would read."
                ),
            ),
        })
    }
}
