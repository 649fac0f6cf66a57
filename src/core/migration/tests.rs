//! The key planners, by table and by property. A shape is a history, oldest first:
//! `M` is a marker, a word that starts with `x` is a client's version, `u2` has the bytes of `v2` and no stamp, and any
//! other is a source version or its copy.

use std::sync::Arc;

use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::drain::{Place, find_copies, first_of_clients, place_missing};
use super::editable::Editable;
use super::etag::{self, Proof};
use super::pairing::{Pairing, Terms, copy_id};
use super::stamp::{Fingerprint, Original, STAMP_NAME, Stamp};
use super::sync::{self, Conflict, SyncPlan};
use crate::api::Flavor;
use crate::api::decommission::FindingName;
use crate::core::history::{Attributes, Entry, EntryKind, History, Versioning};

const KEY: &str = "key";

fn terms(keeps_identity: bool) -> Terms {
    Terms {
        switched: None,
        move_id: "move".into(),
        source: Flavor::MinIO,
        target: Flavor::MinIO,
        keeps_identity,
        repeats_markers: true,
        types_drift: false,
        accepted: Vec::new(),
        adopted_time: None,
        cutover_time: None,
        newest_verified: None,
    }
}

fn cut_over(keeps_identity: bool) -> Terms {
    Terms { cutover_time: Some(at(10)), ..terms(keeps_identity) }
}

fn plan(source: &History, target: &History, terms: &Terms) -> Result<SyncPlan, Conflict> {
    sync::plan(&Pairing::new(source, target, &[], terms), at(100))
}

fn copies(source: &History, target: &History, terms: &Terms) -> Vec<Option<usize>> {
    find_copies(&Pairing::new(source, target, &[], terms))
}

/// Where Drain could write all that has no copy.
fn places(source: &History, target: &History, terms: &Terms) -> Option<Vec<(usize, Place)>> {
    let (pairing, copies) = (Pairing::new(source, target, &[], terms), copies(source, target, terms));
    let wanted: Vec<_> = (0..copies.len()).filter(|index| copies[*index].is_none()).collect();
    place_missing(&wanted, &copies, &pairing, first_of_clients(&copies, &pairing))
}

