//! Says where each request goes and when, notes what the writes change, and carries out the moves' orders.
//!
//! It knows no HTTP, so the simulation runs it as it is.

mod changes;
mod lane;
mod permits;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

pub use self::changes::Effect;
use self::lane::Lane;
pub use self::permits::{Ending, Reading, Ticket, Writing};
use crate::api::Flavor;
use crate::api::switch::Side;
use crate::core::routing::protocol::{Completion, Gate, Order, Report, Step, Usage};
use crate::core::routing::{Address, Routing, SwitchState};

/// How long a request waits for a decision, beyond any hold, before its client is told to try again.
const PATIENCE: Duration = Duration::from_secs(10);
/// What all buckets' changed keys may take together.
const MAX_KEY_BYTES: usize = 12 << 20;
/// Of buckets with no route, what clients rely on is remembered for this many.
const MAX_LANES: usize = 10_000;
/// A report has no more keys, so that it stays quick.
const MAX_REPORTED: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Refusal {
    /// No store has said where the bucket is.
    NoRoute,
    /// A switch may or may not have happened.
    Undecided,
    /// The request began on a side that is no longer the clients'.
    Switched,
    /// The clients must go to the target themselves.
    Fenced,
    /// A copy from a bucket on the other side.
    OtherSide,
}

/// `None` is the source.
pub type Place = Option<Arc<Address>>;

/// What a request needs of its bucket.
#[derive(Clone, Copy, Default)]
pub struct Need<'a> {
    pub bucket: &'a str,
    pub copies_from: Option<&'a str>,
    /// The only side that can serve it.
    pub side: Option<Side>,
}

/// A bucket's two sides as of now.
pub struct View {
    pub clients: Side,
    /// Where it has a route.
    pub target: Place,
    pub target_flavor: Option<Flavor>,
    /// How long ago this replica learnt of the last switch, if the gateway has sent clients to both sides.
    pub since_switch: Option<Duration>,
    /// The side that they have left can still finish what they began there.
    pub has_old_side: bool,
}

#[derive(Default)]
pub struct Switchboard {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    lanes: BTreeMap<String, Lane>,
    /// The source's routes have been read, so a bucket with none has none.
    is_loaded: bool,
    /// Where such a bucket is, once all the others have been switched.
    elsewhere: Place,
    key_bytes: usize,
    serial: u64,
}

/// What a request does next.
type Next<T> = Result<T, Halt>;

enum Halt {
    Refuse(Refusal),
    /// Until something changes, or a hold ends at this time.
    Wait(Option<Instant>),
}

impl State {
    fn lane(&mut self, bucket: &str) -> &mut Lane {
        if !self.lanes.contains_key(bucket) {
            self.lanes.insert(bucket.to_owned(), Lane::default());
        }
        self.lanes.get_mut(bucket).expect("it was just put there")
    }

    /// The side that serves the bucket's reads.
    fn side(&self, bucket: &str) -> Next<(Side, Place)> {
        match self.lanes.get(bucket).and_then(|lane| Some((lane, lane.routing.as_ref()?))) {
            Some((lane, _)) if lane.gate() == Gate::Undecided => Err(Halt::Wait(None)),
            Some((_, routing)) if routing.clients == Side::Source => Ok((Side::Source, None)),
            Some((_, routing)) if routing.fenced && routing.tracked => Ok((Side::Source, None)),
            Some((_, routing)) if routing.fenced => Err(Halt::Refuse(Refusal::Fenced)),
            Some((lane, _)) => Ok((Side::Target, lane.target.clone())),
            None if self.elsewhere.is_some() => Ok((Side::Target, self.elsewhere.clone())),
            None if self.is_loaded => Ok((Side::Source, None)),
            None => Err(Halt::Refuse(Refusal::NoRoute)),
        }
    }

