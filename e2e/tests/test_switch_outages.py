"""The gateway and a switch, when processes are stopped, paused or killed."""

import random
import time

import pytest

from harness.bucket import Bucket
from harness.gateway import PATIENT_CUTOVER
from harness.moving import findings
from harness.process import stays, wait_until
from harness.register import Load
from harness.stores import MinIO


@pytest.mark.slow
def test_a_silent_replica_is_named_and_a_graceful_restart_costs_no_baseline(switch, minio, minio2, operator):
    s, bucket = switch(minio2), minio.bucket()
    first, second = s.gateway(), s.gateway()
    move = s.move(bucket, stage="Copy")
    move.wait(lambda status: status["switch"]["lagKeys"] == 0 and len(status["switch"]["replicas"]) == 2)
    operator.pause()
    Bucket(second, bucket.name).put("handed-over", "v1")
    second.restart()
    operator.resume()
    Bucket(minio2, bucket.name).wait_shapes({"handed-over": "v1"})
    assert operator.log().count('"is_baseline":true') == 1

    second.pause()
    move.patch(stage="Cutover")
    assert str(second.port) in move.wait_condition("Ready", "False", "WaitingForGateway")["message"]
    stays(lambda: Bucket(first, bucket.name).put("meanwhile", "v1") and move.status["phase"] != "CutOver", "the wait")
    second.kill()
    assert "DirectWriters" not in findings(move.wait_phase("CutOver"))


@pytest.mark.slow
def test_a_hold_that_would_last_too_long_is_given_up(switch, minio, minio2, start_proxy):
    s, bucket = switch(minio2, proxy := start_proxy(minio)), minio.bucket()
    gateway = s.gateway()
    move = s.move(bucket, stage="Copy", cutover={"mode": "Gateway", "maxHold": "1s"})
    move.wait(lambda status: status["switch"]["lagKeys"] == 0)
    stuck = proxy.on("PutObject", key="live/00/0000").hold_reply()
    with Load([gateway], bucket.name, keys=1, threads=1):
        stuck.wait()
        move.patch(stage="Cutover")
        status = move.wait(lambda status: status["switch"]["givenUp"])
        Bucket(gateway, bucket.name).put("released", "v1")
        assert (status["switch"]["clients"], bucket.get("released")) == ("Source", b"v1")
        stuck.release()
        move.wait_phase("CutOver")


def test_clients_stay_on_the_target_whatever_else_is_gone(switch, start_store, bare_ns, cluster, operator, cli):
    source, target = start_store(MinIO()), start_store(MinIO())
    s, bucket = switch(target, source), source.bucket()
    bucket.put("k", "v1")
    through = Bucket(gateway := s.gateway(), bucket.name)
    move = s.move(allBuckets=True)
    move.wait_phase("CutOver")
    made = Bucket(target, "made-since")
    wait_until(
        lambda: gateway.s3.list_buckets() and gateway.metric("requests_total", side="target"), "ListBuckets to move"
    )
    gateway.s3.create_bucket(Bucket=made.name)
    assert (made.exists(), Bucket(source, made.name).exists()) == (True, False)
    move.delete()
    for pool in ("old", "new"):
        assert "has switched the clients" in cli.within(bare_ns).error(
            "release", "--pool", pool, "--bucket", bucket.name
        )

    def is_served(by, value):
        Bucket(by, bucket.name).put("k", value)
        return Bucket(target, bucket.name).get("k") == value.encode()

    # A move that knows nothing of the gateway does not take the stale source for the clients'.
    through.delete("k")
    again = s.move(bucket, mode="Stopped")
    again.wait(lambda status: status["switch"]["clients"] == "Target" and status["phase"] == "CutOver")
    assert through.get("k") is None

    operator.kill()
    source.kill()
    fresh = s.gateway()
    assert is_served(fresh, "a new replica with no source")
    fresh.s3.create_bucket(Bucket="made-later")
    cluster.stop()
    assert is_served(gateway, "no API server")
    gateway.kill()
    gateway.start()
    assert is_served(gateway, "a restart with no API server")
    lost = s.gateway(wait=False)
    wait_until(lambda: "cannot register" in lost.log(), "the replica to start")
    with pytest.raises(lost.s3.exceptions.ClientError) as caught:
        Bucket(lost, bucket.name).put("k", "stale")
    assert caught.value.response["ResponseMetadata"]["HTTPHeaders"]["retry-after"] == "1"


@pytest.mark.parametrize(
    ("seed", "switches"), [(0, 3), *(pytest.param(seed, 10, marks=pytest.mark.slow) for seed in range(1, 11))]
)
@pytest.mark.timeout(1500)
def test_sigkill_at_random_moments_loses_nothing(switch, minio, seaweedfs, operator, seed, switches):
    dice, s, bucket = random.Random(seed), switch(seaweedfs), minio.bucket(versioned=seed % 2 == 1)
    gateways = [s.gateway(), s.gateway()]
    with Load(gateways, bucket.name, keys=100, threads=2, writes_a_second=6) as load:
        move = s.move(bucket, stage="Copy", cutover=PATIENT_CUTOVER)
        with load.easing:
            move.wait_phase("InSync")
        for number in range(switches):
            victim, seen = dice.choice([operator, *gateways]), operator.log().count("hold begins")
            move.patch(stage="Cutover", rollBack=[bucket.name] * (number % 2))
            # Most kills come in the hold or just after it, which is where they matter.
            deadline = time.monotonic() + (60 if dice.random() < 0.75 else dice.uniform(0, 1.5))
            while operator.log().count("hold begins") == seen and time.monotonic() < deadline:
                time.sleep(0.003)
            time.sleep(dice.uniform(0, 0.08))
            victim.kill()
            victim.start()
            with load.easing:
                move.wait_phase("RolledBack" if number % 2 else "CutOver")
    assert (load.check(), load.writes > 20, move.blockers()) == ([], True, [])
