//! A scan's pages. Several are listed at once, while the last of those before them is being expired.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::future::OptionFuture;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::core::history::{History, entries_in};
use crate::engine::SHELF_LIFE;
use crate::engine::walk::{Step, Walk};
use crate::store::{self, Bucket, MAX_BATCH, Store};

/// Pages that wait for their turn.
pub struct Listed {
    asked: Instant,
    bucket: Bucket,
    is_bare: bool,
    pub steps: VecDeque<Step>,
}

impl Listed {
    pub fn new(bucket: &Bucket, is_bare: bool) -> Self {
        Self { asked: Instant::now(), bucket: bucket.clone(), is_bare, steps: VecDeque::new() }
    }

    fn serves(&self, bucket: &Bucket, is_bare: bool) -> bool {
        self.asked.elapsed() < SHELF_LIFE
            && self.bucket == *bucket
            && (is_bare || !self.is_bare)
            && !self.steps.is_empty()
    }
}

pub struct Pages {
    walk: Walk,
    listed: Option<Listed>,
    ahead: Option<AbortOnDropHandle<store::Result<Listed>>>,
    /// When the latest round was asked for, and how many of its pages have been used.
    round: Option<(Instant, usize)>,
    /// The most pages of a round. Where the store or the work is slow, more would only grow stale.
    width: usize,
}

impl Pages {
    pub fn new(walk: Walk) -> Self {
        Self { walk, listed: None, ahead: None, round: None, width: usize::MAX }
    }

    /// For a walk at its start. Returns whether these are pages of the same walk.
    pub fn begin_with(&mut self, listed: Listed) -> bool {
        let prefixes = self.walk.prefixes();
        self.listed = Some(listed).filter(|it| it.steps.front().is_some_and(|step| step.rest.prefixes() == prefixes));
        self.listed.is_some()
    }

    pub fn walk(&self) -> &Walk {
        &self.walk
    }

    pub fn walk_mut(&mut self) -> &mut Walk {
        self.drop_ahead();
        &mut self.walk
    }

    pub fn drop_ahead(&mut self) {
        (self.listed, self.ahead) = (None, None);
    }

    /// The next batch in key order, and the pages after it. Until those replace `self`, it lists the same keys again.
    pub async fn next(
        &mut self,
        store: &Arc<dyn Store>,
        (bucket, is_bare): (&Bucket, bool),
        room: usize,
    ) -> store::Result<(Vec<History>, Self)> {
        let list = |walk: &Walk, width: usize| {
            let (walk, store, listed) = (walk.clone(), store.clone(), Listed::new(bucket, is_bare));
            let room = room.min(width);
            async move { Ok(Listed { steps: walk.round(store.as_ref(), &listed.bucket, room).await?.into(), ..listed }) }
        };
        let ahead = OptionFuture::from(self.ahead.take()).await.and_then(Result::ok).transpose()?;
        let mut listed = match self.listed.take().or(ahead).filter(|listed| listed.serves(bucket, is_bare)) {
            Some(listed) => listed,
            None => {
                self.width = next_width(self.round.take(), self.width);
                list(&self.walk, self.width).await?
            }
        };
        // The short pages of many small prefixes make one batch.
        let (mut histories, mut walk, mut entries) = (Vec::new(), self.walk.clone(), 0);
        let mut used = self.round.filter(|(asked, _)| *asked == listed.asked).map_or(0, |(_, used)| used);
        let size = |step: &Step| entries_in(&step.histories);
        while let Some(step) = listed.steps.pop_front() {
            let goes_on = step.next.is_some();
            (entries, walk, used) = (entries + size(&step), step.rest, used + 1);
            histories.extend(step.histories);
            if goes_on || listed.steps.front().is_some_and(|next| entries + size(next) > MAX_BATCH as i64) {
                break;
            }
        }
        histories.sort_by(|one, other| one.key.cmp(&other.key));
        let (round, listed) = (Some((listed.asked, used)), Some(listed).filter(|listed| !listed.steps.is_empty()));
        let width = if listed.is_none() { next_width(round, self.width) } else { self.width };
        let ahead =
            (listed.is_none() && !walk.is_done()).then(|| AbortOnDropHandle::new(tokio::spawn(list(&walk, width))));
        Ok((histories, Self { walk, listed, ahead, round, width }))
    }
}

fn next_width(round: Option<(Instant, usize)>, width: usize) -> usize {
    match round {
        Some((asked, used)) if asked.elapsed() > SHELF_LIFE / 2 => (used / 2).max(1),
        Some((asked, _)) if asked.elapsed() < SHELF_LIFE / 5 => width.saturating_mul(2),
        _ => width,
    }
}
