//! Object bodies on their way out and in: paced, watched for stalls, and never of the wrong length.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use aws_smithy_types::body::SdkBody;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::S3;
use super::exchange::{STALL_TIMEOUT, unreachable};
use super::failure::bad_response;
use crate::allocator::PageReuse;
use crate::store::{ByteStream, Content, Result, StoreError};

/// Small enough that pacing is smooth and a slow link still shows progress.
const CHUNK_BYTES: usize = 256 << 10;
/// Such a body arrives in many buffers.
const LARGE_BYTES: u64 = 1 << 20;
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
    pub fn sent() -> Arc<Self> {
        Arc::default()
    }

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

struct Outgoing {
    /// The lock only makes the stream `Sync`, as the SDK demands.
    chunks: Mutex<ByteStream>,
    progress: Arc<Progress>,
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, Self::Error>>> {
        // Once all of it has left, nothing may fail the request: the store can apply it.
        if self.is_end_stream() {
            return Poll::Ready(None);
        }
        let next = self.chunks.get_mut().poll_next_unpin(context);
        let mut state = self.progress.0.lock();
        (state.starved, state.moved) = (next.is_pending(), Some(Instant::now()));
        next.map(|next| match next? {
            _ if state.closed => Some(Err("the request was abandoned")),
            Ok(chunk) => {
                state.unsent = state.unsent.saturating_sub(chunk.len() as u64);
                Some(Ok(Frame::data(chunk)))
            }
            Err(cause) => {
                state.cause = Some(cause);
                Some(Err("the body's source failed"))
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
pub fn arriving(operation: &'static str, body: SdkBody) -> ByteStream {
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

impl S3 {
    /// The SDK leaves a stream unsigned, which saves hashing every byte a second time.
    pub(super) async fn outgoing(
        &self,
        content: Content,
    ) -> Result<(aws_sdk_s3::primitives::ByteStream, u64, Arc<Progress>)> {
        let (size, chunks) = match content {
            Content::Whole(whole) => (whole.len() as u64, split(whole)),
            Content::Streamed { size: 0, stream } => {
                self.cancel.race(exactly(0, stream).try_next()).await??;
                (0, split(Bytes::new()))
            }
            Content::Streamed { size, stream } => (size, exactly(size, stream).map_ok(split).try_flatten().boxed()),
        };
        let progress = Arc::new(Progress(Mutex::new(State { unsent: size, ..State::default() })));
        let body = Outgoing { chunks: Mutex::new(self.paced(chunks)), progress: progress.clone() };
        Ok((aws_sdk_s3::primitives::ByteStream::from_body_1_x(body), size, progress))
    }

    pub(super) fn incoming(&self, size: u64, body: SdkBody) -> ByteStream {
        let reuse = (size > LARGE_BYTES).then(PageReuse::begin);
        let chunks = arriving("GetObject", body).inspect(move |_| {
            let _held_to_the_end = &reuse;
        });
        self.paced(exactly(size, chunks.boxed()))
    }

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
