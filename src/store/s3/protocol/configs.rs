//! A bucket's configuration documents.

use http::Method;

use super::View;
use super::buckets::{get, put};
use crate::store::BucketConfig::{self, *};
use crate::store::s3::client::{Request, Resource};
use crate::store::s3::xml::Element;
use crate::store::{Result, optional, rejected};

/// Its query parameter, and the operation that reads it.
fn address(which: BucketConfig) -> (&'static str, &'static str) {
    match which {
        Lifecycle => ("lifecycle", "GetBucketLifecycleConfiguration"),
        Cors => ("cors", "GetBucketCors"),
        Policy => ("policy", "GetBucketPolicy"),
        Encryption => ("encryption", "GetBucketEncryption"),
        ObjectLock => ("object-lock", "GetObjectLockConfiguration"),
        Website => ("website", "GetBucketWebsite"),
        Quota => ("quota", "GetBucketQuota"),
        Acl => ("acl", "GetBucketAcl"),
        PublicAccessBlock => ("publicAccessBlock", "GetPublicAccessBlock"),
        OwnershipControls => ("ownershipControls", "GetBucketOwnershipControls"),
        Notification => ("notification", "GetBucketNotificationConfiguration"),
        Logging => ("logging", "GetBucketLogging"),
        RequestPayment => ("requestPayment", "GetBucketRequestPayment"),
        Accelerate => ("accelerate", "GetBucketAccelerateConfiguration"),
        Inventory => ("inventory", "ListBucketInventoryConfigurations"),
        Analytics => ("analytics", "ListBucketAnalyticsConfigurations"),
        Metrics => ("metrics", "ListBucketMetricsConfigurations"),
        IntelligentTiering => ("intelligent-tiering", "ListBucketIntelligentTieringConfigurations"),
    }
}

/// Some settings have a document even where nobody has set them.
fn is_set(which: BucketConfig, document: &Element) -> bool {
    match which {
        PublicAccessBlock => document.children.iter().any(|switch| switch.text == "true"),
        OwnershipControls => {
            document.all("Rule").any(|rule| rule.get("ObjectOwnership") == Some("BucketOwnerEnforced"))
        }
        RequestPayment => document.get("Payer") == Some("Requester"),
        Accelerate => document.get("Status") == Some("Enabled"),
        Inventory | Analytics | Metrics | IntelligentTiering => {
            document.children.iter().any(|it| it.name.ends_with("Configuration"))
        }
        _ => !document.children.is_empty(),
    }
}

pub async fn read(view: &View, bucket: &str, which: BucketConfig) -> Result<Option<String>> {
    let (setting, operation) = address(which);
    let reply = view.client.ask(get(operation, bucket, setting)).await?;
    let is_bare = view.dialect.bare_absences && reply.status == 404 && reply.body.is_empty();
    // Ceph answers so unless websites are switched on.
    let is_off = which == Website && reply.status == 405;
    // A store that does not know the setting can take the request for a listing.
    if is_bare || is_off || optional(reply.check())?.is_none() || reply.xml("ListBucketResult").is_ok() {
        return Ok(None);
    }
    match which {
        Policy => {}
        Lifecycle => drop(reply.xml("LifecycleConfiguration")?),
        Cors => drop(reply.xml("CORSConfiguration")?),
        Encryption => drop(reply.xml("ServerSideEncryptionConfiguration")?),
        ObjectLock => drop(reply.xml("ObjectLockConfiguration")?),
        _ if reply.any_xml().is_ok_and(|document| is_set(which, &document)) => {}
        _ => return Ok(None),
    }
    String::from_utf8(reply.body.to_vec()).map(Some).map_err(|_| reply.garbled())
}

pub async fn write(view: &View, bucket: &str, which: BucketConfig, document: &str) -> Result<()> {
    let operation = match which {
        Cors => "PutBucketCors",
        Policy => "PutBucketPolicy",
        Encryption => "PutBucketEncryption",
        ObjectLock => "PutObjectLockConfiguration",
        Website => "PutBucketWebsite",
        PublicAccessBlock => "PutPublicAccessBlock",
        _ => return Err(rejected("Sluice does not write this setting so")),
    };
    // Ceph gives the document under another name than it takes.
    let document = document.replace("BlockPublicAccessBlockConfiguration", "PublicAccessBlockConfiguration");
    let content_type = if which == Policy { "text/plain" } else { "application/xml" };
    view.client.send(put(operation, bucket, address(which).0).document(content_type, document)).await.map(drop)
}

pub async fn remove(view: &View, bucket: &str, which: BucketConfig) -> Result<()> {
    let operation = match which {
        Cors => "DeleteBucketCors",
        Policy => "DeleteBucketPolicy",
        Website => "DeleteBucketWebsite",
        PublicAccessBlock => "DeletePublicAccessBlock",
        _ => return Err(rejected("Sluice does not remove this setting")),
    };
    view.client
        .send(Request::new(operation, Method::DELETE, Resource::Bucket(bucket)).flag(address(which).0))
        .await
        .map(drop)
}
