//! The in-memory store as its other clients, its administrator and a test's checkers use it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use jiff::SignedDuration;

use super::bucket::Shelf;
use super::{Memory, Stored};
use crate::api::Flavor;
use crate::core::history::*;
use crate::store::{Bucket, Expect, Removal, Replica, Result, Write};

/// The name under which a client's key is kept.
fn stored_name(flavor: Flavor, key: &str) -> String {
    if flavor != Flavor::SeaweedFS {
        return key.to_owned();
    }
    let segments: Vec<_> = key.split(['/', '\\']).filter(|segment| !matches!(*segment, "" | ".")).collect();
    segments.join("/") + if key.ends_with('/') { "/" } else { "" }
}

fn client_write(shelf: &Shelf, key: &str, mut attributes: Attributes) -> Write {
    let default = shelf.default_retention.map(|(mode, span)| Retention { mode, until: shelf.now + span });
    attributes.retention = attributes.retention.or(default);
    Write {
        key: stored_name(shelf.flavor, key),
        attributes,
        storage_class: None,
        identity: None,
        expect: Expect::Anything,
        checksum: None,
    }
}

impl Memory {
    fn on<T>(&self, bucket: &str, work: impl FnOnce(&mut Shelf) -> T) -> T {
        self.with_shelf(bucket, |shelf| Ok(work(shelf))).expect("the bucket exists")
    }

    pub fn make_bucket(&self, name: &str, versioning: Versioning) -> Bucket {
        self.add_bucket(name, false);
        self.configure(name, |bucket| bucket.versioning = versioning)
    }

    pub fn make_locked_bucket(&self, name: &str) -> Bucket {
        self.add_bucket(name, true);
        self.configure(name, |_| {})
    }

    pub fn has_bucket(&self, name: &str) -> bool {
        self.shared.state.lock().buckets.contains_key(name)
    }

    /// Edits versioning, excluded prefixes or `replicates`, and gives the settings as they then are.
    pub fn configure(&self, bucket: &str, edit: impl FnOnce(&mut Bucket)) -> Bucket {
        self.on(bucket, |shelf| {
            edit(&mut shelf.settings);
            shelf.settings.clone()
        })
    }

    pub fn set_default_retention(&self, bucket: &str, mode: RetentionMode, span: SignedDuration) {
        self.on(bucket, |shelf| {
            (shelf.default_retention, shelf.settings.default_retention) = (Some((mode, span)), true)
        });
    }

    pub fn tags_of(&self, bucket: &str) -> Tags {
        self.on(bucket, |shelf| shelf.tags.clone())
    }

    pub fn set_tags_of(&self, bucket: &str, tags: Tags) {
        self.on(bucket, |shelf| shelf.tags = tags);
    }

    pub fn write(&self, bucket: &str, key: &str, body: impl Into<Bytes>) -> Entry {
        self.write_with(bucket, key, &[body.into()], Attributes::default()).expect("the store takes the write")
    }

    /// More than one part makes a multipart version. The bucket's default retention applies.
    pub fn write_with(&self, bucket: &str, key: &str, parts: &[Bytes], attributes: Attributes) -> Result<Entry> {
        self.on(bucket, |shelf| shelf.put(&client_write(shelf, key, attributes), parts, parts.len() > 1))
    }

    /// Writes a history such as `v1,M,v2`: `M` is a marker, and any other word a version with that body.
    pub fn write_shape(&self, bucket: &str, key: &str, shape: &str) {
        for word in shape.split(',') {
            match word {
                "M" => drop(self.on(bucket, |shelf| shelf.add_marker(key, None))),
                body => drop(self.write(bucket, key, body.to_owned())),
            }
        }
    }

    /// A DELETE with no version id.
    pub fn delete(&self, bucket: &str, key: &str) -> Result<()> {
        self.on(bucket, |shelf| shelf.delete(&stored_name(shelf.flavor, key), None))
    }

    pub fn delete_version(&self, bucket: &str, key: &str, id: &str) -> Result<()> {
        let removal = Removal { key: key.to_owned(), id: id.to_owned(), etag: String::new() };
        self.on(bucket, |shelf| shelf.remove(&removal, Replica::Follows))
    }

