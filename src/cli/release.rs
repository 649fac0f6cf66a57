//! `sluice release`: clears the claim tags of a move that was given up. It touches no object.

use std::collections::BTreeMap;

use anyhow::{Context, bail};
use kube::ResourceExt;

use super::cluster::{ClusterArgs, Session};
use super::output::{print, printable};
use super::pool::connect;
use crate::api::decommission::{BucketStatus, MovePhase, PoolDecommission};
use crate::api::pool::StoragePool;
use crate::api::switch::Side;
use crate::core::migration::claim::{CLAIM_TAG, Claim, State};
use crate::core::routing::{Routing, SwitchState};
use crate::engine::moves;
use crate::engine::routing::Book;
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
    /// Also drop the route of a bucket whose move has ended, so that this pool's gateway serves it from here again
    #[arg(long, requires = "bucket")]
    route: bool,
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

/// Until Drain has begun, the claim is all that lets a move take such a bucket up again, to finish it or to roll it back.
pub async fn refuse_if_routed(book: &Book, bucket: &str) -> anyhow::Result<()> {
    let name = book.store.name();
    let routes = match book.routes_anywhere(bucket).await {
        // Keys that cannot read the routes have written none.
        Err(error) if error.kind == ErrorKind::AccessDenied => Vec::new(),
        routes => routes.with_context(|| format!("cannot tell whether a gateway routes {name}/{bucket}"))?,
    };
    let strands = |routing: &Routing| {
        routing.tracked && (routing.clients == Side::Target || routing.state != SwitchState::Settled)
    };
    if let Some(routing) = routes.into_iter().find(strands) {
        bail!(
            "a gateway has switched the clients of {name}/{bucket} to pool {}, or is doing so. Finish the move with stage Drain, \
             or list the bucket in rollBack; a move that names the same buckets takes over from one that was deleted",
            routing.target.pool
        );
    }
    Ok(())
}

/// The target's copy goes first: a replica that cannot reach the source goes by it.
async fn drop_route(session: &Session, book: &Book, bucket: &str) -> anyhow::Result<()> {
    let pool = book.store.name();
    let Some(routing) = book.routing(bucket).await? else { return Ok(()) };
    let tags = match book.store.bucket_tags(bucket).await {
        Err(error) if error.kind == ErrorKind::NoSuchBucket => Default::default(),
        tags => tags?,
    };
    let claim = tags.get(CLAIM_TAG).and_then(|tag| Claim::parse(tag));
    if claim.is_some_and(|claim| (claim.side, claim.state) == (Side::Source, State::CutOver)) {
        bail!(
            "{pool}/{bucket} is partly drained, and its clients are on pool {}. Finish the move first",
            routing.target.pool
        );
    }
    let void = Routing {
        clients: Side::Source,
        fenced: false,
        tracked: false,
        switches: 0,
        handover: None,
        ..routing.revised()
    };
    let pools = session.list::<StoragePool>(false).await?;
    if pools.iter().any(|known| known.name_any() == routing.target.pool) {
        let target: StoragePool = session.get(&routing.target.pool).await?;
        let store = connect(session, &routing.target.pool).await?;
        let copy = Book::of_target(store, target.spec.route_bucket.as_deref(), &session.namespace, pool);
        copy.put_routing(bucket, &void).await?;
    }
    book.put_routing(bucket, &void).await?;
    print(&(printable(&format!("{pool}/{bucket}: the gateway serves it from this pool")) + "\n"))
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
    let mut stores = BTreeMap::new();
    for Held { pool, bucket, .. } in &chosen {
        if !stores.contains_key(pool) {
            stores.insert(pool.clone(), connect(&session, pool).await?);
        }
        let resource: StoragePool = session.get(pool).await?;
        let book = Book::of_source(stores[pool].clone(), resource.spec.route_bucket.as_deref());
        refuse_if_routed(&book, bucket).await?;
        if args.route {
            drop_route(&session, &book, bucket).await?;
        }
    }
    for Held { pool, bucket, move_id } in chosen {
        let cleared = match moves::release(stores[&pool].as_ref(), &bucket, move_id.as_deref()).await {
            Err(error) if error.kind == ErrorKind::NoSuchBucket && move_id.is_some() => None,
            cleared => cleared.with_context(|| format!("cannot release {pool}/{bucket}"))?,
        };
        let outcome = cleared.map_or("no tag to clear".to_owned(), |tag| format!("cleared {tag}"));
        print(&(printable(&format!("{pool}/{bucket}: {outcome}")) + "\n"))?;
    }
    Ok(())
}
