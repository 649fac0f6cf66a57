use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Each bucket is named after its pool and place, unless a test renames it.
fn pools(given: &[(u64, &[u64])]) -> Vec<Pool> {
    let pool = |(index, (capacity, sizes)): (usize, &(u64, &[u64]))| {
        let bucket =
            |(place, bytes): (usize, &u64)| Bucket { name: format!("{index}-{place}"), bytes: *bytes, movable: true };
        Pool { capacity: *capacity, buckets: sizes.iter().enumerate().map(bucket).collect() }
    };
    given.iter().enumerate().map(pool).collect()
}

fn moved(plan: &Plan) -> Vec<u64> {
    plan.moves.iter().map(|one| one.bytes).collect()
}

fn outside(pools: &[Pool], tolerance: u32, used: &[u64]) -> i128 {
    bands(pools, tolerance).iter().zip(used).map(|(band, used)| band.outside(*used)).sum()
}

#[test]
fn moves_the_fewest_bytes_that_reach_the_tolerance() {
    let given = pools(&[(100, &[40, 32, 6, 4]), (100, &[10])]);
    let plan = plan(&given, 5);
    assert_eq!((moved(&plan), plan.used, plan.within_tolerance), (vec![32], vec![50, 42], true));
}

#[test]
fn shares_follow_capacity() {
    let given = pools(&[(100, &[20, 20, 20, 20]), (300, &[])]);
    assert_eq!(plan(&given, 1).used, [20, 60]);
}

#[test]
fn a_bucket_that_would_only_swap_the_pools_places_stays() {
    let given = pools(&[(100, &[80, 1]), (100, &[])]);
    let plan = plan(&given, 5);
    assert_eq!((moved(&plan), plan.within_tolerance), (vec![1], false));
}

#[test]
fn a_bucket_with_a_namesake_on_the_other_pool_stays_and_is_named() {
    let mut given = pools(&[(100, &[40, 41]), (100, &[0])]);
    given[1].buckets[0].name = "0-0".into();
    let plan = plan(&given, 5);
    assert_eq!((moved(&plan), plan.name_taken), (vec![41], vec![(0, "0-0")]));
}

#[test]
fn a_crowd_of_small_buckets_does_not_use_up_the_moves() {
    let sizes: Vec<_> = [1; 3000].into_iter().chain([50_000, 50_000]).collect();
    let given = pools(&[(200_000, &sizes), (200_000, &[])]);
    let plan = plan(&given, 5);
    assert_eq!((moved(&plan), plan.within_tolerance), (vec![50_000], true));
}

#[test]
fn the_largest_sizes_do_not_overflow() {
    let given = pools(&[(u64::MAX, &[u64::MAX / 2, u64::MAX / 2, 9]), (u64::MAX, &[])]);
    assert_eq!(moved(&plan(&given, 5)), [u64::MAX / 2]);
}

fn any_pools() -> impl Strategy<Value = Vec<Pool>> {
    let buckets = prop::collection::btree_map(0_u8..24, (0_u64..300, prop::bool::weighted(0.8)), 0..10);
    let pool = (100_u64..3000, buckets).prop_map(|(capacity, buckets)| Pool {
        capacity,
        buckets: buckets
            .into_iter()
            .map(|(name, (bytes, movable))| Bucket { name: name.to_string(), bytes, movable })
            .collect(),
    });
    prop::collection::vec(pool, 2..5)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_move_can_be_made_in_any_order(pools in any_pools(), tolerance in 0_u32..20) {
        let (plan, mut after) = (plan(&pools, tolerance), pools.clone());
        for one in &plan.moves {
            let place = after[one.from].buckets.iter().position(|bucket| bucket.name == one.bucket).unwrap();
            let bucket = after[one.from].buckets.remove(place);
            prop_assert!(bucket.movable && bucket.bytes == one.bytes);
            prop_assert!(plan.moves.iter().all(|other| other.from != one.to));
            prop_assert!(after[one.to].buckets.iter().all(|other| other.name != one.bucket));
            after[one.to].buckets.push(bucket);
            prop_assert!(after[one.to].used() <= after[one.to].capacity);
        }
        prop_assert_eq!(plan.used, after.iter().map(Pool::used).collect::<Vec<_>>());
    }

    #[test]
    fn no_move_can_be_spared(pools in any_pools(), tolerance in 0_u32..20) {
        let plan = plan(&pools, tolerance);
        for one in &plan.moves {
            let mut without = plan.used.clone();
            without[one.from] += one.bytes;
            without[one.to] -= one.bytes;
            prop_assert!(outside(&pools, tolerance, &without) > outside(&pools, tolerance, &plan.used));
        }
    }

    #[test]
    fn within_tolerance_is_true_of_the_percentages(pools in any_pools(), tolerance in 0_u32..20) {
        let plan = plan(&pools, tolerance);
        let level = plan.used.iter().sum::<u64>() as f64 / pools.iter().map(|pool| pool.capacity).sum::<u64>() as f64;
        let excess = pools.iter().zip(&plan.used).map(|(pool, used)| {
            (*used as f64 - level * pool.capacity as f64).abs() - f64::from(tolerance) * pool.capacity as f64 / 100.0
        });
        // Bands are rounded to whole bytes.
        let excess = excess.fold(f64::MIN, f64::max);
        let agrees = if plan.within_tolerance { excess < 1.0 } else { excess > -1.0 };
        prop_assert!(agrees);
    }

    #[test]
    fn two_pools_get_at_most_twice_the_bytes_of_the_best_plan(
        sizes in prop::collection::vec(1_u64..200, 1..11),
        tolerance in 2_u32..10,
    ) {
        let given = pools(&[(2000, &sizes), (2000, &[])]);
        let total: u64 = sizes.iter().sum();
        let subsets = (0..1_u32 << sizes.len())
            .map(|chosen| (0..sizes.len()).filter(|place| chosen >> place & 1 == 1).map(|place| sizes[place]).sum::<u64>());
        let plan = plan(&given, tolerance);
        if let Some(best) = subsets.filter(|bytes| outside(&given, tolerance, &[total - bytes, *bytes]) == 0).min() {
            prop_assert!(plan.within_tolerance);
            prop_assert!(moved(&plan).iter().sum::<u64>() <= 2 * best);
        }
    }
}
