//! Bounds the memory of many uploads at once. Each holds a few reads' worth of bytes while it waits for the store, so in
//! a crowd the reads are smaller.

use std::io::{IoSlice, Result};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

const CROWD: usize = 128;
/// hyper keeps to its smallest buffer, of 8 KiB, while no read fills that.
const SMALL_READ_BYTES: u64 = (8 << 10) - 1;

static UPLOADS: AtomicUsize = AtomicUsize::new(0);

/// Counts one body that is being streamed to a store.
pub struct Uploading(());

impl Uploading {
    pub fn begin() -> Self {
        UPLOADS.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Uploading {
    fn drop(&mut self) {
        UPLOADS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A client's connection.
pub struct Rationed<S>(pub S);

impl<S: AsyncRead + Unpin> AsyncRead for Rationed<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<Result<()>> {
        let most = if UPLOADS.load(Ordering::Relaxed) > CROWD { SMALL_READ_BYTES } else { u64::MAX };
        pin!((&mut self.0).take(most)).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Rationed<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(context, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn reads_are_small_only_while_many_uploads_are_under_way() {
        let (mut stream, mut buffer) = (Rationed(tokio::io::repeat(1)), [0; 16 << 10]);
        let crowd: Vec<_> = (0..=CROWD).map(|_| Uploading::begin()).collect();
        assert_eq!(stream.read(&mut buffer).await.unwrap(), 8191);
        drop(crowd);
        assert_eq!(stream.read(&mut buffer).await.unwrap(), buffer.len());
    }
}
