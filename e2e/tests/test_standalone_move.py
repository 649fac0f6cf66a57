"""`sluice move`. The tests marked `either_host`, in other files, have what it shares with the operator."""

import json
import os
import pty
import signal
import subprocess

import pytest

from harness.bucket import Bucket
from harness.gateway import PATIENT_CUTOVER, forget_routes
from harness.moving import CLAIM_TAG, bucket_tags, findings, writes
from harness.namespace import PAST, rule
from harness.process import run, running, wait_until
from harness.register import Load
from harness.standalone import between
from harness.stores import MinIO, Store


def move_of(source, target, bucket, *flags):
    return ["move", *between(source, target), "--bucket", bucket.name, "--settle-time=1s", "--no-probe", *flags]


def reaches(process, phase):
    __tracebackhide__ = True
    wait_until(lambda: process.latest().get("phase") == phase, f"phase {phase}", explain=process.latest)
    return process.latest()


def test_it_plans_with_reads_alone_and_then_moves_every_bucket(standalone, start_store, seaweedfs, start_proxy):
    old = start_store(MinIO())
    Bucket(old, "ready-probe").delete("probe")
    old.s3.delete_bucket(Bucket="ready-probe")
    versioned, plain = old.bucket(versioned=True), old.bucket()
    versioned.write("a", "v1,M,v2")
    plain.put("b")
    proxies = start_proxy(old), start_proxy(seaweedfs)
    command = ["move", *between(*proxies), "--settle-time=1s"]
    plan = standalone.cli.json(*command)
    assert (plan["phase"], plan["plan"]["copyVersions"], "VersionIdsChange" in findings(plan)) == ("Planned", 3, True)
    text = standalone.cli(*command).stdout
    assert all(word in text for word in (versioned.name, plain.name, "VersionIdsChange", "--stage copy")), text
    assert {request.method for proxy in proxies for request in proxy.requests} <= {"GET", "HEAD"}

    done = standalone.cli.json(*command, "--stage=drain")
    assert (done["phase"], done["copied"], done["drained"]) == ("Complete", True, True)
    assert [Bucket(seaweedfs, it.name).shapes() for it in (versioned, plain)] == [{"a": "v1,M,v2"}, {"b": "v1"}]
    assert versioned.keys() == plain.keys() == []

    plain.put("forgotten")
    assert "the target lacks" in standalone.cli.error(*command, "--stage=copy", code=3)
    assert "needs a person" in standalone.cli.error(*command, "--stage=drain", code=3)
    assert plain.keys() == ["forgotten"]


def test_a_bucket_that_is_made_during_a_drain_is_named_and_then_only_copied(standalone, start_store, start_proxy):
    old = start_store(MinIO())
    proxy = start_proxy(old)
    command = ["move", *between(proxy, start_store(MinIO())), "--settle-time=1s", "--no-probe"]
    Bucket(old, "ready-probe").delete("probe")
    claiming = proxy.on("PutBucketTagging").hold()
    standalone.begin(*command, "--stage=drain")
    claiming.wait()
    late = old.bucket()
    late.put("a")
    claiming.release()
    assert standalone.wait() == 3
    report = json.loads(standalone.stdout_path.read_text())
    assert (late.name in report["message"], report["drained"]) == (True, False)
    for _ in range(2):
        assert "LateBucket" in findings(standalone.cli.json(*command, "--stage=drain", check=False))
        standalone.cli(*command, check=False)
    assert late.keys() == ["a"]
    standalone.cli(*command, "--stage=drain", "--accept=LateBucket")
    assert late.keys() == []


@pytest.mark.slow
def test_each_run_of_copy_catches_up_and_a_lost_folder_loses_nothing(new_standalone, minio, minio2):
    source = minio.bucket(versioned=True)
    source.write("a", "v1")
    target, first, command = Bucket(minio2, source.name), new_standalone(), move_of(minio, minio2, source)
    assert first.cli.json(*command, "--stage=copy")["phase"] == "InSync"
    source.write("a", "v2")
    first.cli(*command, "--stage=copy")
    assert target.shapes() == {"a": "v1,v2"}
    new_standalone().cli(*command, "--stage=cutover")
    target.put("a", "client")
    assert first.cli.json(*command, "--stage=copy")["phase"] == "CutOver"
    assert new_standalone().cli.json(*command, "--stage=drain")["phase"] == "Complete"
    assert (source.keys(), target.shapes()) == ([], {"a": "v1,v2,client"})


