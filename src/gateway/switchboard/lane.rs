//! One bucket on one replica: its route, whether its writes are held, and the writes that have yet to end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Place;
use super::changes::{Changes, Effect};
use crate::api::switch::Side;
use crate::core::routing::protocol::{Completion, Gate, Order, Report, Step, Usage, Verdict};
use crate::core::routing::{Routing, SwitchState};
use crate::store::WRITE_TIMEOUT;

/// How long a move's word that its bucket is ready to switch holds.
const READY_LIFE: Duration = Duration::from_secs(5);
const MAX_DOUBTS: usize = 64;
const MAX_PARTNERS: usize = 32;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Hold {
    #[default]
    None,
    /// Once the time has passed, the replica has given this switch up for good.
    Until(Instant),
    Prepared,
    Undecided,
}

#[derive(Default)]
pub struct Lane {
    pub routing: Option<Routing>,
    pub target: Place,
    hold: Hold,
    pub changes: Changes,
    /// Those that the store has in full and has not answered, by serial.
    pub writes: BTreeMap<u64, Effect>,
    /// Those that it never answered, each with the time by which it will have landed if at all.
    doubts: Vec<(Instant, Effect)>,
    /// By side, those that have yet to be answered.
    pub reads: [usize; 2],
    settings_writes: u64,
    pub usage: Usage,
    pub partners: BTreeSet<String>,
    ready_until: Option<Instant>,
    pub completions: BTreeMap<u64, (Completion, Option<Verdict>)>,
    pub old_upload: Option<Instant>,
    /// When it learnt of the last switch.
    pub switched: Option<Instant>,
}

impl Lane {
    pub fn gate(&self) -> Gate {
        match self.hold {
            Hold::Until(end) if Instant::now() < end => Gate::Held,
            Hold::None | Hold::Until(_) => Gate::Open,
            Hold::Prepared => Gate::Prepared,
            Hold::Undecided => Gate::Undecided,
        }
    }

    fn is(&self, test: impl FnOnce(&Routing) -> bool) -> bool {
        self.routing.as_ref().is_some_and(test)
    }

    pub fn holds_writes(&self) -> bool {
        self.gate() != Gate::Open || self.is(|routing| routing.state == SwitchState::Committed)
    }

    pub fn end_of_hold(&self) -> Option<Instant> {
        if let Hold::Until(end) = self.hold { Some(end) } else { None }
    }

    pub fn is_tracked(&self) -> bool {
        self.is(|routing| routing.tracked)
    }

    pub fn is_fenced(&self) -> bool {
        self.is(|routing| routing.fenced && routing.clients == Side::Target)
    }

    pub fn is_on_target(&self) -> bool {
        self.is(|routing| !routing.fenced && routing.clients == Side::Target)
    }

    /// Whether the side that the clients have left can still finish what they began there.
    pub fn has_old_side(&self) -> bool {
        self.is(|routing| routing.tracked && !routing.fenced && routing.switches > 0)
    }

    pub fn is_ready(&self) -> bool {
        self.ready_until.is_some_and(|until| Instant::now() < until)
    }

    pub fn place(&self, side: Side) -> Place {
        self.target.clone().filter(|_| side == Side::Target)
    }

    /// Whether it holds nothing that a switch would need to be safe.
    pub fn is_spare(&self) -> bool {
        self.routing.is_none()
            && self.writes.is_empty()
            && self.doubts.iter().all(|(end, _)| *end <= Instant::now())
            && self.reads == [0, 0]
    }

    pub fn has_usage(&self) -> bool {
        self.usage != Usage::default() || !self.partners.is_empty()
    }

    pub fn add_partner(&mut self, partner: &str) {
        if self.partners.len() < MAX_PARTNERS && !self.partners.contains(partner) {
            self.partners.insert(partner.to_owned());
        }
    }

