//! Requests about a bucket as a whole: its settings, tags and configuration documents.

use aws_sdk_s3::types::{
    BucketVersioningStatus, CorsConfiguration, CreateBucketConfiguration, ServerSideEncryptionConfiguration,
    VersioningConfiguration,
};
use jiff::Timestamp;

use super::S3;
use super::attributes::{read_tag_set, tagging};
use super::exchange::Call;
use super::failure::{bad_response, optional, rejected};
use super::xml::Element;
use crate::api::Flavor;
use crate::core::history::{Tags, Versioning};
use crate::store::{Bucket, BucketConfig, ErrorKind, Result};

const MAX_BUCKET_PAGES: usize = 100;
const DEFAULT_REGION: &str = "us-east-1";

impl S3 {
    pub(super) async fn read_clock(&self, bucket: &str) -> Result<Timestamp> {
        if let Some(now) = self.learnt.clock.now() {
            return Ok(now);
        }
        let reply = self.ask(Call::read("HeadBucket"), self.sdk.head_bucket().bucket(bucket).send()).await?;
        match self.learnt.clock.now() {
            Some(now) => Ok(now),
            None => reply.checked(self.identified).and(Err(bad_response("the store's answers carry no Date"))),
        }
    }

    pub(super) async fn list_buckets(&self) -> Result<Vec<String>> {
        let (mut names, mut token) = (Vec::new(), None);
        for _ in 0..MAX_BUCKET_PAGES {
            let request = self.sdk.list_buckets().set_continuation_token(token);
            let answer = self.send(Call::read("ListBuckets"), request.send()).await?.xml("ListAllMyBucketsResult")?;
            for bucket in answer.all("Buckets").flat_map(|buckets| buckets.all("Bucket")) {
                names.push(bucket.need("Name")?.to_owned());
            }
            token = answer.get("ContinuationToken").map(str::to_owned);
            if token.is_none() {
                names.sort();
                return Ok(names);
            }
        }
        Err(bad_response("the list of buckets does not end"))
    }

