//! Makes the target bucket fit to take the source's histories, and carries bucket settings over.

mod policy;
mod protection;

use super::{Move, Stop, Task};
use crate::api::decommission::{BucketSetting, FindingName, Stage};
use crate::core::history::Versioning;
use crate::store::{self, Bucket, BucketConfig, ErrorKind};

impl Task {
    pub(super) async fn create_target(&self, source: &Bucket) -> Result<(), Stop> {
        let (store, name) = (&self.job.target, &self.job.status.target_name);
        match store.create_bucket(name, source.object_lock).await {
            // Preflight then finds a target with no lock, and stops for a person.
            Err(error) if source.object_lock && error.kind == ErrorKind::NotImplemented => {
                store.create_bucket(name, false).await?;
            }
            created => created?,
        }
        if source.versioning == Versioning::Enabled && source.excluded_prefixes.is_empty() {
            let target = store.bucket(name).await?;
            if target.versioning != Versioning::Enabled {
                store.enable_versioning(&target).await?;
            }
        }
        Ok(())
    }
}

impl Move<'_> {
    /// Only before cutover: after it, the target's settings are the clients' business.
    pub(super) async fn fit_target(&mut self) -> store::Result<()> {
        if self.source.versioning != Versioning::Unversioned && self.target.versioning != Versioning::Enabled {
            self.to().enable_versioning(&self.target).await?;
            self.target = self.to().bucket(&self.target.name).await?;
        }
        let mut left = Vec::new();
        for &setting in &self.task.job.spec.bucket_config {
            let copied = match setting {
                BucketSetting::Tags => self.copy_tags().await.map(|()| true),
                BucketSetting::Cors => self.copy_document(setting, BucketConfig::Cors).await,
                BucketSetting::Policy => self.copy_document(setting, BucketConfig::Policy).await,
            };
            match copied {
                Ok(true) => {}
                Ok(false) => left.push(format!("{setting:?}: the target has its own, which is left alone.")),
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => left.push(format!("{setting:?}: {error}.")),
            }
        }
        match left.is_empty() {
            true => self.task.forget(FindingName::BucketConfigNotCopied),
            false => self.task.note(FindingName::BucketConfigNotCopied, left.join(" ")),
        }
        // Defaults are for the clients' writes. Set any sooner, they would lock and encrypt the bulk of the copies.
        let due =
            self.task.job.spec.stage >= Stage::Cutover && self.task.tracker.read(|status| status.last_pass.is_some());
        if self.task.carry_protections(&self.source, &self.target, due).await? {
            self.target = self.to().bucket(&self.target.name).await?;
        }
        Ok(())
    }

    async fn copy_tags(&self) -> store::Result<()> {
        let mut tags = self.from().bucket_tags(&self.source.name).await?;
        // AWS keeps the aws: prefix for itself.
        tags.retain(|name, _| !name.starts_with("sluice.dev/") && !name.starts_with("aws:"));
        if tags.is_empty() {
            return Ok(());
        }
        let present = self.to().bucket_tags(&self.target.name).await?;
        tags.extend(present.clone());
        if tags != present {
            self.wrote(self.to().put_bucket_tags(&self.target.name, &tags).await)?;
        }
        Ok(())
    }

    /// Returns false if the target has a document of its own.
    async fn copy_document(&self, setting: BucketSetting, which: BucketConfig) -> store::Result<bool> {
        let Some(mut document) = self.from().bucket_config(&self.source.name, which).await? else { return Ok(true) };
        if which == BucketConfig::Policy {
            document = self.task.policy_for_target(&document).document;
        }
        let same =
            |present: &str| present == document || (which == BucketConfig::Policy && policy::same(present, &document));
        let tracker = &self.task.tracker;
        let present = self.to().bucket_config(&self.target.name, which).await?;
        if !tracker.read(|status| status.copied_config.contains(&setting)) {
            if let Some(present) = present {
                return Ok(same(&present));
            }
            tracker.update(|status| status.copied_config.push(setting));
        }
        if !present.as_deref().is_some_and(same) {
            self.to().put_bucket_config(&self.target.name, which, &document).await?;
        }
        Ok(true)
    }
}
