//! The executor that sends each order to a `LifecycleDelete` server.

use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Status};

use super::pb::seaweed_s3_lifecycle_internal_client::SeaweedS3LifecycleInternalClient as Client;
use super::server::HANG_UP_LIMIT;
use super::wire::{self, PolicyRef};
use super::{MAX_MESSAGE_BYTES, Tls, TransportError, pb, root_cause, seaweedfs};
use crate::engine::executor::{Batch, Deed, Executed, Executor, Interruption, Local, Noop, Order, Outcome, Relay};
use crate::store::{MAX_BATCH, StoreError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The server answers a whole batch at once, after a re-read and up to three rounds of deletes.
const CALL_TIMEOUT: Duration = Duration::from_secs(300);
const KEEPALIVE: Duration = Duration::from_secs(15);

/// A connection that is made when first used, and made again when lost.
#[derive(Clone)]
pub struct Remote {
    address: String,
    channel: Channel,
}

impl Remote {
    pub fn new(address: &str, tls: Option<&Tls>) -> Result<Self, TransportError> {
        let mut endpoint = Endpoint::from_shared(address.to_owned())?
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(CALL_TIMEOUT)
            .http2_keep_alive_interval(KEEPALIVE)
            .buffer_size(MAX_BATCH);
        if let Some((identity, ca)) = tls.map(Tls::parts) {
            let tls = ClientTlsConfig::new().identity(identity).ca_certificate(ca).timeout(CONNECT_TIMEOUT);
            endpoint = endpoint.tls_config(tls)?;
        }
        Ok(Self { address: address.to_owned(), channel: endpoint.connect_lazy() })
    }

    /// `local` judges for a server that does not do so itself. It sends no delete to the store.
    pub fn executor(&self, policy: PolicyRef, local: Local) -> Box<dyn Executor> {
        Box::new(Caller { remote: self.clone(), policy, local })
    }
}

struct Caller {
    remote: Remote,
    policy: PolicyRef,
    local: Local,
}

impl Caller {
    fn client(&self) -> Client<Channel> {
        Client::new(self.remote.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    async fn call(&self, request: pb::LifecycleDeleteRequest) -> Result<Outcome, Interruption> {
        let response = self.client().lifecycle_delete(request).await;
        response.map(|response| wire::outcome(response.get_ref())).map_err(|status| self.failure(&status))
    }

    /// Asks for nothing at all, which each kind of server refuses in its own words.
    async fn is_seaweedfs(&self) -> Result<bool, Interruption> {
        let mut request = Request::new(pb::LifecycleDeleteRequest::default());
        request.set_timeout(CONNECT_TIMEOUT);
        match self.client().lifecycle_delete(request).await {
            Ok(response) => Ok(seaweedfs::refused(response.get_ref())),
            Err(status) if status.code() == Code::InvalidArgument => Ok(false),
            Err(status) if status.code() == Code::Unimplemented => Err(Interruption::Unusable(format!(
                "Executor {} has no LifecycleDelete service, which SeaweedFS has from 4.24. Check the pool's spec.executor",
                self.remote.address
            ))),
            Err(status) => Err(self.failure(&status)),
        }
    }

    fn failure(&self, status: &Status) -> Interruption {
        let cause = std::error::Error::source(status).map_or_else(|| status.message().to_owned(), root_cause);
        Interruption::Executor(format!("executor {} did not answer: {}", self.remote.address, wire::showable(&cause)))
    }
}

#[async_trait]
impl Relay for Caller {
    async fn send(&self, order: &Order, deed: Deed<'_>) -> Result<Outcome, Interruption> {
        let call = self.call(seaweedfs::request(&self.policy.bucket, order, deed));
        let answer = self.local.lease.race(call).await.unwrap_or_else(|lost| Err(StoreError::from(lost).into()));
        if matches!(answer, Err(_) | Ok(Outcome::RetryLater(_))) {
            self.local.principal.in_doubt.mark_after(HANG_UP_LIMIT);
        }
        // It says NOT_FOUND for any failure to read the entry, so only another look can tell.
        answer.map(|outcome| match outcome {
            Outcome::NoopResolved(_) => Outcome::NoopResolved(Noop::Changed),
            other => other,
        })
    }
}

#[async_trait]
impl Executor for Caller {
    /// The orders go all at once, so that the server can gather them into one batch again.
    async fn execute(&self, batch: Batch<'_>) -> Executed {
        let cut_off = |interruption| Executed::new(vec![None; batch.orders.len()], Some(interruption));
        // This also spares each order a connection attempt of its own to a server that is down.
        match self.is_seaweedfs().await {
            Ok(true) => return self.local.execute_through(self, batch).await,
            Ok(false) => {}
            Err(interruption) => return cut_off(interruption),
        }
        if let Err(error) = batch.fence.check_fence().await {
            return cut_off(error.into());
        }
        let calls = batch.orders.iter().map(|order| self.call(wire::request(&self.policy, order)));
        // Hanging up tells the server to send no more.
        let answers = self.local.lease.race(join_all(calls)).await;
        match &answers {
            Ok(answers) if answers.iter().all(Result::is_ok) => {
                // The server's own request may have gone unanswered.
                if answers.iter().any(|answer| matches!(answer, Ok(Outcome::RetryLater(_)))) {
                    self.local.principal.in_doubt.mark();
                }
            }
            _ => self.local.principal.in_doubt.mark_after(HANG_UP_LIMIT),
        }
        let answers = match answers {
            Ok(answers) => answers,
            Err(cancelled) => return cut_off(StoreError::from(cancelled).into()),
        };
        let interruption = answers.iter().find_map(|answer| answer.clone().err());
        Executed::new(answers.into_iter().map(Result::ok).collect(), interruption)
    }
}
