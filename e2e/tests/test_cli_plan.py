"""`sluice plan` and `sluice explain` on real stores."""

import os
import pty
from datetime import UTC, datetime, timedelta

import yaml

from harness.cluster import API_VERSION
from harness.namespace import rule
from harness.process import running

LATER = ("--at", "+1h")
SOON = {"after": "1m"}


def manifest(bucket, *rules, pool="old", **spec):
    spec = {"poolRef": {"name": pool}, "bucket": bucket.name, "rules": list(rules)} | spec
    return yaml.safe_dump(
        {"apiVersion": API_VERSION, "kind": "LifecyclePolicy", "metadata": {"name": "p"}, "spec": spec}
    )


def plan(cli, text, *args):
    [report] = cli.json("plan", "-f", "-", *args, stdin=text)["policies"]
    return report


def tally(deleted=0, hidden=0, markers=0, uploads=0):
    """Every version in these tests holds two bytes."""
    amounts = {name: {"versions": n, "bytes": 2 * n} for name, n in {"deleted": deleted, "hidden": hidden}.items()}
    return amounts | {"markers": markers, "uploads": uploads}


def test_plan_counts_by_rule_with_no_cluster_and_only_reads(cli, store, start_proxy):
    bucket, proxy = store.bucket(versioned=True), start_proxy(store)
    bucket.write("tagged/yes", "v1", tags={"ttl": "short"})
    bucket.fill(["app/1", "app/2", "app/3.keep"], "v1,v2")
    bucket.write("tagged/no", "v1")
    bucket.write("trash/a", "v1,M")
    bucket.write("other", "v1,v2")
    bucket.start_upload("up/a")
    text = manifest(
        bucket,
        rule("app", "app/", expiration={"days": 30}, noncurrentVersionExpiration=SOON),
        rule("tagged", "tagged/", {"tags": {"ttl": "short"}}, expiration=SOON),
        rule("trash", "trash/", deleteMarkerExpiration=SOON),
        rule("uploads", "up/", abortIncompleteMultipartUpload=SOON),
        exclude=[{"glob": "**.keep"}],
    )
    report = plan(cli.direct(proxy), text, *LATER)

    assert [(row["ruleId"], row["due"], row["upcoming"], row["sampleKeys"]) for row in report["actions"]] == [
        ("app", tally(), tally(hidden=2), []),
        ("app", tally(deleted=2), tally(deleted=2), ["app/1", "app/2"]),
        ("tagged", tally(hidden=1), tally(), ["tagged/yes"]),
        ("trash", tally(deleted=1, markers=1), tally(), ["trash/a"]),
        ("uploads", tally(uploads=1), tally(), ["up/a"]),
    ]
    dates = {str(bucket.history(key)[-1].time.date() + timedelta(days=31)) for key in ("app/1", "app/2")}
    assert set(report["upcoming"]) == dates
    assert (report["listed"]["versions"], report["kept"]["excluded"]) == (9, 2)
    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}
    assert not [request for request in proxy.requests if request.method == "HEAD" and "app/1" in request.keys]

    shown = cli.direct(store)("plan", "-f", "-", *LATER, stdin=text)
    assert "Due: delete 3 versions (6 B), hide 1 version (2 B), remove 1 marker, abort 1 upload." in shown.stdout
    assert "█" in shown.stdout and shown.stderr == ""


def test_plan_foretells_what_the_operator_does(cli, ns, minio):
    bucket, pool = minio.bucket(versioned=True), ns.pool(minio)
    for key, shape in {"a": "v1,v2,v3", "b": "v1,M", "c": "v1,M,v2"}.items():
        bucket.write(key, shape)
    text = manifest(
        bucket,
        rule(expiration={"after": "1s"}, noncurrentVersionExpiration={"newerNoncurrentVersions": 1}),
        pool=pool.name,
    )
    assert plan(cli.within(ns), text, *LATER)["due"] == tally(deleted=3, hidden=2, markers=1)
    ns.kubectl("apply", "-f", "-", stdin=text)
    bucket.wait_shapes({"a": "v3,M", "b": "v1,M", "c": "v2,M"})


