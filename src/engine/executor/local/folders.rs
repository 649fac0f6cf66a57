//! Thins a folder's newest object last, once a fresh listing shows it alone.
//!
//! That object gives the folder its time. Without it, what a crash left of the folder would count as a backup of an
//! earlier period, and could take the place of a whole one.

use super::Local;
use crate::core::history::{Entry, History};
use crate::engine::executor::{Batch, Executed, Noop, Order, Outcome};
use crate::engine::walk::Walk;
use crate::store;

impl Local {
    pub(super) async fn execute_newest_last(&self, batch: Batch<'_>) -> Executed {
        let dated = |order: &Order| batch.newest?.folder_dated_by(batch.policy, order.action, &order.key);
        let folders: Vec<_> = batch.orders.iter().map(dated).collect();
        let mut outcomes = vec![None; batch.orders.len()];
        for is_last in [false, true] {
            let mut round = Vec::new();
            for (index, folder) in folders.iter().enumerate().filter(|(_, folder)| folder.is_some() == is_last) {
                match self.has_others(batch, folder.as_deref(), &batch.orders[index].key).await {
                    Ok(false) => round.push(index),
                    Ok(true) => outcomes[index] = Some(Outcome::NoopResolved(Noop::NotDue)),
                    Err(error) => return Executed::new(outcomes, Some(error.into())),
                }
            }
            if round.is_empty() {
                continue;
            }
            let orders: Vec<_> = round.iter().map(|index| batch.orders[*index].clone()).collect();
            let executed = self.execute_together(Batch { orders: &orders, ..batch }).await;
            round.into_iter().zip(executed.outcomes).for_each(|(index, outcome)| outcomes[index] = Some(outcome));
            if executed.interruption.is_some() {
                return Executed::new(outcomes, executed.interruption);
            }
        }
        Executed::new(outcomes, None)
    }

    /// Whether a client can read any object in the folder but this one.
    async fn has_others(&self, batch: Batch<'_>, folder: Option<&str>, key: &str) -> store::Result<bool> {
        let Some(folder) = folder else { return Ok(false) };
        let is_other = |history: &History| {
            history.key != key && !history.is_folder_marker() && !history.current().is_none_or(Entry::is_marker)
        };
        let (store, mut walk) = (self.store.bare_if(true), Walk::new(vec![folder.to_owned()]));
        while !walk.is_done() {
            let (histories, rest) = walk.page(store.as_ref(), batch.bucket).await?;
            if histories.iter().any(is_other) {
                return Ok(true);
            }
            walk = rest;
        }
        Ok(false)
    }
}
