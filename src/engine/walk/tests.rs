//! Walks over keys of many shapes, on a store that is far away.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::time::{Instant, sleep};

use super::*;
use crate::core::history::Versioning;
use crate::store::Page;

const DISTANCE: Duration = Duration::from_millis(50);

/// A listing whose keys follow from their numbers, in key order.
struct Keys<'a> {
    count: usize,
    key: &'a (dyn Fn(usize) -> String + Sync),
    page_size: usize,
    requests: AtomicUsize,
}

impl Keys<'_> {
    /// The number of the first key that is not `below`.
    fn first(&self, below: impl Fn(&str) -> bool) -> usize {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low.midpoint(high);
            if below(&(self.key)(middle)) { low = middle + 1 } else { high = middle }
        }
        low
    }

    async fn list(&self, KeyRange { prefix, after, through }: KeyRange) -> store::Result<Page> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        sleep(DISTANCE).await;
        let start = self.first(|key| key < &*prefix || Some(key) <= after.as_deref());
        let is_inside = |key: &str| key < &*prefix || key.starts_with(&prefix);
        let end = self.first(|key| is_inside(key) && through.as_deref().is_none_or(|through| key <= through));
        let keys =
            (start..end).take(self.page_size).map(|number| History::empty(&(self.key)(number), Versioning::Enabled));
        let histories: Vec<_> = keys.collect();
        let next = histories.last().filter(|_| start + self.page_size < end).map(|last| last.key.clone());
        Ok(Page { histories, next })
    }

    async fn round(&self, walk: &Walk, room: usize) -> Vec<Step> {
        walk.round_with(|range| self.list(range), room).await.unwrap()
    }

    /// How many times sooner than a serial listing it ends, and how many times its requests it takes.
    async fn gain(&self, prefixes: Vec<String>) -> (f64, f64) {
        let (pages, began) = (self.count.div_ceil(self.page_size).max(prefixes.len()) as f64, Instant::now());
        let (mut walk, mut listed) = (Walk::new(prefixes), 0);
        while !walk.is_done() {
            for step in self.round(&walk, PAGES_AT_ONCE).await {
                (walk, listed) = (step.rest, listed + step.histories.len());
            }
        }
        assert_eq!(listed, self.count);
        (pages / began.elapsed().div_duration_f64(DISTANCE), self.requests.load(Ordering::Relaxed) as f64 / pages)
    }
}

/// Rises with `number`, and is spread over all 64 bits.
fn spread(number: usize, of: usize) -> u64 {
    let gap = u64::MAX / of as u64;
    number as u64 * gap + (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) % gap
}

fn key_of(shape: &str, number: usize, count: usize) -> String {
    match shape {
        "one flat folder" => format!("IMG_{:08}.jpg", number * (10_000_000 / count)),
        "UUIDs" => uuid::Uuid::from_u64_pair(spread(number, count), number as u64).to_string(),
        "dates" => {
            let each = count / 2000;
            let day = jiff::civil::date(2020, 1, 1) + jiff::Span::new().days((number / each) as i64);
            format!("logs/{}/{:016x}.gz", day.strftime("%Y/%m/%d"), spread(number % each, each))
        }
        _ if number < count / 100 => format!("tenants/a{:05x}/{number:08}", spread(number, count / 100) >> 52),
        _ => format!("tenants/large-customer/production/events/{:016x}", spread(number, count)),
    }
}

/// Each shape has 10,000 pages.
async fn is_twenty_times_quicker(page_size: usize) {
    let count = 10_000 * page_size;
    for shape in ["one flat folder", "UUIDs", "dates", "one hot prefix"] {
        let keys = Keys { count, key: &|number| key_of(shape, number, count), page_size, requests: 0.into() };
        let (gain, requests) = keys.gain(vec![String::new()]).await;
        println!("| {shape} | {gain:.1} times a serial listing | {requests:.2} times its requests |");
        assert!(gain >= 20.0 && requests < 1.1, "{shape}");
    }
}

#[tokio::test(start_paused = true)]
async fn keys_of_any_shape_are_listed_in_a_twentieth_of_the_round_trips() {
    is_twenty_times_quicker(10).await;
}

/// `e2e/run bench listing` runs this.
#[tokio::test(start_paused = true)]
#[ignore = "a benchmark"]
async fn listings_of_10_million_keys() {
    is_twenty_times_quicker(1000).await;
}

#[tokio::test(start_paused = true)]
async fn a_thousand_prefixes_do_not_take_turns() {
    let key = &|number: usize| format!("{:03}/{}", number / 5, number % 5);
    let keys = Keys { count: 5000, key, page_size: 1000, requests: 0.into() };
    let (gain, requests) = keys.gain((0..1000).map(|number| format!("{number:03}/")).collect()).await;
    assert_eq!((gain.round(), requests), (31.0, 1.0));
}

/// What befalls a walk after a round, of which only so many pages were dealt with.
#[derive(Clone, Debug)]
enum Then {
    GoesOn,
    Restarts,
    Lends,
    TakesBack,
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 150, ..Default::default() })]

    #[test]
    fn every_key_is_listed_once_through_restarts_and_loans(
        keys in prop::collection::btree_set("[ab][09/é][a-c./]{0,3}[0-9]{0,2}", 0..400),
        prefixes in prop::collection::vec("[ab]?[09/é]?", 1..5),
        events in prop::collection::vec(
            (1_usize..9, prop::sample::select(vec![Then::GoesOn, Then::GoesOn, Then::Restarts, Then::Lends, Then::TakesBack])),
            0..120,
        ),
    ) {
        let (all, prefixes) = (Vec::from_iter(keys), crate::core::lifecycle::outermost(prefixes));
        let keys = Keys { count: all.len(), key: &|number| all[number].clone(), page_size: 3, requests: 0.into() };
        let (mut walk, mut lent, mut listed) = (Walk::new(prefixes.clone()), Vec::new(), Vec::new());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        for (pages, then) in events.into_iter().chain(std::iter::repeat_n((8, Then::TakesBack), 500)) {
            for step in runtime.block_on(keys.round(&walk, 8)).into_iter().take(pages) {
                listed.extend(step.histories.into_iter().map(|history| history.key));
                walk = step.rest;
            }
            match then {
                Then::GoesOn => {}
                Then::Restarts => {
                    let (checkpoint, left) = walk.place(&std::mem::take(&mut lent));
                    walk = Walk::new(prefixes.clone()).resume(checkpoint.as_ref(), &left);
                }
                Then::Lends => lent.extend(walk.give_up(3, |span| !span.holds("a9b"))),
                Then::TakesBack => walk.add(&std::mem::take(&mut lent)),
            }
        }
        listed.sort();
        let wanted = all.iter().filter(|key| prefixes.iter().any(|prefix| key.starts_with(prefix)));
        prop_assert_eq!(listed, wanted.cloned().collect::<Vec<_>>());
    }
}
