"""What a bucket costs apart from its objects: the round trips of one, and the time of many beside rclone's."""

import contextlib
import math
import time
from pathlib import Path

from ..bucket import Bucket, in_parallel
from ..cluster import Cluster
from ..namespace import Namespace
from ..operator import Operator
from ..proxy import Proxy, Request
from ..stores import MinIO
from .contenders import RCLONE_SMALL, Course, reach, run_peer
from .data import KIB, Data
from .distance import Distance
from .meter import Counting, CountingMinIO, cpu_seconds, metered

BUCKETS, DATA, DELAY = 200, Data(10, 4 * KIB), 0.02
MOST_ROUND_TRIPS = 20


def _in_a_row(requests: list[Request]) -> list[Request]:
    """The longest chain of requests of which each begins after the one before has ended."""
    chain: list[Request] = []
    for request in sorted(requests, key=lambda request: request.ended or math.inf):
        if not chain or request.time >= (chain[-1].ended or math.inf):
            chain.append(request)
    return chain


def _round_trips(cluster: Cluster, binary: Path) -> int:
    with MinIO() as old, MinIO() as new, Operator(cluster, binary), contextlib.ExitStack() as stack:
        ns, bucket = Namespace(cluster), old.bucket(versioned=True)
        DATA.fill(bucket)
        proxies = [stack.enter_context(contextlib.closing(Proxy(store))) for store in (old, new)]
        pools = [ns.pool(proxy) for proxy in proxies]
        for pool, proxy in zip(pools, proxies, strict=True):
            pool.wait_condition("Ready")
            proxy.on().delay(0.1)
        began = time.monotonic()
        reach(ns.move(pools[0], pools[1], [bucket], stage="Copy"), "InSync")
        requests = [request for proxy in proxies for request in proxy.requests if request.time > began]
        ns.kubectl("delete", "pooldecommissions,storagepools", "--all")
    chain = _in_a_row(requests)
    print(
        f"One bucket: {len(requests)} requests, {len(chain)} in a row:", *(request.op for request in chain), flush=True
    )
    return len(chain)


def _cluster_cpu(cluster: Cluster) -> float:
    return cpu_seconds(cluster.pid) + cpu_seconds(cluster.etcd.pid)


def _seconds(cluster: Cluster, binary: Path, tool: str) -> float:
    with CountingMinIO() as old, CountingMinIO() as new, contextlib.ExitStack() as stack:
        stores: list[Counting] = [old, new]
        ns, buckets = Namespace(cluster), in_parallel(lambda _: old.bucket(versioned=True), range(BUCKETS))
        in_parallel(DATA.fill, buckets)
        ends = [stack.enter_context(Distance(store, DELAY)).endpoint for store in stores]
        operator = stack.enter_context(Operator(cluster, binary))
        pools = [ns.pool(store, endpoint=end) for store, end in zip(stores, ends, strict=True)]
        for pool in pools:
            pool.wait_condition("Ready")
        before = _cluster_cpu(cluster)
        with metered(stores) as cost:
            if tool == "Sluice":
                reach(ns.move(pools[0], pools[1], buckets, stage="Copy"), "InSync")
                cost.client_cpu = cpu_seconds(operator.pid)
            else:
                words = ["rclone", "copy", *RCLONE_SMALL.replace("--s3-no-check-bucket", "").split(), "old:", "new:"]
                run_peer(Course(cluster, binary, stores, ends, buckets[0], buckets[0], DATA), words, cost)
        cluster_cpu = _cluster_cpu(cluster) - before
        in_parallel(lambda bucket: DATA.check(Bucket(new, bucket.name)), buckets)
        ns.kubectl("delete", "pooldecommissions,storagepools", "--all")
    cpu = f"client {cost.client_cpu:.1f}, stores {cost.server_cpu:.1f}, API server and etcd {cluster_cpu:.1f}"
    each = cost.requests.total() / BUCKETS
    print(f"{tool}: {cost.seconds:.1f} s, {each:.0f} requests for each bucket; CPU of {cpu}", flush=True)
    return cost.seconds


def measure(binary: Path) -> bool:
    print(f"\nCopy {BUCKETS} buckets of {DATA.versions} objects, with {DELAY * 1000:.0f} ms added to each request")
    with Cluster() as cluster:
        cluster.install()
        round_trips = _round_trips(cluster, binary)
        ours, theirs = (_seconds(cluster, binary, tool) for tool in ("Sluice", "rclone"))
    return round_trips <= MOST_ROUND_TRIPS and ours <= theirs
