//! Keeps a replica in step with the stores: registers it, reads the routes, and hands its keys over when it stops.
//!
//! A replica registers in a store before it trusts that store's routes, and a move writes a route before it lists the
//! replicas. So either the move knows the replica, or the replica has seen the route.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;
use tracing::{info, warn};

use super::switchboard::{Place, Switchboard};
use crate::api::switch::Side;
use crate::core::routing::registration::{Ending, Registration};
use crate::core::routing::{Address, Routing};
use crate::engine::routing::{Book, Shelf};
use crate::store::{self, ErrorKind, StoreError};

/// The route of every bucket that has none. It counts only while the source cannot be asked.
const THE_REST: &str = "_rest";
const TICK: Duration = Duration::from_millis(250);
const READ_GAP: Duration = Duration::from_secs(5);
const SWEEP_GAP: Duration = Duration::from_secs(600);
/// For one store, so that one that hangs does not hide what the other says.
const PATIENCE: Duration = Duration::from_secs(20);
/// How long a replica that has ended stays listed.
const AFTERLIFE: SignedDuration = SignedDuration::from_hours(1);

/// What a replica's host knows of the pools.
#[async_trait]
pub trait Stores: Send + Sync {
    fn now(&self) -> Timestamp;

    async fn book(&self, place: &Place) -> store::Result<Book>;

    /// The pools that have had routes of this gateway's; and with `widely`, any that may have.
    async fn possible_targets(&self, widely: bool) -> Vec<Address>;

    /// The ids of other replicas that are certain to have been killed. Each is given until it is `buried`.
    fn killed(&self) -> Vec<String>;

    fn buried(&self, id: &str);
}

pub struct Keeper {
    board: Arc<Switchboard>,
    stores: Arc<dyn Stores>,
    registration: Registration,
    state: tokio::sync::Mutex<State>,
}

#[derive(Default)]
struct State {
    shelves: BTreeMap<Place, Shelf<Routing>>,
    registered: BTreeSet<Place>,
    /// The source's, as last listed.
    buckets: Option<Vec<String>>,
    /// What was last logged of each store.
    faults: BTreeMap<Place, String>,
}

fn too_slow() -> StoreError {
    StoreError::new(ErrorKind::Unreachable, "no answer in time")
}

impl Keeper {
    pub fn new(board: Arc<Switchboard>, stores: Arc<dyn Stores>, registration: Registration) -> Self {
        Self { board, stores, registration, state: Default::default() }
    }

    /// Never returns.
    pub async fn run(&self) {
        let (mut read, mut swept) = (None::<Instant>, None::<Instant>);
        loop {
            let census = self.board.census();
            let gap = match census {
                _ if census.undecided > 0 => Duration::ZERO,
                _ if !census.is_loaded && census.routes == [0, 0] => 4 * TICK,
                _ => READ_GAP,
            };
            if read.is_none_or(|time| time.elapsed() >= gap) {
                self.refresh().await;
                read = Some(Instant::now());
            }
            if census.is_loaded && swept.is_none_or(|time| time.elapsed() >= SWEEP_GAP) {
                // What is left is taken up by the next sweep.
                drop(tokio::time::timeout(PATIENCE, self.sweep()).await);
                swept = Some(Instant::now());
            }
            tokio::time::sleep(TICK).await;
        }
    }

    async fn refresh(&self) {
        let state = &mut *self.state.lock().await;
        let is_loaded = self.board.census().is_loaded;
        let mut places: BTreeSet<Place> = self.board.targets().into_iter().map(Some).collect();
        if !is_loaded {
            let widely = state.faults.contains_key(&None) && places.is_empty();
            places.extend(self.stores.possible_targets(widely).await.into_iter().map(|it| Some(Arc::new(it))));
        }
        places.insert(None);
        state.shelves.retain(|place, _| places.contains(place));
        let reads: Vec<_> = (places.into_iter())
            .map(|place| {
                let (mut shelf, registered) = (state.shelves.remove(&place).unwrap_or_default(), &state.registered);
                async move {
                    let read = tokio::time::timeout(PATIENCE, self.read(&place, &mut shelf, registered)).await;
                    let read = read.unwrap_or_else(|_| Err(too_slow()));
                    // What a target says holds by itself, but a first reading of the source waits for the targets'.
                    if read.is_ok() && (is_loaded || place.is_some()) {
                        self.board.load(routes(&shelf), false);
                    }
                    (place, shelf, read)
                }
            })
            .collect();
        for (place, shelf, read) in join_all(reads).await {
            match read {
                Ok(is_registered) => {
                    state.faults.remove(&place);
                    state.registered.extend(is_registered.then(|| place.clone()));
                    if place.is_none() && !is_loaded {
                        self.board.load(routes(&shelf), true);
                        info!(routes = shelf.len(), "the source's routes are read");
                    }
                    state.shelves.insert(place, shelf);
                }
                Err(error) if state.faults.insert(place.clone(), error.to_string()).is_none() => {
                    warn!(pool = place.as_ref().map(|it| &it.pool), %error, "cannot register or read the routes");
                }
                Err(_) => {}
            }
        }
        drop(tokio::time::timeout(PATIENCE, self.place_the_rest(state)).await);
    }

