//! What protects the clients' writes after cutover: default retention, default encryption and the bucket policy.
//! Each is on the target by then, or a finding stops Cutover.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Fitting;
use crate::api::decommission::{FindingName, Stage};
use crate::core::migration::encryption::DefaultEncryption;
use crate::engine::moves::Job;
use crate::store::{self, Bucket, BucketConfig, ErrorKind, StoreError};

const STORE_KEY: &str = "AES256";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Configuration<R> {
    rule: Option<R>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct LockRule {
    default_retention: DefaultRetention,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DefaultRetention {
    mode: String,
    #[serde(default)]
    days: u32,
    #[serde(default)]
    years: u32,
}

impl DefaultRetention {
    /// Its length, as the one element that a store takes.
    fn period(&self) -> (&'static str, u32) {
        if self.years > 0 { ("Years", self.years) } else { ("Days", self.days) }
    }

    fn describe(&self) -> String {
        let (unit, count) = self.period();
        format!("{} for {count} {}", self.mode, unit.to_lowercase())
    }

    fn document(&self) -> String {
        let ((unit, count), mode) = (self.period(), quick_xml::escape::escape(&self.mode));
        format!(
            "<ObjectLockConfiguration xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"><ObjectLockEnabled>Enabled</ObjectLockEnabled>\
             <Rule><DefaultRetention><Mode>{mode}</Mode><{unit}>{count}</{unit}></DefaultRetention></Rule></ObjectLockConfiguration>"
        )
    }
}

#[derive(Deserialize)]
struct EncryptionRule {
    #[serde(rename = "ApplyServerSideEncryptionByDefault")]
    default: Cipher,
}

#[derive(Deserialize)]
struct Cipher {
    #[serde(rename = "SSEAlgorithm")]
    algorithm: String,
    #[serde(rename = "KMSMasterKeyID")]
    key_id: Option<String>,
}

/// How one of the source's protections stands on the target.
pub(super) enum Standing {
    /// The target has it, or the source has none.
    Settled,
    /// Writing this document gives it to the target.
    Owed(String),
    /// Why the target will not have it.
    Lost(String),
}

/// The rule in a bucket's configuration, if it has one.
async fn rule<R: DeserializeOwned>(
    store: &dyn store::Store,
    bucket: Option<&Bucket>,
    which: BucketConfig,
) -> store::Result<Option<R>> {
    let Some(bucket) = bucket else { return Ok(None) };
    let Some(document) = store.bucket_config(&bucket.name, which).await? else { return Ok(None) };
    let unreadable =
        |_| StoreError::new(ErrorKind::Rejected, format!("pool {} gives it in an unknown form", store.name()));
    Ok(quick_xml::de::from_str::<Configuration<R>>(&document).map_err(unreadable)?.rule)
}

pub async fn encryption_of(store: &dyn store::Store, bucket: &Bucket) -> store::Result<DefaultEncryption> {
    Ok(match rule(store, Some(bucket), BucketConfig::Encryption).await {
        Ok(Some(EncryptionRule { default: Cipher { algorithm, key_id } })) => match algorithm.as_str() {
            "aws:kms" => DefaultEncryption::Kms { key_id: key_id.filter(|id| !id.is_empty()) },
            STORE_KEY | "" => DefaultEncryption::NoKms,
            _ => DefaultEncryption::Other,
        },
        Ok(None) => DefaultEncryption::NoKms,
        Err(error) if error.is_transient() => return Err(error),
        Err(_) => DefaultEncryption::Unknown,
    })
}

/// Of the default retention, and of the default encryption. It only reads.
pub(super) async fn defaults(Fitting { task, source, target, .. }: Fitting<'_>) -> [store::Result<Standing>; 2] {
    tokio::join!(biased; default_retention(&task.job, source, target), default_encryption(&task.job, source, target))
        .into()
}

/// `policy_lost` is why the bucket policy is not carried. It returns whether it has written a default.
pub(super) async fn carry(
    fitting: Fitting<'_>,
    [retention, encryption]: [store::Result<Standing>; 2],
    policy_lost: Option<String>,
) -> store::Result<bool> {
    let (task, write_to) = (fitting.task, fitting.target.filter(|_| fitting.is_due));
    let standings = [
        ("Default retention", BucketConfig::ObjectLock, retention),
        ("Default encryption", BucketConfig::Encryption, encryption),
        ("Bucket policy", BucketConfig::Policy, Ok(policy_lost.map_or(Standing::Settled, Standing::Lost))),
    ];
    let (mut lost, mut wrote) = (Vec::new(), false);
    for (name, which, standing) in standings {
        let standing = match (standing, write_to) {
            (Ok(Standing::Owed(document)), Some(target)) => {
                wrote = true;
                task.job.target.put_bucket_config(&target.name, which, &document).await.map(|()| Standing::Settled)
            }
            (standing, _) => standing,
        };
        match standing {
            Ok(Standing::Settled | Standing::Owed(_)) => {}
            Ok(Standing::Lost(why)) => lost.push(format!("{name}: {why}.")),
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => lost.push(format!("{name}: {error}.")),
        }
    }
    task.tracker.set(FindingName::BucketProtectionNotCopied, Some(Stage::Cutover), &lost);
    Ok(wrote)
}

async fn default_retention(job: &Job, source: &Bucket, target: Option<&Bucket>) -> store::Result<Standing> {
    // A target with no object lock at all has a finding of its own, which stops Copy.
    if !source.default_retention || target.is_some_and(|target| !target.object_lock) {
        return Ok(Standing::Settled);
    }
    let which = BucketConfig::ObjectLock;
    let Some(LockRule { default_retention: wanted }) = rule(job.source.as_ref(), Some(source), which).await? else {
        return Ok(Standing::Lost("the source has one, and does not give it".into()));
    };
    let present = rule(job.target.as_ref(), target.filter(|target| target.default_retention), which).await?;
    Ok(match present.map(|LockRule { default_retention }| default_retention.describe()) {
        None => Standing::Owed(wanted.document()),
        Some(present) if present == wanted.describe() => Standing::Settled,
        Some(present) => Standing::Lost(format!(
            "the source has {} and the target has {present}, which is left alone",
            wanted.describe()
        )),
    })
}

async fn default_encryption(job: &Job, source: &Bucket, target: Option<&Bucket>) -> store::Result<Standing> {
    let (to, which) = (job.target.as_ref(), BucketConfig::Encryption);
    let by_kms = |rule: EncryptionRule| rule.default.algorithm != STORE_KEY;
    let Some(wants_kms) = rule(job.source.as_ref(), Some(source), which).await?.map(by_kms) else {
        return Ok(Standing::Settled);
    };
    // A store may take a default that it cannot apply, and then refuse every write.
    let in_clear = job.spec.accepts(FindingName::EncryptionNotSupported, &source.name);
    Ok(match (wants_kms, rule(to, target, which).await?.map(by_kms)) {
        (false, Some(_)) | (true, Some(true)) => Standing::Settled,
        (true, _) => Standing::Lost(
            "the source's uses a KMS key, which belongs to its store. Give the target bucket one of its own".into(),
        ),
        (false, None) if !to.can_encrypt().await?.unwrap_or(!in_clear) => Standing::Lost(format!(
            "pool {} has no KMS or does not say, so new writes would be in clear. If it can encrypt, give the target bucket a default",
            to.name()
        )),
        (false, None) => Standing::Owed(format!(
            "<ServerSideEncryptionConfiguration xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"><Rule>\
             <ApplyServerSideEncryptionByDefault><SSEAlgorithm>{STORE_KEY}</SSEAlgorithm></ApplyServerSideEncryptionByDefault>\
             </Rule></ServerSideEncryptionConfiguration>"
        )),
    })
}
