"""Users, groups and policies on a MinIO, and a table of what each key may do on any store."""

import functools
import json
import secrets
import zipfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError, ConnectionClosedError

from .bucket import in_parallel
from .cluster import Json
from .stores import MinIO, Store, User, s3_client

VISITOR = "anonymous"
# Every bucket in a table has these objects.
OBJECTS = ("top", "ann/doc", "Ann/doc", "secret/doc")
Table = dict[tuple[str, str, str], bool]


def say(effect: str, actions: str, resources: str, **more: object) -> Json:
    """A statement. Actions and resources have spaces between them."""
    arns = [f"arn:aws:s3:::{resource}" for resource in resources.split()]
    return {"Effect": effect, "Action": [f"s3:{action}" for action in actions.split()], "Resource": arns, **more}


def policy(*statements: Json) -> Json:
    return {"Version": "2012-10-17", "Statement": statements}


class Tenant:
    """`load` gives the store all that was declared in one request, since `mc` takes a second for each user."""

    def __init__(self, store: MinIO) -> None:
        self.store, self.keys = store, dict[str, User]()
        names = ("policies", "users", "groups", "svcaccts", "user_mappings", "group_mappings")
        self._files: dict[str, Json] = {name: {} for name in names}

    def _key(self, name: str) -> str:
        self.keys[name] = User(name, f"{secrets.token_hex(12)}+/=")
        return self.keys[name].secret_key

    def policy(self, name: str, *statements: Json) -> str:
        self._files["policies"][name] = policy(*statements)
        return name

    def user(self, name: str, policies: str = "", status: str = "enabled") -> None:
        self._files["users"][name] = {"secretKey": self._key(name), "status": status}
        if policies:
            self._files["user_mappings"][name] = {"policy": policies}

    def group(self, name: str, policies: str, *members: str) -> None:
        self._files["groups"][name] = {"members": members}
        self._files["group_mappings"][name] = {"policy": policies}

    def service_account(self, name: str, parent: str, *statements: Json, expiry: str = "1970-01-01T00:00:00Z") -> None:
        own = {"sessionPolicy": policy(*statements)} if statements else {}
        account = {"parent": parent, "accessKey": name, "secretKey": self._key(name), "expiration": expiry}
        self._files["svcaccts"][name] = account | own

    def load(self) -> None:
        with zipfile.ZipFile(path := self.store.folder / "iam.zip", "w") as archive:
            for name, records in self._files.items():
                archive.writestr(f"iam-assets/{name}.json", json.dumps(records))
                records.clear()
        self.store.mc("admin", "cluster", "iam", "import", "store", str(path))


@functools.cache
def client(endpoint: str, user: User | None) -> Any:
    if user:
        return s3_client(endpoint, user)
    return boto3.client("s3", "us-east-1", endpoint_url=endpoint, config=Config(signature_version=UNSIGNED))


def _batch_delete(s3: Any, bucket: str, key: str) -> None:
    answer = s3.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": key}]})
    if answer.get("Errors"):
        raise ClientError({"Error": answer["Errors"][0]}, "DeleteObjects")


ACTIONS: dict[str, Callable[[Any, str], object]] = {
    **{
        f"get {key}": functools.partial(lambda s3, b, k: s3.get_object(Bucket=b, Key=k)["Body"].read(), k=key)
        for key in OBJECTS
    },
    "list": lambda s3, b: s3.list_objects_v2(Bucket=b),
    "list ann/": lambda s3, b: s3.list_objects_v2(Bucket=b, Prefix="ann/"),
    "put": lambda s3, b: s3.put_object(Bucket=b, Key="new", Body=b"v1"),
    "put ann/": lambda s3, b: s3.put_object(Bucket=b, Key="ann/new", Body=b"v1"),
    "get what it put": lambda s3, b: s3.get_object(Bucket=b, Key="ann/new")["Body"].read(),
    "copy top": lambda s3, b: s3.copy_object(Bucket=b, Key="ann/copy", CopySource=f"{b}/top"),
    "tag": lambda s3, b: s3.put_object_tagging(
        Bucket=b, Key="ann/doc", Tagging={"TagSet": [{"Key": "a", "Value": "b"}]}
    ),
    "delete": lambda s3, b: s3.delete_object(Bucket=b, Key="none"),
    "delete ann/": lambda s3, b: s3.delete_object(Bucket=b, Key="ann/none"),
    "batch delete": lambda s3, b: _batch_delete(s3, b, "none"),
    "batch delete ann/": lambda s3, b: _batch_delete(s3, b, "ann/none"),
}


def is_allowed(store: Store, user: User | None, bucket: str, action: str, tries: int = 3) -> bool:
    try:
        ACTIONS[action](client(store.endpoint, user), bucket)
    except ConnectionClosedError:
        # MinIO closes the connection on which it has refused a body.
        assert tries > 1
        return is_allowed(store, user, bucket, action, tries - 1)
    except ClientError as error:
        if error.response["Error"]["Code"] in (
            "AccessDenied",
            "InvalidAccessKeyId",
            "SignatureDoesNotMatch",
            "UserSuspended",
            "XMinioAccessKeyDisabled",
        ):
            return False
        raise
    return True


def table(store: Store, keys: Mapping[str, User], buckets: Iterable[str]) -> Table:
    """Whether each key, and a visitor with none, may do each action in each bucket."""
    users: dict[str, User | None] = {**keys, VISITOR: None}
    for user in users.values():
        client(store.endpoint, user)

    def rows(bucket: str) -> Table:
        store.s3.put_object(Bucket=bucket, Key="ann/new", Body=b"v1")
        return {
            (name, bucket, action): is_allowed(store, user, bucket, action)
            for name, user in users.items()
            for action in ACTIONS
        }

    return {row: allowed for part in in_parallel(rows, buckets) for row, allowed in part.items()}
