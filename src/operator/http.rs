//! Serves the probes and the metrics.

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;

use super::{Operator, metrics};

/// Filled once the caches are.
pub type Started = Arc<OnceLock<Arc<Operator>>>;

pub async fn serve(listener: TcpListener, started: Started) {
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape));
    if let Err(error) = axum::serve(listener, routes.with_state(started)).await {
        tracing::error!(%error, "the HTTP server stopped");
    }
}

/// True on a replica that holds nothing, too.
async fn ready(State(started): State<Started>) -> (StatusCode, &'static str) {
    match started.get() {
        Some(_) => (StatusCode::OK, "ok\n"),
        None => (StatusCode::SERVICE_UNAVAILABLE, "reading the cluster\n"),
    }
}

async fn scrape(State(started): State<Started>) -> Response {
    match started.get().map(|operator| metrics::render(operator)) {
        Some(Ok(body)) => ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], body).into_response(),
        Some(Err(_)) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        None => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    }
}
