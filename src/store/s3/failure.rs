//! Turns a status and an S3 error code into a `StoreError` that is safe to show.

use super::xml::Element;
use crate::store::{ErrorKind, StoreError};

const MAX_CODE_LENGTH: usize = 64;
pub const NO_BUNDLE: &str = "these versions cannot be sent in a bundle";
pub const CUSTOMER_KEY: &str = "the version is encrypted with a key that only the client has (SSE-C)";

/// The codes with which stores say that a setting is not set.
const NO_SETTING: [(&str, &[&str]); 12] = [
    ("GetBucketWebsite", &["NoSuchWebsiteConfiguration"]),
    ("GetPublicAccessBlock", &["NoSuchPublicAccessBlockConfiguration"]),
    ("GetBucketOwnershipControls", &["OwnershipControlsNotFoundError"]),
    ("GetBucketTagging", &["NoSuchTagSet", "NoSuchTagSetError"]),
    ("GetBucketLifecycleConfiguration", &["NoSuchLifecycleConfiguration", "NoSuchBucketLifecycle"]),
    ("GetBucketCors", &["NoSuchCORSConfiguration", "NoSuchCorsConfiguration"]),
    ("GetBucketPolicy", &["NoSuchBucketPolicy"]),
    ("GetBucketEncryption", &["ServerSideEncryptionConfigurationNotFoundError"]),
    ("GetBucketReplication", &["ReplicationConfigurationNotFoundError"]),
    ("GetObjectLockConfiguration", &NO_LOCK),
    ("GetObjectRetention", &NO_LOCK),
    ("GetObjectLegalHold", &NO_LOCK),
];
const NO_LOCK: [&str; 3] =
    ["ObjectLockConfigurationNotFoundError", "NoSuchObjectLockConfiguration", "NoSuchObjectLegalHold"];

/// MinIO's codes start with `kms:`, SeaweedFS's with `KMS` and AWS's with `KMS.`.
fn is_about_kms(code: &str) -> bool {
    (code.starts_with("kms:") || code.starts_with("KMS")) && !code.contains("Throttling")
}

/// Whether a name that a store gave is safe to show as a region's.
pub fn is_region(name: &str) -> bool {
    name.len() <= MAX_CODE_LENGTH && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// What a store said when it refused. The message is only ever searched, never shown.
#[derive(Clone, Copy)]
pub struct Refusal<'a> {
    pub status: u16,
    pub code: Option<&'a str>,
    pub message: &'a str,
}

impl<'a> Refusal<'a> {
    pub fn from_element(status: u16, error: &'a Element) -> Self {
        Self { status, code: error.get("Code"), message: error.get("Message").unwrap_or_default() }
    }

