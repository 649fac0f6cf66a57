//! Users, their keys and their rights, through the vendor's admin API.

use std::collections::BTreeSet;

use async_trait::async_trait;
use ring::hmac;

use super::S3;
use super::protocol::acls;
use super::vendor::Admin;
use crate::core::access::tenant::{Identity, Name, Tenant};
use crate::store::{Identities, NO_ADMIN, Result, Store, lacking};

impl S3 {
    pub(super) fn admin(&self) -> Result<&dyn Admin> {
        self.vendor.admin().ok_or_else(|| lacking(NO_ADMIN))
    }
}

#[async_trait]
impl Identities for S3 {
    async fn tenant(&self, keys: &[&str]) -> Result<Tenant> {
        self.admin()?.tenant(&self.view, keys).await
    }

    async fn deployment(&self) -> Result<String> {
        self.admin()?.deployment(&self.view).await
    }

    async fn knows_key(&self, key: &str) -> Result<bool> {
        Ok(self.objection_to_key(key, self.view.client.region()).await?.is_none())
    }

    async fn put_identity(&self, name: &Name, wanted: &Identity, present: Option<&Identity>) -> Result<()> {
        self.admin()?.put_identity(&self.view, name, wanted, present).await
    }

    async fn put_coarse_rights(&self, key: &str, bucket: &str, actions: &BTreeSet<String>) -> Result<()> {
        self.admin()?.put_coarse_rights(&self.view, key, bucket, actions).await
    }

    async fn owner(&self, bucket: &str) -> Result<Option<String>> {
        Ok(acls::of_bucket(&self.view, bucket).await?.map(|(owner, _)| owner))
    }

    fn seal(&self, text: &str) -> Option<String> {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.view.client.keys()?.1.as_bytes());
        Some(hex::encode(hmac::sign(&key, format!("sluice identity\n{text}").as_bytes())))
    }
}
