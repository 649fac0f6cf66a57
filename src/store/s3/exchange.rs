//! One attempt at one request: the limiter, the cancellation, timeouts, a bounded reply and what a failure means for a write.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_runtime_api::http::Headers;
use aws_smithy_types::body::SdkBody;
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http_body_util::BodyExt;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::Instant;

use super::S3;
use super::body::Progress;
use super::client::{EXCHANGE, Exchange, Extras};
use super::failure::{Refusal, TIME_SKEWED, bad_response, rejected};
use super::xml::Element;
use crate::store::flavor::WRITE_TIMEOUT;
use crate::store::limiter::Slot;
use crate::store::{ErrorKind, Result, StoreError};

/// The longest silence while a read is answered or a body moves.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// For listings, batches of deletes and the completion of an upload.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(120);
/// A listing of 1,000 versions with the longest keys, metadata and tags fits.
pub const MAX_REPLY_BYTES: usize = 16 << 20;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

pub struct Call {
    operation: &'static str,
    write: bool,
    /// The store is to refuse it once its lifetime is over.
    expires: bool,
    patience: Duration,
    pub extras: Extras,
    pub progress: Option<Arc<Progress>>,
    /// A slot taken beforehand, by a request whose headers depend on when it leaves.
    pub slot: Option<Slot>,
}

impl Call {
    pub fn read(operation: &'static str) -> Self {
        Self {
            operation,
            write: false,
            expires: false,
            patience: STALL_TIMEOUT,
            extras: Extras::default(),
            progress: None,
            slot: None,
        }
    }

    pub fn write(operation: &'static str) -> Self {
        Self { write: true, expires: true, patience: WRITE_TIMEOUT, ..Self::read(operation) }
    }

    /// For a write that can change nothing that a client sees, however late it lands.
    pub fn lasting(self) -> Self {
        Self { expires: false, ..self }
    }

    pub fn long(self) -> Self {
        Self { patience: LONG_TIMEOUT, ..self }
    }

    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.extras.headers.push((name.into(), value.into()));
        self
    }

    pub fn query(mut self, name: &str, value: &str) -> Self {
        self.extras.query.push_str(&format!("&{name}={}", encode(value)));
        self
    }
}

pub struct Reply {
    operation: &'static str,
    write: bool,
    pub status: u16,
    pub headers: Headers,
    pub body: Bytes,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).filter(|value| !value.is_empty())
    }

    pub fn date(&self, name: &str) -> Option<Timestamp> {
        DateTimeParser::new().parse_timestamp(self.header(name)?).ok()
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// The store has refused the request for the time in its signature.
    pub fn is_skewed(&self) -> bool {
        !self.is_success() && Element::parse(&self.body).is_some_and(|error| error.get("Code") == Some(TIME_SKEWED))
    }

    /// The reply claims success but cannot be understood, so a write's outcome is open.
    pub fn garbled(&self) -> StoreError {
        let detail = format!("{} got HTTP {} with an answer that is not S3's", self.operation, self.status);
        StoreError { outcome_unknown: self.write && self.is_success(), ..bad_response(detail) }
    }

    /// The document, whose root must be `root`. A store can also put an error inside a 200.
    pub fn xml(&self, root: &str) -> Result<Element> {
        match Element::parse(&self.body) {
            Some(document) if document.name == root => Ok(document),
            Some(document) if document.name == "Error" => Err(self.refused(Refusal::from_element(500, &document))),
            _ => Err(self.garbled()),
        }
    }

    fn refused(&self, refusal: Refusal) -> StoreError {
        let mut error = refusal.into_error(self.operation, self.write);
        if self.is_success() {
            error.detail += &format!(" (inside an HTTP {})", self.status);
        }
        error
    }

    /// `identified`: this store puts a request id on its replies, so a bare 404 is some proxy's and proves nothing.
    pub fn checked(self, identified: bool) -> Result<Self> {
        let suspect = !self.is_success() || self.body.windows(7).take(256).any(|text| text == b"<Error>");
        let document = suspect.then(|| Element::parse(&self.body)).flatten().filter(|root| root.name == "Error");
        let status = if self.is_success() { 500 } else { self.status };
        let bodiless = self.body.is_empty() && (!identified || self.header("x-amz-request-id").is_some());
        match &document {
            Some(error) => Err(self.refused(Refusal::from_element(status, error))),
            None if self.is_success() => Ok(self),
            None if bodiless || !(400..500).contains(&status) || matches!(status, 408 | 413 | 429) => {
                let message = self.header("x-minio-error-desc").unwrap_or_default();
                Err(self.refused(Refusal { status, code: self.header("x-minio-error-code"), message }))
            }
            None => Err(self.garbled()),
        }
    }
}

/// An SDK operation whose own result is not needed.
pub struct Operation<'a>(BoxFuture<'a, ()>);

impl<'a, F: Future + Send + 'a> From<F> for Operation<'a> {
    fn from(operation: F) -> Self {
        Self(operation.map(drop).boxed())
    }
}

impl S3 {
    pub(super) async fn admit(&self) -> Result<Slot> {
        Ok(self.cancel.race(self.limiter.admit()).await?)
    }

    /// A successful reply.
    pub(super) fn send<'a>(&'a self, call: Call, operation: impl Into<Operation<'a>>) -> BoxFuture<'a, Result<Reply>> {
        self.ask(call, operation).map(|reply| reply?.checked(self.identified)).boxed()
    }

    /// A reply of any status.
    pub(super) fn ask<'a>(&'a self, call: Call, operation: impl Into<Operation<'a>>) -> BoxFuture<'a, Result<Reply>> {
        self.attempt(call, operation.into(), false).map(|result| Ok(result?.0)).boxed()
    }

