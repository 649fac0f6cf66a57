//! Sends one bucket's orders to every replica of the gateway, and puts what they report in the journal.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::SignedDuration;
use tokio::time::Instant;

use super::routes::Routes;
use crate::core::routing::protocol::{Order, Report, Step, Verdict};
use crate::core::routing::registration::Registration;
use crate::core::routing::{Routing, SwitchState};
use crate::engine::TaskError;
use crate::engine::routing::Silence;

const PATIENCE: Duration = Duration::from_secs(2);
/// How old a list of the replicas will do while nothing is decided by it.
const ROSTER_LIFE: Duration = Duration::from_secs(5);
/// A replica that has ended is listed for twice as long, so one that is listed this often never comes and goes unseen.
const LONGEST_GAP: Duration = Duration::from_secs(30 * 60);
/// By then the last writes of a replica that was killed have landed, whatever the clocks differ by.
const LONG_DEAD: SignedDuration = SignedDuration::from_secs(60);

pub struct Replicas<'a> {
    pub routes: Routes<'a>,
    roster: Arc<[Registration]>,
    /// The answers to the last order, by id. Their changes are in the journal.
    pub reports: BTreeMap<String, Report>,
    /// Who did not answer it and may be serving clients, with why.
    silent: Vec<(Registration, String)>,
    /// The ids of those that are known to be dead, though the roster does not say so.
    dead: BTreeSet<String>,
    /// By id and ticket. Each is repeated until the replica has dropped its ticket.
    pub verdicts: BTreeMap<String, BTreeMap<u64, Verdict>>,
    pub is_ready: bool,
}

impl<'a> Replicas<'a> {
    pub fn new(routes: Routes<'a>) -> Self {
        let (roster, reports, silent, dead, verdicts) = Default::default();
        Self { routes, roster, reports, silent, dead, verdicts, is_ready: false }
    }

    pub fn live(&self) -> impl Iterator<Item = &Registration> {
        self.roster.iter().filter(|replica| replica.ended.is_none() && !self.dead.contains(&replica.id))
    }

    pub fn none(&self) -> String {
        let pool = self.routes.task.job.source.name();
        format!(
            "Pool {pool} has no gateway. Start one with the chart's `gateways` or `sluice gateway`, and send the clients to it."
        )
    }

    /// Names a replica that did not answer the last order.
    pub fn silence(&self) -> Option<String> {
        let ((replica, why), [source, target]) = (self.silent.first()?, &self.routes.gateways.books);
        Some(format!(
            "Gateway replica {:?} at {:?} does not answer ({why}), and may be serving clients. Stop or restart it. If it is gone \
             for good, delete {} from pool {}, and {} from pool {} if it is there.",
            replica.name,
            replica.address,
            source.place_of(replica),
            source.store.name(),
            target.place_of(replica),
            target.store.name()
        ))
    }

    /// Whether each replica of the roster has answered the last order, and this is true of its report.
    pub fn all(&self, holds: impl Fn(&Report) -> bool) -> bool {
        let mut running = self.roster.iter().filter(|replica| replica.ended.is_none());
        running.all(|replica| self.reports.get(&replica.id).is_some_and(&holds))
    }

    pub async fn list_afresh(&mut self) -> Result<(), TaskError> {
        self.list(Duration::ZERO).await
    }

    async fn list(&mut self, age: Duration) -> Result<(), TaskError> {
        let Routes { task, gateways } = self.routes;
        self.roster = task.with_retries(|| gateways.fleet.roster(&gateways.books, age)).await?;
        Ok(())
    }

    /// Asks for reports, and accounts for the replicas that have ended. `afresh` leaves none out that has just started.
    pub async fn poll(&mut self, routing: &Routing, afresh: bool) -> Result<(), TaskError> {
        self.list(if afresh { Duration::ZERO } else { ROSTER_LIFE }).await?;
        self.note_endings(routing);
        self.order(routing, Step::Report).await;
        if !self.dead.is_empty() {
            self.bury().await?;
            self.note_endings(routing);
        }
        Ok(())
    }

