"""A stand-in for Amazon S3 on loopback: moto, and a proxy that adds what the API reference says and moto leaves out."""

import base64
import itertools
import sys
from email.header import decode_header, make_header
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from .bucket import Bucket
from .proxy import Forward, Proxy, Reply, Request
from .stores import Store

REGION = "us-east-1"
ENCRYPTION = "x-amz-server-side-encryption"
KMS_KEY = f"{ENCRYPTION}-aws-kms-key-id"
OWN_KEYS = f"arn:aws:kms:{REGION}:123456789012:"
DEFAULT_ENCRYPTION = (
    b"<ServerSideEncryptionConfiguration><Rule><ApplyServerSideEncryptionByDefault><SSEAlgorithm>AES256</SSEAlgorithm>"
    b"</ApplyServerSideEncryptionByDefault></Rule></ServerSideEncryptionConfiguration>"
)
# Far below AWS's own, so that a few buckets take several pages.
BUCKETS_PER_PAGE = 2


class Moto(Store):
    flavor = "AWS"

    def __init__(self) -> None:
        super().__init__()
        self.command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(self.port)]


def as_word(text: str) -> str:
    return text if text.isascii() else f"=?UTF-8?B?{base64.b64encode(text.encode()).decode()}?="


def _served(stored: str) -> str:
    """Words are decoded, any other byte is a Latin-1 character, and the text is served in words."""
    return as_word(str(make_header(decode_header(stored))) if stored.startswith("=?") else stored)


def _refusal(status: int, code: str, *headers: tuple[str, str]) -> Reply:
    return Reply(status, list(headers), f"<Error><Code>{code}</Code></Error>".encode())


def _parse(document: bytes) -> ElementTree.Element:
    root = ElementTree.fromstring(document)
    for node in root.iter():
        node.tag = node.tag.rpartition("}")[2]
    return root


def _with_body(reply: Reply, body: bytes) -> Reply:
    return Reply(200, [pair for pair in reply.headers if pair[0].lower() != "content-length"], body)


