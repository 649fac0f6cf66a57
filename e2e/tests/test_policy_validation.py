"""What the API server admits as a LifecyclePolicy, and that `sluice plan` agrees with it on every case."""

import json

import pytest
import yaml

from harness import ROOT
from harness.cluster import API_VERSION, ApiError
from harness.namespace import rule

DAY = {"expiration": {"days": 1}}
UPLOADS = {"abortIncompleteMultipartUpload": {"daysAfterInitiation": 1}}
TIDY = {"expiration": {"expiredObjectDeleteMarker": True}}
MARKERS = {"deleteMarkerExpiration": {"days": 1}}


def manifest(**spec):
    spec = {"poolRef": {"name": "pool"}, "bucket": "bucket", "rules": [rule(**DAY)]} | spec
    return {"apiVersion": API_VERSION, "kind": "LifecyclePolicy", "metadata": {"name": "policy"}, "spec": spec}


def one(**fields):
    return {"rules": [{"id": "r", "filter": {"prefix": ""}} | fields]}


def expiration(**fields):
    return one(expiration=fields)


def noncurrent(**fields):
    return one(noncurrentVersionExpiration=fields)


def widest_rule(number):
    return rule(
        f"{number:04}".ljust(255, "x"),
        f"p{number}/",
        expiration={"date": "2027-01-01T00:00:00Z", "keepNewestObjects": 1},
        noncurrentVersionExpiration={"after": "1d12h", "newerNoncurrentVersions": 1},
        abortIncompleteMultipartUpload={"after": "90s"},
        deleteMarkerExpiration={"after": "90s"},
        sizeLimit={"maxSize": "1Gi", "minAge": "90s"},
        thinning={"keepYearly": 1, "unit": "Folders", "minAge": "90s"},
    )


ACCEPTED = {
    "a_thousand_rules_with_every_action": {"rules": [widest_rule(number) for number in range(1000)]},
    "an_id_of_255_characters": one(id="é" * 255, **DAY),
    "a_filter_on_tags_alone": one(filter={"tags": {"a": ""}}, **DAY),
    "a_lower_bound_of_zero": one(filter={"objectSizeGreaterThan": 0}, **DAY),
    "the_largest_bound": one(filter={"objectSizeLessThan": 2**63 - 1}, **DAY),
    "a_leap_day": expiration(date="2028-02-29"),
    "a_midnight_with_milliseconds": expiration(date="2027-01-01T00:00:00.000Z"),
    "a_midnight_with_a_zero_offset": expiration(date="2027-01-01T00:00:00+00:00"),
    "the_longest_age": expiration(after="999999999d999999999h999999999m999999999s"),
    "false_beside_an_age": expiration(days=1, expiredObjectDeleteMarker=False, allVersions=False),
    "null_for_a_field_that_is_left_out": expiration(days=1, date=None, expiredObjectDeleteMarker=None),
    "all_versions_with_an_exact_age": expiration(after="1s", allVersions=True),
    "a_count_with_no_age": noncurrent(newerNoncurrentVersions=1),
    "a_size_limit_in_bytes": one(sizeLimit={"maxSize": 1}),
    "thinning_by_tag_in_a_time_zone": one(
        filter={"tags": {"a": "b"}}, thinning={"keepLast": 1, "timeZone": "Asia/Tokyo"}
    ),
    "an_escaped_bracket": {"exclude": [{"glob": r"a\[1]/**"}]},
    "an_origin_time_with_an_offset": {"useOriginTimeBefore": "2027-03-01T10:00:00.5+02:00"},
    "every_setting": {
        "dryRun": True,
        "suspend": True,
        "allowUnconditionalDelete": True,
        "scanInterval": "24h",
        "retryBudget": {"attempts": 5, "maxAge": "1h"},
    },
    "a_guard_of_zero": {"guard": {"maxVersions": 0, "maxPercent": 0}},
}

