//! Bodies on their way out and in: paced, watched for stalls, and never of the wrong length.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Client;
use crate::allocator::PageReuse;
use crate::store::{ByteStream, Content, Result, StoreError, bad_response, unreachable};

/// The longest silence while a read is answered or a body moves.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A listing of 1,000 versions with the longest keys, metadata and tags fits.
pub const MAX_REPLY_BYTES: usize = 16 << 20;
/// Small enough that pacing is smooth and a slow link still shows progress.
const CHUNK_BYTES: usize = 256 << 10;
/// Such a body arrives in many buffers.
pub const LARGE_BYTES: u64 = 1 << 20;
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// How far a request's body has got.
#[derive(Default)]
pub struct Progress(Mutex<State>);

#[derive(Default)]
struct State {
    unsent: u64,
    moved: Option<Instant>,
    /// The wait is for our own source or limiter, which is not the store's fault.
    starved: bool,
    closed: bool,
    cause: Option<StoreError>,
}

impl Progress {
    pub fn unsent(&self) -> u64 {
        self.0.lock().unsent
    }

    /// How long after `asked` the last of the body so far has left.
    pub fn took(&self, asked: Instant) -> Duration {
        self.0.lock().moved.map_or(Duration::ZERO, |moved| moved.saturating_duration_since(asked))
    }

    /// Ends when the store stops taking the body, or has had all of it for `patience`.
    pub async fn stalled(&self, asked: Instant, patience: Duration) {
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            let state = self.0.lock();
            let limit = if state.unsent == 0 { patience } else { STALL_TIMEOUT };
            if !state.starved && state.moved.unwrap_or(asked).elapsed() >= limit {
                return;
            }
        }
    }

    /// Stops the body. Gives whether all of it had left, and the error that its source gave, if any.
    pub fn close(&self) -> (bool, Option<StoreError>) {
        let mut state = self.0.lock();
        state.closed = true;
        (state.unsent == 0, state.cause.take())
    }
}

pub struct Outgoing {
    chunks: ByteStream,
    pub(super) progress: Arc<Progress>,
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        // Once all of it has left, nothing may fail the request: the store can apply it.
        if self.is_end_stream() {
            return Poll::Ready(None);
        }
        let next = self.chunks.poll_next_unpin(context);
        let mut state = self.progress.0.lock();
        (state.starved, state.moved) = (next.is_pending(), Some(Instant::now()));
        next.map(|next| match next? {
            _ if state.closed => Some(Err(io::Error::other("the request was abandoned"))),
            Ok(chunk) => {
                state.unsent = state.unsent.saturating_sub(chunk.len() as u64);
                Some(Ok(Frame::data(chunk)))
            }
            Err(cause) => {
                state.cause = Some(cause);
                Some(Err(io::Error::other("the body's source failed")))
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        self.progress.0.lock().unsent == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.progress.0.lock().unsent)
    }
}

/// Exactly `size` bytes. The last chunk waits for the source's end, so an error there still leaves a write unfinished.
fn exactly(size: u64, source: ByteStream) -> ByteStream {
    stream::try_unfold((source.fuse(), size), |(mut source, left)| async move {
        let Some(chunk) = source.try_next().await? else {
            return if left == 0 { Ok(None) } else { Err(unreachable("reading a version", "its body was cut short")) };
        };
        let too_long = || bad_response("a version's body is longer than its size");
        let left = left.checked_sub(chunk.len() as u64).ok_or_else(too_long)?;
        while left == 0
            && let Some(more) = source.try_next().await?
        {
            if !more.is_empty() {
                return Err(too_long());
            }
        }
        Ok(Some((chunk, (source, left))))
    })
    .boxed()
}

fn split(mut whole: Bytes) -> ByteStream {
    stream::iter(std::iter::from_fn(move || {
        (!whole.is_empty()).then(|| Ok(whole.split_to(whole.len().min(CHUNK_BYTES))))
    }))
    .boxed()
}

/// A reply's body as it arrives. Only time spent waiting for the store counts as a stall.
pub fn arriving(operation: &'static str, body: Incoming) -> ByteStream {
    stream::try_unfold(body, move |mut body| async move {
        match tokio::time::timeout(STALL_TIMEOUT, body.frame()).await {
            Ok(None) => Ok(None),
            Ok(Some(Ok(frame))) => Ok(Some((frame.into_data().unwrap_or_default(), body))),
            Ok(Some(Err(_))) => Err(unreachable(operation, "the body was cut short")),
            Err(_) => Err(unreachable(operation, "the body stalled")),
        }
    })
    .boxed()
}

pub async fn collect(operation: &str, body: &mut Incoming) -> Result<Bytes> {
    let mut whole = Vec::with_capacity(http_body::Body::size_hint(body).lower().min(MAX_REPLY_BYTES as u64) as usize);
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

impl Client {
    /// An object's bytes for a request.
    pub async fn outgoing(&self, content: Content) -> Result<Outgoing> {
        let (size, chunks) = match content {
            Content::Whole(whole) => (whole.len() as u64, split(whole)),
            Content::Streamed { size: 0, stream } => {
                self.cancel.race(exactly(0, stream).try_next()).await??;
                (0, split(Bytes::new()))
            }
            Content::Streamed { size, stream } => (size, exactly(size, stream).map_ok(split).try_flatten().boxed()),
        };
        let progress = Arc::new(Progress(Mutex::new(State { unsent: size, ..State::default() })));
        Ok(Outgoing { chunks: self.paced(chunks), progress })
    }

    /// Exactly `size` bytes of an opened reply.
    pub fn incoming(&self, size: u64, chunks: ByteStream) -> ByteStream {
        let reuse = (size > LARGE_BYTES).then(PageReuse::begin);
        let chunks = chunks.inspect(move |_| {
            let _held_to_the_end = &reuse;
        });
        self.paced(exactly(size, chunks.boxed()))
    }

    /// Holds the bytes to the pool's bandwidth limit, and ends them on a cancellation.
    fn paced(&self, chunks: ByteStream) -> ByteStream {
        let start = (chunks, self.limiter.clone(), self.cancel.clone());
        stream::try_unfold(start, |(mut chunks, limiter, cancel)| async move {
            let next = cancel.race(async {
                let chunk = chunks.try_next().await?;
                if let Some(chunk) = &chunk {
                    limiter.pace(chunk.len()).await;
                }
                Ok::<_, StoreError>(chunk)
            });
            Ok(next.await??.map(|chunk| (chunk, (chunks, limiter, cancel))))
        })
        .boxed()
    }
}
