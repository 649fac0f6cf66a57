//! The status of a PoolDecommission: the sum of its buckets, and each bucket's own state and checkpoint.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::decommission_plan::{BucketSetting, Finding, FindingName, PlanCounts, Stage};
use super::switch::SwitchStatus;
use super::{KeySpan, PolicyVersion, Retry, Span, is_zero, never_observed};

/// Where the move stands. The operator writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("default" = {"observedGeneration": -1}))]
#[serde(rename_all = "camelCase")]
pub struct DecommissionStatus {
    /// The generation that every bucket's work follows.
    #[serde(default = "never_observed")]
    pub observed_generation: i64,
    /// The phase of the bucket that is furthest behind, or Blocked if any is.
    #[serde(default)]
    pub phase: MovePhase,
    /// Ready (the stage asked for is reached), Reconciling, Stalled,
    /// Copied (all that the source holds is on the target) and Drained (the source holds nothing).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// What preflight found, those that stop the move first. At most 100; each bucket lists all of its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Finding>,
    /// The fence: the policies that the walk decides by.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<PolicyVersion>,
    /// What Plan counted, over all buckets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<PlanCounts>,
    /// The work done, over all buckets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// The latest pass of Copy, over all buckets: how far behind the target was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_pass: Option<LastPass>,
    /// For how long the writers would have to stop, if the buckets that are in Copy were cut over together now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimated_stop: Option<Span>,
    /// Versions and markers that were written to the source after cutover, over all buckets.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub late_writes: i64,
    /// How the switch through the gateway stands, over all buckets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switch: Option<SwitchStatus>,
    /// How many buckets the move has.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub bucket_count: i64,
    /// The state of up to 50 buckets, as their BucketMoves have it. Of more, these are the ones that most need attention.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub buckets: Vec<BucketStatus>,
}

/// In the order that a move passes through them; Blocked and Suspended stand apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum MovePhase {
    Blocked,
    Suspended,
    #[default]
    Pending,
    Planning,
    Planned,
    Copying,
    InSync,
    RolledBack,
    CuttingOver,
    CutOver,
    Draining,
    Retained,
    Complete,
}

