//! A store's own lifecycle configuration: read into rules, and written from them.

pub mod convert;
pub mod render;
pub mod tree;

use kube::Resource;
use serde_json::{Value, json};

use crate::api::policy::{LifecyclePolicy, PolicySpec};

/// The name of a bucket's policy, if nobody gives it another.
pub fn name_for(bucket: &str) -> String {
    bucket.to_lowercase().replace('_', "-")
}

/// Fields that a configuration says nothing about are left to their defaults.
pub fn manifest(name: &str, namespace: Option<&str>, spec: &PolicySpec) -> Value {
    let mut metadata = json!({"name": name});
    if let Some(namespace) = namespace {
        metadata["namespace"] = namespace.into();
    }
    json!({
        "apiVersion": LifecyclePolicy::api_version(&()),
        "kind": LifecyclePolicy::kind(&()),
        "metadata": metadata,
        "spec": {"poolRef": spec.pool_ref, "bucket": spec.bucket, "rules": spec.rules},
    })
}
