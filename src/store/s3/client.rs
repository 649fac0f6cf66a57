//! Sets up the SDK, which builds, addresses, signs and sends each request.
//!
//! Replies go back to the caller unparsed, since the SDK's types lose what a history needs:
//! document order, a marker's storage class, and headers and elements that AWS does not have.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_sdk_s3::config::interceptors::BeforeTransmitInterceptorContextMut;
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    BehaviorVersion, ConfigBag, IdentityCache, Intercept, Region, RequestChecksumCalculation,
    ResponseChecksumValidation, RuntimeComponents, SharedCredentialsProvider, StalledStreamProtectionConfig,
};
use aws_sdk_s3::error::BoxError;
use aws_smithy_async::time::TimeSource;
use aws_smithy_http_client::tls::{self, TlsContext, TrustStore, rustls_provider::CryptoMode};
use aws_smithy_runtime_api::client::connection::CaptureSmithyConnection;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_runtime_api::http::StatusCode;
use aws_smithy_types::body::SdkBody;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use md5::{Digest, Md5};
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::direct::Direct;
use super::failure::rejected;
use super::{Connection, Credentials};
use crate::cancel::Cancellation;
use crate::store::Result;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Shorter than any store's own idle limit, so that a write is not sent down a connection that is being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(8);

/// Goes through a URL unchanged.
const KEY_PADDING: &str = "~sluice.padding~";

/// The SDK refuses a key that is all white space. So it gets that padded, and `AddExtras` takes one padding off again.
pub fn sdk_key(key: &str) -> String {
    let padded = !key.is_empty() && (key.trim().is_empty() || key.ends_with(KEY_PADDING));
    if padded { format!("{key}{KEY_PADDING}") } else { key.to_owned() }
}

tokio::task_local! {
    /// The SDK runs an operation inside its caller's future, so this reaches the hooks below.
    pub static EXCHANGE: Arc<Exchange>;
}

/// What one request carries beyond the SDK's model of it, and what came back.
#[derive(Default)]
pub struct Exchange {
    pub extras: Extras,
    pub cancel: Cancellation,
    pub outcome: Mutex<Option<std::result::Result<HttpResponse, ConnectorError>>>,
}

#[derive(Clone, Default)]
pub struct Extras {
    pub headers: Vec<(String, String)>,
    /// Encoded pairs, each with `&` in front.
    pub query: String,
    /// Sent in place of the SDK's body.
    pub document: Option<String>,
    /// The time in the signature, where that is not the present.
    pub signed_at: Option<Timestamp>,
    /// Headers that are set once the request is signed, since the SDK cannot sign them as they are.
    pub verbatim: Vec<(http::HeaderName, http::HeaderValue)>,
}

pub fn build(connection: &Connection) -> Result<(aws_sdk_s3::Client, Direct)> {
    let connector = SharedHttpConnector::new(Relay(connector(connection)?));
    let keys = match connection.credentials.clone() {
        Credentials::Keys { access_key_id, secret_access_key, session_token } => SharedCredentialsProvider::new(
            aws_sdk_s3::config::Credentials::new(access_key_id, secret_access_key, session_token, None, "pool"),
        ),
        Credentials::Pod(identity) => SharedCredentialsProvider::new(identity),
    };
    let direct = Direct::new(connection, keys.clone(), connector.clone());
    let config = aws_sdk_s3::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .endpoint_url(connection.endpoint.trim_end_matches('/'))
        .region(Region::new(connection.region.clone()))
        .force_path_style(!connection.virtual_host)
        .disable_s3_express_session_auth(true)
        .credentials_provider(keys)
        .identity_cache(IdentityCache::no_cache())
        .retry_config(RetryConfig::disabled())
        .timeout_config(TimeoutConfig::disabled())
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
        .http_client(http_client_fn(move |_, _| connector.clone()))
        .time_source(SigningTime)
        .disable_clock_skew_correction(true)
        .interceptor(AddExtras)
        .build();
    Ok((aws_sdk_s3::Client::from_conf(config), direct))
}

fn connector(connection: &Connection) -> Result<aws_smithy_http_client::Connector> {
    let uri = connection.endpoint.parse::<http::Uri>().ok();
    let uri =
        uri.filter(|uri| uri.query().is_none() && uri.authority().is_some_and(|host| !host.as_str().contains('@')));
    let builder = aws_smithy_http_client::Connector::builder()
        .connector_settings(HttpConnectorSettings::builder().connect_timeout(CONNECT_TIMEOUT).build())
        .sleep_impl(aws_smithy_async::rt::sleep::TokioSleep::new())
        .enable_tcp_nodelay(true)
        .pool_idle_timeout(IDLE_TIMEOUT);
    match uri.as_ref().and_then(http::Uri::scheme_str) {
        Some("http") => Ok(builder.build_http()),
        Some("https") => {
            let mut trust = TrustStore::default();
            if let Some(bundle) = &connection.ca_bundle {
                trust = TrustStore::empty().with_pem_certificate(checked_bundle(bundle)?);
            }
            let context = TlsContext::builder().with_trust_store(trust).build();
            let context = context.map_err(|_| rejected("TLS could not be set up"))?;
            Ok(builder.tls_provider(tls::Provider::Rustls(CryptoMode::Ring)).tls_context(context).build())
        }
        _ => Err(rejected("the endpoint must be an http:// or https:// URL with no user name and no query")),
    }
}

