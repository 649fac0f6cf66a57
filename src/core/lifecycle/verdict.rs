//! What the evaluator answers.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use jiff::Timestamp;

use super::RuleAction;
use crate::core::history::{Entry, EntryKind, History};

/// Holds for the history as it is: once an action is done, more can be due.
/// Entries are named by their index in `History::entries`, and each is in exactly one action or stay.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdict {
    /// Due now, in the order to run them.
    pub actions: Vec<Action>,
    pub stays: Vec<Stay>,
    /// Entries whose attributes could change the verdict. Once these are read, it asks for no more.
    pub unread: Vec<usize>,
    /// The next time at which waiting alone changes the verdict.
    pub next_due: Option<Timestamp>,
}

impl Verdict {
    /// The history that is left if every action succeeds at `now`.
    pub fn applied_to(&self, history: &History, now: Timestamp) -> History {
        let mut is_gone = vec![false; history.entries.len()];
        self.actions.iter().for_each(|action| is_gone[action.removed()].fill(true));
        let kept = history.entries.iter().zip(is_gone).filter(|(_, is_gone)| !is_gone).map(|(entry, _)| entry.clone());
        let hidings = self.actions.iter().filter(|action| matches!(action.op, Op::AddMarker { .. }));
        let marker = hidings.map(|_| Entry { kind: EntryKind::Marker, time: now, ..Entry::default() });
        History {
            entries: kept.chain(marker).collect(),
            key: history.key.clone(),
            doubt: history.doubt.clone(),
            ..*history
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Action {
    pub rule: Arc<RuleAction>,
    pub op: Op,
    /// The entry that is hidden or deleted; for `DeleteAllVersions`, all of them.
    pub entries: Range<usize>,
    /// Since when it has been due, as far as the history shows.
    pub due: Timestamp,
    /// Only the evaluator can make an action, so one is proof that its entries were found due.
    pub(super) judged: (),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// While versioning is suspended, the marker takes the place of the null version, which `destroys` names.
    AddMarker {
        destroys: Option<usize>,
    },
    /// One version or marker.
    DeleteVersion,
    /// The only entry of an unversioned key.
    DeleteObject,
    DeleteAllVersions,
}

impl Action {
    /// The entries that are gone for good afterwards.
    pub fn removed(&self) -> Range<usize> {
        match self.op {
            Op::AddMarker { destroys } => destroys.map_or(0..0, |null| null..null + 1),
            Op::DeleteVersion | Op::DeleteObject | Op::DeleteAllVersions => self.entries.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stay {
    pub entry: usize,
    pub why: Why,
}

/// Where several rules concern an entry, this is about the one that came nearest to taking it.
#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr)]
pub enum Why {
    Doubtful,
    NoRule,
    Excluded,
    Unread,
    FilterMismatch(Arc<RuleAction>),
    NotDue {
        rule: Arc<RuleAction>,
        due: Timestamp,
    },
    TooFewNewer(Arc<RuleAction>),
    AmongNewest(Arc<RuleAction>),
    AwaitsListing(Arc<RuleAction>),
    /// `field` is the first of the rule's counts that keeps it.
    KeptByThinning {
        rule: Arc<RuleAction>,
        field: &'static str,
    },
    /// Thinning does not count it yet.
    TooYoung(Arc<RuleAction>),
    FolderSpared(Arc<RuleAction>),
    WithinLimit(Arc<RuleAction>),
    /// `until` is `None` under a legal hold.
    Locked {
        rule: Arc<RuleAction>,
        until: Option<Timestamp>,
    },
    ReplicationOwed(Arc<RuleAction>),
    /// The action would also take another entry, which must stay.
    TiedToHeld(Arc<RuleAction>),
    /// Deleting it would bring back an older version: at once if the key is unversioned, or else after a rollback.
    CoversOlder(Arc<RuleAction>),
    /// A client undeleted the key while a shield was left on it. MinIO keeps no trace of a delete that followed.
    ShieldOnTop(Arc<RuleAction>),
}

impl Why {
    pub fn reason(&self) -> &'static str {
        self.into()
    }

    pub fn rule(&self) -> Option<&Arc<RuleAction>> {
        match self {
            Self::Doubtful | Self::NoRule | Self::Excluded | Self::Unread => None,
            Self::FilterMismatch(rule)
            | Self::NotDue { rule, .. }
            | Self::TooFewNewer(rule)
            | Self::AmongNewest(rule)
            | Self::AwaitsListing(rule)
            | Self::KeptByThinning { rule, .. }
            | Self::TooYoung(rule)
            | Self::FolderSpared(rule)
            | Self::WithinLimit(rule)
            | Self::Locked { rule, .. }
            | Self::ReplicationOwed(rule)
            | Self::TiedToHeld(rule)
            | Self::CoversOlder(rule)
            | Self::ShieldOnTop(rule) => Some(rule),
        }
    }
}

impl fmt::Display for Why {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Doubtful => write!(out, "the store's account of this key is in doubt"),
            Self::NoRule => write!(out, "no enabled rule applies to it"),
            Self::Excluded => write!(out, "the key matches spec.exclude"),
            Self::Unread => write!(out, "the tags, lock or stamp that decide it were not read"),
            Self::FilterMismatch(_) => write!(out, "its size or tags do not match the filter"),
            Self::NotDue { due, .. } => write!(out, "not due until {due}"),
            Self::TooFewNewer(rule) => write!(out, "among the {} newest noncurrent entries", rule.keep),
            Self::AmongNewest(rule) => write!(out, "among the {} newest objects", rule.keep),
            Self::AwaitsListing(_) => write!(out, "the rule needs a complete listing first"),
            Self::KeptByThinning { field, .. } => write!(out, "kept by thinning.{field}"),
            Self::TooYoung(_) => write!(out, "younger than thinning.minAge, or dated in the future"),
            Self::FolderSpared(_) => write!(out, "its folder has a key that is excluded or cannot be judged"),
            Self::WithinLimit(_) => write!(out, "among the newest versions, which sizeLimit keeps"),
            Self::Locked { until: Some(until), .. } => write!(out, "due, but under retention until {until}"),
            Self::Locked { until: None, .. } => write!(out, "due, but under a legal hold"),
            Self::ReplicationOwed(_) => write!(out, "due, but not yet replicated"),
            Self::TiedToHeld(_) => write!(out, "due, but it would take a locked or unreplicated version with it"),
            Self::CoversOlder(_) => write!(out, "due, but deleting it would bring back an older version"),
            Self::ShieldOnTop(_) => write!(out, "a shield hides the version below it, and a person must decide"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum UploadVerdict {
    AbortUpload {
        rule: Arc<RuleAction>,
        due: Timestamp,
    },
    NotDue {
        rule: Arc<RuleAction>,
        due: Timestamp,
    },
    /// No rule applies, the key is excluded, or the store does not say when the upload began.
    Stays,
}
