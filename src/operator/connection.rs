//! Turns a StoragePool, with the Secret and CA bundle that it names, into a `Connection`.

use std::collections::BTreeMap;
use std::path::Path;

use globset::GlobSet;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;

use super::Settings;
use super::cluster::{ApiError, Cluster, Kind};
use crate::api::pool::{Addressing, CaBundle, ChangeLogSpec, StoragePool};
use crate::api::reason::Reason;
use crate::engine::control::{Health, State};
use crate::engine::executor::grpc::Tls;
use crate::store::s3::{Connection, Credentials, FilerTls, Filers, IdentityError};

const SESSION_TOKEN_KEY: &str = "AWS_SESSION_TOKEN";
/// Of a folder that stands for a Secret.
const MAX_FILES: usize = 256;
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error("The operator may not connect to {0}. Add it to --allow-endpoint (the chart's allowedEndpoints).")]
    NotAllowed(String),
    #[error("{kind} {name} does not exist. Create it in this namespace.")]
    Missing { kind: String, name: String },
    #[error("{kind} {name} has no entry {key}, or an empty one.")]
    NoEntry { kind: &'static str, name: String, key: String },
    #[error("The entry {key} of Secret {name} is not one line of UTF-8 text.")]
    NotText { name: String, key: String },
    #[error("The operator cannot read {kind} {name}: {error}")]
    Unreadable { kind: String, name: String, error: ApiError },
    #[error("The operator may not lend its own identity. Set --allow-pod-identity (the chart's allowPodIdentity).")]
    IdentityNotAllowed,
    #[error("The pod's identity gives no keys: {0}.")]
    Identity(IdentityError),
    #[error("spec.credentials has neither secretRef nor podIdentity.")]
    NoCredentials,
}

impl ConnectionError {
    pub fn health(&self) -> Health {
        let of = |kind: &str, secret, config_map| if kind == "Secret" { secret } else { config_map };
        let (state, reason) = match self {
            Self::NotAllowed(_) => (State::Stalled, Reason::EndpointNotAllowed),
            // It may be part of the same apply, or wait for another operator.
            Self::Missing { kind, .. } => {
                (State::Reconciling, of(kind, Reason::SecretNotFound, Reason::ConfigMapNotFound))
            }
            Self::NoEntry { kind, .. } => (State::Stalled, of(kind, Reason::InvalidSecret, Reason::InvalidConfigMap)),
            Self::NotText { .. } => (State::Stalled, Reason::InvalidSecret),
            Self::Unreadable { kind, error, .. } => {
                let state = if matches!(error, ApiError::NotGranted(_)) { State::Stalled } else { State::Reconciling };
                (state, of(kind, Reason::SecretUnreadable, Reason::ConfigMapUnreadable))
            }
            Self::IdentityNotAllowed => (State::Stalled, Reason::PodIdentityNotAllowed),
            Self::Identity(IdentityError::Missing) => (State::Stalled, Reason::PodIdentityMissing),
            Self::Identity(IdentityError::Refused(_)) => (State::Stalled, Reason::PodIdentityRefused),
            Self::Identity(IdentityError::Unavailable(_)) => (State::Reconciling, Reason::PodIdentityUnavailable),
            Self::NoCredentials => (State::Stalled, Reason::InvalidResource),
        };
        Health::new(state, reason, self.to_string())
    }

    /// It says nothing about the pool, only about the API server.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unreadable { error: ApiError::Unavailable(_), .. })
    }
}

impl Settings {
    /// Whether the allowlist, if there is one, covers this address.
    pub fn allow(&self, address: &str) -> Result<(), ConnectionError> {
        refused(&self.allowed_endpoints, address).map_or(Ok(()), |address| Err(ConnectionError::NotAllowed(address)))
    }

    /// For a pool that asks for the pod's identity.
    pub async fn own_credentials(&self) -> Result<Credentials, ConnectionError> {
        let identity = self.pod_identity.clone().ok_or(ConnectionError::IdentityNotAllowed)?;
        identity.map_err(ConnectionError::Identity)?.credentials().await.map_err(ConnectionError::Identity)
    }
}

