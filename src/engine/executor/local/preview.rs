//! Judges a batch as the executor would, sends nothing, and gives what would go.

use super::{Local, Plan, Run};
use crate::core::history::Entry;
use crate::engine::executor::{Batch, Interruption, Outcome};

/// An entry that an order would destroy or hide, or an upload that it would abort.
pub struct Doomed {
    pub order: usize,
    /// As in an audit line.
    pub act: &'static str,
    pub rule_id: String,
    pub entry: Option<Entry>,
    pub upload_id: Option<String>,
}

impl Doomed {
    pub fn destroyed_version(&self) -> Option<&Entry> {
        self.entry.as_ref().filter(|entry| !entry.is_marker() && self.act != "AddMarker")
    }
}

impl Local {
    /// It settles the orders that would do nothing, and leaves out those that are settled. A key's entries come oldest first.
    pub async fn preview(
        &self,
        batch: Batch<'_>,
        outcomes: &mut [Option<Outcome>],
    ) -> Result<Vec<Doomed>, Interruption> {
        let mut run = Run { local: self, batch, outcomes: vec![None; batch.orders.len()] };
        let Plan { hidings, removals, exposed, tops, aborts } =
            run.plan().await?.map(|(plan, _)| plan).unwrap_or_default();
        let mut steps: Vec<_> = hidings.into_iter().chain(removals).chain(tops).collect();
        steps.extend(exposed.into_iter().map(|exposed| exposed.step));
        steps.sort_by_key(|step| (run.key(step.order), step.at));
        let describe = |order, due, entry: Option<&Entry>| {
            let act = run.deleter().act(due);
            let (rule_id, upload_id) = (act.rule_id.unwrap_or_default().to_owned(), act.upload_id.map(str::to_owned));
            Doomed { order, act: act.audit, rule_id, entry: entry.cloned(), upload_id }
        };
        let mut doomed = Vec::new();
        for step in &steps {
            let displaced = step.displaced.as_deref().map(|null| describe(step.order, &step.due, Some(null)));
            doomed.extend(displaced.map(|null| Doomed { act: "DeleteObject", ..null }));
            doomed.push(describe(step.order, &step.due, Some(&step.entry)));
        }
        doomed.extend(aborts.iter().map(|(order, due)| describe(*order, due, None)));
        for (known, found) in outcomes.iter_mut().zip(&run.outcomes) {
            *known = known.take().or_else(|| found.clone());
        }
        doomed.retain(|it| outcomes[it.order].is_none());
        Ok(doomed)
    }
}
