//! The source's own lifecycle rules: the target's own once the source is empty, or else a LifecyclePolicy to apply.
//!
//! They are the rules that clients last had. One that is added after cutover may be meant to empty the source.

use sha2::{Digest, Sha256};

use super::unless_refused;
use crate::api::decommission::{BucketSetting, FindingName};
use crate::api::policy::{PolicyRule, PolicySpec};
use crate::api::{Flavor, LocalRef};
use crate::core::history::Versioning;
use crate::core::lifecycle::native::{self, convert, render, tree};
use crate::engine::deleter::SourceRules;
use crate::engine::moves::{Route, Stop, Task, fence};
use crate::store::Bucket;

/// A larger one would weigh on every write of status.
const MAX_MANIFEST_BYTES: usize = 32 << 10;
const APPLY: &str = "apply the LifecyclePolicy in status.lifecyclePolicy";
const IMPORT: &str = "have `sluice import` make a LifecyclePolicy of them";

/// The source bucket and the target, if the clients are yet to be sent there.
type BeforeCutover<'a> = Option<(&'a Bucket, Option<&'a Bucket>)>;

/// Notes what becomes of the rules. It gives them, if the target is to enforce them itself.
pub fn foresee(task: &Task, [ours, theirs]: &[Option<String>; 2], buckets: BeforeCutover<'_>) -> Option<SourceRules> {
    let (tracker, name) = (&task.tracker, FindingName::LifecycleNotCopied);
    let hash = ours.as_ref().map(|document| hex::encode(&Sha256::digest(document)[..8]));
    let (is_armed, to_carry, manifest) = tracker.read(|status| {
        let is_armed = status.copied_config.contains(&BucketSetting::Lifecycle);
        (is_armed, status.lifecycle_to_carry.clone(), status.lifecycle_policy.clone())
    });
    if is_armed || (buckets.is_none() && to_carry.is_none() && manifest.is_some()) {
        return None;
    }
    if buckets.is_none() && to_carry.is_some() && to_carry != hash {
        let advice = if manifest.is_some() { APPLY } else { IMPORT };
        let message = format!(
            "The source's lifecycle rules have changed since cutover, so none become the target's. For the earlier ones, {advice}."
        );
        tracker.set(name, None, &[message]);
        return None;
    }
    let read = |document: &String| convert::convert(vec![tree::xml(document)?], task.context.control.now());
    let (rules, mut remarks) = match ours.as_ref().map(read).transpose() {
        Ok(imported) => imported
            .map(|it| (it.rules, it.warnings.iter().map(|warning| format!("Lifecycle {warning}.")).collect()))
            .unwrap_or_default(),
        Err(error) => (Vec::new(), vec![format!("The source's lifecycle rules are not carried: {error:#}.")]),
    };
    let written = match objection(task, theirs.is_some(), buckets) {
        Some(why) => Err(why.to_owned()),
        None if buckets.is_none() && to_carry.is_none() => Err("it is not known that clients had them".to_owned()),
        None => render::rules_for(task.job.target.capabilities().flavor, &rules),
    };
    let has_rules = !rules.is_empty();
    let now = (hash.filter(|_| has_rules && written.is_ok()), manifest_of(task, rules));
    if let Some(why) = written.as_ref().err().filter(|_| has_rules) {
        let advice = if now.1.is_some() { APPLY } else { IMPORT };
        remarks.push(format!(
            "The source's lifecycle rules do not become the target's own, since {why}. To enforce them, {advice}."
        ));
    }
    tracker.set(name, None, &remarks);
    if now != (to_carry, manifest) {
        tracker.update(|status| (status.lifecycle_to_carry, status.lifecycle_policy) = now);
    }
    written.ok().and_then(SourceRules::of)
}

/// Why the same rules could delete more on the target, or are not wanted there.
fn objection(Task { job, tracker, .. }: &Task, has_its_own: bool, buckets: BeforeCutover<'_>) -> Option<&'static str> {
    let protects_less = buckets.is_some_and(|(source, target)| {
        (source.versioning != Versioning::Unversioned && !job.target.capabilities().has_versions)
            || (source.object_lock && target.is_some_and(|target| !target.object_lock))
    });
    let objections = [
        (!job.spec.carries(BucketSetting::Lifecycle), "Lifecycle is not in spec.bucketConfig"),
        (has_its_own, "the target has its own, which are left alone"),
        (job.target_has_policy, "the target has a LifecyclePolicy"),
        (
            matches!(job.source.capabilities().flavor, Flavor::SeaweedFS | Flavor::Generic),
            "the source may never have enforced them",
        ),
        (protects_less, "the target lacks the source's versions or locks"),
        (tracker.read(|status| status.target_has_own_keys), "they would also delete what only the target has"),
    ];
    objections.into_iter().find_map(|(holds, why)| holds.then_some(why))
}

fn manifest_of(Task { job, .. }: &Task, rules: Vec<PolicyRule>) -> Option<String> {
    let (pool_ref, bucket) = (LocalRef { name: job.spec.target_pool_ref.name.clone() }, job.status.target_name.clone());
    let spec = PolicySpec { pool_ref, bucket, rules, ..PolicySpec::default() };
    let manifest =
        (!spec.rules.is_empty()).then(|| native::manifest(&native::name_for(&spec.bucket), None, &spec).to_string());
    manifest.filter(|manifest| manifest.len() <= MAX_MANIFEST_BYTES)
}

pub async fn arm(route: &Route<'_>) -> Result<(), Stop> {
    let tracker = route.tracker;
    let Some(rules) = foresee(route.task, &route.native_rules, None) else { return Ok(()) };
    let note = |why| {
        tracker.note(
            FindingName::LifecycleNotCopied,
            format!("The target did not take the source's lifecycle rules: {why}. To enforce them, {APPLY}."),
        )
    };
    if unless_refused(fence::unclaimed(route).await?.delete_one(&rules).await, note)?.is_some() {
        tracker.update(|status| {
            status.copied_config.push(BucketSetting::Lifecycle);
            (status.lifecycle_to_carry, status.lifecycle_policy) = (None, None);
        });
    }
    Ok(())
}
