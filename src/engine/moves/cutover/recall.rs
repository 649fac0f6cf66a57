//! Finds the keys of a page that a rehearsal has verified, and that have not changed since.

use crate::engine::moves::{KeyPair, Route};
use crate::engine::rehearsed::Rehearsed;

/// Positions of keys that are verified and remembered together, and their digest.
type Run = (Vec<usize>, u64);

/// Of the keys that only the target must be asked about. The source's listing then shows every later change.
fn runs(route: &Route<'_>, rehearsed: &Rehearsed, pairs: &[KeyPair]) -> Vec<Run> {
    let is_fit = |at: &usize| {
        let pair @ KeyPair { source, target, .. } = &pairs[*at];
        !pair.exact
            && (&source.doubt, &target.doubt) == (&None, &None)
            && source.unread_versions().next().is_none()
            && target.unread_versions().next().is_some()
            && pair.has_same_shape()
            && !rehearsed.is_touched(pair.key())
    };
    let Route { task, terms, target, .. } = route;
    let verified_under =
        (&task.context.subject.uid, &terms.move_id, &terms.accepted, terms.types_drift, target.object_lock);
    let fit: Vec<_> = (0..pairs.len()).filter(is_fit).collect();
    let with_digest = |run: &[usize]| {
        let listed = run.iter().map(|at| &pairs[*at]).map(|it| (it.key(), &it.source.entries, &it.target.entries));
        (run.to_vec(), rehearsed.digest((verified_under, listed.collect::<Vec<_>>())))
    };
    fit.split_inclusive(|at| rehearsed.ends_run(pairs[*at].key())).map(with_digest).collect()
}

/// For each key, whether it is on both sides just as it was when its copies were verified; and the runs that are not.
pub fn recall(route: &Route<'_>, pairs: &[KeyPair]) -> (Vec<bool>, Vec<Run>) {
    let (mut rehearsed, mut is_verified) = (route.task.context.common.rehearsed.lock(), vec![false; pairs.len()]);
    let mut runs = runs(route, &rehearsed, pairs);
    let recalled = runs.extract_if(.., |(_, digest)| rehearsed.recalls(*digest));
    recalled.flat_map(|(run, _)| run).for_each(|at| is_verified[at] = true);
    (is_verified, runs)
}
