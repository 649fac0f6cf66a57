//! The `sluice` commands.

mod blockers;
mod check;
mod cluster;
mod crds;
mod executor;
mod expire;
mod explain;
mod gateway;
mod import;
mod input;
mod moving;
mod other_pools;
mod output;
mod plan;
mod pool;
mod release;
mod remote;
mod restore;
mod run;
mod standalone;
mod status;
mod verify;

use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// The name under which kubectl finds the binary as `kubectl sluice`.
const PLUGIN_NAME: &str = "kubectl-sluice";
const CHECK_FAILED_EXIT_CODE: u8 = 3;

/// The command did its work, and what it checks does not hold. It has an exit code of its own; 2 is for wrong usage.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct CheckFailed(String);

/// Expires objects and drains pools on S3-compatible stores.
#[derive(Parser)]
#[command(name = "sluice", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Move buckets with their whole histories from one store to another, with no cluster
    Move(Box<moving::Args>),
    /// Enforce the policies in a file, with no cluster
    Expire(expire::Args),
    /// Show pools, policies, moves, rebalances and blockers
    Status(status::Args),
    /// Try a store out, and show what Sluice can promise there
    Check(check::Args),
    /// Show what the policies in a file would expire; it only reads
    Plan(plan::Args),
    /// Show when each version of a key expires, why it stays, or when it went
    Explain(explain::Args),
    /// Bring back what a policy deleted, or put a prefix back as it was at a time
    Restore(Box<restore::Args>),
    /// Turn an S3 lifecycle configuration into a LifecyclePolicy
    Import(import::Args),
    /// Resolve blockers
    #[command(subcommand, alias = "blocker")]
    Blockers(blockers::Command),
    /// Compare a move's target with its source, or with its report; it only reads
    Verify(verify::Args),
    /// Clear the claim tags of a move that was given up
    Release(release::Args),
    /// Run the operator
    Run(run::Args),
    /// Serve S3 in front of one pool, so that a move can switch its clients with no stop
    Gateway(gateway::Args),
    /// Serve LifecycleDelete in front of one pool, with keys that can delete
    Executor(executor::Args),
    /// Print the CustomResourceDefinitions
    Crds(crds::Args),
    /// Print a completion script for a shell
    Completion { shell: clap_complete::Shell },
}

pub async fn main() -> ExitCode {
    let outcome = match parse().command {
        Command::Move(args) => moving::run(&args).await,
        Command::Expire(args) => expire::run(&args).await,
        Command::Status(args) => status::run(&args).await,
        Command::Check(args) => check::run(&args).await,
        Command::Plan(args) => plan::run(&args).await,
        Command::Explain(args) => explain::run(&args).await,
        Command::Restore(args) => restore::run(&args).await,
        Command::Import(args) => import::run(&args).await,
        Command::Blockers(command) => blockers::run(&command).await,
        Command::Verify(args) => verify::run(&args).await,
        Command::Release(args) => release::run(&args).await,
        Command::Run(args) => run::run(args).await,
        Command::Gateway(args) => gateway::run(args).await,
        Command::Executor(args) => executor::run(args).await,
        Command::Crds(args) => crds::run(&args),
        Command::Completion { shell } => completion(shell),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", output::printable(&format!("{error:#}")));
            if error.is::<CheckFailed>() { CHECK_FAILED_EXIT_CODE.into() } else { ExitCode::FAILURE }
        }
    }
}

fn parse() -> Cli {
    let is_plugin = std::env::args_os().next().is_some_and(|path| Path::new(&path).ends_with(PLUGIN_NAME));
    let command = if is_plugin { Cli::command().bin_name("kubectl sluice") } else { Cli::command() };
    Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

fn completion(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sluice", &mut script);
    output::print(&String::from_utf8(script)?)
}

/// The reader of standard output, such as `head`, has seen enough.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flags_clash() {
        Cli::command().debug_assert();
    }
}
