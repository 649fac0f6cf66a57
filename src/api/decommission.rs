//! PoolDecommission: moves buckets from one pool to another, with their whole histories.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use super::decommission_plan::*;
pub use super::decommission_status::*;
use super::switch::{CutoverMode, CutoverSpec};
use super::{LocalRef, RetryBudget, Span};

/// What to move, and how far to go.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "sluice.dev",
    version = "v1alpha1",
    kind = "PoolDecommission",
    doc = "Moves buckets from one pool to another with their whole version histories. Deleting it stops the work and deletes no data.",
    namespaced,
    status = "DecommissionStatus",
    derive = "PartialEq",
    category = "sluice",
    shortname = "move",
    shortname = "moves",
    printcolumn(name = "Source", type_ = "string", json_path = ".spec.sourcePoolRef.name"),
    printcolumn(name = "Target", type_ = "string", json_path = ".spec.targetPoolRef.name"),
    printcolumn(name = "Stage", type_ = "string", json_path = ".spec.stage"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Percent", type_ = "integer", json_path = ".status.progress.percent"),
    printcolumn(name = "Copied", type_ = "integer", json_path = ".status.progress.copiedVersions"),
    printcolumn(name = "Total", type_ = "integer", json_path = ".status.progress.totalVersions"),
    printcolumn(name = "Rate", type_ = "string", json_path = ".status.progress.rate"),
    printcolumn(name = "ETA", type_ = "string", json_path = ".status.progress.estimatedCompletionTime"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message",
        priority = "1"
    )
)]
#[x_kube(
    validation = Rule::new("has(self.buckets) != self.allBuckets")
        .message("give either buckets or allBuckets: true")
        .field_path(".buckets"),
    validation = Rule::new("has(self.buckets) == has(oldSelf.buckets) && (!has(self.buckets) || self.buckets == oldSelf.buckets)")
        .message("the choice of buckets is immutable")
        .field_path(".buckets"),
    validation = Rule::new("self.sourcePoolRef.name != self.targetPoolRef.name || (has(self.buckets) && self.buckets.all(b, has(b.targetName) && b.targetName != b.name))")
        .message("within one pool, every bucket needs a targetName that differs from its name")
        .field_path(".targetPoolRef"),
    validation = Rule::new("!has(self.report) || self.report.poolRef.name != self.sourcePoolRef.name || (has(self.buckets) && self.buckets.all(b, b.name != self.report.bucket))")
        .message("the report cannot go into a bucket that this move empties")
        .field_path(".report"),
    validation = Rule::new("!has(self.rollBack) || size(self.rollBack) == 0 || (has(self.cutover) && self.cutover.mode == 'Gateway')")
        .message("rollBack needs cutover.mode: Gateway")
        .field_path(".rollBack")
)]
#[serde(rename_all = "camelCase")]
pub struct DecommissionSpec {
    /// The StoragePool to move from. Immutable.
    #[x_kube(validation = Rule::new("self == oldSelf").message("sourcePoolRef is immutable"))]
    pub source_pool_ref: LocalRef,
    /// The StoragePool to move to. Immutable.
    #[x_kube(validation = Rule::new("self == oldSelf").message("targetPoolRef is immutable"))]
    pub target_pool_ref: LocalRef,
    /// The buckets to move. A target bucket that is missing is created. Immutable.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 10000), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub buckets: Vec<MovedBucket>,
    /// Move every bucket of the source pool, under its own name. Immutable.
    #[serde(default)]
    pub all_buckets: bool,
    /// How far to go; a later stage runs the earlier ones first. Plan only reads. Copy copies and keeps catching up.
    /// Cutover makes the target equal to the source, and gives it to the clients. Drain verifies each copy and removes the source's.
    /// Once Cutover has finished, an earlier stage means Cutover.
    #[serde(default)]
    pub stage: Stage,
    /// The buckets that go to another stage than the rest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10000), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub bucket_stages: Vec<BucketStage>,
    /// How clients change sides at Cutover. Left out, you stop the writers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cutover: Option<CutoverSpec>,
    /// The buckets whose clients the gateway switches back to the source, with every write since, and keeps there.
    /// It is too late once a bucket's Drain has begun.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10000), inner(length(min = 1, max = 255)), extend("x-kubernetes-list-type" = "set"))]
    pub roll_back: Vec<String>,
    /// Stop all work until this is false again.
    #[serde(default)]
    pub suspend: bool,
    /// The gap between passes in Copy, and between looks at versions that a lock retains.
    #[serde(default = "default_catch_up_interval")]
    pub catch_up_interval: Span,
    /// The time allowed for stragglers: between switching on the source's versioning and Drain, and between the two empty looks before Complete.
    #[serde(default = "default_settle_time")]
    pub settle_time: Span,
    /// How Drain checks a copy's bytes. ReadBack reads and hashes it. Checksum compares the ETags
    /// that the two stores computed, and reads back wherever that proves nothing.
    #[serde(default)]
    pub verify: Verify,
    /// What a change to the source's policies does to a walk in progress. Block opens a blocker. Restart walks again under the new rules.
    #[serde(default)]
    pub on_policy_change: OnPolicyChange,
    /// What Drain does when so many copies are gone from the target that it may have lost data. Block asks once. Accept goes on.
    /// Under either, a source version goes with no copy only if Cutover verified one.
    #[serde(default)]
    pub on_target_change: OnTargetChange,
    /// The findings in status.findings to go ahead with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2000))]
    pub accept_findings: Vec<AcceptedFinding>,
    /// The bucket settings to carry over; left out, all of them. Acl is for objects too. What the target has of its own is left alone.
    #[serde(default = "default_bucket_config")]
    #[schemars(length(max = 16), extend("x-kubernetes-list-type" = "set"))]
    pub bucket_config: Vec<BucketSetting>,
    /// Copy gives the target a MinIO source's users, service accounts, groups and policies, with the same keys and no more
    /// rights than they had. It needs admin keys on both pools.
    #[serde(default, skip_serializing_if = "Identities::are_skipped")]
    pub identities: Identities,
    /// How long a transient error on one key is retried before it becomes a LifecycleBlocker.
    #[serde(default)]
    pub retry_budget: RetryBudget,
    /// Where to write a record of each version, as JSON Lines.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report: Option<ReportLocation>,
}

