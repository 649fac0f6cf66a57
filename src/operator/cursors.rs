//! Keeps a policy's place in the change log, in a ConfigMap that the policy owns.

use async_trait::async_trait;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PostParams;

use super::cluster::{ApiError, Cluster, config_map};
use crate::api::blocker::SubjectRef;
use crate::api::names;
use crate::engine::control::ControlError;
use crate::engine::expiry::CursorStore;

const ENTRY: &str = "bookmark.json";

pub struct Cursors {
    pub cluster: Cluster,
    pub namespace: String,
    pub policy: SubjectRef,
}

impl Cursors {
    fn name(&self) -> String {
        names::derived(&format!("sluice-cursors/{}/{}", self.policy.name, self.policy.uid))
    }
}

#[async_trait]
impl CursorStore for Cursors {
    async fn load(&self) -> Result<Option<String>, ControlError> {
        let api = self.cluster.api::<ConfigMap>(&self.namespace);
        let map = self.cluster.call_in(&self.namespace, api.get_opt(&self.name())).await?;
        Ok(map.and_then(|map| map.data?.remove(ENTRY)))
    }

    /// With no precondition: an earlier holder's late write is an older whole, which only makes events repeat.
    async fn save(&self, bookmark: &str) -> Result<(), ControlError> {
        let (api, params) = (self.cluster.api::<ConfigMap>(&self.namespace), PostParams::default());
        let map = config_map(&self.policy, self.name(), ENTRY, bookmark.into());
        match self.cluster.call_in(&self.namespace, api.replace(&self.name(), &params, &map)).await {
            Err(ApiError::Gone) => self.cluster.call_in(&self.namespace, api.create(&params, &map)).await?,
            replaced => replaced?,
        };
        Ok(())
    }
}