def test_a_finding_and_a_blocker_end_it_with_3_and_say_what_to_type(standalone, seaweedfs, minio):
    source = seaweedfs.bucket()
    source.fill(["a", "late"])
    command = move_of(seaweedfs, minio, source)
    stopped = standalone.cli(*command, "--stage=cutover", check=False)
    assert (stopped.returncode, "UnlistableKeys" in stopped.stdout, "--accept" in stopped.stdout) == (3, True, True)
    command.append(f"--from-filer={seaweedfs.filer}")
    standalone.cli(*command, "--stage=cutover")
    assert "cannot change" in standalone.cli.error(*command, "--route-bucket=sluice-routes-other")
    source.put("late", "v2")
    blocked = standalone.cli(*command, "--stage=drain", check=False)
    assert (blocked.returncode, "sluice blockers resume" in blocked.stdout) == (3, True), blocked.stdout
    assert [word for word in (stopped.stdout + blocked.stdout).split() if "spec." in word or "kubectl" in word] == []
    standalone.cli("blockers", "resume", "--all")
    standalone.cli(*command, "--stage=drain")
    assert (source.keys(), Bucket(minio, source.name).shapes()) == ([], {"a": "v1", "late": "v2"})


def test_a_terminal_shows_a_bar_and_ctrl_c_leaves_a_move_that_goes_on(standalone, minio, minio2, start_proxy):
    source, keys = minio.bucket(versioned=True), [f"k{number:02}" for number in range(20)]
    source.fill(keys)
    proxy = start_proxy(minio)
    held, command = proxy.on("GetObject", key="k19").hold(), move_of(proxy, minio2, source, "--stage=drain")
    screen, terminal, shown = *pty.openpty(), bytearray()
    os.set_blocking(screen, False)

    def has_bar():
        with os.fdopen(screen, "rb", buffering=0, closefd=False) as reader:
            shown.extend(reader.read() or b"")
        return source.name.encode() in shown and b"% Copying" in shown

    env = standalone.env | {"TERM": "xterm"}
    with running([standalone.binary, *command], env, stdout=subprocess.DEVNULL, stderr=terminal) as child:
        held.wait()
        wait_until(has_bar, "a bar", explain=lambda: shown)
        child.send_signal(signal.SIGINT)
        held.release()
        wait_until(lambda: has_bar() and child.poll() is not None, "the end")
        assert (child.returncode, source.keys()) == (1, keys)
    os.close(screen)
    os.close(terminal)
    standalone.cli(*command)
    assert (source.keys(), Bucket(minio2, source.name).shapes()) == ([], dict.fromkeys(keys, "v1"))


def test_of_two_that_start_together_one_writes_and_a_third_takes_over(new_standalone, minio, minio2, start_proxy):
    source = minio.bucket(versioned=True)
    source.write("a", "v1,M,v2")
    pair = {new_standalone(): start_proxy(minio2) for _ in range(2)}
    for process, proxy in pair.items():
        process.begin(*move_of(minio, proxy, source, "--stage=copy", "--watch"))
    (loser,) = wait_until(lambda: [process for process in pair if not process.is_running], "one to give way")
    (winner,) = set(pair) - {loser}
    assert (loser.wait(), "another `sluice move`" in loser.log(), writes(pair[loser])) == (1, True, [])
    reaches(winner, "InSync")
    assert "another sluice is running with it" in winner.cli.error(*move_of(minio, pair[winner], source))
    winner.kill()
    new_standalone().cli(*move_of(minio, minio2, source, "--stage=drain"))
    assert (source.keys(), Bucket(minio2, source.name).shapes()) == ([], {"a": "v1,M,v2"})


def test_it_and_an_operator_keep_off_each_others_buckets_until_a_release(standalone, route, minio, minio2):
    ours, theirs = minio.bucket(), minio.bucket()
    for source in (ours, theirs):
        source.put("a")
    route(theirs, minio2).reach("Copy")
    refused = standalone.cli.json(*move_of(minio, minio2, theirs, "--stage=drain"), check=False)
    assert refused["reason"] == "BucketInAnotherMove"
    standalone.cli(*move_of(minio, minio2, ours, "--stage=copy"))
    r = route(ours, minio2)
    policy = r.ns.policy(r.old, ours, rule(expiration=PAST), allowUnconditionalDelete=True)
    policy.wait_condition("Ready", "False", "HeldByMove")
    policy.delete()
    move = r.move("Drain")
    move.wait_condition("Stalled", "True", "BucketInAnotherMove")
    assert ours.keys() == theirs.keys() == ["a"]
    move.delete()
    standalone.cli(*move_of(minio, minio2, ours, "--release"))
    assert CLAIM_TAG not in bucket_tags(ours) | bucket_tags(r.target)
    r.reach("Drain")
    assert (ours.keys(), r.target.shapes()) == ([], {"a": "v1"})


class Address(Store):
    """Where `--listen` serves."""

    flavor = "Gateway"


@pytest.fixture
def gateway(standalone, minio, seaweedfs):
    yield Address()
    standalone.kill()
    for store in (minio, seaweedfs):
        forget_routes(store)


