//! The flags of `sluice move`, and the spec and connections that they stand for.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use regex_lite::Regex;

use crate::api::decommission::{
    AcceptedFinding, BucketSetting, DecommissionSpec, Identities, MovedBucket, ReportLocation, Stage, Verify,
};
use crate::api::pool::ROUTE_BUCKET;
use crate::api::switch::{CutoverMode, CutoverSpec, MaxHold};
use crate::api::{LocalRef, Span};
use crate::cli::input::variant;
use crate::cli::output::OutputArgs;
use crate::cli::remote::{self, Overrides};
use crate::cli::standalone;
use crate::store::s3::{Connection, Filers};

#[derive(clap::Args)]
pub struct Args {
    /// The source: mc:ALIAS, rclone:REMOTE, aws:PROFILE, or a URL with SLUICE_FROM_ACCESS_KEY_ID and SLUICE_FROM_SECRET_ACCESS_KEY
    #[arg(long, value_name = "STORE")]
    from: String,
    /// The target, in the same forms; a URL's variables begin with SLUICE_TO
    #[arg(long, value_name = "STORE")]
    to: String,
    /// How far to go; a later stage runs the earlier ones first
    #[arg(long, value_enum, ignore_case = true, default_value = "plan")]
    pub stage: Stage,
    /// Move only this bucket, under another name if one is given; may be repeated [default: all]
    #[arg(long, value_name = "NAME[=TARGET]", value_parser = bucket)]
    bucket: Vec<MovedBucket>,
    /// Go ahead despite this finding, in one bucket or in all; may be repeated
    #[arg(long, value_name = "FINDING[=BUCKET]", value_parser = accepted)]
    accept: Vec<AcceptedFinding>,
    /// How Drain checks a copy's bytes: by reading it, or by the stores' ETags where those prove them
    #[arg(long, value_enum, default_value = "read-back")]
    verify: Verify,
    /// The time allowed for stragglers, before Drain and before the last look at the source
    #[arg(long, value_name = "DURATION", default_value = "1m")]
    settle_time: Span,
    /// The bucket settings to carry over, of Tags, Cors, Policy, Website, Quota, Acl, Versioning and Lifecycle [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = variant::<BucketSetting>)]
    bucket_config: Option<Vec<BucketSetting>>,
    /// Copy a MinIO source's users, service accounts, groups and policies too; it takes admin keys, and for SeaweedFS --to-filer
    #[arg(long)]
    identities: bool,
    /// Write a record of each version into this bucket of the target
    #[arg(long, value_name = "BUCKET[/PREFIX]")]
    report: Option<String>,
    /// Keep running: catch up with new writes, and go on as blockers are answered
    #[arg(short, long)]
    watch: bool,
    /// With --watch, the gap between passes of Copy
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    catch_up_interval: Span,
    /// Give the move up: clear its claim tags, and touch no object
    #[arg(long, conflicts_with_all = ["stage", "watch", "listen"])]
    pub release: bool,
    #[command(flatten)]
    pub common: standalone::Args,
    #[command(flatten)]
    pub output: OutputArgs,

    /// Serve the source's clients here, and switch them with no stop; it runs until it is stopped
    #[arg(long, value_name = "ADDR", help_heading = "The gateway")]
    pub listen: Option<SocketAddr>,
    /// A folder with tls.crt and tls.key, to serve clients over HTTPS
    #[arg(long, value_name = "DIR", requires = "listen", help_heading = "The gateway")]
    pub tls: Option<PathBuf>,
    /// Serve plain HTTP beyond loopback even in front of an HTTPS store, which then takes every client for encrypted
    #[arg(long, requires = "listen", conflicts_with = "tls", help_heading = "The gateway")]
    pub allow_plaintext: bool,
    /// A name that clients use, alone or after a bucket's, if the store does not tell; may be repeated
    #[arg(long, value_name = "HOST", requires = "listen", help_heading = "The gateway")]
    pub domain: Vec<String>,
    /// Where to serve the gateway's /healthz, /readyz and /metrics; port 0 is any free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0", help_heading = "The gateway")]
    pub http_address: SocketAddr,
    /// A switch that would hold writes for longer is given up, and tried again [default: 2s]
    #[arg(long, value_name = "DURATION", requires = "listen", value_parser = max_hold, help_heading = "The gateway")]
    max_hold: Option<MaxHold>,
    /// Switch this bucket's clients back to the source, unless its Drain has begun; may be repeated
    #[arg(long, value_name = "BUCKET", requires = "listen", help_heading = "The gateway")]
    roll_back: Vec<String>,

    /// The source's region [default: its own setting, or us-east-1]
    #[arg(long, value_name = "REGION", help_heading = "The stores")]
    from_region: Option<String>,
    /// The target's
    #[arg(long, value_name = "REGION", help_heading = "The stores")]
    to_region: Option<String>,
    /// PEM certificates to trust for the source
    #[arg(long, value_name = "FILE", help_heading = "The stores")]
    from_ca_bundle: Option<PathBuf>,
    /// The same for the target
    #[arg(long, value_name = "FILE", help_heading = "The stores")]
    to_ca_bundle: Option<PathBuf>,
    /// The gRPC address of a SeaweedFS source's filer, without which its listings can lack keys
    #[arg(long, value_name = "HOST:PORT", help_heading = "The stores")]
    from_filer: Option<String>,
    /// The same for the target
    #[arg(long, value_name = "HOST:PORT", help_heading = "The stores")]
    to_filer: Option<String>,
    /// The bucket for the heartbeat and the routes, where sluice-routes cannot be had, as on AWS
    #[arg(long, value_name = "NAME", value_parser = route_bucket, help_heading = "The stores")]
    pub route_bucket: Option<String>,
}

