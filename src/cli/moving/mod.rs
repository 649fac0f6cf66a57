//! `sluice move`: moves buckets from one store to another, with no cluster.

mod args;
mod progress;
mod report;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use globset::GlobSet;

pub use self::args::Args;
use self::report::Report;
use super::gateway::follow_tls;
use super::output::{self, printable};
use super::release::refuse_if_routed;
use super::run::{listen, start_process};
use super::{CheckFailed, standalone};
use crate::api::decommission::{BucketStatus, MovePhase, Stage};
use crate::cancel::Cancellation;
use crate::core::routing::registration::Registration;
use crate::engine::control::State;
use crate::engine::moves;
use crate::gateway::{self, Listeners, PoolSettings, Settings};
use crate::standalone::moving::{End, Ends, Move, NAMESPACE};
use crate::store::ErrorKind;
use crate::store::s3::Connection;

const STOPPED: &str = "stopped; the same command goes on from here";

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let stop = start_process(standalone::LOG_FILTER)?;
    let will_write = args.stage > Stage::Plan || args.listen.is_some();
    let starting = async {
        let running = open(args, will_write).await?;
        let gateway = gateway(args, &running).await?;
        let _spinner = output::progress("Making sure that no other sluice has these buckets", None);
        anyhow::Ok((running.lease(will_write || args.release).await?, running, gateway))
    };
    let (mut lease, running, gateway) = stop.race(starting).await.context(STOPPED)??;
    if let Some(lease) = lease.take_if(|_| args.release) {
        let (released, in_doubt) = (release(&running, &lease.held).await, lease.warned_of());
        lease.release(in_doubt).await;
        return output::print(&released?);
    }
    let closing = Cancellation::default();
    let moving = async {
        let outcome = progress::follow(args, &running, running.run(lease, &stop)).await;
        let outcome = outcome.and_then(|()| conclude(args, &running, &stop));
        if let Some(address) = args.listen.filter(|_| stop.check().is_ok()) {
            if let Err(error) = &outcome {
                output::warn(format_args!("{error:#}"));
            }
            output::note(format_args!("The gateway goes on serving clients at {address}, until it is stopped."));
            stop.wait().await;
        }
        closing.cancel();
        outcome
    };
    let serving = async {
        let Some((settings, listeners)) = gateway else { return Ok(()) };
        gateway::run(settings, listeners, closing.clone())
            .await
            .map_err(|error| anyhow!(error))
            .inspect_err(|_| stop.cancel())
    };
    let (moved, served) = tokio::join!(moving, serving);
    served.and(moved)
}

async fn open(args: &Args, will_write: bool) -> anyhow::Result<Arc<Move>> {
    let connections = args.connections()?;
    let (spec, [from, to]) = (args.spec(&connections)?, connections);
    let folder = args.common.folder("move", &format!("the move from {} to {}", from.endpoint, to.endpoint))?;
    let begun = folder.begun()?.map(|begun| begun.route_bucket);
    let route_bucket = begun.clone().unwrap_or_else(|| args.route_bucket.clone());
    let is_same = args.route_bucket.is_none() || args.route_bucket == route_bucket;
    anyhow::ensure!(is_same, "--route-bucket cannot change once a move has begun; leave it out");
    let end = async |connection: Connection| {
        let store = args.common.connect(connection.clone(), will_write || begun.is_some()).await?;
        let connection = Connection { flavor: Some(store.capabilities().flavor), ..connection };
        let settings = PoolSettings::of(connection, route_bucket.clone()).context("the store has no keys")?;
        anyhow::Ok(End { store, settings })
    };
    let (from, to) = tokio::join!(end(from), end(to));
    Move::new(folder, Ends([from?, to?]), spec, args.keeps_going()).await
}

