//! One replica's Prometheus metrics. No label has a bucket's name, since clients choose those.

use std::fmt;
use std::sync::OnceLock;
use std::time::Duration;

use http::StatusCode;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::answer::Fault;
use super::switchboard::Census;
use crate::api::switch::Side;

const BOUNDS_SECONDS: [f64; 7] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 10.0];
/// A shorter wait is no hold.
const NOTICEABLE: Duration = Duration::from_millis(5);

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub struct Metrics {
    requests: Family<Labels<3>, Counter>,
    /// The members of `requests` by side, kind and code, which spares each request the hashing of its labels.
    members: [[[OnceLock<Counter>; 4]; 2]; 2],
    refusals: Family<Labels<1>, Counter>,
    held: Histogram,
    pub connections: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        let (requests, members, refusals, connections) = Default::default();
        Self { requests, members, refusals, held: Histogram::new(BOUNDS_SECONDS), connections }
    }
}

impl Metrics {
    pub fn answered(&self, side: Side, is_read: bool, status: StatusCode) {
        let (kind, code) = (usize::from(is_read), usize::from(status.as_u16() / 100).clamp(2, 5) - 2);
        let member = || {
            let (kind, code) = (["write", "read"][kind], ["2xx", "3xx", "4xx", "5xx"][code]);
            self.requests.get_or_create(&[("side", side.name()), ("kind", kind), ("code", code)]).clone()
        };
        self.members[side as usize][kind][code].get_or_init(member).inc();
    }

    pub fn refused(&self, fault: Fault) {
        self.refusals.get_or_create(&[("reason", fault.into())]).inc();
    }

    pub fn waited(&self, time: Duration) {
        if time >= NOTICEABLE {
            self.held.observe(time.as_secs_f64());
        }
    }

    pub fn render(&self, census: &Census) -> Result<String, fmt::Error> {
        let mut registry = Registry::with_prefix("sluice_gateway");
        registry.register("requests", "Requests that a pool has answered", self.requests.clone());
        registry.register("refusals", "Requests that the gateway has answered itself", self.refusals.clone());
        registry.register("held_seconds", "How long writes that were held have waited", self.held.clone());
        registry.register("connections", "Clients' open connections", self.connections.clone());
        let routes = Family::<Labels<1>, Gauge>::default();
        for side in [Side::Source, Side::Target] {
            routes.get_or_create(&[("side", side.name())]).set(census.routes[side as usize] as i64);
        }
        registry.register("routes", "Buckets that have a route, by the side that is their clients'", routes);
        for (name, help, value) in [
            ("changed_keys", "Changed keys that no move has taken yet", census.changed_keys),
            ("undecided_buckets", "Buckets whose writes wait for a switch to be decided", census.undecided),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        let mut body = String::new();
        text::encode(&mut body, &registry).map(|()| body)
    }
}
