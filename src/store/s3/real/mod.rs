//! The real stores that `e2e/run` starts, as subjects of the conformance suite and of tests of their own quirks.

mod quirks;
mod two_minios;

use std::sync::Arc;

use async_trait::async_trait;

use super::exchange::{Call, Reply};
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
        assert!(std::thread::panicking() || !self.0.shortcut.as_ref().is_some_and(|shortcut| shortcut.has_failed()));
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
    async fn configure(&self, bucket: &str, which: &str, document: &str) -> Reply {
        let mut call = Call::write("PutBucketConfiguration").long().query(which, "");
        call.extras.document = Some(document.to_owned());
        self.0.send(call, self.0.sdk.create_bucket().bucket(bucket).send()).await.unwrap()
    }

    async fn put_with(&self, call: Call, bucket: &str, key: &str, body: &str) -> Reply {
        let request = self.0.sdk.put_object().bucket(bucket).key(key).body(body.as_bytes().to_vec().into());
        self.0.send(call.long(), request.send()).await.unwrap()
    }
}

#[async_trait]
impl Backstage for Real {
    fn with_page_size(&self, page_size: usize) -> Arc<dyn Backend> {
        Arc::new(S3 { page_size, ..self.0.clone() })
    }

    async fn client_put(&self, bucket: &str, key: &str, body: &str) {
        self.put_with(Call::write("PutObject"), bucket, key, body).await;
    }

    async fn client_delete(&self, bucket: &str, key: &str) {
        self.0
            .send(Call::write("DeleteObject"), self.0.sdk.delete_object().bucket(bucket).key(key).send())
            .await
            .unwrap();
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
