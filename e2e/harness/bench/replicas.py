"""How much sooner several replicas copy buckets than one does, when requests are slow and each replica is capped."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from ..bucket import Bucket
from ..cluster import Cluster
from ..namespace import Namespace
from ..operator import Operator
from .contenders import reach
from .data import KIB, MIB, Data
from .distance import Distance
from .meter import CountingMinIO


@dataclass(frozen=True)
class Scaling:
    buckets: int
    data: Data
    delay: float
    # Requests at once, for each replica and pool.
    concurrency: int
    replicas: int
    target: float

    def _copy(self, binary: Path, replicas: int) -> float:
        with Cluster() as cluster, CountingMinIO() as old, CountingMinIO() as new, contextlib.ExitStack() as stack:
            cluster.install()
            buckets, ns = [old.bucket(versioned=True) for _ in range(self.buckets)], Namespace(cluster)
            for bucket in buckets:
                self.data.fill(bucket)
            operators = [stack.enter_context(Operator(cluster, binary)) for _ in range(replicas)]
            limits = {"concurrency": self.concurrency * replicas}
            pools = [
                ns.pool(store, endpoint=stack.enter_context(Distance(store, self.delay)).endpoint, limits=limits)
                for store in (old, new)
            ]
            for pool in pools:
                pool.wait_condition("Ready")
            start = time.monotonic()
            reach(ns.move(pools[0], pools[1], buckets, stage="Copy"), "InSync")
            seconds, peak = time.monotonic() - start, max(operator.peak_memory() for operator in operators) / MIB
            for bucket in buckets:
                self.data.check(Bucket(new, bucket.name))
        work = f"{self.buckets} buckets of {self.data.versions} objects"
        print(f"{replicas} replicas: {work} in {seconds:.1f} s, with at most {peak:.0f} MiB each", flush=True)
        return seconds

    def measure(self, binary: Path) -> bool:
        ratio = self._copy(binary, 1) / self._copy(binary, self.replicas)
        print(f"{self.replicas} replicas over one: {ratio:.2f} (target {self.target})")
        return ratio >= self.target


# All replicas together copy at most 240 and 640 objects a second, which leaves two cores half idle.
# More replicas do not shorten the round trips that start and end a bucket.
MANY_BUCKETS = Scaling(buckets=12, data=Data(2500, 4 * KIB), delay=0.4, concurrency=32, replicas=3, target=2.5)
ONE_BUCKET = Scaling(buckets=1, data=Data(48_000, 4 * KIB), delay=0.1, concurrency=16, replicas=4, target=3.2)
