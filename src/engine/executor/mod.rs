//! Deletes for a rule. It takes orders, judges each again on the live key, and answers with outcomes.

pub mod grpc;
mod judge;
mod local;
mod order;
mod ranking;
mod undeletes;

use async_trait::async_trait;
use jiff::Timestamp;

pub use self::judge::{Judge, read_attributes};
pub use self::local::{Deed, Doomed, Local, Relay};
pub use self::order::{Noop, Order, Outcome, Target, Witness, is_unconditional};
pub use self::ranking::Ranking;
pub use self::undeletes::{STAND_BACK, Undeletes};
use super::deleter::FenceCheck;
use super::{FenceError, TaskError};
use crate::api::reason::Reason;
use crate::core::history::Tags;
use crate::core::lifecycle::{Newest, Policy};
use crate::core::migration::claim::{Claim, State, cutover_time};
use crate::engine::control::Control;
use crate::store::{self, Bucket, ErrorKind, Store, StoreError};

/// A store that has no bucket tags gives an empty set.
pub async fn tags_or_none(store: &dyn Store, bucket: &str) -> store::Result<Tags> {
    match store.bucket_tags(bucket).await {
        Err(error) if error.kind == ErrorKind::NotImplemented => Ok(Tags::new()),
        tags => tags,
    }
}

/// Whether a verdict on this bucket's entries can turn on their attributes.
pub fn needs_attributes(bucket: &Bucket, policy: &Policy) -> bool {
    bucket.object_lock || policy.reads_attributes()
}

/// What moves have left in a bucket's tags.
#[derive(Debug, Default)]
pub struct Marks {
    /// The move whose claim holds the bucket's policies, in words. A claim that cannot be understood holds them too.
    pub holder: Option<String>,
    /// The move that has the bucket and has not finished, whether or not its claim holds policies.
    mover: Option<String>,
    pub cutover: Option<Timestamp>,
}

impl Marks {
    pub async fn read(store: &dyn Store, bucket: &str) -> store::Result<Self> {
        let tags = tags_or_none(store, bucket).await?;
        let (holder, mover) = match Claim::read(&tags) {
            Ok(claim) => {
                let id_if = |holds: fn(&Claim) -> bool| claim.as_ref().filter(|it| holds(it)).map(|it| it.id.clone());
                (id_if(Claim::holds_policies), id_if(|claim| claim.state != State::Done))
            }
            Err(unknown) => (Some(format!("unknown ({unknown})")), None),
        };
        Ok(Self { holder, mover, cutover: cutover_time(&tags) })
    }

    pub fn is_claimed(&self) -> bool {
        self.holder.is_some() || self.mover.is_some()
    }

    /// The move that a policy of this host must wait for.
    pub fn holder_for(&self, host: &dyn Control) -> Option<String> {
        self.holder.clone().or_else(|| self.mover.clone().filter(|_| !host.coordinates_with_moves()))
    }
}

/// At most `MAX_BATCH` orders of one policy, with a key's orders oldest first.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub bucket: &'a Bucket,
    /// The rules that may delete.
    pub policy: &'a Policy,
    pub newest: Option<&'a Newest>,
    pub orders: &'a [Order],
    pub fence: &'a dyn FenceCheck,
}

/// Why a batch ended early, through no fault of any one key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Interruption {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Fence(#[from] FenceError),
    #[error("the bucket's versioning, object lock or replication changed")]
    BucketChanged,
    /// A remote executor is out of reach.
    #[error("{0}")]
    Executor(String),
    /// A remote executor cannot be asked until a person changes something.
    #[error("{0}")]
    Unusable(String),
    /// The archive or the audit log does not take what it must have first.
    #[error("{1}")]
    Unkept(Reason, StoreError),
}

/// For a check of the fence that failed.
impl From<TaskError> for Interruption {
    fn from(error: TaskError) -> Self {
        Self::Fence(match error {
            TaskError::Fence(error) => error,
            other => FenceError::Unreadable(other.to_string()),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Executed {
    /// One for each order. Those that an interruption cut off are `RetryLater`.
    pub outcomes: Vec<Outcome>,
    pub interruption: Option<Interruption>,
}

impl Executed {
    pub fn new(outcomes: Vec<Option<Outcome>>, interruption: Option<Interruption>) -> Self {
        let cause = interruption.as_ref().map_or("the order was not reached".to_owned(), ToString::to_string);
        let outcomes =
            outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|| Outcome::RetryLater(cause.clone())));
        Self { outcomes: outcomes.collect(), interruption }
    }
}

#[async_trait]
pub trait Executor: Send + Sync {
    /// Returns only once every delete that it sent has been answered or has timed out.
    async fn execute(&self, batch: Batch<'_>) -> Executed;
}
