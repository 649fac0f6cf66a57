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
use super::lease::{BucketId, holder_of};
use super::session::{Roster, Session};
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
    /// Holders that no roster has shown, and since when.
    strangers: BTreeMap<String, Instant>,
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
    let leaders_tasks = TaskSet::new(host.clone(), TaskContext::under(session.cancel.child()));
    let leading = host.spawn(Box::pin(lead(leaders_tasks, leaders_work)));
    let mut assigner = Assigner { supervisor, host, session, assigned, running, of_leader, no_work, strangers };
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
    let mut released_all = session.cancel.check().is_ok();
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
        let (mut wanted, leases) = (self.supervisor.buckets.lock().clone(), self.leases());
        self.note_strangers(&leases, roster);
        for bucket in leases.keys().chain(self.assigned.keys()) {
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
        for (work, replicas) in staffed.chain([(&of_leader, [peer(Some(0)), None])]) {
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
            let new = Assignment { work, leave: !mine, confirmed: holder(&bucket) == Some(me) };
            if let Some(sender) = self.assigned.get(&bucket) {
                sender.send_if_modified(|old| {
                    let is_same =
                        Arc::ptr_eq(&old.work, &new.work) && (old.leave, old.confirmed) == (new.leave, new.confirmed);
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

    /// The bucket Leases in this replica's scope.
    fn leases(&self) -> BTreeMap<BucketId, Arc<Lease>> {
        let scope = self.supervisor.membership.scope.as_ref();
        let leases = self.host.bucket_leases().into_iter().filter_map(|lease| Some((BucketId::of(&lease)?, lease)));
        leases.filter(|(bucket, _)| scope.is_none_or(|namespace| *namespace == bucket.namespace)).collect()
    }

    fn note_strangers(&mut self, leases: &BTreeMap<BucketId, Arc<Lease>>, roster: &Roster) {
        let holders = leases.values().filter_map(|lease| holder_of(lease));
        self.strangers = holders
            .filter(|holder| !roster.alive.contains(*holder))
            .map(|holder| (holder.to_owned(), self.strangers.get(holder).copied().unwrap_or_else(Instant::now)))
            .collect();
    }

    /// A holder with no replica Lease is new, or its Lease was deleted; then it stops within one duration.
    fn has_ended(&self, holder: &str, roster: &Roster) -> bool {
        let duration = self.supervisor.membership.lease_duration;
        roster.ended.contains(holder)
            || self.strangers.get(holder).is_some_and(|since| roster.as_of > *since + duration)
    }

    fn start(&mut self, bucket: BucketId, assignment: Assignment<H::Task>, seen: Option<Arc<Lease>>) {
        let ((sender, assigned), (finish, finished)) = (watch::channel(assignment), oneshot::channel());
        let (identity, session) = (self.session.identity.clone(), self.session.cancel.clone());
        let supervisor = BucketSupervisor { host: self.host.clone(), identity, session, bucket: bucket.clone() };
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
