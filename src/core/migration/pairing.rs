//! Tells this move's copies on the target from everything else there.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::ops::Range;

use jiff::Timestamp;
use uuid::Uuid;

use super::encoded_word::reads_as;
use super::etag::{self, Proof};
use super::loss;
use super::stamp::{Fingerprint, Original, STAMP_NAME, Stamp};
use crate::api::Flavor;
use crate::api::decommission::FindingName;
use crate::core::history::{Attributes, Entry, History, Versioning};

/// What is fixed for every key of a move.
#[derive(Clone, Debug)]
pub struct Terms {
    pub move_id: String,
    pub source: Flavor,
    pub target: Flavor,
    /// The target takes ids and times from the writer.
    pub keeps_identity: bool,
    /// The target can hold one marker on top of another.
    pub repeats_markers: bool,
    /// A lock edit may have reset the content type of a version on either side.
    pub types_drift: bool,
    /// The findings that a person has accepted.
    pub accepted: Vec<FindingName>,
    /// All that the target held at this time was a copy of something on the source, stamped or not.
    pub adopted_time: Option<Timestamp>,
    /// What was written to the target after this time is a client's, or a copy that a person asked for.
    pub cutover_time: Option<Timestamp>,
    /// The time of the newest source entry that Cutover verified.
    pub newest_verified: Option<Timestamp>,
}

impl Terms {
    /// The attributes that a copy gets: the version's own, less what a person has agreed to do without.
    pub fn carried<'a>(&self, key: &str, attributes: &'a Attributes) -> Cow<'a, Attributes> {
        if self.accepted.is_empty() {
            return Cow::Borrowed(attributes);
        }
        match loss::fit(self.target, key, attributes) {
            (fitted, losses) if losses.iter().all(|loss| self.accepted.contains(loss)) => Cow::Owned(fitted),
            _ => Cow::Borrowed(attributes),
        }
    }

    /// Whether the target has given a copy's metadata other names, and nobody has accepted that.
    pub fn was_renamed(&self, version: &Entry, copy: &Entry) -> bool {
        let Some((ours, theirs)) = version.attributes.as_ref().zip(copy.attributes.as_ref()) else { return false };
        !self.accepted.contains(&FindingName::MetadataRenamed)
            && loss::dashed(self.target, ours).is_some()
            && theirs.metadata.keys().all(|name| !name.contains('_'))
    }

    /// Whether two versions hold the same bytes, if their sizes and ETags tell.
    pub fn same_bytes(&self, version: &Entry, held: &Entry) -> Option<bool> {
        if version.size != held.size || version.size == 0 {
            return Some(version.size == held.size);
        }
        match (etag::proof(version, self.source), etag::proof(held, self.target)) {
            (Proof::Whole(ours), Proof::Whole(theirs)) => Some(ours == theirs),
            (Proof::Parts(_), Proof::Parts(_)) if version.etag.eq_ignore_ascii_case(&held.etag) => Some(true),
            _ => None,
        }
    }

    /// Names the first thing that can never be edited and in which a copy differs from its source version.
    /// Attributes that were not read are not compared.
    pub fn difference(&self, key: &str, version: &Entry, copy: &Entry) -> Option<String> {
        if self.same_bytes(version, copy) == Some(false) {
            return Some(if version.size == copy.size { "bytes" } else { "size" }.into());
        }
        let (ours, theirs) = (self.carried(key, version.attributes.as_ref()?), copy.attributes.as_ref()?);
        // A store may add headers of its own, such as a guessed type. MinIO's listing leaves out Expires.
        let differs =
            |name: &str, value: &String| theirs.headers.get(name).map_or(name != "expires", |held| held != value);
        let compared = |name: &str| !(is_bare_folder(key, copy) || (self.types_drift && name == "content-type"));
        let header = ours.headers.iter().find(|(name, value)| compared(name) && differs(name, value));
        // Tools that mirror a bucket add metadata of their own.
        let unlike = |ours: &Attributes| {
            let added = theirs.metadata.keys().filter(|_| self.stamp(key, copy).is_some());
            let differs = |name: &&String| {
                *name != STAMP_NAME && !reads_alike(ours.metadata.get(*name), theirs.metadata.get(*name))
            };
            ours.metadata.keys().chain(added).find(differs).map(|name| format!("metadata {name:?}"))
        };
        let dashed =
            || loss::dashed(self.target, &ours).filter(|_| self.accepted.contains(&FindingName::MetadataRenamed));
        let metadata = unlike(&ours).filter(|_| dashed().is_none_or(|dashed| unlike(&dashed).is_some()));
        header.map(|(name, _)| format!("{name} header")).or(metadata)
    }

    /// The entry's stamp, if it is this move's.
    pub fn stamp(&self, key: &str, held: &Entry) -> Option<Stamp> {
        Stamp::on(key, held).filter(|stamp| stamp.move_id == self.move_id)
    }

    pub fn is_adopted(&self, held: &Entry) -> bool {
        self.adopted_time.is_some_and(|time| held.written_by() <= time)
    }

    /// Whether the source got this entry after cutover.
    pub fn is_late(&self, entry: &Entry) -> bool {
        self.cutover_time.and(self.newest_verified).is_some_and(|time| entry.time > time)
    }

    pub fn is_after_cutover(&self, held: &Entry) -> bool {
        self.cutover_time.is_some_and(|time| held.written_by() > time)
    }

    /// Whether what passes for the version's copy can be a client's write. No client chooses its version's id.
    pub fn may_be_clients(&self, key: &str, version: &Entry, held: &Entry) -> bool {
        self.is_after_cutover(held) && !(self.keeps_identity && held.id == copy_id(key, version))
    }
}

