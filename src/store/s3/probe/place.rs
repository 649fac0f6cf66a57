//! Where a probe writes, and the removal of what probes have written there. Nothing else is ever removed.

use http::Method;
use jiff::{SignedDuration, Timestamp};

use crate::api::probe::Scratch;
use crate::core::history::{NULL_ID, Versioning};
use crate::store::s3::S3;
use crate::store::s3::client::{Request, Resource};
use crate::store::s3::protocol::buckets::read_versioning;
use crate::store::s3::protocol::{deletes, regions};
use crate::store::{Bucket, Buckets, ErrorKind, KeyRange, Lister, Removal, Result, StoreError, rejected};

const NAME: &str = "sluice-probe-";
/// No probe lasts this long, so what is older was left by a crash.
const ABANDONED_AFTER: SignedDuration = SignedDuration::from_hours(1);
/// Bounds what probes that cannot clean up leave behind.
const MAX_BUCKETS: usize = 16;

/// A name that no other probe has, and that tells when it was made.
pub fn fresh_name() -> String {
    format!("{NAME}{:08x}-{:08x}", Timestamp::now().as_second(), uuid::Uuid::new_v4().as_fields().0)
}

fn made_at(name: &str) -> Option<Timestamp> {
    let hex = |text: &str| u32::from_str_radix(text, 16).ok().filter(|number| format!("{number:08x}") == text);
    let (time, chance) = name.strip_prefix(NAME)?.split_once('-')?;
    Timestamp::from_second(hex(chance).and(hex(time))?.into()).ok()
}

pub fn is_scratch_bucket(name: &str) -> bool {
    made_at(name).is_some()
}

fn is_abandoned(name: &str) -> bool {
    made_at(name).is_some_and(|time| Timestamp::now().duration_since(time) > ABANDONED_AFTER)
}

fn about(what: String) -> impl FnOnce(StoreError) -> StoreError {
    move |error| StoreError { detail: format!("{what}: {error}"), ..error }
}

pub struct Place {
    pub bucket: Bucket,
    /// Probes make and delete this bucket, and may change its settings.
    pub is_own: bool,
    prefix: String,
    /// This probe's folder under the prefix.
    run: String,
    /// Its keys, for a store whose listing cannot find them again.
    keys: parking_lot::Mutex<Vec<String>>,
}

impl Place {
    pub async fn open(store: &S3, scratch: &Scratch) -> Result<Self> {
        let Some(name) = &scratch.bucket else {
            let own = Self::make(store).await;
            return own.map_err(about("cannot make a scratch bucket, and none is named".to_owned()));
        };
        let bucket = store.bucket(name).await.map_err(about(format!("cannot use the scratch bucket {name}")))?;
        let place = Self::new(bucket, false, &scratch.prefix);
        let why = match place.bucket.versioning {
            _ if place.bucket.default_retention => "has a default retention",
            _ if place.bucket.replicates => "replicates",
            state if store.versioning(&place.bucket, &place.key("k")) != state => "leaves this prefix unversioned",
            _ if place.bucket.mfa_delete => "has MFA delete",
            Versioning::Suspended => "has versioning suspended",
            _ => return Ok(place),
        };
        Err(rejected(format!("the scratch bucket {name} {why}, so nothing was written to it")))
    }

    fn new(bucket: Bucket, is_own: bool, prefix: &str) -> Self {
        Self { bucket, is_own, prefix: prefix.to_owned(), run: fresh_name(), keys: Default::default() }
    }

    /// Keys that may make buckets and not delete them use one again, so that they never pile up.
    async fn make(store: &S3) -> Result<Self> {
        let mut names = regions::list(&store.view).await?.0;
        names.retain(|name| is_scratch_bucket(name));
        let mut count = names.len();
        for name in names.iter().filter(|name| is_abandoned(name)) {
            let left = match read_versioning(&store.view, name).await {
                Err(error) if error.kind == ErrorKind::NoSuchBucket => continue,
                bucket => Self::new(bucket?, true, ""),
            };
            match left.clear(store).await {
                Ok(()) => count -= 1,
                Err(error) if error.kind == ErrorKind::AccessDenied => return Ok(left),
                Err(_) => {}
            }
        }
        if count >= MAX_BUCKETS {
            return Err(StoreError::new(ErrorKind::Unavailable, format!("there are {count} {NAME}* buckets already")));
        }
        let name = fresh_name();
        store.create_bucket(&name, false).await?;
        Ok(Self::new(Bucket { name, ..Bucket::default() }, true, ""))
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}{}/{name}", self.prefix, self.run)
    }

    /// A key that is about to be written.
    pub fn new_key(&self, name: &str) -> String {
        self.keys.lock().push(self.key(name));
        self.key(name)
    }

    pub async fn clear(&self, store: &S3) -> Result<()> {
        let cleared = async {
            let bucket = read_versioning(&store.view, &self.bucket.name).await?;
            let (removals, has_others) = self.leftovers(store, &bucket).await?;
            deletes::clean_up(&store.view, &bucket, &removals).await?;
            // SeaweedFS deletes a bucket with all that it holds.
            if self.is_own && !has_others {
                let request = Request::new("DeleteBucket", Method::DELETE, Resource::Bucket(&bucket.name));
                store.view.client.send(request).await?;
            }
            Ok(())
        };
        cleared.await.map_err(about(format!("cannot clean up the scratch bucket {}", self.bucket.name)))
    }

    /// What this probe and abandoned ones wrote, and whether the bucket may hold anything else.
    async fn leftovers(&self, store: &S3, bucket: &Bucket) -> Result<(Vec<Removal>, bool)> {
        let removal = |key: &str, id: &str| Removal { key: key.to_owned(), id: id.to_owned(), etag: String::new() };
        let prefix = if self.is_own { String::new() } else { format!("{}{NAME}", self.prefix) };
        let page = match store.list(bucket, &KeyRange { prefix, ..KeyRange::default() }).await {
            Err(error) if error.kind == ErrorKind::NotImplemented => {
                return Ok((self.keys.lock().iter().map(|key| removal(key, NULL_ID)).collect(), false));
            }
            page => page?,
        };
        let (ours, others): (Vec<_>, Vec<_>) = page.histories.iter().partition(|history| {
            let run = history.key.strip_prefix(&self.prefix).and_then(|rest| rest.split_once('/'));
            run.is_some_and(|(run, _)| run == self.run || is_abandoned(run))
        });
        let entries = ours.iter().flat_map(|history| history.entries.iter().map(|it| removal(&history.key, &it.id)));
        Ok((entries.collect(), !others.is_empty() || page.next.is_some()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_a_probe_made_long_ago_is_abandoned() {
        assert!(is_scratch_bucket(&fresh_name()) && !is_abandoned(&fresh_name()));
        assert!(is_abandoned("sluice-probe-60000000-0123abcd"));
        for name in ["sluice-probe-", "sluice-probe-data", "sluice-probe-1-2", "sluice-probe-60000000-+123abcd", "x"] {
            assert!(!is_scratch_bucket(name) && !is_abandoned(name), "{name}");
        }
    }
}
