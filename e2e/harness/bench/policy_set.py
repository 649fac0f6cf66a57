"""How soon 1,000 buckets under one set are Ready, in how much memory, and how soon one more joins."""

import time
from pathlib import Path

from ..bucket import in_parallel
from ..cluster import Cluster
from ..namespace import Namespace, condition_of, rule
from ..operator import Operator
from ..stores import MinIO
from .data import MIB

BUCKETS = 1000
TARGET_SECONDS = 120
TARGET_MIB = 256
TARGET_JOIN_SECONDS = 60


def measure(binary: Path) -> bool:
    with Cluster() as cluster, MinIO() as store:

        def add_bucket(_: int) -> None:
            bucket = store.bucket(versioned=True)
            bucket.put("object")
            store.s3.put_bucket_tagging(Bucket=bucket.name, Tagging={"TagSet": [{"Key": "team", "Value": "a"}]})

        cluster.install()
        ns = Namespace(cluster)
        in_parallel(add_bucket, range(BUCKETS))
        with Operator(cluster, binary) as operator:
            pool = ns.pool(store)
            pool.wait_condition("Ready")
            start = time.monotonic()
            owner = ns.policy_set(pool, {"tags": {"team": "a"}}, rule(expiration={"days": 30}))

            def seconds_until_ready(count: int) -> float:
                owner.wait(
                    lambda it: (
                        it["readyPolicies"] == count and condition_of({"status": it}, "Ready")["status"] == "True"
                    ),
                    f"{count} policies to be Ready",
                    10 * TARGET_SECONDS,
                )
                return time.monotonic() - start

            seconds, start = seconds_until_ready(BUCKETS), time.monotonic()
            add_bucket(BUCKETS)
            joined, peak = seconds_until_ready(BUCKETS + 1), operator.peak_memory() / MIB
    print(f"{BUCKETS} buckets under one set Ready in {seconds:.0f} s (target {TARGET_SECONDS})")
    print(f"One more Ready in {joined:.0f} s (target {TARGET_JOIN_SECONDS})")
    print(f"Peak {peak:.0f} MiB (target {TARGET_MIB})", flush=True)
    return seconds <= TARGET_SECONDS and joined <= TARGET_JOIN_SECONDS and peak <= TARGET_MIB
