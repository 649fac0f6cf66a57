//! Sluice: a Kubernetes operator that expires objects and drains pools on S3-compatible stores.

mod allocator;
mod api;
mod audit;
mod cli;
mod controller;
mod executor;
mod halt;
mod history;
mod lifecycle;
mod migration;
#[cfg(test)]
mod simulation;
mod store;
mod tasks;
mod unsettled;

#[tokio::main]
async fn main() -> std::process::ExitCode {
    allocator::init();
    cli::main().await
}
