//! The pages of a pass: one of each range at a time, listed while those before them are worked on.

use futures::FutureExt;
use futures::future::try_join_all;
use tokio::time::Instant;

use super::look::Look;
use super::pass::Mode;
use super::{Move, Stop};
use crate::api::decommission::KeySpan;
use crate::engine::SHELF_LIFE;
use crate::store;

pub struct Pages {
    /// The keys of them all.
    pub looks: Vec<Look>,
    /// Each range, and the key at which its page ends unless it covers the range.
    pub listed: Vec<(KeySpan, Option<String>)>,
    asked: Instant,
}

impl Pages {
    pub fn is_fresh(&self) -> bool {
        self.asked.elapsed() < SHELF_LIFE
    }
}

impl Move<'_> {
    pub(super) async fn pages(&self, mode: Mode, ranges: &[KeySpan]) -> store::Result<Pages> {
        let asked = Instant::now();
        let page = async |range| match mode {
            Mode::Cutover => self.task.patiently(|| self.joint_page(range)).await,
            Mode::Copy => self.joint_page(range).await,
            _ => self.source_page(range).await,
        };
        let pages: Vec<_> = ranges.iter().map(|range| page(range).boxed()).collect();
        let (looks, ends): (Vec<_>, Vec<_>) = try_join_all(pages).await?.into_iter().unzip();
        let listed = ranges.iter().cloned().zip(ends).collect();
        Ok(Pages { looks: looks.into_iter().flatten().collect(), listed, asked })
    }

    /// Lists `ranges` during `work`, which must touch no key in them. A listing that fails never cuts the work short.
    pub(super) async fn list_during(
        &self,
        mode: Mode,
        ranges: &[KeySpan],
        work: impl Future<Output = Result<(), Stop>>,
    ) -> Result<Option<Pages>, Stop> {
        let ((), pages) = tokio::try_join!(biased; work, self.pages(mode, ranges).map(Ok))?;
        Ok(pages.ok())
    }
}
