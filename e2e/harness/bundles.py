"""Reads the bundles in which small versions travel to MinIO: tar archives in Snappy's framing format."""

import io
import tarfile

from .proxy import Request

UNPACK = "x-amz-meta-snowball-auto-extract"
COMPRESSED, PLAIN = 0, 1


def _inflate(block: bytes) -> bytes:
    source, out = io.BytesIO(block), bytearray()

    def number(size: int) -> int:
        return int.from_bytes(source.read(size), "little")

    # It begins with its full length, as a varint.
    while number(1) & 0x80:
        pass
    while tag := source.read(1):
        rest, kind = divmod(tag[0], 4)
        if kind == 0:
            out += source.read(1 + (rest if rest < 60 else number(rest - 59)))
            continue
        length, back = (4 + rest % 8, rest // 8 * 256 + number(1)) if kind == 1 else (1 + rest, number(2 * kind - 2))
        for _ in range(length):
            out.append(out[-back])
    return bytes(out)


def members(request: Request) -> list[tuple[str, str]]:
    """The key and version id of each version in a bundle."""
    frames, archive = io.BytesIO(request.body), b""
    while head := frames.read(4):
        # Four bytes of checksum come before the data.
        data = frames.read(int.from_bytes(head[1:], "little"))[4:]
        archive += _inflate(data) if head[0] == COMPRESSED else data if head[0] == PLAIN else b""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return [(member.name, member.pax_headers["minio.versionId"]) for member in tar]
