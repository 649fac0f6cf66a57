//! What a client can ask of a bucket: the permission that MinIO checks for it, and its names on the other stores.

use crate::api::Flavor;

/// What a permission's patterns are matched with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// An object's key.
    Object,
    /// A listing's prefix.
    Listing,
    /// Nothing: it is held for the bucket or not.
    Bucket,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Operation {
    /// MinIO wants all of these.
    pub needs: &'static [&'static str],
    /// It also refuses if this one is denied.
    pub also_denied_by: Option<&'static str>,
    pub level: Level,
    /// With spaces between them; empty if the store cannot grant it, or would grant more with it.
    seaweedfs: &'static str,
    ceph: &'static str,
}

impl Operation {
    pub fn name(&self) -> &'static str {
        self.also_denied_by.unwrap_or(self.needs[0])
    }

    pub fn actions_on(&self, store: Flavor) -> impl Iterator<Item = &'static str> + use<> {
        if store == Flavor::SeaweedFS { self.seaweedfs } else { self.ceph }.split_whitespace()
    }
}

const fn of(level: Level, needs: &'static [&'static str], seaweedfs: &'static str, ceph: &'static str) -> Operation {
    Operation { needs, also_denied_by: None, level, seaweedfs, ceph }
}

const fn alike(level: Level, needs: &'static [&'static str]) -> Operation {
    of(level, needs, needs[0], needs[0])
}

const fn nowhere(level: Level, needs: &'static [&'static str]) -> Operation {
    of(level, needs, "", "")
}

/// The actions that only SeaweedFS has. Other stores refuse a policy that names one.
pub const SEAWEEDFS_ONLY: [&str; 4] =
    ["CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload", "DeleteBucketTagging"];

pub const OPERATIONS: &[Operation] = {
    use Level::{Bucket, Listing, Object};
    &[
        of(Object, &["GetObject"], "GetObject GetObjectVersion", "GetObject GetObjectVersion"),
        of(Object, &["GetObjectAttributes", "GetObject"], "GetObjectAttributes", ""),
        of(Object, &["PutObject"], "PutObject CreateMultipartUpload UploadPart CompleteMultipartUpload", "PutObject"),
        alike(Object, &["DeleteObject"]),
        Operation {
            also_denied_by: Some("DeleteObjectVersion"),
            ..of(Object, &["DeleteObject"], "DeleteObjectVersion", "DeleteObjectVersion")
        },
        alike(Object, &["AbortMultipartUpload"]),
        alike(Object, &["ListMultipartUploadParts"]),
        of(Object, &["GetObjectTagging"], "GetObjectTagging", "GetObjectTagging GetObjectVersionTagging"),
        of(Object, &["PutObjectTagging"], "PutObjectTagging", "PutObjectTagging PutObjectVersionTagging"),
        of(Object, &["DeleteObjectTagging"], "DeleteObjectTagging", "DeleteObjectTagging DeleteObjectVersionTagging"),
        alike(Object, &["GetObjectRetention"]),
        alike(Object, &["PutObjectRetention"]),
        alike(Object, &["GetObjectLegalHold"]),
        alike(Object, &["PutObjectLegalHold"]),
        of(Object, &["BypassGovernanceRetention"], "", "BypassGovernanceRetention"),
        nowhere(Object, &["RestoreObject"]),
        of(Listing, &["ListBucket"], "ListBucket ListBucketVersions", "ListBucket ListBucketVersions"),
        alike(Listing, &["ListBucketVersions"]),
        alike(Bucket, &["ListBucketMultipartUploads"]),
        alike(Bucket, &["GetBucketLocation"]),
        alike(Bucket, &["GetBucketPolicy"]),
        alike(Bucket, &["GetBucketTagging"]),
        alike(Bucket, &["GetBucketVersioning"]),
        alike(Bucket, &["GetLifecycleConfiguration"]),
        alike(Bucket, &["GetBucketObjectLockConfiguration"]),
        of(Bucket, &["GetBucketCors"], "GetBucketCors", "GetBucketCORS"),
        // SeaweedFS can check a request as one of these, and carry it out as a write of the bucket policy.
        of(Bucket, &["PutBucketTagging"], "", "PutBucketTagging"),
        of(Bucket, &["PutBucketVersioning"], "", "PutBucketVersioning"),
        of(Bucket, &["PutLifecycleConfiguration"], "", "PutLifecycleConfiguration"),
        of(Bucket, &["PutBucketObjectLockConfiguration"], "", "PutBucketObjectLockConfiguration"),
        of(Bucket, &["PutBucketCors"], "", "PutBucketCORS"),
        // The bucket policy holds every key's rights, so whoever writes it has them all.
        nowhere(Bucket, &["PutBucketPolicy"]),
        nowhere(Bucket, &["DeleteBucketPolicy"]),
        // SeaweedFS deletes a bucket that is not empty.
        of(Bucket, &["DeleteBucket"], "", "DeleteBucket"),
        nowhere(Bucket, &["CreateBucket"]),
        nowhere(Bucket, &["ListAllMyBuckets"]),
        nowhere(Bucket, &["GetEncryptionConfiguration"]),
        nowhere(Bucket, &["PutEncryptionConfiguration"]),
        nowhere(Bucket, &["GetBucketNotification"]),
        nowhere(Bucket, &["PutBucketNotification"]),
        nowhere(Bucket, &["ListenBucketNotification"]),
        nowhere(Bucket, &["GetReplicationConfiguration"]),
        nowhere(Bucket, &["PutReplicationConfiguration"]),
    ]
};
