//! One run: a storm of events, each in the middle of a call or in a lull, and then a calm in which the work must finish.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::check::{self, Cause, Promise};
use super::cluster::{Cluster, replica_in};
use super::faults::WRITE_TIMEOUT;
use super::replica::Replica;
use super::rules::{Policy, Rule};
use super::scenario::{self, MIDNIGHT};
use super::world::{BUCKET, Side, World, note};
use super::{clients, people};
use crate::api::decommission::{MovePhase, Stage, Verify};
use crate::api::names;
use crate::core::history::Versioning;

const MAX_CALM: Duration = Duration::from_secs(3600);
const CALM_LOOK_GAP: Duration = Duration::from_secs(16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Event {
    Client,
    Answer,
    NextStage,
    EarlierStage,
    SuspendMove,
    PolicyChange,
    Crash,
    Terminate,
    Pause,
    Outage,
    Backup,
    Restore,
    Recreate,
    Straggler,
    Intruder,
    Rot,
    Deny,
    TierOrReplica,
    EnableVersioning,
    LogTrouble,
}

/// Each with its weight. A run has all of the first kinds, and some of the second.
const ALWAYS: [(Event, usize); 3] = [(Event::Client, 10), (Event::Answer, 5), (Event::NextStage, 4)];
const SOMETIMES: [(&[Event], usize); 16] = [
    (&[Event::EarlierStage], 1),
    (&[Event::SuspendMove], 1),
    (&[Event::PolicyChange], 3),
    (&[Event::Crash], 3),
    (&[Event::Terminate], 1),
    (&[Event::Pause], 2),
    (&[Event::Outage], 1),
    (&[Event::Backup, Event::Restore], 1),
    (&[Event::Recreate], 1),
    (&[Event::Straggler], 2),
    (&[Event::Intruder], 1),
    (&[Event::Rot], 2),
    (&[Event::Deny], 1),
    (&[Event::TierOrReplica], 2),
    (&[Event::EnableVersioning], 1),
    (&[Event::LogTrouble], 3),
];

struct Director<'a> {
    world: &'a Arc<World>,
    replicas: Vec<Arc<Replica>>,
    /// Those that were told to stop, and may still be running.
    leaving: Vec<Arc<Replica>>,
    backup: Option<Cluster>,
    /// When a Cutover was last seen to be asked for or under way.
    cutover_asked: Option<Instant>,
}

pub async fn direct(world: &Arc<World>) {
    let (dice, scenario) = (&world.dice, &world.scenario);
    world.checker.lock().clients = Some(Side::Source);
    scenario::furnish(world);
    check::look_at_source(world);
    if !scenario.moves || scenario.restores || dice.percent(65) {
        let mut policy = Policy::draw(dice, Side::Source, MIDNIGHT);
        policy.rules.extend(scenario.restores.then_some((Rule::NONCURRENT, true)));
        people::apply_policy(world, "first", policy);
    }
    if scenario.target_policy {
        people::apply_policy(world, "target", Policy::draw(dice, Side::Target, MIDNIGHT));
    }
    if scenario.moves {
        people::create_move(world, scenario.move_spec(dice));
    }
    let replicas = (0..scenario.replicas).map(|_| Replica::start(world)).collect();
    let mut director = Director { world, replicas, leaving: Vec::new(), backup: None, cutover_asked: None };
    director.storm().await;
    director.calm().await;
    director.stop_all();
    if scenario.archives() {
        sleep(WRITE_TIMEOUT * 2).await;
        check::safekeeping::restore_all(world).await.unwrap_or_else(|violation| world.fail(violation));
    }
}

