"""More of SeaweedFS, for the change log: a second filer, and mutual TLS between its parts."""

import json
import shlex

import trustme

from .executor import tls_files
from .process import free_port, remove_at_exit, run
from .stores import SeaweedFS, Store


class SecondFiler(Store):
    """A filer and S3 gateway that join `first`. It has a metadata store and a log of its own."""

    flavor = "SeaweedFS"

    def __init__(self, first: SeaweedFS) -> None:
        super().__init__()
        http, grpc, s3_grpc = free_port(), free_port(), free_port()
        self.filer = f"127.0.0.1:{grpc}"
        for port in (http, grpc, s3_grpc, self.port):
            remove_at_exit(f"/tmp/seaweedfs-*-{port}.sock")
        master = f"127.0.0.1:{first.ports['master.port']}.{first.ports['master.port.grpc']}"
        filer = [
            *("weed", "filer", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-port={http}", f"-port.grpc={grpc}"),
            *(f"-master={master}", f"-defaultStoreDir={self.folder}", "-localSocket=filer.sock"),
        ]
        # `weed filer -s3` never gets its gateway up with these ports, so the gateway is a process of its own.
        gateway = [
            *("weed", "s3", "-ip.bind=127.0.0.1", f"-port={self.port}", f"-port.grpc={s3_grpc}", "-port.iceberg=0"),
            *(f"-filer=127.0.0.1:{http}.{grpc}", "-localSocket=s3.sock", f"-config={first.folder}/s3.json"),
        ]
        self.command = ["sh", "-c", f"{shlex.join(filer)} & exec {shlex.join(gateway)}"]


def require_tls(store: SeaweedFS) -> dict[str, str]:
    """Makes a store that has not started ask for client certificates on gRPC. Returns a client's files."""
    authority = trustme.CA()
    for name, text in tls_files(authority).items():
        (store.folder / name).write_text(text)
    pair = f'cert = "{store.folder}/tls.crt"\nkey = "{store.folder}/tls.key"\n'
    parts = "".join(f"[grpc.{part}]\n{pair}" for part in ("master", "volume", "filer", "s3", "client"))
    (store.folder / "security.toml").write_text(f'[grpc]\nca = "{store.folder}/ca.crt"\n{parts}')
    return tls_files(authority)


def logged_events(filer: str, bucket: str) -> str:
    """All that a filer's log holds about a bucket, as grpcurl prints it."""
    request = json.dumps({"client_name": "e2e", "path_prefix": f"/buckets/{bucket}/", "since_ns": 1})
    method = "filer_pb.SeaweedFiler/SubscribeLocalMetadata"
    answer = run("grpcurl", "-plaintext", "-max-time=5", f"-d={request}", filer, method, check=False)
    assert not answer.returncode or "DeadlineExceeded" in answer.stderr, answer.stderr
    return answer.stdout


def signature(filer: str) -> int:
    """The number that names a filer's log."""
    answer = run("grpcurl", "-plaintext", filer, "filer_pb.SeaweedFiler/GetFilerConfiguration")
    return int(json.loads(answer.stdout)["signature"])
