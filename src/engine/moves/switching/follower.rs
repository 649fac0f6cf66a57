//! Makes the other side equal to the clients', for the keys that the journal names and no others.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

use super::ledger::Accounts;
use super::replicas::Replicas;
use super::uploads;
use crate::api::decommission::Tally;
use crate::core::routing::Routing;
use crate::engine::blockers::Blockers;
use crate::engine::moves::cutover::handler::CutoverHandler;
use crate::engine::moves::pass::PassRunner;
use crate::engine::moves::pass::answers::{apply_answers, review_conflicts};
use crate::engine::moves::pass::causes::close_causes;
use crate::engine::moves::pass::retrier::retry;
use crate::engine::moves::step::RECHECK;
use crate::engine::moves::{Route, Stop};

/// The replicas are asked for reports again after this many keys.
const BATCH: usize = 256;

pub struct Follower<'a> {
    /// From the clients' side.
    pub route: &'a Route<'a>,
    /// To it.
    pub back: &'a Route<'a>,
    pub handler: &'a CutoverHandler<'a>,
    pub accounts: &'a Accounts<'a>,
    pub replicas: Replicas<'a>,
    pub routing: Routing,
    /// False if the other side could not take what the clients' side holds.
    pub follows: bool,
    /// When the open conflicts were last looked at.
    pub reviewed: Option<Instant>,
    /// The keys of the uploads that this step has carried over. They wait for the next step.
    pub carried: BTreeSet<String>,
}

/// What one round found and did.
#[derive(Default)]
pub struct Round {
    pub keys: usize,
    /// The age of the oldest change when it began.
    pub lag: Duration,
    pub took: Duration,
    pub tally: Tally,
}

impl Follower<'_> {
    pub fn runner(&self) -> PassRunner<'_> {
        PassRunner { route: self.route, handler: self.handler }
    }

    pub async fn poll(&mut self, afresh: bool) -> Result<(), Stop> {
        self.route.task.context.cancel.check()?;
        self.replicas.poll(&self.routing, afresh).await?;
        let mut books = self.accounts.books.lock();
        for report in self.replicas.reports.values() {
            for key in report.changes.iter().map(|(key, ..)| key).chain(&report.in_flight) {
                books.unreported.remove(key);
            }
        }
        Ok(())
    }

    /// The keys to sync now. One with a blocker leaves the journal, since its answer brings it back.
    pub fn due(&self, blockers: &Blockers) -> Vec<String> {
        let set_aside: BTreeSet<_> = blockers.keys().collect();
        let completions = self.replicas.reports.values().flat_map(|report| report.completions.values());
        let completing: BTreeSet<_> = completions.map(|completion| &completion.key).collect();
        self.replicas.routes.journal(|journal| {
            journal.pending.retain(|key, _| self.follows && !set_aside.contains(key.as_str()));
            journal
                .pending
                .keys()
                .filter(|key| !completing.contains(key) && !self.carried.contains(*key))
                .cloned()
                .collect()
        })
    }

    /// Asks for reports, and syncs all that they name.
    pub async fn round(&mut self, blockers: &mut Blockers) -> Result<Round, Stop> {
        let context = &self.route.task.context;
        self.take_answers(blockers).await?;
        self.poll(false).await?;
        let runner = PassRunner { route: self.route, handler: self.handler };
        self.carried.extend(uploads::answer(&mut self.replicas, self.back, self.follows.then_some(&runner)).await?);
        // A read that the other side has yet to answer must not meet a key that is half synced.
        let is_read = self.replicas.reports.values().any(|report| report.stragglers > 0);
        let (due, began) = (if is_read { Vec::new() } else { self.due(blockers) }, Instant::now());
        let oldest =
            self.replicas.routes.journal(|journal| journal.pending.values().map(|pending| pending.since).min());
        let backlog: usize = self.replicas.reports.values().map(|report| report.backlog).sum();
        let mut round = Round { keys: due.len() + backlog, lag: began - oldest.unwrap_or(began), ..Round::default() };
        for (index, keys) in due.chunks(BATCH).enumerate() {
            if index > 0 {
                self.poll(false).await?;
            }
            let _turn = context.cancel.race(context.control.admit()).await?;
            let _bucket_lock = context.cancel.race(context.common.bucket_lock.lock()).await?;
            round.tally.add(retry(&self.runner(), keys.to_vec(), blockers).await?);
        }
        // A key that a cause holds up stays in the journal, so a round meets every cause that there is.
        if !is_read && self.replicas.routes.journal(|journal| journal.is_whole) {
            close_causes(&round.tally, blockers).await?;
        }
        round.took = began.elapsed();
        Ok(round)
    }

    async fn take_answers(&mut self, blockers: &mut Blockers) -> Result<(), Stop> {
        let context = &self.route.task.context;
        let has_changed = context.control.blockers_changed().now_or_never().is_some();
        let is_due =
            self.reviewed.is_none_or(|time| time.elapsed() > RECHECK) && blockers.unresolved().next().is_some();
        if !self.follows || !(has_changed || is_due) {
            return Ok(());
        }
        self.reviewed = Some(Instant::now());
        context.cancel.race(blockers.refresh()).await??;
        let _turn = context.cancel.race(context.control.admit()).await?;
        let _bucket_lock = context.cancel.race(context.common.bucket_lock.lock()).await?;
        let blocked = |blockers: &Blockers| -> BTreeSet<_> { blockers.keys().map(str::to_owned).collect() };
        let before = blocked(blockers);
        self.replicas.routes.journal(|journal| journal.pending.retain(|key, _| !before.contains(key)));
        let answered = async {
            apply_answers(&self.runner(), blockers).await?;
            review_conflicts(&self.runner(), blockers).await
        };
        let answered = answered.await;
        // An answer can close a blocker and leave its key to the next attempt.
        self.replicas.routes.journal(|journal| {
            for key in before.difference(&blocked(blockers)) {
                journal.suspect(key);
            }
        });
        answered
    }
}
