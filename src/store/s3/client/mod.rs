//! One attempt at one request: the limiter, the cancellation, timeouts, a bounded reply and what a failure means for a write.
//!
//! It is the same for every vendor.

mod body;
mod clock;
mod connector;
mod endpoint;
mod lifetime;
mod reply;
mod request;
mod signer;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use http::Method;
use hyper::body::Incoming;
use jiff::Timestamp;
use tokio::time::Instant;

pub use self::body::MAX_REPLY_BYTES;
use self::body::Progress;
use self::clock::Clock;
pub use self::connector::tls_config;
use self::connector::{Connector, Payload};
use self::endpoint::Endpoint;
pub use self::endpoint::{Resource, encode};
use self::lifetime::Lifetimes;
pub use self::reply::Reply;
pub use self::request::Request;
use self::signer::Signer;
use super::Connection;
use crate::cancel::Cancellation;
use crate::store::lifetime::SKEW_WINDOW;
use crate::store::limiter::Slot;
use crate::store::{ByteStream, ErrorKind, Limiter, Limits, Result, StoreError, bad_response, rejected, unreachable};

#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    /// The store puts `x-amz-request-id` on its replies.
    identified: bool,
    pub limiter: Arc<Limiter>,
    pub cancel: Cancellation,
    /// See `Dialect`.
    pub skew_window: Duration,
}

/// What every task's client of one store has in common.
struct Shared {
    endpoint: Endpoint,
    signer: Signer,
    connector: Connector,
    clock: Clock,
    lifetimes: Lifetimes,
}

impl Client {
    /// Also gives the answer to ListBuckets, which may be a refusal for want of permission.
    /// The client has a limiter of its own, so that a probe does not queue behind the pool's running work.
    pub async fn connect(connection: &Connection) -> Result<(Self, Reply)> {
        let endpoint = Endpoint::new(&connection.endpoint, connection.virtual_host)?;
        let connector = Connector::new(endpoint.tls, connection.ca_bundle.as_deref())?;
        let signer = Signer::new(connection.credentials.clone(), &connection.region);
        let shared =
            Arc::new(Shared { endpoint, signer, connector, clock: Clock::default(), lifetimes: Lifetimes::default() });
        let (limiter, cancel) = (Limiter::new(Limits::default()), Cancellation::default());
        let client = Self { shared, identified: false, limiter, cancel, skew_window: SKEW_WINDOW };
        let reply = client.ask(Request::list_buckets(1)).await?;
        if reply.body.is_empty() && (400..500).contains(&reply.status) {
            return Err(reply.garbled());
        }
        match reply.check().and_then(|()| reply.xml("ListAllMyBucketsResult")) {
            Err(error) if error.kind != ErrorKind::AccessDenied => Err(error),
            _ => Ok((Self { identified: reply.request_id().is_some(), ..client }, reply)),
        }
    }

    /// The same client, for requests that must not wait for one of the pool's slots or hold one.
    pub fn outside_limits(&self) -> Self {
        Self { limiter: Limiter::new(Limits::default()), ..self.clone() }
    }

    pub fn region(&self) -> &str {
        &self.shared.signer.region
    }

    /// The pool's own access key and secret, unless they come and go.
    pub fn keys(&self) -> Option<(&str, &str)> {
        self.shared.signer.keys()
    }

    /// How many requests one call may have waiting or running.
    pub fn fan_out(&self) -> usize {
        self.limiter.concurrency()
    }

    pub fn write_lifetime(&self, size: u64) -> Duration {
        self.shared.lifetimes.of(size, &self.limiter)
    }

    /// A time that the store's clock has reached, if a recent reply has shown one.
    pub fn known_time(&self) -> Option<Timestamp> {
        self.shared.clock.now()
    }

    /// The same, with a request if it takes one.
    pub async fn now(&self, bucket: &str) -> Result<Timestamp> {
        if let Some(now) = self.known_time() {
            return Ok(now);
        }
        let reply = self.ask(Request::new("HeadBucket", Method::HEAD, Resource::Bucket(bucket))).await?;
        match self.known_time() {
            Some(now) => Ok(now),
            None => reply.check().and(Err(bad_response("the store's answers carry no Date"))),
        }
    }

    pub async fn admit(&self) -> Result<Slot> {
        Ok(self.cancel.race(self.limiter.admit()).await?)
    }

    /// The results in their order, with `fan_out` running at once. The first failure ends the rest.
    pub async fn gather<T>(&self, work: Vec<impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
        stream::iter(work).buffered(self.fan_out()).try_collect().await
    }

