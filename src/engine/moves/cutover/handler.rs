//! The Cutover stage for a batch of keys: makes the target equal to the source, tags, locks and deletions included.

use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use super::evidence::{Evidence, carried_edit};
use super::hidden::{self, hiding_keys};
use super::recall::recall;
use crate::api::blocker::BlockerReason;
use crate::api::decommission::{FindingName, Pass, Stage, Tally};
use crate::core::history::{Doubt, Entry, History};
use crate::core::migration::editable::Edit;
use crate::core::migration::pairing::Pairing;
use crate::core::migration::ranges;
use crate::core::migration::sync::SyncPlan;
use crate::engine::TaskError;
use crate::engine::deleter::Fenced;
use crate::engine::moves::copier::describe::describe;
use crate::engine::moves::copier::edits;
use crate::engine::moves::expirer::Expirer;
use crate::engine::moves::pair::with_unlisted_copies;
use crate::engine::moves::pass::{Handler, Outcome};
use crate::engine::moves::{Cause, During, KeyError, KeyPair, Route, adoption, copier, fence, read_attributes, reader};

/// A copy's retention can outlast its source's by a rounding, and by what the two clocks differ.
const SOON: SignedDuration = SignedDuration::from_mins(5);

/// What a key needs, by an exact read.
struct Work {
    pair: KeyPair,
    plan: SyncPlan,
    /// The tag and lock edits that copies lack, each with the position of its version.
    edits: Vec<(usize, Edit)>,
}

enum Need {
    /// Each entry has its copy, as they were listed. Most keys are so, and their evidence is made only as it is added.
    Plain,
    Nothing(Box<(Tally, Evidence)>),
    Work(Box<Work>),
}

/// What keeps account of the keys while clients go on writing.
pub trait Ledger: Sync {
    /// Whether the target may lose what it takes to make it equal. If not, the key is left as it is.
    fn permits(&self, pairing: &Pairing<'_>, plan: &SyncPlan) -> bool;

    /// Whether a key that was read by its name may hide others that nobody has reported.
    fn suspects(&self, key: &str) -> bool;

    /// The key does hide others, so it is not done with even if it is equal.
    fn suspect(&self, key: &str);

    /// Whether a client is known to have changed the key since it was last equal.
    fn was_reported(&self, key: &str) -> bool;

    /// The two sides are equal. `before` is what the target held, if it had to be changed.
    fn note_equal(&self, pair: &KeyPair, before: Option<&History>, carried_edits: Vec<String>);
}

pub struct CutoverHandler<'a> {
    route: &'a Route<'a>,
    /// `None` if the writers have stopped.
    ledger: Option<&'a dyn Ledger>,
    expirer: Expirer<'a>,
    evidence: Mutex<Evidence>,
    /// How many of the report's objects this pass has written.
    parts: AtomicU64,
}

