//! Takes a policy, and lists what its rules need to know of other keys: the newest objects, the backups that thinning
//! keeps, and where each size limit cuts.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::{Judge, read_attributes};
use crate::core::history::History;
use crate::core::lifecycle::{
    ActionId, ActionKind, BackupCollector, Circumstances, Gauge, Newest, NewestCollector, Policy, Reading, RuleAction,
    Usage,
};
use crate::engine::walk::Walk;
use crate::store::{self, Bucket, MAX_BATCH, Store};

/// A ranking is trusted for this long, or for `RANKING_FACTOR` times what it took to make.
const RANKING_LIFE: Duration = Duration::from_secs(5);
const RANKING_FACTOR: u32 = 4;

/// What the last listing showed for one policy's rules. It goes stale, since someone may delete what they keep.
#[derive(Default)]
pub struct Ranking {
    last: Option<(Arc<Newest>, Instant)>,
    /// It decides the ages that `last` goes by.
    origin_before: Option<Timestamp>,
    /// The bytes under each size limit, until they are taken.
    sizes: Vec<(ActionId, u64)>,
}

impl Ranking {
    pub fn is_fresh(&self) -> bool {
        self.last.as_ref().is_some_and(|(_, stale_at)| Instant::now() < *stale_at)
    }

    /// What has been measured since the last call.
    pub fn take_sizes(&mut self) -> Vec<(ActionId, u64)> {
        std::mem::take(&mut self.sizes)
    }

    /// Lists again unless the last ranking is fresh. `None` if no such rule concerns any of these histories.
    pub async fn for_histories(
        &mut self,
        policy: &Policy,
        store: &dyn Store,
        bucket: &Bucket,
        histories: &[History],
    ) -> store::Result<Option<Arc<Newest>>> {
        let ranked = policy.only(RuleAction::needs_listing);
        if !histories.iter().any(|history| ranked.concerns(&history.key)) {
            return Ok(None);
        }
        self.fresh(policy, store, bucket).await
    }

    /// Lists again unless the last ranking is fresh. `None` if the policy has no such rule.
    pub async fn fresh(
        &mut self,
        policy: &Policy,
        store: &dyn Store,
        bucket: &Bucket,
    ) -> store::Result<Option<Arc<Newest>>> {
        let began = Instant::now();
        if std::mem::replace(&mut self.origin_before, policy.origin_before()) != self.origin_before {
            self.last = None;
        }
        if let Some((newest, _)) = self.last.as_ref().filter(|(_, stale_at)| began < *stale_at) {
            return Ok(Some(newest.clone()));
        }
        if !policy.needs_listing() {
            return Ok(None);
        }
        let lister = Lister { policy, store, bucket };
        let mut newest = Newest::default();
        if let Some(mut collector) = policy.newest_collector() {
            lister.collect(collector.prefixes(), &mut collector).await?;
            newest = collector.finish();
        }
        lister.add_backups(&mut newest).await?;
        self.sizes = lister.add_usages(&mut newest).await?;
        let newest = Arc::new(newest);
        self.last = Some((newest.clone(), Instant::now() + RANKING_LIFE.max(began.elapsed() * RANKING_FACTOR)));
        Ok(Some(newest))
    }
}

/// Ranks again from a fresh look at the kept objects alone. A rule that has lost one of them then spares more.
/// A size limit keeps too much to read it all again, so its cut stands.
pub async fn confirm(
    newest: &Newest,
    policy: &Policy,
    store: &dyn Store,
    bucket: &Bucket,
    now: Timestamp,
) -> store::Result<Newest> {
    let lister = Lister { policy, store, bucket };
    let mut confirmed = Newest::default();
    if let Some(mut collector) = policy.newest_collector() {
        lister.reread(&newest.kept_by(policy), &mut collector).await?;
        confirmed = collector.finish();
    }
    for rule in policy.enabled() {
        let listed = newest.backups.get(&rule.hash);
        if let Some((listed, mut collector)) = listed.zip(lister.backups(rule, now)) {
            lister.reread(&listed.keys(), &mut collector).await?;
            confirmed.backups.insert(rule.hash, listed.confirmed_by(collector.backups.finish()));
        }
    }
    confirmed.usages.clone_from(&newest.usages);
    Ok(confirmed)
}

trait Collector: Send {
    fn unread_in(&self, history: &History) -> Vec<usize>;
    fn take(&mut self, history: &History);
}

impl Collector for NewestCollector {
    fn unread_in(&self, history: &History) -> Vec<usize> {
        self.unread(history)
    }

    fn take(&mut self, history: &History) {
        self.add(history);
    }
}

/// A backup that another rule is about to take cannot stand for its period.
struct Staying<'a> {
    backups: BackupCollector<'a>,
    /// The rules that judge a key by itself. Under `unit: Folders` none, since they take only part of a backup.
    others: Policy,
    at: Circumstances<'a>,
}

