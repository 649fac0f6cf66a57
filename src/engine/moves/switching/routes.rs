//! Reads and writes one bucket's route in both stores, and shows it in status.

use std::pin::pin;

use futures::future::select;

use crate::api::switch::{CutoverMode, Side, SwitchStatus};
use crate::core::routing::Routing;
use crate::engine::TaskError;
use crate::engine::moves::Task;
use crate::engine::routing::{Book, Gateways, Journal};
use crate::store;

#[derive(Clone, Copy)]
pub struct Routes<'a> {
    pub task: &'a Task,
    pub gateways: &'a Gateways,
}

impl Routes<'_> {
    pub fn bucket(&self) -> &str {
        &self.task.job.status.name
    }

    /// The later of the two, and whether they are the same.
    pub async fn read(&self) -> Result<Option<(Routing, bool)>, TaskError> {
        let Task { job, tracker, context, .. } = self.task;
        // A move with no gateway needs no rights to the bucket of routes.
        let is_needed = job.spec.mode() != CutoverMode::Stopped || tracker.read(|status| status.switch.is_some());
        let read = async |book: &Book| match book.routing(self.bucket()).await {
            Err(error) if !is_needed && !error.is_transient() => Ok(None),
            read => read,
        };
        let [source, target] = &self.gateways.books;
        let both = async { tokio::try_join!(biased; read(source), read(target)) };
        let (ours, theirs) = context.cancel.race(both).await??;
        let is_in_both = ours == theirs;
        Ok(ours.into_iter().chain(theirs).max_by_key(|routing| routing.revision).map(|routing| (routing, is_in_both)))
    }

    /// Waits first for any earlier write, which would undo this one if it landed later.
    pub async fn write(&self, routing: &Routing) -> Result<(), TaskError> {
        if !self.task.tracker.is_quiet() {
            self.task.tracker.quiet().await?;
        }
        let [source, target] = &self.gateways.books;
        let (ours, theirs) = tokio::join!(biased; self.put(source, routing), self.put(target, routing));
        Ok(ours.and(theirs)?)
    }

    /// A commit holds as soon as either store has it, and `then` runs at once.
    pub async fn commit<T>(&self, routing: &Routing, then: impl Future<Output = T>) -> Result<T, TaskError> {
        let [source, target] = &self.gateways.books;
        let (ours, theirs) = (pin!(self.put(source, routing)), pin!(self.put(target, routing)));
        let (first, second) = select(ours, theirs).await.factor_first();
        if first.is_ok() {
            return Ok(tokio::join!(biased; then, second).0);
        }
        second.await?;
        Ok(then.await)
    }

    async fn put(&self, book: &Book, routing: &Routing) -> store::Result<()> {
        self.task.tracker.wrote(book.put_routing(self.bucket(), routing).await)
    }

    pub fn update<T>(&self, edit: impl FnOnce(&mut SwitchStatus) -> T) -> T {
        self.task.tracker.update(|status| edit(status.switch.get_or_insert_default()))
    }

    /// Returns whether the status had missed a switch.
    pub fn show(&self, routing: &Routing) -> bool {
        let now = self.task.context.control.now();
        self.task.tracker.update(|status| {
            let switch = status.switch.get_or_insert_default();
            let is_new = switch.switches != routing.switches.cast_signed();
            if is_new {
                (switch.switches, switch.switch_time) = (routing.switches.cast_signed(), Some(now));
                (switch.waiting_because, switch.carried_uploads) = (None, Vec::new());
                status.copied |= routing.clients == Side::Target;
                status.findings.retain(|finding| !finding.name.is_of_clients());
            }
            switch.clients = routing.clients;
            is_new
        })
    }

    pub fn journal<T>(&self, edit: impl FnOnce(&mut Journal) -> T) -> T {
        edit(self.task.context.common.journal.0.lock().get_or_insert_default())
    }
}
