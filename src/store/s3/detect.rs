//! Knows a store by what it does, since forks and proxies change the `Server` header.

use http::Method;

use super::S3;
use super::exchange::{Call, Reply};
use super::xml::Element;
use crate::api::Flavor;
use crate::store::Result;

/// Every MinIO names this owner, for every user.
const MINIO_OWNER: &str = "02d6176db174dc93cb1b899f7c6078f08654445fe8cf1b6ce98d8855f66bdbf4";
const DAY_SECONDS: u64 = 86_400;

/// SeaweedFS's request id is its clock in nanoseconds and four random bytes, in upper-case hex.
fn has_seaweedfs_id(reply: &Reply) -> Option<bool> {
    let id = reply.header("x-amz-request-id").filter(|id| id.len() == 24 && !id.contains(char::is_lowercase))?;
    let second = (u128::from_str_radix(id, 16).ok()? >> 32) as i64 / 1_000_000_000;
    Some(second.abs_diff(reply.date("date")?.as_second()) < DAY_SECONDS)
}

pub fn from_bucket_list(reply: &Reply) -> Option<Flavor> {
    let answer = Element::parse(&reply.body).unwrap_or_default();
    let owner = answer.child("Owner").and_then(|owner| owner.get("ID"));
    match reply.header("server").unwrap_or_default() {
        server if owner == Some(MINIO_OWNER) || server.starts_with("MinIO") => Some(Flavor::MinIO),
        server if has_seaweedfs_id(reply) == Some(true) || server.starts_with("SeaweedFS") => Some(Flavor::SeaweedFS),
        "AmazonS3" => Some(Flavor::Aws),
        _ => None,
    }
}

impl S3 {
    /// MinIO alone gives the code of a refused HEAD in a header. That shows with keys that may not list buckets, too.
    pub(super) async fn flavor_from_error(&self) -> Result<Flavor> {
        let path = format!("/sluice-probe-{}", uuid::Uuid::new_v4());
        let reply = self.ask(Call::read("HeadBucket"), self.direct.send_at(Method::HEAD, &path)).await?;
        if reply.header("x-minio-error-code").is_some() {
            return Ok(Flavor::MinIO);
        }
        match reply.status {
            429 | 500.. if reply.status != 501 => reply.checked(self.identified).map(|_| Flavor::Generic),
            _ => Ok(Flavor::Generic),
        }
    }
}
