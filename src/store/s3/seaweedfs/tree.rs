//! Lists a bucket through its filer: seeks straight to a key, and visits directories in the byte order of their keys.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::record::{LATEST_ID, row};
use crate::history::{NULL_ID, Versioning};
use crate::store::filer::{Filer, wire};
use crate::store::flavor::{UPLOADS_FOLDER, VERSIONS_SUFFIX, in_reserved_folder};
use crate::store::s3::listing::{Keys, Listed, MAX_HISTORY};
use crate::store::s3::{Filers, S3};
use crate::store::{Bucket, ErrorKind, MAX_BATCH, Result, StoreError};

/// After a failure the filer is left alone for this long, and the gateway lists.
const REST: Duration = Duration::from_secs(30);

pub const WRONG_FILER: &str = "the first of spec.changeLog.filers must be the filer that this endpoint writes to";

/// The pool's first filer.
pub struct Shortcut {
    filer: Filer,
    failed: Mutex<Option<Instant>>,
}

impl Shortcut {
    pub fn new(filers: &Filers) -> Result<Option<Self>> {
        let filer = filers.addresses.first().map(|address| Filer::new(address, filers.tls.as_ref())).transpose()?;
        Ok(filer.map(|filer| Self { filer, failed: Mutex::default() }))
    }

    #[cfg(test)]
    pub fn has_failed(&self) -> bool {
        self.failed.lock().is_some()
    }
}

/// What the filer holds for one key.
#[derive(Default)]
struct Node {
    null: Option<wire::Entry>,
    versions: Option<wire::Entry>,
}

pub struct Tree<'a> {
    store: &'a S3,
    filer: &'a Filer,
    bucket: &'a Bucket,
}

/// Each prefix of `name` that `keep` accepts, given the rest of the name.
fn stems(name: &str, keep: impl Fn(&str) -> bool) -> impl Iterator<Item = &str> {
    (1..=name.len())
        .filter_map(|at| name.split_at_checked(at))
        .filter(move |(_, rest)| keep(rest))
        .map(|(stem, _)| stem)
}

/// Splits a path after its last `/`.
fn split(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |at| at + 1))
}

impl S3 {
    /// `None` if the pool names no filer or, unless the view is strict, it cannot answer. The gateway then does, more slowly.
    pub(in crate::store::s3) async fn via_filer<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        bucket: &'a Bucket,
        work: impl FnOnce(Tree<'a>) -> F,
    ) -> Result<Option<T>> {
        let rested =
            |shortcut: &&Shortcut| self.strict || shortcut.failed.lock().is_none_or(|time| time.elapsed() >= REST);
        let Some(shortcut) = self.shortcut.as_deref().filter(rested) else { return Ok(None) };
        match self.halt.race(work(Tree { store: self, filer: &shortcut.filer, bucket })).await? {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind == ErrorKind::Halted => Err(error),
            Err(error) if self.strict && error.kind == ErrorKind::NoSuchBucket => {
                self.read_bucket(&bucket.name).await?;
                Err(StoreError::new(ErrorKind::Unavailable, format!("{error}; {WRONG_FILER}")))
            }
            Err(error) if self.strict => Err(error),
            Err(error) if error.kind == ErrorKind::NoSuchBucket => Ok(None),
            Err(error) => {
                tracing::warn!(pool = %self.name, %error, "listing through the S3 gateway for now");
                *shortcut.failed.lock() = Some(Instant::now());
                Ok(None)
            }
        }
    }
}

