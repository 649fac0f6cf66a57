//! Gives a move's buckets their entries in status, and marks those that nobody had in view when the stage was set.

use jiff::Timestamp;

use crate::api::decommission::{BucketStatus, DecommissionSpec, DecommissionStatus, MAX_BUCKETS, Stage};
use crate::api::reason::Reason;
use crate::core::migration::claim::{Claim, Side, State as ClaimState};
use crate::engine::control::{Health, State};
use crate::operator::conditions;
use crate::store::{self, Store};

/// The condition that remembers the first listing, which may have found nothing.
const LISTED: &str = "BucketsListed";

pub fn was_listed(status: &DecommissionStatus) -> bool {
    !status.buckets.is_empty() || status.conditions.iter().any(|condition| condition.type_ == LISTED)
}

pub fn enrol_named(spec: &DecommissionSpec, status: &mut DecommissionStatus) {
    for bucket in &spec.buckets {
        add(status, BucketStatus::new(&bucket.name, bucket.target()));
    }
}

/// `found` is a listing of the source pool, and `held_back` those of it that are late even in a first listing.
pub fn enrol_found(spec: &DecommissionSpec, status: &mut DecommissionStatus, found: &[String], held_back: &[String]) {
    let was_listed = was_listed(status);
    for name in found {
        let found_late = spec.stage >= Stage::Cutover && (was_listed || held_back.contains(name));
        add(status, BucketStatus { found_late, ..BucketStatus::new(name, name) });
    }
    let message = "A bucket that is found from now on, at stage Cutover or Drain, is only copied until it is accepted.";
    let (health, generation) =
        (Health::new(State::Ready, Reason::BucketsListed, message), status.observed_generation.max(0));
    conditions::set(&mut status.conditions, LISTED, true, &health, generation, Timestamp::now());
}

/// Past the limit there is room for one more, which gets no task and so keeps the move from completing.
fn add(status: &mut DecommissionStatus, new: BucketStatus) {
    if status.buckets.len() <= MAX_BUCKETS && status.buckets.iter().all(|entry| entry.name != new.name) {
        status.buckets.push(new);
    }
}

/// For a move that was made anew or restored, and has lost its status: the buckets that it had left in Copy when
/// others were cut over. They may have been waiting to be accepted.
pub async fn held_back(source: &dyn Store, names: &[String]) -> store::Result<Vec<String>> {
    let (mut copying, mut any_cut_over) = (Vec::new(), false);
    for name in names.iter().take(MAX_BUCKETS) {
        let tags = match source.bucket_tags(name).await {
            Err(error) if error.is_transient() => return Err(error),
            tags => tags.unwrap_or_default(),
        };
        match Claim::read(&tags).ok().flatten().filter(|claim| claim.side == Side::Source) {
            Some(claim) if claim.state == ClaimState::Copying => copying.push(name.clone()),
            Some(_) => any_cut_over = true,
            None => {}
        }
    }
    Ok(if any_cut_over { copying } else { Vec::new() })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The buckets that are late after these listings, each at its stage.
    fn late(listings: &[(Stage, &str)]) -> Vec<String> {
        let mut status = DecommissionStatus::default();
        for &(stage, names) in listings {
            let spec = DecommissionSpec { stage, all_buckets: true, ..DecommissionSpec::between("old", "new") };
            enrol_found(&spec, &mut status, &names.split_whitespace().map(Into::into).collect::<Vec<_>>(), &[]);
        }
        status.buckets.into_iter().filter(|entry| entry.found_late).map(|entry| entry.name).collect()
    }

    #[test]
    fn a_bucket_is_late_if_a_later_listing_finds_it_once_cutover_is_asked_for() {
        use Stage::{Copy, Cutover, Drain, Plan};
        assert_eq!(late(&[(Drain, "a"), (Drain, "a b")]), ["b"]);
        assert_eq!(late(&[(Plan, "a"), (Copy, "a b"), (Cutover, "a b c"), (Copy, "a b c")]), ["c"]);
        assert_eq!(late(&[(Drain, ""), (Drain, "a")]), ["a"]);
    }
}
