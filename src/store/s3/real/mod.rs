//! The real stores that `e2e/run` starts, as subjects of the conformance suite and of tests of their own quirks.

mod corrections;
mod quirks;
mod two_minios;

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use http::Method;

use super::client::{Request, Resource};
use super::vendor::seaweedfs::SeaweedFs;
use super::{Connection, Credentials, Filers, S3};
use crate::store::Backend;
use crate::store::conformance::{Backstage, Subject};
use crate::store::{Limiter, Limits};

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run this with `e2e/run cargo test`"))
}

pub(super) fn connection(endpoint: &str, access_key_id: &str, secret_access_key: &str) -> Connection {
    let (access_key_id, secret_access_key) = (access_key_id.to_owned(), secret_access_key.to_owned());
    Connection {
        name: "test".to_owned(),
        endpoint: endpoint.to_owned(),
        region: "us-east-1".to_owned(),
        virtual_host: false,
        flavor: None,
        credentials: Credentials::Keys { access_key_id, secret_access_key, session_token: None },
        ca_bundle: None,
        filers: None,
    }
}

fn as_root(variable: &str) -> Connection {
    connection(&setting(variable), &setting("SLUICE_TEST_ACCESS_KEY"), &setting("SLUICE_TEST_SECRET_KEY"))
}

#[derive(Clone)]
pub struct Real(S3);

pub async fn minio() -> Real {
    Real::connect(as_root("SLUICE_TEST_MINIO")).await
}

pub async fn seaweedfs() -> Real {
    Real::connect(as_root("SLUICE_TEST_SEAWEEDFS")).await
}

pub async fn ceph() -> Real {
    Real::connect(as_root("SLUICE_TEST_CEPH")).await
}

pub async fn garage() -> Real {
    Real::connect(as_root("SLUICE_TEST_GARAGE")).await
}

/// SeaweedFS, listed through its filer.
pub async fn filer() -> Real {
    Real::connect(Connection { filers: Some(filers()), ..as_root("SLUICE_TEST_SEAWEEDFS") }).await
}

fn filers() -> Filers {
    Filers { addresses: vec![setting("SLUICE_TEST_FILER")], tls: None }
}

/// A test of the filer must not pass by falling back on the gateway.
impl Drop for Real {
    fn drop(&mut self) {
        let vendor: &dyn Any = &*self.0.vendor;
        assert!(std::thread::panicking() || !vendor.downcast_ref().is_some_and(SeaweedFs::has_fallen_back));
    }
}

impl Real {
    async fn connect(connection: Connection) -> Self {
        Self(S3::connect(connection, Limiter::new(Limits::default())).await.unwrap())
    }

    pub fn subject(&self) -> Subject {
        Subject { store: Arc::new(self.0.clone()), backstage: Box::new(self.clone()) }
    }

    /// Puts a bucket's configuration document, named by its query parameter.
    async fn configure(&self, bucket: &str, which: &str, document: &str) {
        let request = Request::new("PutBucketConfiguration", Method::PUT, Resource::Bucket(bucket)).flag(which);
        self.send(request.document("application/xml", document.to_owned())).await;
    }

    async fn send(&self, request: Request<'_>) {
        self.0.view.client.send(request.long()).await.unwrap();
    }
}

fn put<'a>(bucket: &'a str, key: &'a str, body: &str) -> Request<'a> {
    let request = Request::new("PutObject", Method::PUT, Resource::Object(bucket, key));
    request.document("application/octet-stream", body.to_owned())
}

#[async_trait]
impl Backstage for Real {
    fn with_page_size(&self, page_size: usize) -> Arc<dyn Backend> {
        self.0.with(|view| view.page_size = page_size)
    }

    async fn client_put(&self, bucket: &str, key: &str, body: &str) {
        self.send(put(bucket, key, body)).await;
    }

    async fn client_delete(&self, bucket: &str, key: &str) {
        self.send(Request::new("DeleteObject", Method::DELETE, Resource::Object(bucket, key))).await;
    }

    async fn suspend_versioning(&self, bucket: &str) {
        self.configure(
            bucket,
            "versioning",
            "<VersioningConfiguration><Status>Suspended</Status></VersioningConfiguration>",
        )
        .await;
    }

    async fn retain_for_a_day_by_default(&self, bucket: &str) {
        let rule = "<Rule><DefaultRetention><Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule>";
        let document = format!(
            "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled>{rule}</ObjectLockConfiguration>"
        );
        self.configure(bucket, "object-lock", &document).await;
    }
}
