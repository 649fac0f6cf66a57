//! Reconciles a StoragePool: keeps a connection to it, and shows how that stands.

use std::sync::Arc;
use std::time::Duration;

use kube::runtime::controller::Action;

use super::{Context, Reconciled};
use crate::api::pool::{PoolStatus, StoragePool};
use crate::api::reason::Reason;
use crate::cancel::Cancellation;
use crate::engine::control::{Health, State};
use crate::operator::cache::{Name, name_of};
use crate::operator::cluster::ApiError;
use crate::operator::status::StatusWriter;
use crate::operator::windows::Schedule;
use crate::operator::{Operator, conditions};

/// A prober that has panicked is started again within this time.
const CHECK_GAP: Duration = Duration::from_secs(60);

pub async fn reconcile(name: Name, context: Arc<Context>) -> Reconciled {
    let operator = &context.operator;
    let seen = operator.caches.pools.get(&name);
    operator.pools.tend(operator, &name, seen.as_ref().and_then(|seen| seen.as_ref().ok()));
    // Its limits may have changed, and the supervisor divides them.
    operator.supervisor.wake();
    let Some(pool) = context.validate(seen).await? else { return Ok(Action::await_change()) };
    if let Some(term) = context.term() {
        show_probe(operator, &term, &pool).await?;
    }
    Ok(Action::requeue(CHECK_GAP))
}

async fn show_probe(operator: &Arc<Operator>, term: &Cancellation, pool: &StoragePool) -> Result<(), ApiError> {
    let probed = operator.pools.probed.borrow().get(&name_of(&pool.metadata)).cloned();
    let is_current = |uid: &String, generation| {
        (Some(uid), Some(generation)) == (pool.metadata.uid.as_ref(), pool.metadata.generation)
    };
    let Some(probed) = probed.filter(|probed| is_current(&probed.uid, probed.generation)) else { return Ok(()) };
    let health = match Schedule::new(&pool.spec.windows) {
        Ok(_) => probed.health.clone(),
        Err(error) => Health::new(State::Stalled, Reason::InvalidWindow, error.to_string()),
    };
    let flavor = probed.link.as_ref().map(|link| link.store.capabilities().flavor);
    let show = |status: &mut PoolStatus| {
        if status.observed_generation <= probed.generation {
            (status.observed_generation, status.flavor) = (probed.generation, flavor.or(status.flavor));
            status.probe = probed.probe.clone().or(status.probe.take());
            conditions::show(&mut status.conditions, &health, probed.generation);
        }
    };
    StatusWriter::new::<StoragePool>(operator, term, &pool.metadata).update(show).await
}