    /// Records the deaths of those that left no last report.
    async fn bury(&mut self) -> Result<(), TaskError> {
        self.list_afresh().await?;
        let Routes { task, gateways } = self.routes;
        for replica in self.roster.iter().filter(|it| it.ended.is_none() && self.dead.contains(&it.id)) {
            tracing::warn!(replica = replica.name, "a replica of the gateway has died");
            gateways.books[0].register(&replica.clone().killed(task.context.control.now())).await?;
        }
        self.list_afresh().await?;
        self.dead.clear();
        Ok(())
    }

    fn note_endings(&self, routing: &Routing) {
        let now = self.routes.task.context.control.now();
        self.routes.journal(|journal| {
            journal.enter_era(routing);
            let last_listed = journal.listed.replace(Instant::now());
            if last_listed.is_some_and(|time| time.elapsed() > LONGEST_GAP) {
                journal.lose_track();
            }
            journal.keep_only(&self.roster.iter().map(|replica| &replica.id).collect());
            for (id, ending) in self.roster.iter().filter_map(|replica| Some((&replica.id, replica.ended.as_ref()?))) {
                match &ending.reports {
                    None if last_listed.is_none() && now.duration_since(ending.time) > LONG_DEAD => {
                        journal.pass_over(id, ending.time)
                    }
                    reports => {
                        journal.end(id, ending.time, reports.as_ref().map(|reports| reports.get(self.routes.bucket())))
                    }
                }
            }
        });
    }

    pub async fn order(&mut self, routing: &Routing, step: Step) {
        // A move that begins by settling a switch takes reports before it has polled.
        self.routes.journal(|journal| journal.enter_era(routing));
        let patience = if let Step::Hold(time) = step { Duration::from_millis(time) } else { PATIENCE };
        let call = async |replica: &Registration| {
            let received = self.routes.journal(|journal| journal.replicas.get(&replica.id).map(|heard| heard.serial));
            let order = Order {
                bucket: self.routes.bucket().to_owned(),
                routing: routing.clone(),
                step,
                received: received.unwrap_or_default(),
                is_ready: self.is_ready && routing.state != SwitchState::Committed,
                verdicts: self.verdicts.get(&replica.id).cloned().unwrap_or_default(),
            };
            (replica.clone(), self.routes.gateways.fleet.dialer.call(replica, &order, patience).await)
        };
        let calls: Vec<_> = self.live().map(call).collect();
        let answers = join_all(calls).await;
        (self.reports, self.silent) = Default::default();
        for (replica, answer) in answers {
            match answer {
                Ok(report) if report.revision == routing.revision && report.switches != routing.switches => {
                    self.silent.push((replica, "it follows another route".into()));
                }
                Ok(report) => {
                    self.routes.journal(|journal| journal.take(&replica.id, &report));
                    if let Some(verdicts) = self.verdicts.get_mut(&replica.id) {
                        verdicts.retain(|ticket, _| report.completions.contains_key(ticket));
                    }
                    self.reports.insert(replica.id, report);
                }
                Err(Silence::Dead) => drop(self.dead.insert(replica.id)),
                Err(Silence::Unanswered(why)) => self.silent.push((replica, why)),
            }
        }
    }
}

/// Writes a route, and tells the replicas that answer. The others read it within seconds.
pub async fn publish(routes: Routes<'_>, routing: &Routing) -> Result<(), TaskError> {
    routes.write(routing).await?;
    let mut replicas = Replicas::new(routes);
    replicas.list_afresh().await?;
    replicas.order(routing, Step::Report).await;
    Ok(())
}

/// Ends the tracking and with it the way back, before Drain removes anything.
pub async fn retire(routes: Routes<'_>, routing: &Routing) -> Result<(), TaskError> {
    publish(routes, &Routing { tracked: false, ..routing.revised() }).await?;
    routes.task.context.common.journal.0.lock().take();
    routes.update(|switch| {
        (switch.lag_keys, switch.lag_seconds, switch.waiting_because) = (None, None, None);
        switch.replicas.clear();
    });
    Ok(())
}
