//! The guard at work: counts a rule again when a wave comes due, lets it go on or holds it, and takes the answer.

use kube::ResourceExt;

use super::census::{Count, Ruling};
use super::runner::{Runner, Trouble};
use crate::api::PolicyVersion;
use crate::api::blocker::{BlockerReason, BlockerSpec, LifecycleBlocker, Resolution, Stream};
use crate::api::policy_status::Backlog;
use crate::core::lifecycle::{Permits, RuleHash};
use crate::engine::blockers::Failure;

/// The most rules that a GuardExceeded message describes.
const MAX_NAMED_RULES: usize = 5;

impl Runner {
    fn guard_blockers(&self) -> impl Iterator<Item = &LifecycleBlocker> {
        self.blockers.open().filter(|blocker| blocker.guards(self.book.generation))
    }

    /// Whether the blocker's message is about this rule. One that is not named after its rules is about them all.
    fn asks_about(&self, blocker: &LifecycleBlocker, rule: RuleHash) -> bool {
        let unsalted = || Failure {
            spec: blocker.spec.clone(),
            salt: String::new(),
            message: String::new(),
            last_error: String::new(),
        };
        match self.book.permits.terms.get(&rule) {
            Some(terms) => terms.blocker == blocker.name_any(),
            None => self.blockers.name(&unsalted()) == blocker.name_any(),
        }
    }

    fn held_rules(&self) -> impl Iterator<Item = RuleHash> {
        let held = self.policy.actions().iter().filter(|action| action.enabled && !self.book.is_active(action));
        held.map(|action| action.hash)
    }

    fn has_asked(&self) -> bool {
        self.held_rules().all(|rule| self.guard_blockers().any(|blocker| self.asks_about(blocker, rule)))
    }

    /// Whether the guard has asked about every rule that it holds, and nobody has asked for a new count.
    pub fn guard_waits(&self) -> bool {
        self.has_asked() && !self.guard_blockers().any(LifecycleBlocker::is_answered)
    }

    /// A guard's blocker that was deleted while no task ran comes back only by a count.
    pub fn count_if_unasked(&mut self) {
        if !self.has_asked() && self.book.status.scan.is_none() {
            self.restart_scan();
        }
    }

    /// Stops the turn for a count if the rules' terms do not cover these deletes.
    pub fn check_terms(&mut self, wanted: impl IntoIterator<Item = (RuleHash, i64)>) -> Result<(), Trouble> {
        let permits = &self.book.permits;
        let short = permits.short_of(wanted, &self.spec.guard, self.now);
        if short.is_subset(&self.just_counted) {
            self.just_counted.retain(|rule| !short.contains(rule));
            return Ok(());
        }
        let lapsed = |rule| permits.cleared.contains(&rule) && permits.has_lapsed(rule, self.now);
        self.recount =
            Count::new(&self.policy, &self.spec.guard, self.now, |rule| short.contains(&rule) || lapsed(rule));
        Err(Trouble::Recount)
    }

    /// Counts one page for the rules that need new terms. Returns whether there were any; nothing is deleted meanwhile.
    pub async fn recount_turn(&mut self) -> Result<bool, Trouble> {
        if self.recount.is_none() && !self.spec.dry_run {
            let (permits, stored) = (&self.book.permits, self.book.status.recount.as_ref());
            let was_counting = |rule: RuleHash| {
                stored.is_some_and(|count| count.rules.iter().any(|tally| tally.rule_hash == rule.to_string()))
            };
            let wanted = |rule| permits.lacks_terms(rule) || (permits.cleared.contains(&rule) && was_counting(rule));
            let needed = stored.is_some() || self.active.actions().iter().any(|it| permits.lacks_terms(it.hash));
            let count = needed.then(|| Count::new(&self.policy, &self.spec.guard, self.now, wanted)).flatten();
            self.recount = count.map(|count| count.resume(stored));
        }
        let Some(mut count) = self.recount.take() else {
            self.book.status.recount = None;
            return Ok(false);
        };
        self.book.status.recount = Some(count.progress.clone());
        if self.count_page(&mut count).await? {
            let rulings = count.rulings(&self.book.permits, self.now);
            self.enact(&rulings, true).await?;
            self.book.status.recount = None;
            self.just_counted.extend(rulings.iter().map(|ruling| ruling.hash));
        } else {
            self.book.status.recount = Some(count.progress.clone());
            self.recount = Some(count);
        }
        Ok(true)
    }

    /// Returns whether the count is complete.
    pub async fn count_page(&mut self, count: &mut Count) -> Result<bool, Trouble> {
        let store = self.store.clone();
        let newest = self.ranking.fresh(&self.policy, store.as_ref(), &self.bucket).await?;
        let complete = count.step(store.as_ref(), &self.bucket, newest.as_deref()).await?;
        self.read_clock().await?;
        Ok(complete)
    }

