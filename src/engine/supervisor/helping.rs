//! Decides which offer of ranges this replica takes, and tells the helper when to stop. It takes one at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::FutureExt;
use k8s_openapi::api::coordination::v1::Lease;
use tokio::sync::{oneshot, watch};

use super::borrower::Borrower;
use super::lease::{BucketId, holder_of};
use super::range::{RangeLease, Seen};
use super::session::{Roster, Session};
use super::{Host, Work};
use crate::engine::control::Standing;

/// What the caches show.
pub struct Sight<'a, T> {
    pub ranges: &'a [Seen],
    pub buckets: &'a BTreeMap<BucketId, Arc<Lease>>,
    pub wanted: &'a BTreeMap<BucketId, Arc<Work<T>>>,
    pub roster: &'a Roster,
}

impl<T> Sight<'_, T> {
    /// The task that lent it, while its lender has the bucket.
    fn task_of(&self, range: &RangeLease) -> Option<&T> {
        let is_lenders = self.buckets.get(&range.bucket).and_then(|lease| holder_of(lease)) == Some(&range.lender);
        self.wanted
            .get(&range.bucket)?
            .get(&range.task)
            .filter(|_| is_lenders && self.roster.alive.contains(&range.lender))
    }
}

struct Help<T> {
    lease: String,
    task: Option<T>,
    standing: watch::Sender<Standing>,
    /// Whether the Lease was returned.
    finished: oneshot::Receiver<bool>,
}

pub struct Helping<T> {
    help: Option<Help<T>>,
    /// The Leases that name this replica with no helper at work on them, and that it has begun to return.
    strays: BTreeSet<String>,
}

impl<T> Default for Helping<T> {
    fn default() -> Self {
        Self { help: None, strays: BTreeSet::new() }
    }
}

impl<T: super::Task> Helping<T> {
    pub fn step<H: Host<Task = T>>(&mut self, host: &Arc<H>, session: &Session<H>, sight: &Sight<'_, T>) {
        let me = Some(&session.identity);
        let borrower = |range: &RangeLease, task| {
            let (identity, session) = (session.identity.clone(), session.cancel.clone());
            Borrower { host: host.clone(), identity, session, range: range.clone(), task }
        };
        // A claim can land after it was given up.
        let is_stray = |range: &RangeLease| {
            range.holder.as_ref() == me && self.help.as_ref().is_none_or(|help| help.lease != range.name)
        };
        let strays: Vec<_> = sight.ranges.iter().filter(|(range, _)| is_stray(range)).collect();
        for (range, seen) in strays.iter().filter(|(range, _)| !self.strays.contains(&range.name)) {
            host.spawn(Box::pin(
                borrower(range, None).run(seen.clone(), watch::channel(Standing::Recalled).1).map(drop),
            ));
        }
        self.strays = strays.into_iter().map(|(range, _)| range.name.clone()).collect();
        if let Some(Help { lease, task, standing, .. }) = &self.help {
            let range = sight.ranges.iter().map(|(range, _)| range).find(|range| range.name == *lease);
            let range = range
                .filter(|it| (it.holder.is_none() || it.holder.as_ref() == me) && sight.task_of(it) == task.as_ref());
            let now = range.map_or(Standing::Recalled, |range| range.standing);
            standing.send_if_modified(|old| std::mem::replace(old, now.max(*old)) < now);
            return;
        }
        let is_open = |range: &RangeLease| {
            (range.standing, &range.holder) == (Standing::Offered, &None)
                && Some(&range.lender) != me
                && sight.task_of(range).is_some()
        };
        let open: Vec<_> = sight.ranges.iter().filter(|(range, _)| is_open(range)).collect();
        // Replicas that see the same offers go for different ones.
        let place = sight.roster.peers.iter().position(|peer| Some(peer) == me);
        let chosen = place.filter(|_| !open.is_empty() && host.is_idle()).map(|place| open[place % open.len()]);
        let Some((range, seen)) = chosen else { return };
        let task = sight.task_of(range).cloned();
        let ((standing, told), (finish, finished)) = (watch::channel(range.standing), oneshot::channel());
        self.help = Some(Help { lease: range.name.clone(), task: task.clone(), standing, finished });
        let helping = borrower(range, task).run(seen.clone(), told);
        host.spawn(Box::pin(helping.map(|returned| finish.send(returned).unwrap_or(()))));
    }

    /// Returns when the helper has ended, with whether it has returned its Lease. With no helper it waits for ever.
    pub async fn ended(&mut self) -> bool {
        let Some(help) = &mut self.help else { return std::future::pending().await };
        let is_returned = (&mut help.finished).await.unwrap_or(false);
        self.help = None;
        is_returned
    }

    pub fn recall(&self) {
        self.help.iter().for_each(|help| help.standing.send_modify(|standing| *standing = Standing::Recalled));
    }

    /// The same as `ended`, but with no helper it returns at once.
    pub async fn finish(&mut self) -> bool {
        self.help.is_none() || self.ended().await
    }
}
