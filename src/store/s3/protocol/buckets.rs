//! Reads a bucket's settings.

use futures::future::OptionFuture;
use http::Method;

use super::View;
use crate::core::history::Versioning;
use crate::store::dialect::Replicas;
use crate::store::s3::client::{Request, Resource};
use crate::store::s3::xml::Element;
use crate::store::{Bucket, ErrorKind, Result, bad_response, optional};

pub fn get<'a>(operation: &'static str, bucket: &'a str, setting: &str) -> Request<'a> {
    Request::get(operation, Resource::Bucket(bucket)).flag(setting)
}

pub fn put<'a>(operation: &'static str, bucket: &'a str, setting: &str) -> Request<'a> {
    Request::new(operation, Method::PUT, Resource::Bucket(bucket)).flag(setting)
}

/// With no word of object lock or replication.
pub async fn read_versioning(view: &View, name: &str) -> Result<Bucket> {
    let answer = match view.client.send(get("GetBucketVersioning", name, "versioning")).await {
        Err(error) if error.kind == ErrorKind::NotImplemented => Element::default(),
        reply => reply?.xml("VersioningConfiguration")?,
    };
    let versioning = match answer.get("Status") {
        None => Versioning::Unversioned,
        Some("Enabled") => Versioning::Enabled,
        Some("Suspended") => Versioning::Suspended,
        Some(_) => return Err(bad_response("the bucket's versioning status is not one that S3 has")),
    };
    let excluded = answer.all("ExcludedPrefixes").flat_map(|list| list.all("Prefix"));
    let excluded_prefixes = excluded.map(|prefix| prefix.text.clone()).collect();
    let mfa_delete = answer.get("MfaDelete") == Some("Enabled");
    Ok(Bucket { name: name.to_owned(), versioning, excluded_prefixes, mfa_delete, ..Bucket::default() })
}

pub async fn read(view: &View, name: &str, expected: Versioning) -> Result<Bucket> {
    // Object lock and replication both need versioning, so they are asked about only where it is expected or found.
    let lock_and_replication = || async {
        let replication =
            (view.dialect.replicas != Replicas::Absent).then(|| get("GetBucketReplication", name, "replication"));
        let replication = OptionFuture::from(replication.map(|request| view.client.send(request)));
        tokio::join!(biased; view.client.send(get("GetObjectLockConfiguration", name, "object-lock")), replication)
    };
    let early = OptionFuture::from((expected != Versioning::Unversioned).then(lock_and_replication));
    let (bucket, early) = tokio::join!(biased; read_versioning(view, name), early);
    let mut bucket = bucket?;
    if bucket.versioning == Versioning::Unversioned {
        return Ok(bucket);
    }
    let (lock, replication) = match early {
        Some(replies) => replies,
        None => lock_and_replication().await,
    };
    if let Some(reply) = optional(lock)? {
        let lock = reply.xml("ObjectLockConfiguration")?;
        bucket.object_lock = lock.get("ObjectLockEnabled") == Some("Enabled");
        bucket.default_retention =
            lock.child("Rule").and_then(|rule| rule.child("DefaultRetention")?.get("Mode")).is_some();
    }
    if let Some(reply) = replication.map_or(Ok(None), optional)? {
        let rules = reply.xml("ReplicationConfiguration")?;
        bucket.replicates = rules.all("Rule").any(|rule| rule.get("Status") == Some("Enabled"));
    }
    Ok(bucket)
}
