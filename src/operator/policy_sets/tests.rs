use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::{CustomResourceExt, ResourceExt};
use serde_json::{Value, json};

use super::fleet::{Facts, Fleet, Listing, Member, Step, manager_of};
use super::summary::{sum_up, unreadable};
use super::{Selection, Selector, set_of};
use crate::api::policy::LifecyclePolicy;
use crate::api::policy_set::{LifecyclePolicySet, SpareReason};
use crate::api::reason::Reason;
use crate::api::{Flavor, names};
use crate::engine::control::{Health, State};
use crate::operator::cluster::{owned_by, subject_of};
use crate::operator::conditions;
use crate::store::memory::Memory;
use crate::store::{ErrorKind, StoreError};

/// A set that is in force, with a Ready policy for `logs-a` and for `logs-b`.
struct Case {
    set: LifecyclePolicySet,
    policies: BTreeMap<String, Arc<LifecyclePolicy>>,
    reserved: BTreeMap<String, SpareReason>,
}

impl Case {
    fn new(selector: Value) -> Self {
        let rules = json!([{"id": "old", "filter": {"prefix": ""}, "expiration": {"days": 30}}]);
        let set = json!({
            "metadata": {"name": "all", "namespace": "ns", "uid": "set", "generation": 1},
            "spec": {"poolRef": {"name": "main"}, "selector": selector, "template": {"rules": rules}},
            "status": {"observedGeneration": 1},
        });
        let mut case = Self { set: serde_json::from_value(set).unwrap(), policies: [].into(), reserved: [].into() };
        for bucket in ["logs-a", "logs-b"] {
            let policy = LifecyclePolicy::new(&names::set_policy("all", bucket), case.set.spec.policy_for(bucket));
            let mut policy = owned_by(&subject_of::<LifecyclePolicySet>(&case.set.metadata), policy);
            policy.labels_mut().insert(names::POLICY_SET.into(), "all".into());
            policy.metadata.generation = Some(1);
            case.policies.insert(bucket.into(), Arc::new(policy));
            case.show(bucket, State::Ready, Reason::Active);
        }
        case
    }

    fn tagged() -> Self {
        Self::new(json!({"names": ["logs-*"], "tags": {"team": "a"}}))
    }

    fn policy(&mut self, bucket: &str) -> &mut LifecyclePolicy {
        Arc::make_mut(self.policies.get_mut(bucket).unwrap())
    }

    fn show(&mut self, bucket: &str, state: State, reason: Reason) {
        let status = self.policy(bucket).status.get_or_insert_default();
        status.observed_generation = 1;
        conditions::show(&mut status.conditions, &Health::new(state, reason, "Because."), 1);
    }

    fn edit(&mut self) {
        self.set.metadata.generation = Some(2);
        self.set.spec.template.rules[0].filter.prefix = Some("tmp/".into());
    }

    fn fleet(&self, listing: &Listing) -> Fleet {
        let (selector, taken) =
            (Selector::new(&self.set.spec.selector).unwrap(), names::set_policy("all", "logs-taken"));
        let (policies, reserved) = (self.policies.clone(), self.reserved.clone());
        Facts { set: &self.set, selector: &selector, listing, policies, reserved, exists: &|name| name == taken }
            .fleet()
    }

    fn steps(&self, listing: &Listing) -> Vec<Step> {
        self.fleet(listing).members.iter().map(|member| member.step).collect()
    }

    fn health(&self, listing: &Listing) -> (State, Reason) {
        let health = sum_up(&self.set, listing, &self.fleet(listing)).1;
        (health.state, health.reason)
    }
}

fn down() -> StoreError {
    StoreError::new(ErrorKind::Unavailable, "503")
}

fn failed() -> Listing {
    Listing::Failed(unreadable("list", &down()))
}

fn listed(matching: &[&str], unread: &[&str]) -> Listing {
    let (matching, unread) =
        (matching.iter().map(|it| it.to_string()), unread.iter().map(|it| (it.to_string(), down())));
    Listing::Done(Selection { matching: matching.collect(), unread: unread.collect(), ..Selection::default() })
}

