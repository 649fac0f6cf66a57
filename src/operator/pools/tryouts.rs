//! Decides when a pool's store is tried out with writes, and remembers what it did.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::api::Flavor;
use crate::api::pool::StoragePool;
use crate::api::probe::{Answers, Probe, Scratch};
use crate::operator::windows::{Schedule, next_open};
use crate::store::s3::{self, Connection};

const GAP: Duration = Duration::from_secs(6 * 3600);
/// After a probe that was cut short, or that found the store unsafe.
const RETRY_GAP: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Tryouts {
    last: Option<Tryout>,
    /// What an earlier process found under the same spec. It stands until a probe says otherwise.
    inherited: Answers,
}

struct Tryout {
    probe: Probe,
    /// The answers hold for these alone.
    subject: (Flavor, Scratch),
    connection: Connection,
    next: Instant,
}

impl Tryouts {
    pub fn after(pool: &StoragePool) -> Self {
        let is_current = pool.status.as_ref().map(|status| status.observed_generation) == pool.metadata.generation;
        Self { last: None, inherited: if is_current { pool.answers() } else { Answers::default() } }
    }

    pub fn last(&self) -> Option<&Probe> {
        self.last.as_ref().map(|last| &last.probe)
    }

    pub fn answers(&self) -> Answers {
        self.last().map_or(self.inherited, |probe| probe.answers)
    }

    /// Makes the next one due at once.
    pub fn forget_when(&mut self) {
        self.last.iter_mut().for_each(|last| last.next = Instant::now());
    }

    /// Returns whether the answers have changed.
    pub async fn run_if_due(&mut self, pool: &StoragePool, connection: &Connection, flavor: Flavor) -> bool {
        let (before, subject) = (self.answers(), (flavor, pool.spec.scratch.clone().unwrap_or_default()));
        if self.last.as_ref().is_some_and(|last| last.subject != subject) {
            *self = Self::default();
        }
        let is_due =
            self.last.as_ref().is_none_or(|last| last.next <= Instant::now() || last.connection != *connection);
        if is_due && is_open(pool) {
            let (own, scratch, known) = (connection.clone(), subject.1.clone(), self.answers());
            // A task of its own, so that it cleans up even if the pool is deleted meanwhile.
            if let Ok(probed) = tokio::spawn(async move { s3::probe(own, &scratch, known).await }).await {
                let gap = if probed.was_cut_short || probed.probe.answers.hazard().is_some() { RETRY_GAP } else { GAP };
                let (connection, next) = (connection.clone(), Instant::now() + gap);
                self.last = Some(Tryout { probe: probed.probe, subject, connection, next });
            }
        }
        self.answers() != before
    }
}

fn is_open(pool: &StoragePool) -> bool {
    let now = Timestamp::now();
    Schedule::new(&pool.spec.windows).is_ok_and(|schedule| next_open(&[schedule], now) == Some(now))
}
