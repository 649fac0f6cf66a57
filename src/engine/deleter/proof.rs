//! Every ground on which something may be destroyed. Each is a type that only its own check can make.

use jiff::{SignedDuration, Timestamp};

use crate::api::decommission::Verify;
use crate::core::history::{Entry, History, Upload};
use crate::core::lifecycle::{Action, Op, Policy, UploadVerdict, is_shield_id};
use crate::core::migration::drain::TICK;
use crate::core::migration::pairing::Pairing;
use crate::core::undo::{Plan, Step};
use crate::engine::bytes::{ReadError, VersionBytes, same_bytes};
use crate::store::{Hiding, Removal, Replica};

/// What we know of a store's clock lags by up to this.
const CLOCK_LAG: SignedDuration = SignedDuration::from_secs(2);

/// The trait cannot be named outside the deleter, so this file has all the proofs that there are.
pub trait Proof: Sync {
    fn warrant(&self) -> &Warrant;
}

/// A request, and what its audit line says beside the key.
#[derive(Clone, Debug)]
pub struct Warrant {
    pub(super) audit: &'static str,
    pub(super) request: Request,
    pub(super) size: Option<u64>,
    pub(super) rule_id: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) enum Request {
    Remove(Removal, Replica),
    /// With the id of the version that is hidden.
    Hide(Hiding, String),
    Abort(Upload),
    /// Has the store itself enforce these `Rule` elements.
    Arm(String),
}

impl Request {
    /// Whether one call to the store can take both.
    pub(super) fn goes_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Remove(_, one), Self::Remove(_, other)) => one == other,
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

impl Warrant {
    fn remove(audit: &'static str, key: &str, entry: &Entry, replica: Replica) -> Self {
        let removal = Removal { key: key.to_owned(), id: entry.id.clone(), etag: entry.etag.clone() };
        Self { audit, request: Request::Remove(removal, replica), size: Some(entry.size), rule_id: None }
    }

    /// `now` is the store's time before the key was read.
    fn hide(key: &str, version: &Entry, now: Timestamp) -> Self {
        // A marker would win a tie with a write of the same millisecond.
        let before = now.checked_sub(TICK).unwrap_or(now);
        let time = before.max(version.time.checked_add(TICK).unwrap_or(Timestamp::MAX));
        let request =
            Request::Hide(Hiding { key: key.to_owned(), etag: version.etag.clone(), time }, version.id.clone());
        Self { audit: "AddMarker", request, size: Some(version.size), rule_id: None }
    }

    fn abort(upload: &Upload) -> Self {
        Self { audit: "AbortUpload", request: Request::Abort(upload.clone()), size: None, rule_id: None }
    }
}

/// A rule takes it, as judged on the live key.
#[derive(Clone, Debug)]
pub struct Due(Warrant);

impl Due {
    /// One for each entry of an action, which only the evaluator can make. `now` is the store's time before `history` was read.
    pub fn entries<'a>(history: &'a History, action: &'a Action, now: Timestamp) -> impl Iterator<Item = Self> + 'a {
        history.entries[action.entries.clone()].iter().map(move |entry| {
            let remove = |audit| Warrant::remove(audit, &history.key, entry, Replica::Follows);
            let warrant = match action.op {
                Op::DeleteVersion => remove("DeleteVersion"),
                Op::DeleteObject => remove("DeleteObject"),
                Op::DeleteAllVersions => remove("DeleteAllVersions"),
                Op::AddMarker { .. } => Warrant::hide(&history.key, entry, now),
            };
            Self(Warrant { rule_id: Some(action.rule.rule_id.clone()), ..warrant })
        })
    }

    pub fn upload(policy: &Policy, upload: &Upload, now: Timestamp) -> Option<Self> {
        let UploadVerdict::AbortUpload { rule, .. } = policy.evaluate_upload(upload, now) else { return None };
        Some(Self(Warrant { rule_id: Some(rule.rule_id.clone()), ..Warrant::abort(upload) }))
    }
}

/// What is known of a source entry with no copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    /// Cutover verified its copy.
    Verified,
    /// It is older than cutover, and no record says whether Cutover saw it.
    Unrecorded,
    /// It is a marker that a rule of the source's put above a locked version.
    Ruled,
    /// Cutover never saw it, or its copy was damaged.
    Late,
}

/// A move's source entry whose removal loses nothing.
#[derive(Clone, Debug)]
pub struct Verified {
    warrant: Warrant,
    entry: Entry,
    has_copy: bool,
}

impl Verified {
    fn new(key: &str, entry: &Entry, has_copy: bool) -> Self {
        let warrant = Warrant::remove("RemoveFromSource", key, entry, Replica::Spared);
        Self { warrant, entry: entry.clone(), has_copy }
    }