    /// `is_loaded`: the replica had registered and read the routes before, so every later switch asks it.
    pub fn adopt(&mut self, bucket: &str, routing: &Routing, is_loaded: bool) {
        if self.is(|known| known.revision >= routing.revision) {
            return;
        }
        let is_outsider = self.routing.is_none() && !is_loaded && routing.state == SwitchState::Proposed;
        self.hold = if is_outsider { Hold::Undecided } else { Hold::None };
        if self.routing.as_ref().map_or(0, |known| known.switches) != routing.switches {
            tracing::info!(
                bucket,
                clients = routing.clients.name(),
                fenced = routing.fenced,
                "the clients' side is known"
            );
            (self.switched, self.settings_writes, self.old_upload) = (Some(Instant::now()), 0, None);
            self.changes.clear();
        }
        if !routing.tracked {
            self.changes.clear();
        }
        (self.target, self.routing) =
            (Some(Arc::new(routing.target.clone())), Some(Routing { handover: None, ..routing.clone() }));
    }

    pub fn obey(&mut self, order: &Order) {
        if !self.is(|known| known.revision == order.routing.revision) {
            return;
        }
        self.changes.forget_reported(order.received);
        self.ready_until = order.is_ready.then(|| Instant::now() + READY_LIFE);
        for (ticket, verdict) in &order.verdicts {
            // A late order must not take a verdict back.
            let open =
                self.completions.get_mut(ticket).filter(|(_, given)| matches!(given, None | Some(Verdict::Proceed)));
            open.into_iter().for_each(|(_, given)| *given = Some(verdict.clone()));
        }
        self.settle_doubts();
        let is_clear = self.is_quiet() && self.changes.count() == 0 && self.completions.is_empty();
        self.hold = match (order.step, self.hold) {
            _ if order.routing.state != SwitchState::Proposed => self.hold,
            (Step::Hold(time), Hold::None | Hold::Undecided) => {
                Hold::Until(Instant::now() + Duration::from_millis(time))
            }
            (Step::Prepare, _) if self.gate() == Gate::Held && is_clear => Hold::Prepared,
            (_, hold) => hold,
        };
    }

    fn is_quiet(&self) -> bool {
        self.writes.is_empty() && self.doubts.is_empty()
    }

    pub fn note(&mut self, effect: &Effect) {
        match effect {
            _ if !self.is_tracked() => {}
            Effect::Nothing => {}
            Effect::Keys(keys) => keys.iter().for_each(|(key, change)| self.changes.note(key, *change)),
            Effect::Settings => self.settings_writes += 1,
            Effect::Unknown => self.changes.lose_track(),
        }
    }

    /// It counts as ended now, and again once it can no longer land.
    pub fn doubt(&mut self, mut effect: Effect) {
        self.settle_doubts();
        self.note(&effect);
        if self.doubts.len() >= MAX_DOUBTS {
            (self.doubts, effect) = (Vec::new(), Effect::Unknown);
        }
        if effect != Effect::Nothing {
            self.doubts.push((Instant::now() + WRITE_TIMEOUT, effect));
        }
    }

    fn settle_doubts(&mut self) {
        let settled: Vec<_> = self.doubts.extract_if(.., |(end, _)| *end <= Instant::now()).collect();
        settled.iter().for_each(|(_, effect)| self.note(effect));
    }

    pub fn report(&mut self, most: usize) -> Report {
        self.settle_doubts();
        let (serial, changes) = self.changes.report(most);
        let routing = self.routing.clone().unwrap_or_default();
        let open = self.writes.values().chain(self.doubts.iter().map(|(_, effect)| effect));
        let open = open.filter_map(|effect| if let Effect::Keys(keys) = effect { Some(keys.iter()) } else { None });
        Report {
            serial,
            revision: routing.revision,
            switches: routing.switches,
            gate: self.gate(),
            backlog: self.changes.count() - changes.len(),
            changes,
            in_flight: open.flatten().map(|(key, _)| key.clone()).collect(),
            is_quiet: self.is_quiet(),
            is_in_doubt: !self.doubts.is_empty(),
            stragglers: if routing.fenced { 0 } else { self.reads[routing.clients.other() as usize] },
            losses: self.changes.losses,
            settings_writes: self.settings_writes,
            usage: self.usage.clone(),
            completions: self
                .completions
                .iter()
                .map(|(ticket, (completion, _))| (*ticket, completion.clone()))
                .collect(),
            old_upload_age: self.old_upload.map(|time| time.elapsed().as_millis() as u64),
            ..Report::default()
        }
    }
}
