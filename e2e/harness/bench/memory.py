"""The operator's peak memory over a whole drain, from MinIO to MinIO."""

import random
import time
from collections.abc import Callable
from pathlib import Path

from ..bucket import Bucket
from ..cluster import Cluster
from ..namespace import Namespace
from ..operator import Operator
from ..process import scratch
from .contenders import reach
from .data import KIB, MIB, Data
from .meter import CountingMinIO

LARGE_MIB = 2048


def _large_in_one_put(bucket: Bucket) -> None:
    path = scratch("large") / "object"
    with path.open("w+b") as file:
        for number in range(LARGE_MIB):
            file.write(random.Random(number).randbytes(MIB))
        file.seek(0)
        bucket.s3.put_object(Bucket=bucket.name, Key="large", Body=file)
    path.unlink()


def _large_in_parts(bucket: Bucket) -> None:
    """16 MiB is the largest part that the operator holds whole."""
    bucket.put_multipart("large", [random.Random(0).randbytes(16 * MIB)] * (LARGE_MIB // 16))


def _contents(bucket: Bucket) -> dict[str, list[str]]:
    """Each version's ETag, which the store computes from its bytes."""
    return {key: [entry.etag for entry in entries] for key, entries in bucket.histories().items()}


CASES: list[tuple[str, Callable[[Bucket], None], int]] = [
    ("10,000 objects of 4 KiB", Data(10_000, 4 * KIB).fill, 64),
    ("100,000 objects of 4 KiB", Data(100_000, 4 * KIB).fill, 64),
    ("2 GiB in one PUT", _large_in_one_put, 128),
    ("2 GiB in 16 MiB parts", _large_in_parts, 128),
]


def measure(binary: Path) -> bool:
    reached = True
    with Cluster() as cluster:
        cluster.install()
        for name, fill, limit in CASES:
            with CountingMinIO() as old, CountingMinIO() as new, Operator(cluster, binary) as operator:
                source, ns = old.bucket(versioned=True), Namespace(cluster)
                fill(source)
                written, start = _contents(source), time.monotonic()
                reach(ns.move(ns.pool(old), ns.pool(new), [source], stage="Drain", settleTime="0s"), "Complete")
                seconds, peak = time.monotonic() - start, operator.peak_memory() / MIB
                assert (source.keys(), _contents(Bucket(new, source.name))) == ([], written)
                ns.kubectl("delete", "pooldecommissions,storagepools", "--all")
            print(f"{name}: peak {peak:.0f} MiB (limit {limit}), {seconds:.0f} s", flush=True)
            reached &= peak < limit
    return reached
