"""The operator as a process, with the token, arguments and environment that its Deployment would give it."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from .cluster import SYSTEM_NAMESPACE, ApiError, Cluster, Json, http_get
from .process import Server, free_port, peak_memory
from .stores import unique

TOKEN_SECONDS = 7 * 86_400


def audit_lines(path: Path, wanted: Mapping[str, object]) -> list[Json]:
    """Intent lines are left out unless `wanted` has `audit="Intent"`."""
    *whole, _ = path.read_bytes().split(b"\n")
    lines = (line for line in map(json.loads, whole) if wanted.items() <= line.items())
    return [line for line in lines if line["audit"] != "Intent" or "audit" in wanted]


class Operator(Server):
    def __init__(
        self,
        cluster: Cluster,
        binary: Path,
        *flags: str,
        deployment: str = "sluice",
        namespace: str = SYSTEM_NAMESPACE,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Each of `flags`, written `--name=value`, replaces the Deployment's flags of that name."""
        super().__init__("operator")
        self._cluster, self._namespace, self._was_killed = cluster, namespace, False
        self.stdout_path = self.folder / "audit"
        self.pod_name = unique(deployment)
        pod = cluster.request("GET", cluster.path("Deployment", namespace, deployment))["spec"]["template"]["spec"]
        container = pod["containers"][0]
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"

        flags = (f"--http-address={address}", *flags)
        replaced = {flag.split("=")[0] for flag in flags}
        self.command = [binary, *(arg for arg in container["args"] if arg.split("=")[0] not in replaced), *flags]

        fields = {"metadata.name": self.pod_name, "metadata.namespace": namespace}
        for variable in container["env"]:
            source = variable.get("valueFrom")
            self.env[variable["name"]] = fields[source["fieldRef"]["fieldPath"]] if source else variable["value"]
        account = cluster.path("ServiceAccount", namespace, pod["serviceAccountName"])
        grant = cluster.request("POST", f"{account}/token", {"spec": {"expirationSeconds": TOKEN_SECONDS}})
        self.kubeconfig = cluster.write_kubeconfig(grant["status"]["token"], namespace)
        self.env |= {"KUBECONFIG": str(self.kubeconfig), **(env or {})}

    def kill(self) -> None:
        self._was_killed |= self.is_running
        super().kill()

    def launch(self) -> None:
        if self._was_killed:
            self._shorten_own_leases()
            self._was_killed = False
        super().launch()

    def _shorten_own_leases(self) -> None:
        """The dead process's Lease still has to run out and be taken over, but no test need wait 15 s for that."""
        leases = self._cluster.path("Lease", self._namespace)
        for lease in self._cluster.request("GET", f"{leases}?labelSelector=sluice.dev/lease=replica")["items"]:
            if lease["spec"].get("holderIdentity", "").startswith(f"{self.pod_name}_"):
                path, patch = f"{leases}/{lease['metadata']['name']}", {"spec": {"leaseDurationSeconds": 1}}
                # Another replica may have removed it meanwhile.
                with contextlib.suppress(ApiError):
                    self._cluster.request("PATCH", path, patch, "application/merge-patch+json")

    def get(self, path: str) -> tuple[int, str]:
        return http_get(self.url + path)

    def is_ready(self) -> bool:
        return self.get("/readyz")[0] == 200

    def audit(self, **wanted: object) -> list[Json]:
        """The audit lines so far, across restarts, that have these fields: `audit(audit="AddMarker", key="a")`."""
        return audit_lines(self.stdout_path, wanted)

    def peak_memory(self) -> int:
        return peak_memory(self.pid)