    /// A successful reply with its body unread. The slot is given up here: a copy's write may need it.
    pub(super) fn open<'a>(
        &'a self,
        call: Call,
        operation: impl Into<Operation<'a>>,
    ) -> BoxFuture<'a, Result<(Reply, SdkBody)>> {
        let opening = self.attempt(call, operation.into(), true);
        opening.map(|result| result.and_then(|(reply, body)| Ok((reply.checked(self.identified)?, body)))).boxed()
    }

    async fn attempt(&self, mut call: Call, operation: Operation<'_>, stream: bool) -> Result<(Reply, SdkBody)> {
        let _slot = match call.slot.take() {
            Some(slot) => slot,
            None => self.admit().await?,
        };
        let (write, progress) = (call.write, call.progress.take().unwrap_or_else(Progress::sent));
        let lease = if call.expires { self.lease(progress.unsent()).await? } else { None };
        call.extras.signed_at = lease.as_ref().map(|lease| lease.signed_at).or(call.extras.signed_at);
        let work = async {
            let (sent, answer) = (Instant::now(), self.transmit(&mut call, operation, &progress).await);
            let status = answer.as_ref().ok().map(|(reply, _)| reply.status);
            self.limiter.latency.observe(call.operation, status, sent.elapsed());
            let (mut reply, mut body) = answer?;
            if !stream || !reply.is_success() {
                let open = write && !(300..500).contains(&reply.status);
                let whole = tokio::time::timeout(call.patience, collect(call.operation, &mut body)).await;
                let whole =
                    whole.unwrap_or_else(|_| Err(unreachable(call.operation, "the answer did not end in time")));
                reply.body = whole.map_err(|error| StoreError { outcome_unknown: open, ..error })?;
            }
            if let Some(lease) = lease.as_ref().filter(|_| reply.is_skewed()) {
                Box::pin(self.outlived(lease, progress.took(lease.sent))).await;
            }
            Ok((reply, body))
        };
        if write { work.await } else { self.cancel.race(work).await? }
    }

    async fn transmit(
        &self,
        call: &mut Call,
        operation: Operation<'_>,
        progress: &Progress,
    ) -> Result<(Reply, SdkBody)> {
        let extras = std::mem::take(&mut call.extras);
        let exchange = Arc::new(Exchange { extras, cancel: self.cancel.clone(), ..Exchange::default() });
        let asked = Instant::now();
        let outcome = tokio::select! {
            biased;
            () = EXCHANGE.scope(exchange.clone(), operation.0) => exchange.outcome.lock().take().map(Some),
            () = progress.stalled(asked, call.patience) => Some(None),
        };
        // From here the rest of the body is never sent, so a store that lacks some of it cannot apply the write.
        let (whole, cause) = progress.close();
        let failure = match (outcome, cause) {
            (_, Some(cause)) => return Err(StoreError { outcome_unknown: false, ..cause }),
            (None, _) => {
                self.cancel.check()?;
                return Err(rejected(format!("{} cannot be sent with this name or header", call.operation)));
            }
            (Some(Some(Ok(mut response))), _) => {
                let (status, body) = (response.status().as_u16(), response.take_body());
                let headers = std::mem::take(response.headers_mut());
                let reply = Reply { operation: call.operation, write: call.write, status, headers, body: Bytes::new() };
                self.learn(&reply, asked);
                return Ok((reply, body));
            }
            (Some(Some(Err(error))), _) => transport_failure(&error),
            (Some(None), _) => ("no answer in time".to_owned(), true),
        };
        Err(StoreError { outcome_unknown: call.write && whole && failure.1, ..unreachable(call.operation, &failure.0) })
    }

    fn learn(&self, reply: &Reply, asked: Instant) {
        if (Refusal { status: reply.status, code: None, message: "" }).is_throttling() {
            self.limiter.back_off();
        } else if reply.status < 500 {
            self.limiter.recover();
            // A proxy's own error page carries the proxy's time.
            let own = !self.identified || reply.header("x-amz-request-id").is_some();
            if let Some(date) = reply.date("date").filter(|_| own) {
                self.learnt.clock.observe(date, asked);
            }
        }
    }
}

pub fn unreachable(operation: &str, why: &str) -> StoreError {
    StoreError::new(ErrorKind::Unreachable, format!("{operation} failed: {why}"))
}

async fn collect(operation: &str, body: &mut SdkBody) -> Result<Bytes> {
    let mut whole = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| unreachable(operation, "the answer was cut short"))?;
        let chunk = frame.into_data().unwrap_or_default();
        if whole.len() + chunk.len() > MAX_REPLY_BYTES {
            return Err(bad_response(format!("the answer to {operation} is over {} MiB", MAX_REPLY_BYTES >> 20)));
        }
        whole.extend_from_slice(&chunk);
    }
    Ok(whole.into())
}

/// What went wrong, and whether a connection had been made.
fn transport_failure(error: &ConnectorError) -> (String, bool) {
    let causes = || std::iter::successors(Some(error as &(dyn Error + 'static)), |&cause| cause.source());
    let unconnected =
        causes().filter_map(|cause| cause.downcast_ref()).any(hyper_util::client::legacy::Error::is_connect);
    let root = causes().last().map(ToString::to_string).unwrap_or_default();
    let root: String = root.chars().filter(|letter| !letter.is_control()).take(200).collect();
    if unconnected {
        (format!("cannot connect: {root}"), false)
    } else {
        (format!("the connection broke: {root}"), true)
    }
}
