"""pytest fixtures. Each starts on first use.

A pytest worker runs one test at a time and has a cluster and stores of its own. Each test gets a new operator.
"""

import os
import ssl
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pytest

from . import build
from .ceph import Ceph
from .cluster import SYSTEM_NAMESPACE, Cluster
from .commands import Commands
from .executor import Executor
from .garage import Garage
from .namespace import Namespace
from .operator import Operator
from .process import Server
from .production import ProductionMinIO
from .proxy import Proxy
from .standalone import Standalone
from .stores import MinIO, SeaweedFS, Store, User

S = TypeVar("S", bound=Server)

# What a failed test's report shows, by section title.
EVIDENCE = pytest.StashKey[dict[str, Callable[[], str]]]()
# The files that have tests of a minute or more. They run first, so that no worker is left alone with one at the end.
LONG = (
    "test_outages",
    "test_change_log",
    "test_expiry_cases",
    "test_move_",
    "test_other_",
    "test_replicas",
    "test_standalone",
    "test_switch",
    "test_upgrade",
)


def pytest_configure() -> None:
    if "SLUICE_BIN" not in os.environ:
        raise pytest.UsageError("run the tests through `e2e/run test`, which builds the binary and installs the tools")
    build.isolate()
    # The stores and the API server are Go programs. Collecting garbage less often trades spare memory for CPU.
    os.environ.setdefault("GOGC", "400")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> Generator[None, None, None]:
    for item in items:
        cases = [case for mark in item.iter_markers("slow_cases") for case in mark.args]
        if any(item.name.endswith(f"[{case}]") for case in cases):
            item.add_marker(pytest.mark.slow)
    yield
    items.sort(key=lambda item: not item.path.name.startswith(LONG))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and report.when == "call":
        for title, gather in item.stash.get(EVIDENCE, {}).items():
            try:
                report.sections.append((title, gather()))
            except Exception as error:
                report.sections.append((title, f"not available: {error}"))
    return report


def _show_on_failure(request: pytest.FixtureRequest, title: str, gather: Callable[[], str]) -> None:
    request.node.stash.setdefault(EVIDENCE, {})[title] = gather


def _started(request: pytest.FixtureRequest, server: S) -> S:
    request.addfinalizer(server.close)
    server.start()
    return server


@pytest.fixture(scope="session")
def sluice() -> Path:
    return Path(os.environ["SLUICE_BIN"])


@pytest.fixture
def cli(sluice: Path) -> Commands:
    return Commands(sluice)


@pytest.fixture(scope="session")
def minio(request: pytest.FixtureRequest) -> MinIO:
    return _started(request, MinIO())


@pytest.fixture(scope="session")
def minio2(request: pytest.FixtureRequest) -> MinIO:
    return _started(request, MinIO())


@pytest.fixture(scope="session")
def production(request: pytest.FixtureRequest) -> ProductionMinIO:
    return _started(request, ProductionMinIO())


@pytest.fixture(scope="session")
def seaweedfs(request: pytest.FixtureRequest) -> SeaweedFS:
    return _started(request, SeaweedFS())


@pytest.fixture(scope="session")
def ceph(request: pytest.FixtureRequest) -> Ceph:
    return _started(request, Ceph())


@pytest.fixture(scope="session")
def garage(request: pytest.FixtureRequest) -> Garage:
    return _started(request, Garage())


@pytest.fixture(params=["minio", "seaweedfs"])
def store(request: pytest.FixtureRequest) -> Store:
    found: Store = request.getfixturevalue(request.param)
    return found


@pytest.fixture
def start_store(request: pytest.FixtureRequest) -> Callable[[Store], Store]:
    return lambda store: _started(request, store)