/// The SDK panics on a bundle that it cannot read.
fn checked_bundle(bundle: &[u8]) -> Result<&[u8]> {
    let bundle = bundle.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bundle);
    let mut roots = rustls::RootCertStore::empty();
    let readable =
        CertificateDer::pem_slice_iter(bundle).all(|found| found.is_ok_and(|found| roots.add(found).is_ok()));
    if readable && !roots.is_empty() {
        Ok(bundle)
    } else {
        Err(rejected("the CA bundle is not a list of PEM certificates"))
    }
}

#[derive(Debug)]
struct SigningTime;

impl TimeSource for SigningTime {
    fn now(&self) -> SystemTime {
        let chosen = EXCHANGE.try_with(|exchange| exchange.extras.signed_at).ok().flatten();
        chosen.map_or_else(SystemTime::now, SystemTime::from)
    }
}

#[derive(Debug)]
struct AddExtras;

impl Intercept for AddExtras {
    fn name(&self) -> &'static str {
        "AddExtras"
    }

    fn modify_before_retry_loop(
        &self,
        context: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> std::result::Result<(), BoxError> {
        let (exchange, request) = (EXCHANGE.try_with(Arc::clone)?, context.request_mut());
        let extras = &exchange.extras;
        if let Some(document) = &extras.document {
            *request.body_mut() = SdkBody::from(document.as_str());
            request.headers_mut().insert("content-length", document.len().to_string());
        }
        // Only an object's body is a stream. Documents need Content-MD5 on most stores; objects must not get a made-up type.
        match request.body().bytes().map(|body| (!body.is_empty()).then(|| Md5::digest(body))) {
            Some(Some(digest)) => drop(request.headers_mut().insert("content-md5", BASE64_STANDARD.encode(digest))),
            Some(None) | None => drop(request.headers_mut().remove("content-type")),
        }
        for (name, value) in &extras.headers {
            request.headers_mut().try_insert(name.clone(), value.clone())?;
        }
        let (path, query) = request.uri().split_at(request.uri().find('?').unwrap_or(request.uri().len()));
        if let Some(path) = path.strip_suffix(KEY_PADDING) {
            request.set_uri(format!("{path}{query}"))?;
        }
        if let Some(query) = extras.query.strip_prefix('&') {
            let joint = if request.uri().contains('?') { '&' } else { '?' };
            request.set_uri(format!("{}{joint}{query}", request.uri()))?;
        }
        Ok(())
    }
}

fn with_verbatim(request: HttpRequest, extras: &Extras) -> Option<HttpRequest> {
    if extras.verbatim.is_empty() {
        return Some(request);
    }
    let mut request = request.try_into_http1x().ok()?;
    for (name, value) in &extras.verbatim {
        request.headers_mut().insert(name, value.clone());
    }
    request.try_into().ok()
}

/// Sends a signed request and leaves the reply in its `Exchange`.
#[derive(Debug)]
struct Relay(aws_smithy_http_client::Connector);

impl HttpConnector for Relay {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let (connection, writes) = (CaptureSmithyConnection::new(), matches!(request.method(), "PUT" | "POST"));
        let exchange = EXCHANGE.try_with(Arc::clone).ok().filter(|exchange| exchange.cancel.check().is_ok());
        let sending = exchange.and_then(|exchange| {
            let mut request = with_verbatim(request, &exchange.extras)?;
            request.add_extension(connection.clone());
            Some((exchange, self.0.call(request)))
        });
        HttpConnectorFuture::new(async move {
            if let Some((exchange, sending)) = sending {
                let outcome = sending.await;
                // A store that refuses a body may hang up without saying so, which would break the next request.
                let refused = writes && outcome.as_ref().is_ok_and(|response| !response.status().is_success());
                if let Some(connection) = connection.get().filter(|_| refused) {
                    connection.poison();
                }
                *exchange.outcome.lock() = Some(outcome);
            }
            Ok(HttpResponse::new(StatusCode::from(http::StatusCode::NO_CONTENT), SdkBody::empty()))
        })
    }
}
