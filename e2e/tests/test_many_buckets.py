"""Many buckets that start at once take turns, in bounded memory."""

import pytest

from harness.bucket import in_parallel
from harness.namespace import PAST, rule
from harness.process import stays
from harness.proxy import LISTINGS

# Of one pool, or one pair of pools.
TURNS = 8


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