    pub fn into_error(self, operation: &str, write: bool) -> StoreError {
        let plain = |code: &&str| {
            code.len() <= MAX_CODE_LENGTH
                && code.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".:".contains(&byte))
        };
        let (kind, hint) = self.class(operation, write);
        let code = self.code.filter(plain).map(|code| format!(" {code}")).unwrap_or_default();
        let hint = if hint.is_empty() { String::new() } else { format!(": {hint}") };
        let turned_away = (400..500).contains(&self.status)
            || matches!(self.code, Some("SlowDown" | "TooManyRequests" | "XMinioServerNotInitialized"));
        StoreError {
            kind,
            detail: format!("{operation} got HTTP {}{code}{hint}", self.status),
            outcome_unknown: write && kind == ErrorKind::Unavailable && !turned_away,
        }
    }

    /// Whether it is about the time in the signature. The second wording is Garage's.
    pub fn is_skewed(self) -> bool {
        self.code == Some("RequestTimeTooSkewed") || self.message.contains("Date is too old")
    }

    /// Whether the answer says that what this request names does not exist. A 404 can be about anything else too.
    fn is_absence(self, operation: &str, write: bool) -> bool {
        let of_uploads = matches!(operation, "UploadPart" | "ListParts") || operation.ends_with("MultipartUpload");
        let of_entries =
            operation.contains("Object") && !operation.starts_with("List") && !operation.ends_with("Configuration");
        match self.code {
            None => self.status == 404 && operation.starts_with("Head"),
            Some("NoSuchUpload") => of_uploads && operation != "CreateMultipartUpload",
            Some("NoSuchKey" | "NoSuchVersion") => of_entries || (of_uploads && operation != "CreateMultipartUpload"),
            Some(code) => {
                !write && NO_SETTING.iter().any(|(asked, codes)| *asked == operation && codes.contains(&code))
            }
        }
    }

    fn class(self, operation: &str, write: bool) -> (ErrorKind, &'static str) {
        use ErrorKind::*;
        let says = |words: &str| self.message.contains(words);
        match (self.code.unwrap_or_default(), self.status) {
            ("PermanentRedirect", _) => (Rejected, "the bucket is in another region than the pool's endpoint"),
            (_, 300..400) => (BadResponse, "redirects are not followed; check the pool's endpoint and region"),
            (
                "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidToken" | "InvalidTokenId" | "ExpiredToken",
                _,
            ) => (InvalidCredentials, "the store does not accept the pool's keys"),
            // Garage has no codes of its own for these.
            ("AccessDenied", _) if says("No such key: ") || says("Invalid signature") => {
                (InvalidCredentials, "the store does not accept the pool's keys")
            }
            ("InvalidDigest", _) if says("verification failed") => (BadDigest, "the bytes changed on the way"),
            ("AuthorizationHeaderMalformed" | "InvalidRegion", _) => (Rejected, "check the pool's region"),
            _ if self.is_skewed() && write => {
                (Unavailable, "the write reached the store too late, and was not applied")
            }
            _ if self.is_skewed() => (Unavailable, "the operator's clock and the store's are too far apart"),
            ("NoSuchBucket", _) => (NoSuchBucket, "the bucket does not exist"),
            ("ObjectLocked", _) => (Locked, "the version is under retention or a legal hold"),
            ("InvalidRequest", _) if says("WORM protected") => {
                (Locked, "the version is under retention or a legal hold")
            }
            (_, 400) if says("Server Side Encryption") || says("Customer provided") || says("SSE-C") => {
                (Rejected, CUSTOMER_KEY)
            }
            ("XMinioAdminBucketQuotaExceeded" | "QuotaExceeded", _) => (QuotaExceeded, "the bucket's quota is reached"),
            ("XMinioStorageFull", _) | (_, 507) => (QuotaExceeded, "the store is full"),
            ("NotImplemented", _) if says("KMS") => (EncryptionUnavailable, "the store has no KMS"),
            (code, 400..429 | 501) if is_about_kms(code) => (EncryptionUnavailable, "the store cannot use the KMS key"),
            ("InvalidObjectState", _) => (Archived, "the version is archived and must be restored first"),
            ("XMinioBackendDown", _) => (Unavailable, "the tier that holds this version is down"),
            ("BadDigest" | "XAmzContentSHA256Mismatch" | "XAmzContentChecksumMismatch", _) => {
                (BadDigest, "the bytes changed on the way")
            }
            ("PreconditionFailed", _) | (_, 412) => (PreconditionFailed, "the key has changed"),
            _ if self.is_absence(operation, write) => (NotFound, ""),
            ("NotImplemented", _) | (_, 501) => (NotImplemented, "the store does not have this feature"),
            ("AccessDenied", _) | (_, 401 | 403) => (AccessDenied, "the pool's keys may not do this"),
            ("RequestTimeout" | "IncompleteBody" | "OperationAborted" | "ConditionalRequestConflict", _)
            | ("InternalError" | "ServiceUnavailable" | "SlowDown" | "SlowDownRead" | "SlowDownWrite", _)
            | (_, 408 | 429 | 499..) => (Unavailable, ""),
            _ => (Rejected, ""),
        }
    }
}