    /// Changes tags, lock or anything else on a version, with no checks.
    pub fn edit(&self, bucket: &str, key: &str, id: &str, change: impl FnOnce(&mut Attributes)) -> Result<()> {
        self.on(bucket, |shelf| {
            shelf.edit(key, id, |attributes| {
                change(attributes);
                Ok(())
            })
        })
    }

    pub fn start_upload(&self, bucket: &str, key: &str) -> Upload {
        let begun = self.on(bucket, |shelf| shelf.begin(client_write(shelf, key, Attributes::default())));
        begun.expect("the store takes the upload")
    }

    /// Changes a version behind the store's back, with no event: its bytes rot, or it moves to a tier or to `GLACIER`.
    pub fn tamper(&self, bucket: &str, key: &str, id: &str, change: impl FnOnce(&mut Stored)) {
        self.on(bucket, |shelf| {
            let mut entries = shelf.objects.get_mut(key).into_iter().flat_map(|object| &mut object.entries);
            change(entries.find(|stored| stored.entry.id == id).expect("the version exists"));
        });
    }

    /// On MinIO, deleting a transitioned version leaves a free version until the tier has been up for a minute.
    pub fn transition(&self, bucket: &str, key: &str, id: &str, tier: &str) {
        self.tamper(bucket, key, id, |stored| stored.entry.storage_class = Some(tier.to_owned()));
    }

    pub fn set_tier_down(&self, bucket: &str, down: bool) {
        self.on(bucket, |shelf| {
            let cleaned: Vec<_> =
                shelf.objects.values().map(|object| object.free.len() - shelf.free_versions(object)).collect();
            shelf.objects.values_mut().zip(cleaned).for_each(|(object, count)| drop(object.free.drain(..count)));
            shelf.tier_up_since = (!down).then(|| shelf.tier_up_since.unwrap_or(shelf.now));
        });
    }

    /// While the replica of a bucket that `replicates` is down, new versions are owed to it and purges are pending.
    pub fn set_replica_down(&self, bucket: &str, down: bool) {
        self.on(bucket, |shelf| {
            shelf.replica.down = down;
            if down {
                return;
            }
            for (key, object) in &mut shelf.objects {
                object.purging_top = false;
                for entry in object.entries.iter_mut().map(|stored| &mut stored.entry) {
                    shelf.replica.held.insert((key.clone(), entry.id.clone()));
                    entry
                        .attributes
                        .iter_mut()
                        .for_each(|attributes| Arc::make_mut(attributes).replication_owed = false);
                }
            }
            let purged = std::mem::take(&mut shelf.replica.purges);
            shelf.replica.held.retain(|name| !purged.contains(name));
        });
    }

    /// The keys and ids that the replica holds.
    pub fn replica(&self, bucket: &str) -> BTreeSet<(String, String)> {
        self.on(bucket, |shelf| shelf.replica.held.clone())
    }

    /// What a client's GET gives.
    pub fn get(&self, bucket: &str, key: &str) -> Option<Stored> {
        self.on(bucket, |shelf| shelf.served(&stored_name(shelf.flavor, key)).cloned())
    }

    /// Oldest first, whether or not listings show the key.
    pub fn entries(&self, bucket: &str, key: &str) -> Vec<Stored> {
        self.on(bucket, |shelf| shelf.entries(key).to_vec())
    }

    /// Every key that has an entry, whether or not listings show it.
    pub fn contents(&self, bucket: &str) -> BTreeMap<String, Vec<Stored>> {
        self.on(bucket, |shelf| {
            let held = shelf.objects.iter().filter(|(_, object)| !object.entries.is_empty());
            held.map(|(key, object)| (key.clone(), object.entries.clone())).collect()
        })
    }

    /// A key's history in the form that `write_shape` takes.
    pub fn shape(&self, bucket: &str, key: &str) -> String {
        let word = |stored: &Stored| match stored.entry.kind {
            EntryKind::Marker => "M".to_owned(),
            EntryKind::Version => stored.body.escape_ascii().to_string(),
        };
        self.entries(bucket, key).iter().map(word).collect::<Vec<_>>().join(",")
    }

    pub fn free_versions(&self, bucket: &str) -> usize {
        self.on(bucket, |shelf| shelf.objects.values().map(|object| shelf.free_versions(object)).sum())
    }

    pub fn open_uploads(&self, bucket: &str) -> Vec<Upload> {
        self.on(bucket, |shelf| shelf.uploads.values().map(|unfinished| unfinished.upload.clone()).collect())
    }
}