/// Ceph, AWS and later releases of MinIO answer with an encoded word for a value that is not plain text.
fn reads_alike(written: Option<&String>, read: Option<&String>) -> bool {
    written == read || written.zip(read).is_some_and(|(written, read)| reads_as(written, read))
}

/// The id that a copy has on a target that keeps identity. It is always a dashed,
/// lower-case UUID: MinIO accepts other spellings, and then cannot read the object.
pub fn copy_id(key: &str, entry: &Entry) -> String {
    let own = Uuid::try_parse(&entry.id).ok().filter(|id| !id.is_nil());
    own.unwrap_or_else(|| Uuid::new_v8(Fingerprint::of(key, entry).0)).hyphenated().to_string()
}

/// A source version and a target version that were both read and hold the same bytes, where their ETags could not tell.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Equal {
    pub version_id: String,
    pub held_id: String,
    /// It is to stand as the copy. Otherwise a stamped one replaces it, so that no later pass has to read both again.
    pub stays: bool,
}

/// One key's target history, indexed. The attributes of its versions must have been read.
pub struct Pairing<'a> {
    pub source: &'a History,
    pub target: &'a History,
    /// Whether copies have ids that we chose, by which markers can be told apart.
    pub by_id: bool,
    /// The positions of the versions with no stamp of ours whose bytes the source has, or once had.
    /// Before cutover one can stand as a copy, or be replaced with nothing lost.
    pub mirrored: Vec<usize>,
    /// The positions of the versions that are neither this move's copies nor mirrored.
    pub foreign: Vec<usize>,
    pub terms: &'a Terms,
    equal: &'a [Equal],
    copies: BTreeMap<Fingerprint, usize>,
    ids: BTreeMap<&'a str, usize>,
}

