//! A SeaweedFS filer over gRPC: its directories, for listings, and its change log.

mod admin;
mod log;

pub(super) mod wire {
    tonic::include_proto!("filer_pb");
}

use std::fmt;
use std::time::Duration;

use tokio::sync::OnceCell;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Status};

pub(super) use self::admin::iam;
pub use self::log::change_log;
use self::wire::seaweed_filer_client::SeaweedFilerClient;
use super::{ErrorKind, Result, StoreError, bad_response, rejected};

/// SeaweedFS keeps a key's versions in a directory named after it, with this ending.
pub(super) const VERSIONS_SUFFIX: &str = ".versions";
pub(super) const UPLOADS_FOLDER: &str = ".uploads";
pub(super) const ETAG: &str = "Seaweed-X-Amz-ETag";
pub(super) const VERSION_ID: &str = "Seaweed-X-Amz-Version-Id";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A filer hangs up on a client that pings more often than every 20 s.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// An entry lists its chunks, so that of a huge object is large.
const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// The SeaweedFS filers behind the endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filers {
    /// Each is `host:port`, with the gRPC port.
    pub addresses: Vec<String>,
    pub tls: Option<FilerTls>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct FilerTls {
    /// PEM certificates, trusted in place of the system's.
    pub ca: Option<Vec<u8>>,
    /// Our certificate and key, in PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl fmt::Debug for FilerTls {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("FilerTls")
    }
}

pub(super) struct Filer {
    address: String,
    channel: Channel,
    client: SeaweedFilerClient<Channel>,
    buckets_directory: OnceCell<String>,
}

impl Filer {
    /// It connects when first used.
    pub fn new(address: &str, tls: Option<&FilerTls>) -> Result<Self> {
        let refuse = |why: &str| rejected(format!("filer {address:?}: {why}"));
        let authority = address.parse::<http::uri::Authority>().ok();
        let authority = authority.filter(|authority| authority.port().is_some() && !address.contains('@'));
        let scheme = if tls.is_some() { "https" } else { "http" };
        let mut endpoint = (authority
            .and_then(|authority| Endpoint::from_shared(format!("{scheme}://{authority}")).ok()))
        .ok_or_else(|| refuse("the address must be host:port, with the gRPC port"))?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT);
        if let Some(tls) = tls {
            let mut config = match &tls.ca {
                Some(ca) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca)),
                None => ClientTlsConfig::new().with_native_roots(),
            };
            if let Some((certificate, key)) = &tls.identity {
                config = config.identity(Identity::from_pem(certificate, key));
            }
            endpoint = endpoint.tls_config(config).map_err(|_| refuse("its TLS certificates or key cannot be read"))?;
        }
        let channel = endpoint.connect_lazy();
        let client = SeaweedFilerClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self { address: address.to_owned(), channel, client, buckets_directory: OnceCell::new() })
    }

    /// The status's message is the filer's own text, so only its code is shown.
    fn failure(&self, status: &Status) -> StoreError {
        let kind = match status.code() {
            Code::Unimplemented => ErrorKind::BadResponse,
            Code::PermissionDenied | Code::Unauthenticated => ErrorKind::AccessDenied,
            _ => ErrorKind::Unreachable,
        };
        StoreError::new(kind, format!("filer {} failed with {:?}", self.address, status.code()))
    }

    async fn in_time<T>(&self, call: impl Future<Output = std::result::Result<T, Status>>) -> Result<T> {
        let answer =
            tokio::time::timeout(CALL_TIMEOUT, call).await.unwrap_or_else(|_| Err(Status::deadline_exceeded("")));
        answer.map_err(|status| self.failure(&status))
    }

    async fn configuration(&self) -> Result<wire::GetFilerConfigurationResponse> {
        let mut client = self.client.clone();
        Ok(self.in_time(client.get_filer_configuration(wire::GetFilerConfigurationRequest {})).await?.into_inner())
    }

    /// The path of the directory that holds the buckets, with no `/` at its end.
    pub async fn buckets_directory(&self) -> Result<&str> {
        let ask =
            async || self.configuration().await.map(|settings| settings.dir_buckets.trim_end_matches('/').to_owned());
        Ok(self.buckets_directory.get_or_try_init(ask).await?)
    }

    /// Whether the filer refuses data under this path, which is how a quota is enforced.
    pub async fn is_read_only(&self, path: String) -> Result<bool> {
        let mut client = self.client.clone();
        let answer = self.in_time(client.assign_volume(wire::AssignVolumeRequest { count: 1, path })).await?;
        Ok(answer.into_inner().error.contains("read only"))
    }

    /// Up to `limit` entries whose names start with `prefix` and lie above `after`. A missing directory has none.
    pub async fn entries(&self, directory: &str, prefix: &str, after: &str, limit: usize) -> Result<Vec<wire::Entry>> {
        let request = wire::ListEntriesRequest {
            directory: directory.trim_end_matches('/').to_owned(),
            prefix: prefix.to_owned(),
            // Some of the filer's stores find nothing if the start lies before the prefix.
            start_from_file_name: if after < prefix { String::new() } else { after.to_owned() },
            limit: limit as u32,
        };
        let entries = self.in_time(async {
            let (mut stream, mut entries) = (self.client.clone().list_entries(request).await?.into_inner(), Vec::new());
            while let Some(answer) = stream.message().await? {
                entries.push(answer.entry.filter(|_| entries.len() < limit).ok_or_else(|| Status::data_loss(""))?);
            }
            Ok(entries)
        });
        let entries: Vec<wire::Entry> = entries.await?;
        // An SQL store can be set to order names without regard to case.
        let names = std::iter::once(after).chain(entries.iter().map(|entry| entry.name.as_str()));
        if !names.is_sorted_by(|one, next| one < next) {
            return Err(bad_response(format!("filer {} lists out of byte order", self.address)));
        }
        Ok(entries)
    }
}

impl wire::Entry {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.extended.get(name).and_then(|value| std::str::from_utf8(value).ok()).filter(|value| !value.is_empty())
    }

    /// Whether it is an S3 object. A directory is one if it was put as a key that ends in `/`.
    pub fn is_object(&self) -> bool {
        let typed = self.attributes.as_ref().is_some_and(|attributes| !attributes.mime.is_empty());
        // An object that became a directory keeps its data, and may have had no type.
        let typed = typed || !self.chunks.is_empty();
        // An object's versions directory can be given its content type, but never an ETag.
        !self.is_directory || (typed && (!self.name.ends_with(VERSIONS_SUFFIX) || self.text(ETAG).is_some()))
    }

    /// Whether it is one of a key's versions, given that it lies in a versions directory. A client's key can lie there too.
    pub fn is_version(&self) -> bool {
        !self.is_directory && self.text(VERSION_ID).is_some_and(|id| self.name.strip_prefix("v_") == Some(id))
    }
}

pub(super) fn no_filer() -> StoreError {
    StoreError::new(ErrorKind::NotImplemented, "the pool names no SeaweedFS filer")
}

/// Whether this name in a bucket's `.uploads` is an upload's, which starts with a SHA-1 in hex.
pub(super) fn is_upload_id(name: &str) -> bool {
    name.as_bytes().get(..40).is_some_and(|start| start.iter().all(u8::is_ascii_hexdigit))
}

/// Whether the key lies under a directory that SeaweedFS takes for one of its own.
pub fn in_reserved_folder(key: &str) -> bool {
    key.rsplit('/').skip(1).any(|folder| folder.starts_with(UPLOADS_FOLDER) || folder.ends_with(VERSIONS_SUFFIX))
}