#[async_trait]
impl Handler for CutoverHandler<'_> {
    fn stage(&self) -> Stage {
        Stage::Cutover
    }

    /// The report's records are numbered in key order.
    fn ranges(&self) -> usize {
        if self.route.report.is_some() { 1 } else { ranges::MAX_RANGES }
    }

    fn has_writers(&self) -> bool {
        self.ledger.is_some()
    }

    async fn begin(&self, _: &Pass) -> Result<(), TaskError> {
        // The pass meets again the keys that were tried for their blockers, and none may count twice.
        self.take_evidence();
        self.expirer.finish_records().await
    }

    async fn handle(&self, pairs: Vec<KeyPair>) -> Result<Vec<Outcome>, TaskError> {
        let route = self.route;
        let (now, here) = (route.target_now().await?, route.source_now().await?);
        let (pairs, is_rehearsed) = (&pairs, &recall(route, &pairs).0);
        let assessing = route.each(0..pairs.len(), |index| async move {
            match is_rehearsed[index] {
                true => Ok(Need::Plain),
                false => self.assess(&pairs[index], here, now).await,
            }
        });
        let (mut needs, hiding) = tokio::join!(biased; assessing, self.hiding_keys(pairs));
        for (index, error) in hiding? {
            // What hides keys on the target may be about to go, and the next pass then lists them.
            let may_go = match &needs[index] {
                Ok(Need::Work(work)) => self.ledger.is_none() || work.pair.source.entries.is_empty(),
                Ok(_) => false,
                Err(_) => self.ledger.is_none(),
            };
            if may_go && matches!(error, KeyError::Common(..)) {
                self.evidence.lock().has_uncovered = true;
            } else {
                self.ledger.iter().for_each(|ledger| ledger.suspect(pairs[index].key()));
                needs[index] = Err(error);
            }
        }
        let works: Vec<&Work> = needs
            .iter()
            .filter_map(|need| if let Ok(Need::Work(work)) = need { Some(&**work) } else { None })
            .collect();
        let mut results = Vec::new();
        if !works.is_empty() {
            works.iter().for_each(|work| route.task.context.common.rehearsed.lock().touch(work.pair.key()));
            self.prepare().await?;
            let mut target = fence::on_target(route).await?;
            let added = route.each(0..works.len(), |index| self.add(works[index])).await;
            if works.iter().any(|work| !work.plan.extras.is_empty()) {
                target = fence::on_target(route).await?;
            }
            let (works, added) = (&works, &added);
            let trim =
                |index: usize| async move { self.trim(target, works[index], added[index].clone()?, [here, now]).await };
            results = route.each(0..works.len(), trim).await;
            let changed: Vec<_> = works.iter().map(|work| &work.pair).collect();
            if self.ledger.is_none()
                && (hidden::may_have_hidden_others(route, &changed).await? || self.evidence.lock().has_uncovered)
            {
                results.iter_mut().flatten().for_each(|tally| tally.synced_keys = 0);
            }
        }
        let mut results = results.into_iter();
        let outcome = |(need, pair): (Result<Need, KeyError>, &KeyPair)| match need? {
            Need::Plain => {
                let evidence = self.witness(pair, 0..pair.target.entries.len(), None, here);
                self.evidence.lock().add(evidence);
                Ok(Tally::of(&pair.source))
            }
            Need::Nothing(seen) => {
                let (tally, evidence) = *seen;
                self.evidence.lock().add(evidence);
                Ok(tally)
            }
            Need::Work(_) => results.next().unwrap_or_else(|| Err(KeyError::Stale("the key was passed over".into()))),
        };
        Ok(needs.into_iter().zip(pairs).map(outcome).collect())
    }

    /// Adds the page's copies to the report, as long as this pass may be the last.
    async fn end_page(&self, tally: &Tally, is_last: bool) -> Result<(), TaskError> {
        let mut records = std::mem::take(&mut self.evidence.lock().records);
        let Some(report) = self.route.report.as_ref().filter(|_| tally.is_conclusive()) else { return Ok(()) };
        if !records.is_empty() {
            records.sort_by(|a, b| a.key.cmp(&b.key));
            let part = self.parts.fetch_add(1, Ordering::Relaxed);
            self.route.task.with_retries(|| report.record_copies(part, &records)).await?;
        }
        if is_last {
            let parts = self.parts.load(Ordering::Relaxed);
            self.route.task.with_retries(|| report.end_copies(parts)).await?;
            self.route.tracker.update(|status| status.report_parts = parts.cast_signed());
        }
        Ok(())
    }
}

impl<'a> CutoverHandler<'a> {
    /// Without a ledger, it is for one pass.
    pub fn new(route: &'a Route<'a>, ledger: Option<&'a dyn Ledger>) -> Self {
        Self { route, ledger, expirer: Expirer::new(route), evidence: Mutex::default(), parts: AtomicU64::new(0) }
    }

