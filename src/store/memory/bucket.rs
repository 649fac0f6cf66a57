//! One bucket of the in-memory store: what each flavor does to a key's history.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use jiff::{RoundMode, SignedDuration, Timestamp, TimestampRound, Unit};
use md5::{Digest, Md5};

use super::refusal;
use crate::api::Flavor;
use crate::core::history::*;
use crate::store::s3::dialect;
use crate::store::{
    Bucket, BucketConfig, ErrorKind, Expect, Identity, Removal, Replica, Result, Write, in_reserved_folder,
};

/// How long a store takes to clean its tier, once the tier is up.
const TIER_CLEAN_UP: SignedDuration = SignedDuration::from_secs(60);

/// An entry with all that the store has of it. A version always has its attributes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stored {
    pub entry: Entry,
    pub body: Bytes,
    /// Empty unless it was uploaded in parts.
    pub part_sizes: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Added,
    /// Also the `null` entry that an overwrite destroys, just before its successor is added.
    Removed,
    Edited,
}

#[derive(Clone, Debug)]
pub struct Mutation {
    pub time: Timestamp,
    /// `client`, or the name given to `store_for`.
    pub actor: Arc<str>,
    pub key: String,
    pub effect: Effect,
    pub stored: Stored,
}

#[derive(Default)]
pub struct Object {
    /// Oldest first.
    pub entries: Vec<Stored>,
    /// When each free version was made.
    pub free: Vec<Timestamp>,
    /// The current entry was deleted and its purge is pending.
    pub purging_top: bool,
    /// SeaweedFS has lost its pointer to the current version.
    pub pointerless: bool,
}

pub struct Unfinished {
    pub upload: Upload,
    pub write: Write,
    pub parts: BTreeMap<i32, Bytes>,
}

#[derive(Default)]
pub struct Replication {
    pub down: bool,
    /// Keys and ids.
    pub held: BTreeSet<(String, String)>,
    pub purges: BTreeSet<(String, String)>,
}

pub struct Shelf {
    pub flavor: Flavor,
    pub now: Timestamp,
    pub lists_every_key: bool,
    pub defects: super::Defects,
    pub settings: Bucket,
    pub default_retention: Option<(RetentionMode, SignedDuration)>,
    pub tags: Tags,
    pub configs: BTreeMap<BucketConfig, String>,
    pub objects: BTreeMap<String, Object>,
    pub uploads: BTreeMap<String, Unfinished>,
    pub replica: Replication,
    /// `None` while the tier is down.
    pub tier_up_since: Option<Timestamp>,
    pub changes: Vec<(String, Effect, Stored)>,
    /// The keys of uploads just begun.
    pub begun: Vec<String>,
    serial: u64,
}

pub fn md5_hex(bytes: &[u8]) -> String {
    hex::encode(Md5::digest(bytes))
}

impl Shelf {
    pub fn new(flavor: Flavor, name: &str, object_lock: bool, number: u64) -> Self {
        let object_lock = object_lock && dialect(flavor).has_versions;
        let versioning = if object_lock { Versioning::Enabled } else { Versioning::Unversioned };
        Self {
            flavor,
            now: Timestamp::UNIX_EPOCH,
            lists_every_key: false,
            defects: Default::default(),
            settings: Bucket { name: name.to_owned(), versioning, object_lock, ..Bucket::default() },
            default_retention: None,
            tags: Tags::new(),
            configs: BTreeMap::new(),
            objects: BTreeMap::new(),
            uploads: BTreeMap::new(),
            replica: Replication::default(),
            tier_up_since: Some(Timestamp::UNIX_EPOCH),
            changes: Vec::new(),
            begun: Vec::new(),
            serial: number << 32,
        }
    }

    pub fn new_id(&mut self) -> String {
        self.serial += 1;
        // Scrambled, so that nothing can come to rely on the order of ids.
        let number = u128::from(self.serial).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
        match self.flavor {
            Flavor::MinIO => uuid::Uuid::from_u128(number).to_string(),
            Flavor::SeaweedFS => format!("{:016x}{:016x}", i64::MAX - self.now.as_nanosecond() as i64, number as u64),
            _ => format!("V.{number:X}"),
        }
    }

    pub fn versioning(&self, key: &str) -> Versioning {
        dialect(self.flavor).versioning(&self.settings, key)
    }

    fn round(&self, time: Timestamp, mode: RoundMode) -> Timestamp {
        let unit = if self.has_milliseconds() { Unit::Millisecond } else { Unit::Second };
        time.round(TimestampRound::new().smallest(unit).mode(mode)).unwrap()
    }

    pub fn entries(&self, key: &str) -> &[Stored] {
        self.objects.get(key).map_or(&[], |object| &object.entries)
    }

