//! One session's main loop: works out the agenda, takes this replica's share of the buckets, and divides pools' limits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use tokio::sync::watch;
use tokio::task::{Id, JoinSet};
use tokio::time::Instant;

use super::Operator;
use super::agenda::{Agenda, Job};
use super::cache::{Name, decoded, send_if_new};
use super::crew::{Crew, Shift};
use super::holder::{Brief, Holder};
use super::leases::{BucketId, holder_of};
use super::replicas::{Roster, Session};
use super::sharing::{Share, assign};
use crate::cancel::Cancellation;

/// Lets a burst of changes be handled in one step.
const STEP_GAP: Duration = Duration::from_millis(25);

struct Dispatcher<'a> {
    operator: &'a Arc<Operator>,
    session: &'a Session,
    briefs: BTreeMap<BucketId, (Id, watch::Sender<Brief>)>,
    holders: JoinSet<bool>,
    duties: watch::Sender<Agenda>,
    /// Holders that no roster has shown, and since when.
    strangers: BTreeMap<String, Instant>,
}

/// Returns when the session is lost or `stop` is set, after all work has ended. True if every Lease was released.
pub async fn dispatch(operator: &Arc<Operator>, session: &Session, stop: &Cancellation) -> bool {
    let (duties, agendas) = watch::channel(Agenda::new());
    let leading = tokio::spawn(lead(Crew::new(Shift::new(operator, session.cancel.child())), agendas));
    let (briefs, holders, strangers) = Default::default();
    let mut dispatcher = Dispatcher { operator, session, briefs, holders, duties, strangers };
    let (mut caches, mut links, mut roster) = (operator.caches.clone(), operator.pools.links(), session.roster.clone());

    while stop.check().is_ok() && session.cancel.check().is_ok() {
        dispatcher.step(&roster.borrow_and_update().clone());
        // Windows open and close on the minute.
        let past_minute = Duration::from_millis(Timestamp::now().as_millisecond().unsigned_abs() % 60_000);
        tokio::select! {
            () = stop.wait() => break,
            () = session.cancel.wait() => break,
            () = caches.changed() => {}
            Ok(()) = links.changed() => {}
            Ok(()) = roster.changed() => {}
            () = tokio::time::sleep(Duration::from_secs(60) - past_minute) => {}
            Some(first) = dispatcher.holders.join_next_with_id() => {
                for ended in std::iter::once(first).chain(std::iter::from_fn(|| dispatcher.holders.try_join_next_with_id())) {
                    match ended {
                        Ok((ended, _)) => dispatcher.briefs.retain(|_, (id, _)| *id != ended),
                        // Its jobs would run on with nobody to stop them.
                        Err(_) => session.cancel.cancel(),
                    }
                }
            }
        }
        tokio::time::sleep(STEP_GAP).await;
    }

    let Dispatcher { briefs, mut holders, duties, .. } = dispatcher;
    drop(duties);
    for (_, brief) in briefs.values() {
        brief.send_modify(|brief| brief.leave = true);
    }
    let mut released_all = session.cancel.check().is_ok();
    while let Some(released) = holders.join_next().await {
        released_all &= released.unwrap_or(false);
    }
    leading.await.is_ok() && released_all
}

async fn lead(mut crew: Crew, mut agendas: watch::Receiver<Agenda>) {
    while agendas.changed().await.is_ok() {
        let agenda = agendas.borrow_and_update().clone();
        crew.stop_others(&agenda).await;
        crew.start_missing(&agenda);
    }
    crew.stop_others(&Agenda::new()).await;
}

impl Dispatcher<'_> {
    fn step(&mut self, roster: &Roster) {
        let me = self.session.identity.as_str();
        let mut plan = self.operator.plan();
        let leases = self.leases();
        self.note_strangers(&leases, roster);
        for bucket in leases.keys().chain(self.briefs.keys()) {
            plan.buckets.entry(bucket.clone()).or_default();
        }

        let holder = |bucket: &BucketId| leases.get(bucket).and_then(|lease| holder_of(lease));
        let position = |holder: &str| roster.peers.iter().position(|peer| peer == holder);
        let shares = plan.buckets.iter().map(|(bucket, agenda)| Share {
            // A claim that is on its way counts as made.
            holder: holder(bucket)
                .and_then(position)
                .or_else(|| position(me).filter(|_| self.briefs.contains_key(bucket))),
            busy: agenda.values().any(|job| matches!(job, Job::Move(_))),
        });
        let owners = assign(&shares.collect::<Vec<_>>(), roster.peers.len());

        // Holders count as well as owners: the roster may not show a replica that has only just joined.
        let mut workers = BTreeMap::<Name, BTreeSet<&str>>::new();
        let peer = |index: Option<usize>| roster.peers.get(index?).map(String::as_str);
        let staffed = plan.buckets.iter().zip(&owners).map(|((bucket, agenda), owner)| {
            (agenda, [peer(*owner), holder(bucket).filter(|holder| !self.has_ended(holder, roster))])
        });
        for (agenda, replicas) in staffed.chain([(&plan.duties, [peer(Some(0)), None])]) {
            for pool in agenda.values().flat_map(Job::pools_in_use) {
                workers.entry(pool).or_default().extend(replicas.into_iter().flatten());
            }
        }
        let count = |pool: &Name| workers.get(pool).map_or(1, BTreeSet::len);
        self.operator.pools.divide_limits(&self.operator.caches.pools.borrow(), count);
        send_if_new(&self.duties, if position(me) == Some(0) { plan.duties } else { Agenda::new() });

        for ((bucket, agenda), owner) in plan.buckets.into_iter().zip(owners) {
            let mine = owner.is_some() && owner == position(me);
            let brief = Brief { agenda, leave: !mine, confirmed: holder(&bucket) == Some(me) };
            if let Some((_, sender)) = self.briefs.get(&bucket) {
                send_if_new(sender, brief);
            } else if brief.confirmed || (mine && holder(&bucket).is_none_or(|holder| self.has_ended(holder, roster))) {
                let seen = leases.get(&bucket).cloned();
                self.start_holder(bucket, brief, seen);
            }
        }
    }

    /// The bucket Leases of the namespaces that this replica watches.
    fn leases(&self) -> BTreeMap<BucketId, Arc<Lease>> {
        let watched = self.operator.settings.watched_namespace.as_ref();
        decoded(&self.operator.caches.leases.borrow())
            .filter_map(|lease| Some((BucketId::of(lease)?, lease.clone())))
            .filter(|(bucket, _)| watched.is_none_or(|watched| *watched == bucket.namespace))
            .collect()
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
        let duration = self.operator.settings.lease_duration;
        roster.ended.contains(holder)
            || self.strangers.get(holder).is_some_and(|since| roster.as_of > *since + duration)
    }

    fn start_holder(&mut self, bucket: BucketId, brief: Brief, seen: Option<Arc<Lease>>) {
        let (sender, briefs) = watch::channel(brief);
        let holder = Holder {
            operator: self.operator.clone(),
            identity: self.session.identity.clone(),
            session: self.session.cancel.clone(),
            bucket: bucket.clone(),
            briefs,
        };
        self.briefs.insert(bucket, (self.holders.spawn(holder.hold(seen)).id(), sender));
    }
}
