//! One session's main loop: takes this replica's share of the buckets, and runs the leader's work if it is the leader.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use super::bucket::{Assignment, BucketSupervisor};
use super::helping::{Helping, Sight};
use super::lease::{BucketId, holder_of};
use super::range::{RangeLease, Seen};
use super::session::{Roster, Session, Strangers};
use super::sharing::{Share, assign};
use super::tasks::{TaskContext, TaskSet};
use super::{Host, PoolName, Supervisor, Task, Work};
use crate::cancel::Cancellation;

/// Lets a burst of changes be handled in one step.
const STEP_GAP: Duration = Duration::from_millis(25);
/// A step looks at every bucket, so with thousands it rests this many times as long as it took.
const REST_FACTOR: u32 = 10;

struct Assigner<'a, H: Host> {
    supervisor: &'a Supervisor<H::Task>,
    host: &'a Arc<H>,
    session: &'a Session<H>,
    assigned: BTreeMap<BucketId, watch::Sender<Assignment<H::Task>>>,
    /// Each gives its bucket, and whether the Lease was released; `None` after a panic.
    running: FuturesUnordered<BoxFuture<'static, (BucketId, Option<bool>)>>,
    of_leader: watch::Sender<Arc<Work<H::Task>>>,
    no_work: Arc<Work<H::Task>>,
    strangers: Strangers,
    helping: Helping<H::Task>,
    began: Instant,
}

/// Returns when the session is lost or `stop` fires, after all work has ended. True if every Lease was released.
pub async fn follow<H: Host>(
    supervisor: &Supervisor<H::Task>,
    host: &Arc<H>,
    session: &Session<H>,
    stop: &Cancellation,
) -> bool {
    let (assigned, running, no_work, strangers): (_, _, Arc<Work<H::Task>>, _) = Default::default();
    let (of_leader, leaders_work) = watch::channel(no_work.clone());
    let leaders_tasks = TaskSet::new(host.clone(), TaskContext::under(session.cancel.child()), None);
    let leading = host.spawn(Box::pin(lead(leaders_tasks, leaders_work)));
    let (helping, began) = (Helping::default(), Instant::now());
    let mut assigner =
        Assigner { supervisor, host, session, assigned, running, of_leader, no_work, strangers, helping, began };
    let mut roster = session.roster.clone();

    while stop.check().is_ok() && session.cancel.check().is_ok() {
        let began = Instant::now();
        assigner.step(&roster.borrow_and_update().clone());
        let gap = STEP_GAP.max(began.elapsed() * REST_FACTOR);
        tokio::select! {
            biased;
            () = stop.wait() => break,
            () = session.cancel.wait() => break,
            Some(ended) = assigner.running.next() => assigner.forget(ended),
            _ = assigner.helping.ended() => {}
            () = supervisor.changed.notified() => {}
            Ok(()) = roster.changed() => {}
        }
        tokio::time::sleep(gap.saturating_sub(began.elapsed())).await;
        while let Some(Some(ended)) = assigner.running.next().now_or_never() {
            assigner.forget(ended);
        }
    }

    for sender in assigner.assigned.values() {
        sender.send_modify(|assignment| assignment.leave = true);
    }
    assigner.of_leader.send_replace(assigner.no_work.clone());
    assigner.helping.recall();
    let mut released_all = session.cancel.check().is_ok();
    released_all &= assigner.helping.finish().await;
    while let Some((_, released)) = assigner.running.next().await {
        released_all &= released == Some(true);
    }
    assigner.set_leading(false);
    drop(assigner);
    leading.await.is_ok() && released_all
}

async fn lead<H: Host>(mut tasks: TaskSet<H>, mut wanted: watch::Receiver<Arc<Work<H::Task>>>) {
    while wanted.changed().await.is_ok() {
        let work = wanted.borrow_and_update().clone();
        tasks.stop_others(&work).await;
        tasks.start_missing(&work);
    }
    tasks.stop_others(&Work::new()).await;
}

