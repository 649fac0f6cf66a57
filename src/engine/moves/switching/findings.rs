//! What would go wrong for clients on the other side: from the two pools and buckets, and from watching the clients.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::follower::Follower;
use crate::api::Flavor;
use crate::api::decommission::FindingName::{self, *};
use crate::api::decommission::Stage;
use crate::api::switch::{CutoverMode, Side};
use crate::core::history::Versioning;
use crate::core::routing::connection_tests;
use crate::engine::deleter::Pool;
use crate::engine::moves::step::RECHECK;
use crate::engine::moves::summary::some_of;
use crate::engine::moves::{Job, Task};
use crate::store::{self, Bucket, BucketConfig};

const OR_FENCE: &str =
    "Set cutover.mode to Fence, and give the clients the target's address once the phase is CutOver.";

/// Following a side with no versions would cost the other its histories, and such a side can follow no other's.
pub fn has_way_back(job: &Job, source: &Bucket, target: Option<&Bucket>) -> bool {
    let fits = |bucket: Option<&Bucket>, other: &Pool| {
        bucket.is_none_or(|bucket| bucket.versioning == Versioning::Unversioned) || other.capabilities().has_versions
    };
    fits(Some(source), &job.target) && fits(target, &job.source)
}

pub fn set(task: &Task, name: FindingName, message: Option<String>) {
    task.tracker.set(name, Some(Stage::Cutover), message.as_slice());
}

pub fn quoted(keys: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let quote = |key: &str| format!("{:?}", &key[..key.floor_char_boundary(200)]);
    let quoted: Vec<_> = keys.into_iter().map(|key| quote(key.as_ref())).collect();
    some_of(&quoted.iter().map(String::as_str).collect::<Vec<_>>())
}

/// Notes what Plan can know. It only reads.
pub async fn foresee(task: &Task, source: &Bucket, target: Option<&Bucket>) -> store::Result<()> {
    let job = &task.job;
    let Some(gateways) = job.gateways.as_ref().filter(|_| job.spec.mode() == CutoverMode::Gateway) else {
        return Ok(());
    };
    let ([ours, theirs], flavor) = (&gateways.regions, job.target.capabilities().flavor);
    let renamed = format!("Clients sign the bucket's name, so the gateway cannot send them to another. {OR_FENCE}");
    set(task, BucketRenamed, (job.status.name != job.status.target_name).then_some(renamed));
    let region = format!(
        "Clients sign for a region, and the pools have {ours} and {theirs}. Accept this if the target takes {ours} too. \
         If not: {OR_FENCE}"
    );
    set(task, RegionDiffers, (ours != theirs).then_some(region));
    let message = "One side has versions and the other cannot, so the source cannot follow the target after the switch, and rollBack will be refused.";
    set(task, NoWayBack, (!has_way_back(job, source, target)).then(|| message.into()));
    let policy = match job.source.bucket_config(&source.name, BucketConfig::Policy).await {
        Err(error) if !error.is_transient() => None,
        policy => policy?,
    };
    let tests_address = policy.is_some_and(|policy| connection_tests(&policy).address);
    let message = format!(
        "The bucket policy tests aws:SourceIp, and a store of kind {flavor} sees only the gateway's address. So the gateway \
         refuses the bucket if the target has such a policy. {OR_FENCE}"
    );
    set(task, PolicyTestsConnection, (tests_address && !flavor.takes_forwarded_address()).then_some(message));
    Ok(())
}

/// What the other side has said of each access key, and when.
#[derive(Default)]
pub struct Watcher(BTreeMap<(String, String), (Option<&'static str>, Instant)>);

impl Watcher {
    /// Notes what the replicas' last reports show.
    pub async fn review(&mut self, follower: &Follower<'_>) -> store::Result<()> {
        let (route, reports) = (follower.route, || follower.replicas.reports.values());
        let (task, pool) = (route.task, route.to.name());
        let is_idle = follower.routing.fenced
            || (follower.routing.clients == Side::Target && !task.job.spec.rolls_back(&route.source.name));
        if follower.routing.clients == Side::Target && reports().any(|report| report.settings_writes > 0) {
            let message = "Clients have written the bucket's settings since the switch, such as its policy, and the source \
                           did not follow. Give it the same, and accept this.";
            task.tracker.note(SettingsChanged, message.into());
        }
        let usages = || reports().map(|report| &report.usage).filter(|_| !is_idle);

        let keeps_ids = route.terms.keeps_identity && route.terms.source == Flavor::MinIO;
        let uses_ids = usages().any(|usage| usage.version_ids) && route.source.versioning != Versioning::Unversioned;
        let message = || {
            format!(
                "Clients name versions by id, and the copies on pool {pool} have other ids. Those that a client has kept will answer 404."
            )
        };
        set(task, VersionIdsInUse, (uses_ids && !keeps_ids).then(message));

        let host = usages().find_map(|usage| usage.unserved_host.as_ref());
        let message = |host| {
            format!(
                "Clients address the bucket as {host:?}, and only one pool knows that domain. Give the other the same."
            )
        };
        set(task, VirtualHostsNotServed, host.map(message));

        let mut refused = BTreeSet::new();
        for (id, region) in usages().flat_map(|usage| &usage.access_keys) {
            // The older kind of signature names no region.
            let [own, _] = &follower.replicas.routes.gateways.regions;
            let region = if region.is_empty() { own } else { region };
            let key = (id.clone(), region.clone());
            if self.0.get(&key).is_none_or(|(objection, asked)| objection.is_some() && asked.elapsed() > RECHECK / 3) {
                self.0.insert(key.clone(), (route.to.objection_to_key(id, region).await?, Instant::now()));
            }
            refused.extend(self.0[&key].0.map(|objection| format!("{id:?} {objection}")));
        }
        let refused: Vec<_> = refused.iter().map(String::as_str).collect();
        let message = || {
            format!(
                "Pool {pool} would refuse access keys that clients use: {}. Create each there with the same secret, or set spec.identities to Copy. If it cannot \
                 hold them: {OR_FENCE}",
                some_of(&refused)
            )
        };
        set(task, UnknownAccessKeys, (!refused.is_empty()).then(message));

        let unready: BTreeSet<_> =
            reports().flat_map(|it| &it.partners).filter(|(_, ready)| !**ready).map(|it| it.0).collect();
        let message = || {
            format!(
                "Clients copy between this bucket and {}, so they switch together. Take that to the same side, or accept \
                 that such copies are refused meanwhile.",
                quoted(unready.iter().copied())
            )
        };
        set(task, CopiesBetweenBuckets, (!unready.is_empty() && !is_idle).then(message));
        Ok(())
    }
}
