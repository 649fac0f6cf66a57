//! The bucket tag that says which move a bucket is in. It outlives the cluster and the resource.

use std::fmt;

pub use crate::api::switch::Side;
use crate::core::history::Tags;

pub const CLAIM_TAG: &str = "sluice.dev/move";
/// On a target whose copies did not keep their write times: when Cutover finished, by that store's clock.
/// Every copy was written by then, and every client's write after it.
pub const CUTOVER_TAG: &str = "sluice.dev/cutover";

/// On a source that is cut over: what Cutover verified. See `verified`.
pub const VERIFIED_TAG: &str = "sluice.dev/verified";
/// On a source: the entries whose copies Drain has found damaged, as `Item`s with a space between, or `ALL_DAMAGED`.
pub const DAMAGED_TAG: &str = "sluice.dev/damaged";
/// They are more than a tag can name.
pub const ALL_DAMAGED: &str = "many";

/// How the id of a move begins that runs with no cluster. Neither kind of move ever takes over one of the other's,
/// since an operator's Lease is not to be seen from outside its cluster.
pub const STANDALONE_PREFIX: &str = "cli-";

pub fn cutover_time(tags: &Tags) -> Option<jiff::Timestamp> {
    tags.get(CUTOVER_TAG)?.parse().ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum State {
    /// The source is the clients'.
    Copying,
    /// Cutover has finished: the target is the clients'.
    CutOver,
    /// The move is Complete or Retained.
    Done,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub id: String,
    pub side: Side,
    pub state: State,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the bucket's {CLAIM_TAG} tag holds {0:?}, which Sluice did not write")]
pub struct UnknownClaim(String);

impl Claim {
    pub fn read(tags: &Tags) -> Result<Option<Self>, UnknownClaim> {
        tags.get(CLAIM_TAG).map(|text| Self::parse(text).ok_or_else(|| UnknownClaim(text.clone()))).transpose()
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (id, rest) = text.split_once(':')?;
        let (side, state) = rest.split_once(':')?;
        let (side, state) =
            ([Side::Source, Side::Target].into_iter().find(|one| one.name() == side)?, state.parse().ok()?);
        let plain = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        plain.then(|| Self { id: id.to_owned(), side, state })
    }

    /// Whether the bucket's policies must wait: an expiry now would make the two sides differ.
    pub fn holds_policies(&self) -> bool {
        match self.side {
            // No policy shares a bucket lock with `sluice move`, or sees when its Cutover begins.
            Side::Source if self.id.starts_with(STANDALONE_PREFIX) => self.state != State::Done,
            Side::Source => self.state == State::CutOver,
            Side::Target => self.state != State::Done,
        }
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}:{}", self.id, self.side.name(), self.state)
    }
}
