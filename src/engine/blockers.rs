//! A task's blockers: opens them, applies quarantines, and hands over the answers that people gave.

use std::collections::BTreeMap;

use kube::ResourceExt;
use sha2::{Digest, Sha256};

use super::control::{Context, ControlError};
use crate::api::blocker::{BlockerReason, BlockerSpec, BlockerStatus, LifecycleBlocker, Phase, Resolution};
use crate::engine::audit::Act;

/// With the suffix, a name stays within the 63 characters of a label.
const MAX_STEM: usize = 50;

/// A failure that needs a person.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Failure {
    /// `raise` fills in `subject_ref` and `bucket`.
    pub spec: BlockerSpec,
    /// Tells apart failures whose specs are equal; usually empty.
    pub salt: String,
    /// What happened, and what to do.
    pub message: String,
    pub last_error: String,
}

impl LifecycleBlocker {
    pub fn phase(&self) -> Phase {
        self.status.as_ref().map(|status| status.phase).unwrap_or_default()
    }

    pub fn resolution(&self) -> Resolution {
        self.status.as_ref().map(|status| status.resolution).unwrap_or_default()
    }

    /// A replica that has lost the Lease must not write it: the next holder may have dealt with its cause.
    /// Only the news of a loss goes out all the same, since nobody else can find that again.
    pub fn needs_lease(&self) -> bool {
        self.spec.reason != BlockerReason::UndeleteOvertaken
    }

    /// Whether a person has asked for the work to be tried again.
    pub fn is_answered(&self) -> bool {
        matches!(
            (self.phase(), self.resolution()),
            (Phase::Open | Phase::Quarantined, Resolution::Retry | Resolution::Resume)
        )
    }
}

pub struct Blockers {
    context: Context,
    pool: String,
    bucket: String,
    known: BTreeMap<String, LifecycleBlocker>,
}

impl Blockers {
    pub fn new(context: &Context, pool: &str, bucket: &str) -> Self {
        Self { context: context.clone(), pool: pool.to_owned(), bucket: bucket.to_owned(), known: BTreeMap::new() }
    }

