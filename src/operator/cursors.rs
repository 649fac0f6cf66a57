//! Keeps a policy's place in the change log, in a ConfigMap that the policy owns.

use async_trait::async_trait;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};

use super::cluster::owned_by;
use super::cluster::{ApiError, Cluster};
use crate::api::blocker::SubjectRef;
use crate::api::names;
use crate::engine::control::ControlError;
use crate::engine::expiry::CursorStore;

const ENTRY: &str = "bookmark.json";

pub struct Cursors {
    cluster: Cluster,
    namespace: String,
    api: Api<ConfigMap>,
    name: String,
    policy: SubjectRef,
}

impl Cursors {
    pub fn new(cluster: &Cluster, namespace: &str, policy: &SubjectRef) -> Self {
        let name = names::derived(&format!("sluice-cursors/{}/{}", policy.name, policy.uid));
        Self {
            cluster: cluster.clone(),
            namespace: namespace.into(),
            api: cluster.api(namespace),
            name,
            policy: policy.clone(),
        }
    }
}

#[async_trait]
impl CursorStore for Cursors {
    async fn load(&self) -> Result<Option<String>, ControlError> {
        let map = self.cluster.call_in(&self.namespace, self.api.get_opt(&self.name)).await?;
        Ok(map.and_then(|map| map.data?.remove(ENTRY)))
    }

    /// With no precondition: an earlier holder's late write is an older whole, which only makes events repeat.
    async fn save(&self, bookmark: &str) -> Result<(), ControlError> {
        let map = ConfigMap {
            metadata: ObjectMeta {
                name: Some(self.name.clone()),
                labels: Some([(names::MANAGED_BY.0.into(), names::MANAGED_BY.1.into())].into()),
                owner_references: Some(vec![owned_by(&self.policy)]),
                ..Default::default()
            },
            data: Some([(ENTRY.into(), bookmark.into())].into()),
            ..Default::default()
        };
        let params = PostParams::default();
        match self.cluster.call_in(&self.namespace, self.api.replace(&self.name, &params, &map)).await {
            Err(ApiError::Gone) => self.cluster.call_in(&self.namespace, self.api.create(&params, &map)).await?,
            replaced => replaced?,
        };
        Ok(())
    }
}
