//! The ACLs of buckets and versions.

use http::Method;

use super::View;
use super::buckets::{get, put};
use crate::core::access::acl::{Acl, Grant, Grantee};
use crate::store::s3::client::Request;
use crate::store::s3::xml::{Element, Leaf};
use crate::store::{Bucket, Result, optional, rejected};

const ROOT: &str = "AccessControlPolicy";

/// The owner's id, and the grants to others. `None` if the store has no such thing.
async fn read(view: &View, request: Request<'_>) -> Result<Option<(String, Acl)>> {
    let reply = optional(view.client.send(request).await)?;
    let Some(policy) = reply.and_then(|reply| reply.xml(ROOT).ok()) else { return Ok(None) };
    let owner = policy.child("Owner").and_then(|owner| owner.get("ID"));
    let grant = |grant: &Element| {
        let who = grant.child("Grantee")?;
        let user = || who.get("ID").filter(|id| Some(*id) != owner).map(|id| Grantee::User(id.to_owned()));
        let grantee = who.get("URI").map(|uri| Grantee::Group(uri.to_owned())).or_else(user)?;
        Some(Grant { grantee, permission: grant.get("Permission")?.to_owned() })
    };
    let mut acl: Acl = policy.all("AccessControlList").flat_map(|list| list.all("Grant")).filter_map(grant).collect();
    acl.sort();
    acl.dedup();
    Ok(Some((owner.unwrap_or_default().to_owned(), acl)))
}

async fn write(view: &View, reading: Request<'_>, writing: Request<'_>, acl: &[Grant]) -> Result<()> {
    let (owner, _) = read(view, reading).await?.ok_or_else(|| rejected("the store does not name the owner"))?;
    let own = Grant { grantee: Grantee::User(owner.clone()), permission: "FULL_CONTROL".into() };
    let mut grants = String::new();
    for Grant { grantee, permission } in [&own].into_iter().chain(acl) {
        let (kind, name) = match grantee {
            Grantee::Group(uri) => ("Group", Leaf("URI", Some(uri))),
            Grantee::User(id) => ("CanonicalUser", Leaf("ID", Some(id))),
        };
        grants += &format!(
            "<Grant><Grantee xmlns:xsi=\"http://www.w3.org/2001/XMLSchema-instance\" xsi:type=\"{kind}\">{name}</Grantee>{}</Grant>",
            Leaf("Permission", Some(permission))
        );
    }
    let policy = format!("<Owner>{}</Owner><AccessControlList>{grants}</AccessControlList>", Leaf("ID", Some(&owner)));
    view.client.send(writing.xml(ROOT, &policy)).await.map(drop)
}

pub async fn of_bucket(view: &View, bucket: &str) -> Result<Option<(String, Acl)>> {
    read(view, get("GetBucketAcl", bucket, "acl")).await
}

pub async fn put_of_bucket(view: &View, bucket: &str, acl: &[Grant]) -> Result<()> {
    write(view, get("GetBucketAcl", bucket, "acl"), put("PutBucketAcl", bucket, "acl"), acl).await
}

pub async fn of_version(view: &View, bucket: &Bucket, key: &str, id: &str) -> Result<Option<Acl>> {
    let request = view.request("GetObjectAcl", Method::GET, bucket, key, Some(id))?;
    Ok(read(view, request.flag("acl")).await?.map(|(_, acl)| acl))
}

pub async fn put_of_version(view: &View, bucket: &Bucket, key: &str, id: &str, acl: &[Grant]) -> Result<()> {
    let request = |operation, method| view.request(operation, method, bucket, key, Some(id)).map(|it| it.flag("acl"));
    write(view, request("GetObjectAcl", Method::GET)?, request("PutObjectAcl", Method::PUT)?, acl).await
}
