//! Empties an archive of what has been kept for long enough, with an expiration rule that the executor carries out.
//!
//! A copy goes only once both the `keepFor` that it was made under and today's have passed. So each wave here is one
//! that the policy's guard has let through before, and a slip in `keepFor` takes nothing early.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::archive::{KEEP, OBJECTS, RECORDS};
use super::{Place, Places};
use crate::api::policy::{Expiration, PolicyRule, PolicySpec, RuleFilter};
use crate::api::{LocalRef, Span};
use crate::core::history::History;
use crate::core::lifecycle::Policy;
use crate::engine::control::Context;
use crate::engine::deleter::{FenceCheck, Principal};
use crate::engine::executor::{Batch, Executor, Interruption, Judge, Local, Marks, Order, Outcome};
use crate::engine::in_doubt::InDoubtWrites;
use crate::engine::walk::Walk;
use crate::engine::{FenceError, TaskError};
use crate::store::{ErrorKind, MAX_BATCH, StoreError};

/// The gap between sweeps is this share of `keepFor`, within these bounds.
const GAP_DIVISOR: u32 = 10;
const MIN_GAP: Duration = Duration::from_secs(2);
const MAX_GAP: Duration = Duration::from_secs(24 * 3600);
const ERROR_WAIT: Duration = Duration::from_secs(300);

/// Runs until it is cancelled, or returns at once if the archive is for ever.
pub async fn sweep(context: &Context, places: &Places) {
    let Some((place, keep_for)) = places.archive.as_ref().zip(places.keep_for) else { return };
    let gap = (keep_for.duration() / GAP_DIVISOR).clamp(MIN_GAP, MAX_GAP);
    while context.cancel.check().is_ok() {
        let swept = sweep_once(context, place, keep_for).await;
        if let (Err(error), Ok(())) = (&swept, context.cancel.check()) {
            tracing::error!(%error, pool = place.pool_name, archive = place.bucket, "cannot empty the archive");
        }
        _ = context.cancel.sleep(if swept.is_ok() { gap } else { gap.min(ERROR_WAIT) }).await;
    }
}

async fn sweep_once(context: &Context, place: &Place, keep_for: Span) -> Result<(), Interruption> {
    let pool = place.pool()?;
    let bucket = &pool.bucket(&place.bucket).await?;
    let local = Local {
        store: pool.clone(),
        principal: Principal { in_doubt: InDoubtWrites::default(), ..context.principal() },
        // The only writer of these keys takes the bucket lock too.
        allow_unconditional: true,
        undeletes: Arc::default(),
        lease: context.cancel.lease_alone(),
    };
    let (fence, lister) = (&SweepFence { context, local: &local, bucket: &bucket.name }, pool.bare_if(true));
    let mut walk = Walk::new(
        [OBJECTS, RECORDS].map(|kind| format!("{}{kind}{}/{KEEP}", place.folder, context.subject.name)).into(),
    );
    let mut failure = None;
    while !walk.is_done() {
        let _turn = context.cancel.race(context.control.admit()).await.map_err(StoreError::from)?;
        let (mut histories, rest) = walk.page(lister.as_ref(), bucket).await?;
        walk = rest;
        let Some(policy) = &policy_for(place, keep_for, &histories) else { continue };
        let judge = Judge::new(pool.as_ref(), bucket, pool.now(&bucket.name).await?, None).provisional();
        let verdicts = judge.verdicts(policy, &mut histories).await?;
        let mut orders = Vec::new();
        for (history, (verdict, _)) in histories.iter().zip(&verdicts) {
            orders.extend(verdict.actions.iter().map(|action| Order::of(history, action)));
        }
        for orders in orders.chunks(MAX_BATCH) {
            let _bucket_lock =
                context.cancel.race(context.common.bucket_lock.lock()).await.map_err(StoreError::from)?;
            let executed = local.execute(Batch { bucket, policy, newest: None, orders, fence }).await;
            executed.interruption.map_or(Ok(()), Err)?;
            failure = failure.or(executed.outcomes.into_iter().find_map(|outcome| match outcome {
                Outcome::RetryLater(why) | Outcome::Blocked { detail: why, .. } => Some(why),
                _ => None,
            }));
        }
    }
    failure.map_or(Ok(()), |why| Err(StoreError::new(ErrorKind::Rejected, why).into()))
}

/// One rule for each folder of these keys whose name has a span.
fn policy_for(place: &Place, keep_for: Span, histories: &[History]) -> Option<Policy> {
    let folder_of = |history: &History| {
        let [kind, policy, term, _] = history.key.strip_prefix(&place.folder)?.splitn(4, '/').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some((format!("{}{kind}/{policy}/{term}/", place.folder), term.strip_prefix(KEEP)?.parse::<Span>().ok()?))
    };
    let folders: BTreeMap<_, _> = histories.iter().filter_map(folder_of).collect();
    let rules = folders.into_iter().enumerate().map(|(number, (prefix, span))| PolicyRule {
        id: format!("archive.keepFor {span} {number}"),
        filter: RuleFilter { prefix: Some(prefix), ..RuleFilter::default() },
        expiration: Some(Expiration {
            after: Some(span.max(keep_for)),
            all_versions: Some(true),
            ..Expiration::default()
        }),
        ..PolicyRule::default()
    });
    let (pool_ref, bucket) = (LocalRef { name: place.pool_name.clone() }, place.bucket.clone());
    Policy::compile(&PolicySpec { pool_ref, bucket, rules: rules.collect(), ..PolicySpec::default() }).ok()
}

struct SweepFence<'a> {
    context: &'a Context,
    local: &'a Local,
    bucket: &'a str,
}

#[async_trait]
impl FenceCheck for SweepFence<'_> {
    async fn check_fence(&self) -> Result<(), TaskError> {
        let Context { cancel, control, fence, .. } = self.context;
        let marks = Marks::read(self.local.store.as_ref(), self.bucket).await?;
        if cancel.race(control.fence()).await?? != *fence || marks.is_claimed() {
            return Err(FenceError::Changed.into());
        }
        Ok(cancel.check()?)
    }
}
