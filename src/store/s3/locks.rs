//! Asks for the parts of a version's lock that a HEAD did not show, since it leaves out what the keys may not read.

use super::S3;
use super::attributes::retention;
use super::client::sdk_key;
use super::failure::optional;
use super::xml::Element;
use crate::core::history::Attributes;
use crate::store::{Bucket, Result};

impl S3 {
    pub(super) async fn complete_lock(
        &self,
        bucket: &Bucket,
        key: &str,
        id: &str,
        attributes: &mut Attributes,
    ) -> Result<()> {
        if !bucket.object_lock {
            return Ok(());
        }
        let (key, id) = (self.exact(key)?, self.version_id(bucket, id)?);
        if attributes.retention.is_none() {
            let request =
                self.sdk.get_object_retention().bucket(&bucket.name).key(sdk_key(key)).set_version_id(id.clone());
            if let Some(reply) = optional(self.send(self.local_read("GetObjectRetention"), request.send()).await)? {
                let lock = Element::parse(&reply.body).ok_or_else(|| reply.garbled())?;
                let set = lock.get("Mode").zip(lock.get("RetainUntilDate"));
                attributes.retention = set.map(|(mode, until)| retention(mode, until)).transpose()?;
            }
        }
        if !attributes.legal_hold {
            let request = self.sdk.get_object_legal_hold().bucket(&bucket.name).key(sdk_key(key)).set_version_id(id);
            if let Some(reply) = optional(self.send(self.local_read("GetObjectLegalHold"), request.send()).await)? {
                let hold = Element::parse(&reply.body).ok_or_else(|| reply.garbled())?;
                attributes.legal_hold = hold.get("Status") == Some("ON");
            }
        }
        Ok(())
    }
}