fn default_catch_up_interval() -> Span {
    Span::from_secs(300)
}

fn default_settle_time() -> Span {
    Span::from_secs(60)
}

fn default_bucket_config() -> Vec<BucketSetting> {
    <BucketSetting as strum::VariantArray>::VARIANTS.to_vec()
}

impl DecommissionSpec {
    /// A move of no buckets yet, with every default.
    pub fn between(source: &str, target: &str) -> Self {
        let pools = serde_json::json!({"sourcePoolRef": {"name": source}, "targetPoolRef": {"name": target}});
        serde_json::from_value(pools).expect("every other field has a default")
    }

    pub fn stage_of(&self, bucket: &str) -> Stage {
        self.bucket_stages.iter().find(|own| own.name == bucket).map_or(self.stage, |own| own.stage)
    }

    pub fn mode(&self) -> CutoverMode {
        self.cutover.unwrap_or_default().mode
    }

    pub fn rolls_back(&self, bucket: &str) -> bool {
        self.roll_back.iter().any(|name| name == bucket)
    }

    pub fn carries(&self, setting: BucketSetting) -> bool {
        self.bucket_config.contains(&setting)
    }

    pub fn accepts(&self, name: FindingName, bucket: &str) -> bool {
        self.accept_findings
            .iter()
            .any(|accepted| accepted.name == name && (accepted.bucket == "*" || accepted.bucket == bucket))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MovedBucket {
    /// The bucket's name on the source pool.
    #[schemars(length(min = 1, max = 255), pattern(r"^[A-Za-z0-9][A-Za-z0-9._-]*$"))]
    pub name: String,
    /// Its name on the target pool; left out, the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255), pattern(r"^[A-Za-z0-9][A-Za-z0-9._-]*$"))]
    pub target_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BucketStage {
    /// The bucket's name on the source pool. A name that is not one of the move's buckets stops the move.
    #[schemars(length(min = 1, max = 255))]
    pub name: String,
    /// It takes the place of spec.stage for this bucket.
    pub stage: Stage,
}

impl MovedBucket {
    pub fn target(&self) -> &str {
        self.target_name.as_deref().unwrap_or(&self.name)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Identities {
    #[default]
    Skip,
    Copy,
}

impl Identities {
    pub fn are_skipped(&self) -> bool {
        *self == Self::Skip
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
pub enum Verify {
    #[default]
    ReadBack,
    Checksum,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnPolicyChange {
    #[default]
    Block,
    Restart,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnTargetChange {
    #[default]
    Block,
    Accept,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReportLocation {
    /// The StoragePool that holds the report.
    pub pool_ref: LocalRef,
    /// A bucket that exists on that pool.
    #[schemars(length(min = 1, max = 255), pattern(r"^[A-Za-z0-9][A-Za-z0-9._-]*$"))]
    pub bucket: String,
    /// What the report's keys start with, such as `retire-old/`.
    #[serde(default)]
    #[schemars(length(max = 512))]
    pub prefix: String,
}
