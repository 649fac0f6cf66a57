//! The executor that sends each order to a `LifecycleDelete` server.

use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::pb::seaweed_s3_lifecycle_internal_client::SeaweedS3LifecycleInternalClient as Client;
use super::server::HANG_UP_LIMIT;
use super::wire::{self, PolicyRef};
use super::{MAX_MESSAGE_BYTES, Tls, TransportError, root_cause};
use crate::cancel::Cancellation;
use crate::engine::executor::{Batch, Executed, Executor, Interruption, Order, Outcome};
use crate::engine::in_doubt::InDoubtWrites;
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

    pub fn executor(&self, policy: PolicyRef, cancel: &Cancellation, in_doubt: &InDoubtWrites) -> Box<dyn Executor> {
        Box::new(Caller { remote: self.clone(), policy, lease: cancel.lease_alone(), in_doubt: in_doubt.clone() })
    }
}

struct Caller {
    remote: Remote,
    policy: PolicyRef,
    lease: Cancellation,
    in_doubt: InDoubtWrites,
}

impl Caller {
    async fn call(&self, order: &Order) -> Result<Outcome, Interruption> {
        let mut client = Client::new(self.remote.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let response = client.lifecycle_delete(wire::request(&self.policy, order)).await;
        response.map(|response| wire::outcome(response.get_ref())).map_err(|status| self.failure(&status))
    }

    /// Any answer will do: a server need not have the health service.
    async fn reach(&self) -> Result<(), Interruption> {
        let mut request = Request::new(HealthCheckRequest::default());
        request.set_timeout(CONNECT_TIMEOUT);
        match HealthClient::new(self.remote.channel.clone()).check(request).await {
            Err(status) if status.code() != Code::Unimplemented => Err(self.failure(&status)),
            _ => Ok(()),
        }
    }

    fn failure(&self, status: &Status) -> Interruption {
        let cause = std::error::Error::source(status).map_or_else(|| status.message().to_owned(), root_cause);
        Interruption::Executor(format!("executor {} did not answer: {}", self.remote.address, wire::showable(&cause)))
    }
}

#[async_trait]
impl Executor for Caller {
    /// The orders go all at once, so that the server can gather them into one batch again.
    async fn execute(&self, batch: Batch<'_>) -> Executed {
        let cut_off = |interruption| Executed::new(vec![None; batch.orders.len()], Some(interruption));
        // Without this, each order would wait out a connection attempt of its own.
        if let Err(interruption) = self.reach().await {
            return cut_off(interruption);
        }
        if let Err(error) = batch.fence.check_fence().await {
            return cut_off(error.into());
        }
        // Hanging up tells the server to send no more.
        let answers = self.lease.race(join_all(batch.orders.iter().map(|order| self.call(order)))).await;
        match &answers {
            Ok(answers) if answers.iter().all(Result::is_ok) => {
                // The server's own request may have gone unanswered.
                if answers.iter().any(|answer| matches!(answer, Ok(Outcome::RetryLater(_)))) {
                    self.in_doubt.mark();
                }
            }
            _ => self.in_doubt.mark_after(HANG_UP_LIMIT),
        }
        let answers = match answers {
            Ok(answers) => answers,
            Err(cancelled) => return cut_off(StoreError::from(cancelled).into()),
        };
        let interruption = answers.iter().find_map(|answer| answer.clone().err());
        Executed::new(answers.into_iter().map(Result::ok).collect(), interruption)
    }
}
