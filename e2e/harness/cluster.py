"""etcd and kube-apiserver on loopback. Nothing runs pods, collects garbage or finishes deleting namespaces."""

import base64
import collections
import contextlib
import json
import re
import secrets
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trustme
import urllib3

from . import CHART
from .process import Server, free_port, run, scratch, wait_until

Json = dict[str, Any]

API_VERSION = "sluice.dev/v1alpha1"
SYSTEM_NAMESPACE = "sluice-system"


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status, self.message = status, message


def http_get(url: str, pool: urllib3.PoolManager | None = None) -> tuple[int, str]:
    """The status and body, or status 0 if nothing answers."""
    try:
        response = (pool or urllib3.PoolManager()).request("GET", url, retries=False, timeout=30)
    except urllib3.exceptions.HTTPError as error:
        return 0, str(error)
    return response.status, response.data.decode()


class Etcd(Server):
    def __init__(self) -> None:
        super().__init__("etcd")
        self.url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.command = [
            *("etcd", "--data-dir=data", "--unsafe-no-fsync", f"--initial-cluster=default={peer}"),
            *(f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        ]

    def is_ready(self) -> bool:
        return http_get(f"{self.url}/health")[0] == 200


class Cluster(Server):
    """`start`, `stop` and `kill` act on the API server alone; `close` ends etcd too."""

    def __init__(self) -> None:
        super().__init__("kube-apiserver")
        self.etcd = Etcd()
        port, token, authority = free_port(), secrets.token_hex(16), trustme.CA()
        self.url = f"https://127.0.0.1:{port}"
        self._ca = authority.cert_pem.bytes()
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(self.folder / "tls.crt")
        certificate.private_key_pem.write_to_path(self.folder / "tls.key")
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.command = [
            *("kube-apiserver", f"--etcd-servers={self.etcd.url}", "--endpoint-reconciler-type=none"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
            *("--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key", "--cert-dir=."),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.0.0.0/24"),
            *("--service-account-key-file=tls.key", "--service-account-signing-key-file=tls.key"),
            "--service-account-issuer=https://kubernetes.default.svc",
            "--shutdown-watch-termination-grace-period=1s",
        ]
        self._http = urllib3.PoolManager(
            ca_cert_data=self._ca.decode(), headers={"Authorization": f"Bearer {token}"}, maxsize=8
        )
        self._resources: dict[str, Json] = {}
        self.kubeconfig = self.write_kubeconfig(token)

    def start(self) -> None:
        if not self.etcd.is_running:
            self.etcd.start()
        super().start()

    def close(self) -> None:
        self.kill()
        self.etcd.kill()

    def is_ready(self) -> bool:
        return http_get(f"{self.url}/readyz", self._http)[0] == 200

    def write_kubeconfig(self, token: str, namespace: str = "default") -> Path:
        path = scratch("kubeconfig") / "config"
        server = {"server": self.url, "certificate-authority-data": base64.b64encode(self._ca).decode()}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "e2e",
            "clusters": [{"name": "e2e", "cluster": server}],
            "users": [{"name": "e2e", "user": {"token": token}}],
            "contexts": [{"name": "e2e", "context": {"cluster": "e2e", "user": "e2e", "namespace": namespace}}],
        }
        path.write_text(json.dumps(config))
        return path

    def request(self, method: str, path: str, body: object = None, content_type: str = "application/json") -> Json:
        """Calls the API as an administrator. Far cheaper than kubectl, which matters when polling."""
        headers = {**self._http.headers, "Content-Type": content_type}
        data = None if body is None else json.dumps(body, default=str, ensure_ascii=False).encode()
        response = self._http.request(method, self.url + path, body=data, headers=headers, timeout=120)
        if response.status >= 400:
            is_json = response.headers.get("Content-Type") == "application/json"
            raise ApiError(response.status, response.json()["message"] if is_json else response.data.decode())
        return dict(response.json())

    @contextlib.contextmanager
    def stream(self, path: str) -> Iterator[Iterator[bytes]]:
        """The lines of a watch, as they come."""
        response = self._http.request("GET", self.url + path, preload_content=False, timeout=None)
        try:
            yield iter(response)
        finally:
            response.close()

    def path(self, kind: str, namespace: str, name: str = "") -> str:
        """The URL path of a kind's collection, or of one resource."""
        if kind not in self._resources:
            groups = [group["preferredVersion"]["groupVersion"] for group in self.request("GET", "/apis")["groups"]]
            # The core group comes last, so that Event means the one that kubectl shows.
            for base in [*(f"/apis/{group}" for group in groups), "/api/v1"]:
                for resource in self.request("GET", base)["resources"]:
                    if "/" not in resource["name"]:
                        self._resources[resource["kind"]] = resource | {"base": base}
        resource = self._resources[kind]
        scope = f"/namespaces/{namespace}" if resource["namespaced"] and namespace else ""
        return f"{resource['base']}{scope}/{resource['name']}" + (f"/{name}" if name else "")

    def tool(self, *command: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
        """Runs a command with KUBECONFIG set to the administrator's. `options` are those of `process.run`."""
        return run(*command, env={"KUBECONFIG": str(self.kubeconfig), **options.pop("env", {})}, **options)

    def install(self, *options: str, release: str = "sluice", namespace: str = SYSTEM_NAMESPACE) -> None:
        """Installs or upgrades the chart. A second release needs `--set=crds.install=false`.

        Each test makes a namespace of its own, so pools may be in any.
        """
        options = ("--set=poolsInAllNamespaces=true", *options)
        self.tool("helm", "upgrade", "--install", release, CHART, "-n", namespace, "--create-namespace", *options)
        self.wait_for_crds()

    def sluice_kinds(self) -> list[str]:
        crds = self.request("GET", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions")["items"]
        return [crd["spec"]["names"]["kind"] for crd in crds if API_VERSION.startswith(crd["spec"]["group"] + "/")]

    def writes(self) -> collections.Counter[str]:
        """How many writes the API server has had, by resource."""
        writes = collections.Counter[str]()
        pattern = r'apiserver_request_total{.*,resource="(\w+)".*verb="(?:PUT|POST|DELETE)".* (\d+)$'
        for line in self.tool("kubectl", "get", "--raw", "/metrics").stdout.splitlines():
            if found := re.match(pattern, line):
                writes[found[1]] += int(found[2])
        return writes

    def wait_for_crds(self) -> None:
        kinds = self.sluice_kinds()

        def served() -> bool:
            try:
                return all(self.request("GET", self.path(kind, "")) for kind in kinds)
            except (ApiError, KeyError):
                return False

        wait_until(served, "the API server to serve the CRDs")