    /// What the first copy would otherwise have to wait for.
    pub async fn prepare(&self) -> Result<(), TaskError> {
        if self.route.terms.is_reversed() { Ok(()) } else { self.expirer.prepare().await }
    }

    pub fn take_evidence(&self) -> Evidence {
        std::mem::take(&mut self.evidence.lock())
    }

    /// With the writers live, the keys that are read by name lie anywhere, so they are asked about one at a time.
    async fn hiding_keys(&self, pairs: &[KeyPair]) -> Result<Vec<(usize, KeyError)>, TaskError> {
        let Some(ledger) = self.ledger.filter(|_| pairs.iter().any(|pair| pair.exact)) else {
            return hiding_keys(self.route, pairs).await;
        };
        let suspects: Vec<_> = (0..pairs.len()).filter(|at| ledger.suspects(pairs[*at].key())).collect();
        let found = self.route.each(suspects.clone(), |at| hiding_keys(self.route, &pairs[at..=at])).await;
        let found = found.into_iter().collect::<Result<Vec<_>, _>>()?;
        Ok(suspects.into_iter().zip(found).filter_map(|(at, mut found)| Some((at, found.pop()?.1))).collect())
    }

    /// Whether a listed key has, entry for entry, copies of the move's own that need nothing and carry no edit.
    /// `None` if a store has failed.
    pub async fn has_plain_copies(&self, pair: &KeyPair) -> Option<bool> {
        let now = self.route.target_now().await.ok()?;
        match self.assess(pair, now, now).await {
            Ok(Need::Plain) => Some(true),
            Ok(Need::Nothing(seen)) => Some(seen.0 == Tally::of(&pair.source) && seen.1.carried_edits.is_empty()),
            Err(KeyError::Transient(_) | KeyError::Abort(_)) => None,
            _ => Some(false),
        }
    }

    /// `here` is the source's time, and `now` the target's.
    async fn assess(&self, listed: &KeyPair, here: Timestamp, now: Timestamp) -> Result<Need, KeyError> {
        let mut pair = listed.clone();
        if pair.source.doubt == Some(Doubt::Unlisted) && pair.certain().is_err() {
            // Its copies date from when it was listed. Drain takes it up once it shows again.
            read_attributes(self.route.to, &self.route.target, &mut pair.target, 0).await?;
            let top = pair.target.entries.len().checked_sub(1);
            let reads_alike = match (pair.source.current(), pair.target.current()) {
                (Some(ours), Some(theirs)) if ours.is_marker() => theirs.is_marker(),
                (Some(ours), _) => top.is_some() && self.route.pairing(&pair).copy_of(ours) == top,
                (None, _) => false,
            };
            let is_changed = self.ledger.is_some_and(|ledger| ledger.was_reported(pair.key()));
            if reads_alike && (!is_changed || self.route.accepts(FindingName::UnlistableKeys)) {
                self.ledger.iter().for_each(|ledger| ledger.note_equal(&pair, None, Vec::new()));
                return Ok(Need::Nothing(Box::new((Tally::of(&pair.source), Evidence::default()))));
            }
        }
        pair.narrow(self.route.to)?;
        let is_torn = reader::is_torn(self.route, &mut pair).await?;
        if !is_torn {
            pair.certain()?;
        }
        reader::read_all_attributes(self.route, &mut pair).await?;
        let pairing = self.route.pairing(&pair);
        let is_renamed = |version| {
            pairing.copy_of(version).is_some_and(|at| pairing.terms.was_renamed(version, &pair.target.entries[at]))
        };
        if pair.source.entries.iter().any(is_renamed) {
            return Err(KeyError::Common(Cause::Difference(FindingName::MetadataRenamed), String::new()));
        }
        let mut plan =
            if is_torn { SyncPlan::rebuild(&pair.source, &pair.target) } else { self.route.plan(&pairing, now)? };
        let mut edits = self.pending_edits(&pair, &plan, now);
        edits.extend(copier::acls::lacking(self.route, &pair, &plan.copies).await?);
        if plan.is_settled() && edits.is_empty() {
            let is_as_listed = (&pair.source, &pair.target) == (&listed.source, &listed.target)
                && plan.copies.iter().copied().eq(0..pair.target.entries.len());
            let (tally, mut entries) =
                (adoption::tally(&pairing), pair.source.entries.iter().zip(&pair.target.entries));
            if self.ledger.is_none()
                && is_as_listed
                && tally == Tally::of(&pair.source)
                && entries.all(|(entry, copy)| carried_edit(self.route, pair.key(), entry, copy).is_none())
            {
                return Ok(Need::Plain);
            }
            return Ok(Need::Nothing(Box::new((tally, self.witness(&pair, plan.copies, None, here)))));
        }
        if !pair.exact {
            return Err(KeyError::Stale("the key differs between the pools".into()));
        }
        if edits.iter().any(|(index, edit)| edits::resets_type(self.route, &pair.source.entries[*index], edit)) {
            let is_retained =
                |held: &Entry| held.attributes.as_ref().is_some_and(|own| own.retention_at(now).is_some());
            match pair.target.entries.iter().any(is_retained) {
                true => edits::note_type_reset(self.route, pair.key()),
                false => plan = SyncPlan::rebuild(&pair.source, &pair.target),
            }
        }
        if self.ledger.is_some_and(|ledger| !ledger.permits(&pairing, &plan)) {
            return Ok(Need::Nothing(Box::new((Tally::of(&pair.source), Evidence::default()))));
        }
        if plan.rebuild {
            // Nothing is removed that could not be written again.
            for entry in &pair.source.entries {
                describe(self.route, pair.key(), entry, now)?;
            }
        }
        for extra in plan.extras.iter().map(|&position| &pair.target.entries[position]) {
            self.check_spare(&pair, extra, now).await?;
        }
        Ok(Need::Work(Box::new(Work { pair, plan, edits })))
    }

