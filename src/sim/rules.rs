//! Policies as the simulation means them. The product gets them as a spec; the oracle reads them as they are.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::check::safekeeping::KEEP_FOR_MINUTES;
use super::dice::Dice;
use super::scenario::Scenario;
use super::world::{BUCKET, REPORTS, Side};
use crate::api::policy::PolicySpec;

/// The tag that filters look for, and the one that exclusions look for.
pub const FILTER_TAG: &str = "scratch";
pub const SPARE_TAG: &str = "keep";
pub const SPARED_FOLDER: &str = "logs/";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Age {
    Days(i64),
    Seconds(i64),
    Date(Timestamp),
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Current { keep_newest: usize },
    AllVersions,
    Noncurrent { keep: usize },
    LoneMarker,
    UnderMarker,
    Uploads,
    SizeLimit { bytes: u64 },
    Thinning(Unit, Keep),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Objects,
    Versions,
    Folders,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keep {
    pub last: usize,
    pub hourly: usize,
    pub daily: usize,
}

impl Kind {
    /// Whether it hides or deletes a current version for the newer ones of other keys, which it reads again first.
    pub fn ranks_objects(self) -> bool {
        matches!(self, Self::Current { keep_newest: 1.. } | Self::Thinning(Unit::Objects | Unit::Folders, _))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    pub kind: Kind,
    pub age: Age,
    pub prefix: &'static str,
    pub tagged: bool,
    pub larger_than: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Policy {
    pub side: Side,
    /// Each with whether it is enabled.
    pub rules: Vec<(Rule, bool)>,
    pub dry_run: bool,
    pub suspend: bool,
    pub allow_unconditional: bool,
    pub spares_folder: bool,
    pub spares_tag: bool,
    pub guard: Option<usize>,
}

impl Rule {
    pub const NONCURRENT: Self = Self {
        kind: Kind::Noncurrent { keep: 0 },
        age: Age::Seconds(30),
        prefix: "",
        tagged: false,
        larger_than: None,
    };

    pub fn draw(dice: &Dice, midnight: Timestamp) -> Self {
        let kind = match dice.below(16) {
            0..=2 => Kind::Current { keep_newest: 0 },
            3 => Kind::Current { keep_newest: dice.pick(&[1, 2]) },
            4 => Kind::AllVersions,
            5..=8 => Kind::Noncurrent { keep: dice.pick(&[0, 0, 1, 2]) },
            9 => Kind::LoneMarker,
            10 => Kind::UnderMarker,
            11 => Kind::Uploads,
            12 | 13 => Kind::SizeLimit { bytes: dice.pick(&[10, 30, 60]) },
            _ => {
                let (last, hourly, daily) = dice.pick(&[(1, 0, 0), (2, 0, 0), (0, 1, 0), (0, 0, 2), (1, 2, 3)]);
                Kind::Thinning(dice.pick(&[Unit::Objects, Unit::Versions, Unit::Folders]), Keep { last, hourly, daily })
            }
        };
        let age = match (kind, dice.below(6)) {
            (Kind::LoneMarker, _) | (Kind::Noncurrent { keep: 1.. }, 0 | 1) => Age::Any,
            (Kind::SizeLimit { .. } | Kind::Thinning(Unit::Objects | Unit::Versions, _), 0..=3) => Age::Any,
            (Kind::SizeLimit { .. } | Kind::Thinning(..), _) => Age::Seconds(dice.pick(&[30, 60])),
            (Kind::Current { .. }, 0) => Age::Date(midnight),
            (_, 0..=2) => Age::Days(dice.pick(&[1, 2, 4])),
            _ => Age::Seconds(dice.pick(&[30, 60, 120, 3600])),
        };
        let by_prefix_alone =
            matches!(kind, Kind::LoneMarker | Kind::UnderMarker | Kind::Uploads | Kind::Thinning(Unit::Folders, _));
        Self {
            kind,
            age,
            // Only the top level has folders.
            prefix: if matches!(kind, Kind::Thinning(Unit::Folders, _)) {
                ""
            } else {
                dice.pick(&["", "", "", "a", "logs/"])
            },
            tagged: !by_prefix_alone && dice.percent(25),
            larger_than: (!by_prefix_alone && dice.percent(15)).then(|| dice.pick(&[0, 12])),
        }
    }

    fn to_json(self, number: usize, enabled: bool) -> Value {
        let (name, days) = match self.kind {
            Kind::Current { .. } | Kind::AllVersions | Kind::LoneMarker => ("expiration", "days"),
            Kind::Noncurrent { .. } => ("noncurrentVersionExpiration", "noncurrentDays"),
            Kind::UnderMarker => ("deleteMarkerExpiration", "days"),
            Kind::Uploads => ("abortIncompleteMultipartUpload", "daysAfterInitiation"),
            Kind::SizeLimit { .. } => ("sizeLimit", ""),
            Kind::Thinning(..) => ("thinning", ""),
        };
        let mut action = match self.age {
            Age::Days(count) => json!({days: count}),
            Age::Seconds(count) if days.is_empty() => json!({"minAge": format!("{count}s")}),
            Age::Seconds(count) => json!({"after": format!("{count}s")}),
            Age::Date(date) => json!({"date": date}),
            Age::Any => json!({}),
        };
        match self.kind {
            Kind::Current { keep_newest: count @ 1.. } => action["keepNewestObjects"] = count.into(),
            Kind::Noncurrent { keep: count @ 1.. } => action["newerNoncurrentVersions"] = count.into(),
            Kind::AllVersions => action["allVersions"] = true.into(),
            Kind::LoneMarker => action["expiredObjectDeleteMarker"] = true.into(),
            Kind::SizeLimit { bytes } => action["maxSize"] = bytes.into(),
            Kind::Thinning(unit, Keep { last, hourly, daily }) => {
                action["unit"] = format!("{unit:?}").into();
                for (field, count) in [("keepLast", last), ("keepHourly", hourly), ("keepDaily", daily)] {
                    action[field] = (count > 0).then_some(count).into();
                }
            }
            _ => {}
        }
        let tags = self.tagged.then(|| json!({FILTER_TAG: "yes"}));
        json!({
            "id": format!("rule-{number}"),
            "status": if enabled { "Enabled" } else { "Disabled" },
            "filter": {"prefix": self.prefix, "tags": tags, "objectSizeGreaterThan": self.larger_than},
            name: action,
        })
    }
}

impl Policy {
    pub fn draw(dice: &Dice, side: Side, midnight: Timestamp) -> Self {
        Self {
            side,
            rules: (0..dice.within(1..=3)).map(|_| (Rule::draw(dice, midnight), dice.percent(92))).collect(),
            dry_run: dice.percent(5),
            suspend: dice.percent(3),
            allow_unconditional: dice.percent(50),
            spares_folder: dice.percent(15),
            spares_tag: dice.percent(20),
            guard: dice.percent(20).then(|| dice.pick(&[1, 2])),
        }
    }

    pub fn edited(&self, dice: &Dice, midnight: Timestamp) -> Self {
        let mut policy = self.clone();
        let at = dice.below(policy.rules.len() as u64) as usize;
        match dice.below(10) {
            0 | 1 => policy.rules[at].1 ^= true,
            2 => policy.dry_run ^= true,
            3 => policy.suspend ^= true,
            4 => policy.spares_folder ^= true,
            5 => policy.spares_tag ^= true,
            6 => policy.rules.push((Rule::draw(dice, midnight), true)),
            _ => policy.rules[at] = (Rule::draw(dice, midnight), true),
        }
        policy
    }

    /// The rules that may delete.
    pub fn acting(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(|(_, enabled)| *enabled && !self.dry_run && !self.suspend).map(|(rule, _)| rule)
    }

    pub fn spec(&self, scenario: &Scenario) -> PolicySpec {
        // The log serves neither dates nor keys that drop out of the newest.
        let needs_scans = |rule: &Rule| {
            rule.kind.ranks_objects()
                || matches!((rule.kind, rule.age), (Kind::SizeLimit { .. }, _) | (_, Age::Date(_)))
        };
        let scans =
            !scenario.sound_log || self.side == Side::Target || self.rules.iter().any(|(rule, _)| needs_scans(rule));
        let rules = self.rules.iter().enumerate().map(|(number, (rule, enabled))| rule.to_json(number, *enabled));
        let folder = self.spares_folder.then(|| json!({"glob": format!("{SPARED_FOLDER}**")}));
        let tag = self.spares_tag.then(|| json!({"tags": {SPARE_TAG: "yes"}}));
        let place = scenario.archives().then(|| json!({"poolRef": {"name": REPORTS}, "bucket": REPORTS}));
        let mut archive = place.clone();
        if let Some(archive) = archive.as_mut().filter(|_| scenario.obedient) {
            archive["keepFor"] = format!("{KEEP_FOR_MINUTES}m").into();
        }
        let spec = json!({
            "poolRef": {"name": self.side.pool()},
            "bucket": BUCKET,
            "dryRun": self.dry_run,
            "suspend": self.suspend,
            "allowUnconditionalDelete": self.allow_unconditional,
            "scanInterval": scans.then_some("5m"),
            "retryBudget": {"attempts": scenario.attempts},
            "guard": {"maxVersions": self.guard.unwrap_or(100_000)},
            "exclude": folder.into_iter().chain(tag).collect::<Vec<_>>(),
            "archive": archive,
            "auditLog": place,
            "rules": rules.collect::<Vec<_>>(),
        });
        serde_json::from_value(spec).expect("the spec is well formed")
    }
}
