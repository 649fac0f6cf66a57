"""What all stores on loopback have in common, and MinIO and SeaweedFS with their users."""

import functools
import json
import os
import secrets
import signal
from dataclasses import dataclass
from typing import Any, Literal

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from .bucket import Bucket
from .process import Server, free_port, remove_at_exit, run, wait_until

Rights = Literal["all", "no-delete", "read"]
PROBE_BUCKET = "ready-probe"
# MinIO takes no policy that names admin:InspectData alone.
INSPECT = {"Effect": "Allow", "Action": ["admin:*"]}
SEAWEEDFS_ALL = ["Admin", "Read", "Write", "List", "Tagging"]


@dataclass(frozen=True)
class User:
    access_key: str
    secret_key: str

    def variables(self, prefix: str = "AWS") -> dict[str, str]:
        """Its keys, as an environment or a Secret names them."""
        return {f"{prefix}_ACCESS_KEY_ID": self.access_key, f"{prefix}_SECRET_ACCESS_KEY": self.secret_key}


def unique(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(4)}"


def s3_client(endpoint: str, user: User, ca_file: str | None = None) -> Any:
    config = Config(
        s3={"addressing_style": "path"},
        signature_version="s3v4",
        # A resent PUT or DELETE would add a version that the test did not ask for.
        retries={"total_max_attempts": 1},
        read_timeout=120,
        max_pool_connections=16,
        # SeaweedFS stores the `aws-chunked` encoding that default checksums bring.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    keys = {"aws_access_key_id": user.access_key, "aws_secret_access_key": user.secret_key}
    return boto3.client("s3", "us-east-1", endpoint_url=endpoint, config=config, verify=ca_file, **keys)


def _policy(*statements: dict[str, Any]) -> str:
    return json.dumps({"Version": "2012-10-17", "Statement": statements})


def _deny_deletes(*buckets: str) -> dict[str, Any]:
    actions = ["s3:DeleteObject", "s3:DeleteObjectVersion", "s3:AbortMultipartUpload"]
    return {"Effect": "Deny", "Action": actions, "Resource": [f"arn:aws:s3:::{bucket}/*" for bucket in buckets]}


class Store(Server):
    flavor: str
    probe_buckets: tuple[str, ...] = (PROBE_BUCKET,)
    # In the only form that Garage takes.
    root = User("GK" + "5" * 24, "5ec2e7" * 10 + "5ec2")
    # The authority that signed its certificate, if it has one.
    ca_file: str | None = None

    def __init__(self) -> None:
        super().__init__(self.flavor.lower())
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.mc_host = f"http://{self.root.access_key}:{self.root.secret_key}@127.0.0.1:{self.port}"

    @functools.cached_property
    def s3(self) -> Any:
        """A boto3 client with the root user's keys."""
        return s3_client(self.endpoint, self.root, self.ca_file)

    def is_ready(self) -> bool:
        """Stores answer health checks before they can take a write."""
        try:
            for name in self.probe_buckets:
                if not Bucket(self, name).exists():
                    self.s3.create_bucket(Bucket=name)
                self.s3.put_object(Bucket=name, Key="probe", Body=b"x")
        except (BotoCoreError, ClientError):
            return False
        return True

    def bucket(self, name: str | None = None, *, versioned: bool = False, lock: bool = False) -> Bucket:
        """Creates a bucket. `Bucket(store, name)` names one without creating it."""
        bucket = Bucket(self, name or unique("b"))
        self.s3.create_bucket(Bucket=bucket.name, **({"ObjectLockEnabledForBucket": True} if lock else {}))
        if versioned and not lock:
            bucket.set_versioning("Enabled")
        return bucket

    def presign(self, operation: str, bucket: str, key: str) -> str:
        return str(self.s3.generate_presigned_url(operation, {"Bucket": bucket, "Key": key}, ExpiresIn=86_400))

    def mc(self, *args: str, stdin: str = "", **aliases: "Store") -> str:
        """Runs `mc`, where the alias `store` is this store and each keyword names another."""
        env = {f"MC_HOST_{alias}": store.mc_host for alias, store in {"store": self, **aliases}.items()}
        env |= {"SSL_CERT_FILE": self.ca_file} if self.ca_file else {}
        return run("mc", "--no-color", *args, env=env, stdin=stdin).stdout

    def user(self, rights: Rights, *buckets: Bucket) -> User:
        user = User(unique("user"), secrets.token_hex(16))
        self.grant(user, rights, *buckets)
        return user

    @functools.cached_property
    def reader(self) -> User:
        """A read-only user that tests share, since a new one takes MinIO a second of CPU. Grant it nothing."""
        return self.user("read")

    def grant(self, user: User, rights: Rights, *buckets: Bucket) -> None:
        """Creates a user or replaces its rights, and returns when the store enforces them.

        `no-delete` is `all`, less the right to delete in `buckets`.
        """
        assert bool(buckets) == (rights == "no-delete"), "name buckets for no-delete, and for it alone"
        protected = [*(bucket.name for bucket in buckets), PROBE_BUCKET] if buckets else []
        self._configure(user, rights == "read", protected)
        client = s3_client(self.endpoint, user, self.ca_file)

        def allowed(operation: str, key: str) -> bool:
            try:
                getattr(client, operation)(Bucket=PROBE_BUCKET, Key=key)
            except ClientError:
                return False
            return True

        def enforced() -> list[bool]:
            return [allowed("head_object", "probe"), allowed("put_object", "try"), allowed("delete_object", "try")]

        wanted = [True, rights != "read", rights == "all"]
        wait_until(lambda: enforced() == wanted, f"{self.name} to enforce {rights!r}", explain=enforced)

    def _configure(self, user: User, read_only: bool, protected: list[str]) -> None:
        raise NotImplementedError


class MinIO(Store):
    flavor = "MinIO"

    def __init__(self, **env: str) -> None:
        super().__init__()
        self.command = ["minio", "server", "--address", f"127.0.0.1:{self.port}", "--certs-dir", "certs", "data"]
        self.env = {
            "MINIO_ROOT_USER": self.root.access_key,
            "MINIO_ROOT_PASSWORD": self.root.secret_key,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            # Lets the data folder share a disk with the system.
            "MINIO_CI_CD": "on",
            **env,
        }
        self._users: set[User] = set()

    def user_denied(self, bucket: Bucket, prefix: str, *actions: str, inspects: bool = True) -> User:
        """A user who may do everything but these actions under one prefix."""
        user = User(unique("user"), secrets.token_hex(16))
        deny = {"Effect": "Deny", "Action": actions, "Resource": [f"arn:aws:s3:::{bucket.name}/{prefix}*"]}
        self._set_policy(user, ["s3:*"], deny, *([INSPECT] if inspects else []))
        return user

    def _configure(self, user: User, read_only: bool, protected: list[str]) -> None:
        actions = ["s3:Get*", "s3:List*"] if read_only else ["s3:*"]
        self._set_policy(user, actions, INSPECT, *([_deny_deletes(*protected)] if protected else []))

    def _set_policy(self, user: User, actions: list[str], *statements: dict[str, Any]) -> None:
        path = self.folder / "policy.json"
        path.write_text(_policy({"Effect": "Allow", "Action": actions, "Resource": ["arn:aws:s3:::*"]}, *statements))
        self.mc("admin", "policy", "create", "store", user.access_key, str(path))
        if user not in self._users:
            self.mc("admin", "user", "add", "store", user.access_key, user.secret_key)
            self.mc("admin", "policy", "attach", "store", user.access_key, "--user", user.access_key)
            self._users.add(user)


class SeaweedFS(Store):
    flavor = "SeaweedFS"
    # In its first 15 s it grows one volume only, and a write to a second bucket waits or fails.
    probe_buckets = (PROBE_BUCKET, f"{PROBE_BUCKET}-2")

    def __init__(self, *flags: str) -> None:
        super().__init__()
        names = ["master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc"]
        self.ports = {name: free_port() for name in [*names, "s3.port.grpc"]} | {"s3.port": self.port}
        self.filer = f"127.0.0.1:{self.ports['filer.port.grpc']}"
        for port in self.ports.values():
            remove_at_exit(f"/tmp/seaweedfs-*-{port}.sock")
        self._actions = {self.root: SEAWEEDFS_ALL}
        self._protected: dict[User, list[str]] = {}
        self._write_users()
        (self.folder / "data").mkdir()
        # Each bucket is a collection that grows seven volumes by default: grow one, keep it small, allow many.
        growth = "".join(f"copy_{copies} = 1\n" for copies in (1, 2, 3, "other"))
        (self.folder / "master.toml").write_text(f"[master.volume_growth]\n{growth}")
        self.command = [
            *("weed", "server", f"-dir={self.folder}/data", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-master.volumePreallocate=false"),
            *("-volume.max=2000", "-volume.preStopSeconds=0", "-volume.minFreeSpace=100MiB"),
            *("-filer", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-s3.config=s3.json"),
            *(f"-{name}={port}" for name, port in self.ports.items()),
            *flags,
        ]

    def shell(self, *commands: str) -> str:
        """Runs commands in `weed shell`."""
        master = f"-master=127.0.0.1:{self.ports['master.port']}.{self.ports['master.port.grpc']}"
        filer = f"-filer=127.0.0.1:{self.ports['filer.port']}.{self.ports['filer.port.grpc']}"
        return run("weed", "shell", master, filer, stdin="\n".join([*commands, ""])).stdout

    def _write_users(self) -> None:
        identities = [
            {
                "name": user.access_key,
                "credentials": [{"accessKey": user.access_key, "secretKey": user.secret_key}],
                "actions": actions,
            }
            for user, actions in self._actions.items()
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))

    def _configure(self, user: User, read_only: bool, protected: list[str]) -> None:
        # Reading a bucket's tags takes Tagging.
        self._actions[user] = ["Read", "List", "Tagging"] if read_only else SEAWEEDFS_ALL
        self._write_users()
        os.kill(self.pid, signal.SIGHUP)
        # Write includes deleting, so that has to be denied bucket by bucket. The probe bucket changes last.
        changed = {*self._protected.get(user, []), *protected}
        self._protected[user] = protected
        for bucket in sorted(changed, key=PROBE_BUCKET.__eq__):
            if names := [denied.access_key for denied, buckets in self._protected.items() if bucket in buckets]:
                who = {"Principal": "*", "Condition": {"StringEquals": {"aws:username": names}}}
                self.s3.put_bucket_policy(Bucket=bucket, Policy=_policy(_deny_deletes(bucket) | who))
            else:
                self.s3.delete_bucket_policy(Bucket=bucket)
