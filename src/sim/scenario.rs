//! Takes the dice, and gives what stays fixed for one run: the stores, the buckets and the weather.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::Sabotage;
use super::check::Cause;
use super::dice::Dice;
use super::world::{BUCKET, REPORTS, Side, World};
use super::{check, clients};
use crate::api::decommission::*;
use crate::api::{Flavor, LocalRef, Span};
use crate::core::history::Versioning;
use crate::store::memory::Defects;
use crate::store::memory::EPOCH;

/// Every run passes this midnight or starts soon after it, so that `days` and `date` rules fall due during it.
pub const MIDNIGHT: Timestamp = EPOCH;
pub const FOLDER_KEY: &str = "dir/";
pub const HIDING_KEY: &str = "b";
pub const NESTED_KEY: &str = "b/x";
pub const RESERVED_KEY: &str = "app.versions/1";
pub const UNVERSIONED_PREFIX: &str = "tmp/";
const KEYS: [&str; 8] = ["a", "a-b", "ab", "b", "logs.txt", "logs/1", "logs/2", "tmp/x"];

/// The chance of each fault in a thousand calls. A run has only some kinds, so that no kind drowns the others.
#[derive(Clone, Copy, Debug)]
pub struct Weather {
    pub errors: u64,
    pub lost: u64,
    pub late: u64,
    pub stalls: u64,
    pub flips: u64,
    pub races: u64,
    pub api_errors: u64,
    /// The longest that a replica's cache is behind the API server, in milliseconds.
    pub cache_lag: u64,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub flavors: [Flavor; 2],
    pub versioning: Versioning,
    pub locks: bool,
    pub replicates: bool,
    pub tiered: bool,
    pub excludes_prefix: bool,
    pub moves: bool,
    pub target_exists: bool,
    pub target_policy: bool,
    /// A mirror tool has filled the target.
    pub mirrored: bool,
    /// A script restores deleted keys while a rule expires their versions.
    pub restores: bool,
    /// People do just what each blocker advises.
    pub obedient: bool,
    pub reports: bool,
    pub verify: Verify,
    pub filers: &'static [&'static str],
    /// The log loses nothing, so policies do without frequent scans.
    pub sound_log: bool,
    pub replicas: usize,
    /// It has many keys and short pages, so that replicas lend each other ranges.
    pub shares: bool,
    /// The retry budget.
    pub attempts: i32,
    pub keys: Vec<&'static str>,
    pub weather: Weather,
}

impl Scenario {
    pub fn draw(dice: &Dice) -> Self {
        use Flavor::*;
        use Versioning::*;
        let flavors = [(); 2].map(|()| dice.pick(&[MinIO, MinIO, MinIO, SeaweedFS, SeaweedFS, Aws, Generic]));
        let versioning = dice.pick(&[Enabled, Enabled, Enabled, Enabled, Unversioned, Unversioned, Suspended]);
        let (minio, versioned) = (flavors[0] == MinIO, versioning == Enabled);
        let shares = dice.percent(15);
        let (locks, moves) = (versioned && dice.percent(25), dice.percent(if shares { 40 } else { 80 }));
        let replicates = minio && versioned && dice.percent(20);
        let filers = if flavors[0] == SeaweedFS { dice.pick(&[&[][..], &["f1"], &["f1", "f2"]]) } else { &[] };
        let target_policy = moves && dice.percent(15);
        let strength = dice.pick(&[1, 1, 3]);
        let rate = |most: u64| if dice.percent(55) { dice.within(1..=most * strength) } else { 0 };
        let mut keys: Vec<_> = KEYS.into_iter().filter(|_| shares || dice.percent(45)).collect();
        keys.push("z");
        keys.extend(dice.percent(10).then_some(NESTED_KEY));
        keys.extend(dice.percent(8).then_some(RESERVED_KEY));
        let mirrored = moves && dice.percent(12);
        Self {
            flavors,
            versioning,
            locks,
            replicates,
            tiered: minio && dice.percent(30),
            excludes_prefix: minio && versioned && !locks && !replicates && dice.percent(15),
            moves,
            target_exists: target_policy || mirrored || dice.percent(40),
            target_policy,
            mirrored,
            restores: versioned && dice.percent(15),
            obedient: dice.percent(50),
            reports: dice.percent(50) && (moves || !shares),
            verify: dice.pick(&[Verify::ReadBack, Verify::ReadBack, Verify::Checksum]),
            filers,
            sound_log: !filers.is_empty() && dice.percent(50),
            replicas: if shares { 3 } else { dice.pick(&[1, 2]) },
            shares,
            attempts: dice.pick(&[30, 30, 30, 2]),
            keys,
            weather: Weather {
                errors: rate(20),
                lost: rate(100),
                late: rate(150),
                stalls: rate(20),
                flips: rate(150),
                races: rate(300),
                api_errors: rate(50),
                cache_lag: dice.pick(&[20, 500, 5000]),
            },
        }
    }

