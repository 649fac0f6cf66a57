//! The operator's side of gateways: how a move reaches their replicas (`dialer`), and how a replica finds its pools
//! (`directory`).

mod dialer;
mod directory;

use std::sync::Arc;

use self::dialer::LiveDialer;
pub use self::directory::LiveDirectory;
use super::cache::Name;
use super::cluster::Cluster;
use super::pools::Link;
use super::shared::{Shared, get_or_make};
use crate::api::pool::StoragePool;
use crate::cancel::Cancellation;
use crate::core::routing::Address;
use crate::engine::routing::{Book, Fleet, Gateways};

/// What of a pool's spec the routes depend on.
#[derive(Clone, PartialEq)]
pub struct Place {
    endpoint: String,
    region: String,
    route_bucket: Option<String>,
}

impl Place {
    pub fn of(StoragePool { spec, .. }: &StoragePool) -> Self {
        let endpoint = spec.endpoint.trim_end_matches('/').to_owned();
        Self { endpoint, region: spec.region.clone(), route_bucket: spec.route_bucket.clone() }
    }
}

/// One for each pair of pools that has a move at work.
pub struct Fleets {
    dialer: Arc<LiveDialer>,
    fleets: Shared<[Name; 2], Fleet>,
}

impl Fleets {
    pub fn new(cluster: &Cluster) -> Self {
        Self { dialer: Arc::new(LiveDialer::new(cluster.clone())), fleets: Shared::default() }
    }

    /// The routes are written for as long as the Lease holds, so that an edit of the move leaves no switch undecided.
    pub fn gateways(&self, [source, target]: [&Link; 2], [from, to]: &[Place; 2], lease: &Cancellation) -> Gateways {
        let pair = [source.pool.clone(), target.pool.clone()];
        let fleet = get_or_make(&self.fleets, pair, || Fleet::new(self.dialer.clone()));
        let ((namespace, name), store) = (&source.pool, |link: &Link| link.store.until(lease.clone()));
        Gateways {
            books: [
                Book::of_source(store(source), from.route_bucket.as_deref()),
                Book::of_target(store(target), to.route_bucket.as_deref(), namespace, name),
            ],
            target: Address { pool: target.pool.1.clone(), endpoint: to.endpoint.clone() },
            regions: [from.region.clone(), to.region.clone()],
            fleet,
        }
    }
}
