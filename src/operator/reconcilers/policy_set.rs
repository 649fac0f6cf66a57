//! Reconciles a LifecyclePolicySet: has its pool listed, keeps a LifecyclePolicy for each bucket, and sums them up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::runtime::controller::Action;

use super::{CONFLICT_WAIT, Context, Reconciled};
use crate::api::names;
use crate::api::policy::{LifecyclePolicy, PolicySpec};
use crate::api::policy_set::{LifecyclePolicySet, PolicySetStatus, SpareReason};
use crate::api::reason::Reason;
use crate::cancel::Cancellation;
use crate::engine::concurrently;
use crate::engine::control::{Health, State};
use crate::operator::cache::{Name, name_of};
use crate::operator::caches::in_set;
use crate::operator::cluster::{ApiError, is_live, metadata, owned_by, subject_of, unchanged, version_of};
use crate::operator::policy_sets::Selector;
use crate::operator::policy_sets::fleet::{Facts, Fleet, Listing, Member, Step, manager_of};
use crate::operator::policy_sets::summary::sum_up;
use crate::operator::status::{StatusWriter, under_lease};
use crate::operator::tasks::Task;
use crate::operator::tasks::selection::SelectionTask;
use crate::operator::world::{Pause, World};
use crate::operator::{Operator, conditions};

/// The policies' status is summed from the cache at this interval, and not at each of their many writes.
const SUM_GAP: Duration = Duration::from_secs(2);
/// For one reconcile, so that an edit never waits behind the writes of the one before.
const MAX_WRITES: usize = 200;
const WRITES_AT_ONCE: usize = 8;

pub async fn reconcile(name: Name, context: Arc<Context>) -> Reconciled {
    let operator = &context.operator;
    let seen = operator.caches.policy_sets.get(&name);
    let task = seen.iter().flatten().next().map(|set| {
        World::of(operator).link(&name.0, &set.spec.pool_ref.name).map(|link| SelectionTask::new(set, link))
    });
    let wanted = task.clone().and_then(Result::ok).map(Task::Selection);
    operator.supervisor.want_of_leader(format!("LifecyclePolicySet/{}/{}", name.0, name.1), wanted);

    let Some((seen, term)) = seen.zip(context.term()) else { return Ok(Action::await_change()) };
    let own = metadata(&seen);
    let keeper = Keeper { operator, writer: StatusWriter::new::<LifecyclePolicySet>(operator, &term, own), term, own };
    let read = seen.as_ref().map_err(|undecodable| undecodable.error.clone());
    let read = read.and_then(|set| Ok((set, Selector::new(&set.spec.selection()).map_err(|error| error.to_string())?)));
    let (set, selector) = match read {
        Ok(read) => read,
        Err(problem) => return keeper.stand_down(&problem).await,
    };
    let (listing, request) = match task {
        Some(Ok(task)) => (task.latest(operator), Some(task.requested_at)),
        Some(Err(Pause::Unfit(health))) => (Arc::new(Listing::Failed(health)), None),
        _ => (Arc::new(Listing::Awaited), None),
    };
    keeper.keep(set, &selector, &listing, request).await
}

/// The pool's buckets that other resources keep data in. A rule meant for ordinary buckets would destroy it.
fn reserved(operator: &Operator, world: &World, set: &LifecyclePolicySet) -> BTreeMap<String, SpareReason> {
    let is_here = |other: &ObjectMeta| other.namespace == set.metadata.namespace;
    let reports = world.moves.decoded().filter(|it| is_here(&it.metadata)).filter_map(|it| it.spec.report.as_ref());
    let reports = reports.map(|report| (&*report.pool_ref.name, &*report.bucket, SpareReason::HoldsReport));
    let tiers = world.pools.decoded().filter(|it| is_here(&it.metadata)).flat_map(|it| &it.spec.tiers);
    let tiers = tiers.map(|tier| (&*tier.pool_ref.name, &*tier.bucket, SpareReason::HoldsTier));
    let sets = operator.caches.policy_sets.read();
    let templates: Vec<_> =
        sets.decoded().filter(|it| is_here(&it.metadata)).map(|it| it.spec.policy_for("")).collect();
    let specs = world.policies.decoded().filter(|it| is_here(&it.metadata)).map(|it| &it.spec).chain(&templates);
    let archives = specs.flat_map(PolicySpec::locations).map(|it| (it.pool, it.bucket, SpareReason::HoldsArchive));
    let named = reports.chain(tiers).chain(archives).filter(|(pool, ..)| *pool == set.spec.pool_ref.name);
    // The data outlives the resource that named it, and deleting a resource never deletes data.
    let status = set.status.iter().filter(|status| Some(status.observed_generation) == set.metadata.generation);
    let earlier = status.flat_map(|status| &status.skipped).filter(|it| it.reason != SpareReason::InvalidName);
    let earlier = earlier.map(|it| (it.bucket.clone(), it.reason));
    earlier.chain(named.map(|(_, bucket, why)| (bucket.to_owned(), why))).collect()
}

