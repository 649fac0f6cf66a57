//! Configurations as people have them.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::api::policy::{LifecyclePolicy, PolicyRule};
use crate::core::lifecycle::native::convert::{Imported, convert};
use crate::core::lifecycle::tests::{spec, time};

const DAY: &str = r#""Expiration": {"Days": 1}"#;
const YAML_RULE: &str = "Rules:\n- ID: r\n  Status: Enabled\n  Expiration:\n    Days: 1\n";

fn import(text: &str) -> Result<Imported, String> {
    super::parse(text)
        .and_then(|root| convert(root, time("2027-01-15T12:00:00Z")))
        .map_err(|error| format!("{error:#}"))
}

fn json_rule(members: &str) -> String {
    format!(r#"{{"Rules": [{{"ID": "r", "Status": "Enabled", {members}}}]}}"#)
}

fn xml_rule(elements: &str) -> String {
    format!(
        "<LifecycleConfiguration><Rule><ID>r</ID><Status>Enabled</Status>{elements}\
         <Expiration><Days>1</Days></Expiration></Rule></LifecycleConfiguration>"
    )
}

fn rules(fields: &str) -> Vec<PolicyRule> {
    spec(&format!("rules: [{{id: r, {fields}}}]")).rules
}

#[test]
fn every_format_gives_the_same_rules() {
    let expected = rules(
        "filter: {prefix: 'a&b/', tags: {k: v, l: ''}, objectSizeGreaterThan: 0, objectSizeLessThan: 9},
         expiration: {days: 3, allVersions: true}, noncurrentVersionExpiration: {noncurrentDays: 2, newerNoncurrentVersions: 4}",
    );
    let xml = "<Rule>\r\n <ID>r</ID> <Status>Enabled</Status> <!-- note --> <Filter><And><Prefix>a&amp;b&#47;</Prefix>
        <Tag><Key>k</Key><Value><![CDATA[v]]></Value></Tag><Tag><Key>l</Key><Value/></Tag>
        <ObjectSizeGreaterThan>0</ObjectSizeGreaterThan><ObjectSizeLessThan> 9 </ObjectSizeLessThan></And></Filter>
        <Expiration><Days>3</Days><ExpiredObjectAllVersions>true</ExpiredObjectAllVersions></Expiration>
        <NoncurrentVersionExpiration><NoncurrentDays>2</NoncurrentDays><NewerNoncurrentVersions>4</NewerNoncurrentVersions>
        </NoncurrentVersionExpiration></Rule>";
    let json = r#""Rules": [{"ID": "r", "Status": "Enabled", "Filter": {"And": {"Prefix": "a&b/",
        "Tags": [{"Key": "k", "Value": "v"}, {"Key": "l"}], "ObjectSizeGreaterThan": 0, "ObjectSizeLessThan": 9}},
        "Expiration": {"Days": 3, "ExpiredObjectAllVersions": true},
        "NoncurrentVersionExpiration": {"NoncurrentDays": "2", "NewerNoncurrentVersions": 4}}]"#;
    let yaml = "Rules:
- Expiration: {Days: 3, ExpiredObjectAllVersions: True}
  Filter:
    And:
      ObjectSizeGreaterThan: 0
      ObjectSizeLessThan: 9
      Prefix: a&b/
      Tags:
      - Key: k
        Value: v
      - {Key: l, Value: ''}
  ID: r
  NoncurrentVersionExpiration:
    NewerNoncurrentVersions: 4
    NoncurrentDays: 2.0
  Status: Enabled";
    const NAMESPACE: &str = "http://s3.amazonaws.com/doc/2006-03-01/";
    for text in [
        format!("<LifecycleConfiguration>{xml}</LifecycleConfiguration>"),
        format!(
            "<?xml version=\"1.0\"?>\n<LifecycleConfiguration xmlns=\"{NAMESPACE}\">{xml}</LifecycleConfiguration>\n"
        ),
        format!("<s3:LifecycleConfiguration xmlns:s3=\"{NAMESPACE}\">{xml}</s3:LifecycleConfiguration>"),
        format!("{{{json}}}"),
        json.trim_start_matches(r#""Rules":"#).to_owned(),
        json.trim_start_matches(r#""Rules": ["#).trim_end_matches(']').to_owned(),
        format!("{{{}}}", json.to_lowercase()),
        format!("{{{}}}", json.replace("ID", "Id").replace("NoncurrentDays", "noncurrent_days")),
        format!("{{{}}}", json.replace(": 3", ": 3.0").replace(": 0", ": 0.0").replace(r#""2""#, r#""2.0""#)),
        yaml.to_owned(),
        format!("---\n# note\n{}", yaml.trim_start_matches("Rules:").replace('\n', "\r\n")),
        format!("- {}", yaml.replace('\n', "\n  ")),
        format!(r#"{{"TransitionDefaultMinimumObjectSize": "all_storage_classes_128K", {json}}}"#),
        format!(
            r#"{{"status": "success", "target": "m/b", "config": {{{json}}}, "updatedAt": "2027-01-01T00:00:00Z"}}"#
        ),
    ] {
        let imported = import(&text).unwrap();
        assert_eq!((imported.rules, imported.warnings), (expected.clone(), vec![]), "{text}");
    }
}

#[test]
fn yaml_text_keeps_its_spelling_and_aliases_are_followed() {
    for word in ["007", "1.10", "no", "0x1F", "2027-01-01", "1e3"] {
        let text = format!("{YAML_RULE}  Prefix: &word {word}\n  Filter: {{Tag: {{Key: *word, Value: *word}}}}");
        let expected = format!("filter: {{prefix: '{word}', tags: {{'{word}': '{word}'}}}}, expiration: {{days: 1}}");
        assert_eq!(import(&text).unwrap().rules, rules(&expected));
    }
}

#[test]
fn all_versions_expiration_is_the_action_that_it_stands_for() {
    let import = |members| import(&json_rule(&format!(r#""Prefix": "a", {members}"#))).unwrap().rules;
    let purge = r#""AllVersionsExpiration": {"Days": 9, "DeleteMarker": false}"#;
    let all = rules("filter: {prefix: a}, expiration: {days: 9, allVersions: true}");
    assert_eq!(import(purge.to_owned()), all);
    assert_eq!(import(purge.replace("false", "true")), rules("filter: {prefix: a}, deleteMarkerExpiration: {days: 9}"));
    let daily = import(DAY.to_owned());
    assert_eq!(import(format!("{DAY}, {}", purge.replace('9', "0"))), daily);
    let second = PolicyRule { id: "r-all-versions".into(), ..all[0].clone() };
    assert_eq!(import(format!("{DAY}, {purge}")), [daily[0].clone(), second]);
}

#[test]
fn a_filter_is_the_same_however_it_is_written() {
    for (written, filter) in [
        (r#""Prefix": "a/""#, "prefix: a/"),
        (r#""Prefix": "a/", "Filter": {}"#, "prefix: a/"),
        (r#""Prefix": "", "Filter": {"Prefix": "a/"}"#, "prefix: a/"),
        (r#""Prefix": "a/b", "Filter": {"Prefix": "a/"}"#, "prefix: a/b"),
        (r#""Filter": {"Prefix": "a/", "Prefix": ""}"#, "prefix: a/"),
        (r#""Filter": {"Prefix": "0"}"#, "prefix: '0'"),
        (r#""Filter": {"And": {"Prefix": "a/"}}"#, "prefix: a/"),
        (r#""Filter": {"Prefix": "a/", "Tag": {"Key": "k", "Value": "false"}}"#, "prefix: a/, tags: {k: 'false'}"),
        (r#""Filter": {"ObjectSizeGreaterThan": 0}"#, "objectSizeGreaterThan: 0"),
        (r#""Filter": {"ObjectSizeLessThan": 5, "And": {"ObjectSizeLessThan": 9}}"#, "objectSizeLessThan: 5"),
    ] {
        let imported = import(&json_rule(&format!("{written}, {DAY}"))).unwrap();
        assert_eq!(imported.rules, rules(&format!("filter: {{{filter}}}, expiration: {{days: 1}}")), "{written}");
        assert_eq!(imported.warnings, [""; 0]);
    }
}

#[test]
fn says_when_a_rule_is_for_the_whole_bucket() {
    for text in
        [json_rule(DAY), json_rule(&format!(r#""Filter": {{}}, {DAY}"#)), xml_rule("<Filter/>"), xml_rule("<Prefix/>")]
    {
        let imported = import(&text).unwrap();
        assert_eq!(imported.rules, rules("filter: {prefix: ''}, expiration: {days: 1}"));
        assert_eq!(imported.warnings, [r#"rule "r" applies to the whole bucket"#]);
    }
}

#[test]
fn zero_values_from_old_mc_are_unset() {
    let imported = import(&json_rule(
        r#""AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 0},
           "Expiration": {"Date": "0001-01-01T00:00:00Z", "Days": 0, "DeleteMarker": true},
           "Filter": {"And": {"Prefix": "", "Tags": null}, "Prefix": "a/", "Tag": {"Key": "", "Value": ""}},
           "NoncurrentVersionExpiration": {"NoncurrentDays": 0}, "NoncurrentVersionTransition": {"NoncurrentDays": 0},
           "Transition": {"Date": "0001-01-01T00:00:00Z", "StorageClass": ""}"#,
    ));
    let Imported { rules: found, warnings } = imported.unwrap();
    assert_eq!(
        (found, warnings),
        (rules("filter: {prefix: a/}, expiration: {expiredObjectDeleteMarker: true}"), vec![])
    );
}

#[test]
fn uploads_and_marker_expiration_come_across() {
    let text = json_rule(
        r#""Prefix": "a", "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 7}, "DelMarkerExpiration": {"Days": 2}"#,
    );
    assert_eq!(
        import(&text.replace("Enabled", "Disabled")).unwrap().rules,
        rules(
            "status: Disabled, filter: {prefix: a}, abortIncompleteMultipartUpload: {daysAfterInitiation: 7}, deleteMarkerExpiration: {days: 2}"
        )
    );
}

#[test]
fn a_made_id_does_not_depend_on_the_rules_around_it() {
    let ids = |prefixes: &[&str]| -> Vec<String> {
        let rules: Vec<_> =
            prefixes.iter().map(|p| format!(r#"{{"Status": "Enabled", "Prefix": "{p}", {DAY}}}"#)).collect();
        import(&format!(r#"{{"Rules": [{}]}}"#, rules.join(",")))
            .unwrap()
            .rules
            .into_iter()
            .map(|rule| rule.id)
            .collect()
    };
    let (a, b) = (&ids(&["a"])[0], &ids(&["b"])[0]);
    assert_eq!(ids(&["b", "a", "a"]), [b.clone(), a.clone(), format!("{a}-3")]);
}

#[test]
fn dates_are_accepted_with_a_warning_once_passed() {
    for (written, date, warnings) in [
        ("2027-02-01", "2027-02-01", 0),
        ("2027-02-01T00:00:00.000Z", "2027-02-01", 0),
        ("2027-01-31T16:00:00-08:00", "2027-02-01", 0),
        ("2027-01-15T00:00:00+00:00", "2027-01-15", 1),
    ] {
        let imported = import(&json_rule(&format!(r#""Prefix": "a", "Expiration": {{"Date": "{written}"}}"#))).unwrap();
        assert_eq!(imported.rules, rules(&format!("filter: {{prefix: a}}, expiration: {{date: '{date}'}}")));
        assert_eq!(imported.warnings.iter().filter(|warning| warning.contains("has passed")).count(), warnings);
    }
}

#[test]
fn the_days_of_a_transition_never_become_expiry() {
    let transition = r#""Prefix": "a", "Transitions": [{"Days": 30, "StorageClass": "GLACIER"}]"#;
    let alone = import(&json_rule(transition)).unwrap();
    assert!(alone.rules.is_empty() && alone.warnings[0].contains("stays with the store"));
    let beside = import(&json_rule(&format!("{transition}, {DAY}"))).unwrap();
    assert_eq!((beside.rules, beside.warnings.len()), (rules("filter: {prefix: a}, expiration: {days: 1}"), 1));
}

#[test]
fn says_when_a_condition_is_null() {
    let text = json_rule(&format!(r#""Filter": {{"And": {{"Prefix": "a", "ObjectSizeGreaterThan": null}}}}, {DAY}"#));
    let warnings = import(&text).unwrap().warnings;
    assert_eq!(warnings, [r#"rule "r" has null for ObjectSizeGreaterThan, which sets no condition"#]);
}

#[test]
fn an_odd_prefix_is_kept_with_a_warning() {
    for prefix in ["/", "logs/*", " "] {
        let imported = import(&xml_rule(&format!("<Prefix>{prefix}</Prefix>"))).unwrap();
        assert_eq!(imported.rules[0].filter.prefix.as_deref(), Some(prefix));
        assert!(imported.warnings[0].contains("taken literally"));
    }
}

#[test]
fn rejects_what_it_cannot_import_exactly_and_names_the_rule() {
    for (text, cause) in [
        (xml_rule("<Filter><Suffix>.log</Suffix></Filter>"), "Filter has an unknown element, Suffix"),
        (xml_rule("<Filters><Prefix>a</Prefix></Filters>"), "unknown element, Filters"),
        (xml_rule("<Filter/><filter/>"), "has Filter twice"),
        (json_rule(&format!(r#""Prefix": 1.10, {DAY}"#)), "Prefix must be in quotes"),
        (json_rule(r#""Expiration": {"Days": 7.5}"#), "not a whole number"),
        (json_rule(r#""Expiration": {"Days": "1.000"}"#), "not a whole number"),
        (xml_rule("<Filter>logs/</Filter>"), "Filter holds the text"),
        (xml_rule("<Prefix><a/></Prefix>"), "Prefix must be text"),
        (xml_rule("<Prefix>a</Prefix><Prefix>b</Prefix>"), "both its prefixes"),
        (xml_rule("<Filter/><Filter/>"), "has Filter twice"),
        (xml_rule("<Filter><Tag><Value>v</Value></Tag></Filter>"), "no Key"),
        (xml_rule("<Filter><Tag><Key>k</Key></Tag><Tag><Key>k</Key><Value>v</Value></Tag></Filter>"), "with both"),
        (xml_rule("<Filter><ObjectSizeGreaterThan/></Filter>"), "not a whole number"),
        (xml_rule("").replace("Enabled", "on"), "Enabled or Disabled"),
        (json_rule(&format!(r#""Prefix": [], {DAY}"#)), "Prefix must be text"),
        (json_rule(r#""Expiration": {"Days": -1}"#), "not a whole number"),
        (json_rule(r#""Expiration": {"Days": 1, "Date": "2027-02-01"}"#), "expiration: set exactly one"),
        (json_rule(r#""Expiration": {"Days": 1, "Hours": 0}"#), "unknown element, Hours"),
        (json_rule(r#""Expiration": {"Date": "2027-02-01T12:00:00Z"}"#), "not midnight UTC"),
        (json_rule(r#""Expiration": {"Date": "01/02/2027"}"#), "write it as"),
    ] {
        let error = import(&text).unwrap_err();
        assert!(error.starts_with(r#"rule "r": "#) && error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn rejects_a_broken_document() {
    let good = xml_rule("");
    for (text, cause) in [
        (good[..good.len() - 25].to_owned(), "never closed"),
        (good.repeat(2), "one root element"),
        (xml_rule("\n<Prefix>&mine;</Prefix>"), "line 2"),
        (xml_rule(r#"<Filter Prefix="a"/>"#), "unknown attribute"),
        ("<a>".repeat(100_000), "nested"),
        (r#"{"a":"#.repeat(100_000), "recursion limit"),
        ("<Error><Code>AccessDenied</Code></Error>".to_owned(), "root element is Error"),
        (r#"{"Rules": []}"#.to_owned(), "no lifecycle rules"),
        (r#"{"rule": [{"action": {}}]}"#.to_owned(), "unknown element, action"),
        ("RULES\tlogs\tEnabled\nEXPIRATION\t30".to_owned(), "not a configuration in XML, JSON or YAML"),
        ("Rules:\n- ID: a\n  Status: 'Enabled".to_owned(), "as YAML at line 3"),
        (format!("{YAML_RULE}Prefix: a/"), "Prefix is outside any rule"),
        (format!("{YAML_RULE}  Prefix: !Ref Folder"), "the tag !Ref"),
        (format!("{YAML_RULE}---\n{YAML_RULE}"), "more than one configuration"),
        ("- ".repeat(100), "nested"),
        (
            (1..40).fold("a: &n0 x".to_owned(), |text, n| format!("{text}\nb: &n{n} [*n{0}, *n{0}]", n - 1)),
            "repeat too much",
        ),
    ] {
        let error = import(&text).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_survives_the_way_from_json_to_a_manifest(text in "(yes|007|<<|~)|[ -~\t\r\n\u{1}\u{85}\u{9b}\u{2028}\u{feff}é]{1,120}") {
        let quoted = Value::from(text.as_str());
        let source = json_rule(&format!(r#""Filter": {{"Prefix": {quoted}, "Tag": {{"Key": {quoted}, "Value": {quoted}}}}}, {DAY}"#));
        let spec = PolicySpec { rules: import(&source).unwrap().rules, ..spec("rules: []") };
        let yaml = to_yaml(&manifest("name", None, &spec)).unwrap();
        let read: LifecyclePolicy = serde_yaml::from_str(&yaml).unwrap();
        let filter = &read.spec.rules[0].filter;
        prop_assert_eq!(filter.prefix.as_ref(), Some(&text));
        prop_assert_eq!(filter.tags.clone(), Some([(text.clone(), text)].into()));
    }

    #[test]
    fn a_damaged_document_is_refused_or_keeps_its_prefix(cut in 0..200usize, length in 1..6usize) {
        let mut text = xml_rule("<Filter><And><Prefix>application/</Prefix></And></Filter>");
        text.drain(cut.min(text.len())..(cut + length).min(text.len()));
        for rule in import(&text).map(|imported| imported.rules).unwrap_or_default() {
            prop_assert!(rule.filter.prefix.is_some_and(|prefix| prefix.len() >= 7));
        }
    }
}