    /// For a key that is equal on both sides. A ledger takes the evidence.
    fn witness(
        &self,
        pair: &KeyPair,
        copies: impl IntoIterator<Item = usize>,
        before: Option<&History>,
        here: Timestamp,
    ) -> Evidence {
        let evidence = Evidence::of(self.route, pair, copies, here);
        let Some(ledger) = self.ledger else { return evidence };
        ledger.note_equal(pair, before, evidence.carried_edits);
        Evidence::default()
    }

    /// A copy may go if its source version is still there to be copied again, or answers 404. A listing that lacks it is not enough.
    async fn check_spare(&self, pair: &KeyPair, copy: &Entry, now: Timestamp) -> Result<(), KeyError> {
        let stamp = self.route.terms.stamp(pair.key(), copy);
        if stamp.is_none() && copy.attributes.as_ref().is_some_and(|attributes| attributes.legal_hold) {
            let message = format!(
                "The target must lose its version {:?} to equal the source, and someone has put a legal hold on it. \
                 Release the hold, then set resolution to Retry.",
                copy.id
            );
            return Err(KeyError::blocked(BlockerReason::Rejected, &copy.id, message));
        }
        if let Some(retention) = copy.attributes.as_ref().and_then(|attributes| attributes.retention_at(now)) {
            if retention.until.duration_since(now) < SOON {
                let why = format!("a copy that must go is under retention until {}.", retention.until);
                return Err(KeyError::Deferred(why));
            }
            let message = format!(
                "The target must lose its copy {:?} to equal the source, and that copy is under retention until {}. \
                 Remove it, or wait until then, and set resolution to Retry.",
                copy.id, retention.until
            );
            let id = stamp.as_ref().map_or(&copy.id, |stamp| &stamp.source_id);
            return Err(KeyError::blocked(BlockerReason::Rejected, id, message));
        }
        let is_listed = |id: &str| pair.source.entries.iter().chain(&pair.left_behind).any(|entry| entry.id == id);
        let Some(stamp) = stamp.filter(|stamp| !is_listed(&stamp.source_id)) else { return Ok(()) };
        let asked = self.route.from.entry(&self.route.source, pair.key(), &stamp.source_id).await;
        if asked.during(self.route.from, "say whether this version is gone", &stamp.source_id)?.is_none() {
            return Ok(());
        }
        Err(KeyError::Stale(format!("the source serves version {:?} and does not list it", stamp.source_id)))
    }