impl Tree<'_> {
    async fn entries(&self, folder: &str, prefix: &str, after: &str, limit: usize) -> Result<Vec<wire::Entry>> {
        let directory = format!("{}/{}/{folder}", self.filer.buckets_directory().await?, self.bucket.name);
        let _slot = self.store.admit().await?;
        self.filer.entries(&directory, prefix, after, limit).await
    }

    async fn lookup(&self, path: &str) -> Result<Option<wire::Entry>> {
        let (folder, name) = split(path);
        Ok(self.entries(folder, name, "", 1).await?.pop().filter(|entry| entry.name == name))
    }

    /// Finding nothing means nothing unless this filer has the bucket.
    async fn confirm_bucket(&self) -> Result<()> {
        let found = self.filer.entries(self.filer.buckets_directory().await?, &self.bucket.name, "", 1).await?;
        match found.first().filter(|entry| entry.name == self.bucket.name) {
            Some(_) => Ok(()),
            None => Err(StoreError::new(ErrorKind::NoSuchBucket, "the filer does not have the bucket")),
        }
    }

    /// The second in which an upload began.
    pub async fn upload_time(self, id: &str) -> Result<Option<i64>> {
        let entry = self.lookup(&format!("{UPLOADS_FOLDER}/{id}")).await?;
        Ok(entry.and_then(|entry| entry.attributes).map(|attributes| attributes.crtime).filter(|time| *time > 0))
    }

    async fn node(&self, key: &str) -> Result<Node> {
        let fits = |entry: &wire::Entry| entry.is_object() && entry.is_directory == key.ends_with('/');
        let null = self.lookup(key.trim_end_matches('/')).await?.filter(fits);
        Ok(Node {
            null,
            versions: self.lookup(&format!("{key}{VERSIONS_SUFFIX}")).await?.filter(|entry| entry.is_directory),
        })
    }

    pub async fn key(self, key: &str) -> Result<Listed> {
        let node = if in_reserved_folder(key) { Node::default() } else { self.node(key).await? };
        let listed = self.expand(key.to_owned(), node).await?;
        if listed.rows.is_empty() {
            self.confirm_bucket().await?;
        }
        Ok(listed)
    }

    pub async fn keys(self, prefix: &str, after: Option<&str>, limit: usize) -> Result<Keys> {
        let ((folder, stem), mut after) = (split(prefix), after.unwrap_or_default().to_owned());
        // Emptied keys leave their directories behind, so a round can find nothing and still have to go on.
        loop {
            let mut nodes = Vec::new();
            if stem.is_empty() && folder > after.as_str() && !in_reserved_folder(folder) {
                nodes.push((folder.to_owned(), self.node(folder).await?));
            }
            let mut next =
                match in_reserved_folder(folder) || self.gather(folder, stem, &after, limit, &mut nodes).await? {
                    true => None,
                    false => nodes.last().map(|(key, _)| key.clone()),
                };
            let (count, mut keys, mut rows) = (nodes.len(), Vec::new(), 0);
            let work: Vec<_> = nodes.into_iter().map(|(key, node)| self.expand(key, node)).collect();
            let mut expanded = stream::iter(work).buffered(self.store.fan_out()).enumerate();
            while let Some((index, listed)) = expanded.next().await {
                let listed = listed?;
                rows += listed.rows.len();
                let full = (rows >= limit && index + 1 < count).then(|| listed.key.clone());
                keys.extend(Some(listed).filter(|listed| !listed.rows.is_empty()));
                if full.is_some() {
                    next = full;
                    break;
                }
            }
            match next {
                Some(next) if keys.is_empty() => after = next,
                None if keys.is_empty() => return self.confirm_bucket().await.map(|()| (keys, None)),
                _ => return Ok((keys, next)),
            }
        }
    }

    /// Adds the keys above `after` that start with `folder` and `stem`, in order, until there are `limit`.
    /// Gives whether that was all of them.
    fn gather<'a>(
        &'a self,
        folder: &'a str,
        stem: &'a str,
        after: &'a str,
        limit: usize,
        nodes: &'a mut Vec<(String, Node)>,
    ) -> BoxFuture<'a, Result<bool>> {
        async move {
            let inside = after.strip_prefix(folder).unwrap_or_default();
            let mut from = inside[..inside.find('/').map_or(inside.len(), |at| at + 1)].to_owned();
            loop {
                let (children, until) = self.children(folder, stem, &from, limit - nodes.len().min(limit - 1)).await?;
                for (name, node) in children {
                    let key = format!("{folder}{name}");
                    if key.as_str() > after && (node.null.is_some() || node.versions.is_some()) {
                        if nodes.len() >= limit {
                            return Ok(false);
                        }
                        nodes.push((key.clone(), node));
                    }
                    if name.ends_with('/') && !self.gather(&key, "", after, limit, nodes).await? {
                        return Ok(false);
                    }
                }
                match until {
                    Some(until) => from = until,
                    None => return Ok(true),
                }
            }
        }
        .boxed()
    }

    /// One run of a directory's children, by the name that each has in a key, and where the run ends unless that is the end.
    /// A name differs from its place in key order in two ways: `a/` sorts after `a-b`, and `b.versions` holds `b`.
    async fn children(
        &self,
        folder: &str,
        stem: &str,
        from: &str,
        wanted: usize,
    ) -> Result<(BTreeMap<String, Node>, Option<String>)> {
        let limit = wanted + 1;
        let mut entries = self.entries(folder, stem, from, limit).await?;
        let until = entries.get(limit - 1).map(|last| last.name.clone());
        for name in stems(from, |rest| rest <= "/").filter(|name| name.starts_with(stem) && !name.ends_with('/')) {
            entries.extend(self.lookup(&format!("{folder}{name}")).await?.filter(|entry| entry.is_directory));
        }
        for name in
            stems(until.as_deref().unwrap_or_default(), |rest| rest < VERSIONS_SUFFIX).filter(|name| *name > from)
        {
            entries.extend(self.lookup(&format!("{folder}{name}{VERSIONS_SUFFIX}")).await?);
        }
        let mut children = BTreeMap::<String, Node>::new();
        for entry in entries {
            let (name, mut node) = match entry.name.strip_suffix(VERSIONS_SUFFIX).map(str::to_owned) {
                _ if !entry.is_directory => (entry.name.clone(), Node { null: Some(entry), versions: None }),
                Some(name) => (name, Node { null: None, versions: Some(entry) }),
                None if entry.name.starts_with(UPLOADS_FOLDER) => continue,
                None => (
                    format!("{}/", entry.name),
                    Node { null: Some(entry).filter(wire::Entry::is_object), versions: None },
                ),
            };
            let due = name.as_str() > from || (name == from && name.ends_with('/'));
            if !due || !name.starts_with(stem) || until.as_ref().is_some_and(|until| name > *until) {
                continue;
            }
            if name.ends_with('/') && self.bucket.versioning != Versioning::Unversioned {
                node.versions = self.lookup(&format!("{folder}{name}{VERSIONS_SUFFIX}")).await?;
            }
            let known = children.entry(name).or_default();
            (known.null, known.versions) = (node.null.or(known.null.take()), node.versions.or(known.versions.take()));
        }
        Ok((children, until))
    }

    async fn expand(&self, key: String, node: Node) -> Result<Listed> {
        let mut listed = Listed::new(&key, Vec::new());
        if let Some(directory) = &node.versions {
            let (folder, mut after) = (format!("{key}{VERSIONS_SUFFIX}"), String::new());
            loop {
                let entries = self.entries(&folder, "v_", &after, MAX_BATCH).await?;
                let rows = entries.iter().filter_map(|entry| row(&key, entry, None));
                listed.rows.extend(rows.map(|mut row| {
                    row.latest = directory.text(LATEST_ID) == Some(&row.entry.id);
                    row
                }));
                match entries.get(MAX_BATCH - 1) {
                    Some(_) if listed.rows.len() > MAX_HISTORY => return Ok(listed.too_long()),
                    Some(last) => after.clone_from(&last.name),
                    None => break,
                }
            }
        }
        listed.rows.extend(node.null.and_then(|entry| row(&key, &entry, Some(NULL_ID))));
        // What was written past the gateway has no stored ETag, and only the gateway knows the one that it makes up.
        listed.exact = listed.rows.iter().all(|row| row.entry.is_marker() || !row.entry.etag.is_empty());
        Ok(listed)
    }
}
