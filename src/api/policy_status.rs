//! What the operator reports about a LifecyclePolicy.

use std::ops::AddAssign;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{KeySpan, Retry, never_observed};

pub const MAX_ACTIONS: usize = 200;
pub const MAX_WAVES: usize = 32;

/// How the policy's work stands. The operator writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("default" = {"observedGeneration": -1}))]
#[serde(rename_all = "camelCase")]
pub struct PolicyStatus {
    /// The generation in force. No delete that was decided under an earlier one is sent any more.
    #[serde(default = "never_observed")]
    pub observed_generation: i64,
    /// Ready, and Reconciling or Stalled while they are true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The bucket that spec.bucketClaimRef was first found to have. The policy never works on another.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub bucket: String,
    /// What the last complete scan found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_scan: Option<ScanSummary>,
    /// The generation that the last complete scan ran under. While it is not the current one, a scan is owed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scanned_generation: Option<i64>,
    /// The scan under way. After a restart it goes on from here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scan: Option<ScanProgress>,
    /// The hashes of the rules that have passed the guard.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cleared_rules: Vec<String>,
    /// A hash of the exclusions and origin time that they passed it with. A change of either has them counted again.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cleared_under: String,
    /// The terms on which each counted rule may delete or, for one that the guard holds, would after a Resume.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clearances: Vec<Clearance>,
    /// The guard's count of rules that passed it before, while that is under way. After a restart it goes on from here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recount: Option<CountProgress>,
    /// When a move gave this bucket to its clients, by the bucket's tag. It is the default of spec.useOriginTimeBefore.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cutover_time: Option<Timestamp>,
    /// What is known to be due and is still there. It leaves out what dryRun, a lock, replication or a quarantine spares.
    #[serde(default, skip_serializing_if = "Backlog::is_empty")]
    pub backlog: Backlog,
    /// The part of the backlog that the guard holds back.
    #[serde(default, skip_serializing_if = "Backlog::is_empty")]
    pub held_by_guard: Backlog,
    /// The part of the backlog that waits for spec.allowUnconditionalDelete.
    #[serde(default, skip_serializing_if = "Backlog::is_empty")]
    pub held_as_unconditional: Backlog,
    /// The value of the annotation `sluice.dev/requested-at` that was last acted on.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_requested_at: String,
    /// Failures that are being retried.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retries: Vec<Retry>,
    /// When the next known entry falls due.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_due_time: Option<Timestamp>,
    /// Since when the slowest stream of the change log has been late. Absent while they all keep up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lagging_since_time: Option<Timestamp>,
    /// One item for each rule hash and kind of action: at most 200, degraded ones first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_ACTIONS))]
    pub actions: Vec<ActionStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScanSummary {
    /// When the scan began, by the store's clock.
    #[serde(default)]
    pub start_time: Timestamp,
    /// When the scan ended.
    pub completion_time: Timestamp,
    /// The versions and markers that it listed under the rules' prefixes.
    pub versions: i64,
    /// How many of them were due.
    pub due_versions: i64,
    /// The size of those that were due.
    pub due_bytes: i64,
    /// Keys that were left alone because the store's account of them was in doubt. The log names them.
    #[serde(default)]
    pub doubtful_keys: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScanProgress {
    /// The generation that it runs under.
    pub generation: i64,
    /// When it began, by the store's clock.
    pub start_time: Timestamp,
    /// The value of `sluice.dev/requested-at` at that time.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub requested_at: String,
    /// The hashes of the rules that it is for; absent if it is for them all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<String>,
    /// The guard's count of new rules, which comes first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<CountProgress>,
    /// Every key up to this one is dealt with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    /// The ranges that are left, unless they are all that lies above the checkpoint.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left: Vec<KeySpan>,
    /// The versions and markers listed so far.
    #[serde(default)]
    pub versions: i64,
    /// Those that were due.
    #[serde(default, skip_serializing_if = "Backlog::is_empty")]
    pub due: Backlog,
    /// Those that wait for spec.allowUnconditionalDelete.
    #[serde(default, skip_serializing_if = "Backlog::is_empty")]
    pub unconditional: Backlog,
    /// Keys in doubt so far.
    #[serde(default)]
    pub doubtful_keys: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Clearance {
    /// The rule, as in actions.
    pub rule_hash: String,
    /// When its count began.
    #[serde(default)]
    pub count_time: Timestamp,
    /// The versions that its count listed, which guard.maxPercent is taken of.
    #[serde(default)]
    pub versions: i64,
    /// How many it may take at once because a person resumed it.
    #[serde(default)]
    pub approved: i64,
    /// From this time it is counted again before it deletes more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recount_time: Option<Timestamp>,
    /// The versions that it has expired since expiredSinceTime. At the guard's limit it is counted again.
    #[serde(default)]
    pub expired: i64,
    /// The first delete since the count, or since midnight UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expired_since_time: Option<Timestamp>,
    /// The LifecycleBlocker that asked about it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub blocker: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CountProgress {
    /// When it began, by the store's clock.
    pub start_time: Timestamp,
    /// Every key up to this one is counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    /// The ranges that are left, unless they are all that lies above the checkpoint.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left: Vec<KeySpan>,
    /// The versions and markers listed so far; of the whole bucket if the guard has a percentage.
    #[serde(default)]
    pub versions: i64,
    /// What each rule would expire if it were the only one.
    #[serde(default)]
    pub rules: Vec<RuleTally>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RuleTally {
    /// The rule, as in actions.
    pub rule_hash: String,
    /// What is due.
    #[serde(default, skip_serializing_if = "Backlog::is_empty")]
    pub due: Backlog,
    /// How many more fall due with it, or on the rule's date.
    #[serde(default)]
    pub soon: i64,
    /// How many fall due in each later wave. The last of 32 has all the rest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waves: Vec<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Backlog {
    /// How many versions and markers.
    pub versions: i64,
    /// Their size.
    pub bytes: i64,
    /// Since when the most overdue of them has been due.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oldest_due_time: Option<Timestamp>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.versions == 0
    }
}

impl AddAssign for Backlog {
    fn add_assign(&mut self, other: Self) {
        self.versions = self.versions.saturating_add(other.versions);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.oldest_due_time = self.oldest_due_time.into_iter().chain(other.oldest_due_time).min();
    }
}

/// The state of one action of one rule.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ActionStatus {
    /// The rule's id.
    pub rule_id: String,
    /// A hash of the rule's filter and actions. While it stays the same, this state is kept.
    pub rule_hash: String,
    /// Which of the rule's actions this is.
    pub action_kind: ActionKind,
    /// How due entries are found.
    pub mode: Mode,
    /// Why the action is not working as it should. Absent when it is healthy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub degraded_reason: Option<DegradedReason>,
    /// When it became degraded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub degraded_since_time: Option<Timestamp>,
    /// Whether a complete scan has run for this action.
    #[serde(default)]
    pub bootstrap_complete: bool,
    /// When the last scan of the rule's prefix began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_scan_time: Option<Timestamp>,
    /// When the next scan of the rule's prefix is planned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_safety_scan_time: Option<Timestamp>,
    /// For a size limit: the size of what matches, as last listed, less what the rule has deleted since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size_bytes: Option<i64>,
    /// For a size limit: its maxSize.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_size_bytes: Option<i64>,
    /// Entries judged.
    #[serde(default)]
    pub evaluated: i64,
    /// Entries expired.
    #[serde(default)]
    pub expired: i64,
    /// The size of the entries expired.
    #[serde(default)]
    pub expired_bytes: i64,
    /// Due entries that were left because of retention or a legal hold.
    #[serde(default)]
    pub skipped_object_lock: i64,
    /// Due entries that were left because the store had not yet replicated them.
    #[serde(default)]
    pub skipped_replication: i64,
    /// Failed attempts.
    #[serde(default)]
    pub errors: i64,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, strum::Display,
)]
pub enum ActionKind {
    #[default]
    ExpirationDays,
    ExpirationDate,
    NoncurrentDays,
    NewerNoncurrent,
    AbortMultipartUpload,
    ExpiredDeleteMarker,
    ExpirationAllVersions,
    DeleteMarkerAllVersions,
    SizeLimit,
    Thinning,
    ThinningVersions,
    ThinningFolders,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    #[default]
    PendingBootstrap,
    EventDriven,
    ScanAtDate,
    ScanOnly,
    Disabled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DegradedReason {
    LostLog,
    LagHigh,
    PendingFull,
    DeleteFailures,
    OperatorPaused,
    RetentionBelowHorizon,
}