    /// Whether a copy that is made on `place` would read what its source's clients do.
    fn may_copy(&self, need: Need<'_>, place: &Place) -> Next<()> {
        let Some(from) = need.copies_from else { return Ok(()) };
        let is_stale = self.lanes.get(from).is_some_and(Lane::is_fenced);
        let is_ready = |bucket| self.lanes.get(bucket).is_some_and(Lane::is_ready);
        match self.side(from) {
            Ok((_, there)) if there == *place && !is_stale => Ok(()),
            // The two are switching together.
            Ok(_) if from != need.bucket && (is_ready(from) || is_ready(need.bucket)) => Err(Halt::Wait(None)),
            Ok(_) | Err(Halt::Refuse(Refusal::Fenced)) => Err(Halt::Refuse(Refusal::OtherSide)),
            Err(halt) => Err(halt),
        }
    }

    fn adopt(&mut self, bucket: &str, routing: &Routing) {
        let is_loaded = self.is_loaded;
        self.with_keys(bucket, |lane| lane.adopt(bucket, routing, is_loaded));
    }

    /// For whatever can change how many keys a lane holds.
    fn with_keys<T>(&mut self, bucket: &str, edit: impl FnOnce(&mut Lane) -> T) -> T {
        let lane = self.lane(bucket);
        let before = lane.changes.bytes;
        let result = edit(lane);
        let (after, is_spare, has_usage) = (lane.changes.bytes, lane.is_spare(), lane.has_usage());
        self.key_bytes = self.key_bytes + after - before;
        if is_spare && (!has_usage || self.lanes.len() > MAX_LANES) {
            self.lanes.remove(bucket);
        }
        if self.key_bytes > MAX_KEY_BYTES
            && let Some(largest) = self.lanes.values_mut().max_by_key(|lane| lane.changes.bytes)
        {
            self.key_bytes -= largest.changes.bytes;
            largest.changes.lose_track();
        }
        result
    }

    fn report(&mut self, bucket: &str, most: usize) -> Report {
        let mut report = self.with_keys(bucket, |lane| lane.report(most));
        let side = |bucket: &str| {
            self.lanes.get(bucket).and_then(|it| it.routing.as_ref()).map(|it| it.clients).unwrap_or_default()
        };
        let partners = self.lanes.get(bucket).into_iter().flat_map(|lane| &lane.partners);
        let partners = partners.filter(|partner| side(partner) == side(bucket));
        report.partners =
            partners.map(|name| (name.clone(), self.lanes.get(name).is_some_and(Lane::is_ready))).collect();
        report
    }
}

impl Switchboard {
    async fn decide<T>(&self, mut next: impl FnMut(&mut State) -> Next<T>) -> Result<T, Refusal> {
        let mut limit = None;
        loop {
            let changed = self.changed.notified();
            let hold = match next(&mut self.state.lock()) {
                Ok(value) => return Ok(value),
                Err(Halt::Refuse(refusal)) => return Err(refusal),
                Err(Halt::Wait(hold)) => hold,
            };
            let limit = *limit.get_or_insert_with(|| hold.unwrap_or_else(Instant::now) + PATIENCE);
            if Instant::now() >= limit {
                return Err(Refusal::Undecided);
            }
            drop(tokio::time::timeout_at(hold.unwrap_or(limit), changed).await);
        }
    }

    /// For a request that changes nothing that a client can read. Keep it until the store has begun to answer.
    pub async fn read(self: &Arc<Self>, need: Need<'_>) -> Result<Reading, Refusal> {
        self.decide(|state| {
            let (side, mut place) = state.side(need.bucket)?;
            if let Some(other) = need.side.filter(|needed| *needed != side) {
                let Some(lane) = state.lanes.get(need.bucket).filter(|lane| lane.has_old_side()) else {
                    return Err(Halt::Refuse(Refusal::Switched));
                };
                place = lane.place(other);
            }
            state.may_copy(need, &place)?;
            let counted = need.side.is_none().then(|| {
                state.lane(need.bucket).reads[side as usize] += 1;
                (self.clone(), need.bucket.to_owned())
            });
            Ok(Reading { side: need.side.unwrap_or(side), place, counted })
        })
        .await
    }

