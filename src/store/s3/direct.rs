//! Sends the GET or HEAD of an object without the SDK's pipeline, which would add a third to a small copy's CPU time.
//!
//! The address, the signature and the connections are still the SDK's.

use std::time::SystemTime;

use aws_credential_types::provider::ProvideCredentials;
use aws_sdk_s3::config::SharedCredentialsProvider;
use aws_sdk_s3::config::endpoint::{DefaultResolver, Endpoint, Params, ResolveEndpoint};
use aws_sdk_s3::error::BoxError;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode,
    sign,
};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_runtime_api::client::http::{HttpConnector, SharedHttpConnector};
use aws_smithy_types::body::SdkBody;
use http::Method;

use super::Connection;
use super::client::EXCHANGE;
use super::exchange::encode;

const USER_AGENT: &str = concat!("sluice/", env!("CARGO_PKG_VERSION"));

pub struct Direct {
    endpoint: String,
    region: String,
    virtual_host: bool,
    addresses: DefaultResolver,
    keys: SharedCredentialsProvider,
    connector: SharedHttpConnector,
}

impl Direct {
    pub fn new(connection: &Connection, keys: SharedCredentialsProvider, connector: SharedHttpConnector) -> Self {
        Self {
            endpoint: connection.endpoint.trim_end_matches('/').to_owned(),
            region: connection.region.clone(),
            virtual_host: connection.virtual_host,
            addresses: DefaultResolver::new(),
            keys,
            connector,
        }
    }

    /// Stands where an operation of the SDK would. Its headers and query are those of the running `Exchange`.
    pub async fn send(&self, method: Method, bucket: &str, key: &str) -> Result<(), BoxError> {
        let address = self.address(bucket).await?;
        self.send_to(method, url(&address, key)?, &address).await
    }

    /// The same for a path on the endpoint itself.
    pub async fn send_at(&self, method: Method, path: &str) -> Result<(), BoxError> {
        let address = Endpoint::builder().url(self.endpoint.clone()).build();
        self.send_to(method, format!("{}{path}", self.endpoint), &address).await
    }

    async fn send_to(&self, method: Method, mut url: String, address: &Endpoint) -> Result<(), BoxError> {
        let exchange = EXCHANGE.try_with(Clone::clone)?;
        if let Some(query) = exchange.extras.query.strip_prefix('&') {
            url.extend(["?", query]);
        }
        let headers = || exchange.extras.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let request = http::Request::builder().method(&method).uri(&url).header("user-agent", USER_AGENT);
        let request = headers().fold(request, |request, (name, value)| request.header(name, value));
        let mut request = request.body(SdkBody::empty())?;

        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        let identity = self.keys.provide_credentials().await?.into();
        let scope = |part| address.auth_schemes().iter().find_map(|scheme| scheme.get(part)?.as_string());
        let (region, service) = (scope("signingRegion").unwrap_or(&self.region), scope("signingName").unwrap_or("s3"));
        let params = SigningParams::builder().identity(&identity).region(region).name(service);
        let params = params.time(SystemTime::now()).settings(settings).build()?.into();
        let signable = SignableRequest::new(method.as_str(), &url, headers(), SignableBody::empty())?;
        sign(signable, &params)?.into_parts().0.apply_to_request_http1x(&mut request);
        self.connector.call(request.try_into()?).await?;
        Ok(())
    }

    async fn address(&self, bucket: &str) -> Result<Endpoint, BoxError> {
        let params = (Params::builder().endpoint(&self.endpoint).region(&self.region).bucket(bucket))
            .force_path_style(!self.virtual_host)
            .disable_s3_express_session_auth(true)
            .build()?;
        self.addresses.resolve_endpoint(&params).await
    }
}

fn url(bucket: &Endpoint, key: &str) -> Result<String, BoxError> {
    if key.is_empty() {
        return Err("an empty key would name the bucket".into());
    }
    let path: Vec<_> = key.split('/').map(encode).collect();
    Ok(format!("{}/{}", bucket.url().trim_end_matches('/'), path.join("/")))
}

#[cfg(test)]
mod tests {
    use super::super::{client, real::connection};
    use super::*;

    #[tokio::test]
    async fn the_bucket_is_in_the_host_only_where_the_pool_asks_for_that() {
        for (virtual_host, expected) in
            [(false, "http://store.invalid:9000/logs/a/b%20c"), (true, "http://logs.store.invalid:9000/a/b%20c")]
        {
            let connection = Connection { virtual_host, ..connection("http://store.invalid:9000", "key", "secret") };
            let address = client::build(&connection).unwrap().1.address("logs").await.unwrap();
            assert_eq!(url(&address, "a/b c").unwrap(), expected);
        }
    }
}
