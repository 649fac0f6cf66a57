//! The guard at work: counts a rule again when a wave comes due, lets it go on or holds it, and takes the answer.

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::census::{Count, Ruling};
use super::runner::{Runner, Trouble};
use crate::api::PolicyVersion;
use crate::api::blocker::{BlockerSpec, LifecycleBlocker, Reason, Resolution, Stream};
use crate::api::policy_status::Backlog;
use crate::lifecycle::{Permits, RuleHash};
use crate::tasks::ledger::Failure;

/// The most rules that a GuardExceeded message describes.
const MAX_NAMED_RULES: usize = 5;

impl Runner {
    fn guard_blockers(&self) -> impl Iterator<Item = &LifecycleBlocker> {
        self.ledger.open().filter(|blocker| blocker.guards(self.book.generation))
    }

    /// Whether the guard has asked about this generation, and nobody has asked for a new count.
    pub fn guard_waits(&self) -> bool {
        self.guard_blockers().next().is_some() && !self.guard_blockers().any(LifecycleBlocker::is_answered)
    }

    fn guard_holds_a_rule(&self) -> bool {
        self.policy.actions().iter().any(|action| action.enabled && !self.book.is_active(action))
    }

    /// A guard's blocker that was deleted while no task ran comes back only by a count.
    pub fn count_if_unasked(&mut self) {
        if self.guard_holds_a_rule() && self.guard_blockers().next().is_none() && self.book.status.scan.is_none() {
            self.restart_scan();
        }
    }

    /// Stops the turn for a count if the rules' terms do not cover these deletes.
    pub fn check_terms(&mut self, wanted: impl IntoIterator<Item = (RuleHash, i64)>) -> Result<(), Trouble> {
        let permits = &self.book.permits;
        let short = permits.short_of(wanted, &self.spec.guard, self.now);
        if short.is_empty() || short.is_subset(&self.just_counted) {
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
            self.just_counted = rulings.iter().map(|ruling| ruling.hash).collect();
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
        self.ledger.supersede(Reason::GuardExceeded, open.as_deref()).await?;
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
                    terms.blocker = self.ledger.name(failure);
                    permits.cleared.remove(&ruling.hash);
                }
                None => drop(permits.cleared.insert(ruling.hash)),
            }
            permits.terms.insert(ruling.hash, terms);
        }
        self.permit(permits).await?;
        held.iter().for_each(|ruling| self.book.status.held_by_guard += ruling.due);
        let Some(failure) = failure else { return Ok(None) };
        Ok(Some(self.ledger.raise(failure).await?))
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
            reason: Reason::GuardExceeded,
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
        if self.guard_holds_a_rule() && blocker.guards(self.book.generation) {
            match blocker.resolution() {
                Resolution::Resume => self.resume_rules(&blocker.name_any()).await?,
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
        Ok(self.ledger.resolve(&blocker.name_any()).await?)
    }

    /// Clears every rule but those that another blocker asks about.
    async fn resume_rules(&mut self, name: &str) -> Result<(), Trouble> {
        let others: BTreeSet<_> = self.guard_blockers().map(ResourceExt::name_any).filter(|it| it != name).collect();
        let mut permits = self.book.permits.clone();
        for action in self.policy.actions().iter().filter(|action| action.enabled) {
            let terms = permits.terms.get_mut(&action.hash);
            if terms.as_ref().is_some_and(|terms| others.contains(&terms.blocker)) {
                continue;
            }
            if let Some(terms) = terms.filter(|_| permits.cleared.insert(action.hash)) {
                // However long the answer took, it holds for the count that follows.
                terms.recount_time = terms.recount_time.map(|time| time.max(self.now));
                terms.blocker.clear();
            }
            permits.cleared.insert(action.hash);
        }
        self.restart_scan();
        if others.is_empty() {
            self.book.status.held_by_guard = Backlog::default();
        }
        self.permit(permits).await
    }
}
