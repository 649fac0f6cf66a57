"""What one run costs: wall time, CPU on both sides, the client's peak memory, and the requests that stores count."""

import contextlib
import os
import re
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..ceph import Ceph
from ..cluster import http_get
from ..garage import Garage
from ..process import free_port
from ..stores import MinIO, SeaweedFS


class CountingMinIO(MinIO):
    def __init__(self, scanner: str = "slowest") -> None:
        super().__init__(MINIO_PROMETHEUS_AUTH_TYPE="public", MINIO_SCANNER_SPEED=scanner)

    def requests(self) -> Counter[str]:
        page = http_get(f"{self.endpoint}/minio/metrics/v3/api/requests")[1]
        return _counts(r'^minio_api_requests_total\{name="(\w+)".*\} (\S+)$', page)


class CountingSeaweedFS(SeaweedFS):
    def __init__(self) -> None:
        self._metrics = free_port()
        super().__init__(f"-metricsPort={self._metrics}", "-metricsIp=127.0.0.1")

    def requests(self) -> Counter[str]:
        page = http_get(f"http://127.0.0.1:{self._metrics}/metrics")[1]
        return _counts(r'^SeaweedFS_s3_request_total\{.*type="(\w+)".*\} (\S+)$', page)


class UncountedCeph(Ceph):
    def requests(self) -> Counter[str]:
        return Counter()


class UncountedGarage(Garage):
    def requests(self) -> Counter[str]:
        return Counter()


Counting = CountingMinIO | CountingSeaweedFS | UncountedCeph | UncountedGarage


def _counts(pattern: str, page: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for name, value in re.findall(pattern, page, re.MULTILINE):
        counts[name] += int(float(value))
    return counts


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@dataclass
class Cost:
    seconds: float = 0
    client_cpu: float = 0
    server_cpu: float = 0
    peak_mib: float = 0
    requests: Counter[str] = field(default_factory=Counter)


@contextlib.contextmanager
def metered(stores: Sequence[Counting]) -> Iterator[Cost]:
    """The caller fills in the client's share."""

    def requests() -> Counter[str]:
        return sum((store.requests() for store in stores), Counter())

    def cpu() -> float:
        return sum(cpu_seconds(store.pid) for store in stores)

    # Writing back what was prepared is no part of the run.
    os.sync()
    cost, counted, spent, start = Cost(), requests(), cpu(), time.monotonic()
    yield cost
    cost.seconds, cost.server_cpu, cost.requests = time.monotonic() - start, cpu() - spent, requests() - counted


def median(costs: Sequence[Cost]) -> Cost:
    """Each figure's own median, and the requests of the run with the middle time."""
    middle = sorted(costs, key=lambda cost: cost.seconds)[len(costs) // 2]
    names = ("seconds", "client_cpu", "server_cpu", "peak_mib")
    figures = {name: statistics.median(getattr(cost, name) for cost in costs) for name in names}
    return Cost(**figures, requests=middle.requests)