class Amazon(Proxy):
    """Clients must write through it too, since it learns the order of each history from their writes."""

    def __init__(self, moto: Moto) -> None:
        super().__init__(moto)
        # The buckets that are in another region than the endpoint's.
        self.regions: dict[str, str] = {}
        self.mfa_delete: set[str] = set()
        # Versioned buckets that only read as suspended, since moto then serves no version by its id.
        self.suspended: set[str] = set()
        self._locked_uploads: set[str] = set()
        self._order: dict[str, int] = {}
        self._turns = itertools.count(1)
        self.sees_probes = True
        self.on().handle(self._answer)

    def _answer(self, request: Request, forward: Forward) -> Reply:
        reply = self._refuse(request) or self._check_conditions(request) or self._amend(request, forward())
        own = {"server": "AmazonS3", "x-amz-request-id": "STANDIN"}
        if reply.status < 300 and request.op in ("PutObject", "HeadObject", "GetObject"):
            own[ENCRYPTION] = next((value for name, value in reply.headers if name.lower() == ENCRYPTION), "AES256")
        headers = [
            (name, _served(value) if name.lower().startswith("x-amz-meta-") else value)
            for name, value in reply.headers
            if name.lower() not in own
        ]
        return Reply(reply.status, [*headers, *own.items()], reply.body)

    def _refuse(self, request: Request) -> Reply | None:
        op, query, headers = request.op, request.query, request.headers
        if region := self.regions.get(request.bucket):
            return _refusal(301, "PermanentRedirect", ("x-amz-bucket-region", region))
        if op == "ListBuckets" and "max-buckets" not in query:
            return _refusal(400, "InvalidRequest")
        if not headers.get(KMS_KEY, OWN_KEYS).startswith(OWN_KEYS):
            return _refusal(400, "KMS.NotFoundException")
        is_locked = query.get("uploadId") in self._locked_uploads or "x-amz-object-lock-mode" in headers
        has_checksum = any(name == "content-md5" or name.startswith("x-amz-checksum-") for name in headers)
        if op in ("PutObject", "UploadPart") and is_locked and not has_checksum:
            return _refusal(400, "InvalidRequest")
        deletions = [("versionId" in query, "if-match" in headers)] if op == "DeleteObject" else []
        if op == "DeleteObjects":
            named = _parse(request.body).iter("Object")
            deletions = [(one.find("VersionId") is not None, one.find("ETag") is not None) for one in named]
        if (True, True) in deletions:
            return _refusal(501, "NotImplemented")
        if request.bucket in self.mfa_delete and (op == "PutBucketVersioning" or any(by_id for by_id, _ in deletions)):
            return _refusal(403, "AccessDenied")
        return None

    def _check_conditions(self, request: Request) -> Reply | None:
        """Refuses a delete whose ETag is not the current version's. A batch is judged as one."""
        named = [(request.key, request.headers.get("if-match"))] if request.op == "DeleteObject" else []
        if request.op == "DeleteObjects":
            named = [(one.findtext("Key", ""), one.findtext("ETag")) for one in _parse(request.body).iter("Object")]
        heads = [(Bucket(self.store, request.bucket).head(key), etag) for key, etag in named if etag]
        if not heads or any(head and head["ETag"] == etag for head, etag in heads):
            return None
        status, code = (412, "PreconditionFailed") if heads[0][0] else (404, "NoSuchKey")
        if request.op == "DeleteObject":
            return _refusal(status, code)
        errors = "".join(f"<Error><Key>{escape(key)}</Key><Code>{code}</Code></Error>" for key, _ in named)
        return Reply(200, [], f"<DeleteResult>{errors}</DeleteResult>".encode())

    def _amend(self, request: Request, reply: Reply) -> Reply:
        if request.op == "GetBucketEncryption" and b"ConfigurationNotFound" in reply.body:
            return _with_body(reply, DEFAULT_ENCRYPTION)
        if reply.status >= 300:
            return reply
        if version_id := next((value for name, value in reply.headers if name.lower() == "x-amz-version-id"), None):
            self._order.setdefault(version_id, 0 if version_id == "null" else next(self._turns))
        if request.op == "CreateMultipartUpload" and "x-amz-object-lock-mode" in request.headers:
            self._locked_uploads.add(_parse(reply.body).findtext("UploadId", ""))
        edit = {
            "ListBuckets": self._page_buckets,
            "ListObjectVersions": self._interleave,
            "GetBucketVersioning": self._show_versioning,
        }.get(request.op)
        if not edit:
            return reply
        edit(request, document := _parse(reply.body))
        return _with_body(reply, ElementTree.tostring(document))

    def _page_buckets(self, request: Request, document: ElementTree.Element) -> None:
        [buckets] = document.findall("Buckets")
        start = int(request.query.get("continuation-token", 0))
        if len(buckets) > start + BUCKETS_PER_PAGE:
            ElementTree.SubElement(document, "ContinuationToken").text = str(start + BUCKETS_PER_PAGE)
        buckets[:] = buckets[start : start + BUCKETS_PER_PAGE]
        for bucket in buckets:
            ElementTree.SubElement(bucket, "BucketRegion").text = self.regions.get(bucket.findtext("Name", ""), REGION)

    def _interleave(self, _: Request, document: ElementTree.Element) -> None:
        """moto lists all versions before all markers, with times in whole seconds."""
        rows = [node for node in document if node.tag in ("Version", "DeleteMarker")]
        rows.sort(key=lambda row: (row.findtext("Key", ""), -self._order.get(row.findtext("VersionId", ""), 0)))
        document[:] = [*(node for node in document if node not in rows), *rows]

    def _show_versioning(self, request: Request, document: ElementTree.Element) -> None:
        if request.bucket in self.mfa_delete:
            ElementTree.SubElement(document, "MfaDelete").text = "Enabled"
        for status in document.findall("Status") if request.bucket in self.suspended else []:
            status.text = "Suspended"