impl Director<'_> {
    async fn storm(&mut self) {
        let (world, dice) = (self.world, &self.world.dice);
        let mut events: Vec<_> = ALWAYS.iter().flat_map(|(event, weight)| vec![*event; *weight]).collect();
        events.extend(SOMETIMES.iter().filter(|_| dice.percent(40)).flat_map(|(kinds, weight)| kinds.repeat(*weight)));
        for _ in 0..dice.within(10..=50) {
            self.direct_clients();
            let event = dice.pick(&events);
            {
                let faults = &mut *world.faults.lock();
                (faults.calls_to_cue, faults.crash_is_next) = (dice.within(1..=40), event == Event::Crash);
            }
            let _ = timeout(dice.millis(0..=8000), world.cue.notified()).await;
            if world.has_failed() {
                return;
            }
            self.direct_clients();
            self.stage(event).await;
        }
    }

    /// Clients stop when Cutover is asked for. They go back only once status shows the earlier stage,
    /// and no tag that says otherwise can still land.
    fn direct_clients(&mut self) {
        let world = self.world;
        let moving = world.cluster.lock().moving.as_ref().map(|moving| {
            let shown = moving.status.claim.as_deref().is_some_and(|claim| !claim.ends_with("copying"));
            (moving.spec.stage, shown, moving.status.observed_generation == moving.generation)
        });
        let Some((stage, shown, observed)) = moving else { return };
        if stage >= Stage::Cutover || (self.cutover_asked.is_some() && !observed) {
            self.cutover_asked = Some(Instant::now());
        }
        // The old task may have run until just now, so the wait begins at the first look that finds it gone.
        self.cutover_asked.take_if(|asked| asked.elapsed() > WRITE_TIMEOUT + Duration::from_secs(8));
        let was_cut = check::has_cut_over(world);
        let clients = &mut world.checker.lock().clients;
        let side = match *clients {
            _ if shown => Some(Side::Target),
            Some(Side::Target) => return,
            _ => (self.cutover_asked.is_none() && !was_cut).then_some(Side::Source),
        };
        if std::mem::replace(clients, side) != side {
            note!(world, "clients now use {side:?}");
        }
    }

    /// The replica that holds the source's Lease, as a rule, or one that helps it.
    fn victim(&self) -> usize {
        let cluster = self.world.cluster.lock();
        let helper = cluster.lent(names::ORDER).pop().filter(|_| self.world.dice.percent(50));
        let holder = helper.and_then(|(range, _)| replica_in(&range.holder?)).or(cluster.holder(Side::Source));
        self.replicas.iter().position(|it| Some(it.id) == holder).unwrap_or(0)
    }

    fn stop_all(&mut self) {
        self.replicas.drain(..).chain(self.leaving.drain(..)).for_each(|replica| replica.crash());
    }

    async fn stage(&mut self, event: Event) {
        let (world, dice, scenario) = (self.world, &self.world.dice, &self.world.scenario);
        let (source, key) = (world.store(Side::Source), dice.pick(&scenario.keys));
        let fault = |name: &'static str| {
            world.count(name);
            note!(world, "{name}");
        };
        match event {
            Event::Client => (0..dice.within(1..=2)).for_each(|_| clients::work(world)),
            Event::Answer if scenario.obedient => people::follow_advice(world),
            Event::Answer => people::answer_at_random(world),
            Event::NextStage if people::accept_findings(world) => {}
            Event::NextStage => people::edit_move(world, |spec| {
                spec.suspend = false;
                spec.stage = match spec.stage {
                    Stage::Plan => Stage::Copy,
                    Stage::Copy => dice.pick(&[Stage::Copy, Stage::Cutover, Stage::Cutover, Stage::Drain]),
                    _ => Stage::Drain,
                }
            }),
            // Cutover's tag could land after the stage that wrote it has gone, which is a known window.
            Event::EarlierStage | Event::Recreate
                if self.cutover_asked.is_some() && scenario.weather.late > 0 && !check::has_cut_over(world) => {}
            Event::EarlierStage => people::edit_move(world, |spec| spec.stage = dice.pick(&[Stage::Plan, Stage::Copy])),
            Event::SuspendMove => people::edit_move(world, |spec| spec.suspend ^= true),
            Event::PolicyChange => {
                world.count("policy changes");
                people::change_a_policy(world);
            }
            Event::Crash | Event::Terminate => {
                let old = self.replicas.remove(self.victim());
                if event == Event::Crash {
                    fault("fault: crash");
                    check::on_crash(world, Some(old.id));
                    old.crash();
                } else {
                    fault("fault: SIGTERM");
                    old.terminate();
                    self.leaving.push(old);
                }
                self.replicas.push(Replica::start(world));
            }
            Event::Pause => {
                fault("fault: pause");
                self.replicas[self.victim()].pause(dice.millis(1000..=40_000));
            }
            Event::Outage => {
                let (part, time) = (dice.below(3) as usize, dice.millis(1000..=25_000));
                note!(world, "{} is down for {time:?}", ["the source", "the target", "the API server"][part]);
                check::on_interruption(world);
                world.faults.lock().outages[part] = Some(Instant::now() + time);
            }
            Event::Backup => {
                note!(world, "the cluster is backed up");
                self.backup = Some(world.cluster.lock().clone());
            }
            Event::Restore => {
                let Some(backup) = self.backup.clone() else { return };
                fault("fault: cluster restored");
                check::on_crash(world, None);
                check::on_status_lost(world);
                self.stop_all();
                sleep(WRITE_TIMEOUT).await;
                // Cutover's tag may have landed meanwhile.
                check::on_status_lost(world);
                world.edit_cluster(|cluster| *cluster = backup);
                self.replicas = (0..scenario.replicas).map(|_| Replica::start(world)).collect();
            }
            Event::Recreate if scenario.moves => {
                fault("fault: move re-created");
                check::on_status_lost(world);
                people::create_move(world, scenario.move_spec(dice));
            }
            Event::Straggler if scenario.moves => clients::straggle(world, key),
            Event::Intruder if scenario.moves => clients::intrude(world, key),
            Event::Rot if scenario.verify == Verify::ReadBack => self.rot(key),
            Event::Deny => {
                note!(world, "the right to delete {key} changes");
                world.checker.lock().denied.insert(key);
                let denied = &mut world.faults.lock().denied;
                if !denied.remove(key) {
                    denied.insert(key);
                }
            }
            Event::TierOrReplica if scenario.tiered || scenario.replicates => self.set_down(dice.percent(60)),
            Event::EnableVersioning => {
                note!(world, "person switches versioning on");
                source.configure(BUCKET, |bucket| bucket.versioning = Versioning::Enabled);
                check::look_at_source(world);
            }
            Event::LogTrouble => self.trouble_the_log(),
            Event::Recreate | Event::Straggler | Event::Intruder | Event::Rot | Event::TierOrReplica => {}
        }
    }

    /// A copy's bytes go bad on the target's disks, before Drain can have read them.
    fn rot(&self, key: &'static str) {
        let (world, target) = (self.world, self.world.store(Side::Target));
        if !target.has_bucket(BUCKET) || check::has_cut_over(world) {
            return;
        }
        let Some(stored) = world.dice.any(&target.entries(BUCKET, key)).filter(|it| !it.body.is_empty()) else {
            return;
        };
        world.count("fault: stored bytes rot");
        target.tamper(BUCKET, key, &stored.entry.id, |stored| stored.body = [b"?", &stored.body[1..]].concat().into());
        check::disturb(world, key, Cause::Rot);
        check::look(world, Side::Target, key);
    }

    fn trouble_the_log(&self) {
        let (world, dice, source) = (self.world, &self.world.dice, self.world.store(Side::Source));
        let Some(filer) = dice.any(world.scenario.filers) else { return };
        let name = match dice.below(if world.scenario.sound_log { 3 } else { 5 }) {
            0 => {
                world.cluster.lock().policies.iter_mut().for_each(|policy| policy.bookmark = None);
                "fault: cursors lost"
            }
            1 | 2 => {
                // The first filer never stays down, for then no write would be logged.
                source.set_filer_down(filer, filer != "f1" && dice.percent(60));
                "fault: filer restarts"
            }
            3 => {
                source.lose_events(filer, source.time() - dice.millis(0..=100_000));
                "fault: log loses events"
            }
            _ => {
                source.replace_log(filer);
                "fault: log replaced"
            }
        };
        world.count(name);
        note!(world, "{name} ({filer})");
    }

    fn set_down(&self, down: bool) {
        let (world, source) = (self.world, self.world.store(Side::Source));
        note!(world, "the source's tier and replica are {}", if down { "down" } else { "up" });
        source.set_tier_down(BUCKET, down);
        if world.scenario.replicates {
            source.set_replica_down(BUCKET, down);
            check::look_at_source(world);
        }
    }

    async fn calm(&mut self) {
        let (world, source) = (self.world, self.world.store(Side::Source));
        if world.has_failed() {
            return;
        }
        note!(world, "the faults stop");
        {
            let faults = &mut *world.faults.lock();
            (faults.calm, faults.calls_to_cue, faults.outages) = (true, 0, [None; 3]);
        }
        self.set_down(false);
        let clients = world.checker.lock().clients;
        let in_cutover = clients.is_none() && !check::has_cut_over(world);
        world.scenario.filers.iter().for_each(|filer| source.set_filer_down(filer, false));
        people::edit_move(world, |spec| (spec.stage, spec.suspend) = (Stage::Drain, false));
        self.direct_clients();
        if world.dice.percent(70) {
            for (key, entries) in source.contents(BUCKET) {
                for held in entries.iter().filter(|it| it.entry.attributes.as_ref().is_some_and(|it| it.legal_hold)) {
                    if in_cutover {
                        check::disturb(world, &key, Cause::Straggler);
                    }
                    source.edit(BUCKET, &key, &held.entry.id, |attributes| attributes.legal_hold = false).unwrap();
                }
            }
        }
        let began = Instant::now();
        loop {
            match world.scenario.obedient {
                true => people::follow_advice(world),
                false => people::answer_with_care(world),
            }
            if world.scenario.moves {
                people::accept_findings(world);
                people::release_half_claim(world);
            }
            let look = Instant::now() + CALM_LOOK_GAP;
            while !world.has_failed() && tokio::time::timeout_at(look, world.cue.notified()).await.is_ok() {}
            if world.has_failed() {
                return;
            }
            match check::unfinished(world) {
                None => break,
                Some(what) if began.elapsed() > MAX_CALM => return world.fail(Promise::Finishes.broken(what)),
                Some(_) => {}
            }
        }
        let last_request = world.faults.lock().last_arrival;
        if let Some(arrival) = last_request.filter(|arrival| *arrival > Instant::now()) {
            tokio::time::sleep_until(arrival + Duration::from_millis(1)).await;
        }
        check::at_the_end(world);
        let phase = world.cluster.lock().moving.as_ref().map(|moving| moving.status.phase);
        world.count(match phase {
            None => "end: policies alone",
            Some(MovePhase::Complete) => "end: Complete",
            Some(_) => "end: Retained",
        });
    }
}
