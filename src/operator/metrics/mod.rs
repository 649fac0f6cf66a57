//! Prometheus metrics, built afresh for each scrape, so that a deleted resource leaves no series behind.
//!
//! `resources` is read from cached status and is the same on every replica. The rest is this replica's own.

mod resources;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use strum::VariantArray;

use super::Operator;
use super::turns::Lane;
use crate::engine::audit::{self, Act, Audit};
use crate::engine::supervisor::BucketId;
use crate::engine::supervisor::holder_of;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Past this many series the counts start again, which Prometheus takes for a restart.
const MAX_TALLIES: usize = 20_000;

type Labels = Vec<(&'static str, String)>;

/// Writes audit lines, and counts them.
#[derive(Default)]
pub struct CountingAudit(Mutex<BTreeMap<Labels, (u64, u64)>>);

impl Audit for CountingAudit {
    fn intend(&self, acts: &[Act<'_>]) {
        audit::stdout().intend(acts);
    }

    fn record(&self, act: &Act<'_>) {
        audit::stdout().record(act);
        let labels = vec![
            ("namespace", act.resource.split('/').nth(1).unwrap_or_default().into()),
            ("pool", act.pool.into()),
            ("bucket", act.bucket.into()),
            ("source", format!("{:?}", act.source).to_lowercase()),
            ("act", act.audit.into()),
        ];
        let mut tallies = self.0.lock();
        if tallies.len() > MAX_TALLIES {
            tallies.clear();
        }
        let (acts, bytes) = tallies.entry(labels).or_default();
        (*acts, *bytes) = (*acts + 1, bytes.saturating_add(act.size.unwrap_or_default()));
    }
}

/// How the reconcilers and the tasks fare.
pub struct Counters {
    reconciles: Mutex<BTreeMap<Labels, Histogram>>,
    task_failures: Mutex<BTreeMap<Labels, u64>>,
}

impl Counters {
    /// Each count of failures starts at zero, or `increase` would miss the first.
    pub fn new(tasks: &[&str]) -> Self {
        let causes = |task| ["Api", "Returned", "Panicked"].map(|cause| (failure_labels(task, cause), 0));
        let task_failures = Mutex::new(tasks.iter().copied().flat_map(causes).collect());
        Self { reconciles: Mutex::default(), task_failures }
    }

    pub fn reconciled(&self, kind: &str, failed: bool, took: Duration) {
        let labels = vec![("kind", kind.to_owned()), ("result", if failed { "Error" } else { "Success" }.to_owned())];
        let histogram = || Histogram::new([0.001, 0.01, 0.1, 1.0, 10.0]);
        self.reconciles.lock().entry(labels).or_insert_with(histogram).observe(took.as_secs_f64());
    }

    pub fn task_failed(&self, task: &str, cause: &str) {
        *self.task_failures.lock().entry(failure_labels(task, cause)).or_default() += 1;
    }
}

fn failure_labels(task: &str, cause: &str) -> Labels {
    vec![("task", task.into()), ("cause", cause.into())]
}

#[derive(Debug)]
enum Sample {
    Gauge(f64),
    Counter(f64),
    Histogram(Histogram),
}

/// By name without the `sluice_` prefix, and help.
#[derive(Debug, Default)]
struct Scrape(BTreeMap<(&'static str, &'static str), BTreeMap<Labels, Sample>>);

impl Scrape {
    /// Samples with the same labels add up.
    fn add(&mut self, name: &'static str, help: &'static str, labels: Labels, sample: Sample) {
        let family = self.0.entry((name, help)).or_default();
        match (family.get_mut(&labels), sample) {
            (Some(Sample::Gauge(sum) | Sample::Counter(sum)), Sample::Gauge(value) | Sample::Counter(value)) => {
                *sum += value
            }
            (_, sample) => drop(family.insert(labels, sample)),
        }
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for ((name, help), samples) in &self.0 {
            let type_ = match samples.values().next() {
                Some(Sample::Counter(_)) => MetricType::Counter,
                Some(Sample::Histogram(_)) => MetricType::Histogram,
                _ => MetricType::Gauge,
            };
            let mut family = encoder.encode_descriptor(name, help, None, type_)?;
            for (labels, sample) in samples {
                let series = family.encode_family(labels)?;
                match sample {
                    Sample::Gauge(value) => ConstGauge::new(*value).encode(series)?,
                    Sample::Counter(value) => ConstCounter::new(*value).encode(series)?,
                    Sample::Histogram(histogram) => histogram.encode(series)?,
                }
            }
        }
        Ok(())
    }
}

fn with(labels: &Labels, more: &[(&'static str, &str)]) -> Labels {
    labels.iter().cloned().chain(more.iter().map(|(name, value)| (*name, (*value).to_owned()))).collect()
}

pub fn render(operator: &Operator) -> Result<String, fmt::Error> {
    let mut scrape = Scrape::default();
    replica(operator, &mut scrape);
    resources::gather(&operator.caches, &mut scrape);
    let (mut registry, mut body) = (Registry::with_prefix("sluice"), String::new());
    registry.register_collector(Box::new(scrape));
    text::encode(&mut body, &registry).map(|()| body)
}

fn replica(operator: &Operator, scrape: &mut Scrape) {
    let version = vec![("version", env!("CARGO_PKG_VERSION").into())];
    scrape.add("build_info", "Always 1.", version, Sample::Gauge(1.0));

    let is_ours =
        |holder: &str| holder.rsplit_once('_').is_some_and(|(replica, _)| replica == operator.settings.replica);
    let leases = operator.caches.leases.read();
    let held = leases.decoded().filter(|lease| holder_of(lease).is_some_and(is_ours));
    let (buckets, ranges): (Vec<_>, Vec<_>) = held.partition(|lease| BucketId::of(lease).is_some());
    let [buckets, ranges] = [buckets, ranges].map(|held| Sample::Gauge(held.len() as f64));
    drop(leases);
    scrape.add("buckets_held", "Buckets whose Lease this replica holds.", Labels::new(), buckets);
    scrape.add(
        "ranges_held",
        "Leases on ranges of other replicas' buckets that this one holds.",
        Labels::new(),
        ranges,
    );

    for &lane in Lane::VARIANTS {
        let (labels, taken) = (vec![("work", format!("{lane:?}"))], operator.turns.taken(lane));
        let help = "Buckets that have a turn at being worked on.";
        scrape.add("buckets_active", help, labels, Sample::Gauge(taken as f64));
    }

    for (labels, histogram) in operator.counters.reconciles.lock().clone() {
        scrape.add("reconcile_duration_seconds", "How long each reconcile took.", labels, Sample::Histogram(histogram));
    }
    for (labels, count) in operator.counters.task_failures.lock().clone() {
        scrape.add("task_failures", "Tasks that failed and were started again.", labels, Sample::Counter(count as f64));
    }

    let tallies = operator.audit.0.lock().clone();
    for (labels, (acts, bytes)) in tallies {
        scrape.add("acts", "Irreversible acts: one for each audit line.", labels.clone(), Sample::Counter(acts as f64));
        let help = "The size of the versions that those acts concerned.";
        scrape.add("acts_bytes", help, labels, Sample::Counter(bytes as f64));
    }

    for ((namespace, pool), limiter) in operator.pools.limiters() {
        let labels = vec![("namespace", namespace), ("pool", pool)];
        for ((operation, class), histogram) in limiter.latency.histograms() {
            let labels = with(&labels, &[("operation", operation), ("code", class)]);
            let help = "The time from sending a request to the head of its answer.";
            scrape.add("store_request_duration_seconds", help, labels, Sample::Histogram(histogram));
        }
        let help = "How many requests this replica lets run at once; less than its share while the store throttles.";
        scrape.add("store_concurrency_limit", help, labels, Sample::Gauge(limiter.concurrency() as f64));
    }
}
