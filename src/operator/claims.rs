//! Takes the name of an ObjectBucketClaim, and gives its bucket.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};

use super::cluster::{ApiError, Cluster, is_live};
use super::policy_sets::Selector;

/// A live read. The inner error says why the claim has no bucket, as the rest of a sentence about it.
pub async fn bucket_of(cluster: &Cluster, namespace: &str, name: &str) -> Result<Result<String, String>, ApiError> {
    let is_plain = |char: char| char.is_ascii_lowercase() || char.is_ascii_digit() || "-.".contains(char);
    // It goes into the path of a request.
    if !name.chars().all(is_plain) || name.starts_with('.') {
        return Ok(Err("is not a Kubernetes name".into()));
    }
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("objectbucket.io", "v1alpha1", "ObjectBucketClaim"));
    let claims = Api::<DynamicObject>::namespaced_with(cluster.client(), namespace, &kind);
    let claim = match cluster.call(claims.get(name)).await {
        Ok(claim) if is_live(&claim.metadata) => claim.data,
        Ok(_) | Err(ApiError::Gone) => return Ok(Err("does not exist".into())),
        Err(error) => return Err(error),
    };
    let Some(bucket) = claim["spec"]["bucketName"].as_str().filter(|_| claim["status"]["phase"] == "Bound") else {
        return Ok(Err("is not Bound".into()));
    };
    // Where a StorageClass names the bucket, a claim is Bound whatever its own spec says. The ConfigMap is the provisioner's word.
    let given = cluster.call_in(namespace, cluster.api::<ConfigMap>(namespace).get_opt(name)).await?;
    Ok(match given.and_then(|map| map.data?.remove("BUCKET_NAME")) {
        Some(given) if given == bucket && Selector::is_bucket_name(bucket) => Ok(given),
        _ => Err(format!("names bucket {bucket:?}, which BUCKET_NAME in its ConfigMap does not confirm")),
    })
}
