use jiff::Timestamp;

use super::plan::Left;
use super::*;
use crate::core::history::{Attributes, Entry, EntryKind, History, Versioning};
use crate::core::lifecycle::shield_id;

fn at(hour: i64) -> Timestamp {
    Timestamp::from_second(hour * 3600).unwrap()
}

/// `a1` is a version with the bytes `a`, written at hour 1, `M2` a marker and `S2` a shield.
fn entry(word: &str) -> Entry {
    let (name, hour) = word.split_at(1);
    let (id, time) = (uuid::Uuid::from_u128(hour.parse().unwrap()).to_string(), at(hour.parse().unwrap()));
    match name {
        "S" => Entry { id: shield_id(&Entry::default(), time), time, kind: EntryKind::Marker, ..Entry::default() },
        "M" => Entry { id, time, kind: EntryKind::Marker, ..Entry::default() },
        _ => Entry { id, time, etag: name.into(), attributes: Some(Default::default()), ..Entry::default() },
    }
}

/// `a1-5` was archived and destroyed at hour 5, `a1!5` destroyed with no copy, and `a1^5` hidden.
fn record(word: &str) -> Record {
    let (what, hour) = word.split_once(['-', '!', '^']).unwrap();
    let is_archived = word.contains('-') && !word.starts_with(['M', 'S']);
    let record = Record {
        time: at(hour.parse().unwrap()),
        act: if word.contains('^') { "AddMarker" } else { "DeleteVersion" }.into(),
        copy: is_archived.then(ArchivedCopy::default),
        attributes: is_archived.then(|| KeptAttributes::of(&Attributes::default())),
        ..Record::default()
    };
    record.about(&entry(what))
}

fn planned(versioning: Versioning, live: &str, records: &str, make: impl Fn(&Timeline) -> Plan) -> String {
    let live = History { entries: live.split_whitespace().map(entry).collect(), ..History::empty("k", versioning) };
    let records: Vec<_> = records.split_whitespace().map(record).collect();
    let plan = make(&Timeline::new(&live, &records));
    let steps = plan.steps().iter().map(|step| match step {
        Step::Add(it) => format!("{}{}", if it.in_place { "place " } else { "add " }, it.version.etag),
        Step::RemoveMarker(_) => "unhide".to_owned(),
        Step::AddMarker(_) => "hide".to_owned(),
    });
    steps.chain(plan.left.iter().map(|(entry, why)| format!("{} {why:?}", entry.etag))).collect::<Vec<_>>().join(", ")
}

#[test]
fn undoing_covers_no_clients_write_or_delete_unless_told_to() {
    for (live, records, in_place, on_top, overwriting) in [
        ("a1 M5", "a1^5", "unhide", "unhide", "unhide"),
        // The rule's request was never applied, and a client deleted the key later.
        ("a1 M7", "a1^5", "", "", ""),
        ("a1 M5 b6", "a1^5", "a Newer", "a Newer", "add a"),
        ("M5", "a1^5 a1-6", "place a, unhide", "add a", "add a"),
        ("", "a1^5 a1-6 M5-7", "place a", "add a", "add a"),
        ("", "a1^5 a1-6 S4-7 M5-7", "place a", "add a", "add a"),
        ("a1 S4 M5", "a1^5", "unhide, unhide", "unhide, unhide", "unhide, unhide"),
        ("", "a1-5 b2-5", "place a, place b", "add a, add b", "add a, add b"),
        ("b2", "a1-5", "place a", "a Newer", "add a"),
        ("M2", "a1-5", "place a", "a Newer", "add a"),
        ("", "a1-5 M2-5", "a Newer", "a Newer", "add a"),
        ("", "a1!5", "a NotArchived", "a NotArchived", "a NotArchived"),
        ("a1", "a1-5", "", "", ""),
        ("a8 b9", "a1-5 b2-5", "", "", ""),
        ("a8", "a1-5 b2-5", "place b", "b Newer", "add b"),
    ] {
        let undo = |places, overwrite| {
            planned(Versioning::Enabled, live, records, |timeline| timeline.undo(|_| true, places, overwrite))
        };
        let found = [undo(true, false), undo(false, false), undo(false, true)];
        assert_eq!(found, [in_place, on_top, overwriting], "{live} / {records}");
    }
}

