//! Runs while a gateway tracks the bucket. After each round of following, it does what the spec calls for next:
//! a baseline, a check, a switch, or the end of the way back. And it says in status what it waits for.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use tokio::time::Instant;

use super::check::{self, Check};
use super::findings::{self, Watcher, has_way_back, quoted};
use super::follower::{Follower, Round};
use super::hold;
use super::ledger::Accounts;
use super::replicas::{Replicas, retire};
use super::routes::Routes;
use crate::api::decommission::{Finding, FindingName, MovePhase, Stage};
use crate::api::reason::Reason;
use crate::api::switch::Side;
use crate::core::migration::pairing::Switched;
use crate::core::migration::verified::CutoverRecord;
use crate::core::routing::Routing;
use crate::engine::blockers::Blockers;
use crate::engine::control::{Health, State, Turn};
use crate::engine::moves::cutover::handler::CutoverHandler;
use crate::engine::moves::cutover::rehearsal;
use crate::engine::moves::step::{MIN_PAUSE, RECHECK, REST_FACTOR, blocked_health};
use crate::engine::moves::summary::{advice, outstanding};
use crate::engine::moves::{Route, Step, Stop, Task, fence, settings};
use crate::engine::retry::backoff;

/// Between rounds while a client waits for an upload, or a switch for the lag to shrink.
const SHORT_PAUSE: Duration = Duration::from_millis(20);
/// An upload from before the switch counts as given up once nobody has worked on it for this long, or for `settleTime`.
const UPLOAD_PATIENCE: Duration = Duration::from_secs(60);
/// How often `status.lastPass` is moved on.
const LAST_PASS_GAP: jiff::SignedDuration = jiff::SignedDuration::from_secs(60);

/// What to show, and how long to pause before the next round.
type Wait = (Health, Duration);

pub struct Pilot<'a> {
    /// The move's own route.
    own: &'a Route<'a>,
    follower: Follower<'a>,
    watcher: Watcher,
    /// A pass that has ended, and whether every replica has been heard since.
    check: Option<(Check, bool)>,
    /// No pass begins before then, and no switch.
    not_before: Instant,
    given_up: (i32, String),
    /// When the identities are next carried over.
    refit_at: Instant,
}

fn waiting(reason: Reason, message: impl Into<String>, pause: Duration) -> ControlFlow<Step, Wait> {
    Continue((Health::new(State::Reconciling, reason, message), pause))
}