    /// Returns whether the replica is registered in this store.
    async fn read(
        &self,
        place: &Place,
        shelf: &mut Shelf<Routing>,
        registered: &BTreeSet<Place>,
    ) -> store::Result<bool> {
        let book = self.stores.book(place).await?;
        if place.is_some() && !registered.contains(place) {
            book.read_routes(shelf).await?;
            if registered.contains(&None) || shelf.is_empty() {
                return Ok(false);
            }
        }
        let stored = if registered.contains(place) { book.registration(&self.registration.id).await? } else { None };
        if stored.is_none_or(|stored| stored.ended.is_some()) {
            if registered.contains(place) {
                warn!("this replica was taken for dead; registering again");
                self.board.lose_track();
            }
            book.register(&self.registration).await?;
        }
        for id in self.stores.killed().iter().filter(|_| place.is_none()) {
            if let Some(replica) = book.registration(id).await?.filter(|replica| replica.ended.is_none()) {
                book.register(&replica.killed(self.stores.now())).await?;
            }
            self.stores.buried(id);
        }
        book.read_routes(shelf).await.map(|()| true)
    }

    /// Once every bucket of the source has been switched, whatever else clients ask for goes to the target too.
    async fn place_the_rest(&self, state: &mut State) -> store::Result<()> {
        let recorded = |shelf: &Shelf<Routing>| shelf.get(THE_REST).map(|(_, routing)| routing.clients);
        if self.board.common_target(&[]).is_some() && !state.faults.contains_key(&None) {
            state.buckets = Some(self.stores.book(&None).await?.store.bucket_names().await?);
        }
        let Some(buckets) = &state.buckets else {
            let on_record = state.shelves.iter().find(|(_, shelf)| recorded(shelf) == Some(Side::Target));
            let place = on_record.and_then(|(place, _)| place.clone()).filter(|_| !self.board.census().is_loaded);
            self.board.send_the_rest(place);
            return Ok(());
        };
        let rest = self.board.common_target(buckets);
        self.board.send_the_rest(rest.clone());
        for (place, shelf) in &state.shelves {
            let clients = if *place == rest { Side::Target } else { Side::Source };
            if let Some(target) = place.as_deref().filter(|_| recorded(shelf).unwrap_or_default() != clients) {
                let routing = Routing { clients, target: target.clone(), ..Routing::default() };
                self.stores.book(place).await?.put_routing(THE_REST, &routing).await?;
            }
        }
        Ok(())
    }

    /// After a switch, and before a bucket is made: so that it is not made on a side where nobody looks for it.
    pub async fn review_the_rest(&self) {
        drop(
            tokio::time::timeout(PATIENCE / 4, async { self.place_the_rest(&mut *self.state.lock().await).await })
                .await,
        );
    }

    /// Gives a bucket that was made on the target a route, which keeps it there if another is rolled back.
    pub async fn pin(&self, bucket: &str, target: &Arc<Address>) {
        let routing = Routing { revision: 1, clients: Side::Target, target: (**target).clone(), ..Routing::default() };
        for place in [Some(target.clone()), None] {
            let written = async { self.stores.book(&place).await?.put_routing(bucket, &routing).await };
            if let Err(error) = tokio::time::timeout(PATIENCE / 4, written).await.unwrap_or_else(|_| Err(too_slow())) {
                warn!(bucket, %error, "cannot store a new bucket's route");
            }
        }
        self.board.load([(&bucket.to_owned(), &routing)], false);
    }

    /// A replica's end may be recorded in one store, and its start in both.
    async fn sweep(&self) -> store::Result<()> {
        let (mut books, mut forgotten) = (Vec::new(), BTreeSet::new());
        for place in self.board.targets().into_iter().map(Some).chain([None]) {
            let (book, mut replicas) = (self.stores.book(&place).await?, Shelf::new());
            book.read_replicas(&mut replicas).await?;
            let is_old = |ending: &Ending| self.stores.now().duration_since(ending.time) > AFTERLIFE;
            let ended = replicas.values().filter(|(_, replica)| replica.ended.as_ref().is_some_and(is_old));
            forgotten.extend(ended.map(|(_, replica)| replica.id.clone()));
            books.push((book, replicas));
        }
        for (book, replicas) in books {
            for id in forgotten.iter().filter(|id| replicas.contains_key(*id)) {
                book.forget_replica(id).await?;
            }
        }
        Ok(())
    }

    /// Call once no request is being served, and `run` has been dropped. Returns whether every store has it.
    pub async fn hand_over(&self) -> bool {
        let ended = Some(Ending { time: self.stores.now(), reports: Some(self.board.last_reports()) });
        let (last, mut places) =
            (Registration { ended, ..self.registration.clone() }, self.state.lock().await.registered.clone());
        // An attempt to register there may have been cut short.
        places.insert(None);
        let write = async |place: Place| {
            let written = async { self.stores.book(&place).await?.register(&last).await };
            let written = tokio::time::timeout(PATIENCE / 4, written).await.unwrap_or_else(|_| Err(too_slow()));
            written
                .inspect_err(
                    |error| warn!(%error, "cannot hand the changed keys over; a move will list its buckets again"),
                )
                .is_ok()
        };
        let writes: Vec<_> = places.into_iter().map(write).collect();
        join_all(writes).await.into_iter().all(|is_written| is_written)
    }
}

fn routes(shelf: &Shelf<Routing>) -> impl Iterator<Item = (&String, &Routing)> {
    shelf.iter().filter(|(name, _)| *name != THE_REST).map(|(name, (_, routing))| (name, routing))
}