impl<H: Host> Assigner<'_, H> {
    fn step(&mut self, roster: &Roster) {
        let me = self.session.identity.as_str();
        let (mut wanted, (leases, ranges)) = (self.supervisor.buckets.lock().clone(), self.leases());
        let holders: BTreeSet<_> = leases.values().filter_map(|lease| holder_of(lease)).collect();
        self.strangers.keep(&holders);
        holders.iter().for_each(|holder| self.strangers.note(holder, roster));
        self.helping.step(
            self.host,
            self.session,
            &Sight { ranges: &ranges, buckets: &leases, wanted: &wanted, roster },
        );
        // Just after its start a replica may not know all the work, and a report that is deleted unread is lost.
        let knows_work = self.began.elapsed() > self.supervisor.membership.lease_duration;
        let lent = || ranges.iter().map(|(range, _)| range);
        for bucket in
            leases.keys().chain(self.assigned.keys()).chain(lent().filter(|_| knows_work).map(|it| &it.bucket))
        {
            if !wanted.contains_key(bucket) {
                wanted.insert(bucket.clone(), self.no_work.clone());
            }
        }

        let holder = |bucket: &BucketId| leases.get(bucket).and_then(|lease| holder_of(lease));
        let position = |holder: &str| roster.peers.iter().position(|peer| peer == holder);
        let shares = wanted.iter().map(|(bucket, work)| Share {
            // A claim that is in flight counts as made.
            holder: holder(bucket)
                .and_then(position)
                .or_else(|| position(me).filter(|_| self.assigned.contains_key(bucket))),
            busy: work.values().any(Task::is_move),
        });
        let owners = assign(&shares.collect::<Vec<_>>(), roster.peers.len());

        // Holders count as well as owners: the roster may not show a replica that has only just joined.
        let (mut workers, of_leader) =
            (BTreeMap::<&PoolName, BTreeSet<&str>>::new(), self.supervisor.of_leader.lock().clone());
        let peer = |index: Option<usize>| roster.peers.get(index?).map(String::as_str);
        let staffed = wanted.iter().zip(&owners).map(|((bucket, work), owner)| {
            (work, [peer(*owner), holder(bucket).filter(|holder| !self.has_ended(holder, roster))])
        });
        let helped =
            ranges.iter().filter_map(|(range, _)| Some((wanted.get(&range.bucket)?, [range.holder.as_deref(), None])));
        for (work, replicas) in staffed.chain(helped).chain([(&of_leader, [peer(Some(0)), None])]) {
            for pool in work.values().flat_map(Task::pools) {
                workers.entry(pool).or_default().extend(replicas.into_iter().flatten());
            }
        }
        self.host.share_pools(workers.into_iter().map(|(pool, replicas)| (pool, replicas.len())).collect());

        let leads = position(me) == Some(0);
        self.set_leading(leads);
        let ours = if leads { of_leader } else { self.no_work.clone() };
        self.of_leader.send_if_modified(|old| !Arc::ptr_eq(&std::mem::replace(old, ours.clone()), &ours));

        for ((bucket, work), owner) in wanted.into_iter().zip(owners) {
            let mine = owner.is_some() && owner == position(me);
            let lent = || lent().filter(|range| range.bucket == bucket);
            let orphans =
                lent().filter(|it| knows_work && !work.contains_key(&it.task)).map(|it| it.name.clone()).collect();
            let (confirmed, has_lent) = (holder(&bucket) == Some(me), lent().next().is_some());
            let new = Assignment { work, leave: !mine, confirmed, has_lent, orphans };
            if let Some(sender) = self.assigned.get(&bucket) {
                sender.send_if_modified(|old| {
                    let is_same = Arc::ptr_eq(&old.work, &new.work)
                        && (old.leave, old.confirmed, &old.orphans) == (new.leave, new.confirmed, &new.orphans);
                    *old = new;
                    !is_same
                });
            } else if new.confirmed || (mine && holder(&bucket).is_none_or(|holder| self.has_ended(holder, roster))) {
                let seen = leases.get(&bucket).cloned();
                self.start(bucket, new, seen);
            }
        }
    }

    fn set_leading(&self, leads: bool) {
        self.supervisor.leadership.send_if_modified(|term| {
            let changes = term.is_some() != leads;
            if changes && let Some(over) = std::mem::replace(term, leads.then(|| self.session.cancel.child())) {
                over.cancel();
            }
            changes
        });
    }

    /// The Leases in this replica's scope: those of buckets, and those of ranges.
    fn leases(&self) -> (BTreeMap<BucketId, Arc<Lease>>, Vec<Seen>) {
        let (scope, leases) = (self.supervisor.membership.scope.as_ref(), self.host.cached_leases());
        let is_ours = |bucket: &BucketId| scope.is_none_or(|namespace| *namespace == bucket.namespace);
        let buckets = leases.iter().filter_map(|lease| Some((BucketId::of(lease).filter(is_ours)?, lease.clone())));
        let ranges = leases.iter().filter_map(|lease| Some((RangeLease::of(lease)?, lease.clone())));
        (buckets.collect(), ranges.filter(|(range, _)| is_ours(&range.bucket)).collect())
    }

    fn has_ended(&self, holder: &str, roster: &Roster) -> bool {
        self.strangers.has_ended(holder, roster, self.supervisor.membership.lease_duration)
    }

    fn start(&mut self, bucket: BucketId, assignment: Assignment<H::Task>, seen: Option<Arc<Lease>>) {
        let ((sender, assigned), (finish, finished)) = (watch::channel(assignment), oneshot::channel());
        let (identity, session) = (self.session.identity.clone(), self.session.cancel.clone());
        let (membership, roster) = (self.supervisor.membership.clone(), self.session.roster.clone());
        let supervisor =
            BucketSupervisor { host: self.host.clone(), identity, session, bucket: bucket.clone(), membership, roster };
        self.host.spawn(Box::pin(supervisor.run(seen, assigned).map(|released| finish.send(released).unwrap_or(()))));
        self.assigned.insert(bucket.clone(), sender);
        self.running.push(Box::pin(finished.map(|released| (bucket, released.ok()))));
    }

    fn forget(&mut self, (bucket, released): (BucketId, Option<bool>)) {
        self.assigned.remove(&bucket);
        // Its tasks would run on with nobody to stop them.
        if released.is_none() {
            self.session.cancel.cancel();
        }
    }
}
