//! The replicas of one gateway, as all of a move's buckets see them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::book::{Book, Shelf};
use crate::core::routing::protocol::{Order, Report};
use crate::core::routing::registration::Registration;
use crate::store;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Silence {
    /// It is certain that the process has ended.
    Dead,
    /// It may still be serving clients.
    Unanswered(String),
}

/// How a host reaches a replica.
#[async_trait]
pub trait Dialer: Send + Sync {
    async fn call(&self, replica: &Registration, order: &Order, patience: Duration) -> Result<Report, Silence>;
}

pub struct Fleet {
    pub dialer: Arc<dyn Dialer>,
    listed: tokio::sync::Mutex<Listed>,
}

#[derive(Default)]
struct Listed {
    /// When the listings were asked for.
    asked: Option<Instant>,
    shelves: [Shelf<Registration>; 2],
    replicas: Arc<[Registration]>,
}

impl Fleet {
    pub fn new(dialer: Arc<dyn Dialer>) -> Arc<Self> {
        Arc::new(Self { dialer, listed: Default::default() })
    }

    /// Every replica that had registered `age` ago, with those that have ended lately.
    pub async fn roster(&self, books: &[Book; 2], age: Duration) -> store::Result<Arc<[Registration]>> {
        let called = Instant::now();
        let listed = &mut *self.listed.lock().await;
        if listed.asked.is_none_or(|asked| asked + age <= called) {
            let (asked, [ours, theirs]) = (Instant::now(), &mut listed.shelves);
            tokio::try_join!(biased; books[0].read_replicas(ours), books[1].read_replicas(theirs))?;
            let mut found: Vec<_> = ours.values().chain(theirs.values()).map(|(_, replica)| replica).collect();
            found.sort_by_key(|replica| replica.maturity());
            let by_id: BTreeMap<_, _> = found.into_iter().map(|replica| (&replica.id, replica.clone())).collect();
            (listed.asked, listed.replicas) = (Some(asked), by_id.into_values().collect());
        }
        Ok(listed.replicas.clone())
    }
}