    /// For a write that the store is about to have in full. A hold waits for it.
    pub async fn write(self: &Arc<Self>, need: Need<'_>, effect: &Effect) -> Result<Writing, Refusal> {
        self.decide(|state| {
            match state.lanes.get(need.bucket) {
                Some(lane) if lane.is_fenced() => return Err(Halt::Refuse(Refusal::Fenced)),
                Some(lane) if lane.holds_writes() => return Err(Halt::Wait(lane.end_of_hold())),
                _ => {}
            }
            let (side, place) = state.side(need.bucket)?;
            if need.side.is_some_and(|needed| needed != side) {
                return Err(Halt::Refuse(Refusal::Switched));
            }
            state.may_copy(need, &place)?;
            state.serial += 1;
            let serial = state.serial;
            state.lane(need.bucket).writes.insert(serial, effect.clone());
            let (board, bucket) = (self.clone(), need.bucket.to_owned());
            Ok(Writing { side, place, board, bucket, serial, ending: Ending::Unknown })
        })
        .await
    }

    /// Asks the move to carry over an upload whose parts are on `side`. `Ok(None)` if that is the clients' again.
    pub fn complete(
        self: &Arc<Self>,
        bucket: &str,
        side: Side,
        completion: Completion,
    ) -> Result<Option<Ticket>, Refusal> {
        let state = &mut *self.state.lock();
        let lane = state.lanes.get_mut(bucket).filter(|lane| lane.has_old_side()).ok_or(Refusal::Switched)?;
        if lane.holds_writes() || lane.routing.as_ref().is_some_and(|routing| routing.clients == side) {
            return Ok(None);
        }
        state.serial += 1;
        lane.completions.insert(state.serial, (completion, None));
        Ok(Some(Ticket {
            place: lane.place(side),
            board: self.clone(),
            bucket: bucket.to_owned(),
            serial: state.serial,
        }))
    }

    pub fn view(&self, bucket: &str) -> View {
        let state = self.state.lock();
        let Some((lane, routing)) = state.lanes.get(bucket).and_then(|lane| Some((lane, lane.routing.as_ref()?)))
        else {
            let clients = if state.elsewhere.is_some() { Side::Target } else { Side::Source };
            return View {
                clients,
                target: state.elsewhere.clone(),
                target_flavor: None,
                since_switch: None,
                has_old_side: false,
            };
        };
        let since_switch = lane.switched.filter(|_| !routing.fenced).map(|time| time.elapsed());
        View {
            clients: if routing.fenced { Side::Source } else { routing.clients },
            target: lane.target.clone(),
            target_flavor: routing.target_flavor,
            since_switch,
            has_old_side: lane.has_old_side(),
        }
    }

    pub fn is_fenced(&self, bucket: &str) -> bool {
        self.state.lock().lanes.get(bucket).is_some_and(Lane::is_fenced)
    }

    pub fn has_route(&self, bucket: &str) -> bool {
        self.state.lock().lanes.get(bucket).is_some_and(|lane| lane.routing.is_some())
    }

    /// For a request that the store has taken.
    pub fn note_usage(&self, bucket: &str, note: impl FnOnce(&mut Usage)) {
        self.state.lock().with_keys(bucket, |lane| note(&mut lane.usage));
    }

    pub fn note_copy(&self, from: &str, to: &str) {
        let mut state = self.state.lock();
        for (bucket, partner) in [(from, to), (to, from)].into_iter().filter(|_| from != to) {
            state.with_keys(bucket, |lane| lane.add_partner(partner));
        }
    }

    pub fn note_old_upload(&self, bucket: &str) {
        self.state.lock().with_keys(bucket, |lane| lane.old_upload = Some(Instant::now()));
    }

