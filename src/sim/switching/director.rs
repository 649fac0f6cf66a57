//! Takes one seed's bucket through its switches and its Drain, strikes at the processes, and judges how it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout};

use super::clients::{self, Act, KEYS, fresh_value};
use super::operator::Operator;
use super::register::bodies;
use super::replica::Replica;
use super::{BUCKET, World};
use crate::api::Span;
use crate::api::blocker::Resolution;
use crate::api::decommission::{AcceptedFinding, DecommissionSpec, FindingName, MovePhase, Stage};
use crate::api::switch::{CutoverMode, CutoverSpec, Side};
use crate::sim::check::{Promise, Violation};

const TICK: Duration = Duration::from_millis(500);
/// After this long at one phase, the faults end; and after ten times as long, it is stuck.
const PATIENCE: Duration = Duration::from_secs(90);

struct Director {
    world: Arc<World>,
    operator: Operator,
    /// What has been written past the gateway, if this seed has such a writer.
    strays: Option<Vec<(String, Bytes)>>,
    /// Some of what a move had noted may be lost, so Drain may ask.
    may_ask: bool,
}

pub async fn direct(world: &Arc<World>) -> Result<(), Violation> {
    let dice = &world.dice;
    for _ in 0..dice.within(0..=10) {
        clients::apply(world, Side::Source, dice.pick(&KEYS), dice.pick(&[Act::Put, Act::Put, Act::Delete]));
        sleep(dice.millis(1..=2000)).await;
    }
    (0..dice.within(1..=3)).for_each(|_| Replica::start(world));
    let callers: Vec<_> = (0..2).map(|_| tokio::spawn(clients::call_on(world.clone()))).collect();
    let strays = dice.percent(15).then(Vec::new);
    let accepted = strays.iter().map(|_| FindingName::DirectWriters).chain([FindingName::QuarantinedKeys]);
    let accepted = accepted.map(|name| AcceptedFinding { name, bucket: "*".into() });
    let spec = DecommissionSpec {
        cutover: Some(CutoverSpec { mode: CutoverMode::Gateway, ..CutoverSpec::default() }),
        accept_findings: accepted.collect(),
        settle_time: Span::from_secs(2),
        ..DecommissionSpec::between("old", "new")
    };
    let mut director = Director { world: world.clone(), operator: Operator::new(world, spec), strays, may_ask: false };
    if dice.percent(50) {
        director.reach(Stage::Copy, false, MovePhase::InSync).await?;
    }
    for _ in 0..dice.pick(&[0, 1, 1, 2]) {
        director.reach(Stage::Cutover, false, MovePhase::CutOver).await?;
        director.reach(Stage::Cutover, true, MovePhase::RolledBack).await?;
    }
    if dice.percent(50) {
        director.reach(Stage::Cutover, false, MovePhase::CutOver).await?;
    }
    director.reach(Stage::Drain, false, MovePhase::Complete).await?;
    callers.iter().for_each(|caller| caller.abort());
    sleep(Duration::from_secs(20)).await;
    director.judge()
}

