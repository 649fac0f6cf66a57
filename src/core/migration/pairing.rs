//! Tells this move's copies on the target from everything else there.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use jiff::Timestamp;
use uuid::Uuid;

use super::encoded_word::reads_as;
use super::etag::{self, Proof};
use super::loss;
use super::stamp::{Fingerprint, Original, STAMP_NAME, Stamp};
use super::verified::Item;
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
    /// A gateway has switched the clients, so the target may hold the originals of the source's copies.
    pub switched: Option<Switched>,
}

/// What is known of a side that was the clients', and now follows the other.
#[derive(Clone, Debug, Default)]
pub struct Switched {
    /// That side is the move's source.
    pub is_reversed: bool,
    /// The clients' side got every entry that is no newer than this, but for the `strangers`.
    pub horizon: Option<Timestamp>,
    /// Digests of entries, and of whole keys.
    pub strangers: Vec<String>,
    /// Digests of newer entries that it got too.
    pub carried: Vec<String>,
}

impl Switched {
    pub fn was_carried(&self, key: &str, entry: &Entry) -> bool {
        !self.carried.is_empty() && self.carried.contains(&Item::of(key, entry).to_string())
    }

    fn was_handed_over(&self, key: &str, held: &Entry) -> bool {
        let is_named = |item: Item| self.strangers.contains(&item.to_string());
        let is_stranger = !self.strangers.is_empty() && (is_named(Item::of(key, held)) || is_named(Item::of_key(key)));
        (Some(held.time) <= self.horizon && !is_stranger) || self.was_carried(key, held)
    }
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

    /// Whether `version`, whose stamp names `held`, is still what was copied from it.
    fn is_copy_of(&self, key: &str, version: &Entry, held: &Entry) -> bool {
        let back = Self { source: self.target, target: self.source, ..self.clone() };
        // A client that copies an object onto itself can keep the stamp, and add a header.
        let has_more = version.attributes.as_ref().zip(held.attributes.as_ref()).is_some_and(|(ours, theirs)| {
            ours.headers
                .keys()
                .any(|name| name != "content-type" && name != "expires" && !theirs.headers.contains_key(name))
        });
        !has_more && back.difference(key, held, version).is_none()
    }

    pub fn is_reversed(&self) -> bool {
        self.switched.as_ref().is_some_and(|switched| switched.is_reversed)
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
    /// The positions of the versions that stand as copies because the source's are copies of them.
    pub originals: Vec<usize>,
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
        let has_only_copies = terms.adopted_time.or(terms.switched.as_ref().and_then(|it| it.horizon)).is_some();
        let is_mirrored = |held: &Entry| {
            replaces
                || terms.is_adopted(held)
                || terms.switched.as_ref().is_some_and(|switched| switched.was_handed_over(key, held))
                // SeaweedFS keeps no stamp on a folder object.
                || (terms.target == Flavor::SeaweedFS && has_only_copies && is_bare_folder(key, held))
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
        let mut pairing =
            Self { source, target, by_id, mirrored, foreign, originals: Vec::new(), terms, equal, copies, ids };
        if terms.switched.is_some() {
            pairing.tie_originals();
        }
        pairing
    }

    fn tie_originals(&mut self) {
        let (key, terms, held) = (&self.target.key, self.terms, &self.target.entries);
        let taken: BTreeSet<_> = self.source.versions().filter_map(|version| self.copy_of(version)).collect();
        let free = (0..held.len()).filter(|at| !held[*at].is_marker() && !taken.contains(at));
        let mut free: BTreeMap<_, _> = free.map(|at| (Fingerprint::of(key, &held[at]), at)).collect();
        for version in self.source.versions() {
            let Some(stamp) = terms.stamp(key, version).filter(|_| self.copy_of(version).is_none()) else { continue };
            if let Some(&at) = free.get(&stamp.fingerprint).filter(|at| terms.is_copy_of(key, version, &held[**at])) {
                free.remove(&stamp.fingerprint);
                self.copies.insert(Fingerprint::of(key, version), at);
                self.originals.push(at);
            }
        }
        self.originals.sort_unstable();
        self.mirrored.retain(|at| self.originals.binary_search(at).is_err());
        self.foreign.retain(|at| self.originals.binary_search(at).is_err());
    }

    /// The positions of the versions whose bytes the source does not have, as far as can be told.
    pub fn unmatched(&self) -> impl Iterator<Item = usize> {
        let matched: BTreeSet<_> = self.source.versions().filter_map(|version| self.copy_of(version)).collect();
        let has_twin = |held: &Entry| self.source.versions().any(|it| self.terms.same_bytes(it, held) == Some(true));
        let held = &self.target.entries;
        (0..held.len()).filter(move |at| !held[*at].is_marker() && !matched.contains(at) && !has_twin(&held[*at]))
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
        let is_original = |position: usize| self.originals.binary_search(&position).is_ok();
        self.copy_of(entry)
            .filter(|&position| entry.is_marker() || is_original(position) || differs(position).is_none())
    }

    /// The first entry at these positions that nothing ties to the source entry, and that can stand as its copy all the same.
    pub fn twin_of(&self, entry: &Entry, positions: Range<usize>) -> Option<usize> {
        let held = &self.target.entries;
        if entry.is_marker() {
            // Markers look alike, but one that was written after cutover has no copy from before it.
            let is_late = self.terms.is_late(entry);
            let fits = |held: &Entry| held.is_marker() && (!is_late || self.terms.is_after_cutover(held));
            // One that a client wrote there has an id of the store's choosing.
            let may_be_any = !self.by_id || self.terms.switched.is_some();
            return positions.filter(|_| may_be_any).find(|&position| fits(&held[position]));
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
