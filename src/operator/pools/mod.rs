//! Keeps a connection to each StoragePool, within this replica's part of its limits.

mod prober;
mod tryouts;

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::ResourceExt;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

use self::prober::Prober;
use super::Operator;
use super::cache::Name;
use crate::api::pool::{self, StoragePool};
use crate::api::probe::Probe;
use crate::api::reason::Reason;
use crate::engine::control::Health;
use crate::engine::deleter::Pool;
use crate::engine::executor::grpc::Remote;
use crate::store::{ChangeLog, Limiter, Limits};

/// A connected pool. Two are equal only if they are the same connection.
#[derive(Clone)]
pub struct Link {
    pub pool: Name,
    pub uid: String,
    pub store: Pool,
    pub executor: Option<Remote>,
    pub change_log: Option<Arc<dyn ChangeLog>>,
    suspicion: Arc<Notify>,
}

impl PartialEq for Link {
    fn eq(&self, other: &Self) -> bool {
        self.store == other.store
    }
}

impl Link {
    /// Asks for an early probe if a task's health suggests that the pool's keys or endpoint have stopped working.
    pub fn heed(&self, health: &Health) {
        use Reason::{AccessDenied, EndpointUnreachable, InvalidCredentials, NotS3};
        if matches!(health.reason, InvalidCredentials | AccessDenied | EndpointUnreachable | NotS3) {
            self.suspicion.notify_one();
        }
    }
}

/// The outcome of the last probe.
#[derive(Clone, PartialEq)]
pub struct Probed {
    pub uid: String,
    pub generation: i64,
    pub health: Health,
    /// Kept through an outage of the store, which tasks ride out on their retry budgets.
    pub link: Option<Link>,
    pub probe: Option<Probe>,
}

#[derive(Default)]
pub struct Pools {
    pub probed: watch::Sender<BTreeMap<Name, Probed>>,
    tended: parking_lot::Mutex<BTreeMap<Name, Tended>>,
}

struct Tended {
    prober: AbortOnDropHandle<()>,
    edits: watch::Sender<Arc<StoragePool>>,
    limiter: Arc<Limiter>,
    /// What the limiter was last given.
    limits: Limits,
}

impl Pools {
    pub fn limiters(&self) -> Vec<(Name, Arc<Limiter>)> {
        self.tended.lock().iter().map(|(name, tended)| (name.clone(), tended.limiter.clone())).collect()
    }

    /// Gives this replica its part of each pool's limits. `replicas` says how many work on a pool.
    pub fn divide_limits(&self, replicas: impl Fn(&Name) -> usize) {
        for (name, Tended { edits, limiter, limits, .. }) in self.tended.lock().iter_mut() {
            let part = divide(edits.borrow().spec.limits.as_ref(), replicas(name));
            if part != std::mem::replace(limits, part) {
                limiter.set(part);
            }
        }
    }

    /// Keeps one prober running for the pool, and none once it is gone.
    pub fn tend(&self, operator: &Arc<Operator>, name: &Name, pool: Option<&Arc<StoragePool>>) {
        let mut tended = self.tended.lock();
        let is_alive =
            |own: &Tended, pool: &StoragePool| own.edits.borrow().uid() == pool.uid() && !own.prober.is_finished();
        if let Some((own, pool)) = tended.get(name).zip(pool).filter(|(own, pool)| is_alive(own, pool)) {
            if own.edits.borrow().metadata.generation != pool.metadata.generation {
                own.edits.send_replace(pool.clone());
            }
            return;
        }
        tended.remove(name);
        self.probed.send_if_modified(|probed| probed.remove(name).is_some());
        let Some(pool) = pool else { return };
        let limits = divide(pool.spec.limits.as_ref(), 1);
        let (limiter, (edits, edited)) = (Limiter::new(limits), watch::channel(pool.clone()));
        let prober = AbortOnDropHandle::new(tokio::spawn(Prober::new(operator, &limiter).run(edited)));
        tended.insert(name.clone(), Tended { prober, edits, limiter, limits });
    }
}

pub fn divide(limits: Option<&pool::Limits>, replicas: usize) -> Limits {
    let (limits, replicas) = (limits.cloned().unwrap_or_default(), u32::try_from(replicas).unwrap_or(u32::MAX).max(1));
    let concurrency = limits.concurrency.map(|whole| (whole.unsigned_abs() / replicas).max(1) as usize);
    Limits {
        requests_per_second: limits.requests_per_second.map(|whole| f64::from(whole) / f64::from(replicas)),
        bytes_per_second: limits.bytes_per_second.map(|whole| (whole.0 / u64::from(replicas)).max(1)),
        ..Limits::of(concurrency)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::ByteCount;

    #[test]
    fn the_replicas_parts_add_up_to_no_more_than_the_limits() {
        let whole =
            pool::Limits { concurrency: Some(8), requests_per_second: Some(3), bytes_per_second: Some(ByteCount(100)) };
        let part = Limits { concurrency: 2, initial: 2, requests_per_second: Some(1.0), bytes_per_second: Some(33) };
        assert_eq!(divide(Some(&whole), 3), part);
        assert_eq!(divide(Some(&whole), 9).concurrency, 1);
        assert_eq!(divide(None, 3), Limits::default());
    }
}