def test_with_listen_running_clients_are_switched_and_lose_nothing(standalone, gateway, minio, seaweedfs, start_proxy):
    source, proxy = minio.bucket(versioned=True), start_proxy(seaweedfs)
    source.write("kept", "v1,M,v2")
    command = move_of(minio, proxy, source, f"--listen=127.0.0.1:{gateway.port}", f"--to-filer={seaweedfs.filer}")
    through, target = Bucket(gateway, source.name), Bucket(seaweedfs, source.name)
    standalone.begin(*command)
    reaches(standalone, "Planned")
    through.put("early", "v1")
    assert standalone.stop() == 0
    copying = proxy.on("PutObject", key="early").hold()
    standalone.begin(*command, "--stage=drain", f"--max-hold={PATIENT_CUTOVER['maxHold']}")
    copying.wait()
    with Load([gateway], source.name, writes_a_second=10) as load:
        wait_until(lambda: load.writes > 10, "writes to the source")
        copying.release()
        with load.easing:
            assert reaches(standalone, "Complete")["switch"]["clients"] == "Target"
    assert load.check() == []
    assert [error for error in load.errors if "Switched" not in error] == []
    assert (source.keys(), target.shape("kept"), through.get("early")) == ([], "v1,M,v2", b"v1")

    standalone.kill()
    standalone.launch()
    reaches(standalone, "Complete")
    through.put("after", "v1")
    assert (source.keys(), target.get("after"), standalone.stop()) == ([], b"v1", 0)


def written_by_its_tool(form, home, store):
    """Has the tool write its own settings. Gives the variables under which both it and Sluice find them."""
    env = {"HOME": str(home), "XDG_CONFIG_HOME": "", "MC_CONFIG_DIR": str(home / ".mc")}
    env |= {"AWS_CONFIG_FILE": str(home / "config"), "AWS_SHARED_CREDENTIALS_FILE": str(home / "credentials")}
    key, secret = store.root.access_key, store.root.secret_key
    if form == "mc":
        run("mc", "alias", "set", "old", store.endpoint, key, secret, env=env)
    elif form == "rclone":
        options = [
            "provider=Minio",
            f"endpoint={store.endpoint}",
            f"access_key_id={key}",
            f"secret_access_key={secret}",
        ]
        run("rclone", "config", "create", "old", "s3", *options, env=env)
    else:
        for name, value in [
            ("endpoint_url", store.endpoint),
            ("aws_access_key_id", key),
            ("aws_secret_access_key", secret),
        ]:
            run("aws", "configure", "set", name, value, "--profile=old", env=env)
    return env


@pytest.mark.parametrize("form", ["mc", "rclone", "aws"])
def test_a_store_is_found_where_its_own_tool_wrote_it(standalone, minio, minio2, tmp_path, form):
    source = minio.bucket()
    source.put("a")
    standalone.env |= written_by_its_tool(form, tmp_path, minio) | {"SLUICE_FROM_SECRET_ACCESS_KEY": "unused"}
    command = ["move", "--to", minio2.endpoint, "--bucket", source.name, "--no-probe", "--stage=copy"]
    standalone.cli(*command, "--from", f"{form}:old")
    assert Bucket(minio2, source.name).shapes() == {"a": "v1"}
    refusal = standalone.cli.error(*command, "--from", f"{form}:odd")
    assert ('"old"' in refusal, minio.root.secret_key in refusal) == (True, False)


def test_what_cannot_be_meant_is_refused_and_no_secret_is_repeated(standalone, minio, minio2):
    name, with_keys = minio.bucket().name, minio.mc_host
    for flags, code, words in [
        (["--from", with_keys, "--to", minio2.endpoint], 1, "must not have keys"),
        (["--from", minio.root.secret_key, "--to", minio2.endpoint], 1, "mc:ALIAS"),
        ([*between(minio, minio), "--bucket", name], 1, "one store"),
        ([*between(minio, minio2), "--bucket", name, "--bucket", name], 1, "twice"),
        ([*between(minio, minio2), "--bucket", "../up"], 2, "letters"),
        ([*between(minio, minio2), "--accept", "Everything"], 2, "UnlistableKeys"),
        ([*between(minio, minio2), "--bucket", name, f"--listen=127.0.0.1:{minio.port}"], 1, "--listen"),
    ]:
        said = standalone.cli.error("move", "--no-probe", *flags, code=code)
        assert (words in said, minio.root.secret_key in said) == (True, False), said
    standalone.env["SLUICE_TO_SECRET_ACCESS_KEY"] = ""
    assert "SLUICE_TO_SECRET_ACCESS_KEY" in standalone.cli.error("move", *between(minio, minio2))
