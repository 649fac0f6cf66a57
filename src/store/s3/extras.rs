//! Looks for what a version has beside its attributes: an additional checksum, and grants in its ACL.

use http::Method;

use super::S3;
use super::client::sdk_key;
use super::exchange::Call;
use super::xml::Element;
use crate::api::Flavor;
use crate::core::history::Entry;
use crate::store::{Bucket, Extras, Result, flavor};

const CHECKSUM_PREFIX: &str = "x-amz-checksum-";

fn grants_to_others(policy: &Element) -> bool {
    let owner = policy.child("Owner").and_then(|owner| owner.get("ID"));
    let mut grantees =
        policy.all("AccessControlList").flat_map(|list| list.all("Grant")).flat_map(|grant| grant.all("Grantee"));
    grantees.any(|grantee| grantee.get("URI").is_some() || grantee.get("ID") != owner)
}

impl S3 {
    pub(super) async fn read_extras(&self, bucket: &Bucket, key: &str, version: &Entry) -> Result<Extras> {
        if version.is_marker() || flavor::is_aliased(self.flavor, key) {
            return Ok(Extras::default());
        }
        let call = self.entry_read("HeadObject", bucket, Some(&version.id))?.header("x-amz-checksum-mode", "ENABLED");
        let checksum = match self.send(call, self.direct.send(Method::HEAD, &bucket.name, key)).await {
            Ok(reply) => reply.headers.iter_bytes().any(|(name, _)| name.starts_with(CHECKSUM_PREFIX)),
            Err(error) if error.is_transient() => return Err(error),
            Err(_) => false,
        };
        // MinIO keeps no ACLs.
        if self.flavor == Flavor::MinIO {
            return Ok(Extras { checksum, acl: false });
        }
        let request = self.sdk.get_object_acl().bucket(&bucket.name).key(sdk_key(key));
        let request = request.set_version_id(self.version_id(bucket, &version.id)?);
        let acl = match self.send(Call::read("GetObjectAcl"), request.send()).await {
            Ok(reply) => reply.xml("AccessControlPolicy").is_ok_and(|policy| grants_to_others(&policy)),
            Err(error) if error.is_transient() => return Err(error),
            Err(_) => false,
        };
        Ok(Extras { checksum, acl })
    }
}
