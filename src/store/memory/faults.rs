//! The hook around every call of the in-memory store, through which a test injects faults.

use std::sync::Arc;
use std::time::Duration;

use super::Memory;
use crate::store::lifetime::WRITE_TIMEOUT;
use crate::store::{ErrorKind, KeyRange, Result, StoreError};

/// One for each call of the trait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Op {
    Now,
    BucketNames,
    Bucket,
    BucketTags,
    BucketConfig,
    List,
    History,
    Histories,
    Entry,
    PartSizes,
    Read,
    Uploads,
    PurgesPending,
    ReadDocument,
    // The writes.
    CreateBucket,
    EnableVersioning,
    PutBucketTags,
    PutBucketConfig,
    Put,
    PutMarker,
    CreateUpload,
    PutPart,
    CompleteUpload,
    AbortUpload,
    PutTags,
    PutRetention,
    PutLegalHold,
    Remove,
    Hide,
    WriteDocument,
}

impl Op {
    pub fn is_write(self) -> bool {
        self >= Self::CreateBucket
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The request has been sent, and the store has not yet acted on it.
    Before,
    /// The store has acted, and the reply is on its way.
    After,
}

#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub phase: Phase,
    pub op: Op,
    pub actor: &'a str,
    /// Empty where the call is not about one key.
    pub key: &'a str,
    pub reach: Option<&'a Arc<Reach>>,
}

/// The keys that a listing asks for.
#[derive(Debug)]
pub enum Reach {
    Range(KeyRange),
    Keys(Vec<String>),
}

impl Reach {
    pub fn covers(&self, key: &str) -> bool {
        match self {
            Self::Range(KeyRange { prefix, after, through }) => {
                key.starts_with(prefix)
                    && after.as_deref() < Some(key)
                    && through.as_deref().is_none_or(|end| key <= end)
            }
            Self::Keys(keys) => keys.iter().any(|asked| asked == key),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fault {
    #[default]
    None,
    /// A cancellation ends a read's delay but not a write's.
    Delay(Duration),
    /// Before: a definite refusal, with nothing done. After: the reply is lost, and a write's outcome is unknown.
    Fail(ErrorKind),
    /// Before a write: it is never applied, yet its outcome is unknown.
    LoseRequest,
    /// Before a write: it fails now with an unknown outcome, and arrives this much later.
    /// The store refuses it if it has expired by then, after `write_timeout`.
    Late(Duration),
    /// Before `Read`, `Put` or `PutPart`: one bit of the body changes on the way.
    FlipBit,
}

fn unknown(kind: ErrorKind, op: Op) -> StoreError {
    StoreError { outcome_unknown: op.is_write(), ..StoreError::new(kind, format!("{op:?} got no answer")) }
}

impl Memory {
    /// `work` is told whether to flip a bit.
    pub(super) async fn call<T>(
        &self,
        (op, key): (Op, &str),
        work: impl FnOnce(&Self, bool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.cancel.check()?;
        *self.shared.state.lock().calls.entry(op).or_default() += 1;
        let ask = |phase| {
            let hook = self.shared.hook.lock().clone();
            hook.map_or(Fault::None, |hook| {
                hook(&Call { phase, op, actor: &self.actor, key, reach: self.reach.as_ref() })
            })
        };
        let before = ask(Phase::Before);
        match before {
            Fault::Delay(delay) => self.pause(op, delay).await?,
            Fault::Fail(kind) => return Err(super::refusal(kind)),
            Fault::Late(delay)
                if op.is_write()
                    && (delay < WRITE_TIMEOUT || self.shared.state.lock().defects.takes_expired_writes) =>
            {
                let (store, due) = (self.clone(), tokio::time::sleep(delay));
                tokio::spawn(async move {
                    due.await;
                    drop(work(&store, false));
                });
                return Err(unknown(ErrorKind::Unreachable, op));
            }
            Fault::LoseRequest | Fault::Late(_) => return Err(unknown(ErrorKind::Unreachable, op)),
            Fault::None | Fault::FlipBit => {}
        }
        let result = work(self, before == Fault::FlipBit);
        match ask(Phase::After) {
            Fault::Delay(delay) => self.pause(op, delay).await?,
            Fault::Fail(kind) => return Err(unknown(kind, op)),
            _ => {}
        }
        result
    }

    async fn pause(&self, op: Op, delay: Duration) -> Result<()> {
        if op.is_write() {
            tokio::time::sleep(delay).await;
        } else {
            self.cancel.sleep(delay).await?;
        }
        Ok(())
    }
}
