"""A whole MinIO tenant: its keys, their rights and its buckets' settings."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import boto3
import pytest

from harness.bucket import Bucket
from harness.moving import bucket_tags, finding, findings, set_bucket_tags
from harness.process import free_port, run, wait_until
from harness.standalone import between
from harness.stores import MinIO, Store, User, unique
from harness.tenant import OBJECTS, VISITOR, Tenant, is_allowed, say, table

RULES = {"Rules": [{"ID": "old", "Status": "Enabled", "Filter": {"Prefix": "tmp/"}, "Expiration": {"Days": 30}}]}


@pytest.fixture
def old(start_store):
    store = start_store(MinIO())
    Bucket(store, "ready-probe").delete("probe")
    store.s3.delete_bucket(Bucket="ready-probe")
    return store


@pytest.fixture(scope="module")
def small():
    """It has no other file's users."""
    with MinIO() as store:
        yield store


def populated(old, run_id):
    """Eight buckets, five users and their service accounts. Every name ends with `run_id`."""
    kinds = ("plain", "history", "locked", "homes", "inbox", "site", "logs", "private")
    b = {kind: old.bucket(f"{kind}-{run_id}", versioned=kind == "history", lock=kind == "locked") for kind in kinds}
    ann, tenant = f"ann{run_id}", Tenant(old)
    for bucket in b.values():
        bucket.fill(OBJECTS)
    b["history"].write("story", "v1,M,v2")
    set_bucket_tags(b["plain"], {"team": "web"})
    old.mc("anonymous", "set", "download", f"store/{b['site'].name}")
    old.mc("quota", "set", f"store/{b['homes'].name}", "--size", "1GiB")
    old.s3.put_bucket_lifecycle_configuration(Bucket=b["logs"].name, LifecycleConfiguration=RULES)

    at_home = {"Condition": {"StringLike": {"s3:prefix": ["ann/*"]}}}
    home = [
        say("Allow", "GetObject PutObject DeleteObject", "homes-*/ann/*", Sid="Home"),
        say("Allow", "ListBucket", "homes-*", **at_home),
    ]
    team = [say("Allow", "*", f"plain-{run_id} plain-{run_id}/* history-*"), say("Deny", "GetObject", "*/secret/*")]
    tenant.user(ann, tenant.policy(f"home-{run_id}", *home))
    tenant.user(f"bob{run_id}", "readonly")
    tenant.user(f"app{run_id}", "readwrite")
    tenant.user(f"drop{run_id}", tenant.policy(f"drop-{run_id}", say("Allow", "PutObject", "inbox-*/*")))
    tenant.user(f"gone{run_id}", "readwrite", status="disabled")
    tenant.group(f"team-{run_id}", tenant.policy(f"team-{run_id}", *team), ann, f"bob{run_id}")
    tenant.service_account(f"narrow{run_id}", f"app{run_id}", say("Allow", "GetObject ListBucket", "logs-*"))
    tenant.service_account(f"backup{run_id}", Store.root.access_key, say("Allow", "*", "locked-*"))
    tenant.service_account(f"off{run_id}", f"app{run_id}")
    tenant.service_account(f"left{run_id}", f"gone{run_id}")
    tenant.load()
    old.mc("admin", "user", "svcacct", "disable", "store", f"off{run_id}")
    return b, tenant


def assert_same_access(before, after, found):
    """Apart from denials that a finding names with their key."""
    assert sum(before.values()) > 100
    assert [row for row, allowed in after.items() if allowed and not before[row]] == []
    for key, bucket, action in (row for row, allowed in before.items() if allowed and not after[row]):
        said = " ".join(it["message"] for it in found if (it["name"], it["bucket"]) == ("RightsNotCopied", bucket))
        cause = {"batch delete": "DeleteObjects is refused", "copy top": "a copy from bucket"}.get(
            action.removesuffix(" ann/")
        )
        assert any(key in sentence and cause and cause in sentence for sentence in said.split(". ")), (
            key,
            bucket,
            action,
            said,
        )


