//! Each replica's own Lease: renews ours, and ends those of replicas that have gone silent.
//!
//! A bucket's Lease lasts as long as its holder's, so the API server sees one renewal for each replica, however many
//! buckets there are. No two clocks are compared: each side times the Lease on its own monotonic clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::lease::{LeaseApi, holder_of, lease_metadata};
use super::{Host, Membership};
use crate::api::names;
use crate::cancel::Cancellation;
use crate::engine::api_error::{ApiError, within};

const RENEWALS_PER_DURATION: u32 = 5;
/// An ended Lease is kept for this many durations, so that every replica sees that it has ended.
const ENDED_DURATIONS: u32 = 4;

/// The replicas, as of one live read.
#[derive(Clone, Debug)]
pub struct Roster {
    /// Those that share work with this one, oldest first. The first is the leader.
    pub peers: Vec<String>,
    /// Every replica whose Lease has not ended, whatever it watches.
    pub alive: BTreeSet<String>,
    pub ended: BTreeSet<String>,
    /// When the read was sent.
    pub as_of: Instant,
}

/// Holders that no roster has shown, and since when.
#[derive(Default)]
pub struct Strangers(BTreeMap<String, Instant>);

impl Strangers {
    pub fn note(&mut self, holder: &str, roster: &Roster) {
        if roster.alive.contains(holder) {
            self.0.remove(holder);
        } else if !self.0.contains_key(holder) {
            self.0.insert(holder.to_owned(), Instant::now());
        }
    }

    pub fn keep(&mut self, holders: &BTreeSet<&str>) {
        self.0.retain(|holder, _| holders.contains(holder.as_str()));
    }

    /// A holder with no replica Lease is new, or its Lease was deleted; then it stops within one duration.
    pub fn has_ended(&self, holder: &str, roster: &Roster, duration: Duration) -> bool {
        let is_long_missing = |since: &Instant| roster.as_of > *since + duration;
        roster.ended.contains(holder) || self.0.get(holder).is_some_and(is_long_missing)
    }
}

/// One unbroken hold on a replica Lease. A replica that loses it starts another, under a new identity.
pub struct Session<H> {
    pub(super) identity: String,
    /// It fires once the Lease can no longer be relied on.
    pub(super) cancel: Cancellation,
    pub(super) roster: watch::Receiver<Roster>,
    host: Arc<H>,
    name: String,
    call_limit: Duration,
    tasks: Vec<AbortOnDropHandle<()>>,
}

impl<H: Host> Session<H> {
    pub(super) async fn open(host: &Arc<H>, membership: &Membership) -> Result<Self, ApiError> {
        let Membership { replica, scope, lease_duration: duration, .. } = membership.clone();
        let suffix = host.unique_suffix();
        let (name, identity) = (names::replica_lease(&suffix), format!("{replica}_{suffix}"));
        let annotations = scope.iter().map(|namespace| (names::SCOPE.to_owned(), namespace.clone()));
        let lease = Lease {
            metadata: lease_metadata(&name, "replica", annotations.collect()),
            spec: Some(LeaseSpec {
                holder_identity: Some(identity.clone()),
                lease_duration_seconds: duration.as_secs().try_into().ok(),
                acquire_time: Some(MicroTime(host.now())),
                ..Default::default()
            }),
        };
        let (sent, call_limit) = (Instant::now(), duration / 3);
        let lease = within(call_limit, host.put(&lease)).await?;
        let (deadline, deadlines) = watch::channel(sent + reliable_part(duration));
        let cancel = Cancellation::with_deadline(deadlines);

        let mut census = Census { api: host.clone(), duration, scope, unchanged_since: BTreeMap::new() };
        let (rosters, roster) = watch::channel(census.take().await?);
        let renewing = host.spawn(Box::pin(renew(host.clone(), lease, duration, deadline, cancel.clone())));
        let counting = host.spawn(Box::pin(async move {
            loop {
                tokio::time::sleep(duration / RENEWALS_PER_DURATION).await;
                match census.take().await {
                    Ok(roster) => drop(rosters.send_replace(roster)),
                    Err(error) => tracing::warn!(%error, "cannot list the replicas' Leases"),
                }
            }
        }));
        let tasks = [renewing, counting].map(AbortOnDropHandle::new).into();
        Ok(Self { identity, cancel, roster, host: host.clone(), name, call_limit, tasks })
    }