    async fn read_versioning(&self, name: &str) -> Result<Bucket> {
        let reply = self.send(Call::read("GetBucketVersioning"), self.sdk.get_bucket_versioning().bucket(name).send());
        let answer = match reply.await {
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
        Ok(Bucket { name: name.to_owned(), versioning, excluded_prefixes, ..Bucket::default() })
    }

    pub(super) async fn read_bucket(&self, name: &str) -> Result<Bucket> {
        let mut bucket = self.read_versioning(name).await?;
        // Object lock and replication both need versioning.
        if bucket.versioning == Versioning::Unversioned {
            return Ok(bucket);
        }
        let request = self.sdk.get_object_lock_configuration().bucket(name);
        if let Some(reply) = optional(self.send(Call::read("GetObjectLockConfiguration"), request.send()).await)? {
            let lock = reply.xml("ObjectLockConfiguration")?;
            bucket.object_lock = lock.get("ObjectLockEnabled") == Some("Enabled");
            bucket.default_retention =
                lock.child("Rule").and_then(|rule| rule.child("DefaultRetention")?.get("Mode")).is_some();
        }
        // SeaweedFS has no replication rules, and would answer with a listing.
        let request = self.sdk.get_bucket_replication().bucket(name);
        if self.flavor != Flavor::SeaweedFS
            && let Some(reply) = optional(self.send(Call::read("GetBucketReplication"), request.send()).await)?
        {
            let rules = reply.xml("ReplicationConfiguration")?;
            bucket.replicates = rules.all("Rule").any(|rule| rule.get("Status") == Some("Enabled"));
        }
        Ok(bucket)
    }

    pub(super) async fn make_bucket(&self, name: &str, object_lock: bool) -> Result<()> {
        let place = (self.flavor == Flavor::Aws && &*self.region != DEFAULT_REGION)
            .then(|| CreateBucketConfiguration::builder().location_constraint((*self.region).into()).build());
        let request = self.sdk.create_bucket().bucket(name).set_create_bucket_configuration(place);
        let request = request.set_object_lock_enabled_for_bucket(object_lock.then_some(true));
        let reply = self.ask(Call::write("CreateBucket"), request.send()).await?;
        // Stores differ in the code for "you have it already", so being able to use it decides.
        if reply.status == 409 && self.read_versioning(name).await.is_ok() {
            return Ok(());
        }
        reply.checked(self.identified).map(drop)
    }

    /// Excluded prefixes exist only while versioning is on, so leaving such a bucket alone keeps them.
    pub(super) async fn switch_versioning(&self, name: &str, on: bool) -> Result<()> {
        if (self.read_versioning(name).await?.versioning == Versioning::Enabled) == on {
            return Ok(());
        }
        let status = if on { BucketVersioningStatus::Enabled } else { BucketVersioningStatus::Suspended };
        let setting = VersioningConfiguration::builder().status(status).build();
        let request = self.sdk.put_bucket_versioning().bucket(name).versioning_configuration(setting);
        self.send(Call::write("PutBucketVersioning"), request.send()).await.map(drop)
    }

    pub(super) async fn read_bucket_tags(&self, bucket: &str) -> Result<Tags> {
        match self.send(Call::read("GetBucketTagging"), self.sdk.get_bucket_tagging().bucket(bucket).send()).await {
            // MinIO says the same of a bucket that does not exist.
            Err(error) if error.kind == ErrorKind::NotFound => self.read_versioning(bucket).await.map(|_| Tags::new()),
            reply => read_tag_set(&reply?),
        }
    }

    pub(super) async fn write_bucket_tags(&self, bucket: &str, tags: &Tags) -> Result<()> {
        let sending = if tags.is_empty() {
            self.send(Call::write("DeleteBucketTagging"), self.sdk.delete_bucket_tagging().bucket(bucket).send())
        } else {
            let request = self.sdk.put_bucket_tagging().bucket(bucket).tagging(tagging(tags)?);
            self.send(Call::write("PutBucketTagging"), request.send())
        };
        sending.await.map(drop)
    }

    pub(super) async fn read_config(&self, bucket: &str, which: BucketConfig) -> Result<Option<String>> {
        let sending = match which {
            BucketConfig::Lifecycle => self.send(
                Call::read("GetBucketLifecycleConfiguration"),
                self.sdk.get_bucket_lifecycle_configuration().bucket(bucket).send(),
            ),
            BucketConfig::Cors => {
                self.send(Call::read("GetBucketCors"), self.sdk.get_bucket_cors().bucket(bucket).send())
            }
            BucketConfig::Policy => {
                self.send(Call::read("GetBucketPolicy"), self.sdk.get_bucket_policy().bucket(bucket).send())
            }
            BucketConfig::Encryption => {
                self.send(Call::read("GetBucketEncryption"), self.sdk.get_bucket_encryption().bucket(bucket).send())
            }
            BucketConfig::ObjectLock => self.send(
                Call::read("GetObjectLockConfiguration"),
                self.sdk.get_object_lock_configuration().bucket(bucket).send(),
            ),
        };
        let Some(reply) = optional(sending.await)? else { return Ok(None) };
        match which {
            BucketConfig::Lifecycle => drop(reply.xml("LifecycleConfiguration")?),
            BucketConfig::Cors => drop(reply.xml("CORSConfiguration")?),
            BucketConfig::Encryption => drop(reply.xml("ServerSideEncryptionConfiguration")?),
            BucketConfig::ObjectLock => drop(reply.xml("ObjectLockConfiguration")?),
            BucketConfig::Policy => {}
        }
        String::from_utf8(reply.body.to_vec()).map(Some).map_err(|_| reply.garbled())
    }

    pub(super) async fn write_config(&self, bucket: &str, which: BucketConfig, document: &str) -> Result<()> {
        let carrying = |operation| {
            let mut call = Call::write(operation);
            call.extras.document = Some(document.to_owned());
            call
        };
        let sending = match which {
            BucketConfig::Lifecycle => {
                return Err(rejected("Sluice never writes a store's own lifecycle configuration"));
            }
            BucketConfig::Cors => {
                let blank = CorsConfiguration::builder().set_cors_rules(Some(Vec::new())).build().ok();
                let request = self.sdk.put_bucket_cors().bucket(bucket).set_cors_configuration(blank);
                self.send(carrying("PutBucketCors"), request.send())
            }
            BucketConfig::Encryption => {
                let blank = ServerSideEncryptionConfiguration::builder().set_rules(Some(Vec::new())).build().ok();
                let request = self.sdk.put_bucket_encryption().bucket(bucket);
                self.send(
                    carrying("PutBucketEncryption"),
                    request.set_server_side_encryption_configuration(blank).send(),
                )
            }
            BucketConfig::ObjectLock => self.send(
                carrying("PutObjectLockConfiguration"),
                self.sdk.put_object_lock_configuration().bucket(bucket).send(),
            ),
            BucketConfig::Policy => self.send(
                Call::write("PutBucketPolicy"),
                self.sdk.put_bucket_policy().bucket(bucket).policy(document).send(),
            ),
        };
        sending.await.map(drop)
    }
}