    /// Reads the blockers again. One that was deleted while unresolved comes back open.
    pub async fn refresh(&mut self) -> Result<(), ControlError> {
        let live = self.context.control.blockers(&self.context.subject).await?;
        let live: BTreeMap<_, _> = live.into_iter().map(|blocker| (blocker.name_any(), blocker)).collect();
        // The move may have acted on such an answer already. If not, it opens the blocker again itself.
        let spent =
            |blocker: &LifecycleBlocker| blocker.spec.reason == BlockerReason::PolicyChanged && blocker.is_answered();
        self.known.retain(|_, blocker| blocker.phase() != Phase::Resolved && !spent(blocker));
        let deleted: Vec<_> =
            self.unresolved().filter(|blocker| !live.contains_key(&blocker.name_any())).cloned().collect();
        self.known.extend(live);
        for old in deleted {
            let mut blocker = LifecycleBlocker::new(&old.name_any(), old.spec);
            blocker.status = old.status;
            self.write(blocker, reopen).await?;
        }
        for blocker in self.unresolved().cloned().collect::<Vec<_>>() {
            match (blocker.phase(), blocker.resolution()) {
                (Phase::Open, Resolution::Quarantine) => self.quarantine(blocker).await?,
                (Phase::Quarantined, Resolution::Pending) => self.write(blocker, reopen).await?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether an unresolved blocker has been deleted. One that came and went between two looks at the cache wakes nobody.
    pub async fn has_lost_one(&self) -> bool {
        if self.unresolved().next().is_none() {
            return false;
        }
        let Ok(live) = self.context.control.blockers(&self.context.subject).await else { return false };
        self.unresolved().any(|known| !live.iter().any(|blocker| blocker.name_any() == known.name_any()))
    }

    async fn quarantine(&mut self, blocker: LifecycleBlocker) -> Result<(), ControlError> {
        const NO_KEY: &str = "Quarantine sets one key aside, and this blocker names none. ";
        let Some(key) = blocker.spec.key.clone() else {
            return self
                .write(blocker, |status| {
                    status.resolution = Resolution::Pending;
                    status.message = format!("{NO_KEY}{}", status.message.trim_start_matches(NO_KEY));
                })
                .await;
        };
        // Audited first: a crash in between repeats the line, and never loses it.
        self.context.audit.record(&Act {
            audit: "Quarantine",
            source: self.context.source,
            resource: &self.context.resource(),
            pool: &self.pool,
            bucket: &self.bucket,
            key: Some(&key),
            version_id: blocker.spec.version_id.as_deref(),
            rule_id: blocker.spec.rule_id.as_deref(),
            reason: blocker.status.as_ref().map(|status| status.resolution_reason.as_str()),
            ..Act::default()
        });
        self.write(blocker, |status| status.phase = Phase::Quarantined).await
    }

    /// The open and the quarantined ones.
    pub fn unresolved(&self) -> impl Iterator<Item = &LifecycleBlocker> {
        self.known.values().filter(|blocker| blocker.phase() != Phase::Resolved)
    }

    /// The keys that have an unresolved blocker, which passes leave alone.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.unresolved().filter_map(|blocker| blocker.spec.key.as_deref())
    }

    pub fn open(&self) -> impl Iterator<Item = &LifecycleBlocker> {
        self.known.values().filter(|blocker| blocker.phase() == Phase::Open)
    }

    /// Whether a person has set the key aside, and not taken that back.
    pub fn is_quarantined(&self, key: &str) -> bool {
        self.known.values().any(|blocker| {
            blocker.phase() == Phase::Quarantined && !blocker.is_answered() && blocker.spec.key.as_deref() == Some(key)
        })
    }

    /// The blocker for this failure, in whatever phase.
    pub fn find(&self, failure: &Failure) -> Option<&LifecycleBlocker> {
        self.known.get(&self.name(failure))
    }

    /// One failure has one name, whichever replica meets it and however often.
    pub fn name(&self, failure: &Failure) -> String {
        let BlockerSpec { stream, reason, key, upload_id, filer, delay, policies, .. } = &failure.spec;
        let subject = &self.context.subject;
        let identity = serde_json::json!([
            subject.uid,
            self.bucket,
            stream,
            reason,
            key,
            upload_id,
            filer,
            delay,
            policies,
            failure.salt
        ]);
        let stem: String = subject.name.chars().take(MAX_STEM).collect();
        format!("{}-{}", stem.trim_end_matches(['-', '.']), hex::encode(&Sha256::digest(identity.to_string())[..4]))
    }

    /// Opens the failure's blocker. If it is there already, the attempt that a person asked for has failed.
    pub async fn raise(&mut self, failure: Failure) -> Result<String, ControlError> {
        let (name, now) = (self.name(&failure), self.context.control.now());
        let Failure { mut spec, message, last_error, .. } = failure;
        spec.subject_ref = self.context.subject.clone();
        spec.bucket = self.bucket.clone();
        let blocker = self.known.get(&name).cloned().unwrap_or_else(|| LifecycleBlocker::new(&name, spec));
        if blocker.status.is_some() && blocker.phase() != Phase::Resolved && !blocker.is_answered() {
            return Ok(name);
        }
        let retried = blocker.is_answered();
        self.write(blocker, |status| {
            reopen(status);
            status.retry_count = status.retry_count.saturating_add(retried.into());
            status.message = message;
            status.last_error = last_error;
            status.first_seen_time.get_or_insert(now);
            status.last_retry_time = Some(now);
        })
        .await?;
        Ok(name)
    }

    /// For an open blocker whose cause has changed while it waits.
    pub async fn reword(&mut self, failure: Failure) -> Result<(), ControlError> {
        let is_stale = |blocker: &&LifecycleBlocker| blocker.status.iter().any(|old| old.message != failure.message);
        let Some(blocker) = self.find(&failure).filter(is_stale).cloned() else { return Ok(()) };
        self.write(blocker, |status| status.message = failure.message).await
    }

    /// Answers a Retry that failed in a way that opens no blocker of its own.
    pub async fn retry_failed(&mut self, name: &str, last_error: &str) -> Result<(), ControlError> {
        let Some(blocker) = self.known.get(name).cloned() else { return Ok(()) };
        let now = self.context.control.now();
        self.write(blocker, |status| {
            reopen(status);
            status.retry_count = status.retry_count.saturating_add(1);
            status.last_error = last_error.to_owned();
            status.last_retry_time = Some(now);
        })
        .await
    }

    pub async fn resolve(&mut self, name: &str) -> Result<(), ControlError> {
        let Some(blocker) = self.known.get(name).filter(|blocker| blocker.phase() != Phase::Resolved).cloned() else {
            return Ok(());
        };
        let now = self.context.control.now();
        self.write(blocker, |status| {
            status.phase = Phase::Resolved;
            status.resolved_time = Some(now);
        })
        .await
    }

    /// Resolves the open blockers of this kind, apart from `except`: what they asked about has passed.
    pub async fn supersede(&mut self, reason: BlockerReason, except: Option<&str>) -> Result<(), ControlError> {
        let names: Vec<_> =
            self.open().filter(|blocker| blocker.spec.reason == reason).map(ResourceExt::name_any).collect();
        for name in names.iter().filter(|name| Some(name.as_str()) != except) {
            self.resolve(name).await?;
        }
        Ok(())
    }

    async fn write(
        &mut self,
        mut blocker: LifecycleBlocker,
        edit: impl FnOnce(&mut BlockerStatus),
    ) -> Result<(), ControlError> {
        edit(blocker.status.get_or_insert_default());
        let stored = self.context.control.write_blocker(&blocker).await?;
        self.known.insert(stored.name_any(), stored);
        Ok(())
    }
}

fn reopen(status: &mut BlockerStatus) {
    status.phase = Phase::Open;
    status.resolution = Resolution::Pending;
    status.resolution_reason.clear();
    status.resolved_time = None;
}
