//! Takes one history, and gives what the rules will do to it over time if nobody writes to the key.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::timing::last_instant_of_day;
use super::{Circumstances, Op, Policy, RuleAction, Stay};
use crate::core::history::{Entry, History};

/// Due times are followed exactly for this many steps, and by the day from then on.
const EXACT_STEPS: usize = 16;
/// After this many, the next step is the moment of interest itself, however far off.
const DAILY_STEPS: usize = 128;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Forecast {
    /// In order of time.
    pub events: Vec<Event>,
    /// Why the entries that are still there at the moment of interest stay.
    pub stays: Vec<Stay>,
    /// Entries whose attributes could change the forecast. Reading them can bring up more.
    pub unread: BTreeSet<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub time: Timestamp,
    pub rule: Arc<RuleAction>,
    /// An index into the history that the forecast began with.
    pub entry: usize,
    /// A marker goes above the entry. Otherwise it is deleted for good.
    pub hidden: bool,
}

impl Policy {
    /// Runs from `start.now`, through the moment of interest, until `end`.
    pub fn forecast(&self, history: &History, start: &Circumstances, interest: Timestamp, end: Timestamp) -> Forecast {
        // Markers that the forecast adds have no id, and no events of their own.
        let indexes: BTreeMap<&str, usize> = history.entries.iter().map(|entry| entry.id.as_str()).zip(0..).collect();
        let original = |entry: &Entry| indexes.get(entry.id.as_str()).copied();
        let (mut forecast, mut left) = (Forecast::default(), Cow::Borrowed(history));
        let mut at = Circumstances { read_ahead: Duration::ZERO, ..*start };
        // Each step removes an entry, hides the current one, or moves time on towards `end`.
        for step in 0.. {
            let verdict = self.evaluate(&left, &at);
            forecast.unread.extend(verdict.unread.iter().filter_map(|index| original(&left.entries[*index])));
            for action in &verdict.actions {
                let hides = matches!(action.op, Op::AddMarker { .. }) && action.removed() != action.entries;
                let hidden = hides.then_some((action.entries.start, true));
                for (index, hidden) in action.removed().map(|index| (index, false)).chain(hidden) {
                    let event = |entry| Event { time: at.now, rule: action.rule.clone(), entry, hidden };
                    forecast.events.extend(original(&left.entries[index]).map(event));
                }
            }
            if !verdict.actions.is_empty() {
                left = Cow::Owned(verdict.applied_to(&left, at.now));
                continue;
            }
            if at.now <= interest {
                let stay = |stay: Stay| Some(Stay { entry: original(&left.entries[stay.entry])?, why: stay.why });
                forecast.stays = verdict.stays.into_iter().filter_map(stay).collect();
            }
            let Some(due) = verdict.next_due.filter(|due| *due <= end) else { break };
            let limit = if due <= interest { interest } else { end };
            at.now = match step {
                0..EXACT_STEPS => due,
                DAILY_STEPS.. if due <= interest => interest,
                _ => last_instant_of_day(due).min(limit),
            };
        }
        forecast
    }
}