def test_a_tenant_moves_to_seaweedfs_with_one_command_while_an_application_runs(standalone, old, seaweedfs):
    run_id = unique("")[1:]
    buckets, tenant = populated(old, run_id)
    names, app = [bucket.name for bucket in buckets.values()], tenant.keys[f"app{run_id}"]
    before, address = table(old, tenant.keys, names), f"127.0.0.1:{free_port()}"
    assert before[VISITOR, buckets["site"].name, "get top"]
    flags = ["--identities", f"--to-filer={seaweedfs.filer}", f"--listen={address}", "--stage=cutover", "--no-probe"]
    standalone.begin("move", *between(old, seaweedfs), *flags, "--accept=NativeLifecycle", "--accept=RightsNotCopied")
    keys = {"aws_access_key_id": app.access_key, "aws_secret_access_key": app.secret_key}
    s3, stop = boto3.client("s3", "us-east-1", endpoint_url=f"http://{address}", **keys), threading.Event()
    wait_until(lambda: standalone.latest().get("phase"), "the first report")

    def application():
        for count in range(10_000):
            s3.put_object(Bucket=buckets["plain"].name, Key=f"live/{count}", Body=b"v1")
            assert s3.get_object(Bucket=buckets["plain"].name, Key=f"live/{count}")["Body"].read() == b"v1"
            if stop.wait(0.1):
                break
        return count + 1

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(application)
        try:
            wait_until(lambda: standalone.latest().get("phase") == "CutOver", "the switch", explain=standalone.latest)
        finally:
            stop.set()
    assert len(Bucket(seaweedfs, buckets["plain"].name).keys("live/")) == running.result()
    found = standalone.latest()["findings"]
    standalone.stop()
    assert_same_access(before, table(seaweedfs, tenant.keys, names), found)
    assert any(f'"ann{run_id}", in statement "Home" of policy "home-{run_id}"' in it["message"] for it in found)

    # mc sends its body in signed chunks, which SeaweedFS checks in another way.
    drop = tenant.keys[f"drop{run_id}"]
    alias = {"MC_HOST_new": f"http://{drop.access_key}:{drop.secret_key}@127.0.0.1:{seaweedfs.port}"}
    (old.folder / "letter").write_text("v1")
    run("mc", "put", old.folder / "letter", f"new/{buckets['inbox'].name}/letter", env=alias)
    assert Bucket(seaweedfs, buckets["inbox"].name).get("letter") == b"v1"

    assert bucket_tags(Bucket(seaweedfs, buckets["plain"].name))["team"] == "web"
    assert "1024MiB" in seaweedfs.shell(f"s3.bucket.quota -name {buckets['homes'].name} -op get")
    manifest = standalone.state_dir / f"lifecycle/{buckets['logs'].name}.yaml"
    assert "prefix: tmp/" in manifest.read_text()
    standalone.cli("plan", "-f", manifest, "--endpoint", seaweedfs.endpoint)
    assert [name for name, key in tenant.keys.items() if key.secret_key in standalone.all_text()] == []


@pytest.mark.slow
@pytest.mark.parametrize("target", ["minio", "ceph"])
def test_a_tenant_has_the_same_access_on_the_other_stores(request, standalone, old, start_store, target):
    new, run_id = start_store(MinIO()) if target == "minio" else request.getfixturevalue(target), unique("")[1:]
    buckets, tenant = populated(old, run_id)
    names = [bucket.name for bucket in buckets.values()]
    before = table(old, tenant.keys, names)
    command = ["move", *between(old, new), "--identities", "--no-probe", "--accept=NativeLifecycle", "--stage=cutover"]
    if target == "minio":
        stopped = standalone.cli.json(*command, check=False)
        assert "RightsOnOtherBuckets" in findings(stopped)
        assert not is_allowed(new, tenant.keys[f"app{run_id}"], "ready-probe", "list")
        command.append("--accept=RightsOnOtherBuckets")
    done = standalone.cli.json(*command)
    assert_same_access(before, table(new, tenant.keys, names), done["findings"])
    assert "BucketConfigNotCopied" not in findings(done)
    if target == "ceph":
        assert '"max_size": 1073741824' in new._run(
            "radosgw-admin", "bucket", "stats", f"--bucket={buckets['homes'].name}"
        )
        assert Bucket(new, buckets["inbox"].name).get("new") == b"v1"
    assert [name for name, key in tenant.keys.items() if key.secret_key in standalone.all_text()] == []


