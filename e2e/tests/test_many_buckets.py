"""Many buckets that start at once take turns, in bounded memory."""

import pytest

from harness.bucket import in_parallel
from harness.namespace import PAST, rule
from harness.process import stays, wait_until
from harness.proxy import LISTINGS

# Of one pool, or one pair of pools.
TURNS = 8
MIB = 1 << 20


def small_buckets(store, count, keys):
    buckets = in_parallel(lambda _: store.bucket(versioned=True), range(count))
    in_parallel(lambda bucket: [bucket.put(key) for key in keys], buckets)
    return buckets


@pytest.mark.parametrize("work", ["policies", "move"])
def test_buckets_take_turns_and_a_pool_that_hangs_holds_up_no_other(ns, minio, minio2, start_proxy, work):
    *many, lone = small_buckets(minio, TURNS + 5, "a")
    proxy, target = start_proxy(minio), ns.pool(minio2)
    hang = proxy.on(*LISTINGS).hold()

    def start(pool, buckets):
        if work == "move":
            return [ns.move(pool, target, buckets)]
        return [ns.policy(pool, bucket, rule(expiration=PAST)) for bucket in buckets]

    def listed():
        return len({request.bucket for request in proxy.seen(*LISTINGS)})

    waiting = start(ns.pool(proxy), many)
    hang.wait(TURNS)
    stays(lambda: listed() <= TURNS, "the bound on the buckets at work", seconds=2)
    for resource in start(ns.pool(minio), [lone]):
        resource.wait_condition("Ready")
    hang.release()
    for resource in waiting:
        resource.wait_condition("Ready")
    assert listed() == len(many)


@pytest.mark.slow
def test_hundreds_of_buckets_of_a_move_start_at_once_in_little_memory(ns, operator, minio, minio2, start_proxy):
    """As after a restart, when status is at its full size. Each bucket's entry is a copy of a real one."""
    buckets, proxy = small_buckets(minio, 200, "a"), start_proxy(minio)
    pools = ns.pool(proxy), ns.pool(minio2)
    sample = ns.move(*pools, buckets[:1])
    status = sample.wait_phase("Planned")
    operator.stop()
    sample.delete()
    move = ns.move(*pools, buckets)
    status["buckets"] = [status["buckets"][0] | {"name": one.name, "targetName": one.name} for one in buckets]
    ns.cluster.request("PUT", f"{move.path}/status", move.get() | {"status": status})

    operator.start()
    names = {bucket.name for bucket in buckets}
    wait_until(lambda: names <= {request.bucket for request in proxy.seen()}, "each bucket's task to start")
    print(f"Peak: {operator.peak_memory() / MIB:.0f} MiB")
    assert operator.peak_memory() < 160 * MIB
