//! Held streams. A stream goes no further until its failed keys are done, or a person has set them aside.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::pending::KeyRef;
use crate::api::Span;
use crate::api::blocker::{BlockerSpec, Stream};
use crate::api::policy_status::Backlog;
use crate::core::lifecycle::ActionId;
use crate::engine::blockers::Blockers;

/// One stream: for the change log, at one delay on one filer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub stream: Stream,
    pub filer: Option<String>,
    pub delay: Option<Span>,
}

impl StreamId {
    pub const SCAN: Self = Self { stream: Stream::Bootstrap, filer: None, delay: None };
    pub const PENDING: Self = Self { stream: Stream::Pending, filer: None, delay: None };

    pub fn named_by(blocker: &BlockerSpec) -> Self {
        Self { stream: blocker.stream, filer: blocker.filer.clone(), delay: blocker.delay }
    }

    pub fn is_blocked(&self, blockers: &Blockers) -> bool {
        blockers.open().any(|blocker| blocker.spec.key.is_some() && Self::named_by(&blocker.spec) == *self)
    }
}

/// Where in the change log each key of a batch was met.
pub type Positions = BTreeMap<String, Timestamp>;

/// At most one batch of keys.
#[derive(Default)]
pub struct Hold {
    pub keys: BTreeSet<KeyRef>,
    pub positions: Positions,
    pub since: Timestamp,
    pub until: Timestamp,
    pub attempts: i32,
    pub error: String,
    pub action: Option<ActionId>,
    pub backlog: Backlog,
}

pub type Holds = BTreeMap<StreamId, Hold>;