@pytest.mark.parametrize(
    "target",
    ["minio2", pytest.param("seaweedfs", marks=pytest.mark.slow), pytest.param("ceph", marks=pytest.mark.slow)],
)
def test_changes_during_copy_arrive_and_the_targets_own_keys_stay(request, route, small, target):
    new, source, tenant = request.getfixturevalue(target), small.bucket(), Tenant(small)
    source.fill(OBJECTS)
    rotated, revoked, deleted, brief, clashing, late = (
        unique(name) for name in ("rotated", "revoked", "deleted", "brief", "clash", "late")
    )
    rights = tenant.policy(unique("rights"), say("Allow", "GetObject PutObject", f"{source.name}/*"))
    for name in (rotated, revoked, deleted, clashing):
        tenant.user(name, rights)
    tenant.load()
    theirs = User(clashing, "their-own-secret")
    if target == "ceph":
        new._run(
            "radosgw-admin",
            "user",
            "create",
            f"--uid={clashing}",
            "--display-name=x",
            f"--access-key={clashing}",
            "--secret=their-own-secret",
        )
    else:
        new.grant(theirs, "read")
    r = route(source, new, filer=True)
    move = r.reach("Copy", identities="Copy", accept="RightsNotCopied RightsOnOtherBuckets")

    def may(key, action="get top"):
        return is_allowed(new, key, source.name, action)

    first = dict(tenant.keys)
    assert [may(first[name]) for name in (rotated, revoked, deleted, clashing)] == [True, True, True, False]
    expiry = datetime.now(UTC).replace(microsecond=0) + timedelta(minutes=30)
    tenant.user(rotated, rights)
    tenant.user(late, rights)
    tenant.service_account(brief, rotated, expiry=expiry.isoformat())
    tenant.policy(rights, say("Allow", "GetObject", f"{source.name}/*"))
    tenant.load()
    small.mc("admin", "user", "disable", "store", revoked)
    small.mc("admin", "user", "remove", "store", deleted)
    move.patch(stage="Cutover")
    move.wait_condition("Stalled", reason="FindingsNotAccepted")
    assert clashing in finding(move, "IdentitiesNotCopied")["message"]
    move.patch(acceptFindings=[*move.get()["spec"]["acceptFindings"], {"name": "IdentitiesNotCopied", "bucket": "*"}])
    move.wait_phase("CutOver")
    assert [may(first[name]) for name in (rotated, revoked, deleted, clashing)] == [False] * 4
    assert [(may(tenant.keys[name]), may(tenant.keys[name], "put")) for name in (rotated, late, brief)] == [
        (True, False)
    ] * 3
    if target == "ceph":
        assert "their-own-secret" in new._run("radosgw-admin", "user", "info", f"--uid={clashing}")
    else:
        assert may(theirs)
    kept = (
        new.mc("--json", "admin", "user", "svcacct", "info", "store", brief)
        if target == "minio2"
        else new.s3.get_bucket_policy(Bucket=source.name)["Policy"]
    )
    assert expiry.strftime("%Y-%m-%dT%H:%M:%S") in kept
    assert [name for name, key in tenant.keys.items() if key.secret_key in json.dumps(move.get())] == []


@pytest.mark.parametrize("target", ["seaweedfs", "ceph"])
def test_a_deny_from_a_date_on_ends_a_keys_rights(request, route, small, target):
    """MinIO takes no expiry that is less than 15 minutes away, so the date in the policy is brought forward."""
    new, source, tenant = request.getfixturevalue(target), small.bucket(), Tenant(small)
    source.fill(OBJECTS)
    expiry, name = (datetime.now(UTC) + timedelta(hours=1)).strftime("%Y-%m-%dT%H:%M:%SZ"), unique("brief")
    tenant.service_account(name, Store.root.access_key, say("Allow", "*", f"{source.name}*"), expiry=expiry)
    tenant.load()
    route(source, new, filer=True).reach("Cutover", identities="Copy", accept="RightsNotCopied IdentitiesNotCopied")

    def rights():
        return {is_allowed(new, tenant.keys[name], source.name, action) for action in ("get top", "put", "list")}

    assert rights() == {True}
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    new.s3.put_bucket_policy(
        Bucket=source.name, Policy=new.s3.get_bucket_policy(Bucket=source.name)["Policy"].replace(expiry, now)
    )
    wait_until(lambda: rights() == {False}, "the key to lose its rights")


def test_identities_that_cannot_be_copied_stop_cutover_and_say_what_is_missing(standalone, minio, seaweedfs):
    source = minio.bucket()
    stopped = standalone.cli("move", *between(minio, seaweedfs), "--bucket", source.name, "--identities").stdout
    assert all(word in stopped for word in ("Cutover is stopped by IdentitiesNotCopied", "--to-filer")), stopped