    /// A successful reply.
    pub fn send<'a>(&'a self, request: Request<'a>) -> BoxFuture<'a, Result<Reply>> {
        self.attempt(request, false).map(|answer| answer.and_then(|(reply, _)| reply.check().map(|()| reply))).boxed()
    }

    /// A reply of any status.
    pub fn ask<'a>(&'a self, request: Request<'a>) -> BoxFuture<'a, Result<Reply>> {
        self.attempt(request, false).map(|answer| Ok(answer?.0)).boxed()
    }

    /// A successful reply with its body unread. The slot is given up here: a copy's write may need it.
    pub fn open<'a>(&'a self, request: Request<'a>) -> BoxFuture<'a, Result<(Reply, ByteStream)>> {
        let opened = |(reply, unread): (Reply, Incoming)| {
            let chunks = body::arriving(reply.operation, unread);
            reply.check().map(|()| (reply, chunks))
        };
        self.attempt(request, true).map(move |answer| answer.and_then(opened)).boxed()
    }

    async fn attempt(&self, mut request: Request<'_>, stream: bool) -> Result<(Reply, Incoming)> {
        let _slot = match request.slot.take() {
            Some(slot) => slot,
            None => self.admit().await?,
        };
        let (operation, write, patience) = (request.operation, request.is_write(), request.patience);
        let progress = match &request.payload {
            Payload::Left(_) => Arc::default(),
            Payload::Right(body) => body.progress.clone(),
        };
        let lifetimes = &self.shared.lifetimes;
        let lease = if request.expires { lifetimes.lease(self, progress.unsent()).await? } else { None };
        request.signed_at = lease.as_ref().map(|lease| lease.signed_at).or(request.signed_at);
        let work = async {
            let (sent, answer) = (Instant::now(), self.transmit(request, &progress).await);
            let status = answer.as_ref().ok().map(|(reply, _)| reply.status);
            self.limiter.latency.observe(operation, status, sent.elapsed());
            let (mut reply, mut unread) = answer?;
            if !stream || !reply.is_success() {
                let open = write && !(300..500).contains(&reply.status);
                let whole = tokio::time::timeout(patience, body::collect(operation, &mut unread)).await;
                let whole = whole.unwrap_or_else(|_| Err(unreachable(operation, "the answer did not end in time")));
                reply.body = whole.map_err(|error| StoreError { outcome_unknown: open, ..error })?;
            }
            if let Some(lease) = lease.as_ref().filter(|_| reply.is_skewed()) {
                Box::pin(lifetimes.outlived(self, lease, progress.took(lease.sent))).await;
            }
            Ok((reply, unread))
        };
        if write { work.await } else { self.cancel.race(work).await? }
    }

    async fn transmit(&self, request: Request<'_>, progress: &Progress) -> Result<(Reply, Incoming)> {
        let (operation, write, patience) = (request.operation, request.is_write(), request.patience);
        let is_bulk = request.is_bulk;
        let signed = request.signed(&self.shared.endpoint, &self.shared.signer);
        // The last moment at which a write can be stopped.
        self.cancel.check()?;
        let signed = signed.ok_or_else(|| rejected(format!("{operation} cannot be sent with this name or header")))?;
        let asked = Instant::now();
        let outcome = tokio::select! {
            biased;
            outcome = self.shared.connector.send(operation, signed, is_bulk) => outcome,
            () = progress.stalled(asked, patience) => {
                Err(StoreError { outcome_unknown: true, ..unreachable(operation, "no answer in time") })
            }
        };
        // From here the rest of the body is never sent, so a store that lacks some of it cannot apply the write.
        let (whole, cause) = progress.close();
        if let Some(cause) = cause {
            return Err(StoreError { outcome_unknown: false, ..cause });
        }
        let settled =
            |error: StoreError| StoreError { outcome_unknown: error.outcome_unknown && write && whole, ..error };
        let (head, unread) = outcome.map_err(settled)?.into_parts();
        let (status, headers) = (head.status.as_u16(), head.headers);
        let reply = Reply { operation, write, identified: self.identified, headers, status, body: Bytes::new() };
        self.learn(&reply, asked);
        Ok((reply, unread))
    }

    fn learn(&self, reply: &Reply, asked: Instant) {
        if matches!(reply.status, 429 | 503) {
            self.limiter.back_off();
        } else if reply.status < 500 {
            self.limiter.recover(reply.operation, asked.elapsed());
            // A proxy's own error page carries the proxy's time.
            if let Some(date) = reply.date("date").filter(|_| reply.may_be_the_stores()) {
                self.shared.clock.observe(date, asked);
            }
        }
    }
}