def test_plan_tells_of_locks_and_the_newest_objects(cli, store):
    bucket = store.bucket(lock=True)
    until = datetime.now(UTC) + timedelta(days=10)
    bucket.write("locked", "v1,v2", ObjectLockMode="GOVERNANCE", ObjectLockRetainUntilDate=until)
    bucket.write("db/1", "v1")
    text = manifest(
        bucket,
        rule("old", "locked", noncurrentVersionExpiration=SOON),
        rule("db", "db/", expiration=SOON | {"keepNewestObjects": 1}),
    )
    report = plan(cli.direct(store), text, *LATER)
    assert (report["due"], report["kept"]["locked"], report["kept"]["newest"]) == (tally(), 1, 1)
    assert list(report["upcoming"].values()) == [tally(deleted=1)]


def test_plan_warns_of_what_would_hold_the_policy_back(cli, minio):
    bucket = minio.bucket()
    bucket.fill(["a", "b", "c"])
    text = manifest(bucket, rule(expiration={"date": "2020-01-01"}), guard={"maxVersions": 2}, dryRun=True)
    unconditional, guard, dry_run = plan(cli.direct(minio), text)["notes"]
    assert "3 keys" in unconditional and "allowUnconditionalDelete" in unconditional
    assert "3 versions, and guard.maxVersions is 2" in guard
    assert "spec.dryRun" in dry_run


def test_plan_compares_with_the_live_policy_and_fails_past_a_threshold(cli, bare_ns, minio):
    bucket, pool, cli = minio.bucket(versioned=True), bare_ns.pool(minio), cli.within(bare_ns)
    bucket.fill(["a/1", "b/1", "b/2", "c/1", "d/1"])
    kept = rule("a", "a/", expiration=SOON)
    old = [kept, rule("c", "c/", expiration=SOON), rule("d", "d/", expiration={"days": 60})]
    new = [kept, rule("b", "b/", expiration=SOON), rule("d", "d/", expiration={"days": 30})]
    text = manifest(bucket, *new, pool=pool.name)

    def changes():
        found = plan(cli, text, "--compare", *LATER)["comparison"]
        return [found[name]["versions"] for name in ("newlyDue", "noLongerDue", "sooner")]

    assert changes() == [3, 0, 1]
    live = bare_ns.policy(pool, bucket, *old, name="p")
    assert changes() == [2, 1, 1]
    command = ("plan", "-f", "-", "--compare", *LATER, "--fail-above")
    for enough, too_low in [("2", "1"), ("40%", "39.9%")]:
        cli(*command, enough, stdin=text)
        assert "2 versions newly due" in cli.error(*command, too_low, stdin=text, code=3)
    live.patch(dryRun=True)
    assert changes() == [3, 0, 1]


def test_fail_above_judges_each_later_wave(cli, minio):
    bucket, date = minio.bucket(versioned=True), f"{datetime.now(UTC) + timedelta(days=200):%F}"
    bucket.fill(["a", "b", "c"])
    command, direct = ("plan", "-f", "-", "--fail-above"), cli.direct(minio)
    for expiration, said in [({"date": date}, f"3 versions due on {date}"), ({"days": 365}, "versions due on")]:
        text = manifest(bucket, rule(expiration=expiration))
        assert said in direct.error(*command, "40%", stdin=text, code=3)
        direct(*command, "3", stdin=text)


def test_plan_counts_deleting_what_was_only_hidden_as_newly_due(cli, minio, tmp_path):
    bucket = minio.bucket(versioned=True)
    bucket.write("a", "v1,v2")
    (tmp_path / "base.yaml").write_text(manifest(bucket, rule(expiration=SOON)))
    text = manifest(bucket, rule(expiration=SOON | {"allVersions": True}))
    comparison = plan(cli.direct(minio), text, "--against", tmp_path / "base.yaml", *LATER)["comparison"]
    assert (comparison["newlyDue"]["versions"], comparison["sampleKeys"]) == (2, ["a"])


