"""`sluice executor` as a process, with the rights, arguments and mounted Secrets that the chart would give it."""

import json
import socket
from collections.abc import Callable
from pathlib import Path

import trustme
import yaml

from . import CHART
from .cluster import Json
from .namespace import Namespace, Resource
from .operator import TOKEN_SECONDS
from .process import Server, free_port, run
from .proxy import Proxy
from .stores import Store, User, unique

METHOD = "s3_lifecycle_pb.SeaweedS3LifecycleInternal/LifecycleDelete"


def tls_files(authority: trustme.CA) -> dict[str, str]:
    """A new certificate for loopback, as the entries of a TLS Secret."""
    leaf = authority.issue_cert("127.0.0.1")
    blobs = {"tls.crt": leaf.cert_chain_pems[0], "tls.key": leaf.private_key_pem, "ca.crt": authority.cert_pem}
    return {name: blob.bytes().decode() for name, blob in blobs.items()}


class Executor(Server):
    def __init__(self, ns: Namespace, binary: Path, pool: str, user: User = Store.root) -> None:
        super().__init__("executor")
        self.stdout_path = self.folder / "audit"
        self.port, self.authority = free_port(), trustme.CA()
        self.address = f"127.0.0.1:{self.port}"
        self.mount("credentials", user.variables())
        self.mount("tls", tls_files(self.authority))
        self.mount("client", client := tls_files(self.authority))
        # For a StoragePool's `executor`.
        self.spec = {"address": f"https://{self.address}", "tlsSecretRef": ns.secret(unique("client"), client).ref}

        values = [{"name": unique("e"), "pool": pool, "credentialsSecret": "keys", "tlsSecret": "server"}]
        rendered = ns.cluster.tool(
            *("helm", "template", "sluice", CHART, f"--namespace={ns.name}"),
            *("--show-only=templates/executors.yaml", f"--set-json=executors={json.dumps(values)}"),
        ).stdout
        ns.kubectl("apply", "--filename=-", stdin=rendered)
        (deployment,) = (found for found in yaml.safe_load_all(rendered) if found["kind"] == "Deployment")
        pod = deployment["spec"]["template"]["spec"]
        args = [arg.replace("/etc/sluice", str(self.folder)) for arg in pod["containers"][0]["args"]]
        self.command = [binary, *(arg.replace("0.0.0.0:9443", self.address) for arg in args)]
        account = ns.cluster.path("ServiceAccount", ns.name, pod["serviceAccountName"])
        grant = ns.cluster.request("POST", f"{account}/token", {"spec": {"expirationSeconds": TOKEN_SECONDS}})
        self.env = {"KUBECONFIG": str(ns.cluster.write_kubeconfig(grant["status"]["token"], ns.name))}

    def mount(self, name: str, files: dict[str, str]) -> None:
        (self.folder / name).mkdir(exist_ok=True)
        for file, text in files.items():
            (self.folder / name / file).write_text(text)

    def is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def grpcurl(self, *args: str, request: Json | None = None, certificate: bool = True) -> str:
        """What grpcurl prints, errors included."""
        client = self.folder / "client"
        flags = [f"-cacert={client}/ca.crt", "-connect-timeout=10", "-emit-defaults"]
        flags += [f"-cert={client}/tls.crt", f"-key={client}/tls.key"] if certificate else []
        flags += [] if request is None else ["-d=@"]
        done = run("grpcurl", *flags, self.address, *args, stdin=json.dumps(request), check=False)
        return done.stdout + done.stderr

    def delete(self, request: Json) -> tuple[str, str]:
        """The outcome and its reason."""
        answer = json.loads(self.grpcurl(METHOD, request=request))
        return answer["outcome"], answer["reason"]


class ExecutorNamespace(Namespace):
    """Gives each pool an executor. Only that holds the keys that the test asked for; the pool's only read."""

    def __init__(self, plain: Namespace, start: Callable[[str, User], Executor]) -> None:
        super().__init__(plain.cluster, plain.name)
        self._start = start

    def pool(self, at: Store | Proxy, name: str | None = None, user: User = Store.root, **spec: object) -> Resource:
        name, store = name or unique("pool"), at.store if isinstance(at, Proxy) else at
        return super().pool(at, name, store.reader, executor=self._start(name, user).spec, **spec)
