//! Takes kubectl's flags, and gives a session with the cluster.

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use kube::api::{DynamicObject, ListParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use crate::api::bucket_move::BucketMoveSpec;
use crate::api::decommission::{BucketStatus, PoolDecommission};
use crate::operator::cluster::{ApiError, Cluster, Kind, bucket_moves_of};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArgs {
    /// The kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context in the kubeconfig
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The namespace [default: the context's]
    #[arg(short, long, value_name = "NS", value_parser = resource_name)]
    pub namespace: Option<String>,
}

/// A name goes into the path of a request, so it may hold nothing that a name cannot.
pub fn resource_name(text: &str) -> anyhow::Result<String> {
    let is_edge = |char: char| char.is_ascii_lowercase() || char.is_ascii_digit();
    let is_part = |part: &str| {
        part.starts_with(is_edge) && part.ends_with(is_edge) && part.chars().all(|char| is_edge(char) || char == '-')
    };
    anyhow::ensure!(
        text.len() <= 253 && text.split('.').all(is_part),
        "{text:?} is not a Kubernetes name, which has lower-case letters, digits, '-' and '.'"
    );
    Ok(text.to_owned())
}

impl ClusterArgs {
    pub async fn connect(&self) -> anyhow::Result<Session> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let config = match (&self.kubeconfig, &self.context) {
            (Some(path), _) => {
                // Its message has its cause in it already.
                let file = Kubeconfig::read_from(path).map_err(|error| anyhow!("{error}"))?;
                Config::from_custom_kubeconfig(file, &options).await?
            }
            (None, Some(_)) => Config::from_kubeconfig(&options).await?,
            (None, None) => Config::infer().await.map_err(|error| {
                let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
                anyhow!("found no cluster; set KUBECONFIG or --kubeconfig ({cause})")
            })?,
        };
        let namespace = self.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        let client = Client::try_from(config).context("cannot use the kubeconfig")?;
        Ok(Session { cluster: Cluster::new(client), namespace })
    }
}

/// For commands that can cover every namespace.
#[derive(clap::Args)]
pub struct ScopeArgs {
    #[command(flatten)]
    pub cluster: ClusterArgs,
    /// Cover every namespace
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    pub all_namespaces: bool,
}

pub struct Session {
    pub cluster: Cluster,
    pub namespace: String,
}

impl Session {
    pub async fn find<K: Kind>(&self, name: &str) -> anyhow::Result<Option<K>> {
        let found = self.cluster.find(&self.namespace, &resource_name(name)?).await;
        found.with_context(|| format!("cannot read {} {name}", K::kind(&())))
    }

    pub async fn get<K: Kind>(&self, name: &str) -> anyhow::Result<K> {
        let missing = || format!("there is no {} named {name} in namespace {}", K::kind(&()), self.namespace);
        self.find(name).await?.with_context(missing)
    }

    /// The state of each of a move's buckets. Its own status has them all unless they are many.
    pub async fn buckets_of(&self, of: &PoolDecommission) -> anyhow::Result<Vec<BucketStatus>> {
        let status = of.status.clone().unwrap_or_default();
        if status.bucket_count <= status.buckets.len() as i64 {
            return Ok(status.buckets);
        }
        let all = bucket_moves_of(&self.cluster, &of.metadata).await.context("cannot list BucketMoves")?;
        let not_begun = |spec: &BucketMoveSpec| BucketStatus::new(&spec.bucket, &spec.target_name);
        Ok(all.into_iter().map(|one| one.status.map_or_else(|| not_begun(&one.spec), |status| status.bucket)).collect())
    }

    /// Undecoded, so that one resource that this version cannot read does not hide the others.
    pub async fn list<K: Kind>(&self, all_namespaces: bool) -> anyhow::Result<Vec<DynamicObject>> {
        match self.items::<K>(all_namespaces).await {
            Ok(items) => Ok(items),
            Err(ApiError::Gone) => Err(anyhow!("the cluster does not know {}; install Sluice first", K::kind(&()))),
            Err(error) => Err(error).with_context(|| format!("cannot list {}", K::plural(&()))),
        }
    }

    /// For a kind that the cluster's Sluice may be too old to have, or to grant.
    pub async fn list_if_known<K: Kind>(&self, all_namespaces: bool) -> anyhow::Result<Vec<DynamicObject>> {
        match self.items::<K>(all_namespaces).await {
            Err(ApiError::Gone | ApiError::Forbidden(_)) => Ok(Vec::new()),
            items => items.with_context(|| format!("cannot list {}", K::plural(&()))),
        }
    }

    async fn items<K: Kind>(&self, all_namespaces: bool) -> Result<Vec<DynamicObject>, ApiError> {
        let api = self.cluster.raw::<K>((!all_namespaces).then_some(&self.namespace));
        Ok(self.cluster.call(api.list(&ListParams::default())).await?.items)
    }

    /// Those that decode.
    pub async fn all<K: Kind>(&self, all_namespaces: bool) -> anyhow::Result<Vec<K>> {
        Ok(self.list::<K>(all_namespaces).await?.into_iter().filter_map(|object| object.try_parse().ok()).collect())
    }
}
