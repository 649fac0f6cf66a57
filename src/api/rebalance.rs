//! PoolRebalance: evens out how full several pools are, by moving whole buckets.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::LocalRef;
use super::decommission::{MovePhase, Stage};

/// Which pools to even out, and how far to take the moves. The plan is made once, so only stage can be changed.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "sluice.dev",
    version = "v1alpha1",
    kind = "PoolRebalance",
    doc = "Evens out used/capacity across pools by moving whole buckets, each through a PoolDecommission that it owns. Deleting it deletes those and no data.",
    namespaced,
    status = "RebalanceStatus",
    derive = "PartialEq",
    category = "sluice",
    shortname = "rebalance",
    shortname = "rebalances",
    printcolumn(name = "Stage", type_ = "string", json_path = ".spec.stage"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message")
)]
#[serde(rename_all = "camelCase")]
pub struct RebalanceSpec {
    /// The StoragePools to even out. Each needs spec.capacity. Immutable.
    #[schemars(length(min = 2, max = 16), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("poolRefs is immutable; create a new PoolRebalance for a new plan"))]
    pub pool_refs: Vec<LocalRef>,
    /// How many percentage points a pool's use may lie from that of all the pools together. Immutable.
    #[serde(default = "default_tolerance")]
    #[schemars(range(min = 0, max = 100))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("tolerancePercent is immutable; create a new PoolRebalance for a new plan"))]
    pub tolerance_percent: i32,
    /// Buckets that stay where they are, by name. Their bytes still count. Immutable.
    #[serde(default)]
    #[schemars(length(max = 1000), inner(length(min = 1, max = 255)), extend("x-kubernetes-list-type" = "set"))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("excludeBuckets is immutable; create a new PoolRebalance for a new plan"))]
    pub exclude_buckets: Vec<String>,
    /// Plan only reads. Copy starts every move. Set Cutover and Drain on each move, as its clients are ready.
    /// A move whose stage you have changed no longer follows this field.
    #[serde(default)]
    pub stage: RebalanceStage,
}

fn default_tolerance() -> i32 {
    5
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RebalanceStage {
    #[default]
    Plan,
    Copy,
}

impl From<RebalanceStage> for Stage {
    fn from(stage: RebalanceStage) -> Self {
        match stage {
            RebalanceStage::Plan => Self::Plan,
            RebalanceStage::Copy => Self::Copy,
        }
    }
}

/// The plan, and where its moves stand. The operator writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("default" = {"observedGeneration": -1}))]
#[serde(rename_all = "camelCase")]
pub struct RebalanceStatus {
    /// The generation that this status describes.
    #[serde(default = "super::never_observed")]
    pub observed_generation: i64,
    /// Planning, Planned, Moving or Complete.
    #[serde(default)]
    pub phase: RebalancePhase,
    /// Ready (every move has reached its stage), Reconciling and Stalled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// When the plan was fixed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub planned_time: Option<Timestamp>,
    /// Whether the plan brings every pool within the tolerance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub within_tolerance: Option<bool>,
    /// Each pool as it was measured, and as it will be.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<PoolUse>,
    /// The plan: at most 100 moves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moves: Vec<PlannedMove>,
    /// Buckets that could not be considered: the 200 largest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<SkippedBucket>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RebalancePhase {
    #[default]
    Planning,
    Planned,
    Moving,
    Complete,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolUse {
    /// The StoragePool.
    pub name: String,
    /// The size of all its versions, apart from those that MinIO has moved to a tier.
    pub used_bytes: i64,
    /// The same, as a share of its capacity.
    pub used_percent: i64,
    /// That share once every move is Complete.
    pub planned_percent: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PlannedMove {
    /// The bucket, which keeps its name.
    pub bucket: String,
    /// The pool that it leaves.
    pub from: String,
    /// The pool that it goes to.
    pub to: String,
    /// Its size when it was measured.
    pub bytes: i64,
    /// The PoolDecommission that moves it.
    pub decommission: String,
    /// That PoolDecommission's phase.
    #[serde(default)]
    pub phase: MovePhase,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SkippedBucket {
    /// The bucket.
    pub bucket: String,
    /// The pool that holds it.
    pub pool: String,
    /// Why it stays.
    pub reason: SkipReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SkipReason {
    Excluded,
    TransitionedVersions,
    InAnotherMove,
    HoldsTier,
    NameTaken,
}
