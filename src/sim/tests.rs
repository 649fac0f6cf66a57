//! Runs seeds. `SLUICE_SIM_SEED=N` replays one; `SLUICE_SIM_SEEDS=A..B` picks the range.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::check::{Promise, Violation};
use super::dice::Dice;
use super::sabotage::Sabotage;
use super::scenario::Scenario;
use super::world::{Counts, Detail};
use super::{Run, run};
use crate::api::Flavor;
use crate::core::history::Versioning;

const DEFAULT_SEEDS: Range<u64> = 0..2000;
/// A run of many seeds stops once this many have failed, unless `SLUICE_SIM_FAILURES` says otherwise.
const MAX_FAILURES: usize = 30;
const TRACE_TAIL: usize = 150;

pub fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} cannot be {text:?}")))
}

pub fn chosen_seeds(usual: Range<u64>) -> Range<u64> {
    let Some(text) = setting::<String>("SLUICE_SIM_SEEDS") else { return usual };
    let range = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range.expect("SLUICE_SIM_SEEDS is a range, such as 0..200000")
}

fn run_all(seeds: Range<u64>, run: fn(u64, Detail) -> Run) -> (Counts, Vec<(u64, Violation)>) {
    let threads =
        setting("SLUICE_SIM_THREADS").unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    let (next, found) = (AtomicU64::new(seeds.start), Mutex::new((Counts::new(), Vec::new())));
    let work = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|seed| *seed < seeds.end)
        {
            let run = run(seed, Detail::Nothing);
            let (counts, failures) = &mut *found.lock();
            for (name, count) in run.counts.into_iter().chain([("seeds", 1)]) {
                *counts.entry(name).or_default() += count;
            }
            if let Some(violation) = run.violation {
                eprintln!("seed {seed}: {violation}");
                failures.push((seed, violation));
            }
            if failures.len() >= setting("SLUICE_SIM_FAILURES").unwrap_or(MAX_FAILURES) {
                return;
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    found.into_inner()
}

#[test]
fn every_seed_keeps_the_promises() {
    run_seeds(DEFAULT_SEEDS, run, "every_seed_keeps");
}

/// `test` is the filter that replays one.
pub fn run_seeds(usual: Range<u64>, run: fn(u64, Detail) -> Run, test: &str) {
    if let Some(seed) = setting("SLUICE_SIM_SEED") {
        let run =
            run(seed, if std::env::var_os("SLUICE_SIM_CALLS").is_some() { Detail::Calls } else { Detail::Events });
        println!("{}", run.trace.join("\n"));
        return assert_eq!(run.violation, None);
    }
    let (counts, failures) = run_all(chosen_seeds(usual), run);
    let faults: u64 = counts.iter().filter(|(name, _)| name.starts_with("fault")).map(|(_, count)| count).sum();
    counts.iter().chain([(&"faults in all", &faults)]).for_each(|(name, count)| println!("{count:>10} {name}"));
    if let Some((seed, violation)) = failures.iter().min_by_key(|(seed, _)| seed) {
        let trace = run(*seed, Detail::Events).trace;
        panic!(
            "{}\n\n{} seeds failed. Seed {seed}: {violation}\nReplay it with: SLUICE_SIM_SEED={seed} cargo test {test} -- --nocapture",
            trace[trace.len().saturating_sub(TRACE_TAIL)..].join("\n"),
            failures.len(),
        );
    }
}

#[test]
fn helpers_copy_drain_and_expire() {
    let mut unseen = vec!["helpers' writes in Copy", "helpers' removals in Drain", "helpers' writes for a policy"];
    for seed in DEFAULT_SEEDS.filter(|seed| Scenario::draw(&Dice::new(*seed)).shares) {
        let counts = run(seed, Detail::Nothing).counts;
        unseen.retain(|name| !counts.contains_key(name));
        if unseen.is_empty() {
            return;
        }
    }
    panic!("no seed has {unseen:?}");
}

#[test]
fn a_seed_gives_the_same_trace_every_time() {
    replays(run);
}

pub fn replays(run: fn(u64, Detail) -> Run) {
    for seed in 0..25 {
        let [first, second] = [(); 2].map(|()| run(seed, Detail::Calls));
        assert!(first.trace.len() > 20);
        assert_eq!(first.trace.iter().zip(&second.trace).find(|(one, other)| one != other), None, "seed {seed}");
        assert_eq!((&first.counts, &second.counts), (&run(seed, Detail::Nothing).counts, &first.counts), "seed {seed}");
    }
}

/// Some seed must pass as it is, and break this promise in these words once it is sabotaged.
/// Only the seeds whose scenario can show it are run.
fn is_caught_as(sabotage: Sabotage, promise: Promise, words: &str, can_show: fn(&Scenario) -> bool) {
    let seeds = (0..).filter(|seed| can_show(&Scenario::draw(&Dice::new(*seed))));
    let caught = seeds.take(DEFAULT_SEEDS.count()).find_map(|seed| {
        let violation = sabotage.during(|| run(seed, Detail::Nothing)).violation?;
        (violation.promise == promise
            && violation.what.contains(words)
            && run(seed, Detail::Nothing).violation.is_none())
        .then_some((seed, violation))
    });
    let (seed, violation) = caught.unwrap_or_else(|| panic!("no seed shows that {sabotage:?} breaks {promise:?}"));
    println!("{sabotage:?} is caught by seed {seed}: {violation}");
}

#[test]
fn catches_a_free_version_counted_as_a_marker() {
    is_caught_as(Sabotage::CountAFreeVersionAsAMarker, Promise::OnlyWhatIsDue, "", |it| it.tiered && it.restores);
}

#[test]
fn catches_the_loss_of_a_restored_version() {
    is_caught_as(Sabotage::PutNothingBack, Promise::ReadsDoNotChange, "restored and read", |it| {
        it.restores && !it.moves && it.flavors[0] != Flavor::MinIO
    });
}

#[test]
fn catches_a_blocker_for_a_clients_delete() {
    is_caught_as(Sabotage::LoseTheRecord, Promise::Finishes, "TargetConflict", |it| {
        it.moves && !it.reports && it.weather.races > 100
    });
}

#[test]
fn catches_a_rewrite_taken_for_a_copy() {
    is_caught_as(Sabotage::ReuseTheEtag, Promise::Finishes, "VerificationFailed", |it| {
        it.moves && it.versioning == Versioning::Unversioned && it.weather.races > 100
    });
}

#[test]
fn catches_a_write_that_lands_after_cutover() {
    is_caught_as(Sabotage::IgnoreWriteExpiry, Promise::ReadsDoNotChange, "the target is the clients'", |it| {
        it.moves && it.restores && it.flavors[1] == Flavor::Generic
    });
}