    /// Settles the count of every rule that is not cleared. Returns what those that passed have due.
    pub async fn settle_guard(&mut self, count: &Count) -> Result<Backlog, Trouble> {
        let rulings = count.rulings(&self.book.permits, self.now);
        self.book.status.held_by_guard = Backlog::default();
        let open = self.enact(&rulings, false).await?;
        self.blockers.supersede(BlockerReason::GuardExceeded, open.as_deref()).await?;
        let mut passed = Backlog::default();
        rulings.iter().filter(|ruling| ruling.excess.is_none()).for_each(|ruling| passed += ruling.due);
        Ok(passed)
    }

    /// Lets the rules that passed act, and opens one blocker for the rest. Returns its name.
    async fn enact(&mut self, rulings: &[Ruling], again: bool) -> Result<Option<String>, Trouble> {
        let held: Vec<_> = rulings.iter().filter(|ruling| ruling.excess.is_some()).collect();
        let failure = self.guard_failure(&held, again);
        let mut permits = self.book.permits.clone();
        for ruling in rulings {
            let mut terms = ruling.terms.clone();
            match failure.as_ref().filter(|_| ruling.excess.is_some()) {
                Some(failure) => {
                    terms.blocker = self.blockers.name(failure);
                    permits.cleared.remove(&ruling.hash);
                }
                None => drop(permits.cleared.insert(ruling.hash)),
            }
            permits.terms.insert(ruling.hash, terms);
        }
        self.permit(permits).await?;
        held.iter().for_each(|ruling| self.book.status.held_by_guard += ruling.due);
        let Some(failure) = failure else { return Ok(None) };
        Ok(Some(self.blockers.raise(failure).await?))
    }

    fn guard_failure(&self, held: &[&Ruling], again: bool) -> Option<Failure> {
        let (first, subject) = (held.first()?, &self.context.subject);
        let describe = |ruling: &&Ruling| {
            format!("Rule {:?} would expire {}.", ruling.rule_id, ruling.excess.as_deref().unwrap_or_default())
        };
        let mut found: Vec<_> = held.iter().take(MAX_NAMED_RULES).map(describe).collect();
        if held.len() > MAX_NAMED_RULES {
            found.push(format!("{} more rules go past the guard too.", held.len() - MAX_NAMED_RULES));
        }
        let version =
            PolicyVersion { name: subject.name.clone(), uid: subject.uid.clone(), generation: self.book.generation };
        let spec = BlockerSpec {
            stream: Stream::Bootstrap,
            reason: BlockerReason::GuardExceeded,
            rule_id: Some(first.rule_id.clone()),
            rule_hash: Some(first.hash.to_string()),
            policies: vec![version],
            ..BlockerSpec::default()
        };
        let message = format!(
            "{} {}; other rules go on. If it is meant, set resolution to Resume, which also allows later waves of up \
             to twice the size. If not, edit the policy. Retry counts again.",
            found.join(" "),
            if again { "Nothing more is deleted for that" } else { "Nothing was deleted for that" }
        );
        let salt = held.iter().map(|ruling| ruling.hash.to_string()).collect();
        Some(Failure { spec, salt, message, last_error: String::new() })
    }

    /// Stored before the rules act: a second count, after some deletes, would judge what is left.
    async fn permit(&mut self, permits: Permits) -> Result<(), Trouble> {
        let before = std::mem::replace(&mut self.book.permits, permits);
        if let Err(error) = self.save().await {
            self.book.permits = before;
            return Err(error.into());
        }
        self.active = self.policy.only(|action| self.book.is_active(action));
        Ok(())
    }

    pub async fn answer_guard(&mut self, blocker: &LifecycleBlocker) -> Result<(), Trouble> {
        if self.held_rules().next().is_some() && blocker.guards(self.book.generation) {
            match blocker.resolution() {
                Resolution::Resume => self.resume_rules(blocker).await?,
                Resolution::Retry => {
                    // The count answers the blocker when it ends.
                    if !self.is_counting() {
                        self.restart_scan();
                    }
                    return Ok(());
                }
                Resolution::Pending | Resolution::Quarantine => return Ok(()),
            }
        }
        Ok(self.blockers.resolve(&blocker.name_any()).await?)
    }

    async fn resume_rules(&mut self, blocker: &LifecycleBlocker) -> Result<(), Trouble> {
        let mut permits = self.book.permits.clone();
        for rule in self.held_rules().filter(|rule| self.asks_about(blocker, *rule)) {
            permits.cleared.insert(rule);
            if let Some(terms) = permits.terms.get_mut(&rule) {
                // However long the answer took, it holds for the count that follows.
                terms.recount_time = terms.recount_time.map(|time| time.max(self.now));
            }
        }
        self.restart_scan();
        if self.held_rules().all(|rule| permits.cleared.contains(&rule)) {
            self.book.status.held_by_guard = Backlog::default();
        }
        self.permit(permits).await
    }
}