impl Pilot<'_> {
    pub async fn run(
        own: &Route<'_>,
        routes: Routes<'_>,
        routing: Routing,
        blockers: &mut Blockers,
        in_hand: &mut Option<Turn>,
    ) -> Result<Step, Stop> {
        let task @ Task { job, context, .. } = own.task;
        let switched = routing.handover.as_ref().map(|handover| Switched {
            horizon: handover.verified.as_deref().and_then(CutoverRecord::parse).map(|record| record.newest()),
            strangers: handover.strangers.clone(),
            ..own.terms.switched.clone().unwrap_or_default()
        });
        let route = &own.leading_from(routing.clients, switched);
        let back = &own.leading_from(routing.clients.other(), own.terms.switched.clone());
        let wants_switch = wanted_side(task, &routing) != routing.clients;
        let accounts = &Accounts::new(routes, wants_switch && task.accepts(FindingName::UnreportedDeletes));
        rehearsal::forget(own);
        let handler = &CutoverHandler::new(route, Some(accounts));
        let follows = routing.clients == Side::Source || has_way_back(job, &own.source, Some(&own.target));
        let follower = Follower {
            route,
            back,
            handler,
            accounts,
            replicas: Replicas::new(routes),
            routing,
            follows,
            reviewed: None,
            carried: Default::default(),
        };
        let (watcher, check, given_up) = Default::default();
        let mut pilot = Pilot {
            own,
            follower,
            watcher,
            check,
            not_before: Instant::now(),
            given_up,
            refit_at: Instant::now() + 2 * MIN_PAUSE,
        };
        if wants_switch || fence::is_stopped(own) {
            fence::enter(own, blockers).await?;
        }
        if !wants_switch {
            fence::leave(own);
        }
        loop {
            let (health, pause) = match pilot.turn(wants_switch, blockers).await? {
                Continue(wait) => wait,
                Break(step) => return Ok(step),
            };
            pilot.show(&health, wants_switch);
            if !pause.is_zero() {
                // It may follow for days, and other buckets must have their turn.
                in_hand.take();
            }
            let is_awaited = pilot.follower.replicas.reports.values().any(|report| !report.completions.is_empty());
            context.cancel.sleep(if is_awaited { SHORT_PAUSE } else { pause }).await?;
        }
    }

    async fn turn(&mut self, wants_switch: bool, blockers: &mut Blockers) -> Result<ControlFlow<Step, Wait>, Stop> {
        self.carry_identities(wants_switch).await?;
        let round = self.follower.round(blockers).await?;
        self.show_lag(&round);
        let (revision, reports) = (self.follower.routing.revision, &self.follower.replicas.reports);
        if reports.values().any(|report| report.revision > revision) {
            let message = "A replica of the gateway follows a newer route than the pools hold.";
            return Ok(Break(Step::waiting(self.phase(wants_switch), Reason::WaitingForGateway, message, MIN_PAUSE)));
        }
        self.watcher.review(&self.follower).await?;
        let has_new_settings =
            self.follower.replicas.routes.journal(|journal| std::mem::take(&mut journal.has_new_settings));
        if has_new_settings || !self.follower.carried.is_empty() {
            // This delivers the verdicts.
            self.follower.poll(false).await?;
            return Ok(Break(Step::Next));
        }
        let job = &self.own.task.job;
        if self.follower.routing.clients == Side::Target && job.spec.stage == Stage::Drain && !wants_switch {
            return self.end_way_back().await;
        }
        if let Some(wait) = self.pass(wants_switch, blockers).await? {
            return Ok(wait);
        }
        if let Some(health) = blocked_health(blockers) {
            return Ok(Continue((health, MIN_PAUSE)));
        }
        match wants_switch {
            true => self.switch(&round, blockers).await,
            false => Ok(self.resting(if round.keys > 0 && round.tally.deferred_keys == 0 {
                MIN_PAUSE / 2
            } else {
                MIN_PAUSE
            })),
        }
    }

    /// No replica reports a change of identities, since it is in no bucket.
    async fn carry_identities(&mut self, wants_switch: bool) -> Result<(), Stop> {
        let (spec, began) = (&self.own.task.job.spec, Instant::now());
        if !spec.identities.are_skipped() && self.follower.routing.clients == Side::Source && began >= self.refit_at {
            settings::catch_up(self.own).await?;
            let gap = if wants_switch { Duration::ZERO } else { spec.catch_up_interval.duration() };
            self.refit_at = Instant::now() + gap.max(2 * MIN_PAUSE).max(began.elapsed() * REST_FACTOR);
        }
        Ok(())
    }

    /// Begins or concludes a pass, if one is owed. `None` if there is nothing to wait for.
    async fn pass(
        &mut self,
        wants_switch: bool,
        blockers: &mut Blockers,
    ) -> Result<Option<ControlFlow<Step, Wait>>, Stop> {
        let (task, routes) = (self.own.task, self.follower.replicas.routes);
        self.check.take_if(|(check, _)| !check.stands(&self.follower));
        if self.check.is_none() {
            self.follower.accounts.books.lock().checked_time = None;
        }
        let is_whole = routes.journal(|journal| journal.is_whole);
        let is_owed = self.check.as_ref().map_or(wants_switch || !is_whole, |(_, is_concluded)| !is_concluded);
        if !self.follower.follows || !is_owed || (is_whole && self.check.is_none() && Instant::now() < self.not_before)
        {
            return Ok(None);
        }
        self.follower.poll(true).await?;
        let (replicas, revision) = (&self.follower.replicas, self.follower.routing.revision);
        let needs_one = wants_switch && replicas.live().next().is_none();
        let unsettled = routes.journal(|journal| journal.unsettled_until).filter(|until| *until > Instant::now());
        let why = replicas.silence().or(needs_one.then(|| replicas.none())).or_else(|| {
            let is_behind = unsettled.is_some() || !replicas.all(|report| report.revision == revision);
            is_behind.then(|| {
                "A replica of the gateway was lost. Its last writes may still land, and a baseline then finds them."
                    .into()
            })
        });
        if let Some(why) = why {
            let is_done = !wants_switch && self.follower.routing.switches > 0;
            return Ok(Some(if is_done {
                self.resting(MIN_PAUSE)
            } else {
                waiting(Reason::WaitingForGateway, why, MIN_PAUSE / 2)
            }));
        }
        let working = |message| Health::new(State::Reconciling, self.working_reason(wants_switch), message);
        let working = match wants_switch || self.follower.routing.switches == 0 {
            true => working("Comparing the two sides, while clients go on."),
            false => self.reached(),
        };
        let Some((check, is_concluded)) = &mut self.check else {
            self.show(&working, wants_switch);
            self.check = check::run(&mut self.follower, wants_switch, blockers).await?.map(|check| (check, false));
            return Ok(Some(Continue((working, Duration::ZERO))));
        };
        if !check.stands(&self.follower) {
            return Ok(Some(Continue((working, Duration::ZERO))));
        }
        *is_concluded = true;
        let mut unreported = std::mem::take(&mut self.follower.accounts.books.lock().unreported);
        routes.journal(|journal| {
            journal.is_whole = true;
            unreported.retain(|key| !journal.pending.contains_key(key));
        });
        if check.may_accuse || unreported.is_empty() {
            let message = format!(
                "Keys have changed on pool {} that no replica of the gateway reported: {}. Find that writer and send it through \
                 the gateway. The switch goes on once a later check finds no more.",
                self.follower.route.from.name(),
                quoted(&unreported)
            );
            findings::set(task, FindingName::DirectWriters, (!unreported.is_empty()).then_some(message));
        }
        if !wants_switch || !(unreported.is_empty() || task.accepts(FindingName::DirectWriters)) {
            if check.may_accuse {
                self.not_before = Instant::now() + task.job.spec.settle_time.duration().max(RECHECK);
            }
            self.check = None;
        }
        Ok(Some(Continue((working, Duration::ZERO))))
    }

    async fn switch(&mut self, round: &Round, blockers: &Blockers) -> Result<ControlFlow<Step, Wait>, Stop> {
        let task = self.own.task;
        let kept = self.follower.accounts.books.lock().kept.clone();
        let message = || {
            format!(
                "Pool {} lacks versions that pool {} has, and no replica of the gateway reported their deletion: {}. If they \
                 were lost, restore them. If they were deleted, accept this, and they are removed from the other pool too.",
                self.follower.route.from.name(),
                self.follower.route.to.name(),
                quoted(kept.keys())
            )
        };
        findings::set(task, FindingName::UnreportedDeletes, (!kept.is_empty()).then(message));
        let set_aside: Vec<_> = blockers.keys().filter(|_| self.follower.routing.switches > 0).collect();
        let message = format!(
            "These keys are quarantined, so the other side has not followed what clients did to them: {}. Set their blockers' \
             resolution to Retry, or accept that clients then read what that side has.",
            quoted(&set_aside)
        );
        findings::set(task, FindingName::QuarantinedKeys, (!set_aside.is_empty()).then_some(message));
        let (stopped, partners) = task.tracker.read(|status| {
            let is_of_partners = |finding: &&Finding| finding.name == FindingName::CopiesBetweenBuckets;
            let bars = || outstanding(&task.job.spec, status).filter(|finding| finding.bars(Stage::Cutover));
            let changed = status.findings.iter().find(|finding| finding.name == FindingName::SettingsChanged);
            let changed = changed.filter(|_| !task.job.spec.accepts(FindingName::SettingsChanged, &status.name));
            let advice = advice(bars().filter(|finding| !is_of_partners(finding)), false);
            let changed = changed.map(|finding| format!("{:?}: {}", finding.name, finding.message));
            (advice.or(changed), bars().find(is_of_partners).map(|finding| finding.message.clone()))
        });
        self.follower.replicas.is_ready = stopped.is_none() && self.check.is_some();
        if let Some(advice) = stopped {
            // What Plan finds is looked at again by the next step.
            let is_watched = task.tracker.read(|status| {
                outstanding(&task.job.spec, status)
                    .all(|finding| finding.name.is_of_clients() || !finding.bars(Stage::Cutover))
            });
            if !is_watched && self.not_before + RECHECK < Instant::now() {
                return Ok(Break(Step::Next));
            }
            return Ok(Continue((Health::new(State::Stalled, Reason::FindingsNotAccepted, advice), MIN_PAUSE)));
        }
        if let Some(wait) = self.obstacle(round, partners) {
            return Ok(wait);
        }
        let Some((check, _)) = &self.check else {
            return Ok(waiting(self.working_reason(true), "Waiting to compare the two sides again.", MIN_PAUSE));
        };
        let is_fit = |follower: &Follower<'_>| {
            let is_clear = follower.replicas.all(|report| report.completions.is_empty() && report.obstacle.is_none());
            is_clear
                && !follower.replicas.routes.journal(|journal| journal.has_new_settings)
                && !follower.replicas.reports.is_empty()
        };
        if let Some(why) = hold::switch(&mut self.follower, check, blockers, is_fit).await? {
            self.given_up = (self.given_up.0 + 1, why);
            self.not_before = Instant::now() + backoff(self.given_up.0).min(2 * RECHECK);
            return Ok(waiting(
                Reason::WaitingToSwitch,
                format!("The switch was given up. {}", self.given_up.1),
                SHORT_PAUSE,
            ));
        }
        fence::leave(self.own);
        self.show(&self.reached(), false);
        Ok(Break(Step::Next))
    }

    /// What a switch waits for that needs no person.
    fn obstacle(&self, round: &Round, partners: Option<String>) -> Option<ControlFlow<Step, Wait>> {
        let replicas = &self.follower.replicas;
        let unfit = replicas.live().find_map(|replica| {
            let obstacle = replicas.reports.get(&replica.id)?.obstacle.as_ref()?;
            Some(format!("Gateway replica {:?} cannot use the target: {obstacle}", replica.name))
        });
        if let Some(why) = replicas.silence().or(unfit).or_else(|| replicas.reports.is_empty().then(|| replicas.none()))
        {
            return Some(waiting(Reason::WaitingForGateway, why, MIN_PAUSE / 2));
        }
        if let Some(why) = &round.tally.deferred_because {
            return Some(waiting(Reason::WaitingForSource, why, MIN_PAUSE / 4));
        }
        let max_hold = self.own.task.job.spec.cutover.unwrap_or_default().max_hold;
        let (why, pause) = match partners {
            Some(why) => (why, MIN_PAUSE / 4),
            _ if Instant::now() < self.not_before && self.given_up.0 > 0 => {
                (format!("The switch was given up, and is tried again. {}", self.given_up.1), MIN_PAUSE / 4)
            }
            _ if !self.own.tracker.is_quiet() || !replicas.all(|report| !report.is_in_doubt) => {
                ("A write got no answer, and may still land.".into(), MIN_PAUSE / 4)
            }
            _ if !replicas.all(|report| report.completions.is_empty()) => {
                ("An upload from before the last switch is being completed.".into(), SHORT_PAUSE)
            }
            // The hold has one more such round, and waits for the writes in flight before it.
            _ if round.took * 2 > hold::budget(max_hold.0) || !replicas.all(|report| report.backlog == 0) => {
                let why = format!(
                    "Syncing what clients change meanwhile takes too long for a hold of {}.",
                    String::from(max_hold)
                );
                (why, Duration::ZERO)
            }
            _ => return None,
        };
        Some(waiting(Reason::WaitingToSwitch, why, pause))
    }

    /// Drain aborts the uploads from before the switch, so it waits for those that are still being sent.
    async fn end_way_back(&mut self) -> Result<ControlFlow<Step, Wait>, Stop> {
        let (own, replicas) = (self.own, &self.follower.replicas);
        if let Err(Stop::Blocked(health, _)) = own.task.may_begin(Stage::Drain) {
            let is_due = self.not_before + RECHECK < Instant::now();
            return Ok(if is_due { Break(Step::Next) } else { Continue((health, MIN_PAUSE)) });
        }
        let patience = own.task.job.spec.settle_time.duration().max(UPLOAD_PATIENCE);
        let switched = own.tracker.read(|status| status.switch.as_ref()?.switch_time);
        let now = own.task.context.control.now();
        let is_recent = switched.is_some_and(|time| now.duration_since(time).unsigned_abs() < patience)
            || replicas
                .reports
                .values()
                .filter_map(|report| report.old_upload_age)
                .any(|age| Duration::from_millis(age) < patience);
        let is_completing = replicas.reports.values().any(|report| !report.completions.is_empty());
        if is_completing || (is_recent && !own.from.uploads(&own.source, None, None).await?.uploads.is_empty()) {
            let message = "The clients are on the target. Drain begins once the uploads from before the switch have ended or lie idle.";
            return Ok(waiting(Reason::UploadsUnderWay, message, MIN_PAUSE));
        }
        retire(replicas.routes, &self.follower.routing).await?;
        Ok(Break(Step::Next))
    }

    fn resting(&self, pause: Duration) -> ControlFlow<Step, Wait> {
        Continue((self.reached(), pause))
    }

    /// For clients that are on the side that the spec asks for.
    fn reached(&self) -> Health {
        let (phase, routing) = (self.phase(false), &self.follower.routing);
        let mut message = String::from(match phase {
            MovePhase::InSync => "The target follows the source. Set spec.stage to Cutover to switch the clients.",
            MovePhase::RolledBack => {
                "The clients are on the source, and the target follows it. Take the bucket off spec.rollBack to switch again."
            }
            _ if routing.fenced => {
                "The gateway refuses writes, and the target has them all. Give the clients its address."
            }
            _ if !has_way_back(&self.own.task.job, &self.own.source, Some(&self.own.target)) => {
                "The gateway sends clients to the target. Set spec.stage to Drain to empty the source."
            }
            _ => {
                "The gateway sends clients to the target, and the source follows it. List the bucket in spec.rollBack to go back, \
                  or set spec.stage to Drain to empty the source."
            }
        });
        message.extend(self.follower.replicas.silence().map(|why| format!(" {why}")));
        Health::new(State::Ready, phase.into(), message)
    }

    fn phase(&self, wants_switch: bool) -> MovePhase {
        let job = &self.own.task.job;
        match self.follower.routing.clients {
            _ if wants_switch => MovePhase::CuttingOver,
            Side::Target => MovePhase::CutOver,
            Side::Source if job.spec.rolls_back(&job.status.name) => MovePhase::RolledBack,
            Side::Source => MovePhase::InSync,
        }
    }

    fn working_reason(&self, wants_switch: bool) -> Reason {
        match self.follower.routing.clients {
            Side::Target => Reason::RollingBack,
            Side::Source if wants_switch => Reason::CuttingOver,
            Side::Source => Reason::Copying,
        }
    }

    fn show(&self, health: &Health, wants_switch: bool) {
        let Task { tracker, job, .. } = self.own.task;
        let phase = match (health.state, self.phase(wants_switch)) {
            (State::Stalled, _) => MovePhase::Blocked,
            (State::Reconciling, MovePhase::InSync | MovePhase::RolledBack) => MovePhase::Copying,
            (_, phase) => phase,
        };
        let mut health = health.clone();
        if (health.state, phase, job.spec.stage) == (State::Ready, MovePhase::CutOver, Stage::Drain) {
            health.state = State::Reconciling;
        }
        let why = (wants_switch && health.state != State::Ready).then(|| health.message.clone());
        if tracker.read(|status| (status.phase, status.health()) != (phase, health.clone())) {
            self.follower.replicas.routes.update(|switch| switch.waiting_because = why);
            tracker.rest(phase, &health);
        }
    }

    fn show_lag(&self, round: &Round) {
        let (replicas, now) = (&self.follower.replicas, self.own.task.context.control.now());
        let is_known =
            self.follower.follows && replicas.silence().is_none() && replicas.routes.journal(|it| it.is_whole);
        let keys = round.keys + self.follower.accounts.books.lock().kept.len();
        self.own.tracker.update(|status| {
            let switch = status.switch.get_or_insert_default();
            (switch.lag_keys, switch.lag_seconds) =
                is_known.then(|| (keys as i64, round.lag.as_secs().cast_signed())).unzip();
            switch.replicas = replicas.live().map(|replica| replica.name.clone()).collect();
            switch.replicas.sort();
            let last =
                status.last_pass.as_mut().filter(|last| now.duration_since(last.completion_time) > LAST_PASS_GAP);
            if let Some(last) = last.filter(|_| is_known) {
                (last.start_time, last.completion_time) = (now.checked_sub(round.lag + round.took).unwrap_or(now), now);
                (last.behind_versions, last.behind_bytes) = (round.tally.copied_versions, round.tally.copied_bytes);
                last.deferred_keys = round.tally.deferred_keys;
            }
        });
    }
}

/// Once the clients are on the target, only `rollBack` takes them back.
fn wanted_side(Task { job, .. }: &Task, routing: &Routing) -> Side {
    match job.spec.stage {
        _ if job.spec.rolls_back(&job.status.name) => Side::Source,
        Stage::Cutover | Stage::Drain => Side::Target,
        Stage::Plan | Stage::Copy => routing.clients,
    }
}