impl<'a> Pairing<'a> {
    pub fn new(source: &'a History, target: &'a History, equal: &'a [Equal], terms: &'a Terms) -> Self {
        let key = &target.key;
        let versions = || source.versions();
        let replaces = terms.accepted.contains(&FindingName::TargetDiffers) && !source.entries.is_empty();
        let is_mirrored = |held: &Entry| {
            replaces
                || terms.is_adopted(held)
                // SeaweedFS keeps no stamp on a folder object.
                || (terms.target == Flavor::SeaweedFS && terms.adopted_time.is_some() && is_bare_folder(key, held))
                || equal.iter().any(|equal| equal.held_id == held.id)
                || versions().any(|version| terms.same_bytes(version, held) == Some(true))
        };
        let by_fingerprint: LazyCell<BTreeMap<_, _>, _> =
            LazyCell::new(|| versions().map(|version| (Fingerprint::of(key, version), version)).collect());
        let (mut copies, mut mirrored, mut foreign) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (position, held) in target.entries.iter().enumerate().filter(|(_, entry)| !entry.is_marker()) {
            // A v1 stamp does not name its bytes, but its source version does.
            let is_on_other_bytes = |stamp: &Stamp| {
                let original = Original::on(held).is_none().then(|| by_fingerprint.get(&stamp.fingerprint)).flatten();
                original.is_some_and(|version| terms.same_bytes(version, held) == Some(false))
            };
            match terms.stamp(key, held).filter(|stamp| !is_on_other_bytes(stamp)) {
                // A client's CopyObject inherits the stamp, so only the first claimant is ours.
                Some(stamp) if !copies.contains_key(&stamp.fingerprint) => {
                    copies.insert(stamp.fingerprint, position);
                }
                _ if is_mirrored(held) => mirrored.push(position),
                _ => foreign.push(position),
            }
        }
        let ids = target.entries.iter().enumerate().map(|(position, entry)| (entry.id.as_str(), position)).collect();
        let by_id = terms.keeps_identity && target.versioning == Versioning::Enabled;
        Self { source, target, by_id, mirrored, foreign, terms, equal, copies, ids }
    }

    pub fn has_copies(&self) -> bool {
        !self.copies.is_empty()
    }

    /// The position of a source entry's copy, where a stamp or an id says which that is.
    pub fn copy_of(&self, entry: &Entry) -> Option<usize> {
        if entry.is_marker() {
            self.holder_of_id(entry).filter(|&position| self.target.entries[position].is_marker())
        } else {
            self.copies.get(&Fingerprint::of(&self.target.key, entry)).copied()
        }
    }

    /// The same, unless that copy differs from the entry.
    pub fn true_copy_of(&self, entry: &Entry) -> Option<usize> {
        let differs = |position: usize| self.terms.difference(&self.target.key, entry, &self.target.entries[position]);
        self.copy_of(entry).filter(|&position| entry.is_marker() || differs(position).is_none())
    }

    /// The first entry at these positions that nothing ties to the source entry, and that can stand as its copy all the same.
    pub fn twin_of(&self, entry: &Entry, positions: Range<usize>) -> Option<usize> {
        let held = &self.target.entries;
        if entry.is_marker() {
            // Markers look alike, but one that was written after cutover has no copy from before it.
            let is_late = self.terms.is_late(entry);
            let fits = |held: &Entry| held.is_marker() && (!is_late || self.terms.is_after_cutover(held));
            return positions.filter(|_| !self.by_id).find(|&position| fits(&held[position]));
        }
        let may_be_plain =
            !entry.has_encrypted_bytes() || self.terms.accepted.contains(&FindingName::EncryptionNotSupported);
        self.mirrored.iter().copied().filter(|position| positions.contains(position)).find(|&position| {
            let twin = &held[position];
            let was_read = |equal: &Equal| equal.stays && (&equal.version_id, &equal.held_id) == (&entry.id, &twin.id);
            (self.terms.same_bytes(entry, twin) == Some(true) || self.equal.iter().any(was_read))
                && (may_be_plain || twin.has_encrypted_bytes())
                && entry.attributes.is_some()
                && self.terms.difference(&self.target.key, entry, twin).is_none()
        })
    }

    /// Whether the source's entry at `index` is a marker that the one below it stands for on the target.
    pub fn is_repeated_marker(&self, index: usize) -> bool {
        let pair = self.source.entries[..=index].last_chunk::<2>();
        !self.terms.repeats_markers && pair.is_some_and(|pair| pair.iter().all(Entry::is_marker))
    }

    /// The position of whatever has the id that a source entry's copy would get.
    pub fn holder_of_id(&self, entry: &Entry) -> Option<usize> {
        self.by_id.then(|| self.ids.get(copy_id(&self.target.key, entry).as_str()).copied())?
    }
}

/// An empty folder object with no metadata and no tags.
pub fn is_bare_folder(key: &str, version: &Entry) -> bool {
    let plain = |attributes: &Attributes| attributes.metadata.is_empty() && attributes.tags.is_empty();
    key.ends_with('/') && version.size == 0 && version.attributes.as_deref().is_some_and(plain)
}