def test_plan_needs_only_keys_that_read(cli, store):
    bucket = store.bucket(versioned=True)
    bucket.write("a", "v1", tags={"ttl": "short"})
    text = manifest(bucket, rule(filter={"tags": {"ttl": "short"}}, expiration=SOON))
    assert plan(cli.direct(store, store.user("read")), text, *LATER)["due"] == tally(hidden=1)


def test_plan_names_the_cause_of_a_failure(cli, minio):
    text = manifest(minio.bucket(), rule(expiration=SOON))
    command = ("plan", "-f", "-")
    assert "--endpoint" in cli.error(*command, stdin=text)
    assert "AWS_ACCESS_KEY_ID" in cli.error(*command, "--endpoint", minio.endpoint, stdin=text)
    assert "bucket gone-b-" in cli.direct(minio).error(*command, stdin=text.replace("bucket: ", "bucket: gone-"))
    assert "spec.rules[0].filter.prefx: unknown field" in cli.error(*command, stdin=text.replace("prefix", "prefx"))
    assert "over the limit of 4 MiB" in cli.error("plan", "-f", "/dev/zero")


def test_plan_shows_progress_on_a_terminal_and_escapes_keys(cli, minio, tmp_path):
    bucket, cli = minio.bucket(versioned=True), cli.direct(minio)
    bucket.write("red\x1b[31m", "v1")
    (tmp_path / "policy.yaml").write_text(manifest(bucket, rule(expiration=SOON)))
    screen, terminal = pty.openpty()
    command = [cli.binary, "plan", "-f", tmp_path / "policy.yaml", *LATER, *cli.flags]
    with running(command, cli.env | {"TERM": "xterm"}, stdout=terminal, stderr=terminal) as child:
        assert child.wait(120) == 0
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert f"reading {bucket.name}" in shown
    assert r"red\u{1b}[31m" in shown and "\x1b[31m" not in shown


def test_explain_gives_each_entry_its_rule_or_its_reason(cli, bare_ns, store):
    bucket, pool, cli = store.bucket(lock=True), bare_ns.pool(store), cli.within(bare_ns)
    ids = [bucket.put("a b/é", ObjectLockLegalHoldStatus="ON"), *bucket.write("a b/é", "v2,M,v3")]
    bucket.write("a b/éé", "v1")
    rules = [
        rule("old", noncurrentVersionExpiration={"newerNoncurrentVersions": 1}),
        rule("current", "a b/", expiration={"days": 30}),
    ]
    policy = bare_ns.policy(pool, bucket, *rules, dryRun=True)
    other = bare_ns.policy(pool, bucket, rules[1])

    found = cli.json("explain", policy.name, "a b/é")
    assert [(line["id"], line["ruleId"], line["reason"]) for line in found["entries"]] == [
        (ids[0], "old", "Locked"),
        (ids[1], "old", "DeleteVersion"),
        (ids[2], "old", "TooFewNewer"),
        (ids[3], "current", "NotDue"),
    ]
    due = bucket.history("a b/é")[-1].time.date() + timedelta(days=31)
    assert found["entries"][3]["dueTime"] == f"{due}T00:00:00Z"
    for note, words in zip(found["notes"], ["spec.dryRun", "Is it running?", other.name], strict=True):
        assert words in note
    assert "to be hidden under a marker" in cli("explain", policy.name, "a b/é", "--at", str(due)).stdout
    assert "has nothing under the key" in cli.error("explain", policy.name, "a b/")


def test_explain_says_why_a_key_stays(cli, bare_ns, store):
    bucket = store.bucket()
    bucket.put("held", tags={"hold": "true", "ttl": "short"})
    bucket.put("other")
    bucket.start_upload("upload")
    rules = [
        rule("ttl", filter={"tags": {"ttl": "short"}}, expiration={"days": 1}),
        rule("uploads", abortIncompleteMultipartUpload={"daysAfterInitiation": 1}),
    ]
    policy = bare_ns.policy(bare_ns.pool(store), bucket, *rules, exclude=[{"tags": {"hold": "true"}}])
    for key, reason in {"held": "Excluded", "other": "FilterMismatch", "upload": "NotDue"}.items():
        assert [line["reason"] for line in cli.within(bare_ns).json("explain", policy.name, key)["entries"]] == [reason]
