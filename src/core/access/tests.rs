use std::collections::BTreeMap;

use jiff::Timestamp;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::acl::{self, Grantee};
use super::bucket_policy::{same, translate};
use super::grants::{Grant, Place, for_users};
use super::mirror::{self, Withheld};
use super::pattern::{covers, matches, may_overlap};
use super::rights::Rights;
use super::statement::{ARN, items, texts};
use super::tenant::{Identity, Kind, Name, Tenant, user_for};
use crate::api::Flavor::{self, Aws, Ceph, MinIO, SeaweedFS};

fn say(effect: &str, actions: &str, resources: &str) -> Value {
    let actions: Vec<_> = actions.split(' ').map(|action| format!("s3:{action}")).collect();
    let resources: Vec<_> = resources.split(' ').map(|resource| format!("{ARN}{resource}")).collect();
    json!({"Effect": effect, "Action": actions, "Resource": resources})
}

fn with(mut statement: Value, field: &str, value: Value) -> Value {
    statement[field] = value;
    statement
}

fn name(kind: Kind, name: &str) -> Name {
    (kind, name.to_owned())
}

/// The user `ann` with the policy `p`, and her service account `app`, which `own` narrows unless it is empty.
fn tenant(policy: &[Value], own: &[Value]) -> Tenant {
    let document = |statements: &[Value]| (!statements.is_empty()).then(|| json!({"Statement": statements}));
    let identities = [
        (name(Kind::Policy, "p"), Identity { document: document(policy), ..Identity::default() }),
        (name(Kind::User, "ann"), Identity { policies: ["p".into()].into(), ..Identity::default() }),
        (
            name(Kind::ServiceAccount, "app"),
            Identity { parent: Some("ann".into()), document: document(own), ..Identity::default() },
        ),
    ];
    Tenant { identities: identities.into(), ..Tenant::default() }
}

fn place(store: Flavor, bucket: &str) -> Place<'_> {
    Place { store, bucket, object_lock: false }
}

fn grant(tenant: &Tenant, store: Flavor) -> Grant {
    let key = name(Kind::ServiceAccount, "app");
    let (caller, place) = (tenant.caller(&key), place(store, "b"));
    let rights = Rights::of(&caller, "b");
    Grant::of(place, &rights, [("b".to_owned(), Rights::to_read(&caller, "b"))].into_iter())
        .for_key(place, &rights, None)
}

/// Whether a statement with this effect and no condition applies, by the plain rules of a policy.
fn applies(statements: &[Value], effect: &str, action: &str, key: &str) -> bool {
    let (action, resource) = (format!("s3:{action}"), format!("{ARN}b/{key}"));
    let names =
        |patterns: &Value, text: &str| texts(patterns).any(|it| matches(&it.replace("${aws:username}", "ann"), text));
    statements.iter().any(|it| {
        let is_meant = if it["NotResource"].is_null() {
            names(&it["Resource"], &resource)
        } else {
            !names(&it["NotResource"], &resource)
        };
        it["Effect"] == effect && it["Condition"].is_null() && names(&it["Action"], &action) && is_meant
    })
}

