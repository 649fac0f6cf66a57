//! The target's bucket policy: the source's in the target's form, or the target's own, and the rights of copied keys.

use serde_json::Value;

use super::documents::{Blocked, check_privacy};
use super::identities::Grants;
use super::{Fitting, unless_refused};
use crate::api::Flavor;
use crate::api::decommission::{BucketSetting, FindingName};
use crate::core::access::bucket_policy::{self, BucketPolicy, Translation, is_public, lets_anyone_write, same};
use crate::core::access::grants::Place;
use crate::engine::moves::Stop;
use crate::store::{self, Bucket, BucketConfig, ErrorKind, Store, StoreError};

impl<'a> Fitting<'a> {
    pub(super) fn place(&self) -> Place<'a> {
        let (job, object_lock) = (&self.task.job, self.target.unwrap_or(self.source).object_lock);
        Place { store: job.target.capabilities().flavor, bucket: &job.status.target_name, object_lock }
    }
}

async fn read(store: &dyn Store, bucket: Option<&Bucket>) -> store::Result<BucketPolicy> {
    let Some(bucket) = bucket else { return Ok(BucketPolicy::default()) };
    let Some(document) = store.bucket_config(&bucket.name, BucketConfig::Policy).await? else {
        return Ok(BucketPolicy::default());
    };
    BucketPolicy::parse(&document)
        .ok_or_else(|| StoreError::new(ErrorKind::Rejected, format!("pool {}'s is not JSON", store.name())))
}

/// The source's and the target's.
pub async fn read_both(
    Fitting { task, source, target, .. }: Fitting<'_>,
) -> store::Result<(BucketPolicy, BucketPolicy)> {
    tokio::try_join!(biased; read(&*task.job.source, Some(source)), read(&*task.job.target, target))
}

/// Gives why the target will not give the access that the source's policy does, if so. `left` takes lesser remarks.
pub async fn carry(
    fitting: Fitting<'_>,
    both: store::Result<(BucketPolicy, BucketPolicy)>,
    grants: Option<Grants>,
    blocked: Blocked,
    left: &mut Vec<String>,
) -> Result<Option<String>, Stop> {
    let (job, tracker, place) = (&fitting.task.job, &fitting.task.tracker, fitting.place());
    let (mut lost, from) = (None, job.source.capabilities().flavor);
    let Some((original, present)) = unless_refused(both, |why| lost = Some(why))? else {
        grants.iter().for_each(|grants| grants.note_refusal(fitting, "the bucket policy cannot be read"));
        return Ok(lost);
    };
    let Translation { mut statements, mut caveat } =
        bucket_policy::translate(&original.statements, (from, &fitting.source.name), place);
    if blocked.0 && statements.iter().any(is_public) {
        statements.retain(|statement| !is_public(statement));
        caveat = Some("what it allows everyone is left out, since the source may block public access".into());
    }
    if !original.for_keys.is_empty() {
        left.push("Policy: the rights that an earlier move gave to access keys are left out.".into());
    }
    let is_anonymous =
        place.store == Flavor::SeaweedFS && from != place.store && statements.iter().any(lets_anyone_write);
    let message = "The bucket policy lets anyone write. SeaweedFS grants that only if its gateway has an identity named anonymous.";
    tracker.set(FindingName::AnonymousWrites, None, &Vec::from_iter(is_anonymous.then(|| message.to_owned())));

    let is_alike = |theirs: &[Value]| {
        same(theirs, &statements)
            || same(theirs, &bucket_policy::renamed(&original.statements, &fitting.source.name, place.bucket))
    };
    let is_own = !present.statements.is_empty() && !fitting.is_ours(BucketSetting::Policy);
    let is_other = is_own && !is_alike(&present.statements);
    check_privacy(fitting, is_other && present.statements.iter().any(is_public)).await?;
    let follows = job.spec.carries(BucketSetting::Policy) && !is_own;
    if !original.statements.is_empty() {
        let is_missing = !follows && !is_alike(&present.statements);
        lost = match caveat {
            _ if is_other => Some("the target has another, which is left alone".into()),
            None if is_missing => Some("the source has one. Add Policy to spec.bucketConfig to carry it".into()),
            caveat => caveat,
        };
    }
    if !fitting.writes {
        return Ok(lost);
    }
    let mut wanted = present.clone();
    if follows && !same(&present.statements, &statements) {
        fitting.take(BucketSetting::Policy).await?;
        wanted.statements = statements;
    }
    if let Some(grants) = &grants {
        wanted.for_keys.clone_from(&grants.statements);
        grants.narrow(fitting).await?;
    }
    let mut refusal = None;
    if wanted.statements != present.statements || !same(&wanted.for_keys, &present.for_keys) {
        let written = match wanted.document() {
            Some(document) => job.target.put_bucket_config(place.bucket, BucketConfig::Policy, &document).await,
            None => job.target.remove_bucket_config(place.bucket, BucketConfig::Policy).await,
        };
        unless_refused(written, |why| refusal = Some(format!("the target did not take it: {why}")))?;
    }
    match (&grants, &refusal) {
        (Some(grants), Some(why)) => grants.note_refusal(fitting, why),
        (Some(grants), None) => grants.widen(fitting).await?,
        (None, _) => {}
    }
    Ok(lost.or(refusal.filter(|_| wanted.statements != present.statements)))
}