/// The address, unless the allowlist is empty or covers it.
pub fn refused(allowed: &GlobSet, address: &str) -> Option<String> {
    let address = address.trim_end_matches('/');
    (!allowed.is_empty() && !allowed.is_match(address)).then(|| address.into())
}

/// The addresses of the pool's filers, as the allowlist names them.
pub fn filer_addresses(pool: &StoragePool) -> Vec<String> {
    let Some(log) = &pool.spec.change_log else { return Vec::new() };
    let scheme = if log.tls_secret_ref.is_some() { "https" } else { "http" };
    log.filers.iter().map(|filer| format!("{scheme}://{filer}")).collect()
}

/// The caller checks the allowlist first. `own` is awaited only if the pool asks for the pod's identity.
pub async fn resolve<E: From<ConnectionError>>(
    cluster: &Cluster,
    pool: &StoragePool,
    own: impl Future<Output = Result<Credentials, E>>,
) -> Result<Connection, E> {
    let (keys, source) = (&pool.spec.credentials, Source { cluster, namespace: pool.namespace().unwrap_or_default() });
    let credentials = match &keys.secret_ref {
        Some(secret) => {
            source.secret(&secret.name).await?.credentials(&keys.access_key_id_key, &keys.secret_access_key_key)?
        }
        None if keys.pod_identity == Some(true) => own.await?,
        None => return Err(ConnectionError::NoCredentials.into()),
    };
    Ok(resolve_with(cluster, pool, credentials).await?)
}

/// With other keys than the pool's own.
pub async fn resolve_with(
    cluster: &Cluster,
    pool: &StoragePool,
    credentials: Credentials,
) -> Result<Connection, ConnectionError> {
    let (spec, source) = (&pool.spec, Source { cluster, namespace: pool.namespace().unwrap_or_default() });
    Ok(Connection {
        name: pool.name_any(),
        endpoint: spec.endpoint.trim_end_matches('/').into(),
        region: spec.region.clone(),
        virtual_host: spec.addressing == Addressing::VirtualHost,
        flavor: spec.flavor,
        credentials,
        ca_bundle: source.ca_bundle(spec.ca_bundle.as_ref()).await?,
        filers: source.filers(spec.change_log.as_ref()).await?,
    })
}

/// The Secrets and ConfigMaps of one namespace.
pub struct Source<'a> {
    pub cluster: &'a Cluster,
    pub namespace: String,
}

impl Source<'_> {
    async fn get<K: Kind>(&self, name: &str) -> Result<K, ConnectionError> {
        let found = self.cluster.call_in(&self.namespace, self.cluster.api::<K>(&self.namespace).get(name)).await;
        let (kind, name) = (K::kind(&()).into(), name.into());
        found.map_err(|error| match error {
            ApiError::Gone => ConnectionError::Missing { kind, name },
            error => ConnectionError::Unreadable { kind, name, error },
        })
    }

    pub async fn secret(&self, name: &str) -> Result<Entries, ConnectionError> {
        let data = self.get::<Secret>(name).await?.data.unwrap_or_default();
        Ok(Entries { kind: "Secret", name: name.into(), data })
    }

    async fn config_map(&self, name: &str) -> Result<Entries, ConnectionError> {
        let map = self.get::<ConfigMap>(name).await?;
        let mut data = map.binary_data.unwrap_or_default();
        data.extend(map.data.into_iter().flatten().map(|(key, text)| (key, ByteString(text.into_bytes()))));
        Ok(Entries { kind: "ConfigMap", name: name.into(), data })
    }

    async fn filers(&self, log: Option<&ChangeLogSpec>) -> Result<Option<Filers>, ConnectionError> {
        let Some(log) = log else { return Ok(None) };
        let mut tls = None;
        if let Some(secret) = &log.tls_secret_ref {
            let secret = self.secret(&secret.name).await?;
            let identity = match secret.bytes("tls.crt") {
                Ok(certificate) => Some((certificate.to_vec(), secret.bytes("tls.key")?.to_vec())),
                Err(_) => None,
            };
            tls = Some(FilerTls { ca: Some(secret.bytes("ca.crt")?.to_vec()), identity });
        }
        Ok(Some(Filers { addresses: log.filers.clone(), tls }))
    }

    async fn ca_bundle(&self, bundle: Option<&CaBundle>) -> Result<Option<Vec<u8>>, ConnectionError> {
        let Some(bundle) = bundle else { return Ok(None) };
        let entries = match (&bundle.config_map_ref, &bundle.secret_ref) {
            (Some(map), _) => self.config_map(&map.name).await?,
            (None, Some(secret)) => self.secret(&secret.name).await?,
            (None, None) => return Ok(None),
        };
        Ok(Some(entries.bytes(&bundle.key)?.to_vec()))
    }
}