#[test]
fn an_unversioned_key_gets_its_newest_version() {
    let undo = |live, records| planned(Versioning::Unversioned, live, records, |it| it.undo(|_| true, true, false));
    assert_eq!(undo("", "a1-2 b3-4"), "add b, a NoRoom");
    assert_eq!(undo("c5", "b3-4"), "b Newer");
    assert_eq!(undo("b5", "b3-4"), "");
}

#[test]
fn an_older_version_in_the_null_slot_is_not_replaced() {
    let live = History {
        entries: vec![Entry { id: "null".into(), ..entry("a1") }],
        ..History::empty("k", Versioning::Suspended)
    };
    let plan = Timeline::new(&live, &[record("b2-5")]).undo(|_| true, true, false);
    assert_eq!((plan.steps().len(), plan.left[0].1), (0, Left::Unversioned));
}

#[test]
fn a_hidden_version_that_went_with_no_record_is_named() {
    let ending = Some(Ending { time: at(5), key: "k".into(), version_id: None, outcome: Fate::Done });
    let (live, records) = (History::empty("k", Versioning::Enabled), [Record { ending, ..record("a1^5") }]);
    let timeline = Timeline::new(&live, &records);
    assert_eq!((timeline.deeds().len(), timeline.undo(|_| true, true, false).left[0].1), (1, Left::NotArchived));
}

#[test]
fn a_version_that_the_chosen_rule_hid_comes_back_whichever_rule_destroyed_it() {
    let undo = |hour| {
        let make = |timeline: &Timeline| timeline.undo(|record| record.time == at(hour), false, false);
        planned(Versioning::Enabled, "M5", "a1-3 b2^5 b2-9", make)
    };
    assert_eq!([undo(5), undo(4)], ["add b", ""]);
}

#[test]
fn as_of_makes_the_key_read_as_it_did() {
    for (live, records, expected) in [
        ("a1", "", ""),
        ("a1 b4", "", "add a"),
        ("a1 M4", "", "add a"),
        ("a1 b4 a5", "", ""),
        ("b4", "", "hide"),
        ("a1 M2 b4", "", "hide"),
        ("b4 M5", "", ""),
        ("b4", "a1-5", "add a"),
        ("b4", "a1!5", "a NotArchived"),
        ("", "a1-5 M2-5", ""),
    ] {
        assert_eq!(planned(Versioning::Enabled, live, records, |it| it.as_of(at(3))), expected, "{live} / {records}");
    }
    assert_eq!(planned(Versioning::Suspended, "a1 b4", "", |it| it.as_of(at(3))), "b Unversioned");
}

#[test]
fn a_record_is_a_stored_format() {
    let line = r#"{"format":1,"time":"2027-01-31T00:00:00Z","act":"DeleteVersion","resource":"LifecyclePolicy/a/b","generation":2,"ruleId":"r","pool":"p","bucket":"b","key":"k","versionId":"v","written":"2027-01-01T00:00:00Z","size":3,"etag":"e","copy":{"pool":"cold","bucket":"archive","key":"c","etag":"f"},"attributes":{"headers":{"content-type":"a/b"},"metadata":{},"tags":{"t":"1"},"encryption":"aws:kms","kmsKeyId":"id"}}"#;
    let record: Record = serde_json::from_str(line).unwrap();
    assert_eq!(serde_json::to_string(&record).unwrap(), line);
    assert_eq!(Some(KeptAttributes::of(&record.entry().unwrap().attributes.unwrap())), record.attributes);
}