#[tokio::test]
async fn a_bucket_must_match_all_that_is_given() {
    let store = Memory::new("main", Flavor::MinIO).store();
    for (name, team) in
        [("logs-a", "a"), ("logs-b", "b"), ("logs-legal", "a"), ("old-logs-a", "a"), ("sluice-routes", "a")]
    {
        store.create_bucket(name, false).await.unwrap();
        store.put_bucket_tags(name, &[("team".into(), team.into()), ("more".into(), "x".into())].into()).await.unwrap();
    }
    for (selector, expected) in [
        (json!({"names": ["logs-*"], "excludeNames": ["*-legal"], "tags": {"team": "a"}}), "logs-a"),
        (json!({"names": ["logs-?", "logs"]}), "logs-a logs-b"),
        (json!({"tags": {"team": "a", "more": "x"}}), "logs-a logs-legal old-logs-a"),
        (json!({"tags": {"team": "a", "absent": ""}}), ""),
        (json!({"names": ["*"]}), "logs-a logs-b logs-legal old-logs-a"),
    ] {
        let selector = Selector::new(&serde_json::from_value(selector).unwrap()).unwrap();
        let selection = Selection::of(&*store, &selector).await.unwrap();
        assert_eq!(Vec::from_iter(selection.matching).join(" "), expected);
    }
}

#[test]
fn buckets_join_and_leave_by_a_listing() {
    let listing = listed(&["logs-b", "logs-c", "logs-taken"], &[]);
    assert_eq!(Case::tagged().steps(&listing), [Step::Delete, Step::Keep, Step::Create, Step::Yield]);
    assert_eq!(Case::tagged().health(&listing), (State::Stalled, Reason::NotOwned));
}

#[test]
fn what_cannot_be_read_changes_nothing() {
    for listing in [Listing::Awaited, failed(), listed(&["logs-b"], &["logs-a", "logs-new"])] {
        assert_eq!(Case::tagged().steps(&listing), [Step::Keep; 2]);
        assert_eq!(Case::tagged().health(&listing).0, State::Reconciling);
    }
}

#[test]
fn an_edit_reaches_only_buckets_that_are_known_to_match_and_suspends_the_rest() {
    let mut case = Case::tagged();
    case.edit();
    assert_eq!(case.steps(&Listing::Awaited), [Step::Keep; 2]);
    assert_eq!(case.steps(&failed()), [Step::Suspend; 2]);
    assert_eq!(case.steps(&listed(&["logs-b"], &["logs-a"])), [Step::Suspend, Step::Update]);
    case.policy("logs-a").spec.suspend = true;
    assert_eq!(case.steps(&failed()), [Step::Keep, Step::Suspend]);
    assert_eq!(case.steps(&listed(&["logs-a", "logs-b"], &[])), [Step::Update; 2]);
}

#[test]
fn an_edit_that_needs_no_answer_from_the_store_waits_for_none() {
    let (mut stopped, mut by_name) = (Case::tagged(), Case::new(json!({"names": ["logs-*"]})));
    stopped.set.spec.template.suspend = true;
    by_name.edit();
    by_name.set.spec.selector.exclude_names.push("logs-a".into());
    for listing in [Listing::Awaited, failed()] {
        assert_eq!(stopped.steps(&listing), [Step::Update; 2]);
        assert_eq!(by_name.steps(&listing), [Step::Delete, Step::Update]);
    }
}

#[test]
fn a_bucket_that_holds_a_tier_gets_no_policy_and_loses_the_one_it_had() {
    let mut case = Case::tagged();
    case.reserved = ["logs-a", "logs-c", "other"].map(|name| (name.to_owned(), SpareReason::HoldsTier)).into();
    let listing = listed(&["logs-a", "logs-b", "logs-c"], &[]);
    assert_eq!(case.steps(&listing), [Step::Delete, Step::Keep]);
    assert_eq!(Vec::from_iter(case.fleet(&listing).skipped.into_keys()), ["logs-a", "logs-c"]);
}