R = "spec.rules[0]"
REJECTED = {
    "no_rules": ({"rules": []}, "spec.rules"),
    "over_a_thousand_rules": ({"rules": [rule(str(number), **DAY) for number in range(1001)]}, "spec.rules"),
    "a_duplicate_id": ({"rules": [rule(**DAY), rule(**TIDY)]}, "spec.rules[1]"),
    "a_long_id": (one(id="x" * 256, **DAY), f"{R}.id"),
    "an_empty_id": (one(id="", **DAY), f"{R}.id"),
    "an_unknown_status": (one(status="enabled", **DAY), f"{R}.status"),
    "a_rule_with_no_action": (one(), R),
    "a_missing_filter": ({"rules": [{"id": "r", **DAY}]}, R),
    "an_empty_filter": (one(filter={}, **DAY), f"{R}.filter"),
    "a_filter_whose_only_field_is_misspelt": (one(filter={"prefx": "tmp/"}, **DAY), f"{R}.filter"),
    "a_filter_whose_only_field_is_null": (one(filter={"prefix": None}, **DAY), f"{R}.filter"),
    "a_filter_with_no_tag_in_its_tags": (one(filter={"tags": {}}, **DAY), f"{R}.filter.tags"),
    "eleven_tags": (one(filter={"tags": {str(n): "x" for n in range(11)}}, **DAY), f"{R}.filter.tags"),
    "a_tag_value_that_is_not_a_string": (one(filter={"tags": {"a": True}}, **DAY), f"{R}.filter.tags.a"),
    "a_long_prefix": (one(filter={"prefix": "x" * 1025}, **DAY), f"{R}.filter.prefix"),
    "a_negative_bound": (one(filter={"objectSizeLessThan": -1}, **DAY), f"{R}.filter.objectSizeLessThan"),
    "bounds_that_meet": (
        one(filter={"objectSizeGreaterThan": 5, "objectSizeLessThan": 5}, **DAY),
        f"{R}.filter.objectSizeGreaterThan",
    ),
    "an_empty_expiration": (expiration(), f"{R}.expiration"),
    "false_alone": (expiration(expiredObjectDeleteMarker=False), f"{R}.expiration"),
    "days_with_after": (expiration(days=1, after="1s"), f"{R}.expiration"),
    "days_with_a_date": (expiration(days=1, date="2027-01-01"), f"{R}.expiration"),
    "an_age_with_marker_clean_up": (expiration(after="1s", expiredObjectDeleteMarker=True), f"{R}.expiration"),
    "zero_days": (expiration(days=0), f"{R}.expiration.days"),
    "too_many_days": (expiration(days=2**31), f"{R}.expiration.days"),
    "an_age_of_zero": (expiration(after="0h0s"), f"{R}.expiration.after"),
    "an_age_in_weeks": (expiration(after="1w"), f"{R}.expiration"),
    "a_date_at_noon": (expiration(date="2027-01-01T12:00:00Z"), f"{R}.expiration.date"),
    "a_local_midnight": (expiration(date="2027-01-01T00:00:00+01:00"), f"{R}.expiration.date"),
    "a_day_that_does_not_exist": (expiration(date="2027-02-29"), f"{R}.expiration.date"),
    "the_zero_date_of_go": (expiration(date="0001-01-01T00:00:00Z"), f"{R}.expiration.date"),
    "all_versions_without_an_age": (expiration(date="2027-01-01", allVersions=True), f"{R}.expiration.allVersions"),
    "keeping_no_objects": (expiration(days=1, keepNewestObjects=0), f"{R}.expiration.keepNewestObjects"),
    "keeping_objects_from_marker_clean_up": (
        expiration(expiredObjectDeleteMarker=True, keepNewestObjects=1),
        f"{R}.expiration.keepNewestObjects",
    ),
    "an_empty_noncurrent_action": (noncurrent(), f"{R}.noncurrentVersionExpiration"),
    "two_noncurrent_ages": (noncurrent(noncurrentDays=1, after="1s"), f"{R}.noncurrentVersionExpiration"),
    "a_count_of_zero": (
        noncurrent(newerNoncurrentVersions=0),
        f"{R}.noncurrentVersionExpiration.newerNoncurrentVersions",
    ),
    "uploads_with_no_age": (one(abortIncompleteMultipartUpload={}), f"{R}.abortIncompleteMultipartUpload"),
    "two_marker_ages": (one(deleteMarkerExpiration={"days": 1, "after": "1s"}), f"{R}.deleteMarkerExpiration"),
    "a_size_limit_with_no_size": (one(sizeLimit={"minAge": "1h"}), f"{R}.sizeLimit"),
    "a_size_limit_of_zero": (one(sizeLimit={"maxSize": 0}), f"{R}.sizeLimit.maxSize"),
    "a_size_limit_in_thousandths": (one(sizeLimit={"maxSize": "500m"}), f"{R}.sizeLimit.maxSize"),
    "thinning_that_keeps_nothing": (one(thinning={"timeZone": "UTC"}), f"{R}.thinning"),
    "thinning_to_zero_days": (one(thinning={"keepLast": 1, "keepDaily": 0}), f"{R}.thinning.keepDaily"),
    "thinning_of_an_unknown_unit": (one(thinning={"keepLast": 1, "unit": "Folder"}), f"{R}.thinning.unit"),
    "thinning_of_folders_with_no_slash": (
        one(filter={"prefix": "db"}, thinning={"keepLast": 1, "unit": "Folders"}),
        f"{R}.filter.prefix",
    ),
    "thinning_of_folders_by_tag": (
        one(filter={"tags": {"a": "b"}}, thinning={"keepLast": 1, "unit": "Folders"}),
        f"{R}.thinning.unit",
    ),
    **{
        f"{field}_with_{name}": (one(filter={field: value}, **action), f"{R}.{path}")
        for field, value in {"tags": {"a": "b"}, "objectSizeGreaterThan": 0, "objectSizeLessThan": 9}.items()
        for name, action, path in [
            ("uploads", UPLOADS, "abortIncompleteMultipartUpload"),
            ("marker_clean_up", TIDY, "expiration.expiredObjectDeleteMarker"),
            ("marker_expiration", MARKERS, "deleteMarkerExpiration"),
        ]
    },
    "a_bucket_with_a_path": ({"bucket": "logs/app"}, "spec.bucket"),
    "a_scan_interval_of_zero": ({"scanInterval": "0s"}, "spec.scanInterval"),
    "over_a_hundred_percent": ({"guard": {"maxPercent": 101}}, "spec.guard.maxPercent"),
    "an_empty_exclusion": ({"exclude": [{}]}, "spec.exclude[0]"),
    "a_glob_with_alternatives": ({"exclude": [{"glob": "*.{a,b}"}]}, "spec.exclude[0].glob"),
    "an_origin_time_with_no_zone": ({"useOriginTimeBefore": "2027-03-01T00:00:00"}, "spec.useOriginTimeBefore"),
    "an_origin_time_that_does_not_exist": ({"useOriginTimeBefore": "2027-02-30T00:00:00Z"}, "spec.useOriginTimeBefore"),
}