    /// Call only once all work has ended: others then take over at once whatever was not released.
    pub(super) async fn close(mut self, released_all: bool) {
        self.cancel.cancel();
        self.tasks.clear();
        let close = || async {
            match self.host.get(&self.name).await? {
                Some(lease) if released_all => self.host.delete(&lease).await,
                Some(lease) => end(self.host.as_ref(), lease).await,
                None => Ok(()),
            }
        };
        // A renewal may still be in flight.
        let closing = async { if close().await.is_ok() { Ok(()) } else { close().await } };
        if let Err(error) = within(self.call_limit, closing).await {
            tracing::warn!(%error, "cannot give up this replica's Lease; it will run out");
        }
    }
}

impl<H> Drop for Session<H> {
    fn drop(&mut self) {
        self.cancel.cancel();
    }
}

/// The rest of the duration is for requests that were sent just before the deadline.
fn reliable_part(duration: Duration) -> Duration {
    duration * 2 / 3
}

fn has_ended(lease: &Lease) -> bool {
    lease.annotations().contains_key(names::ENDED)
}

/// Fails if the Lease was renewed after it was read. If it succeeds, the next renewal fails.
async fn end(api: &dyn LeaseApi, mut lease: Lease) -> Result<(), ApiError> {
    lease.annotations_mut().insert(names::ENDED.into(), "true".into());
    api.put(&lease).await.map(drop)
}

async fn renew(
    api: Arc<dyn LeaseApi>,
    mut lease: Lease,
    duration: Duration,
    deadline: watch::Sender<Instant>,
    cancel: Cancellation,
) {
    let (name, period, limit) = (lease.name_any(), duration / RENEWALS_PER_DURATION, duration / 3);
    let mut next = Instant::now() + period;
    while cancel.race(sleep_until(next)).await.is_ok() {
        let sent = Instant::now();
        next = sent + period / 4;
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(api.now()));
        match within(limit, api.put(&lease)).await {
            Ok(renewed) if cancel.check().is_ok() => {
                deadline.send_replace(sent + reliable_part(duration));
                (lease, next) = (renewed, sent + period);
            }
            // The reply to an earlier renewal may have been lost.
            Err(ApiError::Conflict) => match within(limit, api.get(&name)).await {
                Ok(Some(live)) if !has_ended(&live) && live.uid() == lease.uid() => lease = live,
                Ok(_) => cancel.cancel(),
                Err(_) => {}
            },
            Ok(_) | Err(ApiError::Gone) => cancel.cancel(),
            Err(error) => tracing::warn!(%error, "cannot renew this replica's Lease"),
        }
    }
}

struct Census {
    api: Arc<dyn LeaseApi>,
    duration: Duration,
    scope: Option<String>,
    /// By name and resourceVersion.
    unchanged_since: BTreeMap<(String, Option<String>), Instant>,
}

impl Census {
    async fn take(&mut self) -> Result<Roster, ApiError> {
        let (as_of, limit) = (Instant::now(), self.duration / 3);
        let mut leases = within(limit, self.api.list("replica")).await?;
        leases.sort_by_key(|lease| lease.spec.as_ref().and_then(|spec| spec.acquire_time.clone()));

        let (now, before) = (Instant::now(), std::mem::take(&mut self.unchanged_since));
        let mut roster = Roster { peers: Vec::new(), alive: BTreeSet::new(), ended: BTreeSet::new(), as_of };
        for lease in leases {
            let version = (lease.name_any(), lease.resource_version());
            let since = before.get(&version).copied().unwrap_or(now);
            self.unchanged_since.insert(version, since);
            let Some(holder) = holder_of(&lease).map(str::to_owned) else { continue };
            let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds?.try_into().ok());
            let (silence, duration) = (now - since, seconds.map_or(self.duration, Duration::from_secs));

            if has_ended(&lease) {
                if silence > duration * ENDED_DURATIONS {
                    // Left for the next round if it fails.
                    let _ = within(limit, self.api.delete(&lease)).await;
                }
                roster.ended.insert(holder);
            } else if silence > duration && within(limit, end(self.api.as_ref(), lease.clone())).await.is_ok() {
                tracing::warn!(replica = holder, "a replica stopped renewing its Lease; its buckets are free");
                roster.ended.insert(holder);
            } else {
                if lease.annotations().get(names::SCOPE) == self.scope.as_ref() {
                    roster.peers.push(holder.clone());
                }
                roster.alive.insert(holder);
            }
        }
        Ok(roster)
    }
}
