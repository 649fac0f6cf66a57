//! Lists an account's buckets, and sets apart those of the regions that the pool's endpoint does not serve.

use std::collections::BTreeMap;

use super::View;
use super::buckets::get;
use crate::store::s3::client::Request;
use crate::store::s3::failure::is_region;
use crate::store::{Result, bad_response};

/// The largest that AWS gives.
const PAGE_SIZE: usize = 10_000;
const MAX_PAGES: usize = 100;

/// The pool's buckets in order, and the others by region.
pub async fn list(view: &View) -> Result<(Vec<String>, BTreeMap<String, Vec<String>>)> {
    let (mut own, mut elsewhere) = (Vec::new(), BTreeMap::new());
    for (region, names) in by_region(view).await? {
        // A store may name regions and serve them all, so only its refusal leaves buckets out.
        if region != view.client.region() && is_refused(view, &names[0]).await? {
            elsewhere.insert(region, names);
        } else {
            own.extend(names);
        }
    }
    own.sort();
    Ok((own, elsewhere))
}

/// A bucket that is listed with no region counts as in the pool's.
async fn by_region(view: &View) -> Result<BTreeMap<String, Vec<String>>> {
    let (mut found, mut token) = (BTreeMap::<_, Vec<_>>::new(), None::<String>);
    for _ in 0..MAX_PAGES {
        let request = Request::list_buckets(PAGE_SIZE).query("continuation-token", token.as_deref());
        let answer = view.client.send(request).await?.xml("ListAllMyBucketsResult")?;
        for bucket in answer.all("Buckets").flat_map(|buckets| buckets.all("Bucket")) {
            let region = bucket.get("BucketRegion").filter(|name| is_region(name)).unwrap_or(view.client.region());
            found.entry(region.to_owned()).or_default().push(bucket.need("Name")?.to_owned());
        }
        token = answer.get("ContinuationToken").map(str::to_owned);
        if token.is_none() {
            return Ok(found);
        }
    }
    Err(bad_response("the list of buckets does not end"))
}

async fn is_refused(view: &View, bucket: &str) -> Result<bool> {
    let reply = view.client.ask(get("GetBucketVersioning", bucket, "versioning")).await?;
    match reply.check() {
        Err(error) if error.is_transient() => Err(error),
        _ => Ok(reply.status == 301 || reply.other_region().is_some()),
    }
}
