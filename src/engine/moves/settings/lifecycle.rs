//! The source's own lifecycle rules: the target's own once the source is empty, or else a LifecyclePolicy to apply.

use super::unless_refused;
use crate::api::decommission::{BucketSetting, FindingName};
use crate::api::policy::PolicySpec;
use crate::api::{Flavor, LocalRef};
use crate::core::lifecycle::native::{self, convert, render, tree};
use crate::engine::deleter::SourceRules;
use crate::engine::moves::{Route, Stop, Task, fence};

/// A larger one would weigh on every write of status.
const MAX_MANIFEST_BYTES: usize = 32 << 10;
const IMPORT: &str = "`sluice import` makes a LifecyclePolicy of them";

/// Notes what becomes of the rules. It gives them, if the target is to enforce them itself.
pub fn foresee(task: &Task, [ours, theirs]: &[Option<String>; 2]) -> Option<SourceRules> {
    let Task { job, tracker, context, .. } = task;
    let is_armed = tracker.read(|status| status.copied_config.contains(&BucketSetting::Lifecycle));
    let show = |remarks: &[String], manifest: Option<String>| {
        tracker.set(FindingName::LifecycleNotCopied, None, remarks);
        if tracker.read(|status| status.lifecycle_policy != manifest) {
            tracker.update(|status| status.lifecycle_policy = manifest);
        }
    };
    let Some(document) = ours else {
        show(&[], None);
        return None;
    };
    let imported = match tree::xml(document).and_then(|root| convert::convert(vec![root], context.control.now())) {
        Ok(imported) => imported,
        Err(error) => {
            show(&[format!("The source's lifecycle rules are not carried: {error:#}.")], None);
            return None;
        }
    };
    let mut remarks: Vec<_> = imported.warnings.iter().map(|warning| format!("Lifecycle {warning}.")).collect();
    let [from, to] = [&job.source, &job.target].map(|store| store.capabilities().flavor);
    let written = match render::rules_for(to, &imported.rules) {
        written if is_armed => written,
        _ if !job.spec.carries(BucketSetting::Lifecycle) => Err("Lifecycle is not in spec.bucketConfig".into()),
        _ if theirs.is_some() => Err("the target has its own, which are left alone".into()),
        _ if job.target_has_policy => Err("the target has a LifecyclePolicy".into()),
        _ if matches!(from, Flavor::SeaweedFS | Flavor::Generic) => {
            Err("the source may never have enforced them".into())
        }
        _ if tracker
            .read(|status| status.findings.iter().any(|finding| finding.name == FindingName::TargetOnlyKeys)) =>
        {
            Err("they would also delete what only the target has".into())
        }
        written => written,
    };
    let (pool_ref, bucket) = (LocalRef { name: job.spec.target_pool_ref.name.clone() }, job.status.target_name.clone());
    let spec = PolicySpec { pool_ref, bucket, rules: imported.rules, ..PolicySpec::default() };
    let manifest = native::manifest(&native::name_for(&spec.bucket), None, &spec).to_string();
    let manifest = Some(manifest).filter(|it| it.len() <= MAX_MANIFEST_BYTES && !spec.rules.is_empty() && !is_armed);
    if let Some(why) = written.as_ref().err().filter(|_| !spec.rules.is_empty()) {
        let advice = if manifest.is_some() { "apply the LifecyclePolicy in status.lifecyclePolicy" } else { IMPORT };
        remarks.push(format!(
            "The source's lifecycle rules do not become the target's own, since {why}. To enforce them, {advice}."
        ));
    }
    show(&remarks, manifest);
    written.ok().filter(|_| !is_armed).and_then(SourceRules::of)
}

pub async fn arm(route: &Route<'_>) -> Result<(), Stop> {
    let tracker = route.tracker;
    let Some(rules) = foresee(route.task, &route.native_rules) else { return Ok(()) };
    let note = |why| {
        let message = format!(
            "The target did not take the source's lifecycle rules: {why}. Apply the LifecyclePolicy in status.lifecyclePolicy."
        );
        tracker.note(FindingName::LifecycleNotCopied, message);
    };
    if unless_refused(fence::unclaimed(route).await?.delete_one(&rules).await, note)?.is_some() {
        tracker.update(|status| {
            status.copied_config.push(BucketSetting::Lifecycle);
            status.lifecycle_policy = None;
        });
    }
    Ok(())
}
