//! Pure: shares buckets out evenly among replicas, moving as few as it can.
//!
//! Every replica works this out for itself. Views that differ for a moment cost a failed claim, never two holders.

use std::cmp::Reverse;

#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// The index of the replica that holds it.
    pub holder: Option<usize>,
    /// It is the source of a move. These are evened out on their own, or idle policies would outweigh them.
    pub busy: bool,
}

/// The replica that should hold each bucket; `None` only if there are no replicas.
pub fn assign(buckets: &[Share], replicas: usize) -> Vec<Option<usize>> {
    let mut owners = vec![None; buckets.len()];
    if replicas == 0 {
        return owners;
    }
    let mut totals = vec![0_usize; replicas];
    for busy in [true, false] {
        let group: Vec<_> = (0..buckets.len()).filter(|index| buckets[*index].busy == busy).collect();
        let held = |replica| group.iter().filter(|index| buckets[**index].holder == Some(replica)).count();
        let each = group.len() / replicas;
        // The odd buckets go to those who have least so far, and among them to those who hold one already.
        let mut ranked: Vec<_> = (0..replicas).collect();
        ranked.sort_by_cached_key(|replica| (totals[*replica], Reverse(held(*replica) > each)));
        let mut room = vec![each; replicas];
        for replica in ranked.into_iter().take(group.len() % replicas) {
            room[replica] += 1;
        }
        for (total, room) in totals.iter_mut().zip(&room) {
            *total += room;
        }
        let mut place = |index: usize, wanted: Option<usize>| {
            let wanted = wanted.or_else(|| room.iter().position(|room| *room > 0));
            if let Some(replica) = wanted.filter(|replica| owners[index].is_none() && room[*replica] > 0) {
                room[replica] -= 1;
                owners[index] = Some(replica);
            }
        };
        for &index in group.iter().filter(|index| buckets[**index].holder.is_some()) {
            place(index, buckets[index].holder);
        }
        for &index in &group {
            place(index, None);
        }
    }
    owners
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn settled(buckets: &[Share], replicas: usize) -> Vec<Share> {
        buckets.iter().zip(assign(buckets, replicas)).map(|(bucket, holder)| Share { holder, ..*bucket }).collect()
    }

    #[test]
    fn a_new_replica_gets_its_share_and_nothing_else_moves() {
        let before = settled(&[Share { holder: None, busy: true }; 12], 2);
        let after = assign(&before, 3);
        let moved: Vec<_> =
            before.iter().zip(after).filter(|(old, new)| old.holder != *new).map(|(_, new)| new).collect();
        assert_eq!(moved, [Some(2); 4]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn shares_are_even_and_then_stay_put(
            replicas in 1_usize..6,
            given in prop::collection::vec((prop::option::of(0_usize..6), any::<bool>()), 0..40),
        ) {
            let buckets: Vec<_> =
                given.into_iter().map(|(holder, busy)| Share { holder: holder.map(|at| at % replicas), busy }).collect();
            let after = settled(&buckets, replicas);
            prop_assert!(after.iter().all(|bucket| bucket.holder.is_some()));
            for only_busy in [true, false] {
                let counts = (0..replicas).map(|replica| {
                    after.iter().filter(|bucket| bucket.holder == Some(replica) && (bucket.busy || !only_busy)).count()
                });
                prop_assert!(counts.clone().max().unwrap() - counts.min().unwrap() <= 1);
            }
            prop_assert_eq!(assign(&after, replicas), after.iter().map(|bucket| bucket.holder).collect::<Vec<_>>());
        }
    }
}
