//! Looks for a writer that was not stopped, so that a pass which has changed keys can be the last.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::api::KeySpan;
use crate::api::decommission::Stage;
use crate::api::switch::Side;
use crate::core::migration::ranges;
use crate::engine::concurrently;
use crate::engine::moves::pass::pages::Pages;
use crate::engine::moves::step::MIN_PAUSE;
use crate::engine::moves::{KeyPair, Route, Stop};

/// Where writers would go on, in each range: at the newest write, and at the last key that lost something.
#[derive(Debug, Default)]
pub struct LastChanges(BTreeMap<(bool, usize), (Option<Timestamp>, String)>);

impl LastChanges {
    pub fn note(&mut self, route: &Route<'_>, pair: &KeyPair, is_write: bool) {
        let range =
            route.tracker.read(|status| ranges::number(&ranges::fewer(&status.cuts, ranges::MAX_RANGES), pair.key()));
        let time = pair.source.current().filter(|_| is_write).map(|entry| entry.time);
        let last = self.0.entry((is_write, range)).or_default();
        *last = std::mem::take(last).max((time, pair.key().to_owned()));
    }
}

/// `began` is when the pass did, and `newest` the time of the newest entry that it has seen, both by the source's clock.
pub async fn have_stopped(
    route: &Route<'_>,
    changes: &LastChanges,
    began: Timestamp,
    newest: Timestamp,
) -> Result<bool, Stop> {
    // A second pass over two pages costs no more than these looks.
    if newest > began || route.tracker.read(|status| status.cuts.len() < 2) {
        return Ok(false);
    }
    route.task.context.cancel.sleep(MIN_PAUSE).await?;
    let (from, to) = (route.from.bare_if(true), route.to.bare_if(true));
    let route = &Route { from: &*from, to: &*to, ..route.leading_from(Side::Source, None) };
    let is_quiet = |mut pair: KeyPair| {
        pair.source.entries.iter().all(|entry| entry.time <= newest)
            && pair.narrow(route.to).is_ok()
            && pair.has_same_shape()
    };
    let keys: Vec<_> = changes.0.values().map(|(_, key)| key).collect();
    let looks = concurrently(0..keys.len(), ranges::MAX_RANGES, |at| {
        let beyond = [KeySpan { after: Some(keys[at].clone()), through: None }];
        let own = route.read_pair(keys[at]);
        async move {
            own.await.is_ok_and(is_quiet)
                && Pages::list(route, Stage::Cutover, &beyond).await.is_ok_and(|it| it.pairs.into_iter().all(is_quiet))
        }
    });
    Ok(!looks.await.contains(&false))
}
