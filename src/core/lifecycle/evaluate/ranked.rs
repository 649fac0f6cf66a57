//! What `thinning` and `sizeLimit` say of a history's entries. Both judge a version by the others that match.

use std::sync::Arc;

use super::{Finding, Judge};
use crate::core::history::Versioning;
use crate::core::lifecycle::calendar::Calendar;
use crate::core::lifecycle::timing::Written;
use crate::core::lifecycle::{ActionKind, RuleAction, Why};

impl Judge<'_> {
    /// Adds the rule's findings to those of the other rules.
    pub(super) fn find_ranked(&mut self, rule: &Arc<RuleAction>, whole: &mut Finding, each: &mut [Finding]) {
        let history = self.history;
        let top = each.len() - 1;
        let versions: Vec<_> = (0..=top).filter(|at| !history.entries[*at].is_marker()).collect();
        let found = match rule.kind {
            _ if history.is_folder_marker() => Vec::new(),
            ActionKind::SizeLimit => self.oversize(rule, &versions, whole),
            ActionKind::ThinningVersions => self.thinned_versions(rule, &versions),
            _ if history.entries[top].is_marker() => Vec::new(),
            ActionKind::ThinningFolders if rule.folder_of(&history.key).is_none() => Vec::new(),
            _ => vec![(top, self.unranked(rule, top).unwrap_or_else(|| self.thinned_object(rule, top)))],
        };
        for (index, finding) in found {
            each[index] = each[index].clone().or(finding);
        }
    }

    /// Why the version has no rank under the rule, if it has none.
    fn unranked(&mut self, rule: &Arc<RuleAction>, index: usize) -> Option<Finding> {
        let entry = &self.history.entries[index];
        match rule.filter.admits(entry) {
            Some(false) => Some(Finding::Stays(Why::FilterMismatch(rule.clone()))),
            Some(true) if !self.policy.stamp_is_unread(entry) => None,
            _ => {
                self.unread.insert(index);
                Some(Finding::UNREAD)
            }
        }
    }

    fn thinned(&self, rule: &Arc<RuleAction>, calendar: &Calendar, written: Written) -> Finding {
        let (rule, now) = (rule.clone(), self.at.now);
        match calendar.keeper_of(written.listed) {
            _ if !rule.is_settled(written, now) => Finding::Stays(Why::TooYoung(rule)),
            Some(field) => Finding::Stays(Why::KeptByThinning { rule, field }),
            None => Finding::Due(rule, calendar.newest().map_or(now, |newest| newest.min(now))),
        }
    }

    fn thinned_object(&self, rule: &Arc<RuleAction>, top: usize) -> Finding {
        let awaits = || Finding::Stays(Why::AwaitsListing(rule.clone()));
        let Some(backups) = self.at.newest.and_then(|newest| newest.backups.get(&rule.hash)) else { return awaits() };
        if rule.kind == ActionKind::Thinning {
            return self.thinned(rule, &backups.calendar, self.written[top]);
        }
        let Some(folder) = rule.folder_of(&self.history.key).and_then(|name| backups.folder(name)) else {
            return awaits();
        };
        match folder.newest.as_ref().filter(|_| !folder.is_spared) {
            None => Finding::Stays(Why::FolderSpared(rule.clone())),
            Some((written, _)) if self.written[top] > *written => awaits(),
            Some((written, _)) => self.thinned(rule, &backups.calendar, *written),
        }
    }

    /// The current version takes a place, and is never due.
    fn thinned_versions(&mut self, rule: &Arc<RuleAction>, versions: &[usize]) -> Vec<(usize, Finding)> {
        let Some(mut calendar) = rule.calendar() else { return Vec::new() };
        let (top, now) = (self.history.entries.len() - 1, self.at.now);
        if versions.iter().all(|index| *index == top) {
            return Vec::new();
        }
        let unranked: Vec<_> = versions.iter().map(|index| (*index, self.unranked(rule, *index))).collect();
        for (index, _) in unranked.iter().filter(|(_, why)| why.is_none()) {
            let written = self.written[*index];
            if rule.is_settled(written, now) {
                calendar.add(written.listed, &self.history.entries[*index].id);
            } else {
                self.look_again_at(rule.timing.due(written, now).max(written.listed));
            }
        }
        // Once the others are read, any of those that are kept may be due, so its lock is asked for with them.
        let is_open = unranked.iter().any(|(_, why)| why.as_ref().is_some_and(Finding::may_be_due));
        let find = |index: usize| match self.thinned(rule, &calendar, self.written[index]) {
            Finding::Stays(Why::KeptByThinning { .. }) if is_open => Finding::UNREAD,
            finding => finding,
        };
        let noncurrent = unranked.into_iter().filter(|(index, _)| *index < top);
        noncurrent.map(|(index, why)| (index, why.unwrap_or_else(|| find(index)))).collect()
    }

    /// A marker would free nothing, and deleting the current version alone would uncover an older one. So it goes only
    /// with its whole history.
    fn oversize(&mut self, rule: &Arc<RuleAction>, versions: &[usize], whole: &mut Finding) -> Vec<(usize, Finding)> {
        let top = self.history.entries.len() - 1;
        let mut find = |index| self.unranked(rule, index).unwrap_or_else(|| self.oversize_version(rule, index));
        let mut found: Vec<_> = versions.iter().map(|index| (*index, find(*index))).collect();
        let is_plain_object = top == 0 && self.history.versioning == Versioning::Unversioned;
        let Some((_, current)) = found.pop_if(|(at, it)| *at == top && it.may_be_due() && !is_plain_object) else {
            return found;
        };
        if found.iter().all(|(_, older)| matches!(older, Finding::Due(..))) {
            *whole = whole.clone().or(current);
        } else if found.iter().all(|(_, older)| older.may_be_due()) {
            *whole = whole.clone().or(Finding::UNREAD);
        } else {
            found.push((top, Finding::Stays(Why::CoversOlder(rule.clone()))));
        }
        found
    }

    fn oversize_version(&mut self, rule: &Arc<RuleAction>, index: usize) -> Finding {
        let (rule, written, now) = (rule.clone(), self.written[index], self.at.now);
        let Some(usage) = self.at.newest.and_then(|newest| newest.usages.get(&rule.hash)) else {
            return Finding::Stays(Why::AwaitsListing(rule));
        };
        let Some(since) = usage.over_since(self.history, index, written.listed) else {
            return Finding::Stays(Why::WithinLimit(rule));
        };
        let due = rule.timing.due(written, now).max(since.min(now));
        self.look_again_at(due);
        if due > now { Finding::Stays(Why::NotDue { rule, due }) } else { Finding::Due(rule, due) }
    }
}