pub struct Entries {
    kind: &'static str,
    name: String,
    data: BTreeMap<String, ByteString>,
}

impl Entries {
    /// The files of a folder, such as a mounted Secret.
    pub fn in_folder(folder: &Path) -> Result<Self, String> {
        let read = || {
            let mut data = BTreeMap::new();
            for file in std::fs::read_dir(folder)?.take(MAX_FILES) {
                let (name, path) = file.map(|file| (file.file_name(), file.path()))?;
                if path.metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_FILE_BYTES) {
                    data.insert(name.to_string_lossy().into_owned(), ByteString(std::fs::read(path)?));
                }
            }
            std::io::Result::Ok(data)
        };
        let name = folder.display().to_string();
        let data = read().map_err(|error| format!("cannot read the folder {name}: {error}"))?;
        Ok(Self { kind: "Folder", name, data })
    }

    pub fn credentials(&self, access_key_id: &str, secret_access_key: &str) -> Result<Credentials, ConnectionError> {
        Ok(Credentials::Keys {
            access_key_id: self.text(access_key_id)?,
            secret_access_key: self.text(secret_access_key)?,
            session_token: match self.text(SESSION_TOKEN_KEY) {
                Err(ConnectionError::NoEntry { .. }) => None,
                token => Some(token?),
            },
        })
    }

    pub fn tls(&self) -> Result<Tls, ConnectionError> {
        let entry = |key| self.bytes(key).map(<[u8]>::to_vec);
        Ok(Tls { certificate: entry("tls.crt")?, key: entry("tls.key")?, ca: entry("ca.crt")? })
    }

    /// Without the byte order mark and line ending that an editor or `echo` leaves.
    pub fn bytes(&self, key: &str) -> Result<&[u8], ConnectionError> {
        let bytes = self.data.get(key).map_or(&[][..], |bytes| &bytes.0);
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii();
        if bytes.is_empty() {
            return Err(ConnectionError::NoEntry { kind: self.kind, name: self.name.clone(), key: key.into() });
        }
        Ok(bytes)
    }

    fn text(&self, key: &str) -> Result<String, ConnectionError> {
        let text = str::from_utf8(self.bytes(key)?).ok().filter(|text| !text.contains(char::is_control));
        text.map(Into::into).ok_or_else(|| ConnectionError::NotText { name: self.name.clone(), key: key.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<String, String> {
        let data = [("key".into(), ByteString(bytes.into()))].into();
        Entries { kind: "Secret", name: "keys".into(), data }
            .text("key")
            .map_err(|error| error.health().reason.to_string())
    }

    #[test]
    fn a_key_saved_by_an_editor_reads_as_a_clean_one() {
        for saved in ["abc", "abc\n", "abc\r\n", "\u{feff}abc\r\n"] {
            assert_eq!(read(saved.as_bytes()).as_deref(), Ok("abc"));
        }
    }

    #[test]
    fn rejects_a_key_that_is_empty_or_not_one_line_of_text() {
        for saved in [&b"\n"[..], b"a\nb", b"\xff\xfea\0b\0"] {
            assert_eq!(read(saved), Err("InvalidSecret".into()));
        }
    }
}
