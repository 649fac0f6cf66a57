//! The S3 pass-through in front of a pool. It holds no client's secret and authorises nothing: the stores go on
//! judging every signature. See docs/design/gateway.md.
//!
//! `proxy` serves each request, `switchboard` says where it goes, and `keeper` and `control` tell that of the routes.

mod access;
mod answer;
mod body;
mod connections;
mod control;
mod crowding;
mod dialer;
mod hosts;
pub mod keeper;
mod links;
mod memo;
mod metrics;
mod proxy;
mod request;
mod server;
mod spanning;
mod state_dir;
pub mod switchboard;
mod upstream;
mod workers;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use globset::GlobSet;
use http::{Request, StatusCode, header};
use hyper::body::Incoming;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::access::Peer;
use self::answer::Answer;
use self::control::Control;
pub use self::control::host_id;
pub use self::dialer::HttpsDialer;
use self::keeper::Keeper;
use self::links::Links;
pub use self::links::{Directory, PoolSettings};
use self::proxy::Proxy;
use self::server::Session;
pub use self::server::{Tls, tls_config};
use self::state_dir::StateDir;
use self::switchboard::Switchboard;
use self::workers::Workers;
use crate::allocator::PageReuse;
use crate::cancel::Cancellation;
use crate::core::routing::registration::Registration;

/// For the requests that are under way when it stops.
const DRAIN_LIMIT: Duration = Duration::from_secs(45);
const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Settings {
    pub namespace: String,
    pub pool: String,
    pub directory: Box<dyn Directory>,
    pub state_dir: PathBuf,
    /// Empty allows any.
    pub allowed_endpoints: GlobSet,
    pub domains: Vec<String>,
    /// Whether it may use a pool that takes only HTTPS.
    pub may_use_https: bool,
    pub tls: Tls,
    /// With its name, its address and its pod.
    pub registration: Registration,
    /// How long it goes on accepting connections once it is told to stop, and is no longer ready.
    pub stop_delay: Duration,
}

pub struct Listeners {
    pub clients: TcpListener,
    pub control: TcpListener,
    pub http: TcpListener,
}

struct Client {
    proxy: Arc<Proxy>,
    peer: Peer,
}

impl Session for Client {
    fn serve(&self, request: Request<Incoming>) -> impl Future<Output = Answer> + Send {
        self.proxy.serve(request, &self.peer)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.proxy.metrics.connections.dec();
    }
}

/// Runs until `stop` fires; then answers the requests under way, and hands its changed keys over.
pub async fn run(settings: Settings, listeners: Listeners, stop: Cancellation) -> Result<(), String> {
    let Settings {
        namespace,
        pool,
        directory,
        state_dir,
        allowed_endpoints,
        domains,
        may_use_https,
        tls,
        registration,
        stop_delay,
    } = settings;
    let id = uuid::Uuid::new_v4().simple().to_string();
    let mut registration = Registration { id: id.clone(), host: host_id(), ..registration };
    let control_tls = watch::channel(Some(control::secure(&mut registration)?)).1;
    let unusable =
        |error| format!("cannot use the folder {}: {error}; choose another with --state-dir", state_dir.display());
    let state_dir = StateDir::open(state_dir.clone(), &id).map_err(unusable)?;
    let links = Arc::new(Links {
        namespace,
        source: pool,
        directory,
        state_dir,
        allowed_endpoints,
        may_use_https,
        open: Default::default(),
    });
    let (board, token) = (Arc::new(Switchboard::default()), registration.token.as_str().into());
    let keeper = Keeper::new(board.clone(), links.clone(), registration);
    let proxy = Arc::new(Proxy::new(board, links.clone(), keeper, domains));
    let workers = Workers::start().map_err(|error| format!("cannot start a thread: {error}"))?;
    let _reuse = PageReuse::begin();

    // A refused connection tells a move that the replica is dead, so this stays open to the end.
    let (mut background, control) = (JoinSet::new(), Control { proxy: proxy.clone(), token });
    background.spawn(server::run(
        listeners.control,
        control_tls,
        Workers::here(),
        (CancellationToken::new(), DRAIN_LIMIT),
        move |_, _| control.clone(),
    ));
    background.spawn(serve_health(listeners.http, proxy.clone(), stop.clone()));
    let (closing, serving) = (CancellationToken::new(), proxy.clone());
    let clients = tokio::spawn(server::run(
        listeners.clients,
        tls,
        workers,
        (closing.clone(), DRAIN_LIMIT),
        move |ends, is_encrypted| {
            serving.metrics.connections.inc();
            Client { proxy: serving.clone(), peer: Peer::new(ends, is_encrypted) }
        },
    ));
    let draining = async {
        stop.wait().await;
        tokio::time::sleep(stop_delay).await;
        closing.cancel();
        clients.await.is_ok()
    };
    let is_drained = tokio::select! {
        is_drained = draining => is_drained,
        _ = futures::future::join(proxy.keeper.run(), links.run()) => false,
        _ = background.join_next() => false,
    };
    if !is_drained {
        return Err("a part of the gateway has crashed".into());
    }
    if proxy.keeper.hand_over().await {
        links.state_dir.forget(&id);
    }
    Ok(())
}

async fn serve_health(listener: TcpListener, proxy: Arc<Proxy>, stop: Cancellation) {
    let board = proxy.board.clone();
    let ready = move || async move {
        match board.census() {
            _ if stop.check().is_err() => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
            census if census.is_loaded || census.routes != [0, 0] => (StatusCode::OK, "ok\n"),
            _ => (StatusCode::SERVICE_UNAVAILABLE, "reading the routes\n"),
        }
    };
    let scrape = move || async move {
        let body = proxy.metrics.render(&proxy.board.census()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        Ok::<_, StatusCode>(([(header::CONTENT_TYPE, METRICS_TYPE)], body))
    };
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape));
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!(%error, "the HTTP server stopped");
    }
}
