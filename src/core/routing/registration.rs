//! What a replica of the gateway writes of itself before it reads any route. So no switch can pass it by.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::protocol::Report;

/// It has no `Debug`, since `token` is a secret.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Registration {
    /// Of one process.
    pub id: String,
    /// For people.
    pub name: String,
    /// The `host:port` at which it takes orders.
    pub address: String,
    /// In PEM. It is the only one that the replica can be known by.
    pub certificate: String,
    /// What an order must come with.
    pub token: String,
    /// Equal for two processes only if they share their loopback.
    pub host: String,
    pub pod: Option<Pod>,
    pub ended: Option<Ending>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ending {
    pub time: Timestamp,
    /// Its last report on each bucket. `None` if it was killed.
    pub reports: Option<BTreeMap<String, Report>>,
}

impl Registration {
    pub fn killed(self, time: Timestamp) -> Self {
        Self { ended: Some(Ending { time, reports: None }), ..self }
    }

    /// Of two records of one replica, the one for which this is greater tells more.
    pub fn maturity(&self) -> Option<bool> {
        self.ended.as_ref().map(|ending| ending.reports.is_some())
    }
}
