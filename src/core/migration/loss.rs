//! What of a version's attributes a target cannot hold, and the nearest attributes that it can.

use super::encoded_word::text_of;
use super::stamp::STAMP_NAME;
use crate::api::Flavor;
use crate::api::decommission::FindingName;
use crate::core::history::Attributes;

const MAX_METADATA_BYTES: usize = 2048;
const MAX_TAGS: usize = 10;
/// MinIO unpacks a version with this metadata, and does not store it.
const UNPACK_METADATA: &str = "snowball-auto-extract";
const REDIRECT: &str = "x-amz-website-redirect-location";
/// AWS classes that serve reads at once. Any other class, or a MinIO tier's name, means nothing on the target.
const PORTABLE_CLASSES: [&str; 4] = ["STANDARD_IA", "ONEZONE_IA", "INTELLIGENT_TIERING", "GLACIER_IR"];

/// Whether a copy is written in the storage class of its version.
pub fn keeps_class(source: Flavor, target: Flavor, class: &str) -> bool {
    (source, target) == (Flavor::Aws, Flavor::Aws) && PORTABLE_CLASSES.contains(&class)
}

/// The attributes that `target` can hold under `key`, and each kind of difference that this takes.
/// A stamp is passed through and never counted.
pub fn fit(target: Flavor, key: &str, attributes: &Attributes) -> (Attributes, Vec<FindingName>) {
    let mut fitted = attributes.clone();
    let stamp = fitted.metadata.remove(STAMP_NAME).map(|stamp| (STAMP_NAME.to_owned(), stamp));
    let mut kinds = Vec::new();
    let mut cut = |kind: FindingName, edit: &dyn Fn(&mut Attributes)| {
        let before = extent(&fitted);
        edit(&mut fitted);
        kinds.extend((extent(&fitted) != before).then_some(kind));
    };
    cut(FindingName::UnreadableMetadata, &|version| version.unserved_metadata = false);
    if target == Flavor::SeaweedFS {
        if key.ends_with('/') {
            cut(FindingName::FolderMetadata, &|folder| {
                folder.headers.retain(|name, _| name == "content-type");
                (folder.metadata, folder.tags, folder.retention, folder.legal_hold) = Default::default();
            });
        }
        cut(FindingName::EmptyMetadata, &|version| version.metadata.retain(|_, value| !value.is_empty()));
    }
    if target == Flavor::MinIO {
        cut(FindingName::ReservedMetadata, &|version| drop(version.metadata.remove(UNPACK_METADATA)));
    }
    if matches!(target, Flavor::MinIO | Flavor::Aws) {
        cut(FindingName::MetadataTooLarge, &|version| {
            while !metadata_fits(target, version) {
                let longest = version.metadata.iter().max_by_key(|(name, value)| name.len() + value.chars().count());
                let Some(name) = longest.map(|(name, _)| name.clone()) else { break };
                version.metadata.remove(&name);
            }
        });
    }
    cut(FindingName::TagsNotSupported, &|version| {
        let most = match target {
            Flavor::Garage => 0,
            Flavor::MinIO | Flavor::Aws | Flavor::Ceph => MAX_TAGS,
            _ => return,
        };
        let fits = |text: &str| target == Flavor::Ceph || fits_tag(target, text);
        let held = std::mem::take(&mut version.tags).into_iter().filter(|(name, value)| fits(name) && fits(value));
        version.tags = held.take(most).collect();
    });
    if matches!(target, Flavor::MinIO | Flavor::SeaweedFS) {
        cut(FindingName::RedirectNotSupported, &|version| drop(version.headers.remove(REDIRECT)));
    }
    fitted.metadata.extend(stamp);
    (fitted, kinds)
}

/// The attributes with `-` for each `_` in a metadata name, if they have any and the target may do that.
/// Ceph 16 does and Ceph 18 does not, and only a copy shows which one it is.
pub fn dashed(target: Flavor, attributes: &Attributes) -> Option<Attributes> {
    (target == Flavor::Ceph && attributes.metadata.keys().any(|name| name.contains('_'))).then(|| {
        let metadata = attributes.metadata.iter().map(|(name, value)| (name.replace('_', "-"), value.clone()));
        Attributes { metadata: metadata.collect(), ..attributes.clone() }
    })
}

/// Fitting only takes away, so any difference shows here.
fn extent(attributes: &Attributes) -> usize {
    let locks = usize::from(attributes.retention.is_some()) + usize::from(attributes.legal_hold);
    let metadata = attributes.metadata.len() + usize::from(attributes.unserved_metadata);
    attributes.headers.len() + metadata + attributes.tags.len() + locks
}