fn bucket(text: &str) -> anyhow::Result<MovedBucket> {
    let (name, target) = text.split_once('=').map_or((text, None), |(name, target)| (name, Some(target)));
    let is_plain =
        |name: &str| !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it));
    ensure!(
        is_plain(name) && target.is_none_or(is_plain),
        "a bucket's name has letters, digits, dots, dashes and underscores"
    );
    ensure!(
        ![Some(name), target].iter().flatten().any(|it| it.starts_with(ROUTE_BUCKET)),
        "that bucket is Sluice's own"
    );
    Ok(MovedBucket { name: name.to_owned(), target_name: target.map(str::to_owned) })
}

fn accepted(text: &str) -> anyhow::Result<AcceptedFinding> {
    let (name, bucket) = text.split_once('=').unwrap_or((text, "*"));
    Ok(AcceptedFinding { name: variant(name)?, bucket: bucket.to_owned() })
}

fn max_hold(text: &str) -> anyhow::Result<MaxHold> {
    ensure!(Regex::new(MaxHold::PATTERN)?.is_match(text), "it must be from 1s to 999s, or from 1ms to 99999ms");
    Ok(text.to_owned().try_into()?)
}

fn route_bucket(text: &str) -> anyhow::Result<String> {
    ensure!(text.starts_with(ROUTE_BUCKET), "it must begin with {ROUTE_BUCKET}");
    Ok(text.to_owned())
}

impl Args {
    /// Whether the command runs until it is stopped.
    pub fn keeps_going(&self) -> bool {
        self.watch || self.listen.is_some()
    }

    /// The source's, and the target's.
    pub fn connections(&self) -> anyhow::Result<[Connection; 2]> {
        let one = |given, variables, region: &Option<String>, ca_bundle: &Option<PathBuf>, filer: &Option<String>| {
            let overrides = Overrides { region: region.as_deref(), ca_bundle: ca_bundle.as_deref() };
            let filers = filer.clone().map(|address| Filers { addresses: vec![address], tls: None });
            anyhow::Ok(Connection { filers, ..remote::connection(given, variables, &overrides)? })
        };
        let from = one(&self.from, "SLUICE_FROM", &self.from_region, &self.from_ca_bundle, &self.from_filer);
        let to = one(&self.to, "SLUICE_TO", &self.to_region, &self.to_ca_bundle, &self.to_filer);
        let (from, mut to) = (from.context("--from")?, to.context("--to")?);
        if from.endpoint == to.endpoint {
            let is_renamed = |bucket: &MovedBucket| bucket.target() != bucket.name;
            let message = "--from and --to are one store, so each bucket needs --bucket NAME=TARGET";
            ensure!(!self.bucket.is_empty() && self.bucket.iter().all(is_renamed), message);
        }
        if from.name == to.name {
            to.name += "-target";
        }
        Ok([from, to])
    }

    fn cutover(&self) -> Option<CutoverSpec> {
        self.listen.map(|_| CutoverSpec { mode: CutoverMode::Gateway, max_hold: self.max_hold.unwrap_or_default() })
    }

    pub fn spec(&self, [from, to]: &[Connection; 2]) -> anyhow::Result<DecommissionSpec> {
        for (at, one) in self.bucket.iter().enumerate() {
            let clashes = |other: &MovedBucket| other.name == one.name || other.target() == one.target();
            ensure!(!self.bucket[..at].iter().any(clashes), "--bucket names {} or its target twice", one.name);
        }
        let report = self.report.as_ref().map(|place| {
            let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
            ReportLocation {
                pool_ref: LocalRef { name: to.name.clone() },
                bucket: bucket.into(),
                prefix: prefix.into(),
            }
        });
        let is_emptied = |report: &ReportLocation| self.bucket.iter().any(|bucket| bucket.name == report.bucket);
        let message = "--report cannot go into a bucket that this move empties";
        ensure!(from.endpoint != to.endpoint || !report.as_ref().is_some_and(is_emptied), message);
        let defaults = DecommissionSpec::between(&from.name, &to.name);
        Ok(DecommissionSpec {
            buckets: self.bucket.clone(),
            all_buckets: self.bucket.is_empty(),
            stage: self.stage,
            cutover: self.cutover(),
            roll_back: self.roll_back.clone(),
            catch_up_interval: self.catch_up_interval,
            settle_time: self.settle_time,
            verify: self.verify,
            accept_findings: self.accept.clone(),
            bucket_config: self.bucket_config.clone().unwrap_or(defaults.bucket_config),
            identities: if self.identities { Identities::Copy } else { Identities::Skip },
            report,
            ..defaults
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use clap::{Args as _, Command, FromArgMatches};

    use super::*;

    fn hold_under(flags: &str) -> Result<Duration, clap::Error> {
        let line = format!("move --from mc:old --to mc:new {flags}");
        let matches = Args::augment_args(Command::new("move")).try_get_matches_from(line.split_whitespace())?;
        Ok(Args::from_arg_matches(&matches)?.cutover().unwrap().max_hold.0)
    }

    #[test]
    fn the_longest_hold_is_given_as_in_a_manifest() {
        let listening = |flags| hold_under(&format!("--listen 127.0.0.1:9100 {flags}"));
        for (flags, milliseconds) in [("", 2000), ("--max-hold 10s", 10_000), ("--max-hold 1500ms", 1500)] {
            assert_eq!(listening(flags).unwrap(), Duration::from_millis(milliseconds));
        }
        for flags in ["--max-hold 0s", "--max-hold 10", "--max-hold 1h", "--max-hold 1.5s", "--max-hold 1000s"] {
            assert!(listening(flags).unwrap_err().to_string().contains("it must be from 1s to 999s"), "{flags}");
        }
        assert!(hold_under("--max-hold 10s").unwrap_err().to_string().contains("--listen"));
    }
}