impl Collector for Staying<'_> {
    fn unread_in(&self, history: &History) -> Vec<usize> {
        self.backups.unread(history)
    }

    fn take(&mut self, history: &History) {
        let verdict = self.others.evaluate(history, &self.at);
        if verdict.actions.iter().all(|action| action.entries.end < history.entries.len()) {
            self.backups.add(history);
        }
    }
}

struct Lister<'a> {
    policy: &'a Policy,
    store: &'a dyn Store,
    bucket: &'a Bucket,
}

impl<'a> Lister<'a> {
    fn backups(&self, rule: &'a RuleAction, now: Timestamp) -> Option<Staying<'a>> {
        let backups = BackupCollector::new(self.policy, rule, now)?;
        let others =
            self.policy.only(|other| rule.kind == ActionKind::Thinning && other.enabled && !other.needs_listing());
        Some(Staying { backups, others, at: Judge::new(self.store, self.bucket, now, None).provisional().at })
    }

    async fn collect(&self, prefixes: Vec<String>, collector: &mut dyn Collector) -> store::Result<()> {
        let mut walk = Walk::new(prefixes);
        while !walk.is_done() {
            let (histories, rest) = walk.page(self.store, self.bucket).await?;
            self.rank(histories, collector).await?;
            walk = rest;
        }
        Ok(())
    }

    async fn reread(&self, keys: &[String], collector: &mut dyn Collector) -> store::Result<()> {
        let store = self.store.bare_if(!self.policy.reads_attributes());
        for keys in keys.chunks(MAX_BATCH) {
            self.rank(store.histories(self.bucket, keys).await?, collector).await?;
        }
        Ok(())
    }

    async fn rank(&self, mut histories: Vec<History>, collector: &mut dyn Collector) -> store::Result<()> {
        let unread = histories.iter().map(|history| collector.unread_in(history)).collect();
        // An object whose tags stay unread takes no place, which only spares more of the others.
        read_attributes(self.store, self.bucket, &mut histories, unread).await?;
        histories.iter().for_each(|history| collector.take(history));
        Ok(())
    }

    async fn add_backups(&self, newest: &mut Newest) -> store::Result<()> {
        let thins = |kind| matches!(kind, ActionKind::Thinning | ActionKind::ThinningFolders);
        for rule in self.policy.actions().iter().filter(|rule| rule.enabled && thins(rule.kind)) {
            let now = self.store.now(&self.bucket.name).await?;
            if let Some(mut collector) = self.backups(rule, now) {
                self.collect(vec![rule.filter.prefix.clone()], &mut collector).await?;
                newest.backups.insert(rule.hash, collector.backups.finish());
            }
        }
        Ok(())
    }

    /// A limit on a narrower prefix goes first, so that a wider one knows of the room that it makes.
    async fn add_usages(&self, newest: &mut Newest) -> store::Result<Vec<(ActionId, u64)>> {
        let mut rules = self.policy.only(|rule| rule.enabled && rule.kind == ActionKind::SizeLimit).actions().to_vec();
        rules.sort_by_key(|rule| (Reverse(rule.filter.prefix.len()), rule.max_bytes()));
        let mut sizes = Vec::new();
        for rule in rules {
            let usage = self.measure(&rule, newest).await?;
            sizes.push((rule.id(), usage.bytes));
            newest.usages.insert(rule.hash, usage);
        }
        Ok(sizes)
    }

    async fn measure(&self, rule: &RuleAction, newest: &Newest) -> store::Result<Usage> {
        let Self { policy, store, bucket } = *self;
        let now = store.now(&bucket.name).await?;
        let Some(mut gauge) = Gauge::new(policy, rule, now) else { return Ok(Usage::default()) };
        let others =
            policy.only(|other| other.kind != ActionKind::SizeLimit || newest.usages.contains_key(&other.hash));
        let judge = Judge::new(store, bucket, now, Some(newest)).provisional();
        let lister = store.bare_if(!policy.reads_attributes());
        loop {
            let mut walk = Walk::new(vec![rule.filter.prefix.clone()]);
            while !walk.is_done() {
                let (mut histories, rest) = walk.page(lister.as_ref(), bucket).await?;
                let unread = histories.iter().map(|history| gauge.unread(history)).collect();
                read_attributes(store, bucket, &mut histories, unread).await?;
                let verdicts = judge.verdicts(&others, &mut histories).await?;
                histories.iter().zip(verdicts).for_each(|(history, (verdict, _))| gauge.add(history, &verdict));
                walk = rest;
            }
            match gauge.finish() {
                Reading::Final(usage) => return Ok(usage),
                Reading::Again(closer) => gauge = *closer,
            }
        }
    }
}
