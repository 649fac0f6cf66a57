//! Turns a StoragePool's `executor` and `changeLog` into what the expiry task is started with.

use std::sync::Arc;

use kube::ResourceExt;

use super::Operator;
use super::connection::{ConnectionError, Source, filer_addresses};
use crate::api::Span;
use crate::api::pool::StoragePool;
use crate::engine::executor::grpc::{Remote, Tls};
use crate::store::filer::change_log;
use crate::store::s3::Connection;
use crate::store::{ChangeLog, ErrorKind, StoreError};

/// The settings as they were read. A change makes a new link, which restarts the pool's tasks.
#[derive(Clone, PartialEq)]
pub struct Extras {
    executor: Option<(String, Option<Tls>)>,
    retention: Option<Span>,
}

impl Extras {
    pub async fn resolve(operator: &Operator, pool: &StoragePool) -> Result<Self, ConnectionError> {
        let source = Source { cluster: &operator.cluster, namespace: pool.namespace().unwrap_or_default() };
        let mut executor = None;
        if let Some(spec) = &pool.spec.executor {
            operator.settings.allow(&spec.address)?;
            let tls = match &spec.tls_secret_ref {
                Some(secret) => Some(source.secret(&secret.name).await?.tls()?),
                None => None,
            };
            executor = Some((spec.address.clone(), tls));
        }
        filer_addresses(pool).iter().try_for_each(|address| operator.settings.allow(address))?;
        Ok(Self { executor, retention: pool.spec.change_log.as_ref().and_then(|log| log.retention) })
    }

    pub fn change_log(&self, connection: &Connection) -> Result<Option<Arc<dyn ChangeLog>>, StoreError> {
        connection.filers.as_ref().map(|filers| change_log(filers, self.retention.map(Span::duration))).transpose()
    }

    pub fn executor(&self) -> Result<Option<Remote>, StoreError> {
        let unusable = |error| StoreError::new(ErrorKind::Rejected, format!("spec.executor is unusable: {error}"));
        self.executor.as_ref().map(|(address, tls)| Remote::new(address, tls.as_ref()).map_err(unusable)).transpose()
    }
}