/// Whether the metadata, with its stamp if it has one, is within the target's limit.
pub fn metadata_fits(target: Flavor, attributes: &Attributes) -> bool {
    let length: fn(&str) -> usize = match target {
        Flavor::MinIO => |value| "x-amz-meta-".len() + value.chars().count(),
        Flavor::Aws => |value| text_of(value).len(),
        _ => return true,
    };
    attributes.metadata.iter().map(|(name, value)| name.len() + length(value)).sum::<usize>() <= MAX_METADATA_BYTES
}

fn fits_tag(target: Flavor, text: &str) -> bool {
    text.chars().all(|letter| match letter.is_ascii() {
        true => letter.is_ascii_alphanumeric() || " +-=._:/@".contains(letter),
        false => target == Flavor::Aws && (letter.is_alphanumeric() || letter.is_whitespace()),
    })
}

/// What the target cannot hold and how a copy would differ, in whole sentences, for a kind that `fit` gives.
pub fn explain(kind: FindingName) -> &'static str {
    match kind {
        FindingName::FolderMetadata => {
            "The target keeps only the content type of a key that ends in /. Copies lack its other headers, metadata, tags and lock."
        }
        FindingName::EmptyMetadata => "The target drops metadata with an empty value. Copies lack those entries.",
        FindingName::ReservedMetadata => {
            "The target would unpack a version with the metadata snowball-auto-extract. Copies lack that entry."
        }
        FindingName::MetadataTooLarge => {
            "The target takes 2 KiB of metadata. Copies lack the longest entries, until the rest fits."
        }
        FindingName::TagsNotSupported => {
            "The target takes 10 tags, made of letters (on MinIO, ASCII ones), digits, spaces and + - = . _ : / @. Copies keep the first 10 such tags by name, and on Garage none."
        }
        FindingName::UnreadableMetadata => {
            "The source holds metadata that it does not serve (x-amz-missing-meta). Copies lack those entries."
        }
        FindingName::RedirectNotSupported => "The target drops x-amz-website-redirect-location. Copies lack it.",
        FindingName::MetadataRenamed => "Ceph 16 puts - for _ in the names of metadata. Copies have those names.",
        _ => "The target cannot hold the version exactly.",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map<M: FromIterator<(String, String)>>(pairs: &[(&str, &str)]) -> M {
        pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
    }

    #[test]
    fn only_what_the_target_cannot_hold_is_taken_away() {
        use FindingName::*;
        let long = "x".repeat(2040);
        let odd = Attributes {
            headers: map(&[("content-type", "a/b"), ("cache-control", "no-cache"), (REDIRECT, "/x")]),
            metadata: map(&[("empty", ""), ("long", &long), ("mode", "493"), (UNPACK_METADATA, "true")]),
            tags: map(&[("list", "a,b"), ("team", "web"), ("town", "Zürich")]),
            ..Attributes::default()
        };
        let (fitted, kinds) = fit(Flavor::MinIO, "key", &odd);
        assert_eq!(kinds, [ReservedMetadata, MetadataTooLarge, TagsNotSupported, RedirectNotSupported]);
        assert_eq!((fitted.metadata, fitted.tags), (map(&[("empty", ""), ("mode", "493")]), map(&[("team", "web")])));
        assert_eq!(fit(Flavor::Aws, "key", &odd).0.tags, map(&[("team", "web"), ("town", "Zürich")]));
        assert_eq!(fit(Flavor::SeaweedFS, "key", &odd).1, [EmptyMetadata, RedirectNotSupported]);
        let folder = Attributes { headers: map(&[("content-type", "a/b")]), ..Attributes::default() };
        assert_eq!(fit(Flavor::SeaweedFS, "dir/", &odd), (folder, vec![FolderMetadata]));
        assert_eq!(fit(Flavor::Generic, "dir/", &odd), (odd, vec![]));
    }

    #[test]
    fn a_stamp_is_never_the_cause() {
        let stamp = "s".repeat(150);
        let full =
            Attributes { metadata: map(&[("a", &"x".repeat(2000)), (STAMP_NAME, &stamp)]), ..Attributes::default() };
        assert!(!metadata_fits(Flavor::MinIO, &full));
        assert_eq!(fit(Flavor::MinIO, "key", &full), (full, vec![]));
        let folder = Attributes { metadata: map(&[(STAMP_NAME, &stamp)]), ..Attributes::default() };
        assert_eq!(fit(Flavor::SeaweedFS, "dir/", &folder).1, []);
    }
}
