//! Takes a policy, and finds the others on its bucket, in every namespace that the user may read.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use k8s_openapi::api::core::v1::Namespace;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use crate::api::policy::LifecyclePolicy;
use crate::api::pool::StoragePool;
use crate::cli::cluster::Session;
use crate::cli::plan::Manifest;
use crate::operator::cluster::{ApiError, is_live};

#[derive(Default)]
pub struct Others {
    /// Those with a rule for the key. Each name has its namespace, if that is not the user's.
    pub found: Vec<Manifest>,
    /// What could not be counted, in words.
    pub gaps: Vec<String>,
}

pub async fn find(session: &Session, own: &LifecyclePolicy, key: &str) -> Others {
    let mut others = Others::default();
    let (pool_of, mut endpoints) =
        (|it: &LifecyclePolicy| (it.namespace(), it.spec.pool_ref.name.clone()), BTreeMap::new());
    for resource in namesakes(session, &own.spec.bucket, &mut others.gaps).await {
        let Ok(other) = Manifest::try_from(resource.clone()) else { continue };
        if resource.metadata.uid == own.metadata.uid || !is_live(&resource.metadata) || !other.policy.concerns(key) {
            continue;
        }
        let name = match resource.namespace().filter(|namespace| *namespace != session.namespace) {
            Some(namespace) => format!("{namespace}/{}", resource.name_any()),
            None => resource.name_any(),
        };
        if pool_of(&resource) != pool_of(own) {
            for one in [own, &resource] {
                if let Entry::Vacant(slot) = endpoints.entry(pool_of(one)) {
                    slot.insert(endpoint(session, one).await);
                }
            }
            let doubt = match (&endpoints[&pool_of(own)], &endpoints[&pool_of(&resource)]) {
                // With no pool, it deletes nothing.
                (_, Err(ApiError::Gone)) => continue,
                (Ok(ours), Ok(theirs)) if ours == theirs => None,
                (Ok(_), Ok(theirs)) => Some(format!("it reaches its bucket at {theirs}")),
                (Err(error), _) | (_, Err(error)) => Some(format!("a pool cannot be read ({error})")),
            };
            if let Some(doubt) = doubt {
                others.gaps.push(format!(
                    "Policy {name} is not counted, because {doubt}. If that is the same store, it has a rule for this key."
                ));
                continue;
            }
        }
        others.found.push(Manifest { name, ..other });
    }
    others
}

/// The policies on any bucket of this name.
async fn namesakes(session: &Session, bucket: &str, gaps: &mut Vec<String>) -> Vec<LifecyclePolicy> {
    let cluster = &session.cluster;
    let list = async |namespace: Option<&str>| {
        let listed = cluster.policies_on(namespace, None, bucket).await?;
        Ok::<Vec<_>, ApiError>(listed.into_iter().filter_map(|object| object.try_parse().ok()).collect())
    };
    let refusal = match list(None).await {
        Ok(policies) => return policies,
        Err(refusal) => refusal,
    };
    let namespaces = cluster.call(Api::<Namespace>::all(cluster.client()).list_metadata(&ListParams::default())).await;
    let names = namespaces
        .as_ref()
        .map_or(vec![session.namespace.clone()], |all| all.iter().map(ResourceExt::name_any).collect());
    let (mut policies, mut read) = (Vec::new(), Vec::new());
    for name in &names {
        if let Ok(found) = list(Some(name)).await {
            policies.extend(found);
            read.push(name.as_str());
        }
    }
    if namespaces.is_err() || read.len() < names.len() {
        let read = if read.is_empty() { "none".to_owned() } else { read.join(", ") };
        gaps.push(format!(
            "Not every namespace's policies could be read, and one of those may expire this key sooner. \
             Namespaces read: {read}. The API server says: {refusal}"
        ));
    }
    policies
}

async fn endpoint(session: &Session, policy: &LifecyclePolicy) -> Result<String, ApiError> {
    let pools = session.cluster.api::<StoragePool>(&policy.namespace().unwrap_or_default());
    Ok(canonical(&session.cluster.call(pools.get(&policy.spec.pool_ref.name)).await?.spec.endpoint))
}

/// One spelling for each endpoint.
fn canonical(endpoint: &str) -> String {
    let endpoint = endpoint.trim_end_matches('/').to_ascii_lowercase();
    let usual_port = if endpoint.starts_with("https:") { ":443" } else { ":80" };
    endpoint.strip_suffix(usual_port).unwrap_or(&endpoint).trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_endpoint_are_equal() {
        for spelling in ["https://s3.example.com/", "https://S3.Example.com:443", "https://s3.example.com.:443/"] {
            assert_eq!(canonical(spelling), "https://s3.example.com");
        }
        assert_ne!(canonical("http://s3.example.com:443"), canonical("http://s3.example.com"));
    }
}