/// Counts are of versions; markers are moved and not counted. They inform, and never decide anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// Versions to be copied or expired.
    pub total_versions: i64,
    /// Their size.
    pub total_bytes: i64,
    /// Versions that are on the target.
    pub copied_versions: i64,
    /// Their size.
    pub copied_bytes: i64,
    /// Versions that a rule deleted before they were copied.
    pub expired_versions: i64,
    /// Their size.
    pub expired_bytes: i64,
    /// Versions removed from the source.
    pub removed_versions: i64,
    /// Their size.
    pub removed_bytes: i64,
    /// Of those, the ones whose copies clients had deleted or replaced on the target.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub accepted_versions: i64,
    /// Versions that stay on the source because of a lock or a quarantine.
    pub retained_versions: i64,
    /// How much of the work up to the stage asked for is done.
    pub percent: i32,
    /// Bytes copied or drained each second, while a pass runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_per_second: Option<i64>,
    /// The same, for people.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate: Option<String>,
    /// When the stage asked for will be reached at this rate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimated_completion_time: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LastPass {
    /// The target has what was written before this time, apart from deferredKeys.
    pub start_time: Timestamp,
    /// When the pass ended.
    pub completion_time: Timestamp,
    /// Versions that the target lacked.
    pub behind_versions: i64,
    /// Their size.
    pub behind_bytes: i64,
    /// Keys left for a later pass or for Cutover.
    pub deferred_keys: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum BucketState {
    Stalled,
    #[default]
    Reconciling,
    Ready,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BucketStatus {
    /// The source bucket.
    pub name: String,
    /// The target bucket.
    pub target_name: String,
    /// In a PoolDecommission's status: its generation that this bucket's work follows.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub observed_generation: i64,
    /// The bucket's phase.
    #[serde(default)]
    pub phase: MovePhase,
    /// Ready, Reconciling or Stalled.
    #[serde(default)]
    pub state: BucketState,
    /// Why, in one word.
    #[serde(default)]
    pub reason: String,
    /// Why, in full.
    #[serde(default)]
    pub message: String,
    /// Whether all that the source holds was on the target at the last look.
    #[serde(default)]
    pub copied: bool,
    /// The claim as last seen in the source bucket's `sluice.dev/move` tag.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    /// What preflight found.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Finding>,
    /// The findings that a person accepted by answering a blocker with Resume.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub accepted_findings: Vec<FindingName>,
    /// allBuckets found the bucket after spec.stage was set to Cutover or Drain.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub found_late: bool,
    /// Versions and markers that were written to the source after cutover, as of the last look.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub late_writes: i64,
    /// The policies that the walk decides by.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<PolicyVersion>,
    /// What Plan counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<PlanCounts>,
    /// A hash of the spec's generation and the fence that Plan counted under.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub planned_for: Option<String>,
    /// The keys at which Plan cut the bucket into ranges of about equal length.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cuts: Vec<String>,
    /// The work done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    /// The latest pass of Copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_pass: Option<LastPass>,
    /// How long Cutover would take with the writers stopped, judged by that pass.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimated_stop: Option<Span>,
    /// What the target is waiting for, if that pass could not give it a key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting_because: Option<String>,
    /// How the switch through the gateway stands.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switch: Option<SwitchStatus>,
    /// The walk in progress.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub walk: Option<Walk>,
    /// The checkpoint of the pass in progress.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pass: Option<Pass>,
    /// The Leases of the ranges that other replicas may be working on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lent: Vec<String>,
    /// Keys that failed and are being retried.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retries: Vec<Retry>,
    /// The uploads that the move may have open on the target.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub uploading: Vec<OwnUpload>,
    /// Nothing is written before this time, because an earlier write may still land.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quiet_time: Option<Timestamp>,
    /// For how many seconds a large write that may be on its way can still land.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub write_lifetime_seconds: Option<u32>,
    /// Versions with no stamp that were found on the target and hold the source's bytes.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub adopted_versions: i64,
    /// All that the target held at this time, by its clock, was a copy of something on the source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adopted_time: Option<Timestamp>,
    /// The bucket settings that the move wrote on the target.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub copied_config: Vec<BucketSetting>,
    /// The source's own lifecycle rules as a LifecyclePolicy for the target, in JSON, for a person to apply. Only the BucketMove has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lifecycle_policy: Option<String>,
    /// A hash of the source's lifecycle configuration at cutover, if it is to become the target's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lifecycle_to_carry: Option<String>,
    /// A pass before cutover has found keys that only the target has.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub target_has_own_keys: bool,
    /// How many `copied-` objects Cutover wrote in the report.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub report_parts: i64,
    /// When Cutover finished, by the target's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cutover_time: Option<Timestamp>,
    /// When Cutover was first known to have finished, by the source's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_cutover_time: Option<Timestamp>,
    /// What Cutover verified, as in the source bucket's `sluice.dev/verified` tag.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verified: Option<String>,
    /// Digests of the tags and locks at cutover, for the first versions whose copies' stamps do not have them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub carried_edits: Vec<String>,
    /// How the source compared with what Cutover verified, when Drain began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_check: Option<SourceCheck>,
    /// A person has said that the copies that are missing on the target were deleted by its clients.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub missing_accepted: bool,
    /// The same for the missing copies that no record covers. It holds until those that were counted have gone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unrecorded_accepted: bool,
    /// Drain switched the source's versioning on, and suspends it when the source is empty.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub switched_versioning: bool,
    /// Whether settleTime has passed since the source's versioning was known to be on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub settled: bool,
    /// When the last retention on the source ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retained_until: Option<Timestamp>,
}

impl BucketStatus {
    pub fn new(name: &str, target_name: &str) -> Self {
        Self { name: name.to_owned(), target_name: target_name.to_owned(), ..Self::default() }
    }

    /// Whether a gateway has switched its clients, so that either side may hold copies of the other's writes.
    pub fn has_switched(&self) -> bool {
        self.switch.as_ref().is_some_and(|switch| switch.switches > 0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SourceCheck {
    /// Holds: Cutover verified every entry that is no newer than its record, but for the exceptions.
    /// Incomplete: the source has older ones that it did not see. Unknown: there is no record, or too much has changed.
    pub record: RecordState,
    /// Digests of the entries that are in the record or on the source and not in both, and of those whose copies were damaged.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exceptions: Vec<String>,
    /// Digests of the keys that were quarantined. Cutover passed them over, so the record says nothing of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped_keys: Vec<String>,
    /// A digest of the entries that are no newer than the record and should still be on the source, those in `removing` apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left: Option<String>,
    /// Digests of the entries whose removal was sent and not confirmed, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removing: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RecordState {
    Holds,
    Incomplete,
    #[default]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct OwnUpload {
    /// The key.
    pub key: String,
    /// The upload's id, once the store has given one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// A digest of the copy that it is to become, while a later attempt may go on from its parts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumes: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Walk {
    /// A hash of the policies, the pools and both buckets' own lifecycle configuration when the walk began.
    pub fence: String,
    /// They have changed since, and the walk waits for Resume.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopped: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pass {
    /// The stage that the pass belongs to.
    pub stage: Stage,
    /// When it began.
    pub start_time: Timestamp,
    /// The same by the target's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_time: Option<Timestamp>,
    /// The ranges of keys that it has yet to finish, in key order. Several are walked side by side.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left: Vec<KeySpan>,
    /// What it has seen so far.
    pub tally: Tally,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tally {
    /// Versions on the source.
    pub versions: i64,
    /// Their size.
    pub bytes: i64,
    /// Versions written to the target.
    pub copied_versions: i64,
    /// Their size.
    pub copied_bytes: i64,
    /// Keys changed on the target.
    pub changed_keys: i64,
    /// Of those, the ones that were read back whole, and that no further pass need look at.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub synced_keys: i64,
    /// Keys left for a later pass.
    pub deferred_keys: i64,
    /// Keys passed over because of a blocker.
    pub skipped_keys: i64,
    /// Of the deferred keys, those that the target cannot be given until something passes.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub waiting_keys: i64,
    /// The blockers that name a cause and no key, for the causes that it has met.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<String>,
    /// Keys that only the target has, and that the move did not write.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub foreign_keys: i64,
    /// Versions on the target with no stamp that hold the source's bytes.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub adopted_versions: i64,
    /// When the newest of them was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub newest_adopted_time: Option<Timestamp>,
    /// Keys that wait for the end of the pass, because clients have deleted or replaced a copy.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub missing_keys: i64,
    /// Their versions whose copies are gone with nothing written in their place.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub vanished_versions: i64,
    /// Their entries of which no record says whether Cutover saw them.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub unrecorded_entries: i64,
    /// Keys that a lock keeps on the source.
    pub locked_keys: i64,
    /// Keys that stay on the source because the target has no versions to hold their histories.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub history_keys: i64,
    /// Versions that stay on the source.
    pub retained_versions: i64,
    /// When the first retention ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_release_time: Option<Timestamp>,
    /// When the last retention ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_release_time: Option<Timestamp>,
    /// Why the latest deferred key was left.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deferred_because: Option<String>,
}
