//! A task's status: the latest in memory, for the screen, and stored in its file at a bounded rate.

use std::marker::PhantomData;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::folder;
use crate::engine::api_error::ApiError;
use crate::engine::control::{ControlError, Health, StatusSink};
use crate::engine::status_sink::{Record, Sink, WRITE_GAP};

pub trait Status: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<S: Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Status for S {}

pub struct StatusFile<S: Status> {
    latest: Mutex<(S, Health)>,
    sink: Sink<Stored<S>>,
}

struct Stored<S> {
    path: PathBuf,
    /// What the file has.
    written: Mutex<serde_json::Value>,
    status: PhantomData<S>,
}

#[async_trait]
impl<S: Status> Record for Stored<S> {
    type Status = S;

    /// A disk that is full stays so, and the task must be able to end.
    async fn record(&self, status: &S, _: &Health) -> Result<(), ApiError> {
        let json = serde_json::to_value(status)?;
        if *self.written.lock() == json {
            return Ok(());
        }
        let path = self.path.clone();
        let written = tokio::task::spawn_blocking(move || folder::write(&path, &json).map(|()| json)).await;
        let written = written.map_err(anyhow::Error::from).flatten();
        *self.written.lock() = written.map_err(|error| ApiError::Invalid(format!("{error:#}")))?;
        Ok(())
    }
}

impl<S: Status> StatusFile<S> {
    pub fn new(path: PathBuf, status: S) -> Arc<Self> {
        let sink = Sink::new(Stored { path, written: Mutex::default(), status: PhantomData }, WRITE_GAP);
        Arc::new(Self { latest: Mutex::new((status, Health::starting())), sink })
    }

    pub fn latest(&self) -> (S, Health) {
        self.latest.lock().clone()
    }

    pub fn read<T>(&self, view: impl FnOnce(&S, &Health) -> T) -> T {
        let (status, health) = &*self.latest.lock();
        view(status, health)
    }

    /// Runs the task to its end, and stores its last status.
    pub async fn drive(&self, task: impl Future<Output = ()>) -> anyhow::Result<()> {
        self.sink.drive(task).await.map_err(|_| anyhow::anyhow!("a task has crashed; the same command goes on"))?;
        let (status, health) = self.latest();
        Ok(self.save(status, health).await?)
    }
}

#[async_trait]
impl<S: Status> StatusSink<S> for StatusFile<S> {
    fn publish(&self, status: S, health: Health) {
        *self.latest.lock() = (status.clone(), health.clone());
        self.sink.publish(status, health);
    }

    async fn save(&self, status: S, health: Health) -> Result<(), ControlError> {
        *self.latest.lock() = (status.clone(), health.clone());
        self.sink.save(status, health).await.map_err(|error| match error {
            ControlError::Unavailable(why) => ControlError::Folder(why),
            error => error,
        })
    }
}
