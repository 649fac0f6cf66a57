//! Tries a store out in a scratch place, so that nothing rests on what kind of store it claims to be.

mod canary;
mod checks;
mod place;

use std::time::Duration;

use jiff::Timestamp;

pub use self::canary::Canary;
use self::checks::Checks;
use self::place::Place;
pub use self::place::is_scratch_bucket;
use super::{Connection, S3};
use crate::api::probe::{Answer, Answers, Probe, Scratch};
use crate::store::dialect::{DeleteConditions, Dialect, WriteConditions};
use crate::store::{Limiter, Limits, Result, rejected, unreachable};

const CHECKS_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Probed {
    pub probe: Probe,
    /// Something that passes kept answers Unknown, so it is worth trying again soon.
    pub was_cut_short: bool,
}

/// An answer that cannot be had stays as it is in `known`. It never fails: the message says what went wrong.
/// If it is dropped midway, a later probe removes what it wrote.
pub async fn probe(connection: Connection, scratch: &Scratch, known: Answers) -> Probed {
    let mut answers = known;
    let failure = run(connection, scratch, &mut answers).await.err();
    let message = failure.as_ref().map(ToString::to_string).unwrap_or_default();
    let probe = Probe { time: Some(Timestamp::now()), message, answers };
    Probed { probe, was_cut_short: failure.is_some_and(|error| error.is_transient()) }
}

async fn run(connection: Connection, scratch: &Scratch, answers: &mut Answers) -> Result<()> {
    if scratch.enabled == Some(false) {
        return Err(rejected("the probe may not write"));
    }
    let store = S3::connect(connection, Limiter::new(Limits::default())).await?;
    let place = Place::open(&store, scratch).await?;
    let checked = tokio::time::timeout(CHECKS_TIMEOUT, Checks::run(&store, &place, answers)).await;
    let checked = checked.unwrap_or_else(|_| Err(unreachable("The probe", "the store is too slow")));
    let cleared = place.clear(&store).await;
    checked.and(cleared)
}

/// A kind of store's dialect, as far as this store has borne it out.
pub fn adapt(mut dialect: Dialect, answers: &Answers) -> Dialect {
    let deletes = [answers.conditional_delete, answers.conditional_marker];
    // A store with no versions has no markers to refuse.
    let tried = &deletes[..if dialect.has_versions { 2 } else { 1 }];
    let are_supported = tried.iter().all(|answer| *answer == Answer::Supported);
    dialect.delete_conditions = match dialect.delete_conditions {
        _ if tried.iter().any(|answer| answer.fails()) => DeleteConditions::Untrusted,
        // Where markers are backdated, they and the shields already spare a racing write.
        _ if are_supported && dialect.identities.is_none() => dialect.trusted_delete_conditions(),
        expected => expected,
    };
    match answers.conditional_put {
        Answer::Differs if dialect.write_conditions == WriteConditions::Standard => {
            dialect.write_conditions = WriteConditions::Ignored;
        }
        Answer::Refused => dialect.write_conditions = WriteConditions::Refused,
        _ => {}
    }
    dialect.repeats_markers &= !answers.repeated_markers.fails();
    dialect.checks_md5 &= !answers.checksums.fails();
    dialect
}

#[cfg(test)]
mod tests {
    use Answer::*;

    use super::*;
    use crate::api::Flavor;
    use crate::store::s3::dialect;

    #[test]
    fn a_delete_condition_counts_only_if_no_answer_speaks_against_it() {
        for (flavor, conditional_delete, conditional_marker, trusted) in [
            (Flavor::SeaweedFS, Unknown, Unknown, true),
            (Flavor::SeaweedFS, Supported, Differs, false),
            (Flavor::Aws, Refused, Unknown, false),
            (Flavor::Generic, Unknown, Unknown, false),
            (Flavor::Generic, Supported, Unknown, false),
            (Flavor::Generic, Supported, Supported, true),
            (Flavor::Garage, Supported, Unknown, true),
            (Flavor::MinIO, Supported, Supported, false),
        ] {
            let answers = Answers { conditional_delete, conditional_marker, ..Answers::default() };
            assert_eq!(adapt(*dialect(flavor), &answers).capabilities().conditional_delete, trusted, "{flavor:?}");
        }
    }

    #[test]
    fn what_a_store_fails_is_not_relied_on() {
        let answers =
            Answers { conditional_put: Differs, repeated_markers: Differs, checksums: Differs, ..Answers::default() };
        let relied_on = |answers| {
            let can = adapt(*dialect(Flavor::Aws), &answers).capabilities();
            [can.conditional_write, can.repeats_markers, can.checks_md5]
        };
        assert_eq!((relied_on(Answers::default()), relied_on(answers)), ([true; 3], [false; 3]));
    }
}
