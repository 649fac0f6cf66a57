//! Lists a bucket's prefixes: a page at a time in key order, or in many ranges at once, which split as the walk goes.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use futures::future::try_join_all;
use parking_lot::Mutex;

use crate::api::KeySpan;
use crate::core::history::History;
use crate::core::splitter::{Need, Splitter, Unlisted, shared_depth};
use crate::store::{self, Bucket, ErrorKind, KeyRange, Page, Store, StoreError};

/// The pages that a process lists at once, which sets the memory that they take.
pub const PAGES_AT_ONCE: usize = 32;
/// The checkpoint of a walk that has ended.
const THE_END: &str = "\u{10ffff}";

/// The keys of one prefix that lie in a span. The prefixes' own spans leave no gap between them.
#[derive(Clone)]
struct Range {
    prefix: Arc<str>,
    span: KeySpan,
    /// The `shared_depth` of the page that was listed last.
    depth: usize,
}

impl Range {
    fn keys(&self) -> KeyRange {
        let is_inside = |key: &String| key.starts_with(&*self.prefix);
        let through = self.span.through.clone().filter(|key| is_inside(key) && !key.ends_with(char::MAX));
        KeyRange { prefix: self.prefix.to_string(), after: self.span.after.clone().filter(is_inside), through }
    }

    fn may_have_keys(&self) -> bool {
        let (prefix, KeySpan { after, through }) = (&*self.prefix, &self.span);
        after.as_deref().is_none_or(|after| after != THE_END && (after < prefix || after.starts_with(prefix)))
            && through.as_deref().is_none_or(|through| through >= prefix)
    }

    fn unlisted(&self) -> Option<Unlisted<'_>> {
        let (after, through) = (self.span.after.as_deref()?, self.span.through.as_deref());
        Some(Unlisted { after, through, fixed: self.prefix.chars().count(), depth: self.depth })
    }
}

/// Text below every key with this prefix, and above those of any earlier one.
fn just_before(prefix: &str) -> String {
    let mut text = prefix.to_owned();
    let previous = text.pop().and_then(|last| ('\0'..last).next_back());
    text.extend(previous.into_iter().flat_map(|previous| [previous, char::MAX]));
    text
}

/// One page of a walk.
pub struct Step {
    /// In key order.
    pub histories: Vec<History>,
    /// The page begins above this key.
    pub after: Option<String>,
    /// Its range goes on above this key.
    pub next: Option<String>,
    /// The walk once this page and those before it are dealt with.
    pub rest: Walk,
}

/// What is left of the listing of sorted, disjoint prefixes.
#[derive(Clone, Default)]
pub struct Walk {
    prefixes: Arc<[Arc<str>]>,
    /// In key order.
    ranges: Vec<Range>,
    splitter: Arc<Mutex<Splitter>>,
}

impl Walk {
    pub fn new(prefixes: Vec<String>) -> Self {
        Self { prefixes: prefixes.into_iter().map(Arc::from).collect(), ..Self::default() }.only(&[KeySpan::default()])
    }

    pub fn of_bucket() -> Self {
        Self::new(vec![String::new()])
    }

    /// The same prefixes, as far as they lie in these disjoint spans.
    pub fn only(mut self, spans: &[KeySpan]) -> Self {
        self.ranges.clear();
        self.add(spans);
        self
    }

    /// The same prefixes, from a place that `place` gave.
    pub fn resume(self, checkpoint: Option<&String>, left: &[KeySpan]) -> Self {
        let above = [KeySpan { after: checkpoint.cloned(), through: None }];
        self.only(if left.is_empty() { &above } else { left })
    }

    /// Takes on spans that it does not have.
    pub fn add(&mut self, spans: &[KeySpan]) {
        for (at, prefix) in self.prefixes.iter().enumerate() {
            let through = self.prefixes.get(at + 1).map(|next| just_before(next));
            let own = KeySpan { after: (at > 0).then(|| just_before(prefix)), through };
            let range = |span| Some(Range { prefix: prefix.clone(), span: own.meet(span)?, depth: 0 });
            self.ranges.extend(spans.iter().filter_map(range).filter(Range::may_have_keys));
        }
        self.ranges.sort_by(|one, other| one.span.cmp(&other.span));
    }