    fn pending_edits(&self, pair: &KeyPair, plan: &SyncPlan, now: Timestamp) -> Vec<(usize, Edit)> {
        let of_copy = |(index, &position): (usize, &usize)| {
            let (version, copy) = (&pair.source.entries[index], &pair.target.entries[position]);
            edits::lacking(self.route, pair.key(), version, copy, now).into_iter().map(move |edit| (index, edit))
        };
        plan.copies.iter().enumerate().flat_map(of_copy).collect()
    }

    /// A key that is copied anew gets nothing until its extras are gone.
    async fn add(&self, Work { pair, plan, edits }: &Work) -> Outcome {
        if plan.rebuild {
            return Ok(Tally::default());
        }
        for (index, edit) in edits {
            let (version, copy) = (&pair.source.entries[*index], &pair.target.entries[plan.copies[*index]]);
            copier::edit(self.route, pair.key(), version, copy, edit).await?;
        }
        copier::transfer(self.route, &pair.source, &plan.writes, &pair.target, None).await
    }

    /// Removes the extras, oldest first and one at a time, and reads the key back.
    async fn trim(
        &self,
        target: Fenced<'_>,
        Work { pair, plan, .. }: &Work,
        mut tally: Tally,
        [here, now]: [Timestamp; 2],
    ) -> Outcome {
        let (to, key) = (self.route.to, pair.key());
        for &position in &plan.extras {
            copier::remove_spare(self.route, target, pair, position).await?;
        }
        if plan.rebuild {
            let emptied = History::empty(key, pair.target.versioning);
            tally.add(copier::transfer(self.route, &pair.source, &plan.writes, &emptied, None).await?);
        }
        let listed = to.history(&self.route.target, key).await.during(to, "list this key", "")?;
        let is_listed = listed.doubt.is_none();
        let copies = with_unlisted_copies(to, &self.route.target, &pair.source, listed).await?;
        let mut after = KeyPair { target: copies, ..pair.clone() };
        after.certain()?;
        reader::read_all_attributes(self.route, &mut after).await?;
        let pairing = self.route.pairing(&after);
        let plan = self.route.plan(&pairing, now)?;
        // Putting a history under versions that the target had can leave their tags and locks for the next pass.
        let is_edited = !pairing.mirrored.is_empty() || self.pending_edits(&after, &plan, now).is_empty();
        if !plan.is_settled() || !is_edited {
            let terms = pairing.terms;
            let differs =
                |version: &Entry| terms.difference(key, version, &after.target.entries[pairing.copy_of(version)?]);
            let what = after.source.entries.iter().find_map(differs).unwrap_or_else(|| "order, tags or lock".into());
            let id = after.source.current().map_or("", |entry| &entry.id);
            return Err(KeyError::corrupt(id, format!("read back from pool {}, it differs in its {what}", to.name())));
        }
        let evidence = self.witness(&after, plan.copies, Some(&pair.target), here);
        let is_synced = self.ledger.is_none() && is_listed && pairing.mirrored.is_empty() && pairing.foreign.is_empty();
        if is_synced {
            let mut so_far = self.evidence.lock();
            so_far.add(evidence);
            so_far.changes.note(self.route, pair, tally.copied_versions > 0);
        }
        tally.add(Tally { changed_keys: 1, synced_keys: is_synced.into(), ..Tally::of(&pair.source) });
        Ok(tally)
    }
}
