//! LifecycleBlocker: a decision that waits for a person.

use jiff::Timestamp;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use super::common::Stream;
use super::{PolicyVersion, Span};

/// What stopped, and where. The operator writes it; it cannot be changed.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "sluice.dev",
    version = "v1alpha1",
    kind = "LifecycleBlocker",
    doc = "Work that Sluice stopped because it could not be sure. Resolve it with `kubectl edit`, by setting status.resolution.",
    namespaced,
    status = "BlockerStatus",
    derive = "PartialEq",
    category = "sluice",
    shortname = "blocker",
    shortname = "blockers",
    selectable = ".spec.subjectRef.uid",
    selectable = ".spec.subjectRef.name",
    selectable = ".spec.bucket",
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".spec.reason"),
    printcolumn(name = "Subject", type_ = "string", json_path = ".spec.subjectRef.name"),
    printcolumn(name = "Bucket", type_ = "string", json_path = ".spec.bucket"),
    printcolumn(name = "Key", type_ = "string", json_path = ".spec.key"),
    printcolumn(name = "Resolution", type_ = "string", json_path = ".status.resolution"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message", priority = "1")
)]
#[x_kube(validation = Rule::new("self == oldSelf").message("spec is immutable; to resolve the blocker, edit status.resolution"))]
#[serde(rename_all = "camelCase")]
pub struct BlockerSpec {
    /// The resource whose work is held.
    pub subject_ref: SubjectRef,
    /// The stream of work that is held.
    pub stream: Stream,
    /// The kind of failure.
    pub reason: BlockerReason,
    /// The bucket; for a move, the source bucket.
    #[schemars(length(max = 255))]
    pub bucket: String,
    /// The key, unless the failure concerns the whole bucket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 4096))]
    pub key: Option<String>,
    /// The version or marker that failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub version_id: Option<String>,
    /// The multipart upload that failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub upload_id: Option<String>,
    /// The id of the rule that asked for the action.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 255))]
    pub rule_id: Option<String>,
    /// The hash of that rule, as in the policy's status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16))]
    pub rule_hash: Option<String>,
    /// The kind of action, as in the policy's status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub action_kind: Option<String>,
    /// The filer whose change log is held.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 300))]
    pub filer: Option<String>,
    /// How far behind now the held stream reads the change log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delay: Option<Span>,
    /// The time of the held event in the change log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<Timestamp>,
    /// The policy generations that Resume approves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 200))]
    pub policies: Vec<PolicyVersion>,
}

impl LifecycleBlocker {
    /// Whether it is the guard's, for this generation of its policy.
    pub fn guards(&self, generation: i64) -> bool {
        self.spec.reason == BlockerReason::GuardExceeded
            && self.spec.policies.iter().any(|policy| policy.generation == generation)
    }

    /// The hash of a rule that it keeps from deleting, whatever the policy's status says.
    pub fn held_rule(&self, generation: i64) -> Option<&str> {
        let resumed = self.resolution() == Resolution::Resume;
        self.spec.rule_hash.as_deref().filter(|_| self.guards(generation) && self.phase() == Phase::Open && !resumed)
    }

    /// The key that no rule may touch until a person answers.
    pub fn held_key(&self) -> Option<&str> {
        self.spec.key.as_deref().filter(|_| self.phase() != Phase::Resolved && !self.is_answered())
    }
}

/// Names a LifecyclePolicy or a PoolDecommission in the same namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SubjectRef {
    /// LifecyclePolicy or PoolDecommission.
    #[schemars(length(max = 64))]
    pub kind: String,
    /// The resource's name.
    #[schemars(length(max = 253))]
    pub name: String,
    /// The resource's uid.
    #[schemars(length(max = 64))]
    pub uid: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum BlockerReason {
    AccessDenied,
    RetryBudgetExhausted,
    PolicyChanged,
    GuardExceeded,
    TargetConflict,
    VerificationFailed,
    LostLog,
    UndeleteOvertaken,
    #[default]
    Rejected,
}

/// Where the blocker stands, and your answer to it.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("self.resolution != 'Quarantine' || self.resolutionReason.trim() != ''")
    .message("Quarantine needs a resolutionReason")
    .field_path(".resolutionReason"))]
#[serde(rename_all = "camelCase")]
pub struct BlockerStatus {
    /// Edit this. Retry tries the key now. Resume clears the blocker and goes on from the same place.
    /// Quarantine leaves the key where it is and goes past it. None of them orders a delete: live state is judged again.
    #[serde(default)]
    pub resolution: Resolution,
    /// Why you chose the resolution. Required for Quarantine, and audited.
    #[serde(default)]
    #[schemars(length(max = 1024))]
    pub resolution_reason: String,
    /// Open, Resolved or Quarantined. The operator writes it.
    #[serde(default)]
    pub phase: Phase,
    /// What happened, and what to do.
    #[serde(default)]
    pub message: String,
    /// The store's latest answer.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_error: String,
    /// How many times Retry has failed.
    #[serde(default)]
    pub retry_count: i32,
    /// When the failure was first seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_seen_time: Option<Timestamp>,
    /// When the work was last tried.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_retry_time: Option<Timestamp>,
    /// When the blocker was resolved. It is deleted a day later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolved_time: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Resolution {
    #[default]
    Pending,
    Retry,
    Resume,
    Quarantine,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Open,
    Resolved,
    Quarantined,
}