    pub fn find(&self, key: &str, id: &str) -> Option<&Stored> {
        self.entries(key).iter().find(|stored| stored.entry.id == id)
    }

    /// The version that a GET gives.
    pub fn served(&self, key: &str) -> Option<&Stored> {
        let object = self.objects.get(key).filter(|object| !object.purging_top && !object.pointerless)?;
        object.entries.last().filter(|stored| !stored.entry.is_marker())
    }

    pub fn is_hidden(&self, key: &str) -> bool {
        let mut folders = key.trim_end_matches('/').match_indices('/').map(|(at, _)| &key[..at]);
        match self.flavor {
            Flavor::MinIO => {
                folders.any(|folder| self.objects.get(folder).is_some_and(|object| self.is_listed(object)))
            }
            Flavor::SeaweedFS => !self.lists_every_key && in_reserved_folder(key),
            _ => false,
        }
    }

    pub fn is_listed(&self, object: &Object) -> bool {
        !object.entries.is_empty() || self.free_versions(object) > 0
    }

    pub fn free_versions(&self, object: &Object) -> usize {
        let owed = |made: &&Timestamp| self.tier_up_since.is_none_or(|up| self.now < up.max(**made) + TIER_CLEAN_UP);
        object.free.iter().filter(owed).count()
    }

    /// The key as a listing shows it.
    pub fn history(&self, key: &str) -> History {
        let mut history = History::empty(key, self.versioning(key));
        let Some(object) = self.objects.get(key).filter(|_| !self.is_hidden(key)) else { return history };
        let described = self.flavor == Flavor::MinIO && !self.settings.replicates;
        history.entries = (object.entries.iter().map(|stored| &stored.entry))
            .map(|entry| Entry {
                attributes: entry.attributes.clone().filter(|_| described && entry.size > 0),
                ..entry.clone()
            })
            .collect();
        history.free_versions = self.free_versions(object);
        if history.free_versions > 0 && self.defects.lists_free_versions {
            let time = object.free[object.free.len() - 1];
            let at = history.entries.partition_point(|entry| entry.time <= time);
            history.entries.insert(at, Entry { id: "free".into(), kind: EntryKind::Marker, time, ..Entry::default() });
        }
        let Some(top) = history.current() else { return history };
        let buried = self.flavor == Flavor::SeaweedFS
            && history.entries.iter().any(|entry| !entry.is_marker() && entry.time > top.time);
        if object.purging_top {
            history.doubt = Some(Doubt::PurgePending);
        } else if buried || (object.pointerless && !top.is_marker()) {
            history.doubt = Some(Doubt::Inconsistent("the version that is served is not the newest listed".to_owned()));
        }
        history
    }

    fn add(&mut self, key: &str, mut stored: Stored, identity: Option<&Identity>) -> Entry {
        let identity = identity.filter(|_| self.flavor == Flavor::MinIO);
        let versioning = self.versioning(key);
        let real_marker = stored.entry.is_marker() && self.flavor == Flavor::SeaweedFS;
        stored.entry.id = match identity {
            _ if versioning != Versioning::Enabled && !real_marker => NULL_ID.to_owned(),
            Some(identity) => identity.id.clone(),
            None => self.new_id(),
        };
        stored.entry.time = self.round(identity.map_or(self.now, |identity| identity.time), RoundMode::Floor);
        stored.entry.whole_seconds = !self.has_milliseconds();
        self.take(key, &stored.entry.id);
        if self.settings.replicates && !self.replica.down {
            self.replica.held.insert((key.to_owned(), stored.entry.id.clone()));
        }
        let object = self.objects.entry(key.to_owned()).or_default();
        let at = match self.flavor {
            Flavor::MinIO => object.entries.partition_point(|other| other.entry.time <= stored.entry.time),
            _ => object.entries.len(),
        };
        if at == object.entries.len() {
            (object.purging_top, object.pointerless) = (false, false);
        }
        object.entries.insert(at, stored.clone());
        self.changes.push((key.to_owned(), Effect::Added, stored.clone()));
        stored.entry
    }

    fn has_milliseconds(&self) -> bool {
        matches!(self.flavor, Flavor::MinIO | Flavor::Ceph | Flavor::Garage)
    }

    fn take(&mut self, key: &str, id: &str) -> Option<bool> {
        let object = self.objects.get_mut(key)?;
        let at = object.entries.iter().position(|stored| stored.entry.id == id)?;
        let stored = object.entries.remove(at);
        if self.flavor == Flavor::MinIO && stored.entry.storage_class.is_some() {
            object.free.push(self.now);
        }
        let was_current = at == object.entries.len();
        if object.entries.is_empty() && object.free.is_empty() {
            self.objects.remove(key);
        }
        self.changes.push((key.to_owned(), Effect::Removed, stored));
        Some(was_current)
    }