    /// `None` unless both are markers, or versions with the same bytes. The attributes of versions must have been read.
    pub async fn by(
        original: VersionBytes<'_>,
        copy: VersionBytes<'_>,
        how: Verify,
    ) -> Result<Option<Self>, ReadError> {
        let is_same = match (original.version.is_marker(), copy.version.is_marker()) {
            (false, false) => same_bytes(original, copy, how).await?,
            (ours, theirs) => ours == theirs,
        };
        Ok(is_same.then(|| Self::new(original.key, original.version, true)))
    }

    /// For an entry with no copy. `counted`: a whole pass has counted the missing copies, and found no cause to ask.
    /// `accepted`: a person lets those go that no record tells of.
    pub fn absent(key: &str, entry: &Entry, absence: Absence, counted: bool, accepted: bool) -> Option<Self> {
        let goes = match absence {
            Absence::Ruled => true,
            Absence::Verified => counted,
            Absence::Unrecorded => counted && accepted,
            Absence::Late => false,
        };
        goes.then(|| Self::new(key, entry, false))
    }

    pub fn entry(&self) -> &Entry {
        &self.entry
    }

    pub fn has_copy(&self) -> bool {
        self.has_copy
    }
}

/// What a move has put on the side that is not the clients', has adopted there, or has handed over from there.
pub struct OwnCopy(Warrant);

impl OwnCopy {
    /// `None` for a version that is anyone else's.
    pub fn at(pairing: &Pairing<'_>, position: usize) -> Option<Self> {
        let (key, held) = (&pairing.target.key, &pairing.target.entries[position]);
        let is_known = pairing.mirrored.contains(&position) || pairing.originals.contains(&position);
        let is_ours = held.is_marker() || pairing.terms.stamp(key, held).is_some() || is_known;
        let audit = if pairing.terms.is_reversed() { "RemoveFromSource" } else { "RemoveFromTarget" };
        is_ours.then(|| Self(Warrant::remove(audit, key, held, Replica::Follows)))
    }

    /// A copy that an archive has just stored without its encryption, and whose version therefore stays.
    pub fn in_clear(key: &str, copy: &Entry) -> Self {
        Self(Warrant::remove("RemoveFromTarget", key, copy, Replica::Follows))
    }

    /// An upload that Sluice began. Its parts are only copies of what the source holds.
    pub fn upload(upload: &Upload) -> Self {
        Self(Warrant::abort(upload))
    }
}

/// An upload to a move's source that began before its writers were stopped, and so will never be completed.
pub struct Abandoned(Warrant);

impl Abandoned {
    /// An upload that the store cannot date has no part yet, so it holds no data.
    pub fn upload(upload: &Upload, cutover: Option<Timestamp>) -> Option<Self> {
        let latest = cutover.and_then(|time| time.checked_add(CLOCK_LAG).ok());
        (upload.initiated <= latest).then(|| Self(Warrant::abort(upload)))
    }
}

/// The lifecycle rules that a move's source enforced itself, for a target that holds the same data.
pub struct SourceRules(Warrant);

impl SourceRules {
    pub fn of(rules: String) -> Option<Self> {
        (!rules.is_empty()).then_some(Self(Warrant {
            audit: "PutLifecycle",
            request: Request::Arm(rules),
            size: None,
            rule_id: None,
        }))
    }
}

/// A marker that a restore adds or removes. No version goes with it.
pub struct Undoing(Warrant);

impl Undoing {
    /// For that step of a plan, which only a timeline can make.
    pub fn of(key: &str, plan: &Plan, step: usize, now: Timestamp) -> Option<Self> {
        match plan.steps().get(step)? {
            Step::RemoveMarker(marker) => Some(Self(Warrant::remove("RemoveMarker", key, marker, Replica::Follows))),
            Step::AddMarker(version) => Some(Self(Warrant::hide(key, version, now))),
            Step::Add(_) => None,
        }
    }
}

/// A marker that expiry put above a version while it removed that version.
pub struct Shield(Removal);

impl Shield {
    pub fn of(key: &str, id: &str) -> Option<Self> {
        is_shield_id(id).then(|| Self(Removal { key: key.to_owned(), id: id.to_owned(), etag: String::new() }))
    }

    pub(super) fn removal(&self) -> Removal {
        self.0.clone()
    }
}

impl Proof for Due {
    fn warrant(&self) -> &Warrant {
        &self.0
    }
}

impl Proof for Verified {
    fn warrant(&self) -> &Warrant {
        &self.warrant
    }
}

impl Proof for OwnCopy {
    fn warrant(&self) -> &Warrant {
        &self.0
    }
}

impl Proof for Abandoned {
    fn warrant(&self) -> &Warrant {
        &self.0
    }
}

impl Proof for SourceRules {
    fn warrant(&self) -> &Warrant {
        &self.0
    }
}

impl Proof for Undoing {
    fn warrant(&self) -> &Warrant {
        &self.0
    }
}
