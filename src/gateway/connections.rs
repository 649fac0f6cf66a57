//! Keeps connections to a pool open between requests.
//!
//! Each is polled by the request that uses it. hyper-util's pool gives each a task instead, and handing requests and
//! bodies to that and back costs more CPU than all of the gateway's own work.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use http::{Request, Response};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1};
use hyper_rustls::MaybeHttpsStream;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::task::coop::unconstrained;

use super::answer::{Answer, Body, Fault};

/// An idle connection is closed after one or two of these. That is sooner than any store closes it, so that a write is
/// not sent down a connection that is being closed.
const SWEEP_GAP: Duration = Duration::from_secs(4);

type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;

pub struct Connection {
    sender: http1::SendRequest<Body>,
    /// `None` once it has closed.
    driver: Option<Box<http1::Connection<Stream, Body>>>,
}

impl Connection {
    pub async fn over(stream: Stream, settings: &http1::Builder) -> hyper::Result<Self> {
        let (sender, driver) = settings.handshake(stream).await?;
        Ok(Self { sender, driver: Some(Box::new(driver)) })
    }

    /// Its errors come out in the answer or in that one's body.
    fn drive(&mut self, context: &mut Context<'_>) {
        self.driver.take_if(|driver| driver.poll_unpin(context).is_ready());
    }

    /// The error has the request if none of it was sent. The connection goes to `idle` once the answer has been read.
    pub async fn send(
        mut self,
        request: Request<Body>,
        idle: &Arc<Idle>,
    ) -> Result<Response<Reply>, Box<TrySendError<Request<Body>>>> {
        let has_body = !http_body::Body::is_end_stream(request.body());
        let mut answering = pin!(unconstrained(self.sender.try_send_request(request)));
        let answer = poll_fn(|context| {
            self.drive(context);
            // Only driving can bring the answer, so nothing else need wake this task.
            answering.poll_unpin(&mut Context::from_waker(Waker::noop()))
        });
        let answer = answer.await?;
        // A store that refuses a body may hang up without saying so, which would break the next request.
        let idle = (!has_body || answer.status().is_success()).then(|| idle.clone());
        Ok(answer.map(|body| Reply { body, connection: Some(self), idle }))
    }
}

/// The body of a pool's answer.
pub struct Reply {
    body: Incoming,
    connection: Option<Connection>,
    /// `None` if the connection is not to be used again.
    idle: Option<Arc<Idle>>,
}

/// A pool's own answer.
pub fn relayed(answer: Response<Reply>) -> Answer {
    answer.map(BodyExt::boxed_unsync)
}

impl http_body::Body for Reply {
    type Data = Bytes;
    type Error = Fault;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        let mut frame = Pin::new(&mut self.body).poll_frame(context);
        if let (Poll::Pending, Some(connection)) = (&frame, &mut self.connection) {
            connection.drive(context);
            frame = Pin::new(&mut self.body).poll_frame(context);
        }
        frame.map_err(|_| Fault::StoreUnreachable)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if let Some((mut connection, idle)) = self.connection.take().zip(self.idle.take()) {
            // This also makes it forget the request's task.
            connection.drive(&mut Context::from_waker(Waker::noop()));
            if connection.sender.is_ready() {
                idle.0.lock().recent.push(connection);
            }
        }
    }
}

/// One thread's idle connections to one pool.
pub struct Idle(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    recent: Vec<Connection>,
    /// Idle since before the last sweep.
    old: Vec<Connection>,
}

impl Idle {
    pub fn start() -> Arc<Self> {
        let idle = Arc::new(Self(Mutex::default()));
        tokio::spawn(sweep(Arc::downgrade(&idle)));
        idle
    }

    /// The one that was used last. If the store has closed it, sending gives the request back.
    pub fn take(&self) -> Option<Connection> {
        let mut idle = self.0.lock();
        idle.recent.pop().or_else(|| idle.old.pop())
    }
}

async fn sweep(idle: Weak<Idle>) {
    loop {
        tokio::time::sleep(SWEEP_GAP).await;
        let Some(idle) = idle.upgrade() else { return };
        let mut idle = idle.0.lock();
        idle.old = std::mem::take(&mut idle.recent);
    }
}