    /// Whether its policies have an archive and an audit log.
    pub fn archives(&self) -> bool {
        self.reports && !self.moves
    }

    pub fn move_spec(&self, dice: &Dice) -> DecommissionSpec {
        let accept = |name| AcceptedFinding { name, bucket: "*".into() };
        let mut spec = DecommissionSpec::between(Side::Source.pool(), Side::Target.pool());
        spec.buckets = vec![MovedBucket { name: BUCKET.into(), target_name: None }];
        spec.stage = dice.pick(&[Stage::Plan, Stage::Copy, Stage::Copy, Stage::Copy, Stage::Cutover, Stage::Drain]);
        spec.catch_up_interval = Span::from_secs(dice.pick(&[10, 30, 60]));
        spec.settle_time = Span::from_secs(dice.pick(&[0, 5, 20]));
        spec.verify = self.verify;
        spec.on_policy_change = dice.pick(&[OnPolicyChange::Block, OnPolicyChange::Restart]);
        spec.accept_findings = vec![accept(FindingName::SourceReplicates), accept(FindingName::UnconditionalDelete)];
        spec.retry_budget.attempts = self.attempts;
        if self.reports {
            let pool_ref = LocalRef { name: REPORTS.into() };
            spec.report = Some(ReportLocation { pool_ref, bucket: REPORTS.into(), prefix: String::new() });
            spec.on_target_change = dice.pick(&[OnTargetChange::Block, OnTargetChange::Accept]);
        }
        spec
    }
}

/// Makes the buckets, and gives the source a week of history.
pub fn furnish(world: &Arc<World>) {
    let World { dice, scenario, .. } = &**world;
    let (source, target) = (world.store(Side::Source), world.store(Side::Target));
    let start = MIDNIGHT - dice.millis(0..=120_000) + Duration::from_secs(20);
    world.reports.make_bucket(REPORTS, Versioning::Unversioned);
    let make = |store: &crate::store::memory::Memory, versioning| match scenario.locks {
        true => store.make_locked_bucket(BUCKET),
        false => store.make_bucket(BUCKET, versioning),
    };
    make(source, Versioning::Unversioned);
    if scenario.target_exists {
        make(target, dice.pick(&[Versioning::Unversioned, Versioning::Enabled, Versioning::Suspended]));
    }
    source.configure(BUCKET, |bucket| {
        bucket.replicates = scenario.replicates;
        bucket.excluded_prefixes.extend(scenario.excludes_prefix.then(|| UNVERSIONED_PREFIX.to_owned()));
    });
    if dice.percent(30) {
        source.set_tags_of(BUCKET, [("team".into(), "storage".into())].into());
    }

    source.change_log(scenario.filers, None);
    if !scenario.filers.is_empty() {
        source.set_lists_every_key(true);
    }
    for (key, flavor) in [(NESTED_KEY, Flavor::MinIO), (RESERVED_KEY, Flavor::SeaweedFS)] {
        if scenario.keys.contains(&key) && scenario.flavors.contains(&flavor) {
            check::disturb(world, key, Cause::OddKey);
        }
    }

    let writes = dice.within(2..=14) + if scenario.shares { 10 } else { 0 };
    let mut ages: Vec<_> = (0..writes).map(|_| dice.within(1..=dice.pick(&[100_000, 600_000_000]))).collect();
    ages.sort_unstable();
    let versioned_from = if scenario.replicates { 0 } else { dice.pick(&[0, 0, 2]) };
    let set_versioning = |versioning| drop(source.configure(BUCKET, |bucket| bucket.versioning = versioning));
    for (done, age) in ages.into_iter().rev().enumerate() {
        source.set_time(start - Duration::from_millis(age));
        if done == versioned_from && scenario.versioning != Versioning::Unversioned {
            set_versioning(Versioning::Enabled);
        }
        if done == 6 && scenario.versioning == Versioning::Suspended {
            set_versioning(Versioning::Suspended);
        }
        clients::write_the_past(world, done == 0, start);
    }
    set_versioning(scenario.versioning);

    source.set_time(start);
    target.set_time(start + SignedDuration::from_millis(dice.pick(&[0, 0, 700, -700, 30_000, -30_000])));
    if scenario.mirrored {
        clients::mirror(world);
    }
    for store in [source, target] {
        store.set_page_size(if scenario.shares { 2 } else { dice.pick(&[2, 5, 1000, 1000]) });
        store.set_concurrency(dice.pick(&[1, 4, 8]));
        store.set_defects(Defects {
            lists_free_versions: Sabotage::CountAFreeVersionAsAMarker.is_on(),
            takes_expired_writes: Sabotage::IgnoreWriteExpiry.is_on(),
        });
        store.set_may_inspect(dice.percent(90));
    }
}