struct Keeper<'a> {
    operator: &'a Operator,
    term: Cancellation,
    writer: StatusWriter,
    /// The set's.
    own: &'a ObjectMeta,
}

impl Keeper<'_> {
    fn policies(&self, world: &World) -> BTreeMap<String, Arc<LifecyclePolicy>> {
        let policies = world.policies.under(&in_set(&name_of(self.own))).flatten();
        policies.map(|policy| (policy.spec.bucket.clone(), policy.clone())).collect()
    }

    fn fleet(&self, set: &LifecyclePolicySet, selector: &Selector, listing: &Listing) -> Fleet {
        let (world, namespace) = (World::of(self.operator), name_of(self.own).0);
        let exists = |name: &str| world.policies.get(&(namespace.clone(), name.to_owned())).is_some();
        let (policies, reserved) = (self.policies(&world), reserved(self.operator, &world, set));
        Facts { set, selector, listing, policies, reserved, exists: &exists }.fleet()
    }

    async fn keep(
        &self,
        set: &LifecyclePolicySet,
        selector: &Selector,
        listing: &Listing,
        request: Option<String>,
    ) -> Reconciled {
        let (fleet, generation) = (self.fleet(set, selector, listing), self.own.generation.unwrap_or_default());
        let is_listed = *listing != Listing::Awaited;
        let is_settled = !fleet.members.iter().any(Member::needs_write);
        let failure = self.write_all(Some(set), &fleet.members).await?;
        let is_edited = set.status.as_ref().is_none_or(|status| status.observed_generation != generation);
        // Status stays as it is while a new leader lists, so that nothing flaps.
        if is_listed || is_edited {
            let (sum, mut health) = sum_up(set, listing, &fleet);
            if let Some(error @ (ApiError::Forbidden(_) | ApiError::Invalid(_))) = &failure {
                health = Health::new(State::Stalled, Reason::PolicyRefused, format!("Cannot write a policy: {error}"));
            }
            let is_in_force = !is_edited || (is_listed && self.is_in_force(&fleet.members).await?);
            if !is_in_force && health.state == State::Ready {
                health = Health::starting();
            }
            let request = request.filter(|_| is_listed && is_settled);
            let edit = |status: &mut PolicySetStatus| {
                let PolicySetStatus { mut conditions, observed_generation, last_handled_requested_at, .. } =
                    status.clone();
                conditions::show(&mut conditions, &health, generation);
                *status = PolicySetStatus {
                    observed_generation: if is_in_force { generation } else { observed_generation },
                    last_handled_requested_at: request.clone().unwrap_or(last_handled_requested_at),
                    conditions,
                    ..sum.clone()
                };
            };
            self.writer.update_unless(&set.status, edit).await?;
        }
        failure.map_or(Ok(Action::requeue(if is_settled { SUM_GAP } else { CONFLICT_WAIT })), Err)
    }

    /// The edit that cannot be read may have been meant to save data, so the rules before it do not go on.
    async fn stand_down(&self, problem: &str) -> Reconciled {
        let member = |(bucket, policy): (String, Arc<LifecyclePolicy>)| Member {
            step: if policy.spec.suspend { Step::Keep } else { Step::Suspend },
            bucket,
            policy: Some(policy),
        };
        let members: Vec<_> = self.policies(&World::of(self.operator)).into_iter().map(member).collect();
        self.write_all(None, &members).await?.map_or(Ok(()), Err)?;
        if !self.is_in_force(&members).await? {
            return Ok(Action::requeue(SUM_GAP));
        }
        let message = format!("Sluice cannot read this set, so its policies are suspended: {problem}");
        let health = Health::new(State::Stalled, Reason::InvalidResource, message);
        self.writer.show(&health, self.own.generation.unwrap_or_default()).await?;
        Ok(Action::await_change())
    }

    /// The cache may lack a policy that was just written under the spec before, so a live listing must agree with it.
    async fn is_in_force(&self, members: &[Member]) -> Result<bool, ApiError> {
        if !members.iter().all(Member::is_in_force) {
            return Ok(false);
        }
        let (cluster, (namespace, name)) = (&self.operator.cluster, name_of(self.own));
        let labelled = ListParams::default().labels(&format!("{}={name}", names::POLICY_SET));
        let live = cluster.call(cluster.api::<LifecyclePolicy>(&namespace).list_metadata(&labelled)).await?.items;
        let judged: BTreeSet<_> = members.iter().flat_map(|it| &it.policy).map(|it| version_of(&it.metadata)).collect();
        let cached = self.operator.caches.policies.read();
        let is_foreign = |live: &ObjectMeta| {
            let seen = cached.get(&name_of(live)).filter(|seen| version_of(metadata(seen)) == version_of(live));
            seen.is_some_and(|seen| !seen.as_ref().is_ok_and(|policy| manager_of(policy).is_some()))
        };
        Ok(live
            .iter()
            .map(|it| &it.metadata)
            .all(|it| judged.contains(&version_of(it)) || !is_live(it) || is_foreign(it)))
    }

    /// Gives the first failure of a write. A race that was lost is none: the cache will show who won.
    async fn write_all(&self, set: Option<&LifecyclePolicySet>, all: &[Member]) -> Result<Option<ApiError>, ApiError> {
        let mut due: Vec<_> = (0..all.len()).filter(|index| all[*index].needs_write()).collect();
        if !due.is_empty() && self.writer.read().await?.metadata.generation != self.own.generation {
            return Err(ApiError::Conflict);
        }
        due.sort_by_key(|index| all[*index].step);
        due.truncate(MAX_WRITES);
        let outcomes = concurrently(due, WRITES_AT_ONCE, |index| self.write(set, &all[index])).await;
        let mut errors = outcomes.into_iter().filter_map(Result::err);
        Ok(errors.find(|error| !matches!(error, ApiError::Conflict | ApiError::Gone)))
    }

    async fn write(&self, set: Option<&LifecyclePolicySet>, member: &Member) -> Result<(), ApiError> {
        let (cluster, (namespace, own_name)) = (&self.operator.cluster, name_of(self.own));
        let (api, params) = (cluster.api::<LifecyclePolicy>(&namespace), PostParams::default());
        let name = names::set_policy(&own_name, &member.bucket);
        let mut new =
            member.policy.as_deref().cloned().unwrap_or_else(|| LifecyclePolicy::new(&name, Default::default()));
        match (member.step, set) {
            (Step::Delete, _) => {
                return under_lease(cluster, &self.term, api.delete(&name, &unchanged(&new.metadata))).await.map(drop);
            }
            (Step::Create | Step::Update, Some(set)) => new.spec = set.spec.policy_for(&member.bucket),
            _ => new.spec.suspend = true,
        }
        new = owned_by(&subject_of::<LifecyclePolicySet>(self.own), LifecyclePolicy { status: None, ..new });
        new.labels_mut().insert(names::POLICY_SET.into(), own_name);
        match member.step {
            Step::Create => under_lease(cluster, &self.term, api.create(&params, &new)).await.map(drop),
            _ => under_lease(cluster, &self.term, api.replace(&name, &params, &new)).await.map(drop),
        }
    }
}