#[test]
fn a_set_that_is_made_anew_adopts_the_policies_of_its_pool_and_replaces_the_others() {
    let mut case = Case::tagged();
    case.set.metadata.uid = Some("restored".into());
    case.policy("logs-b").spec.pool_ref.name = "other".into();
    assert_eq!(case.steps(&listed(&["logs-a", "logs-b"], &[])), [Step::Update, Step::Delete]);
}

#[test]
fn a_copy_of_a_sets_policy_is_not_managed_and_is_still_held_to_the_set() {
    let mut case = Case::tagged();
    let policy = case.policy("logs-a");
    assert_eq!(manager_of(policy).unwrap(), "all");
    policy.metadata.name = Some("copy".into());
    assert_eq!((manager_of(policy), set_of(&policy.metadata)), (None, Some("all")));
    policy.metadata.labels = None;
    assert_eq!(set_of(&policy.metadata), Some("all"));
    policy.metadata.owner_references = None;
    assert_eq!(set_of(&policy.metadata), None);
}

#[test]
fn an_edit_is_in_force_only_once_each_policy_has_taken_it_up() {
    let (mut case, listing) = (Case::new(json!({"names": ["logs-a"]})), listed(&["logs-a"], &[]));
    let is_in_force = |case: &Case| case.fleet(&listing).members.iter().all(Member::is_in_force);
    assert!(!is_in_force(&case));
    case.policies.remove("logs-b");
    assert!(is_in_force(&case));
    case.edit();
    assert!(!is_in_force(&case));
    let spec = case.set.spec.policy_for("logs-a");
    let policy = case.policy("logs-a");
    (policy.spec, policy.metadata.generation) = (spec, Some(2));
    assert!(!is_in_force(&case));
    case.policy("logs-a").status.as_mut().unwrap().observed_generation = 2;
    assert!(is_in_force(&case));
}

#[test]
fn a_set_is_as_healthy_as_its_worst_policy_apart_from_those_that_moves_hold() {
    for (own, expected) in [
        ((State::Ready, Reason::OutsideWindow), (State::Ready, Reason::Active)),
        ((State::Reconciling, Reason::HeldByMove), (State::Ready, Reason::Active)),
        ((State::Reconciling, Reason::Scanning), (State::Reconciling, Reason::WaitingForPolicies)),
        ((State::Stalled, Reason::AccessDenied), (State::Stalled, Reason::PolicyStalled)),
        ((State::Stalled, Reason::GuardExceeded), (State::Stalled, Reason::GuardExceeded)),
    ] {
        let mut case = Case::tagged();
        case.show("logs-b", own.0, own.1);
        assert_eq!(case.health(&listed(&["logs-a", "logs-b"], &[])), expected);
        assert_eq!(case.health(&failed()).0 == State::Stalled, own.0 == State::Stalled);
    }
}

#[test]
fn names_are_short_and_differ_where_sets_or_buckets_do() {
    let long = "a".repeat(63);
    let pairs = [("a-b", "ccc"), ("a", "b-ccc"), ("a", "b.ccc"), ("a", "B_ccc"), (&long, "one"), (&long, "two")];
    let all: BTreeSet<_> = pairs.iter().map(|(set, bucket)| names::set_policy(set, bucket)).collect();
    assert!(all.len() == pairs.len() && all.iter().all(|name| name.len() <= 63));
}

#[test]
fn a_template_has_the_schema_of_a_policy_without_its_pool_and_bucket() {
    let spec_of = |crd: Value| crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"].clone();
    let template = &spec_of(json!(LifecyclePolicySet::crd()))["properties"]["template"];
    let mut fields = spec_of(json!(LifecyclePolicy::crd()))["properties"].take();
    fields.as_object_mut().unwrap().retain(|name, _| name != "poolRef" && !name.starts_with("bucket"));
    assert_eq!((&template["properties"], &template["required"]), (&fields, &json!(["rules"])));
}