fn any_statement() -> impl Strategy<Value = Value> {
    let actions = select(&["*", "Get*", "GetObject", "PutObject", "DeleteObject PutObject", "*Tagging"][..]);
    let resources = select(
        &["*", "b", "b/*", "b*", "c/*", "b/a/*", "b/a*", "*/*.log", "b/${aws:username}/*", "?/a/x", "b/a/x/* b/z"][..],
    );
    (select(&["Allow", "Allow", "Deny"][..]), actions, resources, 0..8).prop_map(
        |(effect, actions, resources, dice)| {
            let mut statement = say(effect, actions, resources);
            if dice == 0 {
                statement["NotResource"] = statement.as_object_mut().unwrap().remove("Resource").unwrap();
            }
            statement
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_key_never_gains_and_loses_only_what_a_gap_names(
        policy in prop::collection::vec(any_statement(), 1..4),
        own in prop::collection::vec(any_statement(), 0..3),
        store in select(&[SeaweedFS, Ceph][..]),
    ) {
        let grant = grant(&tenant(&policy, &own), store);
        let written = for_users(store, [("u".to_owned(), &grant)].into_iter());
        let allows = |statements: &[Value], action, key| applies(statements, "Allow", action, key) && !applies(statements, "Deny", action, key);
        let writes = items(&json!(written)).iter().any(|it| it["Effect"] == "Allow" && texts(&it["Action"]).any(|it| it == "s3:PutObject"));
        for key in ["z", "a", "a/x", "A/x", "a/x/y.log", "ann/k", "bob/k", "x.log"] {
            for action in ["GetObject", "PutObject", "DeleteObject", "PutObjectTagging"] {
                let had = allows(&policy, action, key) && (own.is_empty() || allows(&own, action, key));
                // The store lets a writer do whatever nothing denies.
                let may_have = allows(&written, action, key) || (writes && !applies(&written, "Deny", action, key));
                prop_assert!(had || !may_have, "gains {action} on {key}");
                prop_assert!(!had || allows(&written, action, key) || grant.gaps.iter().any(|gap| gap.is_of_data), "loses {action} on {key}");
            }
        }
    }

    #[test]
    fn what_is_known_of_two_patterns_holds_for_every_text(one in "[ab*?]{0,4}", other in "[ab*?]{0,4}", text in "[ab]{0,5}") {
        let by_regex = |pattern: &str| regex_lite::Regex::new(&format!("^{}$", pattern.replace('?', ".").replace('*', ".*"))).unwrap().is_match(&text);
        prop_assert_eq!(matches(&one, &text), by_regex(&one));
        prop_assert!(!covers(&one, &other) || !by_regex(&other) || by_regex(&one));
        prop_assert!(may_overlap(&one, &other) || !(by_regex(&one) && by_regex(&other)));
    }
}

#[test]
fn a_condition_that_is_not_carried_takes_an_allow_away_and_widens_a_deny() {
    let tested = |statement| with(statement, "Condition", json!({"IpAddress": {"aws:SourceIp": ["10.0.0.0/8"]}}));
    let policy = [
        tested(say("Allow", "PutObject", "b/*")),
        say("Allow", "GetObject", "b/*"),
        with(tested(say("Deny", "GetObject", "b/a/*")), "Sid", json!("Office")),
    ];
    let grant = grant(&tenant(&policy, &[]), Ceph);
    let written = for_users(Ceph, [("u".to_owned(), &grant)].into_iter());
    assert!(!applies(&written, "Allow", "PutObject", "k") && applies(&written, "Deny", "GetObject", "a/k"));
    assert!(!applies(&written, "Deny", "GetObject", "k"));
    let origins: Vec<_> = grant.gaps.iter().map(|gap| gap.origin.as_str()).collect();
    assert_eq!(origins, [r#"statement "Office" of policy "p""#, r#"statement 1 of policy "p""#]);
}

#[test]
fn only_a_key_that_may_delete_everything_may_delete_in_batches_on_seaweedfs() {
    let all = say("Allow", "*", "*");
    for (policy, is_allowed) in [
        (vec![all.clone()], true),
        (vec![say("Allow", "*", "b/a/*")], false),
        (vec![all.clone(), say("Deny", "DeleteObjectVersion", "b/*")], false),
        (vec![all, say("Deny", "DeleteObject", "c/*")], true),
    ] {
        let grant = grant(&tenant(&policy, &[]), SeaweedFS);
        let is_it = |it: &Value| {
            it["Effect"] == "Allow"
                && texts(&it["Action"]).any(|it| it == "s3:DeleteObject")
                && texts(&it["Resource"]).any(|it| it == "arn:aws:s3:::b")
        };
        assert_eq!(
            for_users(SeaweedFS, [("u".to_owned(), &grant)].into_iter()).iter().any(is_it),
            is_allowed,
            "{policy:?}"
        );
        assert_eq!(grant.gaps.iter().any(|gap| gap.why.starts_with("DeleteObjects")), !is_allowed);
    }
}

#[test]
fn another_minio_gets_no_key_that_would_gain_there() {
    let source = tenant(&[say("Allow", "*", "a/* logs-*")], &[]);
    let withheld = |buckets: [(&str, &str); 1], others: &[&str], foreign: &[Name]| {
        let buckets = buckets.map(|(from, to)| (from.to_owned(), to.to_owned())).into();
        let others: Vec<_> = others.iter().map(ToString::to_string).collect();
        let foreign: BTreeMap<_, _> = foreign.iter().map(|name| (name.clone(), Identity::default())).collect();
        let terms = mirror::Terms {
            buckets: &buckets,
            others: Some(&others),
            foreign: &foreign,
            made: &Default::default(),
            target_knows_root: true,
            now: Timestamp::UNIX_EPOCH,
        };
        let mirror = mirror::as_they_are(&source, &terms);
        assert_eq!(mirror.wanted.contains_key(&name(Kind::User, "ann")), mirror.withheld.is_empty());
        mirror.withheld.get("app").cloned()
    };
    assert_eq!(withheld([("a", "a")], &["c"], &[]), None);
    assert_eq!(withheld([("a", "z")], &["a"], &[]), None);
    assert_eq!(withheld([("a", "a")], &["logs-theirs"], &[]), Some(Withheld::Reaches("logs-theirs".into())));
    assert_eq!(withheld([("c", "logs-c")], &[], &[]), Some(Withheld::Reaches("logs-c".into())));
    for taken in [name(Kind::Policy, "p"), name(Kind::User, "ann")] {
        assert_eq!(withheld([("a", "a")], &[], std::slice::from_ref(&taken)), Some(Withheld::Taken(taken)));
    }
}

#[test]
fn no_two_keys_share_a_user_and_no_user_is_a_pattern() {
    let users = ["ab", "a*b", "a/b", "a.b"].map(user_for);
    assert_eq!(std::collections::BTreeSet::from(users.clone()).len(), 4);
    assert!(users.iter().all(|user| !user.contains(['*', '/'])));
}

#[test]
fn a_policy_follows_its_bucket_to_the_new_name_and_no_other_bucket_does() {
    let naming = |name: &str| [say("Allow", "GetObject", &format!("{name} {name}/a/* ab/*"))];
    assert_eq!(translate(&naming("a"), (MinIO, "a"), place(MinIO, "z")).statements, naming("z"));
}

#[test]
fn a_visitors_rights_come_back_from_seaweedfs_as_minio_takes_them() {
    let for_all = |statement| with(statement, "Principal", json!({"AWS": ["*"]}));
    let listing = with(
        say("Allow", "ListBucket ListBucketVersions", "a"),
        "Condition",
        json!({"StringLike": {"s3:prefix": ["site/*"]}}),
    );
    let policy = [
        listing,
        say("Allow", "GetObject GetObjectVersion", "a/site/*"),
        say("Deny", "GetObject GetObjectVersion", "a/site/x"),
    ]
    .map(for_all);
    let there = translate(&policy, (MinIO, "a"), place(SeaweedFS, "z"));
    assert!(
        there
            .statements
            .iter()
            .all(|it| it["Principal"] == "*" && it["Condition"]["Null"]["aws:username"] == json!(["true"]))
    );
    let back = translate(&there.statements, (SeaweedFS, "z"), place(MinIO, "a"));
    assert!(same(&back.statements, &policy), "{:?}", back.statements);
    assert_eq!((there.caveat, back.caveat), (None, None));
}

#[test]
fn what_would_give_other_access_has_a_caveat() {
    let caveat = |effect, principal, from, to| {
        translate(&[with(say(effect, "ListBucket", "a"), "Principal", principal)], (from, "a"), place(to, "a"))
            .caveat
            .is_some()
    };
    assert!(caveat("Allow", json!({"AWS": "arn:aws:iam::1:user/ann"}), Aws, SeaweedFS));
    assert!(!caveat("Allow", json!(["ann"]), SeaweedFS, SeaweedFS));
    assert!(caveat("Deny", json!("*"), SeaweedFS, MinIO));
    assert!(caveat("Deny", json!("*"), MinIO, Flavor::Generic));
    assert!(!caveat("Deny", json!("*"), Aws, SeaweedFS));
}

#[test]
fn a_policy_that_could_let_in_more_on_the_other_store_is_left_out() {
    let for_all = |statement| with(statement, "Principal", json!("*"));
    let tested = |operator: &str, key: &str| {
        with(for_all(say("Allow", "GetObject", "a/*")), "Condition", json!({operator: {key: "x"}}))
    };
    for (statement, from, to) in [
        (tested("StringEqualsIgnoreCase", "aws:Referer"), MinIO, SeaweedFS),
        (tested("StringNotEquals", "aws:SourceVpce"), Aws, Ceph),
        (for_all(say("Allow", "PutObject", "a/*")), SeaweedFS, MinIO),
    ] {
        let there = translate(&[statement], (from, "a"), place(to, "a"));
        assert_eq!((there.statements, there.caveat.is_some()), (Vec::new(), true));
    }
}

#[test]
fn a_key_with_dots_in_its_path_is_refused_on_seaweedfs_as_on_minio() {
    let grant = grant(&tenant(&[say("Allow", "*", "b/*")], &[]), SeaweedFS);
    let written = for_users(SeaweedFS, [("u".to_owned(), &grant)].into_iter());
    let denied = ["../c/k", "a/../k", "./k", "a..b/.k"].map(|key| applies(&written, "Deny", "GetObject", key));
    assert_eq!(denied, [true, true, true, false]);
}

#[test]
fn form_and_order_make_no_difference_and_meaning_does() {
    let policy =
        |effect, principal, resources| [json!({"Effect": effect, "Principal": principal, "Resource": resources})];
    let one = policy("Allow", json!("*"), json!(["a", "a/*"]));
    assert!(same(&one, &policy("Allow", json!({"AWS": ["*"]}), json!(["arn:aws:s3:::a/*", "arn:aws:s3:::a"]))));
    assert!(!same(&one, &policy("Deny", json!("*"), json!(["a", "a/*"]))));
    assert!(!same(&one, &policy("Allow", json!("*"), json!("a/*"))));
}

#[test]
fn a_grant_is_carried_only_to_the_same_people() {
    let signed_in = Grantee::Group("http://acs.amazonaws.com/groups/global/AuthenticatedUsers".into());
    let all = [Grantee::Group(acl::EVERYONE.into()), signed_in, Grantee::User("ann".into())];
    let all = all.map(|grantee| acl::Grant { grantee, permission: "READ".into() });
    let terms = |from, to, blocks_public| acl::Terms { from, to, blocks_public };
    assert_eq!(terms(Ceph, Aws, false).carried(&all), all[..1]);
    assert_eq!(terms(Ceph, Ceph, false).carried(&all), all[..2]);
    assert_eq!(terms(Aws, Aws, true).carried(&all), all[2..]);
    assert!(!terms(SeaweedFS, Ceph, false).carry_for_objects() && !terms(Ceph, SeaweedFS, false).carry_for_buckets());
}
