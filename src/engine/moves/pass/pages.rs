//! The pages of a pass: one of each range at a time, with both sides of each key.

use std::collections::BTreeMap;

use futures::FutureExt;
use futures::future::try_join_all;
use tokio::time::Instant;

use crate::api::KeySpan;
use crate::api::decommission::Stage;
use crate::core::history::History;
use crate::engine::SHELF_LIFE;
use crate::engine::moves::pair::range_of;
use crate::engine::moves::{KeyPair, Route, histories};
use crate::store::{self, KeyRange};

pub struct Pages {
    /// The keys of them all.
    pub pairs: Vec<KeyPair>,
    /// Each range, and the key at which its page ends unless it covers the range.
    pub listed: Vec<(KeySpan, Option<String>)>,
    asked: Instant,
}

impl Pages {
    pub async fn list(route: &Route<'_>, stage: Stage, spans: &[KeySpan]) -> store::Result<Self> {
        let asked = Instant::now();
        let page = async |span| match stage {
            Stage::Drain => source_page(route, span).await,
            Stage::Cutover => route.task.with_retries(|| joint_page(route, span, false)).await,
            _ => joint_page(route, span, route.tracker.read(|status| status.last_pass.is_none())).await,
        };
        let pages: Vec<_> = spans.iter().map(|span| page(span).boxed()).collect();
        let (pairs, ends): (Vec<_>, Vec<_>) = try_join_all(pages).await?.into_iter().unzip();
        let listed = spans.iter().cloned().zip(ends).collect();
        Ok(Self { pairs: pairs.into_iter().flatten().collect(), listed, asked })
    }

    pub fn are_of(&self, spans: &[KeySpan]) -> bool {
        self.listed.iter().map(|(span, _)| span).eq(spans)
    }

    pub fn is_fresh(&self) -> bool {
        self.asked.elapsed() < SHELF_LIFE
    }
}

/// The first page of the source's keys in a range, and the key that it ends at unless it covers the range.
async fn source_page(route: &Route<'_>, span: &KeySpan) -> store::Result<(Vec<KeyPair>, Option<String>)> {
    let page = route.from.list(&route.source, &range_of(span)).await?;
    let mut sources = page.histories;
    sources.retain(|history| !history.entries.is_empty() || history.doubt.is_some());
    let keys: Vec<_> = sources.iter().map(|history| history.key.clone()).collect();
    let targets = histories(route.to, &route.target, &keys).await?;
    Ok((sources.into_iter().zip(targets).map(|(source, target)| KeyPair::listed(source, target)).collect(), page.next))
}

/// The same for the keys that either side has. In a first pass, the target seldom has any.
async fn joint_page(
    route: &Route<'_>,
    span: &KeySpan,
    is_first_pass: bool,
) -> store::Result<(Vec<KeyPair>, Option<String>)> {
    let range = range_of(span);
    let list_target = async |range: &KeyRange| match is_first_pass {
        true => route.to.list_sparse(&route.target, range).await,
        false => route.to.list(&route.target, range).await,
    };
    // The target is listed only as far as the source's page goes. That is not worth a wait if Plan found one page.
    let (sources, targets) = if is_first_pass && route.tracker.read(|status| status.cuts.is_empty()) {
        let (sources, targets) = tokio::join!(biased; route.from.list(&route.source, &range), list_target(&range));
        (sources?, targets?)
    } else {
        let sources = route.from.list(&route.source, &range).await?;
        let targets = list_target(&KeyRange { through: sources.next.clone().or(range.through), ..range }).await?;
        (sources, targets)
    };
    let end = [sources.next, targets.next].into_iter().flatten().min();
    let is_within = |history: &History| end.as_ref().is_none_or(|end| history.key <= *end);
    let mut targets: BTreeMap<_, _> =
        targets.histories.into_iter().filter(is_within).map(|history| (history.key.clone(), history)).collect();
    let mut pairs = Vec::new();
    for source in sources.histories.into_iter().filter(is_within) {
        let absent = || History::empty(&source.key, route.to.versioning(&route.target, &source.key));
        let target = targets.remove(&source.key).unwrap_or_else(absent);
        pairs.push(KeyPair::listed(source, target));
    }
    let target_only = targets.into_iter();
    pairs.extend(target_only.map(|(key, target)| {
        KeyPair::listed(History::empty(&key, route.from.versioning(&route.source, &key)), target)
    }));
    pairs.sort_by(|a, b| a.key().cmp(b.key()));
    Ok((pairs, end))
}
