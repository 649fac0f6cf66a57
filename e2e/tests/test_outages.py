"""A move outlives the loss of each part that it depends on, with no person, no loss and no duplicate."""

import random

import pytest

from harness.moving import writes
from harness.process import wait_until
from harness.proxy import DELETES
from harness.stores import MinIO, SeaweedFS

WRITTEN = {f"k{number}": shape for number, shape in enumerate(["v1,M,v2", "v1,M", "v1,v1", "v1,v2,v3"] * 4)}


def filled(store):
    source = store.bucket(versioned=True)
    for key, shape in WRITTEN.items():
        source.write(key, shape)
    return source


def assert_moved(r, move):
    move.wait_phase("Complete", 300)
    assert (r.target.shapes(), r.source.keys(), move.blockers(phase=None)) == (WRITTEN, [], [])


def test_a_holder_paused_past_its_lease_writes_nothing_on_waking(route, minio, seaweedfs, operator, start_operator):
    r = route(filled(minio), seaweedfs, proxied=True)
    held = r.source_proxy.on("GetObject", key="k3", skip=1, times=1).hold_reply()
    move = r.move("Cutover")
    held.wait()
    operator.pause()
    held.release()
    start_operator()
    move.wait_phase("CutOver", 200)
    mark = len(r.target_proxy.requests)
    operator.resume()
    wait_until(operator.is_ready, "the first replica to wake")
    move.patch(stage="Drain")
    assert_moved(r, move)
    # A write that was signed just before the pause may still go out, and the store then finds it too old.
    assert [write for write in writes(r.target_proxy, mark) if write.status != 403] == []


def test_nothing_is_removed_while_the_api_server_is_down(route, minio, minio2, cluster, operator):
    r = route(filled(minio), minio2, proxied=True)
    verifying = r.target_proxy.on("GetObject").hold()
    move = r.move("Drain")
    verifying.wait()
    cluster.kill()
    verifying.release()
    wait_until(lambda: "the move is held up" in operator.log(), "the fence to be unreadable")
    assert r.source_proxy.seen(*DELETES) == []
    cluster.start()
    assert_moved(r, move)


@pytest.mark.parametrize("side", ["source", "target"])
@pytest.mark.slow_cases("target")
def test_a_restart_of_either_store_needs_no_person(route, start_store, minio, side):
    store = start_store(MinIO() if side == "source" else SeaweedFS())
    r = route(filled(store), minio, proxied=True) if side == "source" else route(filled(minio), store, proxied=True)
    step = r.source_proxy.on(*DELETES) if side == "source" else r.target_proxy.on("PutObject", skip=len(WRITTEN))
    step.hold_reply()
    move = r.move("Drain")
    step.wait()
    store.kill()
    step.release()
    store.start()
    assert_moved(r, move)


@pytest.mark.slow
def test_a_reply_that_stalls_is_given_up_on(route, minio, minio2):
    r = route(filled(minio), minio2, proxied=True)
    stalled = r.target_proxy.on("PutObject", key="k2", times=1).hold_reply()
    assert_moved(r, r.move("Drain"))
    assert stalled.hits


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
@pytest.mark.slow_cases("seaweedfs-to-minio-0")
def test_sigkill_in_a_loop_loses_and_duplicates_nothing(route, across, operator, seed):
    r, chance = route(filled(across[0]), across[1], proxied=True), random.Random(seed)
    move = r.move("Drain")
    for _ in range(8):
        proxy = chance.choice([r.source_proxy, r.target_proxy])
        step = proxy.on(where=lambda request: request.keys, skip=chance.randrange(12), times=1).hold_reply()
        wait_until(lambda step=step: step.hits or move.status.get("phase") == "Complete", "the next step", 200)
        operator.kill()
        step.release()
        operator.start()
    assert_moved(r, move)