@pytest.fixture
def create(bare_ns):
    """Unknown fields are pruned and not refused, as they are for a client that does not ask for strict validation."""
    path = bare_ns.cluster.path("LifecyclePolicy", bare_ns.name)
    return lambda spec: bare_ns.cluster.request("POST", f"{path}?fieldValidation=Ignore", manifest(**spec))


@pytest.fixture
def plan_error(cluster, sluice, tmp_path):
    def plan(document):
        (tmp_path / "policy.json").write_text(json.dumps(document))
        return cluster.tool(sluice, "plan", "-f", tmp_path / "policy.json", check=False).stderr

    return plan


@pytest.mark.parametrize("case", ACCEPTED)
def test_accepts(create, plan_error, case):
    stored = create(ACCEPTED[case])
    # The pool is looked up only once the spec has been decoded and compiled.
    assert "no StoragePool named pool" in plan_error(stored)


@pytest.mark.parametrize("case", REJECTED)
def test_rejects(create, plan_error, case):
    spec, field = REJECTED[case]
    with pytest.raises(ApiError) as refusal:
        create(spec)
    assert refusal.value.status == 422
    assert field in refusal.value.message
    assert field in plan_error(manifest(**spec))


@pytest.mark.parametrize("change", [{"bucket": "other"}, {"poolRef": {"name": "other"}}], ids=["bucket", "pool"])
def test_rejects_a_change_of(bare_ns, change):
    policy = bare_ns.apply(manifest())
    with pytest.raises(ApiError, match=f"{next(iter(change))} is immutable"):
        policy.patch(**change)


def test_a_new_policy_gets_its_defaults(bare_ns):
    policy = bare_ns.apply(manifest()).get()
    assert policy["status"] == {"observedGeneration": -1}
    assert policy["spec"] == manifest(rules=[rule(status="Enabled", **DAY)])["spec"] | {
        "dryRun": False,
        "suspend": False,
        "allowUnconditionalDelete": False,
        "guard": {"maxVersions": 100_000},
        "retryBudget": {"attempts": 30, "maxAge": "4h"},
    }


def test_the_policy_in_the_manual_applies(bare_ns):
    example = (ROOT / "docs/reference/lifecycle-policy.md").read_text().split("```yaml\n")[1].split("```")[0]
    bare_ns.kubectl("apply", "-f", "-", stdin=example)
    [stored] = bare_ns.list("LifecyclePolicy")
    assert [r["id"] for r in stored["spec"]["rules"]] == [r["id"] for r in yaml.safe_load(example)["spec"]["rules"]]