@pytest.fixture
def start_proxy(request: pytest.FixtureRequest) -> Callable[..., Proxy]:
    def start(store: Store, tls: ssl.SSLContext | None = None) -> Proxy:
        proxy = Proxy(store, tls)
        request.addfinalizer(proxy.close)

        def last_requests() -> str:
            return "\n".join(f"{r.status} {r.op} {r.bucket} {r.keys[:3]} {r.query}" for r in proxy.requests[-20:])

        _show_on_failure(request, f"last requests through {proxy.endpoint}", last_requests)
        return proxy

    return start


@pytest.fixture
def empty_cluster(request: pytest.FixtureRequest) -> Cluster:
    return _started(request, Cluster())


@pytest.fixture(scope="session")
def cluster(request: pytest.FixtureRequest) -> Cluster:
    cluster = _started(request, Cluster())
    cluster.install()
    return cluster


@pytest.fixture
def new_namespace(request: pytest.FixtureRequest, cluster: Cluster) -> Iterator[Callable[[], Namespace]]:
    made: list[Namespace] = []

    def make() -> Namespace:
        made.append(Namespace(cluster))
        _show_on_failure(request, f"resources in {made[-1].name}", made[-1].describe)
        return made[-1]

    yield make
    # The next test's operator watches the whole cluster, and must find no work left in it.
    if not cluster.is_running:
        cluster.start()
    for kind in cluster.sluice_kinds():
        for namespace in made:
            cluster.request("DELETE", cluster.path(kind, namespace.name))
    cluster.request("DELETE", cluster.path("Lease", SYSTEM_NAMESPACE))


@pytest.fixture
def bare_ns(new_namespace: Callable[[], Namespace]) -> Namespace:
    return new_namespace()


@pytest.fixture
def start_operator(
    request: pytest.FixtureRequest, cluster: Cluster, sluice: Path, new_namespace: object
) -> Iterator[Callable[..., Operator]]:
    """Depends on `new_namespace` so that operators end before the clean-up starts."""
    started: list[Operator] = []

    def start(*flags: str, **options: Any) -> Operator:
        operator = Operator(cluster, options.pop("binary", sluice), *flags, **options)
        started.append(operator)
        _show_on_failure(request, f"log of {operator.pod_name}", operator.log_tail)
        operator.start()
        return operator

    api_server = cluster.pid
    yield start
    for operator in started:
        operator.kill()
    signs = ["panicked at", Store.root.secret_key]
    # An API server that has just restarted refuses everyone until it has read its roles.
    if cluster.is_running and cluster.pid == api_server:
        signs.append("is forbidden: User")
    for operator in started:
        for sign in signs:
            lines = [line for line in operator.log().splitlines() if sign in line]
            assert not lines, f"the operator logged {sign!r}: {lines[0]}"


@pytest.fixture
def start_executor(request: pytest.FixtureRequest, bare_ns: Namespace, sluice: Path) -> Callable[..., Executor]:
    def start(pool: str, user: User = Store.root, audit: Path | None = None) -> Executor:
        executor = Executor(bare_ns, sluice, pool, user)
        executor.stdout_path = audit or executor.stdout_path
        request.addfinalizer(executor.kill)
        _show_on_failure(request, f"log of the executor of {pool}", executor.log_tail)
        executor.start()
        return executor

    return start


@pytest.fixture
def new_standalone(request: pytest.FixtureRequest, sluice: Path) -> Iterator[Callable[[], Standalone]]:
    made: list[Standalone] = []

    def make() -> Standalone:
        made.append(Standalone(sluice))
        _show_on_failure(request, f"messages of sluice with {made[-1].state_dir}", made[-1].log_tail)
        return made[-1]

    yield make
    for process in made:
        process.kill()
    for process in made:
        assert [sign for sign in ("panicked at", Store.root.secret_key) if sign in process.all_text()] == []


@pytest.fixture
def standalone(new_standalone: Callable[[], Standalone]) -> Standalone:
    return new_standalone()


@pytest.fixture
def operator(start_operator: Callable[..., Operator]) -> Operator:
    return start_operator()


@pytest.fixture
def ns(bare_ns: Namespace, operator: Operator) -> Namespace:
    return bare_ns
