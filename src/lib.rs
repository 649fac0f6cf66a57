//! Sluice: a Kubernetes operator that expires objects and drains pools on S3-compatible stores.
//!
//! Imports point down this list. docs/architecture.md says what each floor is for.

mod cli;

mod operator;

mod standalone;

mod gateway;

mod engine;

mod store;

mod core;

mod api;

mod allocator;
mod cancel;

#[cfg(test)]
mod sim;

/// Runs the command line.
#[tokio::main]
pub async fn main() -> std::process::ExitCode {
    allocator::init();
    cli::main().await
}