    /// Takes what the stores hold. `is_whole`: the source's routes are among them.
    pub fn load<'r>(&self, routes: impl IntoIterator<Item = (&'r String, &'r Routing)>, is_whole: bool) {
        let mut routes: Vec<_> = routes.into_iter().collect();
        routes.sort_by_key(|(_, routing)| std::cmp::Reverse(routing.revision));
        let mut state = self.state.lock();
        routes.into_iter().for_each(|(bucket, routing)| state.adopt(bucket, routing));
        state.is_loaded |= is_whole;
        self.changed.notify_waiters();
    }

    /// Sends the buckets that have no route, and the calls that name none, to a target; or with `None` to the source.
    pub fn send_the_rest(&self, place: Place) {
        self.state.lock().elsewhere = place;
    }

    /// Where they go.
    pub fn rest(&self) -> Place {
        self.state.lock().elsewhere.clone()
    }

    /// The one target that all of these buckets are served from, if there is one and any bucket is.
    pub fn common_target(&self, buckets: &[String]) -> Place {
        let state = self.state.lock();
        let served = |lane: &Lane| lane.target.clone().filter(|_| lane.is_on_target());
        let first = state.lanes.values().find_map(served)?;
        buckets.iter().all(|bucket| state.lanes.get(bucket).and_then(served).as_ref() == Some(&first)).then_some(first)
    }

    /// Those of the routes that lead, or may come to lead, clients there.
    pub fn targets(&self) -> BTreeSet<Arc<Address>> {
        let state = self.state.lock();
        let is_used = |lane: &&Lane| lane.routing.as_ref().is_some_and(|routing| !routing.is_void());
        state.lanes.values().filter(is_used).filter_map(|lane| lane.target.clone()).collect()
    }

    pub fn lose_track(&self) {
        let mut state = self.state.lock();
        state.lanes.values_mut().for_each(|lane| lane.changes.lose_track());
        state.key_bytes = 0;
    }

    pub async fn obey(&self, order: &Order) -> Report {
        let bucket = &order.bucket;
        {
            let mut state = self.state.lock();
            state.adopt(bucket, &order.routing);
            state.with_keys(bucket, |lane| lane.obey(order));
        }
        self.changed.notify_waiters();
        if let Step::Hold(_) = order.step {
            let drained = self.decide(|state| match state.lanes.get(bucket) {
                Some(lane) if lane.gate() == Gate::Held && !lane.writes.is_empty() => {
                    Err(Halt::Wait(lane.end_of_hold()))
                }
                _ => Ok(()),
            });
            // The report says if they have not.
            let _ = drained.await;
        }
        self.state.lock().report(bucket, MAX_REPORTED)
    }

    /// For a replica that has stopped serving.
    pub fn last_reports(&self) -> BTreeMap<String, Report> {
        let mut state = self.state.lock();
        let tracked: Vec<_> = state.lanes.iter().filter(|(_, lane)| lane.is_tracked()).map(|it| it.0.clone()).collect();
        let reports = tracked.into_iter().map(|bucket| (state.report(&bucket, usize::MAX), bucket));
        reports
            .filter(|(it, _)| !it.changes.is_empty() || !it.is_quiet || it.losses + it.settings_writes > 0)
            .map(|(it, bucket)| (bucket, it))
            .collect()
    }

    pub fn census(&self) -> Census {
        let state = self.state.lock();
        let mut census = Census { is_loaded: state.is_loaded, ..Census::default() };
        for (lane, routing) in state.lanes.values().filter_map(|lane| Some((lane, lane.routing.as_ref()?))) {
            census.routes[routing.clients as usize] += 1;
            census.changed_keys += lane.changes.count();
            census.undecided += usize::from(
                matches!(lane.gate(), Gate::Prepared | Gate::Undecided) || routing.state == SwitchState::Committed,
            );
        }
        census
    }
}

#[derive(Default)]
pub struct Census {
    pub is_loaded: bool,
    /// The buckets that have a route to the source, and to a target.
    pub routes: [usize; 2],
    pub changed_keys: usize,
    /// The buckets whose writes wait for a decision.
    pub undecided: usize,
}
