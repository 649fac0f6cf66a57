//! Makes the target bucket fit to take the source's histories, and carries bucket settings over.

mod policy;
pub mod protection;

use self::protection::policy_for_target;
use super::{Job, Route};
use crate::api::decommission::{BucketSetting, FindingName, Stage};
use crate::core::history::Versioning;
use crate::store::{self, Bucket, BucketConfig, ErrorKind};

pub async fn create_target(job: &Job, source: &Bucket) -> store::Result<()> {
    let (store, name) = (&job.target, &job.status.target_name);
    match store.create_bucket(name, source.object_lock).await {
        // Preflight then finds a target with no lock, and stops for a person.
        Err(error) if source.object_lock && error.kind == ErrorKind::NotImplemented => {
            store.create_bucket(name, false).await?;
        }
        created => created?,
    }
    if source.versioning == Versioning::Enabled
        && source.excluded_prefixes.is_empty()
        && store.capabilities().has_versions
    {
        let target = store.bucket(name).await?;
        if target.versioning != Versioning::Enabled {
            store.enable_versioning(&target).await?;
        }
    }
    Ok(())
}

/// Only before cutover: after it, the target's settings are the clients' business.
pub async fn fit_target(route: &mut Route<'_>) -> store::Result<()> {
    let needs_versions = route.source.versioning != Versioning::Unversioned && route.to.capabilities().has_versions;
    if needs_versions && route.target.versioning != Versioning::Enabled {
        route.to.enable_versioning(&route.target).await?;
        route.target = route.to.bucket(&route.target.name).await?;
    }
    let mut left = Vec::new();
    for &setting in &route.task.job.spec.bucket_config {
        let copied = match setting {
            BucketSetting::Tags => copy_tags(route).await.map(|()| true),
            BucketSetting::Cors => copy_document(route, setting, BucketConfig::Cors).await,
            BucketSetting::Policy => copy_document(route, setting, BucketConfig::Policy).await,
        };
        match copied {
            Ok(true) => {}
            Ok(false) => left.push(format!("{setting:?}: the target has its own, which is left alone.")),
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => left.push(format!("{setting:?}: {error}.")),
        }
    }
    match left.is_empty() {
        true => route.tracker.forget(FindingName::BucketConfigNotCopied),
        false => route.tracker.note(FindingName::BucketConfigNotCopied, left.join(" ")),
    }
    // Defaults are for the clients' writes. Set any sooner, they would lock and encrypt the bulk of the copies.
    let due = route.task.job.spec.stage >= Stage::Cutover && route.tracker.read(|status| status.last_pass.is_some());
    if protection::carry(route, due).await? {
        route.target = route.to.bucket(&route.target.name).await?;
    }
    Ok(())
}

async fn copy_tags(route: &Route<'_>) -> store::Result<()> {
    let mut tags = route.from.bucket_tags(&route.source.name).await?;
    // AWS keeps the aws: prefix for itself.
    tags.retain(|name, _| !name.starts_with("sluice.dev/") && !name.starts_with("aws:"));
    if tags.is_empty() {
        return Ok(());
    }
    let present = route.to.bucket_tags(&route.target.name).await?;
    tags.extend(present.clone());
    if tags != present {
        route.tracker.wrote(route.to.put_bucket_tags(&route.target.name, &tags).await)?;
    }
    Ok(())
}

/// Returns false if the target has a document of its own.
async fn copy_document(route: &Route<'_>, setting: BucketSetting, which: BucketConfig) -> store::Result<bool> {
    let Some(mut document) = route.from.bucket_config(&route.source.name, which).await? else { return Ok(true) };
    if which == BucketConfig::Policy {
        document = policy_for_target(&route.task.job, &document).document;
    }
    let same =
        |present: &str| present == document || (which == BucketConfig::Policy && policy::same(present, &document));
    let present = route.to.bucket_config(&route.target.name, which).await?;
    if !route.tracker.read(|status| status.copied_config.contains(&setting)) {
        if let Some(present) = present {
            return Ok(same(&present));
        }
        route.tracker.update(|status| status.copied_config.push(setting));
    }
    if !present.as_deref().is_some_and(same) {
        route.to.put_bucket_config(&route.target.name, which, &document).await?;
    }
    Ok(true)
}
