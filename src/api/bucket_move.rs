//! BucketMove: one bucket of a PoolDecommission, with its checkpoint. The operator makes and writes it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::blocker::SubjectRef;
use super::decommission::{BucketStatus, Stage};

/// Which bucket it is. What to do with it is in the PoolDecommission.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "sluice.dev",
    version = "v1alpha1",
    kind = "BucketMove",
    doc = "Where one bucket of a PoolDecommission stands. The operator makes one for each bucket, and nobody else need write it.",
    namespaced,
    status = "BucketMoveStatus",
    derive = "PartialEq",
    category = "sluice",
    selectable = ".spec.subjectRef.uid",
    selectable = ".spec.subjectRef.name",
    selectable = ".spec.bucket",
    printcolumn(name = "Move", type_ = "string", json_path = ".spec.subjectRef.name"),
    printcolumn(name = "Bucket", type_ = "string", json_path = ".spec.bucket"),
    printcolumn(name = "Stage", type_ = "string", json_path = ".status.stage"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Percent", type_ = "integer", json_path = ".status.progress.percent"),
    printcolumn(name = "Copied", type_ = "integer", json_path = ".status.progress.copiedVersions"),
    printcolumn(name = "Behind", type_ = "integer", json_path = ".status.lastPass.behindVersions"),
    printcolumn(name = "Lag", type_ = "date", json_path = ".status.lastPass.startTime"),
    printcolumn(name = "Stop", type_ = "string", json_path = ".status.estimatedStop", priority = "1"),
    printcolumn(name = "Clients", type_ = "string", json_path = ".status.switch.clients", priority = "1"),
    printcolumn(name = "Lag keys", type_ = "integer", json_path = ".status.switch.lagKeys", priority = "1"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message", priority = "1")
)]
#[x_kube(validation = Rule::new("self == oldSelf").message("a BucketMove's spec is immutable; edit its PoolDecommission"))]
#[serde(rename_all = "camelCase")]
pub struct BucketMoveSpec {
    /// The PoolDecommission that it belongs to.
    pub subject_ref: SubjectRef,
    /// The StoragePool that the bucket is moved from.
    pub source_pool: String,
    /// The bucket's name there.
    pub bucket: String,
    /// The StoragePool that it is moved to.
    pub target_pool: String,
    /// Its name there.
    pub target_name: String,
}

/// How far the bucket has come, and its checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BucketMoveStatus {
    /// The stage that the bucket's work follows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<Stage>,
    /// A hash of what the PoolDecommission asks of this bucket, as the bucket's work follows it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_spec: Option<i64>,
    /// Ready (the stage is reached), Reconciling and Stalled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    #[serde(flatten)]
    pub bucket: BucketStatus,
}

impl BucketMove {
    pub fn state(&self) -> Option<&BucketStatus> {
        Some(&self.status.as_ref()?.bucket)
    }
}
