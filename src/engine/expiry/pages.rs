//! A scan's pages, each listed while the one before it is being expired.

use std::sync::Arc;

use futures::future::OptionFuture;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::core::history::History;
use crate::engine::SHELF_LIFE;
use crate::engine::executor::Walk;
use crate::store::{self, Bucket, Store};

pub struct Pages {
    pub walk: Walk,
    ahead: Option<Ahead>,
}

struct Ahead {
    asked: Instant,
    bucket: Bucket,
    page: AbortOnDropHandle<store::Result<(Vec<History>, Walk)>>,
}

impl Pages {
    pub fn new(walk: Walk) -> Self {
        Self { walk, ahead: None }
    }

    pub fn drop_ahead(&mut self) {
        self.ahead = None;
    }

    /// The next page, and the pages after it. Until those replace `self`, it lists the same page again.
    pub async fn next(&mut self, store: &Arc<dyn Store>, bucket: &Bucket) -> store::Result<(Vec<History>, Self)> {
        let ahead = self.ahead.take().filter(|ahead| ahead.asked.elapsed() < SHELF_LIFE && ahead.bucket == *bucket);
        let (histories, walk) = match OptionFuture::from(ahead.map(|ahead| ahead.page)).await {
            Some(Ok(page)) => page?,
            _ => self.walk.page(store.as_ref(), bucket).await?,
        };
        let ahead = (!walk.is_done()).then(|| {
            let (rest, store, listed) = (walk.clone(), store.clone(), bucket.clone());
            let page = AbortOnDropHandle::new(tokio::spawn(async move { rest.page(store.as_ref(), &listed).await }));
            Ahead { asked: Instant::now(), bucket: bucket.clone(), page }
        });
        Ok((histories, Self { walk, ahead }))
    }
}