    /// Gives up about one in `parts` of its ranges, of those that it `may` part with. It keeps the first.
    pub fn give_up(&mut self, parts: usize, may: impl Fn(&KeySpan) -> bool) -> Vec<KeySpan> {
        self.widen(parts, Need::Helper);
        let from = self.ranges.len() - self.ranges.len().div_ceil(parts);
        joined(self.ranges.extract_if(from.max(1).min(self.ranges.len()).., |it| may(&it.span)).map(|it| it.span))
    }

    pub fn is_done(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn prefixes(&self) -> Vec<String> {
        self.prefixes.iter().map(ToString::to_string).collect()
    }

    pub fn left(&self) -> Vec<KeySpan> {
        joined(self.ranges.iter().map(|range| range.span.clone()))
    }

    /// For status: the key up to which all is dealt with, and what is left unless that is all above it.
    /// `lent` is what it has given up and is still to be done.
    pub fn place(&self, lent: &[KeySpan]) -> (Option<String>, Vec<KeySpan>) {
        let mut left = [&self.left(), lent].concat();
        left.sort();
        match &joined(left)[..] {
            [] => (Some(THE_END.to_owned()), Vec::new()),
            [KeySpan { after, through: None }] => (after.clone(), Vec::new()),
            left => (left[0].after.clone(), left.to_vec()),
        }
    }

    /// The next page in key order, and the walk after it.
    pub async fn page(&self, store: &dyn Store, bucket: &Bucket) -> store::Result<(Vec<History>, Self)> {
        let step = self.round(store, bucket, 1).await?.pop();
        Ok(step.map_or_else(|| (Vec::new(), self.clone()), |step| (step.histories, step.rest)))
    }

    /// The next page of up to `room` ranges, listed at once. They are in key order, but a later round has lower keys too.
    pub async fn round(&self, store: &dyn Store, bucket: &Bucket, room: usize) -> store::Result<Vec<Step>> {
        let list = |range: KeyRange| async move { store.list(bucket, &range).await };
        self.round_with(list, room.min(store.concurrency()).max(1)).await
    }

    async fn round_with<F>(&self, list: impl Fn(KeyRange) -> F, room: usize) -> store::Result<Vec<Step>>
    where
        F: Future<Output = store::Result<Page>>,
    {
        let mut rest = self.clone();
        rest.widen(room, Need::Speed);
        let asked: Vec<_> = rest.ranges.iter().take(room).map(Range::keys).collect();
        let listings: Vec<_> = asked.iter().cloned().map(list).collect();
        let (mut steps, mut at) = (Vec::new(), 0);
        for (page, KeyRange { after, .. }) in try_join_all(listings).await?.into_iter().zip(&asked) {
            let keys = page.histories.iter().map(|history| history.key.as_str());
            let ends = keys.clone().next().zip(keys.clone().next_back());
            rest.splitter.lock().learn(keys, page.next.is_some());

            if page.next.is_none() {
                rest.ranges.remove(at);
            } else if page.next <= *after {
                return Err(StoreError::new(ErrorKind::BadResponse, "the store's listing does not move on"));
            } else {
                let range = &mut rest.ranges[at];
                // One key alone says nothing of where keys differ.
                let ends = ends.filter(|(first, last)| first != last);
                range.depth = ends.map_or(0, |(first, last)| shared_depth(first, last));
                range.span.after.clone_from(&page.next);
                at += 1;
            }
            steps.push(Step { histories: page.histories, after: after.clone(), next: page.next, rest: rest.clone() });
        }
        Ok(steps)
    }

    fn widen(&mut self, width: usize, need: Need) {
        while self.ranges.len() < width {
            let unlisted = self.ranges.iter().enumerate().filter_map(|(at, range)| Some((at, range.unlisted()?)));
            let Some((at, cut)) = self.splitter.lock().split(unlisted, need) else { return };
            let range = &mut self.ranges[at];
            let span = KeySpan { through: range.span.through.replace(cut.clone()), after: Some(cut) };
            let upper = Range { prefix: range.prefix.clone(), span, depth: 0 };
            self.ranges.insert(at + 1, upper);
        }
    }
}

/// Of spans in key order.
fn joined(spans: impl IntoIterator<Item = KeySpan>) -> Vec<KeySpan> {
    let mut joined: Vec<KeySpan> = Vec::new();
    for span in spans {
        match joined.last_mut().filter(|last| last.through == span.after) {
            Some(last) => last.through = span.through,
            None => joined.push(span),
        }
    }
    joined
}