/// The ports are bound at once, so that a clash shows before anything is written.
async fn gateway(args: &Args, running: &Move) -> anyhow::Result<Option<(Settings, Listeners)>> {
    let Some(address) = args.listen else { return Ok(None) };
    let listeners = Listeners {
        clients: listen(address, "--listen").await?,
        control: listen(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), "a free port").await?,
        http: listen(args.http_address, "--http-address").await?,
    };
    let name = format!("{}/{address}", gethostname::gethostname().to_string_lossy());
    let settings = Settings {
        namespace: NAMESPACE.to_owned(),
        pool: running.ends.0[0].store.name().to_owned(),
        directory: Box::new(running.ends.clone()),
        state_dir: running.folder.path.join("gateway"),
        allowed_endpoints: GlobSet::empty(),
        domains: args.domain.clone(),
        may_use_https: args.tls.is_some() || args.allow_plaintext || address.ip().is_loopback(),
        tls: follow_tls(args.tls.clone())?,
        registration: Registration {
            name,
            address: listeners.control.local_addr()?.to_string(),
            ..Registration::default()
        },
        stop_delay: std::time::Duration::ZERO,
    };
    let has_https = running.ends.0.iter().any(|end| end.settings.endpoint.starts_with("https:"));
    anyhow::ensure!(settings.may_use_https || !has_https, "a store uses HTTPS, so give --tls, or --allow-plaintext");
    Ok(Some((settings, listeners)))
}

fn conclude(args: &Args, running: &Move, stop: &Cancellation) -> anyhow::Result<()> {
    write_lifecycle_policies(running).context("cannot write the LifecyclePolicies into the state folder")?;
    let report = Report::of(running)?;
    // A closed pipe must not turn a failure into a success.
    let shown = report.text(args).and_then(|text| output::print(&text));
    let lacks_some = |bucket: &BucketStatus| {
        bucket.phase == MovePhase::CutOver && args.listen.is_none() && (!bucket.copied || bucket.late_writes > 0)
    };
    let failure = match report.state {
        State::Reconciling if stop.check().is_err() => bail!(STOPPED),
        State::Reconciling | State::Stalled => "the move needs a person; the same command then goes on",
        State::Ready if report.status.phase == MovePhase::Retained => "some versions stay on the source",
        State::Ready if args.stage > Stage::Plan && report.status.buckets.iter().any(lacks_some) => {
            "the source may have what the target lacks"
        }
        State::Ready => return shown,
    };
    Err(CheckFailed(failure.into()).into())
}

fn write_lifecycle_policies(running: &Move) -> anyhow::Result<()> {
    let folder = running.folder.path.join("lifecycle");
    for (bucket, manifest) in running.lifecycle_policies() {
        std::fs::create_dir_all(&folder)?;
        std::fs::write(
            folder.join(format!("{bucket}.yaml")),
            super::import::to_yaml(&serde_json::from_str(&manifest)?)?,
        )?;
    }
    Ok(())
}

async fn release(running: &Move, held: &Cancellation) -> anyhow::Result<String> {
    let (claims, books) = (running.claims(), running.books(held));
    if claims.is_empty() {
        bail!("the state folder knows of no claim; run once with --stage copy to take up those in the stores");
    }
    for (_, [bucket, _]) in &claims {
        refuse_if_routed(&books[0], bucket).await?;
    }
    let mut said = String::new();
    for (id, names) in claims {
        for (store, bucket) in books.iter().map(|book| &book.store).zip(&names) {
            let place = format!("{}/{bucket}", store.name());
            let cleared = match moves::release(store.as_ref(), bucket, Some(&id)).await {
                Err(error) if matches!(error.kind, ErrorKind::NoSuchBucket | ErrorKind::NotImplemented) => None,
                cleared => cleared.with_context(|| format!("cannot release {place}"))?,
            };
            let outcome = cleared.map_or("no tag to clear".to_owned(), |tag| format!("cleared {tag}"));
            said += &(printable(&format!("{place}: {outcome}")) + "\n");
        }
        running.forget(&names[0])?;
    }
    Ok(said)
}
