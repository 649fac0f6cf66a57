//! What a request says of the version that it writes: its identity, attributes and lock, and what it must find there.

use jiff::Timestamp;

use super::View;
use super::attributes::{
    LEGAL_HOLD, LOCK_MODE, LOCK_UNTIL, SHORTEST_RETENTION, time_header, to_headers, with_encryption,
};
use crate::core::history::{Attributes, Retention, RetentionMode, Versioning};
use crate::core::migration::encoded_word::encode_words;
use crate::store::dialect::WriteConditions;
use crate::store::s3::client::Request;
use crate::store::{Bucket, ErrorKind, Expect, Result, StoreError, Write, rejected};

/// A version on its way to one bucket.
pub struct Draft<'a> {
    view: &'a View,
    bucket: &'a Bucket,
    write: &'a Write,
    /// The id that the store is to give it.
    pub kept_id: Option<&'a str>,
}

impl<'a> Draft<'a> {
    pub fn new(view: &'a View, bucket: &'a Bucket, write: &'a Write) -> Result<Self> {
        let versioned = view.dialect.versioning(bucket, &write.key) == Versioning::Enabled;
        let kept = view.dialect.identities.as_ref().zip(write.identity.as_ref()).filter(|_| versioned);
        let kept_id = kept.map(|(identities, identity)| (identities.checked_id)(identity)).transpose()?;
        Ok(Self { view, bucket, write, kept_id })
    }

    /// What a write says at its start: the id and the attributes. Nothing may wait between this and the sending.
    pub async fn describe(&self, request: Request<'a>) -> Result<Request<'a>> {
        let (attributes, client) = (&self.write.attributes, &self.view.client);
        let headers = if self.view.dialect.decodes_words {
            let metadata = attributes.metadata.iter().map(|(name, value)| (name.clone(), encode_words(value)));
            to_headers(&Attributes { metadata: metadata.collect(), ..attributes.clone() })?
        } else {
            to_headers(attributes)?
        };
        let request = (headers.into_iter().fold(request, |request, (name, value)| request.exact_header(name, value)))
            .query("versionId", self.kept_id)
            .header("x-amz-storage-class", self.write.storage_class.as_deref());
        let mut request = with_encryption(request, attributes.encryption.as_ref())?;
        if attributes.encryption.is_some() && self.view.dialect.ignores_encryption {
            return Err(StoreError::new(ErrorKind::EncryptionUnavailable, "the store cannot encrypt"));
        }
        if attributes.retention.is_none() && !attributes.legal_hold && !self.bucket.default_retention {
            return Ok(request);
        }
        let before_queueing = client.now(&self.bucket.name).await?;
        request.slot = Some(client.admit().await?);
        self.lock(request, client.known_time().unwrap_or(before_queueing))
    }

    fn lock(&self, mut request: Request<'a>, now: Timestamp) -> Result<Request<'a>> {
        let (attributes, dialect) = (&self.write.attributes, &self.view.dialect);
        let soonest = now.checked_add(SHORTEST_RETENTION).map_err(|_| rejected("the store's clock is out of range"))?;
        let mut retention = attributes.retention_at(now);
        let overridden = self.bucket.default_retention && retention.is_none();
        if overridden && !dialect.skips_default_retention {
            retention = Some(Retention { mode: RetentionMode::Governance, until: soonest });
        }
        if let Some(Retention { mode, until }) = retention {
            let until = dialect.round_up(until.max(soonest));
            request = request.header(LOCK_MODE, &*mode.to_string()).header(LOCK_UNTIL, &*format!("{until:.3}"));
        }
        Ok(match attributes.legal_hold {
            true => request.header(LEGAL_HOLD, "ON"),
            false if overridden && dialect.skips_default_retention => request.header(LEGAL_HOLD, "OFF"),
            false => request,
        })
    }

    /// The version's time, which a write says at its end.
    pub fn date(&self, request: Request<'a>) -> Request<'a> {
        match self.view.dialect.identities.as_ref().zip(self.write.identity.as_ref()) {
            Some((identities, identity)) => request.header(identities.time_header, &*time_header(identity.time)),
            None => request,
        }
    }

    /// The condition, which a write says at its end too.
    pub fn guard(&self, request: Request<'a>) -> Request<'a> {
        match &self.write.expect {
            _ if self.view.dialect.write_conditions == WriteConditions::Refused => request,
            _ if self.kept_id.is_some() => request.header("if-none-match", "*"),
            Expect::Anything => request,
            // The directory that other keys imply is taken for the folder object. It holds nothing to overwrite.
            _ if self.view.dialect.is_directory(&self.write.key) => request,
            Expect::NoVersion => request.header("if-none-match", "*"),
            Expect::Etag(etag) => match self.view.dialect.write_conditions {
                WriteConditions::BareWhileUnversioned if self.bucket.versioning != Versioning::Unversioned => request,
                WriteConditions::BareWhileUnversioned => request.header("if-match", etag.as_str()),
                _ => request.header("if-match", &*format!("\"{etag}\"")),
            },
        }
    }
}
