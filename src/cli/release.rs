//! `sluice release`: clears the claim tags of a move that was given up. It touches no object.

use anyhow::{Context, bail};
use kube::ResourceExt;

use super::cluster::{ClusterArgs, Session};
use super::output::{print, printable};
use super::pool::connect;
use crate::api::decommission::{BucketStatus, MovePhase, PoolDecommission};
use crate::core::migration::claim::Claim;
use crate::engine::moves;
use crate::store::ErrorKind;

#[derive(clap::Args)]
pub struct Args {
    /// A PoolDecommission that is suspended or complete; all its buckets are released, on both pools
    #[arg(value_name = "MOVE", required_unless_present = "pool", conflicts_with = "pool")]
    name: Option<String>,
    /// The StoragePool of one bucket, for a move whose resource is gone
    #[arg(long, requires = "bucket")]
    pool: Option<String>,
    /// That bucket
    #[arg(long, requires = "pool")]
    bucket: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

/// One side of a bucket that a move has claimed.
struct Held {
    pool: String,
    bucket: String,
    move_id: Option<String>,
}

async fn claims(session: &Session, resource: &PoolDecommission) -> anyhow::Result<Vec<Held>> {
    let sides = |entry: &BucketStatus| {
        let move_id = entry.claim.as_deref().and_then(Claim::parse).map(|claim| claim.id);
        [(&resource.spec.source_pool_ref, &entry.name), (&resource.spec.target_pool_ref, &entry.target_name)]
            .map(|(pool, bucket)| Held { pool: pool.name.clone(), bucket: bucket.clone(), move_id: move_id.clone() })
    };
    Ok(session.buckets_of(resource).await?.iter().flat_map(sides).filter(|held| held.move_id.is_some()).collect())
}

fn refuse_if_running(resource: &PoolDecommission) -> anyhow::Result<()> {
    let phase = resource.status.as_ref().map(|status| status.phase).unwrap_or_default();
    if phase != MovePhase::Complete && !(phase == MovePhase::Suspended && resource.spec.suspend) {
        bail!("move {} is {phase:?}; suspend it or delete it first", resource.name_any());
    }
    Ok(())
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let session = args.cluster.connect().await?;
    let chosen = match (&args.name, args.pool.clone().zip(args.bucket.clone())) {
        (_, Some((pool, bucket))) => {
            for object in session.list::<PoolDecommission>(false).await? {
                let unreadable = format!("cannot tell whether move {} has this bucket", object.name_any());
                let resource: PoolDecommission = object.try_parse().context(unreadable)?;
                if claims(&session, &resource).await?.iter().any(|held| (&held.pool, &held.bucket) == (&pool, &bucket))
                {
                    refuse_if_running(&resource)?;
                }
            }
            vec![Held { pool, bucket, move_id: None }]
        }
        (name, None) => {
            let resource = session.get(name.as_deref().unwrap_or_default()).await?;
            refuse_if_running(&resource)?;
            claims(&session, &resource).await?
        }
    };
    if chosen.is_empty() {
        return print("The move has claimed no bucket.\n");
    }
    for Held { pool, bucket, move_id } in chosen {
        let cleared = match moves::release(connect(&session, &pool).await?.as_ref(), &bucket, move_id.as_deref()).await
        {
            Err(error) if error.kind == ErrorKind::NoSuchBucket && move_id.is_some() => None,
            cleared => cleared.with_context(|| format!("cannot release {pool}/{bucket}"))?,
        };
        let outcome = cleared.map_or("no tag to clear".to_owned(), |tag| format!("cleared {tag}"));
        print(&(printable(&format!("{pool}/{bucket}: {outcome}")) + "\n"))?;
    }
    Ok(())
}