fn md5(word: &str) -> [u8; 16] {
    <md5::Md5 as md5::Digest>::digest(word.replace('u', "v")).into()
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// The digits in a word are its time.
fn entry(word: &str) -> Entry {
    let time = at(word.trim_start_matches(char::is_alphabetic).parse().unwrap_or(0));
    match word.starts_with('M') {
        true => Entry { id: word.into(), kind: EntryKind::Marker, time, ..Entry::default() },
        false => {
            let (etag, attributes) = (hex::encode(md5(word)), Some(Arc::default()));
            Entry { id: word.into(), etag, size: 2, time, attributes, ..Entry::default() }
        }
    }
}

fn stamped(key: &str, move_id: &str, original: &Entry) -> Entry {
    let stamp = Stamp {
        move_id: move_id.into(),
        fingerprint: Fingerprint::of(key, original),
        first_written: original.time,
        source_id: original.id.clone(),
    };
    let md5 = hex::FromHex::from_hex(&original.etag).ok();
    let stamp = stamp.with(Original { size: original.size, md5, editable: Editable::default() });
    let attributes =
        Attributes { metadata: [(STAMP_NAME.to_owned(), stamp)].into_iter().collect(), ..Attributes::default() };
    Entry {
        id: copy_id(key, original),
        attributes: (!original.is_marker()).then(|| Arc::new(attributes)),
        ..original.clone()
    }
}

fn history(entries: Vec<Entry>) -> History {
    History { entries, ..History::empty(KEY, Versioning::Enabled) }
}

fn source(shape: &str) -> History {
    history(shape.split_terminator(',').map(entry).collect())
}

fn target(shape: &str) -> History {
    let copy = |word: &str| if word.starts_with(['x', 'u']) { entry(word) } else { stamped(KEY, "move", &entry(word)) };
    history(shape.split_terminator(',').map(copy).collect())
}

#[test]
fn a_key_is_appended_to_trimmed_or_rebuilt() {
    for (from, to, copies, extras, rebuild) in [
        ("v1,M,v2", "", vec![], vec![], false),
        ("v1,M,v2", "v1", vec![0], vec![], false),
        ("v1,M,M", "v1,M", vec![0, 1], vec![], false),
        ("v2,v3", "v1,v2", vec![1], vec![0], false),
        ("v1,v3", "v1,v2,v3", vec![0, 2], vec![1], false),
        ("v1", "v1,M", vec![0], vec![1], false),
        ("v1,M", "v1,M,v2", vec![0], vec![1, 2], false),
        ("", "v1,M", vec![], vec![0, 1], false),
        ("", "x1,M", vec![], vec![], false),
        ("v1,v2", "v2", vec![], vec![0], true),
        ("v1,M,v2", "v1,v2", vec![], vec![0, 1], true),
    ] {
        let writes = (copies.len()..source(from).entries.len()).map(|index| (index, Place::OnTop)).collect();
        assert_eq!(
            plan(&source(from), &target(to), &terms(false)),
            Ok(SyncPlan { copies, writes, extras, rebuild }),
            "{from} onto {to}"
        );
    }
}

/// A client's write that has taken the copy's metadata along.
fn rewritten(copy: Entry, word: &str) -> Entry {
    Entry { attributes: copy.attributes, ..entry(word) }
}

fn with_v1_stamp(mut copy: Entry) -> Entry {
    let stamp = Stamp::on(KEY, &copy).unwrap();
    Arc::make_mut(copy.attributes.as_mut().unwrap()).metadata.insert(STAMP_NAME.into(), stamp.to_string());
    copy
}

#[test]
fn a_stamp_counts_only_for_its_move_its_key_and_its_bytes() {
    let (v1, v2) = (entry("v1"), entry("v2"));
    for held in [
        entry("x1"),
        stamped(KEY, "another-move", &v2),
        stamped("another key", "move", &v2),
        rewritten(stamped(KEY, "move", &v1), "x1"),
        rewritten(with_v1_stamp(stamped(KEY, "move", &v1)), "x1"),
        rewritten(stamped(KEY, "move", &v2), "x1"),
        Entry { size: 3, ..stamped(KEY, "move", &v2) },
    ] {
        let (conflict, target) = (Conflict::ForeignWrite(held.id.clone()), history(vec![held]));
        assert_eq!(plan(&source("v1"), &target, &terms(false)), Err(conflict));
        assert_eq!(copies(&source("v1"), &target, &cut_over(false)), [None]);
    }
    assert!(
        plan(&source("v1"), &history(vec![with_v1_stamp(stamped(KEY, "move", &v1))]), &terms(false))
            .unwrap()
            .is_settled()
    );
}

#[test]
fn what_another_tool_copied_is_adopted_or_replaced_and_nothing_else_is() {
    let (on_top, adopted) = (Place::OnTop, Terms { adopted_time: Some(at(5)), ..terms(false) });
    let replaces = Terms { accepted: vec![FindingName::TargetDiffers], ..terms(false) };
    for (from, to, terms, writes, extras) in [
        ("v1", "u1", &terms(false), vec![], vec![]),
        ("v1,v2", "u1", &terms(false), vec![(1, on_top)], vec![]),
        ("v1,v2", "u2", &terms(false), vec![(0, on_top), (1, on_top)], vec![0]),
        ("v1,v2,v3", "u2", &terms(true), vec![(0, Place::At(at(1))), (2, on_top)], vec![]),
        ("v9", "u1", &adopted, vec![(0, on_top)], vec![0]),
        ("", "u1", &adopted, vec![], vec![0]),
        ("", "x6", &adopted, vec![], vec![]),
        ("v1", "x6", &replaces, vec![(0, on_top)], vec![0]),
        ("", "x6", &replaces, vec![], vec![]),
    ] {
        let plan = plan(&source(from), &target(to), terms).unwrap();
        assert_eq!((plan.writes, plan.extras), (writes, extras), "{from} onto {to}");
    }
    assert_eq!(plan(&source("v1"), &target("x6"), &adopted), Err(Conflict::ForeignWrite("x6".into())));

    let mut described = entry("v1");
    Arc::make_mut(described.attributes.as_mut().unwrap()).metadata.insert("owner".into(), "a".into());
    assert_eq!(plan(&history(vec![described.clone()]), &target("u1"), &terms(false)).unwrap().writes, [(0, on_top)]);
    assert!(plan(&source("v1"), &history(vec![described]), &terms(false)).unwrap().is_settled());
}

#[test]
fn a_locked_version_that_a_move_back_cannot_use_stays_under_the_copies() {
    let mut held = target("u2,v1,v2");
    Arc::make_mut(held.entries[0].attributes.as_mut().unwrap()).legal_hold = true;
    assert!(plan(&source("v1,v2"), &held, &terms(false)).unwrap().is_settled());
}

#[test]
fn an_unversioned_target_key_takes_one_version_and_no_history() {
    let plan =
        |from, to| plan(&source(from), &History { versioning: Versioning::Unversioned, ..target(to) }, &terms(true));
    assert_eq!(plan("v2", "v1"), Ok(SyncPlan { writes: vec![(0, Place::OnTop)], ..SyncPlan::default() }));
    assert_eq!([plan("v1,v2", "v1"), plan("M", "")], [Err(Conflict::CannotHold), Err(Conflict::CannotHold)]);
}

#[test]
fn drain_finds_copies_among_clients_writes() {
    for (from, to, expected) in [
        ("v1,M,v2", "v1,M,v2,x3,M", vec![Some(0), Some(1), Some(2)]),
        ("M,v2", "v1,M,v2", vec![Some(1), Some(2)]),
        ("v1,M,v2", "v1,v2,M", vec![Some(0), None, Some(1)]),
        ("v2,M", "M,v2", vec![Some(1), None]),
        ("v1,M,M", "v1,M", vec![Some(0), Some(1), None]),
        ("v1", "x1", vec![None]),
        ("v1,v2", "u1,v2", vec![Some(0), Some(1)]),
    ] {
        assert_eq!(copies(&source(from), &target(to), &cut_over(false)), expected, "{from} in {to}");
    }
    let mut restored = target("v2,v1");
    restored.entries[1].time = at(15);
    assert_eq!(copies(&source("v1,v2"), &restored, &cut_over(false)), [None, Some(0)]);
}

#[test]
fn a_late_copy_never_lands_above_a_clients_write() {
    let just_before = |second| Place::At(at(second) - super::drain::TICK);
    for (from, to, keeps_identity, expected) in [
        ("v1,v20", "v1", false, Some(vec![(1, Place::OnTop)])),
        ("v20", "v1,M2", false, Some(vec![(0, Place::OnTop)])),
        ("v1,v20", "v1,M15", false, None),
        ("v1,v20", "v1,x15", false, None),
        ("v1,M12,v20", "v1,M15", false, None),
        ("v1,v2", "v2", false, None),
        ("v1,v2", "v2", true, Some(vec![(0, Place::At(at(1)))])),
        ("v1,v20", "v1,x15", true, Some(vec![(1, just_before(15))])),
        ("v1,v20", "v1,M15", true, Some(vec![(1, just_before(15))])),
        ("v1,v20", "x0,v1", true, None),
    ] {
        assert_eq!(places(&source(from), &target(to), &cut_over(keeps_identity)), expected, "{from} onto {to}");
    }
}

#[test]
fn the_stamp_and_copy_ids_are_stored_formats() {
    let version = Entry { id: "a;b/c".into(), etag: "v7".into(), ..entry("v7") };
    let text = "v1;move;2c70e12b7a060e77559c71590f401bad;1970-01-01T00:00:07Z;a%3Bb%2Fc";
    let old = Stamp::parse(text).unwrap();
    assert_eq!((old.fingerprint, old.source_id.as_str()), (Fingerprint::of(KEY, &version), "a;b/c"));
    let retention =
        Some(crate::core::history::Retention { mode: crate::core::history::RetentionMode::Compliance, until: at(9) });
    let attributes =
        Attributes { tags: [("a".into(), "b".into())].into(), retention, legal_hold: true, ..Attributes::default() };
    let new = old.with(Original { size: 2, md5: Some([1; 16]), editable: Editable::of(&attributes) });
    assert_eq!(new, format!("v2{};2;01010101010101010101010101010101;db4a7ecb2f7f8c01", &text[2..]));
    assert_eq!(Stamp::parse(&new), Some(old));
    let undashed = Entry { id: "677A3F1E0B5C4D2E9F8A7B6C5D4E3F21".into(), ..entry("v1") };
    assert_eq!(copy_id(KEY, &undashed), "677a3f1e-0b5c-4d2e-9f8a-7b6c5d4e3f21");
}

#[test]
fn only_well_formed_etags_prove_anything() {
    let md5 = "d41d8cd98f00b204e9800998ecf8427e";
    assert!(matches!(etag::shape(md5), Proof::Whole(_)));
    assert_eq!(etag::shape(&format!("{md5}-3")), Proof::Parts(3));
    for text in [String::new(), md5[1..].to_owned(), format!("{md5}-0"), format!("{md5}-x"), format!("{md5}00")] {
        assert_eq!(etag::shape(&text), Proof::Nothing, "{text}");
    }
}

/// Two views of one sequence of writes, each lacking some of them.
fn two_views() -> impl Strategy<Value = (String, String)> {
    prop::collection::vec(any::<[bool; 3]>(), 0..9).prop_map(|writes| {
        let view = |side: usize| {
            let held = writes.iter().enumerate().filter(|(_, write)| write[side]);
            held.map(|(time, write)| format!("{}{time},", if write[2] { 'M' } else { 'v' })).collect()
        };
        (view(0), view(1))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn one_plan_makes_the_target_equal_and_never_uncovers_a_marker((from, to) in two_views(), keeps_identity: bool) {
        let (from, mut to, terms) = (source(&from), target(&to), terms(keeps_identity));
        let plan = plan(&from, &to, &terms).unwrap();
        let appended = &from.entries[plan.copies.len()..];
        let loses_top = appended.is_empty() && plan.extras.last().is_some_and(|last| last + 1 == to.entries.len());
        prop_assert!(keeps_identity || !loses_top || !from.current().is_some_and(Entry::is_marker));
        to.entries.extend(appended.iter().map(|entry| stamped(KEY, "move", entry)));
        for &position in plan.extras.iter().rev() {
            to.entries.remove(position);
        }
        prop_assert!(sync::look_alike(&from, &to));
        prop_assert!(self::plan(&from, &to, &terms).unwrap().is_settled());
        prop_assert!(!copies(&from, &to, &terms).contains(&None));
    }

    #[test]
    fn any_text_is_a_stamp_or_is_not(text in "(v[12];)?([ -~é]{0,34};){0,8}[ -~]{0,9}") {
        prop_assert!(Stamp::parse(&text).is_none_or(|stamp| Stamp::parse(&stamp.to_string()) == Some(stamp)));
    }

    #[test]
    fn any_text_is_a_claim_or_is_not(text in "[a-z;:é]{0,4}:(source|target|x):(copying|cutover|done|done:x)") {
        prop_assert!(super::claim::Claim::parse(&text).is_none_or(|claim| claim.to_string() == text));
    }
}

#[test]
fn an_unstamped_empty_folder_stands_as_a_copy_and_goes_only_from_a_target_with_nothing_of_its_own() {
    let folder = |entries| History { entries, ..History::empty("d/", Versioning::Unversioned) };
    let empty = Entry { size: 0, time: at(9), ..entry("null") };
    let metadata = [("a".into(), "b".into())].into_iter().collect();
    let noted = Entry { attributes: Some(Arc::new(Attributes { metadata, ..Attributes::default() })), ..empty.clone() };
    let (bare, none, fresh) = (folder(vec![empty]), folder(vec![]), terms(false));
    assert_eq!(plan(&bare, &bare, &fresh).unwrap().copies, [0]);
    assert_eq!(plan(&none, &bare, &fresh), Ok(SyncPlan::default()));
    assert_eq!(
        plan(&none, &bare, &Terms { target: Flavor::SeaweedFS, adopted_time: Some(at(5)), ..terms(false) })
            .unwrap()
            .extras,
        [0]
    );
    assert_eq!(plan(&folder(vec![noted]), &bare, &fresh).unwrap().writes, [(0, Place::OnTop)]);
}

#[test]
fn a_delete_in_the_second_of_cutover_is_a_clients() {
    let mut held = target("M10");
    held.entries[0].whole_seconds = true;
    for cutover_time in [Some(at(10)), Some(at(10) + jiff::SignedDuration::from_millis(300))] {
        assert_eq!(places(&source("v12"), &held, &Terms { cutover_time, ..terms(false) }), None);
    }
}

#[test]
fn what_has_a_copys_own_id_is_no_clients_write_however_late_its_time() {
    let version = entry("v1");
    let held = Entry { id: super::pairing::copy_id(KEY, &version), time: at(11), ..version.clone() };
    assert!(!cut_over(true).may_be_clients(KEY, &version, &held));
    assert!(cut_over(true).may_be_clients(KEY, &version, &Entry { id: "other".into(), ..held }));
}

#[test]
fn one_marker_stands_for_a_run_on_a_target_that_stacks_none() {
    let terms = Terms { repeats_markers: false, ..terms(false) };
    let history = source("v1,M,M,v2,M,M,M");
    let whole = target("v1,M,v2,M");
    assert!(plan(&history, &whole, &terms).unwrap().is_settled());
    assert_eq!(copies(&history, &whole, &terms), [0, 1, 1, 2, 3, 3, 3].map(Some));
    let undeleted = target("v1,M,v2");
    assert_eq!(plan(&history, &undeleted, &terms).unwrap().writes[0], (4, Place::OnTop));
    assert_eq!(copies(&history, &undeleted, &terms)[4..], [None; 3]);
}

#[test]
fn a_late_delete_is_not_taken_for_a_buried_marker_repeated() {
    let terms = Terms { repeats_markers: false, newest_verified: Some(at(5)), ..cut_over(false) };
    let history = source("v1,M2,M12");
    assert_eq!(copies(&history, &target("v1,M2,v3"), &terms), [Some(0), Some(1), None]);
    assert_eq!(copies(&history, &target("v1,M2,v3,M13"), &terms), [0, 1, 3].map(Some));
    assert_eq!(copies(&history, &target("v1,M2"), &terms), [0, 1, 1].map(Some));
}

#[test]
fn a_copy_may_have_either_spelling_once_renamed_metadata_is_accepted() {
    let with = |name: &str| {
        let attributes =
            Attributes { metadata: [(name.to_owned(), "7".to_owned())].into_iter().collect(), ..Attributes::default() };
        Entry { attributes: Some(attributes.into()), ..entry("v1") }
    };
    let unasked = Terms { target: Flavor::Ceph, ..terms(false) };
    let accepted = Terms { accepted: vec![crate::api::decommission::FindingName::MetadataRenamed], ..unasked.clone() };
    let is_same = |terms: &Terms, name| terms.difference(KEY, &with("user_id"), &with(name)).is_none();
    assert_eq!(["user_id", "user-id", "userid"].map(|name| is_same(&unasked, name)), [true, false, false]);
    assert_eq!(["user_id", "user-id", "userid"].map(|name| is_same(&accepted, name)), [true, true, false]);
}

#[test]
fn an_entry_that_is_dated_before_the_copy_below_it_still_finds_its_place() {
    let source = History { entries: ["v5", "v3", "v4"].map(entry).into(), ..History::empty(KEY, Versioning::Enabled) };
    let copy = Entry { id: copy_id(KEY, &source.entries[0]), time: at(5), ..stamped(KEY, "move", &source.entries[0]) };
    let target = History { entries: vec![copy, entry("v9")], ..source.clone() };
    let terms = terms(true);
    let places = place_missing(&[1, 2], &[Some(0), None, None], &Pairing::new(&source, &target, &[], &terms), Some(1));
    let after = |ticks| Place::At(at(5) + super::drain::TICK * ticks);
    assert_eq!(places, Some(vec![(1, after(1)), (2, after(2))]));
}
