//! A pass over both sides with the writers live. It is the baseline if the journal may lack keys; if not, whatever
//! differs and was not reported has gone round the gateway.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;
use tracing::info;

use super::audit;
use super::follower::Follower;
use super::ledger::MAX_PAGE_ENDS;
use crate::api::decommission::{FindingName, Pass, Stage, Tally};
use crate::core::migration::ranges;
use crate::core::routing::protocol::Change;
use crate::engine::blockers::Blockers;
use crate::engine::moves::copier::CLOCK_SLACK;
use crate::engine::moves::drain::missing::is_bulk;
use crate::engine::moves::pass::Handler;
use crate::engine::moves::pass::pages::Pages;
use crate::engine::moves::step::REST_FACTOR;
use crate::engine::moves::{KeyError, Stop, adoption};
use crate::engine::routing::Journal;

/// A check of a small bucket stands for this long.
const SHORTEST_LIFE: Duration = Duration::from_secs(60);
/// Following never waits longer than this for the pass.
const LONGEST_GAP: Duration = Duration::from_secs(5);

pub struct Check {
    /// The journal was whole when it began.
    pub may_accuse: bool,
    /// The journal's count of them then.
    pub losses: u64,
    /// It saw every entry that is no newer than this.
    pub time: Timestamp,
    /// How many those were.
    pub entries: i64,
    expires: Instant,
}

impl Check {
    /// Whether a switch may rest on it.
    pub fn stands(&self, follower: &Follower<'_>) -> bool {
        Instant::now() < self.expires && follower.replicas.routes.journal(|journal| journal.losses) == self.losses
    }
}

/// Every replica must have answered a poll from a fresh list. `None` if the journal lost track meanwhile.
pub async fn run(
    follower: &mut Follower<'_>,
    wants_switch: bool,
    blockers: &mut Blockers,
) -> Result<Option<Check>, Stop> {
    let (route, routes, began) = (follower.route, follower.replicas.routes, Instant::now());
    let (context, target_time) = (&route.task.context, Some(route.target_now().await?));
    let time = route.source_now().await?.checked_sub(CLOCK_SLACK).unwrap_or(Timestamp::MIN);
    let (may_accuse, losses) = routes.journal(|journal| (journal.is_whole, journal.losses));
    {
        let mut books = follower.accounts.books.lock();
        *books = Default::default();
        books.checked_time = Some(time);
    }
    follower.handler.take_evidence();
    info!(is_baseline = !may_accuse, "pass begins");
    let mut left = route.tracker.read(|status| ranges::between(&status.cuts, ranges::RANGES));
    let (mut tally, mut entries) = (Tally::default(), 0);
    let (mut next_round, mut pages) = (Instant::now(), 0);
    while !left.is_empty() {
        let turn = context.cancel.race(context.control.admit()).await?;
        let bucket_lock = context.cancel.race(context.common.bucket_lock.lock()).await?;
        route.tracker.quiet().await?;
        let Pages { mut pairs, listed, .. } = Pages::list(route, Stage::Cutover, &left).await?;
        left = ranges::left(&listed, None);
        follower.accounts.books.lock().note_page_ends(listed.into_iter().filter_map(|(_, end)| end));
        entries += pairs.iter().flat_map(|pair| &pair.source.entries).filter(|entry| entry.time <= time).count() as i64;
        let set_aside: BTreeSet<_> = blockers.keys().collect();
        pairs.retain(|pair| !set_aside.contains(pair.key()));
        tally.skipped_keys = set_aside.len() as i64;
        let seen: Vec<_> = pairs.iter().map(|pair| (pair.key().to_owned(), Tally::of(&pair.source))).collect();
        // Nothing is changed on a listing's word.
        for ((key, size), outcome) in seen.into_iter().zip(follower.handler.handle(pairs).await?) {
            match outcome {
                Ok(equal) => tally.add(equal),
                Err(KeyError::Abort(error)) => return Err(error.into()),
                Err(_) => {
                    tally.add(size);
                    routes.journal(|journal| journal.note(key, Change::Unreported, Duration::ZERO));
                }
            }
        }
        drop((bucket_lock, turn));
        // The pass gets as much time as following does, or under busy clients it would hardly advance.
        pages += ranges::RANGES;
        let is_awaited = follower.replicas.reports.values().any(|report| !report.completions.is_empty());
        if left.is_empty() || is_awaited || Instant::now() >= next_round || pages >= MAX_PAGE_ENDS / 2 {
            let round = follower.round(blockers).await?;
            (next_round, pages) = (Instant::now() + round.took.min(LONGEST_GAP), 0);
            tally.add(Tally { versions: 0, bytes: 0, ..round.tally });
        } else {
            follower.poll(false).await?;
        }
        if follower.handler.take_evidence().has_uncovered {
            routes.journal(Journal::lose_track);
        }
        if routes.journal(|journal| journal.losses) != losses {
            return Ok(None);
        }
    }
    tally.log("pass ends");
    if route.terms.switched.is_none() {
        route.tracker.recount(&tally);
        adoption::adopt(route.tracker, &Pass { tally, target_time, ..Pass::default() });
    } else {
        if !may_accuse {
            let kept = follower.accounts.books.lock().kept.keys().cloned().collect();
            routes.journal(|journal| journal.missed_deletes = kept);
        }
        if wants_switch {
            let_missed_deletes_go(follower, tally.versions).await?;
        }
    }
    let expires = Instant::now() + (began.elapsed() * REST_FACTOR).max(SHORTEST_LIFE);
    Ok(Some(Check { may_accuse, losses, time, entries, expires }))
}

/// While nobody was tracking, clients have deleted versions that the other side still has. They stay until a switch
/// needs the two sides equal. As in Drain, they then go only if they are not so many as to look like lost data, and
/// are certain to have been on the clients' side.
async fn let_missed_deletes_go(follower: &Follower<'_>, versions: i64) -> Result<(), Stop> {
    let (route, routes) = (follower.route, follower.replicas.routes);
    let (mut kept, is_full) = {
        let books = follower.accounts.books.lock();
        (books.kept.clone(), books.is_full())
    };
    let count = kept.values().sum::<usize>() as i64;
    routes.journal(|journal| kept.retain(|key, _| journal.missed_deletes.contains(key)));
    let is_asked =
        route.tracker.read(|status| status.findings.iter().any(|it| it.name == FindingName::UnreportedDeletes));
    if kept.is_empty() || is_asked || is_full || is_bulk(count, versions + count) {
        return Ok(());
    }
    // Such a store can hide a key, and can gain an entry that looks old.
    if route.to.capabilities().keeps_identity
        && ((route.accepts(FindingName::UnlistableKeys) && !route.to.can_find_hiding_keys(&route.target.name).await?)
            || !audit::has_gained_nothing(route).await?)
    {
        return Ok(());
    }
    routes.journal(|journal| kept.into_keys().for_each(|key| journal.note(key, Change::Destroyed, Duration::ZERO)));
    Ok(())
}
