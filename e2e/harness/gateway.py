"""`sluice gateway` as a process, with the rights that the chart would give it, and a bucket that is switched."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import yaml

from . import CHART
from .bucket import Bucket
from .cluster import SYSTEM_NAMESPACE, Json, http_get
from .moving import accepting
from .namespace import Namespace, Resource
from .operator import TOKEN_SECONDS
from .process import free_port
from .proxy import ROUTE_BUCKET, Proxy
from .stores import MinIO, SeaweedFS, Store

# For a move whose clients keep writing. With the default, a busy machine may rightly never find a moment to switch.
PATIENT_CUTOVER = {"mode": "Gateway", "maxHold": "10s"}


@functools.cache
def _install(ns: Namespace, pool: str) -> Path:
    """Applies what the chart renders, and returns a kubeconfig with the gateway's token."""
    values = [{"name": "s3", "namespace": ns.name, "pool": pool}]
    rendered = ns.cluster.tool(
        *("helm", "template", "sluice", CHART, f"--namespace={SYSTEM_NAMESPACE}"),
        *("--show-only=templates/gateways.yaml", f"--set-json=gateways={json.dumps(values)}"),
    ).stdout
    ns.kubectl("apply", "--filename=-", stdin=rendered)
    (deployment,) = (found for found in yaml.safe_load_all(rendered) if found["kind"] == "Deployment")
    account = ns.cluster.path("ServiceAccount", ns.name, deployment["spec"]["template"]["spec"]["serviceAccountName"])
    grant = ns.cluster.request("POST", f"{account}/token", {"spec": {"expirationSeconds": TOKEN_SECONDS}})
    return ns.cluster.write_kubeconfig(grant["status"]["token"], ns.name)


class Gateway(Store):
    """One replica. To a test it is a store: `gateway.s3`, `Bucket(gateway, name)`."""

    flavor = "Gateway"

    def __init__(self, ns: Namespace, binary: Path, pool: Resource, *flags: str) -> None:
        super().__init__()
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        self.command = [binary, "gateway", "--pool", pool.name, "-n", ns.name]
        self.command = [*self.command, "--listen", f"127.0.0.1:{self.port}", "--http-address", address, *flags]
        self.env = {"KUBECONFIG": str(_install(ns, pool.name)), "XDG_STATE_HOME": str(self.folder)}

    def is_ready(self) -> bool:
        return http_get(f"{self.url}/readyz")[0] == 200

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        series = re.findall(rf"(?m)^sluice_gateway_{name}(\{{.*\}})? (\S+)$", http_get(f"{self.url}/metrics")[1])
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(value) for found, value in series if all(label in found for label in wanted))


def forget_routes(store: Store) -> None:
    routes = Bucket(store, ROUTE_BUCKET)
    if store.is_running and routes.exists():
        for key in routes.keys():  # noqa: SIM118
            routes.delete(key)
        store.s3.delete_bucket(Bucket=ROUTE_BUCKET)


class Switch:
    """Two pools, and gateways in front of the first."""

    def __init__(self, ns: Namespace, binary: Path, source: Store | Proxy, target: Store | Proxy, **pool: Any) -> None:
        self.ns, self.binary = ns, binary
        self.source, self.target = (at.store if isinstance(at, Proxy) else at for at in (source, target))
        self.old, self.new = (
            ns.pool(at, name, **self._filer(at), **pool) for at, name in [(source, "old"), (target, "new")]
        )
        self.gateways: list[Gateway] = []

    @staticmethod
    def _filer(at: Store | Proxy) -> Json:
        return {"changeLog": {"filers": [at.filer]}} if isinstance(at, SeaweedFS) else {}

    def gateway(self, *flags: str, wait: bool = True, **env: str) -> Gateway:
        self.gateways.append(gateway := Gateway(self.ns, self.binary, self.old, *flags))
        gateway.env |= env
        gateway.launch()
        if wait:
            gateway.wait_ready()
        return gateway

    def move(
        self, *buckets: Bucket, stage: str = "Cutover", accept: str = "", mode: str = "Gateway", **spec: Any
    ) -> Resource:
        spec = {"cutover": {"mode": mode}, "acceptFindings": accepting(accept)} | spec
        return self.ns.move(self.old, self.new, buckets, stage=stage, **spec)

    def close(self) -> None:
        for gateway in self.gateways:
            gateway.kill()
        for store in (self.source, self.target):
            # The operator may still be writing there.
            with contextlib.suppress(store.s3.exceptions.ClientError):
                forget_routes(store)


@pytest.fixture
def switch(
    request: pytest.FixtureRequest, bare_ns: Namespace, operator: Any, sluice: Path, minio: MinIO
) -> Iterator[Callable[..., Switch]]:
    made: list[Switch] = []

    def make(target: Store | Proxy, source: Store | Proxy = minio, **pool: Any) -> Switch:
        made.append(Switch(bare_ns, sluice, source, target, **pool))
        return made[-1]

    yield make
    operator.kill()
    for one in made:
        one.close()
        for gateway in one.gateways:
            print(gateway.log_tail(15))
            assert "panicked at" not in gateway.log()
            assert Store.root.secret_key not in gateway.log()