impl Director {
    async fn reach(&mut self, stage: Stage, rolls_back: bool, phase: MovePhase) -> Result<(), Violation> {
        let world = self.world.clone();
        let roll_back = rolls_back.then(|| BUCKET.to_owned()).into_iter().collect();
        self.operator.edit(|spec| (spec.stage, spec.roll_back) = (stage, roll_back)).await;
        let (began, is_fickle) = (Instant::now(), stage == Stage::Cutover && world.dice.percent(10));
        loop {
            let is_in_switch = timeout(TICK, self.operator.on_order.notified()).await.is_ok();
            if is_in_switch {
                sleep(world.dice.millis(0..=40)).await;
            }
            self.strike(if is_in_switch { 30 } else { 300 }, is_in_switch).await;
            let status = self.operator.status();
            if status.phase == phase || (is_fickle && is_in_switch) || world.run.lock().violation.is_some() {
                world.count("phases reached");
                sleep(world.dice.millis(0..=4000)).await;
                return Ok(());
            }
            for blocker in self.operator.plane.open_blockers() {
                match blocker.spec.key.as_deref() {
                    None if self.may_ask && stage == Stage::Drain => world.count("questions answered"),
                    // Neither a stray write nor an upload whose client got no answer may be dropped unasked.
                    Some(key)
                        if key.starts_with("upload-") || self.strays.as_ref().is_some_and(|it| !it.is_empty()) =>
                    {
                        self.may_ask = true;
                        world.count("keys set aside");
                        self.operator.plane.answer(&blocker, Resolution::Quarantine);
                        continue;
                    }
                    _ => {
                        return Err(Promise::Finishes.broken(format!("{:?} {:?}", blocker.spec, blocker.status)));
                    }
                }
                self.operator.plane.answer(&blocker, Resolution::Resume);
            }
            if status.phase == MovePhase::Retained {
                return Ok(());
            }
            if began.elapsed() > PATIENCE {
                world.has_faults.store(false, Ordering::Relaxed);
            }
            if began.elapsed() > PATIENCE * 10 {
                return Err(
                    Promise::Finishes.broken(format!("it is {:?} and not {phase:?}: {}", status.phase, status.message))
                );
            }
        }
    }

    async fn strike(&mut self, rarity: u64, is_in_switch: bool) {
        let (world, dice) = (&self.world.clone(), &self.world.clone().dice);
        let open: Vec<_> = world.replicas.lock().iter().filter(|replica| replica.is_open()).cloned().collect();
        let replica = dice.pick(&open);
        if world.strikes(rarity, "fault: a replica is killed") {
            replica.life.cancel();
            Replica::start(world);
        } else if world.strikes(rarity, "fault: a replica restarts") {
            replica.closing.cancel();
            Replica::start(world);
        } else if open.len() < 4 && world.strikes(rarity, "fault: a replica joins") {
            Replica::start(world);
        } else if world.strikes(rarity, "fault: a replica is paused") {
            replica.pause_for(dice.millis(100..=25_000));
        } else if world.strikes(rarity, "fault: a replica is cut off") {
            replica.cut_off_for(dice.millis(100..=25_000));
        } else if world.strikes(rarity, "fault: the move's task restarts") {
            self.operator.edit(|_| ()).await;
        } else if world.strikes(rarity, "fault: the operator is killed") {
            self.operator.kill().await;
        }
        self.may_ask |= world.run.lock().counts.keys().any(|name| name.starts_with("fault"));
        let is_draining = self.operator.status().phase >= MovePhase::Draining;
        if let Some(strays) =
            self.strays.as_mut().filter(|_| !is_draining && dice.percent(if is_in_switch { 25 } else { 3 }))
        {
            let (key, value) =
                (format!("stray-{}", strays.len() % if world.versioned { 2 } else { usize::MAX }), fresh_value(world));
            world.store(Side::Source).write(BUCKET, &key, value.clone());
            strays.push((key, value));
        }
    }

    fn judge(&self) -> Result<(), Violation> {
        let ([source, target], register) = (&self.world.stores, self.world.register.lock());
        for key in register.keys() {
            let found = (target.get(BUCKET, &key).map(|stored| stored.body), bodies(&target.entries(BUCKET, &key)));
            if found != register.state(&key) {
                return Err(
                    Promise::OneRegister.broken(format!("{key} ends as {found:?}, and not {:?}", register.state(&key)))
                );
            }
        }
        for (key, value) in self.strays.iter().flatten() {
            if ![source, target].iter().any(|store| bodies(&store.entries(BUCKET, key)).contains(value)) {
                return Err(Promise::OnlyWhatIsCopied.broken(format!("{key}'s {value:?} is on neither side")));
            }
        }
        Ok(())
    }
}