    pub fn check(&self, write: &Write, size: u64) -> Result<()> {
        let attributes = &write.attributes;
        let locks = attributes.legal_hold || attributes.retention_at(self.now).is_some();
        let bad_id = self.flavor == Flavor::MinIO
            && self.versioning(&write.key) == Versioning::Enabled
            && write.identity.as_ref().is_some_and(|identity| !is_minio_id(&identity.id));
        // SeaweedFS takes most of what it cannot keep.
        let refused = self.flavor != Flavor::SeaweedFS
            && dialect(self.flavor)
                .objection(dialect(self.flavor).capabilities(), &self.settings, write, size)
                .is_some();
        if refused || bad_id || dialect(self.flavor).is_aliased(&write.key) || (locks && !self.settings.object_lock) {
            return Err(refusal(ErrorKind::Rejected));
        }
        Ok(())
    }

    pub fn put(&mut self, write: &Write, parts: &[Bytes], multipart: bool) -> Result<Entry> {
        let (key, minio) = (write.key.as_str(), self.flavor == Flavor::MinIO);
        let folder = self.flavor == Flavor::SeaweedFS && key.ends_with('/');
        let body = if folder { Bytes::new() } else { Bytes::from(parts.concat()) };
        self.check(write, body.len() as u64)?;
        let current = self.served(key).map(|stored| &stored.entry.etag);
        let allowed = match (&write.identity, &write.expect) {
            (Some(identity), _) if minio && self.versioning(key) == Versioning::Enabled => {
                self.find(key, &identity.id).is_none()
            }
            (_, Expect::Anything) => true,
            _ if matches!(self.flavor, Flavor::Generic | Flavor::Garage) || folder => true,
            _ if self.flavor == Flavor::Ceph && (multipart || self.versioning(key) != Versioning::Unversioned) => true,
            (_, Expect::NoVersion) => current.is_none(),
            (_, Expect::Etag(etag)) => current.map_or(minio, |current| current == etag),
        };
        if !allowed {
            return Err(refusal(ErrorKind::PreconditionFailed));
        }
        let mut attributes = write.attributes.clone();
        attributes.retention = attributes.retention_at(self.now).map(|retention| self.kept(retention));
        attributes.replication_owed = self.settings.replicates && self.replica.down;
        attributes.headers.entry("content-type".to_owned()).or_insert_with(|| "binary/octet-stream".to_owned());
        attributes.metadata.retain(|_, value| !value.is_empty() || self.flavor != Flavor::SeaweedFS);
        if folder {
            let headers = attributes.headers.into_iter().filter(|(name, _)| name == "content-type").collect();
            attributes = Attributes { headers, ..Attributes::default() };
        }
        let digests: Vec<u8> = parts.iter().flat_map(Md5::digest).collect();
        let entry = Entry {
            size: body.len() as u64,
            etag: if multipart { format!("{}-{}", md5_hex(&digests), parts.len()) } else { md5_hex(&body) },
            storage_class: write.storage_class.clone().filter(|class| !minio && class != "STANDARD"),
            attributes: Some(Arc::new(attributes)),
            ..Entry::default()
        };
        let part_sizes = parts.iter().filter(|_| multipart).map(|part| part.len() as u64).collect();
        Ok(self.add(key, Stored { entry, body, part_sizes }, write.identity.as_ref()))
    }

    /// A member of a bundle, which takes the place of a version with its id.
    pub fn unpack(&mut self, write: &Write, body: Bytes) -> Result<Entry> {
        let identity = write.identity.as_ref().ok_or_else(|| refusal(ErrorKind::Rejected))?;
        self.take(&write.key, &identity.id);
        self.put(write, &[body], false)
    }

    pub fn kept(&self, retention: Retention) -> Retention {
        Retention { until: self.round(retention.until, RoundMode::Ceil), ..retention }
    }

    pub fn add_marker(&mut self, key: &str, identity: Option<&Identity>) -> Entry {
        let owed = self.settings.replicates && self.replica.down;
        let attributes = owed.then(|| Arc::new(Attributes { replication_owed: true, ..Attributes::default() }));
        let top = self.entries(key).last().map(|top| &top.entry);
        if let Some(top) = top.filter(|top| top.is_marker() && self.flavor == Flavor::Ceph) {
            return top.clone();
        }
        let entry = Entry { kind: EntryKind::Marker, attributes, ..Entry::default() };
        self.add(key, Stored { entry, ..Stored::default() }, identity)
    }

    /// A DELETE with no id. `time` backdates the marker on MinIO.
    pub fn delete(&mut self, key: &str, time: Option<Timestamp>) -> Result<()> {
        if self.versioning(key) != Versioning::Enabled {
            self.remove(
                &Removal { key: key.to_owned(), id: NULL_ID.to_owned(), etag: String::new() },
                Replica::Follows,
            )?;
        }
        let pointless =
            self.flavor == Flavor::MinIO && self.entries(key).last().is_none_or(|top| top.entry.is_marker());
        if self.versioning(key) != Versioning::Unversioned && !pointless {
            let identity = time.map(|time| Identity { id: self.new_id(), time });
            self.add_marker(key, identity.as_ref());
        }
        Ok(())
    }

