//! Makes the target bucket fit to take the source's histories, and carries settings and identities over.
//!
//! All of it is worked out afresh from the two stores each time. What is not carried is a finding.

mod documents;
mod identities;
mod lifecycle;
mod policy;
pub mod protection;

use futures::future::{OptionFuture, join};

pub use self::lifecycle::foresee as foresee_rules;
use super::{Job, Route, Stop, Task};
use crate::api::decommission::{BucketSetting, FindingName, Stage};
use crate::core::history::Versioning;
use crate::store::{self, Bucket, ErrorKind};

/// The two buckets, and what may be written to the target now.
#[derive(Clone, Copy)]
struct Fitting<'a> {
    task: &'a Task,
    source: &'a Bucket,
    /// `None` if it is yet to be created.
    target: Option<&'a Bucket>,
    writes: bool,
    /// What binds the clients' writes too: defaults and the quota. Any sooner, they would bind the bulk of the copies.
    is_due: bool,
}

impl Fitting<'_> {
    fn is_ours(&self, setting: BucketSetting) -> bool {
        self.task.tracker.read(|status| status.copied_config.contains(&setting))
    }

    /// From now on the target's follows the source's. It is stored first, or a crash would leave it as the target's own.
    async fn take(&self, setting: BucketSetting) -> Result<(), Stop> {
        if !self.is_ours(setting) {
            self.task.tracker.update(|status| status.copied_config.push(setting));
            self.task.tracker.save().await?;
        }
        Ok(())
    }

    /// Returns whether it has changed the target bucket's defaults.
    async fn settle(self) -> Result<bool, Stop> {
        let tracker = &self.task.tracker;
        let read = || join(policy::read_both(self), protection::defaults(self));
        // Identities can take long, and what was read before them could then be overwritten unseen.
        let early = OptionFuture::from(self.task.job.spec.identities.are_skipped().then(read));
        let (documents, early) = tokio::join!(biased; documents::carry(self), early);
        let (mut left, block) = documents?;
        let grants = identities::carry(self).await?;
        let (policies, defaults) = match early {
            Some(early) => early,
            None => read().await,
        };
        let lost = policy::carry(self, policies, grants, block, &mut left).await?;
        tracker.set(FindingName::BucketConfigNotCopied, None, &left);
        Ok(protection::carry(self, defaults, lost).await?)
    }
}

/// `None` for a refusal, which `note` is told of. A failure that may pass ends the step.
fn unless_refused<T>(result: store::Result<T>, note: impl FnOnce(String)) -> store::Result<Option<T>> {
    match result {
        Err(error) if error.is_transient() => Err(error),
        result => Ok(result.map_err(|error| note(error.to_string())).ok()),
    }
}

/// Gives what to expect of it: its name and its versioning.
pub async fn create_target(job: &Job, source: &Bucket) -> store::Result<Bucket> {
    let (store, name) = (&job.target, &job.status.target_name);
    match store.create_bucket(name, source.object_lock).await {
        // Preflight then finds a target with no lock, and stops for a person.
        Err(error) if source.object_lock && error.kind == ErrorKind::NotImplemented => {
            store.create_bucket(name, false).await?;
        }
        created => created?,
    }
    let mut target = Bucket { name: name.clone(), ..Bucket::default() };
    if source.versioning == Versioning::Enabled
        && source.excluded_prefixes.is_empty()
        && store.capabilities().has_versions
    {
        store.enable_versioning(&target).await?;
        target.versioning = Versioning::Enabled;
    }
    Ok(target)
}

/// Notes what will not be carried, and writes nothing.
pub async fn foresee(task: &Task, source: &Bucket, target: Option<&Bucket>) -> Result<(), Stop> {
    Box::pin(Fitting { task, source, target, writes: false, is_due: false }.settle()).await.map(drop)
}

fn fitting<'a>(Route { task, source, target, .. }: &'a Route<'_>) -> Fitting<'a> {
    let is_due = task.job.spec.stage >= Stage::Cutover && task.tracker.read(|status| status.last_pass.is_some());
    Fitting { task, source, target: Some(target), writes: true, is_due }
}

/// Only before cutover: after it, the target's settings are the clients' business.
pub async fn fit_target(route: &mut Route<'_>) -> Result<(), Stop> {
    let needs_versions = route.source.versioning != Versioning::Unversioned && route.to.capabilities().has_versions;
    if needs_versions && route.target.versioning != Versioning::Enabled {
        if route.source.versioning == Versioning::Suspended {
            fitting(route).take(BucketSetting::Versioning).await?;
        }
        route.to.enable_versioning(&route.target).await?;
        route.target = route.to.bucket(&route.target.name).await?;
    }
    if route.source.versioning == Versioning::Enabled && fitting(route).is_ours(BucketSetting::Versioning) {
        route.tracker.update(|status| status.copied_config.retain(|setting| *setting != BucketSetting::Versioning));
    }
    if catch_up(route).await? {
        route.target = route.to.bucket(&route.target.name).await?;
    }
    Ok(())
}

/// Carries what has changed since the step began. Returns whether that includes the target bucket's defaults.
pub async fn catch_up(route: &Route<'_>) -> Result<bool, Stop> {
    Box::pin(fitting(route).settle()).await
}

/// Once the source is empty: the settings under which the target could lose a copy that Drain has yet to verify.
pub async fn conclude(route: &Route<'_>) -> Result<(), Stop> {
    let (fitting, tracker) = (fitting(route), route.tracker);
    if fitting.is_ours(BucketSetting::Versioning) && route.task.job.spec.carries(BucketSetting::Versioning) {
        let note = |why| {
            tracker.note(
                FindingName::BucketConfigNotCopied,
                format!("Versioning: it is not suspended, as the source's was: {why}."),
            )
        };
        unless_refused(route.to.suspend_versioning(&route.target).await, note)?;
        tracker.update(|status| status.copied_config.retain(|setting| *setting != BucketSetting::Versioning));
    }
    lifecycle::arm(route).await
}
