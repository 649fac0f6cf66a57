//! What an executor is asked, and what it answers.

use jiff::Timestamp;
use sha2::{Digest, Sha256};

use crate::core::history::{Entry, History, Tags, Upload, Versioning};
use crate::core::lifecycle::{Action, ActionId, ActionKind, Op, RuleAction};
use crate::store::{Capabilities, ErrorKind, StoreError};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order {
    pub key: String,
    pub action: ActionId,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// For an action on a whole history, its current entry.
    Entry {
        id: String,
        witness: Witness,
    },
    Upload {
        id: String,
    },
}

/// The entry as it was when the order was decided.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Witness {
    pub time: Timestamp,
    pub size: u64,
    pub etag: String,
    /// Only where the rule filters on tags.
    pub tags: Option<[u8; 32]>,
}

impl Order {
    pub fn of(history: &History, action: &Action) -> Self {
        let entry = &history.entries[action.entries.end - 1];
        let tags = entry.attributes.as_ref().filter(|_| action.rule.filters_on_tags());
        let witness = Witness { tags: tags.map(|attributes| digest(&attributes.tags)), ..Witness::of(entry) };
        Self {
            key: history.key.clone(),
            action: action.rule.id(),
            target: Target::Entry { id: entry.id.clone(), witness },
        }
    }

    pub fn is_for_noncurrent(&self) -> bool {
        matches!(self.action.1, ActionKind::NoncurrentDays | ActionKind::NewerNoncurrent | ActionKind::ThinningVersions)
    }

    pub fn abort(upload: &Upload, rule: &RuleAction) -> Self {
        Self { key: upload.key.clone(), action: rule.id(), target: Target::Upload { id: upload.id.clone() } }
    }
}

impl Witness {
    pub fn of(entry: &Entry) -> Self {
        Self { time: entry.time, size: entry.size, etag: entry.etag.clone(), tags: None }
    }

    pub fn matches(&self, entry: &Entry) -> bool {
        let tags = || entry.attributes.as_ref().map(|attributes| digest(&attributes.tags));
        (self.time, self.size, &self.etag) == (entry.time, entry.size, &entry.etag)
            && (self.tags.is_none() || self.tags == tags())
    }
}

fn digest(tags: &Tags) -> [u8; 32] {
    let mut hash = Sha256::new();
    for text in tags.iter().flat_map(|(name, value)| [name, value]) {
        hash.update((text.len() as u64).to_be_bytes());
        hash.update(text);
    }
    hash.finalize().into()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    NoopResolved(Noop),
    /// `until` is `None` for a legal hold, or where the store did not say.
    SkippedObjectLock {
        until: Option<Timestamp>,
    },
    RetryLater(String),
    /// `denied`: for want of a permission.
    Blocked {
        denied: bool,
        detail: String,
    },
    /// The version was deleted just as a client made it current again. This says why it could not be put back.
    Overtaken(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Noop {
    Gone,
    Changed,
    PolicyChanged,
    NotDue,
    ReplicationOwed,
    /// Clients are undeleting in the bucket, and could bring this version back.
    Undeletes,
    /// The key is quarantined, or has a blocker that waits for an answer.
    SetAside,
}

impl Outcome {
    pub fn refused(detail: impl Into<String>) -> Self {
        Self::Blocked { denied: false, detail: detail.into() }
    }

    pub fn is_failure(&self) -> bool {
        matches!(self, Self::RetryLater(_) | Self::Blocked { .. })
    }
}

impl From<&StoreError> for Outcome {
    fn from(error: &StoreError) -> Self {
        let detail = error.to_string();
        match error.kind {
            ErrorKind::NotFound => Self::NoopResolved(Noop::Gone),
            ErrorKind::PreconditionFailed => Self::NoopResolved(Noop::Changed),
            ErrorKind::Locked => Self::SkippedObjectLock { until: None },
            ErrorKind::AccessDenied => Self::Blocked { denied: true, detail },
            // These are the pool's trouble and not the key's. They pass when it is fixed.
            ErrorKind::NoSuchBucket | ErrorKind::InvalidCredentials => Self::RetryLater(detail),
            _ if error.is_transient() => Self::RetryLater(detail),
            _ => Self::refused(detail),
        }
    }
}

/// Whether the action could take or hide a write that races it on this store.
pub fn is_unconditional(store: Capabilities, history: &History, action: &Action) -> bool {
    let versioned = history.versioning == Versioning::Enabled;
    match action.op {
        Op::AddMarker { .. } => !(store.conditional_delete || (store.backdated_marker && versioned)),
        _ => !versioned && history.entries[action.removed()].iter().any(|entry| store.exposes(entry)),
    }
}