    pub fn remove(&mut self, removal: &Removal, replica: Replica) -> Result<()> {
        let (key, can) = (removal.key.as_str(), dialect(self.flavor).capabilities());
        if removal.id.is_empty() || (removal.id != NULL_ID && !can.has_versions) || dialect(self.flavor).is_aliased(key)
        {
            return Err(refusal(ErrorKind::Rejected));
        }
        let Some(Stored { entry, .. }) = self.find(key, &removal.id) else { return Ok(()) };
        if can.conditional_delete && entry.is_null() && !removal.etag.is_empty() && removal.etag != entry.etag {
            return Err(refusal(ErrorKind::PreconditionFailed));
        }
        if entry.attributes.as_ref().is_some_and(|attributes| attributes.locked_at(self.now)) {
            return Err(refusal(ErrorKind::Locked));
        }
        let was_current = self.take(key, &removal.id) == Some(true);
        let follows = self.settings.replicates
            && self.flavor != Flavor::Aws
            && (replica == Replica::Follows || !can.spares_replica);
        let name = (key.to_owned(), removal.id.clone());
        if follows && self.replica.down {
            self.replica.purges.insert(name);
        } else if follows {
            self.replica.held.remove(&name);
        }
        if let Some(object) = self.objects.get_mut(key).filter(|_| was_current) {
            object.purging_top |= follows && self.replica.down;
            // SeaweedFS picks the next current entry from among the real versions alone.
            let next = object.entries.iter().rposition(|stored| !stored.entry.is_marker() && !stored.entry.is_null());
            match next.filter(|_| self.flavor == Flavor::SeaweedFS) {
                Some(_) if removal.id == NULL_ID => object.pointerless = true,
                Some(at) if !object.pointerless => object.entries[at..].rotate_left(1),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn edit(&mut self, key: &str, id: &str, change: impl FnOnce(&mut Attributes) -> Result<()>) -> Result<()> {
        let entries = self.objects.get_mut(key).map_or(&mut [][..], |object| &mut object.entries);
        let stored = entries.iter_mut().find(|stored| stored.entry.id == id && !stored.entry.is_marker());
        let stored = stored.ok_or_else(|| refusal(ErrorKind::NotFound))?;
        change(Arc::make_mut(stored.entry.attributes.get_or_insert_default()))?;
        self.changes.push((key.to_owned(), Effect::Edited, stored.clone()));
        Ok(())
    }

    pub fn retain(&mut self, key: &str, id: &str, retention: Retention) -> Result<()> {
        let (flavor, now, retention) = (self.flavor, self.now, self.kept(retention));
        if !self.settings.object_lock || retention.until <= now {
            return Err(refusal(ErrorKind::Rejected));
        }
        self.edit(key, id, |attributes| match attributes.retention_at(now) {
            Some(held) if retention.until < held.until || retention.mode != held.mode => {
                Err(refusal(ErrorKind::Locked))
            }
            _ => {
                attributes.retention = Some(retention);
                lose_type(flavor, attributes);
                Ok(())
            }
        })
    }

    pub fn hold(&mut self, key: &str, id: &str, on: bool) -> Result<()> {
        if !self.settings.object_lock {
            return Err(refusal(ErrorKind::Rejected));
        }
        let flavor = self.flavor;
        self.edit(key, id, |attributes| {
            attributes.legal_hold = on;
            lose_type(flavor, attributes);
            Ok(())
        })
    }

    pub fn tag(&mut self, key: &str, id: &str, tags: Tags) -> Result<()> {
        self.edit(key, id, |attributes| {
            attributes.tags = tags;
            Ok(())
        })
    }

    pub fn begin(&mut self, write: Write) -> Result<Upload> {
        self.check(&write, 1)?;
        let upload = Upload { key: write.key.clone(), id: self.new_id(), initiated: Some(self.now) };
        self.begun.push(write.key.clone());
        self.uploads.insert(upload.id.clone(), Unfinished { upload: upload.clone(), write, parts: BTreeMap::new() });
        Ok(upload)
    }
}

fn lose_type(flavor: Flavor, attributes: &mut Attributes) {
    if flavor == Flavor::SeaweedFS {
        attributes.headers.insert("content-type".to_owned(), "application/octet-stream".to_owned());
    }
}

pub fn is_minio_id(id: &str) -> bool {
    id == NULL_ID || uuid::Uuid::try_parse(id).is_ok_and(|parsed| parsed.to_string() == id)
}
