//! Seeded properties of the parsers that read a store's answers.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::client::encode;
use super::protocol::attributes::{from_headers, tags_from_query, to_headers};
use super::protocol::rows::just_before;
use super::vendor::minio::rows::parse;
use super::xml::{Element, Leaf};
use crate::core::history::Attributes;

fn document(keys: &[String], url: bool) -> String {
    let row = |(index, key): (usize, &String)| {
        let key = if url {
            encode(key).to_string()
        } else {
            key.chars().map(|letter| format!("&#{};", letter as u32)).collect()
        };
        let kind = ["Version", "DeleteMarker"][index % 2];
        format!(
            "<{kind}><Key>{key}</Key><VersionId>{index}</VersionId><LastModified>2026-01-01T00:00:00.001Z</LastModified>\
             <ETag>&#34;e&quot;</ETag><Size>1</Size><UserMetadata><content-type>a/b</content-type></UserMetadata></{kind}>"
        )
    };
    let (rows, encoding): (String, _) = (keys.iter().enumerate().map(row).collect(), if url { "url" } else { "" });
    format!(
        "<ListVersionsResult>{rows}<IsTruncated>false</IsTruncated><EncodingType>{encoding}</EncodingType></ListVersionsResult>"
    )
}

fn any_keys() -> impl Strategy<Value = Vec<String>> {
    prop::collection::vec("[ +%&<\r\n\t/a\u{1}é😀]{1,8}", 0..6)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn keys_are_read_exactly_and_in_document_order(keys in any_keys(), url: bool) {
        let page = parse(&Element::parse(document(&keys, url).as_bytes()).unwrap()).unwrap();
        prop_assert_eq!(page.rows.into_iter().map(|row| row.key).collect::<Vec<_>>(), keys);
    }

    #[test]
    fn a_listing_that_is_cut_short_is_never_read(keys in any_keys(), at: prop::sample::Index) {
        let whole = document(&keys, true);
        prop_assert!(Element::parse(&whole.as_bytes()[..at.index(whole.len())]).is_none());
    }

    #[test]
    fn a_damaged_listing_is_refused_or_has_no_more_rows(
        keys in any_keys(),
        url: bool,
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(&b"<>&;/%#x0-\0\xff \"!["[..])), 1..4),
    ) {
        let mut bytes = document(&keys, url).into_bytes();
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        let page = Element::parse(&bytes).and_then(|answer| parse(&answer).ok());
        prop_assert!(page.is_none_or(|page| page.rows.len() <= keys.len()));
    }

    #[test]
    fn text_survives_its_element_with_no_line_end_left_to_normalise(text in "[ <>&;#\"'\r\n\ta\u{85}\u{2028}😀]{0,8}") {
        let element = Leaf("Key", Some(&text)).to_string();
        let line_ends = ['\r', '\n', '\u{85}', '\u{2028}'];
        prop_assert!(!element.contains(line_ends));
        prop_assert_eq!(Element::parse(element.as_bytes()).unwrap().text, text);
    }

    #[test]
    fn tags_survive_their_header(tags in prop::collection::btree_map("[ +%&=a/é]{1,5}", "[ +%&=a/é]{0,5}", 1..4)) {
        let headers = to_headers(&Attributes { tags: tags.clone(), ..Attributes::default() }).unwrap();
        prop_assert_eq!(tags_from_query(headers[0].1.to_str().unwrap()), Some(tags));
    }

    #[test]
    fn a_listing_from_just_before_a_key_starts_at_it(key in "[ /0a\u{1}é\u{E000}]{1,3}", other in "[ ./0aé\u{D7FF}]{1,4}") {
        let marker = just_before(&key).unwrap_or_default();
        prop_assert!(marker < key && !(marker < other && other < key));
    }
}

#[test]
fn documents_that_are_too_deep_or_declare_entities_are_refused() {
    let deep = "<a>".repeat(100_000) + &"</a>".repeat(100_000);
    for document in [deep.as_str(), "<!DOCTYPE a [<!ENTITY b \"c\">]><a>&b;</a>", "<a>&b;</a>", "<a></b>"] {
        assert!(Element::parse(document.as_bytes()).is_none());
    }
}

#[test]
fn aws_chunked_is_not_part_of_an_objects_encoding() {
    for (stored, kept) in
        [("gzip,aws-chunked", Some("gzip")), ("aws-chunked, gzip, br", Some("gzip, br")), ("aws-chunked", None)]
    {
        let attributes = from_headers([("content-encoding", stored.as_bytes())].into_iter()).unwrap();
        assert_eq!(attributes.headers.get("content-encoding").map(String::as_str), kept);
    }
}

#[test]
fn metadata_that_is_not_utf8_is_kept_byte_for_byte() {
    let attributes = from_headers([("x-amz-meta-name", &b"caf\xe9"[..])].into_iter()).unwrap();
    assert_eq!(to_headers(&attributes).unwrap()[0].1.as_bytes(), b"caf\xe9");
}
