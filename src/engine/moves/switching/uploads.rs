//! Uploads that a client began before a switch. Their parts are on the side that it has left, so they are completed
//! there, and the version is carried over before the client is answered.

use std::time::Duration;

use super::replicas::Replicas;
use super::routes::Routes;
use crate::core::history::History;
use crate::core::migration::drain::Place;
use crate::core::migration::verified::Item;
use crate::core::routing::protocol::{Change, Completion, Verdict};
use crate::engine::TaskError;
use crate::engine::moves::copier::{self, uploads};
use crate::engine::moves::pair::Consent;
use crate::engine::moves::pass::PassRunner;
use crate::engine::moves::pass::retrier::attempt;
use crate::engine::moves::{During, KeyError, KeyPair, Route, reader};

/// Keeps status small. A version that is forgotten is only kept, with a blocker, if a client deletes its copy.
const MAX_REMEMBERED: usize = 256;
/// A client's write can come between the read and the copy.
const ATTEMPTS: usize = 4;

/// Gives each waiting upload its verdict. `back` leads to the clients' side, and `follow` syncs a key from there.
/// Returns the keys of the versions that they have made, which no step may sync whose terms lack those.
pub async fn answer(
    replicas: &mut Replicas<'_>,
    back: &Route<'_>,
    follow: Option<&PassRunner<'_>>,
) -> Result<Vec<String>, TaskError> {
    let (context, mut made) = (&back.task.context, Vec::new());
    let waiting = replicas.reports.iter().flat_map(|(id, report)| report.completions.iter().map(move |it| (id, it)));
    let waiting: Vec<_> = waiting.map(|(id, (ticket, completion))| (id.clone(), *ticket, completion.clone())).collect();
    for (id, ticket, completion) in waiting {
        let given = replicas.verdicts.get(&id).and_then(|verdicts| verdicts.get(&ticket));
        if given.is_some_and(|given| *given != Verdict::Proceed || completion.version_id.is_none()) {
            continue;
        }
        let _turn = context.cancel.race(context.control.admit()).await?;
        let _bucket_lock = context.cancel.race(context.common.bucket_lock.lock()).await?;
        let verdict = match &completion.version_id {
            None => judge(back, follow, &completion).await,
            Some(version_id) => {
                made.push(completion.key.clone());
                carry(replicas.routes, back, &completion, version_id).await
            }
        };
        let verdict = match verdict {
            Ok(verdict) => verdict,
            Err(KeyError::Abort(error)) => return Err(error),
            Err(error) => {
                tracing::warn!(key = ?completion.key, %error, "cannot carry over an upload from before the switch");
                // The replica goes on asking for as long as its client waits.
                if !matches!(error, KeyError::Blocked(_) | KeyError::Common(..)) && completion.version_id.is_none() {
                    continue;
                }
                Verdict::Failed
            }
        };
        replicas.verdicts.entry(id).or_default().insert(ticket, verdict);
    }
    Ok(made)
}

fn allows(completion: &Completion, held: &History) -> bool {
    completion.may_replace(held.current().filter(|top| !top.is_marker()).map(|top| top.etag.as_str()))
}

/// The store that has the parts judges the client's conditions too, so it must have what the clients' side has.
async fn judge(
    back: &Route<'_>,
    follow: Option<&PassRunner<'_>>,
    completion: &Completion,
) -> Result<Verdict, KeyError> {
    if completion.if_match.is_some() || completion.if_none_match {
        if !allows(
            completion,
            &back.to.history(&back.target, &completion.key).await.during(back.to, "list this key", "")?,
        ) {
            return Ok(Verdict::PreconditionFailed);
        }
        if let Some(runner) = follow {
            attempt(runner, vec![completion.key.clone()], Consent::None).await?;
        }
    }
    Ok(Verdict::Proceed)
}

async fn carry(
    routes: Routes<'_>,
    back: &Route<'_>,
    completion: &Completion,
    version_id: &str,
) -> Result<Verdict, KeyError> {
    let mut outcome = Err(KeyError::Stale("the key keeps changing".into()));
    for _ in 0..ATTEMPTS {
        back.tracker.quiet().await?;
        outcome = carry_once(back, completion, version_id).await;
        uploads::abort_own(back).await?;
        if !matches!(outcome, Err(KeyError::Stale(_) | KeyError::Transient(_))) {
            break;
        }
    }
    let (item, verdict) = outcome?;
    routes.update(|switch| {
        switch.carried_uploads.push(item.to_string());
        switch.carried_uploads.drain(..switch.carried_uploads.len().saturating_sub(MAX_REMEMBERED));
    });
    back.tracker.save().await?;
    // A version whose condition has failed since must go again.
    let change = if verdict == Verdict::PreconditionFailed { Change::Destroyed } else { Change::Written };
    routes.journal(|journal| journal.note(completion.key.clone(), change, Duration::ZERO));
    Ok(verdict)
}

async fn carry_once(back: &Route<'_>, completion: &Completion, version_id: &str) -> Result<(Item, Verdict), KeyError> {
    let read = async || {
        let mut pair = back.read_pair(&completion.key).await?;
        pair.certain_after_cutover()?;
        reader::read_all_attributes(back, &mut pair).await?;
        let index = pair.source.entries.iter().position(|entry| entry.id == version_id && !entry.is_marker());
        let index = index.ok_or_else(|| KeyError::Stale("the version that the upload made is not listed".into()))?;
        Ok::<_, KeyError>((pair, index))
    };
    let copy_in = |pair: &KeyPair, index: usize| {
        back.pairing(pair).copy_of(&pair.source.entries[index]).map(|at| pair.target.entries[at].id.clone())
    };
    let (pair, index) = read().await?;
    let item = Item::of(pair.key(), &pair.source.entries[index]);
    if let Some(id) = copy_in(&pair, index) {
        return Ok((item, Verdict::Carried(id)));
    }
    if back.terms.switched.as_ref().is_some_and(|switched| switched.carried.contains(&item.to_string())) {
        return Ok((item, Verdict::Failed));
    }
    if !allows(completion, &pair.target) {
        return Ok((item, Verdict::PreconditionFailed));
    }
    copier::transfer(back, &pair.source, &[(index, Place::OnTop)], &pair.target, None).await?;
    // A client may have replaced it already.
    let id = read().await.ok().and_then(|(pair, index)| copy_in(&pair, index));
    Ok((item, Verdict::Carried(id.unwrap_or_default())))
}
